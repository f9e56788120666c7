// What a kernel file needs of CUDA in order to compile with g++. It includes no system header, to compile quickly.
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
// Blocks run one after another, so one copy serves them all. The scheduler poisons the section between blocks.
#define __shared__ static __attribute__((section("shared_memory")))

struct Index {
  unsigned x;
};

namespace shim {
struct Slot {
  alignas(8) char bytes[24];
};
// Waits for the whole warp, and returns what each of its lanes brought.
const Slot* exchange(const void* mine, unsigned long size, unsigned mask);

template <class V>
V brought_by(const Slot* slots, int lane) {
  V value;
  __builtin_memcpy(&value, slots + lane, sizeof value);
  return value;
}
}  // namespace shim

extern Index threadIdx, blockIdx;
void __syncthreads();

template <class V>
V __shfl_sync(unsigned mask, V value, int lane) {
  return shim::brought_by<V>(shim::exchange(&value, sizeof value, mask), lane % 32);
}
template <class V>
V __shfl_xor_sync(unsigned mask, V value, int distance) { return __shfl_sync(mask, value, threadIdx.x ^ distance); }
unsigned __ballot_sync(unsigned mask, bool vote);

template <class V>
V min(V a, V b) { return b < a ? b : a; }
template <class V>
V max(V a, V b) { return a < b ? b : a; }

// For integers alone, so that a floating-point atomic does not compile.
template <class V>
V exchanged(V* at, V value) {
  V old = *at;
  *at = value;
  return old;
}
#define ATOMICS(V)                                                                                   \
  inline V atomicAdd(V* at, V value) { return exchanged<V>(at, *at + value); }                       \
  inline V atomicOr(V* at, V value) { return exchanged<V>(at, *at | value); }                        \
  inline V atomicMin(V* at, V value) { return exchanged(at, min(*at, value)); }                      \
  inline V atomicMax(V* at, V value) { return exchanged(at, max(*at, value)); }                      \
  inline V atomicCAS(V* at, V expected, V value) { return exchanged(at, *at == expected ? value : *at); }
ATOMICS(int)
ATOMICS(unsigned long long)

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; i++) chosen |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return chosen;
}
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

namespace math {
inline float exp(float value) { return __builtin_expf(value); }
inline double exp(double value) { return __builtin_exp(value); }
inline float sqrt(float value) { return __builtin_sqrtf(value); }
inline double sqrt(double value) { return __builtin_sqrt(value); }
inline double floor(double value) { return __builtin_floor(value); }
}  // namespace math
using namespace math;

namespace shim {
template <class V>
const char* name_of() { return __PRETTY_FUNCTION__; }

template <class... Parameters>
void describe(void (*)(Parameters...), void (*each)(const char*, unsigned long)) {
  (each(name_of<Parameters>(), sizeof(Parameters)), ...);
}

template <int... I>
struct Numbers {};

template <class... Parameters, int... I>
void call(void (*kernel)(Parameters...), void** arguments, Numbers<I...>) { kernel(*(Parameters*)arguments[I]...); }

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  call(kernel, arguments, Numbers<__integer_pack((int)sizeof...(Parameters))...>());
}
}  // namespace shim

#define EXPORT(kernel)                                                                                          \
  extern "C" void run_##kernel(void** arguments) { shim::call(kernel, arguments); }                             \
  extern "C" void describe_##kernel(void (*each)(const char*, unsigned long)) { shim::describe(kernel, each); }

// Set by the linker. The first two are null in a file with no shared memory.
#define LINKER_SYMBOL extern "C" __attribute__((weak, visibility("hidden"))) char
LINKER_SYMBOL __start_shared_memory[];
LINKER_SYMBOL __stop_shared_memory[];
LINKER_SYMBOL __ehdr_start[];
LINKER_SYMBOL _end[];

extern "C" void own_memory(char** bounds) {
  bounds[0] = __start_shared_memory;
  bounds[1] = __stop_shared_memory;
  bounds[2] = __ehdr_start;
  bounds[3] = _end;
}
