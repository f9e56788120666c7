// The operands of a sparse convolution, and the plain way to compute one element of its result.
#include "runtime/common.cuh"

// For each group: `depth` channels are read and `width` channels are written.
struct Channels {
  i64 groups, depth, width;
};

// The kernel as the caller holds it, seen through strides.
struct Weights {
  const T* data;
  i64 group_stride, depth_stride, width_stride;

  DEVICE T at(const Channels& channels, i64 tap, i64 group, i64 k, i64 column) const {
    i64 per_tap = channels.groups * channels.depth * channels.width;
    return data[tap * per_tap + group * group_stride + k * depth_stride + column * width_stride];
  }
};

// The output rows, in an order that brings together those with the same taps.
struct Neighbours {
  // [taps, rows]: the input row plus one that each position reads, or 0.
  const int* sources;
  // The output row at each position.
  const int* order;
  // If `mirrored`, the taps of `sources` run backwards.
  i64 taps, rows, mirrored;

  DEVICE int source(i64 tap, i64 position) const {
    return tap < taps && position < rows ? sources[(mirrored ? taps - 1 - tap : tap) * rows + position] - 1 : -1;
  }
};

DEVICE T convolve_one(const Channels& channels, const Neighbours& neighbours, const Weights& weights, const T* x,
                      i64 position, i64 group, i64 column) {
  Acc total = 0;
  for (i64 tap = 0; tap < neighbours.taps; tap++) {
    i64 source = neighbours.source(tap, position);
    if (source < 0) continue;
    const T* row = x + (source * channels.groups + group) * channels.depth;
    _Pragma("unroll 1") for (i64 k = 0; k < channels.depth; k++) {
      total += widen(row[k]) * widen(weights.at(channels, tap, group, k, column));
    }
  }
  return narrow(total);
}

// Tiles take a missing neighbour as zeros, which an infinite or NaN weight turns into a NaN that the row must not get.
DEVICE void redo_if_nan(T& value, const Channels& channels, const Neighbours& neighbours, const Weights& weights,
                        const T* x, i64 position, i64 group, i64 column) {
  if (is_nan(widen(value))) value = convolve_one(channels, neighbours, weights, x, position, group, column);
}
