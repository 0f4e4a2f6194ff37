// What the CP schemes share: their buffers, the micro-batch's key ranges, and the entry points.
#include "llmc/cp.h"

const CpMask* cp_add_mask(ContextParallel* cp, int64_t window, int64_t layers) {
    if (layers == 0) {
        return NULL;
    }
    assert(cp->mask_count < MAX_MASKS);
    CpMask* mask = &cp->masks[cp->mask_count++];
    *mask = (CpMask){window, layers};
    return mask;
}

// A window hides the keys of distant ranks from every query. Such a step is left out, so its block
// is neither sent nor computed. This does not depend on the documents, so --plan knows it exactly.
static void choose_steps(CpMask* mask, const ContextParallel* cp) {
    const int ranks = cp->ring->size;
    mask->scheme = cp->scheme;
    mask->steps = cp->scheme->steps;
    if (cp->scheme->layouts == OWN_LAYOUT) {
        return;
    }
    mask->places = HOST_ALLOC(int, ranks + 1);
    mask->steps = 1;  // its own block
    for (int places = 1; places < ranks; places++) {
        if (!mask->window || layout_nearest_key(&cp->layout, places) < mask->window) {
            mask->places[mask->steps++] = places;
        }
    }
    mask->places[mask->steps] = ranks;
    if (mask->steps == 1) {
        mask->scheme = &local_attention;
    } else if (mask->steps < ranks && cp->scheme->p2p_form) {
        mask->scheme = cp->scheme->p2p_form;
    }
}

void cp_allocate(ContextParallel* cp, Arena* arena) {
    cp->projected.queries = cp->layout.tokens / cp->ulysses->size;
    cp->shape = ulysses_shape(cp);
    cp->kv_count = cp->shape.queries * kv_width(&cp->shape);

    const int64_t q_count = cp->shape.queries * q_width(&cp->shape);
    cp->partial_out = ALLOC(arena, ATTENTION_FORWARD, float, cp->ring->size > 1 ? q_count : 0);
    cp->partial_dq = ALLOC(arena, ATTENTION_BACKWARD, float, q_count);
    cp->delta =
        ALLOC(arena, ATTENTION_BACKWARD, float, cp->projected.queries * cp->projected.heads);
    for (CpMask* mask = cp->masks; mask < cp->masks + cp->mask_count; mask++) {
        choose_steps(mask, cp);
        const bool shares_buffers = mask != cp->masks && mask->scheme == cp->masks[0].scheme;
        if (!shares_buffers) {
            mask->scheme->allocate(cp, arena);
        }
        mask->range_arrays = ALLOC(arena, PERSISTENT, int32_t, 2 * cp->shape.queries * mask->steps);
        mask->blocks = HOST_ALLOC(KeyBlock, mask->steps);
    }
    if (cp->ulysses->size > 1) {
        ulysses_allocate(cp, arena);
    }
}

void cp_free(ContextParallel* cp) {
    free(cp->layout.table);
    cp->layout.table = NULL;
    free(cp->decoder.tokens);
    cp->decoder = (Decoder){0};
    for (CpMask* mask = cp->masks; mask < cp->masks + cp->mask_count; mask++) {
        free(mask->places);
        free(mask->blocks);
        if (mask->state) {
            mask->scheme->free_state(mask->state);
        }
        *mask = (CpMask){mask->window, mask->layers};
    }
}

void cp_allocate_qkv(const ContextParallel* cp, CpLayer* layer, Arena* arena) {
    layer->qkv = ALLOC_X(arena, PERSISTENT, cp->shape.queries * qkv_width(&cp->shape));
    layer->projected = cp->ulysses->size > 1 ? cp->exchanged.projected : layer->qkv;
}

void cp_allocate_lse(const ContextParallel* cp, CpLayer* layer, Arena* arena) {
    layer->lse = ALLOC(arena, PERSISTENT, float, cp->shape.queries * cp->shape.heads);
}

void load_block(CpMask* mask, int step, const int32_t* document_start, Tokens queries,
                Tokens keys) {
    const int64_t n = queries.count;
    int32_t* first = HOST_ALLOC(int32_t, 2 * n);
    int32_t* on_device = mask->range_arrays + 2 * n * step;
    KeyRanges ranges =
        mask_key_ranges(first, first + n, (Mask){document_start, mask->window}, queries, keys);
    device_upload(on_device, first, 2 * n * (int64_t)sizeof(int32_t));
    ranges.first = on_device;
    ranges.end = on_device + n;
    mask->blocks[step] = (KeyBlock){
        .keys = max64(1, keys.count),
        .ranges = ranges,
        .is_first = step == 0,
        .is_last = step == mask->steps - 1,
    };
    free(first);
}

Tokens load_ranks_blocks(ContextParallel* cp, const int32_t* document_start) {
    layout_assign_tokens(&cp->layout);
    const Tokens mine = layout_tokens_of(&cp->layout, cp->ring->rank);
    for (CpMask* mask = cp->masks; mask < cp->masks + cp->mask_count; mask++) {
        for (int step = 0; step < mask->steps; step++) {
            const Tokens keys = layout_tokens_of(&cp->layout, block_owner(cp, mask, step));
            load_block(mask, step, document_start, mine, keys);
        }
    }
    return mine;
}

int64_t whole_blocks_bytes(const ContextParallel* cp, const CpMask* mask, Passes passes) {
    const int64_t element_bytes = kv_element_bytes(passes) + dkv_element_bytes(passes);
    return (mask->steps - 1) * cp->kv_count * element_bytes;
}

int cp_measure_masks(MaskSize sizes[MAX_MASKS], const ContextParallel* cp, Passes passes) {
    for (int i = 0; i < cp->mask_count; i++) {
        const CpMask* mask = &cp->masks[i];
        sizes[i] = (MaskSize){mask->window, mask->layers, mask->steps, mask->scheme->in_lockstep,
                              mask->scheme->bytes_sent(cp, mask, passes)};
    }
    return cp->mask_count;
}

int64_t cp_load_batch(ContextParallel* cp, const int32_t* document_start) {
    cp->ring_tokens = cp->scheme->load_batch(cp, document_start);
    cp->my_tokens = cp->ring_tokens.list + cp->ulysses->rank * cp->projected.queries;
    int64_t pairs = 0;
    for (const CpMask* mask = cp->masks; mask < cp->masks + cp->mask_count; mask++) {
        for (int step = 0; step < mask->steps; step++) {
            pairs += mask->layers * mask->blocks[step].ranges.pairs;
        }
    }
    return pairs;
}

// Each DP rank has a row, with the tiles that are computed between one wait and the next. The ranks
// wait for each other in every layer, so each mask is counted by itself.
void cp_count_work(CpWork* work, const ContextParallel* cp, const Group* dp) {
    for (const CpMask* mask = cp->masks; mask < cp->masks + cp->mask_count; mask++) {
        const int waits = mask->scheme->in_lockstep ? mask->steps : 1;
        double* slowest = HOST_ALLOC(double, (dp->size * waits));
        double* row = slowest + (int64_t)dp->rank * waits;
        for (int step = 0; step < mask->steps; step++) {
            const int64_t tiles = mask->layers * mask->blocks[step].ranges.tiles * cp->shape.heads;
            row[mask->scheme->in_lockstep ? step : 0] += (double)tiles;
            work->computed += (double)tiles;
        }
        job_max_each(slowest, dp->size * waits);
        for (int i = 0; i < waits; i++) {
            work->waited_for += row[i];
        }
        free(slowest);
    }
}

static bool is_decoding(const ContextParallel* cp) {
    return cp->decoder.tokens != NULL;
}

void cp_scatter_heads(ContextParallel* cp, const CpLayer* layer) {
    if (cp->ulysses->size > 1 && !is_decoding(cp)) {
        ulysses_scatter_qkv(cp, layer);
    }
}

void cp_attention_forward(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    if (is_decoding(cp)) {
        decode_attention(cp, out, layer);
        return;
    }
    if (layer->cache) {  // this is a prompt
        copy_kv_out(cp, layer->cache, layer->qkv);
    }
    if (cp->ulysses->size > 1) {
        ulysses_forward(cp, out, layer);
    } else {
        layer->mask->scheme->forward(cp, out, layer);
    }
}

void cp_attention_backward(ContextParallel* cp, floatX* dqkv, const floatX* dout, const floatX* out,
                           const CpLayer* layer) {
    const AttentionShape* s = &cp->projected;
    attention_delta(cp->delta, dout, out, s->queries * s->heads, s->head_size);
    if (cp->ulysses->size > 1) {
        ulysses_backward(cp, dqkv, dout, layer);
    } else {
        layer->mask->scheme->backward(cp, dqkv, dout, cp->delta, layer);
    }
}

// ---------------------------------------------------------------------------------------------
// One block of keys

static KeyBlock begin_block(const ContextParallel* cp, const char* name, const CpLayer* layer,
                            const floatX* kv, int step) {
    const Rows rows = step == 0 ? kv_columns(cp, layer->qkv) : x_rows(kv, kv_width(&cp->shape));
    KeyBlock block = layer->mask->blocks[step];
    block.kv = rows.data;
    block.pitch = rows.pitch;
    trace_begin(STREAM_COMPUTE, name, "\"pairs\":%ld,\"tiles\":%ld",
                block.ranges.pairs * cp->shape.heads, block.ranges.tiles * cp->shape.heads);
    return block;
}

void block_forward(const ContextParallel* cp, floatX* out, const CpLayer* layer, const floatX* kv,
                   int step) {
    const KeyBlock block = begin_block(cp, "attention forward", layer, kv, step);
    attention_forward(out, cp->partial_out, layer->lse, layer->qkv, &block, &cp->shape);
    trace_end(STREAM_COMPUTE);
}

void block_backward(const ContextParallel* cp, floatX* dqkv, float* dkv, const floatX* dout,
                    const float* delta, const CpLayer* layer, const floatX* kv, int step) {
    const KeyBlock block = begin_block(cp, "attention backward", layer, kv, step);
    attention_backward(dqkv, cp->partial_dq, dkv, dout, delta, layer->lse, layer->qkv, &block,
                       &cp->shape);
    trace_end(STREAM_COMPUTE);
}

// A ring of one rank has all the keys, so its attention is a single block.
static void local_allocate(ContextParallel* cp, Arena* arena) {
    cp->dkv = ALLOC(arena, ATTENTION_BACKWARD, float, cp->kv_count);
}

static void local_forward(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    block_forward(cp, out, layer, NULL, 0);
}

static void local_backward(ContextParallel* cp, floatX* dqkv, const floatX* dout,
                           const float* delta, const CpLayer* layer) {
    block_backward(cp, dqkv, cp->dkv, dout, delta, layer, NULL, 0);
}

const CpScheme local_attention = {
    .name = "local",
    .allocate = local_allocate,
    .load_batch = load_ranks_blocks,
    .forward = local_forward,
    .backward = local_backward,
    .bytes_sent = whole_blocks_bytes,
};
