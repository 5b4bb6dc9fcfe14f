/* Segment reduction in one chain, with the bits of `reference/chain.py`. */
#include "ops/_core/cpu/kernel.h"

#ifdef BUILD_sort_by_counting
/* `offsets` has `size + 2` zeros, and the index is in range. */
static void sort_by_counting(
    int64_t program, offsets_type *offsets, order_type *order, const index_type *index,
    int64_t terms, int64_t stride, int64_t size
) {
#define ROW(t) (index[(t) * stride] + (index[(t) * stride] < 0 ? size : 0))
    for (int64_t t = 0; t < terms; t++) offsets[ROW(t) + 2]++;
    for (int64_t row = 2; row < size + 2; row++) offsets[row] += offsets[row - 1];
    for (int64_t t = 0; t < terms; t++) order[offsets[ROW(t) + 1]++] = t;
}
#endif

#ifdef BUILD_chains
enum { SUM, MEAN, PROD, AMAX, AMIN };
enum { INCLUDE, EXCLUDE, ZERO };
enum { VECTORS = 8, AHEAD = 6 };

INLINE vector combine(vector a, vector b, int reduce) {
    return reduce == AMAX ? maximum(a, b) : reduce == AMIN ? minimum(a, b) : reduce == PROD ? a * b : a + b;
}

/* A tensor that is left out has the type of `out`, and maps each number to itself. */
#define LOOK_UP(table, at) _Generic(*(table), int32_t: (table)[at], int64_t: (table)[at], default: (at))

/* For `step` segments. Both `out` and `values` have dense rows. */
static void chains(
    int64_t program, out_type *out, const values_type *values, const offsets_type *offsets, const order_type *order,
    const rows_type *rows, const source_type *source, const weights_type *weights,
    int64_t segments, int64_t step, int64_t terms, int64_t width, int64_t reduce, int64_t old,
    int64_t out_o, int64_t out_n, int64_t values_o, int64_t values_e, int64_t weights_o, int64_t weights_e
) {
#define LINE(t) (values + LOOK_UP(source, t) * values_e + w)
#define EACH_VECTOR UNROLL for (int v = 0; v < VECTORS; v++) if (v == 0 || v * LANES < left)
#define FOLD(reduce)                                                                           \
    for (int64_t at = first; at < end; at++) {                                                 \
        int64_t term = LOOK_UP(order, at), later = LOOK_UP(order, MIN(at + AHEAD, terms - 1)); \
        const values_type *line = LINE(term), *coming = LINE(later);                           \
        real weight = HAS_weights ? load_one(weights + term * weights_e) : 1;                  \
        EACH_VECTOR {                                                                          \
            __builtin_prefetch(coming + v * LANES);                                            \
            vector x = load_some(line + v * LANES, left - v * LANES);                          \
            totals[v] = combine(totals[v], HAS_weights ? x * weight : x, reduce);              \
        }                                                                                      \
    }
    int64_t down = (segments + step - 1) / step, o = program / down, top = program % down * step;
    out += o * out_o, values += o * values_o, weights += HAS_weights ? o * weights_o : 0;
    real identity = reduce == AMAX ? -INFINITY : reduce == AMIN ? INFINITY : reduce == PROD ? 1 : -0.0;
    for (int64_t s = top; s < MIN(top + step, segments); s++) {
        /* Clamped, because PyTorch does not check a sparse tensor's offsets. */
        int64_t first = MIN(MAX(offsets[s], 0), terms), end = MIN(offsets[s + 1], terms);
        for (int64_t w = 0; w < width && first < end; w += VECTORS * LANES) {
            int64_t left = width - w;
            vector totals[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) totals[v] = splat(identity);
            if (reduce <= MEAN) { FOLD(SUM) } else { FOLD(reduce) }
            out_type *to = out + LOOK_UP(rows, s) * out_n + w;
            EACH_VECTOR {
                vector total = totals[v];
                if (old == INCLUDE) total = combine(load_some(to + v * LANES, left - v * LANES), total, reduce);
                else if (reduce <= MEAN) total += 0;
                if (reduce == MEAN) total /= (real)(end - first + (old == INCLUDE));
                store_some(to + v * LANES, total, left - v * LANES);
            }
        }
    }
}
#endif

ENTRY
