// Sparse convolution and its gradients, by block tiles. There is one group, and every row is a multiple of 16 bytes.
#include "primitives/convolution/block_tiles.cuh"
#include "primitives/convolution/runs.cuh"

// A block holds the taps of its rows in one word.
constexpr int MOST_TAPS = 32;

// The weights are read where the caller holds them. For the input's gradient, their terms run along the rows.
template <bool TRANSPOSED>
using ProductTile = Tile<Panel<ROWS, true>, Panel<COLUMNS, TRANSPOSED>>;

// The taps that any of the ROWS positions from `first` has.
DEVICE u32 taps_in_use(const Neighbours& neighbours, i64 first, u32 (&of_each_warp)[BLOCK / WARP]) {
  u32 taps = 0;
  UNROLL for (int tap = 0; tap < MOST_TAPS; tap++) {
    taps |= (u32)(neighbours.source(tap, first + threadIdx.x % ROWS) >= 0) << tap;
  }
  UNROLL for (int distance = WARP / 2; distance; distance /= 2) taps |= __shfl_xor_sync(ALL_LANES, taps, distance);
  if (!lane_number()) of_each_warp[threadIdx.x / WARP] = taps;
  __syncthreads();
  UNROLL for (int warp = 0; warp < BLOCK / WARP; warp++) taps |= of_each_warp[warp];
  return taps;
}

// A block takes ROWS positions and COLUMNS channels, and passes over the taps that none of its rows has.
template <bool TRANSPOSED>
DEVICE void convolve_tile(typename ProductTile<TRANSPOSED>::Ring& ring, u32 (&scratch)[BLOCK / WARP],
                          const Channels& channels, const Neighbours& neighbours, const Weights& weights, const T* x,
                          const Output& out) {
  static_assert(ROWS <= BLOCK);
  typedef Panel<ROWS, true> Inputs;
  int depth = channels.depth, width = channels.width, across = divide_up(width, COLUMNS);
  // The last positions have the most taps. They start first, so that no long block is left to run alone.
  i64 first = (divide_up(neighbours.rows, ROWS) - 1 - blockIdx.x / across) * ROWS;
  int left = blockIdx.x % across * COLUMNS;

  u32 taps_left = taps_in_use(neighbours, first, scratch);
  int steps = __popc(taps_left) * divide_up(depth, STEP), tap, term, sources[Inputs::TURNS];
  auto start_next_tap = [&] {
    tap = __popc(~taps_left & (taps_left - 1));
    taps_left &= taps_left - 1;
    term = 0;
    UNROLL for (int turn = 0; turn < Inputs::TURNS; turn++) {
      sources[turn] = neighbours.source(tap, first + Inputs::line(turn));
    }
  };
  start_next_tap();

  ProductTile<TRANSPOSED> tile;
  tile.add(ring, steps, [&](auto& stage) {
    stage.left.fill(x, depth, term, [&](int turn) { return sources[turn]; });
    int height = TRANSPOSED ? width : depth;
    stage.right.fill(weights.data, TRANSPOSED ? depth : width, TRANSPOSED ? term : left, [&](int turn) {
      int row = (TRANSPOSED ? left : term) + stage.right.line(turn);
      return row < height ? tap * height + row : -1;
    });
    if ((term += STEP) >= depth) start_next_tap();
  });

  bool any_nan = false;
  UNROLL for (int i = 0; i < 2 * tile.DOWN; i++) {
    i64 position = first + tile.row(i / 2, i % 2);
    if (position >= neighbours.rows) continue;
    i64 start = (i64)neighbours.order[position] * width;
    UNROLL for (int j = 0; j < tile.ACROSS; j++) {
      const float* two = tile.sums[i / 2][j] + i % 2 * 2;
      any_nan |= is_nan(two[0] + two[1]);
      int column = left + tile.column(j);
      if (column < width) out.write(Vec<Acc, 2>{{two[0], two[1]}}, start, column, 2);
    }
  }
  _Pragma("unroll 1") for (int at = 0; any_nan && at < 4 * tile.DOWN * tile.ACROSS; at++) {
    int piece = at / 4, column = left + tile.column(piece % tile.ACROSS) + at % 2;
    i64 position = first + tile.row(piece / tile.ACROSS, at / 2 % 2);
    if (position >= neighbours.rows || column >= width) continue;
    redo_if_nan(out, channels, neighbours, weights, x, position, 0, column);
  }
}

KERNEL convolve_blocks(Channels channels, Neighbours neighbours, Weights weights, const T* x, Output out) {
  __shared__ ProductTile<false>::Ring ring;
  __shared__ u32 scratch[BLOCK / WARP];
  convolve_tile<false>(ring, scratch, channels, neighbours, weights, x, out);
}

KERNEL convolve_blocks_transposed(Channels channels, Neighbours neighbours, Weights weights, const T* x, Output out) {
  __shared__ ProductTile<true>::Ring ring;
  __shared__ u32 scratch[BLOCK / WARP];
  convolve_tile<true>(ring, scratch, channels, neighbours, weights, x, out);
}

// A block takes one run, and COLUMNS input channels by COLUMNS output channels. Each term is a pair.
KERNEL sum_runs_in_blocks(Channels channels, Runs runs, const T* x, const T* out_grad, Acc* partials) {
  typedef Panel<COLUMNS, false> Rows;
  __shared__ Tile<Rows, Rows>::Ring ring;
  int depth = channels.depth, width = channels.width;
  u32 across = divide_up(width, COLUMNS), down = divide_up(depth, COLUMNS), run = blockIdx.x / (across * down);
  int left = blockIdx.x % across * COLUMNS, top = blockIdx.x / across % down * COLUMNS;
  i64 begin, end;
  if (!runs.find(run, begin, end)) return;

  // The pairs are read a step ahead, so that a copy does not wait for its index.
  Pair upcoming[Rows::TURNS];
  i64 next = begin;
  auto read_pairs = [&] {
    UNROLL for (int turn = 0; turn < Rows::TURNS; turn++) upcoming[turn] = runs.pair(next + Rows::line(turn), end);
    next += STEP;
  };
  read_pairs();

  static_assert(PART_TERMS % STEP == 0);
  for (i64 part = begin; part == begin || part < end; part += PART_TERMS) {
    Tile<Rows, Rows> tile;
    tile.add(ring, divide_up(min(end - part, (i64)PART_TERMS), STEP), [&](auto& stage) {
      stage.left.fill(x, depth, top, [&](int turn) { return upcoming[turn].source; });
      stage.right.fill(out_grad, width, left, [&](int turn) { return upcoming[turn].target; });
      read_pairs();
    });
    // One address and constant offsets from it, since the sums leave few registers for anything else.
    int channel = top + tile.row(0, 0), column = left + tile.column(0);
    Acc* row = partials + ((i64)run * depth + channel) * width + column;
    UNROLL for (int i = 0; i < 2 * tile.DOWN; i++, row += 8 * width) {
      if (channel + 8 * i >= depth) break;
      UNROLL for (int j = 0; j < tile.ACROSS; j++) {
        if (column + 8 * j >= width) break;
        Vec<Acc, 2> total = {};
        if (part != begin) total = load<2>(row + 8 * j);
        UNROLL for (int c = 0; c < 2; c++) total[c] += tile.sums[i / 2][j][i % 2 * 2 + c];
        store(row + 8 * j, total);
      }
    }
  }
}
