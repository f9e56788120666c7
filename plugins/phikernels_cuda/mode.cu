// The most frequent value of each lane, by counting in a hash table: in shared memory if the lane is short enough.
// Which slot a value lands in varies from run to run, but its count and last index do not.
#include "primitives/segments.cuh"

constexpr int PER_THREAD = 8;

// x is [outer, length, inner], and a lane runs along the middle axis.
struct Lanes {
  i64 number, length, inner;

  DEVICE i64 element(i64 lane, i64 index) const { return (lane / inner * length + index) * inner + lane % inner; }
};

// A slot names its value by where it occurs, so no value has to be set aside to mean "empty".
struct Slot {
  // One past the value's last index, or 0 in an empty slot.
  int end;
  int count;
};

struct alignas(16) Candidate {
  Acc value;
  int count, last;
};
constexpr int CANDIDATE_BYTES = 16;
static_assert(sizeof(Candidate) == CANDIDATE_BYTES);

DEVICE u64 bits_of(float value) { return __float_as_uint(value); }
DEVICE u64 bits_of(double value) { return __double_as_longlong(value); }
DEVICE u64 bits_of(i64 value) { return value; }

// Counts `count` occurrences of a value, of which the last is at `index`.
// NaNs are left out: each would count once and lose every tie.
DEVICE void tally(Slot* table, i64 slots, const T* lane, i64 stride, int index, int count = 1) {
  Acc value = widen(lane[index * stride]);
  if (is_nan(value)) return;
  for (i64 slot = first_slot(value == 0 ? 0 : bits_of(value), slots);; slot = next_slot(slot, slots)) {
    int end = atomicCAS(&table[slot].end, 0, index + 1);
    if (end && widen(lane[(end - 1) * stride]) != value) continue;
    if (end && end <= index) atomicMax(&table[slot].end, index + 1);
    atomicAdd(&table[slot].count, count);
    return;
  }
}

// An empty slot gives index 0, which is the answer for a lane of NaNs.
DEVICE Candidate candidate_in(Slot slot, const T* lane, i64 stride) {
  if (!slot.end) return {};
  return {widen(lane[(slot.end - 1) * stride]), slot.count, slot.end - 1};
}

DEVICE Candidate better(const Candidate& a, const Candidate& b) {
  return b.count > a.count || (b.count == a.count && b.value < a.value) ? b : a;
}

// A team of threads takes a lane of at most PER_THREAD elements for each. Its size is a power of two.
KERNEL short_modes(Lanes lanes, const T* x, i64 team_size, T* values, i64* indices) {
  __shared__ Slot tables[2 * PER_THREAD * BLOCK];
  __shared__ Candidate best[BLOCK];
  int team = team_size, member = threadIdx.x % team, slots = 2 * lanes.length - 1;
  i64 lane = thread_number() / team;
  bool has_lane = lane < lanes.number;
  const T* start = x + (has_lane ? lanes.element(lane, 0) : 0);
  Slot* table = tables + threadIdx.x / team * slots;

  for (int slot = member; slot < slots; slot += team) table[slot] = {};
  __syncthreads();
  // From the end, so that a value's first visit is mostly to its last index.
  for (int index = lanes.length - 1 - member; has_lane && index >= 0; index -= team) {
    tally(table, slots, start, lanes.inner, index);
  }
  __syncthreads();

  Candidate mine = {};
  for (int slot = member; slot < slots; slot += team) {
    mine = better(mine, candidate_in(table[slot], start, lanes.inner));
  }
  best[threadIdx.x] = mine;
  for (int distance = team / 2; distance; distance /= 2) {
    __syncthreads();
    if (member < distance) best[threadIdx.x] = mine = better(mine, best[threadIdx.x + distance]);
  }
  if (has_lane && !member) {
    values[lane] = start[mine.last * lanes.inner];
    indices[lane] = mine.last;
  }
}

// A block counts a stretch of one lane in shared memory, and then adds each distinct value to the lane's table once.
// Otherwise a lane with few values would send all its atomics to the same few addresses.
// `tables` and `offsets` start as zeros. The offsets make each lane's table a segment.
KERNEL tally_long_lanes(Lanes lanes, const T* x, i64 slots, int* tables, i64* offsets) {
  constexpr int STRETCH = PER_THREAD * BLOCK, OWN_SLOTS = 2 * STRETCH;
  __shared__ Slot own[OWN_SLOTS];
  i64 lane = blockIdx.x % (u32)lanes.number, last = lanes.length - 1 - (i64)(blockIdx.x / (u32)lanes.number) * STRETCH;
  const T* start = x + lanes.element(lane, 0);

  for (int slot = threadIdx.x; slot < OWN_SLOTS; slot += BLOCK) own[slot] = {};
  __syncthreads();
  for (i64 index = last - threadIdx.x; index >= 0 && index > last - STRETCH; index -= BLOCK) {
    tally(own, OWN_SLOTS, start, lanes.inner, index);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < OWN_SLOTS; slot += BLOCK) {
    Slot found = own[slot];
    if (found.end) tally((Slot*)tables + lane * slots, slots, start, lanes.inner, found.end - 1, found.count);
  }
  if (last < STRETCH && !threadIdx.x) offsets[lane + 1] = (lane + 1) * slots;
}

struct BestSlot {
  typedef Candidate Partial;
  Lanes lanes;
  const T* x;
  const Slot* tables;
  T* values;
  i64* indices;

  DEVICE Candidate identity() const { return {}; }
  DEVICE Candidate join(const Candidate& a, const Candidate& b) const { return better(a, b); }
  DEVICE Pack<Candidate> read(i64 lane, i64 slot, i64) const {
    return {{candidate_in(tables[slot], x + lanes.element(lane, 0), lanes.inner)}};
  }
  DEVICE void write(i64 lane, i64, i64, const Pack<Candidate>& best) const {
    values[lane] = x[lanes.element(lane, best[0].last)];
    indices[lane] = best[0].last;
  }
};

KERNEL long_modes(Segments segments, Lanes lanes, const T* x, const int* tables, T* values, i64* indices) {
  reduce_segments(segments, BestSlot{lanes, x, (const Slot*)tables, values, indices});
}

// `x_grad` starts as zeros.
KERNEL mode_grad(Lanes lanes, const i64* indices, const T* out_grad, T* x_grad) {
  i64 lane = thread_number();
  if (lane < lanes.number) x_grad[lanes.element(lane, indices[lane])] = out_grad[lane];
}
