// Collects the points of each voxel.
#include "runtime/common.cuh"

constexpr int MAX_AXES = 4;

// All in the order x, y, ...
struct Space {
  double size[4], origin[4];
  i64 extent[4];
  i64 axes;
};

// The points, in a segment for each occupied cell. `arrivals[point]` counts the cells that have been met up to it.
struct Sorted {
  const i64* cells;
  const i64* offsets;
  const int* order;
  const i64* arrivals;
};

// The arithmetic is in Acc, as in spconv. A point outside the grid gets -1.
KERNEL locate_points(Space space, const T* points, i64 count, i64 width, i64* cells) {
  i64 point = thread_number();
  if (point >= count) return;
  i64 cell = 0;
  UNROLL for (int axis = MAX_AXES - 1; axis >= 0; axis--) {
    if (axis >= space.axes) continue;
    Acc along = (widen(points[point * width + axis]) - (Acc)space.origin[axis]) / (Acc)space.size[axis];
    // A NaN fails both comparisons.
    bool inside = cell >= 0 && along >= 0 && (double)along < space.extent[axis];
    cell = inside ? cell * space.extent[axis] + (i64)along : -1;
  }
  cells[point] = cell;
}

KERNEL mark_first_points(const i64* offsets, const int* order, i64 segments, int* is_first) {
  i64 segment = thread_number();
  if (segment < segments) is_first[order[offsets[segment]]] = 1;
}

// `rows` has each point's segment or -1, and receives its voxel. A voxel's first point also describes the voxel.
KERNEL fill_voxels(Space space, Sorted sorted, const T* points, i64 count, i64 width, i64 kept, i64 max_points,
                   T* voxels, int* sites, int* counts, int* rows) {
  i64 position = thread_number();
  if (position >= count) return;
  i64 point = sorted.order[position], segment = rows[point];
  if (segment < 0) return;
  i64 start = sorted.offsets[segment], slot = position - start, voxel = sorted.arrivals[sorted.order[start]] - 1;
  rows[point] = voxel < kept ? voxel : -1;
  if (voxel >= kept) return;
  if (slot < max_points) {
    T* held = voxels + (voxel * max_points + slot) * width;
    for (i64 column = 0; column < width; column++) held[column] = points[point * width + column];
  }
  if (slot) return;
  i64 length = sorted.offsets[segment + 1] - start, cell = sorted.cells[segment];
  counts[voxel] = length < max_points ? length : max_points;
  UNROLL for (int axis = 0; axis < MAX_AXES; axis++) {
    if (axis < space.axes) sites[(voxel + 1) * space.axes - 1 - axis] = cell % space.extent[axis];
    cell /= space.extent[axis];
  }
}
