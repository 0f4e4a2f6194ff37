// Only the running block has to be on the device. At long context it computes for far longer than
// its tensors take to arrive. So while block l runs, the previous block is put away, and the next
// one is fetched into the same buffers. Even and odd blocks have one set of buffers each.
//
//   compute   [ block 3                   ][ block 4                   ][ block 5 ...
//   even        [ put away 2 ][ fetch 4 ]
//   odd                                      [ put away 3 ][ fetch 5 ]
//
// ZeRO-3 and offloading are both this mechanism. They differ in what moves, and in where it is
// kept:
//
//                           fetch                               put away
//   -z 3                    all-gather the block's weights      reduce-scatter its gradients
//   --offload activations   backward: copy in what it saved     forward: copy that to the host
//   --offload all           both, and each rank keeps its partition of the weights on the host
//
// In a run with neither flag, these functions do nothing.
#pragma once

#include "params.h"

typedef struct {
    Bucket* bucket;
    char* saved;          // the activations that the block saves, which are adjacent
    char* saved_on_host;  // NULL if they stay on the device
} OffloadBlock;

typedef struct {
    const Bucket* weights_of;  // the bucket whose current weights are in the buffer, or NULL
    Transfer copy, gather;     // the last of each kind that use these buffers
} OffloadBuffers;

typedef struct {
    // The model sets these.
    Params* params;
    int64_t layers;
    OffloadBlock* blocks;
    int64_t saved_bytes;  // of one block
    bool has_backward;    // whether a backward pass follows the next forward pass

    OffloadBuffers buffers[2];
} Offload;

// Each pass waits at the start of block l, and swaps as soon as the block has work to overlap.
void offload_forward_wait(Offload* offload, int64_t l);
void offload_forward_swap(Offload* offload, int64_t l);
void offload_backward_wait(Offload* offload, int64_t l);
void offload_backward_swap(Offload* offload, int64_t l, bool last_micro_batch);

// Puts block 0 away, and waits until every block's gradients are where they are kept.
void offload_backward_finish(Offload* offload, bool last_micro_batch);

// After an update, the weights that are still in the buffers are out of date.
void offload_forget_weights(Offload* offload);
