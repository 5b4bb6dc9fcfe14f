/* The sums of `reference/totals.py`, for rows of `x_type`. TERM says what is added. PRECISE keeps 48 more bits. */
#pragma once
#include "ops/_core/cpu/kernel.h"

/* Adding this rounds to a multiple of 2**-47, and leaves that multiple in the low bits. */
#define SHIFTER 48.0
#define SHIFTER_BITS ((int64_t)0x4048 << 48)
/* So many terms of up to 2**48 fit an int64. */
#define SPAN (1 << 14)

#ifndef PRECISE
#define PRECISE 0
#endif

/* A `vector` widened to float64 fills this many of the CPU's vectors. */
#define HALVES (WIDE ? 1 : 2)
#define HALF (LANES / HALVES)
typedef __attribute__((vector_size(VECTOR_BYTES))) double wides;
typedef __attribute__((vector_size(VECTOR_BYTES))) int64_t longs;
typedef union { doubles whole; wides half[HALVES]; } Widened;

/* `high` is NaN if any element is. */
typedef struct { double low, high; } Bounds;
/* The centre is finite if the row is. */
typedef struct { double centre, scale, unscale; } Frame;
typedef struct { int64_t upper, lower; } Total;
/* The second is of halved squares for "deviation", and of remainders if PRECISE. */
typedef struct { Total first, second; } Sums;

typedef struct { vector low, high; integers unordered; } LaneBounds;
typedef struct { longs first[HALVES], second[HALVES]; } LaneSums;

/* Zeros follow the `count` elements. */
INLINE vector fetch(const x_type *x, int64_t step, int64_t count) {
    vector found = {0};
    if (step == 1) found = load_some(x, count);
    else for (int i = 0; i < MIN(count, LANES); i++) found[i] = load_one(x + i * step);
#ifdef TERM_number
    found = where(found == found, found, splat(0));
#endif
    return found;
}

/* `b` if either is NaN. */
#if VECTOR_BYTES > 16
#define X86(name, a, b) ({ vector picked; __asm__(name " %2, %1, %0" : "=v"(picked) : "v"(a), "v"(b)); picked; })
#if WIDE
#define SUFFIX "pd"
#else
#define SUFFIX "ps"
#endif
INLINE vector lesser(vector a, vector b) { return X86("vmin" SUFFIX, a, b); }
INLINE vector greater(vector a, vector b) { return X86("vmax" SUFFIX, a, b); }
#else
INLINE vector lesser(vector a, vector b) { return where(a < b, a, b); }
INLINE vector greater(vector a, vector b) { return where(a > b, a, b); }
#endif

INLINE LaneBounds no_bounds(void) { return (LaneBounds){splat(INFINITY), splat(-INFINITY), {0}}; }

INLINE void include(LaneBounds *bounds, vector x) {
    bounds->low = lesser(x, bounds->low);
    bounds->high = greater(x, bounds->high);
    bounds->unordered |= x != x;
}

INLINE Bounds bounds_in_lane(const LaneBounds *lanes, int i) {
    return (Bounds){lanes->low[i], lanes->unordered[i] ? NAN : lanes->high[i]};
}

INLINE Bounds joined(Bounds a, Bounds b) {
    return (Bounds){MIN(a.low, b.low), b.high > a.high || b.high != b.high ? b.high : a.high};
}

INLINE Bounds bounds_along(const x_type *x, int64_t step, int64_t count) {
    LaneBounds even = no_bounds(), odd = no_bounds();
    int64_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES)
        include(&even, fetch(x + at * step, step, LANES)), include(&odd, fetch(x + (at + LANES) * step, step, LANES));
    for (; at < count; at += LANES) {
        vector last = fetch(x + at * step, step, count - at);
        include(&even, where(lane_numbers() < (integer)(count - at), last, splat(last[0])));
    }
    union { vector all; real lane[LANES]; } low = {lesser(even.low, odd.low)}, high = {greater(even.high, odd.high)};
    integers unordered = even.unordered | odd.unordered;
    integer any = 0;
    for (int i = 0; i < LANES; i++) any |= unordered[i];
    UNROLL for (int width = LANES / 2; width; width /= 2)
        UNROLL for (int i = 0; i < width; i++)
            low.lane[i] = MIN(low.lane[i], low.lane[i + width]), high.lane[i] = MAX(high.lane[i], high.lane[i + width]);
    return (Bounds){low.lane[0], any ? NAN : high.lane[0]};
}

INLINE Frame frame_of(Bounds bounds) {
    double low = bounds.low, high = bounds.high;
#if defined(TERM_deviation)
    double centre = (low + high) * 0.5, peak = MAX(high - centre, centre - low);
#else
#if defined(TERM_square)
    low *= low, high *= high;
#elif defined(TERM_magnitude)
    low = fabs(low), high = fabs(high);
#endif
    /* Infinities and NaN add up alike in any order. */
    double centre = low * 0.5 + high * 0.5, peak = MAX(fabs(low), fabs(high));
#endif
    int64_t field;
    memcpy(&field, &peak, sizeof field);
    field = MIN(MAX(field >> 52 & 2047, 1), 2046);
    return (Frame){centre, double_of((2047 - field) << 52) * 0.5, double_of(field << 52)};
}

INLINE longs to_fixed(wides x) { return (longs)(x + SHIFTER) - SHIFTER_BITS; }

/* Add the first `count` lanes' terms. */
INLINE void add_terms(LaneSums *sums, vector x, const Widened *centre, const Widened *scale, int64_t count) {
#ifdef TERM_magnitude
    x = vector_abs(x);
#endif
    Widened wide = {CONVERT(x, doubles)};
    UNROLL for (int h = 0; h < HALVES; h++) {
        wides terms = wide.half[h];
#if defined(TERM_square)
        terms *= terms;
#elif defined(TERM_deviation)
        terms -= centre->half[h];
        if (count < LANES) for (int i = 0; i < HALF; i++) terms[i] = h * HALF + i < count ? terms[i] : 0;
#endif
        terms *= scale->half[h];
        sums->first[h] += to_fixed(terms);
#if defined(TERM_deviation)
        sums->second[h] += to_fixed(terms * terms * 0.5);
#elif PRECISE
        sums->second[h] += to_fixed((terms - (terms + SHIFTER - SHIFTER)) * 0x1p48);
#endif
    }
}

INLINE void carry(Total *total, int64_t span) { total->upper += span >> 32, total->lower += span & 0xFFFFFFFF; }

INLINE void carry_lanes(Total *total, const longs *lanes) {
    longs both = HALVES == 1 ? lanes[0] : lanes[0] + lanes[HALVES - 1];
    int64_t span = 0;
    for (int i = 0; i < HALF; i++) span += both[i];
    carry(total, span);
}

INLINE Widened in_every_lane(double x) {
    Widened all;
    for (int h = 0; h < HALVES; h++) all.half[h] = x - (wides){0};
    return all;
}

INLINE Sums sums_along(const x_type *x, int64_t step, int64_t count, Frame frame) {
    Sums sums = {0};
    Widened centre = in_every_lane(frame.centre), scale = in_every_lane(frame.scale);
    for (int64_t span = 0; span < count; span += SPAN) {
        LaneSums lanes = {0};
        int64_t at = span, end = MIN(span + SPAN, count);
        for (; at + LANES <= end; at += LANES)
            add_terms(&lanes, fetch(x + at * step, step, LANES), &centre, &scale, LANES);
        if (at < end) add_terms(&lanes, fetch(x + at * step, step, end - at), &centre, &scale, end - at);
        carry_lanes(&sums.first, lanes.first), carry_lanes(&sums.second, lanes.second);
    }
    return sums;
}

INLINE double value_of(Total total) { return total.upper * 0x1p-15 + total.lower * 0x1p-47; }

INLINE double total_of(Sums sums, Frame frame, double divisor) {
    double total = PRECISE ? value_of(sums.first) + value_of(sums.second) * 0x1p-48 : value_of(sums.first);
    return isfinite(frame.centre) ? total / divisor * frame.unscale : frame.centre;
}

typedef struct { double mean, spread; } Moments;

INLINE Moments moments_of(Sums sums, Frame frame, int64_t count, double divisor) {
    if (!isfinite(frame.centre)) return (Moments){frame.centre, NAN};
    double first = value_of(sums.first), second = value_of(sums.second) * 2, offset = first / count;
    double spread = MAX(second - first * offset, 0) / divisor * frame.unscale * frame.unscale;
    return (Moments){frame.centre + offset * frame.unscale, spread};
}
