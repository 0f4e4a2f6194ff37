// Context parallelism (CP): attention over sequences whose tokens are spread over ranks.
//
// Every other layer works on one token at a time, so only attention has to know about CP. The CP
// degree is ring x Ulysses. The layout gives each ring rank its tokens, and Ulysses cuts that list
// into consecutive shards.
//
//   cp/layout.c    which tokens each ring rank has, and which keys each query may see
//   cp/ring.c      the blocks of K and V are passed around a ring
//   cp/megatron.c  the blocks of K and V are all-gathered instead
//   cp/balanced.c  the layout fits the mask, and a rank fetches only the keys that it sees
//   cp/ulysses.c   an all-to-all exchanges tokens for heads, around any of those three
//   cp/decode.c    generating a token, with a KV cache that is sharded like the sequence
//   cp/schemes.c   the table of the schemes
//   cp/cp.c        what the schemes share: their buffers and the micro-batch
#pragma once

#include "comm.h"

// ---------------------------------------------------------------------------------------------
// Layouts and masks. A token's index in the micro-batch is sequence * length + position.

typedef enum { LAYOUT_CONTIGUOUS, LAYOUT_ZIGZAG, LAYOUT_STRIPED, LAYOUT_KINDS } LayoutKind;

typedef struct {
    LayoutKind kind;
    int ranks;                  // in the ring
    int64_t sequences, length;  // the length includes padding
    int64_t tokens;             // of each rank
    int32_t* table;             // (ranks, tokens), on the host: each rank's tokens, ascending
} Layout;

typedef struct {
    const int32_t* document_start;  // for each token of the micro-batch, as in a Batch
    int64_t window;                 // a query sees itself and window - 1 earlier tokens; 0 is all
} Mask;

// A query sees the tokens from this one up to itself. It never decreases from query to query.
int64_t earliest_key(int64_t query, int64_t document_start, int64_t window);
int64_t mask_earliest_key(Mask mask, int64_t query);

// Pads the sequences so that each rank's tokens can be cut into `shards` equal parts.
Layout layout_make(LayoutKind kind, int ranks, int shards, int64_t sequences, int64_t length);

// Fills the table, and allocates it if it is NULL. The caller frees it.
void layout_assign_tokens(Layout* layout);

// No query is nearer than this to an earlier key on the rank that is `places` before its own.
int64_t layout_nearest_key(const Layout* layout, int places);

// Some tokens of the micro-batch, in ascending order.
typedef struct {
    const int32_t* list;
    int64_t count;
} Tokens;

Tokens layout_tokens_of(const Layout* layout, int rank);  // its row of the table

// Adds the counts to n ranges on the host.
KeyRanges key_ranges_of(const int32_t* first, const int32_t* end, int64_t n);

// Computes, on the host, each query's range in a block of keys.
KeyRanges mask_key_ranges(int32_t* first, int32_t* end, Mask mask, Tokens queries, Tokens keys);

// Counts the work in that block: the TILE x TILE tiles of scores that a kernel cannot skip.
enum { TILE = 128 };
int64_t mask_count_tiles(Mask mask, Tokens queries, Tokens keys);

// ---------------------------------------------------------------------------------------------
// A scheme

// A model's layers have at most two masks: the global one, and the local one with the window. The
// tokens stay on the same ranks in all layers, but each mask has its own steps and key ranges.
enum { MAX_MASKS = 2 };

typedef struct {
    int64_t window, layers;  // the model sets these: as in a Mask, and the layers that have it

    // cp_allocate sets these. A step attends to one block of keys. Under a fixed layout, that is
    // the block of the rank `places[step]` before this one, and places[steps] is the ring's size.
    const struct CpScheme* scheme;
    int steps;
    int* places;
    int32_t* range_arrays;  // (steps, 2, shape.queries), which the blocks' ranges point into

    // cp_load_batch sets these, on the host.
    KeyBlock* blocks;  // (steps): the keys of each step, except for where they are
    void* state;       // the scheme's own

    int64_t first_cached;  // cp_load_token sets it: the first row of the cache that the token sees
} CpMask;

// What one layer's attention saves for its backward pass. A row of QKV is as in backend.h. Without
// Ulysses, `projected` and `qkv` are the same memory.
typedef struct {
    floatX* projected;  // QKV as the model writes it: this rank's tokens, with all heads
    floatX* qkv;        // QKV as attention reads it: the ring rank's tokens, with this rank's heads
    float* lse;         // the log-sum-exp of each query's scores, for each head of `qkv`
    floatX* cache;      // (decoder.capacity, kv_width) while sampling, and else NULL
    const CpMask* mask;
} CpLayer;

// What the layers' KV caches have in common.
typedef struct {
    int64_t capacity, count;  // in tokens
    int32_t* tokens;          // on the host, ascending; NULL until the prompt is in the cache
    bool appends;             // the last of them is the new token
    float *splits, *slots;    // partial results: of this rank's keys, and of each rank
} Decoder;

typedef struct ContextParallel ContextParallel;

// What the bytes that a scheme sends depend on, besides the shapes.
typedef struct {
    int64_t x_bytes;     // the size of floatX
    bool with_backward;  // or else there is only the forward pass
} Passes;

// For one element of K or V that another rank attends to: its owner sends it in each pass, and
// that rank returns its gradient in fp32.
static inline int64_t kv_element_bytes(Passes passes) {
    return (passes.with_backward ? 2 : 1) * passes.x_bytes;
}

static inline int64_t dkv_element_bytes(Passes passes) {
    return passes.with_backward ? (int64_t)sizeof(float) : 0;
}

// The token layouts that a scheme can have.
typedef enum {
    ANY_LAYOUT,     // that of --cp-layout
    ZIGZAG_LAYOUT,  // only that one
    OWN_LAYOUT,     // it chooses one for each micro-batch
    NO_RING,        // all its ranks are Ulysses ranks, so it has neither a layout nor functions
} SchemeLayouts;

// What the slowest rank does in a micro-batch, under a layout that the scheme chooses.
typedef struct {
    int64_t tiles;
    double share_sent;  // of bytes_sent
} SchemeWork;

// A way to attend to the keys of every rank in the ring. The model, the mesh, the flags, the
// planner and the reports know a scheme only by this. All its tensors have the tokens and the heads
// of layer->qkv.
typedef struct CpScheme {
    const char* name;  // for --cp-scheme
    SchemeLayouts layouts;
    int uses;          // the USE_ flags of its transfers
    bool in_lockstep;  // after every block of keys, the ranks wait for the slowest
    int steps;         // of an OWN_LAYOUT

    void (*allocate)(ContextParallel* cp, Arena* arena);
    // Loads the blocks of every mask, and returns the ring rank's tokens.
    Tokens (*load_batch)(ContextParallel* cp, const int32_t* document_start);
    void (*forward)(ContextParallel* cp, floatX* out, const CpLayer* layer);
    void (*backward)(ContextParallel* cp, floatX* dqkv, const floatX* dout, const float* delta,
                     const CpLayer* layer);
    // By a rank, for one layer.
    int64_t (*bytes_sent)(const ContextParallel* cp, const CpMask* mask, Passes passes);

    // The others may be NULL, except that OWN_LAYOUT needs count_work. That counts the work under
    // `mask`, in the layout that the scheme chooses for the model's `widest` mask.
    SchemeWork (*count_work)(const Layout* layout, Mask widest, Mask mask, Passes passes);
    void (*free_state)(void* state);
    const struct CpScheme* p2p_form;  // runs instead under --cp-comm p2p, or to leave out steps
} CpScheme;

extern const CpScheme* const CP_SCHEMES[];  // the first is the default, and NULL ends the table
extern const CpScheme local_attention;      // any scheme becomes this on a ring of one rank

// ---------------------------------------------------------------------------------------------
// What the model calls

struct ContextParallel {
    // The model sets these.
    const CpScheme* scheme;
    Group *ring, *ulysses, *replicas;
    AttentionShape projected;  // of this rank's tokens, before Ulysses divides the heads
    Layout layout;
    CpMask masks[MAX_MASKS];  // the widest comes first
    int mask_count;

    // cp_allocate sets these.
    AttentionShape shape;  // of a layer's `qkv`
    int64_t kv_count;      // the elements of its K and V

    // Partial results are summed in fp32. In bf16, the error would grow with the ring's size.
    float *partial_out, *partial_dq;
    float* dkv;    // of this rank's own keys
    float* delta;  // (tokens, heads)

    struct {
        floatX* kv[2];
        float *dkv[2], *dkv_received;
    } passed;  // for a scheme that has a few blocks at a time
    struct {
        floatX* kv;
        float* dkv;
    } gathered;  // for one that has room for all ranks' blocks
    struct {
        floatX* projected;
        floatX* packed;      // the chunks of an all-to-all, in order of rank
        floatX *out, *dqkv;  // for this rank's heads; `out` is also used for its gradient
        float *delta, *dkv;  // delta for this rank's heads, and dKV for this rank's tokens
    } exchanged;             // ulysses.c

    // cp_load_batch sets these, on the host.
    Tokens ring_tokens;
    const int32_t* my_tokens;  // this rank's shard of the ring rank's tokens

    Decoder decoder;
};

// Adds a mask and returns it, unless no layer has it.
const CpMask* cp_add_mask(ContextParallel* cp, int64_t window, int64_t layers);

// The buffers that all layers share. cp_free frees the host's part.
void cp_allocate(ContextParallel* cp, Arena* arena);
void cp_free(ContextParallel* cp);

// The buffers of one layer. Layers that recompute them share one allocation.
void cp_allocate_qkv(const ContextParallel* cp, CpLayer* layer, Arena* arena);
void cp_allocate_lse(const ContextParallel* cp, CpLayer* layer, Arena* arena);

// Assigns a micro-batch's tokens to the ranks, and uploads the key ranges of each mask. Returns the
// number of query-key pairs that this rank will compute for each head, in all layers together.
int64_t cp_load_batch(ContextParallel* cp, const int32_t* document_start);

// Sums of attention tiles over the layers. The load is even if they are equal over all ranks.
typedef struct {
    double computed;    // by this rank
    double waited_for;  // by the slowest of the ranks that share its sequences
} CpWork;

// Adds those of the micro-batch. All ranks call it together, and it does not wait for the device.
void cp_count_work(CpWork* work, const ContextParallel* cp, const Group* dp);

// Turns layer->projected into layer->qkv. It comes before the forward pass.
void cp_scatter_heads(ContextParallel* cp, const CpLayer* layer);

// out, dout and dqkv have this rank's tokens, with all heads.
void cp_attention_forward(ContextParallel* cp, floatX* out, const CpLayer* layer);
void cp_attention_backward(ContextParallel* cp, floatX* dqkv, const floatX* dout, const floatX* out,
                           const CpLayer* layer);

// To sample, the model allocates a cache for `context` tokens, and runs the prompt forward as one
// sequence. `shards` is as for layout_make. After cp_begin_decoding, a forward pass is of one
// token, whose position cp_load_token gives. That lasts until cp_free.
void cp_allocate_cache(ContextParallel* cp, int64_t context, int shards, Arena* arena);
void cp_allocate_layer_cache(const ContextParallel* cp, CpLayer* layer, Arena* arena);
void cp_begin_decoding(ContextParallel* cp, int64_t prompt);
void cp_load_token(ContextParallel* cp, int32_t token, int32_t document_start);

// What a plan needs to know of the layers that have one mask.
typedef struct {
    int64_t window, layers;
    int steps;
    bool in_lockstep;
    int64_t ring_bytes;  // sent for each layer and micro-batch
} MaskSize;

// Returns the number of masks.
int cp_measure_masks(MaskSize sizes[MAX_MASKS], const ContextParallel* cp, Passes passes);

// The bytes that Ulysses sends from this rank for one layer. `scatters` is the number of calls to
// cp_scatter_heads.
int64_t ulysses_bytes_sent(const ContextParallel* cp, Passes passes, int scatters);

// ---------------------------------------------------------------------------------------------
// Between the files of cp/

void decode_attention(ContextParallel* cp, floatX* out, const CpLayer* layer);

Range ulysses_query_heads(const ContextParallel* cp, int rank);
Range ulysses_kv_heads(const ContextParallel* cp, int rank);
AttentionShape ulysses_shape(const ContextParallel* cp);
void ulysses_allocate(ContextParallel* cp, Arena* arena);
void ulysses_scatter_qkv(ContextParallel* cp, const CpLayer* layer);
void ulysses_forward(ContextParallel* cp, floatX* out, const CpLayer* layer);
void ulysses_backward(ContextParallel* cp, floatX* dqkv, const floatX* dout, const CpLayer* layer);

// Uploads the key ranges of one step.
void load_block(CpMask* mask, int step, const int32_t* document_start, Tokens queries, Tokens keys);

// The load_batch of the schemes with a fixed layout, whose steps are other ranks' keys.
Tokens load_ranks_blocks(ContextParallel* cp, const int32_t* document_start);

// The bytes_sent of a scheme in which each rank gets the KV of every step in both passes, and
// returns its dKV.
int64_t whole_blocks_bytes(const ContextParallel* cp, const CpMask* mask, Passes passes);

// The rank whose keys this rank attends to at a step. It starts with its own.
static inline int block_owner(const ContextParallel* cp, const CpMask* mask, int step) {
    return (cp->ring->rank - mask->places[step] + cp->ring->size) % cp->ring->size;
}

// Attention of a layer's queries to the block of keys of one step. Step 0 reads layer->qkv, and the
// others read `kv`. The last step writes `out`, or dQ. Each step writes its block's dKV.
void block_forward(const ContextParallel* cp, floatX* out, const CpLayer* layer, const floatX* kv,
                   int step);
void block_backward(const ContextParallel* cp, floatX* dqkv, float* dkv, const floatX* dout,
                    const float* delta, const CpLayer* layer, const floatX* kv, int step);

// The columns of K and V in a layer's qkv, or in its gradient.
static inline Rows kv_columns(const ContextParallel* cp, const floatX* qkv) {
    return x_rows(qkv + q_width(&cp->shape), qkv_width(&cp->shape));
}

// A block of K and V is sent as a dense matrix, and so is its gradient.
static inline void copy_kv_out(const ContextParallel* cp, floatX* kv, const floatX* qkv) {
    const int64_t width = kv_width(&cp->shape);
    copy_rows(x_rows(kv, width), kv_columns(cp, qkv), cp->shape.queries, width);
}

static inline void copy_dkv_in(const ContextParallel* cp, floatX* dqkv, const float* dkv) {
    const int64_t width = kv_width(&cp->shape);
    copy_rows(kv_columns(cp, dqkv), float_rows(dkv, width), cp->shape.queries, width);
}
