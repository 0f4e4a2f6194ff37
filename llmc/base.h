// Types and one-line helpers that every other file uses.
#pragma once

#include <assert.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define VERSION "0.1.0"
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

// The upper half of a float. It is a struct so that no arithmetic happens on it by accident.
typedef struct {
    uint16_t bits;
} bf16;

static inline float bf16_to_float(bf16 x) {
    uint32_t bits = (uint32_t)x.bits << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Rounds to nearest, ties to even. A NaN stays one.
static inline bf16 float_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t rounded = value != value ? 0x7fc00000 : bits + 0x7fff + ((bits >> 16) & 1);
    bf16 x = {(uint16_t)(rounded >> 16)};
    return x;
}

typedef enum { DTYPE_BF16, DTYPE_F32, DTYPE_F64 } DType;

// floatX is the type of weights and activations, chosen at build time.
#ifdef PRECISION_BF16
typedef bf16 floatX;
#define X_IS_BF16 true
#define PRECISION_NAME "bf16"
#define x_to_float bf16_to_float
#define float_to_x float_to_bf16
#else
typedef float floatX;
#define X_IS_BF16 false
#define PRECISION_NAME "fp32"
#define x_to_float(x) (x)
#define float_to_x(x) ((float)(x))
#endif
#define DTYPE_X (X_IS_BF16 ? DTYPE_BF16 : DTYPE_F32)

static inline int64_t dtype_bytes(DType type) {
    return type == DTYPE_BF16 ? 2 : type == DTYPE_F32 ? 4 : 8;
}

static inline int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t clamp64(int64_t x, int64_t low, int64_t high) {
    return min64(max64(x, low), high);
}

static inline int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int64_t round_up(int64_t a, int64_t multiple) {
    return ceil_div(a, multiple) * multiple;
}

// Mixes a value into a hash (SplitMix64's finalizer). It is also our only random generator:
// hash64(key, i) is draw number i, so any rank can make any draw without sharing state.
static inline uint64_t hash64(uint64_t hash, uint64_t value) {
    uint64_t x = hash + (value + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

static inline uint64_t hash_bytes(uint64_t hash, const void* data, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char*)data + i, min64(8, bytes - i));
        hash = hash64(hash, word);
    }
    return hash;
}

static inline double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
