/* `reference.totals.reduce`. A vector holds terms of one row, or with ACROSS one term of several rows. */
#include "ops/reductions/cpu/sums.h"

/* `totals.py` gives a program no more rows than this. */
#define MOST_ROWS 256
enum { EXTREMES, SUMS, FINISH, WHOLE };

/* Rows that lie `apart`, whose terms lie `step` apart. */
typedef struct { const x_type *x; int64_t rows, apart, terms, step; } Tile;

#if ACROSS
static void find_bounds(Bounds *bounds, Tile tile) {
    LaneBounds lanes[MOST_ROWS / LANES];
    for (int64_t r = 0; r < tile.rows; r += LANES) lanes[r / LANES] = no_bounds();
    for (int64_t t = 0; t < tile.terms; t++)
        for (int64_t r = 0; r < tile.rows; r += LANES)
            include(&lanes[r / LANES], fetch(tile.x + t * tile.step + r * tile.apart, tile.apart, tile.rows - r));
    for (int64_t r = 0; r < tile.rows; r++) bounds[r] = bounds_in_lane(&lanes[r / LANES], r % LANES);
}

static void find_sums(Sums *sums, Tile tile, const Frame *frames) {
    Widened centre[MOST_ROWS / LANES], scale[MOST_ROWS / LANES];
    LaneSums lanes[MOST_ROWS / LANES];
    int64_t vectors = (tile.rows + LANES - 1) / LANES;
    for (int64_t r = 0; r < vectors * LANES; r++) {
        ((double *)centre)[r] = r < tile.rows ? frames[r].centre : 0;
        ((double *)scale)[r] = r < tile.rows ? frames[r].scale : 0;
    }
    memset(sums, 0, tile.rows * sizeof *sums);
    for (int64_t span = 0; span < tile.terms; span += SPAN) {
        memset(lanes, 0, vectors * sizeof *lanes);
        for (int64_t t = span; t < MIN(span + SPAN, tile.terms); t++)
            for (int64_t v = 0, r = 0; v < vectors; v++, r += LANES) {
                vector x = fetch(tile.x + t * tile.step + r * tile.apart, tile.apart, tile.rows - r);
                add_terms(&lanes[v], x, &centre[v], &scale[v], LANES);
            }
        for (int64_t r = 0; r < tile.rows; r++) {
            carry(&sums[r].first, ((int64_t *)lanes[r / LANES].first)[r % LANES]);
            carry(&sums[r].second, ((int64_t *)lanes[r / LANES].second)[r % LANES]);
        }
    }
}
#else
static void find_bounds(Bounds *bounds, Tile tile) {
    for (int64_t r = 0; r < tile.rows; r++) {
        const x_type *x = tile.x + r * tile.apart;
        bounds[r] = tile.step == 1 ? bounds_along(x, 1, tile.terms) : bounds_along(x, tile.step, tile.terms);
    }
}

static void find_sums(Sums *sums, Tile tile, const Frame *frames) {
    for (int64_t r = 0; r < tile.rows; r++) {
        const x_type *x = tile.x + r * tile.apart;
        if (tile.step == 1) sums[r] = sums_along(x, 1, tile.terms, frames[r]);
        else sums[r] = sums_along(x, tile.step, tile.terms, frames[r]);
    }
}
#endif

#if ACROSS && !WIDE && !defined(TERM_deviation)
/* So few terms, once rounded, add up exactly in float64. Then every step serves a whole vector of rows. */
#define FEW_TERMS 32

INLINE wides term_of(wides x) {
#ifdef TERM_square
    x *= x;
#endif
    return x;
}

static void reduce_few(out_type *out, Tile tile, double divisor) {
    for (int64_t r = 0; r < tile.rows; r += LANES) {
        vector values[FEW_TERMS], largest = splat(0), special = splat(0);
        for (int64_t t = 0; t < tile.terms; t++) {
            vector x = fetch(tile.x + t * tile.step + r * tile.apart, tile.apart, tile.rows - r), size = vector_abs(x);
#if defined(TERM_magnitude) || defined(TERM_square)
            x = size;
#endif
            values[t] = x, largest = greater(size, largest), special += where(size < INFINITY, splat(0), x);
        }
        Widened peaks = {CONVERT(largest, doubles)}, scale, unscale, total = in_every_lane(0);
        UNROLL for (int h = 0; h < HALVES; h++) {
            longs field = (longs)term_of(peaks.half[h]) >> 52;
            field -= field == 0;
            scale.half[h] = (wides)((2046 - field) << 52), unscale.half[h] = (wides)(field << 52);
        }
        for (int64_t t = 0; t < tile.terms; t++) {
            Widened x = {CONVERT(values[t], doubles)};
            UNROLL for (int h = 0; h < HALVES; h++)
                total.half[h] += term_of(x.half[h]) * scale.half[h] + SHIFTER - SHIFTER;
        }
        UNROLL for (int h = 0; h < HALVES; h++)
            total.half[h] = (divisor == 1 ? total.half[h] : total.half[h] / divisor) * unscale.half[h];
        store_some(out + r, where(special == 0, CONVERT(total.whole, vector), special), tile.rows - r);
    }
}
#endif

/* A program takes `height` rows of one `outer`, and `length` of their terms. Unless the stage is WHOLE, `work` holds
 * the Bounds of each part of each row, and then their Sums. */
static void reduce(
    int64_t program, out_type *out, means_type *means, const x_type *x, int64_t *work,
    int64_t outer, int64_t inner, int64_t terms, int64_t outer_step, int64_t inner_step, int64_t step,
    int64_t count, double correction, int64_t root, int64_t height, int64_t length, int64_t stage
) {
    int64_t blocks = (inner + height - 1) / height, parts = (terms + length - 1) / length, rows = outer * inner;
    int64_t i = program % blocks * height, o = program / blocks % outer, part = program / blocks / outer;
    int64_t row = o * inner + i, first = part * length;
    x += o * outer_step + i * inner_step + first * step;
    Tile tile = {x, MIN(height, inner - i), inner_step, MIN(length, terms - first), step};
    Bounds bounds[MOST_ROWS], *all_bounds = (Bounds *)work;
    Frame frames[MOST_ROWS];
    Sums sums[MOST_ROWS], *all_sums = (Sums *)(all_bounds + parts * rows);

#ifdef FEW_TERMS
    if (stage == WHOLE && terms <= FEW_TERMS && !root) return reduce_few(out + row, tile, count - correction);
#endif
    if (stage == EXTREMES) return find_bounds(all_bounds + part * rows + row, tile);
    if (stage == WHOLE) find_bounds(bounds, tile);
    else for (int64_t p = 0; p < parts; p++)
        for (int64_t r = 0; r < tile.rows; r++)
            bounds[r] = joined(p ? bounds[r] : all_bounds[row + r], all_bounds[p * rows + row + r]);
    for (int64_t r = 0; r < tile.rows; r++) frames[r] = frame_of(bounds[r]);

    if (stage == SUMS) return find_sums(all_sums + part * rows + row, tile, frames);
    if (stage == WHOLE) find_sums(sums, tile, frames);
    else for (int64_t p = 0; p < parts; p++)
        for (int64_t k = 0; k < 4 * tile.rows; k++)
            ((int64_t *)sums)[k] = (p ? ((int64_t *)sums)[k] : 0) + ((int64_t *)(all_sums + p * rows + row))[k];

    for (int64_t r = 0; r < tile.rows; r++) {
#ifdef TERM_deviation
        Moments moments = moments_of(sums[r], frames[r], terms, count - correction);
        double result = moments.spread;
        store_one(means + row + r, moments.mean);
#else
        double result = total_of(sums[r], frames[r], count - correction);
#endif
        store_one(out + row + r, root ? sqrt(result) : result);
    }
}

ENTRY
