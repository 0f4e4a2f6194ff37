// Ring Attention. Queries stay where they are, and the blocks of keys and values visit them.
//
//              rank 0        rank 1        rank 2
//   step 0     Q0 x KV0      Q1 x KV1      Q2 x KV2      while a rank computes on a block,
//   step 1     Q0 x KV2      Q1 x KV0      Q2 x KV1      it sends that block to the right
//   step 2     Q0 x KV1      Q1 x KV2      Q2 x KV0      and receives the next from the left
//
// Each step gives attention over one block, with the log-sum-exp of its scores. That is the log of
// the block's softmax denominator, which is all it takes to merge the steps exactly. No rank holds
// more than three blocks, so memory per rank falls as the ring grows.
#include "llmc/cp.h"

// With one member there is one step, and nothing to pass.
void ring_place(ContextParallel* cp, Arenas* memory) {
    int64_t count = cp->ring->size > 1 ? cp->kv_count : 0;
    for (int i = 0; i < 2; i++) {
        cp->passing.kv[i] = TAKE(&memory->lasting, floatX, count);
        cp->passing.dkv[i] = TAKE(&memory->backward, float, count);
    }
    cp->passing.dkv_in = TAKE(&memory->backward, float, count);
}

// The member whose block is here at this step.
static int owner(const ContextParallel* cp, int step) {
    return (cp->ring->rank - step + cp->ring->size) % cp->ring->size;
}

// Starts to pass this step's block on, and returns the buffer that the next one will arrive in.
static const floatX* start_passing(ContextParallel* cp, const floatX* kv, int step) {
    floatX* next = cp->passing.kv[step % 2];
    if (step + 1 < cp->ring->size) {
        comm_shift(cp->ring, next, kv, cp->kv_count * (int64_t)sizeof(floatX));
    }
    return next;
}

void ring_forward(ContextParallel* cp, const CpLayer* layer) {
    const floatX* q = layer->held.q;
    const floatX* kv = layer->held.kv;
    for (int step = 0; step < cp->ring->size; step++) {
        const floatX* next = start_passing(cp, kv, step);

        KeyRanges ranges = cp->ranges[owner(cp, step)];
        if (step == 0) {
            attention_forward(cp->out, layer->lse, q, kv, ranges, &cp->shape);
        } else {
            attention_forward(cp->block_out, cp->block_lse, q, kv, ranges, &cp->shape);
            attention_merge(cp->out, layer->lse, cp->block_out, cp->block_lse, &cp->shape);
        }

        comm_wait();
        kv = next;
    }
}

// 1. The forward pass left the log-sum-exp over all keys, so P = exp(S - lse) can be rebuilt for
//    any block alone. There is nothing to merge: the blocks' gradients just add up.
// 2. dQ belongs to the queries, which stay. It adds up in place.
// 3. dKV belongs to a block, and every rank that the block visits has a share of it. The owner
//    keeps its own share. The others' running sum follows the block, one step behind: a rank adds
//    its share to the sum that arrived from the left, and passes it to the right.
// 4. The last rank that a block visits is its owner's left neighbour, so the last pass is home.
void ring_backward(ContextParallel* cp, const floatX* dout, const float* delta,
                   const CpLayer* layer) {
    const int64_t tokens = cp->shape.tokens;
    const int64_t width = cp->kv_count / tokens;
    const int64_t dkv_bytes = cp->kv_count * (int64_t)sizeof(float);
    float* arrived = cp->passing.dkv_in;

    const floatX* kv = layer->held.kv;
    for (int step = 0; step < cp->ring->size; step++) {
        const floatX* next = start_passing(cp, kv, step);

        float* dkv = cp->dkv;
        if (step > 0) {
            dkv = cp->passing.dkv[step % 2];  // the other one may still be on its way out
            device_fill(dkv, 0, dkv_bytes);
        }
        attention_backward(cp->dq, dkv, dout, delta, layer->lse, layer->held.q, kv,
                           cp->ranges[owner(cp, step)], &cp->shape);

        comm_wait();
        if (step > 1) {
            add_rows(dkv, width, arrived, width, width, tokens);
        }
        if (step > 0) {
            comm_shift(cp->ring, arrived, dkv, dkv_bytes);
        }
        kv = next;
    }
    if (cp->ring->size > 1) {
        comm_wait();
        add_rows(cp->dkv, width, arrived, width, width, tokens);
    }
}

// Every other member's KV, forward and again backward, and its dKV. megatron.c sends the same.
int64_t cp_ring_bytes(const ContextParallel* cp) {
    return (cp->ring->size - 1) * cp->kv_count * (int64_t)(2 * sizeof(floatX) + sizeof(float));
}
