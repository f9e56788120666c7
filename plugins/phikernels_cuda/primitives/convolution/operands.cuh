// The operands of a sparse convolution, and the plain way to compute one element of its result.
#include "runtime/common.cuh"

// For each group: `depth` channels are read and `width` channels are written.
struct Channels {
  i64 groups, depth, width;
};

// The kernel as the caller holds it, seen through strides.
struct Weights {
  const T* data;
  i64 tap_stride, group_stride, depth_stride, width_stride;

  DEVICE const T* column_at(i64 tap, i64 group, i64 column) const {
    return data + tap * tap_stride + group * group_stride + column * width_stride;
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

// Adds one pair's products to an element of the result.
DEVICE void add_pair(Acc& total, const Channels& channels, const Weights& weights, const T* x, i64 tap, i64 source,
                     i64 group, i64 column) {
  const T* row = x + (source * channels.groups + group) * channels.depth;
  const T* terms = weights.column_at(tap, group, column);
  _Pragma("unroll 1") for (i64 k = 0; k < channels.depth; k++) {
    total += widen(row[k]) * widen(terms[k * weights.depth_stride]);
  }
}

DEVICE Acc convolve_one(const Channels& channels, const Neighbours& neighbours, const Weights& weights, const T* x,
                        i64 position, i64 group, i64 column) {
  Acc total = 0;
  for (i64 tap = 0; tap < neighbours.taps; tap++) {
    i64 source = neighbours.source(tap, position);
    if (source >= 0) add_pair(total, channels, weights, x, tap, source, group, column);
  }
  return total;
}

// Where a product goes, and what is done to it on the way. `bias` and `residual` may be null.
struct Output {
  T* data;
  const T *bias, *residual;
  i64 relu;

  // Writes the N sums from one channel of a row, or the first `room` of them. The row starts at the element `start`.
  template <int N>
  DEVICE void write(Vec<Acc, N> sums, i64 start, i64 channel, i64 room) const {
    auto add = [&](const T* terms) {
      Vec<T, N> loaded = load_part<N>(terms, room);
      UNROLL for (int j = 0; j < N; j++) sums[j] += widen(loaded[j]);
    };
    if (bias) add(bias + channel);
    if (residual) add(residual + start + channel);
    Vec<T, N> values;
    UNROLL for (int j = 0; j < N; j++) values[j] = narrow(relu ? larger(sums[j], 0) : sums[j]);
    store_part(data + start + channel, values, room);
  }
};

// Writes one element of the result the plain way.
DEVICE void write_one(const Output& out, const Channels& channels, const Neighbours& neighbours, const Weights& weights,
                      const T* x, i64 position, i64 group, i64 column) {
  Vec<Acc, 1> total = {{convolve_one(channels, neighbours, weights, x, position, group, column)}};
  out.write(total, neighbours.order[position] * channels.groups * channels.width, group * channels.width + column, 1);
}

// Tiles take a missing neighbour as zeros, which an infinite or NaN weight turns into a NaN that the row must not get.
DEVICE void redo_if_nan(const Output& out, const Channels& channels, const Neighbours& neighbours,
                        const Weights& weights, const T* x, i64 position, i64 group, i64 column) {
  T written = out.data[(neighbours.order[position] * channels.groups + group) * channels.width + column];
  if (is_nan(widen(written))) write_one(out, channels, neighbours, weights, x, position, group, column);
}
