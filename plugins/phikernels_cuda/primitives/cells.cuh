// Sites are [axes, rows] of T: the batch, and then the spatial axes. A cell is a site's number in its grid.
#include "runtime/common.cuh"

constexpr int MOST_AXES = 5;

struct Grid {
  i64 axes, extent[5];
};
static_assert(sizeof(Grid) == (1 + MOST_AXES) * sizeof(i64));

// A hash table from a cell to its row plus one, in which 0 marks an empty slot.
struct CellTable {
  const i64* cells;
  int* entries;
  i64 slots;

  DEVICE int row_of(i64 cell) const {
    for (i64 slot = first_slot(cell, slots);; slot = next_slot(slot, slots)) {
      int row = entries[slot] - 1;
      if (row < 0 || cells[row] == cell) return row;
    }
  }
};
