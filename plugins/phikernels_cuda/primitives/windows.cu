// Finds the rulebook of a sparse convolution or pooling.
#include "primitives/cells.cuh"

// The rows that one warp looks through for one tap.
constexpr int STRIP = 128;

struct Window {
  Grid out_grid;
  i64 size[3], padding[3], dilation[3], stride[3];

  DEVICE int taps() const { return size[0] * size[1] * size[2]; }

  // The output coordinate that reads `along` through step `step` of an axis, or -1. A padded axis fits in an int.
  DEVICE int reader_along(int axis, int step, int along) const {
    int scaled = along + (int)(padding[axis] - step * dilation[axis]), gap = stride[axis];
    return scaled < 0 || scaled % gap || scaled / gap >= out_grid.extent[axis + 1] ? -1 : scaled / gap;
  }
};

struct Search {
  Window window;
  // The output sites. It has no entries while they are still unknown.
  CellTable outputs;
  const T* sites;
  i64 rows;

  DEVICE i64 strips() const { return divide_up(rows, STRIP); }
  DEVICE i64 tasks() const { return window.taps() * strips(); }

  // What reads a row through a tap: an output row if they are known, and otherwise an output cell; or -1.
  DEVICE i64 reader_of(i64 row, int tap) const {
    int height = window.size[1], width = window.size[2];
    int steps[3] = {tap / width / height, tap / width % height, tap % width};
    i64 cell = sites[row];
    UNROLL for (int axis = 0; axis < 3; axis++) {
      int along = window.reader_along(axis, steps[axis], sites[(axis + 1) * rows + row]);
      if (along < 0) return -1;
      cell = cell * window.out_grid.extent[axis + 1] + along;
    }
    return outputs.entries ? outputs.row_of(cell) : cell;
  }

  // A warp's task is one tap and one strip. This calls found(how many pairs came before, tap, row, reader) for each
  // of its pairs, and returns their number.
  template <class Found>
  DEVICE int visit(i64 task, Found found) const {
    i64 first = task % strips() * STRIP;
    int tap = task / strips(), pairs = 0;
    for (i64 start = first; start < min(rows, first + STRIP); start += WARP) {
      i64 row = start + lane_number(), reader = row < rows ? reader_of(row, tap) : -1;
      u32 hits = __ballot_sync(ALL_LANES, reader >= 0);
      if (reader >= 0) found(pairs + __popc(hits & ((1u << lane_number()) - 1)), tap, row, reader);
      pairs += __popc(hits);
    }
    return pairs;
  }
};

// Counts all the pairs with no scratch memory, so that a limit can be checked first.
KERNEL total_pairs(Search search, i64* total) {
  i64 row = thread_number();
  if (row >= search.rows) return;
  u64 pairs = 0;
  if (search.outputs.entries) {
    for (int tap = 0; tap < search.window.taps(); tap++) pairs += search.reader_of(row, tap) >= 0;
  } else {
    pairs = 1;
    UNROLL for (int axis = 0; axis < 3; axis++) {
      int along = search.sites[(axis + 1) * search.rows + row], readers = 0;
      for (int step = 0; step < search.window.size[axis]; step++) {
        readers += search.window.reader_along(axis, step, along) >= 0;
      }
      pairs *= readers;
    }
  }
  atomicAdd((u64*)total, pairs);
}

KERNEL count_pairs(Search search, int* counts) {
  i64 task = thread_number() / WARP;
  if (task >= search.tasks()) return;
  int pairs = search.visit(task, [](int, int, i64, i64) {});
  if (!lane_number()) counts[task] = pairs;
}

// count_pairs, which also lists each output cell once, in no fixed order. `seen` is a hash set of cells plus one.
// `totals` receives the numbers of pairs and of output cells. Both start as zeros.
KERNEL find_output_cells(Search search, i64* seen, i64 slots, i64* cells, int* totals, int* counts) {
  i64 task = thread_number() / WARP;
  if (task >= search.tasks()) return;
  int pairs = search.visit(task, [&](int, int, i64, i64 cell) {
    for (i64 slot = first_slot(cell, slots);; slot = next_slot(slot, slots)) {
      i64 held = atomicCAS((u64*)seen + slot, 0ull, (u64)cell + 1);
      if (!held) cells[atomicAdd(totals + 1, 1)] = cell;
      if (!held || held == cell + 1) return;
    }
  });
  if (!lane_number()) atomicAdd(totals, counts[task] = pairs);
}

// `ends` is the running sum of the counts, so the pairs come out by tap and then input row. `taps` may be null.
// So may `tap_starts`, which starts as zeros.
KERNEL write_pairs(Search search, const i64* ends, int* taps, int* inputs, int* outputs, i64* tap_starts) {
  i64 task = thread_number() / WARP;
  if (task >= search.tasks()) return;
  if (tap_starts && !lane_number() && (task + 1) % search.strips() == 0) {
    tap_starts[(task + 1) / search.strips()] = ends[task];
  }
  i64 first = task ? ends[task - 1] : 0;
  search.visit(task, [&](int earlier, int tap, i64 row, i64 reader) {
    if (taps) taps[first + earlier] = tap;
    inputs[first + earlier] = row;
    outputs[first + earlier] = reader;
  });
}

// [taps, rows]: the output row plus one that reads each row, or 0.
KERNEL find_readers(Search search, int* readers) {
  i64 at = thread_number();
  if (at < search.window.taps() * search.rows) readers[at] = search.reader_of(at % search.rows, at / search.rows) + 1;
}
