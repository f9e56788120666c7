// From points to the cells that hold them, and from a voxel's gradient back to its points.
#include "runtime/common.cuh"

// All in the order x, y, z.
struct Voxels {
  double size[3], origin[3];
  i64 extent[3];
};

// A point outside the grid gets -1.
KERNEL find_cells(Voxels voxels, const T* points, i64 count, i64 width, i64* cells) {
  i64 point = thread_number();
  if (point >= count) return;
  i64 cell = 0;
  UNROLL for (int axis = 2; axis >= 0; axis--) {
    double along = floor(((double)widen(points[point * width + axis]) - voxels.origin[axis]) / voxels.size[axis]);
    // A NaN fails both comparisons.
    bool inside = cell >= 0 && along >= 0 && along < voxels.extent[axis];
    cell = inside ? cell * voxels.extent[axis] + (i64)along : -1;
  }
  cells[point] = cell;
}

// `counts` starts as zeros.
KERNEL count_points(const int* rows, i64 count, int* counts) {
  i64 point = thread_number();
  if (point < count && rows[point] >= 0) atomicAdd(counts + rows[point], 1);
}

KERNEL share_among_points(const T* out_grad, const int* rows, const int* counts, i64 size, i64 width, T* points_grad) {
  i64 at = thread_number();
  if (at >= size) return;
  i64 row = rows[at / width];
  points_grad[at] = narrow(row < 0 ? 0 : widen(out_grad[row * width + at % width]) / (Acc)counts[row]);
}
