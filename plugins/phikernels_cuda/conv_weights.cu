// The gradient of a sparse convolution's weights: for each tap, the sum over its pairs of an outer product.
// The pairs are cut into runs, whose partial sums are then added in a fixed order.
#include "tiles.cuh"

// The pairs, listed tap by tap, are cut wherever a tap starts and at every multiple of `length`. Some runs are empty.
struct Runs {
  const int *sources, *targets;
  const i64* tap_starts;
  i64 taps, length, count;

  DEVICE i64 first_of(i64 tap) const { return tap_starts[tap] / length + tap; }
  DEVICE void find(i64 run, i64& begin, i64& end) const {
    i64 tap = count_leading(taps, [&](i64 each) { return first_of(each) <= run; }) - 1;
    begin = max(tap_starts[tap], (run - tap) * length);
    end = min(tap_starts[tap + 1], (run - tap + 1) * length);
  }
};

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

  auto inputs_of = [&](i64 pair) {
    const T* from = x + (runs.sources[pair] * channels.groups + group) * channels.depth + top;
    return load_part<4>(from, channels.depth - top);
  };
  auto grads_of = [&](i64 pair, i64 column) {
    const T* from = out_grad + (runs.targets[pair] * channels.groups + group) * channels.width + column;
    return load_part<SPAN>(from, channels.width - column);
  };
  Sums sums = {};
#if TENSOR_CORES
  for (i64 first = begin; first < end; first += 16) {
    Vec<T, 4> inputs[4] = {};
    Vec<T, SPAN> grads[4] = {};
    UNROLL for (int k = 0; k < 4; k++) {
      i64 pair = first + 4 * member() + k;
      if (pair >= end) continue;
      inputs[k] = inputs_of(pair);
      grads[k] = grads_of(pair, left + SPAN * quad());
    }
    UNROLL for (int j = 0; j < SPAN; j++) {
      add_products(sums, j, [&](int i, int k) { return inputs[k][i]; }, [&](int k) { return grads[k][j]; });
    }
  }
#else
  _Pragma("unroll 2") for (i64 pair = begin; pair < end; pair++) {
    Vec<T, 4> inputs = inputs_of(pair);
    UNROLL for (int half = 0; half < 2; half++) {
      Vec<T, SPAN> grads = grads_of(pair, left + first_column(half));
      UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int j = 0; j < SPAN; j++) sums[i][half][j] += inputs[i] * grads[j];
      }
    }
  }
#endif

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
