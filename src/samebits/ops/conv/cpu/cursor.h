/* Walks over a convolution's outputs and taps. An Axis is that of `geometry.py`. */
#pragma once

typedef struct { int64_t size, length, taps, stride, padding, dilation; } Axis;

/* Steps through the outputs of one phase: see `Geometry.phases`. */
typedef struct { int64_t sample, at[3], count[3], phase[3]; } Cursor;

INLINE Cursor cursor_at(const Axis *axes, int64_t row, int64_t phase, int transposed) {
    Cursor cursor;
    for (int d = 2; d >= 0; d--) {
        int64_t phases = transposed ? axes[d].stride : 1;
        cursor.phase[d] = phase % phases, phase /= phases;
        cursor.count[d] = (axes[d].length + phases - 1) / phases;
        cursor.at[d] = row % cursor.count[d], row /= cursor.count[d];
    }
    cursor.sample = row;
    return cursor;
}

INLINE void advance(Cursor *cursor) {
    for (int d = 2; d >= 0; d--) {
        if (++cursor->at[d] < cursor->count[d]) return;
        cursor->at[d] = 0;
    }
    cursor->sample++;
}

/* The output's position in its sample, or -1 if this phase has ended. `origin` is where a tap's shift counts from. */
INLINE int64_t locate(const Axis *axes, const Cursor *cursor, int64_t *origin, int transposed) {
    int64_t position = 0, exists = 1;
    for (int d = 0; d < 3; d++) {
        int64_t place = transposed ? cursor->at[d] * axes[d].stride + cursor->phase[d] : cursor->at[d];
        origin[d] = transposed ? cursor->at[d] : place * axes[d].stride;
        position = position * axes[d].length + place, exists &= place < axes[d].length;
    }
    return exists ? position : -1;
}

/* Whether this phase uses the tap, and if so how far its input lies from the origin. */
INLINE int shift_of(const Axis *axis, int64_t phase, int64_t tap, int64_t *shift, int transposed) {
    int64_t reach = tap * axis->dilation - axis->padding;
    *shift = transposed ? (phase - reach) / axis->stride : reach;
    return !transposed || (phase - reach) % axis->stride == 0;
}

#define EACH_TAP_ALONG(d) \
    for (int64_t t##d = 0; t##d < axes[d].taps; t##d++) \
        if (shift_of(axes + d, cursor.phase[d], t##d, shift + d, TRANSPOSED))
#define TAP ((t0 * axes[1].taps + t1) * axes[2].taps + t2)
#define AXES {{a0, a1, a2, a3, a4, a5}, {b0, b1, b2, b3, b4, b5}, {c0, c1, c2, c3, c4, c5}}
#define WITHIN(place, d) ((uint64_t)(place) < (uint64_t)axes[d].size)
