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

    DEVICE Span tokens_of_warp(int rows) const {
        return {tokens.first + rows * warp_id(), tokens.end};
    }
};

// Late queries and early keys have the most work.
DEVICE Work work_of_block(int tokens, int heads, bool queries) {
    const unsigned together = heads / gridDim.y;
    const int first = (int)((queries ? gridDim.x - 1 - blockIdx.x : blockIdx.x) / together) * OWNED;
    return {(int)(blockIdx.y * together + blockIdx.x % together),
            {first, min(first + OWNED, tokens)}};
}

// The key ranges of a block's own queries, in shared memory.
struct Mask {
    Span visible[OWNED];

    // They can be read after the next barrier.
    DEVICE void fetch(KeyRanges ranges, Span queries) {
        if (threadIdx.x < OWNED) {
            const int query = min(queries.first + (int)threadIdx.x, queries.end - 1);
            visible[threadIdx.x] = keys_of(ranges, {query, query + 1});
        }
    }

    // Of the scores of the rows from `row` on against the keys from `key` on, sets those outside
    // the ranges to `hidden`. Most tiles have none, since the last query starts latest and the
    // first ends earliest.
    template <int ROWS, int COLS>
    DEVICE void apply(Accumulator<ROWS, COLS>& scores, int row, int key, float hidden) const {
        const Span common = {visible[OWNED - 1].first, visible[0].end};
        if (!common.covers(key, COLS)) {
            const Span* mine = visible + opaque(row + row_at(0));
            const int my_key = opaque(key + col_at(0));
            scores.each([&](float& x, int r, int c) {
                x = mine[8 * r].has(my_key + c / 2 * 8 + c % 2) ? x : hidden;
            });
        }
    }
};

// Shared memory is dynamic, since a kernel can have more than 48 KiB only by asking for it.
template <class Shared>
DEVICE Shared& shared_memory() {
    static_assert(sizeof(Shared) <= 99 << 10, "it must fit consumer cards");
    extern __shared__ __align__(128) char memory[];
    return *reinterpret_cast<Shared*>(memory);
}

template <class... Args>
static void launch(void (*kernel)(Args...), dim3 grid, int threads, int bytes, Args... args) {
    CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    LAUNCH_SHARED(kernel, grid, threads, bytes, args...);
}
