// DeepSpeed-Ulysses (Jacobs et al., 2023). Heads are independent, so an all-to-all exchanges tokens
// for heads. Each rank then computes ordinary attention on the whole sequence, for a few heads.
//
//                sharded by token                         sharded by head
//                 heads 0-1   heads 2-3                  heads 0-1   heads 2-3
//   tokens 0-3  [  rank 0   |  rank 0  ]   scatter -->  [  rank 0  |  rank 1  ]
//   tokens 4-7  [  rank 1   |  rank 1  ]   <-- gather   [  rank 0  |  rank 1  ]
//
// The attention inside may itself be a ring, and then the all-to-all covers one ring rank's tokens.
// The query heads are divided as evenly as possible. A KV head is sent to every rank that has one
// of its query heads. If that is several ranks, their gradients for it are summed.
#include "llmc/cp.h"

// The columns of a tensor that one rank has after the scatter. A row of QKV has three such ranges,
// and a row of the output has one.
typedef struct {
    Range ranges[3];
    int64_t width;  // of them all
} Columns;

Range ulysses_query_heads(const ContextParallel* cp, int rank) {
    const int first = rank * cp->projected.heads / cp->ulysses->size;
    return (Range){first, (rank + 1) * cp->projected.heads / cp->ulysses->size - first};
}

Range ulysses_kv_heads(const ContextParallel* cp, int rank) {
    const Range q = ulysses_query_heads(cp, rank);
    const int group = cp->projected.group;
    return (Range){q.first / group, ceil_div(q.first + q.count, group) - q.first / group};
}

typedef enum { QKV, OUT, DELTA } Kind;  // a gradient is of the same kind as its tensor

static Columns columns_of(const ContextParallel* cp, Kind kind, int rank) {
    const AttentionShape* s = &cp->projected;
    const int64_t size = kind == DELTA ? 1 : s->head_size;
    const Range q = ulysses_query_heads(cp, rank);
    const Range kv = kind == QKV ? ulysses_kv_heads(cp, rank) : (Range){0, 0};
    return (Columns){{{q.first * size, q.count * size},
                      {(s->heads + kv.first) * size, kv.count * size},
                      {(s->heads + s->kv_heads + kv.first) * size, kv.count * size}},
                     (q.count + 2 * kv.count) * size};
}

AttentionShape ulysses_shape(const ContextParallel* cp) {
    const Range q = ulysses_query_heads(cp, cp->ulysses->rank);
    AttentionShape shape = cp->projected;
    shape.queries = cp->layout.tokens;
    shape.heads = (int)q.count;
    shape.kv_heads = (int)ulysses_kv_heads(cp, cp->ulysses->rank).count;
    shape.first_head = (int)(q.first % shape.group);
    return shape;
}

// The columns of all ranks together. They are more than a row of QKV if ranks share a KV head.
static int64_t total_width(const ContextParallel* cp, Kind kind) {
    int64_t width = 0;
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        width += columns_of(cp, kind, rank).width;
    }
    return width;
}

static bool shares_kv_heads(const ContextParallel* cp) {
    return total_width(cp, QKV) > qkv_width(&cp->projected);
}

void ulysses_allocate(ContextParallel* cp, Arena* arena) {
    const int64_t n = cp->projected.queries;
    const int64_t all = cp->shape.queries;
    cp->exchanged.packed = ALLOC_X(arena, PERSISTENT, n * total_width(cp, QKV));
    cp->exchanged.projected = ALLOC_X(arena, LAYERS, n * qkv_width(&cp->projected));
    cp->exchanged.out = ALLOC_X(arena, ATTENTION, all * q_width(&cp->shape));
    cp->exchanged.dqkv = ALLOC_X(arena, ATTENTION_BACKWARD, all * qkv_width(&cp->shape));
    cp->exchanged.delta = ALLOC(arena, ATTENTION_BACKWARD, float, all * cp->shape.heads);
    cp->exchanged.dkv = ALLOC(arena, ATTENTION_BACKWARD, float,
                              shares_kv_heads(cp) ? (n * kv_width(&cp->projected)) : 0);
}

// The bytes exchanged with each rank r. by_token[r] is this rank's tokens with rank r's heads, and
// by_head[r] is rank r's tokens with this rank's heads.
static void chunk_sizes(const ContextParallel* cp, int64_t* by_token, int64_t* by_head, Kind kind,
                        DType type) {
    const int64_t column_bytes = cp->projected.queries * dtype_bytes(type);
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        by_token[rank] = columns_of(cp, kind, rank).width * column_bytes;
        by_head[rank] = columns_of(cp, kind, cp->ulysses->rank).width * column_bytes;
    }
}

// From sharded by token to sharded by head. The ranks have consecutive tokens, so the chunks arrive
// in the right order.
static void scatter(ContextParallel* cp, void* out, Rows x, Kind kind) {
    const int ranks = cp->ulysses->size;
    const int64_t n = cp->projected.queries;
    assert(ranks > 0);
    int64_t by_token[ranks];
    int64_t by_head[ranks];
    chunk_sizes(cp, by_token, by_head, kind, x.type);

    Rows chunk = {cp->exchanged.packed, 0, x.type};
    for (int rank = 0; rank < ranks; rank++) {
        const Columns columns = columns_of(cp, kind, rank);
        chunk.pitch = columns.width;
        int64_t at = 0;  // in a row of the chunk
        for (int i = 0; at < columns.width; i++) {
            const Range range = columns.ranges[i];
            copy_rows(rows_at(chunk, 0, at), rows_at(x, 0, range.first), n, range.count);
            at += range.count;
        }
        chunk = rows_at(chunk, n, 0);
    }
    comm_wait(comm_all_to_all(cp->ulysses, out, by_head, cp->exchanged.packed, by_token));
}

// From sharded by head to sharded by token. Unless `dkv` is NULL, the columns of K and V are added
// to it instead.
static void gather(ContextParallel* cp, Rows out, float* dkv, const floatX* x, Kind kind) {
    const int ranks = cp->ulysses->size;
    const int64_t n = cp->projected.queries;
    assert(ranks > 0);
    int64_t by_token[ranks];
    int64_t by_head[ranks];
    chunk_sizes(cp, by_token, by_head, kind, DTYPE_X);
    comm_wait(comm_all_to_all(cp->ulysses, cp->exchanged.packed, by_token, x, by_head));

    Rows chunk = x_rows(cp->exchanged.packed, 0);
    for (int rank = 0; rank < ranks; rank++) {
        const Columns columns = columns_of(cp, kind, rank);
        chunk.pitch = columns.width;
        int64_t at = 0;  // in a row of the chunk
        for (int i = 0; at < columns.width; i++) {
            const Range range = columns.ranges[i];
            if (dkv && i > 0) {
                float* sum = dkv + (range.first - q_width(&cp->projected));
                add_rows(float_rows(sum, kv_width(&cp->projected)), rows_at(chunk, 0, at), n,
                         range.count);
            } else {
                copy_rows(rows_at(out, 0, range.first), rows_at(chunk, 0, at), n, range.count);
            }
            at += range.count;
        }
        chunk = rows_at(chunk, n, 0);
    }
}

// Q, K and V are sent to the ranks that compute their heads.
void ulysses_scatter_qkv(ContextParallel* cp, const CpLayer* layer) {
    scatter(cp, layer->qkv, x_rows(layer->projected, qkv_width(&cp->projected)), QKV);
}

// After attention, the output is sent back to the ranks that have its tokens.
void ulysses_forward(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    layer->mask->scheme->forward(cp, cp->exchanged.out, layer);
    gather(cp, x_rows(out, q_width(&cp->projected)), NULL, cp->exchanged.out, OUT);
}

// The same in reverse. The backward pass needs the output only for delta = sum(dout * out). So
// delta is sent, which is one float per head, and no second copy of the output has to be saved.
void ulysses_backward(ContextParallel* cp, floatX* dqkv, const floatX* dout, const CpLayer* layer) {
    const AttentionShape* s = &cp->projected;
    scatter(cp, cp->exchanged.out, x_rows(dout, q_width(s)), OUT);
    scatter(cp, cp->exchanged.delta, float_rows(cp->delta, s->heads), DELTA);

    layer->mask->scheme->backward(cp, cp->exchanged.dqkv, cp->exchanged.out, cp->exchanged.delta,
                                  layer);

    const Rows result = x_rows(dqkv, qkv_width(s));
    if (!shares_kv_heads(cp)) {
        gather(cp, result, NULL, cp->exchanged.dqkv, QKV);
        return;
    }
    // Several ranks return a gradient for the same KV head, and these are summed in fp32.
    float* dkv = cp->exchanged.dkv;
    device_fill(dkv, 0, s->queries * kv_width(s) * (int64_t)sizeof(float));
    gather(cp, result, dkv, cp->exchanged.dqkv, QKV);
    copy_rows(rows_at(result, 0, q_width(s)), float_rows(dkv, kv_width(s)), s->queries,
              kv_width(s));
}

// The sum of the scatters and gathers above.
int64_t ulysses_bytes_sent(const ContextParallel* cp, Passes passes, int scatters) {
    int64_t scattered[3];  // the columns of each kind
    for (Kind kind = QKV; kind <= DELTA; kind++) {
        scattered[kind] = total_width(cp, kind) - columns_of(cp, kind, cp->ulysses->rank).width;
    }
    const int64_t peers = cp->ulysses->size - 1;
    int64_t token_bytes =
        (scatters * scattered[QKV] + peers * q_width(&cp->shape)) * passes.x_bytes;
    if (passes.with_backward) {
        token_bytes += (scattered[OUT] + peers * qkv_width(&cp->shape)) * passes.x_bytes;
        token_bytes += scattered[DELTA] * (int64_t)sizeof(float);
    }
    return cp->projected.queries * token_bytes;
}

// Ulysses is an axis of the mesh, and runs around any scheme. This row gives it all the ranks.
const CpScheme ulysses_attention = {.name = "ulysses", .layouts = NO_RING};
