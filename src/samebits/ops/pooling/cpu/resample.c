#include "ops/_core/cpu/kernel.h"

#ifdef BUILD_resample
/* For `step` of the lines `out[o, j]`. */
static void resample(
    int64_t program, out_type *out, const x_type *x, const first_type *first, const count_type *count,
    const weights_type *weights, int64_t lines, int64_t step, int64_t size, int64_t outputs, int64_t inner, int64_t taps
) {
    int64_t line = program * step, end = MIN(line + step, lines), j = line % outputs;
    x += line / outputs * size * inner, out += line * inner;
    for (; line < end; line++, out += inner) {
        const x_type *from = x + first[j] * inner;
        const weights_type *factors = weights + j * taps;
        if (inner == 1) {
            real total = 0;
            for (int64_t t = 0; t < count[j]; t++) total += load_one(from + t) * factors[t];
            store_one(out, total);
        } else {
            for (int64_t i = 0; i < inner; i += LANES) {
                vector total = {0};
                for (int64_t t = 0; t < count[j]; t++) total += load_some(from + t * inner + i, inner - i) * factors[t];
                store_some(out + i, total, inner - i);
            }
        }
        if (++j == outputs) j = 0, x += size * inner;
    }
}
#endif

ENTRY
