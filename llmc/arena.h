// An arena divides a run's memory into its buffers, once, at start-up. Each buffer says when it is
// in use, and buffers that are never in use together get the same addresses:
//
//                        persistent                  temporary
//   loss                 [ weights | saved | ... ]   [ logits                 | dx ]
//   layers, backward     [ weights | saved | ... ]   [ dqkv | dhidden | ...   | dx ]
//   attention, backward  [ weights | saved | ... ]   [ dqkv | partial dQ | dKV | ...   ]
//
// Without memory an arena only counts bytes, so the same code also tells how much a run needs.
#pragma once

#include "common.h"

// When a buffer is in use. The phases of a step can be combined with |.
enum {
    LAYERS_FORWARD = 1 << 0,     // everything in a block except attention itself
    ATTENTION_FORWARD = 1 << 1,  // cp_attention_forward
    LOSS = 1 << 2,
    LAYERS_BACKWARD = 1 << 3,
    ATTENTION_BACKWARD = 1 << 4,
    UPDATE = 1 << 5,
    PERSISTENT = 1 << 6,  // always, on the device
    ON_HOST = 1 << 7,     // always, in the host's pinned memory

    LAYERS = LAYERS_FORWARD | LAYERS_BACKWARD,
    ATTENTION = ATTENTION_FORWARD | ATTENTION_BACKWARD,
    BACKWARD = LAYERS_BACKWARD | ATTENTION_BACKWARD,
    ANY_PHASE = LAYERS | ATTENTION | LOSS | UPDATE,
};

typedef struct {
    char *persistent, *temporary, *host;  // all NULL while it only counts
    int64_t x_bytes;                      // the size of floatX; --plan may count another build's
    int skipped;                          // the phases that this run never has
    int64_t used[8];                      // for each of the bits above
} Arena;

// The most bytes that are in use at any of these times.
static inline int64_t arena_used(const Arena* arena, int when) {
    int64_t bytes = 0;
    for (int i = 0; i < COUNT(arena->used); i++) {
        if (when & (1 << i)) {
            bytes = max64(bytes, arena->used[i]);
        }
    }
    return bytes;
}

// A buffer goes behind all the earlier ones that have a phase in common with it.
static inline void* arena_alloc(Arena* arena, int when, int64_t bytes) {
    when &= ~arena->skipped;
    if (when == 0 || bytes == 0) {
        return NULL;
    }
    const int64_t offset = arena_used(arena, when);
    for (int i = 0; i < COUNT(arena->used); i++) {
        if (when & (1 << i)) {
            arena->used[i] = offset + round_up(bytes, 256);
        }
    }
    char* base = arena->temporary;
    if (when == PERSISTENT) {
        base = arena->persistent;
    } else if (when == ON_HOST) {
        base = arena->host;
    }
    return base ? base + offset : NULL;
}

// Returns `count` elements of `type`, or NULL if the count is 0.
#define ALLOC(arena, when, type, count) \
    ((type*)arena_alloc(arena, when, (int64_t)sizeof(type) * (count)))
#define ALLOC_X(arena, when, count) ((floatX*)arena_alloc(arena, when, (arena)->x_bytes * (count)))
