/* `reference/product.py` in C. The left factor is in `real`, with dense rows. */
#include "ops/matmul/cpu/panels.h"

/* Scale `count` totals of one row, join the addend, whose `step` is 0 or 1, and store them. */
INLINE void finish(
    out_type *out, vector total, int64_t count, const addend_type *addend, int64_t step, real beta, real alpha
) {
    int scaled = beta != 1 || alpha != 1;
    total += 0;
    if (scaled) total *= alpha;
    if (HAS_addend) {
        vector other = step ? load_some(addend, count) : splat(load_one(addend));
        total = scaled ? total + other * beta : rounded_like(out, total) + other;
    }
    store_some(out, total, count);
}

/* Moves the pointers to this program's first row. Its columns are those from `first` to `end`. */
#define LOCATE                                                                                        \
    int64_t across = (columns + width - 1) / width, down = (rows + height - 1) / height;              \
    int64_t matrix = program / across / down, top = program / across % down * height;                 \
    int64_t first = program % across * width, end = MIN(first + width, columns);                      \
    height = MIN(height, rows - top);                                                                 \
    a += matrix * a_batch + top * a_line, b += matrix * b_batch, out += (matrix * rows + top) * columns; \
    if (HAS_addend) addend += matrix * addend_batch + top * addend_row

#define FINISH(r, c, total) finish(               \
    out + r * columns + c, total, end - (c),      \
    addend + r * addend_row + (c) * addend_column, addend_column, beta, alpha)

#ifdef BUILD_by_panels
/* A program takes `height` rows by `width` columns, a panel at a time. */
static void by_panels(
    int64_t program, out_type *out, const a_type *a, const b_type *b, const addend_type *addend,
    int64_t rows, int64_t columns, int64_t inner, int64_t height, int64_t width,
    int64_t a_batch, int64_t a_line, int64_t b_batch, int64_t b_line,
    int64_t addend_batch, int64_t addend_row, int64_t addend_column, double beta, double alpha
) {
    LOCATE;
    Panel panel;
    Sums sums;
    int64_t depth = depth_for(inner), k_step = INNER_LAST ? 1 : b_line, c_step = INNER_LAST ? b_line : 1;
    for (int64_t c = first; c < end; c += PANEL) {
        int count = MIN(end - c, PANEL);
        for (int64_t k = 0; k < inner; k += depth) {
            int terms = MIN(inner - k, depth), last = k + depth >= inner;
            const b_type *from = b + k * k_step + c * c_step;
            (INNER_LAST ? pack_columns : pack_rows)(&panel, from, b_line, terms, count);
            Ahead next = {(const char *)(last ? b + (c + PANEL) * c_step : from + depth * k_step), b_line * sizeof *b};
            if (!last || c + PANEL < columns) {
                next.runs = INNER_LAST ? PANEL : depth;
                next.bytes = (INNER_LAST ? depth : PANEL) * sizeof *b;
            }
            multiply_panel(
                &sums, a + k, a_line, height, &panel, terms, count,
                k == 0, last, next, (const char *)(out + c), columns * sizeof *out
            );
        }
        for (int64_t r = 0; r < height; r++)
            for (int i = 0; i < count; i += LANES) FINISH(r, c + i, load(sums.totals[r] + i));
    }
}
#endif

#ifdef BUILD_by_streams
/* For a few rows, times a right factor with dense rows, which is read once and needs no transposing. */
#define MOST_BYTES 8192 /* of `height` by `width` results */
#define TERMS 4         /* that a chain takes between its load and its store */

INLINE void stream(
    vector *chain, const real *a, int64_t a_line, int64_t height,
    const b_type *b, int64_t b_line, int64_t count, int terms
) {
    for (int64_t c = 0; c < count; c += LANES) {
        vector y[TERMS];
        UNROLL for (int i = 0; i < terms; i++) y[i] = load_some(b + i * CHAINS * b_line + c, count - c);
        for (int64_t r = 0; r < height; r++, chain++) {
            vector sum = *chain;
            UNROLL for (int i = 0; i < terms; i++) sum = multiply_add(splat(a[r * a_line + i * CHAINS]), y[i], sum);
            *chain = sum;
        }
    }
}

static void by_streams(
    int64_t program, out_type *out, const a_type *a, const b_type *b, const addend_type *addend,
    int64_t rows, int64_t columns, int64_t inner, int64_t height, int64_t width,
    int64_t a_batch, int64_t a_line, int64_t b_batch, int64_t b_line,
    int64_t addend_batch, int64_t addend_row, int64_t addend_column, double beta, double alpha
) {
    LOCATE;
    /* One more keeps the chains out of each other's cache sets. */
    vector chains[CHAINS][MOST_BYTES / VECTOR_BYTES + 1];
    int count = end - first, size = (count + LANES - 1) / LANES * height;
    for (int i = 0; i < CHAINS; i++) memset(chains[i], 0, size * sizeof(vector));
    int64_t k = 0;
    for (; k + TERMS * CHAINS <= inner; k += TERMS * CHAINS)
        for (int i = 0; i < CHAINS; i++)
            stream(chains[i], a + k + i, a_line, height, b + (k + i) * b_line + first, b_line, count, TERMS);
    for (; k < inner; k++) stream(chains[k % CHAINS], a + k, a_line, height, b + k * b_line + first, b_line, count, 1);
    for (int half = CHAINS / 2; half; half /= 2)
        for (int i = 0; i < half; i++)
            for (int at = 0; at < size; at++) chains[i][at] += chains[i + half][at];
    const vector *total = chains[0];
    for (int64_t c = first; c < end; c += LANES)
        for (int64_t r = 0; r < height; r++) FINISH(r, c, *total++);
}
#endif

#ifdef BUILD_in_one_chain
/* For batches, whose right factor has dense rows. Vectors lie along those, so each lane is one result's chain. */
#define DOWN 4
#define ACROSS (REGISTERS / 8)

INLINE void chain_tile(
    vector sums[DOWN][ACROSS], const real *a, int64_t a_line, int down,
    const b_type *b, int64_t b_line, int64_t count, int64_t inner
) {
    UNROLL for (int r = 0; r < down; r++) UNROLL for (int i = 0; i < ACROSS; i++) sums[r][i] = splat(0);
    for (int64_t k = 0; k < inner; k++, b += b_line)
        UNROLL for (int i = 0; i < ACROSS; i++) {
            if (i * LANES >= count) break;
            vector y = load_some(b + i * LANES, count - i * LANES);
            UNROLL for (int r = 0; r < down; r++) sums[r][i] = multiply_add(splat(a[r * a_line + k]), y, sums[r][i]);
        }
}

static void in_one_chain(
    int64_t program, out_type *out, const a_type *a, const b_type *b, const addend_type *addend,
    int64_t rows, int64_t columns, int64_t inner, int64_t height, int64_t width,
    int64_t a_batch, int64_t a_line, int64_t b_batch, int64_t b_line,
    int64_t addend_batch, int64_t addend_row, int64_t addend_column, double beta, double alpha
) {
    LOCATE;
    for (int64_t c = first; c < end; c += ACROSS * LANES)
        for (int64_t row = 0, taken; row < height; row += taken) {
            vector sums[DOWN][ACROSS];
            const real *from = a + row * a_line;
            taken = height - row < DOWN ? 1 : DOWN;
            if (taken == 1) chain_tile(sums, from, a_line, 1, b + c, b_line, end - c, inner);
            else if (end - c < ACROSS * LANES) chain_tile(sums, from, a_line, DOWN, b + c, b_line, end - c, inner);
            else chain_tile(sums, from, a_line, DOWN, b + c, b_line, ACROSS * LANES, inner);
            UNROLL for (int r = 0; r < DOWN; r++) UNROLL for (int i = 0; i < ACROSS; i++) {
                int64_t at = row + r;
                if (r < taken && c + i * LANES < end) FINISH(at, c + i * LANES, sums[r][i]);
            }
        }
}
#endif

ENTRY
