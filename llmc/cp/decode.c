// Decoding with a KV cache that is sharded like the sequence. The prompt takes an ordinary forward
// pass under any scheme, and each rank keeps the K and V that it had. Those never move again.
//
//   rank 0: q x its cache --> out0, lse0 --+               +--> out
//   rank 1: q x its cache --> out1, lse1 --+- all-gather --+--> out
//   rank 2: q x its cache --> out2, lse2 --+               +--> out
//
// Every rank runs the new token through the whole model, so all have the same query q. Each attends
// to its own keys, and the results merge by the ring's formula. What is sent does not grow with the
// prompt. The ranks of the ring take turns to append the new K and V. Under Ulysses a rank has only
// some of the heads, so it computes and appends only those.
#include "llmc/cp.h"

// The floats that a rank sends: a partial result for each of its heads, padded to the most heads.
static int64_t slot_size(const ContextParallel* cp) {
    return ceil_div(cp->projected.heads, cp->ulysses->size) * partial_width(cp->shape.head_size);
}

// A rank's share of the prompt is padded for the layout, and it gets its share of the new tokens.
void cp_allocate_cache(ContextParallel* cp, int64_t context, int shards, Arena* arena) {
    Decoder* d = &cp->decoder;
    d->capacity = context / cp->ring->size + 2L * (shards + 1);
    d->splits = ALLOC(arena, PERSISTENT, float, DECODE_SPLITS* slot_size(cp));
    d->slots = ALLOC(arena, PERSISTENT, float, cp->replicas->size* slot_size(cp));
}

void cp_allocate_layer_cache(const ContextParallel* cp, CpLayer* layer, Arena* arena) {
    layer->cache = ALLOC_X(arena, PERSISTENT, cp->decoder.capacity * kv_width(&cp->shape));
}

// The padding has the highest positions, so it comes last in the cache, and is overwritten.
void cp_begin_decoding(ContextParallel* cp, int64_t prompt) {
    Decoder* d = &cp->decoder;
    d->tokens = HOST_ALLOC(int32_t, d->capacity);
    while (d->count < cp->ring_tokens.count && cp->ring_tokens.list[d->count] < prompt) {
        d->tokens[d->count] = cp->ring_tokens.list[d->count];
        d->count++;
    }
    cp->projected.queries = 1;
}

void cp_load_token(ContextParallel* cp, int32_t token, int32_t document_start) {
    Decoder* d = &cp->decoder;
    d->appends = token % cp->ring->size == cp->ring->rank;
    if (d->appends) {
        assert(d->count < d->capacity);
        d->tokens[d->count++] = token;
    }
    for (CpMask* mask = cp->masks; mask < cp->masks + cp->mask_count; mask++) {
        const int64_t earliest = earliest_key(token, document_start, mask->window);
        while (mask->first_cached < d->count && d->tokens[mask->first_cached] < earliest) {
            mask->first_cached++;
        }
    }
}

static void append_kv(const ContextParallel* cp, const CpLayer* layer) {
    const AttentionShape* all = &cp->projected;
    const int64_t width = kv_width(&cp->shape);
    const int64_t first_head = ulysses_kv_heads(cp, cp->ulysses->rank).first;
    const floatX* k = layer->projected + q_width(all) + first_head * all->head_size;
    floatX* row = layer->cache + (cp->decoder.count - 1) * width;
    copy_rows(x_rows(row, width / 2), x_rows(k, kv_width(all) / 2), 2, width / 2);  // K, then V
}

void decode_attention(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    const Decoder* d = &cp->decoder;
    const AttentionShape* s = &cp->shape;
    const int64_t width = partial_width(s->head_size);
    const int64_t slot = slot_size(cp);
    if (d->appends) {
        append_kv(cp, layer);
    }

    // This rank's keys, in splits that run in parallel.
    const int64_t first = layer->mask->first_cached;
    const floatX* q =
        layer->projected + ulysses_query_heads(cp, cp->ulysses->rank).first * s->head_size;
    const int splits =
        attention_decode(d->splits, q, layer->cache + first * kv_width(s), d->count - first, s);
    attention_merge(d->slots + cp->replicas->rank * slot, d->splits, splits, s->heads * width,
                    s->heads, s->head_size);

    // All ranks' keys. The slots are in the order of the mesh: by DP, ring and Ulysses rank.
    const int ranks = cp->ring->size * cp->ulysses->size;
    if (ranks > 1) {
        comm_wait(comm_all_gather(cp->replicas, d->slots, slot, DTYPE_F32));
    }
    const float* slots = d->slots + (cp->replicas->rank - cp->replicas->rank % ranks) * slot;
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        const Range heads = ulysses_query_heads(cp, rank);
        attention_merge(d->splits, slots + rank * slot, cp->ring->size, cp->ulysses->size * slot,
                        (int)heads.count, s->head_size);
        copy_rows(x_rows(out + heads.first * s->head_size, s->head_size),
                  float_rows(d->splits, width), heads.count, s->head_size);
    }
}
