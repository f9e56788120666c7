// The gradient of a sparse convolution's weights: for each tap, the sum over its pairs of an outer product.
// The pairs are cut into runs, whose partial sums are then added in a fixed order.
#include "primitives/tiles.cuh"

struct Pair {
  int source, target;
};

// The pairs, listed tap by tap, are cut wherever a tap starts and at every multiple of `length`. Some runs are empty.
struct Runs {
  const int *sources, *targets;
  const i64* tap_starts;
  i64 taps, length, count;

  DEVICE Pair pair(i64 at, i64 end) const { return at < end ? Pair{sources[at], targets[at]} : Pair{-1, -1}; }
  DEVICE i64 first_of(i64 tap) const { return tap_starts[tap] / length + tap; }
  DEVICE void find(i64 run, i64& begin, i64& end) const {
    i64 tap = count_leading(taps, [&](i64 each) { return first_of(each) <= run; }) - 1;
    begin = max(tap_starts[tap], (run - tap) * length);
    end = min(tap_starts[tap + 1], (run - tap + 1) * length);
  }
};

// The pairs whose rows are all asked for before any is used. Off tensor cores, as many as the registers hold.
constexpr int STEP = TENSOR_CORES ? 16 : sizeof(T) * SPAN > 32 ? 1 : sizeof(T) * SPAN > 16 ? 2 : 4;

// Adds the outer products of the pairs that STEP lanes hold, from the lane `first`.
template <class Inputs, class Grads>
DEVICE void add_step(Sums& sums, i64 left, int first, Inputs inputs_of, Grads grads_of) {
#if TENSOR_CORES
  Vec<T, 4> inputs[4];
  Vec<T, SPAN> grads[4];
  UNROLL for (int k = 0; k < 4; k++) {
    inputs[k] = inputs_of(first + 4 * member() + k);
    grads[k] = grads_of(first + 4 * member() + k, left + SPAN * quad());
  }
  UNROLL for (int j = 0; j < SPAN; j++) {
    add_products(sums, j, [&](int i, int k) { return inputs[k][i]; }, [&](int k) { return grads[k][j]; });
  }
#else
  Vec<T, 4> inputs[STEP];
  Vec<T, SPAN> grads[STEP][2];
  UNROLL for (int k = 0; k < STEP; k++) {
    inputs[k] = inputs_of(first + k);
    UNROLL for (int half = 0; half < 2; half++) grads[k][half] = grads_of(first + k, left + first_column(half));
  }
  UNROLL for (int k = 0; k < STEP; k++) {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int j = 0; j < SPAN; j++) sums[i][half][j] += inputs[k][i] * grads[k][half][j];
      }
    }
  }
#endif
}

// A warp takes one run, and 32 input channels by COLUMNS output channels of one group.
// `partials` is [runs, depth, groups * width], with a run where the kernel has a tap.
KERNEL sum_runs(Channels channels, Runs runs, const T* __restrict__ x, const T* __restrict__ out_grad,
                Acc* __restrict__ partials) {
  i64 across = divide_up(channels.width, COLUMNS), down = divide_up(channels.depth, WARP);
  i64 warp = thread_number() / WARP, run = warp / (across * down * channels.groups);
  if (run >= runs.count) return;
  i64 left = warp % across * COLUMNS, top = warp / across % down * WARP + 4 * quad();
  i64 group = warp / (across * down) % channels.groups, begin, end;
  runs.find(run, begin, end);

  // Each lane fetches one pair, a turn ahead, so that the warp does not wait for an index and then for its row.
  Pair upcoming = runs.pair(begin + lane_number(), end);
  Sums sums = {};
  for (i64 first = begin; first < end; first += WARP) {
    Pair own = upcoming;
    upcoming = runs.pair(first + WARP + lane_number(), end);
    auto inputs_of = [&](int holder) {
      int row = __shfl_sync(ALL_LANES, own.source, holder);
      const T* from = x + (row * channels.groups + group) * channels.depth + top;
      return load_part<4>(from, row < 0 ? 0 : channels.depth - top);
    };
    auto grads_of = [&](int holder, i64 column) {
      int row = __shfl_sync(ALL_LANES, own.target, holder);
      const T* from = out_grad + (row * channels.groups + group) * channels.width + column;
      return load_part<SPAN>(from, row < 0 ? 0 : channels.width - column);
    };
    _Pragma("unroll 1") for (int step = 0; step < WARP && first + step < end; step += STEP) {
      add_step(sums, left, step, inputs_of, grads_of);
    }
  }

  UNROLL for (int i = 0; i < 4; i++) {
    if (top + i >= channels.depth) continue;
    Acc* row = partials + ((run * channels.depth + top + i) * channels.groups + group) * channels.width;
    UNROLL for (int half = 0; half < 2; half++) {
      i64 column = left + first_column(half);
      store_part(row + column, sums[i][half], channels.width - column);
    }
  }
}

// For groups too narrow to fill a tile: a thread for each element of `partials`.
KERNEL sum_runs_directly(Channels channels, Runs runs, const T* x, const T* out_grad, Acc* partials) {
  i64 out_width = channels.groups * channels.width, at = thread_number();
  i64 channel = at % out_width, k = at / out_width % channels.depth, run = at / out_width / channels.depth;
  if (run >= runs.count) return;
  i64 group = channel / channels.width, begin, end;
  runs.find(run, begin, end);
  Acc total = 0;
  for (i64 pair = begin; pair < end; pair++) {
    Acc input = widen(x[(runs.sources[pair] * channels.groups + group) * channels.depth + k]);
    total += input * widen(out_grad[runs.targets[pair] * out_width + channel]);
  }
  partials[at] = total;
}

KERNEL add_runs(Runs runs, const Acc* partials, i64 per_tap, T* kernel_grad) {
  i64 at = thread_number(), tap = at / per_tap, element = at % per_tap;
  if (tap >= runs.taps) return;
  Acc total = 0;
  for (i64 run = runs.first_of(tap), end = runs.first_of(tap + 1); run < end; run++) {
    total += partials[run * per_tap + element];
  }
  kernel_grad[at] = narrow(total);
}
