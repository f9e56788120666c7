// Builds Trees: a sort for each level from the top down, and then the boxes from the bottom up.
#include "primitives/trees.cuh"

// The axis of a cut is chosen from about this many of the node's points.
constexpr int PROBES = 16;

KERNEL find_longest_sample(Trees trees, int* longest) {
  i64 row = thread_number();
  if (row >= trees.rows || (row && trees.batch[row] == trees.batch[row - 1])) return;
  atomicMax(longest, (int)sample_with(trees, trees.batch, row).size);
}

DEVICE Acc coordinate(const Trees& trees, i64 position, i64 axis) {
  return widen(trees.points[row_at(trees, position) * trees.axes + axis]);
}

// At the first position of each node of `span` positions, write its widest axis and the origin for its keys.
KERNEL choose_axes(Trees trees, i64 span, i64* axes, Acc* origins) {
  i64 begin = thread_number();
  if (begin >= trees.rows) return;
  Sample sample = sample_with(trees, trees.batch, begin);
  if ((begin - sample.first) & (span - 1)) return;
  i64 count = min(span, sample.first + sample.size - begin);
  Acc widest = -1;
  for (i64 axis = 0; axis < trees.axes; axis++) {
    Acc first = coordinate(trees, begin, axis), low = first, high = first;
    for (i64 at = begin; at < begin + count; at += divide_up(count, PROBES)) {
      Acc value = coordinate(trees, at, axis);
      low = min(low, value), high = max(high, value);
    }
    if (high - low <= widest) continue;
    widest = high - low, axes[begin] = axis;
    // float64 points may differ by less than float32 can tell at their size.
    origins[begin] = widest < max(first, -first) / 1024 ? first : 0;
  }
}

// Sorting by these keys orders each node along its axis. A key's rounding can only make the boxes larger.
KERNEL find_keys(Trees trees, i64 span, const i64* axes, const Acc* origins, i64* keys) {
  i64 position = thread_number();
  if (position >= trees.rows) return;
  Sample sample = sample_with(trees, trees.batch, position);
  i64 begin = sample.first + ((position - sample.first) & -span);
  Acc along = coordinate(trees, position, axes[begin]) - origins[begin];
  u32 bits = __float_as_uint((float)along);
  keys[position] = begin << 32 | (bits >> 31 ? ~bits : bits | 1u << 31);
}

KERNEL follow_order(Trees trees, int* moves) {
  i64 position = thread_number();
  if (position < trees.rows) moves[position] = row_at(trees, moves[position]);
}

// Each node of `span` positions that has a sibling gets its box, from its points or from the boxes of its halves.
KERNEL find_boxes(Trees trees, i64 span) {
  i64 position = thread_number();
  if (position >= trees.rows) return;
  Sample sample = sample_with(trees, trees.batch, position);
  i64 begin = position - sample.first;
  if ((begin & (span - 1)) || (begin | span) >= sample.size) return;
  i64 count = min(span, sample.size - begin), box = box_of(sample, begin, span), half = span, axes = trees.axes;
  Acc* own = trees.corners + box * 2 * axes;
  if (count > LEAF) {
    while (half >= count) half /= 2;
    i64 left = box_of(sample, begin, half);
    const Acc* halves = trees.corners + left * 2 * axes;
    for (i64 axis = 0; axis < axes; axis++) {
      own[axis] = min(halves[axis], halves[2 * axes + axis]);
      own[axes + axis] = max(halves[axes + axis], halves[3 * axes + axis]);
    }
    trees.lowest_rows[box] = min(trees.lowest_rows[left], trees.lowest_rows[left + 1]);
    return;
  }
  for (i64 axis = 0; axis < axes; axis++) {
    Acc low = highest(Acc()), high = lowest();
    for (i64 at = position; at < position + count; at++) {
      low = min(low, coordinate(trees, at, axis)), high = max(high, coordinate(trees, at, axis));
    }
    own[axis] = low, own[axes + axis] = high;
  }
  int row = trees.order[position];
  for (i64 at = position; at < position + count; at++) row = min(row, trees.order[at]);
  trees.lowest_rows[box] = row;
}
