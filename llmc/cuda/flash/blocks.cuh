// Which block takes which tokens and head, and which of its scores need the mask.
#pragma once

#include "tiles.cuh"

// Blocks start in the order of their index. Under a causal mask their work is very uneven, so the
// longest go first, or the launch would end with one of them running alone. Blocks that run side by
// side should also be of few heads, since they share those heads' tiles through the L2 cache. So
// heads go in groups that are just large enough to fill the GPU a few times over.
static inline dim3 grid_for(int64_t tokens, int heads) {
    constexpr int ENOUGH_BLOCKS = 768;
    const int64_t tiles = ceil_div(tokens, OWNED);
    int together = 1;
    while (together < heads && (together * tiles < ENOUGH_BLOCKS || heads % together != 0)) {
        together++;
    }
    return {(unsigned)(together * tiles), (unsigned)(heads / together)};
}

struct Work {
    int head;
    Span tokens;
};

// Late queries and early keys have the most work.
DEVICE Work work_of_block(int64_t tokens, int heads, bool queries) {
    const unsigned together = heads / gridDim.y;
    const unsigned tile = (queries ? gridDim.x - 1 - blockIdx.x : blockIdx.x) / together;
    return {(int)(blockIdx.y * together + blockIdx.x % together),
            {(int)tile * OWNED, min((int)(tile + 1) * OWNED, (int)tokens)}};
}

// The keys that all of the queries see. A tile within them, as most are, needs no mask.
DEVICE Span common_keys(KeyRanges ranges, Span queries) {
    return {ranges.first[queries.end - 1], ranges.end[queries.first]};
}

// Sets to `hidden` what the queries from `query` on do not see of the keys from `key` on.
template <int ROWS, int COLS>
DEVICE void apply_mask(Accumulator<ROWS, COLS>& scores, KeyRanges ranges, int query, int last_query,
                       int key, float hidden) {
    Span visible[ROWS / 8];  // counted from this lane's first column
    UNROLLED for (int r = 0; r < ROWS / 8; r++) {
        const int i = min(query + row_at(r), last_query);
        visible[r] = {ranges.first[i] - key - col_at(0), ranges.end[i] - key - col_at(0)};
    }
    scores.each([&](float& x, int r, int c) { x = visible[r].has(c / 2 * 8 + c % 2) ? x : hidden; });
}

// What turns Q K^T into the exponent of a power of two.
DEVICE float scale_for_exp2(const AttentionShape& s) {
    return LOG2E / sqrtf((float)s.head_size);
}

// Shared memory is dynamic, since a kernel can have more than 48 KiB only by asking for it.
template <class Shared>
DEVICE Shared& shared_memory() {
    static_assert(sizeof(Shared) <= 99 << 10, "it must fit consumer cards");
    extern __shared__ __align__(128) char memory[];
    return *reinterpret_cast<Shared*>(memory);
}

template <class Config, class... Args>
static void launch(void (*kernel)(Args...), dim3 grid, Args... args) {
    constexpr int BYTES = sizeof(typename Config::Shared);
    CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, BYTES));
    LAUNCH_SHARED(kernel, grid, Config::BLOCK, BYTES, args...);
}
