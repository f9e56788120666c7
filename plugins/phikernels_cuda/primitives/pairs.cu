// Other forms of a rulebook's [3, count] table of (tap, input row, output row).
#include "runtime/common.cuh"

// Masks only bring like rows together, so it does no harm that the taps of a large kernel share bits.
constexpr int MASK_BITS = 31;

KERNEL reorder_columns(const int* table, const int* order, i64 height, i64 columns, int* reordered) {
  i64 at = thread_number();
  if (at < height * columns) reordered[at] = table[at / columns * columns + order[at % columns]];
}

KERNEL find_tap_starts(const int* taps, i64 count, i64 volume, i64* starts) {
  i64 tap = thread_number();
  if (tap <= volume) starts[tap] = count_leading(count, [&](i64 pair) { return taps[pair] < tap; });
}

// No row occurs twice under one tap, so no two threads write the same entry.
KERNEL fill_sources(const int* taps, const int* from, const int* to, i64 count, i64 rows, int* sources) {
  i64 pair = thread_number();
  if (pair < count) sources[taps[pair] * rows + to[pair]] = from[pair] + 1;
}

// Gives each row a mask of its taps, and counts in `uses` the rows that have each bit.
KERNEL mark_taps(const int* sources, i64 taps, i64 rows, int* masks, int* uses) {
  i64 row = thread_number();
  if (row - lane_number() >= rows) return;
  int mask = 0, own_uses = 0;
  if (row < rows) {
    for (int tap = 0; tap < taps; tap++) mask |= (sources[tap * rows + row] != 0) << tap % MASK_BITS;
    masks[row] = mask;
  }
  for (int bit = 0; bit < min(taps, (i64)MASK_BITS); bit++) {
    int count = __popc(__ballot_sync(ALL_LANES, mask >> bit & 1));
    if (bit == lane_number()) own_uses = count;
  }
  if (own_uses) atomicAdd(uses + lane_number(), own_uses);
}

// Turns each mask into its sort key. A tile pays for every tap that one of its rows has, so the rarest taps get the
// highest bits, which keeps their rows together. The order is a Gray code's, in which neighbours differ in few bits.
KERNEL rank_masks(const int* uses, i64 rows, int* masks) {
  __shared__ int ranks[MASK_BITS];
  int own = threadIdx.x;
  if (own < MASK_BITS) {
    int rank = 0;
    for (int bit = 0; bit < MASK_BITS; bit++) rank += uses[bit] > uses[own] || (uses[bit] == uses[own] && bit < own);
    ranks[own] = rank;
  }
  __syncthreads();
  i64 row = thread_number();
  if (row >= rows) return;
  int mask = masks[row], key = 0;
  for (int bit = 0; bit < MASK_BITS; bit++) key |= (mask >> bit & 1) << ranks[bit];
  for (int shift = 1; shift < MASK_BITS; shift *= 2) key ^= key >> shift;
  masks[row] = key;
}
