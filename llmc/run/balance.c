#include "balance.h"

#include "dataloader.h"
#include "llmc/system/job.h"

enum { SAMPLED = 16, EOT = 1 };

struct Counted {
    Counted* next;
    Layout layout;
    Balance balance;
};

Row balance_row(int64_t length, int64_t padding, int64_t window, int64_t document) {
    const Layout whole = {LAYOUT_CONTIGUOUS, 1, 1, length, length + padding, length + padding};
    int32_t* tokens = host_alloc(whole.tokens * (int64_t)sizeof(int32_t));  // and their targets
    for (int64_t at = 0; document && at < length;
         at += 1 + (int64_t)(hash64(0, at) % (2 * document))) {
        tokens[at] = EOT;
    }
    for (int64_t at = length; at < whole.tokens; at++) {
        tokens[at] = NO_TARGET;
    }
    Row row = {host_alloc(whole.tokens * (int64_t)sizeof(int32_t))};
    mask_earliest(row.earliest, &whole, (Mask){window, EOT}, tokens, tokens);
    free(tokens);
    for (int64_t at = 0; at < length; at++) {
        row.pairs += (double)(at + 1 - row.earliest[at]);
    }
    return row;
}

void balance_free(Row* row) {
    while (row->counted) {
        Counted* next = row->counted->next;
        free(row->counted);
        row->counted = next;
    }
    free(row->earliest);
}

static Balance count(const Row* row, const Layout* layout) {
    const int members = layout->members;
    const int sampled = (int)min64(members, SAMPLED);
    int64_t totals[SAMPLED] = {0};
    int64_t busiest = 0;
    int64_t in_step = 0;
    for (int step = 0; step < members; step++) {
        int64_t slowest = 0;
        for (int i = 0; i < sampled; i++) {
            const int member = (int)(i * (members - 1) / max64(1, sampled - 1));
            const int owner = (member - step + members) % members;
            const int64_t tiles = layout_tiles(layout, member, owner, row->earliest);
            slowest = max64(slowest, tiles);
            busiest = max64(busiest, totals[i] += tiles);
        }
        in_step += slowest;
    }
    return (Balance){row->pairs / (TILE * TILE) / members, (double)busiest, (double)in_step};
}

Balance balance_count(Row* row, Layout layout) {
    layout.tokens /= layout.rows;
    layout.rows = 1;
    for (const Counted* c = row->counted; c; c = c->next) {
        if (c->layout.kind == layout.kind && c->layout.members == layout.members &&
            c->layout.tokens == layout.tokens) {
            return c->balance;
        }
    }
    Counted* counted = host_alloc(sizeof(Counted));
    *counted = (Counted){row->counted, layout, count(row, &layout)};
    row->counted = counted;
    return counted->balance;
}
