// Megatron's context parallelism: the zigzag layout, with the keys and values all-gathered.
//
//   forward    rank 0: KV0 --+               +--> Q0 x (KV0 KV1 KV2)
//              rank 1: KV1 --+- all-gather --+--> Q1 x (KV0 KV1 KV2)
//              rank 2: KV2 --+               +--> Q2 x (KV0 KV1 KV2)
//
//   backward   all-gather again; every rank computes a part of every dKV; reduce-scatter them
//
// It sends as much as the ring, but in one collective instead of many steps. The cost is a buffer
// for the whole sequence's KV. All layers share that buffer, because only the local block is saved
// for the backward pass. Megatron's other form, --cp-comm p2p, is the ring in ring.c. A layer
// whose window hides some of the blocks uses that form too, since it can leave them out.
#include "llmc/cp.h"

static void megatron_allocate(ContextParallel* cp, Arena* arena) {
    cp->gathered.kv = ALLOC_X(arena, ATTENTION, cp->ring->size * cp->kv_count);
    cp->gathered.dkv = ALLOC(arena, ATTENTION_BACKWARD, float, cp->ring->size * cp->kv_count);
}

// The offset of a step's block in the gathered buffers.
static int64_t offset(const ContextParallel* cp, const CpLayer* layer, int step) {
    return block_owner(cp, layer->mask, step) * cp->kv_count;
}

static Transfer gather_kv(ContextParallel* cp, const CpLayer* layer) {
    copy_kv_out(cp, cp->gathered.kv + offset(cp, layer, 0), layer->qkv);
    return comm_all_gather(cp->ring, cp->gathered.kv, cp->kv_count, DTYPE_X);
}

// The gathered blocks are in order of rank, not of position, so they are attended to one by one.
// The local block comes first, while the others arrive.
static void megatron_forward(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    const Transfer transfer = gather_kv(cp, layer);
    block_forward(cp, out, layer, NULL, 0);
    comm_wait(transfer);

    for (int step = 1; step < cp->ring->size; step++) {
        block_forward(cp, out, layer, cp->gathered.kv + offset(cp, layer, step), step);
    }
}

static void megatron_backward(ContextParallel* cp, floatX* dqkv, const floatX* dout,
                              const float* delta, const CpLayer* layer) {
    float* dkv = cp->gathered.dkv;

    const Transfer transfer = gather_kv(cp, layer);
    block_backward(cp, dqkv, dkv + offset(cp, layer, 0), dout, delta, layer, NULL, 0);
    comm_wait(transfer);

    for (int step = 1; step < cp->ring->size; step++) {
        const int64_t at = offset(cp, layer, step);
        block_backward(cp, dqkv, dkv + at, dout, delta, layer, cp->gathered.kv + at, step);
    }

    comm_wait(comm_reduce_scatter(cp->ring, dkv, cp->kv_count, DTYPE_F32));
    copy_dkv_in(cp, dqkv, dkv + offset(cp, layer, 0));
}

extern const CpScheme ring_attention;

const CpScheme megatron_attention = {
    .name = "megatron",
    .layouts = ZIGZAG_LAYOUT,
    .uses = USE_COLLECTIVES,
    .allocate = megatron_allocate,
    .load_batch = load_ranks_blocks,
    .forward = megatron_forward,
    .backward = megatron_backward,
    .bytes_sent = whole_blocks_bytes,
    .p2p_form = &ring_attention,
};
