// Sparse convolution as an implicit GEMM. With the weights transposed, it is also the gradient of the input.
#include "primitives/convolution/operands.cuh"
#include "primitives/convolution/warp_tiles.cuh"

// The channels that a warp takes at a time: on tensor cores each member of a quad loads 16 bytes of its own.
constexpr int HALF_TYPE_STEP = 32;
constexpr int STEP = TENSOR_CORES ? HALF_TYPE_STEP : PER_16_BYTES;

// For groups too narrow to fill a tile, such as a depthwise convolution's: a thread for each output element.
KERNEL convolve_directly(Channels channels, Neighbours neighbours, Weights weights, const T* x, Output out) {
  i64 out_width = channels.groups * channels.width;
  i64 position = thread_number() / out_width, channel = thread_number() % out_width;
  if (position >= neighbours.rows) return;
  write_one(out, channels, neighbours, weights, x, position, channel / channels.width, channel % channels.width);
}

// Output row `r` has the pairs that `order` lists from `offsets[r]` to `offsets[r + 1]`.
struct RowLists {
  const i64* offsets;
  const int *order, *taps, *sources;
  i64 rows;
};

// The same for a large window whose taps are nearly all absent. It reads only the pairs that there are.
KERNEL convolve_listed(Channels channels, RowLists lists, Weights weights, const T* x, Output out) {
  i64 out_width = channels.groups * channels.width;
  i64 row = thread_number() / out_width, channel = thread_number() % out_width;
  if (row >= lists.rows) return;
  i64 group = channel / channels.width, column = channel % channels.width;
  Vec<Acc, 1> total = {};
  for (i64 at = lists.offsets[row]; at < lists.offsets[row + 1]; at++) {
    int pair = lists.order[at];
    add_pair(total[0], channels, weights, x, lists.taps[pair], lists.sources[pair], group, column);
  }
  out.write(total, row * out_width, channel, 1);
}

typedef Vec<T, PER_16_BYTES> Slice;

// Copies the weights to [tap, group, tile, step, j, quad, STEP], the order in which warps read them, padded with zeros.
// A thread writes one slice. No device has the memory for 2^32 steps, so they are numbered in 32 bits.
KERNEL arrange_weights(Channels channels, Weights weights, i64 slices, T* arranged) {
  constexpr u32 PER_COLUMN = STEP / PER_16_BYTES, PER_STEP = COLUMNS * PER_COLUMN;
  if (thread_number() >= slices) return;
  u32 rest = (u64)thread_number() / PER_STEP, within = (u64)thread_number() % PER_STEP;
  auto take = [&](u32 extent) {
    u32 digit = rest % extent;
    rest /= extent;
    return (i64)digit;
  };
  i64 k = take(divide_up(channels.depth, STEP)) * STEP + within % PER_COLUMN * PER_16_BYTES;
  u32 in_tile = within / PER_COLUMN % 8 * SPAN + within / PER_COLUMN / 8;
  i64 column = take(divide_up(channels.width, COLUMNS)) * COLUMNS + in_tile;
  i64 group = take(channels.groups);
  const T* terms = weights.column_at(rest, group, column);
  Slice slice = {};
  UNROLL for (int i = 0; i < PER_16_BYTES; i++) {
    if (column < channels.width && k + i < channels.depth) slice[i] = terms[(k + i) * weights.depth_stride];
  }
  store(arranged + thread_number() * PER_16_BYTES, slice);
}

DEVICE void add_step(Sums& sums, const Slice (&rows)[4], const T* arranged) {
  UNROLL for (int j = 0; j < SPAN; j++) {
#if TENSOR_CORES
    Slice column = load<PER_16_BYTES>(arranged + (j * WARP + lane_number()) * PER_16_BYTES);
    UNROLL for (int first = 0; first < PER_16_BYTES; first += 4) {
      auto terms = [&](const Slice& slice, int k) { return word_of(slice[first + k], slice[first + k + 1]); };
      add_products(sums, j, [&](int i, int k) { return terms(rows[i], k); }, [&](int k) { return terms(column, k); });
    }
#else
    UNROLL for (int half = 0; half < 2; half++) {
      Slice column = load<STEP>(arranged + (j * 8 + 2 * member() + half) * STEP);
      UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int k = 0; k < STEP; k++) sums[i][half][j] += rows[i][k] * column[k];
      }
    }
#endif
  }
}

// A warp takes 32 positions and COLUMNS channels of one group, and passes over the taps that none of its rows has.
KERNEL convolve(Channels channels, Neighbours neighbours, Weights weights, const T* __restrict__ arranged,
                const T* __restrict__ x, Output out) {
  i64 tiles = divide_up(channels.width, COLUMNS), warp = thread_number() / WARP;
  i64 tile = warp % tiles, group = warp / tiles % channels.groups, first = warp / tiles / channels.groups * WARP;
  if (first >= neighbours.rows) return;
  i64 tile_size = divide_up(channels.depth, STEP) * STEP * COLUMNS;

  Sums sums = {};
  int upcoming = neighbours.source(0, first + lane_number());
  for (i64 tap = 0; tap < neighbours.taps; tap++) {
    int own = upcoming, sources[4];
    upcoming = neighbours.source(tap + 1, first + lane_number());
    if (!__ballot_sync(ALL_LANES, own >= 0)) continue;
    UNROLL for (int i = 0; i < 4; i++) sources[i] = __shfl_sync(ALL_LANES, own, 4 * quad() + i);
    const T* tap_weights = arranged + ((tap * channels.groups + group) * tiles + tile) * tile_size;
    _Pragma("unroll 1") for (i64 step = 0; step < channels.depth; step += STEP) {
      i64 k = step + (TENSOR_CORES ? member() * PER_16_BYTES : 0);
      Slice rows[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const T* from = x + (sources[i] * channels.groups + group) * channels.depth + k;
        rows[i] = load_part<PER_16_BYTES>(from, sources[i] < 0 ? 0 : channels.depth - k);
      }
      add_step(sums, rows, tap_weights + step * COLUMNS);
    }
  }

  i64 begin = first + 4 * quad(), end = min(begin + 4, neighbours.rows), left = tile * COLUMNS + first_column(0);
  bool any_nan = false;
  UNROLL for (int i = 0; i < 4; i++) {
    if (begin + i >= end) break;
    i64 start = neighbours.order[begin + i] * channels.groups * channels.width;
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int j = 0; j < SPAN; j++) any_nan |= is_nan(sums[i][half][j]);
      i64 column = left + half * SPAN;
      out.write(sums[i][half], start, group * channels.width + column, channels.width - column);
    }
  }
  for (i64 position = begin; any_nan && position < end; position++) {
    _Pragma("unroll 1") for (i64 column = left; column < min(left + 2 * SPAN, channels.width); column++) {
      redo_if_nan(out, channels, neighbours, weights, x, position, group, column);
    }
  }
}
