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
