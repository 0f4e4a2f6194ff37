// Fetches the next block and puts the previous one away, for ZeRO-3 and for offloading.
//
// Copies run in order on a stream of their own, and collectives on another. Both start after the
// computation that is queued before them, so they never overwrite what a block still reads.
#include "offload.h"

#include "optimizer.h"

static OffloadBuffers* buffers_of(Offload* o, int64_t l) {
    return &o->buffers[l % 2];
}

// ---------------------------------------------------------------------------------------------
// What moves

// This rank copies its partition into its place in the buffer, and all-gathers the others.
static void fetch_weights(Offload* o, int64_t l) {
    const Bucket* b = o->blocks[l].bucket;
    OffloadBuffers* buffers = buffers_of(o, l);
    Group* replicas = &o->params->mesh->replicas;
    if (!b->is_fetched || buffers->weights_of == b) {
        return;
    }
    buffers->weights_of = b;
    buffers->copy = comm_copy("fetch weights", b->weight + b->partition.first, b->kept_weight,
                              b->partition.count * (int64_t)sizeof(floatX));
    if (replicas->size > 1) {
        comm_wait_on(STREAM_TRANSFERS, buffers->copy);
        buffers->gather = comm_all_gather(replicas, b->weight, b->partition.count, DTYPE_X);
    }
}

// The sum of the earlier micro-batches goes back into this rank's partition of the buffer. The
// backward pass and the reduce-scatter then add to it, so accumulation needs no other step.
static void fetch_grads(Offload* o, int64_t l) {
    const Bucket* b = o->blocks[l].bucket;
    if (b->has_kept_grad) {
        buffers_of(o, l)->copy =
            comm_copy("fetch gradients", b->grad + b->partition.first, b->fields[FIELD_GRAD],
                      b->partition.count * (int64_t)sizeof(float));
    }
}

// The rest of the buffer starts at zero.
static void clear_grads(const Bucket* b) {
    const int64_t first = b->partition.first;
    const int64_t end = b->has_kept_grad ? first + b->partition.count : first;
    device_fill(b->grad, 0, first * (int64_t)sizeof(float));
    device_fill(b->grad + end, 0, (b->size - end) * (int64_t)sizeof(float));
}

// TP's sum comes only once in a step, or it would count the earlier micro-batches again.
static void put_away_grads(Offload* o, int64_t l, bool last_micro_batch) {
    Bucket* b = o->blocks[l].bucket;
    if (!b->is_fetched) {
        return;
    }
    if (last_micro_batch) {
        optimizer_sum_over_tp(o->params, b);
        comm_wait_on(STREAM_COPIES, b->tp_sum);
    }
    optimizer_sum_over_replicas(o->params, b);
    comm_wait_on(STREAM_COPIES, b->replica_sum);
    buffers_of(o, l)->copy =
        comm_copy("put away gradients", b->fields[FIELD_GRAD], b->grad + b->partition.first,
                  b->partition.count * (int64_t)sizeof(float));
    b->has_kept_grad = true;
}

static void put_away_activations(Offload* o, int64_t l) {
    const OffloadBlock* block = &o->blocks[l];
    if (block->saved_on_host && o->has_backward) {
        buffers_of(o, l)->copy =
            comm_copy("put away activations", block->saved_on_host, block->saved, o->saved_bytes);
    }
}

static void fetch_activations(Offload* o, int64_t l) {
    const OffloadBlock* block = &o->blocks[l];
    if (block->saved_on_host) {
        buffers_of(o, l)->copy =
            comm_copy("fetch activations", block->saved, block->saved_on_host, o->saved_bytes);
    }
}

static void wait_for_buffers(Offload* o, int64_t l) {
    OffloadBuffers* buffers = buffers_of(o, l);
    comm_wait(buffers->copy);
    comm_wait(buffers->gather);
}

// ---------------------------------------------------------------------------------------------
// When it moves. The weights always go first, because a ring's sends queue behind their gather.

void offload_forward_wait(Offload* o, int64_t l) {
    fetch_weights(o, l);  // only block 0 needs this: the others were fetched in a swap
    wait_for_buffers(o, l);
}

void offload_forward_swap(Offload* o, int64_t l) {
    if (l + 1 < o->layers) {
        fetch_weights(o, l + 1);
    } else if (o->has_backward) {
        fetch_grads(o, l);  // the backward pass starts with this same block
    }
    if (l > 0) {
        put_away_activations(o, l - 1);
    }
}

void offload_backward_wait(Offload* o, int64_t l) {
    wait_for_buffers(o, l);
    if (o->blocks[l].bucket->is_fetched) {
        clear_grads(o->blocks[l].bucket);
    }
}

void offload_backward_swap(Offload* o, int64_t l, bool last_micro_batch) {
    if (l > 0) {
        fetch_weights(o, l - 1);
        fetch_activations(o, l - 1);
    }
    if (l + 1 < o->layers) {
        put_away_grads(o, l + 1, last_micro_batch);
    }
    if (l > 0) {
        fetch_grads(o, l - 1);
    }
}

void offload_backward_finish(Offload* o, bool last_micro_batch) {
    put_away_grads(o, 0, last_micro_batch);
    comm_wait(buffers_of(o, 0)->copy);  // it is the last copy of all
}

void offload_forget_weights(Offload* o) {
    o->buffers[0].weights_of = NULL;
    o->buffers[1].weights_of = NULL;
}
