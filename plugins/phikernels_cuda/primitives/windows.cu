// Finds the rulebook of a sparse convolution or pooling, in a grid of AXES spatial axes.
#include "primitives/cells.cuh"

// The rows that one warp looks through for one tap.
constexpr int STRIP = 128;

// A tap's place along each axis.
struct Steps {
  int along[AXES];
};

// On each axis, the output is (input * multiplier + padding - step * dilation) / divisor, if that is whole. The stride
// is the divisor. For transposed windows it is the multiplier, and the padding and the dilation are negated.
struct Window {
  Grid out_grid;
  i64 taps, size[4], padding[4], dilation[4], multiplier[4], divisor[4];

  DEVICE Steps steps_of(u32 tap) const {
    Steps steps;
    UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
      steps.along[axis] = tap % (u32)size[axis];
      tap /= (u32)size[axis];
    }
    return steps;
  }

  // The output coordinate that reads `along` through a step of an axis, or -1. What is divided fits in an int.
  DEVICE int reader_along(int axis, int step, int along) const {
    i64 shift = padding[axis] - step * dilation[axis];
    u32 gap = divisor[axis], extent = out_grid.extent[axis + 1];
    if (gap > 1) {
      int scaled = along + (int)shift;
      return scaled < 0 || (u32)scaled % gap || (u32)scaled / gap >= extent ? -1 : (int)((u32)scaled / gap);
    }
    u64 reader = (i64)along * (int)multiplier[axis] + shift;
    return reader < extent ? (int)reader : -1;
  }
};
static_assert(AXES <= 4);

struct Search {
  Window window;
  // The output sites. It has no entries while they are still unknown.
  CellTable outputs;
  const T* sites;
  i64 rows;
  // What find_readers wrote, with its columns in `order`. If it is not null, it is read in place of the sites.
  const int *readers, *order;

  DEVICE u32 strips() const { return divide_up(rows, STRIP); }
  DEVICE i64 tasks() const { return window.taps * strips(); }

  // What reads a row through a tap: an output row if they are known, and otherwise an output cell; or -1.
  DEVICE i64 reader_of(i64 row, const Steps& steps) const {
    i64 cell = sites[row];
    UNROLL for (int axis = 0; axis < AXES; axis++) {
      int along = window.reader_along(axis, steps.along[axis], sites[(axis + 1) * rows + row]);
      if (along < 0) return -1;
      cell = cell * window.out_grid.extent[axis + 1] + along;
    }
    return outputs.entries ? outputs.row_of(cell) : cell;
  }

  // A warp's task is one tap and one strip. This calls found(how many pairs came before, tap, row, reader) for each
  // of its pairs, and returns their number.
  template <class Found>
  DEVICE int visit(i64 task, Found found) const {
    int tap = task / strips();
    u32 first = (task - (i64)tap * strips()) * STRIP;
    if (readers) {
      auto reader_at = [&](u32 at) { return readers[tap * rows + at] - 1; };
      return scan(first, reader_at, [&](int before, u32 at, i64 reader) { found(before, tap, order[at], reader); });
    }
    Steps steps = window.steps_of(tap);
    auto reader_at = [&](u32 row) { return reader_of(row, steps); };
    return scan(first, reader_at, [&](int before, u32 row, i64 reader) { found(before, tap, row, reader); });
  }

  template <class Reader, class Found>
  DEVICE int scan(u32 first, Reader reader_at, Found found) const {
    int pairs = 0;
    for (u32 start = first; start < first + STRIP && start < rows; start += WARP) {
      u32 row = start + lane_number();
      auto reader = row < rows ? reader_at(row) : -1;
      u32 hits = __ballot_sync(ALL_LANES, reader >= 0);
      if (reader >= 0) found(pairs + __popc(hits & ((1u << lane_number()) - 1)), row, reader);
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
    for (int tap = 0; tap < search.window.taps; tap++) pairs += search.reader_of(row, search.window.steps_of(tap)) >= 0;
  } else {
    pairs = 1;
    UNROLL for (int axis = 0; axis < AXES; axis++) {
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

// `ends` is the running sum of the counts, so the pairs come out by tap, and then by input row or in the search's
// `order`. `taps` may be null. So may `tap_starts`, which starts as zeros.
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

// Fills [taps, rows], which starts as zeros, with the row plus one that reads each row through a submanifold window.
// Where one row reads another, that one reads it through the opposite tap, so the taps past the centre need no search.
KERNEL find_readers(Search search, int* readers) {
  i64 task = thread_number() / WARP, last_tap = search.window.taps - 1;
  if (task >= (last_tap / 2 + 1) * search.strips()) return;
  search.visit(task, [&](int, int tap, i64 row, i64 reader) {
    readers[tap * search.rows + row] = reader + 1;
    readers[(last_tap - tap) * search.rows + reader] = row + 1;
  });
}
