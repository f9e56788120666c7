// Message passing. Each kernel but the last reduces over edges, which `order` lists segment by segment.
#include "primitives/segments.cuh"

// A message is a row of x, times its edge's weight for each head if WEIGHTED.
struct Messages {
  const T* x;
  const T* weight;
  i64 width, heads, head_width;

  DEVICE Pack<Acc> weighted(Pack<Acc> values, i64 edge, i64 column) const {
    if constexpr (WEIGHTED) {
      Acc factor = widen(weight[edge * heads + column / head_width]);
      FOR_EACH_COLUMN(i) values[i] *= factor;
    }
    return values;
  }
  DEVICE Pack<Acc> source(i64 node, i64 column) const { return load_widened(x + node * width + column); }
  DEVICE Pack<Acc> message(i64 node, i64 edge, i64 column) const {
    return weighted(source(node, column), edge, column);
  }
};

// NaN wins either way.
template <bool LEAST>
struct Extreme {
  typedef Acc Partial;

  DEVICE Acc identity() const { return LEAST ? highest(Acc()) : lowest(); }
  DEVICE Acc join(Acc a, Acc b) const { return (LEAST ? a < b : a > b) || is_nan(a) ? a : b; }
};

template <class Join>
struct Receive : Join {
  Messages messages;
  // Without `sources`, edge e starts at row e.
  const int *order, *sources;
  T* out;
  bool mean;

  DEVICE Pack<Acc> read(i64, i64 position, i64 column) const {
    int edge = order[position];
    return messages.message(sources ? sources[edge] : edge, edge, column);
  }
  DEVICE void write(i64 node, i64 column, i64 edges, Pack<Acc> totals) const {
    FOR_EACH_COLUMN(i) totals[i] = !edges ? 0 : mean ? totals[i] / (Acc)edges : totals[i];
    store_narrowed(out + node * messages.width + column, totals);
  }
};

KERNEL receive_sum(Segments segments, Messages messages, const int* order, const int* sources, i64 mean, T* out) {
  reduce_segments(segments, Receive<Sum>{{}, messages, order, sources, out, mean != 0});
}

KERNEL receive_extreme(Segments segments, Messages messages, const int* order, const int* sources, i64 least, T* out) {
  if (least) reduce_segments(segments, Receive<Extreme<true>>{{}, messages, order, sources, out, false});
  else reduce_segments(segments, Receive<Extreme<false>>{{}, messages, order, sources, out, false});
}

// What flows back from the destinations. `counts` is there only for MEAN, and `out` only for MIN and MAX.
struct Upstream {
  const T* out_grad;
  const int* destinations;
  const i64* counts;
  const T* out;
};

// The gradient of one edge's message, times `factors`. Losers are selected away, not multiplied by zero, so that an
// infinite gradient leaves them at 0.
DEVICE Pack<Acc> message_grad(const Messages& messages, const Upstream& upstream, i64 source, i64 edge, i64 column,
                              const Pack<Acc>& factors) {
  i64 destination = upstream.destinations[edge], at = destination * messages.width + column;
  Pack<Acc> grad = load_widened(upstream.out_grad + at);
  if (upstream.counts) {
    Acc count = max(upstream.counts[destination], 1ll);
    FOR_EACH_COLUMN(i) grad[i] /= count;
  }
  FOR_EACH_COLUMN(i) grad[i] *= factors[i];
  if (upstream.out) {
    Pack<Acc> sent = messages.message(source, edge, column), winners = load_widened(upstream.out + at);
    FOR_EACH_COLUMN(i) grad[i] = widen(narrow(sent[i])) == winners[i] ? grad[i] : 0;
  }
  return grad;
}

struct SendBack : Sum {
  Messages messages;
  Upstream upstream;
  const int* order;
  T* x_grad;

  DEVICE Pack<Acc> read(i64 node, i64 position, i64 column) const {
    int edge = order[position];
    Pack<Acc> ones;
    FOR_EACH_COLUMN(i) ones[i] = 1;
    return message_grad(messages, upstream, node, edge, column, messages.weighted(ones, edge, column));
  }
  DEVICE void write(i64 node, i64 column, i64, const Pack<Acc>& totals) const {
    store_narrowed(x_grad + node * messages.width + column, totals);
  }
};

KERNEL send_back(Segments segments, Messages messages, Upstream upstream, const int* order, T* x_grad) {
  auto with = [&](const i64* counts, const T* out) {
    return SendBack{{}, messages, {upstream.out_grad, upstream.destinations, counts, out}, order, x_grad};
  };
  // Each case is compiled to a loop of its own, which has lost the tests for the other two.
  if (upstream.counts) reduce_segments(segments, with(upstream.counts, nullptr));
  else if (upstream.out) reduce_segments(segments, with(nullptr, upstream.out));
  else reduce_segments(segments, with(nullptr, nullptr));
}

// A team of lanes, whose size is a power of two up to a warp, takes the columns of one edge and head.
KERNEL weight_grad(Messages messages, Upstream upstream, const int* sources, i64 edges, i64 team, T* grad) {
  i64 task = thread_number() / team, member = thread_number() % team;
  i64 edge = task / messages.heads, head = task % messages.heads, head_width = messages.head_width;
  LongSum sum;
  if (edge < edges) {
    int source = sources[edge];
    for (i64 column = head * head_width + member * PACK; column < (head + 1) * head_width; column += team * PACK) {
      Pack<Acc> terms = message_grad(messages, upstream, source, edge, column, messages.source(source, column));
      FOR_EACH_COLUMN(i) sum.add(terms[i]);
    }
  }
  Acc total = sum.total();
  for (int distance = team / 2; distance; distance /= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
  if (edge < edges && !member) grad[task] = narrow(total);
}
