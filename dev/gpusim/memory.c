// Device memory. Its addresses lie in a range that the host may not touch, and its bytes in a
// second range. An address is never used twice, so a stale pointer is always caught.
//
// Pages are filled only when first touched, so an 80 GiB allocation costs nothing until it is used.
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

#include "sim.h"

#define SPACE (1ULL << 40)
#define PAGE (1ULL << 16)
#define GAP (1ULL << 20)  // between allocations
#define ALIGNMENT 256

enum { UNTOUCHED = 0, STORED = 1, FILLED = 0x100 };  // a page's state; FILLED comes with its byte

static struct {
    uint64_t base, next;
    char* bytes;
    uint16_t* pages;
    Allocation* all;
    int count;
    int64_t charged;  // the bytes of the GPU that this process has
    struct sigaction earlier_handler;
} memory;

static void on_segfault(int signal, siginfo_t* info, void* context) {
    (void)context;
    if (memory_is_device((uint64_t)info->si_addr)) {
        fault("the host touched device memory, %s", memory_describe((uint64_t)info->si_addr));
    }
    sigaction(signal, &memory.earlier_handler, NULL);  // the access is retried, and goes there
}

static void* reserve(uint64_t bytes, int access) {
    void* range = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) {
        fault("cannot reserve %" PRIu64 " MiB of addresses; is `ulimit -v` set?", bytes >> 20);
    }
    return range;
}

static void start(void) {
    memory.base = ROUND_UP((uint64_t)reserve(SPACE + PAGE, PROT_NONE), PAGE);
    memory.next = GAP;
    memory.bytes = reserve(SPACE, PROT_READ | PROT_WRITE);
    memory.pages = reserve(SPACE / PAGE * sizeof(uint16_t), PROT_READ | PROT_WRITE);
    const struct sigaction handler = {.sa_sigaction = on_segfault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &handler, &memory.earlier_handler);
}

bool memory_is_device(uint64_t address) {
    return memory.base && address - memory.base < SPACE;
}

bool memory_charge(int64_t bytes) {
    atomic_long* used = &sim.world->used[sim.device];
    if (bytes > sim.gpu->memory - *used) {
        return false;
    }
    *used += bytes;
    memory.charged += bytes;
    sim.totals.peak_bytes = MAX(sim.totals.peak_bytes, *used);
    return true;
}

uint64_t memory_allocate(uint64_t bytes, MemoryKind kind) {
    if (!memory.base) {
        start();
    }
    uint64_t address;
    if (kind != DEVICE_MEMORY) {
        address = (uint64_t)reserve(MAX(bytes, 1), PROT_READ | PROT_WRITE);
        if (!sim.dry) {  // a dry run touches none of it, so it may pin more than the machine has
            memset((void*)address, POISON, bytes);
        }
    } else {
        if (bytes > INT64_MAX || !memory_charge((int64_t)bytes)) {
            return 0;
        }
        address = memory.base + memory.next + ALIGNMENT;  // no better aligned than is promised
        memory.next += ROUND_UP(bytes, PAGE) + GAP;
        if (memory.next > SPACE) {
            fault("more than %llu GiB were allocated in all, which is not simulated", SPACE >> 30);
        }
    }
    *APPEND(memory.all, memory.count) = (Allocation){address, bytes, kind, false};
    return address;
}

bool memory_register(uint64_t address, uint64_t bytes) {
    for (const Allocation* a = memory.all; a < memory.all + memory.count; a++) {
        if (!a->freed && address < a->address + a->bytes && a->address < address + bytes) {
            return false;
        }
    }
    *APPEND(memory.all, memory.count) = (Allocation){address, bytes, REGISTERED_MEMORY, false};
    return true;
}

void memory_free(const char* call, uint64_t address, MemoryKind kind) {
    for (Allocation* a = memory.all; a < memory.all + memory.count; a++) {
        if (a->address == address && a->kind == kind && !a->freed) {
            a->freed = true;
            if (kind == DEVICE_MEMORY) {
                memory_charge(-(int64_t)a->bytes);
                madvise(memory.bytes + address - ALIGNMENT - memory.base, a->bytes + ALIGNMENT,
                        MADV_DONTNEED);
            } else if (kind != REGISTERED_MEMORY) {
                mprotect((void*)address, a->bytes, PROT_NONE);
                madvise((void*)address, a->bytes, MADV_DONTNEED);
            }
            return;
        }
    }
    fault("%s of something that it cannot free: %s", call, memory_describe(address));
}

void memory_release_all(void) {
    memory_charge(-memory.charged);
}

static bool holds(const Allocation* a, uint64_t address, uint64_t bytes) {
    return !a->freed && bytes <= a->bytes && address - a->address <= a->bytes - bytes;
}

const Allocation* memory_find(uint64_t address, uint64_t bytes) {
    static int last;
    if (memory.count > 0 && holds(&memory.all[last], address, bytes)) {
        return &memory.all[last];
    }
    for (int i = memory.count - 1; i >= 0; i--) {
        if (holds(&memory.all[i], address, bytes)) {
            last = i;
            return &memory.all[i];
        }
    }
    return NULL;
}

const char* memory_describe(uint64_t address) {
    static const char* const kinds[] = {"n", " pinned", " managed", " registered"};
    static char text[160];
    snprintf(text, sizeof text, "at %#" PRIx64 ", which is %s", address,
             memory_is_device(address) ? "in no allocation" : "not device memory");
    uint64_t nearest = GAP;
    for (const Allocation* a = memory.all; a < memory.all + memory.count; a++) {
        const int64_t offset = (int64_t)(address - a->address);
        const uint64_t distance = offset < 0 ? -offset : MAX(offset - (int64_t)a->bytes, 0);
        if (distance < nearest && (a->kind == DEVICE_MEMORY) == memory_is_device(address)) {
            nearest = distance;
            snprintf(text, sizeof text,
                     "at offset %" PRId64 " of a%s allocation of %" PRIu64 " bytes", offset,
                     a->freed ? " freed" : kinds[a->kind], a->bytes);
        }
    }
    return text;
}

void memory_check(const char* call, const char* what, const void* pointer, uint64_t bytes) {
    if (bytes > 0 && !memory_find((uint64_t)pointer, bytes)) {
        fault("%s: %s is out of bounds: %" PRIu64 " bytes %s", call, what, bytes,
              memory_describe((uint64_t)pointer));
    }
}

static int fill_of(uint64_t page) {
    return memory.pages[page] == UNTOUCHED ? POISON : memory.pages[page] & 0xff;
}

char* memory_at(uint64_t address, uint64_t bytes) {
    if (!memory_is_device(address)) {
        return (char*)address;
    }
    const uint64_t at = address - memory.base;
    for (uint64_t page = at / PAGE; page * PAGE < at + bytes; page++) {
        if (memory.pages[page] != STORED) {
            memset(memory.bytes + page * PAGE, fill_of(page), PAGE);
            memory.pages[page] = STORED;
        }
    }
    return memory.bytes + at;
}

void memory_fill(uint64_t address, int byte, uint64_t bytes) {
    for (uint64_t chunk; bytes > 0; address += chunk, bytes -= chunk) {
        chunk = MIN(bytes, PAGE - address % PAGE);
        if (chunk == PAGE && memory_is_device(address)) {
            memory.pages[(address - memory.base) / PAGE] = FILLED | (byte & 0xff);
        } else {
            memset(memory_at(address, chunk), byte, chunk);
        }
    }
}

void memory_copy(uint64_t dst, uint64_t src, uint64_t bytes) {
    for (uint64_t chunk; bytes > 0; dst += chunk, src += chunk, bytes -= chunk) {
        chunk = MIN(bytes, PAGE - src % PAGE);
        const uint64_t page = (src - memory.base) / PAGE;
        if (memory_is_device(src) && memory.pages[page] != STORED) {
            memory_fill(dst, fill_of(page), chunk);
        } else {
            memcpy(memory_at(dst, chunk), memory_at(src, chunk), chunk);
        }
    }
}
