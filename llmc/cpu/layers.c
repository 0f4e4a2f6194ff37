// Every operation except attention and matmul: the embedding, the norms, RoPE, the activations, the
// loss and AdamW. backend.h has their formulas. All give the same bits on any number of threads.
#include "simd.h"

// ---------------------------------------------------------------------------------------------
// The embedding and the norms

void embedding_forward(floatX* out, bool add, const floatX* table, const int32_t* ids, Range owned,
                       int64_t n, int64_t channels) {
#pragma omp parallel for
    for (int64_t i = 0; i < n; i++) {
        int64_t row = ids[i] - owned.first;
        bool is_owned = row >= 0 && row < owned.count;
        for (int64_t c = 0; c < channels; c += LANES) {
            floatX* at = out + i * channels + c;
            vec value = is_owned ? load_x(table + row * channels + c, channels - c) : splat(0);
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
void embedding_backward(float* dtable, const floatX* dout, const int32_t* ids, Range owned,
                        int64_t n, int64_t channels) {
    enum { TOKENS = 16 * SUM_BLOCK };
    const Workspace workspace = workspace_alloc(channels * (int64_t)sizeof(double));
    for (int64_t at = 0; at < n; at += TOKENS) {
        int64_t order[TOKENS];  // the table's row x TOKENS + the token's index
        int count = 0;
        for (int64_t i = 0; i < min64(TOKENS, n - at); i++) {
            int64_t row = ids[at + i] - owned.first;
            if (row >= 0 && row < owned.count) {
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
            double* sum = memset(thread_workspace(workspace), 0, channels * sizeof(double));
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
    free(workspace.memory);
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
    double* totals = HOST_ALLOC(double, 2 * C);  // dgain, then dbias
    const Workspace workspace = workspace_alloc(2 * C * (int64_t)sizeof(float));
#pragma omp parallel for ordered schedule(static, 1)
    for (int64_t block = 0; block < shape->tokens; block += SUM_BLOCK) {
        float* partial = memset(thread_workspace(workspace), 0, 2 * C * sizeof(float));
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
    free(workspace.memory);
    free(totals);
}

// ---------------------------------------------------------------------------------------------
// RoPE and the activations

void rope_angles(float* angles, const int32_t* positions, const double* frequencies, double scale,
                 int64_t n, int head_size) {
    const int half = head_size / 2;
#pragma omp parallel for
    for (int64_t t = 0; t < n; t++) {
        for (int i = 0; i < half; i++) {
            const double angle = positions[t] * frequencies[i];
            angles[t * head_size + i] = (float)(scale * cos(angle));
            angles[t * head_size + half + i] = (float)(scale * sin(angle));
        }
    }
}

void rope(floatX* qkv, const float* angles, const AttentionShape* shape, bool backward) {
    const int heads = shape->heads + shape->kv_heads;
    const int head_size = shape->head_size;
    const int half = head_size / 2;
    const float sign = backward ? -1 : 1;
#pragma omp parallel for
    for (int64_t i = 0; i < shape->queries * heads; i++) {
        floatX* head = qkv + i / heads * qkv_width(shape) + i % heads * head_size;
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

void swiglu_forward(floatX* out, const floatX* gate_up, int64_t n, int64_t width) {
#pragma omp parallel for
    for (int64_t t = 0; t < n; t++) {
        const floatX* gate = gate_up + 2 * t * width;
        for (int64_t i = 0; i < width; i += LANES) {
            vec g = load_x(gate + i, width - i);
            vec up = load_x(gate + width + i, width - i);
            store_x(out + t * width + i, width - i, g * sigmoid(g) * up);
        }
    }
}

void swiglu_backward(floatX* gate_up, const floatX* dout, int64_t n, int64_t width) {
#pragma omp parallel for
    for (int64_t t = 0; t < n; t++) {
        floatX* gate = gate_up + 2 * t * width;
        for (int64_t i = 0; i < width; i += LANES) {
            vec g = load_x(gate + i, width - i);
            vec up = load_x(gate + width + i, width - i);
            vec s = sigmoid(g);
            vec d = load_x(dout + t * width + i, width - i);
            store_x(gate + i, width - i, d * up * (s + g * s * (1 - s)));
            store_x(gate + width + i, width - i, d * g * s);
        }
    }
}

// ---------------------------------------------------------------------------------------------
// The loss

// The logits [at, at + LANES) of a row, with -inf for those past `count`.
INLINE vec load_logits(const floatX* row, int64_t at, int64_t count) {
    vec x = load_x(row + at, clamp64(count - at, 0, LANES));
    for (int64_t lane = max64(count - at, 0); lane < LANES; lane++) {
        x[lane] = -INFINITY;
    }
    return x;
}

static float max_logit(const floatX* row, int64_t count) {
    vec lane_max = splat(-INFINITY);
    for (int64_t j = 0; j < count; j += LANES) {
        lane_max = vec_max(lane_max, load_logits(row, j, count));
    }
    float max = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) {
        max = fmaxf(max, lane_max[lane]);
    }
    return max;
}

static float log_sum_exp(const floatX* row, int64_t count, float max) {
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

static bool is_first_max(const floatX* row, int64_t id, float max) {
    if (x_to_float(row[id]) != max) {
        return false;
    }
    int64_t first = 0;
    while (x_to_float(row[first]) != max) {
        first++;
    }
    return first == id;
}

void logit_stats(LogitStats* stats, const floatX* logits, const int32_t* targets, Range owned,
                 int64_t n, int64_t width) {
#pragma omp parallel for
    for (int64_t i = 0; i < n; i++) {
        const floatX* row = logits + i * width;
        const float max = max_logit(row, owned.count);
        stats[i] = (LogitStats){log_sum_exp(row, owned.count, max), max};
        const int64_t target = targets[i] - owned.first;
        if (target >= 0 && target < owned.count) {
            stats[i].target_logit = x_to_float(row[target]);
            stats[i].target_is_max = is_first_max(row, target, max) ? 1 : 0;
        }
    }
}

// Combines the shards' statistics of token i into those of the whole vocabulary.
static LogitStats combine_shards(const LogitStats* stats, int shards, int64_t i, int64_t n) {
    LogitStats all = {.max = -INFINITY};
    float max_lse = -INFINITY;
    for (int shard = 0; shard < shards; shard++) {
        const LogitStats s = stats[shard * n + i];
        max_lse = fmaxf(max_lse, s.lse);
        all.target_logit += s.target_logit;
        if (s.max > all.max) {
            all.max = s.max;
            all.target_is_max = s.target_is_max;
        }
    }
    float sum = 0;
    for (int shard = 0; shard < shards; shard++) {
        sum += expf(stats[shard * n + i].lse - max_lse);
    }
    all.lse = max_lse + logf(sum);
    return all;
}

void cross_entropy_forward(float* losses, float* correct, const LogitStats* stats, int shards,
                           const int32_t* targets, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        const LogitStats s = combine_shards(stats, shards, i, n);
        losses[i] = targets[i] < 0 ? 0 : s.lse - s.target_logit;
        correct[i] = s.target_is_max;
    }
}

void cross_entropy_backward(floatX* logits, const LogitStats* stats, int shards,
                            const int32_t* targets, Range owned, float scale, int64_t n,
                            int64_t width) {
#pragma omp parallel for
    for (int64_t i = 0; i < n; i++) {
        floatX* row = logits + i * width;
        if (targets[i] < 0) {
            memset(row, 0, width * sizeof(floatX));
            continue;
        }
        const LogitStats s = combine_shards(stats, shards, i, n);
        for (int64_t j = 0; j < width; j += LANES) {
            vec p = vec_exp2((load_logits(row, j, owned.count) - s.lse) * LOG2E);
            store_x(row + j, width - j, p * scale);
        }
        int64_t target = targets[i] - owned.first;
        if (target >= 0 && target < owned.count) {
            // This is p - 1, without cancellation.
            row[target] = float_to_x(expm1f(s.target_logit - s.lse) * scale);
        }
    }
}

// ---------------------------------------------------------------------------------------------
// The optimizer

// The number of chunks is fixed, so the order of the sum does not depend on the number of threads.
static double sum_in_chunks(const float* x, int64_t count, bool square) {
    enum { CHUNKS = 64 };
    double sums[CHUNKS];
#pragma omp parallel for if (count > CHUNKS * SUM_BLOCK)
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int64_t end = count * (chunk + 1) / CHUNKS;
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = count * chunk / CHUNKS; i < end; i++) {
            sum += square ? (double)x[i] * x[i] : x[i];
        }
        sums[chunk] = sum;
    }
    double total = 0;
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        total += sums[chunk];
    }
    return total;
}

void add_sum(double* total, const float* x, int64_t count) {
    *total += sum_in_chunks(x, count, false);
}

void add_squares(double* total, const float* x, int64_t count) {
    *total += sum_in_chunks(x, count, true);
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
