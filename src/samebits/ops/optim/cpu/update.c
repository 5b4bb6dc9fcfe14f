/* `reference/update.py`. The first five tensors only give their types: `tables.py` has the addresses. */
#include "ops/_core/cpu/kernel.h"

#define READ(x) (HAS_##x ? load_some(x + at, end - at) : splat(0))
#define WRITE(x, value) if (HAS_##x) store_some(x + at, value, end - at)

static void update(int64_t program, weight_type *weight, const gradient_type *gradient, first_type *first,
                   second_type *second, third_type *third, const size_type *size, const shrink_type *shrink,
                   const root_type *root, const int64_t *table, int64_t rows, double n0, double n1, double n2,
                   double n3, double n4, double n5, double n6) {
    int64_t row = 0;
    for (int64_t above = rows; above - row > 1;) {
        int64_t middle = (row + above) / 2;
        if (table[middle * WIDTH] <= program) row = middle;
        else above = middle;
    }
    const int64_t *own = table + row * WIDTH, start = (program - own[0]) * CHUNK, end = MIN(start + CHUNK, own[1]);
    weight = (void *)own[2], gradient = (void *)own[3];
    first = (void *)own[4], second = (void *)own[5], third = (void *)own[6];
    const vector a = splat(n0), b = splat(n1), c = splat(n2), d = splat(n3), e = splat(n4), f = splat(n5);
    const vector rate = splat(size[row]);
#ifdef KIND_adam
    const vector g = splat(n6), shrinking = splat(shrink[row]), correction = splat(root[row]);
#endif
    for (int64_t at = start; at < end; at += LANES) {
        vector moved, one, two = {0}, three = {0};
#ifdef KIND_adam
        vector_adam(READ(weight), READ(gradient), READ(first), READ(second), READ(third), rate, shrinking, correction,
                    a, b, c, d, e, f, g, &moved, &one, &two, &three);
#else
        vector_sgd(READ(weight), READ(gradient), READ(first), rate, a, b, c, d, e, f, &moved, &one);
#endif
        WRITE(weight, moved);
        WRITE(first, one);
        WRITE(second, two);
        WRITE(third, three);
    }
}

ENTRY
