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
    static constexpr int ROWS = 32;                 // queries of a warp
    static constexpr int KEYS = D == 64 ? 96 : 48;  // at a time: 128 and 64 would spill registers
    static constexpr int BLOCK = OWNED / ROWS * WARP;
    struct Shared {
        Tile<OWNED, D> q;
        Tile<KEYS, D> k, v;
        Mask mask;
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
        float shift[ROWS / 8] = {};
        float keep[ROWS / 8];
        bool risen = false;
        scores.each([&](float& x, int r, int c) { shift[r] = c ? fmaxf(shift[r], x) : x; });
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            const float new_max = fmaxf(max[r], scale * warp_max(shift[r], 4));
            shift[r] = finite_or_zero(new_max);
            keep[r] = new_max > max[r] ? exp2_fast(max[r] - new_max) : 1;
            risen |= new_max > max[r];
            max[r] = new_max;
            sum[r] *= keep[r];
        }
        if (__any_sync(ALL_LANES, risen)) {  // ever more rarely, as the row goes on
            out.each([&](float& x, int r, int) { x *= keep[r]; });
        }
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
__global__ void __launch_bounds__(Forward<D>::BLOCK) flash_forward_kernel(Attention a) {
    constexpr int ROWS = Forward<D>::ROWS;
    constexpr int KEYS = Forward<D>::KEYS;
    constexpr int BLOCK = Forward<D>::BLOCK;
    auto& smem = shared_memory<typename Forward<D>::Shared>();
    const Work work = work_of_block(a.tokens, a.heads, true);
    const Span queries = work.tokens;
    const Span keys = keys_of(a.ranges, queries);
    const int warp = warp_id();
    const int kv_head = a.kv_head_of(work.head);
    const Heads<const bf16> k = a.k.head(kv_head);
    const Heads<const bf16> v = a.v.head(kv_head);

    smem.mask.fetch(a.ranges, queries);
    smem.q.template fetch<BLOCK>(a.q.head(work.head), queries.first, queries.end);
    smem.k.template fetch<BLOCK>(k, keys.first, keys.end);
    const RowsOf<Tile<OWNED, D>> q = {smem.q, ROWS * warp};
    Accumulator<ROWS, D> out;
    Softmax<ROWS> softmax;
    int at = keys.first;
    do {  // with no keys, on one tile that is all masked
        await_copies();
        smem.v.template fetch<BLOCK>(v, at, keys.end);
        Accumulator<ROWS, KEYS> scores;
        add_product_transposed(scores, q, smem.k);

        await_copies();
        if (at + KEYS < keys.end) {
            smem.k.template fetch<BLOCK>(k, at + KEYS, keys.end);
        }
        smem.mask.apply(scores, ROWS * warp, at, -INFINITY);
        softmax.update(scores, out, a.scale_log2);
        add_product(out, rounded(scores), smem.v);
        at += KEYS;
    } while (at < keys.end);

    softmax.finish(out);
    const Span mine = work.tokens_of_warp(ROWS);
    UNROLLED for (int r = 0; r < ROWS / 8; r++) {
        if (mine.first + row_at(r) < mine.end && col_at(0) == 0) {
            *a.lse.head(work.head)[mine.first + row_at(r)] = softmax.max[r];
        }
    }
    out.template write<false>(a.out.head(work.head), mine, 1);
}

template <int D>
static void run_forward(const Attention& a) {
    launch(flash_forward_kernel<D>, grid_for(a.tokens, a.heads), Forward<D>::BLOCK,
           sizeof(typename Forward<D>::Shared), a);
}

void flash_forward(const Attention& a) {
    (a.size <= 64 ? run_forward<64> : run_forward<128>)(a);
}
