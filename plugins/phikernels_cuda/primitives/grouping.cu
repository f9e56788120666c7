// Turns sorted keys into segments. `order` always lists the items by rising key.
#include "runtime/common.cuh"

KERNEL find_offsets(const int* keys, const int* order, i64 items, i64 segments, i64* offsets) {
  i64 segment = thread_number();
  if (segment > segments) return;
  offsets[segment] = count_leading(items, [&](i64 position) { return keys[order[position]] < segment; });
}

KERNEL find_lengths(const i64* offsets, i64 segments, int* lengths) {
  i64 segment = thread_number();
  if (segment < segments) lengths[segment] = offsets[segment + 1] - offsets[segment];
}

// `longest` starts as 0, and stays so unless a length is above `least`. That spares most threads the atomic.
KERNEL find_longest(const i64* offsets, i64 segments, i64 least, int* longest) {
  i64 segment = thread_number(), length = segment < segments ? offsets[segment + 1] - offsets[segment] : 0;
  if (length > least) atomicMax(longest, (int)length);
}

KERNEL find_owners(const i64* offsets, i64 segments, i64 rows, int* owners) {
  i64 row = thread_number();
  if (row < rows) owners[row] = segment_of(offsets, segments, row);
}

// Negative keys belong to no segment.
KERNEL mark_new_keys(const i64* keys, const int* order, i64 items, int* is_new) {
  i64 position = thread_number();
  if (position >= items) return;
  i64 key = keys[order[position]];
  is_new[position] = key >= 0 && (!position || keys[order[position - 1]] != key);
}

// `seen` is the running sum of the marks.
KERNEL rank_keys(const int* order, const i64* seen, i64 items, int* ranks) {
  i64 position = thread_number();
  if (position < items) ranks[order[position]] = seen[position] - 1;
}

// rank_keys, which also lists the distinct keys and where each starts.
KERNEL number_keys(const i64* keys, const int* order, const i64* seen, i64 items, i64* distinct, int* ranks,
                   i64* offsets) {
  i64 position = thread_number();
  if (position >= items) return;
  i64 rank = seen[position] - 1;
  ranks[order[position]] = rank;
  if (seen[position] != (position ? seen[position - 1] : 0)) {
    distinct[rank] = keys[order[position]];
    offsets[rank] = position;
  }
  if (position == items - 1) offsets[rank + 1] = items;
}
