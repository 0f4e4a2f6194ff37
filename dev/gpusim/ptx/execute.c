// Runs a launch: one block at a time, and in a block one warp at a time, each until it blocks or
// its turn is over. The seed sets the order of both.
//
// When a warp's lanes diverge, those furthest behind in the code go first, so that they meet again
// where their paths join. Lanes at an instruction that needs company stall until it arrives.
#include <stdarg.h>
#include <stdio.h>

#include "ptx.h"

enum { TURN = 1 << 14, BARRIERS = 16 };  // a turn is in instructions

typedef struct {
    uint32_t arrived, waiting;  // masks of warps
    uint32_t threads;           // that it waits for; 0 is all that have not exited
    int voters, ayes;
} Barrier;

Block block;
static Warp warps[MAX_WARPS];
static uint32_t live_warps;
static Barrier barriers[BARRIERS];

const char* place_in_source(const Instruction* in) {
    static char texts[2][512];
    static int turn;
    char* text = texts[turn ^= 1];
    const int length = snprintf(text, 300, in->file ? "%s:%d" : "(no line: use nvcc -lineinfo)",
                                in->file, in->line);
    snprintf(text + MIN(length, 299), 200, " `%.*s`", (int)strcspn(in->text, ";\n"), in->text);
    for (char* tab; (tab = strchr(text, '\t'));) {
        memmove(tab, tab + 1, strlen(tab));
    }
    return text;
}

void kernel_fault(const Warp* w, const Instruction* in, uint32_t lane, const char* format, ...) {
    char message[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fault("%s\n  in %s, at %s\n  by thread (%d, %d, %d) of block (%u, %u, %u)", message,
          block.launch->kernel->name, place_in_source(in), (int)w->registers[TID][lane],
          (int)w->registers[TID + 1][lane], (int)w->registers[TID + 2][lane], block.index[0],
          block.index[1], block.index[2]);
}

// ---------------------------------------------------------------------------------------------
// Barriers

static void release_if_complete(Barrier* b) {
    const bool complete = b->threads ? 32U * __builtin_popcount(b->arrived) >= b->threads
                                     : (b->arrived & live_warps) == live_warps;
    if (!b->arrived || !complete) {
        return;
    }
    // What a warp did before it exited is ordered too.
    races_synchronize(b->threads ? b->arrived : b->arrived | ~live_warps, b->waiting);
    FOR_LANES(index, b->waiting) {
        Warp* w = &warps[index];
        const Instruction* in = &block.launch->kernel->code[w->pc - 1];
        for (int lane = 0; HAS(in, red) && lane < 32; lane++) {
            lanes(w, in, 0)[lane] = HAS(in, popc)  ? b->ayes
                                    : HAS(in, and) ? b->ayes == b->voters
                                                   : b->ayes > 0;
        }
        w->blocked = false;
    }
    *b = (Barrier){0};
}

static void barrier(Warp* w, Instruction* in, uint32_t mask) {
    const int first = HAS(in, red);  // bar.red starts with its result and ends with its vote
    const int lane = __builtin_ctz(mask);
    Barrier* b = &barriers[lanes(w, in, first)[lane] % BARRIERS];
    b->threads = in->operands > 1 + 2 * first ? (uint32_t)lanes(w, in, first + 1)[lane] : 0;
    b->arrived |= 1U << w->index;
    if (HAS(in, red)) {
        b->voters += __builtin_popcount(mask);
        b->ayes += __builtin_popcount(mask & true_lanes(w, &in->operand[in->operands - 1]));
    }
    if (!HAS(in, arrive)) {
        b->waiting |= 1U << w->index;
        w->blocked = true;
    }
    release_if_complete(b);
}

static void synchronize_warp(Warp* w, Instruction* in, uint32_t mask) {
    (void)in, (void)mask;
    races_synchronize(1U << w->index, 1U << w->index);
}

// ---------------------------------------------------------------------------------------------
// Control flow

static void park(Warp* w, uint32_t mask, int pc) {
    FOR_LANES(lane, mask) {
        w->pcs[lane] = pc;
    }
    w->active &= ~mask;
}

static void branch(Warp* w, Instruction* in, uint32_t mask) {
    park(w, w->active & ~mask, w->pc);
    w->pc = in->target;
}

static void exit_lanes(Warp* w, Instruction* in, uint32_t mask) {
    (void)in;
    w->live &= ~mask;
    w->active &= ~mask;
    w->stalled = 0;  // they may have been waiting for these
    if (!w->live) {
        live_warps &= ~(1U << w->index);
        for (int i = 0; i < BARRIERS; i++) {
            release_if_complete(&barriers[i]);
        }
    }
}

static void trap(Warp* w, Instruction* in, uint32_t mask) {
    kernel_fault(w, in, __builtin_ctz(mask), "the kernel trapped");
}

static void call_outside(Warp* w, Instruction* in, uint32_t mask) {
    const bool is_assert = strncmp(in->text, "__assertfail", 12) == 0;
    kernel_fault(w, in, __builtin_ctz(mask),
                 is_assert ? "an assert failed" : "this function is not simulated");
}

const Opcode control_opcodes[] = {
    {"bra", NULL, branch, CONTROL},
    {"exit", NULL, exit_lanes, CONTROL},
    {"trap brkpt", NULL, trap, CONTROL},
    {"call", NULL, call_outside, CONTROL},
    {"bar barrier", NULL, barrier, CONTROL, "sync cta aligned arrive red popc and or", LIVE_LANES},
    {"bar", NULL, synchronize_warp, CONTROL, "warp sync", MEMBERS},
    {NULL},
};

// __syncwarp alone may be met at different places in the code. Anything else cannot complete.
static void resolve_stall(Warp* w) {
    Instruction* code = block.launch->kernel->code;
    FOR_LANES(lane, w->live) {
        const Instruction* in = &code[w->pcs[lane]];
        if (in->run != synchronize_warp) {
            kernel_fault(w, in, lane,
                         "divergence: this needs lanes of the warp that never reach it");
        }
        w->pcs[lane]++;
    }
    synchronize_warp(w, NULL, 0);
    w->stalled = 0;
}

static void choose_lanes(Warp* w) {
    park(w, w->active, w->pc);
    if (w->stalled == w->live) {
        resolve_stall(w);
    }
    w->pc = INT32_MAX;
    FOR_LANES(lane, w->live & ~w->stalled) {
        w->pc = MIN(w->pc, w->pcs[lane]);
    }
    FOR_LANES(lane, w->live) {
        w->active |= (uint32_t)(w->pcs[lane] == w->pc) << lane;
    }
    w->stalled &= ~w->active;
}

static bool has_company(const Warp* w, const Instruction* in, uint32_t mask) {
    uint32_t needed = in->company == WHOLE_WARP ? ALL_LANES : w->live;
    if (in->company == MEMBERS) {
        const uint64_t* members = lanes(w, in, in->operands - 1);
        needed = 0;
        FOR_LANES(lane, mask) {
            if (!(members[lane] >> lane & 1)) {
                kernel_fault(w, in, lane, "this lane is not in its own member mask");
            }
            needed |= (uint32_t)members[lane] & w->live;
        }
    }
    return (needed & ~mask) == 0;
}

static void take_turn(Warp* w) {
    Instruction* code = block.launch->kernel->code;
    for (int left = TURN; left > 0 && w->live && !w->blocked; left--) {
        if (w->active != w->live && (!w->active || code[w->pc].is_join)) {
            choose_lanes(w);
        }
        Instruction* in = &code[w->pc];
        const uint32_t mask = in->guard.count ? w->active & true_lanes(w, &in->guard) : w->active;
        if (mask && in->company != ALONE && !has_company(w, in, mask)) {
            w->stalled |= w->active;
            park(w, w->active, w->pc);
            continue;
        }
        w->pc++;
        in->counts.executed++;
        if (mask) {
            in->run(w, in, mask);
        }
    }
}

// ---------------------------------------------------------------------------------------------
// Blocks

static uint32_t thread_count(void) {
    return block.launch->block[0] * block.launch->block[1] * block.launch->block[2];
}

static void broadcast(uint64_t* lanes, uint64_t value) {
    for (int i = 0; i < 32; i++) {
        lanes[i] = value;
    }
}

static void set_up_warp(Warp* w, int index) {
    static int capacity[MAX_WARPS];
    const Launch* launch = block.launch;
    const Kernel* kernel = launch->kernel;
    if (kernel->registers > capacity[index]) {
        free(w->registers);
        capacity[index] = kernel->registers;
        w->registers = aligned_alloc(sizeof(Lanes), kernel->registers * sizeof(Lanes));
        memset(w->registers, POISON, kernel->registers * sizeof(Lanes));
    }
    free(w->local);
    w->local = zeroed(32 * kernel->local_bytes);
    w->index = index;
    for (int i = 0; i < kernel->constant_count; i++) {
        broadcast(w->registers[kernel->constants[i].reg], kernel->constants[i].value);
    }
    broadcast(w->registers[WARPID], index);
    broadcast(w->registers[DYNAMIC_SHARED], kernel->dynamic_shared_at);
    for (uint32_t lane = 0; lane < 32; lane++) {
        uint32_t thread = 32 * index + lane;
        for (int axis = 0; axis < 3; thread /= launch->block[axis++]) {
            w->registers[TID + axis][lane] = thread % launch->block[axis];
            w->registers[NTID + axis][lane] = launch->block[axis];
            w->registers[NCTAID + axis][lane] = launch->grid[axis];
        }
        const uint32_t me = 1U << lane;
        const uint32_t masks[] = {me, me - 1, me | (me - 1), ~(me | (me - 1)), ~(me - 1)};
        for (int i = 0; i < COUNT(masks); i++) {
            w->registers[LANEMASK + i][lane] = masks[i];
        }
        w->registers[LANEID][lane] = lane;
    }
}

// Seed 0 counts up and seed 1 down. The others also start somewhere in the middle.
static uint64_t in_seeded_order(uint64_t i, uint64_t count) {
    const uint64_t start = sim.seed < 2 ? 0 : mix(sim.seed, count) % count;
    return (start + (sim.seed % 2 ? count - 1 - i : i)) % count;
}

static void run_block(uint64_t number, int warp_count) {
    const Launch* launch = block.launch;
    for (int axis = 0; axis < 3; number /= launch->grid[axis++]) {
        block.index[axis] = number % launch->grid[axis];
    }
    memset(block.shared, POISON, block.shared_end);
    memset(barriers, 0, sizeof barriers);
    races_begin_block();
    for (Warp* w = warps; w < warps + warp_count; w++) {
        w->live = w->active = ALL_LANES >> (32 - MIN(32, thread_count() - 32 * w->index));
        w->pc = w->copy_count = 0;
        memset(w->groups, 0, sizeof w->groups);
        memset(w->local, POISON, 32 * launch->kernel->local_bytes);
        for (int axis = 0; axis < 3; axis++) {
            broadcast(w->registers[CTAID + axis], block.index[axis]);
        }
    }
    for (live_warps = ALL_LANES >> (32 - warp_count); live_warps;) {
        bool moved = false;
        for (int i = 0; i < warp_count; i++) {
            Warp* w = &warps[in_seeded_order(i, warp_count)];
            moved |= w->live && !w->blocked;
            take_turn(w);
        }
        if (!moved) {
            const Warp* w = &warps[__builtin_ctz(live_warps)];
            kernel_fault(w, &launch->kernel->code[w->pc - 1], __builtin_ctz(w->live),
                         "deadlock: every warp waits at a barrier that will not complete");
        }
    }
}

void kernel_run(void* data) {
    const Launch* launch = block.launch = data;
    launch->kernel->launches++;
    if (sim.dry) {
        return;
    }
    const int warp_count = (int)(thread_count() + 31) / 32;
    for (int i = 0; i < warp_count; i++) {
        set_up_warp(&warps[i], i);
    }
    block.shared_end = launch->dynamic_shared
                           ? launch->kernel->dynamic_shared_at + launch->dynamic_shared
                           : (uint64_t)SHARED_BASE + launch->kernel->static_shared;
    block.shared = zeroed(block.shared_end);
    const uint64_t blocks = (uint64_t)launch->grid[0] * launch->grid[1] * launch->grid[2];
    const uint64_t chosen = sim.edges ? MIN(blocks, 2 * (uint64_t)sim.edges) : blocks;
    for (uint64_t i = 0; i < chosen; i++) {
        const uint64_t number = in_seeded_order(i, chosen);
        run_block(number < chosen / 2 ? number : number + blocks - chosen, warp_count);
    }
    free(block.shared);
}
