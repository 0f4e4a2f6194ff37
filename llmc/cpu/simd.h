// Vectors of floats, as wide as the processor's, in the vector extension that GCC and Clang share.
// Only the width, max and the bf16 dot product differ between instruction sets.
#pragma once

#include <math.h>

#include "llmc/base.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define SIMD_NAME "AVX-512"
#define NATIVE_MAX _mm512_max_ps
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define SIMD_NAME "AVX2"
#define NATIVE_MAX _mm256_max_ps
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define SIMD_NAME "NEON"
#define NATIVE_MAX vmaxq_f32
#else
#define LANES 4
#define SIMD_NAME "128-bit vectors"
#endif

#define INLINE static inline __attribute__((always_inline))
#define LOG2E 1.44269504088896341F
#define LN2 0.693147180559945309F

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t vec_int __attribute__((vector_size(4 * LANES)));
typedef uint32_t vec_bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t vec_half __attribute__((vector_size(2 * LANES)));

INLINE vec splat(float x) {
    return x - (vec){0};
}

INLINE vec load(const void* src) {
    vec x;
    memcpy(&x, src, sizeof x);
    return x;
}

INLINE void store(void* dst, vec x) {
    memcpy(dst, &x, sizeof x);
}

// mask ? a : b, where the mask comes from comparing vectors.
INLINE vec blend(vec_int mask, vec a, vec b) {
    return (vec)((mask & (vec_int)a) | (~mask & (vec_int)b));
}

// A NaN in b comes through.
INLINE vec vec_max(vec a, vec b) {
#ifdef NATIVE_MAX
    return NATIVE_MAX(a, b);
#else
    return blend(a > b, a, b);
#endif
}

// 2^x for x <= 127, within 2e-7. It is exactly 1 at 0, and exactly 0 from -127 down to -inf.
INLINE vec vec_exp2(vec x) {
    // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
    const float shift = 0x1.8p23F + 127;
    x = vec_max(splat(-127), x);
    vec shifted = x + shift;
    vec f = x - (shifted - shift);  // in [-0.5, 0.5], where a minimax polynomial takes over
    vec p = f * 0.0013264736F + 0.00967151585F;
    p = p * f + 0.0555073375F;
    p = p * f + 0.24022242F;
    p = p * f + 0.693146978F;
    p = p * f + 1.0F;
    return p * (vec)((vec_bits)shifted << 23);
}

// Loads min(count, LANES) elements, and fills the other lanes with 0.
INLINE vec load_x(const floatX* src, int64_t count) {
    floatX padded[LANES];
    if (count < LANES) {
        memset(padded, 0, sizeof padded);
        src = memcpy(padded, src, count * sizeof(floatX));
    }
#ifdef PRECISION_BF16
    vec_half half;
    memcpy(&half, src, sizeof half);
    return (vec)(__builtin_convertvector(half, vec_bits) << 16);
#else
    return load(src);
#endif
}

// Stores min(count, LANES) elements.
INLINE void store_x(floatX* dst, int64_t count, vec x) {
#ifdef PRECISION_BF16
    vec_bits bits = (vec_bits)x;
    vec rounded = (vec)(bits + 0x7fff + ((bits >> 16) & 1));  // as float_to_bf16 rounds
    vec_int is_nan = (bits & 0x7fffffff) > 0x7f800000;
    bits = (vec_bits)blend(is_nan, splat(NAN), rounded);
    vec_half value = __builtin_convertvector(bits >> 16, vec_half);
#else
    vec value = x;
#endif
    if (count >= LANES) {
        memcpy(dst, &value, sizeof value);
    } else {
        memcpy(dst, &value, count * sizeof(floatX));
    }
}
