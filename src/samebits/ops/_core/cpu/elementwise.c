/* `reference/elementwise.py`, in two kinds of library, so that no build depends on dtypes or strides.
 *
 * With FORMULA, this is one formula's loop over plain arrays. Without, it is the kernel that all formulas share, which
 * gathers a chunk of each operand, calls such a loop, and scatters the results.
 */
#include "ops/_core/cpu/kernel.h"

#define MOST_OPERANDS 11
/* The lanes of the widest vector. A loop's count is a multiple of it. */
#define WHOLE 16

/* `arrays` has the outputs and then the inputs. A step is 0 for an input that repeats one vector, and else 1. */
typedef void Loop(int64_t count, real *const *arrays, const int64_t *steps);

#ifdef FORMULA

#define IN(k) load(arrays[k] + at * steps[k])

void samebits_loop(int64_t count, real *const *given, const int64_t *given_steps) {
    real *arrays[OPERANDS];
    int64_t steps[OPERANDS];
    UNROLL for (int k = 0; k < OPERANDS; k++) arrays[k] = given[k], steps[k] = given_steps[k];
    for (int64_t at = 0; at < count; at += LANES) {
        vector results[RESULTS];
        FORMULA;
        UNROLL for (int k = 0; k < RESULTS; k++) store(arrays[k] + at, results[k]);
    }
}

#else

#define CHUNK 512
#define DIMS 4

/* As in `elementwise.py`. */
enum { NUMBER, FLOAT, DOUBLE, BFLOAT16, FLOAT16, UINT8, INT8, INT16, INT32, INT64 };
/* FLAT is contiguous in the order of the walk. */
enum { STRIDED, FLAT, CONSTANT };
/* A number's address is its bits. */
typedef struct { int64_t address, type, layout, strides[DIMS]; } Operand;
typedef struct { int64_t results, operands, loop, block, count, sizes[DIMS]; Operand each[]; } Launch;

/* Runs `body` for each stretch of `n` elements in one row, which begins `offset` into the tensor and `done` into the chunk. */
#define EACH_ROW(body)                                                                                          \
    int64_t i0 = place[0], i1 = place[1], i2 = place[2], i3 = place[3];                                         \
    const int64_t *strides = x->strides, step = strides[0], width = x->layout == FLAT ? i0 + count : sizes[0];  \
    for (int64_t done = 0, n; done < count; done += n) {                                                        \
        int64_t offset = i0 * step + i1 * strides[1] + i2 * strides[2] + i3 * strides[3];                       \
        n = MIN(width - i0, count - done), i0 = 0;                                                              \
        body;                                                                                                   \
        if (++i1 == sizes[1] && (i1 = 0, ++i2 == sizes[2])) i2 = 0, i3++;                                       \
    }

#define READ_ONES(one)                                                                     \
    if (step == 0) for (int64_t i = 0, j = 0; j < n; j += LANES) store(to + j, splat(one)); \
    else for (int64_t i = 0; i < n; i++) to[i] = one
#define READ(type, body) { EACH_ROW({ const type *from = (const type *)x->address + offset; real *to = chunk + done; body; }) } break
#define READ_INTEGERS(type) READ(type, READ_ONES((real)from[i * step]))
#define READ_FLOATS(type)                                                                                \
    READ(type, if (step == 1) for (int64_t i = 0; i < n; i += LANES) store(to + i, load_some(from + i, n - i)); \
               else READ_ONES(read_##type(from + i * step)))

/* It may write a vector's length past the count. */
static void gather(real *chunk, const Operand *x, const int64_t *sizes, const int64_t *place, int64_t count) {
    switch (x->type) {
    case FLOAT: READ_FLOATS(float);
    case BFLOAT16: READ_FLOATS(bfloat16);
    case FLOAT16: READ_FLOATS(float16);
    case DOUBLE: READ_INTEGERS(double);
    case UINT8: READ(uint8_t, if (step == 1) for (int64_t i = 0; i < n; i++) to[i] = from[i]; else READ_ONES((real)from[i * step]));
    case INT8: READ_INTEGERS(int8_t);
    case INT16: READ_INTEGERS(int16_t);
    case INT32: READ_INTEGERS(int32_t);
    case INT64: READ_INTEGERS(int64_t);
    default: for (int64_t i = 0; i < count; i++) chunk[i] = double_of(x->address);
    }
}

#define WRITE(type, body) { EACH_ROW({ type *to = (type *)x->address + offset; const real *from = chunk + done; body; }) } break
#define WRITE_ONES(type) for (int64_t i = 0; i < n; i++) write_##type(to + i * step, from[i])
#define WRITE_FLOATS(type) \
    WRITE(type, if (step == 1) for (int64_t i = 0; i < n; i += LANES) store_some(to + i, load(from + i), n - i); else WRITE_ONES(type))

static void scatter(const real *chunk, const Operand *x, const int64_t *sizes, const int64_t *place, int64_t count) {
    switch (x->type) {
    case FLOAT: WRITE_FLOATS(float);
    case BFLOAT16: WRITE_FLOATS(bfloat16);
    case FLOAT16: WRITE_FLOATS(float16);
    default: WRITE(double, WRITE_ONES(double));
    }
}

static void walk(int64_t program, const int64_t *args) {
    const Launch *launch = (const Launch *)args;
    const int64_t *sizes = launch->sizes, first = program * launch->block, end = MIN(first + launch->block, launch->count);
    __attribute__((aligned(64))) real chunks[MOST_OPERANDS][CHUNK + WHOLE];
    real *arrays[MOST_OPERANDS];
    int64_t steps[MOST_OPERANDS];
    for (int64_t at = first; at < end; at += CHUNK) {
        int64_t count = MIN(CHUNK, end - at), padded = (count + WHOLE - 1) & -WHOLE, place[DIMS] = {at};
        for (int dim = 0; dim < DIMS - 1 && place[dim] >= sizes[dim]; dim++)
            place[dim + 1] = place[dim] / sizes[dim], place[dim] %= sizes[dim];
        for (int k = 0; k < launch->operands; k++) {
            const Operand *x = launch->each + k;
            arrays[k] = chunks[k], steps[k] = x->layout != CONSTANT;
            if (x->layout == CONSTANT) {
                if (at == first) gather(chunks[k], x, sizes, place, WHOLE);
            } else if (x->type == (WIDE ? DOUBLE : FLOAT) && count == padded &&
                       (x->layout == FLAT || (x->strides[0] == 1 && place[0] + count <= sizes[0]))) {
                arrays[k] = (real *)x->address;
                for (int dim = 0; dim < DIMS; dim++) arrays[k] += place[dim] * x->strides[dim];
            } else if (k >= launch->results) {
                gather(chunks[k], x, sizes, place, count);
                /* Whatever the stack held could be subnormal, and slow. */
                store(chunks[k] + count, splat(1));
            }
        }
        ((Loop *)launch->loop)(padded, arrays, steps);
        for (int k = 0; k < launch->results; k++)
            if (arrays[k] == chunks[k]) scatter(chunks[k], launch->each + k, sizes, place, count);
    }
}

#define KERNEL walk
#define ARGUMENTS args
ENTRY

#endif
