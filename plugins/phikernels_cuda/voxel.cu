// From points to the cells that hold them.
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
