// Finds races in shared and global memory: two accesses to the same bytes, of which one writes and
// neither happens before the other. It does not matter in which order they happened to run.
//
// Each 16 bytes have a cell, which holds the last plain write and the accesses since then. A
// narrower access splits the cell into parts.
//
// Global memory has cells only for the pages that a launch uses, and three limits keep it cheap. A
// cell there remembers a few accesses. Once a launch has made many reads, they are remembered only
// in pages that it has written. And when the cells grow too large, they are all forgotten.
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>

#include "running.h"

enum { CELL_SHIFT = 4, CELL_BYTES = 16, PAGE_BYTES = 4096, PAGE_BUCKETS = 1 << 14 };
enum { GLOBAL_STAMPS = 8, EARLY_READS = 1 << 12, GLOBAL_ARENA_BYTES = 1 << 28 };

struct Cell {
    Stamp writer;
    uint32_t others, parts;        // in the arena
    uint16_t count, capacity;      // of the others
    uint8_t split, part_capacity;  // it has 2^split parts
    bool others_write;
};

// Memory that is handed out in units of 16 bytes, and taken back all at once.
typedef struct {
    char* base;
    size_t used;
} Arena;

typedef struct Page {
    struct Page* next;
    uint64_t number;
    bool written;
    Cell cells[PAGE_BYTES / CELL_BYTES];
} Page;

// One access, while it is checked.
typedef struct {
    const Accessor* by;
    Arena* arena;
    const Block* block;  // NULL for global memory
    uint64_t address;
} Check;

const char* const access_names[] = {"read",       "write",         "atomic",     "atomic",
                                    "cp.async",   "st.async",      "wgmma read", "bulk read",
                                    "bulk write", "bulk reduction"};

static Arena shared_arena, global_arena;
static Page* buckets[PAGE_BUCKETS];
static int used_buckets[PAGE_BUCKETS], used_bucket_count;
static uint64_t last_page_number;
static Page* last_page;
static int early_reads;

static inline void* in_arena(const Arena* arena, uint32_t index) {
    return arena->base + (size_t)index * 16;
}

static uint32_t allocate(Arena* arena, size_t bytes) {
    if (!arena->base) {
        arena->base = mmap(NULL, 16ULL << 32, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (arena->base == MAP_FAILED) {
            fault("cannot reserve addresses for the race checker; is `ulimit -v` set?");
        }
    }
    const uint32_t index = (uint32_t)(arena->used / 16);
    arena->used += ROUND_UP(bytes, 16);
    memset(in_arena(arena, index), 0, bytes);
    return index;
}

// ---------------------------------------------------------------------------------------------
// Pairs of accesses

static inline bool writes(const Stamp* s) {
    return s->access != READ && s->access != WGMMA_READ && s->access != BULK_READ;
}

static inline bool is_plain_store(const Stamp* s) {
    return s->access == WRITE && s->strength == WEAK;
}

static inline bool same_cluster(const Stamp* a, const Stamp* b) {
    return a->agent / CLUSTER_AGENTS == b->agent / CLUSTER_AGENTS;
}

static inline bool is_by_warp(const Stamp* s) {
    return s->agent % CLUSTER_AGENTS < (uint32_t)(running.warps * running.cluster_size);
}

static inline bool is_before(const Stamp* s, const Accessor* a) {
    return !unknown_lanes(a->warp, a->mask, SEEN, s);
}

// Reductions are atomic, but their order decides the rounding. A thread that has read a flag which
// was released after the other reduction means to come after it.
static bool is_reduction_behind_flag(const Stamp* theirs, const Accessor* a) {
    return theirs->access == BULK_REDUCTION && a->stamp.access == BULK_REDUCTION &&
           !unknown_lanes(a->warp, a->mask, OBSERVED, theirs);
}

static const char* remedy(const Stamp* theirs) {
    switch (theirs->access) {
        case WGMMA_READ:
            return "wgmma.wait_group";
        case BULK_READ:
        case BULK_WRITE:
        case BULK_REDUCTION:
        case ASYNC_STORE:
            return running.kernel->code[theirs->pc].spaces[0] != 'g' ? "wait for the mbarrier phase"
                   : theirs->access == BULK_READ                     ? "cp.async.bulk.wait_group"
                                                 : "cp.async.bulk.wait_group without .read";
        default:
            return is_by_warp(theirs) ? NULL : "wait for the mbarrier phase";
    }
}

static uint64_t hash_line(uint64_t hash, const Instruction* in) {
    return in->source ? mix(mix(hash, (uint64_t)in->source->file), in->source->line) : hash;
}

// With --allow-races, each pair of source lines is reported once.
static bool is_new(const Instruction* mine, const Instruction* theirs, bool remembers) {
    static uint64_t* reported;
    static int count;
    const uint64_t key = hash_line(hash_line((uint64_t)running.kernel, mine), theirs);
    for (int i = 0; i < count; i++) {
        if (reported[i] == key) {
            return false;
        }
    }
    if (remembers) {
        *APPEND(reported, count) = key;
    }
    return true;
}

void races_report(const WarpState* w, const Instruction* in, uint32_t lane, const Stamp* theirs,
                  const char* text) {
    if (!sim.allow_races) {
        kernel_fault(&w->warp, in, lane, "%s", text);
    }
    if (is_new(in, &running.kernel->code[theirs->pc], true)) {
        fprintf(stderr, "gpusim: warning: %s\n  in %s, at %s\n", text, running.kernel->name,
                place_in_source(in));
    }
}

__attribute__((cold)) static void report(const Check* c, const Stamp* theirs,
                                         const char* missing_fence) {
    const Accessor* a = c->by;
    if (!is_new(a->in, &running.kernel->code[theirs->pc], false)) {
        return;
    }
    char mine[256];
    const char* article =
        a->stamp.access == ATOMIC || a->stamp.access == COMPARE_AND_SWAP ? "an" : "a";
    if (c->block) {
        snprintf(mine, sizeof mine, "%s %s of shared byte %d%s", article,
                 access_names[a->stamp.access], (int)c->address - SHARED_BASE,
                 c->block == a->warp->block ? "" : " of another block");
    } else {
        snprintf(mine, sizeof mine, "%s %s of global memory %s", article,
                 access_names[a->stamp.access], memory_describe(c->address));
    }
    const uint32_t unknown = unknown_lanes(a->warp, a->mask, SEEN, theirs);
    char other[1200];
    snprintf(other, sizeof other, "the %s%s, at %s", access_names[theirs->access],
             describe_agent(a->warp, theirs->agent, unknown ? unknown : theirs->lanes),
             place_in_source(&running.kernel->code[theirs->pc]));
    char text[1600];
    if (missing_fence) {
        sprintf(text, "missing fence: %s, with no %s since %s", mine, missing_fence, other);
    } else if (is_reduction_behind_flag(theirs, a)) {
        sprintf(text, "race: %s follows a flag that was not acquired, so it may pass %s", mine,
                other);
    } else if (remedy(theirs)) {
        sprintf(text, "race: %s is not ordered after a %s that covers %s", mine, remedy(theirs),
                other);
    } else if (theirs->time == IN_FLIGHT) {
        sprintf(text, "%s before the wait for %s", mine, other);
    } else {
        sprintf(text, "race: %s, with no %s since %s", mine,
                same_cluster(theirs, &a->stamp) ? "barrier" : "release and acquire", other);
    }
    races_report(a->warp, a->in, __builtin_ctz(a->mask), theirs, text);
}

// Whether two accesses that are not ordered are allowed all the same.
static bool may_overlap(const Stamp* theirs, const Accessor* a) {
    const Stamp* mine = &a->stamp;
    if (is_reduction_behind_flag(theirs, a)) {
        return false;
    }
    if (theirs->access == BULK_REDUCTION && !same_cluster(theirs, mine) && running.has_early_flag) {
        // Reductions are atomic, so PTX lets them overlap. But a flag from the warp that issued one
        // was meant to say that it is complete. Other warps' flags may be about something else.
        Stamp issue = *theirs;
        issue.agent -= 2;
        if (is_before(&issue, a)) {
            return false;
        }
    }
    if (MIN(theirs->strength, mine->strength) >=
        (same_cluster(theirs, mine) ? STRONG_IN_CLUSTER : STRONG)) {
        return true;
    }
    // The Programming Guide starts a compare-and-swap loop with a plain read.
    if ((theirs->access == READ && mine->access == COMPARE_AND_SWAP) ||
        (theirs->access == COMPARE_AND_SWAP && mine->access == READ)) {
        return true;
    }
    // An access that bypasses the L1 cache needs no fence after the flag, as in NVIDIA's samples.
    const bool uncached = mine->strength != WEAK || HAS(a->in, cg) || HAS(a->in, cv);
    return uncached && mine->access < ASYNC_COPY &&
           !unknown_lanes(a->warp, a->mask, OBSERVED, theirs);
}

static inline void check_pair(const Check* c, const Stamp* theirs) {
    const Accessor* a = c->by;
    if (!is_before(theirs, a)) {
        if (!may_overlap(theirs, a)) {
            report(c, theirs, NULL);
        }
    } else if (a->stamp.access >= WGMMA_READ && a->stamp.access != BULK_WRITE &&
               is_by_warp(theirs) && writes(theirs) &&
               MIN(theirs->strength, a->stamp.strength) == WEAK) {
        const View view = c->block ? PAST_SHARED_PROXY_FENCE : PAST_GLOBAL_PROXY_FENCE;
        if (unknown_lanes(a->warp, a->mask, view, theirs)) {
            report(c, theirs, "fence.proxy.async");
        }
    }
}

// ---------------------------------------------------------------------------------------------
// Cells

static void reserve_others(Arena* arena, Cell* cell, int count) {
    if (count > cell->capacity) {
        cell->capacity = MAX(count, 2 * cell->capacity);
        const uint32_t others = allocate(arena, cell->capacity * sizeof(Stamp));
        memcpy(in_arena(arena, others), in_arena(arena, cell->others), cell->count * sizeof(Stamp));
        cell->others = others;
    }
}

// A lane's new access stands for its earlier ones of the same kind.
__attribute__((always_inline)) static inline void remember(const Check* c, Cell* cell) {
    const Stamp* mine = &c->by->stamp;
    Stamp* others = in_arena(c->arena, cell->others);
    for (int i = cell->count - 1; i >= 0; i--) {
        Stamp* s = &others[i];
        if (s->agent != mine->agent || s->access != mine->access || s->strength != mine->strength) {
            continue;
        }
        if (s->time >= mine->time) {
            s->lanes |= mine->lanes;
            return;
        }
        s->lanes &= ~mine->lanes;
        if (!s->lanes || is_before(s, c->by)) {
            *s = *mine;
            return;
        }
    }
    cell->others_write |= writes(mine);
    if (!c->block && cell->count >= GLOBAL_STAMPS) {
        for (int i = 0; i < cell->count; i++) {
            if (writes(&others[i]) == writes(mine)) {
                memmove(&others[i], &others[i + 1], (--cell->count - i) * sizeof(Stamp));
                break;
            }
        }
    }
    reserve_others(c->arena, cell, cell->count + 1);
    ((Stamp*)in_arena(c->arena, cell->others))[cell->count++] = *mine;
}

// Unordered stores of one value are allowed. The first is the cell's writer, and the rest are among
// the others. A read must come after any one of them, and a new value after all of them.
static bool has_equal_store(const Check* c, const Cell* cell, bool before) {
    if (!is_plain_store(&cell->writer) || !cell->writer.time) {
        return false;
    }
    const Stamp* others = in_arena(c->arena, cell->others);
    bool found = is_before(&cell->writer, c->by) == before;
    for (int i = 0; cell->others_write && i < cell->count && !found; i++) {
        if (is_plain_store(&others[i])) {
            const uint32_t unknown = unknown_lanes(c->by->warp, c->by->mask, SEEN, &others[i]);
            found = before ? unknown != others[i].lanes : unknown != 0;
        }
    }
    return found;
}

static inline void check_cell(const Check* c, Cell* cell) {
    const Stamp* mine = &c->by->stamp;
    const bool is_write = writes(mine);
    if (c->by->same_value && is_plain_store(mine) && has_equal_store(c, cell, false)) {
        remember(c, cell);
        return;
    }
    if (cell->writer.time &&
        !(cell->others_write && mine->access == READ && has_equal_store(c, cell, true))) {
        check_pair(c, &cell->writer);
    }
    if (is_write || cell->others_write) {
        const Stamp* others = in_arena(c->arena, cell->others);
        for (const Stamp* s = others; s < others + cell->count; s++) {
            if (is_write || (writes(s) && !is_plain_store(s))) {
                check_pair(c, s);
            }
        }
    }
    if (is_write && mine->strength == WEAK) {
        cell->writer = *mine;
        cell->count = 0;
        cell->others_write = false;
    } else {
        remember(c, cell);
    }
}

static void copy_cell(Arena* arena, Cell* to, const Cell* from) {
    to->count = 0;
    if (from->count) {
        reserve_others(arena, to, from->count);
        memcpy(in_arena(arena, to->others), in_arena(arena, from->others),
               from->count * sizeof(Stamp));
    }
    to->writer = from->writer;
    to->count = from->count;
    to->others_write = from->others_write;
}

static void split_cell(Arena* arena, Cell* cell, int split) {
    const Cell* old = cell->split ? in_arena(arena, cell->parts) : cell;
    if (split > cell->part_capacity) {
        cell->parts = allocate(arena, sizeof(Cell) << split);
        cell->part_capacity = split;
    }
    Cell* parts = in_arena(arena, cell->parts);
    for (int i = (1 << split) - 1; i >= 0; i--) {
        const Cell* from = &old[i >> (split - cell->split)];
        if (from != &parts[i]) {
            copy_cell(arena, &parts[i], from);
        }
    }
    cell->split = split;
}

// The bytes lie within the cell.
static inline void check_bytes(const Check* c, Cell* cell, int bytes) {
    const int at = (int)(c->address % CELL_BYTES);
    const int split = CELL_SHIFT - __builtin_ctz(at | bytes | CELL_BYTES);
    if (split > cell->split) {
        split_cell(c->arena, cell, split);
    }
    const int shift = CELL_SHIFT - cell->split;
    Cell* parts = cell->split ? in_arena(c->arena, cell->parts) : cell;
    for (int i = at >> shift; i < (at + bytes) >> shift; i++) {
        check_cell(c, &parts[i]);
    }
    const Stamp* mine = &c->by->stamp;
    if (cell->split && bytes == CELL_BYTES && writes(mine) && mine->strength == WEAK &&
        !c->by->same_value) {
        copy_cell(c->arena, cell, parts);
        cell->split = 0;
    }
}

// ---------------------------------------------------------------------------------------------
// Shared memory

void races_begin_block(Block* block) {
    const size_t count = running.shared_end / CELL_BYTES + 1;
    if (!block->cells) {
        const uint32_t cells = allocate(&shared_arena, count * sizeof(Cell));
        block->cells = in_arena(&shared_arena, cells);
        return;
    }
    for (Cell* cell = block->cells; cell < block->cells + count; cell++) {
        cell->writer.time = cell->count = cell->split = cell->others_write = 0;
    }
}

void races_check_shared(const Accessor* a, Block* block, uint32_t at, int bytes) {
    const Check check = {a, &shared_arena, block, at};
    Cell* cell = &block->cells[at / CELL_BYTES];
    // The first case, that of ldmatrix, is apart for speed alone.
    if (bytes == CELL_BYTES && a->stamp.access == READ && !cell->split && !cell->others_write &&
        is_before(&cell->writer, a)) {
        remember(&check, cell);
    } else {
        check_bytes(&check, cell, bytes);
    }
}

void races_complete(Block* block, uint32_t at, int bytes, Stamp stamp) {
    Cell* cell = &block->cells[at / CELL_BYTES];
    const int shift = CELL_SHIFT - cell->split;
    Cell* parts = cell->split ? in_arena(&shared_arena, cell->parts) : cell;
    for (uint32_t i = at % CELL_BYTES >> shift; i < (at % CELL_BYTES + bytes) >> shift; i++) {
        parts[i].writer = stamp;
    }
}

// ---------------------------------------------------------------------------------------------
// Global memory

void races_forget_global(void) {
    while (used_bucket_count > 0) {
        buckets[used_buckets[--used_bucket_count]] = NULL;
    }
    global_arena.used = 0;
    last_page_number = 0;
}

void races_begin_launch(void) {
    races_forget_global();
    shared_arena.used = 0;
    early_reads = EARLY_READS;
    running.has_early_flag = false;
}

static Page* find_page(uint64_t number, bool create) {
    const int bucket = (int)((number * 0x9e3779b97f4a7c15 >> 40) % PAGE_BUCKETS);
    Page* page = buckets[bucket];
    while (page && page->number != number) {
        page = page->next;
    }
    if (!page && create) {
        if (global_arena.used > GLOBAL_ARENA_BYTES) {
            races_forget_global();
        }
        const uint32_t index = allocate(&global_arena, sizeof(Page));
        page = in_arena(&global_arena, index);
        page->number = number;
        page->next = buckets[bucket];
        if (!page->next) {
            used_buckets[used_bucket_count++] = bucket;
        }
        buckets[bucket] = page;
    }
    return page;
}

static inline void check_global(const Accessor* a, bool is_write, uint64_t address, int bytes) {
    const bool always = is_write || early_reads > 0;
    const uint64_t number = address / PAGE_BYTES;
    if (number != last_page_number || (always && !last_page)) {
        last_page = find_page(number, always);
        last_page_number = number;
    }
    if (last_page && (always || last_page->written)) {
        early_reads -= !is_write && early_reads > 0;
        last_page->written |= is_write;
        const Check check = {a, &global_arena, NULL, address};
        check_bytes(&check, &last_page->cells[address % PAGE_BYTES / CELL_BYTES], bytes);
    }
}

void races_check_global(const Accessor* a, uint64_t address, int bytes) {
    check_global(a, writes(&a->stamp), address, bytes);
}

// ---------------------------------------------------------------------------------------------

void races_check_lanes(WarpState* w, const Instruction* in, uint32_t mask, int bytes, Access access,
                       const Place places[32]) {
    Accessor a = accessor(w, in, 0, access);
    a.stamp.time = access == ASYNC_COPY ? IN_FLIGHT : a.stamp.time;
    const bool is_write = writes(&a.stamp);
    FOR_LANES(lane, mask) {
        const Place* place = &places[lane];
        a.mask = a.stamp.lanes = 1U << lane;
        if (place->block) {
            races_check_shared(&a, place->block, (uint32_t)place->address, bytes);
        } else if (place->address) {
            check_global(&a, is_write, place->address, bytes);
        }
    }
}
