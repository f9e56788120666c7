// Runs a CUDA launch on one host thread: block after block, with a fiber for each CUDA thread.
// Kernels are compiled with the compiler's sanitizer hooks, which are answered here, so every access is checked.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

struct Index {
  unsigned x;
};
Index threadIdx, blockIdx;

namespace shim {

struct Slot {
  alignas(8) char bytes[24];
};

struct Range {
  char *begin, *end;

  bool holds(const void* at, size_t size) const { return begin <= (char*)at && (char*)at + size <= end; }
};

enum State { AT_WARP, AT_BLOCK, DONE, STATES };

struct Fiber {
  jmp_buf resume;
  State state;
  // Which of its warp's two sets of slots the next exchange uses. With two, one wait for each exchange is enough.
  int turn;
};

constexpr int WARP = 32, MOST_THREADS = 256, POISON = 0x7f;

static Fiber fibers[MOST_THREADS];
alignas(64) static char stacks[MOST_THREADS][64 * 1024 + 64];
static Slot slots[MOST_THREADS / WARP][2][WARP];
static jmp_buf scheduler, launcher;
static bool has_fibers;
static char fault[200];

static void (*kernel)(void**);
static void** arguments;
static const Range *allowed, *allowed_end;
// The range of the last access, which the next is likely to share.
static const Range* latest;

// A fiber is made by ucontext, and then switched by _longjmp, which needs no system call.
static void pause(State state) {
  Fiber& me = fibers[threadIdx.x];
  me.state = state;
  if (!_setjmp(me.resume)) _longjmp(scheduler, 1);
}

static void fiber_main() {
  for (;;) {
    pause(DONE);
    kernel(arguments);
  }
}

static void make_fiber(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static State resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
  return fibers[thread].state;
}

[[noreturn]] static void fail(const char* what) {
  snprintf(fault, sizeof fault, "%s, in thread %u of block %u", what, threadIdx.x, blockIdx.x);
  // The fibers are abandoned where they stand.
  has_fibers = false;
  _longjmp(launcher, 1);
}

const Slot* exchange(const void* mine, unsigned long size, unsigned mask) {
  if (mask != 0xffffffffu) fail("a warp operation without the full mask");
  Slot* all = slots[threadIdx.x / WARP][fibers[threadIdx.x].turn ^= 1];
  memcpy(all + threadIdx.x % WARP, mine, size);
  pause(AT_WARP);
  return all;
}

// Until all its lanes are at a block's barrier or done, and not in step with other warps, so a missing barrier shows.
static State run_warp(int warp, bool backwards) {
  for (;;) {
    int lanes_in[STATES] = {};
    for (int i = 0; i < WARP; i++) lanes_in[resume(warp * WARP + (backwards ? WARP - 1 - i : i))]++;
    State state = fibers[warp * WARP].state;
    if (lanes_in[state] != WARP) fail("some lanes skipped a warp operation or a barrier");
    if (state != AT_WARP) return state;
  }
}

static void run_block(int warps, bool backwards) {
  for (int done = 0; !done;) {
    for (int i = 0; i < warps; i++) done += run_warp(backwards ? warps - 1 - i : i, backwards) == DONE;
    if (done && done != warps) fail("some warps skipped a barrier");
  }
}

static inline void check(const void* at, size_t size, const char* what) {
  if (Range{stacks[0], stacks[0] + sizeof stacks}.holds(at, size) || !kernel) return;
  if (at == &threadIdx || at == &blockIdx || Range{(char*)slots, (char*)slots + sizeof slots}.holds(at, size)) return;
  if (latest->holds(at, size)) return;
  for (latest = allowed; latest != allowed_end; latest++) {
    if (latest->holds(at, size)) return;
  }
  fail(what);
}

// Returns null, or what went wrong. `ranges` is all the memory that the kernel may touch, shared memory first.
extern "C" const char* launch(void (*run)(void**), void** values, unsigned blocks, int threads, const Range* ranges,
                              int range_count, int backwards) {
  if (threads % WARP || threads > MOST_THREADS) return "a block size that the shim does not have";
  for (int thread = 0; !has_fibers && thread < MOST_THREADS; thread++) {
    make_fiber(thread);
    fibers[thread].turn = 0;
  }
  has_fibers = true;
  kernel = run, arguments = values, latest = allowed = ranges, allowed_end = ranges + range_count;
  if (!_setjmp(launcher)) {
    for (unsigned i = 0; i < blocks; i++) {
      blockIdx.x = backwards ? blocks - 1 - i : i;
      if (ranges->begin) memset(ranges->begin, POISON, ranges->end - ranges->begin);
      run_block(threads / WARP, backwards);
    }
  }
  kernel = nullptr;
  return has_fibers ? nullptr : fault;
}

#define HOOKS(size)                                                                                   \
  extern "C" void __asan_load##size##_noabort(void* at) { check(at, size, "a read out of bounds"); }  \
  extern "C" void __asan_store##size##_noabort(void* at) { check(at, size, "a write out of bounds"); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __asan_loadN_noabort(void* at, size_t size) { check(at, size, "a read out of bounds"); }
extern "C" void __asan_storeN_noabort(void* at, size_t size) { check(at, size, "a write out of bounds"); }
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("a misaligned access"); }
extern "C" void __ubsan_handle_divrem_overflow(void*, void*, void*) { fail("an integer division by zero"); }

}  // namespace shim

void __syncthreads() { shim::pause(shim::AT_BLOCK); }

unsigned __ballot_sync(unsigned mask, bool vote) {
  const shim::Slot* votes = shim::exchange(&vote, 1, mask);
  unsigned bits = 0;
  for (int lane = 0; lane < shim::WARP; lane++) bits |= (unsigned)votes[lane].bytes[0] << lane;
  return bits;
}
