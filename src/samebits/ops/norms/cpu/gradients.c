/* `reference.gradients`. A program takes `height` rows, or one chunk. */
#include "ops/_core/cpu/kernel.h"

#define ACCUMULATORS 256
#define PART 4096
#define CHUNK 32

/* The sums of the gradient, and of its product with the other value. */
typedef struct { real first, second; } Pair;
typedef struct { real centre, factor; } Statistics;

#if defined(BUILD_row_gradient) || defined(BUILD_plane_sums)
INLINE vector weighted_gradient(const grad_type *grad, const weight_type *weight, int64_t at, int64_t left) {
    return weight ? load_some(grad + at, left) * load_some(weight + at, left) : load_some(grad + at, left);
}

/* Taking +0 away and multiplying by 1 leave softmax's values as they are. */
INLINE vector standardised(const x_type *x, int64_t left, Statistics own) {
    return (load_some(x, left) - own.centre) * own.factor;
}

INLINE real folded(vector *sums, int vectors) {
    for (int half = vectors / 2; half; half /= 2)
        for (int v = 0; v < half; v++) sums[v] += sums[v + half];
    union { vector all; real lane[LANES]; } last = {sums[0]};
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) last.lane[i] += last.lane[i + half];
    return last.lane[0];
}

INLINE Pair along(const grad_type *grad, const x_type *x, const weight_type *weight, int64_t width, Statistics own) {
    vector first[ACCUMULATORS / LANES], second[ACCUMULATORS / LANES];
    int vectors = 1;
    while (vectors * LANES < MIN(width, ACCUMULATORS)) vectors *= 2;
    first[0] = second[0] = splat(0);
    for (int v = 1; v < vectors; v++) first[v] = second[v] = first[0];
    int64_t at = 0;
    int v = 0;
    for (; at + LANES <= width; at += LANES, v = (v + 1) % (ACCUMULATORS / LANES)) {
        vector g = weighted_gradient(grad, weight, at, LANES);
        first[v] += g, second[v] += g * standardised(x + at, LANES, own);
    }
    if (at < width) {
        vector g = weighted_gradient(grad, weight, at, width - at);
        vector product = g * standardised(x + at, width - at, own);
        first[v] += g, second[v] += where(lane_numbers() < (integer)(width - at), product, splat(0));
    }
    return (Pair){folded(first, vectors), folded(second, vectors)};
}
#endif

#ifdef BUILD_row_gradient
INLINE void one_row(
    out_type *out, const grad_type *grad, const x_type *x, const weight_type *weight, int64_t width, Statistics own
) {
    Pair sums = along(grad, x, weight, width, own);
#ifdef KIND_norm
    real first = HAS_mean ? sums.first / (real)width : 0, second = sums.second / (real)width;
#endif
    for (int64_t at = 0; at < width; at += LANES) {
        vector g = weighted_gradient(grad, weight, at, width - at), y = standardised(x + at, width - at, own);
#if defined(KIND_softmax)
        store_some(out + at, (g - sums.second) * y, width - at);
#elif defined(KIND_log_softmax)
        store_some(out + at, g - vector_exp(y) * sums.first, width - at);
#else
        store_some(out + at, (g - first - y * second) * own.factor, width - at);
#endif
    }
}

static void row_gradient(
    int64_t program, out_type *out, const grad_type *grad, const x_type *x,
    const mean_type *mean, const scale_type *scale, const weight_type *weight,
    int64_t rows, int64_t width, int64_t height
) {
    for (int64_t row = program * height; row < MIN((program + 1) * height, rows); row++) {
        Statistics own = {HAS_mean ? load_one(mean + row) : 0, HAS_scale ? load_one(scale + row) : 1};
        one_row(out + row * width, grad + row * width, x + row * width, weight, width, own);
    }
}
#endif

#ifdef BUILD_column_sums
static void column_sums(
    int64_t chunk, sums_type *sums, const grad_type *grad, const x_type *x,
    const mean_type *mean, const scale_type *scale, int64_t rows, int64_t width
) {
    sums_type *first = sums + chunk * width, *second = first + (rows + CHUNK - 1) / CHUNK * width;
    memset(first, 0, width * sizeof *sums), memset(second, 0, width * sizeof *sums);
    for (int64_t row = chunk * CHUNK; row < MIN((chunk + 1) * CHUNK, rows); row++) {
        vector centre = splat(BY_ROW && HAS_mean ? load_one(mean + row) : 0);
        vector factor = splat(BY_ROW ? load_one(scale + row) : 1);
        for (int64_t at = 0; at < width; at += LANES) {
            int64_t left = width - at;
            if (!BY_ROW) centre = load_some(mean + at, left), factor = load_some(scale + at, left);
            vector g = load_some(grad + row * width + at, left);
            vector y = (load_some(x + row * width + at, left) - centre) * factor;
            store_some(first + at, load_some(first + at, left) + g, left);
            store_some(second + at, load_some(second + at, left) + g * y, left);
        }
    }
}
#endif

#ifdef BUILD_plane_sums
/* A row is one part of one plane. */
static void plane_sums(
    int64_t program, sums_type *sums, weighted_type *weighted, const grad_type *grad, const x_type *x,
    const mean_type *mean, const scale_type *scale, const weight_type *weight,
    int64_t samples, int64_t channels, int64_t places, int64_t group, int64_t height
) {
    int64_t parts = (places + PART - 1) / PART, rows = samples * channels * parts;
    for (int64_t row = program * height; row < MIN((program + 1) * height, rows); row++) {
        int64_t plane = row / parts, part = row % parts, channel = plane % channels;
        int64_t own = group ? plane / group : channel, start = plane * places + part * PART;
        Statistics statistics = {load_one(mean + own), load_one(scale + own)};
        Pair found = along(grad + start, x + start, 0, MIN(places - part * PART, PART), statistics);
        int64_t at = (channel * samples + plane / channels) * parts + part;
        sums[at] = found.first, sums[rows + at] = found.second;
        real factor = HAS_weight ? load_one(weight + channel) : 1;
        if (HAS_weighted) weighted[row] = found.first * factor, weighted[rows + row] = found.second * factor;
    }
}
#endif

#ifdef BUILD_plane_gradient
typedef struct { vector centre, factor, weight, first, second; } Channel;

INLINE void store_gradient(
    out_type *out, const grad_type *grad, const x_type *x, int64_t left, Channel own, int group
) {
    vector g = load_some(grad, left);
    if (group) g *= own.weight;
    if (HAS_averages) g = g - own.first - (load_some(x, left) - own.centre) * own.factor * own.second;
    store_some(out, g * (group ? own.factor : own.factor * own.weight), left);
}

/* `x` is a matrix whose columns are the channels, or whose rows are each one channel of one sample. */
static void plane_gradient(
    int64_t program, out_type *out, const grad_type *grad, const x_type *x,
    const mean_type *mean, const scale_type *scale, const weight_type *weight, const averages_type *averages,
    int64_t rows, int64_t columns, int64_t channels, int64_t group, int64_t statistics, int64_t height
) {
    for (int64_t row = program * height; row < MIN((program + 1) * height, rows); row++) {
        Channel own = {.weight = splat(1)};
#if CHANNELS_LAST
        for (int64_t c = 0, at = row * columns, left = columns; left > 0; c += LANES, at += LANES, left -= LANES) {
            own.centre = load_some(mean + c, left), own.factor = load_some(scale + c, left);
            if (HAS_weight) own.weight = load_some(weight + c, left);
            if (HAS_averages) own.first = load_some(averages + c, left);
            if (HAS_averages) own.second = load_some(averages + statistics + c, left);
            store_gradient(out + at, grad + at, x + at, left, own, 0);
        }
#else
        int64_t channel = row % channels, c = group ? row / group : channel;
        own.centre = splat(load_one(mean + c)), own.factor = splat(load_one(scale + c));
        if (HAS_weight) own.weight = splat(load_one(weight + channel));
        if (HAS_averages) own.first = splat(load_one(averages + c));
        if (HAS_averages) own.second = splat(load_one(averages + statistics + c));
        for (int64_t at = row * columns, left = columns; left > 0; at += LANES, left -= LANES)
            store_gradient(out + at, grad + at, x + at, left, own, group != 0);
#endif
    }
}
#endif

ENTRY
