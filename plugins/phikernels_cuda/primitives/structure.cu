// Checks the index arrays of tensors, and expands sparse and ragged ones. A check sets `faults`, which starts as 0.
#include "runtime/common.cuh"

KERNEL check_offsets(const i64* offsets, i64 count, i64 rows, int* faults) {
  i64 at = thread_number();
  if (at >= count) return;
  bool is_in_order = at ? offsets[at - 1] <= offsets[at] : offsets[at] == 0;
  if (!is_in_order || (at == count - 1 && offsets[at] != rows)) atomicOr(faults, 1);
}

KERNEL check_sorted(const i64* values, i64 count, int* faults) {
  i64 at = thread_number();
  if (at && at < count && values[at - 1] > values[at]) atomicOr(faults, 1);
}

KERNEL check_equal(const i64* first, const i64* second, i64 size, int* faults) {
  i64 at = thread_number();
  if (at < size && first[at] != second[at]) atomicOr(faults, 1);
}

// Each row's place once every sequence is padded to `longest` rows.
KERNEL find_padded_rows(const i64* offsets, i64 sequences, i64 rows, i64 longest, i64* places) {
  i64 row = thread_number();
  if (row >= rows) return;
  i64 sequence = segment_of(offsets, sequences, row);
  places[row] = sequence * longest + row - offsets[sequence];
}

// Rows of any dtype.
struct RowCopy {
  const char* source;
  char* target;
  i64 rows, row_bytes;
};

// A thread copies up to 16 bytes.
KERNEL place_rows(RowCopy copy, const i64* places) {
  i64 chunks = divide_up(copy.row_bytes, 16), row = thread_number() / chunks, first = thread_number() % chunks * 16;
  if (row >= copy.rows) return;
  auto bytes = load_part<16>(copy.source + row * copy.row_bytes + first, copy.row_bytes - first);
  store_part(copy.target + places[row] * copy.row_bytes + first, bytes, copy.row_bytes - first);
}
