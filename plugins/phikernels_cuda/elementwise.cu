// Ops on the stored values. A thread takes 16 bytes.
#include "runtime/common.cuh"

template <class Function>
DEVICE void combine(const T* x, const T* y, i64 size, T* out, Function function) {
  i64 at = thread_number() * PER_16_BYTES, left = size - at;
  auto values = load_part<PER_16_BYTES>(x + at, left), others = load_part<PER_16_BYTES>(y + at, left);
  UNROLL for (int i = 0; i < PER_16_BYTES; i++) values[i] = narrow(function(widen(values[i]), widen(others[i])));
  store_part(out + at, values, left);
}

KERNEL relu(const T* x, i64 size, T* out) {
  combine(x, x, size, out, [](Acc value, Acc) { return larger(value, 0); });
}

KERNEL relu_grad(const T* out, const T* out_grad, i64 size, T* x_grad) {
  combine(out, out_grad, size, x_grad, [](Acc value, Acc grad) { return value > 0 ? grad : 0; });
}

KERNEL add(const T* x, const T* y, i64 size, T* out) {
  combine(x, y, size, out, [](Acc a, Acc b) { return a + b; });
}
