// Runs one warp for a turn.
//
// When a warp's lanes diverge, those furthest behind in the code go first, so that they meet again
// where their paths join. Lanes at an instruction that needs company stall until it arrives. Lanes
// that go round a loop in which they polled something yield, to other lanes and then to other
// warps.
#include "printf.h"
#include "running.h"

// ---------------------------------------------------------------------------------------------
// Waiting

static void sleep_briefly(Warp* w, Instruction* in, uint32_t mask) {
    running.cycles += lane_value(w, in, 0, __builtin_ctz(mask));
    if (!state_of(w)->has_polled) {
        note_poll(state_of(w), in, "the end of a loop that sleeps");
    }
}

// A cycle and a nanosecond are both one instruction of any warp.
void read_clock(Warp* w, Instruction* in, uint32_t mask) {
    FOR_LANES(lane, mask) {
        lanes(w, in, 0)[lane] = running.cycles >> (in->operand[1].reg == CLOCK_HIGH ? 32 : 0);
    }
}

// ---------------------------------------------------------------------------------------------
// Control flow

static void branch(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    park(w, w->active & ~mask, w->pc);
    if (in->target == w->pc - 1) {
        note_poll(w, in, "the end of an empty loop");
    }
    const bool spins = w->has_polled && in->target < w->pc;
    w->pc = in->target;
    if (spins) {
        yield(w);
    }
}

// The table of brx.idx follows it, as a branch for each entry.
static void branch_by_index(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    park(w, w->active & ~mask, in->target);
    FOR_LANES(lane, mask) {
        const uint32_t index = lane_value(warp, in, 0, lane);
        if (index >= (uint32_t)(in->target - w->pc)) {
            kernel_fault(warp, in, lane, "the index %u is past the end of the branch table", index);
        }
        park(w, 1U << lane, w->pc + (int)index);
    }
}

static void exit_lanes(Warp* warp, Instruction* in, uint32_t mask) {
    (void)in;
    WarpState* w = state_of(warp);
    w->live &= ~mask;
    w->active &= ~mask;
    w->stalled = 0;  // they may have been waiting for these
    running.progress++;
}

static void trap(Warp* w, Instruction* in, uint32_t mask) {
    kernel_fault(w, in, __builtin_ctz(mask), "the kernel trapped");
}

static void call_outside(Warp* w, Instruction* in, uint32_t mask) {
    if (in->operands > 0) {  // only a call of vprintf has any
        device_printf(w, in, mask);
        return;
    }
    const bool is_assert = strncmp(in->text, "__assertfail", 12) == 0;
    kernel_fault(w, in, __builtin_ctz(mask),
                 is_assert ? "an assert failed" : "this function is not simulated");
}

// The ISA promises only the same lane for the same member mask. So the seed chooses the lane,
// unless --elect-lowest is given.
static void elect(Warp* w, Instruction* in, uint32_t mask) {
    FOR_LANES(lane, mask) {
        uint32_t members = lane_value(w, in, 1, lane) & mask;
        const uint64_t skipped =
            sim.elect_lowest ? 0 : in_seeded_order(0, __builtin_popcount(members));
        for (uint64_t i = 0; i < skipped; i++) {
            members &= members - 1;
        }
        const uint32_t leader = __builtin_ctz(members);
        element(w, &in->operand[0], 0)[lane] = leader;
        element(w, &in->operand[0], 1)[lane] = lane == leader;
    }
}

const Opcode control_opcodes[] = {
    {"bra", NULL, branch, CONTROL},
    {"brx", NULL, branch_by_index, CONTROL, "idx uni"},
    {"exit", NULL, exit_lanes, CONTROL},
    {"trap brkpt", NULL, trap, CONTROL},
    {"call", NULL, call_outside, CONTROL},
    {"elect", NULL, elect, SHUFFLE, "sync", MEMBERS},
    {"nanosleep", NULL, sleep_briefly, CONTROL},
    // A launch starts only after the one before it has ended.
    {"griddepcontrol", NULL, no_effect, CONTROL, "launch_dependents wait"},
    {NULL},
};

// __syncwarp alone may be met at different places in the code. Anything else cannot complete.
static void resolve_stall(WarpState* w) {
    FOR_LANES(lane, w->live) {
        const Instruction* in = &running.kernel->code[w->pcs[lane]];
        if (in->run != synchronize_warp) {
            kernel_fault(&w->warp, in, lane,
                         "divergence: this needs lanes of the warp that never reach it");
        }
        w->pcs[lane]++;
    }
    order_lanes(w, w->live);
    w->stalled = 0;
}

// Returns false if no lane can run in this turn.
static bool choose_lanes(WarpState* w) {
    park(w, w->active, w->pc);
    if (w->stalled == w->live) {
        resolve_stall(w);
    }
    const uint32_t ready = w->live & ~w->stalled & ~w->yielded;
    if (!ready) {
        return false;
    }
    w->pc = INT32_MAX;
    FOR_LANES(lane, ready) {
        w->pc = MIN(w->pc, w->pcs[lane]);
    }
    FOR_LANES(lane, w->live) {
        w->active |= (uint32_t)(w->pcs[lane] == w->pc) << lane;
    }
    w->stalled &= ~w->active;
    w->yielded &= ~w->active;
    return true;
}

static bool has_company(const WarpState* w, const Instruction* in, uint32_t mask) {
    uint32_t needed = in->company == WHOLE_WARP ? ALL_LANES : w->live;
    if (in->company == MEMBERS) {
        const uint64_t* members = lanes(&w->warp, in, in->operands - 1);
        needed = 0;
        FOR_LANES(lane, mask) {
            if (!(members[lane] >> lane & 1)) {
                kernel_fault(&w->warp, in, lane, "this lane is not in its own member mask");
            }
            needed |= (uint32_t)members[lane] & w->live;
        }
    }
    return (needed & ~mask) == 0;
}

void take_turn(WarpState* w, int instructions) {
    Instruction* code = running.kernel->code;
    w->paused = false;
    for (; instructions > 0 && w->live && !w->paused; instructions--) {
        if (w->active != w->live && (!w->active || code[w->pc].is_join) && !choose_lanes(w)) {
            w->paused = true;
            break;
        }
        Instruction* in = &code[w->pc];
        const uint32_t mask =
            in->guard.count ? w->active & true_lanes(&w->warp, &in->guard) : w->active;
        if (mask && in->company != ALONE && !has_company(w, in, mask)) {
            w->stalled |= w->active;
            park(w, w->active, w->pc);
            continue;
        }
        w->pc++;
        in->counts.executed++;
        running.cycles++;
        if (mask) {
            if (in->uses_wgmma_registers) {
                wgmma_check_registers(w, in, mask);
            }
            in->run(&w->warp, in, mask);
        }
    }
    if (w->paused) {
        w->yielded = 0;
    } else if (instructions == 0 && w->yielded) {
        w->yielded = running.cycles % 2 ? w->yielded : 0;  // neither side may starve the other
    }
}
