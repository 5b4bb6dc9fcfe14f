/* Convolutions with the bits of `reference/convolution.py`. Lanes hold different outputs, so none is added across. */
#include "ops/_core/cpu/kernel.h"
#include "ops/conv/cpu/cursor.h"

#ifdef BUILD_copy_filters
/* Writes `filters[group, output, channel, tap]` to `out[group, output, tap, channel]`, for `step` outputs. */
static void copy_filters(
    int64_t program, out_type *out, const filters_type *filters, int64_t outputs, int64_t step, int64_t width,
    int64_t channels, int64_t taps, int64_t per_group, int64_t per_output, int64_t per_channel, int64_t per_tap
) {
    for (int64_t o = program * step; o < MIN(program * step + step, outputs); o++)
        for (int64_t tap = 0; tap < taps; tap++) {
            const filters_type *from = filters + o / width * per_group + o % width * per_output + tap * per_tap;
            out_type *to = out + (o * taps + tap) * channels;
            int64_t c = 0;
            for (; c + LANES <= channels; c += LANES)
                store(to + c, per_channel == 1 ? load(from + c) : EACH_LANE(load_one(from + (c + i) * per_channel)));
            for (; c < channels; c++) to[c] = load_one(from + c * per_channel);
        }
}
#endif

#ifdef BUILD_by_channels
/* A depthwise convolution with its channels last, for `step` outputs of a phase. The weight is [taps, channels]. */
static void by_channels(
    int64_t program, out_type *out, const x_type *x, const weight_type *weight, const bias_type *bias,
    int64_t rows, int64_t step, int64_t phases, int64_t channels, int64_t positions,
    int64_t x_n, int64_t x_0, int64_t x_1, int64_t x_2,
    int64_t a0, int64_t a1, int64_t a2, int64_t a3, int64_t a4, int64_t a5,
    int64_t b0, int64_t b1, int64_t b2, int64_t b3, int64_t b4, int64_t b5,
    int64_t c0, int64_t c1, int64_t c2, int64_t c3, int64_t c4, int64_t c5
) {
    enum { VECTORS = 8 };
    static const x_type zeros[VECTORS * LANES];
    const Axis axes[3] = AXES;
    int64_t first = program / phases * step, origin[3], shift[3];
    Cursor cursor = cursor_at(axes, first, program % phases, TRANSPOSED);
    for (int64_t row = first; row < MIN(first + step, rows); row++, advance(&cursor)) {
        int64_t position = locate(axes, &cursor, origin, TRANSPOSED);
        for (int64_t c = 0; c < channels && position >= 0; c += VECTORS * LANES) {
            vector totals[VECTORS] = {0};
            int64_t left = channels - c;
            EACH_TAP_ALONG(0) EACH_TAP_ALONG(1) EACH_TAP_ALONG(2) {
                int64_t p0 = origin[0] + shift[0], p1 = origin[1] + shift[1], p2 = origin[2] + shift[2];
                const x_type *from = zeros;
                if (WITHIN(p0, 0) & WITHIN(p1, 1) & WITHIN(p2, 2))
                    from = x + cursor.sample * x_n + p0 * x_0 + p1 * x_1 + p2 * x_2 + c;
                const weight_type *factors = weight + TAP * channels + c;
                UNROLL for (int at = 0; at < VECTORS * LANES; at += LANES) {
                    if (at >= left) break;
                    vector a = load_some(from + at, left - at), b = load_some(factors + at, left - at);
                    totals[at / LANES] = multiply_add(a, b, totals[at / LANES]);
                }
            }
            out_type *to = out + (cursor.sample * positions + position) * channels + c;
            UNROLL for (int at = 0; at < VECTORS * LANES; at += LANES) {
                if (at >= left) break;
                vector total = totals[at / LANES] + 0;
                store_some(to + at, HAS_bias ? total + load_some(bias + c + at, left - at) : total, left - at);
            }
        }
    }
}
#endif

#ifdef BUILD_by_positions
#include "ops/conv/cpu/panels.h"

/* Any convolution, for POSITIONS outputs of a phase and `step` channels, which are whole groups or lie in one group.
 * The weight is [outputs, taps, channels]. A chain ends after `chain` places. */
static void by_positions(
    int64_t program, out_type *out, const x_type *x, const weight_type *weight, const bias_type *bias,
    int64_t rows, int64_t phases, int64_t groups, int64_t width, int64_t channels, int64_t step, int64_t chain,
    int64_t out_n, int64_t out_c, int64_t out_p, int64_t extent,
    int64_t x_n, int64_t x_c, int64_t x_0, int64_t x_1, int64_t x_2,
    int64_t a0, int64_t a1, int64_t a2, int64_t a3, int64_t a4, int64_t a5,
    int64_t b0, int64_t b1, int64_t b2, int64_t b3, int64_t b4, int64_t b5,
    int64_t c0, int64_t c1, int64_t c2, int64_t c3, int64_t c4, int64_t c5
) {
    const Axis axes[3] = AXES;
    /* Programs that follow each other share their weights. */
    int64_t down = (rows + POSITIONS - 1) / POSITIONS * phases, part = program / down, span = MAX(step, width);
    int64_t parts = (span + step - 1) / step, low = part / parts * span + part % parts * step;
    int64_t outputs = MIN(MIN(low + step, (part / parts + 1) * span), groups * width) - low;
    int64_t first = program % down / phases * POSITIONS, inner = a2 * b2 * c2 * channels;

    Windows windows = {.count = MIN(rows - first, POSITIONS), .extent = extent, .per_channel = x_c};
    int64_t targets[POSITIONS], origins[3][POSITIONS], origin[3], shift[3];
    Cursor cursor = cursor_at(axes, first, program % phases, TRANSPOSED);
    for (int i = 0; i < POSITIONS; i++, advance(&cursor)) {
        int64_t position = locate(axes, &cursor, origin, TRANSPOSED);
        targets[i] = i < windows.count && position >= 0 ? cursor.sample * out_n + position * out_p + low * out_c : -1;
        windows.starts[i] = cursor.sample * x_n + origin[0] * x_0 + origin[1] * x_1 + origin[2] * x_2;
        for (int d = 0; d < 3; d++) origins[d][i] = origin[d];
    }
    find_runs(&windows, x_2 * (TRANSPOSED ? 1 : c3));

    Line totals[MOST_OUTPUTS], chains[MOST_OUTPUTS], panel[DEPTH];
    memset(totals, 0, outputs * sizeof(Line));
    Sums sums = {totals, chains, inner, (windows.count + LANES - 1) / LANES, .starts = 1};
    weight += low * inner;
    /* The panel holds the terms from `next - filled` to `next`, which may be those of several taps. */
    int64_t filled = 0, next = 0, place = 0, source = low / width * channels, together = outputs / width;
    EACH_TAP_ALONG(0) EACH_TAP_ALONG(1) EACH_TAP_ALONG(2) {
        for (int i = 0; i < POSITIONS; i++)
            ((integer *)windows.inside)[i] = -((i < windows.count) & WITHIN(origins[0][i] + shift[0], 0)
                & WITHIN(origins[1][i] + shift[1], 1) & WITHIN(origins[2][i] + shift[2], 2));
        int64_t at = shift[0] * x_0 + shift[1] * x_1 + shift[2] * x_2 + source * x_c, term = TAP * channels;
        if (together > 1) gather(panel, x, &windows, at, together * channels);
        if (filled && next != term) multiply(&sums, panel, weight + next - filled, outputs, filled, 0), filled = 0;
        for (int64_t c = 0, count; c < channels; c += count) {
            count = MIN(MIN(channels - c, DEPTH - filled), chain - place);
            place += c + count < channels ? count : (count + 3) / 4 * 4;
            int ends = place >= chain;
            if (ends) place = 0;
            if (together > 1) {
                multiply_groups(&sums, panel + c, weight + term + c, together, width, channels, count, ends);
                continue;
            }
            gather(panel + filled, x, &windows, at + c * x_c, count);
            filled += count, next = term + c + count;
            if (ends || filled == DEPTH)
                multiply(&sums, panel, weight + next - filled, outputs, filled, ends), filled = 0;
        }
    }
    if (filled || !sums.starts) multiply(&sums, panel, weight + next - filled, outputs, filled, 1);
    write_totals(out, totals, bias + low, targets, out_c, outputs, sums.vectors);
}
#endif

ENTRY
