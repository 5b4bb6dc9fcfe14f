/* Multiplies slices exactly, with the instructions that UNIT names: AMX's tiles, VNNI's bytes, or pairs of int16.
 *
 * A 32-bit word holds one slice of PACKED terms of one line. A step is 16 words of each of a strip's 32 lines.
 */
#pragma once
#include "ops/_core/cpu/kernel.h"

#define STRIP 32
#define WORDS 16
#ifdef UNIT_pairs
#define PACKED 2
#else
#define PACKED 4
#endif
#define STEP (WORDS * PACKED)

typedef union { int32_t left[STRIP][WORDS], right[WORDS][STRIP]; } __attribute__((aligned(64))) Step;
typedef union { int32_t each[STRIP][STRIP]; integers vectors[STRIP][STRIP / LANES]; } Sums;

/* `multiply_steps` is in every build, so that the first one shows whether the assembler knows these instructions. */
#ifdef UNIT_tiles
#define LEFT_BIAS 0

INLINE void take_unit(void) {
    static const struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
        1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}
    };
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void release_unit(void) { __asm__ volatile("tilerelease" : :); }

#define LOAD(tile, p, line) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(p), "r"((int64_t)line) : "memory")
#define STORE(tile, p) __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(p), "r"((int64_t)128) : "memory")
#define ADD(tile, x, y) __asm__ volatile("tdpbssd %%tmm" #y ", %%tmm" #x ", %%tmm" #tile : :)

__attribute__((used)) static void multiply_steps(Sums *sums, const Step *a, int rows, const Step *b, int64_t steps) {
    __asm__ volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" : :);
    for (; steps--; a++, b++) {
        LOAD(4, a->left[0], 64); LOAD(6, b->right[0], 128); ADD(0, 4, 6);
        LOAD(7, b->right[0] + 16, 128); ADD(1, 4, 7);
        if (rows > 16) { LOAD(5, a->left[16], 64); ADD(2, 5, 6); ADD(3, 5, 7); }
    }
    STORE(0, sums->each[0]); STORE(1, sums->each[0] + 16);
    if (rows > 16) { STORE(2, sums->each[16]); STORE(3, sums->each[16] + 16); }
}

#else
#define DOWN (REGISTERS / 4)

INLINE void take_unit(void) {}
INLINE void release_unit(void) {}

#ifdef UNIT_bytes
/* The instruction takes one side as unsigned, so the left slices are 128 too large. */
#define LEFT_BIAS 0x80808080u
#else
#define LEFT_BIAS 0
#endif

INLINE integers add_products(integers sum, integers x, integers y) {
#if defined(UNIT_bytes) && VECTOR_BYTES == 64
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#elif defined(UNIT_bytes)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(y));
#elif VECTOR_BYTES > 16
    __asm__("vpmaddwd %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
    sum += x;
#elif defined(__SSE2__)
    __asm__("pmaddwd %1, %0" : "+x"(x) : "x"(y));
    sum += x;
#else
    sum += (x >> 16) * (y >> 16) + (x << 16 >> 16) * (y << 16 >> 16);
#endif
    return sum;
}

INLINE void multiply_tile(Sums *sums, const Step *a, int top, int down, const Step *b, int first, int64_t steps) {
#define EACH UNROLL for (int r = 0; r < down; r++) UNROLL for (int i = 0; i < 2; i++)
    integers tile[DOWN][2], excess[2] = {0};
    EACH tile[r][i] = (integers){0};
    for (; steps--; a++, b++)
        for (int w = 0; w < WORDS; w++) {
            const integers *y = (const integers *)b->right[w] + first;
            EACH tile[r][i] = add_products(tile[r][i], a->left[top + r][w] + (integers){0}, y[i]);
            if (LEFT_BIAS)
                UNROLL for (int i = 0; i < 2; i++)
                    excess[i] = add_products(excess[i], (int32_t)LEFT_BIAS + (integers){0}, y[i]);
        }
    EACH sums->vectors[top + r][first + i] = tile[r][i] - excess[i];
}

__attribute__((used)) static void multiply_steps(Sums *sums, const Step *a, int rows, const Step *b, int64_t steps) {
    for (int first = 0; first < STRIP / LANES; first += 2)
        for (int top = 0; top < rows; top += DOWN) {
            if (rows - top == 1) multiply_tile(sums, a, top, 1, b, first, steps);
            else multiply_tile(sums, a, top, DOWN, b, first, steps);
        }
}
#endif
