// Loads, stores, atomics and cp.async, each checked for bounds and alignment.
#include <inttypes.h>

#include "../floats.h"
#include "ptx.h"

static const char* const verbs[] = {"read", "write", "atomic", "cp.async"};

static char* in_window(const Warp* w, const Instruction* in, uint32_t lane, uint64_t address,
                       int bytes, Access access) {
    const Kernel* kernel = block.launch->kernel;
    const uint64_t window = address >> 48 << 48;
    const uint64_t at = address - window;
    if (window == SHARED_WINDOW) {
        if (at < SHARED_BASE || at + bytes > block.shared_end) {
            kernel_fault(w, in, lane,
                         "out of bounds: a %s of %d bytes at offset %" PRId64
                         " of %u bytes of shared memory",
                         verbs[access], bytes, (int64_t)at - SHARED_BASE,
                         block.shared_end - SHARED_BASE);
        }
        races_check(w, in, lane, at, bytes, access);
        return block.shared + at;
    }
    if (window == LOCAL_WINDOW && at + bytes <= (uint64_t)kernel->local_bytes) {
        return w->local + lane * kernel->local_bytes + at;
    }
    if (window == PARAMETER_WINDOW && at + bytes <= (uint64_t)kernel->parameter_bytes &&
        access == READ) {
        return (char*)block.launch->parameters + at;
    }
    kernel_fault(w, in, lane,
                 "out of bounds: a %s of %d bytes outside this thread's local memory "
                 "and parameters",
                 verbs[access], bytes);
}

void locate(Warp* w, Instruction* in, uint32_t mask, const Operand* address, bool shared, int bytes,
            Access access, char* where[32]) {
    const uint64_t* base = w->registers[address->reg];
    Lanes addresses;
    uint32_t in_shared = 0;
    uint32_t in_global = 0;
    FOR_LANES(lane, mask) {
        uint64_t at = base[lane] + address->offset;
        at = addresses[lane] = shared ? SHARED_WINDOW + (uint32_t)at : at;
        if (at & (bytes - 1)) {
            kernel_fault(w, in, lane, "misaligned: a %s of %d bytes at an address that ends in %#x",
                         verbs[access], bytes, (unsigned)(at & 0xff));
        }
        if (at - SHARED_WINDOW < 3ULL << 48 && (shared || !HAS(in, global))) {
            where[lane] = in_window(w, in, lane, at, bytes, access);
            in_shared |= (uint32_t)(at < LOCAL_WINDOW) << lane;
        } else if (memory_find(at, bytes)) {
            where[lane] = memory_at(at, bytes);
            in_global |= 1U << lane;
        } else {
            kernel_fault(w, in, lane, "out of bounds: a %s of %d bytes %s", verbs[access], bytes,
                         memory_describe(at));
        }
    }
    if (sim.counters) {
        count_shared(in, in_shared, addresses, bytes);
        count_global(in, in_global, addresses, bytes);
    }
}

static inline uint64_t fetch(const char* from, int bytes) {
    return bytes == 4   ? *(const uint32_t*)from
           : bytes == 8 ? *(const uint64_t*)from
           : bytes == 2 ? *(const uint16_t*)from
                        : *(const uint8_t*)from;
}

static inline void put(char* to, uint64_t value, int bytes) {
    if (bytes == 4) {
        *(uint32_t*)to = (uint32_t)value;
    } else {
        memcpy(to, &value, bytes);
    }
}

static void load(Warp* w, Instruction* in, uint32_t mask) {
    const Operand* values = &in->operand[0];
    const Type type = *in->type[0];
    const int bytes = type_bytes(&type);
    char* where[32];
    locate(w, in, mask, &in->operand[1], HAS(in, shared), bytes * values->count, READ, where);
    for (int i = 0; i < values->count; i++) {
        uint64_t* out = element(w, values, i);
        FOR_LANES(lane, mask) {
            const uint64_t value = fetch(where[lane] + i * bytes, bytes);
            out[lane] = type.kind == 's' ? (uint64_t)extend(value, &type) : value;
        }
    }
}

static void store(Warp* w, Instruction* in, uint32_t mask) {
    const Operand* values = &in->operand[1];
    const int bytes = type_bytes(in->type[0]);
    char* where[32];
    locate(w, in, mask, &in->operand[0], HAS(in, shared), bytes * values->count, WRITE, where);
    FOR_LANES(lane, mask) {
        for (int i = 0; i < values->count; i++) {
            put(where[lane] + i * bytes, element(w, values, i)[lane], bytes);
        }
    }
}

static uint64_t add_floats(uint64_t x, uint64_t y, const Type* t) {
    if (t->bits > 16) {
        return t->bits == 64 ? f64_bits(f64_value(x) + f64_value(y))
                             : f32_bits(f32_value(x) + f32_value(y));
    }
    uint64_t out = 0;
    for (int half = 0; half <= 16 * t->packed; half += 16, x >>= 16, y >>= 16) {
        out |= (uint64_t)(t->is_bf16 ? bf16_bits((double)bf16_value(x) + bf16_value(y))
                                     : f16_bits((double)f16_value(x) + f16_value(y)))
               << half;
    }
    return out;
}

uint64_t combine_values(const Instruction* in, uint64_t old, uint64_t x) {
    const Type* t = in->type[0];
    const uint64_t a = extend(old, t);
    const uint64_t b = extend(x, t);
    const bool less = t->kind == 's' ? (int64_t)a < (int64_t)b : a < b;
    return t->kind == 'f' ? add_floats(old, x, t)
           : HAS(in, add) ? a + b
           : HAS(in, min) ? (less ? a : b)
           : HAS(in, max) ? (less ? b : a)
           : HAS(in, and) ? a & b
           : HAS(in, or)  ? a | b
           : HAS(in, xor) ? a ^ b
           : HAS(in, inc) ? (less ? a + 1 : 0)
           : HAS(in, dec) ? (a == 0 || a > b ? b : a - 1)
                          : x;
}

// atom returns the old value, and red has no operand for it.
static void atomic(Warp* w, Instruction* in, uint32_t mask) {
    const int at = in->operands > 2;
    const Type* t = in->type[0];
    const Operand* values = &in->operand[at + 1];
    const int bytes = type_bytes(t);
    char* where[32];
    locate(w, in, mask, &in->operand[at], HAS(in, shared), bytes * values->count, ATOMIC, where);
    FOR_LANES(lane, mask) {
        for (int i = 0; i < values->count; i++) {
            const uint64_t old = fetch(where[lane] + i * bytes, bytes);
            const uint64_t x = element(w, values, i)[lane];
            const uint64_t value = !HAS(in, cas)                   ? combine_values(in, old, x)
                                   : old == (uint64_t)extend(x, t) ? lanes(w, in, 3)[lane]
                                                                   : old;
            put(where[lane] + i * bytes, value, bytes);
            (at ? element(w, &in->operand[0], i) : w->registers[SINK])[lane] = old;
        }
    }
}

// ---------------------------------------------------------------------------------------------
// cp.async: the data land at the wait that covers them, and no sooner

static void copy_async(Warp* w, Instruction* in, uint32_t mask) {
    const int bytes = (int)lanes(w, in, 2)[0];
    char* to[32];
    char* from[32];
    uint32_t wanted[32];
    uint32_t whole = 0;
    locate(w, in, mask, &in->operand[0], true, bytes, ASYNC_START, to);
    FOR_LANES(lane, mask) {
        const uint32_t fourth = (uint32_t)lanes(w, in, 3)[lane];
        wanted[lane] = in->operands < 4              ? (uint32_t)bytes
                       : in->operand[3].is_predicate ? (fourth & 1 ? 0 : (uint32_t)bytes)
                                                     : fourth;
        whole |= (uint32_t)(wanted[lane] == (uint32_t)bytes) << lane;
    }
    locate(w, in, whole, &in->operand[1], false, bytes, READ, from);
    FOR_LANES(lane, mask & ~whole) {
        const uint64_t at = lanes(w, in, 1)[lane] + in->operand[1].offset;
        if (wanted[lane] > (uint32_t)bytes ||
            (wanted[lane] > 0 && (at & (bytes - 1) || !memory_find(at, wanted[lane])))) {
            kernel_fault(w, in, lane,
                         "out of bounds or misaligned: a cp.async of %u of %d bytes %s",
                         wanted[lane], bytes, memory_describe(at));
        }
        from[lane] = wanted[lane] ? memory_at(at, wanted[lane]) : to[lane];
    }
    FOR_LANES(lane, mask) {
        AsyncCopy* copy = APPEND(w->copies, w->copy_count);
        *copy =
            (AsyncCopy){(uint32_t)(to[lane] - block.shared), lane, bytes, w->groups[lane], "", in};
        memcpy(copy->data, from[lane], wanted[lane]);
    }
}

static void commit_group(Warp* w, Instruction* in, uint32_t mask) {
    (void)in;
    FOR_LANES(lane, mask) {
        w->groups[lane]++;
    }
}

static void wait_group(Warp* w, Instruction* in, uint32_t mask) {
    const int may_remain = in->operands ? (int)lanes(w, in, 0)[0] : 0;
    int kept = 0;
    for (const AsyncCopy* c = w->copies; c < w->copies + w->copy_count; c++) {
        if (mask >> c->lane & 1 && c->group < w->groups[c->lane] - may_remain) {
            races_check(w, c->in, c->lane, c->to, c->bytes, ASYNC_END);
            memcpy(block.shared + c->to, c->data, c->bytes);
        } else {
            w->copies[kept++] = *c;
        }
    }
    w->copy_count = kept;
}

static void wait_all(Warp* w, Instruction* in, uint32_t mask) {
    commit_group(w, in, mask);
    wait_group(w, in, mask);
}

// Blocks run one after the other, so there is nothing for a fence to order.
static void no_effect(Warp* w, Instruction* in, uint32_t mask) {
    (void)w, (void)in, (void)mask;
}

#define SPACES "global shared shared::cta local param const v2 v4 "
#define ORDERS "weak volatile relaxed acquire release acq_rel sc cta gpu gl sys "
#define HINTS "nc ca cg cs lu cv wb wt L1::no_allocate L1::evict_last L2::64B L2::128B L2::256B"

const Opcode access_opcodes[] = {
    {"ld", "busf", load, MEMORY, SPACES ORDERS HINTS},
    {"st", "busf", store, MEMORY, SPACES ORDERS HINTS},
    {"atom red", "bus", atomic, MEMORY, SPACES ORDERS "add min max and or xor inc dec exch cas"},
    {"atom red", "f", atomic, MEMORY, SPACES ORDERS "add noftz"},
    {"cp", NULL, commit_group, CONTROL, "async commit_group"},
    {"cp", NULL, wait_group, CONTROL, "async wait_group"},
    {"cp", NULL, wait_all, CONTROL, "async wait_all"},
    {"cp", NULL, copy_async, MEMORY, "async shared shared::cta global " HINTS},
    {"membar fence nanosleep", NULL, no_effect, CONTROL, ORDERS},
    {"prefetch", NULL, no_effect, CONTROL, "global L1 L2"},
    {NULL},
};
