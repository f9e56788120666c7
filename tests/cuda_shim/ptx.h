// Plain twins of the PTX instructions. This follows the kernel file, which declares them.

float widen(float16 value) { return __builtin_bit_cast(_Float16, value.bits); }
void round_into(float16& value, float wide) { value.bits = __builtin_bit_cast(unsigned short, (_Float16)wide); }

#if TENSOR_CORES
// Written from the fragment layouts of mma.m16n8k16, by asking which lane and register holds each matrix element.
__attribute__((no_sanitize("kernel-address", "alignment"))) void mma(float* c, const Fragments& in, float16) {
  typedef const struct { _Float16 a[8], b[4]; } Held;
  Held* lanes = (Held*)shim::exchange(&in, sizeof in, ALL_LANES);
  static_assert(sizeof(Held) == sizeof(shim::Slot));
  int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    int row = lane / 4 + (i < 2 ? 0 : 8), column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k++) {
      float a = lanes[row % 8 * 4 + k % 8 / 2].a[k % 2 + row / 8 * 2 + k / 8 * 4];
      float b = lanes[column * 4 + k % 8 / 2].b[k % 2 + k / 8 * 2];
      c[i] += a * b;
    }
  }
}
#endif
