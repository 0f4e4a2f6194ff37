// The simulated machine: its GPUs, their memory and their streams.
//
//   api/   simulates the CUDA runtime, cuBLASLt and NCCL, and queues their work on streams
//   ptx/   finds a kernel's PTX in the program, decodes it and executes it
//
// A process drives one GPU. It holds sim_lock during each call and while work runs.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(a, multiple) (((a) + (multiple)-1) / (multiple) * (multiple))

// Grows `array` by one zeroed element, and gives its address.
#define APPEND(array, count) \
    ((array) = grow(array, count, sizeof(__typeof__(*(array)))), &(array)[(count)++])

enum { POISON = 0xff };  // NaN as any float, and -1 as any integer

// ---------------------------------------------------------------------------------------------
// machine.c

enum { MAX_GPUS = 64, MAX_PROCESSES = 1024 };

typedef struct {
    const char *name, *title;
    int major, minor, sms;
    int shared_per_block, threads_per_sm, blocks_per_sm;
    int64_t memory;
    int l2_bytes, clock_khz, memory_clock_khz, memory_bus_bits;
    int nccl_channels;
} Gpu;

// What the other processes of the run can see of one.
typedef struct {
    atomic_bool busy, exited;
    atomic_long wait;  // 0, or a number that no earlier wait had; it covers the fields below
    int waits_for;     // a process
    char message[96], call[160];
} Process;

typedef struct {
    atomic_int processes;
    atomic_long used[MAX_GPUS];  // bytes
    Process process[MAX_PROCESSES];
} World;

// What --counters reports for a whole GPU.
typedef struct {
    int64_t host_waits;          // calls that had the host wait for a stream
    int64_t matmuls;             // calls of cuBLASLt
    int64_t copies, copy_bytes;  // with memsets; the bytes leave out copies to and from the host
    int64_t collectives, send_recvs;  // a group of NCCL calls counts once
    int64_t peak_bytes;
} Totals;

typedef struct {
    const Gpu* gpu;
    int gpus;
    uint64_t seed;
    bool dry, counters, allow_races, elect_lowest;
    int64_t edges, queue, stall;
    double timeout;
    const char *refuse, *hang, *log, *folder;

    World* world;
    int process;  // this process's index in the world
    int device;   // its GPU's index in the machine
    double last_call;
    Totals totals;
} Sim;

extern Sim sim;

void sim_lock(void);  // the first call joins the world
void sim_unlock(void);

// Reports what the program did wrong, or what is not simulated, and ends the run.
void fault(const char* format, ...) PRINTF_LIKE(1) __attribute__((noreturn));

void* zeroed(size_t bytes) __attribute__((returns_nonnull));
void* duplicate(const void* data, size_t bytes) __attribute__((returns_nonnull));
void* grow(void* array, int count, size_t size) __attribute__((returns_nonnull));
uint64_t mix(uint64_t hash, uint64_t value);
double now(void);

// ---------------------------------------------------------------------------------------------
// memory.c

// All but the first lie in host memory, which the GPU can then access too.
typedef enum { DEVICE_MEMORY, PINNED_MEMORY, MANAGED_MEMORY, REGISTERED_MEMORY } MemoryKind;

typedef struct {
    uint64_t address, bytes;
    MemoryKind kind;
    bool freed;
} Allocation;

uint64_t memory_allocate(uint64_t bytes, MemoryKind kind);  // 0 if the GPU is full
bool memory_register(uint64_t address, uint64_t bytes);     // false if some of it already is
void memory_free(const char* call, uint64_t address, MemoryKind kind);
bool memory_charge(int64_t bytes);  // for what a library allocates or frees; false if it is full
void memory_release_all(void);
bool memory_is_device(uint64_t address);

// The live allocation that holds all these bytes, or NULL. It is valid until the next is made.
const Allocation* memory_find(uint64_t address, uint64_t bytes);
const char* memory_describe(uint64_t address);  // relative to the nearest allocation
void memory_check(const char* call, const char* what, const void* pointer, uint64_t bytes);

// Where the simulator keeps bytes that were checked. Host addresses come back as they are.
char* memory_at(uint64_t address, uint64_t bytes);
void memory_fill(uint64_t address, int byte, uint64_t bytes);
void memory_copy(uint64_t dst, uint64_t src, uint64_t bytes);

// ---------------------------------------------------------------------------------------------
// streams.c

typedef struct Stream Stream;

// The point after a stream's first `count` entries. With no stream it is always reached.
typedef struct {
    Stream* stream;
    uint64_t count;
} Mark;

Stream* stream_create(bool blocking);
void stream_destroy(Stream* stream);
Stream* stream_find(const char* call, const void* handle);  // NULL is the legacy default stream

// Both take over `data`, and `name` is for --log. A collective returns false while it waits for
// another process.
void stream_add(Stream* stream, const char* name, void (*run)(void* data), void* data);
void stream_add_collective(Stream* stream, const char* name, bool (*try_to_run)(void* data),
                           void* data);
void stream_wait(Stream* stream, Mark mark);
Mark stream_end(Stream* stream);

bool streams_advance(Mark mark);  // as far as possible without waiting; true if it is reached
void streams_finish(Mark mark);
void streams_finish_all(void);
