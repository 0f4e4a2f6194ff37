// The sums behind the loss and the gradient norm, and AdamW.
#include <math.h>

#include "cpu.h"

// A fixed number of parts, added in order, gives the same bits on any number of threads.
static double sum_in_parts(const float* x, int64_t count, bool square) {
    enum { PARTS = 64 };
    double parts[PARTS];
#pragma omp parallel for if (count > PARTS * SUM_BLOCK)
    for (int part = 0; part < PARTS; part++) {
        const int64_t end = count * (part + 1) / PARTS;
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = count * part / PARTS; i < end; i++) {
            sum += square ? (double)x[i] * x[i] : x[i];
        }
        parts[part] = sum;
    }
    double total = 0;
    for (int part = 0; part < PARTS; part++) {
        total += parts[part];
    }
    return total;
}

void add_sum(double* total, const float* x, int64_t count) {
    *total += sum_in_parts(x, count, false);
}

void add_squares(double* total, const float* x, int64_t count) {
    *total += sum_in_parts(x, count, true);
}

void adamw(floatX* weight, float* master, float* m, float* v, const float* grad,
           const double* grad_squares, int64_t count, const AdamW* settings) {
    const AdamW s = *settings;
    double norm = sqrt(*grad_squares);
    float scale = s.clip > 0 && norm > s.clip ? (float)(s.clip / norm) : 1;
#pragma omp parallel for simd schedule(simd : static)
    for (int64_t i = 0; i < count; i++) {
        float g = grad[i] * scale;
        m[i] += (1 - s.beta1) * (g - m[i]);
        v[i] += (1 - s.beta2) * (g * g - v[i]);
        float direction = m[i] / s.correction1 / (sqrtf(v[i] / s.correction2) + s.eps);
        float value = master[i] - s.lr * (direction + s.weight_decay * master[i]);
        master[i] = value;
        weight[i] = float_to_x(value);
    }
}
