/* Multiplies rows by a packed panel of columns, in the order of `reference/product.py`.
 *
 * Vectors lie along the summed dimension, so the lanes are the chains, and neither factor of a linear layer needs
 * transposing. A tile of TILE_ROWS by STRIP results stays in registers. The strip stays in the L1 cache while the rows
 * pass by from L2.
 */
#pragma once
#include "ops/_core/cpu/kernel.h"

#define CHAINS 16
#define PARTS (CHAINS / LANES) /* vectors that hold one result's chains */
#define TILE_ROWS 3
#define STRIP (REGISTERS / 4)
#define PANEL 16
#define MOST_ROWS 96
#define MOST_DEPTH (WIDE ? 256 : 512)
#define STEPS (MOST_DEPTH / CHAINS)

/* Up to MOST_DEPTH terms of PANEL columns, with zeros after the last of either. */
typedef struct { vector strips[PANEL / STRIP][PARTS][STEPS][STRIP]; } Panel;

typedef struct {
    vector chains[PANEL / STRIP][MOST_ROWS / TILE_ROWS][PARTS][TILE_ROWS * STRIP]; /* between two depths */
    real totals[MOST_ROWS][PANEL];                                                 /* after the last */
} Sums;

/* Memory to fetch meanwhile: `runs` of `bytes`, `stride` apart. */
typedef struct { const char *at; int64_t stride; int runs, bytes; } Ahead;

/* Terms in each panel. They are spread evenly, and only the last panel may end inside a step. */
INLINE int64_t depth_for(int64_t inner) {
    int64_t steps = (inner + CHAINS - 1) / CHAINS, panels = (steps + STEPS - 1) / STEPS;
    return (steps + panels - 1) / panels * CHAINS;
}

/* The lanes that a constant `index` picks from x and then y. */
INLINE vector shuffled(vector x, vector y, integers index) {
#ifdef __clang__
    return EACH_LANE(index[i] < LANES ? x[index[i]] : y[index[i] - LANES]);
#else
    return __builtin_shuffle(x, y, index);
#endif
}

INLINE void transpose(vector x[LANES]) {
    integers zip = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vector y[LANES];
        UNROLL for (int i = 0; i < LANES; i++)
            y[i] = shuffled(x[i / 2], x[i / 2 + LANES / 2], zip + i % 2 * (LANES / 2));
        UNROLL for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
}

/* Where column c has the vector that starts at term k. */
INLINE vector *place(Panel *panel, uint64_t k, uint64_t c) {
    return &panel->strips[c / STRIP][k % CHAINS / LANES][k / CHAINS][c % STRIP];
}

INLINE int64_t whole(int64_t size, int64_t block) { return (size + block - 1) & -block; }

/* From `count` dense columns, `line` apart. */
static void pack_columns(Panel *panel, const b_type *from, int64_t line, int64_t terms, int64_t count) {
    for (int64_t k = 0; k < whole(terms, CHAINS); k += LANES) {
        const b_type *at = from + k;
        if (count == PANEL && k + LANES <= terms) {
            UNROLL for (int c = 0; c < PANEL; c++, at += line) *place(panel, k, c) = load(at);
        } else
            for (int c = 0; c < whole(count, STRIP); c++, at += line)
                *place(panel, k, c) = c < count ? load_some(at, terms - k) : splat(0);
    }
}

/* From `terms` dense rows. */
static void pack_rows(Panel *panel, const b_type *from, int64_t line, int64_t terms, int64_t count) {
    for (int64_t k = 0; k < whole(terms, CHAINS); k += LANES)
        UNROLL for (int c = 0; c < PANEL; c += LANES) {
            const b_type *at = from + k * line + c;
            vector x[LANES], edge[LANES];
            if (k + LANES <= terms && c + LANES <= count) {
                UNROLL for (int i = 0; i < LANES; i++, at += line) x[i] = load(at);
            } else {
                for (int i = 0; i < LANES; i++, at += line)
                    edge[i] = k + i < terms ? load_some(at, count - c) : splat(0);
                UNROLL for (int i = 0; i < LANES; i++) x[i] = edge[i];
            }
            transpose(x);
            UNROLL for (int i = 0; i < LANES; i++) *place(panel, k, c + i) = x[i];
        }
}

INLINE void take_step(vector *sums, const real *a, int64_t line, int rows, const vector *strip, int count) {
    vector x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) {
        x[r] = load_some(a + r * line, count);
        __builtin_prefetch(a + (r + TILE_ROWS) * line);
    }
    UNROLL for (int c = 0; c < STRIP; c++) {
        vector y = strip[c];
#if VECTOR_BYTES > 16
        __asm__("" : "+v"(y)); /* or the compiler loads it again for each row */
#endif
        UNROLL for (int r = 0; r < rows; r++) sums[r * STRIP + c] = multiply_add(x[r], y, sums[r * STRIP + c]);
    }
}

/* Fold each of `count` vectors in halves. Two share each addition, and the totals end up side by side, in order. */
INLINE void fold(vector *x, int count) {
    UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        int half = LANES >> round, left = (count + (1 << (round - 1)) - 1) >> (round - 1);
        integers low = lane_numbers() + (lane_numbers() & -half);
        UNROLL for (int i = 0; i < left; i += 2) {
            vector one = x[i], other = x[MIN(i + 1, left - 1)];
            x[i / 2] = shuffled(one, other, low) + shuffled(one, other, low + half);
        }
    }
}

INLINE void multiply_tile(
    real *totals, vector kept[PARTS][TILE_ROWS * STRIP], const real *a, int64_t line, int rows,
    const vector strip[PARTS][STEPS][STRIP], int terms, int first, int last
) {
    vector sums[TILE_ROWS * STRIP];
    for (int part = 0; part < PARTS; part++) {
        if (first) { UNROLL for (int i = 0; i < rows * STRIP; i++) sums[i] = splat(0); }
        else { UNROLL for (int i = 0; i < rows * STRIP; i++) sums[i] = kept[part][i]; }
        const vector *columns = strip[part][0];
        int64_t k = part * LANES;
        for (; k + LANES <= terms; k += CHAINS, columns += STRIP) take_step(sums, a + k, line, rows, columns, LANES);
        if (k < terms) take_step(sums, a + k, line, rows, columns, terms - k);
        if (PARTS > 1 || !last) { UNROLL for (int i = 0; i < rows * STRIP; i++) kept[part][i] = sums[i]; }
    }
    if (!last) return;
    if (PARTS > 1) {
        for (int half = PARTS / 2; half > 1; half /= 2)
            for (int part = 0; part < half; part++)
                for (int i = 0; i < rows * STRIP; i++) kept[part][i] += kept[part + half][i];
        UNROLL for (int i = 0; i < rows * STRIP; i++) sums[i] = kept[0][i] + kept[1 % PARTS][i];
    }
    fold(sums, rows * STRIP);
    vector folded[(TILE_ROWS * STRIP + LANES - 1) / LANES];
    UNROLL for (int i = 0; i * LANES < rows * STRIP; i++) folded[i] = sums[i];
    UNROLL for (int r = 0; r < rows; r++) memcpy(totals + r * PANEL, (real *)folded + r * STRIP, sizeof(real[STRIP]));
}

/* Take `terms` of `rows` dense rows, `line` apart, with `count` columns. The `last` depth fills in the totals,
 * and fetches the memory of the `results` that they will become. */
__attribute__((noinline)) static void multiply_panel(
    Sums *sums, const real *a, int64_t line, int rows, const Panel *panel, int terms, int count,
    int first, int last, Ahead next, const char *results, int64_t results_stride
) {
    int strips = (count + STRIP - 1) / STRIP, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    /* With few tiles, the panel is wanted too soon for fetching ahead to pay. */
    int share = tiles < 2 ? 0 : next.runs * ((next.bytes + 63) / 64) / (strips * tiles) + 1, fetched = 0;
    for (int s = 0; s < strips; s++)
        for (uint64_t r = 0; r < rows; r += TILE_ROWS) {
            for (int i = 0; i < share && next.runs; i++) {
                __builtin_prefetch(next.at + fetched, 0, 2);
                if ((fetched += 64) >= next.bytes) next.at += next.stride, next.runs--, fetched = 0;
            }
            if (last && s == 0)
                UNROLL for (int i = 0; i < TILE_ROWS; i++) __builtin_prefetch(results + (r + i) * results_stride, 1, 2);
#define TILE(height) multiply_tile( \
    sums->totals[r] + s * STRIP, sums->chains[s][r / TILE_ROWS], \
    a + r * line, line, height, panel->strips[s], terms, first, last)
            if (rows - r >= 3) TILE(3);
            else if (rows - r == 2) TILE(2);
            else TILE(1);
#undef TILE
        }
}
