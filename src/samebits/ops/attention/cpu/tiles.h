/* What both passes across hardware share. Keys or the width lie in the lanes, so each lane holds a chain of its own. */
#pragma once
#include <stdio.h>
#include <stdlib.h>

#include "ops/_core/cpu/kernel.h"
#include "ops/random/cpu/philox.h"

/* Queries in a tile, and keys in a panel. */
#define TILE 32
/* Rows of a product whose sums stay in registers, with two vectors for each. */
#define AT_ONCE (REGISTERS / 4)
#define UP_TO(size, unit) (((size) + (unit) - 1) / (unit) * (unit))
#define AT(p) (*(vector *)(p))

/* From `find_spans` in forward.c. The floor is NaN if all keys from `first` to `end` are visible, with a bias of 0. */
typedef struct { int64_t first, end; double floor; } Span;
/* A query: its row of the mask, and its place among all queries. */
typedef struct { const mask_type *mask; int64_t number; Span span; } Row;

INLINE float *allocate(size_t count) {
    float *memory = aligned_alloc(64, UP_TO(count * sizeof(float), 64));
    if (!memory) fprintf(stderr, "samebits: attention can't allocate %zu floats\n", count), abort();
    return memory;
}

INLINE integers is_finite(vector x) { return vector_abs(x) < INFINITY; }

INLINE int any(integers is) {
    integer found = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) found |= is[lane];
    return found != 0;
}

/* One row as floats, with zeros after its end and in place of infinities and NaN. Says where it met those. */
INLINE integers pack_finite(float *to, const query_type *from, int64_t width) {
    integers spoiled = {0};
    for (int64_t at = 0; at < width; at += LANES) {
        vector x = load_some(from + at, width - at);
        AT(to + at) = where(is_finite(x), x, splat(0));
        spoiled |= ~is_finite(x);
    }
    return spoiled;
}

INLINE vector shuffled(vector x, vector y, integers index) {
#ifdef __clang__
    return EACH_LANE(index[i] < LANES ? x[index[i]] : y[index[i] - LANES]);
#else
    return __builtin_shuffle(x, y, index);
#endif
}

/* The lanes of the first or the second halves of two vectors, in turns. */
INLINE vector zipped(vector x, vector y, int half) {
    return shuffled(x, y, (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES + half * (LANES / 2));
}

/* Rows as panels of [padded width][TILE], with zeros after the last. */
static void pack_panels(float *to, const query_type *from, int64_t step, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < UP_TO(rows, TILE); row += LANES)
        for (int64_t at = 0; at < width; at += LANES) {
            vector x[LANES], y[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                x[i] = load_some(from + (row + i) * step + at, row + i < rows ? width - at : 0);
            UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
                UNROLL for (int i = 0; i < LANES; i++) y[i] = zipped(x[i / 2], x[i / 2 + LANES / 2], i % 2);
                UNROLL for (int i = 0; i < LANES; i++) x[i] = y[i];
            }
            float *panel = to + row / TILE * TILE * UP_TO(width, LANES) + row % TILE;
            UNROLL for (int i = 0; i < LANES; i++) AT(panel + (at + i) * TILE) = x[i];
        }
}

/* What a product does with the old result: drops it, goes on with its chains, or adds new chains to it. */
typedef enum { REPLACE, GO_ON, ADD } Joining;

INLINE void multiply_some(int vectors, Joining joining, float *c, int64_t c_row, const float *a, int64_t a_row,
                          int64_t a_term, const float *b, int64_t b_term, int64_t terms) {
    vector sums[AT_ONCE][2];
    UNROLL for (int r = 0; r < AT_ONCE; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = joining == GO_ON ? AT(c + r * c_row + v * LANES) : splat(0);
    _Pragma("GCC unroll 2") for (; terms > 0; terms--, a += a_term, b += b_term)
        UNROLL for (int r = 0; r < AT_ONCE; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = multiply_add(splat(a[r * a_row]), AT(b + v * LANES), sums[r][v]);
    UNROLL for (int r = 0; r < AT_ONCE; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            vector *result = (vector *)(c + r * c_row + v * LANES);
            *result = joining == ADD ? *result + sums[r][v] : sums[r][v];
        }
}

/* c = a b, with the terms in order. It rounds the rows up to AT_ONCE, and the columns to LANES. */
__attribute__((noinline)) static void multiply(Joining joining, float *c, int64_t c_row, const float *a, int64_t a_row,
                                               int64_t a_term, const float *b, int64_t b_term, int64_t rows,
                                               int64_t columns, int64_t terms) {
    for (int64_t at = 0; at < columns; at += 2 * LANES)
        for (int64_t row = 0; row < rows; row += AT_ONCE) {
            float *to = c + row * c_row + at;
            const float *left = a + row * a_row;
            if (columns - at > LANES) multiply_some(2, joining, to, c_row, left, a_row, a_term, b + at, b_term, terms);
            else multiply_some(1, joining, to, c_row, left, a_row, a_term, b + at, b_term, terms);
        }
}

/* The products of packed rows with `count` keys, from their first panel on. */
INLINE void multiply_panels(float *c, int64_t c_row, const float *a, int64_t rows, const float *panels, int64_t count,
                            int64_t width) {
    int64_t padded = UP_TO(width, LANES);
    for (int64_t at = 0; at < count; at += TILE)
        multiply(REPLACE, c + at, c_row, a, padded, 1, panels + at * padded, TILE, rows, TILE, width);
}

/* The keys that some of these rows may see, from the start of a panel. If there are none, both ends are 0. */
INLINE Span reach_of(const Row *rows, int64_t count) {
    int64_t low = INT64_MAX, high = 0;
    for (const Row *row = rows; row < rows + count; row++)
        if (row->span.first < row->span.end) low = MIN(low, row->span.first), high = MAX(high, row->span.end);
    return (Span){MIN(low, high) / TILE * TILE, high};
}

INLINE vector load_flags(const uint8_t *p, int64_t count) {
    integers flags = {0};
    if (count >= LANES) for (int lane = 0; lane < LANES; lane++) flags[lane] = p[lane];
    else for (int lane = 0; lane < count; lane++) flags[lane] = p[lane];
    return where(flags != 0, splat(0), splat(-INFINITY));
}
#define load_bias(p, count) \
    _Generic(*(p), uint8_t: load_flags, float: load_float, bfloat16: load_bfloat16, float16: load_float16)(p, count)

/* Which of the keys from `key` on a row sees. Adds their bias to the scores. */
INLINE integers apply_mask(vector *scores, Row row, int64_t key) {
    integers keys = lane_numbers() + (integer)key;
    integers visible = (keys >= (integer)row.span.first) & (keys < (integer)row.span.end);
    if (!HAS_mask || row.span.floor != row.span.floor) return visible;
    vector bias = load_bias(row.mask + key, row.span.end - key);
    *scores += bias;
    return visible & ~(bias < (float)row.span.floor) & (bias != -INFINITY);
}

INLINE vector weight_of(vector below) { return vector_exp(where(below < (float)LEAST, splat(-INFINITY), below)); }

/* Each query has `line` random words. */
typedef struct { uint32_t threshold; float factor; int64_t seed, call, line; } Dropout;

/* Which of a row's keys from `low` to `high` dropout keeps, rounded up to a panel. */
INLINE void find_kept(integers *stays, Dropout dropout, Row row, int64_t low, int64_t high) {
    int64_t count = UP_TO(high - low, TILE);
    random_words((uint32_t *)stays, dropout.seed, dropout.call, row.number * dropout.line + low, count);
    for (int64_t at = 0; at < count / LANES; at++) stays[at] = (words)stays[at] >= dropout.threshold;
}

/* From a kernel's own parameters. */
#define ROW_OF(sample, head, index)                                                                    \
    (Row){                                                                                             \
        HAS_mask ? mask + sample * mask_sample + head * mask_head + index * mask_row : 0,              \
        (sample * heads + head) * queries + index,                                                     \
        HAS_mask ? *(const Span *)(spans + sample * span_sample + head * span_head + index * span_row) \
                 : (Span){0, MIN(keys, index + diagonal + 1), NAN},                                    \
    }
