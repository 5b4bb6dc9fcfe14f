#include "ops/_core/cpu/kernel.h"

/* A row of `out` for each function. */
static void every_function(int64_t program, out_type *out, const x_type *x, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        vector v = load_some(x + at, count - at);
        vector rows[] = {vector_exp(v), vector_expm1(v), vector_log(v), vector_log1p(v), vector_tanh(v), vector_sigmoid(v)};
        for (int row = 0; row < 6; row++) store_some(out + row * count + at, rows[row], count - at);
    }
}

ENTRY
