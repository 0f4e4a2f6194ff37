// FlashAttention at its plainest, in fp32 without tensor cores. Read this before flash/, which is
// the same algorithm made fast. It serves fp32 builds, and is what bf16 builds are checked against.
//
// The T x T scores never exist. A warp owns one query, and the warps of a block walk through the
// keys together, a tile of 32 at a time in shared memory. For each tile:
//
//   lane j computes the query's score against key j;
//   the warp updates its running maximum and sum, and rescales what it has so far (online softmax);
//   lane d adds the tile's weighted values to the output's columns d, d + 32, ...
//
// Totals over tiles are doubles, so that 128K keys lose no more digits than 32 do.
#include "attention.cuh"

constexpr int TILE = WARP;
constexpr int COLUMNS = MAX_HEAD_SIZE / WARP;  // of a lane

using Row = float[MAX_HEAD_SIZE + 1];  // padded, so that 32 lanes reading 32 rows hit 32 banks

// The block copies `count` rows from token `first` on into shared memory, with zeros past `end`.
DEVICE void load_rows(Row* rows, int count, Heads<const floatX> head, int first, int end) {
    for (int r = warp_id(); r < count; r += WARPS) {
        for (int d = lane_id(); d < head.size; d += WARP) {
            rows[r][d] = first + r < end ? to_float(head[first + r][d]) : 0;
        }
    }
}

DEVICE float dot(const Row& a, const Row& b, int size) {
    float sum = 0;
    for (int d = 0; d < size; d += 8) {
        float part = 0;
        UNROLLED for (int i = d; i < d + 8; i++) {
            part += a[i] * b[i];
        }
        sum += part;
    }
    return sum;
}

// A row of results, spread over a warp.
struct Total {
    double column[COLUMNS] = {};

    // total = total keep + the sum over lanes j of (lane j's weight) tile[j]
    DEVICE void add(float weight, const Row* tile, int size, float keep = 1) {
        UNROLLED for (int c = 0; c < COLUMNS && c * WARP < size; c++) {
            const int d = min(c * WARP + lane_id(), size - 1);
            float sum = 0;
            UNROLLED for (int j = 0; j < TILE; j++) {
                sum += __shfl_sync(ALL_LANES, weight, j) * tile[j][d];
            }
            column[c] = column[c] * keep + sum;
        }
    }

    DEVICE void write(float* row, double scale, int size, bool adds) const {
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            const int d = c * WARP + lane_id();
            if (d < size) {
                row[d] = (float)(column[c] * scale + (adds ? row[d] : 0));
            }
        }
    }
};

// The block's tokens, a warp each. Late queries and early keys have the most work, and go first.
DEVICE Span block_tokens(const Attention& a, bool queries) {
    const int first = WARPS * (int)(queries ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    return {first, min(first + WARPS, a.tokens)};
}

DEVICE Span visible_to(KeyRanges ranges, int query, Span queries) {
    return queries.has(query) ? keys_of(ranges, {query, query + 1}) : Span{0, 0};
}

__global__ void plain_forward_kernel(Attention a) {
    __shared__ Row q[WARPS], k[TILE], v[TILE];
    const int head = (int)blockIdx.y;
    const Span queries = block_tokens(a, true);
    const Span keys = keys_of(a.ranges, queries);  // all other tiles are skipped
    const int query = queries.first + warp_id();
    const Span visible = visible_to(a.ranges, query, queries);
    load_rows(q, WARPS, a.q.head(head), queries.first, queries.end);

    float max = -INFINITY;  // of the scores so far
    double sum = 0;         // of exp(score - max)
    Total out;              // the values, weighted by exp(score - max)
    for (int at = keys.first; at < keys.end; at += TILE) {
        __syncthreads();
        load_rows(k, TILE, a.k.head(a.kv_head_of(head)), at, keys.end);
        load_rows(v, TILE, a.v.head(a.kv_head_of(head)), at, keys.end);
        __syncthreads();

        const float score = visible.has(at + lane_id())
                                ? a.scale * dot(q[warp_id()], k[lane_id()], a.size)
                                : -INFINITY;
        const float new_max = fmaxf(max, warp_max(score));
        const float keep = expf(max - finite_or_zero(new_max));
        const float weight = expf(score - finite_or_zero(new_max));
        sum = sum * keep + warp_sum(weight);
        out.add(weight, v, a.size, keep);
        max = new_max;
    }
    if (queries.has(query)) {
        out.write(a.out.head(head)[query], sum == 0 ? 0 : 1 / sum, a.size, false);
        if (lane_id() == 0) {
            *a.lse.head(head)[query] = max + logf((float)sum);
        }
    }
}

// The backward pass needs no running maximum: with lse known, each probability is exp(score - lse).
// dQ sums over keys, and dK and dV over queries, so each has a kernel in which a warp owns its row.
// That computes the scores twice, and in return no two warps ever add to the same place.
struct Pair {
    float p, dscore;
};

DEVICE Pair rebuild(const Attention& a, int query, int head, const Row& q, const Row& dout,
                    const Row& k, const Row& v) {
    const float p = expf(a.scale * dot(q, k, a.size) - *a.lse.head(head)[query]);
    return {p, p * (dot(dout, v, a.size) - *a.delta.head(head)[query]) * a.scale};
}

__global__ void plain_dq_kernel(Attention a) {
    __shared__ Row q[WARPS], dout[WARPS], k[TILE], v[TILE];
    const int head = (int)blockIdx.y;
    const Span queries = block_tokens(a, true);
    const Span keys = keys_of(a.ranges, queries);
    const int query = queries.first + warp_id();
    const Span visible = visible_to(a.ranges, query, queries);
    load_rows(q, WARPS, a.q.head(head), queries.first, queries.end);
    load_rows(dout, WARPS, a.dout.head(head), queries.first, queries.end);

    Total dq;
    for (int at = keys.first; at < keys.end; at += TILE) {
        __syncthreads();
        load_rows(k, TILE, a.k.head(a.kv_head_of(head)), at, keys.end);
        load_rows(v, TILE, a.v.head(a.kv_head_of(head)), at, keys.end);
        __syncthreads();

        Pair pair = {};
        if (visible.has(at + lane_id())) {
            pair =
                rebuild(a, query, head, q[warp_id()], dout[warp_id()], k[lane_id()], v[lane_id()]);
        }
        dq.add(pair.dscore, k, a.size);
    }
    if (queries.has(query)) {
        dq.write(a.dq.head(head)[query], 1, a.size, true);
    }
}

// Here a warp owns a key, and the tiles are of queries, from every head that reads that key.
__global__ void plain_dkv_kernel(Attention a) {
    __shared__ Row k[WARPS], v[WARPS], q[TILE], dout[TILE];
    const int kv_head = (int)blockIdx.y;
    const Span keys = block_tokens(a, false);
    const Span queries = queries_of(a.ranges, keys, {0, a.tokens});
    const Span heads = a.query_heads_of(kv_head);
    const int key = keys.first + warp_id();
    load_rows(k, WARPS, a.k.head(kv_head), keys.first, keys.end);
    load_rows(v, WARPS, a.v.head(kv_head), keys.first, keys.end);

    Total dk;
    Total dv;
    for (int head = heads.first; head < heads.end; head++) {
        for (int at = queries.first; at < queries.end; at += TILE) {
            __syncthreads();
            load_rows(q, TILE, a.q.head(head), at, queries.end);
            load_rows(dout, TILE, a.dout.head(head), at, queries.end);
            __syncthreads();

            const int query = at + lane_id();
            Pair pair = {};
            if (visible_to(a.ranges, query, queries).has(key)) {
                pair = rebuild(a, query, head, q[lane_id()], dout[lane_id()], k[warp_id()],
                               v[warp_id()]);
            }
            dk.add(pair.dscore, q, a.size);
            dv.add(pair.p, dout, a.size);
        }
    }
    if (keys.has(key)) {
        dk.write(a.dk.head(kv_head)[key], 1, a.size, true);
        dv.write(a.dv.head(kv_head)[key], 1, a.size, true);
    }
}

void plain_forward(const Attention& a) {
    LAUNCH(plain_forward_kernel, dim3(ceil_div(a.tokens, WARPS), a.heads), a);
}

void plain_backward(const Attention& a) {
    LAUNCH(plain_dq_kernel, dim3(ceil_div(a.tokens, WARPS), a.heads), a);
    LAUNCH(plain_dkv_kernel, dim3(ceil_div(a.tokens, WARPS), a.kv_heads), a);
}
