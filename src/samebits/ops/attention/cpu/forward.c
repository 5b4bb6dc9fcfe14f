/* Attention with a query in each lane of a vector, so every sum is one chain and no lane meets another. */
#include <stdio.h>
#include <stdlib.h>

#include "ops/_core/cpu/kernel.h"

#define ROWS 32
/* Rows of the result of `multiply`, which has two vectors for each in registers. */
#define AT_ONCE (REGISTERS / 4)
/* Keys that are widened at a time. */
#define BLOCK 64

/* The keys that a row of a mask shows, and the lowest bias that counts as visible: NaN if all are, with a bias of 0. */
typedef struct { int64_t first, end; double floor; } Span;

INLINE real read_flag(const uint8_t *p) { return *p ? 0 : -INFINITY; }
#define bias_at(p) \
    _Generic(*(p), uint8_t: read_flag, float: read_float, double: read_double, bfloat16: read_bfloat16, \
             float16: read_float16)(p)
/* NaN is, so that it reaches the result. */
INLINE int is_visible(real bias, real floor) { return !(bias < floor) & (bias != -INFINITY); }

#ifdef BUILD_find_spans
static void find_spans(int64_t program, const mask_type *mask, int64_t *spans, double gap, int64_t rows, int64_t heads,
                       int64_t queries, int64_t keys, int64_t diagonal, int64_t sample_step, int64_t head_step,
                       int64_t query_step) {
    for (int64_t row = program * ROWS; row < MIN(rows, (program + 1) * ROWS); row++) {
        int64_t query = row % queries, head = row / queries, first = 0, zeros = 0;
        int64_t end = MAX(0, MIN(keys, query + diagonal + 1));
        const mask_type *own = mask + head / heads * sample_step + head % heads * head_step + query * query_step;
        real highest = sizeof *mask == 1 ? 0 : -INFINITY;
        if (sizeof *mask > 1)
            for (int64_t at = 0; at < end; at++) highest = MAX(bias_at(own + at), highest);
        real floor = highest - (real)gap;
        while (end > 0 && !is_visible(bias_at(own + end - 1), floor)) end--;
        while (first < end && !is_visible(bias_at(own + first), floor)) first++;
        for (int64_t at = first; at < end; at++) zeros += bias_at(own + at) == 0;
        ((Span *)spans)[row] = (Span){first, end, zeros == end - first ? NAN : floor};
    }
}
#endif

#ifdef BUILD_attend
/* A number for each of a tile's queries. */
typedef union { vector vectors[2]; real lanes[2 * LANES]; } Lanes;

/* c[r] += a[r * a_row + t * a_term] * b[t], for t in order and AT_ONCE rows r. */
INLINE void multiply_in(int vectors, Lanes *c, int fresh, const real *a, int64_t a_row, int64_t a_term, const Lanes *b,
                        int64_t terms) {
    vector sums[AT_ONCE][2];
    UNROLL for (int r = 0; r < AT_ONCE; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = fresh ? splat(0) : c[r].vectors[v];
    for (int64_t t = 0; t < terms; t++)
        UNROLL for (int r = 0; r < AT_ONCE; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = multiply_add(splat(a[r * a_row + t * a_term]), b[t].vectors[v], sums[r][v]);
    UNROLL for (int r = 0; r < AT_ONCE; r++)
        UNROLL for (int v = 0; v < vectors; v++) c[r].vectors[v] = sums[r][v];
}
#define multiply(...) (vectors == 1 ? multiply_in(1, __VA_ARGS__) : multiply_in(2, __VA_ARGS__))

/* Rows of the keys or the values as `real`, padded with zeros to `padded` columns and to a multiple of AT_ONCE rows. */
static void widen(real *to, int64_t padded, const key_type *from, int64_t step, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t at = 0; at < padded; at += LANES)
            *(vector *)(to + row * padded + at) = load_some(from + row * step + at, width - at);
    memset(to + rows * padded, 0, (-rows & (AT_ONCE - 1)) * padded * sizeof *to);
}

/* One query of a tile. */
typedef struct { const query_type *query; const mask_type *mask; out_type *out; logsumexp_type *sum; Span span; } Row;

/* Scales the scores of the keys from `low` on, adds the bias, and gives those that are hidden -inf. */
static void apply_masks(Lanes *scores, const Row *rows, int count, int64_t low, int64_t keys, real scale) {
    for (int v = 0; v * LANES < count; v++) {
        integers first = {0}, end = {0};
        for (int lane = 0; lane < MIN(LANES, count - v * LANES); lane++)
            first[lane] = rows[v * LANES + lane].span.first - low, end[lane] = rows[v * LANES + lane].span.end - low;
        for (integer at = 0; at < keys; at++)
            scores[at].vectors[v] = where((first <= at) & (end > at), scores[at].vectors[v] * scale, splat(-INFINITY));
    }
    for (int lane = 0; HAS_mask && lane < count; lane++) {
        Span span = rows[lane].span;
        for (int64_t at = span.first; span.floor == span.floor && at < span.end; at++) {
            real bias = bias_at(rows[lane].mask + at), *score = &scores[at - low].lanes[lane];
            *score = is_visible(bias, span.floor) ? *score + bias : -INFINITY;
        }
    }
}

/* Turns scores into weights, and finds their sums and logsumexps. */
static void exponentiate(Lanes *scores, int vectors, int64_t keys, Lanes *totals, Lanes *logarithms) {
    for (int v = 0; v < vectors; v++) {
        vector highest = splat(WIDE ? -DBL_MAX : -FLT_MAX);
        /* A NaN is passed over here, and spoils the sum below. */
        for (int64_t at = 0; at < keys; at++)
            highest = where(scores[at].vectors[v] > highest, scores[at].vectors[v], highest);
        doubles sum = {0};
        for (int64_t at = 0; at < keys; at++)
            sum += CONVERT(scores[at].vectors[v] = vector_exp(scores[at].vectors[v] - highest), doubles);
        vector total = CONVERT(sum, vector);
        totals->vectors[v] = total = where(total == 0, splat(1), total);
        logarithms->vectors[v] = highest + vector_log(total);
    }
}

/* One query's weighted sum, with the width in the lanes. It has the bits of the tile's, and skips hidden keys. */
static void weigh_alone(real *sums, const Row *row, const Lanes *weights, int lane, int64_t low,
                        const value_type *value, int64_t step, int64_t width) {
    for (int64_t at = 0; at < width; at += 4 * LANES) {
        vector parts[4] = {0};
        for (int64_t key = row->span.first; key < row->span.end; key++) {
            if (HAS_mask && !is_visible(bias_at(row->mask + key), row->span.floor)) continue;
            vector weight = splat(weights[key - low].lanes[lane]);
            UNROLL for (int v = 0; v < 4; v++) {
                int64_t column = at + v * LANES;
                parts[v] = multiply_add(weight, load_some(value + key * step + column, width - column), parts[v]);
            }
        }
        UNROLL for (int v = 0; v < 4; v++) *(vector *)(sums + at + v * LANES) = parts[v];
    }
}

/* Up to two vectors of queries that share their keys. */
static void attend_tile(const Row *rows, int count, const key_type *key, int64_t key_step, const value_type *value,
                        int64_t value_step, int64_t width, int64_t value_width, real scale, real lowest) {
    int vectors = count > LANES ? 2 : 1;
    int64_t low = INT64_MAX, high = 0, padded = (MAX(width, value_width) + 15) / 16 * 16;
    for (int lane = 0; lane < count; lane++)
        if (rows[lane].span.first < rows[lane].span.end)
            low = MIN(low, rows[lane].span.first), high = MAX(high, rows[lane].span.end);
    low = MIN(low, high);
    int64_t keys = high - low;

    size_t bytes = (2 * padded + keys + AT_ONCE + 1) * sizeof(Lanes) + BLOCK * padded * sizeof(real);
    char *memory = malloc(bytes);
    if (!memory) fprintf(stderr, "samebits: attention can't allocate %zu bytes\n", bytes), abort();
    Lanes *q = (Lanes *)(memory + (-(uintptr_t)memory & (sizeof(Lanes) - 1))), *weighted = q + padded;
    Lanes *scores = weighted + padded, totals, logarithms;
    real *block = (real *)(scores + keys + AT_ONCE);

    memset(q, 0, 2 * padded * sizeof(Lanes));
    for (int lane = 0; lane < count; lane++)
        for (int64_t at = 0; at < width; at++) q[at].lanes[lane] = load_one(rows[lane].query + at);
    for (int64_t start = 0; start < keys; start += BLOCK) {
        int64_t some = MIN(BLOCK, keys - start);
        widen(block, padded, key + (low + start) * key_step, key_step, some, width);
        for (int64_t at = 0; at < some; at += AT_ONCE)
            multiply(scores + start + at, 1, block + at * padded, padded, 1, q, width);
    }
    apply_masks(scores, rows, count, low, keys, scale);
    exponentiate(scores, vectors, keys, &totals, &logarithms);
    int few = 4 * count <= LANES;
    for (int64_t start = 0; !few && start < keys; start += BLOCK) {
        int64_t some = MIN(BLOCK, keys - start);
        widen(block, padded, value + (low + start) * value_step, value_step, some, value_width);
        for (int64_t at = 0; at < value_width; at += AT_ONCE)
            multiply(weighted + at, 0, block + at, 1, padded, scores + start, some);
    }

    for (int lane = 0; lane < count; lane++) {
        const Row *row = rows + lane;
        /* A hidden key's weight is 0, but times an infinity or a NaN that is NaN. */
        int spoiled = 0;
        for (int64_t at = 0; at < value_width; at++) spoiled |= isnan(block[at] = weighted[at].lanes[lane]);
        if (few || spoiled) weigh_alone(block, row, scores, lane, low, value, value_step, value_width);
        for (int64_t at = 0; at < value_width; at += LANES)
            store_some(row->out + at, *(vector *)(block + at) / totals.lanes[lane] + (real)0, value_width - at);
        *row->sum = logarithms.lanes[lane] < lowest ? 0 : logarithms.lanes[lane];
    }
    free(memory);
}

/* The heads that share keys follow one another for each query, so that they fill a tile even in decoding. */
static void attend(int64_t program, const query_type *query, const key_type *key, const value_type *value,
                   const mask_type *mask, const int64_t *spans, out_type *out, logsumexp_type *logsumexp,
                   double scale, double lowest, int64_t heads, int64_t key_heads, int64_t queries, int64_t keys,
                   int64_t diagonal, int64_t width, int64_t value_width,
                   int64_t query_sample, int64_t query_head, int64_t query_row,
                   int64_t key_sample, int64_t key_head, int64_t key_row,
                   int64_t value_sample, int64_t value_head, int64_t value_row,
                   int64_t out_sample, int64_t out_head, int64_t out_row,
                   int64_t mask_sample, int64_t mask_head, int64_t mask_row,
                   int64_t span_sample, int64_t span_head, int64_t span_row) {
    int64_t group = heads / key_heads, programs = (group * queries + ROWS - 1) / ROWS;
    int64_t sample = program / programs / key_heads, shared = program / programs % key_heads;
    int64_t start = program % programs * ROWS, count = MIN(ROWS, group * queries - start);
    Row rows[ROWS];
    for (int64_t at = 0; at < count; at++) {
        int64_t index = (start + at) / group, head = shared * group + (start + at) % group;
        rows[at] = (Row){
            query + sample * query_sample + head * query_head + index * query_row,
            HAS_mask ? mask + sample * mask_sample + head * mask_head + index * mask_row : 0,
            out + sample * out_sample + head * out_head + index * out_row,
            logsumexp + (sample * heads + head) * queries + index,
            HAS_mask ? *(const Span *)(spans + sample * span_sample + head * span_head + index * span_row)
                     : (Span){0, MIN(keys, index + diagonal + 1), NAN},
        };
    }
    for (int64_t at = 0; at < count; at += 2 * LANES)
        attend_tile(rows + at, MIN(2 * LANES, count - at), key + sample * key_sample + shared * key_head, key_row,
                    value + sample * value_sample + shared * value_head, value_row, width, value_width, scale, lowest);
}
#endif

ENTRY
