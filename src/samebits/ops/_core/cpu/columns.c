/* The first pass of `reference/columns.py`, fused: the same float64 arithmetic, and the same columns left in doubt.
 *
 * It is built for one float type, given by BITS and FRACTION. The inner loops have no branch, so that the
 * compiler vectorises them.
 */
#include "ops/_core/cpu/kernel.h"

#define JOIN(a, b, c) a##b##c
#define UINT(bits) JOIN(uint, bits, _t)
#define CAST(name, From, To) static inline To name(From x) { To y; memcpy(&y, &x, sizeof y); return y; }

typedef UINT(BITS) Word;
CAST(as_float, uint32_t, float)
CAST(as_double, uint64_t, double)
CAST(float_bits, float, uint32_t)
CAST(double_bits, double, uint64_t)

/* Columns at a time: their running totals stay in the first-level cache. */
#define BLOCK 256
#define MAGNITUDE ((Word)((Word)-1 >> 1))
#define EXPONENT64 (2047ull << 52)

#if BITS == 64

static int add_block(Word *restrict out, uint8_t *restrict doubts, const Word *restrict head, const Word *restrict rows,
                     int64_t stride, int64_t terms, int count, double divisor, int64_t room) {
    double high[BLOCK], low[BLOCK], cutter[BLOCK];
    Word largest[BLOCK], smallest[BLOCK];
    const double grid = ldexp(1, room + 1), margin = ldexp(1, room - 47);
    const int64_t allowed = (48 - 2 * room) * (1ll << 52);
    for (int i = 0; i < count; i++) largest[i] = 0, smallest[i] = MAGNITUDE, high[i] = low[i] = 0;
    for (const Word *row = head, *at = rows; at < rows + terms * stride; row = at += stride)
        for (int i = 0; i < count; i++) {
            Word size = row[i] & MAGNITUDE;
            largest[i] = MAX(largest[i], size), smallest[i] = MIN(smallest[i], size - 1);
        }
    for (int i = 0; i < count; i++) cutter[i] = as_double(largest[i] & EXPONENT64) * grid, out[i] = ~MAGNITUDE;
    for (const Word *row = head, *at = rows; at < rows + terms * stride; row = at += stride)
        for (int i = 0; i < count; i++) {
            double x = as_double(row[i]), upper = (x + cutter[i]) - cutter[i];
            high[i] += upper, low[i] += x - upper;
            /* Where all terms are zeros, this is their sum. */
            out[i] &= row[i];
        }
    if (divisor > 1)
        for (int i = 0; i < count; i++) {
            double share = (high[i] / divisor + cutter[i]) - cutter[i];
            low[i] = ((high[i] - share * divisor) + low[i]) / divisor, high[i] = share;
        }
    int any = 0;
    for (int i = 0; i < count; i++) {
        double total = high[i] + low[i], least = MAX(cutter[i] * margin, 0x1p-900);
        int sure = (fabs(total) > least) & ((int64_t)(largest[i] - smallest[i]) <= allowed);
        out[i] = largest[i] ? double_bits(total) : out[i];
        any |= doubts[i] = !sure & (largest[i] != 0);
    }
    return any;
}

#else

#define TOP ((Word)(MAGNITUDE >> FRACTION << FRACTION))
#define QUIET_NAN ((Word)(TOP | 1 << (FRACTION - 1)))

static inline float widened(Word x) {
#if FRACTION == 10
    uint32_t size = x & MAGNITUDE, normal = (size << 13) + ((size >= TOP ? 224 : 112) << 23);
    return as_float((size < 1024 ? float_bits((int32_t)size * 0x1p-24f) : normal) | (uint32_t)(x >> 15) << 31);
#else
    return as_float((uint32_t)x << (32 - BITS));
#endif
}

static inline Word rounded(double total) {
#if BITS == 16
    /* Adding a power of two whose last place is the result's, and taking it away again, rounds to the narrow type. */
    double power = as_double(double_bits(total) & EXPONENT64), least = FRACTION == 10 ? 0x1p-14 : 0x1p-126;
    double cutter = MIN(MAX(power, least), 0x1p200) * (double)(1ll << (52 - FRACTION));
    total = copysign((fabs(total) + cutter) - cutter, total);
#endif
    uint32_t bits = float_bits((float)total), size = bits & 0x7FFFFFFF;
#if FRACTION == 10
    uint32_t normal = MIN((size >> 13) - (112 << 10), TOP), subnormal = float_bits(as_float(size) + 0.5f) & 1023;
    bits = (bits & 1u << 31) | (size < 113 << 23 ? subnormal : normal) << 16;
#endif
    return size > 0x7F800000 ? QUIET_NAN : bits >> (32 - BITS);
}

static int add_block(Word *restrict out, uint8_t *restrict doubts, const Word *restrict head, const Word *restrict rows,
                     int64_t stride, int64_t terms, int count, double divisor, int64_t spread) {
    double total[BLOCK];
    Word largest[BLOCK], smallest[BLOCK];
    const Word allowed = MIN(spread << FRACTION, MAGNITUDE);
    /* Zero wraps round, so it is never the smallest. */
    for (int i = 0; i < count; i++)
        total[i] = widened(head[i]), largest[i] = head[i] & MAGNITUDE, smallest[i] = largest[i] - 1;
    for (const Word *row = rows + stride; row < rows + terms * stride; row += stride)
        for (int i = 0; i < count; i++) {
            Word size = row[i] & MAGNITUDE, less = size - 1;
            total[i] += widened(row[i]), largest[i] = MAX(largest[i], size), smallest[i] = MIN(smallest[i], less);
        }
    if ((int64_t)divisor & ((int64_t)divisor - 1))
        for (int i = 0; i < count; i++) out[i] = rounded(total[i] / divisor);
    else
        for (int i = 0; i < count; i++) out[i] = rounded(total[i] * (1 / divisor));
    uint8_t any = 0;
    for (int i = 0; i < count; i++)
        any |= doubts[i] = ((Word)(largest[i] - smallest[i]) > allowed) & (largest[i] < TOP);
    return any;
}

#endif

/* Counts the columns in doubt at `found_at`, and lists them at `doubtful_at`. `bound` is `room` or `spread` above.
 * `head` stands for row 0 and may be `sums`. It is copied to row 0 only where a column is in doubt. */
static void add_columns(int64_t span, void *sums, const void *head, void *all_rows, int64_t found_at,
                        int64_t doubtful_at, int64_t stride, int64_t terms, int64_t width, int64_t divisor,
                        int64_t bound) {
    Word *out = sums, *rows = all_rows;
    const Word *first = head;
    const int64_t begin = span * SPAN, end = MIN(begin + SPAN, width);
#if BITS == 32
    /* float64 has over twice the bits, so one addition in it leaves no doubt. Halving it is exact. */
    if (terms == 2 && divisor <= 2) {
        if (divisor == 1)
            for (int64_t i = begin; i < end; i++) out[i] = rounded(widened(first[i]) + widened(rows[stride + i]));
        else
            for (int64_t i = begin; i < end; i++)
                out[i] = rounded(((double)widened(first[i]) + widened(rows[stride + i])) * 0.5);
        return;
    }
#endif
    uint8_t doubts[BLOCK];
    Word saved[BLOCK];
    for (int64_t start = begin; start < end; start += BLOCK) {
        int count = MIN(end - start, BLOCK);
        for (int i = 0; i < count; i++) saved[i] = first[start + i];
        if (add_block(out + start, doubts, saved, rows + start, stride, terms, count, divisor, bound))
            for (int i = 0; i < count; i++)
                if (doubts[i]) {
                    ((int64_t *)doubtful_at)[__atomic_fetch_add((int64_t *)found_at, 1, __ATOMIC_RELAXED)] = start + i;
                    if (first != rows) rows[start + i] = saved[i];
                }
    }
}

ENTRY
