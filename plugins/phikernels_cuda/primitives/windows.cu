// Finds the rulebook of a sparse convolution or pooling. Sites are [4, rows] of T: batch, z, y, x.
#include "runtime/common.cuh"

// As in windows.py.
constexpr int STRIP = 128;

struct Grid {
  i64 extent[4];
};

struct Window {
  Grid out_grid;
  i64 size[3], padding[3], dilation[3], stride[3];
};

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

// A site outside the grid gets -1.
KERNEL flatten(Grid grid, const T* sites, i64 rows, i64* cells) {
  i64 row = thread_number();
  if (row >= rows) return;
  i64 cell = 0;
  UNROLL for (int axis = 0; axis < 4; axis++) {
    i64 along = sites[axis * rows + row];
    cell = cell >= 0 && along >= 0 && along < grid.extent[axis] ? cell * grid.extent[axis] + along : -1;
  }
  cells[row] = cell;
}

KERNEL unflatten(Grid grid, const i64* cells, i64 rows, T* sites) {
  i64 row = thread_number();
  if (row >= rows) return;
  i64 cell = cells[row];
  UNROLL for (int axis = 3; axis >= 0; axis--) {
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

// The output cell that reads a site through the tap at `shift`, or -1. A padded axis fits in an int.
DEVICE i64 reader_of(const Window& window, const int* shift, const T* site, i64 rows) {
  i64 cell = site[0];
  UNROLL for (int axis = 0; axis < 3; axis++) {
    int scaled = (int)site[(axis + 1) * rows] + shift[axis], stride = window.stride[axis];
    i64 extent = window.out_grid.extent[axis + 1];
    if (scaled < 0 || scaled % stride || scaled / stride >= extent) return -1;
    cell = cell * extent + scaled / stride;
  }
  return cell;
}

// A warp takes one tap and one strip of rows. It calls found(how many pairs came before, tap, row, target) for each
// pair, and returns their number. A target is an output row if there is a table, and otherwise an output cell.
template <class Found>
DEVICE int visit_strip(const Window& window, const CellTable& table, const T* sites, i64 rows, i64 task, Found found) {
  i64 strips = divide_up(rows, STRIP), first = task % strips * STRIP;
  int tap = task / strips, shift[3], rest = tap, pairs = 0;
  UNROLL for (int axis = 2; axis >= 0; axis--) {
    shift[axis] = window.padding[axis] - rest % (int)window.size[axis] * window.dilation[axis];
    rest /= (int)window.size[axis];
  }
  for (i64 start = first; start < min(rows, first + STRIP); start += WARP) {
    i64 row = start + lane_number();
    i64 target = row < rows ? reader_of(window, shift, sites + row, rows) : -1;
    if (target >= 0 && table.entries) target = table.row_of(target);
    u32 hits = __ballot_sync(ALL_LANES, target >= 0);
    if (target >= 0) found(pairs + __popc(hits & ((1u << lane_number()) - 1)), tap, row, target);
    pairs += __popc(hits);
  }
  return pairs;
}

KERNEL count_pairs(Window window, CellTable table, const T* sites, i64 rows, i64 tasks, int* counts) {
  i64 task = thread_number() / WARP;
  if (task >= tasks) return;
  int pairs = visit_strip(window, table, sites, rows, task, [](int, int, i64, i64) {});
  if (!lane_number()) counts[task] = pairs;
}

// `ends` is the running sum of the counts, so `pairs`, [3, total], comes out by tap and then input row.
// Without a table, its last row is left for later, and the targets go to `out_cells`.
KERNEL write_pairs(Window window, CellTable table, const T* sites, i64 rows, i64 tasks, const i64* ends, int* pairs,
                   i64* out_cells) {
  i64 task = thread_number() / WARP;
  if (task >= tasks) return;
  i64 first = task ? ends[task - 1] : 0, total = ends[tasks - 1];
  visit_strip(window, table, sites, rows, task, [&](int earlier, int tap, i64 row, i64 target) {
    i64 pair = first + earlier;
    pairs[pair] = tap;
    pairs[total + pair] = row;
    if (table.entries) pairs[2 * total + pair] = target;
    else out_cells[pair] = target;
  });
}
