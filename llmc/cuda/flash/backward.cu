// FlashAttention's backward pass on tensor cores. With P = exp(S - lse) and dS = P (dP - delta):
//
//   dq kernel    owns queries, streams keys    S = Q K^T      dP = dO V^T      dQ += dS K
//   dkv kernel   owns keys, streams queries    S^T = K Q^T    dP^T = V dO^T    dV += P^T dO
//                                                                              dK += dS^T Q
//
// Each sum stays in one warp's registers from start to end, so the bits are the same on every run.
// The price is seven products for five. With --atomic-dq the dkv kernel runs alone, as in
// FlashAttention-2, and adds each tile's share of dQ to global memory in whatever order they come.
//
// The streamed tiles are double buffered: the next pair arrives while this one is in use.
#include "blocks.cuh"

// Head sizes up to D. The registers bound both a warp's rows and the tokens streamed at a time.
template <int D>
struct Backward {
    static constexpr int ROWS = 2048 / D;
    static constexpr int BLOCK = OWNED / ROWS * WARP;
};

// ---------------------------------------------------------------------------------------------
// dQ

template <int D>
struct Dq : Backward<D> {
    static constexpr int KEYS = D / 2;
    union Shared {
        Tile<OWNED, D> owned;  // on its way to the registers
        struct {
            Tile<KEYS, D> k, v;
        } stages[2];
    };
};

template <int D>
__global__ void __launch_bounds__(Dq<D>::BLOCK) flash_dq_kernel(BackwardArgs a) {
    constexpr int ROWS = Dq<D>::ROWS;
    constexpr int KEYS = Dq<D>::KEYS;
    constexpr int BLOCK = Dq<D>::BLOCK;
    auto& smem = shared_memory<typename Dq<D>::Shared>();
    const AttentionShape& s = a.shape;
    const int size = s.head_size;
    const Work work = work_of_block(s.tokens, s.heads, true);
    const Span queries = work.tokens;
    const Span keys = keys_of(a.ranges, queries);
    if (keys.first == keys.end) {
        return;
    }
    const Span common = common_keys(a.ranges, queries);
    const int my_first = queries.first + ROWS * warp_id();
    const float scale = scale_for_exp2(s);

    float lse[ROWS / 8];
    float delta[ROWS / 8];
    UNROLLED for (int r = 0; r < ROWS / 8; r++) {
        const int64_t query = min(my_first + row_at(r), queries.end - 1);
        lse[r] = LOG2E * a.lse[query * s.heads + work.head];
        delta[r] = a.delta[query * s.heads + work.head];
    }
    const auto q = fetch_operand<ROWS>(smem.owned, query_head(a.q, s, work.head), queries, size);
    const auto dout =
        fetch_operand<ROWS>(smem.owned, query_head(a.dout, s, work.head), queries, size);

    const int kv_head = kv_head_of(s, work.head);
    const auto fetch = [&](int stage, int at) {
        smem.stages[stage].k.template fetch<BLOCK>(key_head(a.kv, s, kv_head), at, keys.end, size);
        smem.stages[stage].v.template fetch<BLOCK>(value_head(a.kv, s, kv_head), at, keys.end, size);
    };
    fetch(0, keys.first);
    Accumulator<ROWS, D> dq;
    for (int at = keys.first, stage = 0; at < keys.end; at += KEYS, stage ^= 1) {
        await_copies();
        if (at + KEYS < keys.end) {
            fetch(stage ^ 1, at + KEYS);
        }
        const auto& tiles = smem.stages[stage];
        Accumulator<ROWS, KEYS> p;
        Accumulator<ROWS, KEYS> ds;
        add_product_transposed(p, q, tiles.k);
        add_product_transposed(ds, dout, tiles.v);
        p.each([&](float& x, int r, int) { x = exp2_fast(fmaf(x, scale, -lse[r])); });
        if (at < common.first || at + KEYS > common.end) {
            apply_mask(p, a.ranges, my_first, queries.end - 1, at, 0);
        }
        ds.each([&](float& x, int r, int c) { x = p.x[r][c] * (x - delta[r]); });
        add_product(dq, rounded(ds), tiles.k);
    }
    dq.template write<true>(query_head(a.dq, s, work.head), my_first, queries.end, size,
                            scale * LN2);
}

// ---------------------------------------------------------------------------------------------
// dK and dV

// What the dkv kernel needs to know of each query that it streams. They are gathered beforehand,
// a head at a time, so that a tile of them is one run of memory.
struct alignas(16) Query {
    float lse, delta;  // lse as a power of two
    Span visible;
};

// gathered is (heads, the queries of `batch`).
__global__ void gather_queries_kernel(Query* gathered, BackwardArgs a, Span batch) {
    const int64_t query = batch.first + thread_in_grid();
    if (query < batch.end) {
        const int64_t row = query * a.shape.heads + blockIdx.y;
        gathered[blockIdx.y * (batch.end - batch.first) + thread_in_grid()] = {
            LOG2E * a.lse[row], a.delta[row], {a.ranges.first[query], a.ranges.end[query]}};
    }
}

template <int D>
struct Dkv : Backward<D> {
    static constexpr int QUERIES = 32;
    struct Shared {
        Tile<OWNED, D> k;  // V passes through here first, on its way to the registers
        struct {
            Tile<QUERIES, D> q, dout;
            Query queries[QUERIES];
        } stages[2];
        Tile<OWNED, QUERIES> ds;  // dS^T, for the atomic dQ
    };
};

// dq[queries] += scale dS K. This sum runs over all the block's keys, so the warps pool their rows
// of dS^T in shared memory, and each then takes 16 of the D columns.
template <int D, int ROWS, int QUERIES>
DEVICE void add_to_dq(Head<float> dq, Span queries, int size, float scale,
                      const Operand<ROWS, QUERIES>& ds, typename Dkv<D>::Shared& smem) {
    UNROLLED for (int row = 0; row < ROWS; row += 8) {
        UNROLLED for (int col = 0; col < QUERIES; col += 8) {
            const uint32_t at = smem.ds.address(row_at(0), col % 16 + col_at(0),
                                                ROWS * warp_id() + row, col / 16 * 16);
            const uint32_t pair = ds.x[row / 16][col / 16][row / 8 % 2 + col / 8 % 2 * 2];
            asm volatile("st.shared.b32 [%0], %1;" : : "r"(at), "r"(pair) : "memory");
        }
    }
    __syncthreads();
    Accumulator<QUERIES, 16> share;
    add_product(share, TransposeOf<Tile<OWNED, QUERIES>>{smem.ds}, smem.k, 16 * warp_id());

    // The lanes of two rows trade an element, so that each add covers whole 32-byte sectors.
    const int odd = row_at(0) % 2;
    const int col = 16 * warp_id() + col_at(odd);
    float* corner = dq[queries.first + row_at(0) - odd] + col;
    UNROLLED for (int r = 0; r < QUERIES / 8; r++) {
        UNROLLED for (int c = 0; c < 4; c += 2) {
            const float* pair = &share.x[r][c];
            const float traded = __shfl_xor_sync(ALL_LANES, odd ? pair[0] : pair[1], 4);
            UNROLLED for (int i = 0; i < 2; i++) {
                if (queries.first + row_at(r) - odd + i < queries.end && col + 4 * c < size) {
                    atomicAdd(corner + (8 * r + i) * dq.pitch + 4 * c,
                              scale * (i == odd ? pair[i] : traded));
                }
            }
        }
    }
}

template <int D, bool ATOMIC_DQ>
__global__ void __launch_bounds__(Dkv<D>::BLOCK)
    flash_dkv_kernel(BackwardArgs a, const Query* gathered, Span batch) {
    constexpr int ROWS = Dkv<D>::ROWS;
    constexpr int QUERIES = Dkv<D>::QUERIES;
    constexpr int BLOCK = Dkv<D>::BLOCK;
    auto& smem = shared_memory<typename Dkv<D>::Shared>();
    const AttentionShape& s = a.shape;
    const int size = s.head_size;
    const Work work = work_of_block(s.tokens, s.kv_heads, false);
    const Span keys = work.tokens;
    const Span queries = queries_of(a.ranges, keys, batch);
    if (queries.first >= queries.end) {
        return;
    }
    const Span heads = query_heads_of(s, work.head);
    const int my_first = keys.first + ROWS * warp_id();
    const float scale = scale_for_exp2(s);

    const auto v = fetch_operand<ROWS>(smem.k, value_head(a.kv, s, work.head), keys, size);
    smem.k.template fetch<BLOCK>(key_head(a.kv, s, work.head), keys.first, keys.end, size);
    const RowsOf<Tile<OWNED, D>> k = {smem.k, ROWS * warp_id()};

    // Queries past the end arrive as zeros, which is an empty range.
    const auto fetch = [&](int stage, int head, int at) {
        auto& to = smem.stages[stage];
        to.q.template fetch<BLOCK>(query_head(a.q, s, head), at, queries.end, size);
        to.dout.template fetch<BLOCK>(query_head(a.dout, s, head), at, queries.end, size);
        const int i = (int)threadIdx.x;
        if (i < QUERIES) {
            const Query* from = gathered + (head * (batch.end - batch.first) + at - batch.first + i);
            copy_async(shared_address(&to.queries[i]), from, at + i < queries.end);
        }
    };
    Accumulator<ROWS, D> dk;
    Accumulator<ROWS, D> dv;
    for (int head = heads.first, stage = 0; head < heads.end; head++) {
        fetch(stage, head, queries.first);
        for (int at = queries.first; at < queries.end; at += QUERIES, stage ^= 1) {
            await_copies();
            if (at + QUERIES < queries.end) {
                fetch(stage ^ 1, head, at + QUERIES);
            }
            const auto& tiles = smem.stages[stage];
            const Query* query = tiles.queries;

            Accumulator<ROWS, QUERIES> p;
            add_product_transposed(p, k, tiles.q);
            p.each([&](float& x, int, int c) { x = exp2_fast(fmaf(x, scale, -query[col_at(c)].lse)); });
            if (query[QUERIES - 1].visible.first > keys.first || at + QUERIES > queries.end ||
                query[0].visible.end < keys.first + OWNED) {
                p.each([&](float& x, int r, int c) {
                    x = query[col_at(c)].visible.has(my_first + row_at(r)) ? x : 0;
                });
            }
            add_product(dv, rounded(p), tiles.dout);

            Accumulator<ROWS, QUERIES> dp;
            add_product_transposed(dp, v, tiles.dout);
            dp.each([&](float& x, int r, int c) { x = p.x[r][c] * (x - query[col_at(c)].delta); });
            const Operand<ROWS, QUERIES> ds(rounded(dp));
            add_product(dk, ds, tiles.q);
            if constexpr (ATOMIC_DQ) {
                add_to_dq<D>(query_head(a.dq, s, head), {at, queries.end}, size, scale * LN2, ds,
                             smem);
            }
        }
    }
    dk.template write<true>(key_head(a.dkv, s, work.head), my_first, keys.end, size, scale * LN2);
    dv.template write<true>(value_head(a.dkv, s, work.head), my_first, keys.end, size, 1);
}

// ---------------------------------------------------------------------------------------------

// The queries go in batches that fit the workspace: for 12 heads, of 170K.
template <int D>
static void run_backward(const BackwardArgs& a) {
    const AttentionShape& s = a.shape;
    if (!gpu.atomic_dq) {
        launch<Dq<D>>(flash_dq_kernel<D>, grid_for(s.tokens, s.heads), a);
    }
    Query* gathered = (Query*)gpu.workspace;
    const int64_t most = WORKSPACE_BYTES / (int64_t)sizeof(Query) / s.heads / OWNED * OWNED;
    for (int64_t at = 0; at < s.tokens; at += most) {
        const Span batch = {(int)at, (int)min64(at + most, s.tokens)};
        LAUNCH(gather_queries_kernel, dim3(blocks_for(batch.end - at), s.heads), gathered, a, batch);
        launch<Dkv<D>>(gpu.atomic_dq ? flash_dkv_kernel<D, true> : flash_dkv_kernel<D, false>,
                       grid_for(s.tokens, s.kv_heads), a, (const Query*)gathered, batch);
    }
}

void flash_backward(const BackwardArgs* args) {
    (args->shape.head_size <= 64 ? run_backward<64> : run_backward<128>)(*args);
}
