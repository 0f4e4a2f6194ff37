// Attention's entry points, and its two small kernels. The large ones are in plain.cu and flash/.
#include "attention.cuh"

#ifdef PRECISION_BF16
constexpr auto forward = flash_forward;
constexpr auto backward = flash_backward;
#else
constexpr auto forward = plain_forward;
constexpr auto backward = plain_backward;
#endif

Attention forward_problem(float* out, float* lse, const floatX* q, const floatX* kv,
                          KeyRanges ranges, const AttentionShape* shape) {
    const AttentionShape& s = *shape;
    const int size = s.head_size;
    Attention a = {(int)s.tokens, s.heads, s.kv_heads, size, s.group, s.first_head};
    a.scale = 1 / sqrtf((float)size);
    a.scale_log2 = (float)(M_LOG2E / sqrt(size));
    a.ranges = ranges;
    a.q = {q, s.heads * size, size};
    a.k = {kv, s.kv_heads * size, size};
    a.v = {kv + s.tokens * a.k.pitch, a.k.pitch, size};
    a.out = {out, a.q.pitch, size};
    a.lse = {lse, s.heads, 1};
    return a;
}

Attention backward_problem(float* dq, float* dkv, const floatX* dout, const float* delta,
                           const float* lse, const floatX* q, const floatX* kv, KeyRanges ranges,
                           const AttentionShape* shape) {
    Attention a = forward_problem(nullptr, const_cast<float*>(lse), q, kv, ranges, shape);
    a.dout = {dout, a.q.pitch, a.size};
    a.dq = {dq, a.q.pitch, a.size};
    a.dk = {dkv, a.k.pitch, a.size};
    a.dv = {dkv + shape->tokens * a.k.pitch, a.k.pitch, a.size};
    a.delta = {delta, a.heads, 1};
    return a;
}

void attention_forward(float* out, float* lse, const floatX* q, const floatX* kv, KeyRanges ranges,
                       const AttentionShape* shape) {
    trace_attention("attention forward", ranges, shape);
    forward(forward_problem(out, lse, q, kv, ranges, shape));
    trace_end(TRACK_COMPUTE);
    monitor_attention(attention_flops(shape->head_size, false) * shape->heads *
                      (double)ranges.pairs);
}

void attention_backward(float* dq, float* dkv, const floatX* dout, const float* delta,
                        const float* lse, const floatX* q, const floatX* kv, KeyRanges ranges,
                        const AttentionShape* shape) {
    trace_attention("attention backward", ranges, shape);
    backward(backward_problem(dq, dkv, dout, delta, lse, q, kv, ranges, shape));
    trace_end(TRACK_COMPUTE);
    monitor_attention(attention_flops(shape->head_size, true) * shape->heads *
                      (double)ranges.pairs);
}

// In both kernels a row is one head of one token, and a group of lanes within a warp takes it.
static int lanes_for(int packs) {
    int lanes = 1;
    while (lanes < packs) {
        lanes *= 2;
    }
    return lanes;
}

__global__ void merge_kernel(float* out, float* lse, const float* block_out, const float* block_lse,
                             int64_t rows, int head_size, int lanes) {
    const int64_t row = thread_in_grid() / lanes;
    const int d = 4 * (lane_id() % lanes);
    const float ours = row < rows ? lse[row] : 0;
    const float theirs = row < rows ? block_lse[row] : -INFINITY;
    __syncwarp();  // all have read lse before one writes it
    if (theirs == -INFINITY || d >= head_size) {
        return;
    }
    const float top = fmaxf(ours, theirs);
    const float a = expf(ours - top);
    const float b = expf(theirs - top);
    const float share = 1 / (a + b);
    const Floats<4> x = load<4>(out + row * head_size + d);
    const Floats<4> y = load<4>(block_out + row * head_size + d);
    store(out + row * head_size + d, each<4>([&](int i) { return (a * x[i] + b * y[i]) * share; }));
    if (d == 0) {
        lse[row] = top + logf(a + b);
    }
}

void attention_merge(float* out, float* lse, const float* block_out, const float* block_lse,
                     const AttentionShape* shape) {
    const int64_t rows = shape->tokens * shape->heads;
    const int lanes = lanes_for(shape->head_size / 4);
    LAUNCH(merge_kernel, blocks_for(rows * lanes), out, lse, block_out, block_lse, rows,
           shape->head_size, lanes);
}

__global__ void delta_kernel(float* delta, const floatX* dout, const floatX* out, int64_t rows,
                             int head_size, int lanes) {
    const int64_t row = thread_in_grid() / lanes;
    const int d = PACK * (lane_id() % lanes);
    float sum = 0;
    if (row < rows && d < head_size) {
        const Pack x = load(dout + row * head_size + d);
        const Pack y = load(out + row * head_size + d);
        UNROLLED for (int i = 0; i < PACK; i++) {
            sum += x[i] * y[i];
        }
    }
    sum = warp_sum(sum, lanes);
    if (row < rows && d == 0) {
        delta[row] = sum;
    }
}

void attention_delta(float* delta, const floatX* dout, const floatX* out, int64_t count,
                     int head_size) {
    const int lanes = lanes_for(head_size / PACK);
    LAUNCH(delta_kernel, blocks_for(count * lanes), delta, dout, out, count, head_size, lanes);
}
