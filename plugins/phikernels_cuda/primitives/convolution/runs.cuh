// The gradient of a sparse convolution's weights is, for each tap, the sum over its pairs of an outer product.
// The pairs are cut into runs, whose partial sums are then added in a fixed order.
#include "primitives/convolution/operands.cuh"

// A run's length is a multiple of this.
constexpr int RUN_UNIT = 64;

struct Pair {
  int source, target;
};

// The pairs, listed tap by tap, are cut into about `wanted` equal runs, and also wherever a tap starts. Some runs are
// empty. Their length is worked out here, since the host may not know how many pairs there are.
struct Runs {
  const int *sources, *targets;
  const i64* tap_starts;
  i64 taps, wanted;

  DEVICE Pair pair(i64 at, i64 end) const { return at < end ? Pair{sources[at], targets[at]} : Pair{-1, -1}; }
  DEVICE u32 length() const { return (tap_starts[taps] / (wanted * RUN_UNIT) + 1) * RUN_UNIT; }
  DEVICE i64 first_of(i64 tap, u32 length) const { return (u32)tap_starts[tap] / length + tap; }

  // Returns false if there is no such run.
  DEVICE bool find(i64 run, i64& begin, i64& end) const {
    u32 each = length();
    if (run >= first_of(taps, each)) return false;
    i64 tap = count_leading(taps, [&](i64 earlier) { return first_of(earlier, each) <= run; }) - 1;
    begin = max(tap_starts[tap], (run - tap) * each);
    end = min(tap_starts[tap + 1], (run - tap + 1) * each);
    return true;
  }
};

// `partials` is [runs, depth, groups * width], with a run where the kernel has a tap.
KERNEL add_runs(Runs runs, const Acc* partials, i64 per_tap, T* kernel_grad) {
  i64 at = thread_number(), tap = at / per_tap, element = at % per_tap;
  if (tap >= runs.taps) return;
  u32 length = runs.length();
  Acc total = 0;
  for (i64 run = runs.first_of(tap, length), end = runs.first_of(tap + 1, length); run < end; run++) {
    total += partials[run * per_tap + element];
  }
  kernel_grad[at] = narrow(total);
}
