// Message passing. Each kernel but the last reduces over edges, which `order` lists segment by segment.
#include "primitives/segments.cuh"

typedef unsigned char u8;

// The values of WEIGHTING. A row is cut into heads. Either each has a weight, or all use the same weight for a column.
enum Weighting { UNWEIGHTED, BY_HEAD, BY_COLUMN };

// A message is a row of x, times or plus its edge's weights.
struct Messages {
  const T* x;
  const T* weight;
  i64 width, heads, head_width, by_column, adds;

  DEVICE Pack<Acc> weighted(Pack<Acc> values, i64 edge, i64 column) const {
    if constexpr (WEIGHTING == BY_HEAD) {
      Acc shared = widen(weight[edge * heads + column / head_width]);
      FOR_EACH_COLUMN(i) values[i] = adds ? values[i] + shared : values[i] * shared;
    } else if constexpr (WEIGHTING == BY_COLUMN) {
      Pack<Acc> own = load_widened(weight + edge * head_width + column % head_width);
      FOR_EACH_COLUMN(i) values[i] = adds ? values[i] + own[i] : values[i] * own[i];
    }
    return values;
  }
  DEVICE Pack<Acc> source(i64 node, i64 column) const { return load_widened(x + node * width + column); }
  DEVICE Pack<Acc> message(i64 node, i64 edge, i64 column) const {
    return weighted(source(node, column), edge, column);
  }
};

// The edges into each destination. Without `sources`, edge e starts at row e.
struct Inbox {
  const int *order, *sources;
  // The result. Only the kernels of the forward pass write it.
  T* out;
  // If it is there, those kernels write each destination's number of edges to it.
  int* lengths;
};

// NaN wins either way.
template <bool LEAST>
struct Extreme {
  typedef Acc Partial;

  DEVICE Acc identity() const { return LEAST ? highest(Acc()) : lowest(); }
  DEVICE Acc join(Acc a, Acc b) const { return (LEAST ? a < b : a > b) || is_nan(a) ? a : b; }
  DEVICE Acc enter(Acc value) const { return value; }
  DEVICE Acc finish(Acc best, i64) const { return best; }
};

struct SumOrMean : Sum {
  bool mean;

  DEVICE Acc enter(Acc value) const { return value; }
  DEVICE Acc finish(Acc total, i64 edges) const { return mean ? total / (Acc)edges : total; }
};

// A sum of int64 may overflow where the mean does not. The sums of the upper and of the lower halves cannot.
struct ExactMean {
  struct Partial {
    i64 high, low;
  };
  static constexpr i64 BASE = 1ll << 32;

  DEVICE Partial identity() const { return {0, 0}; }
  DEVICE Partial join(Partial a, Partial b) const { return {a.high + b.high, a.low + b.low}; }
  DEVICE Partial enter(Acc value) const { return {(i64)value >> 32, (i64)value & (BASE - 1)}; }
  DEVICE Acc finish(Partial total, i64 edges) const {
    i64 high = total.high + total.low / BASE, rest = high % edges * BASE + total.low % BASE;
    i64 quotient = high / edges * BASE + rest / edges, remainder = rest % edges;
    return quotient + (quotient < 0 && remainder > 0) - (quotient > 0 && remainder < 0);
  }
};

template <class Join>
struct Receive : Join {
  typedef typename Join::Partial Partial;
  Messages messages;
  Inbox inbox;

  DEVICE Pack<Partial> read(i64, i64 position, i64 column) const {
    int edge = inbox.order[position];
    Pack<Acc> sent = messages.message(inbox.sources ? inbox.sources[edge] : edge, edge, column);
    Pack<Partial> terms;
    FOR_EACH_COLUMN(i) terms[i] = this->enter(sent[i]);
    return terms;
  }
  DEVICE void write(i64 node, i64 column, i64 edges, const Pack<Partial>& totals) const {
    Pack<Acc> results;
    FOR_EACH_COLUMN(i) results[i] = edges ? this->finish(totals[i], edges) : 0;
    store_narrowed(inbox.out + node * messages.width + column, results);
    if (inbox.lengths && !column) inbox.lengths[node] = edges;
  }
};

KERNEL receive_sum(Segments segments, Messages messages, Inbox inbox, i64 mean) {
  if constexpr (sizeof(T) == 8 && Acc(1) / 2 == 0) {
    if (mean) return reduce_segments(segments, Receive<ExactMean>{{}, messages, inbox});
  }
  reduce_segments(segments, Receive<SumOrMean>{{{}, mean != 0}, messages, inbox});
}

KERNEL receive_extreme(Segments segments, Messages messages, Inbox inbox, i64 least) {
  if (least) reduce_segments(segments, Receive<Extreme<true>>{{}, messages, inbox});
  else reduce_segments(segments, Receive<Extreme<false>>{{}, messages, inbox});
}

// Counts the messages that equal a MIN or MAX, and divides its gradient among them. `wins` gets a byte for each pack
// of each edge, with a bit for each column that it wins, so no later kernel reads x or the result again.
struct ShareAmongWinners {
  typedef int Partial;
  Messages messages;
  Inbox inbox;
  const T* out_grad;
  Acc* shares;
  u8* wins;
  bool split;

  DEVICE int identity() const { return 0; }
  DEVICE int join(int a, int b) const { return a + b; }
  DEVICE Pack<int> read(i64 node, i64 position, i64 column) const {
    int edge = inbox.order[position], bits = 0;
    Pack<Acc> sent = messages.message(inbox.sources[edge], edge, column);
    Pack<Acc> best = load_widened(inbox.out + node * messages.width + column);
    Pack<int> has_won;
    FOR_EACH_COLUMN(i) bits |= (has_won[i] = widen(narrow(sent[i])) == best[i]) << i;
    wins[(u64)(edge * messages.width + column) / PACK] = bits;
    return has_won;
  }
  DEVICE void write(i64 node, i64 column, i64, const Pack<int>& winners) const {
    Pack<Acc> grad = load_widened(out_grad + node * messages.width + column);
    FOR_EACH_COLUMN(i) grad[i] = split && winners[i] > 1 ? grad[i] / (Acc)winners[i] : grad[i];
    store(shares + node * messages.width + column, grad);
  }
};

// A byte may alias anything, so without __restrict__ each edge's loads would wait for the last edge's store.
KERNEL share_among_winners(Segments segments, Messages messages, Inbox inbox, const T* out_grad, i64 split, Acc* shares,
                           u8* __restrict__ wins) {
  reduce_segments(segments, ShareAmongWinners{messages, inbox, out_grad, shares, wins, split != 0});
}

// The sum, or if they split the gradient the mean, of `values` at the rows of x that equal a MIN or MAX.
struct CollectWinners {
  struct Partial {
    Acc total;
    int count;
  };
  Messages messages;
  Inbox inbox;
  const T* values;
  T* result;
  bool split;

  DEVICE Partial identity() const { return {0, 0}; }
  DEVICE Partial join(Partial a, Partial b) const { return {a.total + b.total, a.count + b.count}; }
  DEVICE Pack<Partial> read(i64 node, i64 position, i64 column) const {
    i64 source = inbox.sources[inbox.order[position]];
    Pack<Acc> sent = messages.source(source, column), own = load_widened(values + source * messages.width + column);
    Pack<Acc> best = load_widened(inbox.out + node * messages.width + column);
    Pack<Partial> terms;
    FOR_EACH_COLUMN(i) terms[i] = {sent[i] == best[i] ? own[i] : 0, sent[i] == best[i]};
    return terms;
  }
  DEVICE void write(i64 node, i64 column, i64, const Pack<Partial>& found) const {
    Pack<Acc> totals;
    FOR_EACH_COLUMN(i) totals[i] = split && found[i].count > 1 ? found[i].total / (Acc)found[i].count : found[i].total;
    store_narrowed(result + node * messages.width + column, totals);
  }
};

KERNEL collect_winners(Segments segments, Messages messages, Inbox inbox, const T* values, i64 split, T* result) {
  if constexpr (WEIGHTING == UNWEIGHTED) {
    reduce_segments(segments, CollectWinners{messages, inbox, values, result, split != 0});
  }
}

// What flows back from the destinations. `counts` is there only for MEAN, and the last two only for MIN and MAX.
struct Upstream {
  const T* out_grad;
  const int* destinations;
  const i64* counts;
  const Acc* shares;
  const u8* wins;
};

// The gradient of one edge's message, times `factors`. Losers are selected away, not multiplied by zero, so that an
// infinite gradient leaves them at 0.
DEVICE Pack<Acc> message_grad(const Upstream& upstream, i64 width, i64 edge, i64 column, const Pack<Acc>& factors) {
  i64 destination = upstream.destinations[edge], at = destination * width + column;
  Pack<Acc> grad = upstream.wins ? load<PACK>(upstream.shares + at) : load_widened(upstream.out_grad + at);
  if (upstream.counts) {
    Acc count = max(upstream.counts[destination], 1ll);
    FOR_EACH_COLUMN(i) grad[i] /= count;
  }
  FOR_EACH_COLUMN(i) grad[i] *= factors[i];
  if (upstream.wins) {
    int bits = upstream.wins[(u64)(edge * width + column) / PACK];
    FOR_EACH_COLUMN(i) grad[i] = bits >> i & 1 ? grad[i] : 0;
  }
  return grad;
}

DEVICE Pack<Acc> ones() {
  Pack<Acc> values;
  FOR_EACH_COLUMN(i) values[i] = 1;
  return values;
}

struct SendBack : Sum {
  Messages messages;
  Upstream upstream;
  const int* order;
  T* x_grad;

  DEVICE Pack<Acc> read(i64, i64 position, i64 column) const {
    int edge = order[position];
    return message_grad(upstream, messages.width, edge, column, messages.weighted(ones(), edge, column));
  }
  DEVICE void write(i64 node, i64 column, i64, const Pack<Acc>& totals) const {
    store_narrowed(x_grad + node * messages.width + column, totals);
  }
};

KERNEL send_back(Segments segments, Messages messages, Upstream upstream, const int* order, T* x_grad) {
  // Weights that are added do not scale the gradient, so their calls come to the UNWEIGHTED instance.
  messages.adds = 0;
  auto with = [&](const i64* counts, const u8* wins) {
    Upstream known{upstream.out_grad, upstream.destinations, counts, upstream.shares, wins};
    return SendBack{{}, messages, known, order, x_grad};
  };
  // Each case is compiled to a loop of its own, which has lost the tests for the other two.
  if (upstream.counts) reduce_segments(segments, with(upstream.counts, nullptr));
  else if (upstream.wins) reduce_segments(segments, with(nullptr, upstream.wins));
  else reduce_segments(segments, with(nullptr, nullptr));
}

// BY_HEAD, a team of lanes, whose size is a power of two up to a warp, takes the columns of one edge and head.
// BY_COLUMN, a thread takes one pack of an edge's weights, through all the heads.
KERNEL weight_grad(Messages messages, Upstream upstream, const int* sources, i64 edges, i64 team, T* grad) {
  [[maybe_unused]] auto terms_at = [&](i64 edge, i64 column) {
    Pack<Acc> factors = messages.adds ? ones() : messages.source(sources[edge], column);
    return message_grad(upstream, messages.width, edge, column, factors);
  };
  [[maybe_unused]] i64 head_width = messages.head_width;
  if constexpr (WEIGHTING == BY_HEAD) {
    i64 task = thread_number() / team, member = thread_number() % team;
    i64 edge = task / messages.heads, head = task % messages.heads;
    LongSum sum;
    if (edge < edges) {
      for (i64 column = head * head_width + member * PACK; column < (head + 1) * head_width; column += team * PACK) {
        Pack<Acc> terms = terms_at(edge, column);
        FOR_EACH_COLUMN(i) sum.add(terms[i]);
      }
    }
    Acc total = sum.total();
    for (int distance = team / 2; distance; distance /= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    if (edge < edges && !member) grad[task] = narrow(total);
  } else if constexpr (WEIGHTING == BY_COLUMN) {
    i64 at = thread_number() * PACK, edge = at / head_width;
    if (edge >= edges) return;
    LongSum sums[PACK];
    for (i64 column = at % head_width; column < messages.width; column += head_width) {
      Pack<Acc> terms = terms_at(edge, column);
      FOR_EACH_COLUMN(i) sums[i].add(terms[i]);
    }
    Pack<Acc> totals;
    FOR_EACH_COLUMN(i) totals[i] = sums[i].total();
    store_narrowed(grad + at, totals);
  }
}
