// A k-d tree for each sample of batched points, and distances that are rounded as on every other backend.
#include "runtime/common.cuh"

constexpr int LEAF = 16;

// The nodes are implicit. One of `span` positions starts at a multiple of `span` within its sample, and is cut in half.
// Each cut has the boxes of its two halves. If the samples are small, there is no tree: `order` and the boxes are null.
struct Trees {
  const T* points;
  i64 rows, axes;
  const i64* batch;
  // The row at each position. A sample's positions are the same range as its rows.
  const int* order;
  // [cuts, 2 halves, 2 corners, axes], and the lowest row in each half.
  Acc* corners;
  int* lowest_rows;
};

struct Sample {
  i64 first, size;
};

DEVICE Sample sample_numbered(const Trees& trees, i64 id) {
  if (!trees.batch) return {0, trees.rows};
  i64 first = count_leading(trees.rows, [&](i64 at) { return trees.batch[at] < id; });
  return {first, count_leading(trees.rows - first, [&](i64 at) { return trees.batch[first + at] == id; })};
}

DEVICE Sample sample_with(const Trees& trees, const i64* batch, i64 row) {
  return sample_numbered(trees, batch ? batch[row] : 0);
}

DEVICE i64 row_at(const Trees& trees, i64 position) { return trees.order ? trees.order[position] : position; }

// The box of a node that has a sibling. Any two cuts are at least LEAF positions apart, so each has a slot to itself.
DEVICE i64 box_of(Sample sample, i64 begin, i64 span) {
  return (sample.first + (begin | span)) / LEAF * 2 + ((begin & span) != 0);
}

// A plain product could be fused with the sum that follows it.
#ifdef __CUDA_ARCH__
DEVICE float squared(float value) { return __fmul_rn(value, value); }
DEVICE double squared(double value) { return __dmul_rn(value, value); }
#else
DEVICE Acc squared(Acc value) {
  volatile Acc rounded = value * value;
  return rounded;
}
#endif

DEVICE Acc distance_to_row(const Trees& trees, const T* point, i64 row) {
  Acc total = 0;
  for (i64 axis = 0; axis < trees.axes; axis++) {
    total += squared(widen(trees.points[row * trees.axes + axis]) - widen(point[axis]));
  }
  return total;
}

// Rounding never reverses an order, so this is at most the distance to any row in the box.
DEVICE Acc distance_to_box(const Trees& trees, const T* point, i64 box) {
  const Acc* low = trees.corners + box * 2 * trees.axes;
  Acc total = 0;
  for (i64 axis = 0; axis < trees.axes; axis++) {
    Acc own = widen(point[axis]);
    total += squared(max(low[axis], min(own, low[trees.axes + axis])) - own);
  }
  return total;
}
