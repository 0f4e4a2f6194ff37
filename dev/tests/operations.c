// Checks every operation of backend.h except attention against float64, at sizes that leave partly
// filled tiles and vectors.
#include "tensors.h"

static double gelu(double x) {
    return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static double silu(double x) {
    return x / (1 + exp(-x));
}

static double derivative(double (*f)(double), double x) {
    return (f(x + 1e-5) - f(x - 1e-5)) / 2e-5;
}

static void check_matmul(int64_t n, int64_t rows, int64_t cols, bool has_bias) {
    Tensor x = random_tensor(X, n * cols, 1);
    Tensor weight = random_tensor(X, rows * cols, 1);
    Tensor bias = random_tensor(X, rows, has_bias);
    Tensor out = random_tensor(X, n * rows, NAN);
    Tensor dout = random_tensor(X, n * rows, 1);
    Tensor dx = random_tensor(X, n * cols, NAN);
    Tensor dweight = random_tensor(F32, rows * cols, 1);
    Tensor dbias = random_tensor(F32, rows, 1);
    memset(dx.ref, 0, 8 * dx.count);
    for (int64_t i = 0; i < n * rows; i++) {
        const int64_t t = i / rows;
        const int64_t r = i % rows;
        out.ref[i] = bias.ref[r];
        dbias.ref[r] += has_bias ? dout.ref[i] : 0;
        for (int64_t c = 0; c < cols; c++) {
            out.ref[i] += x.ref[t * cols + c] * weight.ref[r * cols + c];
            dx.ref[t * cols + c] += dout.ref[i] * weight.ref[r * cols + c];
            dweight.ref[r * cols + c] += dout.ref[i] * x.ref[t * cols + c];
        }
    }
    matmul_forward(out.device, x.device, weight.device, has_bias ? bias.device : NULL, n, rows,
                   cols);
    matmul_backward(dx.device, dweight.device, has_bias ? dbias.device : NULL, dout.device,
                    x.device, weight.device, n, rows, cols);
    expect_close("matmul", out, X_TOLERANCE);
    expect_close("matmul dx", dx, X_TOLERANCE);
    // Tensor cores truncate their sum after every 16 terms, where fp32 arithmetic would round it.
    const double truncation =
        device_info().is_gpu && X_IS_BF16 ? (double)ceil_div(n, 16) * 0x1p-24 : 0;
    expect_close("matmul dweight", dweight, fmax(2 * F32_TOLERANCE, truncation));
    expect_close("matmul dbias", dbias, F32_TOLERANCE);
    free_tensors();
}

static void check_norm(int64_t n, int64_t C, bool center) {
    const NormShape shape = {n, C, center, 1e-3F};
    Tensor residual = random_tensor(X, n * C, center);
    Tensor branch = random_tensor(X, n * C, 1);
    Tensor gain = random_tensor(X, C, 1);
    Tensor bias = random_tensor(X, C, center);
    Tensor sum = random_tensor(X, n * C, NAN);
    Tensor out = random_tensor(X, n * C, NAN);
    Tensor stats = random_tensor(F32, 2 * n, NAN);
    Tensor dout = random_tensor(X, n * C, 1);
    Tensor dsum = random_tensor(X, n * C, 1);
    Tensor dgain = random_tensor(F32, C, 1);
    Tensor dbias = random_tensor(F32, C, 1);
    for (int64_t at = 0; at < n * C; at += C) {
        double mean = 0;
        double variance = 0;
        for (int64_t i = at; i < at + C; i++) {
            sum.ref[i] = x_to_float(float_to_x((float)(residual.ref[i] + branch.ref[i])));
            mean += center ? sum.ref[i] / (double)C : 0;
        }
        for (int64_t i = at; i < at + C; i++) {
            variance += pow(sum.ref[i] - mean, 2) / (double)C;
        }
        const double rstd = 1 / sqrt(variance + shape.eps);
        for (int64_t c = 0; c < C; c++) {
            const double z = (sum.ref[at + c] - mean) * rstd;
            const double dy = dout.ref[at + c];
            out.ref[at + c] = z * gain.ref[c] + bias.ref[c];
            dgain.ref[c] += dy * z;
            dbias.ref[c] += center ? dy : 0;
            for (int64_t j = 0; j < C; j++) {  // row c of the Jacobian
                double jacobian =
                    (c == j) - (center + z * (sum.ref[at + j] - mean) * rstd) / (double)C;
                dsum.ref[at + j] += dy * gain.ref[c] * rstd * jacobian;
            }
        }
    }
    residual_norm_forward(out.device, sum.device, stats.device, center ? residual.device : NULL,
                          branch.device, gain.device, center ? bias.device : NULL, &shape);
    residual_norm_backward(dsum.device, dgain.device, center ? dbias.device : NULL, dout.device,
                           sum.device, stats.device, gain.device, &shape);
    expect_close("residual", sum, 0);
    expect_close("norm", out, X_TOLERANCE);
    expect_close("norm dsum", dsum, X_TOLERANCE);
    expect_close("norm dgain", dgain, F32_TOLERANCE);
    expect_close("norm dbias", dbias, F32_TOLERANCE);
    free_tensors();
}

static void check_gelu(int64_t count, double scale) {
    Tensor up = random_tensor(X, count, scale);
    Tensor out = random_tensor(X, count, NAN);
    Tensor dout = random_tensor(X, count, 1);
    for (int64_t i = 0; i < count; i++) {
        out.ref[i] = gelu(up.ref[i]);
        dout.ref[i] *= derivative(gelu, up.ref[i]);
    }
    gelu_forward(out.device, up.device, count);
    gelu_backward(dout.device, up.device, count);
    expect_close("gelu", out, X_TOLERANCE);
    expect_close("gelu dup", dout, X_TOLERANCE);
    free_tensors();
}

static void check_swiglu(int64_t n, int64_t width, double scale) {
    Tensor gate_up = random_tensor(X, 2 * n * width, scale);
    Tensor out = random_tensor(X, n * width, NAN);
    Tensor dout = random_tensor(X, n * width, 1);
    for (int64_t i = 0; i < n * width; i++) {
        double* pair = gate_up.ref + i + i / width * width;
        const double gate = pair[0];
        const double up = pair[width];
        out.ref[i] = silu(gate) * up;
        pair[0] = dout.ref[i] * up * derivative(silu, gate);
        pair[width] = dout.ref[i] * silu(gate);
    }
    swiglu_forward(out.device, gate_up.device, n, width);
    swiglu_backward(gate_up.device, dout.device, n, width);
    expect_close("swiglu", out, X_TOLERANCE);
    expect_columns_close("swiglu dgate", gate_up, 2 * width, (Range){0, width}, X_TOLERANCE);
    expect_columns_close("swiglu dup", gate_up, 2 * width, (Range){width, width}, X_TOLERANCE);
    free_tensors();
}

static void check_rope(int64_t n, int heads, int size, bool backward) {
    const AttentionShape shape = {n, heads, 1, size, heads, 0};
    const int64_t width = qkv_width(&shape);
    Tensor x = random_tensor(X, n * width, 1);
    Tensor angles = random_tensor(F32, n * size, 1);
    for (int64_t i = 0; i < x.count; i++) {
        if (i % size < size / 2 && i % width < width - size) {  // the last head is V
            const double* angle = angles.ref + i / width * size + i % size;
            const double sine = backward ? -angle[size / 2] : angle[size / 2];
            const double a = x.ref[i];
            x.ref[i] = a * angle[0] - x.ref[i + size / 2] * sine;
            x.ref[i + size / 2] = x.ref[i + size / 2] * angle[0] + a * sine;
        }
    }
    rope(x.device, angles.device, &shape, backward);
    expect_close("rope", x, X_TOLERANCE);
    free_tensors();
}

// Every cosine and sine must be right to 1e-7, also at positions where an fp32 angle is not.
static void check_rope_angles(int head_size, double theta, double scale) {
    enum { N = 70 };
    const int32_t chosen[] = {0, 1, 2049, 1 << 20, (1 << 24) - 1, 1 << 24};
    const int pairs = head_size / 2;
    Tensor positions = random_tensor(I32, N, 0);
    Tensor angles = random_tensor(F32, N * head_size, NAN);
    double frequencies[MAX_HEAD_SIZE / 2];
    for (int i = 0; i < pairs; i++) {
        frequencies[i] = pow(theta, -(double)i / pairs);
    }
    for (int t = 0; t < N; t++) {
        positions.ref[t] = t < COUNT(chosen) ? chosen[t] : (double)random_below(1 << 24);
        for (int i = 0; i < pairs; i++) {
            angles.ref[t * head_size + i] = scale * cos(positions.ref[t] * frequencies[i]);
            angles.ref[t * head_size + pairs + i] = scale * sin(positions.ref[t] * frequencies[i]);
        }
    }
    upload(&positions);
    double* device_frequencies = random_tensor(F32, 2 * pairs, 0).device;
    device_upload(device_frequencies, frequencies, 8 * pairs);
    rope_angles(angles.device, positions.device, device_frequencies, scale, N, head_size);

    float got[N * MAX_HEAD_SIZE];
    device_download(got, angles.device, tensor_bytes(&angles));
    for (int t = 0; t < N; t++) {
        int wrong = 0;
        for (int i = t * head_size; i < (t + 1) * head_size; i++) {
            wrong += !(fabs(got[i] - angles.ref[i]) < 1e-7);
        }
        EXPECT(wrong == 0, "rope_angles has %d wrong values at position %.0f", wrong,
               positions.ref[t]);
    }
    free_tensors();
}

static Tensor random_ids(int64_t n, int64_t low, int64_t end) {
    Tensor ids = random_tensor(I32, n, 0);
    for (int64_t i = 0; i < n; i++) {
        ids.ref[i] = (double)(low + random_below(end - low));
    }
    upload(&ids);
    return ids;
}

static void check_embedding(int64_t n, int64_t C, bool add) {
    const Range owned = {3, 5};
    Tensor ids = random_ids(n, 0, 10);
    Tensor table = random_tensor(X, owned.count * C, 1);
    Tensor out = random_tensor(X, n * C, add ? 1 : NAN);
    Tensor dout = random_tensor(X, n * C, 1);
    Tensor dtable = random_tensor(F32, owned.count * C, 1);
    for (int64_t i = 0; i < n * C; i++) {
        const int64_t row = (int64_t)ids.ref[i / C] - owned.first;
        out.ref[i] = add ? out.ref[i] : 0;
        if (row >= 0 && row < owned.count) {
            out.ref[i] += table.ref[row * C + i % C];
            dtable.ref[row * C + i % C] += dout.ref[i];
        }
    }
    embedding_forward(out.device, add, table.device, ids.device, owned, n, C);
    embedding_backward(dtable.device, dout.device, ids.device, owned, n, C);
    expect_close("embedding", out, X_TOLERANCE);
    expect_close("embedding dtable", dtable, F32_TOLERANCE);
    free_tensors();
}

// The vocabulary has three shards of `width`: a full one, a padded one and an empty one.
static void check_cross_entropy(int64_t n, int64_t width, double scale) {
    enum { SHARDS = 3 };
    const int64_t vocab = 2 * width - 3;
    Tensor targets = random_ids(n, -vocab / 4, vocab);
    Tensor logits = random_tensor(X, SHARDS * n * width, scale);
    Tensor stats = random_tensor(F32, SHARDS * n * 4, NAN);
    Tensor losses = random_tensor(F32, n, NAN);
    Tensor correct = random_tensor(F32, n, NAN);
    // Every second token gets two ids with the largest logit, one of which is its target.
    for (int64_t t = 0; t < n; t += 2) {
        const int64_t ids[] = {max64((int64_t)targets.ref[t], 0), random_below(vocab)};
        for (int i = 0; i < COUNT(ids); i++) {
            logits.ref[(ids[i] / width * n + t) * width + ids[i] % width] = scale;
        }
    }
    upload(&logits);
    for (int64_t t = 0; t < n; t++) {
        const int64_t target = (int64_t)targets.ref[t];
        const double own =
            target < 0 ? 0 : logits.ref[(target / width * n + t) * width + target % width];
        double lse = -INFINITY;
        correct.ref[t] = target >= 0;
        for (int64_t id = 0; id < vocab; id++) {
            double x = logits.ref[(id / width * n + t) * width + id % width];
            if (x > own || (x == own && id < target)) {
                correct.ref[t] = 0;
            }
            lse = fmax(lse, x) + log1p(exp(-fabs(lse - x)));
        }
        losses.ref[t] = 0;
        for (int64_t id = 0; id < SHARDS * width; id++) {
            double* x = &logits.ref[(id / width * n + t) * width + id % width];
            const bool is_target = (double)id == targets.ref[t];
            losses.ref[t] += is_target ? lse - *x : 0;
            *x = id < vocab && targets.ref[t] >= 0 ? 0.25 * (exp(*x - lse) - is_target) : 0;
        }
    }
    Range owned[SHARDS];
    for (int s = 0; s < SHARDS; s++) {
        owned[s] = (Range){min64(s * width, vocab), clamp64(vocab - s * width, 0, width)};
        logit_stats((LogitStats*)stats.device + s * n, (floatX*)logits.device + s * n * width,
                    targets.device, owned[s], n, width);
    }
    cross_entropy_forward(losses.device, correct.device, stats.device, SHARDS, targets.device, n);
    for (int s = 0; s < SHARDS; s++) {
        cross_entropy_backward((floatX*)logits.device + s * n * width, stats.device, SHARDS,
                               targets.device, owned[s], 0.25F, n, width);
    }
    expect_close("correct", correct, 0);
    expect_close("losses", losses, F32_TOLERANCE);
    expect_close("dlogits", logits, X_TOLERANCE + 1e-7 * scale);
    free_tensors();
}

static void check_adamw(int64_t count, float clip) {
    const AdamW s = {0.1F, 0.9F, 0.95F, 1e-3F, 0.2F, 0.3F, 0.4F, clip};
    Tensor grad = random_tensor(F32, count, 1);
    Tensor weight = random_tensor(X, count, NAN);
    Tensor master = random_tensor(F32, count, 1);
    Tensor m = random_tensor(F32, count, 1);
    Tensor v = random_tensor(F32, count, 0);
    double* totals = random_tensor(F32, 4, 0).device;
    double expected[2] = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        expected[0] += grad.ref[i] * grad.ref[i];
        expected[1] += 2 * grad.ref[i];
    }
    for (int64_t i = 0; i < count; i++) {
        const double g = grad.ref[i] * (clip > 0 ? fmin(1, clip / sqrt(expected[0])) : 1);
        m.ref[i] = s.beta1 * m.ref[i] + (1 - s.beta1) * g;
        v.ref[i] = (1 - s.beta2) * g * g;
        master.ref[i] *= 1 - s.lr * s.weight_decay;
        master.ref[i] -= s.lr * m.ref[i] / s.correction1 / (sqrt(v.ref[i] / s.correction2) + s.eps);
        weight.ref[i] = master.ref[i];
    }
    add_squares(totals, grad.device, count);
    add_sum(totals + 1, grad.device, count);
    add_sum(totals + 1, grad.device, count);
    adamw(weight.device, master.device, m.device, v.device, grad.device, totals, count, &s);
    double got[2];
    device_download(got, totals, sizeof got);
    EXPECT(fabs(got[0] - expected[0]) < 1e-7 * expected[0], "squares %g, not %g", got[0],
           expected[0]);
    EXPECT(fabs(got[1] - expected[1]) < 1e-7 * expected[0], "sum %g, not %g", got[1], expected[1]);
    expect_close("m", m, F32_TOLERANCE);
    expect_close("v", v, F32_TOLERANCE);
    expect_close("master", master, F32_TOLERANCE);
    expect_close("weight", weight, X_TOLERANCE);
    free_tensors();
}

static Rows rows_of(Tensor t, int64_t pitch) {
    return t.type == X ? x_rows(t.device, pitch) : float_rows(t.device, pitch);
}

// There are `gap` unused columns in the source, and twice as many in the results.
static void check_rows(int64_t n, int64_t width, int64_t gap, ElementType from, ElementType to) {
    const int64_t pitch = width + 2 * gap;
    Tensor src = random_tensor(from, n * (width + gap), 1);
    Tensor copy = random_tensor(to, n * pitch, 1);
    Tensor sum = random_tensor(F32, n * pitch, 1);
    for (int64_t i = 0; i < n * width; i++) {
        const double value = src.ref[i + i / width * gap];
        copy.ref[i + i / width * 2 * gap] = to == X ? x_to_float(float_to_x((float)value)) : value;
        sum.ref[i + i / width * 2 * gap] += value;
    }
    copy_rows(rows_of(copy, pitch), rows_of(src, width + gap), n, width);
    add_rows(rows_of(sum, pitch), rows_of(src, width + gap), n, width);
    expect_close("copy_rows", copy, 0);
    expect_close("add_rows", sum, F32_TOLERANCE);
    free_tensors();
}

int main(void) {
    job_start();
    job_set_threads(0);
    say("%s", backend_start(&(AttentionOptions){0}));
    for (int flag = 0; flag < 2; flag++) {
        check_matmul(1, 8, 8, flag);
        check_matmul(101, 264, 136, flag);
        check_matmul(77, 40, 24, flag);
        check_matmul(4203, 24, 40, flag);
        check_norm(1, 8, flag);
        check_norm(601, 72, flag);
        check_gelu(1000, flag ? 4 : 300);
        check_swiglu(25, 40, flag ? 4 : 300);
        check_rope(33, 3, 8, flag);
        check_rope(5, 2, 104, flag);
        check_embedding(4500, 24, flag);
        check_cross_entropy(37, 8, flag ? 4 : 300);
        check_cross_entropy(9, 4504, flag ? 4 : 300);
        check_adamw(20008, (float)flag);
        check_rows(77, flag ? 1 : 40, 3, F32, F32);
        check_rows(77, 40, 8, flag ? X : F32, X);
    }
    check_rope_angles(8, 1e4, 1);
    check_rope_angles(104, 1e4, 1.14);
    check_rope_angles(128, 5e5, 1);
    backend_finish();
    return expect_status();
}
