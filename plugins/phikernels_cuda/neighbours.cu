// Searches among points. Neighbours are ranked by distance and then by row, so no result depends on the tree.
#include "primitives/trees.cuh"

constexpr int NO_ROW = 2147483647;
constexpr int MAX_PAIRS = 2147483647;
constexpr int LOT = 4096;

struct Queries {
  const T* points;
  i64 rows;
  const i64* batch;
  // The order of searching, or null. In the order of a tree, the threads of a warp take nearly the same path.
  const int* order;
  // The square of the radius.
  double reach;
  i64 limit, loops;
};

struct Candidate {
  Acc distance;
  int row;

  DEVICE bool operator<(Candidate other) const {
    return distance < other.distance || (distance == other.distance && row < other.row);
  }
};

// Calls `take` with each point that is ahead of `bound`, which `take` may lower, until it returns false.
template <class Take>
DEVICE void visit(const Trees& trees, const Queries& queries, i64 query, Take take) {
  Sample sample = sample_with(trees, queries.batch, query);
  const T* point = queries.points + query * trees.axes;
  Candidate bound = {(Acc)queries.reach, (Acc)queries.reach == highest(Acc()) ? NO_ROW : 0};
  auto nearest_in = [&](i64 begin, i64 span) {
    i64 box = box_of(sample, begin, span);
    return Candidate{distance_to_box(trees, point, box), trees.lowest_rows[box]};
  };
  // In place of a stack, `pending` has a bit for each span whose farther node is still to be visited.
  i64 begin = 0, span = LEAF, pending = 0;
  while (span < sample.size) span *= 2;
  while (true) {
    if (span > LEAF && trees.order) {
      span /= 2;
      if (begin + span >= sample.size) continue;
      Candidate left = nearest_in(begin, span), right = nearest_in(begin + span, span);
      if (right < left) begin += span;
      if (left < bound && right < bound) pending |= span;
      if (left < bound || right < bound) continue;
    } else {
      for (i64 at = begin; at < min(begin + span, sample.size); at++) {
        i64 row = row_at(trees, sample.first + at);
        Candidate each = {distance_to_row(trees, point, row), (int)row};
        if (each < bound && (queries.loops || row != query) && !take(each, bound)) return;
      }
    }
    do {
      if (!pending) return;
      span = pending & -pending, pending ^= span, begin = (begin & -span) ^ span;
    } while (!(nearest_in(begin, span) < bound));
  }
}

// Every thread adds its full lots of pairs to `lots`, so that all stop early once the result is too large.
KERNEL count_pairs(Trees trees, Queries queries, int* lots, int* counts) {
  if (thread_number() >= queries.rows) return;
  i64 query = queries.order ? queries.order[thread_number()] : thread_number(), found = 0;
  if ((Acc)queries.reach == highest(Acc())) {
    Sample sample = sample_with(trees, queries.batch, query);
    found = sample.size - (!queries.loops && query >= sample.first && query < sample.first + sample.size);
  } else {
    visit(trees, queries, query, [&](Candidate, Candidate&) {
      return ++found < queries.limit && (found % LOT || atomicAdd(lots, 1) <= MAX_PAIRS / LOT);
    });
  }
  counts[query] = min(found, queries.limit);
}

// A query's candidates, in its own part of the result, with the farthest at the top.
struct Heap {
  Acc* distances;
  i64* rows;

  DEVICE Candidate get(i64 at) const { return {distances[at], (int)rows[at]}; }
  DEVICE void set(i64 at, Candidate value) { distances[at] = value.distance, rows[at] = value.row; }
  DEVICE void sink(i64 at, Candidate value, i64 size) {
    for (i64 child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
      if (child + 1 < size && get(child) < get(child + 1)) child++;
      if (!(value < get(child))) break;
      set(at, get(child));
    }
    set(at, value);
  }
  DEVICE void arrange(i64 size) {
    for (i64 at = size / 2 - 1; at >= 0; at--) sink(at, get(at), size);
  }
};

// `ends` has the running sums of the counts, and `distances` has room for each pair.
KERNEL list_pairs(Trees trees, Queries queries, const i64* ends, i64 by_row, Acc* distances, i64* pairs) {
  if (thread_number() >= queries.rows) return;
  i64 query = queries.order ? queries.order[thread_number()] : thread_number(), found = 0;
  i64 start = query ? ends[query - 1] : 0, wanted = ends[query] - start;
  if (!wanted) return;
  Heap heap = {distances + start, pairs + ends[queries.rows - 1] + start};
  visit(trees, queries, query, [&](Candidate each, Candidate& bound) {
    if (found == wanted) {
      heap.sink(0, each, wanted);
    } else {
      heap.set(found++, each);
      if (found < wanted) return true;
      heap.arrange(wanted);
    }
    bound = heap.get(0);
    return wanted == queries.limit;
  });
  for (i64 at = 0; at < wanted; at++) {
    pairs[start + at] = query;
    if (by_row) heap.distances[at] = 0;
  }
  if (by_row) heap.arrange(wanted);
  for (i64 size = wanted - 1; size > 0; size--) {
    Candidate last = heap.get(size);
    heap.set(size, heap.get(0));
    heap.sink(0, last, size);
  }
}

// An empty sample gives no picks.
KERNEL count_picks(Trees trees, const i64* counts, i64 samples, i64* kept) {
  i64 id = thread_number();
  if (id < samples) kept[id] = sample_numbered(trees, id).size ? counts[id] : 0;
}

// The nearest pick of each position, as a squared distance. At each leaf's first position, its widest gap and row.
struct Gaps {
  Acc *own, *widest;
  int* rows;
};

// Distances are negated here, so that the least Candidate is the farthest point with the lowest row.
DEVICE Candidate best_in_block(Candidate best) {
  __shared__ Acc distances[BLOCK / WARP];
  __shared__ int rows[BLOCK / WARP];
  for (int gap = WARP / 2; gap; gap /= 2) {
    Candidate other = {__shfl_xor_sync(ALL_LANES, best.distance, gap), __shfl_xor_sync(ALL_LANES, best.row, gap)};
    if (other < best) best = other;
  }
  if (!lane_number()) distances[threadIdx.x / WARP] = best.distance, rows[threadIdx.x / WARP] = best.row;
  __syncthreads();
  for (int warp = 0; warp < BLOCK / WARP; warp++) {
    Candidate other = {distances[warp], rows[warp]};
    if (other < best) best = other;
  }
  __syncthreads();
  return best;
}

// A block takes a sample, and each thread some of its leaves. A leaf that is far from the new pick stays as it is.
KERNEL pick_farthest(Trees trees, const i64* starts, const i64* ends, Gaps gaps, i64* picks) {
  i64 id = blockIdx.x, start = id ? ends[id - 1] : 0, leaf = trees.order ? LEAF : 1;
  if (start == ends[id]) return;
  Sample sample = sample_numbered(trees, id);
  i64 pick = sample.first + (starts ? starts[id] % sample.size : 0);
  for (i64 at = start; at < ends[id]; at++) {
    if (!threadIdx.x) picks[at] = pick;
    const T* point = trees.points + pick * trees.axes;
    Candidate best = {highest(Acc()), NO_ROW};
    for (i64 begin = threadIdx.x * leaf; begin < sample.size; begin += BLOCK * leaf) {
      i64 first = sample.first + begin, last = min(first + leaf, sample.first + sample.size);
      bool is_stale = at == start || leaf == 1 || sample.size <= LEAF || gaps.rows[first] == pick;
      if (!is_stale) {
        // A last leaf with no sibling has the box of its nearest ancestor that has one.
        i64 box = box_of(sample, begin, (begin | LEAF) < sample.size ? LEAF : begin & -begin);
        is_stale = distance_to_box(trees, point, box) < gaps.widest[first];
      }
      Candidate own = {highest(Acc()), NO_ROW};
      if (is_stale) {
        for (i64 position = first; position < last; position++) {
          i64 row = row_at(trees, position);
          Acc gap = row == pick ? -1 : distance_to_row(trees, point, row);
          gaps.own[position] = gap = at == start ? gap : min(gap, gaps.own[position]);
          if (Candidate each = {-gap, (int)row}; each < own) own = each;
        }
        gaps.widest[first] = -own.distance, gaps.rows[first] = own.row;
      } else {
        own = {-gaps.widest[first], gaps.rows[first]};
      }
      if (own < best) best = own;
    }
    pick = best_in_block(best).row;
  }
}

KERNEL number_cells(const T* points, i64 rows, i64 axes, const T* size, const T* start, const T* end, i64* clusters) {
  i64 row = thread_number(), cell = 0;
  if (row >= rows) return;
  for (i64 axis = axes - 1; axis >= 0; axis--) {
    auto cell_of = [&](T value) { return (i64)((widen(value) - widen(start[axis])) / widen(size[axis])); };
    cell = cell * (cell_of(end[axis]) + 1) + cell_of(points[row * axes + axis]);
  }
  clusters[row] = cell;
}
