// Runs a launch. A few clusters are resident at a time, and their warps take turns. A launch
// without clusters has one block in each. The seed sets the order of clusters and warps, how many
// are resident, the length of a turn, and when asynchronous work completes.
//
// When a whole round changes nothing, the warps are waiting. Then one piece of asynchronous work
// completes, or else one more cluster becomes resident. If neither is possible, it is a deadlock.
#include <inttypes.h>
#include <stdio.h>

#include "occupancy.h"
#include "running.h"

enum {
    TURN = 1 << 14,         // instructions
    LATEST_ROUND = 1 << 8,  // asynchronous work completes by then, even if nothing waits
    IDLE_ROUNDS = 4,        // before another cluster becomes resident
    IDLE_POLLS = 1 << 20,   // with no change, before a loop is taken never to end
    KEPT_SLOTS = 4,         // that keep their memory between launches
    REPORTED_WAITS = 14,
    SAMPLED_CLUSTERS = 31,  // a prime, so that they do not all lie in one column of the grid
    WGMMAS_PER_EDGE = 64,   // a persistent kernel has few blocks, so --edges limits these instead
};

static Cluster** slots;
static int slot_count;

static uint64_t random_below(uint64_t count) {
    schedule.random = mix(schedule.random, sim.seed);
    return schedule.random % count;
}

// Seeds 0 and 1 leave it as late as they can.
static void complete_some(bool idle) {
    if (deferred_count > 0 && sim.seed >= 2 && (idle || random_below(4) == 0)) {
        complete_one((int)random_below(deferred_count));
    } else if (deferred_count > 0 && idle) {
        complete_one((int)in_seeded_order(0, deferred_count));
    }
    while (deferred_count > 0 && schedule.round - deferred[0].round > LATEST_ROUND) {
        complete_one(0);
    }
}

// ---------------------------------------------------------------------------------------------
// Starting and ending blocks

static uint32_t thread_count(void) {
    return running.launch->block[0] * running.launch->block[1] * running.launch->block[2];
}

static void broadcast(uint64_t* lanes, uint64_t value) {
    for (int i = 0; i < 32; i++) {
        lanes[i] = value;
    }
}

// What is the same for every block that runs in this slot.
static void set_up_warp(WarpState* w, Block* block, int index, int sm) {
    const Launch* launch = running.launch;
    const Kernel* kernel = running.kernel;
    if (kernel->registers > w->register_capacity) {
        free(w->warp.registers);
        w->register_capacity = kernel->registers;
        w->warp.registers = aligned_alloc(sizeof(Lanes), kernel->registers * sizeof(Lanes));
        memset(w->warp.registers, POISON, kernel->registers * sizeof(Lanes));
    }
    free(w->local);
    w->local = zeroed(32 * kernel->local_bytes);
    w->block = block;
    w->index = index;
    Lanes* r = w->warp.registers;
    for (int i = 0; i < kernel->constant_count; i++) {
        broadcast(r[kernel->constants[i].reg], kernel->constants[i].value);
    }
    broadcast(r[WARPID], index);
    broadcast(r[SMID], sm);
    broadcast(r[NSMID], sim.gpu->sms);
    broadcast(r[GRIDID], kernel->launches);
    broadcast(r[DYNAMIC_SHARED], kernel->dynamic_shared_at);
    broadcast(r[DYNAMIC_SHARED_SIZE], launch->dynamic_shared);
    broadcast(r[TOTAL_SHARED_SIZE], running.shared_end - SHARED_BASE);
    broadcast(r[CLUSTER_CTARANK], block->rank);
    broadcast(r[CLUSTER_NCTARANK], running.cluster_size);
    broadcast(r[IS_EXPLICIT_CLUSTER], launch->cluster[0] || kernel->required_cluster[0]);
    broadcast(r[GRID_WORKSPACE], launch->cooperative ? schedule.grid_workspace >> 32 : 0);
    broadcast(r[GRID_WORKSPACE + 1], launch->cooperative ? schedule.grid_workspace : 0);
    for (int axis = 0; axis < 3; axis++) {
        broadcast(r[NTID + axis], launch->block[axis]);
        broadcast(r[NCTAID + axis], launch->grid[axis]);
        broadcast(r[NCLUSTERID + axis], schedule.grid[axis]);
        broadcast(r[CLUSTER_NCTAID + axis], schedule.shape[axis]);
    }
    for (uint32_t lane = 0; lane < 32; lane++) {
        uint32_t thread = 32 * index + lane;
        for (int axis = 0; axis < 3; thread /= launch->block[axis++]) {
            r[TID + axis][lane] = thread % launch->block[axis];
        }
        const uint32_t me = 1U << lane;
        const uint32_t masks[] = {me, me - 1, me | (me - 1), ~(me | (me - 1)), ~(me - 1)};
        for (int i = 0; i < COUNT(masks); i++) {
            r[LANEMASK + i][lane] = masks[i];
        }
        r[LANEID][lane] = lane;
    }
}

static void add_slot(void) {
    if (schedule.resident == slot_count) {
        *APPEND(slots, slot_count) = zeroed(sizeof(Cluster));
    }
    Cluster* cluster = slots[schedule.resident];
    for (int rank = 0; rank < running.cluster_size; rank++) {
        Block* block = cluster->blocks[rank] ? cluster->blocks[rank] : zeroed(sizeof(Block));
        cluster->blocks[rank] = block;
        block->cluster = cluster;
        block->rank = rank;
        block->shared = zeroed(running.shared_end);
        block->cells = NULL;
        const int sm = (schedule.resident * running.cluster_size + rank) % sim.gpu->sms;
        for (int i = 0; i < running.warps; i++) {
            set_up_warp(&block->warps[i], block, i, sm);
        }
    }
    schedule.resident++;
}

static void remove_slots(void) {
    for (int slot = 0; slot < schedule.resident; slot++) {
        for (int rank = 0; rank < running.cluster_size; rank++) {
            Block* block = slots[slot]->blocks[rank];
            free(block->shared);
            for (int i = 0; slot >= KEPT_SLOTS && i < running.warps; i++) {
                free(block->warps[i].warp.registers);
                block->warps[i].warp.registers = NULL;
                block->warps[i].register_capacity = 0;
            }
        }
    }
}

static void start_warp(WarpState* w) {
    const Block* block = w->block;
    w->live = w->active = ALL_LANES >> (32 - MIN(32, thread_count() - 32 * w->index));
    w->pc = 0;
    w->stalled = w->yielded = w->informed = 0;
    w->has_polled = false;
    w->waits_at = NULL;
    w->agent = block->cluster->first_agent + block->rank * running.warps + w->index;
    w->time = 1;
    clock_reset(&w->known, block->cluster->first_agent);
    clock_reset(&w->known_to_some, block->cluster->first_agent);
    memset(w->local, POISON, 32 * running.kernel->local_bytes);
    Lanes* r = w->warp.registers;
    for (int axis = 0; axis < 3; axis++) {
        broadcast(r[CTAID + axis], block->index[axis]);
        broadcast(r[CLUSTERID + axis], block->index[axis] / schedule.shape[axis]);
        broadcast(r[CLUSTER_CTAID + axis], block->index[axis] % schedule.shape[axis]);
    }
    copies_begin(w);
    bulk_begin(w);
    wgmma_begin(w);
}

static void start_cluster(Cluster* cluster) {
    cluster->first_agent = (uint32_t)(schedule.started * CLUSTER_AGENTS);
    cluster->agents = cluster->live_warps = running.warps * running.cluster_size;
    cluster->arrived = 0;
    cluster->phase = 0;
    clock_reset(&cluster->arrivals, cluster->first_agent);
    clock_reset(&cluster->completed, cluster->first_agent);
    if (schedule.started > 0 && cluster->first_agent == 0) {
        races_forget_global();  // the agents' numbers start again
    }
    for (int rank = 0; rank < running.cluster_size; rank++) {
        Block* block = cluster->blocks[rank];
        find_block(block->index, schedule.started, rank);
        memset(block->shared, POISON, running.shared_end);
        block->live_warps = ALL_LANES >> (32 - running.warps);
        barriers_begin(block);
        mbarriers_begin(block);
        races_begin_block(block);
        for (int i = 0; i < running.warps; i++) {
            start_warp(&block->warps[i]);
        }
    }
    schedule.started++;
    running.progress++;
}

static void end_block(WarpState* last) {
    Block* block = last->block;
    for (int i = 0; i < running.warps; i++) {
        copies_end(&block->warps[i]);
        bulk_end(&block->warps[i]);
    }
    const Instruction* copy = NULL;
    for (int i = 0; i < deferred_count; i++) {
        copy = deferred[i].to == block || deferred[i].from == block ? deferred[i].in : copy;
    }
    for (int i = 0; i < block->mbarrier_count && !copy; i++) {
        copy = block->mbarriers[i]->unobserved;
    }
    if (copy) {
        kernel_fault(&last->warp, copy, 0,
                     "the block exits while a bulk copy may still use its shared memory: nothing "
                     "waited for this copy's mbarrier phase");
    }
}

static void warp_exited(WarpState* w) {
    w->block->live_warps &= ~(1U << w->index);
    w->block->cluster->live_warps--;
    barriers_warp_exited(w);
    if (!w->block->live_warps) {
        end_block(w);
    }
}

// ---------------------------------------------------------------------------------------------
// Deadlocks

static void describe_wait(char* text, size_t size, const WarpState* w) {
    const Mbarrier* m = w->awaited;
    if (w->blocked) {
        describe_barrier(text, size, w);
    } else if (m) {
        snprintf(text, size,
                 "the mbarrier at shared byte %u, whose phase %u lacks %d of %d arrivals and %d "
                 "bytes",
                 m->at - SHARED_BASE, m->phase, m->pending, m->expected, m->bytes);
    } else {
        snprintf(text, size, "%s", w->waits_at ? w->waits_for : "nothing");
    }
}

// Neighbouring warps that wait for the same thing share a line. Returns the number of lines.
static int print_waits(FILE* out, const Block* block) {
    int lines = 0;
    for (uint32_t left = block->live_warps; left; lines++) {
        const int first = __builtin_ctz(left);
        const WarpState* w = &block->warps[first];
        char what[2][160];
        describe_wait(what[0], sizeof what[0], w);
        int end = first;
        do {
            left &= ~(1U << end++);
            if (end < MAX_WARPS && left >> end & 1) {
                describe_wait(what[1], sizeof what[1], &block->warps[end]);
            }
        } while (end < MAX_WARPS && left >> end & 1 && block->warps[end].waits_at == w->waits_at &&
                 strcmp(what[0], what[1]) == 0);
        fprintf(out, "\n  block (%u, %u, %u), ", block->index[0], block->index[1], block->index[2]);
        fprintf(out, end - first > 1 ? "warps %d to %d" : "warp %d", first, end - 1);
        fprintf(out, ": %s, at %s", what[0],
                place_in_source(w->waits_at ? w->waits_at : &running.kernel->code[w->pc]));
    }
    return lines;
}

__attribute__((noreturn)) static void report_deadlock(bool all_at_barriers) {
    char* text = NULL;
    size_t length;
    FILE* out = open_memstream(&text, &length);
    fprintf(out, "deadlock: every warp waits %s, in %s",
            all_at_barriers ? "at a barrier that will not complete"
                            : "for something that will not happen",
            running.kernel->name);
    if (schedule.started < schedule.chosen && !all_at_barriers) {
        fprintf(out, "\n  %" PRIu64 " more blocks cannot start until one of the %d resident ends%s",
                (schedule.chosen - schedule.started) * running.cluster_size,
                schedule.resident * running.cluster_size,
                is_crowded() ? ". Only a cooperative launch is promised more" : "");
    }
    if (schedule.chosen < schedule.clusters) {
        fprintf(out, "\n  --edges leaves out some blocks, which these may be waiting for");
    }
    int lines = 0;
    for (int i = 0; i < schedule.resident * running.cluster_size; i++) {
        if (lines >= REPORTED_WAITS) {
            fprintf(out, "\n  and so on");
            break;
        }
        lines +=
            print_waits(out, slots[i / running.cluster_size]->blocks[i % running.cluster_size]);
    }
    fclose(out);
    fault("%s", text);
}

// ---------------------------------------------------------------------------------------------
// Launches

// Returns whether any warp could run.
static bool run_round(void) {
    bool ran = false;
    for (int slot = 0; slot < schedule.resident; slot++) {
        Cluster* cluster = slots[slot];
        if (!cluster->live_warps && schedule.started < schedule.chosen) {
            start_cluster(cluster);
        }
        const int count = running.warps * running.cluster_size;
        for (int i = 0; i < count && cluster->live_warps; i++) {
            const int chosen = (int)in_seeded_order(i, count);
            WarpState* w = &cluster->blocks[chosen / running.warps]->warps[chosen % running.warps];
            if (w->live && w->sleep > 0) {
                w->sleep--;
                ran = schedule.preempted = true;
            } else if (w->live && !w->blocked) {
                const bool preempt = sim.seed >= 2 && running.kernel->can_wait;
                take_turn(w, preempt ? 4 << random_below(11) : TURN);
                if (!w->live) {
                    warp_exited(w);
                }
                ran = true;
                schedule.preempted |= w->live && !w->paused;
            }
        }
    }
    schedule.round++;
    return ran;
}

static bool is_finished(void) {
    bool finished = schedule.started == schedule.chosen;
    for (int slot = 0; slot < schedule.resident && finished; slot++) {
        finished = !slots[slot]->live_warps;
    }
    return finished;
}

static void add_cluster(void) {
    add_slot();
    start_cluster(slots[schedule.resident - 1]);
}

static void run_to_end(void) {
    uint64_t polls_at_progress = running.polls;
    running.wgmmas = 0;
    for (int idle_rounds = 0; !is_finished();) {
        if (sim.edges && running.wgmmas > WGMMAS_PER_EDGE * (uint64_t)sim.edges) {
            deferred_count = 0;
            return;
        }
        const uint64_t progress = running.progress;
        const uint64_t polls = running.polls;
        schedule.preempted = false;
        const bool ran = run_round();
        complete_some(running.progress == progress && !schedule.preempted);
        if (running.progress != progress) {
            idle_rounds = 0;
            polls_at_progress = running.polls;
        } else if (!ran) {
            report_deadlock(true);
        } else if (running.polls != polls && !schedule.preempted && ++idle_rounds >= IDLE_ROUNDS) {
            if (schedule.resident < schedule.limit && schedule.started < schedule.chosen) {
                add_cluster();
                polls_at_progress = running.polls;
            } else if (running.polls - polls_at_progress > IDLE_POLLS) {
                report_deadlock(false);
            }
        }
    }
}

// Returns how many clusters are resident from the start.
static int plan_residency(void) {
    const Launch* launch = running.launch;
    const int per_sm =
        resident_blocks_per_sm(running.kernel, (int)thread_count(), launch->dynamic_shared);
    schedule.limit = MAX(per_sm * sim.gpu->sms / running.cluster_size, 1);
    if (launch->cooperative) {
        // cooperative_groups keeps the grid's barrier in memory that the driver provides.
        enum { WORKSPACE_BYTES = 64 };
        if (!schedule.grid_workspace) {
            schedule.grid_workspace = memory_allocate(WORKSPACE_BYTES, PINNED_MEMORY);
        }
        memory_fill(schedule.grid_workspace, 0, WORKSPACE_BYTES);
        schedule.chosen = schedule.clusters;
        return schedule.limit = (int)schedule.clusters;
    }
    if (is_crowded()) {
        schedule.limit = MIN(schedule.limit, 1 + (int)(sim.seed / 4 % 3));
    }
    // Blocks that cannot signal each other cannot tell whether they run together.
    const int wanted = !running.kernel->can_signal ? 1
                       : sim.seed < 2              ? 2 + (int)sim.seed
                                                   : 3 + (int)random_below(6);
    return (int)MIN((uint64_t)MIN(wanted, schedule.limit), schedule.chosen);
}

// Executes at most `most` of the launch's clusters.
static void execute(const Launch* launch, uint64_t most) {
    const Kernel* kernel = running.kernel = launch->kernel;
    running.launch = launch;
    running.warps = (int)(thread_count() + 31) / 32;
    running.shared_end = launch->dynamic_shared ? kernel->dynamic_shared_at + launch->dynamic_shared
                                                : (uint64_t)SHARED_BASE + kernel->static_shared;
    running.cluster_size = 1;
    schedule.clusters = 1;
    for (int axis = 0; axis < 3; axis++) {
        schedule.shape[axis] =
            MAX(MAX(launch->cluster[axis], (uint32_t)kernel->required_cluster[axis]), 1);
        schedule.grid[axis] = launch->grid[axis] / schedule.shape[axis];
        running.cluster_size *= (int)schedule.shape[axis];
        schedule.clusters *= schedule.grid[axis];
    }
    schedule.chosen = MIN(schedule.clusters, most);
    schedule.started = 0;
    schedule.resident = 0;
    races_begin_launch();
    for (int i = plan_residency(); i > 0; i--) {
        add_cluster();
    }
    run_to_end();
    remove_slots();
    flags_clear();
}

// Launches that differ only in their pointers have the same hash.
static uint64_t hash_of(const Launch* launch) {
    uint64_t hash = (uint64_t)launch->kernel;
    for (int axis = 0; axis < 3; axis++) {
        hash = mix(mix(hash, launch->grid[axis]), launch->block[axis]);
    }
    for (int at = 0; at < launch->kernel->parameter_bytes; at += 8) {
        uint64_t word = 0;
        memcpy(&word, launch->parameters + at, MIN(8, launch->kernel->parameter_bytes - at));
        hash = mix(hash, memory_is_device(word) ? 1 : word);
    }
    return hash;
}

// A dry run estimates a launch's bytes from a few of its blocks. It leaves out the kernels whose
// blocks may wait for each other, and those that use tensor cores, which are slow to simulate.
static void estimate_bytes(const Launch* launch) {
    static struct Estimate {
        uint64_t hash;
        int64_t bytes;
    } * known;
    static int count;
    Kernel* kernel = launch->kernel;
    const uint64_t hash = hash_of(launch);
    for (int i = 0; i < count; i++) {
        if (known[i].hash == hash) {
            kernel->bytes_moved += known[i].bytes;
            return;
        }
    }
    bool sampled = !kernel->can_signal && !launch->cooperative;
    for (int i = 0; i < kernel->length; i++) {
        sampled &= kernel->code[i].unit != TENSOR;
    }
    const int64_t before = kernel->bytes_moved;
    if (sampled) {
        execute(launch, SAMPLED_CLUSTERS);
        const double scale = (double)schedule.clusters / (double)schedule.chosen;
        kernel->bytes_moved = before + (int64_t)(scale * (double)(kernel->bytes_moved - before));
    }
    *APPEND(known, count) = (struct Estimate){hash, kernel->bytes_moved - before};
}

void kernel_run(void* data) {
    const Launch* launch = data;
    launch->kernel->launches++;
    launch->kernel->last_threads = launch->block[0] * launch->block[1] * launch->block[2];
    launch->kernel->last_dynamic_shared = launch->dynamic_shared;
    if (!sim.dry) {
        execute(launch, sim.edges ? 2 * (uint64_t)sim.edges : UINT64_MAX);
    } else if (sim.counters) {
        estimate_bytes(launch);
    }
}
