// Which tokens each ring member holds, and which keys each query may see.
//
// A row of 8 tokens on 2 members. Under a causal mask token t attends to t + 1 keys:
//
//   position     0 1 2 3 4 5 6 7     work of A : B
//   contiguous   A A A A B B B B       10 : 26      the last member does most of it
//   zigzag       A A B B B B A A       18 : 18      an early chunk is paired with a late one
//   striped      A B A B A B A B       16 : 20      even within a token, for any long span
//
// In all three a member keeps its tokens in ascending order. The keys that a query sees are a run
// of consecutive tokens, so in any member's block they are one range [first, end). That is all
// the attention kernel ever learns of rows, layouts, documents and windows.
#include "llmc/cp.h"

Layout layout_make(LayoutKind kind, int members, int pieces, int64_t rows, int64_t length) {
    kind = members == 1 ? LAYOUT_CONTIGUOUS : kind;
    int64_t chunks = kind == LAYOUT_ZIGZAG ? 2 * members : members;
    int64_t padded_length = round_up(length, chunks * pieces);
    return (Layout){kind, members, rows, length, padded_length, rows * padded_length / members};
}

int64_t layout_token(const Layout* layout, int member, int64_t i) {
    int64_t share = layout->padded_length / layout->members;  // of each row
    int64_t row_start = i / share * layout->padded_length;
    int64_t j = i % share;
    if (layout->kind == LAYOUT_CONTIGUOUS) {
        return row_start + member * share + j;
    }
    if (layout->kind == LAYOUT_STRIPED) {
        return row_start + j * layout->members + member;
    }
    // Of 2 x members chunks, zigzag takes one from the front and its mirror image from the back.
    int64_t half = share / 2;
    int64_t chunk = j < half ? member : 2 * layout->members - 1 - member;
    return row_start + chunk * half + j % half;
}

int64_t layout_count_before(const Layout* layout, int member, int64_t token) {
    int64_t share = layout->padded_length / layout->members;
    int64_t in_earlier_rows = token / layout->padded_length * share;
    int64_t position = token % layout->padded_length;
    if (layout->kind == LAYOUT_CONTIGUOUS) {
        return in_earlier_rows + clamp64(position - member * share, 0, share);
    }
    if (layout->kind == LAYOUT_STRIPED) {
        return in_earlier_rows + ceil_div(position - member, layout->members);
    }
    int64_t half = share / 2;
    return in_earlier_rows + clamp64(position - member * half, 0, half) +
           clamp64(position - (2 * layout->members - 1 - member) * half, 0, half);
}

void mask_earliest(int32_t* earliest, const Layout* layout, Mask mask, const int32_t* inputs,
                   const int32_t* targets) {
    int64_t start = 0;  // of the row, or of the document within it
    for (int64_t token = 0; token < layout->rows * layout->padded_length; token++) {
        if (token % layout->padded_length == 0 || inputs[token] == mask.eot) {
            start = token;
        }
        int64_t from = mask.window ? max64(start, token - mask.window + 1) : start;
        bool padding = targets[token] < 0;  // it ends a row, and sees nothing, not even itself
        earliest[token] = (int32_t)(padding ? token + 1 : from);
    }
}

void layout_key_ranges(int32_t* first, int32_t* end, const Layout* layout, int query_member,
                       int key_member, const int32_t* earliest) {
    for (int64_t i = 0; i < layout->tokens; i++) {
        int64_t query = layout_token(layout, query_member, i);
        first[i] = (int32_t)layout_count_before(layout, key_member, earliest[query]);
        end[i] = (int32_t)layout_count_before(layout, key_member, query + 1);
    }
}

// A kernel takes a row of tiles from its first query's first key to its last query's last.
int64_t layout_tiles(const Layout* layout, int query_member, int key_member,
                     const int32_t* earliest) {
    int64_t tiles = 0;
    for (int64_t i = 0; i < layout->tokens; i += TILE) {
        int64_t top = layout_token(layout, query_member, i);
        int64_t bottom = layout_token(layout, query_member, min64(i + TILE, layout->tokens) - 1);
        int64_t first = layout_count_before(layout, key_member, earliest[top]);
        int64_t end = layout_count_before(layout, key_member, bottom + 1);
        tiles += first < end ? ceil_div(end, TILE) - first / TILE : 0;
    }
    return tiles;
}
