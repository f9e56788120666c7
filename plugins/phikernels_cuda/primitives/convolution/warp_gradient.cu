// The gradient of a sparse convolution's weights, with a block for each tile of each run.
#include "primitives/convolution/runs.cuh"
#include "primitives/convolution/warp_tiles.cuh"

// The pairs whose rows are all asked for before any is used. Off tensor cores, as many as the registers hold.
constexpr int STEP = TENSOR_CORES ? 16 : sizeof(T) * SPAN > 32 ? 1 : sizeof(T) * SPAN > 16 ? 2 : 4;
constexpr int WARPS = BLOCK / WARP;

// Whether rows of `groups` groups of `channels` can be read in aligned pieces of N, and have fewer than 2^32 bytes.
template <int N>
DEVICE bool are_whole(const T* rows, i64 groups, i64 channels) {
  return channels % N == 0 && (u64)rows % alignof(Vec<T, N>) == 0 && groups * channels * sizeof(T) >> 32 == 0;
}

// What N channels are loaded as. The half types stay two to a word, which is how tensor cores take them.
#if TENSOR_CORES
template <int N>
using Piece = Vec<u32, N / 2>;

// One channel of two pairs, in a word.
template <class Words>
DEVICE u32 two_terms(const Words* pieces, int channel) {
  return __byte_perm(pieces[0][channel / 2], pieces[1][channel / 2], channel % 2 ? 0x7632 : 0x5410);
}
#else
template <int N>
using Piece = Vec<T, N>;
#endif

// Reads N channels of one group from any row. The row -1 is zeros. If WHOLE, then `are_whole` holds.
template <int N, bool WHOLE>
struct RowReader {
  const T* start;
  i64 pitch, available;
  u32 pitch_in_bytes;

  DEVICE RowReader(const T* rows, i64 groups, i64 channels, i64 group, i64 first)
      : pitch(groups * channels), available(channels - first), pitch_in_bytes(pitch * sizeof(T)) {
    // The sums of channels past the last are never stored, so any values will do for them.
    start = rows + group * channels + (available > 0 ? first : 0);
    // Or the compiler would work it out again for each load, in 64 bits.
    asm("" : "+r"(pitch_in_bytes));
  }

  DEVICE Piece<N> operator()(int row) const {
    if constexpr (WHOLE) {
      return row < 0 ? Piece<N>{} : *(const Piece<N>*)((const char*)start + (u64)(u32)row * pitch_in_bytes);
    } else {
      Vec<T, N> values = load_part<N>(start + row * pitch, row < 0 ? 0 : available);
#if TENSOR_CORES
      Piece<N> words;
      UNROLL for (int i = 0; i < N / 2; i++) words[i] = word_of(values[2 * i], values[2 * i + 1]);
      return words;
#else
      return values;
#endif
    }
  }
};

// Sums the outer products of the pairs from `begin` to `end`, for the channels from `top` and `left` of one group.
template <bool WHOLE>
DEVICE void add_pairs(Sums& sums, const Channels& channels, const Runs& runs, const T* x, const T* out_grad, i64 group,
                      i64 top, i64 left, i64 begin, i64 end) {
  RowReader<4, WHOLE> inputs_of(x, channels.groups, channels.depth, group, top);
  auto grads_from = [&](i64 column) {
    return RowReader<SPAN, WHOLE>(out_grad, channels.groups, channels.width, group, left + column);
  };
#if TENSOR_CORES
  auto grads_of = grads_from(SPAN * quad());
#else
  RowReader<SPAN, WHOLE> grads_of[2] = {grads_from(first_column(0)), grads_from(first_column(1))};
#endif
  // Each lane fetches one pair, a turn ahead, so that the warp does not wait for an index and then for its row.
  Pair upcoming = runs.pair(begin + lane_number(), end);
  for (i64 first = begin; first < end; first += WARP) {
    Pair own = upcoming;
    upcoming = runs.pair(first + WARP + lane_number(), end);
    _Pragma("unroll 1") for (int step = 0, held = min(end - first, (i64)WARP); step < held; step += STEP) {
#if TENSOR_CORES
      Piece<4> inputs[4];
      Piece<SPAN> grads[4];
      UNROLL for (int k = 0; k < 4; k++) {
        int holder = step + 4 * member() + k;
        inputs[k] = inputs_of(__shfl_sync(ALL_LANES, own.source, holder));
        grads[k] = grads_of(__shfl_sync(ALL_LANES, own.target, holder));
      }
      UNROLL for (int j = 0; j < SPAN; j++) {
        add_products(sums, j, [&](int i, int k) { return two_terms(inputs + k, i); },
                     [&](int k) { return two_terms(grads + k, j); });
      }
#else
      Vec<T, 4> inputs[STEP];
      Vec<T, SPAN> grads[STEP][2];
      UNROLL for (int k = 0; k < STEP; k++) {
        inputs[k] = inputs_of(__shfl_sync(ALL_LANES, own.source, step + k));
        int target = __shfl_sync(ALL_LANES, own.target, step + k);
        UNROLL for (int half = 0; half < 2; half++) grads[k][half] = grads_of[half](target);
      }
      UNROLL for (int k = 0; k < STEP; k++) {
        UNROLL for (int half = 0; half < 2; half++) {
          UNROLL for (int i = 0; i < 4; i++) {
            UNROLL for (int j = 0; j < SPAN; j++) sums[i][half][j] += inputs[k][i] * grads[k][half][j];
          }
        }
      }
#endif
    }
  }
}

// A block takes one run, and 32 input channels by COLUMNS output channels of one group. Its warps share out the pairs
// and add up their tiles in shared memory, so that the block writes one partial sum and not one for each warp.
KERNEL sum_runs(Channels channels, Runs runs, const T* __restrict__ x, const T* __restrict__ out_grad,
                Acc* __restrict__ partials) {
  static_assert(WARPS == 4, "each warp adds up one of a lane's four rows");
  __shared__ Vec<Acc, SPAN> handed[WARPS][2][WARP];
  u32 across = divide_up(channels.width, COLUMNS), down = divide_up(channels.depth, WARP), groups = channels.groups;
  u32 warp = threadIdx.x / WARP, group = blockIdx.x / (across * down) % groups;
  i64 run = blockIdx.x / (across * down * groups), begin, end;
  i64 left = (i64)(blockIdx.x % across) * COLUMNS, top = (i64)(blockIdx.x / across % down) * WARP + 4 * quad();
  if (!runs.find(run, begin, end)) return;
  bool is_whole = are_whole<4>(x, groups, channels.depth) && are_whole<SPAN>(out_grad, groups, channels.width);

  for (i64 part = begin; part == begin || part < end; part += WARPS * PART_TERMS) {
    i64 stop = min(part + WARPS * PART_TERMS, end), share = divide_up(stop - part, WARPS * STEP) * STEP;
    i64 from = part + warp * share, to = min(from + share, stop);
    Sums sums = {};
    if (is_whole) add_pairs<true>(sums, channels, runs, x, out_grad, group, top, left, from, to);
    else add_pairs<false>(sums, channels, runs, x, out_grad, group, top, left, from, to);

    Vec<Acc, SPAN> totals[2] = {};
    UNROLL for (int i = 0; i < 4; i++) {
      UNROLL for (int half = 0; half < 2; half++) handed[warp][half][lane_number()] = sums[i][half];
      __syncthreads();
      if (warp == i) {
        UNROLL for (int each = 0; each < 2 * WARPS; each++) {
          Vec<Acc, SPAN> terms = handed[each / 2][each % 2][lane_number()];
          UNROLL for (int j = 0; j < SPAN; j++) totals[each % 2][j] += terms[j];
        }
      }
      __syncthreads();
    }
    Acc* row = partials + ((run * channels.depth + top + warp) * groups + group) * channels.width;
    UNROLL for (int half = 0; half < 2; half++) {
      i64 column = left + first_column(half), room = top + warp < channels.depth ? channels.width - column : 0;
      Vec<Acc, SPAN> earlier = load_part<SPAN>(row + column, part == begin ? 0 : room);
      UNROLL for (int j = 0; j < SPAN; j++) totals[half][j] += earlier[j];
      store_part(row + column, totals[half], room);
    }
  }
}

// For groups too narrow to fill a tile: a thread for each element of `partials`.
KERNEL sum_runs_directly(Channels channels, Runs runs, const T* x, const T* out_grad, Acc* partials) {
  i64 out_width = channels.groups * channels.width, at = thread_number();
  i64 channel = at % out_width, k = at / out_width % channels.depth, run = at / out_width / channels.depth;
  i64 group = channel / channels.width, begin, end;
  if (!runs.find(run, begin, end)) return;
  LongSum sum;
  for (i64 pair = begin; pair < end; pair++) {
    Acc input = widen(x[(runs.sources[pair] * channels.groups + group) * channels.depth + k]);
    sum.add(input * widen(out_grad[runs.targets[pair] * out_width + channel]));
  }
  partials[at] = sum.total();
}
