// mbarrier objects. A phase completes when all its arrivals have come and no bytes are expected.
// A wait that sees this acquires what the arrivals released, and the copies of that phase.
//
// The state is kept beside shared memory, whose 8 bytes hold only a mark.
#include <stdio.h>

#include "running.h"

#define VALID_MARK 0x726569727261626dULL
enum { MAX_COUNT = (1 << 20) - 1 };

void mbarriers_begin(Block* block) {
    for (int i = 0; i < block->mbarrier_count; i++) {
        clock_free(&block->mbarriers[i]->arrivals);
        clock_free(&block->mbarriers[i]->completed);
        free(block->mbarriers[i]);
    }
    block->mbarrier_count = 0;
}

static Mbarrier* find(const Place* place) {
    for (int i = 0; i < place->block->mbarrier_count; i++) {
        if (place->block->mbarriers[i]->at == place->address) {
            return place->block->mbarriers[i];
        }
    }
    return NULL;
}

static Place locate_mbarrier(WarpState* w, const Instruction* in, uint32_t lane, uint64_t address,
                             bool shared) {
    const Place place = locate(w, in, lane, address, shared, 8, 8, ATOMIC);
    if (!place.block) {
        kernel_fault(&w->warp, in, lane, "an mbarrier must be in shared memory");
    }
    return place;
}

Mbarrier* mbarrier_at(WarpState* w, const Instruction* in, uint32_t lane, uint64_t address,
                      bool shared) {
    const Place place = locate_mbarrier(w, in, lane, address, shared);
    Mbarrier* m = find(&place);
    if (!m || *(const uint64_t*)place.bytes != VALID_MARK) {
        kernel_fault(&w->warp, in, lane, "the mbarrier at shared byte %d %s",
                     (int)place.address - SHARED_BASE,
                     m ? "was invalidated or overwritten" : "has not been initialized");
    }
    if (unknown_lanes(w, 1U << lane, SEEN, &m->init) &&
        unknown_lanes(w, 1U << lane, PAST_INIT_FENCE, &m->init)) {
        kernel_fault(&w->warp, in, lane,
                     "race: the mbarrier at shared byte %u is used with no barrier since the "
                     "mbarrier.init%s, at %s",
                     m->at - SHARED_BASE, describe_agent(w, m->init.agent, m->init.lanes),
                     place_in_source(&running.kernel->code[m->init.pc]));
    }
    return m;
}

void mbarrier_check_fenced(WarpState* w, const Instruction* in, uint32_t lane, const Mbarrier* m) {
    if (unknown_lanes(w, 1U << lane, PAST_INIT_FENCE, &m->init) &&
        unknown_lanes(w, 1U << lane, PAST_SHARED_PROXY_FENCE, &m->init)) {
        char text[1024];
        snprintf(text, sizeof text,
                 "missing fence: a bulk copy uses the mbarrier at shared byte %u, with no "
                 "fence.mbarrier_init or fence.proxy.async since its mbarrier.init, at %s",
                 m->at - SHARED_BASE, place_in_source(&running.kernel->code[m->init.pc]));
        races_report(w, in, lane, &m->init, text);
    }
}

// `bytes` more are expected, or fewer if it is negative.
void mbarrier_update(WarpState* w, const Instruction* in, uint32_t lane, Mbarrier* m, int arrivals,
                     int bytes) {
    if (arrivals > m->pending || arrivals < 0) {
        kernel_fault(&w->warp, in, lane,
                     "the mbarrier at shared byte %u gets %d more arrivals, but its phase %u lacks "
                     "only %d (and %d bytes)",
                     m->at - SHARED_BASE, arrivals, m->phase, m->pending, m->bytes);
    }
    if (llabs((int64_t)m->bytes + bytes) > MAX_COUNT) {
        kernel_fault(&w->warp, in, lane,
                     "the mbarrier at shared byte %u counts more than 2^20 - 1 bytes",
                     m->at - SHARED_BASE);
    }
    m->pending -= arrivals;
    m->bytes += bytes;
    running.progress++;
    if (m->pending == 0 && m->bytes == 0) {
        clock_add(&m->arrivals, SEEN, m->agent, ALL_LANES, m->time++);
        clock_join(&m->completed, &m->arrivals);
        m->pending = m->expected;
        m->phase++;
    }
}

static void initialize(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    FOR_LANES(lane, mask) {
        const Place place =
            locate_mbarrier(w, in, lane, lane_address(warp, in, 0, lane), HAS(in, shared));
        const uint32_t count = lane_value(warp, in, 1, lane);
        if (count < 1 || count > MAX_COUNT) {
            kernel_fault(warp, in, lane, "an mbarrier counts 1 to 2^20 - 1 arrivals, not %u",
                         count);
        }
        Block* block = place.block;
        Mbarrier* m = find(&place);
        if (!m) {
            m = *APPEND(block->mbarriers, block->mbarrier_count) = zeroed(sizeof(Mbarrier));
            *m = (Mbarrier){block, (uint32_t)place.address, .time = 1};
            m->agent = new_agents(block->cluster, 1);
        }
        Accessor a = accessor(w, in, 1U << lane, WRITE);
        store_lane(&a, lane, &place, &(uint64_t){VALID_MARK}, 8);
        m->init = a.stamp;
        m->expected = m->pending = (int)count;
        m->bytes = 0;
        m->phase = 0;
        clock_reset(&m->arrivals, block->cluster->first_agent);
        clock_reset(&m->completed, block->cluster->first_agent);
    }
}

static Mbarrier* operand_mbarrier(Warp* w, const Instruction* in, int operand, uint32_t lane) {
    return mbarrier_at(state_of(w), in, lane, lane_address(w, in, operand, lane), HAS(in, shared));
}

static void invalidate(Warp* w, Instruction* in, uint32_t mask) {
    FOR_LANES(lane, mask) {
        const Mbarrier* m = operand_mbarrier(w, in, 0, lane);
        memset(m->block->shared + m->at, POISON, 8);
    }
}

static void count_bytes(Warp* w, Instruction* in, uint32_t mask) {
    FOR_LANES(lane, mask) {
        const int bytes = (int)lane_value(w, in, 1, lane);
        mbarrier_update(state_of(w), in, lane, operand_mbarrier(w, in, 0, lane), 0,
                        HAS(in, expect_tx) ? bytes : -bytes);
    }
}

// Those of the lanes in `mask` for which an operand has the same value as for the first.
static uint32_t lanes_alike(const Warp* w, const Instruction* in, int operand, uint32_t mask) {
    const uint64_t* values = lanes(w, in, operand);
    uint32_t same = 0;
    for (int lane = 0; lane < 32; lane++) {
        same |= (uint32_t)((uint32_t)values[lane] == (uint32_t)values[__builtin_ctz(mask)]) << lane;
    }
    return same & mask;
}

// The state that it returns holds the phase, and above that the arrivals that were pending.
static void arrive(Warp* w, Instruction* in, uint32_t mask) {
    for (uint32_t same; mask; mask &= ~same) {
        same = lanes_alike(w, in, 1, mask);
        Mbarrier* m = operand_mbarrier(w, in, 1, __builtin_ctz(same));
        order_release(state_of(w), same, &m->arrivals, HAS(in, relaxed));
        FOR_LANES(lane, same) {
            const int operand = in->operands > 2 ? (int)lane_value(w, in, 2, lane) : 1;
            const int count = HAS(in, expect_tx) ? 1 : operand;
            const uint32_t phase = m->phase;
            lanes(w, in, 0)[lane] = m->pending * (1ULL << 32) + phase;
            m->expected -= HAS(in, arrive_drop) ? count : 0;
            mbarrier_update(state_of(w), in, lane, m, count, HAS(in, expect_tx) ? operand : 0);
            if (HAS(in, noComplete) && m->phase != phase) {
                kernel_fault(w, in, lane, "an arrival with .noComplete completes the phase");
            }
        }
    }
}

static void pending_count(Warp* w, Instruction* in, uint32_t mask) {
    FOR_LANES(lane, mask) {
        lanes(w, in, 0)[lane] = lanes(w, in, 1)[lane] >> 32;
    }
}

// Like the hardware, it tells only the current phase from the one before.
static void test_phase(Warp* warp, Instruction* in, uint32_t mask) {
    WarpState* w = state_of(warp);
    w->has_polled &= !w->awaited;
    for (uint32_t same; mask; mask &= ~same) {
        same = lanes_alike(warp, in, 2, lanes_alike(warp, in, 1, mask));
        Mbarrier* m = operand_mbarrier(warp, in, 1, __builtin_ctz(same));
        const bool complete = (lane_value(warp, in, 2, __builtin_ctz(same)) ^ m->phase) & 1;
        FOR_LANES(lane, same) {
            lanes(warp, in, 0)[lane] = complete;
        }
        if (complete) {
            order_acquire(w, same, &m->completed, HAS(in, relaxed));
            m->unobserved = m->phase > m->unobserved_phase ? NULL : m->unobserved;
        } else {
            note_poll(w, in, NULL);
            w->awaited = m;
        }
    }
}

#define WHERE "shared shared::cta shared::cluster cta cluster "

const Opcode mbarrier_opcodes[] = {
    {"mbarrier", NULL, initialize, CONTROL, WHERE "init"},
    {"mbarrier", NULL, invalidate, CONTROL, WHERE "inval"},
    {"mbarrier", NULL, count_bytes, CONTROL, WHERE "expect_tx complete_tx relaxed"},
    {"mbarrier", NULL, arrive, CONTROL,
     WHERE "arrive arrive_drop expect_tx noComplete release relaxed"},
    {"mbarrier", NULL, pending_count, CONTROL, "pending_count"},
    {"mbarrier", NULL, test_phase, CONTROL, WHERE "test_wait try_wait parity acquire relaxed"},
    {NULL},
};
