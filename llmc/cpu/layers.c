// The layers that work a token at a time: embedding, norm, RoPE and the MLP's activations.
#include "cpu.h"
#include "llmc/system/job.h"
#include "simd.h"

void embedding_forward(floatX* out, bool add, const floatX* table, const int32_t* ids, IdRange held,
                       int64_t n, int64_t channels) {
#pragma omp parallel for
    for (int64_t i = 0; i < n; i++) {
        int64_t row = ids[i] - held.first;
        bool is_held = row >= 0 && row < held.count;
        for (int64_t c = 0; c < channels; c += LANES) {
            floatX* at = out + i * channels + c;
            vec value = is_held ? load_x(table + row * channels + c, channels - c) : splat(0);
            store_x(at, channels - c, add ? value + load_x(at, channels - c) : value);
        }
    }
}

static int compare_int64(const void* a, const void* b) {
    int64_t x = *(const int64_t*)a;
    int64_t y = *(const int64_t*)b;
    return (x > y) - (x < y);
}

// Sorts each block of tokens by id, so that one thread sums all of an id's tokens, in order.
void embedding_backward(float* dtable, const floatX* dout, const int32_t* ids, IdRange held,
                        int64_t n, int64_t channels) {
    enum { TOKENS = 16 * SUM_BLOCK };
    for (int64_t at = 0; at < n; at += TOKENS) {
        int64_t order[TOKENS];  // row x TOKENS + token
        int count = 0;
        for (int64_t i = 0; i < min64(TOKENS, n - at); i++) {
            int64_t row = ids[at + i] - held.first;
            if (row >= 0 && row < held.count) {
                order[count++] = row * TOKENS + i;
            }
        }
        qsort(order, count, sizeof order[0], compare_int64);
#pragma omp parallel for schedule(dynamic, 64)
        for (int first = 0; first < count; first++) {
            int64_t row = order[first] / TOKENS;
            if (first > 0 && order[first - 1] / TOKENS == row) {
                continue;
            }
            double* sum = memset(thread_scratch(), 0, channels * sizeof(double));
            for (int i = first; i < count && order[i] / TOKENS == row; i++) {
                const floatX* d = dout + (at + order[i] % TOKENS) * channels;
                for (int64_t c = 0; c < channels; c++) {
                    sum[c] += x_to_float(d[c]);
                }
            }
            for (int64_t c = 0; c < channels; c++) {
                dtable[row * channels + c] += (float)sum[c];
            }
        }
    }
}

void residual_norm_forward(floatX* out, floatX* sum, float* stats, const floatX* residual,
                           const floatX* branch, const floatX* gain, const floatX* bias,
                           const NormShape* shape) {
    const int64_t C = shape->channels;
#pragma omp parallel for
    for (int64_t i = 0; i < shape->tokens; i++) {
        floatX* x = sum + i * C;
        for (int64_t c = 0; c < C; c += LANES) {
            vec skip = residual ? load_x(residual + i * C + c, C - c) : splat(0);
            store_x(x + c, C - c, skip + load_x(branch + i * C + c, C - c));
        }
        float total = 0;
#pragma omp simd reduction(+ : total)
        for (int64_t c = 0; c < C; c++) {
            total += x_to_float(x[c]);
        }
        float mean = shape->center ? total / (float)C : 0;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t c = 0; c < C; c++) {
            float centered = x_to_float(x[c]) - mean;
            squares += centered * centered;
        }
        float rstd = 1 / sqrtf(squares / (float)C + shape->eps);
        for (int64_t c = 0; c < C; c += LANES) {
            vec y = (load_x(x + c, C - c) - mean) * rstd * load_x(gain + c, C - c);
            store_x(out + i * C + c, C - c, bias ? y + load_x(bias + c, C - c) : y);
        }
        stats[2 * i] = mean;
        stats[2 * i + 1] = rstd;
    }
}

// With z the normalized input and dz = dout gain:  dsum = rstd (dz - mean(dz) - z mean(dz z)).
// RMSNorm has no mean(dz) term.
void residual_norm_backward(floatX* dsum, float* dgain, float* dbias, const floatX* dout,
                            const floatX* sum, const float* stats, const floatX* gain,
                            const NormShape* shape) {
    const int64_t C = shape->channels;
    double* totals = host_alloc(2 * C * (int64_t)sizeof(double));  // dgain, then dbias
#pragma omp parallel for ordered schedule(static, 1)
    for (int64_t block = 0; block < shape->tokens; block += SUM_BLOCK) {
        float* partial = memset(thread_scratch(), 0, 2 * C * sizeof(float));
        for (int64_t i = block; i < min64(block + SUM_BLOCK, shape->tokens); i++) {
            const floatX* x = sum + i * C;
            const floatX* dy = dout + i * C;
            float mean = stats[2 * i];
            float rstd = stats[2 * i + 1];
            float dz_sum = 0;
            float dz_z_sum = 0;
#pragma omp simd reduction(+ : dz_sum, dz_z_sum)
            for (int64_t c = 0; c < C; c++) {
                float z = (x_to_float(x[c]) - mean) * rstd;
                float dz = x_to_float(dy[c]) * x_to_float(gain[c]);
                dz_sum += dz;
                dz_z_sum += dz * z;
                partial[c] += x_to_float(dy[c]) * z;
                partial[C + c] += x_to_float(dy[c]);
            }
            float dz_mean = shape->center ? dz_sum / (float)C : 0;
            float dz_z_mean = dz_z_sum / (float)C;
            for (int64_t c = 0; c < C; c += LANES) {
                vec z = (load_x(x + c, C - c) - mean) * rstd;
                vec dz = load_x(dy + c, C - c) * load_x(gain + c, C - c);
                floatX* dx = dsum + i * C + c;
                store_x(dx, C - c, load_x(dx, C - c) + (dz - dz_mean - z * dz_z_mean) * rstd);
            }
        }
#pragma omp ordered
        for (int64_t c = 0; c < 2 * C; c++) {
            totals[c] += partial[c];
        }
    }
    for (int64_t c = 0; c < C; c++) {
        dgain[c] += (float)totals[c];
        if (dbias) {
            dbias[c] += (float)totals[C + c];
        }
    }
    free(totals);
}

void rope(floatX* x, const float* angles, int64_t n, int heads, int head_size, bool backward) {
    const int half = head_size / 2;
    const float sign = backward ? -1 : 1;
#pragma omp parallel for
    for (int64_t i = 0; i < n * heads; i++) {
        floatX* head = x + i * head_size;
        const float* cosine = angles + i / heads * head_size;
        const float* sine = cosine + half;
#pragma omp simd
        for (int d = 0; d < half; d++) {
            float a = x_to_float(head[d]);
            float b = x_to_float(head[half + d]);
            head[d] = float_to_x(a * cosine[d] - sign * b * sine[d]);
            head[half + d] = float_to_x(b * cosine[d] + sign * a * sine[d]);
        }
    }
}

INLINE vec sigmoid(vec x) {
    return 1 / (1 + vec_exp2(-vec_max(splat(-126), x * LOG2E)));
}

// 0.5 (1 + tanh(u)) = sigmoid(2 u), so gelu(x) = x sigmoid(GELU_1 x + GELU_3 x^3).
#define GELU_1 1.59576912160573071F  // 2 sqrt(2 / pi)
#define GELU_3 (GELU_1 * 0.044715F)

void gelu_forward(floatX* out, const floatX* up, int64_t count) {
#pragma omp parallel for
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_x(up + i, count - i);
        store_x(out + i, count - i, x * sigmoid(x * (GELU_1 + GELU_3 * x * x)));
    }
}

void gelu_backward(floatX* dout, const floatX* up, int64_t count) {
#pragma omp parallel for
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_x(up + i, count - i);
        vec s = sigmoid(x * (GELU_1 + GELU_3 * x * x));
        vec slope = s + x * s * (1 - s) * (GELU_1 + 3 * GELU_3 * x * x);
        store_x(dout + i, count - i, load_x(dout + i, count - i) * slope);
    }
}

void swiglu_forward(floatX* out, const floatX* gate, const floatX* up, int64_t count) {
#pragma omp parallel for
    for (int64_t i = 0; i < count; i += LANES) {
        vec g = load_x(gate + i, count - i);
        store_x(out + i, count - i, g * sigmoid(g) * load_x(up + i, count - i));
    }
}

void swiglu_backward(floatX* dout, floatX* dgate, const floatX* gate, const floatX* up,
                     int64_t count) {
#pragma omp parallel for
    for (int64_t i = 0; i < count; i += LANES) {
        vec g = load_x(gate + i, count - i);
        vec s = sigmoid(g);
        vec d = load_x(dout + i, count - i);
        store_x(dgate + i, count - i, d * load_x(up + i, count - i) * (s + g * s * (1 - s)));
        store_x(dout + i, count - i, d * g * s);
    }
}
