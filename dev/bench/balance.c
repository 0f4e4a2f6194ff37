// Counts the attention tiles and the bytes of the balanced scheme and of the zigzag ring under
// several masks, and times the choice of the layout:
//
//   balance [TOKENS [RANKS [SEQUENCES [FILE]]]]
//
// FILE adds a mask, and has a document's length on each line.
#include "llmc/cp/balanced.h"

typedef struct {
    const char* name;
    int64_t window;
    int64_t mean_length;  // of exponentially distributed documents, or 0 for a single one
    bool has_long_one;    // a document of half the sequence, at a random place
    FILE* lengths;
} Example;

static double random_fraction(void) {
    static uint64_t counter;
    return (double)(hash64(0, counter++) >> 11) * 0x1p-53;
}

static int64_t next_length(const Example* example) {
    char line[32];
    if (!example->lengths) {
        return 1 + (int64_t)(-log1p(-random_fraction()) * (double)example->mean_length);
    }
    if (!fgets(line, sizeof line, example->lengths)) {
        fail("the documents are too few for this many sequences");
    }
    return 1 + strtoll(line, NULL, 10);
}

// Documents are packed without gaps, so one may continue in the next sequence. It does so from *at.
static void fill(int32_t* document_start, int64_t length, int64_t* at, const Example* example) {
    bool* starts_document = HOST_ALLOC(bool, length);
    while ((example->mean_length || example->lengths) && *at < length) {
        starts_document[*at] = true;
        *at += next_length(example);
    }
    *at -= length;
    if (example->has_long_one) {
        const int64_t start = (int64_t)(random_fraction() * (double)length / 2);
        memset(starts_document + start, 0, length / 2);
    }
    for (int32_t i = 0; i < length; i++) {
        document_start[i] = i == 0 || starts_document[i] ? i : document_start[i - 1];
    }
    free(starts_document);
}

static double zigzag_imbalance(const Layout* layout, Mask mask) {
    int64_t waited_for = 0;
    int64_t total = 0;
    for (int step = 0; step < layout->ranks; step++) {
        int64_t slowest = 0;
        for (int rank = 0; rank < layout->ranks; rank++) {
            const Tokens keys = layout_tokens_of(layout, (rank + step) % layout->ranks);
            const int64_t tiles = mask_count_tiles(mask, layout_tokens_of(layout, rank), keys);
            slowest = max64(slowest, tiles);
            total += tiles;
        }
        waited_for += slowest;
    }
    return (double)(waited_for * layout->ranks) / (double)total;
}

typedef struct {
    double zigzag, imbalance, worst_imbalance;
    double mean_bytes, most_bytes;  // sent by a rank, over what it sends in the ring
    double seconds;
} Result;

static void add_balanced(Result* r, const Layout* layout, Mask mask) {
    Exchange e = {0};
    double total = 0;
    double busiest = 0;
    double most_bytes = 0;
    double start = now_seconds();
    const Shards shards = balanced_assign_tokens(layout, mask);
    r->seconds += now_seconds() - start;
    for (int rank = 0; rank < layout->ranks; rank++) {
        start = now_seconds();
        balanced_find_keys(&e, layout, shards, mask, rank);
        r->seconds += (now_seconds() - start) / layout->ranks;

        const int64_t tiles =
            mask_count_tiles(mask, e.own, e.own) + mask_count_tiles(mask, e.own, e.fetched);
        const double bytes = balanced_share_sent(&e, layout->ranks, (Passes){sizeof(floatX), true});
        total += (double)tiles;
        busiest = fmax(busiest, (double)tiles);
        most_bytes = fmax(most_bytes, bytes);
        r->mean_bytes += bytes / layout->ranks;
    }
    r->imbalance += busiest * layout->ranks / total;
    r->worst_imbalance = fmax(r->worst_imbalance, busiest * layout->ranks / total);
    r->most_bytes += most_bytes;
    free(shards.list);
    free(e.tokens);
    free(e.routes);
}

int main(int argc, char** argv) {
    const int64_t tokens = argc > 1 ? strtoll(argv[1], NULL, 10) : 128 << 10;
    const int ranks = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 8;
    const int n = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 100;
    const Example examples[] = {
        {"one causal document"},
        {"documents, exponential, mean 16K", 0, 16 << 10},
        {"documents, exponential, mean 4K", 0, 4 << 10},
        {"one long document among short ones", 0, 1 << 10, true},
        {"a window of 4096", 4096},
        {"the documents of the file", 0, 0, false, argc > 4 ? fopen(argv[4], "r") : NULL},
    };
    if (tokens < 1 || ranks < 2 || n < 1 || (argc > 4 && !examples[5].lengths)) {
        fail("usage: balance [TOKENS [RANKS [SEQUENCES [FILE]]]], with 2 ranks or more");
    }
    Layout layout = layout_make(LAYOUT_ZIGZAG, ranks, 1, 1, tokens);
    int32_t* document_start = HOST_ALLOC(int32_t, layout.length);
    layout_assign_tokens(&layout);
    say("| Mask | Zigzag's imbalance | Balanced: mean, worst | Bytes: mean rank, largest | ms |");
    say("|---|---|---|---|---|");
    for (const Example* x = examples; x < examples + COUNT(examples) - (argc <= 4); x++) {
        Result r = {0};
        for (int64_t i = 0, at = 0; i < n; i++) {
            fill(document_start, layout.length, &at, x);
            const Mask mask = {document_start, x->window};
            r.zigzag += zigzag_imbalance(&layout, mask);
            add_balanced(&r, &layout, mask);
        }
        say("| %s | %.2f | %.3f, %.3f | %.0f%%, %.0f%% | %.2f |", x->name, r.zigzag / n,
            r.imbalance / n, r.worst_imbalance, 100 * r.mean_bytes / n, 100 * r.most_bytes / n,
            1e3 * r.seconds / n);
    }
    free(document_start);
    free(layout.table);
    return 0;
}
