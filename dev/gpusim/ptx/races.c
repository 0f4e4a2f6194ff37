// Finds races in shared memory: two threads touch the same bytes, one of them writes, and no
// barrier lies between. It does not matter in which order they happened to run.
//
// A clock ticks at each barrier. known[a][b] is the time before which all of warp b's accesses are
// ordered before warp a's next one. Lanes of one warp are ordered only by a barrier or __syncwarp.
#include "ptx.h"

typedef struct {
    const Instruction* in;
    uint32_t time;  // 0 is never
    uint16_t thread;
    uint8_t access;
} Stamp;

// Two readers are enough: a later writer differs from at least one of them.
typedef struct {
    Stamp writer, readers[2];
} Cell;

static Cell* cells;
static uint32_t clock_now, block_start;
static uint32_t known[MAX_WARPS][MAX_WARPS];

void races_begin_block(void) {
    const size_t count = SHARED_BASE + sim.gpu->shared_per_block + 1024;
    if (!cells || clock_now > UINT32_MAX / 2) {
        free(cells);
        cells = zeroed(count * sizeof(Cell));
        clock_now = 0;
        memset(known, 0, sizeof known);
    }
    block_start = ++clock_now;
}

void races_synchronize(uint32_t arrived, uint32_t released) {
    uint32_t pooled[MAX_WARPS] = {0};
    clock_now++;
    FOR_LANES(warp, arrived) {
        for (int other = 0; other < MAX_WARPS; other++) {
            pooled[other] = MAX(pooled[other], known[warp][other]);
        }
        pooled[warp] = clock_now;
    }
    FOR_LANES(warp, released) {
        memcpy(known[warp], pooled, sizeof pooled);
    }
}

static inline bool is_before(const Stamp* s, const Stamp* mine) {
    return s->time < block_start || s->thread == mine->thread ||
           s->time < known[mine->thread / 32][s->thread / 32];
}

static void report(const Warp* w, const Stamp* mine, const Stamp* theirs, uint32_t at) {
    static const char* const verbs[] = {"read", "write", "atomic", "cp.async", "cp.async"};
    kernel_fault(
        w, mine->in, mine->thread % 32,
        theirs->access == ASYNC_START
            ? "a %s of shared byte %u before the wait for the %s of thread %d, at %s"
            : "race: a %s of shared byte %u, with no barrier since the %s of thread %d, at %s",
        verbs[mine->access], at - SHARED_BASE, verbs[theirs->access], theirs->thread,
        place_in_source(theirs->in));
}

void races_check(const Warp* w, const Instruction* in, uint32_t lane, uint32_t at, int bytes,
                 Access access) {
    const Stamp mine = {in, clock_now, 32 * w->index + lane, access};
    const int shift = __builtin_ctz(block.launch->kernel->race_grain);
    for (Cell* c = cells + (at >> shift); c <= cells + ((at + bytes - 1) >> shift); c++) {
        const bool in_flight = c->writer.access == ASYNC_START && c->writer.time >= block_start;
        const bool both_atomic = access == ATOMIC && c->writer.access == ATOMIC;
        if (access != ASYNC_END && (in_flight || !(both_atomic || is_before(&c->writer, &mine)))) {
            report(w, &mine, &c->writer, at);
        }
        if (access == READ) {
            // Of two that are both unordered, keep one from another warp if there is one.
            const bool replaces_first = is_before(&c->readers[0], &mine);
            if (replaces_first || is_before(&c->readers[1], &mine) ||
                c->readers[0].thread / 32 == c->readers[1].thread / 32) {
                c->readers[!replaces_first] = mine;
            }
            continue;
        }
        for (int r = 0; r < 2; r++) {
            if (!is_before(&c->readers[r], &mine)) {
                report(w, &mine, &c->readers[r], at);
            }
        }
        c->writer = mine;
    }
}
