// The one segment reduction, which serves sequences, graphs, pooling, softmax and long modes.
//
// A thread reduces PACK columns of one segment. So that a long segment cannot stall the device, earlier launches
// reduce each aligned tile of 64 rows that lies within one segment, then each 64 such tiles, and so on. A segment's
// thread takes the largest tiles that fit, which is at most 128 steps on each level. The order of the joins depends
// on the offsets alone, so the result has the same bits on every run, however many levels the host has launched.
//
// A Reduction has:
//   Partial                                the state of one column
//   identity(), join(earlier, later)
//   read(segment, row, column)             Pack<Partial> for one row
//   write(segment, column, length, totals)
// `read` and `join` should compile to no branch: one would hold a row's loads back until the last row's have arrived.
#include "runtime/common.cuh"

constexpr int PACK = WIDE ? PER_16_BYTES : 1;
constexpr int TILE_BITS = 6;
// One thread takes at most this many rows or tiles of its segment's highest level.
constexpr int LONGEST_WALK = 128;

template <class E>
using Pack = Vec<E, PACK>;

#define FOR_EACH_COLUMN(i) UNROLL for (int i = 0; i < PACK; i++)

struct Segments {
  const i64* offsets;
  i64 count, rows, width;
  // Level after level, a Partial for each tile and column.
  void* tiles;
  // The levels that earlier launches made, and whether this launch makes the next one rather than the results.
  i64 levels, makes_tiles;
};

DEVICE int levels_for(i64 length) {
  int levels = 0;
  while (length >> levels * TILE_BITS > LONGEST_WALK) levels++;
  return levels;
}

template <class Partial>
DEVICE Partial* tiles_of_level(const Segments& segments, int level) {
  i64 below = 0;
  for (int lower = 1; lower < level; lower++) below += segments.rows >> lower * TILE_BITS;
  return (Partial*)segments.tiles + below * segments.width;
}

template <class Reduction, class Partial = typename Reduction::Partial>
DEVICE Pack<Partial> reduce_rows(const Reduction& reduction, const Segments& segments, i64 segment, i64 column,
                                 i64 row, i64 end, int levels) {
  Pack<Partial> totals;
  FOR_EACH_COLUMN(i) totals[i] = reduction.identity();
  auto take = [&](const Pack<Partial>& next) { FOR_EACH_COLUMN(i) totals[i] = reduction.join(totals[i], next[i]); };
  while (row < end) {
    int level = 0;
    i64 larger_tile = 1 << TILE_BITS;
    while (level < levels && !(row & (larger_tile - 1)) && row + larger_tile <= end) {
      level++;
      larger_tile <<= TILE_BITS;
    }
    // Stay on this level until a larger tile may start.
    i64 stop = level < levels ? min(end, (row | (larger_tile - 1)) + 1) : end;
    i64 first = row >> level * TILE_BITS, last = stop >> level * TILE_BITS;
    if (level) {
      const Partial* tiles = tiles_of_level<Partial>(segments, level) + column;
      _Pragma("unroll 2") for (i64 tile = first; tile < last; tile++) take(load<PACK>(tiles + tile * segments.width));
    } else {
      _Pragma("unroll 4") for (i64 each = first; each < last; each++) take(reduction.read(segment, each, column));
    }
    row = last << level * TILE_BITS;
  }
  return totals;
}

template <class Reduction>
DEVICE void reduce_segments(const Segments& segments, const Reduction& reduction) {
  i64 packs = segments.width / PACK;
  i64 task = thread_number() / packs, column = thread_number() % packs * PACK;
  i64 segment = task, begin, end;
  int levels = segments.levels;
  if (segments.makes_tiles) {
    int bits = (levels + 1) * TILE_BITS;
    begin = task << bits;
    end = (task + 1) << bits;
    segment = segment_of(segments.offsets, segments.count, begin);
    if (segment < 0 || end > segments.offsets[segment + 1]) return;
    if (levels_for(segments.offsets[segment + 1] - segments.offsets[segment]) <= levels) return;
  } else {
    if (segment >= segments.count) return;
    begin = segments.offsets[segment];
    end = segments.offsets[segment + 1];
    levels = levels_for(end - begin);
  }
  auto totals = reduce_rows(reduction, segments, segment, column, begin, end, levels);
  if (segments.makes_tiles) {
    auto tiles = tiles_of_level<typename Reduction::Partial>(segments, levels + 1);
    store(tiles + task * segments.width + column, totals);
  } else {
    reduction.write(segment, column, end - begin, totals);
  }
}

struct Sum {
  typedef Acc Partial;
  DEVICE Acc identity() const { return 0; }
  DEVICE Acc join(Acc a, Acc b) const { return a + b; }
};

DEVICE Pack<Acc> load_widened(const T* from) {
  Pack<T> stored = load<PACK>(from);
  Pack<Acc> values;
  FOR_EACH_COLUMN(i) values[i] = widen(stored[i]);
  return values;
}

DEVICE void store_narrowed(T* to, const Pack<Acc>& values) {
  Pack<T> stored;
  FOR_EACH_COLUMN(i) stored[i] = narrow(values[i]);
  store(to, stored);
}
