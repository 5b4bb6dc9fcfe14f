/* Vectors of the CPU's own width, on which each operation gives IEEE's result whatever the instruction set.
 *
 * `real` is the type to compute in: double if WIDE, and else float. A `vector` has LANES of them, and takes + - * /,
 * comparisons, [lane] and scalars. LANES is 2 to 16, so the order of a sum must not depend on it: keep a fixed number
 * of accumulators, such as 16 in 16 / LANES vectors. The CPU has REGISTERS vectors.
 *
 * Instructions are named in assembly, since <immintrin.h> takes several times as long to compile as a kernel.
 */
#pragma once

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#if WIDE
typedef double real;
typedef int64_t integer;
#define LANES (VECTOR_BYTES / 8)
#else
typedef float real;
typedef int32_t integer;
#define LANES (VECTOR_BYTES / 4)
#endif

typedef struct { uint16_t bits; } bfloat16;
typedef struct { uint16_t bits; } float16;

#define LANES_OF(type) __attribute__((vector_size(LANES * sizeof(type)))) type
typedef LANES_OF(real) vector;
/* Also what a comparison gives: -1 or 0 in each lane. A cast between this and `vector` keeps the bits. */
typedef LANES_OF(integer) integers;
typedef LANES_OF(float) floats;
typedef LANES_OF(double) doubles;
typedef LANES_OF(uint32_t) words;
typedef LANES_OF(uint16_t) shorts;

#define CONVERT __builtin_convertvector
#define EACH_LANE(expression) ({ vector each; UNROLL for (int i = 0; i < LANES; i++) each[i] = expression; each; })

INLINE vector splat(real x) { return x - (vector){0}; }
INLINE integers lane_numbers(void) { return CONVERT(EACH_LANE(i), integers); }
INLINE vector where(integers is, vector a, vector b) { return (vector)((is & (integers)a) | (~is & (integers)b)); }
INLINE vector vector_abs(vector x) { return (vector)((integers)x & ~(integers)splat(-0.0)); }
/* NaN if either is. */
INLINE vector maximum(vector a, vector b) { return where((b > a) | (b != b), b, a); }
INLINE vector minimum(vector a, vector b) { return where((b < a) | (b != b), b, a); }
INLINE vector vector_sqrt(vector x) { return EACH_LANE(WIDE ? __builtin_sqrt(x[i]) : __builtin_sqrtf(x[i])); }

/* a * b + c, rounded once in float32. In float64 it rounds twice, since plain torch has nothing wider to follow with. */
INLINE real multiply_add_one(real a, real b, real c) { return WIDE ? a * b + c : __builtin_fmaf(a, b, c); }

INLINE vector multiply_add(vector a, vector b, vector c) {
#if WIDE
    return a * b + c;
#elif defined(__AVX512F__) && !defined(__clang__)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(__AVX2__) && defined(__FMA__) && !defined(__clang__)
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    return EACH_LANE(__builtin_fmaf(a[i], b[i], c[i]));
#endif
}

/* Conversions. They round to nearest even, and from float64 through float32, as PyTorch's do. */

#define PICK(is, a, b) (((words)(is) & (a)) | (~(words)(is) & (b)))
#define F16C (!WIDE && VECTOR_BYTES > 16)

INLINE floats from_bfloat16(shorts x) {
#if F16C
    words wide;
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
    return (floats)(wide << 16);
#else
    return (floats)(CONVERT(x, words) << 16);
#endif
}

INLINE shorts to_bfloat16(floats x) {
    words bits = (words)x;
    return CONVERT(PICK(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16), shorts);
}

INLINE floats from_float16(shorts x) {
#if F16C
    floats wide;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "vm"(x));
    return wide;
#else
    words bits = CONVERT(x, words), size = bits & 0x7FFF;
    words normal = (size << 13) + PICK(size >= 0x7C00, 224u << 23, 112u << 23);
    words subnormal = (words)((floats)(size | 0x3F000000) - 0.5f);
    return (floats)(PICK(size < 1024, subnormal, normal) | bits >> 15 << 31);
#endif
}

INLINE shorts to_float16(floats x) {
#if F16C
    shorts narrow;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
#else
    words size = (words)x & 0x7FFFFFFF, normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    /* The last place of 0.5 is that of a subnormal float16. */
    words finite = PICK(size < 113 << 23, (words)((floats)size + 0.5f) & 2047, normal);
    words bits = PICK(x != x, 0x7E00, PICK(size >= 143 << 23, 0x7C00, finite));
    return CONVERT(bits | (words)x >> 31 << 15, shorts);
#endif
}

/* Loads and stores, of any alignment. Those of `count` elements touch no others, and load zeros in their place.
 * The count may exceed LANES, or be 0 or less. */

#if VECTOR_BYTES == 64
#define MASK(count) ((uint16_t)((1u << MAX(count, 0)) - 1))
#define READ_SOME(move, x, p, count) \
    __asm__(move " %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const char(*)[sizeof x])(p)), "Yk"(MASK(count)))
#define WRITE_SOME(move, p, x, count) \
    __asm__(move " %1, %0%{%2%}" : "+m"(*(char(*)[sizeof x])(p)) : "v"(x), "Yk"(MASK(count)))
#else
#define READ_SOME(move, x, p, count) (memset(&x, 0, sizeof x), memcpy(&x, p, MAX(count, 0) * sizeof *p))
#define WRITE_SOME(move, p, x, count) memcpy(p, &x, MAX(count, 0) * sizeof *p)
#endif

#define ACCESS(type, Stored, move, widen, narrow)                                 \
    INLINE vector load_##type(const type *p, int64_t count) {                     \
        Stored all, some;                                                         \
        if (__builtin_expect(count >= LANES, 1)) memcpy(&all, p, sizeof all);     \
        else { READ_SOME(move, some, p, count); all = some; }                     \
        return CONVERT(widen(all), vector);                                       \
    }                                                                             \
    INLINE void store_##type(type *p, vector x, int64_t count) {                  \
        Stored all = narrow;                                                      \
        if (__builtin_expect(count >= LANES, 1)) memcpy(p, &all, sizeof all);     \
        else { Stored some = all; WRITE_SOME(move, p, some, count); }             \
    }                                                                             \
    INLINE vector rounded_##type(vector x) { return CONVERT(widen(narrow), vector); }

ACCESS(float, floats, "vmovups", , CONVERT(x, floats))
ACCESS(bfloat16, shorts, "vmovdqu16", from_bfloat16, to_bfloat16(CONVERT(x, floats)))
ACCESS(float16, shorts, "vmovdqu16", from_float16, to_float16(CONVERT(x, floats)))
#if WIDE
ACCESS(double, doubles, "vmovupd", , x)
#define IF_DOUBLE(name) , double: name##_double
#else
#define IF_DOUBLE(name)
#endif

INLINE real read_float(const float *p) { return *p; }
INLINE real read_double(const double *p) { return *p; }
INLINE real read_bfloat16(const bfloat16 *p) { return (union { uint32_t bits; float x; }){(uint32_t)p->bits << 16}.x; }
INLINE real read_float16(const float16 *p) { return from_float16((shorts){p->bits})[0]; }
INLINE void write_float(float *p, real x) { *p = x; }
INLINE void write_double(double *p, real x) { *p = x; }
INLINE void write_bfloat16(bfloat16 *p, real x) { p->bits = to_bfloat16((floats){x})[0]; }
INLINE void write_float16(float16 *p, real x) { p->bits = to_float16((floats){x})[0]; }

#define FOR_TYPE(name, p) \
    _Generic(*(p), float: name##_float, bfloat16: name##_bfloat16, float16: name##_float16 IF_DOUBLE(name))
#define load(p) FOR_TYPE(load, p)(p, LANES)
#define load_some(p, count) FOR_TYPE(load, p)(p, count)
#define load_one(p) FOR_TYPE(read, p)(p)
#define store(p, x) FOR_TYPE(store, p)(p, x, LANES)
#define store_some(p, x, count) FOR_TYPE(store, p)(p, x, count)
#define store_one(p, x) FOR_TYPE(write, p)(p, x)
/* What a store through `p` and a load would leave of `x`. */
#define rounded_like(p, x) FOR_TYPE(rounded, p)(x)
