/* `reference/words.py`. */
#include "ops/_core/cpu/kernel.h"
#include "ops/random/cpu/philox.h"

#ifdef BUILD_fill
static void fill(int64_t program, int32_t *out, int64_t width, int64_t seed, int64_t call, int64_t first) {
    int64_t blocks = (width + BLOCK - 1) / BLOCK, row = program / blocks, at = program % blocks * BLOCK;
    random_words((uint32_t *)out + row * width + at, seed, call, first + row * LIST_LENGTH + at, MIN(BLOCK, width - at));
}
#endif

#ifdef BUILD_drop
#define RUN 256

static void drop(int64_t block, uint8_t *kept, out_type *out, const x_type *x, int64_t count, int64_t seed,
                 int64_t call, int64_t threshold, double scale) {
    /* No word reaches a threshold of 2**32. */
    uint32_t drawn[RUN], least = threshold, any = threshold >> 32 == 0;
    uint8_t keeps[RUN];
    real factors[RUN];
    for (int64_t at = block * BLOCK, end = MIN(at + BLOCK, count); at < end; at += RUN) {
        int64_t length = MIN(RUN, end - at);
        random_words(drawn, seed, call, at, RUN);
        for (int i = 0; i < RUN; i++) {
            uint32_t keep = (drawn[i] >= least) & any;
            keeps[i] = keep, factors[i] = keep ? (real)scale : 0;
        }
        memcpy(kept + at, keeps, length);
#if HAS_x
        for (int64_t i = 0; i < length; i += LANES)
            store_some(out + at + i, load_some(x + at + i, length - i) * load(factors + i), length - i);
#endif
    }
}
#endif

ENTRY
