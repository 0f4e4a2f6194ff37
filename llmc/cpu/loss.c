// Cross entropy over a vocabulary that may be split among ranks.
#include "cpu.h"
#include "simd.h"

// The logits [at, at + LANES) of a row, with -inf in place of those past `count`.
INLINE vec load_logits(const floatX* row, int64_t at, int64_t count) {
    vec x = load_x(row + at, clamp64(count - at, 0, LANES));
    for (int64_t lane = max64(count - at, 0); lane < LANES; lane++) {
        x[lane] = -INFINITY;
    }
    return x;
}

static float log_sum_exp(const floatX* row, int64_t count) {
    vec top = splat(-INFINITY);
    for (int64_t j = 0; j < count; j += LANES) {
        top = vec_max(top, load_logits(row, j, count));
    }
    float max = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) {
        max = fmaxf(max, top[lane]);
    }
    double total = 0;
    for (int64_t block = 0; block < count; block += SUM_BLOCK * LANES) {
        vec sum = splat(0);
        for (int64_t j = block; j < min64(block + SUM_BLOCK * LANES, count); j += LANES) {
            sum += vec_exp2((load_logits(row, j, count) - max) * LOG2E);
        }
        for (int lane = 0; lane < LANES; lane++) {
            total += sum[lane];
        }
    }
    return (float)(max + log(total));
}

void cross_entropy_forward(float* stats, const floatX* logits, const int32_t* targets, IdRange held,
                           int64_t n, int64_t width) {
#pragma omp parallel for
    for (int64_t i = 0; i < n; i++) {
        const floatX* row = logits + i * width;
        int64_t target = targets[i] - held.first;
        stats[2 * i] = log_sum_exp(row, held.count);
        stats[2 * i + 1] = target >= 0 && target < held.count ? x_to_float(row[target]) : 0;
    }
}

void cross_entropy_backward(floatX* logits, float* losses, const float* stats, int parts,
                            const int32_t* targets, IdRange held, float scale, int64_t n,
                            int64_t width) {
#pragma omp parallel for
    for (int64_t i = 0; i < n; i++) {
        floatX* row = logits + i * width;
        if (targets[i] < 0) {
            losses[i] = 0;
            memset(row, 0, width * sizeof(floatX));
            continue;
        }
        float max = -INFINITY;
        for (int part = 0; part < parts; part++) {
            max = fmaxf(max, stats[2 * (part * n + i)]);
        }
        float sum = 0;
        float target_logit = 0;
        for (int part = 0; part < parts; part++) {
            sum += expf(stats[2 * (part * n + i)] - max);
            target_logit += stats[2 * (part * n + i) + 1];
        }
        float lse = max + logf(sum);
        losses[i] = lse - target_logit;

        for (int64_t j = 0; j < width; j += LANES) {
            vec p = vec_exp2((load_logits(row, j, held.count) - lse) * LOG2E);
            store_x(row + j, width - j, p * scale);
        }
        int64_t target = targets[i] - held.first;
        if (target >= 0 && target < held.count) {
            row[target] = float_to_x(expm1f(-losses[i]) * scale);
        }
    }
}
