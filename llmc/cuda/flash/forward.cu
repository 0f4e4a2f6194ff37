// FlashAttention's forward pass on tensor cores, after FlashAttention-2 (Dao, 2023).
//
// A block owns 128 queries of one head, and each of its warps 32 of them, so the warps exchange
// nothing. Keys and values alternate between two buffers, one filling while the other is in use:
//
//   tensor cores   S = Q K0^T | softmax, out += P V0 | S = Q K1^T | softmax, out += P V1
//   cp.async       V0         | K1                   | V1         | K2
#include "blocks.cuh"

// Head sizes up to D.
template <int D>
struct Forward {
    static constexpr int ROWS = 32;  // queries of a warp
    static constexpr int KEYS = D == 64 ? 128 : 64;  // at a time: as many as the registers hold
    static constexpr int BLOCK = OWNED / ROWS * WARP;
    struct Shared {
        Tile<OWNED, D> q;
        Tile<KEYS, D> k, v;
    };
};

// The online softmax of a lane's rows, in powers of two. Four lanes share a row.
template <int ROWS>
struct Softmax {
    float max[ROWS / 8];  // of the scaled scores so far
    float sum[ROWS / 8];  // of exp2(score - max), over this lane's columns only

    DEVICE Softmax() {
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            max[r] = -INFINITY;
            sum[r] = 0;
        }
    }

    // Turns scores into weights, and rescales `out` to the new maximum.
    template <int KEYS, int D>
    DEVICE void update(Accumulator<ROWS, KEYS>& scores, Accumulator<ROWS, D>& out, float scale) {
        float shift[ROWS / 8];
        float keep[ROWS / 8];
        scores.each([&](float& x, int r, int c) { shift[r] = c ? fmaxf(shift[r], x) : x; });
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            const float new_max = fmaxf(max[r], scale * warp_max(shift[r], 4));
            shift[r] = finite_or_zero(new_max);
            keep[r] = exp2_fast(max[r] - shift[r]);
            max[r] = new_max;
            sum[r] *= keep[r];
        }
        out.each([&](float& x, int r, int) { x *= keep[r]; });
        scores.each([&](float& x, int r, int) {
            x = exp2_fast(fmaf(x, scale, -shift[r]));
            sum[r] += x;
        });
    }

    // Divides `out` by the rows' sums, and turns `max` into their natural log-sum-exp.
    template <int D>
    DEVICE void finish(Accumulator<ROWS, D>& out) {
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            const float total = warp_sum(sum[r], 4);
            max[r] = max[r] * LN2 + logf(total);
            sum[r] = total == 0 ? 0 : 1 / total;
        }
        out.each([&](float& x, int r, int) { x *= sum[r]; });
    }
};

template <int D>
__global__ void __launch_bounds__(Forward<D>::BLOCK) flash_forward_kernel(ForwardArgs a) {
    constexpr int ROWS = Forward<D>::ROWS;
    constexpr int KEYS = Forward<D>::KEYS;
    constexpr int BLOCK = Forward<D>::BLOCK;
    auto& smem = shared_memory<typename Forward<D>::Shared>();
    const AttentionShape& s = a.shape;
    const auto [head, queries] = work_of_block(s.tokens, s.heads, true);
    const Span keys = keys_of(a.ranges, queries);
    const Span common = common_keys(a.ranges, queries);
    const int my_first = queries.first + ROWS * warp_id();
    const Head<const bf16> k = key_head(a.kv, s, kv_head_of(s, head));
    const Head<const bf16> v = value_head(a.kv, s, kv_head_of(s, head));
    const float scale = scale_for_exp2(s);

    if (keys.first < keys.end) {
        smem.q.template fetch<BLOCK>(query_head(a.q, s, head), queries.first, queries.end,
                                     s.head_size);
        smem.k.template fetch<BLOCK>(k, keys.first, keys.end, s.head_size);
    }
    const RowsOf<Tile<OWNED, D>> q = {smem.q, ROWS * warp_id()};
    Accumulator<ROWS, D> out;
    Softmax<ROWS> softmax;
    for (int at = keys.first; at < keys.end; at += KEYS) {
        await_copies();
        smem.v.template fetch<BLOCK>(v, at, keys.end, s.head_size);
        Accumulator<ROWS, KEYS> scores;
        add_product_transposed(scores, q, smem.k);

        await_copies();
        if (at + KEYS < keys.end) {
            smem.k.template fetch<BLOCK>(k, at + KEYS, keys.end, s.head_size);
        }
        if (at < common.first || at + KEYS > common.end) {
            apply_mask(scores, a.ranges, my_first, queries.end - 1, at, -INFINITY);
        }
        softmax.update(scores, out, scale);
        add_product(out, rounded(scores), smem.v);
    }

    softmax.finish(out);
    out.template write<false>(query_head(a.out, s, head), my_first, queries.end, s.head_size, 1);
    UNROLLED for (int r = 0; r < ROWS / 8; r++) {
        if (my_first + row_at(r) < queries.end && col_at(0) == 0) {
            a.lse[(int64_t)(my_first + row_at(r)) * s.heads + head] = softmax.max[r];
        }
    }
}

template <int D>
static void run_forward(const ForwardArgs& a) {
    launch<Forward<D>>(flash_forward_kernel<D>, grid_for(a.shape.tokens, a.shape.heads), a);
}

void flash_forward(const ForwardArgs* args) {
    (args->shape.head_size <= 64 ? run_forward<64> : run_forward<128>)(*args);
}
