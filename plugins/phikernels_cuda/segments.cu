// Reductions over the rows that share an id. `order` lists the rows segment by segment. Sums are in messages.cu.
#include "primitives/segments.cuh"

// The order of rows that already come segment by segment.
KERNEL count_up(i64 rows, int* order) {
  if (thread_number() < rows) order[thread_number()] = thread_number();
}

struct Winner {
  struct Partial {
    Acc value;
    int row;
  };
  const T* x;
  const int* order;
  T* out;
  int* winners;
  i64 width;
  int absent;
  bool least, skips_masked;

  DEVICE Partial identity() const { return {0, absent}; }
  // The first NaN wins, or else the first among ties.
  DEVICE Partial join(Partial earlier, Partial later) const {
    bool is_no_worse = least ? earlier.value <= later.value : earlier.value >= later.value;
    bool stays = (later.row == absent) | ((earlier.row != absent) & (is_no_worse | is_nan(earlier.value)));
    return {stays ? earlier.value : later.value, stays ? earlier.row : later.row};
  }
  DEVICE Pack<Partial> read(i64, i64 position, i64 column) const {
    int row = order[position];
    Pack<Acc> values = load_widened(x + row * width + column);
    Pack<Partial> candidates;
    FOR_EACH_COLUMN(i) {
      bool takes_part = !skips_masked | (least ? values[i] < highest(Acc()) : values[i] > lowest());
      candidates[i] = {takes_part ? values[i] : 0, takes_part ? row : absent};
    }
    return candidates;
  }
  DEVICE void write(i64 segment, i64 column, i64, const Pack<Partial>& best) const {
    Pack<Acc> values;
    Pack<int> rows;
    FOR_EACH_COLUMN(i) values[i] = best[i].value, rows[i] = best[i].row;
    store_narrowed(out + segment * width + column, values);
    store(winners + segment * width + column, rows);
  }
};

KERNEL find_winners(Segments segments, const T* x, const int* order, i64 least, i64 skips_masked, T* out,
                    int* winners) {
  Winner winner{x, order, out, winners, segments.width, (int)segments.rows, least != 0, skips_masked != 0};
  reduce_segments(segments, winner);
}

// Gives each row its segment's gradient. `counts` is there only for MEAN, and `winners` only for MIN and MAX.
KERNEL gather_shares(const T* out_grad, const int* ids, const int* counts, const int* winners, i64 rows, i64 width,
                     T* x_grad) {
  i64 at = thread_number() * PACK, row = at / width;
  if (row >= rows) return;
  i64 segment = ids[row], reduced = segment * width + at % width;
  Pack<Acc> grad = load_widened(out_grad + reduced);
  if (counts) {
    Acc count = max((i64)counts[segment], 1ll);
    FOR_EACH_COLUMN(i) grad[i] /= count;
  }
  if (winners) {
    Pack<int> chosen = load<PACK>(winners + reduced);
    FOR_EACH_COLUMN(i) grad[i] = chosen[i] == row ? grad[i] : 0;
  }
  store_narrowed(x_grad + at, grad);
}

// One thread takes one element of `out`.
KERNEL take_winners(const T* x, const int* ids, const int* winners, i64 rows, i64 width, i64 size, T* out) {
  i64 at = thread_number();
  if (at >= size) return;
  i64 row = winners[at];
  bool is_own = row >= 0 && row < rows && ids[row] == at / width;
  out[at] = is_own ? x[row * width + at % width] : narrow(0);
}

// What `multiply_segments` reads and writes. All but `x` may be absent.
struct Factors {
  const T* x;
  const T* direction;
  const T* out_grad;
  T* out;
  T* x_grad;
  Acc* earlier;
  Acc* earlier_slopes;
};

// Writes each segment's product to `out`, and `out_grad` times the product of a row's others to `x_grad`. With
// `slopes`, it writes the slopes of those two as x moves along `direction`, which is null if x has no rows. One thread
// walks one column of one segment: forward, leaving the product of each row's earlier rows in `earlier`, and then back.
KERNEL multiply_segments(Factors factors, const i64* offsets, const int* order, i64 count, i64 width, i64 slopes) {
  auto [x, direction, out_grad, out, x_grad, earlier, earlier_slopes] = factors;
  i64 reduced = thread_number(), segment = reduced / width, column = reduced % width;
  if (segment >= count) return;
  i64 begin = offsets[segment], end = offsets[segment + 1];
  Acc product = 1, slope = 0;
  for (i64 position = begin; position < end; position++) {
    i64 at = order[position] * width + column;
    Acc factor = widen(x[at]);
    if (earlier) earlier[at] = product;
    if (slopes) earlier_slopes[at] = slope, slope = slope * factor + product * widen(direction[at]);
    product *= factor;
  }
  if (out) out[reduced] = narrow(slopes ? slope : product);
  if (!out_grad) return;
  product = widen(out_grad[reduced]), slope = 0;
  for (i64 position = end - 1; position >= begin; position--) {
    i64 at = order[position] * width + column;
    Acc factor = widen(x[at]);
    x_grad[at] = narrow(slopes ? earlier[at] * slope + earlier_slopes[at] * product : earlier[at] * product);
    if (slopes) slope = slope * factor + product * widen(direction[at]);
    product *= factor;
  }
}
