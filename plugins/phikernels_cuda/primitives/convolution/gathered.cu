// Moves rows to and from the dense products that cuBLAS computes, one tap at a time.
#include "primitives/convolution/operands.cuh"

// A thread copies 16 bytes of one row.
KERNEL gather_rows(const T* x, const int* rows, i64 count, i64 width, T* gathered) {
  i64 chunks = divide_up(width, PER_16_BYTES), at = thread_number() / chunks;
  i64 column = thread_number() % chunks * PER_16_BYTES;
  if (at >= count) return;
  auto values = load_part<PER_16_BYTES>(x + rows[at] * width + column, width - column);
  store_part(gathered + at * width + column, values, width - column);
}

// A thread adds four columns of one row. No row occurs twice under one tap, so the additions cannot collide.
KERNEL add_rows(const float* products, const int* rows, i64 count, i64 width, float* totals) {
  i64 chunks = divide_up(width, 4), at = thread_number() / chunks, column = thread_number() % chunks * 4;
  if (at >= count) return;
  float* to = totals + rows[at] * width + column;
  Vec<float, 4> total = load_part<4>(to, width - column);
  Vec<float, 4> product = load_part<4>(products + at * width + column, width - column);
  UNROLL for (int i = 0; i < 4; i++) total[i] += product[i];
  store_part(to, total, width - column);
}

// A thread finishes four columns of one row.
KERNEL write_totals(const float* totals, i64 count, i64 width, Output out) {
  i64 chunks = divide_up(width, 4), at = thread_number() / chunks, column = thread_number() % chunks * 4;
  if (at >= count) return;
  out.write(load_part<4>(totals + at * width + column, width - column), at * width, column, width - column);
}
