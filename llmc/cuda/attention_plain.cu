// The plain kernels: FlashAttention in its simplest form, in fp32 and without tensor cores.
//
// The T x T matrix of scores is never stored. Each warp owns one query. The warps of a thread block
// loop over the keys together, with a tile of 32 keys in shared memory. For each tile:
//
//   1. Lane j computes the score of the query and key j.
//   2. The warp updates its running maximum and sum, and rescales its output (online softmax).
//   3. Lane d adds the weighted values of the tile to the output columns d, d + 32, ...
//
// The sums over tiles are in double, so 128K keys lose no more digits than 32 keys do.
#include "attention.cuh"

constexpr int TILE = WARP;
constexpr int LANE_COLUMNS = MAX_HEAD_SIZE / WARP;

using Row = float[MAX_HEAD_SIZE + 1];  // padded, so that 32 lanes read 32 rows from 32 banks

// The thread block copies `count` tokens, beginning at `first`. Rows past token `end` become zero.
DEVICE void load_rows(Row* rows, int count, Heads<const floatX> head, int first, int end) {
    for (int r = warp_id(); r < count; r += WARPS) {
        for (int d = lane_id(); d < head.head_size; d += WARP) {
            rows[r][d] = first + r < end ? to_float(head[first + r][d]) : 0;
        }
    }
}

DEVICE float dot(const Row& a, const Row& b, int head_size) {
    float sum = 0;
    for (int d = 0; d < head_size; d += 8) {
        float partial = 0;
        UNROLLED for (int i = d; i < d + 8; i++) {
            partial += a[i] * b[i];
        }
        sum += partial;
    }
    return sum;
}

// One row of the output or of a gradient, spread over the lanes of a warp.
struct RowAccumulator {
    double columns[LANE_COLUMNS] = {};

    // row = rescale row + the sum over lanes j of (lane j's weight) tile[j]
    DEVICE void add(float weight, const Row* tile, int head_size, float rescale = 1) {
        UNROLLED for (int c = 0; c < LANE_COLUMNS && c * WARP < head_size; c++) {
            const int d = min(c * WARP + lane_id(), head_size - 1);
            float sum = 0;
            UNROLLED for (int j = 0; j < TILE; j++) {
                sum += __shfl_sync(ALL_LANES, weight, j) * tile[j][d];
            }
            columns[c] = columns[c] * rescale + sum;
        }
    }

    // Adds this row to a sum: sum = old_scale sum + scale row.
    DEVICE void write(const Sum& sum, int head, int token, bool is_first, bool is_last,
                      float old_scale = 1, double scale = 1) const {
        UNROLLED for (int c = 0; c < LANE_COLUMNS; c++) {
            const int d = c * WARP + lane_id();
            if (d < sum.result.head_size) {
                const float old = is_first ? 0 : old_scale * sum.partial.head(head)[token][d];
                const float value = (float)(old + scale * columns[c]);
                if (is_last) {
                    from_float(sum.result.head(head)[token][d], value);
                } else {
                    sum.partial.head(head)[token][d] = value;
                }
            }
        }
    }
};

// Returns the tokens of this thread block, one for each warp. The last queries and the first keys
// have the most work and should start first, so queries are taken in reverse.
DEVICE Span block_tokens(int tokens, bool reverse) {
    const int first = WARPS * (int)(reverse ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    return {first, min(first + WARPS, tokens)};
}

DEVICE Span visible_keys(KeyRanges ranges, int query, Span queries) {
    return queries.contains(query) ? keys_of(ranges, {query, query + 1}) : Span{0, 0};
}

__global__ void plain_forward_kernel(Attention a) {
    __shared__ Row q[WARPS], k[TILE], v[TILE];
    const int head = (int)blockIdx.y;
    const Span queries = block_tokens(a.queries, true);
    const Span keys = keys_of(a.ranges, queries);  // all other keys are skipped
    const int query = queries.first + warp_id();
    const Span visible = visible_keys(a.ranges, query, queries);
    load_rows(q, WARPS, a.q.head(head), queries.first, queries.end);

    float max = -INFINITY;  // of the scores so far
    double sum = 0;         // of exp(score - max)
    RowAccumulator out;     // the values, weighted by exp(score - max)
    for (int first = keys.first; first < keys.end; first += TILE) {
        __syncthreads();
        load_rows(k, TILE, a.k.head(a.kv_head_of(head)), first, keys.end);
        load_rows(v, TILE, a.v.head(a.kv_head_of(head)), first, keys.end);
        __syncthreads();

        const float score = visible.contains(first + lane_id())
                                ? a.scale * dot(q[warp_id()], k[lane_id()], a.head_size)
                                : -INFINITY;
        const float new_max = fmaxf(max, warp_max(score));
        const float rescale = expf(max - finite_or_zero(new_max));
        const float weight = expf(score - finite_or_zero(new_max));
        sum = sum * rescale + warp_sum(weight);
        out.add(weight, v, a.head_size, rescale);
        max = new_max;
    }
    if (queries.contains(query)) {
        float* lse = a.lse.head(head)[query];
        const Merged merged = merge(a.is_first ? -INFINITY : *lse, max + logf((float)sum));
        out.write(a.out, head, query, a.is_first, a.is_last, merged.old_weight,
                  sum == 0 ? 0 : merged.new_weight / sum);
        __syncwarp();  // all lanes must read lse before one of them writes it
        if (lane_id() == 0) {
            *lse = merged.lse;
        }
    }
}

// The backward pass needs no running maximum, because each probability is exp(score - lse).
// dQ is a sum over keys, and dK and dV are sums over queries. So there are two kernels, in which a
// warp owns a query or a key. Both recompute the scores, but no two warps add to the same row.
struct ScoreGradient {
    float p, ds;  // one element of P and of dS
};

DEVICE ScoreGradient recompute(const Attention& a, int query, int head, const Row& q,
                               const Row& dout, const Row& k, const Row& v) {
    const float p = expf(a.scale * dot(q, k, a.head_size) - *a.lse.head(head)[query]);
    return {p, p * (dot(dout, v, a.head_size) - *a.delta.head(head)[query]) * a.scale};
}

__global__ void plain_dq_kernel(Attention a) {
    __shared__ Row q[WARPS], dout[WARPS], k[TILE], v[TILE];
    const int head = (int)blockIdx.y;
    const Span queries = block_tokens(a.queries, true);
    const Span keys = keys_of(a.ranges, queries);
    const int query = queries.first + warp_id();
    const Span visible = visible_keys(a.ranges, query, queries);
    load_rows(q, WARPS, a.q.head(head), queries.first, queries.end);
    load_rows(dout, WARPS, a.dout.head(head), queries.first, queries.end);

    RowAccumulator dq;
    for (int first = keys.first; first < keys.end; first += TILE) {
        __syncthreads();
        load_rows(k, TILE, a.k.head(a.kv_head_of(head)), first, keys.end);
        load_rows(v, TILE, a.v.head(a.kv_head_of(head)), first, keys.end);
        __syncthreads();

        ScoreGradient g = {};
        if (visible.contains(first + lane_id())) {
            g = recompute(a, query, head, q[warp_id()], dout[warp_id()], k[lane_id()],
                          v[lane_id()]);
        }
        dq.add(g.ds, k, a.head_size);
    }
    if (queries.contains(query)) {
        dq.write(a.dq, head, query, a.is_first, a.is_last);
    }
}

// Here a warp owns a key. It loops over tiles of queries, for every head that uses this KV head.
__global__ void plain_dkv_kernel(Attention a) {
    __shared__ Row k[WARPS], v[WARPS], q[TILE], dout[TILE];
    const int kv_head = (int)blockIdx.y;
    const Span keys = block_tokens(a.keys, false);
    const Span queries = queries_of(a.ranges, keys, {0, a.queries});
    const Span heads = a.query_heads_of(kv_head);
    const int key = keys.first + warp_id();
    load_rows(k, WARPS, a.k.head(kv_head), keys.first, keys.end);
    load_rows(v, WARPS, a.v.head(kv_head), keys.first, keys.end);

    RowAccumulator dk;
    RowAccumulator dv;
    for (int head = heads.first; head < heads.end; head++) {
        for (int first = queries.first; first < queries.end; first += TILE) {
            __syncthreads();
            load_rows(q, TILE, a.q.head(head), first, queries.end);
            load_rows(dout, TILE, a.dout.head(head), first, queries.end);
            __syncthreads();

            const int query = first + lane_id();
            ScoreGradient g = {};
            if (visible_keys(a.ranges, query, queries).contains(key)) {
                g = recompute(a, query, head, q[lane_id()], dout[lane_id()], k[warp_id()],
                              v[warp_id()]);
            }
            dk.add(g.ds, q, a.head_size);
            dv.add(g.p, dout, a.head_size);
        }
    }
    if (keys.contains(key)) {
        dk.write(a.dk, kv_head, key, true, a.is_only_block());
        dv.write(a.dv, kv_head, key, true, a.is_only_block());
    }
}

void plain_forward(const Attention& a) {
    LAUNCH(plain_forward_kernel, dim3(ceil_div(a.queries, WARPS), a.heads), a);
}

void plain_backward(const Attention& a) {
    LAUNCH(plain_dq_kernel, dim3(ceil_div(a.queries, WARPS), a.heads), a);
    LAUNCH(plain_dkv_kernel, dim3(ceil_div(a.keys, WARPS), a.kv_heads), a);
}
