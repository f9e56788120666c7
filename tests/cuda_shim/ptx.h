// Plain twins of the PTX instructions. This follows the kernel file, which declares them.

float widen(float16 value) { return __builtin_bit_cast(_Float16, value.bits); }
void round_into(float16& value, float wide) { value.bits = __builtin_bit_cast(unsigned short, (_Float16)wide); }

#if TENSOR_CORES
// Written from the fragment layouts of mma.m16n8k16, by asking which lane and register holds each matrix element.
// It touches no device memory, so it goes without the checks.
template <class Stored, class Widen>
__attribute__((no_sanitize("kernel-address", "alignment"))) void plain_mma(float* c, const Fragments& in, Widen widen) {
  struct Held {
    Stored a[8], b[4];
  };
  static_assert(sizeof(Held) == sizeof(shim::Slot));
  const Held* lanes = (const Held*)shim::exchange(&in, sizeof in, ALL_LANES);
  int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    int row = lane / 4 + (i < 2 ? 0 : 8), column = lane % 4 * 2 + i % 2;
    _Pragma("GCC unroll 16") for (int k = 0; k < 16; k++) {
      float a = widen(lanes[row % 8 * 4 + k % 8 / 2].a[k % 2 + row / 8 * 2 + k / 8 * 4]);
      float b = widen(lanes[column * 4 + k % 8 / 2].b[k % 2 + k / 8 * 2]);
      c[i] += a * b;
    }
  }
}

void mma(float* c, const Fragments& in, float16) {
  plain_mma<_Float16>(c, in, [](_Float16 value) __attribute__((always_inline)) { return (float)value; });
}
void mma(float* c, const Fragments& in, bfloat16) {
  auto widen = [](u32 bits) __attribute__((always_inline)) { return __builtin_bit_cast(float, bits << 16); };
  plain_mma<unsigned short>(c, in, widen);
}
#endif

#ifdef NEEDS_SM_80_TWINS
// A copy poisons its target at once and lands only when it is awaited, so that a missing wait or barrier shows.
struct PendingCopies {
  static constexpr int MOST = 64;
  struct Copy {
    void* to;
    const void* from;
    long group;
  } copies[MOST];
  long started, landed, groups;
};
static PendingCopies pending[BLOCK];
typedef Vec<u32, 4> SixteenBytes;

void copy_async(void* to, const void* from, bool present) {
  PendingCopies& own = pending[threadIdx.x];
  own.copies[own.started++ % own.MOST] = {to, present ? from : nullptr, own.groups};
  *(SixteenBytes*)to = {{~0u, ~0u, ~0u, ~0u}};
}

void end_copy_group() { pending[threadIdx.x].groups++; }

template <int PENDING>
void await_copies() {
  for (PendingCopies& own = pending[threadIdx.x]; own.landed < own.started; own.landed++) {
    auto copy = own.copies[own.landed % own.MOST];
    if (copy.group >= own.groups - PENDING) return;
    *(SixteenBytes*)copy.to = copy.from ? *(const SixteenBytes*)copy.from : SixteenBytes{};
  }
}

// From each matrix, a lane gets line `quad` at 2 * member and the next; or if transposed, those lines at `quad`.
Vec<u32, 4> load_matrices(const void* line, bool transposed) {
  auto own = load<8>((const unsigned short*)line);
  const shim::Slot* lines = shim::exchange(&own, sizeof own, ALL_LANES);
  Vec<u32, 4> words = {};
  for (int i = 0; i < 8; i++) {
    int along = 2 * member() + i % 2;
    auto items = (const unsigned short*)(lines + i / 2 * 8 + (transposed ? along : quad()));
    words[i / 2] |= (u32)items[transposed ? quad() : along] << i % 2 * 16;
  }
  return words;
}

// To nearest with ties away from zero, keeping 10 bits of the fraction.
u32 to_tf32(float value) { return value != value ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & 0xffffe000; }

// Written from the fragment layouts of mma.m16n8k8 for TF32.
__attribute__((no_sanitize("kernel-address", "alignment"))) void mma(float* c, const Fragments& in, float) {
  struct Held {
    float a[4], b[2];
  };
  const Held* lanes = (const Held*)shim::exchange(&in, sizeof in, ALL_LANES);
  int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    int row = lane / 4 + (i < 2 ? 0 : 8), column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 8; k++) {
      c[i] += lanes[row % 8 * 4 + k % 4].a[row / 8 + k / 4 * 2] * lanes[column * 4 + k % 4].b[k / 4];
    }
  }
}
#endif
