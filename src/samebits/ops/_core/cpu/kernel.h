/* What every C kernel includes. A kernel is the work of one program, as in Triton:
 *
 *     #include "ops/_core/cpu/kernel.h"
 *
 *     #ifdef BUILD_scale
 *     static void scale(int64_t row, out_type *out, const x_type *x, int64_t width, double factor) {
 *         for (int64_t at = row * width, end = at + width; at < end; at += LANES)
 *             store_some(out + at, load_some(x + at, end - at) * (real)factor, end - at);
 *     }
 *     #endif
 *
 *     ENTRY
 *
 * `launch.py` defines BUILD_<kernel>, <tensor>_type and HAS_<tensor> (0 for None, whose pointer is null), and each
 * constant. A string constant KIND="max" also defines KIND_max. WIDE is 1 if a tensor is float64, unless it is among
 * the constants. Programs run in any order, on any thread. Give each some 10 us of work, and at most 256 KB of stack.
 */
#pragma once
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if FLT_EVAL_METHOD == 2 || FLT_EVAL_METHOD < 0 || defined(__FAST_MATH__)
#error "Each operation must round once, to its own type."
#endif

#define INLINE static inline __attribute__((always_inline, unused))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
/* Before a loop of few, known rounds, so that the arrays of vectors that it indexes stay in registers. */
#define UNROLL _Pragma("GCC unroll 32")

#include "vectors.h"
/* Generated from `elementary/functions.py`: vector_exp, vector_log and the rest. */
#include "elementary.h"

INLINE double double_of(int64_t bits) {
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Points to where `launch.py` keeps the address of GOMP_parallel. */
void (**samebits_pool)(void (*work)(void *), void *job, unsigned threads, unsigned flags);

typedef struct {
    void (*run)(int64_t first, int64_t end, const int64_t *args);
    const int64_t *args;
    int64_t programs, step, next;
    fenv_t rules;
} Job;

static void take_programs(void *shared) {
    Job *job = shared;
    /* `torch.set_flush_denormal` reaches the calling thread only. */
    fenv_t own;
    fegetenv(&own), fesetenv(&job->rules);
    for (int64_t first; (first = __atomic_fetch_add(&job->next, job->step, __ATOMIC_RELAXED)) < job->programs;)
        job->run(first, MIN(first + job->step, job->programs), job->args);
    fesetenv(&own);
}

/* The last line of a file. It always asks for all threads, since OpenMP ends those that a smaller team leaves out. */
#define ENTRY                                                                                      \
    __attribute__((noinline)) static void run_programs(int64_t at, int64_t end, const int64_t *args) { \
        for (; at < end; at++) KERNEL(at, ARGUMENTS);                                              \
    }                                                                                              \
    void samebits_entry(int64_t programs, int64_t threads, const int64_t *args) {                  \
        if (programs < 2 || threads < 2 || !*samebits_pool) return run_programs(0, programs, args); \
        Job job = {run_programs, args, programs, MAX(programs / (8 * threads), 1)};                \
        fegetenv(&job.rules);                                                                      \
        (*samebits_pool)(take_programs, &job, threads, 0);                                         \
    }
