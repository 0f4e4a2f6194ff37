// Context parallelism: attention over a sequence whose tokens are spread over ranks.
//
// Every other layer works a token at a time, so only attention has to know. The CP degree is
// ring x Ulysses:
//
//   micro-batch --layout--> a ring member's tokens --cut in pieces--> a Ulysses rank's tokens
//
//   cp/layout.c    which tokens a ring member holds, and which keys each query may see
//   cp/ring.c      KV blocks travel round the ring
//   cp/megatron.c  KV blocks are all-gathered instead
//   cp/ulysses.c   an all-to-all trades tokens for heads, around either of those
//   cp/cp.c        the buffers, and the choice among the three
#pragma once

#include "arena.h"
#include "backend.h"
#include "comm.h"

#define MAX_HEADS 1024

// ---------------------------------------------------------------------------------------------
// Layouts and masks. A token's index is row * padded_length + position.

typedef enum { LAYOUT_CONTIGUOUS, LAYOUT_ZIGZAG, LAYOUT_STRIPED } LayoutKind;

typedef struct {
    LayoutKind kind;
    int members;
    int64_t rows, length, padded_length;
    int64_t tokens;  // of one member
} Layout;

typedef struct {
    int64_t window;  // a query sees itself and window - 1 tokens before it; 0 is no limit
    int32_t eot;     // the token that starts a document; negative is none
} Mask;

// Pads the rows so that each member's tokens can be cut into `pieces` equal parts.
Layout layout_make(LayoutKind kind, int members, int pieces, int64_t rows, int64_t length);

// The index of a member's i-th token. It grows with i, in every layout.
int64_t layout_token(const Layout* layout, int member, int64_t i);

// Its inverse: how many of the member's tokens have an index below `token`.
int64_t layout_count_before(const Layout* layout, int member, int64_t token);

// For each token of the micro-batch, the index of the earliest token that it sees.
void mask_earliest(int32_t* earliest, const Layout* layout, Mask mask, const int32_t* inputs,
                   const int32_t* targets);

// The KeyRanges of one member's queries against another's keys, on the host.
void layout_key_ranges(int32_t* first, int32_t* end, const Layout* layout, int query_member,
                       int key_member, const int32_t* earliest);

// The work in that block: its TILE x TILE tiles that cannot be skipped, however few pairs they
// hold.
enum { TILE = 128 };
int64_t layout_tiles(const Layout* layout, int query_member, int key_member,
                     const int32_t* earliest);

// ---------------------------------------------------------------------------------------------
// What the model calls

typedef struct {
    floatX* q;   // (tokens, heads, head_size)
    floatX* kv;  // K and then V, each (tokens, kv_heads, head_size): one block to send
} Qkv;

// One layer's attention inputs, which its backward pass needs again.
typedef struct {
    Qkv local;  // this rank's tokens, all heads: the model writes here
    Qkv held;   // the ring member's tokens, this rank's heads. Without Ulysses it is `local`
    float* lse;
} CpLayer;

typedef struct {
    Group *ring, *ulysses;
    bool all_gather;  // the ring's blocks come by megatron.c rather than ring.c
    Layout layout;
    int heads, kv_heads;  // of this TP rank, before Ulysses
    int64_t tokens;       // of this rank

    AttentionShape shape;       // of `held` against one block
    int64_t q_count, kv_count;  // elements of held.q and held.kv
    int32_t* bounds;            // (ring, 2, shape.tokens): the arrays of...
    KeyRanges* ranges;  // (ring), on the host: this rank's queries against each member's keys

    // Shaped like `held`. Partial results add up in fp32, or the error would grow with the ring.
    float *out, *block_out, *block_lse;
    float *dq, *dkv;
    float* delta;  // (tokens, heads)

    struct {
        floatX* kv[2];
        float *dkv[2], *dkv_in;
    } passing;  // ring.c
    struct {
        floatX* kv;
        float* dkv;
    } gathered;  // megatron.c
    struct {
        Qkv local;
        char* packed;
        floatX* held_x;  // on its way through the all-to-all: out, dout or dq
        float *held_delta, *local_dkv;
    } exchange;  // ulysses.c
} ContextParallel;

// Fills in the rest of a ContextParallel whose fields up to kv_heads are set. The caller frees its
// `ranges`.
void cp_place(ContextParallel* cp, Arenas* memory, int head_size);

// A layer's own room for its inputs, and for its log-sum-exp. Layers may share either.
void cp_place_qkv(const ContextParallel* cp, CpLayer* layer, Arena* arena);
void cp_place_lse(const ContextParallel* cp, CpLayer* layer, Arena* arena);

// What this rank sends for a layer, forward and backward, with so many calls of cp_distribute.
int64_t cp_ring_bytes(const ContextParallel* cp);
int64_t cp_ulysses_bytes(const ContextParallel* cp, int distributions);

// The index of this rank's i-th token, and the other way round: -1 if another rank has it.
int64_t cp_token(const ContextParallel* cp, int64_t i);
int64_t cp_find(const ContextParallel* cp, int64_t token);

// Takes a whole micro-batch on the host. Uploads this rank's tokens of it, and the key ranges.
// Returns the pairs of query and key that they let through.
int64_t cp_load_batch(ContextParallel* cp, int32_t* inputs, int32_t* targets,
                      const int32_t* host_inputs, const int32_t* host_targets, Mask mask);

// Turns layer->local into layer->held, which attention reads both forward and backward.
void cp_distribute(ContextParallel* cp, const CpLayer* layer);

// out, dout and dqkv hold this rank's tokens and all its heads.
void cp_attention_forward(ContextParallel* cp, floatX* out, const CpLayer* layer);
void cp_attention_backward(ContextParallel* cp, Qkv dqkv, const floatX* dout, const floatX* out,
                           const CpLayer* layer);

// ---------------------------------------------------------------------------------------------
// Between the files of cp/

// Attention of layer->held over the whole ring: forward into cp->out and layer->lse, and backward
// added to cp->dq and cp->dkv.
typedef void RingForward(ContextParallel* cp, const CpLayer* layer);
typedef void RingBackward(ContextParallel* cp, const floatX* dout, const float* delta,
                          const CpLayer* layer);

RingForward ring_forward, megatron_forward;
RingBackward ring_backward, megatron_backward;
void ring_place(ContextParallel* cp, Arenas* memory);
void megatron_place(ContextParallel* cp, Arenas* memory);

AttentionShape ulysses_shape(const ContextParallel* cp, int head_size);
void ulysses_place(ContextParallel* cp, Arenas* memory);
void ulysses_distribute(ContextParallel* cp, const CpLayer* layer);
void ulysses_forward(ContextParallel* cp, floatX* out, const CpLayer* layer, RingForward* inner);
void ulysses_backward(ContextParallel* cp, Qkv dqkv, const floatX* dout, const CpLayer* layer,
                      RingBackward* inner);
