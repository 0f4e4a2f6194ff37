// Every operation of backend.h but attention against float64, at sizes that leave ragged edges.
#include "tensors.h"

static void check_matmul(int64_t n, int64_t rows, int64_t cols, bool extras) {
    Twin x = twin(X, n * cols, 1);
    Twin weight = twin(X, rows * cols, 1);
    Twin bias = twin(X, rows, extras);
    Twin out = twin(X, n * rows, NAN);
    Twin dout = twin(X, n * rows, 1);
    Twin dx = twin(X, n * cols, extras ? 1 : NAN);
    Twin dweight = twin(F32, rows * cols, 1);
    Twin dbias = twin(F32, rows, 1);
    if (!extras) {
        memset(dx.want, 0, 8 * dx.count);
    }
    for (int64_t i = 0; i < n * rows; i++) {
        const int64_t t = i / rows;
        const int64_t r = i % rows;
        out.want[i] = bias.want[r];
        dbias.want[r] += extras ? dout.want[i] : 0;
        for (int64_t c = 0; c < cols; c++) {
            out.want[i] += x.want[t * cols + c] * weight.want[r * cols + c];
            dx.want[t * cols + c] += dout.want[i] * weight.want[r * cols + c];
            dweight.want[r * cols + c] += dout.want[i] * x.want[t * cols + c];
        }
    }
    matmul_forward(out.device, x.device, weight.device, extras ? bias.device : NULL, n, rows, cols);
    matmul_backward(dx.device, extras, dweight.device, extras ? dbias.device : NULL, dout.device,
                    x.device, weight.device, n, rows, cols);
    expect_close("matmul", out, ROUNDING);
    expect_close("matmul dx", dx, ROUNDING);
    // Tensor cores cut their sum off after every 16 terms, where fp32 arithmetic would round it.
    const double truncation = ON_GPU && X_IS_BF16 ? (double)ceil_div(n, 16) * 0x1p-24 : 0;
    expect_close("matmul dweight", dweight, fmax(2 * EXACT, truncation));
    expect_close("matmul dbias", dbias, EXACT);
    release_twins();
}

static void check_norm(int64_t n, int64_t C, bool center) {
    const NormShape shape = {n, C, center, 1e-3F};
    Twin residual = twin(X, n * C, center);
    Twin branch = twin(X, n * C, 1);
    Twin gain = twin(X, C, 1);
    Twin bias = twin(X, C, center);
    Twin sum = twin(X, n * C, NAN);
    Twin out = twin(X, n * C, NAN);
    Twin stats = twin(F32, 2 * n, NAN);
    Twin dout = twin(X, n * C, 1);
    Twin dsum = twin(X, n * C, 1);
    Twin dgain = twin(F32, C, 1);
    Twin dbias = twin(F32, C, 1);
    for (int64_t at = 0; at < n * C; at += C) {
        double mean = 0;
        double variance = 0;
        for (int64_t i = at; i < at + C; i++) {
            sum.want[i] = x_to_float(float_to_x((float)(residual.want[i] + branch.want[i])));
            mean += center ? sum.want[i] / (double)C : 0;
        }
        for (int64_t i = at; i < at + C; i++) {
            variance += pow(sum.want[i] - mean, 2) / (double)C;
        }
        const double rstd = 1 / sqrt(variance + shape.eps);
        for (int64_t c = 0; c < C; c++) {
            const double z = (sum.want[at + c] - mean) * rstd;
            const double dy = dout.want[at + c];
            out.want[at + c] = z * gain.want[c] + bias.want[c];
            dgain.want[c] += dy * z;
            dbias.want[c] += center ? dy : 0;
            for (int64_t j = 0; j < C; j++) {  // row c of the Jacobian
                double slope =
                    (c == j) - (center + z * (sum.want[at + j] - mean) * rstd) / (double)C;
                dsum.want[at + j] += dy * gain.want[c] * rstd * slope;
            }
        }
    }
    residual_norm_forward(out.device, sum.device, stats.device, center ? residual.device : NULL,
                          branch.device, gain.device, center ? bias.device : NULL, &shape);
    residual_norm_backward(dsum.device, dgain.device, center ? dbias.device : NULL, dout.device,
                           sum.device, stats.device, gain.device, &shape);
    expect_close("residual", sum, 0);
    expect_close("norm", out, ROUNDING);
    expect_close("norm dsum", dsum, ROUNDING);
    expect_close("norm dgain", dgain, EXACT);
    expect_close("norm dbias", dbias, EXACT);
    release_twins();
}

static double gelu(double x) {
    return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static double silu(double x) {
    return x / (1 + exp(-x));
}

static double slope_of(double (*f)(double), double x) {
    return (f(x + 1e-5) - f(x - 1e-5)) / 2e-5;
}

static void check_activations(int64_t count, double scale) {
    Twin up = twin(X, count, scale);
    Twin gate = twin(X, count, scale);
    Twin out[] = {twin(X, count, NAN), twin(X, count, NAN)};
    Twin dout[] = {twin(X, count, 1), twin(X, count, 1)};
    Twin dgate = twin(X, count, NAN);
    for (int64_t i = 0; i < count; i++) {
        out[0].want[i] = gelu(up.want[i]);
        dout[0].want[i] *= slope_of(gelu, up.want[i]);
        out[1].want[i] = silu(gate.want[i]) * up.want[i];
        dgate.want[i] = dout[1].want[i] * up.want[i] * slope_of(silu, gate.want[i]);
        dout[1].want[i] *= silu(gate.want[i]);
    }
    gelu_forward(out[0].device, up.device, count);
    gelu_backward(dout[0].device, up.device, count);
    swiglu_forward(out[1].device, gate.device, up.device, count);
    swiglu_backward(dout[1].device, dgate.device, gate.device, up.device, count);
    expect_close("gelu", out[0], ROUNDING);
    expect_close("gelu dup", dout[0], ROUNDING);
    expect_close("swiglu", out[1], ROUNDING);
    expect_close("swiglu dup", dout[1], ROUNDING);
    expect_close("swiglu dgate", dgate, ROUNDING);
    release_twins();
}

static void check_rope(int64_t n, int heads, int size, bool backward) {
    Twin x = twin(X, n * heads * size, 1);
    Twin angles = twin(F32, n * size, 1);
    for (int64_t i = 0; i < x.count; i++) {
        if (i % size < size / 2) {
            const double* angle = angles.want + i / size / heads * size + i % size;
            const double sine = backward ? -angle[size / 2] : angle[size / 2];
            const double a = x.want[i];
            x.want[i] = a * angle[0] - x.want[i + size / 2] * sine;
            x.want[i + size / 2] = x.want[i + size / 2] * angle[0] + a * sine;
        }
    }
    rope(x.device, angles.device, n, heads, size, backward);
    expect_close("rope", x, ROUNDING);
    release_twins();
}

static Twin random_ids(int64_t n, int64_t low, int64_t end) {
    Twin ids = twin(I32, n, 0);
    for (int64_t i = 0; i < n; i++) {
        ids.want[i] = (double)(low + draw_below(end - low));
    }
    upload(&ids);
    return ids;
}

static void check_embedding(int64_t n, int64_t C, bool add) {
    const IdRange held = {3, 5};
    Twin ids = random_ids(n, 0, 10);
    Twin table = twin(X, held.count * C, 1);
    Twin out = twin(X, n * C, add ? 1 : NAN);
    Twin dout = twin(X, n * C, 1);
    Twin dtable = twin(F32, held.count * C, 1);
    for (int64_t i = 0; i < n * C; i++) {
        const int64_t row = (int64_t)ids.want[i / C] - held.first;
        out.want[i] = add ? out.want[i] : 0;
        if (row >= 0 && row < held.count) {
            out.want[i] += table.want[row * C + i % C];
            dtable.want[row * C + i % C] += dout.want[i];
        }
    }
    embedding_forward(out.device, add, table.device, ids.device, held, n, C);
    embedding_backward(dtable.device, dout.device, ids.device, held, n, C);
    expect_close("embedding", out, ROUNDING);
    expect_close("embedding dtable", dtable, EXACT);
    release_twins();
}

// The vocabulary in three parts of `width`: a full one, a padded one and an empty one.
static void check_cross_entropy(int64_t n, int64_t width, double scale) {
    enum { PARTS = 3 };
    const int64_t vocab = 2 * width - 3;
    Twin targets = random_ids(n, -vocab / 4, vocab);
    Twin logits = twin(X, PARTS * n * width, scale);
    Twin stats = twin(F32, PARTS * n * 2, NAN);
    Twin losses = twin(F32, n, NAN);
    for (int64_t t = 0; t < n; t++) {
        double lse = -INFINITY;
        for (int64_t id = 0; id < vocab; id++) {
            double x = logits.want[(id / width * n + t) * width + id % width];
            lse = fmax(lse, x) + log1p(exp(-fabs(lse - x)));
        }
        losses.want[t] = 0;
        for (int64_t id = 0; id < PARTS * width; id++) {
            double* x = &logits.want[(id / width * n + t) * width + id % width];
            const bool is_target = (double)id == targets.want[t];
            losses.want[t] += is_target ? lse - *x : 0;
            *x = id < vocab && targets.want[t] >= 0 ? 0.25 * (exp(*x - lse) - is_target) : 0;
        }
    }
    for (int i = 0; i < 2 * PARTS; i++) {
        const int part = i % PARTS;
        const IdRange held = {min64(part * width, vocab), clamp64(vocab - part * width, 0, width)};
        floatX* mine = (floatX*)logits.device + part * n * width;
        if (i < PARTS) {
            cross_entropy_forward((float*)stats.device + part * n * 2, mine, targets.device, held,
                                  n, width);
        } else {
            cross_entropy_backward(mine, losses.device, stats.device, PARTS, targets.device, held,
                                   0.25F, n, width);
        }
    }
    expect_close("losses", losses, EXACT);
    expect_close("dlogits", logits, ROUNDING + 1e-7 * scale);
    release_twins();
}

static void check_update(int64_t count, float clip) {
    const AdamW s = {0.1F, 0.9F, 0.95F, 1e-3F, 0.2F, 0.3F, 0.4F, clip};
    Twin grad = twin(F32, count, 1);
    Twin weight = twin(X, count, NAN);
    Twin master = twin(F32, count, 1);
    Twin m = twin(F32, count, 1);
    Twin v = twin(F32, count, 0);
    Twin cast = twin(X, count, NAN);
    double* totals = twin(F32, 4, 0).device;
    double want[2] = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        want[0] += grad.want[i] * grad.want[i];
        want[1] += 2 * grad.want[i];
    }
    for (int64_t i = 0; i < count; i++) {
        const double g = grad.want[i] * (clip > 0 ? fmin(1, clip / sqrt(want[0])) : 1);
        m.want[i] = s.beta1 * m.want[i] + (1 - s.beta1) * g;
        v.want[i] = (1 - s.beta2) * g * g;
        master.want[i] *= 1 - s.lr * s.weight_decay;
        master.want[i] -=
            s.lr * m.want[i] / s.correction1 / (sqrt(v.want[i] / s.correction2) + s.eps);
        weight.want[i] = master.want[i];
        cast.want[i] = x_to_float(float_to_x((float)grad.want[i]));
    }
    add_squares(totals, grad.device, count);
    add_sum(totals + 1, grad.device, count);
    add_sum(totals + 1, grad.device, count);
    adamw(weight.device, master.device, m.device, v.device, grad.device, totals, count, &s);
    cast_to_x(cast.device, grad.device, count);
    double got[2];
    device_download(got, totals, sizeof got);
    EXPECT(fabs(got[0] - want[0]) < 1e-7 * want[0], "squares %g, not %g", got[0], want[0]);
    EXPECT(fabs(got[1] - want[1]) < 1e-7 * want[0], "sum %g, not %g", got[1], want[1]);
    expect_close("m", m, EXACT);
    expect_close("v", v, EXACT);
    expect_close("master", master, EXACT);
    expect_close("weight", weight, ROUNDING);
    expect_close("cast", cast, 0);
    release_twins();
}

static void check_rows(int64_t rows, int64_t width) {
    Twin src = twin(F32, rows * (width + 3), 1);
    Twin dst[] = {twin(F32, rows * (width + 5), 1), twin(F32, rows * (width + 5), 1)};
    for (int64_t i = 0; i < rows * width; i++) {
        const double value = src.want[i + i / width * 3];
        dst[0].want[i + i / width * 5] = value;
        dst[1].want[i + i / width * 5] += value;
    }
    copy_rows(dst[0].device, 4 * (width + 5), src.device, 4 * (width + 3), 4 * width, rows);
    add_rows(dst[1].device, width + 5, src.device, width + 3, width, rows);
    expect_close("copy_rows", dst[0], 0);
    expect_close("add_rows", dst[1], EXACT);
    release_twins();
}

int main(void) {
    job_start();
    backend_start(&(BackendOptions){0});
    say("%s", backend_describe());
    for (int flag = 0; flag < 2; flag++) {
        check_matmul(1, 8, 8, flag);
        check_matmul(101, 264, 136, flag);
        check_matmul(4203, 24, 40, flag);
        check_norm(1, 8, flag);
        check_norm(601, 72, flag);
        check_activations(1000, flag ? 4 : 300);
        check_rope(33, 3, 8, flag);
        check_rope(5, 2, 104, flag);
        check_embedding(4500, 24, flag);
        check_cross_entropy(37, 8, flag ? 4 : 300);
        check_cross_entropy(9, 4504, flag ? 4 : 300);
        check_update(20008, (float)flag);
        check_rows(77, flag ? 1 : 40);
    }
    backend_finish();
    return expect_status();
}
