// Converts between sites and cells, and fills a CellTable.
#include "primitives/cells.cuh"

// A site outside the grid gets -1. Its coordinates are `pitch` elements apart.
KERNEL flatten(Grid grid, const T* sites, i64 pitch, i64 rows, i64* cells) {
  i64 row = thread_number();
  if (row >= rows) return;
  i64 cell = 0;
  UNROLL for (int axis = 0; axis < MOST_AXES; axis++) {
    if (axis >= grid.axes) break;
    i64 along = sites[axis * pitch + row];
    cell = cell >= 0 && along >= 0 && along < grid.extent[axis] ? cell * grid.extent[axis] + along : -1;
  }
  cells[row] = cell;
}

KERNEL unflatten(Grid grid, const i64* cells, i64 rows, T* sites) {
  i64 row = thread_number();
  if (row >= rows) return;
  i64 cell = cells[row];
  UNROLL for (int axis = MOST_AXES - 1; axis >= 0; axis--) {
    if (axis >= grid.axes) continue;
    sites[axis * rows + row] = cell % grid.extent[axis];
    cell /= grid.extent[axis];
  }
}

// `faults` counts the sites that are outside the grid or repeated.
KERNEL insert_cells(CellTable table, i64 rows, int* faults) {
  i64 row = thread_number();
  if (row >= rows) return;
  i64 cell = table.cells[row];
  for (i64 slot = first_slot(cell, table.slots); cell >= 0; slot = next_slot(slot, table.slots)) {
    int other = atomicCAS(table.entries + slot, 0, (int)row + 1) - 1;
    if (other < 0) return;
    if (table.cells[other] == cell) break;
  }
  atomicAdd(faults, 1);
}
