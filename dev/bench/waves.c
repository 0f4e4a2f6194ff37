// A model of how busy the Hopper attention kernels keep a GPU's SMs. It needs no GPU.
//
//   waves [TOKENS [SMS]]
//
// It replays each launch: the real tiles of the mask, in the kernels' own order, with their waits.
// Every step of a loop takes the same time. An SM is busy during those steps, and while it sets up
// a tile. It is not busy while it waits, while it sets up further pieces of a tile or a tile that
// has no work, or after its last piece. The model knows nothing of caches or of a step's speed.
#include "llmc/cp/balanced.h"
#include "llmc/cuda/schedule.h"

// Sums of the time of all usable SMs, in the unit of PIECE_SETUP.
typedef struct {
    double busy, usable;
} Use;

typedef struct {
    AttentionShape shape;
    KeyRanges ranges;  // on the host
    int64_t keys;
    int sms;
    bool is_only_block;
} Launch;

// ---------------------------------------------------------------------------------------------
// One launch

typedef struct {
    const Launch* launch;
    int queries;       // in a tile
    double step;       // the time of one step of the loop
    double* dq_added;  // (heads, query tiles): when the latest addition to it finishes
} Kernel;

// Runs a piece's loop from the time *now. Returns the number of its steps that are of use.
typedef int64_t Loop(const Kernel* kernel, Piece piece, double* now);

static int64_t forward_loop(const Kernel* k, Piece piece, double* now) {
    const KeyRanges* ranges = &k->launch->ranges;
    const int64_t first = (int64_t)piece.tile * k->queries;
    const int64_t last = min64(first + k->queries, k->launch->shape.queries) - 1;
    const int64_t all_steps = ceil_div(ranges->end[last] - ranges->first[first], BLOCK_TOKENS);
    const int64_t steps = ceil_div(max64(0, all_steps - piece.index), piece.count);
    *now += (double)max64(1, steps) * k->step;
    return steps;
}

// Counts the elements of an ascending array that are at most `limit`.
static int64_t count_up_to(const int32_t* sorted, int64_t count, int64_t limit) {
    int64_t low = 0;
    while (low < count) {
        const int64_t middle = (low + count) / 2;
        if (sorted[middle] > limit) {
            count = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

// A step ends when one of the buffers for dQ is free. Its addition starts after that of the key
// tile before it, and is taken to last a whole step, which is at the slow end of what is expected.
static int64_t backward_loop(const Kernel* k, Piece piece, double* now) {
    enum { BUFFERS = 2 };
    const AttentionShape* s = &k->launch->shape;
    const KeyRanges* ranges = &k->launch->ranges;
    const int64_t key = (int64_t)piece.tile * BLOCK_TOKENS;
    const int64_t first = count_up_to(ranges->end, s->queries, key);
    const int64_t end = count_up_to(ranges->first, s->queries, key + BLOCK_TOKENS - 1);
    const int64_t first_head = max64(0, (int64_t)piece.head * s->group - s->first_head);
    const int64_t end_head = min64(s->heads, (piece.head + 1L) * s->group - s->first_head);
    double free_at[BUFFERS] = {0};
    int64_t steps = 0;
    for (int64_t tile = ceil_div(end, k->queries) - 1 - piece.index;
         first < s->queries && tile >= first / k->queries; tile -= piece.count) {
        for (int64_t head = first_head; head < end_head; head++, steps++) {
            double* added = &k->dq_added[head * ceil_div(s->queries, k->queries) + tile];
            *now = fmax(*now + k->step, free_at[steps % BUFFERS]);
            *added = fmax(*added, *now) + k->step;
            free_at[steps % BUFFERS] = *added;
        }
    }
    return steps;
}

// A piece waits only for pieces with lower numbers, so they can be replayed one after the other.
static void replay(Use* use, const Kernel* k, const Schedule* schedule, Loop* loop) {
    const int sms = k->launch->sms;
    double* free_at = HOST_ALLOC(double, sms);
    double* written_at = HOST_ALLOC(double, (int64_t)schedule->tiles * schedule->heads);
    double end = 0;
    for (int number = 0; number < schedule_length(schedule); number++) {
        double* now = &free_at[0];
        for (int sm = 1; sm < sms; sm++) {
            now = free_at[sm] < *now ? &free_at[sm] : now;
        }
        const Piece piece = schedule_piece(schedule, number);
        double* written = &written_at[piece.tile * schedule->heads + piece.head];
        *now += PIECE_SETUP / 2;
        const int64_t steps = loop(k, piece, now);
        *now = fmax(*now, *written) + PIECE_SETUP / 2;
        *written = *now;
        use->busy += (double)steps * k->step + (steps > 0 && piece.index == 0 ? PIECE_SETUP : 0);
        end = fmax(end, *now);
    }
    use->usable += end * sms;
    free(free_at);
    free(written_at);
}

static void replay_forward(Use* use, const Launch* l) {
    const int queries = l->shape.head_size <= 64 ? HOPPER_FORWARD_QUERIES_64 : BLOCK_TOKENS;
    const Kernel kernel = {l, queries, (double)queries / BLOCK_TOKENS};
    const Schedule schedule = schedule_queries(&l->shape, &l->ranges, queries, !l->is_only_block);
    replay(use, &kernel, &schedule, forward_loop);
}

static void replay_backward(Use* use, const Launch* l) {
    const int queries = l->shape.head_size <= 64 ? BLOCK_TOKENS : BLOCK_TOKENS / 2;
    double* dq_added = HOST_ALLOC(double, l->shape.heads* ceil_div(l->shape.queries, queries));
    const Kernel kernel = {l, queries, (double)queries / BLOCK_TOKENS, dq_added};
    const Schedule schedule = schedule_keys(&l->shape, &l->ranges, l->keys, true);
    replay(use, &kernel, &schedule, backward_loop);
    free(dq_added);
}

// ---------------------------------------------------------------------------------------------
// One layer on all ranks

typedef enum { RING, ALL_GATHER_KV, BALANCED } Scheme;

typedef struct {
    const char* name;
    int ring, ulysses;
    Scheme scheme;
    int64_t mean_length;  // of exponentially distributed documents, or 0 for a single one
} Case;

// `launch` lacks only the block of keys. The backward pass of a ring always has a transfer in
// flight, and the other schemes have one only during their first block.
static void replay_block(Use uses[2], Launch launch, const Case* c, Mask mask, Tokens queries,
                         Tokens keys, int step) {
    int32_t* first = HOST_ALLOC(int32_t, 2 * queries.count);
    launch.ranges = mask_key_ranges(first, first + queries.count, mask, queries, keys);
    launch.keys = max64(1, keys.count);
    const int all_sms = launch.sms;
    const bool overlaps = c->ring > 1 && (c->scheme == RING || step == 0);
    launch.sms = overlaps && step < c->ring - 1 ? all_sms - TRANSFER_SMS : all_sms;
    replay_forward(&uses[0], &launch);
    launch.sms = overlaps ? all_sms - TRANSFER_SMS : all_sms;
    replay_backward(&uses[1], &launch);
    free(first);
}

// In a ring, the SMs are also idle until the slowest rank has finished the step.
static void replay_fixed_layout(Use uses[2], Launch launch, const Case* c, const Layout* layout,
                                Mask mask) {
    for (int step = 0; step < c->ring; step++) {
        double slowest[2] = {0};
        for (int rank = 0; rank < c->ring; rank++) {
            Use mine[2] = {0};
            replay_block(mine, launch, c, mask, layout_tokens_of(layout, rank),
                         layout_tokens_of(layout, (rank - step + c->ring) % c->ring), step);
            for (int pass = 0; pass < 2; pass++) {
                uses[pass].busy += mine[pass].busy;
                uses[pass].usable += c->scheme == RING ? 0 : mine[pass].usable;
                slowest[pass] = fmax(slowest[pass], mine[pass].usable);
            }
        }
        for (int pass = 0; c->scheme == RING && pass < 2; pass++) {
            uses[pass].usable += slowest[pass] * c->ring;
        }
    }
}

static void replay_balanced(Use uses[2], Launch launch, const Case* c, const Layout* layout,
                            Mask mask) {
    const Shards shards = balanced_assign_tokens(layout, mask);
    Exchange e = {0};
    for (int rank = 0; rank < c->ring; rank++) {
        balanced_find_keys(&e, layout, shards, mask, rank);
        replay_block(uses, launch, c, mask, e.own, e.own, 0);
        replay_block(uses, launch, c, mask, e.own, e.fetched, 1);
    }
    free(shards.list);
    free(e.tokens);
    free(e.routes);
}

static void draw_documents(int32_t* document_start, int64_t length, int64_t mean, int seed) {
    for (int32_t i = 1; i < length; i++) {
        const bool starts = mean > 0 && hash64(seed, i) % mean == 0;
        document_start[i] = starts ? i : document_start[i - 1];
    }
}

// Under Ulysses this is the last rank, which has the most heads.
static void print_case(const Case* c, AttentionShape model, int64_t tokens, int sms) {
    enum { SEQUENCES = 8 };  // of documents
    Group ulysses = {.rank = c->ulysses - 1, .size = c->ulysses};
    ContextParallel cp = {.ulysses = &ulysses, .projected = model};
    cp.layout = layout_make(LAYOUT_ZIGZAG, c->ring, c->ulysses, 1, tokens);
    layout_assign_tokens(&cp.layout);
    const Launch launch = {ulysses_shape(&cp), .sms = sms, .is_only_block = c->ring == 1};
    int32_t* document_start = HOST_ALLOC(int32_t, cp.layout.length);
    Use uses[2] = {0};
    for (int seed = 0; seed < (c->mean_length ? SEQUENCES : 1); seed++) {
        draw_documents(document_start, cp.layout.length, c->mean_length, seed);
        if (c->scheme == BALANCED) {
            replay_balanced(uses, launch, c, &cp.layout, (Mask){document_start});
        } else {
            replay_fixed_layout(uses, launch, c, &cp.layout, (Mask){document_start});
        }
    }
    printf(" %.1f%%, %.1f%% |", 100 * uses[0].busy / uses[0].usable,
           100 * uses[1].busy / uses[1].usable);
    free(document_start);
    free(cp.layout.table);
}

int main(int argc, char** argv) {
    const int64_t tokens = argc > 1 ? strtoll(argv[1], NULL, 10) : 128 << 10;
    const int sms = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 132;
    if (tokens < 1 || tokens > 1 << 24 || sms <= TRANSFER_SMS) {
        fail("usage: waves [TOKENS [SMS]], with up to 16M tokens and over %d SMs", TRANSFER_SMS);
    }
    const Case cases[] = {
        {"one GPU", 1, 1},
        {"one GPU, documents of mean 16K", 1, 1, RING, 16 << 10},
        {"one GPU, documents of mean 4K", 1, 1, RING, 4 << 10},
        {"a ring of 8", 8, 1},
        {"all-gather over 8", 8, 1, ALL_GATHER_KV},
        {"Ulysses 8", 1, 8},
        {"Ulysses 4 in a ring of 2", 2, 4},
        {"Ulysses 4 in a ring of 4", 4, 4},
        {"balanced over 8, documents of mean 16K", 8, 1, BALANCED, 16 << 10},
        {"balanced over 8, documents of mean 4K", 8, 1, BALANCED, 4 << 10},
    };
    const AttentionShape d12 = {.heads = 12, .kv_heads = 12, .head_size = 64, .group = 1};
    const AttentionShape qwen = {.heads = 16, .kv_heads = 8, .head_size = 128, .group = 2};
    puts("| Busy SMs: forward, backward | `d12` | Qwen3-0.6B |\n|---|---|---|");
    for (const Case* c = cases; c < cases + COUNT(cases); c++) {
        printf("| %s |", c->name);
        print_case(c, d12, tokens, sms);
        print_case(c, qwen, tokens, sms);
        puts("");
    }
    return 0;
}
