// What the attention kernels share: their arguments, the online softmax, and how they write their
// results.
#pragma once

#include "cuda.cuh"
extern "C" {
#include "schedule.h"
}

// A view of a (tokens, heads, head_size) tensor. x.head(h)[t] points to token t of head h.
template <class T>
struct Heads {
    T* data;
    int pitch, head_size;
    DEVICE Heads head(int h) const {
        return {data + (unsigned)(h * head_size), pitch, head_size};
    }
    DEVICE T* operator[](int token) const {
        return data + (uint64_t)(unsigned)token * (unsigned)pitch;
    }
};

// The indices [first, end).
struct Span {
    int first, end;
    DEVICE bool contains(int i) const {  // needs end >= first
        return (unsigned)(i - first) < (unsigned)(end - first);
    }
    DEVICE bool contains_all(int i, int count) const {  // of [i, i + count)
        return min(i - first, end - i - count) >= 0;
    }
};

// A result that is summed over several blocks of keys, or several query heads. It stays in fp32
// until its last term is added.
struct Sum {
    Heads<float> partial;
    Heads<floatX> result;
};

// The arguments of attention_forward or attention_backward, in the form that kernels take.
struct Attention {
    int queries, keys, heads, kv_heads, head_size, group, first_head;
    float scale, scale_log2;  // 1 / sqrt(head_size), and that times log2(e) for use with exp2
    bool is_first, is_last;   // of the blocks of keys
    bool atomic_dq;
    int sms;     // the most that persistent thread blocks may occupy
    int pieces;  // of each tile, or 0 to let the schedule choose
    KeyRanges ranges;
    Heads<const floatX> q, k, v, dout;
    Sum out, dq, dk, dv;
    Heads<float> lse;  // these two have one number for each query and head
    Heads<const float> delta;

    DEVICE int kv_head_of(int head) const {
        return (first_head + head) / group;
    }
    DEVICE Span query_heads_of(int kv_head) const {
        const int first = kv_head * group - first_head;
        return {max(first, 0), min(first + group, heads)};
    }

    // The orders of the thread blocks that own queries, and of those that own keys.
    Schedule by_queries(int tile_queries, bool can_split) const {
        const AttentionShape shape = {queries, heads, kv_heads, head_size, group, first_head};
        return with_pieces(schedule_queries(&shape, &ranges, tile_queries, can_split));
    }
    Schedule by_keys(bool orders_dq) const {
        const AttentionShape shape = {queries, heads, kv_heads, head_size, group, first_head};
        return with_pieces(schedule_keys(&shape, &ranges, keys, orders_dq));
    }
    Schedule with_pieces(Schedule schedule) const {
        schedule.pieces = pieces ? pieces : schedule.pieces;
        return schedule;
    }
    HOST_AND_DEVICE bool is_only_block() const {  // then a partial output may have no buffer
        return is_first && is_last;
    }
};

// attention_plain.cu, and then attention_sm80.cu and attention_sm90.cu, which only bf16 builds
// have.
void plain_forward(const Attention& a);
void plain_backward(const Attention& a);
void ampere_forward(const Attention& a);
void ampere_backward(const Attention& a);
void hopper_forward(const Attention& a);
void hopper_backward(const Attention& a);

// For kernels whose thread blocks all add to the partial dQ: after the last block of keys, this
// rounds it to the result.
static inline void finish_dq(const Attention& a) {
    const int Q = a.dq.partial.pitch;
    if (a.is_last) {
        copy_rows(x_rows(a.dq.result.data, a.dq.result.pitch), float_rows(a.dq.partial.data, Q),
                  a.queries, Q);
    }
}

// The start of the workspace, which is cleared before each launch.
struct alignas(16) Counters {
    unsigned pieces_taken;
    int warps_written[MAX_SPLIT_TILES];  // of all the pieces of a tile

    // Pieces are numbered as they start, so a thread block waits only for blocks that are running.
    DEVICE unsigned take_number() {
        return atomicAdd(&pieces_taken, 1);
    }
};

// A piece's turn to write its result, which comes when all warps of the earlier pieces have.
struct Turn {
    int* counter;
    int earlier_pieces;
    bool is_last;

    Turn() = default;
    DEVICE Turn(Counters* counters, const Schedule& schedule, Piece piece)
        : counter(counters->warps_written + (piece.tile - schedule.first_busy) * schedule.heads +
                  piece.head),
          earlier_pieces(piece.index),
          is_last(piece.index == piece.count - 1) {
    }

    DEVICE bool is_first() const {
        return earlier_pieces == 0;
    }
    // Each of the piece's `warps` calls these two, before and after it writes.
    DEVICE void begin(int warps) const {
        // The vote shows ptxas that the lanes stay together, so it keeps using uniform registers.
        while (
            __any_sync(ALL_LANES, !is_first() && counter_read(counter) < earlier_pieces * warps)) {
        }
    }
    DEVICE void end() const {
        __syncwarp();
        if (!is_last && lane_id() == 0) {
            counter_increment(counter);
        }
    }
};

// Returns the keys that any of these queries sees. The key ranges never decrease, so these keys
// begin with the first query's range and end with the last query's.
DEVICE Span keys_of(KeyRanges ranges, Span queries) {
    return {ranges.first[queries.first], ranges.end[queries.end - 1]};
}

// Returns those of the queries that see any of these keys. They are consecutive too. The even lanes
// find the first of them by binary search, while the odd lanes find their end.
DEVICE Span queries_of(KeyRanges ranges, Span keys, Span queries) {
    const int32_t* sorted = lane_id() % 2 ? ranges.first : ranges.end;
    const int key = lane_id() % 2 ? keys.end - 1 : keys.first;
    Span s = queries;
    while (s.first < s.end) {
        const int middle = s.first + (s.end - s.first) / 2;
        if (sorted[middle] > key) {
            s.end = middle;
        } else {
            s.first = middle + 1;
        }
    }
    return {__shfl_sync(ALL_LANES, s.first, 0), __shfl_sync(ALL_LANES, s.first, 1)};
}

// Online softmax over the rows of an accumulator. It works in base 2, because the GPU has an
// instruction for exp2. Each row is spread over four lanes.
template <int ROWS>
struct OnlineSoftmax {
    float max[ROWS / 8];     // of the scaled scores so far
    float sum[ROWS / 8];     // of exp2(score - max), over this lane's columns only
    float factor[ROWS / 8];  // exp2(the previous max - max)
    bool max_changed = false;

    DEVICE OnlineSoftmax() {
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            max[r] = -INFINITY;
            sum[r] = 0;
        }
    }

    // Raises the maximum to that of these scores. The next two methods must follow, in any order.
    template <int KEYS>
    DEVICE void update_max(Accumulator<ROWS, KEYS>& scores, float scale) {
        float tile_max[ROWS / 8] = {};
        scores.for_each(
            [&](float& x, int r, int c) { tile_max[r] = c ? fmaxf(tile_max[r], x) : x; });
        max_changed = false;
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            const float new_max = fmaxf(max[r], scale * warp_max(tile_max[r], 4));
            factor[r] = new_max > max[r] ? exp2_fast(max[r] - new_max) : 1;
            max_changed |= new_max > max[r];
            max[r] = new_max;
            sum[r] *= factor[r];
        }
    }

    // Rescales the output so far to the new maximum. After the first tiles, that rarely changes.
    template <int D>
    DEVICE void rescale(Accumulator<ROWS, D>& out) const {
        if (__any_sync(ALL_LANES, max_changed)) {
            out.for_each([&](float& x, int r, int) { x *= factor[r]; });
        }
    }

    // Turns each score into exp2(scale score - max).
    template <int KEYS>
    DEVICE void exponentiate(Accumulator<ROWS, KEYS>& scores, float scale) {
        scores.for_each([&](float& x, int r, int) {
            x = exp2_fast(fmaf(x, scale, -finite_or_zero(max[r])));
            sum[r] += x;
        });
    }
};

// Two softmaxes over different keys merge into one over all of them. These are the weights of their
// outputs in it, and its log-sum-exp.
struct Merged {
    float old_weight, new_weight, lse;
};

DEVICE Merged merge(float old_lse, float new_lse) {
    const float max = finite_or_zero(fmaxf(old_lse, new_lse));
    const float a = expf(old_lse - max);
    const float b = expf(new_lse - max);
    const float inverse = a + b == 0 ? 0 : 1 / (a + b);
    return {a * inverse, b * inverse, max + logf(a + b)};
}

// Adds a term to a sum's rows `tokens`: sum = old_scale(r) sum + scale(r) term. It leaves out the
// rows and columns that are padding.
template <int ROWS, int D, class OldScale, class Scale>
DEVICE void add_term(const Sum& sum, int head, Span tokens, const Accumulator<ROWS, D>& term,
                     bool is_first, bool is_last, OldScale old_scale, Scale scale) {
    UNROLLED for (int r = 0; r < ROWS / 8; r++) {
        const int token = tokens.first + lane_row(r);
        const int cols = token < tokens.end ? sum.result.head_size : 0;
        float* partial = sum.partial.head(head)[token] + lane_col(0);
        Floats<2> x[D / 8] = {};  // all loads are issued before the first store
        UNROLLED for (int i = 0; i < D / 8; i++) {
            x[i] = !is_first && 8 * i < cols ? load<2>(partial + 8 * i) : Floats<2>{};
        }
        UNROLLED for (int i = 0; i < D / 8; i++) {
            x[i] = each<2>(
                [&](int j) { return old_scale(r) * x[i][j] + scale(r) * term.x[r][2 * i + j]; });
            if (!is_last && 8 * i < cols) {
                store(partial + 8 * i, x[i]);
            }
        }
        // Neighbouring lanes swap a pair, so that a row's four lanes store a whole 32-byte sector.
        const int odd = lane_id() % 2;
        UNROLLED for (int i = 0; is_last && i < D / 8; i += 2) {
            const uint32_t left = to_bf16x2(x[i][0], x[i][1]);
            const uint32_t right = to_bf16x2(x[i + 1][0], x[i + 1][1]);
            const uint32_t swapped = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
            const int col = 8 * i + lane_col(0) + 6 * odd;
            if (col < cols) {
                *reinterpret_cast<uint2*>(sum.result.head(head)[token] + col) =
                    odd ? make_uint2(swapped, right) : make_uint2(left, swapped);
            }
        }
    }
}

template <int ROWS, int D>
DEVICE void add_term(const Sum& sum, int head, Span tokens, const Accumulator<ROWS, D>& term,
                     bool is_first, bool is_last, float scale) {
    add_term(
        sum, head, tokens, term, is_first, is_last, [](int) { return 1.0F; },
        [&](int) { return scale; });
}

// Merges a warp's results of the forward pass with those of the earlier pieces and blocks of keys.
template <int ROWS, int D>
DEVICE void write_output(const Attention& a, int head, Span queries, Accumulator<ROWS, D>& out,
                         const OnlineSoftmax<ROWS>& softmax, Turn turn, int warps) {
    const bool is_first = a.is_first && turn.is_first();
    const bool is_last = a.is_last && turn.is_last;
    turn.begin(warps);
    Merged merged[ROWS / 8];
    bool changes = is_first || is_last;
    UNROLLED for (int r = 0; r < ROWS / 8; r++) {
        const int query = queries.first + lane_row(r);
        const bool owns_lse = query < queries.end && lane_col(0) == 0;
        const float old_lse = owns_lse && !is_first ? *a.lse.head(head)[query] : -INFINITY;
        const float total = warp_sum(softmax.sum[r], 4);
        merged[r] = merge(__shfl_sync(ALL_LANES, old_lse, 0, 4),
                          softmax.max[r] * (float)M_LN2 + logf(total));
        merged[r].new_weight = total == 0 ? 0 : merged[r].new_weight / total;
        changes |= total != 0;
        if (owns_lse) {
            *a.lse.head(head)[query] = merged[r].lse;
        }
    }
    if (__any_sync(ALL_LANES, changes)) {
        add_term(
            a.out, head, queries, out, is_first, is_last,
            [&](int r) { return merged[r].old_weight; },
            [&](int r) { return merged[r].new_weight; });
    }
    turn.end();
}

// Adds a warp's dK and dV to those of the earlier pieces. Only a single block of keys rounds them.
template <int ROWS, int D>
DEVICE void write_dkv(const Attention& a, int kv_head, Span keys, const Accumulator<ROWS, D>& dk,
                      const Accumulator<ROWS, D>& dv, float dk_scale, Turn turn, Span queries) {
    const bool is_first = turn.is_first() && queries.first == 0;
    const bool is_last = turn.is_last && queries.end == a.queries && a.is_only_block();
    turn.begin(BLOCK_TOKENS / ROWS);
    add_term(a.dk, kv_head, keys, dk, is_first, is_last, dk_scale);
    add_term(a.dv, kv_head, keys, dv, is_first, is_last, 1);
    turn.end();
}
