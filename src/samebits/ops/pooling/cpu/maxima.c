/* The backward of max pooling, with the bits of `reference/maxima.py`. */
#include "ops/_core/cpu/kernel.h"

#ifdef BUILD_to_winners
/* Adds to `out`, for `step` planes and `channels` channels. An axis is (size, outputs, before, step, width). */
static void to_winners(
    int64_t program, out_type *out, const grad_type *grad, const winners_type *winners,
    int64_t outer, int64_t step, int64_t inner, int64_t channels, int64_t sliding,
    int64_t a0, int64_t a1, int64_t a2, int64_t a3, int64_t a4,
    int64_t b0, int64_t b1, int64_t b2, int64_t b3, int64_t b4,
    int64_t c0, int64_t c1, int64_t c2, int64_t c3, int64_t c4
) {
#define HOLDS(place, j, axis) ((uint64_t)((place) + axis##2 - (j) * axis##3) < (uint64_t)axis##4)
    int64_t across = (inner + channels - 1) / channels;
    int64_t top = program / across * step, low = program % across * channels;
    int64_t size = a0 * b0 * c0, high = MIN(low + channels, inner), at = top * a1 * b1 * c1 * inner;
    for (int64_t o = top; o < MIN(top + step, outer); o++)
        for (int64_t j0 = 0; j0 < a1; j0++)
            for (int64_t j1 = 0; j1 < b1; j1++)
                for (int64_t j2 = 0; j2 < c1; j2++, at += inner)
                    for (int64_t i = low; i < high; i++) {
                        uint64_t winner = winners[at + i];
                        if (winner >= (uint64_t)size) continue;
                        if (sliding) {
                            /* Many CPUs divide far more quickly in 32 bits. */
                            uint64_t line = size >> 32 ? winner / c0 : (uint32_t)winner / (uint32_t)c0;
                            uint64_t slice = a0 > 1 ? line / b0 : 0;
                            int holds = HOLDS(winner - line * c0, j2, c) & HOLDS(line - slice * b0, j1, b);
                            if (!(holds & HOLDS(slice, j0, a))) continue;
                        }
                        out[(o * size + winner) * inner + i] += load_one(grad + at + i);
                    }
}
#endif

ENTRY
