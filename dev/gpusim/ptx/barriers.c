// The barriers that count warps: a block's named barriers, the cluster's barrier and __syncwarp.
// setmaxnreg is here too, since it waits for other warps.
#include <stdio.h>

#include "running.h"

enum { REGISTER_FILE = 1 << 16 };

// ---------------------------------------------------------------------------------------------
// Named barriers

static void release_if_complete(Block* block, NamedBarrier* b) {
    const bool complete = b->threads ? 32 * b->arrivals >= b->threads
                                     : (b->arrived & block->live_warps) == block->live_warps;
    if (!b->arrived || !complete) {
        return;
    }
    if (!b->threads) {
        clock_join(&b->clock, &block->exited);
    }
    FOR_LANES(index, b->waiting) {
        WarpState* w = &block->warps[index];
        const Instruction* in = w->waits_at;
        for (int lane = 0; HAS(in, red) && lane < 32; lane++) {
            lanes(&w->warp, in, 0)[lane] = HAS(in, popc)  ? b->ayes
                                           : HAS(in, and) ? b->ayes == b->voters
                                                          : b->ayes > 0;
        }
        order_acquire(w, ALL_LANES, &b->clock, false);
        w->blocked = false;
    }
    b->earlier = b->threads ? b->arrived : 0;
    memcpy(b->times[1], b->times[0], sizeof b->times[0]);
    b->arrived = b->arrivals = b->waiting = b->voters = b->ayes = 0;
    clock_reset(&b->clock, block->cluster->first_agent);
}

static void check_arrival(WarpState* w, const Instruction* in, uint32_t id, uint32_t threads) {
    const uint32_t lane = __builtin_ctz(w->live);
    if (id >= NAMED_BARRIERS || threads % 32 || (HAS(in, arrive) && !threads)) {
        kernel_fault(&w->warp, in, lane,
                     "barrier %u for %u threads: a barrier is from 0 to 15, and counts whole warps",
                     id, threads);
    }
    const NamedBarrier* b = &w->block->barriers[id];
    const uint32_t everyone = 32 * running.warps;
    if (b->arrived && (threads ? threads : everyone) != (b->threads ? b->threads : everyone)) {
        kernel_fault(&w->warp, in, lane, "barrier %u is used for %u threads and for %u at once", id,
                     threads ? threads : everyone, b->threads ? b->threads : everyone);
    }
    // Had this warp run sooner, it would have been counted in place of one of those.
    FOR_LANES(other, b->earlier & ~(1U << w->index)) {
        const Stamp arrival = {w->block->warps[other].agent, b->times[1][other], ALL_LANES};
        if (unknown_lanes(w, ALL_LANES, SEEN, &arrival) &&
            unknown_lanes(w, ALL_LANES, OBSERVED, &arrival)) {
            kernel_fault(&w->warp, in, lane,
                         "barrier %u is over-subscribed: nothing keeps this warp from arriving "
                         "before warp %u has arrived for the barrier's previous use",
                         id, other);
        }
    }
}

static void named_barrier(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    const int first = HAS(in, red);  // bar.red starts with its result and ends with its vote
    const uint32_t lane = __builtin_ctz(mask);
    const uint32_t id = lane_value(warp, in, first, lane);
    const uint32_t threads =
        in->operands > 1 + 2 * first ? lane_value(warp, in, first + 1, lane) : 0;
    check_arrival(w, in, id, threads);
    NamedBarrier* b = &w->block->barriers[id];
    b->threads = threads;
    b->arrived |= 1U << w->index;
    b->arrivals++;
    b->times[0][w->index] = w->time;
    order_release(w, ALL_LANES, &b->clock, false);
    if (HAS(in, red)) {
        b->voters += __builtin_popcount(mask);
        b->ayes += __builtin_popcount(mask & true_lanes(warp, &in->operand[in->operands - 1]));
    }
    if (!HAS(in, arrive)) {
        order_lanes(w, ALL_LANES);
        b->waiting |= 1U << w->index;
        w->blocked = true;
        w->waits_at = in;
    }
    release_if_complete(w->block, b);
    w->paused = w->blocked;
}

void describe_barrier(char* text, size_t size, const WarpState* w) {
    for (int id = 0; id < NAMED_BARRIERS; id++) {
        const NamedBarrier* b = &w->block->barriers[id];
        if (b->waiting >> w->index & 1) {
            snprintf(text, size, "barrier %d, which has %d of its %d threads", id,
                     32 * (int)b->arrivals,
                     b->threads ? (int)b->threads : 32 * __builtin_popcount(w->block->live_warps));
        }
    }
}

void synchronize_warp(Warp* w, Instruction* in, uint32_t mask) {
    (void)in;
    order_lanes(state_of(w), mask);
}

// ---------------------------------------------------------------------------------------------
// The cluster's barrier

static void release_cluster_if_complete(Cluster* c) {
    if (c->arrived > 0 && c->arrived >= c->live_warps) {
        clock_join(&c->completed, &c->arrivals);
        c->arrived = 0;
        c->phase++;
        running.progress++;
    }
}

static void cluster_arrive(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    Cluster* c = w->block->cluster;
    if (w->cluster_phase) {
        kernel_fault(warp, in, __builtin_ctz(mask),
                     "this warp arrives at the cluster's barrier again without having waited");
    }
    order_release(w, ALL_LANES, &c->arrivals, HAS(in, relaxed));
    w->cluster_phase = c->phase + 1;
    c->arrived++;
    release_cluster_if_complete(c);
}

static void cluster_wait(Warp* warp, Instruction* in, uint32_t mask) {
    (void)mask;
    WarpState* w = state_of(warp);
    const Cluster* c = w->block->cluster;
    if (!w->cluster_phase || w->cluster_phase > c->phase) {
        retry_later(w, in,
                    w->cluster_phase ? "the cluster's barrier"
                                     : "the cluster's barrier, without having arrived there");
        return;
    }
    order_acquire(w, ALL_LANES, &c->completed, false);
    w->cluster_phase = 0;
}

// ---------------------------------------------------------------------------------------------
// setmaxnreg

// ptxas gives such a kernel all the registers that its bounds allow. With none it ignores
// setmaxnreg.
static int registers_at_entry(const Kernel* k) {
    const int threads = ROUND_UP(k->max_threads, 128) * MAX(k->min_blocks, 1);
    const int bound = k->has_thread_bound ? MIN(REGISTER_FILE / threads / 8 * 8, 256) : 0;
    return k->max_registers ? ROUND_UP(k->max_registers, 8) : bound;
}

static void set_register_limit(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    const int limit = (int)lane_value(warp, in, 0, __builtin_ctz(mask));
    if (!w->register_limit) {
        return;
    }
    if (HAS(in, inc) ? limit < w->register_limit : limit > w->register_limit) {
        kernel_fault(warp, in, __builtin_ctz(mask),
                     "setmaxnreg goes the wrong way, from %d registers to %d", w->register_limit,
                     limit);
    }
    if (limit - w->register_limit > w->block->free_registers) {
        retry_later(w, in, "registers that no other warp of the block gives up");
        return;
    }
    w->block->free_registers -= limit - w->register_limit;
    w->register_limit = limit;
    running.progress++;
}

// ---------------------------------------------------------------------------------------------

void barriers_begin(Block* block) {
    for (NamedBarrier* b = block->barriers; b < block->barriers + NAMED_BARRIERS; b++) {
        b->arrived = b->arrivals = b->waiting = b->earlier = b->voters = b->ayes = 0;
        clock_reset(&b->clock, block->cluster->first_agent);
    }
    clock_reset(&block->exited, block->cluster->first_agent);
    block->free_registers = 0;
    for (int i = 0; i < running.warps; i++) {
        block->warps[i].register_limit = registers_at_entry(running.kernel);
        block->warps[i].cluster_phase = 0;
    }
}

// A barrier for all threads no longer counts this warp, and orders what it did.
void barriers_warp_exited(WarpState* w) {
    Block* block = w->block;
    Cluster* c = block->cluster;
    order_release(w, ALL_LANES, &block->exited, false);
    for (int i = 0; i < NAMED_BARRIERS; i++) {
        release_if_complete(block, &block->barriers[i]);
    }
    if (w->cluster_phase > c->phase) {
        c->arrived--;
    } else if (running.cluster_size > 1) {
        order_release(w, ALL_LANES, &c->arrivals, false);
    }
    release_cluster_if_complete(c);
}

const Opcode barrier_opcodes[] = {
    {"bar barrier", NULL, named_barrier, CONTROL, "sync cta aligned arrive red popc and or",
     LIVE_LANES},
    {"bar", NULL, synchronize_warp, CONTROL, "warp sync", MEMBERS},
    {"barrier", NULL, cluster_arrive, CONTROL, "cluster arrive release relaxed aligned",
     LIVE_LANES},
    {"barrier", NULL, cluster_wait, CONTROL, "cluster wait acquire aligned", LIVE_LANES},
    {"setmaxnreg", NULL, set_register_limit, CONTROL, "inc dec sync aligned", LIVE_LANES},
    {NULL},
};
