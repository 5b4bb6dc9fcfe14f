/* Multiplies panels by the filters, and writes the totals. */
#pragma once
#include "ops/conv/cpu/gather.h"

/* For each output channel, the total of its finished chains and the chain under way. Weights lie `inner` apart. */
typedef struct { Line *totals, *chains; int64_t inner; int vectors, starts; } Sums;

#define EACH_IN_TILE UNROLL for (int o = 0; o < height; o++) UNROLL for (int j = 0; j < breadth; j++)

INLINE void multiply_tile(
    const Sums *sums, int64_t top, Line *panel, const weight_type *weight, int64_t terms, int ends,
    int v, int height, int breadth
) {
    vector tile[HEIGHT][BREADTH];
    Line *totals = sums->totals + top, *chains = sums->chains + top;
    int64_t inner = sums->inner;
    weight += top * inner;
    if (sums->starts) { EACH_IN_TILE tile[o][j] = splat(0); } else { EACH_IN_TILE tile[o][j] = chains[o][v + j]; }
    for (int64_t k = 0; k < terms; k++) {
        EACH_IN_TILE tile[o][j] = multiply_add(panel[k][v + j], splat(weight[o * inner + k]), tile[o][j]);
    }
    if (ends) { EACH_IN_TILE totals[o][v + j] += tile[o][j]; } else { EACH_IN_TILE chains[o][v + j] = tile[o][j]; }
}

INLINE void multiply_lines(
    const Sums *sums, int64_t top, Line *panel, const weight_type *weight, int64_t terms, int ends, int height
) {
    int v = 0;
    for (; v + BREADTH <= sums->vectors; v += BREADTH)
        multiply_tile(sums, top, panel, weight, terms, ends, v, height, BREADTH);
    for (; v < sums->vectors; v++) multiply_tile(sums, top, panel, weight, terms, ends, v, height, 1);
}

/* Adds the panel's terms to the chains of the output channels from `o` to `end`. */
static void multiply_range(
    const Sums *sums, int64_t o, int64_t end, Line *panel, const weight_type *weight, int64_t terms, int ends
) {
    for (; o + HEIGHT <= end; o += HEIGHT) {
        for (int64_t next = o + HEIGHT; next < MIN(o + 2 * HEIGHT, end); next++)
            for (int64_t k = 0; k < terms; k += 64 / sizeof(real))
                __builtin_prefetch(weight + next * sums->inner + k, 0, 2);
        multiply_lines(sums, o, panel, weight, terms, ends, HEIGHT);
    }
    for (; o + 2 <= end; o += 2) multiply_lines(sums, o, panel, weight, terms, ends, 2);
    if (o < end) multiply_lines(sums, o, panel, weight, terms, ends, 1);
}

INLINE void multiply(Sums *sums, Line *panel, const weight_type *weight, int64_t outputs, int64_t terms, int ends) {
    multiply_range(sums, 0, outputs, panel, weight, terms, ends);
    sums->starts = ends;
}

INLINE void multiply_groups(
    Sums *sums, Line *panel, const weight_type *weight, int64_t groups, int64_t width, int64_t channels, int64_t terms,
    int ends
) {
    const Sums known = *sums;
    if (width == 1 && channels == 1 && !ends && !known.starts && known.vectors == VECTORS)
        for (int64_t g = 0; g < groups; g++) {
            vector factor = splat(weight[g * known.inner]);
            UNROLL for (int v = 0; v < VECTORS; v++)
                known.chains[g][v] = multiply_add(panel[g][v], factor, known.chains[g][v]);
        }
    else
        for (int64_t g = 0; g < groups; g++)
            multiply_range(sums, g * width, (g + 1) * width, panel + g * channels, weight, terms, ends);
    sums->starts = ends;
}

/* A position whose target is negative doesn't exist. */
static void write_totals(
    out_type *out, Line *totals, const bias_type *bias, const int64_t *targets, int64_t per_channel, int64_t outputs,
    int vectors
) {
    int dense[VECTORS], all_dense = 1;
    for (int v = 0; v < vectors; v++) {
        dense[v] = targets[v * LANES] >= 0;
        for (int i = 1; i < LANES; i++) dense[v] &= targets[v * LANES + i] == targets[v * LANES] + i;
        all_dense &= dense[v];
    }
    for (int64_t o = 0; o < outputs; o++)
        for (int v = 0; v < vectors; v++) {
            vector total = totals[o][v];
            if (HAS_bias) total += load_one(bias + o);
            if (dense[v]) __builtin_prefetch(out + targets[v * LANES] + o * per_channel + POSITIONS, 1, 2);
            if (dense[v]) store(out + targets[v * LANES] + o * per_channel, total);
            else totals[o][v] = total;
        }
    for (int v = 0; v < vectors && !all_dense; v++, targets += LANES) {
        int64_t o = dense[v] ? outputs : 0;
        for (; per_channel == 1 && o + LANES <= outputs; o += LANES) {
            vector square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = totals[o + i][v];
            transpose(square);
            for (int i = 0; i < LANES; i++) if (targets[i] >= 0) store(out + targets[i] + o, square[i]);
        }
        for (; o < outputs; o++)
            for (int i = 0; i < LANES; i++)
                if (targets[i] >= 0) store_one(out + targets[i] + o * per_channel, totals[o][v][i]);
    }
}
