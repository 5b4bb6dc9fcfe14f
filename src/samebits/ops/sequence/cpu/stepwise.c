/* The recurrences one token at a time, with the bits of `reference/stepwise.py`. */
#include "ops/_core/cpu/kernel.h"

#ifdef BUILD_advance
INLINE vector add_pairs(vector *chains) {
    UNROLL for (int count = CHAINS / 2; count > 0; count /= 2)
        UNROLL for (int j = 0; j < count; j++) chains[j] = chains[2 * j] + chains[2 * j + 1];
    return chains[0];
}

#define EACH_KEY \
    for (int64_t base = 0; base < keys; base += CHAINS) \
        UNROLL for (int64_t j = 0; j < CHAINS; j++) if (j < 8 || base + 8 < keys)

/* For 16 values of one head of one sequence. The number of keys is a multiple of 8. */
static void advance(
    int64_t program, out_type *out, final_type *final, const initial_type *initial,
    const q_type *q, const k_type *k, const v_type *v, const decay_type *decay, const weight_type *weight,
    const D_type *D, const bounds_type *bounds,
    int64_t heads, int64_t groups, int64_t keys, int64_t values, int64_t per_key, int64_t per_value, int64_t delta,
    double scale
) {
    int64_t across = (values + 15) / 16, head = program / across % heads, sequence = program / across / heads;
    for (int64_t first = program % across * 16; first < MIN(program % across * 16 + 16, values); first += LANES) {
        int64_t count = MIN(values - first, LANES);
        int64_t place = (sequence * heads + head) * keys * values + first * per_value;
        vector state[MOST_KEYS];
        for (int64_t key = 0; key < keys; key++) {
            const initial_type *from = initial + place + key * per_key;
            state[key] = HAS_initial && per_value == 1 ? load_some(from, count) : splat(0);
            for (int i = 0; HAS_initial && per_value != 1 && i < count; i++)
                state[key][i] = load_one(from + i * per_value);
        }
        for (int64_t t = bounds[sequence]; t < bounds[sequence + 1]; t++) {
            int64_t row = t * heads + head, line = (t * groups + head / (heads / groups)) * keys;
            vector given = load_some(v + row * values + first, count), written = given;
            real kept = decay[row];
            if (delta) {
                vector chains[CHAINS] = {0};
                EACH_KEY chains[j] = multiply_add(splat(k[line + base + j]), state[base + j] * kept, chains[j]);
                written -= add_pairs(chains);
            }
            written *= weight[row];
            vector chains[CHAINS] = {0};
            EACH_KEY {
                state[base + j] = multiply_add(splat(k[line + base + j]), written, state[base + j] * kept);
                chains[j] = multiply_add(splat(q[line + base + j]), state[base + j], chains[j]);
            }
            vector result = add_pairs(chains) * (real)scale;
            store_some(out + row * values + first, (HAS_D ? result + load_one(D + head) * given : result) + 0, count);
        }
        for (int64_t key = 0; key < keys; key++) {
            final_type *to = final + place + key * per_key;
            if (per_value == 1) store_some(to, state[key] + 0, count);
            else for (int i = 0; i < count; i++) to[i * per_value] = state[key][i] + 0;
        }
    }
}
#endif

ENTRY
