// A warp's tile of a matrix product: 32 rows by COLUMNS columns, held in registers.
//
// The lanes form 8 quads of 4 members. In sums[i][half][j], a lane has row 4 * quad + i and column
// SPAN * (2 * member + half) + j. That is the layout of mma's results, up to a renaming of rows and columns which
// makes each lane's share adjacent in memory. float32 and float64 use the same layout with plain multiply-adds.
#include "primitives/convolution/mma.cuh"

constexpr int SPAN = COLUMNS / 8;
typedef Vec<Acc, SPAN> Sums[4][2];

DEVICE int first_column(int half) { return SPAN * (2 * member() + half); }

#if TENSOR_CORES

DEVICE u32 word_of(T low, T high) { return low.bits | (u32)high.bits << 16; }

// Adds 16 terms to each sum of the columns SPAN * (any quad) + j. Each member brings 4 of them, with the terms k and
// k + 1 in one word: row(i, k) for its quad's rows, and column(k) for the column SPAN * quad + j. Their order is free,
// as long as both sides agree.
template <class Row, class Column>
DEVICE void add_products(Sums& sums, int j, Row row, Column column) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    Fragments in;
    UNROLL for (int half = 0; half < 2; half++) {
      in.a[2 * half] = row(i, 2 * half);
      in.a[2 * half + 1] = row(i + 1, 2 * half);
      in.b[half] = column(2 * half);
    }
    float c[4];
    UNROLL for (int at = 0; at < 4; at++) c[at] = sums[i + at / 2][at % 2][j];
    mma(c, in, T());
    UNROLL for (int at = 0; at < 4; at++) sums[i + at / 2][at % 2][j] = c[at];
  }
}

#endif
