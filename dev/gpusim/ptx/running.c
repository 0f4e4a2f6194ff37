// The state of the running launch, and what every instruction may need of it: reporting a fault,
// waiting, naming an agent, and leaving work for later.
#include "running.h"

#include <stdarg.h>
#include <stdio.h>

Running running;
Schedule schedule;
Deferred* deferred;
int deferred_count;

const char* place_in_source(const Instruction* in) {
    static char texts[2][1024];
    static int turn;
    char* text = texts[turn ^= 1];
    FILE* out = fmemopen(text, sizeof texts[0] - 1, "w");
    if (in->source) {
        fprintf(out, "%s:%d", in->source->file, in->source->line);
    } else {
        fputs("(no line: use nvcc -lineinfo)", out);
    }
    const int width = (int)strcspn(in->text, ";\n");
    fprintf(out, " `%.*s%s`", MIN(width, 140), in->text, width > 140 ? "..." : "");
    for (const SourceLine* s = in->source; s && s->caller; s = s->caller) {
        fprintf(out, ", from %s:%d", basename(s->caller->file), s->caller->line);
    }
    fclose(out);
    for (char* tab; (tab = strchr(text, '\t'));) {
        memmove(tab, tab + 1, strlen(tab));
    }
    return text;
}

void kernel_fault(const Warp* w, const Instruction* in, uint32_t lane, const char* format, ...) {
    char message[4096];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    const uint32_t* block = state_of(w)->block->index;
    fault("%s\n  in %s, at %s\n  by thread (%d, %d, %d) of block (%u, %u, %u)", message,
          running.kernel->name, place_in_source(in), (int)w->registers[TID][lane],
          (int)w->registers[TID + 1][lane], (int)w->registers[TID + 2][lane], block[0], block[1],
          block[2]);
}

void no_effect(Warp* w, Instruction* in, uint32_t mask) {
    (void)w, (void)in, (void)mask;
}

// ---------------------------------------------------------------------------------------------
// Waiting

void park(WarpState* w, uint32_t mask, int pc) {
    FOR_LANES(lane, mask) {
        w->pcs[lane] = pc;
    }
    w->active &= ~mask;
}

void note_poll(WarpState* w, const Instruction* in, const char* waits_for) {
    w->has_polled = true;
    w->waits_at = in;
    w->waits_for = waits_for;
    w->awaited = NULL;
}

void yield(WarpState* w) {
    running.polls++;
    w->has_polled = false;
    w->yielded |= w->active;
    if (w->active == w->live) {
        w->paused = true;
    } else {
        park(w, w->active, w->pc);
    }
}

void retry_later(WarpState* w, Instruction* in, const char* waits_for) {
    note_poll(w, in, waits_for);
    in->counts.executed--;
    w->pc--;
    yield(w);
}

// ---------------------------------------------------------------------------------------------
// The seed

// Under these seeds the GPU has room for very few blocks, as when other kernels fill it.
bool is_crowded(void) {
    return sim.seed % 4 == 2;
}

// Seed 0 counts up and seed 1 down. The others also start somewhere in the middle.
uint64_t in_seeded_order(uint64_t i, uint64_t count) {
    const uint64_t start = sim.seed < 2 ? 0 : mix(sim.seed, count) % count;
    return (start + (sim.seed % 2 ? count - 1 - i : i)) % count;
}

// ---------------------------------------------------------------------------------------------
// Agents

// NVIDIA's own kernels wait for blocks with lower numbers, so a crowded GPU starts those first.
void find_block(uint32_t index[3], uint64_t serial, uint32_t rank) {
    const bool ascending = is_crowded() && running.kernel->can_signal;
    uint64_t number = ascending ? serial : in_seeded_order(serial, schedule.chosen);
    if (sim.dry) {  // a sample, spread evenly
        number = (2 * number + 1) * schedule.clusters / (2 * schedule.chosen);
    } else if (number >= schedule.chosen / 2) {
        number += schedule.clusters - schedule.chosen;
    }
    for (int axis = 0; axis < 3; axis++) {
        index[axis] =
            number % schedule.grid[axis] * schedule.shape[axis] + rank % schedule.shape[axis];
        number /= schedule.grid[axis];
        rank /= schedule.shape[axis];
    }
}

uint32_t new_agents(Cluster* cluster, int count) {
    if (cluster->agents + count > CLUSTER_AGENTS) {
        fault("%s has more mbarriers and threads with bulk stores than are simulated",
              running.kernel->name);
    }
    cluster->agents += count;
    return cluster->first_agent + cluster->agents - count;
}

const char* describe_agent(const WarpState* from, uint32_t agent, uint32_t lanes) {
    static char text[96];
    const uint32_t warp = agent % CLUSTER_AGENTS;
    const bool is_warp = warp < (uint32_t)(running.warps * running.cluster_size);
    const uint32_t rank = is_warp ? warp / running.warps : (uint32_t)from->block->rank;
    int length = 0;
    text[0] = 0;
    if (is_warp) {
        length = sprintf(text, " of thread %u", warp % running.warps * 32 + __builtin_ctz(lanes));
    }
    uint32_t index[3];
    find_block(index, agent / CLUSTER_AGENTS, rank);
    if (memcmp(index, from->block->index, sizeof index) != 0) {
        sprintf(text + length, " of %sblock (%u, %u, %u)",
                is_warp || running.cluster_size == 1 ? "" : "the cluster of ", index[0], index[1],
                index[2]);
    }
    return text;
}

// ---------------------------------------------------------------------------------------------
// Asynchronous work

void defer(Deferred work) {
    work.round = schedule.round;
    *APPEND(deferred, deferred_count) = work;
}

void complete_one(int i) {
    const Deferred work = deferred[i];
    memmove(&deferred[i], &deferred[i + 1], (--deferred_count - i) * sizeof(Deferred));
    work.complete(work.data);
    running.progress++;
}

void complete_deferred(const WarpState* w, void (*complete)(void* data)) {
    for (int i = 0; i < deferred_count;) {
        if (deferred[i].warp == w && deferred[i].complete == complete) {
            complete_one(i);
        } else {
            i++;
        }
    }
}
