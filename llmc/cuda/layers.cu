// The layers that work a token at a time: embedding, norm, RoPE and the MLP's activations.
// Memory is their limit, so a thread moves a pack of 16 bytes at a time.
#include "kernels.cuh"

DEVICE Pack add(const Pack& a, const Pack& b) {
    return each([&](int i) { return a[i] + b[i]; });
}

DEVICE float sum_of(const Pack& v) {
    float sum = 0;
    UNROLLED for (int i = 0; i < PACK; i++) {
        sum += v[i];
    }
    return sum;
}

__global__ void embedding_kernel(floatX* out, bool adds, const floatX* table, const int32_t* ids,
                                 IdRange held, int64_t n, int64_t C) {
    const int64_t at = PACK * thread_in_grid();
    if (at < n * C) {
        const int64_t row = ids[at / C] - held.first;
        const Pack value = row >= 0 && row < held.count ? load(table + row * C + at % C) : Pack{};
        store(out + at, adds ? add(load(out + at), value) : value);
    }
}

void embedding_forward(floatX* out, bool add, const floatX* table, const int32_t* ids, IdRange held,
                       int64_t n, int64_t channels) {
    LAUNCH(embedding_kernel, blocks_for(n * channels / PACK), out, add, table, ids, held, n,
           channels);
}

// ---------------------------------------------------------------------------------------------
// A warp normalizes a token. It passes over the row more than once, but from the cache.

__global__ void norm_forward_kernel(floatX* out, floatX* sum, float* stats, const floatX* residual,
                                    const floatX* branch, const floatX* gain, const floatX* bias,
                                    NormShape shape) {
    const int C = (int)shape.channels;
    const int64_t token = thread_in_grid() / WARP;
    const int64_t row = token * C;
    if (token >= shape.tokens) {
        return;
    }
    float total = 0;
    for (int c = lane_id() * PACK; c < C; c += WARP * PACK) {
        const Pack skip = residual ? load(residual + row + c) : Pack{};
        store(sum + row + c, add(skip, load(branch + row + c)));
        total += sum_of(load(sum + row + c));  // as it was rounded
    }
    const float mean = shape.center ? warp_sum(total) / (float)C : 0;
    float squares = 0;
    for (int c = lane_id() * PACK; c < C; c += WARP * PACK) {
        const Pack x = load(sum + row + c);
        squares += sum_of(each([&](int i) { return (x[i] - mean) * (x[i] - mean); }));
    }
    const float rstd = 1 / sqrtf(warp_sum(squares) / (float)C + shape.eps);
    for (int c = lane_id() * PACK; c < C; c += WARP * PACK) {
        const Pack x = load(sum + row + c);
        const Pack g = load(gain + c);
        const Pack b = bias ? load(bias + c) : Pack{};
        store(out + row + c, each([&](int i) { return (x[i] - mean) * rstd * g[i] + b[i]; }));
    }
    if (lane_id() == 0) {
        store(stats + 2 * token, Floats<2>{{mean, rstd}});
    }
}

void residual_norm_forward(floatX* out, floatX* sum, float* stats, const floatX* residual,
                           const floatX* branch, const floatX* gain, const floatX* bias,
                           const NormShape* shape) {
    LAUNCH(norm_forward_kernel, blocks_for(shape->tokens * WARP), out, sum, stats, residual, branch,
           gain, bias, *shape);
}

// With z the normalized input and dz = dout gain:  dsum = rstd (dz - mean(dz) - z mean(dz z)).
// RMSNorm has no mean(dz) term.
__global__ void norm_backward_kernel(floatX* dsum, const floatX* dout, const floatX* sum,
                                     const float* stats, const floatX* gain, NormShape shape) {
    const int C = (int)shape.channels;
    const int64_t token = thread_in_grid() / WARP;
    const int64_t row = token * C;
    if (token >= shape.tokens) {
        return;
    }
    const float mean = stats[2 * token];
    const float rstd = stats[2 * token + 1];
    Pack z;
    Pack dz;
    const auto read = [&](int c) {
        const Pack x = load(sum + row + c);
        const Pack d = load(dout + row + c);
        const Pack g = load(gain + c);
        z = each([&](int i) { return (x[i] - mean) * rstd; });
        dz = each([&](int i) { return d[i] * g[i]; });
    };
    float dz_sum = 0;
    float dz_z_sum = 0;
    for (int c = lane_id() * PACK; c < C; c += WARP * PACK) {
        read(c);
        dz_sum += sum_of(dz);
        dz_z_sum += sum_of(each([&](int i) { return dz[i] * z[i]; }));
    }
    const float dz_mean = shape.center ? warp_sum(dz_sum) / (float)C : 0;
    const float dz_z_mean = warp_sum(dz_z_sum) / (float)C;
    for (int c = lane_id() * PACK; c < C; c += WARP * PACK) {
        read(c);
        const Pack dx = each([&](int i) { return (dz[i] - dz_mean - z[i] * dz_z_mean) * rstd; });
        store(dsum + row + c, add(load(dsum + row + c), dx));
    }
}

void residual_norm_backward(floatX* dsum, float* dgain, float* dbias, const floatX* dout,
                            const floatX* sum, const float* stats, const floatX* gain,
                            const NormShape* shape) {
    LAUNCH(norm_backward_kernel, blocks_for(shape->tokens * WARP), dsum, dout, sum, stats, gain,
           *shape);
    add_column_sums(dbias, dgain, dout, sum, stats, shape->tokens, shape->channels);
}

// ---------------------------------------------------------------------------------------------

// A thread turns N pairs.
template <int N>
__global__ void rope_kernel(floatX* x, const float* angles, int64_t n, int heads, int half,
                            float sign) {
    const int64_t head = N * thread_in_grid() / half;  // among all the tokens' heads
    const int d = (int)(N * thread_in_grid() - head * half);
    if (head < n * heads) {
        floatX* at = x + head * 2 * half + d;
        const float* angle = angles + head / heads * 2 * half + d;
        const Floats<N> a = load<N>(at);
        const Floats<N> b = load<N>(at + half);
        const Floats<N> cosine = load<N>(angle);
        const Floats<N> sine = load<N>(angle + half);
        store(at, each<N>([&](int i) { return a[i] * cosine[i] - sign * b[i] * sine[i]; }));
        store(at + half, each<N>([&](int i) { return b[i] * cosine[i] + sign * a[i] * sine[i]; }));
    }
}

void rope(floatX* x, const float* angles, int64_t n, int heads, int head_size, bool backward) {
    const int half = head_size / 2;
    const bool wide = half % PACK == 0;
    const auto kernel = wide ? rope_kernel<PACK> : rope_kernel<4>;
    LAUNCH(kernel, blocks_for(n * heads * half / (wide ? PACK : 4)), x, angles, n, heads, half,
           backward ? -1.0F : 1.0F);
}

// ---------------------------------------------------------------------------------------------
// Both activations are x sigmoid(u): SiLU with u = x, and GELU with u = GELU_1 x + GELU_3 x^3.

constexpr float GELU_1 = 1.59576912160573071F;  // 2 sqrt(2 / pi)
constexpr float GELU_3 = GELU_1 * 0.044715F;

DEVICE float sigmoid(float u) {
    return __fdividef(1, 1 + expf(-u));
}

DEVICE float gelu_gate(float x) {
    return sigmoid(x * (GELU_1 + GELU_3 * x * x));
}

// The slope of x s, where s = sigmoid(u).
DEVICE float slope(float x, float s, float du_dx) {
    return s + x * s * (1 - s) * du_dx;
}

__global__ void gelu_forward_kernel(floatX* out, const floatX* up, int64_t count) {
    const int64_t at = PACK * thread_in_grid();
    if (at < count) {
        const Pack x = load(up + at);
        store(out + at, each([&](int i) { return x[i] * gelu_gate(x[i]); }));
    }
}

__global__ void gelu_backward_kernel(floatX* dout, const floatX* up, int64_t count) {
    const int64_t at = PACK * thread_in_grid();
    if (at < count) {
        const Pack x = load(up + at);
        const Pack d = load(dout + at);
        store(dout + at, each([&](int i) {
                  return d[i] * slope(x[i], gelu_gate(x[i]), GELU_1 + 3 * GELU_3 * x[i] * x[i]);
              }));
    }
}

__global__ void swiglu_forward_kernel(floatX* out, const floatX* gate, const floatX* up,
                                      int64_t count) {
    const int64_t at = PACK * thread_in_grid();
    if (at < count) {
        const Pack g = load(gate + at);
        const Pack u = load(up + at);
        store(out + at, each([&](int i) { return g[i] * sigmoid(g[i]) * u[i]; }));
    }
}

__global__ void swiglu_backward_kernel(floatX* dout, floatX* dgate, const floatX* gate,
                                       const floatX* up, int64_t count) {
    const int64_t at = PACK * thread_in_grid();
    if (at < count) {
        const Pack g = load(gate + at);
        const Pack u = load(up + at);
        const Pack d = load(dout + at);
        const Pack s = each([&](int i) { return sigmoid(g[i]); });
        store(dgate + at, each([&](int i) { return d[i] * u[i] * slope(g[i], s[i], 1); }));
        store(dout + at, each([&](int i) { return d[i] * g[i] * s[i]; }));
    }
}

void gelu_forward(floatX* out, const floatX* up, int64_t count) {
    LAUNCH(gelu_forward_kernel, blocks_for(count / PACK), out, up, count);
}

void gelu_backward(floatX* dout, const floatX* up, int64_t count) {
    LAUNCH(gelu_backward_kernel, blocks_for(count / PACK), dout, up, count);
}

void swiglu_forward(floatX* out, const floatX* gate, const floatX* up, int64_t count) {
    LAUNCH(swiglu_forward_kernel, blocks_for(count / PACK), out, gate, up, count);
}

void swiglu_backward(floatX* dout, floatX* dgate, const floatX* gate, const floatX* up,
                     int64_t count) {
    LAUNCH(swiglu_backward_kernel, blocks_for(count / PACK), dout, dgate, gate, up, count);
}
