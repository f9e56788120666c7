// Sites are [4, rows] of T: batch, z, y, x. A cell is a site's number in its grid.
#include "runtime/common.cuh"

constexpr int MOST_AXES = 4;

struct Grid {
  i64 extent[4];
};
static_assert(sizeof(Grid) == MOST_AXES * sizeof(i64));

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
