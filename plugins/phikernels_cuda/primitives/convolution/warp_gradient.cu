// The gradient of a sparse convolution's weights, with a warp for each tile of each run.
#include "primitives/convolution/runs.cuh"
#include "primitives/convolution/warp_tiles.cuh"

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

// Sums the outer products of the pairs from `begin` to `end`, for the channels from `top` and `left` of one group.
DEVICE void add_pairs(Sums& sums, const Channels& channels, const Runs& runs, const T* x, const T* out_grad, i64 group,
                      i64 top, i64 left, i64 begin, i64 end) {
  // Each lane fetches one pair, a turn ahead, so that the warp does not wait for an index and then for its row.
  Pair upcoming = runs.pair(begin + lane_number(), end);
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
}

// A warp takes one run, and 32 input channels by COLUMNS output channels of one group.
KERNEL sum_runs(Channels channels, Runs runs, const T* __restrict__ x, const T* __restrict__ out_grad,
                Acc* __restrict__ partials) {
  i64 across = divide_up(channels.width, COLUMNS), down = divide_up(channels.depth, WARP);
  i64 warp = thread_number() / WARP, run = warp / (across * down * channels.groups);
  i64 left = warp % across * COLUMNS, top = warp / across % down * WARP + 4 * quad();
  i64 group = warp / (across * down) % channels.groups, begin, end;
  if (!runs.find(run, begin, end)) return;

  for (i64 part = begin; part == begin || part < end; part += PART_TERMS) {
    Sums sums = {};
    add_pairs(sums, channels, runs, x, out_grad, group, top, left, part, min(part + PART_TERMS, end));
    UNROLL for (int i = 0; i < 4; i++) {
      if (top + i >= channels.depth) continue;
      Acc* row = partials + ((run * channels.depth + top + i) * channels.groups + group) * channels.width;
      UNROLL for (int half = 0; half < 2; half++) {
        i64 column = left + first_column(half);
        Vec<Acc, SPAN> total = load_part<SPAN>(row + column, part == begin ? 0 : channels.width - column);
        UNROLL for (int j = 0; j < SPAN; j++) total[j] += sums[i][half][j];
        store_part(row + column, total, channels.width - column);
      }
    }
  }
}

// For groups too narrow to fill a tile: a thread for each element of `partials`.
KERNEL sum_runs_directly(Channels channels, Runs runs, const T* x, const T* out_grad, Acc* partials) {
  i64 out_width = channels.groups * channels.width, at = thread_number();
  i64 channel = at % out_width, k = at / out_width % channels.depth, run = at / out_width / channels.depth;
  i64 group = channel / channels.width, begin, end;
  if (!runs.find(run, begin, end)) return;
  LongSum sum;
  for (i64 pair = begin; pair < end; pair++) {
    Acc input = widen(x[(runs.sources[pair] * channels.groups + group) * channels.depth + k]);
    sum.add(input * widen(out_grad[runs.targets[pair] * out_width + channel]));
  }
  partials[at] = sum.total();
}
