// Fills memory with the bytes of one value, whatever its dtype. A thread takes 16 bytes.
#include "runtime/common.cuh"

typedef unsigned char byte;

struct Filling {
  byte* out;
  i64 bytes;
  i64 pattern[2];
};

KERNEL fill(Filling filling) {
  Vec<byte, 16> bytes;
  UNROLL for (int i = 0; i < 16; i++) bytes[i] = (u64)filling.pattern[i / 8] >> i % 8 * 8;
  i64 at = thread_number() * 16;
  store_part(filling.out + at, bytes, filling.bytes - at);
}
