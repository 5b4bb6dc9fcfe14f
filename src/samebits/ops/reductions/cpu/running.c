/* `reference.running.running_sum`. A program takes `height` rows. */
#include "ops/_core/cpu/kernel.h"

/* The input's own type decides how a term is cut. */
#define FRACTION (WIDE_TERMS ? 52 : 23)
#define TOP (WIDE_TERMS ? 2047 : 255)
#define DIGITS (WIDE_TERMS ? 66 : 9)

INLINE void one_row(out_type *out, const x_type *x, int64_t terms, const double *units) {
    int64_t sums[DIGITS + 2] = {0};
    int lowest = DIGITS, highest = -1;
    /* Infinities and NaN add up alike in any order. */
    double special = 0;
    for (int64_t at = 0; at < terms; at++) {
        real value = load_one(x + at);
        int64_t bits = WIDE_TERMS ? (union { double x; int64_t bits; }){value}.bits
                                  : (union { float x; int32_t bits; }){value}.bits;
        int field = bits >> FRACTION & TOP;
        uint64_t mantissa = (bits & (((int64_t)1 << FRACTION) - 1)) | (uint64_t)(field > 0) << FRACTION;
        if (field == TOP) special += value;
        else if (mantissa) {
            int position = MAX(field, 1) - 1, digit = position / 32, shift = position % 32;
            int64_t sign = bits >> 63 | 1, upper = mantissa >> (32 - shift);
            sums[digit] += sign * (int64_t)(mantissa << shift & 0xFFFFFFFF);
            sums[digit + 1] += sign * (upper & 0xFFFFFFFF);
            if (WIDE_TERMS) sums[digit + 2] += sign * (upper >> 32);
            lowest = MIN(lowest, digit), highest = MAX(highest, (position + FRACTION) / 32);
        }
        double total = 0;
        for (int digit = highest; digit >= lowest; digit--) total += sums[digit] * units[digit];
        store_one(out + at, special == 0 ? total : special);
    }
}

static void running_sum(int64_t program, out_type *out, const x_type *x, int64_t rows, int64_t terms, int64_t height) {
    double units[DIGITS] = {WIDE_TERMS ? 0x1p-1074 : 0x1p-149};
    for (int digit = 1; digit < DIGITS; digit++) units[digit] = units[digit - 1] * 0x1p32;
    for (int64_t row = program * height; row < MIN((program + 1) * height, rows); row++)
        one_row(out + row * terms, x + row * terms, terms, units);
}

ENTRY
