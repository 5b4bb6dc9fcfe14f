/* `reference/activation.py`. The last elements go through the same vector code as the others. */
#include "ops/_core/cpu/kernel.h"

#if PARAMETERS == 3
#define APPLY(x) FUNCTION(x, splat(a), splat(b), splat(c))
#elif PARAMETERS == 2
#define APPLY(x) FUNCTION(x, splat(a), splat(b))
#else
#define APPLY(x) FUNCTION(x)
#endif

static void activate(int64_t block, out_type *out, const x_type *x, const factor_type *factor, int64_t count,
                     double a, double b, double c) {
    for (int64_t at = block * BLOCK, end = MIN(at + BLOCK, count); at < end; at += LANES) {
        vector result = APPLY(load_some(x + at, end - at));
        store_some(out + at, HAS_factor ? result * load_some(factor + at, end - at) : result, end - at);
    }
}

ENTRY
