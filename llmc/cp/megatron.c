// Megatron's context parallelism: the zigzag layout, with the keys and values all-gathered.
//
//   forward    rank 0: KV0 --+               +--> KV0 KV1 KV2, against Q0
//              rank 1: KV1 --+- all-gather --+--> KV0 KV1 KV2, against Q1
//              rank 2: KV2 --+               +--> KV0 KV1 KV2, against Q2
//
//   backward   all-gather again; every rank has a share of every dKV; reduce-scatter them
//
// It sends as much as the ring, in one collective rather than many steps, and pays with room for
// the whole sequence's KV. That room serves all layers in turn, as only the local block is kept
// for the backward pass. (Megatron's other transport, --cp-comm p2p, is ring.c.)
#include "llmc/cp.h"

void megatron_place(ContextParallel* cp, Arenas* memory) {
    cp->gathered.kv = TAKE(&memory->lasting, floatX, cp->ring->size * cp->kv_count);
    cp->gathered.dkv = TAKE(&memory->backward, float, cp->ring->size * cp->kv_count);
}

static void start_gathering(ContextParallel* cp, const floatX* kv) {
    floatX* mine = cp->gathered.kv + cp->ring->rank * cp->kv_count;
    device_copy(mine, kv, cp->kv_count * (int64_t)sizeof(floatX));
    comm_all_gather(cp->ring, cp->gathered.kv, cp->kv_count, DTYPE_X);
}

// The gathered blocks are in order of rank, not of position, so they are visited one by one.
// The local block goes first, while the others arrive.
void megatron_forward(ContextParallel* cp, const CpLayer* layer) {
    const floatX* q = layer->held.q;
    const int me = cp->ring->rank;

    start_gathering(cp, layer->held.kv);
    attention_forward(cp->out, layer->lse, q, layer->held.kv, cp->ranges[me], &cp->shape);
    comm_wait();

    for (int owner = 0; owner < cp->ring->size; owner++) {
        if (owner != me) {
            const floatX* kv = cp->gathered.kv + owner * cp->kv_count;
            attention_forward(cp->block_out, cp->block_lse, q, kv, cp->ranges[owner], &cp->shape);
            attention_merge(cp->out, layer->lse, cp->block_out, cp->block_lse, &cp->shape);
        }
    }
}

void megatron_backward(ContextParallel* cp, const floatX* dout, const float* delta,
                       const CpLayer* layer) {
    const floatX* q = layer->held.q;
    const int me = cp->ring->rank;
    float* dkv = cp->gathered.dkv;

    start_gathering(cp, layer->held.kv);
    device_fill(dkv, 0, cp->ring->size * cp->kv_count * (int64_t)sizeof(float));
    attention_backward(cp->dq, dkv + me * cp->kv_count, dout, delta, layer->lse, q, layer->held.kv,
                       cp->ranges[me], &cp->shape);
    comm_wait();

    for (int owner = 0; owner < cp->ring->size; owner++) {
        if (owner != me) {
            const floatX* kv = cp->gathered.kv + owner * cp->kv_count;
            attention_backward(cp->dq, dkv + owner * cp->kv_count, dout, delta, layer->lse, q, kv,
                               cp->ranges[owner], &cp->shape);
        }
    }

    comm_reduce_scatter(cp->ring, dkv, cp->kv_count, DTYPE_F32);
    comm_wait();
    device_copy(cp->dkv, dkv + me * cp->kv_count, cp->kv_count * (int64_t)sizeof(float));
}
