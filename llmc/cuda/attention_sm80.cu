// FlashAttention-2 (Dao, 2023) on the tensor cores of Ampere and later GPUs, in bf16. Read the
// plain kernels first: they are the same algorithm. Here the data moves like this:
//
//   global memory --cp.async--> Tile in shared memory --ldmatrix--> Fragment --mma--> Accumulator
//                                                                      ^--round to bf16--+
//
// The kernels use nearly all 255 registers of a thread, so a small edit can cause spills.
// `make test-gpusim ONLY=tuning` checks for them.
#include "attention.cuh"

constexpr float LOG2E = (float)M_LOG2E;

// ---------------------------------------------------------------------------------------------
// Tiles in shared memory

// A row-major bf16 matrix, stored in chunks of 16 bytes. ldmatrix reads one chunk from each of 8
// rows, and these would all be in the same banks. So the tile is swizzled: the index of a chunk in
// its row is XORed with the index of the row.
template <int ROWS, int COLS>
struct alignas(128) Tile {
    static constexpr int CHUNKS = COLS / 8;                   // in a row
    static constexpr int SWIZZLED = CHUNKS < 8 ? CHUNKS : 8;  // chunks that change places
    bf16 elements[ROWS * COLS];

    // Returns the address of the element (row + row_offset, col + col_offset). The offsets are
    // multiples of 8 and of 16, and `col` is below 16. Constant offsets are almost free.
    DEVICE uint32_t address(unsigned row, unsigned col, unsigned row_offset,
                            unsigned col_offset = 0) const {
        const unsigned swizzled =
            (row * COLS + col) ^ (row / (8 / SWIZZLED) % SWIZZLED * 8) ^ (col_offset % 64);
        const unsigned offset = row_offset * COLS + col_offset / 64 * 64;
        return shared_address(elements) + opaque(2 * swizzled) + 2 * offset;
    }

    // All threads of the block start to copy ROWS tokens, beginning at `first`. Rows past token
    // `end` become zero. So do columns past the head size, which pads smaller heads.
    template <int BLOCK_SIZE>
    DEVICE void load_async(Heads<const bf16> head, int first, int end) {
        const int row = (int)(threadIdx.x / CHUNKS);
        const int col = (int)(threadIdx.x % CHUNKS) * 8;
        const int rows_left = col < head.head_size ? end - first - row : 0;
        const bf16* src = head[first] + opaque(row * head.pitch + col);
        UNROLLED for (int r = 0; r < ROWS; r += BLOCK_SIZE / CHUNKS) {
            cp_async(address(row, col, r), src, r < rows_left);
            src += BLOCK_SIZE / CHUNKS * head.pitch;
        }
    }

    // Loads the 16 x 16 part at (first_row + row, col). The order of its 8 x 8 blocks is top left,
    // bottom left, top right, bottom right, or if ROW_MAJOR top left, top right, and so on.
    template <bool ROW_MAJOR, bool TRANSPOSED>
    DEVICE void load_fragment(Fragment& x, int row, int col, int first_row = 0) const {
        const int inner = lane_id() & 8;
        const int outer = lane_id() / 16 * 8;
        ldmatrix<TRANSPOSED>(x, address(first_row + lane_id() % 8 + (ROW_MAJOR ? outer : inner),
                                        ROW_MAJOR ? inner : outer, row, col));
    }
};

// ---------------------------------------------------------------------------------------------
// A warp's matmuls, C += A B. C is an Accumulator and B is a Tile. A is anything that has a
// get_fragment method: another Accumulator, or one of the next three types.

// The rows of a tile, beginning at `first`.
template <class T>
struct RowsOf {
    const T& tile;
    int first;
    DEVICE void get_fragment(Fragment& a, int row, int col) const {
        tile.template load_fragment<false, false>(a, row, col, first);
    }
};

template <class T>
struct TransposeOf {
    const T& tile;
    DEVICE void get_fragment(Fragment& a, int row, int col) const {
        tile.template load_fragment<true, true>(a, col, row);
    }
};

// A copy of another A operand that stays in registers.
template <int ROWS, int COLS>
struct RegisterTile {
    Fragment x[ROWS / 16][COLS / 16];

    template <class A>
    DEVICE explicit RegisterTile(const A& source) {
        UNROLLED for (int row = 0; row < ROWS; row += 16) {
            UNROLLED for (int col = 0; col < COLS; col += 16) {
                source.get_fragment(x[row / 16][col / 16], row, col);
            }
        }
    }

    DEVICE void get_fragment(Fragment& a, int row, int col) const {
        UNROLLED for (int i = 0; i < 4; i++) {
            a[i] = x[row / 16][col / 16][i];
        }
    }

    DEVICE void store_to(Tile<BLOCK_TOKENS, COLS>& tile, int first_row) const {
        UNROLLED for (int i = 0; i < ROWS * COLS / 64; i++) {  // each 8 x 8 block
            const int row = i % (ROWS / 8) * 8;
            const int col = i / (ROWS / 8) * 8;
            st_shared(
                tile.address(first_row + lane_row(0), col % 16 + lane_col(0), row, col / 16 * 16),
                x[row / 16][col / 16][row / 8 % 2 + col / 8 % 2 * 2]);
        }
    }
};

// Loads the thread block's tokens through `buffer`, and returns this warp's rows in registers.
template <int ROWS, int D>
DEVICE RegisterTile<ROWS, D> load_to_registers(Tile<BLOCK_TOKENS, D>& buffer,
                                               Heads<const bf16> head, Span tokens) {
    buffer.template load_async<BLOCK_TOKENS / ROWS * WARP>(head, tokens.first, tokens.end);
    cp_async_wait_and_sync();
    const RegisterTile<ROWS, D> rows(RowsOf<Tile<BLOCK_TOKENS, D>>{buffer, ROWS * warp_id()});
    __syncthreads();
    return rows;
}

// c (M, N) += a (M, K) b (K, N), where load_b loads the fragment of b at (k, n). Each fragment of b
// is loaded once and used for all M rows, so a warp gets as many rows as its registers allow.
template <int K, int M, int N, class A, class LoadB>
DEVICE void warp_matmul(Accumulator<M, N>& c, const A& a, LoadB load_b) {
    UNROLLED for (int k = 0; k < K; k += 16) {
        Fragment a_reg[M / 16];
        UNROLLED for (int m = 0; m < M; m += 16) {
            a.get_fragment(a_reg[m / 16], m, k);
        }
        UNROLLED for (int n = 0; n < N; n += 16) {
            Fragment b_reg;
            load_b(b_reg, k, n);
            UNROLLED for (int m = 0; m < M; m += 16) {
                c.mma(m, n, a_reg[m / 16], b_reg);
                c.mma(m, n + 8, a_reg[m / 16], b_reg + 2);
            }
        }
    }
}

// c += a b, using the N columns of b that begin at `first_col`.
template <int M, int N, class A, int K, int B_COLS>
DEVICE void mma_AB(Accumulator<M, N>& c, const A& a, const Tile<K, B_COLS>& b, int first_col = 0) {
    warp_matmul<K>(c, a, [&](Fragment& x, int k, int n) {
        b.template load_fragment<false, true>(x, k, first_col + n);
    });
}

// c += a b^T
template <int M, int N, class A, int K>
DEVICE void mma_ABt(Accumulator<M, N>& c, const A& a, const Tile<N, K>& b) {
    warp_matmul<K>(
        c, a, [&](Fragment& x, int k, int n) { b.template load_fragment<true, false>(x, n, k); });
}

// ---------------------------------------------------------------------------------------------
// Thread blocks: their order, their tokens and their mask

template <class Shared>
DEVICE Shared& shared_memory() {
    extern __shared__ __align__(128) char memory[];
    return *reinterpret_cast<Shared*>(memory);
}

// Returns the number of this thread block's piece. It comes before any other use of shared memory.
DEVICE unsigned take_number(Counters* counters) {
    unsigned& slot = shared_memory<unsigned>();
    if (threadIdx.x == 0) {
        slot = counters->take_number();
    }
    __syncthreads();
    const unsigned number = slot;
    __syncthreads();
    return uniform((int)number);
}

struct BlockWork {
    Piece piece;
    Span tokens;

    // The loops have no registers to keep this in, so the kernels compute it again afterwards.
    DEVICE BlockWork(const Schedule& schedule, unsigned number, int all_tokens)
        : piece(schedule_piece(&schedule, opaque(number))),
          tokens{piece.tile * BLOCK_TOKENS, min((piece.tile + 1) * BLOCK_TOKENS, all_tokens)} {
    }

    DEVICE Span warp_tokens(int rows) const {
        return {tokens.first + rows * warp_id(), tokens.end};
    }
};

// An SM of a consumer GPU has 100 KiB of shared memory, and each thread block takes 1 KiB more than
// it asks for. Blocks of four warps must fit twice, or too few warps are left to hide latency.
constexpr int HALF_OF_A_CONSUMER_SM = 49 << 10;

template <class... Args>
static void launch_pieces(void (*kernel)(Attention, Schedule, Counters*, Args...), int threads,
                          int shared_bytes, const Attention& a, Schedule schedule, Args... args) {
    device_fill(gpu.workspace, 0, sizeof(Counters));
    launch(kernel, schedule_length(&schedule), threads, shared_bytes, a, schedule,
           (Counters*)gpu.workspace, args...);
}

// The key ranges of a thread block's queries, in shared memory.
struct Mask {
    Span visible[BLOCK_TOKENS];

    // They can be read after the next __syncthreads.
    DEVICE void load(KeyRanges ranges, Span queries) {
        if (threadIdx.x < BLOCK_TOKENS) {
            const int query = min(queries.first + (int)threadIdx.x, queries.end - 1);
            visible[threadIdx.x] = keys_of(ranges, {query, query + 1});
        }
    }

    // Sets the masked scores to `fill`. The first score is that of the block's query `row` and of
    // `key`. Most tiles need no masking, because they lie within the ranges of all the queries.
    template <int ROWS, int COLS>
    DEVICE void apply(Accumulator<ROWS, COLS>& scores, int row, int key, float fill) const {
        const Span seen_by_all = {visible[BLOCK_TOKENS - 1].first, visible[0].end};
        if (!seen_by_all.contains_all(key, COLS)) {
            const Span* lane_ranges = visible + opaque(row + lane_row(0));
            const int lane_key = opaque(key + lane_col(0));
            scores.for_each([&](float& x, int r, int c) {
                x = lane_ranges[8 * r].contains(lane_key + c / 2 * 8 + c % 2) ? x : fill;
            });
        }
    }
};

// ---------------------------------------------------------------------------------------------
// The forward pass
//
// A thread block owns 128 queries of one head. Each warp owns 32 of them, so the warps never
// exchange results. The tile of V is loaded while that of K is in use, and the other way round:
//
//   tensor cores   S = Q K0^T | softmax, out += P V0 | S = Q K1^T | softmax, out += P V1
//   cp.async       V0         | K1                   | V1         | K2

// Each kernel has a struct with its tile sizes and its shared memory, for head sizes up to D.
template <int D, int KEYS>  // the keys in a tile
struct Forward {
    static constexpr int ROWS = 32;  // queries of a warp
    static constexpr int BLOCK_SIZE = BLOCK_TOKENS / ROWS * WARP;
    Tile<BLOCK_TOKENS, D> q;
    Tile<KEYS, D> k, v;
    Mask mask;
};

template <int D, int KEYS>
__global__ void __launch_bounds__(Forward<D, KEYS>::BLOCK_SIZE)
    flash_forward_kernel(Attention a, Schedule schedule, Counters* counters) {
    constexpr int ROWS = Forward<D, KEYS>::ROWS;
    constexpr int BLOCK_SIZE = Forward<D, KEYS>::BLOCK_SIZE;
    auto& smem = shared_memory<Forward<D, KEYS>>();
    const unsigned number = take_number(counters);
    const BlockWork work(schedule, number, a.queries);
    const Span queries = work.tokens;
    const Span keys = keys_of(a.ranges, queries);
    const int warp = warp_id();
    const int kv_head = a.kv_head_of(work.piece.head);
    const Heads<const bf16> k = a.k.head(kv_head);
    const Heads<const bf16> v = a.v.head(kv_head);
    const int stride = schedule.pieces * KEYS;
    int key = keys.first + work.piece.index * KEYS;

    smem.mask.load(a.ranges, queries);
    smem.q.template load_async<BLOCK_SIZE>(a.q.head(work.piece.head), queries.first, queries.end);
    smem.k.template load_async<BLOCK_SIZE>(k, key, keys.end);
    const RowsOf<Tile<BLOCK_TOKENS, D>> q = {smem.q, ROWS * warp};
    Accumulator<ROWS, D> out;
    OnlineSoftmax<ROWS> softmax;
    do {  // if there are no keys, this runs once on a fully masked tile
        cp_async_wait_and_sync();
        smem.v.template load_async<BLOCK_SIZE>(v, key, keys.end);
        Accumulator<ROWS, KEYS> scores;
        mma_ABt(scores, q, smem.k);

        cp_async_wait_and_sync();
        if (key + stride < keys.end) {
            smem.k.template load_async<BLOCK_SIZE>(k, key + stride, keys.end);
        }
        smem.mask.apply(scores, ROWS * warp, key, -INFINITY);
        softmax.update_max(scores, a.scale_log2);
        softmax.rescale(out);
        softmax.exponentiate(scores, a.scale_log2);
        mma_AB(out, scores, smem.v);
        key += stride;
    } while (key < keys.end);

    const BlockWork again(schedule, number, a.queries);
    write_output(a, again.piece.head, again.warp_tokens(ROWS), out, softmax,
                 {counters, schedule, again.piece}, BLOCK_SIZE / WARP);
}

template <int D, int KEYS>
static void launch_forward(const Attention& a) {
    using F = Forward<D, KEYS>;
    launch_pieces(flash_forward_kernel<D, KEYS>, F::BLOCK_SIZE, sizeof(F), a,
                  a.by_queries(BLOCK_TOKENS, !a.is_only_block()));
}

// Tiles of 128 and 64 keys would spill registers.
void ampere_forward(const Attention& a) {
    const bool is_consumer_gpu = gpu.properties.sharedMemPerMultiprocessor <= 100 << 10;
    static_assert(sizeof(Forward<128, 32>) <= HALF_OF_A_CONSUMER_SM);
    if (a.head_size <= 64) {
        launch_forward<64, 96>(a);
    } else if (is_consumer_gpu) {
        launch_forward<128, 32>(a);
    } else {
        launch_forward<128, 48>(a);
    }
}

// ---------------------------------------------------------------------------------------------
// The backward pass. With P = exp(S - lse) and dS = P (dP - delta):
//
//   dq kernel    owns queries, loops over keys   S = Q K^T     dP = dO V^T     dQ += dS K
//   dkv kernel   owns keys, loops over queries   S^T = K Q^T   dP^T = V dO^T   dV += P^T dO
//                                                                              dK += dS^T Q
//
// Each sum stays in one warp's registers until it is complete, so every run gives the same bits.
// This takes seven matmuls instead of five. With --atomic-dq only the dkv kernel runs, as in
// FlashAttention-2, and it adds each tile's part of dQ to global memory in no fixed order.
//
// Both loops have two stages: the next tiles are loaded while the current ones are in use. The
// number of registers limits both the rows of a warp and the tokens in a tile.

template <int D>
struct Dq {
    static constexpr int ROWS = 2048 / D;  // queries of a warp
    static constexpr int KEYS = D / 2;     // in a tile
    static constexpr int BLOCK_SIZE = BLOCK_TOKENS / ROWS * WARP;
    struct Stage {
        Tile<KEYS, D> k, v;
    };
    union {
        Tile<BLOCK_TOKENS, D> buffer;  // Q and dO pass through it to the registers
        Stage stages[2];
    };
    Mask mask;
};

template <int D>
__global__ void __launch_bounds__(Dq<D>::BLOCK_SIZE)
    flash_dq_kernel(Attention a, Schedule schedule, Counters* counters) {
    constexpr int ROWS = Dq<D>::ROWS;
    constexpr int KEYS = Dq<D>::KEYS;
    constexpr int BLOCK_SIZE = Dq<D>::BLOCK_SIZE;
    auto& smem = shared_memory<Dq<D>>();
    const unsigned number = take_number(counters);
    const BlockWork work(schedule, number, a.queries);
    const int head = work.piece.head;
    const Span queries = work.tokens;
    const Span keys = keys_of(a.ranges, queries);
    if (keys.first == keys.end && !a.is_first && !a.is_last) {  // for all the tile's pieces
        return;
    }

    float lse[ROWS / 8];
    float delta[ROWS / 8];
    UNROLLED for (int r = 0; r < ROWS / 8; r++) {
        const int query = min(work.warp_tokens(ROWS).first + lane_row(r), queries.end - 1);
        lse[r] = LOG2E * *a.lse.head(head)[query];
        delta[r] = *a.delta.head(head)[query];
    }
    smem.mask.load(a.ranges, queries);
    const auto q = load_to_registers<ROWS>(smem.buffer, a.q.head(head), queries);
    const auto dout = load_to_registers<ROWS>(smem.buffer, a.dout.head(head), queries);

    const int kv_head = a.kv_head_of(head);
    const auto load_stage = [&](int stage, int key) {
        smem.stages[stage].k.template load_async<BLOCK_SIZE>(a.k.head(kv_head), key, keys.end);
        smem.stages[stage].v.template load_async<BLOCK_SIZE>(a.v.head(kv_head), key, keys.end);
    };
    const int first_key = keys.first + work.piece.index * KEYS;
    const int stride = schedule.pieces * KEYS;
    if (first_key < keys.end) {
        load_stage(0, first_key);
    }
    Accumulator<ROWS, D> dq;
    for (int key = first_key, stage = 0; key < keys.end; key += stride, stage ^= 1) {
        cp_async_wait_and_sync();
        if (key + stride < keys.end) {
            load_stage(stage ^ 1, key + stride);
        }
        const auto& tiles = smem.stages[stage];
        Accumulator<ROWS, KEYS> p;   // first S, then P
        Accumulator<ROWS, KEYS> ds;  // first dP, then dS
        mma_ABt(p, q, tiles.k);
        mma_ABt(ds, dout, tiles.v);
        p.for_each([&](float& x, int r, int) { x = exp2_fast(fmaf(x, a.scale_log2, -lse[r])); });
        smem.mask.apply(p, ROWS * warp_id(), key, 0);
        ds.for_each([&](float& x, int r, int c) { x = p.x[r][c] * (x - delta[r]); });
        mma_AB(dq, ds, tiles.k);
    }

    const BlockWork again(schedule, number, a.queries);
    const Turn turn(counters, schedule, again.piece);
    turn.begin(BLOCK_SIZE / WARP);
    add_term(a.dq, again.piece.head, again.warp_tokens(ROWS), dq, a.is_first && turn.is_first(),
             a.is_last && turn.is_last, a.scale);
    turn.end();
}

// What the dkv kernel needs for each query. A small kernel first gathers these into an array of
// shape (heads, the queries of `chunk`), so that those of a tile are contiguous in memory.
struct alignas(16) QueryStats {
    float lse, delta;  // lse is in base 2
    Span visible;
};

__global__ void query_stats_kernel(QueryStats* stats, Attention a, Span chunk) {
    const int query = chunk.first + (int)global_thread_id();
    const int head = (int)blockIdx.y;
    if (query < chunk.end) {
        stats[head * (chunk.end - chunk.first) + global_thread_id()] = {
            LOG2E * *a.lse.head(head)[query], *a.delta.head(head)[query],
            keys_of(a.ranges, {query, query + 1})};
    }
}

// What a thread block of the dkv kernel loops over.
struct DkvRange {
    unsigned number;
    Span keys, queries, heads;
};

// K stays in shared memory. At head size 64 so does V, because the registers are full. At 128 it is
// shared memory that is full, so V passes through K's tile to the registers.
template <int D>
struct Dkv {
    static constexpr int ROWS = 2048 / D;  // keys of a warp
    static constexpr int QUERIES = 32;     // in a tile
    static constexpr int BLOCK_SIZE = BLOCK_TOKENS / ROWS * WARP;
    static constexpr bool V_IN_SMEM = D == 64;
    Tile<BLOCK_TOKENS, D> kv[1 + V_IN_SMEM];
    struct {
        Tile<QUERIES, D> q, dout;
        QueryStats stats[QUERIES];
    } stages[2];

    // The rest is allocated only for --atomic-dq, whose loop has no registers for its range.
    Tile<BLOCK_TOKENS, QUERIES> ds;  // dS^T
    DkvRange range;
};

// dq[queries] += scale dS K. This sum is over all keys of the thread block, so every warp has
// stored its rows of dS^T in shared memory. Each warp now computes 16 of the D columns.
template <int D, int QUERIES>
DEVICE void atomic_add_dq(Heads<float> dq, Span queries, float scale,
                          const Tile<BLOCK_TOKENS, QUERIES>& ds, const Tile<BLOCK_TOKENS, D>& k) {
    const int warp = warp_id();
    Accumulator<QUERIES, 16> partial;
    mma_AB(partial, TransposeOf<Tile<BLOCK_TOKENS, QUERIES>>{ds}, k, opaque(16 * warp));

    // The lanes of two rows swap an element, so that each atomic add covers whole 32-byte sectors.
    // The rows past the last query are zero, so it is harmless to add them to the last query.
    const int odd = lane_row(0) % 2;
    const int first = opaque(queries.first + lane_row(0) - odd);
    dq.data += 16 * warp + lane_col(odd);
    UNROLLED for (int c = 0; c < 4 && 16 * warp + 4 * c < dq.head_size; c += 2) {
        UNROLLED for (int r = 0; r < QUERIES / 8; r++) {
            const float* pair = &partial.x[r][c];
            const float swapped = __shfl_xor_sync(ALL_LANES, odd ? pair[0] : pair[1], 4);
            UNROLLED for (int i = 0; i < 2; i++) {
                const int query = min(first + 8 * r + i, queries.end - 1);
                atomicAdd(dq[query] + 4 * c, scale * (i == odd ? pair[i] : swapped));
            }
        }
    }
}

// Adds the range's part of dK and dV. It takes every `stride`-th query as the start of a tile.
template <int D, bool ATOMIC_DQ, int ROWS>
DEVICE void dkv_loop(Accumulator<ROWS, D>& dk, Accumulator<ROWS, D>& dv, const Attention& a,
                     const DkvRange& range, int stride, const QueryStats* all_stats, Span chunk) {
    constexpr int QUERIES = Dkv<D>::QUERIES;
    constexpr int BLOCK_SIZE = Dkv<D>::BLOCK_SIZE;
    auto& smem = shared_memory<Dkv<D>>();
    const Span& keys = range.keys;
    const Span& queries = range.queries;
    const Span& heads = range.heads;
    const int kv_head = a.kv_head_of(heads.first);

    const auto load_to_smem = [&](Tile<BLOCK_TOKENS, D>& tile, Heads<const bf16> src) {
        tile.template load_async<BLOCK_SIZE>(src.head(kv_head), keys.first, keys.end);
        return RowsOf<Tile<BLOCK_TOKENS, D>>{tile, ROWS * warp_id()};
    };
    const auto v = [&] {
        if constexpr (Dkv<D>::V_IN_SMEM) {
            return load_to_smem(smem.kv[1], a.v);
        } else {
            return load_to_registers<ROWS>(smem.kv[0], a.v.head(kv_head), keys);
        }
    }();
    const auto k = load_to_smem(smem.kv[0], a.k);

    // Queries past the end are loaded as zeros, which gives them an empty key range.
    const auto load_stage = [&](int stage, int head, int query) {
        auto& tiles = smem.stages[stage];
        tiles.q.template load_async<BLOCK_SIZE>(a.q.head(head), query, queries.end);
        tiles.dout.template load_async<BLOCK_SIZE>(a.dout.head(head), query, queries.end);
        const int i = (int)threadIdx.x;
        if (i < QUERIES) {
            const QueryStats* src =
                all_stats + (unsigned)(head * (chunk.end - chunk.first) + query - chunk.first) + i;
            cp_async(shared_address(&tiles.stats[i]), src, query + i < queries.end);
        }
    };
    load_stage(0, heads.first, queries.first);
    // One loop goes over the query tiles of all these heads.
    for (int head = heads.first, query = queries.first, stage = 0; head < heads.end; stage ^= 1) {
        const int next_head = head + (query + stride >= queries.end);
        const int next_query = query + stride >= queries.end ? queries.first : query + stride;
        cp_async_wait_and_sync();
        if (next_head < heads.end) {
            load_stage(stage ^ 1, next_head, next_query);
        }
        const auto& tiles = smem.stages[stage];
        const QueryStats* stats = tiles.stats;

        Accumulator<ROWS, QUERIES> p;   // first S^T, then P^T
        Accumulator<ROWS, QUERIES> dp;  // first dP^T, then dS^T
        mma_ABt(p, k, tiles.q);
        mma_ABt(dp, v, tiles.dout);
        p.for_each([&](float& x, int, int c) {
            x = exp2_fast(fmaf(x, a.scale_log2, -stats[lane_col(c)].lse));
        });
        const Span seen_by_all = {stats[QUERIES - 1].visible.first,
                                  min(stats[0].visible.end, stats[QUERIES - 1].visible.end)};
        if (!seen_by_all.contains_all(keys.first, BLOCK_TOKENS)) {
            const int key = opaque(keys.first + ROWS * warp_id() + lane_row(0));
            p.for_each([&](float& x, int r, int c) {
                x = stats[lane_col(c)].visible.contains(key + 8 * r) ? x : 0;
            });
        }
        dp.for_each(
            [&](float& x, int r, int c) { x = p.x[r][c] * (x - stats[lane_col(c)].delta); });
        const RegisterTile<ROWS, QUERIES> ds(dp);
        if constexpr (ATOMIC_DQ) {
            ds.store_to(smem.ds, ROWS * warp_id());
        }
        mma_AB(dv, p, tiles.dout);
        mma_AB(dk, ds, tiles.q);
        if constexpr (ATOMIC_DQ) {
            __syncthreads();
            atomic_add_dq(a.dq.partial.head(head), {query, queries.end}, a.scale, smem.ds,
                          smem.kv[0]);
        }
        head = next_head;
        query = next_query;
    }
}

template <int D, bool ATOMIC_DQ>
__global__ void __launch_bounds__(Dkv<D>::BLOCK_SIZE)
    flash_dkv_kernel(Attention a, Schedule schedule, Counters* counters,
                     const QueryStats* all_stats, Span chunk) {
    constexpr int ROWS = Dkv<D>::ROWS;
    constexpr int QUERIES = Dkv<D>::QUERIES;
    const unsigned number = take_number(counters);
    const BlockWork work(schedule, number, a.keys);
    DkvRange in_registers = {number, work.tokens, queries_of(a.ranges, work.tokens, chunk),
                             a.query_heads_of(work.piece.head)};
    in_registers.queries.first += work.piece.index * QUERIES;
    DkvRange& range = ATOMIC_DQ ? shared_memory<Dkv<D>>().range : in_registers;
    if constexpr (ATOMIC_DQ) {
        range = in_registers;  // every thread stores the same
        __syncthreads();
    }

    Accumulator<ROWS, D> dk;
    Accumulator<ROWS, D> dv;
    if (range.queries.first < range.queries.end) {
        dkv_loop<D, ATOMIC_DQ>(dk, dv, a, range, schedule.pieces * QUERIES, all_stats, chunk);
    }
    const BlockWork again(schedule, range.number, a.keys);
    write_dkv(a, again.piece.head, again.warp_tokens(ROWS), dk, dv, a.scale,
              {counters, schedule, again.piece}, chunk);
}

template <int D>
static void launch_backward(const Attention& a) {
    if (!a.atomic_dq) {
        launch_pieces(flash_dq_kernel<D>, Dq<D>::BLOCK_SIZE, sizeof(Dq<D>), a,
                      a.by_queries(BLOCK_TOKENS, true));
    } else if (a.is_first) {
        device_fill(a.dq.partial.data, 0, (int64_t)sizeof(float) * a.queries * a.dq.partial.pitch);
    }
    // The queries go in chunks whose QueryStats fit in the workspace: 170K queries with 12 heads.
    QueryStats* stats = (QueryStats*)((Counters*)gpu.workspace + 1);
    const int64_t capacity = (GPU_WORKSPACE_BYTES - sizeof(Counters)) / sizeof(QueryStats);
    const int64_t chunk_size = capacity / a.heads / BLOCK_TOKENS * BLOCK_TOKENS;
    const int shared_bytes = a.atomic_dq ? sizeof(Dkv<D>) : offsetof(Dkv<D>, ds);
    static_assert(offsetof(Dkv<64>, ds) <= HALF_OF_A_CONSUMER_SM);
    for (int64_t first = 0; first < a.queries; first += chunk_size) {
        const Span chunk = {(int)first, (int)min64(first + chunk_size, a.queries)};
        LAUNCH(query_stats_kernel, dim3(blocks_for(chunk.end - first), a.heads), stats, a, chunk);
        launch_pieces(a.atomic_dq ? flash_dkv_kernel<D, true> : flash_dkv_kernel<D, false>,
                      Dkv<D>::BLOCK_SIZE, shared_bytes, a, a.by_keys(false),
                      (const QueryStats*)stats, chunk);
    }
    if (a.atomic_dq) {
        finish_dq(a);
    }
}

void ampere_backward(const Attention& a) {
    (a.head_size <= 64 ? launch_backward<64> : launch_backward<128>)(a);
}
