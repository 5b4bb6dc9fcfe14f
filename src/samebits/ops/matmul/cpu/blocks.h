/* What the products across hardware share. */
#pragma once
#include "ops/_core/cpu/kernel.h"

INLINE int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

INLINE void transpose(vector x[LANES]) {
    integers zip = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vector y[LANES];
        UNROLL for (int j = 0; j < LANES; j++) {
            vector one = x[j / 2], other = x[j / 2 + LANES / 2];
            integers index = zip + j % 2 * (LANES / 2);
#ifdef __clang__
            y[j] = EACH_LANE(index[i] < LANES ? one[index[i]] : other[index[i] - LANES]);
#else
            y[j] = __builtin_shuffle(one, other, index);
#endif
        }
        UNROLL for (int j = 0; j < LANES; j++) x[j] = y[j];
    }
}

#ifdef HAS_out
/* As `finish` in `reference/chains.py`, for `count` totals of one row. The addend's `step` is 0 or 1. */
INLINE void finish(
    out_type *out, vector total, int64_t count, const addend_type *addend, int64_t step, real beta, real alpha
) {
    total = (total + 0) * alpha;
    if (HAS_addend) total += (step ? load_some(addend, count) : splat(load_one(addend))) * beta;
    store_some(out, total, count);
}
#endif
