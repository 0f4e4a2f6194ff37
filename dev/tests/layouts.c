// Checks the layouts, their key ranges and their transfers by brute force, and the order of the
// data's sequences.
#include "expect.h"
#include "llmc/cp/balanced.h"
#include "llmc/run/data.h"

enum { MAX_TOKENS_HERE = 512, EOT = 1, EMPTY_SEQUENCE = 2 };

typedef struct {
    int64_t length, window, eot;  // the length is without padding
} Case;

// The mask, from its definition.
static bool sees(int64_t query, int64_t key, const Batch* batch, Case c) {
    const int64_t sequence = query / batch->length;
    const bool is_padding = query % batch->length >= c.length || sequence == EMPTY_SEQUENCE;
    bool visible = key <= query && key / batch->length == sequence && !is_padding &&
                   (!c.window || query - key < c.window);
    for (int64_t t = query; visible && t > key; t--) {
        visible = batch->inputs[t] != c.eot;
    }
    return visible;
}

// Only the last token is a target, as under a loss mask, which must not change what attention sees.
static Batch random_batch(const Layout* layout, Case c, int64_t vocab) {
    Batch batch = batch_create(layout->sequences, layout->length);
    uint32_t marked[MAX_TOKENS_HERE + 1];
    assert(c.length <= MAX_TOKENS_HERE);
    for (int64_t s = 0; s < layout->sequences; s++) {
        for (int64_t t = 0; t < c.length; t++) {
            const int64_t token = random_below(vocab);
            marked[t] = token | NOT_PREDICTED | (token == c.eot ? STARTS_DOCUMENT : 0);
        }
        marked[c.length] = 0;
        batch_set_sequence(&batch, s, marked, s == EMPTY_SEQUENCE ? 0 : c.length);
    }
    return batch;
}

static void check_ranges(Layout layout, Case c) {
    Batch batch = random_batch(&layout, c, 5);
    const Mask mask = {batch.document_start, c.window};
    int32_t first[MAX_TOKENS_HERE];
    int32_t end[MAX_TOKENS_HERE];
    int owners[MAX_TOKENS_HERE] = {0};
    layout_assign_tokens(&layout);
    for (int pair = 0; pair < layout.ranks * layout.ranks; pair++) {
        const int query_rank = pair / layout.ranks;
        const int key_rank = pair % layout.ranks;
        const int32_t* queries = layout_tokens_of(&layout, query_rank).list;
        const int32_t* keys = layout_tokens_of(&layout, key_rank).list;
        mask_key_ranges(first, end, mask, (Tokens){queries, layout.tokens},
                        (Tokens){keys, layout.tokens});
        bool right = true;
        for (int64_t i = 0; i < layout.tokens; i++) {
            owners[queries[i]] += key_rank == 0;
            right = right && first[i] <= end[i];
            right = right && (i == 0 || (first[i] >= first[i - 1] && end[i] >= end[i - 1] &&
                                         queries[i] > queries[i - 1]));
            for (int64_t j = 0; j < layout.tokens; j++) {
                right =
                    right && sees(queries[i], keys[j], &batch, c) == (j >= first[i] && j < end[i]);
                const int places = (query_rank - key_rank + layout.ranks) % layout.ranks;
                if (places > 0 && j >= first[i] && j < end[i]) {
                    right = right && queries[i] - keys[j] >= layout_nearest_key(&layout, places);
                }
            }
        }
        EXPECT(right, "layout %d, length %d, ranks %d and %d of %d", (int)layout.kind,
               (int)c.length, query_rank, key_rank, layout.ranks);
    }
    for (int64_t t = 0; t < layout.sequences * layout.length; t++) {
        EXPECT(owners[t] == 1, "token %d is on %d ranks", (int)t, owners[t]);
    }
    free(layout.table);
    batch_free(&batch);
}

// Counts, for each query and key, how often this block computes that pair.
static void count_pairs(int pairs[][MAX_TOKENS_HERE], Mask mask, Tokens queries, Tokens keys) {
    int32_t first[MAX_TOKENS_HERE];
    int32_t end[MAX_TOKENS_HERE];
    mask_key_ranges(first, end, mask, queries, keys);
    for (int64_t i = 0; i < queries.count; i++) {
        for (int32_t j = first[i]; j < end[i]; j++) {
            pairs[queries.list[i]][keys.list[j]]++;
        }
    }
}

// Lists the tokens that a rank sends to the peer, or fetches from it, with -1 after each message.
static int list_routes(int32_t* list, const Exchange* e, int peer, bool sent) {
    int count = 0;
    for (const Route* r = e->routes; r < e->routes + e->route_count; r++) {
        if (r->peer == peer && (r->row >= e->own_row) == sent) {
            memcpy(list + count, e->tokens + r->row, r->count * sizeof *list);
            count += (int)r->count;
            list[count++] = -1;
        }
    }
    return count;
}

// Every visible pair is computed exactly once, no key is fetched in vain, and what a rank sends is
// what its peer expects.
static void check_balanced(int seed) {
    enum { MAX_RANKS = 9 };
    const int ranks = 2 + (int)random_below(MAX_RANKS - 1);
    const int64_t sequences = 1 + random_below(4);
    const int64_t length = 1 + random_below(MAX_TOKENS_HERE / sequences - 3L * ranks);
    const Case c = {length, random_below(3) ? 0 : 1 + random_below(length), EOT};
    const Layout layout =
        layout_make(LAYOUT_CONTIGUOUS, ranks, 1 + (int)random_below(3), sequences, length);
    const int64_t total = ranks * layout.tokens;
    Batch batch = random_batch(&layout, c, 2 + random_below(2L << random_below(9)));
    const Mask mask = {batch.document_start, c.window};
    const Shards shards = balanced_assign_tokens(&layout, mask);

    static int pairs[MAX_TOKENS_HERE][MAX_TOKENS_HERE];
    memset(pairs, 0, sizeof pairs);
    Exchange all[MAX_RANKS] = {0};
    int64_t wrong = 0;
    for (int rank = 0; rank < ranks; rank++) {
        Exchange* e = &all[rank];
        balanced_find_keys(e, &layout, shards, mask, rank);
        count_pairs(pairs, mask, e->own, e->own);
        count_pairs(pairs, mask, e->own, e->fetched);
        wrong += e->own_row != total - layout.tokens;
        for (int64_t j = 0; j < e->fetched.count; j++) {
            int uses = 0;
            for (int64_t i = 0; i < e->own.count; i++) {
                uses += pairs[e->own.list[i]][e->fetched.list[j]];
            }
            wrong += uses == 0;
        }
    }
    for (int64_t i = 0; i < total * total; i++) {
        wrong += pairs[i / total][i % total] != sees(i / total, i % total, &batch, c);
    }
    for (int i = 0; i < ranks * ranks; i++) {
        int32_t sent[2 * MAX_TOKENS_HERE];
        int32_t fetched[2 * MAX_TOKENS_HERE];
        const int count = list_routes(sent, &all[i / ranks], i % ranks, true);
        wrong += count != list_routes(fetched, &all[i % ranks], i / ranks, false) ||
                 memcmp(sent, fetched, count * sizeof *sent) != 0;
    }
    EXPECT(wrong == 0, "case %d of the balanced scheme has %ld errors", seed, wrong);
    for (int rank = 0; rank < ranks; rank++) {
        free(all[rank].tokens);
        free(all[rank].routes);
    }
    free(shards.list);
    batch_free(&batch);
}

static DataLoader counting_loader(int64_t tokens, int64_t length, bool shuffle) {
    int32_t* data = HOST_ALLOC(int32_t, tokens);
    for (int32_t i = 0; i < tokens; i++) {
        data[i] = i;
    }
    const DataConfig config = {.seq_len = length, .shuffle = shuffle};
    return dataloader_for_training(tokens_from_memory(data, tokens, tokens), &config, 7);
}

// A target is the next token in the sequence, not the next one on the same rank.
static void check_targets(LayoutKind kind, const char* expected) {
    DataLoader loader = counting_loader(9, 8, false);
    Layout layout = layout_make(kind, 2, 1, 1, 8);
    Batch batch = batch_create(1, 8);
    layout_assign_tokens(&layout);
    dataloader_fill(&batch, &loader, 0, 1);
    for (int i = 0; i < 8; i++) {
        const int32_t input = batch.inputs[layout.table[i]];
        const int32_t target = batch.targets[layout.table[i]];
        EXPECT(input == expected[i] - '0' && target == input + 1, "layout %d has %d -> %d at %d",
               (int)kind, input, target, i);
    }
    free(layout.table);
    batch_free(&batch);
    tokens_close(&loader.stream);
}

// Each epoch visits every sequence once, in a new order.
static void check_shuffle(int64_t sequences) {
    DataLoader loader = counting_loader(3 * sequences + 3, 3, true);
    int visits[MAX_TOKENS_HERE] = {0};
    int64_t repeats = 0;
    for (int64_t n = 0; n < 2 * sequences; n++) {
        const int64_t start = dataloader_sequence_start(&loader, n);
        EXPECT(start % 3 == 0 && visits[start / 3]++ == n / sequences, "sequence %d", (int)n);
        repeats += start == dataloader_sequence_start(&loader, n + sequences);
    }
    EXPECT(sequences < 20 || repeats < sequences / 2, "%d sequences did not move", (int)repeats);
    tokens_close(&loader.stream);
}

int main(void) {
    const Case masks[] = {{0, 0, -1}, {0, 1, -1}, {0, 4, -1}, {0, 0, EOT}, {0, 3, EOT}};
    for (LayoutKind kind = LAYOUT_CONTIGUOUS; kind <= LAYOUT_STRIPED; kind++) {
        for (int ranks = 1; ranks <= 6; ranks++) {
            for (int length = 1; length <= 25; length += 3) {
                for (int m = 0; m < COUNT(masks); m++) {
                    check_ranges(layout_make(kind, ranks, 1 + m % 2, 1 + length % 4, length),
                                 (Case){length, masks[m].window, masks[m].eot});
                }
            }
        }
    }
    for (int seed = 0; seed < 400; seed++) {
        check_balanced(seed);
    }
    check_targets(LAYOUT_CONTIGUOUS, "01234567");
    check_targets(LAYOUT_ZIGZAG, "01672345");
    check_targets(LAYOUT_STRIPED, "02461357");
    for (int sequences = 1; sequences < 300; sequences += 1 + sequences / 4) {
        check_shuffle(sequences);
    }
    return expect_status();
}
