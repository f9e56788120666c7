// Element types, vector loads and thread numbering, for every kernel file.
// programs.py defines ELEMENT, ELEMENT_BYTES and BLOCK. No CUDA header is used, so NVRTC alone can compile it all.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;

// Named as in NumPy. The half types only store: arithmetic on them is done in float.
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
typedef float float32;
typedef double float64;
typedef int int32;
typedef i64 int64;

// A scalar parameter is an i64 or a T, and a struct holds only 8-byte members: that is all a launch can pass.
// Python passes a struct as a NamedTuple with the same members, and the tests' host shim checks that they agree.
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK)
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int WARP = 32;
[[maybe_unused]] constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE i64 thread_number() { return (i64)blockIdx.x * BLOCK + threadIdx.x; }
DEVICE int lane_number() { return threadIdx.x % WARP; }
DEVICE i64 divide_up(i64 count, i64 step) { return (count + step - 1) / step; }

#ifdef __CUDA_ARCH__
DEVICE float widen(float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
DEVICE void round_into(float16& value, float wide) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(value.bits) : "f"(wide)); }
#else
float widen(float16 value);
void round_into(float16& value, float wide);
#endif

DEVICE float widen(bfloat16 value) { return __uint_as_float((u32)value.bits << 16); }
DEVICE float widen(float value) { return value; }
DEVICE double widen(double value) { return value; }
DEVICE i64 widen(int value) { return value; }
DEVICE i64 widen(i64 value) { return value; }

// To nearest, ties to even. It is done by hand because sm_75 has no instruction for it.
DEVICE void round_into(bfloat16& value, float wide) {
  u32 bits = __float_as_uint(wide);
  value.bits = wide != wide ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class Narrow, class Wide>
DEVICE void round_into(Narrow& value, Wide wide) { value = (Narrow)wide; }

typedef ELEMENT T;
// What sums of T are kept in.
typedef decltype(widen(T())) Acc;

DEVICE T narrow(Acc wide) {
  T value;
  round_into(value, wide);
  return value;
}

DEVICE bool is_nan(Acc value) { return value != value; }
DEVICE Acc larger(Acc a, Acc b) { return a > b || is_nan(a) ? a : b; }

DEVICE float highest(float) { return __uint_as_float(0x7f800000); }
DEVICE double highest(double) { return highest(0.0f); }
DEVICE i64 highest(i64) { return 0x7fffffffffffffff; }
// The 1 is lost on an infinity, and takes an integer to the very lowest.
DEVICE Acc lowest() { return -highest(Acc()) - 1; }

// A running sum loses precision with its length, so a long one is added up in parts of this many terms.
constexpr int PART_TERMS = 2048;

struct LongSum {
  Acc earlier = 0, recent = 0;
  int terms = 0;

  DEVICE void add(Acc term) {
    recent += term;
    if (++terms == PART_TERMS) earlier += recent, recent = 0, terms = 0;
  }
  DEVICE Acc total() const { return earlier + recent; }
};

// N adjacent elements, aligned so that they move by the widest instructions there are.
template <class E, int N>
struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Vec {
  E items[N];
  DEVICE E& operator[](int i) { return items[i]; }
  DEVICE const E& operator[](int i) const { return items[i]; }
};

[[maybe_unused]] constexpr int PER_16_BYTES = 16 / sizeof(T);

template <int N, class E>
DEVICE Vec<E, N> load(const E* from) { return *(const Vec<E, N>*)from; }

template <int N, class E>
DEVICE void store(E* to, const Vec<E, N>& values) { *(Vec<E, N>*)to = values; }

// Up to N elements from any address, filled up with zeros. `available` may be negative.
template <int N, class E>
DEVICE Vec<E, N> load_part(const E* from, i64 available) {
  Vec<E, N> values = {};
  if (available >= N && (u64)from % alignof(Vec<E, N>) == 0) {
    values = load<N>(from);
  } else if (available > 0) {
    UNROLL for (int i = 0; i < N; i++) {
      if (i < available) values[i] = from[i];
    }
  }
  return values;
}

template <int N, class E>
DEVICE void store_part(E* to, const Vec<E, N>& values, i64 room) {
  if (room >= N && (u64)to % alignof(Vec<E, N>) == 0) return store(to, values);
  UNROLL for (int i = 0; i < N; i++) {
    if (i < room) to[i] = values[i];
  }
}

// How many of the numbers in [0, count) pass `test`, given that those which do come first.
template <class Test>
DEVICE i64 count_leading(i64 count, Test test) {
  i64 low = 0, high = count;
  while (low < high) {
    i64 middle = (low + high) / 2;
    if (test(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The segment that holds `row`, passing over empty ones, or -1 for a row before the first.
DEVICE i64 segment_of(const i64* offsets, i64 segments, i64 row) {
  return count_leading(segments, [&](i64 segment) { return offsets[segment] <= row; }) - 1;
}

// Where the search for `key` starts in a hash table of at most 2^32 slots.
DEVICE i64 first_slot(u64 key, i64 slots) {
  key = (key ^ key >> 32) * 0x9e3779b97f4a7c15ull;
  key = (key ^ key >> 32) * 0x9e3779b97f4a7c15ull;
  return (key >> 32) * slots >> 32;
}

DEVICE i64 next_slot(i64 slot, i64 slots) { return slot + 1 < slots ? slot + 1 : 0; }
