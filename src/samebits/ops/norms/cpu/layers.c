/* `reference.layers`. A program takes `height` rows. */
#include "ops/reductions/cpu/sums.h"

#ifdef BUILD_normalise
static void normalise(
    int64_t program, out_type *out, means_type *means, scales_type *scales, const x_type *x,
    const weight_type *weight, const bias_type *bias, int64_t rows, int64_t width, int64_t height, double eps
) {
    for (int64_t row = program * height; row < MIN((program + 1) * height, rows); row++) {
        const x_type *own = x + row * width;
        Frame frame = frame_of(bounds_along(own, 1, width));
        Sums sums = sums_along(own, 1, width, frame);
        Moments moments =
            HAS_means ? moments_of(sums, frame, width, width) : (Moments){0, total_of(sums, frame, width)};
        real mean = moments.mean, scale = 1 / sqrt(moments.spread + eps);
        if (HAS_means) store_one(means + row, mean);
        store_one(scales + row, scale);
        for (int64_t at = 0; at < width; at += LANES) {
            vector y = (load_some(own + at, width - at) - mean) * scale;
            if (HAS_weight) y *= load_some(weight + at, width - at);
            if (HAS_bias) y += load_some(bias + at, width - at);
            store_some(out + row * width + at, y, width - at);
        }
    }
}
#endif

#ifdef BUILD_standardise
/* `x` is a matrix whose columns are the channels, or whose rows are each one channel of one sample. */
static void standardise(
    int64_t program, out_type *out, means_type *means, scales_type *scales, const x_type *x,
    const mean_type *mean, const variance_type *variance, const weight_type *weight, const bias_type *bias,
    int64_t rows, int64_t columns, int64_t channels, int64_t group, int64_t height, double eps
) {
    int64_t first = program * height, end = MIN(first + height, rows);
#if CHANNELS_LAST
    for (int64_t at = 0; at < columns; at += LANES) {
        int64_t left = columns - at;
        vector centre = load_some(mean + at, left);
        vector factor = 1 / vector_sqrt(load_some(variance + at, left) + (real)eps);
        if (HAS_means && !program) {
            store_some(means + at, centre, left);
            store_some(scales + at, factor, left);
        }
        if (HAS_weight) factor *= load_some(weight + at, left);
        for (int64_t row = first; row < end; row++) {
            vector y = (load_some(x + row * columns + at, left) - centre) * factor;
            store_some(out + row * columns + at, HAS_bias ? y + load_some(bias + at, left) : y, left);
        }
    }
#else
    for (int64_t row = first; row < end; row++) {
        int64_t channel = row % channels, own = group ? row / group : channel;
        real centre = load_one(mean + own), factor = 1 / sqrtf(load_one(variance + own) + (real)eps);
        if (HAS_means && (group ? own * group == row : row < channels)) {
            store_one(means + own, centre);
            store_one(scales + own, factor);
        }
        if (HAS_weight) factor *= load_one(weight + channel);
        real shift = HAS_bias ? load_one(bias + channel) : -0.0f;
        for (int64_t at = row * columns, stop = at + columns; at < stop; at += LANES)
            store_some(out + at, (load_some(x + at, stop - at) - centre) * factor + shift, stop - at);
    }
#endif
}
#endif

ENTRY
