/* The forward pass of grid_sample, with the bits of `reference/grid_sample.py`. */
#include "ops/_core/cpu/kernel.h"

#ifdef BUILD_sample
enum { LINEAR, NEAREST, CUBIC };
enum { ZEROS, BORDER, REFLECTION };

/* Along one axis, each tap's distance in memory, or -1 outside the image, and its weight. */
typedef struct { int64_t at[4]; real weights[4]; } Taps;

static real in_pixels(real value, int64_t length, int align) {
    real x = value + 1;
    if (align) return x * (real)0.5 * (real)(length - 1);
    double wide = x, high;
    if (!WIDE) return (real)(wide * length - 1) * (real)0.5;
    int64_t bits;
    memcpy(&bits, &wide, sizeof bits);
    high = double_of(bits & -(1 << 27));
    return (high * length - 1 + (high == wide ? 0 : wide - high) * length) * 0.5;
}

static real padded(real x, int64_t length, int padding, int align) {
    if (padding == REFLECTION) {
        real low = align ? 0 : -0.5;
        int64_t span = length - align;
        double distance = fabs(x - low), turns = floor(distance / MAX(span, 1));
        real rest = distance - turns * span;
        x = span ? (floor(turns * 0.5) * 2 != turns ? (real)span - rest : rest) + low : 0;
    }
    return padding == ZEROS ? x : x < 0 ? 0 : MIN((real)(length - 1), x);
}

/* NaN, and what no image is large enough for, land outside. */
INLINE real in_reach(real x) { return fabs(x) < 0x1p40 ? x : -9; }
INLINE real outer_weight(real u) { return ((u * (real)-0.75 + (real)3.75) * u - 6) * u + 3; }
INLINE real inner_weight(real u) { return (u * (real)1.25 - (real)2.25) * u * u + 1; }

static Taps taps_of(real value, int64_t length, int64_t stride, int mode, int padding, int align) {
    real x = in_pixels(value, length, align);
    Taps taps;
    if (mode == CUBIC) {
        real low = floor(x), t = x - low;
        taps = (Taps){{0}, {outer_weight(t + 1), inner_weight(t), inner_weight(1 - t), outer_weight(2 - t)}};
        for (int k = 0; k < 4; k++) {
            real place = padded(low + (k - 1), length, padding, align);
            taps.at[k] = in_reach(padding != ZEROS && place != place ? 0 : place);
        }
    } else {
        x = in_reach(padded(x, length, padding, align));
        real low = mode == NEAREST ? rint(x) : floor(x);
        taps = (Taps){{low, (int64_t)low + 1}, {1 - (x - low), x - low}};
    }
    for (int k = 0; k < 4; k++) taps.at[k] = (uint64_t)taps.at[k] < (uint64_t)length ? taps.at[k] * stride : -1;
    return taps;
}

INLINE real blend(const image_type *image, const Taps *taps, int axes, int count) {
#define WEIGH(total, k, value, axis) \
    total = count == 1 ? value : k ? total + value * taps[axis].weights[k] : value * taps[axis].weights[k]
    real volume = 0, plane = 0, line = 0;
    for (int z = 0; z < (axes == 3 ? count : 1); z++) {
        for (int y = 0; y < count; y++) {
            UNROLL for (int x = 0; x < count; x++) {
                int64_t a = taps[0].at[x], b = taps[1].at[y], c = axes == 3 ? taps[2].at[z] : 0;
                real value = (a | b | c) < 0 ? 0 : load_one(image + a + b + c);
                WEIGH(line, x, value, 0);
            }
            WEIGH(plane, y, line, 1);
        }
        if (axes == 3) WEIGH(volume, z, plane, 2);
    }
    return axes == 3 ? volume : plane;
}

/* For POINTS points of one image. */
static void sample(
    int64_t program, out_type *out, const image_type *image, const grid_type *grid,
    int64_t points, int64_t channels, int64_t depth, int64_t height, int64_t width,
    int64_t grid_n, int64_t grid_p, int64_t grid_a,
    int64_t image_n, int64_t image_c, int64_t image_z, int64_t image_y, int64_t image_x,
    int64_t axes, int64_t mode, int64_t padding, int64_t align
) {
    const int64_t lengths[] = {width, height, depth}, strides[] = {image_x, image_y, image_z};
    int64_t down = (points + POINTS - 1) / POINTS, n = program / down, first = program % down * POINTS;
    int64_t count = MIN(points - first, POINTS);
    Taps taps[POINTS][3];
    for (int64_t p = 0; p < count; p++)
        for (int axis = 0; axis < axes; axis++) {
            real value = load_one(grid + n * grid_n + (first + p) * grid_p + axis * grid_a);
            taps[p][axis] = taps_of(value, lengths[axis], strides[axis], mode, padding, align);
        }
    for (int64_t c = 0; c < channels; c++) {
        const image_type *plane = image + n * image_n + c * image_c;
        out_type *to = out + (n * channels + c) * points + first;
        for (int64_t p = 0; p < count; p++) {
            int usual = axes == 2 && mode == LINEAR, each = mode == LINEAR ? 2 : mode == CUBIC ? 4 : 1;
            store_one(to + p, usual ? blend(plane, taps[p], 2, 2) : blend(plane, taps[p], axes, each));
        }
    }
}
#endif

ENTRY
