/* `reference/chains.py` in C. Vectors lie along the result's rows, so each lane is one element's chain. */
#include "ops/matmul/cpu/blocks.h"
#include "ops/matmul/cpu/lines.h"

#define CHAIN 64
#define GROUP 1024

#ifdef BUILD_chained
/* A tile of DOWN rows by ACROSS vectors stays in registers, and a panel of DEPTH terms in the L1 cache. */
#define DOWN 6
#define ACROSS (REGISTERS / 8)
#define PANEL (ACROSS * LANES)
#define DEPTH (VECTOR_BYTES == 64 ? 128 : 256)
#define LINE (DEPTH + LANES)
#define MOST_ROWS 192
#define MOST_COLUMNS 384

typedef vector Sums[MOST_COLUMNS / PANEL][MOST_ROWS][ACROSS];
/* Too large for the stack. */
static __thread struct { vector panel[DEPTH][ACROSS], rows[MOST_ROWS][LINE / LANES]; Sums group, total; } scratch;

/* `count` dense lines of `length` elements, as they lie or transposed, with zeros up to the end of the last vector.
 * Meanwhile it fetches what lies `ahead` of each element. */
__attribute__((noinline)) static void pack(
    vector *to, int64_t to_line, const a_type *from, int64_t line, int count, int length, int transposed, int64_t ahead
) {
    if (!transposed) {
        for (int r = 0; r < count; r++, from += line, to += to_line)
            for (int at = 0; at < length; at += LANES) {
                __builtin_prefetch(from + at + ahead, 0, 2);
                to[at / LANES] = load_some(from + at, length - at);
            }
        return;
    }
    for (int r = 0; r < count; r += LANES)
        for (int at = 0; at < length; at += LANES) {
            const a_type *p = from + r * line + at;
            vector x[LANES], edge[LANES];
            if (r + LANES <= count && at + LANES <= length) {
                UNROLL for (int i = 0; i < LANES; i++, p += line) __builtin_prefetch(p + ahead, 0, 2), x[i] = load(p);
            } else {
                for (int i = 0; i < LANES; i++, p += line)
                    edge[i] = r + i < count ? load_some(p, length - at) : splat(0);
                UNROLL for (int i = 0; i < LANES; i++) x[i] = edge[i];
            }
            transpose(x);
            UNROLL for (int i = 0; i < LANES; i++) to[(at + i) * to_line + r / LANES] = x[i];
        }
}

/* Adds chains to `sums`, or if `unbroken` continues the one that they hold. If `fresh`, they count as 0. */
INLINE void multiply_tile(
    vector *sums, const real *a, int down, const vector *b, int across, int terms, int unbroken, int fresh
) {
#define EACH UNROLL for (int r = 0; r < down; r++) UNROLL for (int i = 0; i < across; i++)
    for (int k = 0; k < terms; fresh = 0) {
        vector chains[DOWN][ACROSS];
        if (unbroken && !fresh) { EACH chains[r][i] = sums[r * ACROSS + i]; }
        else { EACH chains[r][i] = splat(0); }
        for (int end = unbroken ? terms : MIN(k + CHAIN, terms); k < end; k++, a++, b += ACROSS)
            EACH chains[r][i] = multiply_add(splat(a[r * LINE]), b[i], chains[r][i]);
        if (unbroken || fresh) { EACH sums[r * ACROSS + i] = chains[r][i]; }
        else { EACH sums[r * ACROSS + i] += chains[r][i]; }
    }
}

__attribute__((noinline)) static void multiply_panel(
    vector *sums, const real *a, int height, const vector *b, int count, int terms, int unbroken, int fresh,
    uint64_t wanted
) {
    for (int r = 0, down; r < height; r += down, a += down * LINE, sums += down * ACROSS) {
        down = height - r >= DOWN ? DOWN : 1;
        if (!(wanted >> r / DOWN & 1)) continue;
#define TILE(down, i, across) multiply_tile(sums + i, a, down, b + i, across, terms, unbroken, fresh)
        if (count > PANEL - LANES) {
            if (down == DOWN) TILE(DOWN, 0, ACROSS);
            else TILE(1, 0, ACROSS);
        } else
            for (int v = 0; v * LANES < count; v++) {
                if (down == DOWN) TILE(DOWN, v, 1);
                else TILE(1, v, 1);
            }
    }
}

/* A program takes `height` rows by `width` columns of one matrix. Matrix i takes up to `span` of the terms that are
 * left after `i * skip`, so a batch may also be the groups of one product. Given the lines of slices, it writes only
 * the elements that take a chain. */
static void chained(
    int64_t program, out_type *out, const a_type *a, const b_type *b, const addend_type *addend,
    const a_lines_type *a_lines, const b_lines_type *b_lines,
    int64_t rows, int64_t columns, int64_t inner, int64_t span, int64_t skip, int64_t unbroken,
    int64_t height, int64_t width,
    int64_t a_batch, int64_t a_row, int64_t a_term, int64_t b_batch, int64_t b_column, int64_t b_term, int64_t a_stride,
    int64_t addend_batch, int64_t addend_row, int64_t addend_column, double beta, double alpha
) {
    int64_t across = blocks(columns, width), down = blocks(rows, height), matrix = program / across / down;
    int64_t top = program / across % down * height, first = program % across * width;
    height = MIN(height, rows - top), width = MIN(width, columns - first), inner = MIN(inner - matrix * skip, span);
    a += matrix * a_batch + top * a_row, b += matrix * b_batch + first * b_column;
    out += (matrix * rows + top) * columns + first;
    addend += matrix * addend_batch + top * addend_row + first * addend_column;

    /* For each panel, a bit for each tile of rows. */
    uint64_t wanted[MOST_COLUMNS / PANEL], any = !HAS_a_lines;
    memset(wanted, HAS_a_lines ? 0 : -1, sizeof wanted);
#if HAS_a_lines
    a_lines += top, b_lines += first;
    for (int c = 0; c < width; c += PANEL) {
        Line worst = extreme(b_lines + c, columns, MIN(width - c, PANEL), 0);
        for (int r = 0; r < height; r++)
            any |= wanted[c / PANEL] |= (uint64_t)takes_chain(extreme(a_lines + r, a_stride, 1, 0), worst) << r / DOWN;
    }
#endif
    if (!any) return;

    __typeof__(scratch) *own = &scratch;
    int grouped = !unbroken && inner > GROUP;
    for (int64_t k = 0; k < inner; k += DEPTH) {
        int terms = MIN(inner - k, DEPTH), fresh = unbroken ? k == 0 : k % GROUP == 0;
        if (a_term == 1) pack(*own->rows, LINE / LANES, a + k, a_row, height, terms, 0, 4 * a_row);
        else pack(*own->rows, LINE / LANES, a + k * a_term, a_term, terms, height, 1, LANES * a_term);
        for (int c = 0; c < width; c += PANEL) {
            if (!wanted[c / PANEL]) continue;
            int count = MIN(width - c, PANEL);
            const b_type *from = b + k * b_term + c * b_column;
            int64_t next = c + PANEL < width ? PANEL * b_column : DEPTH * b_term - c * b_column;
            if (b_term == 1) pack(*own->panel, ACROSS, from, b_column, count, terms, 1, next);
            else pack(*own->panel, ACROSS, from, b_term, terms, count, 0, next);
            vector *group = *own->group[c / PANEL], *total = *own->total[c / PANEL];
            const real *left = (real *)own->rows;
            multiply_panel(group, left, height, *own->panel, count, terms, unbroken, fresh, wanted[c / PANEL]);
            if (grouped && ((k + terms) % GROUP == 0 || k + terms == inner))
                for (int i = 0; i < height * ACROSS; i++) total[i] = k < GROUP ? group[i] : total[i] + group[i];
        }
    }
    Sums *sums = grouped ? &own->total : &own->group;
    for (int64_t r = 0; r < height; r++)
        for (uint64_t c = 0; c < width; c += LANES) {
            if (!(wanted[c / PANEL] >> r / DOWN & 1)) continue;
            out_type all[LANES], *to = out + r * columns + c;
            finish(
                HAS_a_lines ? all : to, (*sums)[c / PANEL][r][c % PANEL / LANES], width - c,
                addend + r * addend_row + c * addend_column, addend_column, beta, alpha
            );
#if HAS_a_lines
            Line row = extreme(a_lines + r, a_stride, 1, 0);
            for (int i = 0; i < MIN(width - (int64_t)c, LANES); i++)
                if (takes_chain(row, extreme(b_lines + c + i, columns, 1, 0))) to[i] = all[i];
#endif
        }
}
#endif

#ifdef BUILD_streamed
/* For a few rows, times a right factor with dense rows, which is read once and in long runs. */
#define MOST_RESULTS 4096
#define AT_ONCE 8 /* terms that a chain takes between its load and its store */

INLINE void stream(
    vector *chain, const a_type *a, int64_t a_row, int64_t a_term, int rows,
    const b_type *b, int64_t b_term, int count, int terms
) {
    for (int r = 0; r < rows; r++) {
        vector x[AT_ONCE];
        UNROLL for (int k = 0; k < terms; k++) x[k] = splat(load_one(a + r * a_row + k * a_term));
        for (int c = 0; c < count; c += LANES, chain++) {
            vector sum = *chain;
            UNROLL for (int k = 0; k < terms; k++)
                sum = multiply_add(x[k], load_some(b + k * b_term + c, count - c), sum);
            *chain = sum;
        }
    }
}

/* A program takes `width` columns of one group, for `add_parts`. */
static void streamed(
    int64_t program, parts_type *parts, const a_type *a, const b_type *b,
    int64_t rows, int64_t columns, int64_t inner, int64_t width, int64_t a_row, int64_t a_term, int64_t b_term
) {
    int64_t across = blocks(columns, width), start = program / across * GROUP, first = program % across * width;
    int count = MIN(width, columns - first), vectors = blocks(count, LANES);
    vector chains[MOST_RESULTS / LANES], group[MOST_RESULTS / LANES];
    memset(group, 0, rows * vectors * sizeof(vector));
    for (int64_t k = start; k < MIN(start + GROUP, inner);) {
        memset(chains, 0, rows * vectors * sizeof(vector));
#define STREAM(terms) stream(chains, a + k * a_term, a_row, a_term, rows, b + k * b_term + first, b_term, count, terms)
        int64_t end = MIN(k + CHAIN, inner);
        for (; k + AT_ONCE <= end; k += AT_ONCE) STREAM(AT_ONCE);
        for (; k < end; k++) STREAM(1);
        for (int i = 0; i < rows * vectors; i++) group[i] += chains[i];
    }
    parts += program / across * rows * columns + first;
    for (int r = 0; r < rows; r++)
        for (int i = 0; i < vectors; i++)
            store_some(parts + r * columns + i * LANES, group[r * vectors + i], count - i * LANES);
}
#endif

#ifdef BUILD_add_parts
/* For one row: adds its `count` parts in order, and finishes it. */
static void add_parts(
    int64_t row, out_type *out, const parts_type *parts, const addend_type *addend,
    int64_t count, int64_t rows, int64_t columns, int64_t addend_row, int64_t addend_column, double beta, double alpha
) {
    for (int64_t c = 0; c < columns; c += LANES) {
        vector total = splat(0);
        for (int64_t i = 0; i < count; i++) total += load_some(parts + (i * rows + row) * columns + c, columns - c);
        const addend_type *other = addend + row * addend_row + c * addend_column;
        finish(out + row * columns + c, total, columns - c, other, addend_column, beta, alpha);
    }
}
#endif

ENTRY
