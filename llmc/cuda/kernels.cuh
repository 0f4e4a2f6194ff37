// What the kernels share: 16-byte loads and stores, sums over a warp, and the launch.
#pragma once

#include <cuda_bf16.h>
#include <math.h>

#include "gpu.h"

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int THREADS = 256;  // in a block, unless a kernel says otherwise
constexpr int WARPS = THREADS / WARP;
constexpr int PACK = 16 / sizeof(floatX);

DEVICE int lane_id() {
    return (int)(threadIdx.x % WARP);
}

DEVICE int warp_id() {
    return (int)(threadIdx.x / WARP);
}

DEVICE int64_t thread_in_grid() {
    return (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
}

// ---------------------------------------------------------------------------------------------
// Memory holds floatX or float, and registers hold float.

template <int N>
struct Floats {
    float x[N];
    DEVICE float& operator[](int i) {
        return x[i];
    }
    DEVICE float operator[](int i) const {
        return x[i];
    }
};
using Pack = Floats<PACK>;

// N words that move as one.
template <int N>
struct alignas(4 * N) Words {
    uint32_t x[N];
};

DEVICE float to_float(float x) {
    return x;
}

DEVICE float to_float(bf16 x) {
    return __uint_as_float((uint32_t)x.bits << 16);
}

DEVICE uint32_t two_bf16(float low, float high) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (uint32_t)pair.y << 16;
}

template <int N = PACK, class T>
DEVICE Floats<N> load(const T* at) {
    const auto words = *reinterpret_cast<const Words<N * sizeof(T) / 4>*>(at);
    Floats<N> v;
    UNROLLED for (int i = 0; i < N; i++) {
        if constexpr (sizeof(T) == 4) {
            v[i] = __uint_as_float(words.x[i]);
        } else {
            v[i] = __uint_as_float(i % 2 ? words.x[i / 2] & 0xffff0000 : words.x[i / 2] << 16);
        }
    }
    return v;
}

template <int N, class T>
DEVICE void store(T* at, const Floats<N>& v) {
    constexpr int WORDS = N * sizeof(T) / 4;
    Words<WORDS> words;
    UNROLLED for (int i = 0; i < WORDS; i++) {
        if constexpr (sizeof(T) == 4) {
            words.x[i] = __float_as_uint(v[i]);
        } else {
            words.x[i] = two_bf16(v[2 * i], v[2 * i + 1]);
        }
    }
    *reinterpret_cast<Words<WORDS>*>(at) = words;
}

// {f(0), ..., f(N - 1)}
template <int N = PACK, class F>
DEVICE Floats<N> each(F f) {
    Floats<N> v;
    UNROLLED for (int i = 0; i < N; i++) {
        v[i] = f(i);
    }
    return v;
}

// ---------------------------------------------------------------------------------------------
// Each of a group of `lanes` neighbours gets the result. The whole warp must call these.

template <class T>
DEVICE T warp_sum(T x, int lanes = WARP) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

DEVICE float warp_max(float x, int lanes = WARP) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

// What to subtract from scores before exp: their maximum, unless there are none and it is -inf.
DEVICE float finite_or_zero(float maximum) {
    return maximum == -INFINITY ? 0 : maximum;
}

// ---------------------------------------------------------------------------------------------

#define LAUNCH_SHARED(kernel, grid, threads, shared_bytes, ...)                   \
    do {                                                                          \
        (kernel)<<<(grid), (threads), (shared_bytes), gpu.stream>>>(__VA_ARGS__); \
        CUDA(cudaGetLastError());                                                 \
    } while (0)
#define LAUNCH(kernel, grid, ...) LAUNCH_SHARED(kernel, grid, THREADS, 0, __VA_ARGS__)

// Tokens always go in a grid's x, since y and z end at 65,535.
static inline unsigned blocks_for(int64_t threads) {
    return (unsigned)ceil_div(threads, THREADS);
}
