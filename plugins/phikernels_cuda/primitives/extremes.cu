// Finds the least and the greatest value in each column of a matrix.
#include "runtime/common.cuh"

constexpr u64 SIGN = 1ull << 63;

// An integer that rises with the value, so that atomicMax works on it. A NaN lies beyond the infinity of its sign.
DEVICE u64 key_of(double value) {
  u64 bits = __double_as_longlong(value);
  return bits & SIGN ? ~bits : bits | SIGN;
}

// `keys` is `[2, columns]` and starts as zeros. It gets the complements of the least keys, and the greatest keys.
KERNEL find_extreme_keys(const T* values, i64 rows, i64 columns, i64 teams, i64* keys) {
  i64 thread = thread_number();
  if (thread >= teams * columns) return;
  u64 least = ~0ull, greatest = 0;
  for (i64 at = thread; at < rows * columns; at += teams * columns) {
    u64 key = key_of(widen(values[at]));
    least = min(least, key), greatest = max(greatest, key);
  }
  atomicMax((u64*)keys + thread % columns, ~least);
  atomicMax((u64*)keys + columns + thread % columns, greatest);
}

KERNEL decode_keys(const i64* keys, i64 columns, T* extremes) {
  i64 at = thread_number();
  if (at >= 2 * columns) return;
  u64 key = at < columns ? ~keys[at] : keys[at];
  union {
    u64 bits;
    double value;
  } both = {key & SIGN ? key ^ SIGN : ~key};
  extremes[at] = narrow((Acc)both.value);
}
