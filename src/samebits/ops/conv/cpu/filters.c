/* The gradient of a convolution's weight, with the bits of `reference/filters.py`. A row is a position of a sample.
 *
 * `sums` is [segments, groups, places, width], where a place is `channel * per_channel + tap * per_tap`.
 */
#include "ops/_core/cpu/kernel.h"

#ifdef BUILD_add_segments
#define POSITIONS 64
#define DEPTH 1
#define x_type sums_type
#endif
#define TRANSPOSED 0
#include "ops/conv/cpu/cursor.h"
#include "ops/conv/cpu/gather.h"

#ifndef BUILD_add_segments
/* POSITIONS rows: where their windows and their gradients lie. */
typedef struct { Windows inputs, gradients; int64_t origins[3][POSITIONS]; } Rows;

static void find_rows(
    Rows *rows, const Axis *axes, Cursor *cursor, int64_t count, const int64_t *x, const int64_t *grad, int64_t grad_c
) {
    /* Each list of strides begins with the tensor's extent. */
    rows->inputs = (Windows){.count = count, .extent = x[0], .per_channel = x[2]};
    rows->gradients = (Windows){.count = count, .extent = grad[0], .per_channel = grad_c};
    for (int i = 0; i < POSITIONS; i++, advance(cursor)) {
        int64_t origin[3], position = locate(axes, cursor, origin, 0);
        rows->inputs.starts[i] = cursor->sample * x[1] + origin[0] * x[3] + origin[1] * x[4] + origin[2] * x[5];
        rows->gradients.starts[i] = cursor->sample * grad[1] + position * grad[2];
        ((integer *)rows->gradients.inside)[i] = -(i < count);
        for (int d = 0; d < 3; d++) rows->origins[d][i] = origin[d];
    }
    find_runs(&rows->inputs, x[5] * axes[2].stride), find_runs(&rows->gradients, grad[2]);
}

/* Marks the windows in which a tap meets the input, and returns its distance from their starts. */
static int64_t move_to(Rows *rows, const Axis *axes, const int64_t *shift, const int64_t *x) {
    int64_t s0 = shift[0], s1 = shift[1], s2 = shift[2], count = rows->inputs.count;
    uint64_t size0 = axes[0].size, size1 = axes[1].size, size2 = axes[2].size;
    integer inside[POSITIONS];
    for (int i = 0; i < POSITIONS; i++)
        inside[i] = -((i < count) & ((uint64_t)(rows->origins[0][i] + s0) < size0)
            & ((uint64_t)(rows->origins[1][i] + s1) < size1) & ((uint64_t)(rows->origins[2][i] + s2) < size2));
    memcpy(rows->inputs.inside, inside, sizeof inside);
    return s0 * x[3] + s1 * x[4] + s2 * x[5];
}
#endif

#ifdef BUILD_by_products
/* A line for each row, with the gradients of POSITIONS outputs. */
typedef Line Square[POSITIONS];

static void gather_gradients(Square *squares, const grad_type *grad, const Windows *w, int64_t outputs) {
    for (int64_t o = 0; o < outputs; o += LANES) {
        Line *lines = squares[o / POSITIONS], by_output[LANES];
        int at = o % POSITIONS / LANES;
        if (w->per_channel == 1) {
            for (int i = 0; i < w->count; i++) lines[i][at] = load_some(grad + w->starts[i] + o, outputs - o);
            continue;
        }
        if (outputs - o < LANES) memset(by_output, 0, sizeof by_output);
        gather(by_output, grad, w, o * w->per_channel, MIN(outputs - o, LANES));
        for (int v = 0; v * LANES < w->count; v++) {
            vector square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = by_output[i][v];
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) lines[v * LANES + i][at] = square[i];
        }
    }
}

#define EACH_IN_TILE UNROLL for (int k = 0; k < HEIGHT; k++) UNROLL for (int j = 0; j < breadth; j++)

/* Adds a chain to the sums of up to HEIGHT places, each at its target, and `breadth` vectors of outputs from `o`. */
INLINE void add_chains(
    real *const *targets, Line *panel, int64_t lines, Square *squares, int64_t first, int64_t end,
    int64_t o, int64_t outputs, int breadth
) {
    const Line *gradients = squares[o / POSITIONS];
    int at = o % POSITIONS / LANES;
    vector tile[HEIGHT][BREADTH];
    EACH_IN_TILE tile[k][j] = splat(0), __builtin_prefetch(targets[MIN(k, lines - 1)] + o + j * LANES, 1);
    for (int64_t i = first; i < end; i++) {
        EACH_IN_TILE tile[k][j] = multiply_add(splat(((real *)panel[k])[i]), gradients[i][at + j], tile[k][j]);
    }
    if (lines >= HEIGHT && o + breadth * LANES <= outputs) {
        EACH_IN_TILE store(targets[k] + o + j * LANES, load(targets[k] + o + j * LANES) + tile[k][j]);
        return;
    }
    real spilt[HEIGHT][BREADTH * LANES];
    EACH_IN_TILE store(spilt[k] + j * LANES, tile[k][j]);
    for (int k = 0; k < MIN(lines, HEIGHT); k++)
        for (int64_t j = 0, left = outputs - o; j < breadth * LANES; j += LANES)
            store_some(targets[k] + o + j, load_some(targets[k] + o + j, left - j) + load(spilt[k] + j), left - j);
}

static void multiply(
    real *const *targets, Line *panel, int64_t lines, Square *squares, int64_t count, int64_t chain, int64_t outputs
) {
    memset(panel + lines, 0, (HEIGHT - 1 - (lines - 1) % HEIGHT) * sizeof(Line));
#define DOWN_THE_PANEL(breadth)                                                                   \
    for (; o + (breadth - 1) * LANES < outputs; o += breadth * LANES)                             \
        for (int64_t k = 0; k < lines; k += HEIGHT)                                               \
            for (int64_t i = 0; i < count; i += chain)                                            \
                add_chains(targets + k, panel + k, lines - k, squares, i, MIN(i + chain, count), o, outputs, breadth);
    int64_t o = 0;
    DOWN_THE_PANEL(BREADTH)
    if (BREADTH > 2) DOWN_THE_PANEL(2)
    DOWN_THE_PANEL(1)
}

/* For one segment and one group: `step` channels with all their taps, and `output_step` outputs. */
static void by_products(
    int64_t program, sums_type *sums, const x_type *x, const grad_type *grad,
    int64_t all_rows, int64_t length, int64_t chain,
    int64_t groups, int64_t width, int64_t channels, int64_t step, int64_t output_step,
    int64_t per_channel, int64_t per_tap, int64_t grad_extent, int64_t grad_n, int64_t grad_c, int64_t grad_p,
    int64_t x_extent, int64_t x_n, int64_t x_c, int64_t x_0, int64_t x_1, int64_t x_2,
    int64_t a0, int64_t a1, int64_t a2, int64_t a3, int64_t a4, int64_t a5,
    int64_t b0, int64_t b1, int64_t b2, int64_t b3, int64_t b4, int64_t b5,
    int64_t c0, int64_t c1, int64_t c2, int64_t c3, int64_t c4, int64_t c5
) {
    const Axis axes[3] = AXES;
    int64_t down = (channels + step - 1) / step, across = (width + output_step - 1) / output_step, taps = a2 * b2 * c2;
    int64_t low = program % down * step, high = MIN(low + step, channels), left = program / down % across * output_step;
    int64_t part = program / down / across, group = part % groups, start = part / groups * length;
    int64_t outputs = MIN(output_step, width - left), end = MIN(start + length, all_rows), shift[3];
    int64_t skipped = (group * width + left) * grad_c;
    const int64_t x_strides[] = {x_extent, x_n, x_c, x_0, x_1, x_2};
    const int64_t grad_strides[] = {grad_extent - skipped, grad_n, grad_p};

    sums += part * channels * taps * width + left;
    for (int64_t c = low; c < high; c++)
        for (int64_t tap = 0; tap < taps; tap++)
            memset(sums + (c * per_channel + tap * per_tap) * width, 0, outputs * sizeof *sums);

    Rows rows;
    Square squares[MOST / POSITIONS];
    Line panel[DEPTH];
    real *targets[DEPTH];
    Cursor cursor = cursor_at(axes, start, 0, 0);
    for (; start < end; start += POSITIONS) {
        int64_t count = MIN(end - start, POSITIONS), filled = 0;
        find_rows(&rows, axes, &cursor, count, x_strides, grad_strides, grad_c);
        gather_gradients(squares, grad + skipped, &rows.gradients, outputs);
        EACH_TAP_ALONG(0) EACH_TAP_ALONG(1) EACH_TAP_ALONG(2) {
            int64_t at = move_to(&rows, axes, shift, x_strides) + group * channels * x_c;
            for (int64_t c = low, lines; c < high; c += lines) {
                lines = MIN(high - c, DEPTH - filled);
                gather(panel + filled, x, &rows.inputs, at + c * x_c, lines);
                for (int64_t k = c; k < c + lines; k++)
                    targets[filled++] = sums + (k * per_channel + TAP * per_tap) * width;
                if (filled == DEPTH) multiply(targets, panel, filled, squares, count, chain, outputs), filled = 0;
            }
        }
        if (filled) multiply(targets, panel, filled, squares, count, chain, outputs);
    }
}
#endif

#ifdef BUILD_by_lanes
/* For one segment: `step` of all the input's channels, `tap_step` taps, and one output of each group. */
static void by_lanes(
    int64_t program, sums_type *sums, const x_type *x, const grad_type *grad,
    int64_t all_rows, int64_t length, int64_t chain,
    int64_t groups, int64_t width, int64_t channels, int64_t step, int64_t tap_step,
    int64_t per_channel, int64_t per_tap, int64_t grad_extent, int64_t grad_n, int64_t grad_c, int64_t grad_p,
    int64_t x_extent, int64_t x_n, int64_t x_c, int64_t x_0, int64_t x_1, int64_t x_2,
    int64_t a0, int64_t a1, int64_t a2, int64_t a3, int64_t a4, int64_t a5,
    int64_t b0, int64_t b1, int64_t b2, int64_t b3, int64_t b4, int64_t b5,
    int64_t c0, int64_t c1, int64_t c2, int64_t c3, int64_t c4, int64_t c5
) {
    const Axis axes[3] = AXES;
    int64_t taps = a2 * b2 * c2, across = (taps + tap_step - 1) / tap_step;
    int64_t down = (groups * channels + step - 1) / step;
    int64_t first_tap = program % across * tap_step, output = program / across % width;
    int64_t low = program / across / width % down * step, segment = program / across / width / down;
    int64_t lines = MIN(step, groups * channels - low), own_taps = MIN(tap_step, taps - first_tap);
    int64_t start = segment * length, end = MIN(start + length, all_rows), shift[3], group_of[DEPTH];
    for (int64_t k = 0; k < lines; k++) group_of[k] = (low + k) / channels - low / channels;
    const int64_t x_strides[] = {x_extent, x_n, x_c, x_0, x_1, x_2}, grad_strides[] = {grad_extent, grad_n, grad_p};

    Rows rows;
    Line lanes[MOST], panel[DEPTH], gradients[DEPTH];
    memset(lanes, 0, own_taps * lines * sizeof(Line));
    Cursor cursor = cursor_at(axes, start, 0, 0);
    for (; start < end; start += POSITIONS) {
        int64_t count = MIN(end - start, POSITIONS);
        /* `gather` leaves out the vectors that hold no row. */
        if (count < POSITIONS) memset(panel, 0, sizeof panel), memset(gradients, 0, sizeof gradients);
        find_rows(&rows, axes, &cursor, count, x_strides, grad_strides, width * grad_c);
        gather(gradients, grad, &rows.gradients, (low / channels * width + output) * grad_c, group_of[lines - 1] + 1);
        EACH_TAP_ALONG(0) EACH_TAP_ALONG(1) EACH_TAP_ALONG(2) {
            if (TAP < first_tap || TAP >= first_tap + own_taps) continue;
            gather(panel, x, &rows.inputs, move_to(&rows, axes, shift, x_strides) + low * x_c, lines);
            Line *own = lanes + (TAP - first_tap) * lines;
            for (int64_t k = 0; k < lines; k++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    own[k][v] = multiply_add(panel[k][v], gradients[group_of[k]][v], own[k][v]);
        }
    }

    /* Each round adds neighbours in all lines at once, and packs their sums at the front. */
    real *flat = (real *)lanes;
    for (int64_t left = POSITIONS / 2; left > 0; left /= 2)
        for (int64_t at = 0; at < own_taps * lines * left; at += LANES) {
            vector a = load(flat + 2 * at), b = load(flat + 2 * at + LANES);
            store(flat + at, SHUFFLE(a, b, 2 * i) + SHUFFLE(a, b, 2 * i + 1));
        }
    for (int64_t k = 0; k < lines; k++) {
        int64_t part = segment * groups + (low + k) / channels, place = (low + k) % channels * per_channel;
        for (int64_t tap = 0; tap < own_taps; tap++)
            sums[(part * channels * taps + place + (first_tap + tap) * per_tap) * width + output] =
                flat[tap * lines + k];
    }
}
#endif

#ifdef BUILD_add_segments
/* Writes PLACES places of one group to `out`, which is [groups, width, places]. */
static void add_segments(
    int64_t program, out_type *out, const sums_type *sums,
    int64_t segments, int64_t groups, int64_t places, int64_t width
) {
    int64_t down = (places + PLACES - 1) / PLACES, group = program / down, top = program % down * PLACES;
    for (int64_t first = top; first < MIN(top + PLACES, places); first += LANES)
        for (int64_t o = 0; o < width; o += LANES) {
            vector square[LANES] = {0};
            for (int i = 0; i < MIN(places - first, LANES); i++) {
                const sums_type *from = sums + (group * places + first + i) * width + o;
                doubles total = {0};
                for (int64_t s = 0; s < segments; s++)
                    total += CONVERT(load_some(from + s * groups * places * width, width - o), doubles);
                square[i] = CONVERT(total, vector);
            }
            transpose(square);
            for (int i = 0; i < MIN(width - o, LANES); i++)
                store_some(out + (group * width + o + i) * places + first, square[i], places - first);
        }
}
#endif

ENTRY
