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
    struct Stage {
        Tile<KEYS, D> k, v;
    };
    struct Shared {
        union {
            Tile<OWNED, D> owned;  // on its way to the registers
            Stage stages[2];
        };
        Mask mask;
    };
};

template <int D>
__global__ void __launch_bounds__(Dq<D>::BLOCK) flash_dq_kernel(Attention a) {
    constexpr int ROWS = Dq<D>::ROWS;
    constexpr int KEYS = Dq<D>::KEYS;
    constexpr int BLOCK = Dq<D>::BLOCK;
    auto& smem = shared_memory<typename Dq<D>::Shared>();
    const Work work = work_of_block(a.tokens, a.heads, true);
    const Span queries = work.tokens;
    const Span keys = keys_of(a.ranges, queries);
    if (keys.first == keys.end) {
        return;
    }

    float lse[ROWS / 8];
    float delta[ROWS / 8];
    UNROLLED for (int r = 0; r < ROWS / 8; r++) {
        const int query = min(work.tokens_of_warp(ROWS).first + row_at(r), queries.end - 1);
        lse[r] = LOG2E * *a.lse.head(work.head)[query];
        delta[r] = *a.delta.head(work.head)[query];
    }
    smem.mask.fetch(a.ranges, queries);
    const auto q = fetch_operand<ROWS>(smem.owned, a.q.head(work.head), queries);
    const auto dout = fetch_operand<ROWS>(smem.owned, a.dout.head(work.head), queries);

    const int kv_head = a.kv_head_of(work.head);
    const auto fetch = [&](int stage, int at) {
        smem.stages[stage].k.template fetch<BLOCK>(a.k.head(kv_head), at, keys.end);
        smem.stages[stage].v.template fetch<BLOCK>(a.v.head(kv_head), at, keys.end);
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
        p.each([&](float& x, int r, int) { x = exp2_fast(fmaf(x, a.scale_log2, -lse[r])); });
        smem.mask.apply(p, ROWS * warp_id(), at, 0);
        ds.each([&](float& x, int r, int c) { x = p.x[r][c] * (x - delta[r]); });
        add_product(dq, rounded(ds), tiles.k);
    }
    const Span mine = work.tokens_of_warp(ROWS);
    dq.template write<true>(a.dq.head(work.head), mine, a.scale);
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
__global__ void gather_queries_kernel(Query* gathered, Attention a, Span batch) {
    const int query = batch.first + (int)thread_in_grid();
    const int head = (int)blockIdx.y;
    if (query < batch.end) {
        gathered[head * (batch.end - batch.first) + thread_in_grid()] = {
            LOG2E * *a.lse.head(head)[query], *a.delta.head(head)[query],
            keys_of(a.ranges, {query, query + 1})};
    }
}

// At size 64, V stays in shared memory beside K, as the registers are full. At 128 it is the other
// way round, and V only passes through K's place on its way to the registers.
template <int D>
struct Dkv : Backward<D> {
    static constexpr int QUERIES = 32;
    static constexpr bool V_IS_SHARED = D == 64;
    struct Shared {
        Tile<OWNED, D> kv[1 + V_IS_SHARED];
        struct {
            Tile<QUERIES, D> q, dout;
            Query queries[QUERIES];
        } stages[2];
        Tile<OWNED, QUERIES> ds;  // dS^T, only for the atomic dQ
    };
};

// dq[queries] += scale dS K. This sum runs over all the block's keys, so the warps have pooled
// their rows of dS^T in shared memory, and each takes 16 of the D columns.
template <int D, int QUERIES>
DEVICE void add_to_dq(Heads<float> dq, Span queries, float scale, const Tile<OWNED, QUERIES>& ds,
                      const Tile<OWNED, D>& k) {
    const int warp = warp_id();
    Accumulator<QUERIES, 16> share;
    add_product(share, TransposeOf<Tile<OWNED, QUERIES>>{ds}, k, 16 * warp);

    // The lanes of two rows trade an element, so that each add covers whole 32-byte sectors.
    // Queries past the end have only zeros, which may as well go to the last one.
    const int odd = row_at(0) % 2;
    const int first = opaque(queries.first + row_at(0) - odd);
    dq.start += 16 * warp + col_at(odd);
    UNROLLED for (int c = 0; c < 4 && 16 * warp + 4 * c < dq.size; c += 2) {
        UNROLLED for (int r = 0; r < QUERIES / 8; r++) {
            const float* pair = &share.x[r][c];
            const float traded = __shfl_xor_sync(ALL_LANES, odd ? pair[0] : pair[1], 4);
            UNROLLED for (int i = 0; i < 2; i++) {
                const int query = min(first + 8 * r + i, queries.end - 1);
                atomicAdd(dq[query] + 4 * c, scale * (i == odd ? pair[i] : traded));
            }
        }
    }
}

template <int D, bool ATOMIC_DQ>
__global__ void __launch_bounds__(Dkv<D>::BLOCK)
    flash_dkv_kernel(Attention a, const Query* gathered, Span batch) {
    constexpr int ROWS = Dkv<D>::ROWS;
    constexpr int QUERIES = Dkv<D>::QUERIES;
    constexpr int BLOCK = Dkv<D>::BLOCK;
    auto& smem = shared_memory<typename Dkv<D>::Shared>();
    const Work work = work_of_block(a.tokens, a.kv_heads, false);
    const Span keys = work.tokens;
    const Span queries = queries_of(a.ranges, keys, batch);
    const Span heads = a.query_heads_of(work.head);
    if (queries.first >= queries.end) {
        return;
    }

    const auto fetch_shared = [&](Tile<OWNED, D>& tile, Heads<const bf16> from) {
        tile.template fetch<BLOCK>(from.head(work.head), keys.first, keys.end);
        return RowsOf<Tile<OWNED, D>>{tile, ROWS * warp_id()};
    };
    const auto v = [&] {
        if constexpr (Dkv<D>::V_IS_SHARED) {
            return fetch_shared(smem.kv[1], a.v);
        } else {
            return fetch_operand<ROWS>(smem.kv[0], a.v.head(work.head), keys);
        }
    }();
    const auto k = fetch_shared(smem.kv[0], a.k);

    // Queries past the end arrive as zeros, which is an empty range.
    const auto fetch = [&](int stage, int head, int at) {
        auto& to = smem.stages[stage];
        to.q.template fetch<BLOCK>(a.q.head(head), at, queries.end);
        to.dout.template fetch<BLOCK>(a.dout.head(head), at, queries.end);
        const int i = (int)threadIdx.x;
        if (i < QUERIES) {
            const Query* from =
                gathered + (unsigned)(head * (batch.end - batch.first) + at - batch.first) + i;
            copy_async(shared_address(&to.queries[i]), from, at + i < queries.end);
        }
    };
    Accumulator<ROWS, D> dk;
    Accumulator<ROWS, D> dv;
    fetch(0, heads.first, queries.first);
    for (int head = heads.first, at = queries.first, stage = 0; head < heads.end; stage ^= 1) {
        const int next_head = head + (at + QUERIES >= queries.end);
        const int next_at = at + QUERIES >= queries.end ? queries.first : at + QUERIES;
        await_copies();
        if (next_head < heads.end) {
            fetch(stage ^ 1, next_head, next_at);
        }
        const auto& tiles = smem.stages[stage];
        const Query* query = tiles.queries;

        Accumulator<ROWS, QUERIES> p;
        Accumulator<ROWS, QUERIES> dp;
        add_product_transposed(p, k, tiles.q);
        add_product_transposed(dp, v, tiles.dout);
        p.each([&](float& x, int, int c) {
            x = exp2_fast(fmaf(x, a.scale_log2, -query[col_at(c)].lse));
        });
        const Span common = {query[QUERIES - 1].visible.first,
                             min(query[0].visible.end, query[QUERIES - 1].visible.end)};
        if (!common.covers(keys.first, OWNED)) {
            const int key = opaque(work.tokens_of_warp(ROWS).first + row_at(0));
            p.each([&](float& x, int r, int c) {
                x = query[col_at(c)].visible.has(key + 8 * r) ? x : 0;
            });
        }
        dp.each([&](float& x, int r, int c) { x = p.x[r][c] * (x - query[col_at(c)].delta); });
        const Operand<ROWS, QUERIES> ds(rounded(dp));
        add_product(dv, rounded(p), tiles.dout);
        add_product(dk, ds, tiles.q);
        if constexpr (ATOMIC_DQ) {
            ds.write(smem.ds, ROWS * warp_id());
            __syncthreads();
            add_to_dq(a.dq.head(head), {at, queries.end}, a.scale, smem.ds, smem.kv[0]);
        }
        head = next_head;
        at = next_at;
    }
    const Span mine = work.tokens_of_warp(ROWS);
    dk.template write<true>(a.dk.head(work.head), mine, a.scale);
    dv.template write<true>(a.dv.head(work.head), mine, 1);
}

// ---------------------------------------------------------------------------------------------

// The queries go in batches that fit the workspace: for 12 heads, of 170K.
template <int D>
static void run_backward(const Attention& a) {
    if (!gpu.atomic_dq) {
        launch(flash_dq_kernel<D>, grid_for(a.tokens, a.heads), Dq<D>::BLOCK,
               sizeof(typename Dq<D>::Shared), a);
    }
    using Shared = typename Dkv<D>::Shared;
    const int bytes = gpu.atomic_dq ? sizeof(Shared) : offsetof(Shared, ds);
    Query* gathered = (Query*)gpu.workspace;
    const int64_t most = GPU_WORKSPACE_BYTES / (int64_t)sizeof(Query) / a.heads / OWNED * OWNED;
    for (int64_t at = 0; at < a.tokens; at += most) {
        const Span batch = {(int)at, (int)min64(at + most, a.tokens)};
        LAUNCH(gather_queries_kernel, dim3(blocks_for(batch.end - at), a.heads), gathered, a,
               batch);
        launch(gpu.atomic_dq ? flash_dkv_kernel<D, true> : flash_dkv_kernel<D, false>,
               grid_for(a.tokens, a.kv_heads), Dkv<D>::BLOCK, bytes, a, (const Query*)gathered,
               batch);
    }
}

void flash_backward(const Attention& a) {
    (a.size <= 64 ? run_backward<64> : run_backward<128>)(a);
}
