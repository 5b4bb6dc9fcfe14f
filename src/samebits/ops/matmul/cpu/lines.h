/* `Lines` of `reference/slices.py`. In memory each of its four fields has a row, `stride` apart. */
#pragma once
#include "ops/_core/cpu/kernel.h"

#define MOST_SPREAD (18 * 128)
#define VERY_LARGE (1 << 20)
enum { EXPONENT, SPREAD, TERMS, ROUNDED };

typedef struct { int32_t spread, terms, rounded; } Line;

/* The fields of `count` lines that call for a chain most, or if `least`, least. */
INLINE Line extreme(const int32_t *lines, int64_t stride, int count, int least) {
    Line found = {lines[SPREAD * stride], lines[TERMS * stride], lines[ROUNDED * stride]};
    for (int i = 1; i < count; i++) {
        Line x = {lines[SPREAD * stride + i], lines[TERMS * stride + i], lines[ROUNDED * stride + i]};
        if (least)
            found = (Line){MIN(found.spread, x.spread), MAX(found.terms, x.terms), MIN(found.rounded, x.rounded)};
        else
            found = (Line){MAX(found.spread, x.spread), MIN(found.terms, x.terms), MAX(found.rounded, x.rounded)};
    }
    return found;
}

INLINE int takes_chain(Line a, Line b) {
    return (a.spread + b.spread > MOST_SPREAD) | (a.terms <= 4 * b.rounded) | (b.terms <= 4 * a.rounded);
}
