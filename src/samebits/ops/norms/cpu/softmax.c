/* `reference.softmax` along contiguous rows. */
#include "ops/reductions/cpu/sums.h"

/* A float32 result has room for the exponentials, which then need not be found twice. */
#define KEEPS (!LOG && sizeof(out_type) == sizeof(float))

INLINE void one_row(out_type *out, const x_type *x, int64_t width) {
    real top = bounds_along(x, 1, width).high;
    Widened one = in_every_lane(1);
    Total words = {0};
    for (int64_t span = 0; span < width; span += SPAN) {
        LaneSums lanes = {0};
        for (int64_t at = span; at < MIN(span + SPAN, width); at += LANES) {
            vector below = load_some(x + at, width - at) - top;
            if (width - at < LANES) below = where(lane_numbers() < (integer)(width - at), below, splat(-INFINITY));
            vector exps = vector_exp(below);
            if (KEEPS) store_some(out + at, exps, width - at);
            add_terms(&lanes, exps, &one, &one, LANES);
        }
        carry_lanes(&words, lanes.first);
    }
    double total = value_of(words);
    real factor = !isfinite(top) ? NAN : LOG ? vector_log(splat(total))[0] : (real)(1 / total);
    for (int64_t at = 0; at < width; at += LANES) {
        int64_t left = width - at;
        vector below = load_some(x + at, left) - top;
        if (LOG) store_some(out + at, below - factor, left);
        else store_some(out + at, (KEEPS ? load_some(out + at, left) : vector_exp(below)) * factor, left);
    }
}

static void softmax(int64_t program, out_type *out, const x_type *x, int64_t rows, int64_t width, int64_t height) {
    for (int64_t row = program * height; row < MIN((program + 1) * height, rows); row++)
        one_row(out + row * width, x + row * width, width);
}

ENTRY
