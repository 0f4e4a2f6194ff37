// The state of a running launch: its resident clusters, their blocks, and their warps.
//
//   schedule.c  which blocks are resident, and what runs next    order.c     fences and flags
//   execute.c   a warp's lanes and branches                      races.c     unordered accesses
//   barriers.c  named and cluster barriers, setmaxnreg           mbarrier.c  mbarrier objects
//   access.c    loads, stores and atomics                        copy.c      cp.async
//   tensor.c    ldmatrix, stmatrix and mma                       bulk.c      bulk copies (TMA)
//   wgmma.c     the warpgroup's matrix product                   clocks.c    vector clocks
//   running.c   this state, and what all the others need of it
#pragma once

#include "clocks.h"
#include "ptx.h"

enum { NAMED_BARRIERS = 16, MAX_CLUSTER = 16, WGMMA_GROUPS = 16 };

// In a shared::cluster address, the bits from here up are 0 for the thread's own block, and
// otherwise the block's rank plus 1.
enum { RANK_SHIFT = 24 };

typedef struct Block Block;
typedef struct Cluster Cluster;
typedef struct Cell Cell;

typedef enum {
    READ,
    WRITE,
    ATOMIC,
    COMPARE_AND_SWAP,
    ASYNC_COPY,
    ASYNC_STORE,
    WGMMA_READ,  // this one and the rest go through the async proxy
    BULK_READ,
    BULK_WRITE,
    BULK_REDUCTION,
} Access;

typedef struct {
    char* bytes;       // the simulator's copy
    Block* block;      // if they are in shared memory
    uint64_t address;  // in that block's shared memory or in global memory; 0 for other spaces
} Place;

// The record of an access.
typedef struct {
    uint32_t agent, time, lanes;  // a time of 0 is never
    uint32_t pc : 24, access : 6, strength : 2;
} Stamp;

typedef struct {
    uint32_t arrived, waiting;  // masks of warps
    uint32_t arrivals;          // a warp may arrive more than once
    uint32_t threads;           // that it waits for; 0 is all that have not exited
    int voters, ayes;
    Clock clock;
    uint32_t earlier;              // the warps that completed it last time
    uint32_t times[2][MAX_WARPS];  // of each warp's arrival, this time and last time
} NamedBarrier;

typedef struct {
    Block* block;
    uint32_t at;  // in shared memory
    int expected, pending, bytes;
    uint32_t phase;
    uint32_t agent, time;  // of the copies that complete in this phase
    Stamp init;
    Clock arrivals, completed;
    const Instruction* unobserved;  // a copy that no wait has seen complete
    uint32_t unobserved_phase;
} Mbarrier;

// The cp.async copies of a warp.
typedef struct {
    struct AsyncCopy* copies;
    int count;
    int groups[32];            // that each lane has committed
    uint32_t agent, arrivals;  // of the copies that cp.async.mbarrier.arrive tracks
} AsyncCopies;

// The bulk stores and reductions of a warp.
typedef struct {
    struct Transfer** transfers;
    int count;
    struct BulkThread {
        uint32_t agent;  // the first of three, or 0
        uint32_t issued, read;
        uint32_t* group_ends;  // the value of `issued` at each commit
        int groups;
        const Instruction* last;
    } threads[32];
} BulkStores;

// The wgmma operations of a warp, which are numbered from 1.
typedef struct {
    uint32_t reached, issued, completed, groups, fences;
    uint32_t group_ends[WGMMA_GROUPS];  // the value of `issued` at the latest commits
    bool after_fence;                   // there has been no commit since the last wgmma.fence
    struct RegisterUse* uses;
} Products;

typedef struct {
    uint32_t agent;
    Clock commits[WGMMA_GROUPS];
} Warpgroup;

// A Warp, as the handlers get it, is the first member of this.
typedef struct {
    Warp warp;
    Block* block;
    int index, register_capacity;
    char* local;

    uint32_t live, active;
    uint32_t stalled, yielded;  // lanes that wait for company, and lanes that spin
    int pc;                     // of the active lanes
    int pcs[32];                // of the others
    bool blocked;               // at a named barrier
    bool paused;                // its turn is over
    int sleep;                  // the rounds in which it has no turn
    bool has_polled;            // since its last backward branch
    const Instruction* waits_at;
    const char* waits_for;
    const Mbarrier* awaited;

    uint32_t agent, time;
    Clock known;          // to all its lanes
    Clock known_to_some;  // to the `informed` lanes, until the warp next synchronizes
    uint32_t informed;

    uint32_t cluster_phase;  // that it has arrived in, plus 1; 0 once it has waited
    int register_limit;      // of setmaxnreg
    AsyncCopies async;
    BulkStores bulk;
    Products products;
} WarpState;

struct Block {
    Cluster* cluster;
    int rank;
    uint32_t index[3];
    char* shared;  // from address 0, though nothing lies below SHARED_BASE
    Cell* cells;   // what races.c knows about it
    WarpState warps[MAX_WARPS];
    uint32_t live_warps;
    Clock exited;  // what its warps did before they exited
    NamedBarrier barriers[NAMED_BARRIERS];
    Mbarrier** mbarriers;
    int mbarrier_count;
    Warpgroup warpgroups[MAX_WARPS / 4];
    int free_registers;
};

struct Cluster {
    Block* blocks[MAX_CLUSTER];
    int live_warps;
    uint32_t first_agent, agents;
    int arrived;  // warps, at its barrier
    uint32_t phase;
    Clock arrivals, completed;
};

typedef struct {
    const Launch* launch;
    Kernel* kernel;
    int warps, cluster_size;  // in a block, and in blocks
    uint32_t shared_end;
    uint64_t progress;    // counts the events that could end a wait
    uint64_t polls;       // counts the times that a warp found it had to wait
    uint64_t wgmmas;      // counts those of this launch, once for each warp
    uint64_t cycles;      // what %clock reads
    bool has_early_flag;  // a warp has released a global flag before its own bulk stores were done
} Running;

extern Running running;

typedef struct {
    uint32_t shape[3], grid[3];          // of a cluster in blocks, and of the grid in clusters
    uint64_t clusters, chosen, started;  // --edges chooses some of them
    int resident, limit;
    uint64_t round, random;
    bool preempted;  // a warp had more to do when its turn in this round ended
    uint64_t grid_workspace;
} Schedule;

extern Schedule schedule;

static inline WarpState* state_of(const Warp* w) {
    return (WarpState*)w;
}

static inline uint32_t lane_value(const Warp* w, const Instruction* in, int operand,
                                  uint32_t lane) {
    return (uint32_t)lanes(w, in, operand)[lane];
}

static inline uint64_t lane_address(const Warp* w, const Instruction* in, int operand,
                                    uint32_t lane) {
    return lanes(w, in, operand)[lane] + in->operand[operand].offset;
}

// The XOR pattern of tensor maps and wgmma descriptors, whose rows are `span` bytes wide.
static inline uint32_t swizzled(uint32_t at, uint32_t span, uint32_t first_row) {
    return span ? at ^ (((at >> 7) - first_row) & (span / 16 - 1)) << 4 : at;
}

// ---------------------------------------------------------------------------------------------
// running.c

// Asynchronous work. The scheduler calls `complete` at a time that the seed chooses.
typedef struct {
    void (*complete)(void* data);
    void* data;
    WarpState* warp;
    const Instruction* in;
    const Block *to, *from;  // that must not exit before then, or NULL
    uint64_t round;
} Deferred;

extern Deferred* deferred;
extern int deferred_count;

void defer(Deferred work);
void complete_one(int i);
void complete_deferred(const WarpState* w, void (*complete)(void* data));  // all such, now

bool is_crowded(void);
void find_block(uint32_t index[3], uint64_t serial, uint32_t rank);
uint32_t new_agents(Cluster* cluster, int count);
const char* describe_agent(const WarpState* from, uint32_t agent, uint32_t lanes);
uint64_t in_seeded_order(uint64_t i, uint64_t count);

void park(WarpState* w, uint32_t mask, int pc);
void yield(WarpState* w);
void note_poll(WarpState* w, const Instruction* in, const char* waits_for);  // the loop will yield
void retry_later(WarpState* w, Instruction* in, const char* waits_for);

// execute.c
void take_turn(WarpState* w, int instructions);
Handler read_clock;

// barriers.c
Handler synchronize_warp;
void barriers_begin(Block* block);
void barriers_warp_exited(WarpState* w);
void describe_barrier(char* text, size_t size, const WarpState* w);

// ---------------------------------------------------------------------------------------------
// order.c. A relaxed release or acquire counts only together with a fence.

Handler memory_fence;
Clock* clock_of(WarpState* w, uint32_t mask);  // for adding to what these lanes know
void order_release(WarpState* w, uint32_t mask, Clock* into, bool relaxed);
void order_acquire(WarpState* w, uint32_t mask, const Clock* from, bool relaxed);
void order_lanes(WarpState* w, uint32_t mask);

// A strong access reads or writes the flag whose bytes the simulator keeps at `where`.
void flag_read(WarpState* w, const Instruction* in, uint32_t mask, const char* where);
void flag_write(WarpState* w, const Instruction* in, uint32_t mask, const char* where, bool global);
void flags_clear(void);

// Those of a stamp's lanes that the lanes `mask` of this warp do not have in a view.
static inline uint32_t unknown_lanes(const WarpState* w, uint32_t mask, View view, const Stamp* s) {
    uint32_t unknown = clock_unknown(&w->known, view, s->agent, s->lanes, s->time);
    if (unknown && view == SEEN && s->agent == w->agent && s->time != IN_FLIGHT) {
        unknown &= ~mask;
    }
    if (unknown && mask & w->informed) {
        unknown = clock_unknown(&w->known_to_some, view, s->agent, unknown, s->time);
    }
    return unknown;
}

// ---------------------------------------------------------------------------------------------
// races.c

typedef struct {
    WarpState* warp;
    const Instruction* in;
    uint32_t mask;    // the lanes that make the access
    Stamp stamp;      // what it leaves behind
    bool same_value;  // it is a store that changes nothing
} Accessor;

static inline Accessor accessor(WarpState* w, const Instruction* in, uint32_t mask, Access access) {
    const Stamp stamp = {w->agent, w->time, mask, in - running.kernel->code, access, in->strength};
    return (Accessor){w, in, mask, stamp, false};
}

extern const char* const access_names[];

// A fault, or with --allow-races one warning for each pair of source lines.
void races_report(const WarpState* w, const Instruction* in, uint32_t lane, const Stamp* theirs,
                  const char* text);

void races_begin_launch(void);
void races_forget_global(void);
void races_begin_block(Block* block);
void races_check_shared(const Accessor* a, Block* block, uint32_t at, int bytes);
void races_check_global(const Accessor* a, uint64_t address, int bytes);
void races_check_lanes(WarpState* w, const Instruction* in, uint32_t mask, int bytes, Access access,
                       const Place places[32]);
void races_complete(Block* block, uint32_t at, int bytes, Stamp stamp);  // a write in flight

// ---------------------------------------------------------------------------------------------
// access.c

// These check bounds and alignment. check_place looks for races.
Place locate(WarpState* w, const Instruction* in, uint32_t lane, uint64_t address, bool shared,
             int bytes, int alignment, Access access);
void locate_lanes(WarpState* w, Instruction* in, uint32_t mask, int operand, bool shared, int bytes,
                  Access access, Place places[32]);
void store_lane(Accessor* a, uint32_t lane, const Place* place, const void* data, int bytes);
void combine_bytes(const Instruction* in, const Type* type, char* to, const char* from, int bytes);

static inline void check_place(const Accessor* a, const Place* place, int bytes) {
    if (place->block) {
        races_check_shared(a, place->block, (uint32_t)place->address, bytes);
    } else if (place->address) {
        races_check_global(a, place->address, bytes);
    }
}

// mbarrier.c
Mbarrier* mbarrier_at(WarpState* w, const Instruction* in, uint32_t lane, uint64_t address,
                      bool shared);
void mbarrier_check_fenced(WarpState* w, const Instruction* in, uint32_t lane, const Mbarrier* m);
void mbarrier_update(WarpState* w, const Instruction* in, uint32_t lane, Mbarrier* m, int arrivals,
                     int bytes);
void mbarriers_begin(Block* block);

// copy.c, bulk.c and wgmma.c
void copies_begin(WarpState* w);
void copies_end(WarpState* w);
void bulk_begin(WarpState* w);
void bulk_end(WarpState* w);
void wgmma_analyse(Kernel* kernel);
void wgmma_begin(WarpState* w);
void wgmma_check_registers(WarpState* w, const Instruction* in, uint32_t mask);
