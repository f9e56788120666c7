// Other forms of a rulebook's [3, count] table of (tap, input row, output row).
#include "runtime/common.cuh"

KERNEL reorder(const int* table, const int* order, i64 count, int* reordered) {
  i64 at = thread_number();
  if (at < 3 * count) reordered[at] = table[at / count * count + order[at % count]];
}

KERNEL find_tap_starts(const int* taps, i64 count, i64 volume, i64* starts) {
  i64 tap = thread_number();
  if (tap <= volume) starts[tap] = count_leading(count, [&](i64 pair) { return taps[pair] < tap; });
}

// The masks only bring like rows together, so it does no harm that the taps of a large kernel share bits.
KERNEL mark_taps(const int* taps, const int* targets, i64 count, int* masks) {
  i64 pair = thread_number();
  if (pair < count) atomicOr(masks + targets[pair], 1 << taps[pair] % 31);
}

KERNEL invert(const int* order, i64 rows, int* positions) {
  i64 position = thread_number();
  if (position < rows) positions[order[position]] = position;
}

// No row occurs twice under one tap, so no two threads write the same entry.
KERNEL fill_neighbours(const int* taps, const int* sources, const int* targets, i64 count, const int* positions,
                       i64 rows, int* neighbours) {
  i64 pair = thread_number();
  if (pair < count) neighbours[taps[pair] * rows + positions[targets[pair]]] = sources[pair] + 1;
}
