#include "ops/_core/cpu/kernel.h"

#define EACH_VECTOR for (int64_t at = row * width, left = width; left > 0; at += LANES, left -= LANES)

#ifdef BUILD_apply
static void apply(int64_t row, out_type *out, const x_type *x, const y_type *y, int64_t width, double number) {
    EACH_VECTOR {
        vector a = load_some(x + at, left);
#ifdef KIND_fma
        a = multiply_add(a, HAS_y ? load_some(y + at, left) : splat(number), load_some(out + at, left));
#endif
        store_some(out + at, a, left);
    }
}
#endif

#ifdef BUILD_conversions
/* Every way to and from the type of `narrow`. `out` has three rows. */
static void conversions(int64_t row, out_type *out, narrow_type *narrow, const x_type *x, int64_t width) {
    EACH_VECTOR {
        store_some(narrow + at, load_some(x + at, left), left);
        store_some(out + at, load_some(narrow + at, left), left);
        store_some(out + width + at, rounded_like(narrow, load_some(x + at, left)), left);
    }
    for (int64_t at = 0; at < width; at++) {
        narrow_type one;
        store_one(&one, load_one(x + at));
        store_one(out + 2 * width + at, load_one(&one));
    }
}
#endif

#ifdef BUILD_threads
#include <pthread.h>
#include <unistd.h>
static void threads(int64_t row, int64_t *out) {
    usleep(2000);
    out[row] = (int64_t)pthread_self();
}
#endif

ENTRY
