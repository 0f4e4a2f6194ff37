// Replaces <immintrin.h>, so that the AVX-512 code runs on a processor without AVX-512. The
// compiler splits the 16-lane vectors, and this file emulates the intrinsics that the code calls,
// by the pseudocode in Intel's Intrinsics Guide. This tests the logic, not the speed.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256bh __attribute__((vector_size(32)));
typedef uint32_t model_bits __attribute__((vector_size(64)));

static inline __m512 _mm512_max_ps(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++) {
        b[i] = a[i] > b[i] ? a[i] : b[i];
    }
    return b;
}

enum { _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_NO_EXC = 8 };

// Only rounding to the nearest integer is modelled.
static inline __m512 _mm512_reduce_ps(__m512 x, int mode __attribute__((unused))) {
    for (int i = 0; i < 16; i++) {
        x[i] = isinf(x[i]) ? 0 : x[i] - rintf(x[i]);
    }
    return x;
}

static inline __m512 _mm512_scalef_ps(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++) {
        a[i] *= exp2f(floorf(b[i]));
    }
    return a;
}

// Each lane adds the product of the upper halves, and then that of the lower halves.
static inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    sum += (__m512)((model_bits)a & 0xffff0000) * (__m512)((model_bits)b & 0xffff0000);
    return sum + (__m512)((model_bits)a << 16) * (__m512)((model_bits)b << 16);
}

static inline __m256bh _mm512_cvtneps_pbh(__m512 x) {
    const model_bits bits = (model_bits)x;
    __m256bh result;
    for (int i = 0; i < 16; i++) {
        uint32_t rounded = bits[i] + 0x7fff + ((bits[i] >> 16) & 1);
        result[i] = (uint16_t)((isnan(x[i]) ? bits[i] | 0x400000 : rounded) >> 16);
    }
    return result;
}
