// Which tokens each rank of the ring has, and which keys each query may see.
//
// Here are 8 tokens on ranks A and B. Under a causal mask, token t attends to t + 1 keys:
//
//   position     0 1 2 3 4 5 6 7     work of A : B
//   contiguous   A A A A B B B B       10 : 26      the last rank does most of the work
//   zigzag       A A B B B B A A       18 : 18      an early chunk is paired with a late one
//   striped      A B A B A B A B       16 : 20      any long run of tokens is shared evenly
//
// A layout is a table that lists each rank's tokens in ascending order. A query sees a run of
// consecutive tokens, so in any rank's list its keys are one range [first, end). These ranges are
// all that the attention kernel knows about sequences, layouts, documents and windows.
#include "llmc/cp.h"

Layout layout_make(LayoutKind kind, int ranks, int shards, int64_t sequences, int64_t length) {
    if (ranks == 1) {
        kind = LAYOUT_CONTIGUOUS;
    }
    const int64_t chunks = kind == LAYOUT_ZIGZAG ? 2 * ranks : ranks;
    const int64_t padded_length = round_up(length, chunks * shards);
    return (Layout){kind, ranks, sequences, padded_length, sequences * padded_length / ranks};
}

// The position of the i-th of the `share` tokens that a rank has in each sequence.
static int64_t position_of(const Layout* layout, int rank, int64_t i, int64_t share) {
    if (layout->kind == LAYOUT_CONTIGUOUS) {
        return rank * share + i;
    }
    if (layout->kind == LAYOUT_STRIPED) {
        return i * layout->ranks + rank;
    }
    // Zigzag cuts the sequence into 2 x ranks chunks. Rank r has chunk r from either end.
    const int64_t chunk = share / 2;
    if (i < chunk) {
        return rank * chunk + i;
    }
    return layout->length - (rank + 1) * chunk + (i - chunk);
}

void layout_assign_tokens(Layout* layout) {
    const int64_t share = layout->length / layout->ranks;
    layout->table = HOST_RESIZE(layout->table, int32_t, layout->ranks * layout->tokens);
    int32_t* next = layout->table;
    for (int rank = 0; rank < layout->ranks; rank++) {
        for (int64_t sequence = 0; sequence < layout->sequences; sequence++) {
            for (int64_t i = 0; i < share; i++) {
                const int64_t position = position_of(layout, rank, i, share);
                *next++ = (int32_t)(sequence * layout->length + position);
            }
        }
    }
}

// Between the query and the key lie the chunks of the ranks in between. Under zigzag, those can be
// on either side, because the ranks come in the opposite order in the second half.
int64_t layout_nearest_key(const Layout* layout, int places) {
    const int64_t share = layout->length / layout->ranks;
    if (layout->kind == LAYOUT_CONTIGUOUS) {
        return (places - 1) * share + 1;
    }
    if (layout->kind == LAYOUT_ZIGZAG) {
        return (min64(places, layout->ranks - places) - 1) * (share / 2) + 1;
    }
    return layout->kind == LAYOUT_STRIPED ? places : 1;
}

Tokens layout_tokens_of(const Layout* layout, int rank) {
    return (Tokens){layout->table + rank * layout->tokens, layout->tokens};
}

int64_t earliest_key(int64_t query, int64_t document_start, int64_t window) {
    return window ? max64(document_start, query - window + 1) : document_start;
}

int64_t mask_earliest_key(Mask mask, int64_t query) {
    return earliest_key(query, mask.document_start[query], mask.window);
}

// Counts the keys that are below `limit`, given that at least `count` of them are. It skips
// `step` keys at a time, and halves the step when that would go too far.
static int64_t count_below(Tokens keys, int64_t limit, int64_t count, int64_t step) {
    while (count < keys.count && keys.list[count] < limit) {
        if (count + step <= keys.count && keys.list[count + step - 1] < limit) {
            count += step;
        } else {
            step /= 2;
        }
    }
    return count;
}

// The 128 x 128 tiles that some consecutive queries visit, if they see the keys [first, end).
static int64_t tiles_between(int64_t first, int64_t end) {
    return first < end ? ceil_div(end, TILE) - first / TILE : 0;
}

KeyRanges key_ranges_of(const int32_t* first, const int32_t* end, int64_t n) {
    KeyRanges ranges = {first, end, .keys = {first[0], end[n - 1] - first[0]}};
    for (int64_t i = 0; i < n; i++) {
        if (ranges.pairs == 0) {
            ranges.queries.first = i;
        }
        if (first[i] < end[i]) {
            ranges.pairs += end[i] - first[i];
            ranges.queries.count = i + 1 - ranges.queries.first;
        }
    }
    for (int64_t i = 0; i < n; i += TILE) {
        ranges.tiles += tiles_between(first[i], end[min64(i + TILE, n) - 1]);
    }
    return ranges;
}

// Both lists are ascending, so both ends of the range only move forward.
KeyRanges mask_key_ranges(int32_t* first, int32_t* end, Mask mask, Tokens queries, Tokens keys) {
    for (int64_t i = 0; i < queries.count; i++) {
        const int64_t query = queries.list[i];
        const int64_t earliest = mask_earliest_key(mask, query);
        first[i] = (int32_t)count_below(keys, earliest, i ? first[i - 1] : 0, 1);
        end[i] = (int32_t)count_below(keys, query + 1, i ? end[i - 1] : 0, 1);
    }
    return key_ranges_of(first, end, queries.count);
}

// A tile of queries visits all keys from its first query's `first` to its last query's `end`.
int64_t mask_count_tiles(Mask mask, Tokens queries, Tokens keys) {
    int64_t tiles = 0;
    int64_t first = 0;
    int64_t end = 0;
    for (int64_t i = 0; i < queries.count; i += TILE) {
        const int64_t last_query = queries.list[min64(i + TILE, queries.count) - 1];
        first = count_below(keys, mask_earliest_key(mask, queries.list[i]), first, TILE);
        end = count_below(keys, last_query + 1, end, TILE);
        tiles += tiles_between(first, end);
    }
    return tiles;
}
