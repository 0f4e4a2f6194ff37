// Prints how llmc/cp/balanced.c divides a packed sequence: fetches RANKS LENGTH..., with the length
// of each document. Each line is a rank, a token whose key it uses, and 1 if that is its own.
#include "llmc/cp/balanced.h"

int main(int argc, char** argv) {
    int32_t* document_start = NULL;
    int64_t tokens = 0;
    for (int i = 2; i < argc; i++) {
        const int64_t start = tokens;
        const int64_t end = start + strtol(argv[i], NULL, 10);
        document_start = HOST_RESIZE(document_start, int32_t, end);
        while (tokens < end) {
            document_start[tokens++] = (int32_t)start;
        }
    }
    const int ranks = argc > 2 ? (int)strtol(argv[1], NULL, 10) : 0;
    if (ranks < 2 || tokens == 0 || tokens % ranks != 0) {
        fail("usage: fetches RANKS LENGTH..., where the lengths' sum is a multiple of RANKS");
    }
    const Mask mask = {document_start};
    const Layout layout = layout_make(LAYOUT_CONTIGUOUS, ranks, 1, 1, tokens);
    const Shards shards = balanced_assign_tokens(&layout, mask);
    Exchange e = {0};
    for (int rank = 0; rank < ranks; rank++) {
        balanced_find_keys(&e, &layout, shards, mask, rank);
        for (int64_t row = e.fetched_row; row < tokens; row++) {
            say("%d %d %d", rank, e.tokens[row], row >= e.own_row);
        }
    }
    free(e.tokens);
    free(e.routes);
    free(shards.list);
    free(document_start);
    return 0;
}
