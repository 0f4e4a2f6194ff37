// Lays buffers out in one device allocation. With a NULL base it only counts, so the code that
// places the buffers is also the code that says how much memory a run needs.
#pragma once

#include "base.h"

typedef struct {
    char* base;
    int64_t used;
} Arena;

// What only the forward pass uses and what only the backward pass uses take turns in one space.
typedef struct {
    Arena lasting, forward, backward;
} Arenas;

static inline void* arena_take(Arena* arena, int64_t bytes) {
    void* memory = arena->base && bytes ? arena->base + arena->used : NULL;
    arena->used += round_up(bytes, 256);
    return memory;
}

// `count` elements of `type`, or NULL for none.
#define TAKE(arena, type, count) ((type*)arena_take(arena, (int64_t)sizeof(type) * (count)))
