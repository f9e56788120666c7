#include <stdint.h>

/* The dispatcher has checked the indices, and the caller has zeroed `out` and `counts`. */
void send_recv_sum(const float *x, const int64_t *src, const int64_t *dst, int64_t edges, int64_t width,
                   float *out, int32_t *counts) {
    for (int64_t edge = 0; edge < edges; edge++) {
        const float *from = x + src[edge] * width;
        float *to = out + dst[edge] * width;
        for (int64_t column = 0; column < width; column++) to[column] += from[column];
        counts[dst[edge]]++;
    }
}
