// A block's tile of a matrix product whose operands are gathered rows. It needs compute capability 8.0.
//
// The terms of the sums are taken STEP at a time. Each step's operands are copied into a ring of stages in shared
// memory, by copies that run while the warps multiply an earlier stage. The four warps each hold a quarter of the tile
// in registers, laid out as mma's results are.
#include "primitives/convolution/mma.cuh"

static_assert(BLOCK == 4 * WARP);

// The elements in one copy, the terms in one mma, and the terms in one stage.
[[maybe_unused]] constexpr int CHUNK = PER_16_BYTES, MMA_TERMS = 2 * CHUNK, STEP = 4 * CHUNK;
// Of the 48 KiB that a block may use without asking.
constexpr int RING_BYTES = 47 * 1024;

#ifdef __CUDA_ARCH__
DEVICE u32 shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// Starts to copy 16 bytes to shared memory, or to write zeros there if they are not `present`.
DEVICE void copy_async(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0) : "memory");
}
DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all this thread's groups of copies but the latest PENDING.
template <int PENDING>
DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

#define LDMATRIX(HOW)                                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];"    \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(line)) : "memory")

// Loads four 8x8 matrices of a half type. Lane l names line l % 8 of matrix l / 8.
DEVICE Vec<u32, 4> load_matrices(const void* line, bool transposed) {
  Vec<u32, 4> words;
  if (transposed) LDMATRIX(".trans");
  else LDMATRIX("");
  return words;
}

DEVICE u32 to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// mma.m16n8k8. Its fragments are those of the half types, with one term in place of each two.
DEVICE void mma(float* c, const Fragments& in, float) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(in.a[0]), "r"(in.a[1]), "r"(in.a[2]), "r"(in.a[3]), "r"(in.b[0]), "r"(in.b[1]));
}
#else
#define NEEDS_SM_80_TWINS
void copy_async(void* to, const void* from, bool present);
void end_copy_group();
template <int PENDING>
void await_copies();
Vec<u32, 4> load_matrices(const void* line, bool transposed);
u32 to_tf32(float value);
void mma(float* c, const Fragments& in, float);
#endif

// One operand's share of a stage: STEP terms for each of EXTENT rows, or columns, of the tile. It is stored as lines
// that are pieces of the operand's rows in global memory, so either the terms or the tile's rows run along a line.
template <int EXTENT_, bool TERMS_ALONG_LINES>
struct alignas(16) Panel {
  static constexpr int EXTENT = EXTENT_;
  static constexpr int LINES = TERMS_ALONG_LINES ? EXTENT : STEP, LENGTH = TERMS_ALONG_LINES ? STEP : EXTENT;
  // The block copies this many lines at once, and all of them in this many turns.
  static constexpr int LINES_AT_ONCE = BLOCK * CHUNK / LENGTH, TURNS = LINES / LINES_AT_ONCE;
  static_assert(TURNS * LINES_AT_ONCE == LINES);

  // The padding spreads the lines that a warp reads together over all the banks.
  T items[LINES][LENGTH + (TERMS_ALONG_LINES ? CHUNK : 8)];

  // The line that this thread helps to copy in a turn.
  static DEVICE int line(int turn) { return turn * LINES_AT_ONCE + threadIdx.x / (LENGTH / CHUNK); }

  // Copies from column `first` of the rows `row_of(turn)`. A negative row, or a column past `width`, gives zeros.
  template <class RowOf>
  DEVICE void fill(const T* matrix, int width, int first, RowOf row_of) {
    int offset = threadIdx.x % (LENGTH / CHUNK) * CHUNK, column = first + offset;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      int row = row_of(turn);
      bool present = row >= 0 && column < width;
      copy_async(&items[line(turn)][offset], present ? matrix + (i64)row * width + column : matrix, present);
    }
  }

  DEVICE const T& at(int along, int term) const { return TERMS_ALONG_LINES ? items[along][term] : items[term][along]; }

  // This lane's fragments of 16 rows by MMA_TERMS terms, in the order of Fragments::a.
  DEVICE Vec<u32, 4> fragments(int along, int term) const {
#if TENSOR_CORES
    int lane = lane_number(), own = lane % 8;
    const T& start = at(along + lane / 8 % 2 * 8 + (TERMS_ALONG_LINES ? own : 0),
                        term + lane / 16 * 8 + (TERMS_ALONG_LINES ? 0 : own));
    return load_matrices(&start, !TERMS_ALONG_LINES);
#else
    Vec<u32, 4> words;
    UNROLL for (int i = 0; i < 4; i++) words[i] = to_tf32(at(along + i % 2 * 8 + quad(), term + i / 2 * 4 + member()));
    return words;
#endif
  }

  DEVICE Vec<T, 4> four_terms(int along, int term) const {
    if constexpr (TERMS_ALONG_LINES) return load<4>(&at(along, term));
    else return {{at(along, term), at(along, term + 1), at(along, term + 2), at(along, term + 3)}};
  }
};

template <class Left, class Right>
struct Tile {
  struct Stage {
    Left left;
    Right right;
  };
  static constexpr int STAGES = RING_BYTES / sizeof(Stage) < 4 ? RING_BYTES / sizeof(Stage) : 4;
  static_assert(STAGES >= 2);
  typedef Stage Ring[STAGES];

  // A warp's quarter is DOWN by ACROSS pieces of 16 rows by 8 columns.
  static constexpr int DOWN = Left::EXTENT / 32, ACROSS = Right::EXTENT / 16;
  // sums[i][j][2 * half + c] is at row(i, half) and column(j) + c.
  float sums[DOWN][ACROSS][4] = {};

  static DEVICE int top() { return threadIdx.x / WARP / 2 * (Left::EXTENT / 2); }
  static DEVICE int side() { return threadIdx.x / WARP % 2 * (Right::EXTENT / 2); }
  static DEVICE int row(int i, int half) { return top() + 16 * i + 8 * half + quad(); }
  static DEVICE int column(int j) { return side() + 8 * j + 2 * member(); }

  DEVICE void add_on_tensor_cores(const Stage& stage) {
    UNROLL for (int term = 0; term < STEP; term += MMA_TERMS) {
      Vec<u32, 4> rows[DOWN];
      UNROLL for (int i = 0; i < DOWN; i++) rows[i] = stage.left.fragments(top() + 16 * i, term);
      UNROLL for (int j = 0; j < ACROSS; j += 2) {
        Vec<u32, 4> columns = stage.right.fragments(side() + 8 * j, term);
        UNROLL for (int i = 0; i < DOWN; i++) {
          const Vec<u32, 4>& a = rows[i];
          mma(sums[i][j], {{a[0], a[1], a[2], a[3]}, {columns[0], columns[2]}}, T());
          mma(sums[i][j + 1], {{a[0], a[1], a[2], a[3]}, {columns[1], columns[3]}}, T());
        }
      }
    }
  }

  DEVICE void add_exactly(const Stage& stage) {
    _Pragma("unroll 1") for (int term = 0; term < STEP; term += 4) {
      Vec<T, 4> rows[2 * DOWN];
      UNROLL for (int i = 0; i < 2 * DOWN; i++) rows[i] = stage.left.four_terms(row(i / 2, i % 2), term);
      UNROLL for (int j = 0; j < 2 * ACROSS; j++) {
        Vec<T, 4> weights = stage.right.four_terms(column(j / 2) + j % 2, term);
        UNROLL for (int i = 0; i < 2 * DOWN; i++) {
          float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
          UNROLL for (int k = 0; k < 4; k++) sum += widen(rows[i][k]) * widen(weights[k]);
        }
      }
    }
  }

  // Adds `steps` steps. `fetch_next(stage)` starts the copies for one. The whole block must call this together.
  template <class Fetch>
  DEVICE void add(Ring& ring, int steps, Fetch fetch_next) {
    _Pragma("unroll 1") for (int step = 1 - STAGES; step < steps; step++) {
      await_copies<STAGES - 2>();
      // Now every thread's copies for this step have landed, and no warp still reads the stage that is filled next.
      __syncthreads();
      int ahead = step + STAGES - 1;
      if (ahead < steps) fetch_next(ring[ahead % STAGES]);
      end_copy_group();
      if (step < 0) continue;
      if constexpr (TENSOR_CORES || TF32) add_on_tensor_cores(ring[step % STAGES]);
      else add_exactly(ring[step % STAGES]);
    }
  }
};
