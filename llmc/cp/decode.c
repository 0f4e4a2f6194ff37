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

// The cache holds this rank's share of the prompt, with its padding, and of the new tokens.
void cp_allocate_cache(ContextParallel* cp, int64_t context, int shards, Arena* arena) {
    Decoder* d = &cp->decoder;
    const int64_t most_padding = 2L * shards;  // that layout_make adds for each rank
    const int64_t rounding = 2;                // each of the two shares is rounded up
    d->capacity = context / cp->ring->size + most_padding + rounding;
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

// Writes this rank's slot. Its keys are cut into splits, which run in parallel and are then merged.
static void attend_to_own_keys(const ContextParallel* cp, const CpLayer* layer) {
    const Decoder* d = &cp->decoder;
    const AttentionShape* s = &cp->shape;
    const int64_t first_head = ulysses_query_heads(cp, cp->ulysses->rank).first;
    const floatX* q = layer->projected + first_head * s->head_size;
    const floatX* kv = layer->cache + layer->mask->first_cached * kv_width(s);
    const int64_t keys = d->count - layer->mask->first_cached;
    const int splits = attention_decode(d->splits, q, kv, keys, s);

    float* my_slot = d->slots + cp->replicas->rank * slot_size(cp);
    const int64_t split_size = s->heads * partial_width(s->head_size);
    attention_merge(my_slot, d->splits, splits, split_size, s->heads, s->head_size);
}

// `slots` are those of the CP ranks, by ring rank and then by Ulysses rank. The slots of one
// Ulysses rank have the same heads, so those are merged over the ring.
static void merge_slots(const ContextParallel* cp, floatX* out, const float* slots) {
    const int head_size = cp->shape.head_size;
    const int64_t ring_pitch = cp->ulysses->size * slot_size(cp);
    float* merged = cp->decoder.splits;  // which are no longer needed
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        const Range heads = ulysses_query_heads(cp, rank);
        attention_merge(merged, slots + rank * slot_size(cp), cp->ring->size, ring_pitch,
                        (int)heads.count, head_size);
        copy_rows(x_rows(out + heads.first * head_size, head_size),
                  float_rows(merged, partial_width(head_size)), heads.count, head_size);
    }
}

void decode_attention(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    const Decoder* d = &cp->decoder;
    if (d->appends) {
        append_kv(cp, layer);
    }
    attend_to_own_keys(cp, layer);

    // The group of replicas has the CP ranks of each DP rank in turn.
    const int cp_ranks = cp->ring->size * cp->ulysses->size;
    if (cp_ranks > 1) {
        comm_wait(comm_all_gather(cp->replicas, d->slots, slot_size(cp), DTYPE_F32));
    }
    const int first_cp_rank = cp->replicas->rank / cp_ranks * cp_ranks;
    merge_slots(cp, out, d->slots + first_cp_rank * slot_size(cp));
}
