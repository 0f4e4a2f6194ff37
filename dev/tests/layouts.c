// Checks the layouts and key ranges by brute force, the order of the data's rows, and RoPE's
// angles.
#include <math.h>

#include "expect.h"
#include "llmc/cp.h"
#include "llmc/rope.h"
#include "llmc/run/dataloader.h"

enum { MOST = 512, EOT = 1 };

static bool sees(int64_t query, int64_t key, const Layout* layout, Mask mask, const int32_t* inputs,
                 const int32_t* targets) {
    bool visible = key <= query && key / layout->padded_length == query / layout->padded_length &&
                   targets[query] != NO_TARGET && (!mask.window || query - key < mask.window);
    for (int64_t t = key + 1; t <= query; t++) {
        visible = visible && inputs[t] != mask.eot;
    }
    return visible;
}

static void check_ranges(const Layout* layout, Mask mask) {
    const int64_t total = layout->rows * layout->padded_length;
    int32_t inputs[MOST] = {0};
    int32_t targets[MOST] = {0};
    int32_t earliest[MOST];
    int32_t first[MOST];
    int32_t end[MOST];
    int holders[MOST] = {0};
    for (int64_t t = 0; t < total; t++) {
        bool real = t % layout->padded_length < layout->length && t / layout->padded_length != 2;
        inputs[t] = real ? (int32_t)draw_below(5) : 0;
        targets[t] = real ? 0 : NO_TARGET;
    }
    mask_earliest(earliest, layout, mask, inputs, targets);
    for (int pair = 0; pair < layout->members * layout->members; pair++) {
        const int mine = pair / layout->members;
        const int theirs = pair % layout->members;
        layout_key_ranges(first, end, layout, mine, theirs, earliest);
        bool right = true;
        for (int64_t i = 0; i < layout->tokens; i++) {
            const int64_t query = layout_token(layout, mine, i);
            holders[query] += theirs == 0;
            right = right && first[i] <= end[i];
            right = right && (i == 0 || (first[i] >= first[i - 1] && end[i] >= end[i - 1] &&
                                         query > layout_token(layout, mine, i - 1)));
            for (int64_t j = 0; j < layout->tokens; j++) {
                bool seen =
                    sees(query, layout_token(layout, theirs, j), layout, mask, inputs, targets);
                right = right && seen == (j >= first[i] && j < end[i]);
            }
        }
        EXPECT(right, "layout %d, length %d, members %d and %d of %d", (int)layout->kind,
               (int)layout->length, mine, theirs, layout->members);
    }
    for (int64_t t = 0; t < total; t++) {
        EXPECT(holders[t] == 1, "token %d has %d holders", (int)t, holders[t]);
    }
}

static DataLoader counting_loader(int64_t tokens, int64_t length, bool shuffle) {
    int32_t* data = host_alloc(4 * tokens);
    for (int32_t i = 0; i < tokens; i++) {
        data[i] = i;
    }
    const Options o = {.seq_len = length, .shuffle = shuffle, .seed = 7};
    return dataloader_for_training(tokens_adopt(data, tokens, tokens), &o);
}

// Targets are the successors in the row, not in a member's share of it.
static void check_targets(LayoutKind kind, const char* expected) {
    DataLoader loader = counting_loader(9, 8, false);
    const Layout layout = layout_make(kind, 2, 1, 1, 8);
    int32_t inputs[8];
    int32_t targets[8];
    dataloader_fill(&loader, inputs, targets, 1, 8, 0, 1);
    for (int i = 0; i < 8; i++) {
        int64_t token = layout_token(&layout, i / 4, i % 4);
        EXPECT(inputs[token] == expected[i] - '0' && targets[token] == inputs[token] + 1,
               "layout %d has %d -> %d in place %d", (int)kind, inputs[token], targets[token], i);
    }
    tokens_close(&loader.stream);
}

// Each epoch visits every row once, in a new order.
static void check_shuffle(int64_t rows) {
    DataLoader loader = counting_loader(3 * rows + 3, 3, true);
    int visits[MOST] = {0};
    int64_t repeats = 0;
    for (int64_t n = 0; n < 2 * rows; n++) {
        int64_t start = dataloader_row_start(&loader, n);
        EXPECT(start % 3 == 0 && visits[start / 3]++ == n / rows, "row %d", (int)n);
        repeats += start == dataloader_row_start(&loader, n + rows);
    }
    EXPECT(rows < 20 || repeats < rows / 2, "%d rows kept their place", (int)repeats);
    tokens_close(&loader.stream);
}

// The second pair turns a hundredth as fast as the first.
static void check_angles(void) {
    const Options o = {.channels = 4, .heads = 1, .rope_theta = 10000, .rope_factor = 1};
    const double expected[] = {0.776572044, -0.069591457, 0.630028460, 0.997575576,
                               0.943808394, 0.640015658,  0.330493140, -0.768361866};
    float angles[8];
    rope_angles(angles, (int32_t[]){2049, 1 << 20}, 2, &o);
    for (int i = 0; i < 8; i++) {
        EXPECT(fabs(angles[i] - expected[i]) < 1e-7, "angle %d is %.9f", i, angles[i]);
    }
}

int main(void) {
    check_angles();
    const Mask masks[] = {{0, -1}, {1, -1}, {4, -1}, {0, EOT}, {3, EOT}};
    for (LayoutKind kind = LAYOUT_CONTIGUOUS; kind <= LAYOUT_STRIPED; kind++) {
        for (int members = 1; members <= 6; members++) {
            for (int length = 1; length <= 25; length += 3) {
                for (int m = 0; m < COUNT(masks); m++) {
                    Layout layout = layout_make(kind, members, 1 + m % 2, 1 + length % 4, length);
                    check_ranges(&layout, masks[m]);
                }
            }
        }
    }
    check_targets(LAYOUT_CONTIGUOUS, "01234567");
    check_targets(LAYOUT_ZIGZAG, "01672345");
    check_targets(LAYOUT_STRIPED, "02461357");
    for (int rows = 1; rows < 300; rows += 1 + rows / 4) {
        check_shuffle(rows);
    }
    return expect_status();
}
