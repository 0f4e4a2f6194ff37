// Ring Attention (Liu et al., 2023). The queries stay on their rank, and the blocks of keys and
// values are passed around a ring.
//
//              rank 0        rank 1        rank 2
//   step 0     Q0 x KV0      Q1 x KV1      Q2 x KV2      while a rank computes on a block,
//   step 1     Q0 x KV2      Q1 x KV0      Q2 x KV1      it sends that block to the right
//   step 2     Q0 x KV1      Q1 x KV2      Q2 x KV0      and receives the next from the left
//
// Each step gives the attention over one block, and the log-sum-exp (lse) of its scores. That is
// the log of the block's softmax denominator, and it is enough to merge the steps exactly:
//
//   lse' = log(exp(lse) + exp(block_lse))
//   out' = exp(lse - lse') out + exp(block_lse - lse') block_out
//
// No rank has more than three blocks at a time, so the memory per rank falls as the ring grows.
// A layer with a window has only the steps whose blocks are near enough to be seen.
#include "llmc/cp.h"

static void ring_allocate(ContextParallel* cp, Arena* arena) {
    for (int i = 0; i < 2; i++) {
        cp->passed.kv[i] = ALLOC_X(arena, ATTENTION, cp->kv_count);
        cp->passed.dkv[i] = ALLOC(arena, ATTENTION_BACKWARD, float, cp->kv_count);
    }
    cp->passed.dkv_received = ALLOC(arena, ATTENTION_BACKWARD, float, cp->kv_count);
    cp->dkv = ALLOC(arena, ATTENTION_BACKWARD, float, cp->kv_count);
}

// How far a block moves after this step. It is one place, unless the next steps are left out.
static int places_after(const CpLayer* layer, int step) {
    return layer->mask->places[step + 1] - layer->mask->places[step];
}

// Starts to send this step's block, and to receive the next one into the other buffer. The last
// step has no next block.
static Transfer pass_kv(ContextParallel* cp, const CpLayer* layer, int step) {
    if (step == layer->mask->steps - 1) {
        return (Transfer){0};
    }
    return comm_shift(cp->ring, places_after(layer, step), cp->passed.kv[(step + 1) % 2],
                      cp->passed.kv[step % 2], cp->kv_count * (int64_t)sizeof(floatX));
}

static void ring_forward(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    copy_kv_out(cp, cp->passed.kv[0], layer->qkv);
    for (int step = 0; step < layer->mask->steps; step++) {
        const Transfer transfer = pass_kv(cp, layer, step);            // send
        block_forward(cp, out, layer, cp->passed.kv[step % 2], step);  // compute and merge
        comm_wait(transfer);                                           // wait
    }
}

// 1. The forward pass saved the log-sum-exp over all keys, so the softmax, exp(score - lse), can be
//    recomputed for any block alone. Nothing has to be merged: the blocks' gradients are added.
// 2. dQ belongs to the queries, which stay on their rank. It is summed in place.
// 3. dKV belongs to a block, and every rank that the block visits computes a part of it. The owner
//    keeps its own part. The sum of the other parts follows the block, one step behind: a rank adds
//    its part to the sum that it received from the left, and sends the result to the right.
// 4. The last send completes the block's way round the ring, so it reaches the owner.
static void ring_backward(ContextParallel* cp, floatX* dqkv, const floatX* dout, const float* delta,
                          const CpLayer* layer) {
    const int64_t keys = cp->shape.queries;
    const int64_t width = kv_width(&cp->shape);
    float* received = cp->passed.dkv_received;
    Transfer dkv_transfer = {0};

    copy_kv_out(cp, cp->passed.kv[0], layer->qkv);
    for (int step = 0; step < layer->mask->steps; step++) {
        const Transfer kv_transfer = pass_kv(cp, layer, step);

        // The dKV of the previous step may still be being sent, so two buffers alternate.
        float* dkv = step == 0 ? cp->dkv : cp->passed.dkv[step % 2];
        block_backward(cp, dqkv, dkv, dout, delta, layer, cp->passed.kv[step % 2], step);

        if (step > 1) {
            comm_wait(dkv_transfer);
            add_rows(float_rows(dkv, width), float_rows(received, width), keys, width);
        }
        if (step > 0) {
            dkv_transfer = comm_shift(cp->ring, places_after(layer, step), received, dkv,
                                      cp->kv_count * (int64_t)sizeof(float));
        }
        comm_wait(kv_transfer);
    }
    comm_wait(dkv_transfer);
    add_rows(float_rows(cp->dkv, width), float_rows(received, width), keys, width);
    copy_dkv_in(cp, dqkv, cp->dkv);
}

const CpScheme ring_attention = {
    .name = "ring",
    .layouts = ANY_LAYOUT,
    .uses = USE_SHIFT,
    .in_lockstep = true,
    .allocate = ring_allocate,
    .load_batch = load_ranks_blocks,
    .forward = ring_forward,
    .backward = ring_backward,
    .bytes_sent = whole_blocks_bytes,
};
