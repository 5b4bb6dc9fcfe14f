/* `reference/philox.py`. Include it after kernel.h. */
#pragma once

#define PHILOX_ROUNDS(WORD, PRODUCT, a, b, c, d, seed)                                  \
    UNROLL for (uint32_t round = 0; round < 10; round++) {                              \
        WORD first = PRODUCT(a, 0xD2511F53), second = PRODUCT(c, 0xCD9E8D57);           \
        a = (second >> 32) ^ (b ^ (uint32_t)((seed) + round * 0x9E3779B9u));            \
        c = (first >> 32) ^ (d ^ (uint32_t)(((seed) >> 32) + round * 0xBB67AE85u));     \
        b = second, d = first;                                                          \
    }
/* Each word lies in the low half of 64 bits, and nothing reads the high half. */
#define LOW_PRODUCT(x, factor) ((uint64_t)(uint32_t)(x) * (factor))

INLINE void four_words(uint32_t *out, uint64_t seed, uint64_t call, uint64_t group) {
    uint64_t a = group, b = group >> 32, c = call, d = call >> 32;
    PHILOX_ROUNDS(uint64_t, LOW_PRODUCT, a, b, c, d, seed)
    out[0] = a, out[1] = b, out[2] = c, out[3] = d;
}

#if VECTOR_BYTES > 16
#define PHILOX_GROUPS (VECTOR_BYTES / 8)
typedef __attribute__((vector_size(VECTOR_BYTES))) uint64_t philox_lanes;
#define PHILOX_OP(name, x, y) ({ philox_lanes z; __asm__(name " %2, %1, %0" : "=v"(z) : "v"(x), "v"(y)); z; })
#define LOW_PRODUCTS(x, factor) PHILOX_OP("vpmuludq", x, (philox_lanes){0} + (factor))

INLINE void several_groups(uint32_t *out, uint64_t seed, uint64_t call, uint64_t group) {
    /* In the order that the unpacking below undoes. */
    philox_lanes a;
    UNROLL for (int i = 0; i < PHILOX_GROUPS; i++) a[i] = i / 2 + i % 2 * (PHILOX_GROUPS / 2);
    a += group;
    philox_lanes b = a >> 32, c = (philox_lanes){0} + call, d = c >> 32;
    PHILOX_ROUNDS(philox_lanes, LOW_PRODUCTS, a, b, c, d, seed)
    philox_lanes front = (a & 0xFFFFFFFF) | b << 32, back = (c & 0xFFFFFFFF) | d << 32;
    philox_lanes even = PHILOX_OP("vpunpcklqdq", front, back), odd = PHILOX_OP("vpunpckhqdq", front, back);
    memcpy(out, &even, sizeof even), memcpy(out + 2 * PHILOX_GROUPS, &odd, sizeof odd);
}
#else
#define PHILOX_GROUPS 1
#define several_groups four_words
#endif

/* Words `first` to `first + count - 1`. Quickest for long runs that start at a multiple of 4. */
static __attribute__((unused)) void random_words(uint32_t *out, int64_t seed, int64_t call, int64_t first, int64_t count) {
    enum { STEP = 4 * PHILOX_GROUPS };
    while (count > 0) {
        int64_t skip = first & 3, taken = MIN(STEP - skip, count);
        uint32_t part[STEP];
        several_groups(taken == STEP ? out : part, seed, call, first >> 2);
        if (taken < STEP) memcpy(out, part + skip, taken * sizeof *out);
        out += taken, first += taken, count -= taken;
    }
}
