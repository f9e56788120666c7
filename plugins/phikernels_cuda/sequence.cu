// Pooling over the sequences of a ragged tensor.
#include "primitives/segments.cuh"

enum PoolType { SUM, AVERAGE, SQRT, MAX, FIRST, LAST };

DEVICE Acc divisor(i64 pooltype, i64 length) {
  return pooltype == AVERAGE ? (Acc)length : pooltype == SQRT ? sqrt((Acc)length) : (Acc)1;
}

struct SequenceSum : Sum {
  const T* x;
  T* out;
  i64 width, pooltype;
  T pad_value;

  DEVICE Pack<Acc> read(i64, i64 row, i64 column) const { return load_widened(x + row * width + column); }
  DEVICE void write(i64 sequence, i64 column, i64 length, Pack<Acc> totals) const {
    FOR_EACH_COLUMN(i) totals[i] = length ? totals[i] / divisor(pooltype, length) : widen(pad_value);
    store_narrowed(out + sequence * width + column, totals);
  }
};

KERNEL pool_sum(Segments segments, const T* x, i64 pooltype, T pad_value, T* out) {
  reduce_segments(segments, SequenceSum{{}, x, out, segments.width, pooltype, pad_value});
}

struct SequenceMax {
  struct Partial {
    Acc value;
    int row;
  };
  const T* x;
  T* out;
  int* max_index;
  i64 width;
  T pad_value;

  DEVICE Partial identity() const { return {widen(pad_value), -1}; }
  // The first NaN wins, or else the first of the largest.
  DEVICE Partial join(Partial earlier, Partial later) const {
    bool stays = (earlier.row >= 0) & ((earlier.value >= later.value) | is_nan(earlier.value));
    return {stays ? earlier.value : later.value, stays ? earlier.row : later.row};
  }
  DEVICE Pack<Partial> read(i64, i64 row, i64 column) const {
    Pack<Acc> values = load_widened(x + row * width + column);
    Pack<Partial> candidates;
    FOR_EACH_COLUMN(i) candidates[i] = {values[i], (int)row};
    return candidates;
  }
  DEVICE void write(i64 sequence, i64 column, i64, const Pack<Partial>& winners) const {
    Pack<Acc> values;
    Pack<int> rows;
    FOR_EACH_COLUMN(i) {
      values[i] = winners[i].value;
      rows[i] = winners[i].row;
    }
    store_narrowed(out + sequence * width + column, values);
    if (max_index) store(max_index + sequence * width + column, rows);
  }
};

KERNEL pool_max(Segments segments, const T* x, T pad_value, T* out, int* max_index) {
  reduce_segments(segments, SequenceMax{x, out, max_index, segments.width, pad_value});
}

KERNEL pool_end(const T* x, const i64* offsets, i64 sequences, i64 width, i64 pooltype, T pad_value, T* out) {
  i64 at = thread_number() * PACK, sequence = at / width;
  if (sequence >= sequences) return;
  i64 begin = offsets[sequence], end = offsets[sequence + 1];
  Pack<T> values;
  FOR_EACH_COLUMN(i) values[i] = pad_value;
  if (begin < end) values = load<PACK>(x + (pooltype == FIRST ? begin : end - 1) * width + at % width);
  store(out + at, values);
}

KERNEL pool_grad(const T* out_grad, const int* max_index, const i64* offsets, const int* owners, i64 rows, i64 width,
                 i64 pooltype, T* x_grad) {
  i64 at = thread_number() * PACK, row = at / width;
  if (row >= rows) return;
  i64 sequence = owners[row], pooled = sequence * width + at % width;
  i64 begin = offsets[sequence], end = offsets[sequence + 1];
  Pack<Acc> grad = load_widened(out_grad + pooled);
  if (pooltype == MAX) {
    Pack<int> chosen = load<PACK>(max_index + pooled);
    FOR_EACH_COLUMN(i) grad[i] = chosen[i] == row ? grad[i] : 0;
  } else if (pooltype == FIRST || pooltype == LAST) {
    FOR_EACH_COLUMN(i) grad[i] = row == (pooltype == FIRST ? begin : end - 1) ? grad[i] : 0;
  } else {
    FOR_EACH_COLUMN(i) grad[i] /= divisor(pooltype, end - begin);
  }
  store_narrowed(x_grad + at, grad);
}
