// Context parallelism that fits the mask. The other schemes have a fixed layout, which is even only
// for one long document, and they send every key to every rank. Here, for each micro-batch:
//
//   document     a b b b b b b b b c     of each chunk of tokens
//   its work     1 1 2 3 4 5 6 7 8 1
//   contiguous   A A A A A B B B B B     A : B = 11 : 27
//   balanced     A B B A A A A B B B     A : B = 19 : 19, after one swap of two chunks
//
// 1. The ranks swap chunks until their work is even. They all compute the same swaps from the mask.
// 2. A rank fetches only the keys that its queries see, while it attends to its own keys.
// 3. In the backward pass it fetches them again, and returns their gradients to their owners.
//
// There are no ring steps, so no rank waits for a slower one until the end of the layer. If a model
// has local and global layers, the layout fits the global ones. A local layer's work is nearly the
// same for every token, so it is even too. Each of the two masks has its own keys to fetch.
#include "balanced.h"

// ---------------------------------------------------------------------------------------------
// Choosing the layout

enum { MAX_CHUNK = 512, MIN_CHUNKS = 16 };  // tokens in a chunk, and chunks of a rank
#define TOLERANCE 0.02                      // of the mean work

// The keys that the kernel visits for these queries, in whole tiles. `tile` is a power of two.
static int64_t work_of(Mask mask, int64_t first, int64_t end, int64_t tile) {
    int64_t work = 0;
    for (int64_t query = first; query < end; query += tile) {
        __builtin_prefetch(mask.document_start + query + 32 * tile);  // every read misses the cache
        const int64_t first_key = mask_earliest_key(mask, query) & -tile;  // rounded down
        const int64_t end_key = (query + 2 * tile - 1) & -tile;  // query + tile, rounded up
        work += end_key - first_key;
    }
    return work;
}

typedef struct {
    int64_t index, work;
} Chunk;

typedef struct {
    int64_t at, length, work;  // `at` is an index into a rank's chunks
} Span;

// Of the spans of this length, returns the one whose work is nearest to `wanted`.
static Span nearest_span(const Chunk* chunks, int64_t count, int64_t length, int64_t wanted) {
    Span best = {0, length, INT64_MAX};
    int64_t work = 0;  // of the span that ends with chunk i
    for (int64_t i = 0; i < count; i++) {
        work += chunks[i].work;
        if (i >= length) {
            work -= chunks[i - length].work;
        }
        if (i + 1 >= length && labs(work - wanted) < labs(best.work - wanted)) {
            best = (Span){i + 1 - length, length, work};
        }
    }
    return best;
}

// Moves about `wanted` work to the idle rank, in exchange for its cheapest span of the same length.
// Returns the work that was moved. One swap of long spans keeps documents together, and so leaves
// fewer keys to fetch than many swaps of single chunks would.
static int64_t swap_spans(Chunk* busy, Chunk* idle, int64_t count, int64_t wanted) {
    Span given = {0};
    Span taken = {0};
    for (int64_t length = 1; length <= count; length += 1 + length / 8) {
        const Span cheap = nearest_span(idle, count, length, 0);
        const Span costly = nearest_span(busy, count, length, cheap.work + wanted);
        if (labs(costly.work - cheap.work - wanted) < labs(given.work - taken.work - wanted)) {
            given = costly;
            taken = cheap;
        }
    }
    for (int64_t i = 0; i < given.length; i++) {
        const Chunk chunk = busy[given.at + i];
        busy[given.at + i] = idle[taken.at + i];
        idle[taken.at + i] = chunk;
    }
    return given.work - taken.work;
}

// `chunks` is (ranks, count). Every swap makes the work of two ranks more even, so this ends.
static void even_out(Chunk* chunks, int64_t* work, int ranks, int64_t count) {
    int64_t total = 0;
    for (int rank = 0; rank < ranks; rank++) {
        total += work[rank];
    }
    const int64_t mean = total / ranks;
    for (;;) {
        int busy = 0;
        int idle = 0;
        for (int rank = 1; rank < ranks; rank++) {
            if (work[rank] > work[busy]) {
                busy = rank;
            }
            if (work[rank] < work[idle]) {
                idle = rank;
            }
        }
        if ((double)work[busy] <= (1 + TOLERANCE) * (double)mean) {
            return;
        }
        const int64_t wanted = min64(work[busy] - mean, mean - work[idle]);
        const int64_t moved =
            swap_spans(chunks + busy * count, chunks + idle * count, count, wanted);
        if (moved <= 0) {
            return;
        }
        work[busy] -= moved;
        work[idle] += moved;
    }
}

// It starts from the contiguous layout. A rank's last chunk stays where it is if it is not full.
Shards balanced_assign_tokens(const Layout* layout, Mask mask) {
    const int64_t n = layout->tokens;
    int64_t size = MAX_CHUNK;
    while (size > 1 && n / size < MIN_CHUNKS) {
        size /= 2;
    }
    const int64_t full = n / size;
    const int64_t all = ceil_div(n, size);
    Shards result = {HOST_ALLOC(Shard, layout->ranks * all), layout->ranks * all};
    Shard* shards = result.list;
    Chunk* chunks = HOST_ALLOC(Chunk, layout->ranks * full);
    int64_t* work = HOST_ALLOC(int64_t, layout->ranks);
    for (int rank = 0; rank < layout->ranks; rank++) {
        for (int64_t i = 0; i < all; i++) {
            const int64_t first = rank * n + i * size;
            const int64_t end = rank * n + min64((i + 1) * size, n);
            const Chunk chunk = {rank * all + i, work_of(mask, first, end, min64(size, TILE))};
            shards[chunk.index] = (Shard){first, end, rank};
            work[rank] += chunk.work;
            if (i < full) {
                chunks[rank * full + i] = chunk;
            }
        }
    }

    even_out(chunks, work, layout->ranks, full);

    for (int64_t i = 0; i < layout->ranks * full; i++) {
        shards[chunks[i].index].owner = (int)(i / full);
    }
    result.count = 1;  // neighbouring chunks of one rank are joined
    for (const Shard* next = shards + 1; next < shards + layout->ranks * all; next++) {
        if (next->owner == shards[result.count - 1].owner) {
            shards[result.count - 1].end = next->end;
        } else {
            shards[result.count++] = *next;
        }
    }
    free(chunks);
    free(work);
    return result;
}

// ---------------------------------------------------------------------------------------------
// Finding the keys to send. A rank's buffer of KV has room for all ranks' tokens:
//
//   [ unused | fetched keys, ascending | its own keys, ascending ]

static void add_route(Exchange* e, int peer, int64_t row, int64_t count) {
    if (count > 0) {
        e->routes = HOST_RESIZE(e->routes, Route, e->route_count + 1);
        e->routes[e->route_count++] = (Route){peer, row, count};
    }
}

// Puts the last `count` tokens of a shard before this row, and returns the new first row.
static int64_t prepend(int32_t* tokens, int64_t row, const Shard* shard, int64_t count) {
    for (int64_t i = 1; i <= count; i++) {
        tokens[row - i] = (int32_t)(shard->end - i);
    }
    return row - count;
}

// A rank sees a part of a shard only through its first query after that shard, because the earliest
// key never decreases. So this goes backwards, and remembers that query's earliest key.
void balanced_find_keys(Exchange* e, const Layout* layout, Shards shards, Mask mask, int me) {
    const int64_t total = layout->ranks * layout->tokens;
    int64_t* earliest = HOST_ALLOC(int64_t, layout->ranks);
    for (int rank = 0; rank < layout->ranks; rank++) {
        earliest[rank] = total;
    }
    e->tokens = HOST_RESIZE(e->tokens, int32_t, total);
    int32_t* tokens = e->tokens;
    e->route_count = 0;
    e->own_row = total;
    e->fetched_row = total - layout->tokens;

    for (int64_t i = shards.count - 1; i >= 0; i--) {
        const Shard* shard = &shards.list[i];
        if (shard->owner == me) {
            for (int peer = 0; peer < layout->ranks; peer++) {
                const int64_t seen = shard->end - max64(shard->first, earliest[peer]);
                if (peer != me) {
                    add_route(e, peer, e->own_row - seen, seen);
                }
            }
            e->own_row = prepend(tokens, e->own_row, shard, shard->end - shard->first);
        } else {
            const int64_t seen = max64(0, shard->end - max64(shard->first, earliest[me]));
            e->fetched_row = prepend(tokens, e->fetched_row, shard, seen);
            add_route(e, shard->owner, e->fetched_row, seen);
        }
        earliest[shard->owner] = mask_earliest_key(mask, shard->first);
    }
    e->own = (Tokens){tokens + e->own_row, layout->tokens};
    e->fetched = (Tokens){tokens + e->fetched_row, e->own_row - e->fetched_row};
    free(earliest);
}

// It sends its own keys in both passes, and a gradient for each key that it fetched.
double balanced_share_sent(const Exchange* e, int ranks, Passes passes) {
    const int64_t kv_bytes = kv_element_bytes(passes);
    const int64_t dkv_bytes = dkv_element_bytes(passes);
    int64_t bytes = 0;
    for (const Route* r = e->routes; r < e->routes + e->route_count; r++) {
        bytes += r->count * (r->row >= e->own_row ? kv_bytes : dkv_bytes);
    }
    return (double)bytes / (double)((ranks - 1) * e->own.count * (kv_bytes + dkv_bytes));
}

// The ranks have almost the same work, so of many only the first and the last are counted.
static SchemeWork balanced_count_work(const Layout* layout, Mask widest, Mask mask, Passes passes) {
    const Shards shards = balanced_assign_tokens(layout, widest);
    const int stride = layout->ranks > 16 ? layout->ranks - 1 : 1;
    SchemeWork most = {0};
    Exchange e = {0};
    for (int rank = 0; rank < layout->ranks; rank += stride) {
        balanced_find_keys(&e, layout, shards, mask, rank);
        const int64_t own_tiles = mask_count_tiles(mask, e.own, e.own);
        most.tiles = max64(most.tiles, own_tiles + mask_count_tiles(mask, e.own, e.fetched));
        most.share_sent = fmax(most.share_sent, balanced_share_sent(&e, layout->ranks, passes));
    }
    free(e.tokens);
    free(e.routes);
    free(shards.list);
    return most;
}

static void balanced_free_state(void* state) {
    Exchange* e = state;
    free(e->tokens);
    free(e->routes);
    free(e);
}

static Tokens balanced_load_batch(ContextParallel* cp, const int32_t* document_start) {
    const Mask widest = {document_start, cp->masks[0].window};
    const Shards shards = balanced_assign_tokens(&cp->layout, widest);
    Tokens own = {0};
    for (CpMask* mask = cp->masks; mask < cp->masks + cp->mask_count; mask++) {
        if (!mask->state) {
            mask->state = HOST_ALLOC(Exchange, 1);
        }
        Exchange* e = mask->state;
        balanced_find_keys(e, &cp->layout, shards, (Mask){document_start, mask->window},
                           cp->ring->rank);
        load_block(mask, 0, document_start, e->own, e->own);
        load_block(mask, 1, document_start, e->own, e->fetched);
        own = e->own;
    }
    free(shards.list);
    return own;
}

// At most, it sends as much as the ring.
static int64_t balanced_bytes_sent(const ContextParallel* cp, const CpMask* mask, Passes passes) {
    return (cp->ring->size - 1) * whole_blocks_bytes(cp, mask, passes);
}

// ---------------------------------------------------------------------------------------------
// Attention

static void balanced_allocate(ContextParallel* cp, Arena* arena) {
    cp->gathered.kv = ALLOC_X(arena, ATTENTION, cp->ring->size * cp->kv_count);
    cp->gathered.dkv = ALLOC(arena, ATTENTION_BACKWARD, float, cp->ring->size * cp->kv_count);
}

static Transfer fetch_kv(ContextParallel* cp, const CpLayer* layer) {
    const Exchange* e = layer->mask->state;
    const int64_t width = kv_width(&cp->shape);
    copy_kv_out(cp, cp->gathered.kv + e->own_row * width, layer->qkv);

    Message messages[e->route_count + 1];
    for (int i = 0; i < e->route_count; i++) {
        const Route r = e->routes[i];
        messages[i] = (Message){r.peer, r.row >= e->own_row, cp->gathered.kv + r.row * width,
                                r.count * width * (int64_t)sizeof(floatX)};
    }
    return comm_exchange(cp->ring, "fetch KV", messages, e->route_count);
}

// If nothing was fetched, the second block has one key that no query sees: the first of our own.
static const floatX* fetched_kv(const ContextParallel* cp, const CpLayer* layer) {
    const Exchange* e = layer->mask->state;
    return cp->gathered.kv + e->fetched_row * kv_width(&cp->shape);
}

static void balanced_forward(ContextParallel* cp, floatX* out, const CpLayer* layer) {
    const Transfer transfer = fetch_kv(cp, layer);
    block_forward(cp, out, layer, NULL, 0);
    comm_wait(transfer);
    block_forward(cp, out, layer, fetched_kv(cp, layer), 1);
}

// Returns the dKV of the fetched keys to the owners that are `steps` ranks to the left. Each owner
// adds what it receives in the order of its routes, which is the same on every run.
static void return_dkv(ContextParallel* cp, const CpLayer* layer, float* received, Range steps) {
    const Exchange* e = layer->mask->state;
    const int ranks = cp->ring->size;
    const int64_t width = kv_width(&cp->shape);
    Message messages[e->route_count + 1];
    Route routes[e->route_count + 1];
    int count = 0;
    for (const Route* r = e->routes; r < e->routes + e->route_count; r++) {
        const bool is_mine = r->row >= e->own_row;
        const int owner = is_mine ? cp->ring->rank : r->peer;
        const int sender = is_mine ? r->peer : cp->ring->rank;
        const int step = (sender - owner + ranks) % ranks;
        if (step >= steps.first && step < steps.first + steps.count) {
            const int64_t bytes = r->count * width * (int64_t)sizeof(float);
            if (is_mine) {
                messages[count] = (Message){r->peer, false, received, bytes};
                received += r->count * width;
            } else {
                float* dkv = cp->gathered.dkv + (r->row - e->fetched_row) * width;
                messages[count] = (Message){r->peer, true, dkv, bytes};
            }
            routes[count] = *r;
            count++;
        }
    }
    comm_wait(comm_exchange(cp->ring, "return dKV", messages, count));
    for (int i = 0; i < count; i++) {
        if (!messages[i].is_send) {
            add_rows(float_rows(cp->gathered.dkv + routes[i].row * width, width),
                     float_rows(messages[i].data, width), routes[i].count, width);
        }
    }
}

static void balanced_backward(ContextParallel* cp, floatX* dqkv, const floatX* dout,
                              const float* delta, const CpLayer* layer) {
    const Exchange* e = layer->mask->state;
    const int64_t width = kv_width(&cp->shape);
    float* own_dkv = cp->gathered.dkv + e->own_row * width;

    const Transfer transfer = fetch_kv(cp, layer);
    block_backward(cp, dqkv, own_dkv, dout, delta, layer, NULL, 0);
    comm_wait(transfer);
    block_backward(cp, dqkv, cp->gathered.dkv, dout, delta, layer, fetched_kv(cp, layer), 1);

    // The buffer of KV is now free, so it receives the gradients. They are fp32, so in a bf16 build
    // it has room for those of only half of the ranks, and there are two rounds.
    const int64_t room = cp->ring->size * (int64_t)sizeof(floatX) / (int64_t)sizeof(float);
    for (int64_t step = 1; step < cp->ring->size; step += room) {
        return_dkv(cp, layer, (float*)cp->gathered.kv, (Range){step, room});
    }
    copy_dkv_in(cp, dqkv, own_dkv);
}

const CpScheme balanced_attention = {
    .name = "balanced",
    .layouts = OWN_LAYOUT,
    .uses = USE_ALL_TO_ALL,
    .steps = 2,
    .allocate = balanced_allocate,
    .load_batch = balanced_load_batch,
    .forward = balanced_forward,
    .backward = balanced_backward,
    .bytes_sent = balanced_bytes_sent,
    .count_work = balanced_count_work,
    .free_state = balanced_free_state,
};
