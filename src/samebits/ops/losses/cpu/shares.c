/* `reference.shares`. A program takes `height` rows. */
#include "ops/reductions/cpu/sums.h"

#ifdef BUILD_peaks_and_sums
static void peaks_and_sums(
    int64_t program, float *peaks, float *sums, const x_type *x,
    int64_t rows, int64_t width, int64_t stride, int64_t height
) {
    Widened one = in_every_lane(1);
    for (int64_t row = program * height; row < MIN((program + 1) * height, rows); row++) {
        const x_type *own = x + row * stride;
        real top = bounds_along(own, 1, width).high;
        top = top != top ? INFINITY : top == 0 ? 0 : MAX(top, -FLT_MAX);
        Total words = {0};
        for (int64_t span = 0; span < width; span += SPAN) {
            LaneSums lanes = {0};
            for (int64_t at = span; at < MIN(span + SPAN, width); at += LANES) {
                vector below = load_some(own + at, width - at) - top;
                if (width - at < LANES) below = where(lane_numbers() < (integer)(width - at), below, splat(-INFINITY));
                add_terms(&lanes, vector_exp(below), &one, &one, LANES);
            }
            carry_lanes(&words, lanes.first);
        }
        peaks[row] = top, sums[row] = isfinite(top) ? value_of(words) : NAN;
    }
}
#endif

#ifdef BUILD_gradient
static void gradient(
    int64_t program, out_type *out, const x_type *x, const int64_t *columns, const uint8_t *counted,
    const float *factors, int64_t rows, int64_t width, int64_t out_stride, int64_t stride, int64_t height
) {
    for (int64_t row = program * height; row < MIN((program + 1) * height, rows); row++) {
        const x_type *from = x + row * stride;
        out_type *to = out + row * out_stride;
        if (!counted[row]) {
            memset(to, 0, width * sizeof *to);
            continue;
        }
        real peak = factors[row], share = factors[rows + row], spread = factors[2 * rows + row];
        int64_t column = columns[row];
        int hits = column >= 0 && column < width;
        /* Read before the row is overwritten. */
        real picked = hits ? load_one(from + column) : 0;
        for (int64_t at = 0; at < width; at += LANES)
            store_some(to + at, vector_exp(load_some(from + at, width - at) - peak) * share - spread, width - at);
        if (hits) store_one(to + column, vector_exp(splat(picked - peak))[0] * share - factors[3 * rows + row]);
    }
}
#endif

ENTRY
