// Prints what llmc/cp/layout.c makes of a causal row: blocks LAYOUT MEMBERS TOKENS, where LAYOUT is
// a LayoutKind. Each line is a pair that attends, as: query, key, the query's member and the key's,
// and their places in those members' blocks.
#include <stdio.h>

#include "llmc/cp.h"
#include "llmc/system/job.h"

int main(int argc, char** argv) {
    if (argc != 4) {
        fail("usage: blocks LAYOUT MEMBERS TOKENS");
    }
    const int members = (int)strtol(argv[2], NULL, 10);
    const Layout layout =
        layout_make(strtol(argv[1], NULL, 10), members, 1, 1, strtol(argv[3], NULL, 10));
    int32_t* earliest = host_alloc(4 * (layout.padded_length + 2 * layout.tokens));  // all 0
    int32_t* first = earliest + layout.padded_length;
    int32_t* end = first + layout.tokens;
    for (int mine = 0; mine < members; mine++) {
        for (int theirs = 0; theirs < members; theirs++) {
            layout_key_ranges(first, end, &layout, mine, theirs, earliest);
            for (int i = 0; i < layout.tokens; i++) {
                for (int j = first[i]; j < end[i]; j++) {
                    say("%d %d %d %d %d %d", (int)layout_token(&layout, mine, i),
                        (int)layout_token(&layout, theirs, j), mine, theirs, i, j);
                }
            }
        }
    }
    free(earliest);
    return 0;
}
