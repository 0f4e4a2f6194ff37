// FlashAttention-3 (Shah et al., 2024) on Hopper, in bf16. Read attention_sm80.cu first. There,
// every warp loads tiles, multiplies them and computes the softmax, one after the other. On Hopper
// the loads (TMA) and the matmuls (wgmma) are asynchronous, so all three can run at once:
//
//   producer warp --TMA--> stages in shared memory --wgmma--> consumer warpgroups
//        ^                                                          |
//        +-------------------- "this stage is empty" ---------------+
//
// This is warp specialization. The producer needs few registers, and gives the rest to the
// consumers. The thread blocks are persistent: there is at most one on each SM, and its producer
// takes the next piece of work from a global counter while the consumers finish the last one.
#include <cudaTypedefs.h>

#include "attention.cuh"

constexpr int KEYS = BLOCK_TOKENS;  // in a tile
constexpr int WG_ROWS = 64;         // of a matmul, for each consumer warpgroup
constexpr int STAGES = 2;

// ---------------------------------------------------------------------------------------------
// Tiles and their matmuls

// A (ROWS, COLS) bf16 matrix as TMA stores it: in boxes of 64 columns, whose rows are 128 bytes.
// Each box has the same swizzle as an Ampere tile.
template <int ROWS, int COLS>
struct alignas(1024) Tile {
    static constexpr int BOX_BYTES = ROWS * 128;
    char boxes[COLS / 64][BOX_BYTES];

    // Columns past the head size become zero, which pads smaller heads.
    DEVICE void load(const CUtensorMap& map, int head, int first_token, MBarrier& barrier) {
        UNROLLED for (int box = 0; box < COLS / 64; box++) {
            tma_load(boxes[box], &map, 64 * box, head, first_token, barrier);
        }
    }
};

// The next three functions start a matmul, as one group of wgmmas. The caller first calls
// wgmma_fence, and later wgmma_wait.

// c = a b^T, for the 64 rows of a that begin at `first_row`.
template <int N, int A_ROWS, int K>
DEVICE void mma_ABt(Accumulator<16, N>& c, const Tile<A_ROWS, K>& a, int first_row,
                    const Tile<N, K>& b) {
    const uint32_t a_rows = shared_address(&a) + first_row * 128;
    UNROLLED for (int k = 0; k < K; k += 16) {
        wgmma<false>(c, wgmma_descriptor(a_rows, k / 64 * a.BOX_BYTES + k % 64 * 2, 16),
                     wgmma_descriptor(shared_address(&b), k / 64 * b.BOX_BYTES + k % 64 * 2, 16),
                     k > 0);
    }
    wgmma_commit();
}

// c += a b, with a in registers.
template <int N, int K>
DEVICE void mma_AB(Accumulator<16, N>& c, Fragment (&a)[K / 16], const Tile<K, N>& b) {
    UNROLLED for (int k = 0; k < K; k += 16) {
        wgmma(c, a[k / 16], wgmma_descriptor(shared_address(&b), k * 128, b.BOX_BYTES));
    }
    wgmma_commit();
}

// c = a^T b, where a and b are each one box of a tile of KEYS rows.
DEVICE void mma_AtB(Accumulator<16, 64>& c, const char* a, const char* b) {
    UNROLLED for (int k = 0; k < KEYS; k += 16) {
        wgmma<true>(c, wgmma_descriptor(shared_address(a), k * 128, KEYS * 128),
                    wgmma_descriptor(shared_address(b), k * 128, KEYS * 128), k > 0);
    }
    wgmma_commit();
}

template <int N>
DEVICE void round_to_bf16(Fragment (&a)[N / 16], const Accumulator<16, N>& c) {
    UNROLLED for (int col = 0; col < N; col += 16) {
        c.get_fragment(a[col / 16], 0, col);
    }
}

// ---------------------------------------------------------------------------------------------
// Pipelines and work

// A whole warp counts as one arrival. Its lanes must have met since they last used the memory, at a
// __syncwarp or a wgmma_wait.
DEVICE void arrive_as_warp(MBarrier& barrier) {
    if (lane_id() == 0) {
        barrier.arrive();
    }
}

// A circular buffer between the producer and the consumers. Both count the items that pass through
// it, and item n is in stage n % N. Each barrier completes one phase for each item of its stage.
template <class T, int N>
struct Pipeline {
    T stages[N];
    MBarrier full[N], empty[N];

    DEVICE void init(int consumer_warps) {
        for (int i = 0; i < N; i++) {
            full[i].init(1);
            empty[i].init(consumer_warps);
        }
    }

    // The producer waits until item n - N has been released, and fills the stage. It then publishes
    // the item, which is full when TMA has also delivered `tma_bytes` to the returned barrier.
    DEVICE T& wait_empty(uint32_t n) {
        empty[n % N].wait(n / N - 1);
        return stages[n % N];
    }
    DEVICE MBarrier& publish(uint32_t n, uint32_t tma_bytes) {
        full[n % N].arrive_and_expect(tma_bytes);
        return full[n % N];
    }

    // Each consumer warp waits for item n, uses it, and releases it.
    DEVICE T& wait_full(uint32_t n) {
        full[n % N].wait(n / N);
        return stages[n % N];
    }
    DEVICE void release(uint32_t n) {
        arrive_as_warp(empty[n % N]);
    }
};

template <class Shared>
DEVICE Shared& init_shared_memory() {
    static_assert(sizeof(Shared) <= 227 << 10, "this is an H100's limit");
    extern __shared__ __align__(1024) char memory[];
    Shared& smem = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) {
        smem.init_barriers();
        fence_async_proxy();
    }
    __syncthreads();
    return smem;
}

// The arguments of both kernels.
struct Arguments {
    CUtensorMap q, k, v, dout, dq;
    Attention a;
    Schedule schedule;
    Counters* counters;
    int* dq_counters;  // (heads, query tiles): the number of key tiles that have added to dQ

    // Returns the next piece that no thread block has taken.
    DEVICE Piece take_piece() const {
        return schedule_piece(&schedule, counters->take_number());
    }
};

// ---------------------------------------------------------------------------------------------
// The forward pass
//
// Each consumer owns 64 queries. An SM computes exponentials so slowly that the softmax takes about
// as long as the two matmuls, so it must overlap them. This happens in two ways. A consumer starts
// P V of one tile of keys together with Q K^T of the next, whose softmax then runs beside P V.
// And the consumers take turns on the tensor cores ("ping-pong"):
//
//   consumer 0   Q K1^T, P0 V0 | softmax 1     | Q K2^T, P1 V1 | softmax 2
//   consumer 1                 | Q K1^T, P0 V0 | softmax 1     | Q K2^T, P1 V1

template <int D>
struct Forward {
    static constexpr int CONSUMERS = D == 64 ? 3 : 2;
    static constexpr int CONSUMER_REGISTERS = D == 64 ? 160 : 240;
    static constexpr int PRODUCER_REGISTERS = D == 64 ? 32 : 24;
    static constexpr int QUERIES = CONSUMERS * WG_ROWS;
    static_assert(QUERIES == (D == 64 ? HOPPER_FORWARD_QUERIES_64 : BLOCK_TOKENS));

    struct Work {
        Tile<QUERIES, D> q;
        int head;  // negative when no work is left
        Span queries, keys, seen_by_all;
        Turn turn;
    };
    Pipeline<Work, 1> work;
    Pipeline<Tile<KEYS, D>, STAGES> k, v;

    DEVICE void init_barriers() {
        work.init(4 * CONSUMERS);
        k.init(4 * CONSUMERS);
        v.init(4 * CONSUMERS);
    }
};

// One thread runs this. A piece that sees no keys still gets one tile, which is all masked.
template <int D>
DEVICE void forward_producer(Forward<D>& smem, const Arguments& args) {
    constexpr int QUERIES = Forward<D>::QUERIES;
    const Attention& a = args.a;
    for (uint32_t item = 0, n = 0;; item++) {
        const Piece piece = args.take_piece();
        auto& work = smem.work.wait_empty(item);
        if (piece.tile < 0) {
            work.head = -1;
            smem.work.publish(item, 0);
            return;
        }
        const int first = piece.tile * QUERIES;
        const Span queries = {first, min(first + QUERIES, a.queries)};
        Span keys = keys_of(a.ranges, queries);
        keys.first += piece.index * KEYS;
        work.head = piece.head;
        work.turn = {args.counters, args.schedule, piece};
        work.queries = queries;
        work.keys = keys;
        work.seen_by_all = {a.ranges.first[queries.end - 1], a.ranges.end[queries.first]};
        work.q.load(args.q, piece.head, first, smem.work.publish(item, sizeof work.q));

        const int kv_head = a.kv_head_of(piece.head);
        int key = keys.first;
#pragma unroll 1
        do {
            auto& k = smem.k.wait_empty(n);
            k.load(args.k, kv_head, key, smem.k.publish(n, sizeof k));
            auto& v = smem.v.wait_empty(n);
            v.load(args.v, kv_head, key, smem.v.publish(n, sizeof v));
            key += args.schedule.pieces * KEYS;
            n++;
        } while (key < keys.end);
    }
}

template <int D>
DEVICE void forward_consumer(Forward<D>& smem, const Arguments& args, int consumer) {
    const Attention& a = args.a;
    const int stride = args.schedule.pieces * KEYS;

    // A consumer waits for its turn at its own named barrier, where the one before it arrives.
    constexpr int CONSUMERS = Forward<D>::CONSUMERS;
    const auto wait_for_turn = [&] { named_barrier_sync(1 + consumer, 2 * WARPGROUP); };
    const auto end_turn = [&] {
        named_barrier_arrive(1 + (consumer + 1) % CONSUMERS, 2 * WARPGROUP);
    };
    if (consumer == CONSUMERS - 1) {
        end_turn();
    }

    for (uint32_t item = 0, n = 0;; item++, n++) {
        const auto& work = smem.work.wait_full(item);
        const int head = uniform(work.head);
        if (head < 0) {
            return;
        }
        const Span rows = {work.queries.first + 16 * (warp_id() - 4), work.queries.end};
        const Span keys = {uniform(work.keys.first), uniform(work.keys.end)};
        const Span seen_by_all = {uniform(work.seen_by_all.first), uniform(work.seen_by_all.end)};
        Span visible[2];  // to this lane's two queries
        UNROLLED for (int r = 0; r < 2; r++) {
            const int query = min(rows.first + lane_row(r), rows.end - 1);
            visible[r] = keys_of(a.ranges, {query, query + 1});
        }

        Accumulator<16, D> out;
        Fragment p[KEYS / 16];
        OnlineSoftmax<16> softmax;
        const auto mask_and_softmax = [&](Accumulator<16, KEYS>& scores, int key, uint32_t tile) {
            if (!seen_by_all.contains_all(key, KEYS)) {
                const int lane_key = opaque(key + lane_col(0));
                scores.for_each([&](float& x, int r, int c) {
                    x = visible[r].contains(lane_key + c / 2 * 8 + c % 2) ? x : -INFINITY;
                });
            }
            softmax.update_max(scores, a.scale_log2);
            softmax.exponentiate(scores, a.scale_log2);
            // Waiting for the next K here also stops ptxas from moving the wait for P V above the
            // softmax, because it does not reorder across a loop.
            if (key + stride < keys.end) {
                smem.k.wait_full(tile + 1);
            }
        };

        // The first tile has no P V to overlap with.
        Accumulator<16, KEYS> first_scores;
        const auto& first_k = smem.k.wait_full(n);
        wgmma_fence(first_scores);
        mma_ABt(first_scores, work.q, WG_ROWS * consumer, first_k);
        wgmma_wait<0>(first_scores);
        smem.k.release(n);
        mask_and_softmax(first_scores, keys.first, n);
        round_to_bf16(p, first_scores);

#pragma unroll 1
        for (int key = keys.first + stride; key < keys.end; key += stride, n++) {
            Accumulator<16, KEYS> scores;
            const auto& v = smem.v.wait_full(n);
            wait_for_turn();
            wgmma_fence(scores, out, p);
            mma_ABt(scores, work.q, WG_ROWS * consumer, smem.k.stages[(n + 1) % STAGES]);
            mma_AB(out, p, v);
            end_turn();

            wgmma_wait<1>(scores);
            smem.k.release(n + 1);
            mask_and_softmax(scores, key, n + 1);

            wgmma_wait<0>(out, p);
            smem.v.release(n);
            softmax.rescale(out);
            round_to_bf16(p, scores);
        }
        const Turn turn = work.turn;
        __syncwarp();
        smem.work.release(item);

        const auto& last_v = smem.v.wait_full(n);
        wgmma_fence(out, p);
        mma_AB(out, p, last_v);
        wgmma_wait<0>(out, p);
        smem.v.release(n);
        write_output(a, head, rows, out, softmax, turn, 4 * CONSUMERS);
    }
}

template <int D>
__global__ void __launch_bounds__((1 + Forward<D>::CONSUMERS) * WARPGROUP, 1)
    hopper_forward_kernel(const __grid_constant__ Arguments args) {
    auto& smem = init_shared_memory<Forward<D>>();
    const int warp = uniform(warp_id());
    if (warp < 4) {
        set_registers<Forward<D>::PRODUCER_REGISTERS, false>();
        if (warp == 0 && elect_one()) {
            forward_producer(smem, args);
        }
    } else {
        set_registers<Forward<D>::CONSUMER_REGISTERS, true>();
        forward_consumer(smem, args, warp / 4 - 1);
    }
}

// ---------------------------------------------------------------------------------------------
// The backward pass, in one kernel with five matmuls
//
// A thread block owns a tile of keys, of which each consumer has 64, and loops over tiles of
// queries. As in Ampere's dkv kernel, the scores are transposed, so P^T and dS^T stay in registers:
//
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q    dQ^T = K^T dS^T
//
// The last one sums over the keys of both consumers, so they share dS^T through shared memory. Its
// result is only this thread block's part of dQ, which a writer warp adds to global memory.
//
// To get the same bits on every run, the key tiles add to a tile of dQ in ascending order. The key
// tiles that a tile of queries sees are consecutive, so one counter tells whose turn it is. Key
// tiles are handed out in ascending order too, so a thread block waits only for blocks that are
// already running, and there is no deadlock. All blocks go from their last queries to their first,
// so each stays just one addition behind its neighbour. --atomic-dq skips the counters.

template <int D>
struct Backward {
    static constexpr int CONSUMERS = KEYS / WG_ROWS;
    static constexpr int CONSUMER_REGISTERS = 232;
    static constexpr int PRODUCER_REGISTERS = 40;
    static constexpr int QUERIES = D == 64 ? 128 : 64;  // in a tile
    // An ordered addition can take longer than a step of the loop, so two writers take turns. Each
    // has a stage of dQ.
    static constexpr int WRITERS = 2;

    // The tiles leave only 3 KiB of shared memory, so they stand apart from the small parts of
    // their pipelines, which would otherwise be padded to the tiles' alignment.
    Tile<KEYS, D> k, v;
    struct {
        Tile<QUERIES, D> q, dout;
    } step_tiles[STAGES];
    Tile<KEYS, QUERIES> ds[2];  // while one is written, the other consumer may still read the other

    // Each consumer's part of dQ is 64 queries by 64 columns, in two swizzled boxes of 32 columns.
    alignas(1024) float dq[WRITERS][CONSUMERS][2][64 * 32];
    MBarrier dq_full[WRITERS], dq_empty[WRITERS];

    struct Work {
        Piece piece;  // of a tile of keys and a KV head
        Span heads;
        uint32_t item;
        // It visits query_tiles tiles, from last_query_tile downwards in strides of piece.count.
        int last_query_tile, query_tiles;
    };
    struct alignas(16) Step {
        float lse[QUERIES];       // in base 2
        float delta[QUERIES];     // multiplied by the scale
        uchar2 visible[QUERIES];  // the first visible key within the tile, and their number
        bool needs_mask;
    };
    Pipeline<Work, 1> work;
    Pipeline<Step, STAGES> steps;

    DEVICE static int dq_first_query(int consumer) {
        return D == 64 ? 64 * consumer : 0;
    }
    DEVICE static int dq_first_column(int consumer) {
        return D == 64 ? 0 : 64 * consumer;
    }
    DEVICE void init_barriers() {
        work.init(4 * CONSUMERS + WRITERS);
        steps.init(4 * CONSUMERS);
        for (int writer = 0; writer < WRITERS; writer++) {
            dq_full[writer].init(4 * CONSUMERS);
            dq_empty[writer].init(1);
        }
    }
};

// A whole warp loads a tile of queries, as one step for each head. The statistics of a head's
// queries are not contiguous in global memory, so the lanes load them while the stage is in use.
template <int D>
DEVICE void load_steps(Backward<D>& smem, uint32_t& n, const Arguments& args, Span heads,
                       int first_query, int first_key) {
    constexpr int PER_LANE = Backward<D>::QUERIES / WARP;
    const Attention& a = args.a;
    const int lane_query = first_query + PER_LANE * opaque(lane_id());
    struct alignas(2 * PER_LANE) {
        uchar2 x[PER_LANE];
    } visible;
    bool sees_all = true;
    UNROLLED for (int i = 0; i < PER_LANE; i++) {
        const int query = lane_query + i;
        const Span keys = query < a.queries ? keys_of(a.ranges, {query, query + 1}) : Span{0, 0};
        const int first = min(max(keys.first - first_key, 0), KEYS);
        const int end = min(max(keys.end - first_key, 0), KEYS);
        visible.x[i] = make_uchar2(first, end - first);
        sees_all &= end - first == KEYS;
    }
    const bool needs_mask = !__all_sync(ALL_LANES, sees_all);

    for (int head = heads.first; head < heads.end; head++, n++) {
        const auto query = [&](int i) { return min(opaque(lane_query) + i, a.queries - 1); };
        const auto lse = each<PER_LANE>([&](int i) { return *a.lse.head(head)[query(i)]; });
        const auto delta = each<PER_LANE>([&](int i) { return *a.delta.head(head)[query(i)]; });

        auto& step = smem.steps.wait_empty(n);
        const int at = lane_query - first_query;
        store(step.lse + at,
              each<PER_LANE>([&](int i) { return finite_or_zero(lse[i]) * (float)M_LOG2E; }));
        store(step.delta + at, each<PER_LANE>([&](int i) { return delta[i] * a.scale; }));
        *reinterpret_cast<decltype(visible)*>(step.visible + at) = visible;
        __syncwarp();
        if (elect_one()) {
            step.needs_mask = needs_mask;
            auto& tiles = smem.step_tiles[n % STAGES];
            MBarrier& full = smem.steps.publish(n, sizeof tiles);
            tiles.q.load(args.q, head, first_query, full);
            tiles.dout.load(args.dout, head, first_query, full);
        }
    }
}

template <int D>
DEVICE void backward_producer(Backward<D>& smem, const Arguments& args) {
    constexpr int QUERIES = Backward<D>::QUERIES;
    const Attention& a = args.a;
    for (uint32_t item = 0, n = 0;; item++) {
        const int number = uniform(lane_id() == 0 ? (int)args.counters->take_number() : 0);
        const Piece piece = schedule_piece(&args.schedule, number);
        const int key = piece.tile * KEYS;
        const Span heads = a.query_heads_of(piece.head);
        const Span queries = queries_of(a.ranges, {key, key + KEYS}, {0, a.queries});
        const int last_tile = (queries.end + QUERIES - 1) / QUERIES - 1 - piece.index;
        const int first_tile = queries.first / QUERIES;
        const bool has_steps = queries.first < a.queries && first_tile <= last_tile;

        auto& work = smem.work.wait_empty(item);
        if (elect_one()) {
            const int tiles = has_steps ? (last_tile - first_tile) / piece.count + 1 : 0;
            work = typename Backward<D>::Work{piece, heads, item, last_tile, tiles};
            MBarrier& full = smem.work.publish(item, key < 0 ? 0 : sizeof smem.k + sizeof smem.v);
            if (key >= 0) {
                smem.k.load(args.k, piece.head, key, full);
                smem.v.load(args.v, piece.head, key, full);
            }
        }
        if (key < 0) {
            return;
        }
        for (int tile = last_tile; has_steps && tile >= first_tile; tile -= args.schedule.pieces) {
            load_steps(smem, n, args, heads, tile * QUERIES, key);
        }
    }
}

// One thread runs this, and handles every WRITERS-th step.
template <int D>
DEVICE void backward_writer(Backward<D>& smem, const Arguments& args, int writer) {
    using B = Backward<D>;
    const Attention& a = args.a;
    const int tiles_per_head = (a.queries + B::QUERIES - 1) / B::QUERIES;
    for (uint32_t item = 0, n = 0;; item++) {
        const auto& work = smem.work.wait_full(item);
        if (work.piece.tile < 0) {
            return;
        }
        const Span heads = work.heads;
        const int key_tile = work.piece.tile;
        int tile = work.last_query_tile;
        int tiles_left = work.query_tiles;
        smem.work.empty[0].arrive();

        for (; tiles_left > 0; tiles_left--, tile -= args.schedule.pieces) {
            for (int head = heads.first; head < heads.end; head++, n++) {
                if (n % B::WRITERS != writer) {
                    continue;
                }
                int* counter = args.dq_counters + head * tiles_per_head + tile;
                const int turn = key_tile - a.ranges.first[tile * B::QUERIES] / KEYS;
                while (!a.atomic_dq && counter_read(counter) < turn) {
                }
                const bool is_first = a.is_first && turn == 0 && !a.atomic_dq;
                smem.dq_full[writer].wait(n / B::WRITERS);
                UNROLLED for (int i = 0; i < 2 * B::CONSUMERS; i++) {
                    tma_store(!is_first, &args.dq, B::dq_first_column(i / 2) + 32 * (i % 2), head,
                              tile * B::QUERIES + B::dq_first_query(i / 2),
                              smem.dq[writer][i / 2][i % 2]);
                }
                tma_wait_for_stores();
                smem.dq_empty[writer].arrive();
                counter_increment(counter);
            }
        }
    }
}

// Stores this warp's 16 rows of dS^T.
template <int QUERIES>
DEVICE void store_ds(Tile<KEYS, QUERIES>& tile, const Fragment (&ds)[QUERIES / 16]) {
    const uint32_t row = 16 * (warp_id() - 4) + lane_id() % 16;
    const uint32_t swizzled = row * 128 + (lane_id() / 16 ^ row % 8) * 16;
    UNROLLED for (int i = 0; i < QUERIES / 16; i++) {
        stmatrix(shared_address(tile.boxes[i / 4]) + (swizzled ^ i % 4 * 32), ds[i]);
    }
}

// Stores this warp's 16 rows of dQ^T as columns of dQ. Computing the transpose makes these stores
// free of bank conflicts.
DEVICE void store_dq(float (&boxes)[2][64 * 32], Accumulator<16, 64>& dq_t) {
    const uint32_t column = 16 * (warp_id() % 2) + lane_id() / 4;
    const uint32_t query = 2 * (lane_id() % 4);
    const uint32_t swizzled = query * 32 + (column ^ query * 4);
    float* box = boxes[warp_id() / 2 % 2];
    dq_t.for_each([&](float& x, int r, int c) {
        (box + (swizzled ^ (8 * r + c % 2 * (32 + 4))))[c / 2 * 8 * 32] = x;
    });
}

template <int D>
DEVICE void backward_consumer(Backward<D>& smem, const Arguments& args, int consumer) {
    using B = Backward<D>;
    const Attention& a = args.a;
    for (uint32_t item = 0, n = 0;; item++) {
        const auto& work = smem.work.wait_full(item);
        if (uniform(work.piece.tile) < 0) {
            return;
        }
        const int steps = uniform(work.query_tiles * (work.heads.end - work.heads.first));

        // This lane's first key and query in a tile. The shuffles change nothing, but without them
        // ptxas recomputes both in the loop, and spills a register to do so.
        const int key = __shfl_xor_sync(ALL_LANES, 16 * (warp_id() - 4) + lane_row(0), 1);
        const int col = 2 * __shfl_xor_sync(ALL_LANES, lane_id() % 4, 4);

        Accumulator<16, D> dk;
        Accumulator<16, D> dv;
#pragma unroll 1
        for (const uint32_t end = n + steps; n != end; n++) {
            const auto& step = smem.steps.wait_full(n);
            const auto& tiles = smem.step_tiles[n % STAGES];
            Accumulator<16, B::QUERIES> p;   // first S^T, then P^T
            Accumulator<16, B::QUERIES> dp;  // first dP^T, then dS^T
            wgmma_fence(p, dp);
            mma_ABt(p, smem.k, WG_ROWS * consumer, tiles.q);
            mma_ABt(dp, smem.v, WG_ROWS * consumer, tiles.dout);

            // The exponentials run beside the second matmul.
            wgmma_wait<1>(p);
            p.for_each([&](float& x, int, int c) {
                const float lse = load<2>(step.lse + col + c / 2 * 8)[c % 2];
                x = exp2_fast(fmaf(x, a.scale_log2, -lse));
            });
            if (step.needs_mask) {
                p.for_each([&](float& x, int r, int c) {
                    const uchar2 visible = step.visible[col + c / 2 * 8 + c % 2];
                    x = (unsigned)(key + 8 * r - visible.x) < visible.y ? x : 0;
                });
            }
            wgmma_wait<0>(dp);
            dp.for_each([&](float& x, int r, int c) {
                const float delta = load<2>(step.delta + col + c / 2 * 8)[c % 2];
                x = p.x[r][c] * fmaf(x, a.scale, -delta);
            });
            Fragment p_reg[B::QUERIES / 16];
            Fragment ds_reg[B::QUERIES / 16];
            round_to_bf16(p_reg, p);
            round_to_bf16(ds_reg, dp);

            // The consumers exchange dS^T while the tensor cores compute dV.
            wgmma_fence(dv, p_reg);
            mma_AB(dv, p_reg, tiles.dout);
            auto& ds = smem.ds[n % 2];
            store_ds(ds, ds_reg);
            fence_async_proxy();
            named_barrier_sync(1, B::CONSUMERS * WARPGROUP);

            // dQ goes to a writer while the tensor cores compute dK.
            Accumulator<16, 64> dq_t;
            wgmma_fence(dq_t, dk, ds_reg);
            mma_AtB(dq_t, smem.k.boxes[B::dq_first_column(consumer) / 64],
                    ds.boxes[B::dq_first_query(consumer) / 64]);
            mma_AB(dk, ds_reg, tiles.q);
            smem.dq_empty[n % B::WRITERS].wait(n / B::WRITERS - 1);
            wgmma_wait<1>(dv, p_reg, dq_t);
            store_dq(smem.dq[n % B::WRITERS][consumer], dq_t);
            fence_async_proxy();
            __syncwarp();
            arrive_as_warp(smem.dq_full[n % B::WRITERS]);

            wgmma_wait<0>(dk, ds_reg);
            smem.steps.release(n);
        }
        // These are read again, because the loop has no register to keep them in.
        const Piece piece = work.piece;
        const Span rows = {piece.tile * KEYS + 16 * (warp_id() - 4), a.keys};
        item = work.item;
        __syncwarp();
        smem.work.release(item);
        write_dkv(a, piece.head, rows, dk, dv, 1, {args.counters, args.schedule, piece},
                  {0, a.queries});
    }
}

template <int D>
__global__ void __launch_bounds__((1 + Backward<D>::CONSUMERS) * WARPGROUP, 1)
    hopper_backward_kernel(const __grid_constant__ Arguments args) {
    auto& smem = init_shared_memory<Backward<D>>();
    const int warp = uniform(warp_id());
    if (warp < 4) {
        set_registers<Backward<D>::PRODUCER_REGISTERS, false>();
        if (warp == 0) {
            backward_producer(smem, args);
        } else if (warp <= Backward<D>::WRITERS && elect_one()) {
            backward_writer(smem, args, warp - 1);
        }
    } else {
        set_registers<Backward<D>::CONSUMER_REGISTERS, true>();
        backward_consumer(smem, args, warp / 4 - 1);
    }
}

// In the first block of keys, the key tile whose turn is first overwrites dQ. So a tile of dQ needs
// clearing only if it sees no keys, or if there are no turns.
__global__ void clear_dq_kernel(Attention a, int tile_queries) {
    const int first = (int)blockIdx.x * tile_queries;
    const Span queries = {first, min(first + tile_queries, a.queries)};
    const Span keys = keys_of(a.ranges, queries);
    const int count = a.atomic_dq || keys.first == keys.end ? queries.end - first : 0;
    for (int i = 4 * (int)threadIdx.x; i < count * a.dq.partial.pitch; i += 4 * THREADS) {
        store(a.dq.partial[first] + i, Floats<4>{});
    }
}

// ---------------------------------------------------------------------------------------------
// Launching

// Describes a tensor of shape (tokens, heads, head_size) to TMA, with boxes of `box_tokens` rows of
// 128 bytes. The function is the driver's, and is looked up so that the program starts without one.
template <class T>
static void make_tensor_map(CUtensorMap& map, Heads<T> x, int heads, int tokens, int box_tokens) {
    static PFN_cuTensorMapEncodeTiled_v12000 encode;
    if (!encode) {
#if CUDART_VERSION >= 12050
        CUDA(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, 0));
#else
        CUDA(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", (void**)&encode, 0));
#endif
    }
    const cuuint64_t sizes[] = {(cuuint64_t)x.head_size, (cuuint64_t)heads, (cuuint64_t)tokens};
    const cuuint64_t strides[] = {x.head_size * sizeof(T), x.pitch * sizeof(T)};
    const cuuint32_t box[] = {128 / sizeof(T), 1, (cuuint32_t)box_tokens};
    const cuuint32_t steps[] = {1, 1, 1};
    const auto type =
        sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    if (!encode || encode(&map, type, 3, (void*)x.data, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        fail("the driver cannot create a tensor map for the hopper attention; use --attention "
             "ampere");
    }
}

// The workspace holds the Counters, and then `dq_counters` counters for dQ.
template <class Shared>
static void launch_persistent(void (*kernel)(Arguments), Arguments& args, int64_t dq_counters) {
    const Attention& a = args.a;
    const int64_t bytes = (int64_t)(sizeof(Counters) + dq_counters * sizeof(int));
    if (bytes > GPU_WORKSPACE_BYTES) {
        fail("%d queries with %d heads are too many for the hopper attention; use --attention "
             "ampere",
             a.queries, a.heads);
    }
    device_fill(gpu.workspace, 0, bytes);
    args.counters = (Counters*)gpu.workspace;
    args.dq_counters = (int*)(args.counters + 1);
    make_tensor_map(args.q, a.q, a.heads, a.queries, Shared::QUERIES);
    make_tensor_map(args.k, a.k, a.kv_heads, a.keys, KEYS);
    make_tensor_map(args.v, a.v, a.kv_heads, a.keys, KEYS);
    const int blocks = (int)min64(schedule_length(&args.schedule), a.sms);
    launch(kernel, blocks, (1 + Shared::CONSUMERS) * WARPGROUP, sizeof(Shared), args);
}

template <int D>
static void launch_forward(const Attention& a) {
    Arguments args = {};
    args.a = a;
    args.schedule = a.by_queries(Forward<D>::QUERIES, !a.is_only_block());
    launch_persistent<Forward<D>>(hopper_forward_kernel<D>, args, 0);
}

template <int D>
static void launch_backward(const Attention& a) {
    Arguments args = {};
    args.a = a;
    constexpr int QUERIES = Backward<D>::QUERIES;
    const int64_t query_tiles = ceil_div(a.queries, QUERIES);
    make_tensor_map(args.dout, a.dout, a.heads, a.queries, QUERIES);
    make_tensor_map(args.dq, a.dq.partial, a.heads, a.queries, 64);
    if (a.is_first) {
        LAUNCH(clear_dq_kernel, query_tiles, a, QUERIES);
    }
    args.schedule = a.by_keys(true);
    launch_persistent<Backward<D>>(hopper_backward_kernel<D>, args, a.heads * query_tiles);
    finish_dq(a);
}

void hopper_forward(const Attention& a) {
    (a.head_size <= 64 ? launch_forward<64> : launch_forward<128>)(a);
}

void hopper_backward(const Attention& a) {
    (a.head_size <= 64 ? launch_backward<64> : launch_backward<128>)(a);
}
