// Bulk copies and reductions, with or without a tensor map (TMA), and st.async.
//
// An instruction becomes a list of chunks of 16 bytes, which are checked when it is issued. A copy
// to shared memory completes when the scheduler chooses, and then counts its bytes on an mbarrier.
// One to global memory is done at the wait that covers it; a wait with .read does not do it.
#include <inttypes.h>

#include "../tensormap.h"
#include "running.h"

enum { CHUNK = 16, MAX_UNFINISHED = 32, SLOW_REDUCTION_ROUNDS = 256 };

// A thread's bulk stores have three agents, for the three points that a store passes.
enum { ISSUED, SOURCE_READ, WRITTEN, STORE_AGENTS };

typedef struct {
    uint64_t global;
    uint32_t shared;
    uint32_t bytes;  // that lie within the tensor
    char data[CHUNK];
} Chunk;

typedef struct Transfer {
    WarpState* warp;
    const Instruction* in;
    uint32_t lane;
    const Type* type;    // of the elements
    Mbarrier* mbarrier;  // of a copy to shared memory
    uint32_t number;     // of a copy to global memory, among its thread's
    int chunk_bytes, count;
    Chunk chunks[];
} Transfer;

static size_t transfer_bytes(int chunks) {
    return sizeof(Transfer) + chunks * sizeof(Chunk);
}

static Transfer* new_transfer(WarpState* w, const Instruction* in, uint32_t lane, int chunks) {
    Transfer* t = zeroed(transfer_bytes(chunks));
    *t = (Transfer){w, in, lane, in->type[0], .chunk_bytes = CHUNK, .count = chunks};
    return t;
}

static bool is_reduction(const Instruction* in) {
    return HAS(in, reduce) || HAS(in, red);
}

static Accessor async_accessor(const Transfer* t, Access access, uint32_t agent, uint32_t time) {
    Accessor a = accessor(t->warp, t->in, 1U << t->lane, access);
    a.stamp.agent = agent;
    a.stamp.time = time;
    a.stamp.lanes = ALL_LANES;
    a.stamp.strength = access == BULK_REDUCTION ? STRONG : WEAK;
    return a;
}

// ---------------------------------------------------------------------------------------------
// The chunks of a copy

static Transfer* plain_chunks(WarpState* w, const Instruction* in, uint32_t lane, uint64_t global,
                              uint32_t shared) {
    const uint32_t bytes = lane_value(&w->warp, in, 2, lane);
    if (bytes % CHUNK || bytes > running.shared_end) {
        kernel_fault(&w->warp, in, lane,
                     "a bulk copy of %u bytes: it must be a multiple of 16, and fit shared memory",
                     bytes);
    }
    Transfer* t = new_transfer(w, in, lane, (int)(bytes / CHUNK));
    for (int i = 0; i < t->count; i++) {
        t->chunks[i] = (Chunk){global + (uint64_t)i * CHUNK, shared + i * CHUNK, CHUNK};
    }
    return t;
}

static TensorMap read_map(WarpState* w, const Instruction* in, uint32_t lane, int operand) {
    const uint64_t address = lane_address(&w->warp, in, operand, lane);
    if (address % 64 || address - SHARED_WINDOW < 2ULL << 48) {
        kernel_fault(&w->warp, in, lane,
                     "a tensor map must be aligned to 64 bytes, and be a __grid_constant__ "
                     "parameter or in constant or global memory");
    }
    TensorMap map;
    memcpy(&map, locate(w, in, lane, address, false, 128, 64, READ).bytes, sizeof map);
    if (map.magic != TENSOR_MAP_MAGIC) {
        kernel_fault(&w->warp, in, lane, "this is not a tensor map from cuTensorMapEncodeTiled");
    }
    if (map.rank != in->operand[operand + 1].count) {
        kernel_fault(&w->warp, in, lane, "%d coordinates for a tensor map of rank %d",
                     in->operand[operand + 1].count, map.rank);
    }
    if (map.interleave || (map.swizzle && map.box[0] * map.strides[0] != map.swizzle)) {
        kernel_fault(&w->warp, in, lane,
                     "an interleaved tensor map, or a box narrower than its swizzle, is not "
                     "simulated");
    }
    return map;
}

// The box lies densely in shared memory, with dimension 0 innermost, and is then swizzled.
static Transfer* tensor_chunks(WarpState* w, const Instruction* in, uint32_t lane, int operand,
                               const TensorMap* map, uint32_t shared) {
    static const char* const types[] = {"u8",  "u16", "u32",  "s32", "u64",  "s64", "f16",
                                        "f32", "f64", "bf16", "f32", "tf32", "tf32"};
    const int64_t size = (int64_t)map->strides[0];
    int64_t corner[5] = {0};
    int counts[5];
    int rows = 1;
    for (int d = 0; d < map->rank; d++) {
        corner[d] = (int32_t)element(&w->warp, &in->operand[operand + 1], d)[lane];
        counts[d] = (map->box[d] + map->element_strides[d] - 1) / map->element_strides[d];
        rows *= d > 0 ? counts[d] : 1;
        if (corner[d] < 0 && in->spaces[0] == 'g') {
            kernel_fault(&w->warp, in, lane,
                         "a tensor store cannot start at a negative coordinate");
        }
    }
    if (shared % 128 || corner[0] * size % CHUNK) {
        kernel_fault(&w->warp, in, lane,
                     "misaligned: a box starts at a multiple of 128 bytes in shared memory and of "
                     "16 in its row, not at %u and %" PRId64,
                     shared, corner[0] * size);
    }
    const int row_chunks = (int)(map->box[0] * size / CHUNK);
    Transfer* t = new_transfer(w, in, lane, rows * row_chunks);
    t->type = type_named(types[map->type]);
    for (int row = 0; row < rows; row++) {
        uint64_t start = map->address;
        bool inside = true;
        for (int d = 1, rest = row; d < map->rank; rest /= counts[d++]) {
            const int64_t at = corner[d] + (int64_t)(rest % counts[d]) * map->element_strides[d];
            inside &= (uint64_t)at < map->sizes[d];
            start += at * map->strides[d];
        }
        for (int i = 0; i < row_chunks; i++) {
            const int64_t offset = corner[0] * size + (int64_t)i * CHUNK;
            const int64_t left = (int64_t)map->sizes[0] * size - offset;
            const int n = row * row_chunks + i;
            t->chunks[n] = (Chunk){start + offset, swizzled(shared + n * CHUNK, map->swizzle, 0),
                                   inside && offset >= 0 ? MAX(MIN(left, CHUNK), 0) : 0};
        }
    }
    return t;
}

static char* global_bytes(const Transfer* t, const Chunk* c, Access access) {
    if (c->global % CHUNK || !memory_find(c->global, c->bytes)) {
        kernel_fault(&t->warp->warp, t->in, t->lane, "%s: a %s of %u bytes %s",
                     c->global % CHUNK ? "misaligned" : "out of bounds", access_names[access],
                     c->bytes, memory_describe(c->global));
    }
    return memory_at(c->global, c->bytes);
}

// Checks the whole range, and leaves the chunks with addresses within its block.
static Block* locate_chunks(Transfer* t, uint32_t shared, Access access) {
    const Place place = locate(t->warp, t->in, t->lane, shared, true, t->count * t->chunk_bytes,
                               t->chunk_bytes, access);
    for (int i = 0; i < t->count; i++) {
        t->chunks[i].shared %= 1U << RANK_SHIFT;
        if (t->chunks[i].shared + t->chunk_bytes > running.shared_end) {  // after the swizzle
            locate(t->warp, t->in, t->lane, t->chunks[i].shared, true, CHUNK, CHUNK, access);
        }
    }
    return place.block;
}

// ---------------------------------------------------------------------------------------------
// To shared memory

static Access access_to_shared(const Instruction* in) {
    return is_reduction(in) ? BULK_REDUCTION : HAS(in, bulk) ? BULK_WRITE : ASYNC_STORE;
}

static void complete_load(void* data) {
    Transfer* t = data;
    Mbarrier* m = t->mbarrier;
    const Stamp stamp = async_accessor(t, access_to_shared(t->in), m->agent, m->time).stamp;
    for (const Chunk* c = t->chunks; c < t->chunks + t->count; c++) {
        char* to = m->block->shared + c->shared;
        if (is_reduction(t->in)) {
            combine_bytes(t->in, t->type, to, c->data, t->chunk_bytes);
        } else {
            memcpy(to, c->data, t->chunk_bytes);
            races_complete(m->block, c->shared, t->chunk_bytes, stamp);
        }
    }
    m->unobserved = t->in;
    m->unobserved_phase = m->phase;
    mbarrier_update(t->warp, t->in, t->lane, m, 0, -t->count * t->chunk_bytes);
    free(t);
}

static void start_load(Transfer* t, uint32_t shared, Mbarrier* m, const Block* source) {
    const Access access = access_to_shared(t->in);
    if (locate_chunks(t, shared, access) != m->block) {
        kernel_fault(&t->warp->warp, t->in, t->lane,
                     "the mbarrier is not in the block that the copy writes to");
    }
    if (HAS(t->in, bulk)) {
        mbarrier_check_fenced(t->warp, t->in, t->lane, m);
    }
    const Accessor a =
        async_accessor(t, access, m->agent, is_reduction(t->in) ? m->time : IN_FLIGHT);
    for (const Chunk* c = t->chunks; c < t->chunks + t->count; c++) {
        races_check_shared(&a, m->block, c->shared, t->chunk_bytes);
    }
    t->mbarrier = m;
    defer((Deferred){complete_load, t, t->warp, t->in, m->block, source});
}

static void read_global(Transfer* t, const Mbarrier* m, const TensorMap* map) {
    const Accessor a = async_accessor(t, BULK_READ, m->agent, m->time);
    const bool to_tf32 = map && map->type >= TENSOR_TF32;
    for (Chunk* c = t->chunks; c < t->chunks + t->count; c++) {
        for (int i = 0; map && map->nan_fill && i < CHUNK; i += 2) {
            *(uint16_t*)(c->data + i) = 0x7ff7;  // NaN in every float type
        }
        if (c->bytes) {
            memcpy(c->data, global_bytes(t, c, BULK_READ), c->bytes);
            races_check_global(&a, c->global, (int)c->bytes);
        }
        for (uint32_t* x = (uint32_t*)c->data; to_tf32 && (char*)x < c->data + c->bytes; x++) {
            *x = (*x >> 23 & 0xff) == 0xff ? *x : (*x + 0xfff + (*x >> 13 & 1)) & ~0x1fffU;
        }
    }
}

static void load_from_global(WarpState* w, Instruction* in, uint32_t lane) {
    const Warp* warp = &w->warp;
    const uint32_t shared = (uint32_t)lane_address(warp, in, 0, lane);
    const uint32_t mbarrier = (uint32_t)lane_address(warp, in, 3, lane);
    const TensorMap map = HAS(in, tensor) ? read_map(w, in, lane, 1) : (TensorMap){0};
    const uint32_t ranks = HAS(in, multicast) ? lane_value(warp, in, 4, lane) & 0xffff : 1;
    if (!ranks || ranks >> running.cluster_size) {
        kernel_fault(warp, in, lane, "the multicast mask %#x does not fit a cluster of %d blocks",
                     ranks, running.cluster_size);
    }
    FOR_LANES(rank, ranks) {
        const uint32_t keep = HAS(in, multicast) ? (1U << RANK_SHIFT) - 1 : ~0U;
        const uint32_t rank_bits = ((rank + 1) << RANK_SHIFT) & ~keep;
        const uint32_t to = (shared & keep) | rank_bits;
        Transfer* t = HAS(in, tensor)
                          ? tensor_chunks(w, in, lane, 1, &map, to)
                          : plain_chunks(w, in, lane, lane_address(warp, in, 1, lane), to);
        Mbarrier* m = mbarrier_at(w, in, lane, (mbarrier & keep) | rank_bits, true);
        read_global(t, m, HAS(in, tensor) ? &map : NULL);
        in->counts.bytes += (int64_t)t->count * CHUNK;
        in->counts.sectors += (t->count + 1) / 2;
        running.kernel->bytes_moved += (int64_t)t->count * CHUNK;
        start_load(t, to, m, NULL);
    }
}

static void copy_between_blocks(WarpState* w, const Instruction* in, uint32_t lane) {
    const uint32_t to = (uint32_t)lane_address(&w->warp, in, 0, lane);
    Mbarrier* m = mbarrier_at(w, in, lane, lane_address(&w->warp, in, 3, lane), true);
    Transfer* t = plain_chunks(w, in, lane, 0, to);
    const Place from = locate(w, in, lane, lane_address(&w->warp, in, 1, lane), true,
                              t->count * CHUNK, CHUNK, BULK_READ);
    const Accessor a = async_accessor(t, BULK_READ, m->agent, m->time);
    for (int i = 0; i < t->count; i++) {
        races_check_shared(&a, from.block, (uint32_t)from.address + i * CHUNK, CHUNK);
        memcpy(t->chunks[i].data, from.bytes + i * CHUNK, CHUNK);
    }
    start_load(t, to, m, from.block);
}

static void store_async(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    const int bytes = type_bytes(in->type[0]);
    FOR_LANES(lane, mask) {
        Transfer* t = new_transfer(w, in, lane, 1);
        const uint32_t to = (uint32_t)lane_address(warp, in, 0, lane);
        t->chunk_bytes = bytes * in->operand[1].count;
        t->chunks[0].shared = to;
        for (int i = 0; i < in->operand[1].count; i++) {
            memcpy(t->chunks[0].data + i * bytes, &element(warp, &in->operand[1], i)[lane], bytes);
        }
        start_load(t, to, mbarrier_at(w, in, lane, lane_address(warp, in, 2, lane), true), NULL);
    }
}

// ---------------------------------------------------------------------------------------------
// To global memory

static void write_global(BulkStores* stores, int index) {
    Transfer* t = stores->transfers[index];
    for (const Chunk* c = t->chunks; c < t->chunks + t->count; c++) {
        if (c->bytes && is_reduction(t->in)) {
            combine_bytes(t->in, t->type, memory_at(c->global, c->bytes), c->data, (int)c->bytes);
        } else if (c->bytes) {
            memcpy(memory_at(c->global, c->bytes), c->data, c->bytes);
        }
    }
    free(t);
    memmove(&stores->transfers[index], &stores->transfers[index + 1],
            (--stores->count - index) * sizeof(Transfer*));
    running.progress++;
}

// Nothing orders a thread's stores among themselves, so odd seeds do the last one first.
static void write_up_to(BulkStores* stores, uint32_t lane, uint32_t number) {
    for (int left = stores->count, i = 0; left > 0; left--) {
        const int index = sim.seed % 2 ? left - 1 : i;
        const Transfer* t = stores->transfers[index];
        if (t->lane == lane && t->number <= number) {  // NOLINT(clang-analyzer-unix.Malloc)
            write_global(stores, index);
        } else {
            i++;
        }
    }
}

static void store_to_global(WarpState* w, Instruction* in, uint32_t lane) {
    const uint32_t shared = (uint32_t)lane_address(&w->warp, in, HAS(in, tensor) ? 2 : 1, lane);
    const TensorMap map = HAS(in, tensor) ? read_map(w, in, lane, 0) : (TensorMap){0};
    Transfer* t = HAS(in, tensor)
                      ? tensor_chunks(w, in, lane, 0, &map, shared)
                      : plain_chunks(w, in, lane, lane_address(&w->warp, in, 0, lane), shared);
    Block* block = locate_chunks(t, shared, BULK_READ);
    struct BulkThread* thread = &w->bulk.threads[lane];
    thread->agent = thread->agent ? thread->agent : new_agents(block->cluster, STORE_AGENTS);
    thread->last = in;
    t->number = ++thread->issued;

    const Access access = is_reduction(in) ? BULK_REDUCTION : BULK_WRITE;
    const Accessor reader = async_accessor(t, BULK_READ, thread->agent + SOURCE_READ, t->number);
    const Accessor writer = async_accessor(t, access, thread->agent + WRITTEN, t->number);
    for (Chunk* c = t->chunks; c < t->chunks + t->count; c++) {
        if (c->bytes) {
            races_check_shared(&reader, block, c->shared, (int)c->bytes);
            memcpy(c->data, block->shared + c->shared, CHUNK);
            global_bytes(t, c, access);
            races_check_global(&writer, c->global, (int)c->bytes);
        }
    }
    in->counts.bytes += (int64_t)t->count * CHUNK;
    in->counts.sectors += (t->count + 1) / 2;
    running.kernel->bytes_moved += (int64_t)t->count * CHUNK;
    clock_add(clock_of(w, 1U << lane), SEEN, thread->agent + ISSUED, ALL_LANES, t->number);
    *APPEND(w->bulk.transfers, w->bulk.count) = t;
    if (w->bulk.count > MAX_UNFINISHED) {
        write_global(&w->bulk, 0);
    }
    // Another block's reduction may come first. Under some seeds, even one that starts much later.
    w->paused |= is_reduction(in);
    if (is_reduction(in) && sim.seed % 4 == 3 && mix(mix(sim.seed, w->agent), thread->issued) % 2) {
        w->sleep = SLOW_REDUCTION_ROUNDS;
    }
}

static void commit_group(Warp* w, Instruction* in, uint32_t mask) {
    (void)in;
    FOR_LANES(lane, mask) {
        struct BulkThread* thread = &state_of(w)->bulk.threads[lane];
        *APPEND(thread->group_ends, thread->groups) = thread->issued;
    }
}

static void wait_group(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    FOR_LANES(lane, mask) {
        struct BulkThread* thread = &w->bulk.threads[lane];
        const int groups = thread->groups - (int)lane_value(warp, in, 0, lane);
        if (groups <= 0 || !thread->agent) {
            continue;
        }
        const uint32_t number = thread->group_ends[groups - 1];
        thread->read = MAX(thread->read, number);
        Clock* clock = clock_of(w, 1U << lane);
        clock_add(clock, SEEN, thread->agent + SOURCE_READ, ALL_LANES, number);
        if (!HAS(in, read)) {
            clock_add(clock, SEEN, thread->agent + WRITTEN, ALL_LANES, number);
            write_up_to(&w->bulk, lane, number);
        }
    }
}

void bulk_begin(WarpState* w) {
    w->sleep = 0;
    for (int lane = 0; running.kernel->has_bulk_copies && lane < 32; lane++) {
        struct BulkThread* thread = &w->bulk.threads[lane];
        *thread = (struct BulkThread){.group_ends = thread->group_ends};
    }
}

void bulk_end(WarpState* w) {
    for (uint32_t lane = 0; running.kernel->has_bulk_copies && lane < 32; lane++) {
        const struct BulkThread* thread = &w->bulk.threads[lane];
        if (thread->read < thread->issued) {
            kernel_fault(&w->warp, thread->last, lane,
                         "the block exits while a bulk copy may still use its shared memory: no "
                         "cp.async.bulk.wait_group covers this one");
        }
        write_up_to(&w->bulk, lane, thread->issued);
    }
}

// ---------------------------------------------------------------------------------------------

static bool same_operands(const Warp* w, const Instruction* in, uint32_t lane, uint32_t other) {
    bool same = true;
    for (const Operand* o = in->operand; o < in->operand + in->operands; o++) {
        for (int i = 0; i < o->count; i++) {
            same &= element(w, o, i)[lane] == element(w, o, i)[other];
        }
    }
    return same;
}

// In CUTLASS all lanes of a warp issue the same store. The first lane's stands for them all.
static void bulk_copy(Warp* w, Instruction* in, uint32_t mask) {
    const uint32_t first = __builtin_ctz(mask);
    FOR_LANES(lane, mask) {
        if (in->spaces[0] == 'g') {
            if (lane == first || is_reduction(in) || !same_operands(w, in, lane, first)) {
                store_to_global(state_of(w), in, lane);
            }
        } else if (in->spaces[1] == 'g') {
            load_from_global(state_of(w), in, lane);
        } else {
            copy_between_blocks(state_of(w), in, lane);
        }
    }
}

#define TILED "tensor 1d 2d 3d 4d 5d tile "
#define OPERATIONS "add min max inc dec and or xor noftz "
#define COMPLETE_TX "mbarrier::complete_tx::bytes "

const Opcode bulk_opcodes[] = {
    {"cp", NULL, commit_group, CONTROL, "async bulk commit_group"},
    {"cp", NULL, wait_group, CONTROL, "async bulk wait_group read"},
    {"cp", NULL, no_effect, CONTROL, TILED "async bulk prefetch L2 global L2::cache_hint"},
    {"cp", NULL, bulk_copy, MEMORY,
     TILED OPERATIONS COMPLETE_TX "reduce async bulk global shared shared::cta shared::cluster "
                                  "bulk_group multicast::cluster L2::cache_hint"},
    {"st red", "busf", store_async, MEMORY,
     OPERATIONS COMPLETE_TX "async weak relaxed cluster shared::cluster v2 v4"},
    {NULL},
};
