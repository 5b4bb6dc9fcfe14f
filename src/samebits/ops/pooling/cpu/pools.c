/* Pooling, with the bits of `reference/pools.py`. With `winners` it takes maxima, and else averages. */
#include "ops/_core/cpu/kernel.h"

#ifdef BUILD_pool
typedef struct { int64_t size, outputs, before, step, taps, gap; } Window;
/* The first tap that meets the input, where those that do end, and the window's length with its padding. */
typedef struct { int64_t first, end, padded; } Span;

INLINE Span span_of(Window w, int64_t j, int64_t adaptive) {
    if (adaptive) return (Span){j * w.size / w.outputs, ((j + 1) * w.size - 1) / w.outputs + 1};
    int64_t start = j * w.step - w.before, end = start + (w.taps - 1) * w.gap + 1;
    int64_t first = start >= 0 ? start : w.gap == 1 ? 0 : (start % w.gap + w.gap) % w.gap;
    return (Span){first, MIN(end, w.size), MIN(end, w.size + w.before) - start};
}

#define EACH_POSITION                                       \
    for (int64_t p0 = a.first; p0 < a.end; p0 += a5)        \
        for (int64_t p1 = b.first; p1 < b.end; p1 += b5)    \
            for (int64_t line = (p0 * b0 + p1) * c0, at = line + c.first; at < line + c.end; at += c5)

/* For `step` lines of outputs along the last axis. A plane has fewer than 2^31 positions. */
static void pool(
    int64_t program, out_type *out, winners_type *winners, const x_type *x,
    int64_t lines, int64_t step, int64_t inner, int64_t adaptive, int64_t counts_padding, int64_t divisor,
    int64_t a0, int64_t a1, int64_t a2, int64_t a3, int64_t a4, int64_t a5,
    int64_t b0, int64_t b1, int64_t b2, int64_t b3, int64_t b4, int64_t b5,
    int64_t c0, int64_t c1, int64_t c2, int64_t c3, int64_t c4, int64_t c5
) {
    for (int64_t row = program * step; row < MIN(program * step + step, lines); row++) {
        const x_type *plane = x + row / b1 / a1 * a0 * b0 * c0 * inner;
        Span a = span_of((Window){a0, a1, a2, a3, a4, a5}, row / b1 % a1, adaptive);
        Span b = span_of((Window){b0, b1, b2, b3, b4, b5}, row % b1, adaptive);
        for (int64_t j = 0, to = row * c1 * inner; j < c1; j++, to += inner) {
            Span c = span_of((Window){c0, c1, c2, c3, c4, c5}, j, adaptive);
#if HAS_winners
            int meets = a.first < a.end && b.first < b.end && c.first < c.end;
            int64_t first = meets ? (a.first * b0 + b.first) * c0 + c.first : -1;
            /* In vectors even for one channel, since a branch on the values would be guessed wrongly half the time. */
#define FIND_MAXIMA(fetch, count)                                                  \
    vector best = splat(-INFINITY);                                                \
    integers winner = (integer)first + (integers){0};                              \
    EACH_POSITION {                                                                \
        vector value = fetch;                                                      \
        integers takes = (value > best) | (value != value);                        \
        best = where(takes, value, best), winner = (takes & (integer)at) | (~takes & winner); \
    }                                                                              \
    for (int lane = 0; lane < MIN(count, LANES); lane++) winners[to + i + lane] = winner[lane];
            for (int64_t i = 0; i < inner; i += LANES) {
                if (inner == 1) {
                    FIND_MAXIMA(splat(load_one(plane + at)), 1)
                    store_one(out + to, best[0]);
                } else {
                    FIND_MAXIMA(load_some(plane + at * inner + i, inner - i), inner - i)
                    store_some(out + to + i, best, inner - i);
                }
            }
#else
            real count = divisor ? divisor : counts_padding ? a.padded * b.padded * c.padded
                                                            : (a.end - a.first) * (b.end - b.first) * (c.end - c.first);
            if (inner == 1) {
                real total = 0;
                EACH_POSITION total += load_one(plane + at);
                store_one(out + to, total / count);
                continue;
            }
            for (int64_t i = 0; i < inner; i += LANES) {
                vector total = {0};
                EACH_POSITION total += load_some(plane + at * inner + i, inner - i);
                store_some(out + to + i, total / count, inner - i);
            }
#endif
        }
    }
}
#endif

ENTRY
