// Cross entropy over a vocabulary that may be split among ranks. A block takes a token.
#include "kernels.cuh"

// A pack of a row's logits, with -inf in place of those from `count` on.
DEVICE Pack load_logits(const floatX* row, int at, int count) {
    const Pack x = load(row + at);
    return each([&](int i) { return at + i < count ? x[i] : -INFINITY; });
}

// Lanes that each hold log(sum) + max as (max, sum) all get that of their total.
DEVICE void pool_over_warp(float& max, float& sum) {
    const float top = warp_max(max);
    sum = warp_sum(sum * expf(max - finite_or_zero(top)));
    max = top;
}

// One pass over the row: each thread rescales its sum whenever its maximum rises.
__global__ void cross_entropy_forward_kernel(float* stats, const floatX* logits,
                                             const int32_t* targets, IdRange held, int64_t width) {
    const int64_t token = blockIdx.x;
    const floatX* row = logits + token * width;
    float max = -INFINITY;
    float sum = 0;
    for (int at = (int)threadIdx.x * PACK; at < held.count; at += (int)blockDim.x * PACK) {
        const Pack x = load_logits(row, at, (int)held.count);
        float top = max;
        UNROLLED for (int i = 0; i < PACK; i++) {
            top = fmaxf(top, x[i]);
        }
        sum *= expf(max - top);
        UNROLLED for (int i = 0; i < PACK; i++) {
            sum += expf(x[i] - top);
        }
        max = top;
    }

    __shared__ float warp_maxima[WARP];
    __shared__ float warp_sums[WARP];
    pool_over_warp(max, sum);
    if (lane_id() == 0) {
        warp_maxima[warp_id()] = max;
        warp_sums[warp_id()] = sum;
    }
    __syncthreads();
    const bool is_a_warp = lane_id() < (int)blockDim.x / WARP;
    max = is_a_warp ? warp_maxima[lane_id()] : -INFINITY;
    sum = is_a_warp ? warp_sums[lane_id()] : 0;
    pool_over_warp(max, sum);
    if (threadIdx.x == 0) {
        const int64_t target = targets[token] - held.first;
        stats[2 * token] = max + logf(sum);
        stats[2 * token + 1] = target >= 0 && target < held.count ? to_float(row[target]) : 0;
    }
}

__global__ void cross_entropy_backward_kernel(floatX* logits, float* losses, const float* stats,
                                              int parts, const int32_t* targets, IdRange held,
                                              float scale, int64_t width) {
    const int64_t token = blockIdx.x;
    const int64_t n = gridDim.x;
    float max = -INFINITY;
    for (int part = 0; part < parts; part++) {
        max = fmaxf(max, stats[2 * (part * n + token)]);
    }
    float sum = 0;
    float target_logit = 0;
    for (int part = 0; part < parts; part++) {
        sum += expf(stats[2 * (part * n + token)] - max);
        target_logit += stats[2 * (part * n + token) + 1];
    }
    const float lse = max + logf(sum);
    const bool counts = targets[token] >= 0;
    if (threadIdx.x == 0) {
        losses[token] = counts ? lse - target_logit : 0;
    }

    floatX* row = logits + token * width;
    const int count = counts ? (int)held.count : 0;
    const int64_t held_target = targets[token] - held.first;
    const int target = held_target < count ? (int)held_target : -1;
    const float at_target = expm1f(target_logit - lse);  // softmax - 1, with all its digits
    for (int at = (int)threadIdx.x * PACK; at < width; at += (int)blockDim.x * PACK) {
        const Pack x = load_logits(row, at, count);
        store(row + at, each([&](int i) {
                  return scale * (at + i == target ? at_target : expf(x[i] - lse));
              }));
    }
}

static int threads_for(int64_t width) {
    return (int)min64(round_up(width / PACK, WARP), 512);
}

void cross_entropy_forward(float* stats, const floatX* logits, const int32_t* targets, IdRange held,
                           int64_t n, int64_t width) {
    LAUNCH_SHARED(cross_entropy_forward_kernel, n, threads_for(width), 0, stats, logits, targets,
                  held, width);
}

void cross_entropy_backward(floatX* logits, float* losses, const float* stats, int parts,
                            const int32_t* targets, IdRange held, float scale, int64_t n,
                            int64_t width) {
    LAUNCH_SHARED(cross_entropy_backward_kernel, n, threads_for(width), 0, logits, losses, stats,
                  parts, targets, held, scale, width);
}
