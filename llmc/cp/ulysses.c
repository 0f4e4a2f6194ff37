// DeepSpeed-Ulysses. Heads do not interact, so an all-to-all trades tokens for heads, and each
// rank computes ordinary attention on the whole sequence for a few of them.
//
//              local: my tokens, all heads            held: all tokens, my heads
//                 heads 0-1   heads 2-3                  heads 0-1   heads 2-3
//   tokens 0-3  [  rank 0   |  rank 0  ]   scatter -->  [  rank 0  |  rank 1  ]
//   tokens 4-7  [  rank 1   |  rank 1  ]   <-- gather   [  rank 0  |  rank 1  ]
//
// "All tokens" are those of one ring member, and the attention inside may itself be a ring.
// Query heads are dealt out as evenly as they go. A KV head goes to every rank that holds one of
// its query heads, so it may go to several, whose gradients for it then add up.
#include "llmc/cp.h"

// The heads [first, first + count) that a rank holds.
typedef struct {
    int first, count;
} Heads;

// `total` is cp->heads for the query heads, and cp->kv_heads for the KV heads that they read.
static Heads heads_of(const ContextParallel* cp, int rank, int total) {
    int group = cp->heads / total;
    int first_query = rank * cp->heads / cp->ulysses->size;
    int last_query = (rank + 1) * cp->heads / cp->ulysses->size - 1;
    return (Heads){first_query / group, last_query / group + 1 - first_query / group};
}

AttentionShape ulysses_shape(const ContextParallel* cp, int head_size) {
    Heads q = heads_of(cp, cp->ulysses->rank, cp->heads);
    Heads kv = heads_of(cp, cp->ulysses->rank, cp->kv_heads);
    int group = cp->heads / cp->kv_heads;
    return (AttentionShape){cp->layout.tokens, q.count, kv.count,
                            head_size,         group,   q.first % group};
}

void ulysses_place(ContextParallel* cp, Arenas* memory) {
    int64_t head = cp->tokens * cp->shape.head_size;  // elements of one head of this rank's tokens
    int64_t kv_copies = 0;
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        kv_copies += heads_of(cp, rank, cp->kv_heads).count;
    }
    int64_t head_bytes = max64(cp->heads * (int64_t)sizeof(floatX), kv_copies * 4);
    cp->exchange.packed = TAKE(&memory->lasting, char, (head * head_bytes));
    cp->exchange.local.q = TAKE(&memory->lasting, floatX, head * cp->heads);
    cp->exchange.local.kv = TAKE(&memory->lasting, floatX, 2 * head * cp->kv_heads);
    cp->exchange.local_dkv = TAKE(&memory->backward, float, 2 * head * cp->kv_heads);
    cp->exchange.held_x = TAKE(&memory->lasting, floatX, cp->q_count);
    cp->exchange.held_delta = TAKE(&memory->backward, float, cp->shape.tokens * cp->shape.heads);
}

// One all-to-all moves `total` heads a token, of `bytes` each. Towards each rank, the local side
// has our tokens of that rank's heads, and the held side has that rank's tokens of our heads.
typedef struct {
    int64_t local[MAX_HEADS], held[MAX_HEADS];
} Pieces;

static Pieces pieces_of(const ContextParallel* cp, int total, int64_t bytes) {
    Pieces pieces;
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        pieces.local[rank] = cp->tokens * heads_of(cp, rank, total).count * bytes;
        pieces.held[rank] = cp->tokens * heads_of(cp, cp->ulysses->rank, total).count * bytes;
    }
    return pieces;
}

// local -> held. The ranks hold consecutive tokens, so the pieces arrive already in order.
static void scatter(ContextParallel* cp, void* held, const void* local, int total, int64_t bytes) {
    char* piece = cp->exchange.packed;
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        Heads heads = heads_of(cp, rank, total);
        const char* columns = (const char*)local + heads.first * bytes;
        int64_t width = heads.count * bytes;
        copy_rows(piece, width, columns, total * bytes, width, cp->tokens);
        piece += width * cp->tokens;
    }
    const Pieces pieces = pieces_of(cp, total, bytes);
    comm_all_to_all(cp->ulysses, held, pieces.held, cp->exchange.packed, pieces.local);
    comm_wait();
}

enum { COPY, ADD_FLOATS };

// held -> local.
static void gather(ContextParallel* cp, void* local, const void* held, int total, int64_t bytes,
                   int mode) {
    const Pieces pieces = pieces_of(cp, total, bytes);
    comm_all_to_all(cp->ulysses, cp->exchange.packed, pieces.local, held, pieces.held);
    comm_wait();
    const char* piece = cp->exchange.packed;
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        Heads heads = heads_of(cp, rank, total);
        char* columns = (char*)local + heads.first * bytes;
        int64_t width = heads.count * bytes;
        if (mode == ADD_FLOATS) {
            add_rows((float*)columns, total * bytes / 4, (const float*)piece, width / 4, width / 4,
                     cp->tokens);
        } else {
            copy_rows(columns, total * bytes, piece, width, width, cp->tokens);
        }
        piece += width * cp->tokens;
    }
}

// Q, K and V go to the ranks that hold their heads...
void ulysses_distribute(ContextParallel* cp, const CpLayer* layer) {
    const int64_t head = cp->shape.head_size * (int64_t)sizeof(floatX);
    const int64_t local_v = cp->tokens * cp->kv_heads * cp->shape.head_size;  // where V starts
    const int64_t held_v = cp->kv_count / 2;
    scatter(cp, layer->held.q, layer->local.q, cp->heads, head);
    scatter(cp, layer->held.kv, layer->local.kv, cp->kv_heads, head);
    scatter(cp, layer->held.kv + held_v, layer->local.kv + local_v, cp->kv_heads, head);
}

// ...and the output comes back to the ranks that hold its tokens.
void ulysses_forward(ContextParallel* cp, floatX* out, const CpLayer* layer, RingForward* inner) {
    const int64_t head = cp->shape.head_size * (int64_t)sizeof(floatX);
    inner(cp, layer);
    cast_to_x(cp->exchange.held_x, cp->out, cp->q_count);
    gather(cp, out, cp->exchange.held_x, cp->heads, head, COPY);
}

// The same in reverse. Sending delta, a float a head, saves keeping a second copy of the output.
void ulysses_backward(ContextParallel* cp, Qkv dqkv, const floatX* dout, const CpLayer* layer,
                      RingBackward* inner) {
    const int64_t head = cp->shape.head_size * (int64_t)sizeof(floatX);
    scatter(cp, cp->exchange.held_x, dout, cp->heads, head);
    scatter(cp, cp->exchange.held_delta, cp->delta, cp->heads, sizeof(float));

    inner(cp, cp->exchange.held_x, cp->exchange.held_delta, layer);

    cast_to_x(cp->exchange.held_x, cp->dq, cp->q_count);
    gather(cp, dqkv.q, cp->exchange.held_x, cp->heads, head, COPY);

    const int64_t float_head = cp->shape.head_size * (int64_t)sizeof(float);
    const int64_t local_v = cp->tokens * cp->kv_heads * cp->shape.head_size;
    float* sum = cp->exchange.local_dkv;
    device_fill(sum, 0, 2 * local_v * (int64_t)sizeof(float));
    gather(cp, sum, cp->dkv, cp->kv_heads, float_head, ADD_FLOATS);
    gather(cp, sum + local_v, cp->dkv + cp->kv_count / 2, cp->kv_heads, float_head, ADD_FLOATS);
    cast_to_x(dqkv.kv, sum, 2 * local_v);
}

// What the scatters and gathers above send, in their order.
int64_t cp_ulysses_bytes(const ContextParallel* cp, int distributions) {
    const int64_t head = cp->shape.head_size * (int64_t)sizeof(floatX);
    const int64_t float_head = cp->shape.head_size * (int64_t)sizeof(float);
    int64_t a_token = 0;
    for (int rank = 0; rank < cp->ulysses->size; rank++) {
        const int64_t q = heads_of(cp, rank, cp->heads).count;
        const int64_t kv = heads_of(cp, rank, cp->kv_heads).count;
        const int64_t forward = distributions * (q + 2 * kv) * head + cp->shape.heads * head;
        const int64_t backward =
            q * (head + 4) + cp->shape.heads * head + 2 * cp->shape.kv_heads * float_head;
        a_token += rank == cp->ulysses->rank ? 0 : forward + backward;
    }
    return cp->tokens * a_token;
}
