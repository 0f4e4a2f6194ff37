// The buffers of context-parallel attention, its micro-batch, and the choice of scheme.
#include "llmc/cp.h"

#include "llmc/system/job.h"

void cp_place(ContextParallel* cp, Arenas* memory, int head_size) {
    cp->tokens = cp->layout.tokens / cp->ulysses->size;
    cp->shape = ulysses_shape(cp, head_size);
    int64_t rows = cp->shape.tokens * cp->shape.heads;
    cp->q_count = rows * head_size;
    cp->kv_count = 2 * cp->shape.tokens * cp->shape.kv_heads * head_size;

    bool merges = cp->ring->size > 1;
    cp->ranges = host_resize(cp->ranges, cp->ring->size * (int64_t)sizeof(KeyRanges));
    cp->bounds = TAKE(&memory->lasting, int32_t, 2 * cp->shape.tokens * cp->ring->size);
    cp->out = TAKE(&memory->forward, float, cp->q_count);
    cp->block_out = TAKE(&memory->forward, float, merges ? cp->q_count : 0);
    cp->block_lse = TAKE(&memory->forward, float, merges ? rows : 0);
    cp->dq = TAKE(&memory->backward, float, cp->q_count);
    cp->dkv = TAKE(&memory->backward, float, cp->kv_count);
    cp->delta = TAKE(&memory->backward, float, cp->tokens * cp->heads);
    (cp->all_gather ? megatron_place : ring_place)(cp, memory);
    if (cp->ulysses->size > 1) {
        ulysses_place(cp, memory);
    }
}

void cp_place_qkv(const ContextParallel* cp, CpLayer* layer, Arena* arena) {
    layer->held.q = TAKE(arena, floatX, cp->q_count);
    layer->held.kv = TAKE(arena, floatX, cp->kv_count);
    layer->local = cp->ulysses->size > 1 ? cp->exchange.local : layer->held;
}

void cp_place_lse(const ContextParallel* cp, CpLayer* layer, Arena* arena) {
    layer->lse = TAKE(arena, float, cp->shape.tokens * cp->shape.heads);
}

int64_t cp_token(const ContextParallel* cp, int64_t i) {
    return layout_token(&cp->layout, cp->ring->rank, cp->ulysses->rank * cp->tokens + i);
}

int64_t cp_find(const ContextParallel* cp, int64_t token) {
    int64_t i =
        layout_count_before(&cp->layout, cp->ring->rank, token) - cp->ulysses->rank * cp->tokens;
    return i >= 0 && i < cp->tokens && cp_token(cp, i) == token ? i : -1;
}

// Targets were paired with their inputs before this split: a token's successor may be elsewhere.
int64_t cp_load_batch(ContextParallel* cp, int32_t* inputs, int32_t* targets,
                      const int32_t* host_inputs, const int32_t* host_targets, Mask mask) {
    const Layout* layout = &cp->layout;
    const int64_t n = layout->tokens;
    const int64_t bytes = sizeof(int32_t);
    int32_t* host = host_alloc(2 * n * bytes);
    for (int64_t i = 0; i < cp->tokens; i++) {
        int64_t token = cp_token(cp, i);
        host[i] = host_inputs[token];
        host[n + i] = host_targets[token];
    }
    device_upload(inputs, host, cp->tokens * bytes);
    device_upload(targets, host + n, cp->tokens * bytes);

    int32_t* earliest = host_alloc(n * layout->members * bytes);
    mask_earliest(earliest, layout, mask, host_inputs, host_targets);
    int64_t pairs = 0;
    for (int owner = 0; owner < layout->members; owner++) {
        int32_t* first = cp->bounds + 2 * n * owner;
        layout_key_ranges(host, host + n, layout, cp->ring->rank, owner, earliest);
        device_upload(first, host, 2 * n * bytes);
        cp->ranges[owner] =
            (KeyRanges){first, first + n, 0, layout_tiles(layout, cp->ring->rank, owner, earliest)};
        for (int64_t i = 0; i < n; i++) {
            cp->ranges[owner].pairs += host[n + i] - host[i];
        }
        pairs += cp->ranges[owner].pairs;
    }
    free(earliest);
    free(host);
    return pairs;
}

void cp_distribute(ContextParallel* cp, const CpLayer* layer) {
    if (cp->ulysses->size > 1) {
        ulysses_distribute(cp, layer);
    }
}

void cp_attention_forward(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    RingForward* over_ring = cp->all_gather ? megatron_forward : ring_forward;
    if (cp->ulysses->size > 1) {
        ulysses_forward(cp, out, layer, over_ring);
    } else {
        over_ring(cp, layer);
        cast_to_x(out, cp->out, cp->q_count);
    }
}

void cp_attention_backward(ContextParallel* cp, Qkv dqkv, const floatX* dout, const floatX* out,
                           const CpLayer* layer) {
    attention_delta(cp->delta, dout, out, cp->tokens * cp->heads, cp->shape.head_size);
    device_fill(cp->dq, 0, cp->q_count * (int64_t)sizeof(float));
    device_fill(cp->dkv, 0, cp->kv_count * (int64_t)sizeof(float));

    RingBackward* over_ring = cp->all_gather ? megatron_backward : ring_backward;
    if (cp->ulysses->size > 1) {
        ulysses_backward(cp, dqkv, dout, layer, over_ring);
    } else {
        over_ring(cp, dout, cp->delta, layer);
        cast_to_x(dqkv.q, cp->dq, cp->q_count);
        cast_to_x(dqkv.kv, cp->dkv, cp->kv_count);
    }
}
