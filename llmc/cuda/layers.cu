// Every kernel except attention and matmul: copies, embeddings, norms, RoPE, activations, the loss
// and the optimizer. Memory bandwidth limits them all, so a thread moves 16 bytes at a time. They
// use no atomic adds, so that every run gives the same bits.
#include "cuda.cuh"

template <int N>
DEVICE Floats<N> operator+(const Floats<N>& a, const Floats<N>& b) {
    return each<N>([&](int i) { return a[i] + b[i]; });
}

template <int N>
DEVICE Floats<N> operator*(const Floats<N>& a, const Floats<N>& b) {
    return each<N>([&](int i) { return a[i] * b[i]; });
}

// Reduces x over the thread block, given a function that reduces it over a warp.
template <class T, class WarpReduce>
DEVICE T block_reduce(T x, T identity, WarpReduce warp_reduce) {
    __shared__ T results[WARP];
    x = warp_reduce(x);
    if (lane_id() == 0) {
        results[warp_id()] = x;
    }
    __syncthreads();
    return warp_reduce(lane_id() < (int)blockDim.x / WARP ? results[lane_id()] : identity);
}

template <class T>
DEVICE T block_sum(T x) {
    return block_reduce(x, T(0), [](T y) { return warp_sum(y); });
}

// ---------------------------------------------------------------------------------------------
// Copies

// Each thread moves N elements.
template <int N, bool ADD, class To, class From>
__global__ void rows_kernel(Rows dst, Rows src, int64_t n, int64_t width) {
    const int64_t row = N * global_thread_id() / width;
    const int64_t column = N * global_thread_id() - row * width;
    if (row < n) {
        To* to = (To*)dst.data + row * dst.pitch + column;
        const Floats<N> value = load<N>((const From*)src.data + row * src.pitch + column);
        store(to, ADD ? load<N>(to) + value : value);
    }
}

template <bool ADD>
static void move_floats(Rows dst, Rows src, int64_t n, int64_t width) {
    const bool aligned = ((uintptr_t)dst.data | (uintptr_t)src.data) % 16 == 0 &&
                         (dst.pitch | src.pitch | width) % 4 == 0;
    const auto kernel =
        aligned ? rows_kernel<4, ADD, float, float> : rows_kernel<1, ADD, float, float>;
    LAUNCH(kernel, blocks_for(n * width / (aligned ? 4 : 1)), dst, src, n, width);
}

void copy_rows(Rows dst, Rows src, int64_t n, int64_t width) {
    if (src.type != dst.type) {
        LAUNCH((rows_kernel<4, false, bf16, float>), blocks_for(n * width / 4), dst, src, n, width);
    } else if (src.type == DTYPE_BF16) {
        LAUNCH((rows_kernel<8, false, bf16, bf16>), blocks_for(n * width / 8), dst, src, n, width);
    } else {
        move_floats<false>(dst, src, n, width);
    }
}

void add_rows(Rows dst, Rows src, int64_t n, int64_t width) {
    if (src.type == DTYPE_BF16) {
        LAUNCH((rows_kernel<4, true, float, bf16>), blocks_for(n * width / 4), dst, src, n, width);
    } else {
        move_floats<true>(dst, src, n, width);
    }
}

// ---------------------------------------------------------------------------------------------
// Sums over tokens, for the gradients of biases, gains and embeddings
//
// blockIdx.y selects a thread block's columns, and each lane owns one pack of them. The warps take
// turns at the tokens, and their sums are then added in a fixed order.

constexpr int BLOCK_COLUMNS = WARP * PACK;

DEVICE int64_t lane_column() {
    return (int64_t)blockIdx.y * BLOCK_COLUMNS + lane_id() * PACK;
}

// Sums the packs of all warps. In the thread block's columns of `row`, it stores the result, or
// adds it if ADD.
template <bool ADD>
DEVICE void write_sum_of_warps(float* row, int64_t width, const Pack& pack) {
    __shared__ float sums[WARPS][PACK][WARP + WARP / PACK];  // padded to avoid bank conflicts
    __syncthreads();
    UNROLLED for (int i = 0; i < PACK; i++) {
        sums[warp_id()][i][lane_id()] = pack[i];
    }
    __syncthreads();
    const int i = (int)threadIdx.x;
    const int64_t column = (int64_t)blockIdx.y * BLOCK_COLUMNS + i;
    if (i < BLOCK_COLUMNS && column < width) {
        const float total = sum_of(each<WARPS>([&](int w) { return sums[w][i % PACK][i / PACK]; }));
        row[column] = ADD ? row[column] + total : total;
    }
}

// Thread block x sums chunk x of the tokens into partial (chunks, 2, width). The two sums are those
// of dout and, for a norm, of dout times the normalized input.
template <bool NORM>
__global__ void column_sums_kernel(float* partial, const floatX* dout, const floatX* x,
                                   const float* stats, int64_t n, int64_t width) {
    const int64_t end = lane_column() < width ? n * (blockIdx.x + 1) / gridDim.x : 0;
    Pack dbias = {};
    Pack dgain = {};
#pragma unroll 4
    for (int64_t t = n * blockIdx.x / gridDim.x + warp_id(); t < end; t += WARPS) {
        const Pack d = load(dout + t * width + lane_column());
        dbias = dbias + d;
        if constexpr (NORM) {
            const Pack input = load(x + t * width + lane_column());
            const Floats<2> s = load<2>(stats + 2 * t);
            dgain = each([&](int i) { return dgain[i] + d[i] * (input[i] - s[0]) * s[1]; });
        }
    }
    write_sum_of_warps<false>(partial + 2 * blockIdx.x * width, width, dbias);
    if constexpr (NORM) {
        write_sum_of_warps<false>(partial + (2 * blockIdx.x + 1) * width, width, dgain);
    }
}

__global__ void add_chunks_kernel(float* sums, const float* partial, int chunks, int64_t width) {
    const int64_t column = global_thread_id();
    if (column < width) {
        double total = sums[column];
#pragma unroll 16
        for (int chunk = 0; chunk < chunks; chunk++) {
            total += partial[2 * chunk * width + column];
        }
        sums[column] = (float)total;
    }
}

void add_column_sums(float* dbias, float* dgain, const floatX* dout, const floatX* x,
                     const float* stats, int64_t n, int64_t width) {
    const int64_t capacity = GPU_WORKSPACE_BYTES / (2 * width * (int64_t)sizeof(float));
    const int chunks = (int)min64(ceil_div(n, 128), min64(capacity, 1024));
    float* partial = (float*)gpu.workspace;
    LAUNCH(dgain ? column_sums_kernel<true> : column_sums_kernel<false>,
           dim3(chunks, ceil_div(width, BLOCK_COLUMNS)), partial, dout, x, stats, n, width);
    if (dbias) {
        LAUNCH(add_chunks_kernel, blocks_for(width), dbias, partial, chunks, width);
    }
    if (dgain) {
        LAUNCH(add_chunks_kernel, blocks_for(width), dgain, partial + width, chunks, width);
    }
}

// ---------------------------------------------------------------------------------------------
// Embeddings

__global__ void embedding_forward_kernel(floatX* out, bool add, const floatX* table,
                                         const int32_t* ids, Range owned, int64_t n, int64_t C) {
    const int64_t at = PACK * global_thread_id();
    if (at < n * C) {
        const int64_t row = ids[at / C] - owned.first;
        const Pack value = row >= 0 && row < owned.count ? load(table + row * C + at % C) : Pack{};
        store(out + at, add ? load(out + at) + value : value);
    }
}

void embedding_forward(floatX* out, bool add, const floatX* table, const int32_t* ids, Range owned,
                       int64_t n, int64_t channels) {
    LAUNCH(embedding_forward_kernel, blocks_for(n * channels / PACK), out, add, table, ids, owned,
           n, channels);
}

// There is a thread block for each token. The block of the first token with each id sums the
// gradients of all tokens with that id, and the other blocks exit.
__global__ void embedding_backward_kernel(float* dtable, const floatX* dout, const int32_t* ids,
                                          Range owned, int64_t C) {
    const int token = (int)blockIdx.x;
    const int n = (int)gridDim.x;
    const int32_t id = ids[token];
    const int64_t row = id - owned.first;
    if (row < 0 || row >= owned.count) {
        return;
    }
    bool seen_before = false;
    for (int t = (int)threadIdx.x; t < token; t += THREADS) {
        seen_before |= ids[t] == id;
    }
    if (__syncthreads_or(seen_before)) {
        return;
    }
    Pack sum = {};
    for (int t = (token / WARP + warp_id()) * WARP; t < n; t += THREADS) {
        // Bit i is set if token t + i has the same id.
        unsigned same = __ballot_sync(ALL_LANES, t + lane_id() < n && ids[t + lane_id()] == id);
        for (; same && lane_column() < C; same &= same - 1) {
            sum = sum + load(dout + (t + __ffs((int)same) - 1) * C + lane_column());
        }
    }
    write_sum_of_warps<true>(dtable + row * C, C, sum);
}

// The search for equal ids takes quadratic time, so the tokens go in chunks.
void embedding_backward(float* dtable, const floatX* dout, const int32_t* ids, Range owned,
                        int64_t n, int64_t channels) {
    constexpr int64_t CHUNK = 4096;
    for (int64_t t = 0; t < n; t += CHUNK) {
        const dim3 grid(min64(CHUNK, n - t), ceil_div(channels, BLOCK_COLUMNS));
        LAUNCH(embedding_backward_kernel, grid, dtable, dout + t * channels, ids + t, owned,
               channels);
    }
}

// ---------------------------------------------------------------------------------------------
// LayerNorm and RMSNorm. A warp handles one token. It reads the row several times, from the cache.

__global__ void norm_forward_kernel(floatX* out, floatX* sum, float* stats, const floatX* residual,
                                    const floatX* branch, const floatX* gain, const floatX* bias,
                                    NormShape shape) {
    const int C = (int)shape.channels;
    const int64_t token = global_thread_id() / WARP;
    const int64_t row = token * C;
    if (token >= shape.tokens) {
        return;
    }
    float total = 0;
    for (int c = lane_id() * PACK; c < C; c += WARP * PACK) {
        const Pack skip = residual ? load(residual + row + c) : Pack{};
        store(sum + row + c, skip + load(branch + row + c));
        total += sum_of(load(sum + row + c));  // read back, to get the rounded values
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

// With z the normalized input and dz = dout gain:  dsum += rstd (dz - mean(dz) - z mean(dz z)).
// RMSNorm has no mean(dz) term.
__global__ void norm_backward_kernel(floatX* dsum, const floatX* dout, const floatX* sum,
                                     const float* stats, const floatX* gain, NormShape shape) {
    const int C = (int)shape.channels;
    const int64_t token = global_thread_id() / WARP;
    const int64_t row = token * C;
    if (token >= shape.tokens) {
        return;
    }
    const float mean = stats[2 * token];
    const float rstd = stats[2 * token + 1];
    Pack z;
    Pack dz;
    const auto load_z_and_dz = [&](int c) {
        const Pack x = load(sum + row + c);
        const Pack d = load(dout + row + c);
        const Pack g = load(gain + c);
        z = each([&](int i) { return (x[i] - mean) * rstd; });
        dz = each([&](int i) { return d[i] * g[i]; });
    };
    float dz_sum = 0;
    float dz_z_sum = 0;
    for (int c = lane_id() * PACK; c < C; c += WARP * PACK) {
        load_z_and_dz(c);
        dz_sum += sum_of(dz);
        dz_z_sum += sum_of(each([&](int i) { return dz[i] * z[i]; }));
    }
    const float dz_mean = shape.center ? warp_sum(dz_sum) / (float)C : 0;
    const float dz_z_mean = warp_sum(dz_z_sum) / (float)C;
    for (int c = lane_id() * PACK; c < C; c += WARP * PACK) {
        load_z_and_dz(c);
        const Pack dx = each([&](int i) { return (dz[i] - dz_mean - z[i] * dz_z_mean) * rstd; });
        store(dsum + row + c, load(dsum + row + c) + dx);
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
// RoPE. `half` is half the head size.

// sincos is slow for large angles, because it must reduce them by a multiple of pi. sincospi takes
// the angle divided by pi, whose reduction is cheap. At position 16M the error is below 1e-8.
__global__ void rope_angles_kernel(float* angles, const int32_t* positions,
                                   const double* frequencies, double scale, int64_t n, int half) {
    const int64_t token = global_thread_id() / half;
    const int64_t i = global_thread_id() % half;
    if (token < n) {
        double sine;
        double cosine;
        sincospi(positions[token] * frequencies[i] * M_1_PI, &sine, &cosine);
        angles[token * 2 * half + i] = (float)(scale * cosine);
        angles[token * 2 * half + half + i] = (float)(scale * sine);
    }
}

void rope_angles(float* angles, const int32_t* positions, const double* frequencies, double scale,
                 int64_t n, int head_size) {
    const int half = head_size / 2;
    LAUNCH(rope_angles_kernel, blocks_for(n * half), angles, positions, frequencies, scale, n,
           half);
}

// Each thread rotates N pairs.
template <int N>
__global__ void rope_kernel(floatX* qkv, const float* angles, int64_t n, int64_t pitch, int heads,
                            int half, float sign) {
    const int64_t token = N * global_thread_id() / (heads * half);
    const int pair = (int)(N * global_thread_id() - token * heads * half);
    if (token < n) {
        floatX* at = qkv + token * pitch + pair / half * 2 * half + pair % half;
        const float* angle = angles + token * 2 * half + pair % half;
        const Floats<N> a = load<N>(at);
        const Floats<N> b = load<N>(at + half);
        const Floats<N> cosine = load<N>(angle);
        const Floats<N> sine = load<N>(angle + half);
        store(at, each<N>([&](int i) { return a[i] * cosine[i] - sign * b[i] * sine[i]; }));
        store(at + half, each<N>([&](int i) { return b[i] * cosine[i] + sign * a[i] * sine[i]; }));
    }
}

void rope(floatX* qkv, const float* angles, const AttentionShape* shape, bool backward) {
    const int64_t n = shape->queries;
    const int heads = shape->heads + shape->kv_heads;
    const int half = shape->head_size / 2;
    const int pairs = half % PACK == 0 ? PACK : 4;
    LAUNCH(pairs == PACK ? rope_kernel<PACK> : rope_kernel<4>, blocks_for(n * heads * half / pairs),
           qkv, angles, n, qkv_width(shape), heads, half, backward ? -1.0F : 1.0F);
}

// ---------------------------------------------------------------------------------------------
// Activations. Both have the form x sigmoid(u). SiLU has u = x, and SwiGLU multiplies it by `up`.
// The tanh form of GELU has u = GELU_1 x + GELU_3 x^3.

constexpr float GELU_1 = 1.59576912160573071F;  // 2 sqrt(2 / pi)
constexpr float GELU_3 = GELU_1 * 0.044715F;

struct Activation {
    Pack value, slope;
};

// With s = sigmoid(u), the derivative of x s is s + x s (1 - s) du/dx.
template <bool GELU>
DEVICE Activation activate(const floatX* input) {
    const Pack x = load(input);
    const Pack s = each([&](int i) {
        const float u = GELU ? x[i] * (GELU_1 + GELU_3 * x[i] * x[i]) : x[i];
        return __fdividef(1, 1 + expf(-u));
    });
    return {x * s, each([&](int i) {
                const float du_dx = GELU ? GELU_1 + 3 * GELU_3 * x[i] * x[i] : 1;
                return s[i] + x[i] * s[i] * (1 - s[i]) * du_dx;
            })};
}

template <bool BACKWARD>
__global__ void gelu_kernel(floatX* out, const floatX* up, int64_t count) {
    const int64_t at = PACK * global_thread_id();
    if (at < count) {
        const Activation gelu = activate<true>(up + at);
        store(out + at, BACKWARD ? load(out + at) * gelu.slope : gelu.value);
    }
}

void gelu_forward(floatX* out, const floatX* up, int64_t count) {
    LAUNCH(gelu_kernel<false>, blocks_for(count / PACK), out, up, count);
}

void gelu_backward(floatX* dout, const floatX* up, int64_t count) {
    LAUNCH(gelu_kernel<true>, blocks_for(count / PACK), dout, up, count);
}

__global__ void swiglu_forward_kernel(floatX* out, const floatX* gate_up, int64_t n,
                                      int64_t width) {
    const int64_t at = PACK * global_thread_id();
    if (at < n * width) {
        const floatX* gate = gate_up + at + at / width * width;
        store(out + at, activate<false>(gate).value * load(gate + width));
    }
}

__global__ void swiglu_backward_kernel(floatX* gate_up, const floatX* dout, int64_t n,
                                       int64_t width) {
    const int64_t at = PACK * global_thread_id();
    if (at < n * width) {
        floatX* gate = gate_up + at + at / width * width;
        const Activation silu = activate<false>(gate);
        const Pack d = load(dout + at);
        store(gate, d * load(gate + width) * silu.slope);
        store(gate + width, d * silu.value);
    }
}

void swiglu_forward(floatX* out, const floatX* gate_up, int64_t n, int64_t width) {
    LAUNCH(swiglu_forward_kernel, blocks_for(n * width / PACK), out, gate_up, n, width);
}

void swiglu_backward(floatX* gate_up, const floatX* dout, int64_t n, int64_t width) {
    LAUNCH(swiglu_backward_kernel, blocks_for(n * width / PACK), gate_up, dout, n, width);
}

// ---------------------------------------------------------------------------------------------
// Cross-entropy, over a vocabulary that may be sharded. A thread block handles one row of logits.

static int threads_per_row(int64_t width) {
    return (int)min64(round_up(width / PACK, WARP), 512);
}

// Loads a pack of logits. Those at or past `count` become -inf.
DEVICE Pack load_logits(const floatX* row, int at, int count) {
    const Pack x = load(row + at);
    return each([&](int i) { return at + i < count ? x[i] : -INFINITY; });
}

// Online softmax needs only one pass: each thread rescales its sum when its maximum rises.
__global__ void logit_stats_kernel(LogitStats* stats, const floatX* logits, const int32_t* targets,
                                   Range owned, int64_t width) {
    const int64_t token = blockIdx.x;
    const floatX* row = logits + token * width;
    const int64_t local_target = targets[token] - owned.first;
    const bool owns_target = local_target >= 0 && local_target < owned.count;
    const int target = owns_target ? (int)local_target : 0;
    const float target_logit = owns_target ? to_float(row[target]) : 0;

    float max = -INFINITY;
    float sum = 0;
    bool has_earlier_tie = false;  // a lower id has the target's logit
    for (int at = (int)threadIdx.x * PACK; at < owned.count; at += (int)blockDim.x * PACK) {
        const Pack x = load_logits(row, at, (int)owned.count);
        float new_max = max;
        UNROLLED for (int i = 0; i < PACK; i++) {
            new_max = fmaxf(new_max, x[i]);
            has_earlier_tie |= at + i < target && x[i] == target_logit;
        }
        sum = sum * expf(max - new_max) + sum_of(each([&](int i) { return expf(x[i] - new_max); }));
        max = new_max;
    }
    const float row_max = block_reduce(max, -INFINITY, [](float x) { return warp_max(x); });
    const float row_sum = block_sum(sum * expf(max - finite_or_zero(row_max)));
    const bool row_has_earlier_tie = __syncthreads_or(has_earlier_tie);
    if (threadIdx.x == 0) {
        const bool is_max = owns_target && target_logit == row_max && !row_has_earlier_tie;
        stats[token] = {row_max + logf(row_sum), row_max, target_logit, is_max ? 1.0F : 0.0F};
    }
}

void logit_stats(LogitStats* stats, const floatX* logits, const int32_t* targets, Range owned,
                 int64_t n, int64_t width) {
    LAUNCH_WITH(logit_stats_kernel, n, threads_per_row(width), 0, stats, logits, targets, owned,
                width);
}

// Combines one token's stats from all shards into those of the whole vocabulary.
DEVICE LogitStats combine_shards(const LogitStats* stats, int shards, int64_t n, int64_t token) {
    LogitStats all = {0, -INFINITY, 0, 0};
    float max_lse = -INFINITY;
    for (int shard = 0; shard < shards; shard++) {
        const LogitStats s = stats[shard * n + token];
        max_lse = fmaxf(max_lse, s.lse);
        all.target_logit += s.target_logit;
        if (s.max > all.max) {
            all.max = s.max;
            all.target_is_max = s.target_is_max;
        }
    }
    float sum = 0;
    for (int shard = 0; shard < shards; shard++) {
        sum += expf(stats[shard * n + token].lse - max_lse);
    }
    all.lse = max_lse + logf(sum);
    return all;
}

__global__ void cross_entropy_forward_kernel(float* losses, float* correct, const LogitStats* stats,
                                             int shards, const int32_t* targets, int64_t n) {
    const int64_t token = global_thread_id();
    if (token < n) {
        const LogitStats s = combine_shards(stats, shards, n, token);
        losses[token] = targets[token] >= 0 ? s.lse - s.target_logit : 0;
        correct[token] = s.target_is_max;
    }
}

void cross_entropy_forward(float* losses, float* correct, const LogitStats* stats, int shards,
                           const int32_t* targets, int64_t n) {
    LAUNCH(cross_entropy_forward_kernel, blocks_for(n), losses, correct, stats, shards, targets, n);
}

__global__ void cross_entropy_backward_kernel(floatX* logits, const LogitStats* stats, int shards,
                                              const int32_t* targets, Range owned, float scale,
                                              int64_t width) {
    const int64_t token = blockIdx.x;
    floatX* row = logits + token * width;
    const LogitStats s = combine_shards(stats, shards, gridDim.x, token);
    const int count = targets[token] >= 0 ? (int)owned.count : 0;  // the other columns become 0
    const int64_t local_target = targets[token] - owned.first;
    const int target = local_target < count ? (int)local_target : -1;
    const float dtarget = expm1f(s.target_logit - s.lse);  // softmax - 1, without cancellation
    for (int at = (int)threadIdx.x * PACK; at < width; at += (int)blockDim.x * PACK) {
        const Pack x = load_logits(row, at, count);
        store(row + at, each([&](int i) {
                  return scale * (at + i == target ? dtarget : expf(x[i] - s.lse));
              }));
    }
}

void cross_entropy_backward(floatX* logits, const LogitStats* stats, int shards,
                            const int32_t* targets, Range owned, float scale, int64_t n,
                            int64_t width) {
    LAUNCH_WITH(cross_entropy_backward_kernel, n, threads_per_row(width), 0, logits, stats, shards,
                targets, owned, scale, width);
}

// ---------------------------------------------------------------------------------------------
// The optimizer, and the sums for the loss and the gradient norm

// Each thread block writes one partial sum. The order of the additions depends only on `count`.
template <bool SQUARE>
__global__ void partial_sums_kernel(double* partial, const float* x, int64_t count) {
    const auto term = [](float value) { return SQUARE ? value * value : value; };
    const int64_t tail = count / 4 * 4;  // the elements from here on do not fill a vector load
    double sum = tail + global_thread_id() < count ? term(x[tail + global_thread_id()]) : 0;
    for (int64_t at = 4 * global_thread_id(); at < tail; at += 4 * gridDim.x * THREADS) {
        const Floats<4> v = load<4>(x + at);
        sum += (term(v[0]) + term(v[1])) + (term(v[2]) + term(v[3]));
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) {
        partial[blockIdx.x] = sum;
    }
}

// It runs as one thread block, with a thread for each partial sum.
__global__ void add_partial_sums_kernel(double* total, const double* partial, int count) {
    const double sum = block_sum((int)threadIdx.x < count ? partial[threadIdx.x] : 0);
    if (threadIdx.x == 0) {
        *total += sum;
    }
}

template <bool SQUARE>
static void add_total(double* total, const float* x, int64_t count) {
    const int blocks = (int)min64(blocks_for(ceil_div(count, 16)), 1024);
    double* partial = (double*)gpu.workspace;
    LAUNCH(partial_sums_kernel<SQUARE>, blocks, partial, x, count);
    LAUNCH_WITH(add_partial_sums_kernel, 1, round_up(blocks, WARP), 0, total, partial, blocks);
}

void add_sum(double* total, const float* x, int64_t count) {
    add_total<false>(total, x, count);
}

void add_squares(double* total, const float* x, int64_t count) {
    add_total<true>(total, x, count);
}

// The gradient norm is read on the device, so clipping does not make the host wait.
__global__ void adamw_kernel(floatX* weight, float* master, float* m, float* v, const float* grad,
                             const double* grad_squares, int64_t count, AdamW s) {
    const int64_t at = 4 * global_thread_id();
    if (at >= count) {
        return;
    }
    const float norm = sqrtf((float)*grad_squares);
    const float scale = s.clip > 0 && norm > s.clip ? s.clip / norm : 1;
    const Floats<4> gradient = load<4>(grad + at);
    Floats<4> mean = load<4>(m + at);
    Floats<4> square = load<4>(v + at);
    Floats<4> value = load<4>(master + at);
    UNROLLED for (int i = 0; i < 4; i++) {
        const float g = gradient[i] * scale;
        mean.x[i] += (1 - s.beta1) * (g - mean[i]);
        square.x[i] += (1 - s.beta2) * (g * g - square[i]);
        const float step = mean[i] / s.correction1 / (sqrtf(square[i] / s.correction2) + s.eps);
        value.x[i] -= s.lr * (step + s.weight_decay * value[i]);
    }
    store(m + at, mean);
    store(v + at, square);
    store(master + at, value);
    store(weight + at, value);
}

void adamw(floatX* weight, float* master, float* m, float* v, const float* grad,
           const double* grad_squares, int64_t count, const AdamW* settings) {
    LAUNCH(adamw_kernel, blocks_for(count / 4), weight, master, m, v, grad, grad_squares, count,
           *settings);
}
