// Softmax within groups of rows: a reduction for each segment, and then a pass over the elements.
#include "primitives/segments.cuh"

static_assert(PACK == 1, "scores have a column for each head, which is too few for wide loads");

// The sum of exp(score - top), where `top` is the largest score so far.
struct Normaliser {
  Acc top, total;

  // Equal infinities must not be subtracted.
  DEVICE Acc total_below(Acc higher) const { return total * exp(top == higher ? 0 : top - higher); }
};

struct Normalise {
  typedef Normaliser Partial;
  const T* x;
  const int* order;
  Normaliser* normalisers;
  i64 width;

  DEVICE Normaliser identity() const { return {lowest(), 0}; }
  DEVICE Normaliser join(Normaliser a, Normaliser b) const {
    Acc top = larger(a.top, b.top);
    return {top, a.total_below(top) + b.total_below(top)};
  }
  DEVICE Pack<Normaliser> read(i64, i64 position, i64 column) const {
    return {{{widen(x[order[position] * width + column]), 1}}};
  }
  DEVICE void write(i64 segment, i64 column, i64, Pack<Normaliser> found) const {
    // An infinite top makes the whole column NaN.
    found[0].total += found[0].top - found[0].top;
    normalisers[segment * width + column] = found[0];
  }
};

KERNEL normalise(Segments segments, const T* x, const int* order, Acc* normalisers) {
  reduce_segments(segments, Normalise{x, order, (Normaliser*)normalisers, segments.width});
}

KERNEL softmax(const T* x, const int* ids, const Acc* normalisers, i64 size, i64 width, T* out) {
  i64 at = thread_number();
  if (at >= size) return;
  Normaliser own = ((const Normaliser*)normalisers)[ids[at / width] * width + at % width];
  out[at] = narrow(exp(widen(x[at]) - own.top) / own.total);
}

struct Dot : Sum {
  const T *out, *out_grad;
  const int* order;
  Acc* totals;
  i64 width;

  DEVICE Pack<Acc> read(i64, i64 position, i64 column) const {
    i64 at = order[position] * width + column;
    return {{widen(out[at]) * widen(out_grad[at])}};
  }
  DEVICE void write(i64 segment, i64 column, i64, const Pack<Acc>& total) const {
    totals[segment * width + column] = total[0];
  }
};

KERNEL dot(Segments segments, const T* out, const T* out_grad, const int* order, Acc* totals) {
  reduce_segments(segments, Dot{{}, out, out_grad, order, totals, segments.width});
}

KERNEL softmax_grad(const T* out, const T* out_grad, const int* ids, const Acc* totals, i64 size, i64 width,
                    T* x_grad) {
  i64 at = thread_number();
  if (at >= size) return;
  x_grad[at] = narrow(widen(out[at]) * (widen(out_grad[at]) - totals[ids[at / width] * width + at % width]));
}

// `mean_grads` and `mean_changes` are what `dot` gives for `out_grad` and for `change`.
KERNEL softmax_grad_grad(const T* out, const T* out_grad, const T* change, const int* ids, const Acc* mean_grads,
                         const Acc* mean_changes, i64 size, i64 width, T* of_out, T* of_out_grad) {
  i64 at = thread_number();
  if (at >= size) return;
  i64 reduced = ids[at / width] * width + at % width;
  Acc grad = widen(out_grad[at]), own = widen(change[at]), mean_change = mean_changes[reduced];
  of_out[at] = narrow(own * (grad - mean_grads[reduced]) - grad * mean_change);
  of_out_grad[at] = narrow(widen(out[at]) * (own - mean_change));
}
