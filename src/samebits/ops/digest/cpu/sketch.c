/* `reference.sketch`, on the calling thread. One library serves all dtypes, so a recording builds it once. */
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define UNROLL _Pragma("GCC unroll 32")
#define WIDE 0
#include "ops/_core/cpu/vectors.h"

#define MIXED(x) ({ __auto_type m = (x) * FIRST; (m ^ m >> 15) * SECOND; })
/* Elements in a round, which fill whole vectors on every CPU. */
#define ROUND 16
#define HALF (LANES / 2)
typedef __attribute__((vector_size(VECTOR_BYTES))) double wide;

typedef struct {
    double buckets[BUCKETS], squares;
    uint32_t seen;
} Sums;

#define NARROW_TILE(type)                                                                       \
    static void tile_##type(Sums *out, const type *x, int64_t start, int count, int turn) {     \
        wide sums[ROUND / HALF] = {0}, squares[ROUND / HALF] = {0};                             \
        words seen = {0}, lanes = (words)lane_numbers();                                        \
        for (int round = 0; round < count; round += ROUND) {                                    \
            UNROLL for (int part = 0; part < ROUND / LANES; part++) {                           \
                int at = round + part * LANES;                                                  \
                vector v = load_some(x + start + at, count - at);                               \
                words bits = (words)v & ~(words)(v <= (float)MASKED);                           \
                seen |= ((words){0} + 1) << (MIXED(bits) >> 27);                                \
                bits ^= MIXED(lanes + (uint32_t)(start + at)) & 0x80000000;                     \
                union { doubles all; wide halves[2]; } both = {CONVERT((floats)bits, doubles)}; \
                UNROLL for (int half = 0; half < 2; half++) {                                   \
                    sums[2 * part + half] += both.halves[half];                                 \
                    squares[2 * part + half] += both.halves[half] * both.halves[half];          \
                }                                                                               \
            }                                                                                   \
        }                                                                                       \
        UNROLL for (int at = 0; at < ROUND; at++) {                                             \
            out->buckets[(at + turn) % BUCKETS] += sums[at / HALF][at % HALF];                  \
            out->squares += squares[at / HALF][at % HALF];                                      \
            out->seen |= seen[at % LANES];                                                      \
        }                                                                                       \
    }

NARROW_TILE(float)
NARROW_TILE(bfloat16)
NARROW_TILE(float16)

static void tile_double(Sums *out, const double *x, int64_t start, int count, int turn) {
    for (int at = 0; at < count; at++) {
        double v = x[start + at] <= MASKED ? 0 : x[start + at];
        union { float value; uint32_t bits; } single = {v};
        out->seen |= 1u << (MIXED(single.bits) >> 27);
        out->buckets[(at + turn) % BUCKETS] += v * (1 - 2 * (int)(MIXED((uint32_t)(start + at)) >> 31));
        out->squares += v * v;
    }
}

/* `out` gets the buckets, the squares and the bits seen. `type` counts as `_TYPES` does. */
void sketch(double *out, const void *x, int64_t count, int64_t stride, int64_t type) {
    Sums sums = {.seen = 1};
    uint32_t number = 0;
    for (int64_t start = 0; start < count; start += TILE * stride, number++) {
        int size = MIN(count - start, TILE), turn = MIXED(number % TURNS) >> 29;
        if (type == 0) tile_float(&sums, x, start, size, turn);
        if (type == 1) tile_bfloat16(&sums, x, start, size, turn);
        if (type == 2) tile_float16(&sums, x, start, size, turn);
        if (type == 3) tile_double(&sums, x, start, size, turn);
    }
    memcpy(out, sums.buckets, sizeof sums.buckets);
    out[BUCKETS] = sums.squares, out[BUCKETS + 1] = sums.seen;
}
