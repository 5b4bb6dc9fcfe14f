/* `reference/slices.py` in C, for one segment. While a strip of lines is sliced, each lane of a vector is one line.
 *
 * A strip's three slices follow one another: on the left from the highest, and on the right from the lowest. So the
 * products of equal weight are one long product, of the start of a left strip and the end of a right one.
 */
#include "ops/matmul/cpu/blocks.h"
#include "ops/matmul/cpu/integers.h"
#include "ops/matmul/cpu/lines.h"

#define SEGMENT 16384
#define VECTORS (STRIP / LANES)

INLINE integers pick(integers is, integers a, integers b) { return (is & a) | (~is & b); }
INLINE integers each_of(int32_t x) { return x + (integers){0}; }
INLINE vector power_of_two(integers exponent) { return (vector)((exponent + 127) << 23); }

/* Two terms of each line, as a word. */
typedef words Pairs[VECTORS];
typedef int16_t halves __attribute__((vector_size(VECTOR_BYTES)));

INLINE integers both(halves x) { return ((integers)x & 0xFFFF) + (integers)((words)x >> 16); }

/* A strip's terms, with zeros up to the end of the last step. One of `line` and `term`, its strides, is 1. */
static void gather(Pairs *to, const bfloat16 *x, int64_t line, int64_t term, int count, int terms) {
    int padded = blocks(terms, STEP) * STEP;
    if (term != 1) {
        for (int k = 0; k < padded; k += 2, x += 2 * term)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const bfloat16 *p = x + v * LANES;
                __builtin_prefetch(p + 16 * term), __builtin_prefetch(p + 17 * term);
                words low = (words)load_some(p, k < terms ? count - v * LANES : 0);
                to[k / 2][v] = low >> 16 | (words)load_some(p + term, k + 1 < terms ? count - v * LANES : 0);
            }
        return;
    }
    for (int v = 0; v < VECTORS; v++)
        for (int k = 0; k < padded; k += 2 * LANES) {
            const bfloat16 *p = x + v * LANES * line + k;
            vector rows[LANES], edge[LANES];
            if ((v + 1) * LANES <= count && k + 2 * LANES <= terms) {
                UNROLL for (int i = 0; i < LANES; i++, p += line)
                    __builtin_prefetch(p + LANES * line, 0, 2), rows[i] = load((const float *)p);
            } else {
                memset(edge, 0, sizeof edge);
                for (int i = 0; i < MIN(LANES, count - v * LANES) && k < terms; i++)
                    memcpy(edge + i, p + i * line, MIN(terms - k, 2 * LANES) * sizeof *p);
                UNROLL for (int i = 0; i < LANES; i++) rows[i] = edge[i];
            }
            transpose(rows);
            UNROLL for (int i = 0; i < LANES; i++) to[k / 2 + i][v] = (words)rows[i];
        }
}

/* The slices of the lines in vector `v` of a strip, and what is known of them. */
INLINE void cut(Step *to, int32_t *lines, int64_t stride, const Pairs *pairs, int v, int steps, int left) {
    halves tops = {0}, zeros = {0}, small = {0};
    integers sizes = {0};
    for (int k = 0; k < steps * STEP / 2; k++) {
        halves size = (halves)pairs[k][v] & 0x7FFF, more = size > tops;
        tops = (more & size) | (~more & tops), zeros -= size == 0, sizes += both(size);
    }
    integers low = (integers)tops & 0xFFFF, high = (integers)tops >> 16, terms = steps * STEP - both(zeros);
    integers needed = (pick(low > high, low, high) + 1) >> 7;
    integers exponent = pick(needed < 24, each_of(24), pick(needed > 254, each_of(254), needed));
    integers spread = (exponent + 1) * 128 - sizes / (terms - (terms == 0));

    halves least_whole = (halves)(((exponent - 15) << 7) * 0x10001);
    vector scale = power_of_two(149 - exponent);
    for (int step = 0; step < steps; step++) {
        vector cuts[3][WORDS];
        for (int w = 0; w < WORDS; w++) {
            words packed[3] = {0};
            UNROLL for (int t = 0; t < PACKED; t++) {
                words pair = pairs[(step * STEP + w * PACKED + t) / 2][v];
                if (t % 2) small -= ((halves)pair & 0x7FFF) < least_whole;
                /* The sum rounds to a whole number. A term too large for that is one already. */
                vector whole = (vector)(t % 2 ? pair & 0xFFFF0000 : pair << 16) * scale + 0x1.8p23f - 0x1.8p23f;
                integers bytes = (CONVERT(whole, integers) + 0x8080) ^ 0x8080;
                UNROLL for (int s = 0; s < 3; s++) {
                    int from = 8 * (2 - s), at = 32 / PACKED * t;
                    if (PACKED == 2) packed[s] |= (words)(bytes << (24 - from) >> 24 & 0xFFFF) << at;
                    else packed[s] |= (words)(at > from ? bytes << (at - from) : bytes >> (from - at)) & 255u << at;
                }
            }
            UNROLL for (int s = 0; s < 3; s++) {
                if (left) cuts[s][w] = (vector)(packed[s] ^ LEFT_BIAS);
                else ((words *)to[(2 - s) * steps + step].right[w])[v] = packed[s];
            }
        }
        for (int s = 0; left && s < 3; s++)
            for (int w = 0; w < WORDS; w += LANES) {
                transpose(cuts[s] + w);
                UNROLL for (int i = 0; i < LANES; i++)
                    *(vector *)(to[s * steps + step].left[v * LANES + i] + w) = cuts[s][w + i];
            }
    }
    integers found[] = {
        [EXPONENT] = exponent,
        [SPREAD] = (terms != 0) & pick(needed == exponent, spread, each_of(VERY_LARGE)),
        [TERMS] = pick(terms == 0, each_of(VERY_LARGE), terms),
        [ROUNDED] = both(small) - both(zeros),
    };
    for (int field = 0; field < 4; field++) memcpy(lines + field * stride + v * LANES, found + field, sizeof *found);
}

/* Too large for the stack. */
static __thread Pairs gathered[SEGMENT / 2];

#ifdef BUILD_slice_rows
/* For one strip. The fields of `lines` have room for whole strips. */
static void slice_rows(
    int64_t strip, slices_type *slices, lines_type *lines, const a_type *a,
    int64_t rows, int64_t inner, int64_t a_row, int64_t a_term
) {
    int64_t steps = blocks(inner, STEP), top = strip * STRIP, count = MIN(rows - top, STRIP);
    gather(gathered, a + top * a_row, a_row, a_term, count, inner);
    for (int v = 0; v < VECTORS; v++)
        cut((Step *)slices + strip * 3 * steps, lines + top, blocks(rows, STRIP) * STRIP, gathered, v, steps, 1);
}
#endif

#ifdef BUILD_sliced
#define MOST_COLUMNS 256
static __thread Step strips[3 * SEGMENT / STEP];

/* A program slices `width` columns, which have at most SEGMENT * STRIP terms, and multiplies `height` rows by them.
 * It leaves the elements that take a chain to `chains.c`, and the first row of programs fills in `b_lines` for that. */
static void sliced(
    int64_t program, out_type *out, const slices_type *slices, const a_lines_type *a_lines,
    const b_type *b, b_lines_type *b_lines, const addend_type *addend,
    int64_t rows, int64_t columns, int64_t inner, int64_t height, int64_t width, int64_t b_column, int64_t b_term,
    int64_t addend_row, int64_t addend_column, double beta, double alpha
) {
    int64_t across = blocks(columns, width), first = program % across * width, start = program / across * height;
    int64_t steps = blocks(inner, STEP), a_stride = blocks(rows, STRIP) * STRIP;
    width = MIN(width, columns - first), out += first, addend += first * addend_column;
    Step *right = strips;
    int32_t lines[4][MOST_COLUMNS];
    Line mildest[MOST_COLUMNS / STRIP];
    for (int c = 0; c < width; c += STRIP) {
        int count = MIN(width - c, STRIP);
        gather(gathered, b + (first + c) * b_column, b_column, b_term, count, inner);
        for (int v = 0; v < VECTORS; v++)
            cut(right + c / STRIP * 3 * steps, *lines + c, MOST_COLUMNS, gathered, v, steps, 0);
        mildest[c / STRIP] = extreme(*lines + c, MOST_COLUMNS, count, 1);
    }
    for (int field = 0; field < 4 && start == 0; field++)
        memcpy(b_lines + field * columns + first, lines[field], width * sizeof **lines);

    take_unit();
    for (int64_t top = start; top < MIN(start + height, rows); top += STRIP) {
        int count = MIN(rows - top, STRIP);
        Line mildest_row = extreme(a_lines + top, a_stride, count, 1);
        for (int c = 0; c < width; c += STRIP) {
            if (takes_chain(mildest_row, mildest[c / STRIP])) continue;
            const Step *left = (const Step *)slices + top / STRIP * 3 * steps;
            const Step *end = right + (c / STRIP + 1) * 3 * steps;
            Sums sums[3];
            for (int i = 0; i < 3; i++) multiply_steps(sums + i, left, count, end - (i + 1) * steps, (i + 1) * steps);
            for (int64_t r = 0; r < count; r++)
                for (int v = 0, at = c; v < VECTORS && at < width; v++, at += LANES) {
#define SUM(i) CONVERT(sums[i].vectors[r][v], vector)
                    vector total = SUM(0) + (SUM(1) + SUM(2) * 0x1p-8f) * 0x1p-8f;
                    integers exponent = (integers)load((float *)lines[EXPONENT] + at) + (a_lines[top + r] - 2 * 133);
                    total = total * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
                    const addend_type *other = addend + (top + r) * addend_row + at * addend_column;
                    finish(out + (top + r) * columns + at, total, width - at, other, addend_column, beta, alpha);
                }
        }
    }
    release_unit();
}
#endif

ENTRY
