// The tensor cores' product for the half types. A warp's lanes form 8 quads of 4 members.
#include "runtime/common.cuh"

#define TENSOR_CORES (ELEMENT_BYTES == 2)

DEVICE int quad() { return lane_number() / 4; }
DEVICE int member() { return lane_number() % 4; }

// One lane's share of a 16x16 by 16x8 product with float32 sums, as PTX lays out mma.m16n8k16. With k = 2 * member:
//   a[0], a[1]   rows quad and quad + 8, at depths k and k + 1       a[2], a[3]   the same at k + 8 and k + 9
//   b[0]         column quad, at depths k and k + 1                  b[1]         the same at k + 8 and k + 9
//   c[0], c[1]   row quad, columns k and k + 1                       c[2], c[3]   the same in row quad + 8
struct Fragments {
  u32 a[4], b[2];
};

#if TENSOR_CORES

// sm_75 has no tensor cores for bfloat16, so the lanes fetch each other's fragments.
__device__ __noinline__ Vec<float, 4> bfloat16_product(Fragments in) {
  auto low = [](u32 word) { return __uint_as_float(word << 16); };
  auto high = [](u32 word) { return __uint_as_float(word & 0xffff0000u); };
  Vec<float, 4> product = {};
  for (int holder = 0; holder < 4; holder++) {
    UNROLL for (int half = 0; half < 2; half++) {
      u32 rows[2], columns[2];
      UNROLL for (int i = 0; i < 2; i++) {
        rows[i] = __shfl_sync(ALL_LANES, in.a[2 * half + i], 4 * quad() + holder);
        columns[i] = __shfl_sync(ALL_LANES, in.b[half], 4 * (2 * member() + i) + holder);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        product[i] += low(rows[i / 2]) * low(columns[i % 2]) + high(rows[i / 2]) * high(columns[i % 2]);
      }
    }
  }
  return product;
}

#define MMA_M16N8K16(TYPE)                                                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                    \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                 \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                  \
               : "r"(in.a[0]), "r"(in.a[1]), "r"(in.a[2]), "r"(in.a[3]), "r"(in.b[0]), "r"(in.b[1]))

#if __CUDA_ARCH__ >= 800
DEVICE void mma(float* c, const Fragments& in, float16) { MMA_M16N8K16("f16"); }
DEVICE void mma(float* c, const Fragments& in, bfloat16) { MMA_M16N8K16("bf16"); }
#elif defined(__CUDA_ARCH__)
// sm_75 goes only 8 deep, with the same layout for each half of the depth.
DEVICE void mma(float* c, const Fragments& in, float16) {
  UNROLL for (int half = 0; half < 2; half++) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(in.a[2 * half]), "r"(in.a[2 * half + 1]), "r"(in.b[half]));
  }
}

DEVICE void mma(float* c, const Fragments& in, bfloat16) {
  Vec<float, 4> product = bfloat16_product(in);
  UNROLL for (int i = 0; i < 4; i++) c[i] += product[i];
}
#else
void mma(float* c, const Fragments& in, float16);
void mma(float* c, const Fragments& in, bfloat16);
#endif

#endif
