// What every other file uses: number types, messages and errors, allocation, and text.
#pragma once

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define VERSION "0.1.0"
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))
#define MUST_USE __attribute__((warn_unused_result))

// ---------------------------------------------------------------------------------------------
// Numbers

static_assert(sizeof(long) == 8, "messages print an int64_t with %ld");

// The upper half of a float. It is a struct so that no arithmetic happens on it by accident.
typedef struct {
    uint16_t bits;
} bf16;

static inline float bf16_to_float(bf16 x) {
    uint32_t bits = (uint32_t)x.bits << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Rounds to nearest, ties to even. A NaN stays a NaN.
static inline bf16 float_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t rounded = value != value ? 0x7fc00000 : bits + 0x7fff + ((bits >> 16) & 1);
    bf16 x = {(uint16_t)(rounded >> 16)};
    return x;
}

typedef enum { DTYPE_BF16, DTYPE_F32, DTYPE_F64 } DType;

// floatX is the type of weights and activations, chosen at build time.
#ifdef PRECISION_BF16
typedef bf16 floatX;
#define X_IS_BF16 true
#define PRECISION_NAME "bf16"
#define x_to_float bf16_to_float
#define float_to_x float_to_bf16
#else
typedef float floatX;
#define X_IS_BF16 false
#define PRECISION_NAME "fp32"
#define x_to_float(x) (x)
#define float_to_x(x) ((float)(x))
#endif
#define DTYPE_X (X_IS_BF16 ? DTYPE_BF16 : DTYPE_F32)

static inline int64_t dtype_bytes(DType type) {
    if (type == DTYPE_BF16) {
        return 2;
    }
    return type == DTYPE_F32 ? 4 : 8;
}

// The indices [first, first + count).
typedef struct {
    int64_t first, count;
} Range;

static inline int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline Range intersect(Range a, Range b) {
    const int64_t first = max64(a.first, b.first);
    const Range both = {first, max64(0, min64(a.first + a.count, b.first + b.count) - first)};
    return both;
}

static inline int64_t clamp64(int64_t x, int64_t low, int64_t high) {
    return min64(max64(x, low), high);
}

static inline int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int64_t round_up(int64_t a, int64_t multiple) {
    return ceil_div(a, multiple) * multiple;
}

// Mixes a value into a hash, with SplitMix64's finalizer. It is also the only random number
// generator: hash64(key, i) is random number i, so any rank can compute it without shared state.
static inline uint64_t hash64(uint64_t hash, uint64_t value) {
    uint64_t x = hash + (value + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

static inline uint64_t hash_bytes(uint64_t hash, const void* data, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char*)data + i, min64(8, bytes - i));
        hash = hash64(hash, word);
    }
    return hash;
}

static inline double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// ---------------------------------------------------------------------------------------------
// Messages and errors

// The job is the set of processes that mpirun started, and each of them is a rank.
typedef struct {
    int rank, size;
    int local_rank, local_size;               // among the ranks on this machine
    void (*on_failure)(const char* message);  // reports the message and ends every rank
    bool can_save;                            // the run has begun, and it saves if it has to stop
    const char* volatile pending_error;       // from fail_after_saving
} Job;

extern Job job;  // filled in by job_start

// Prints a line on rank 0.
void say(const char* format, ...) PRINTF_LIKE(1);

// Ends every rank with status 1. Any set of ranks may call it, and only one of them prints.
void fail(const char* format, ...) PRINTF_LIKE(1) __attribute__((noreturn));

// For an error that leaves the weights intact. In a run that can save, this only records the
// message and returns. The ranks then abandon the step, save the one before it, and fail.
void fail_after_saving(const char* format, ...) PRINTF_LIKE(1);

// As `fail`, for a thread that must not call MPI: this rank exits, and the launcher ends the rest.
void fail_without_mpi(const char* format, ...) PRINTF_LIKE(1) __attribute__((noreturn));

void print_error(const char* message);

// A function whose caller may want to continue returns an Error: NULL for success, or else a
// message from text_format that names the cause and the remedy.
typedef char* Error;
void fail_on(Error error);

// ---------------------------------------------------------------------------------------------
// Allocation

// Host memory. host_alloc clears it. Both end the job if there is not enough.
void* host_alloc(int64_t bytes) __attribute__((returns_nonnull));
void* host_resize(void* memory, int64_t bytes) __attribute__((returns_nonnull));
#define HOST_ALLOC(type, count) ((type*)host_alloc((int64_t)sizeof(type) * (count)))
#define HOST_RESIZE(memory, type, count) \
    ((type*)host_resize(memory, (int64_t)sizeof(type) * (count)))

// All the memory of this machine, or the limit of this container if that is lower.
int64_t host_memory_bytes(void);

// ---------------------------------------------------------------------------------------------
// Text

// Returns a new string, which the caller frees.
char* text_format(const char* format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));
char* text_vformat(const char* format, va_list args) __attribute__((returns_nonnull));

// A string that is returned by value, for use inside a call: say("%s", text_bytes(n).text).
typedef struct {
    char text[32];
} ShortText;

ShortText text_exact(double value);       // the fewest digits that read back as the same double
ShortText text_count(double count);       // 1.23M
ShortText text_bytes(double bytes);       // 1.23 GiB
ShortText text_duration(double seconds);  // 1m23s

// Returns the length of the UTF-8 character at the start of the text, or 0 if it is not valid.
int utf8_decode(uint32_t* code, const char* text, int64_t bytes);

// Returns a new string that is safe on a terminal: control codes and invalid bytes become \xNN.
char* text_printable(const char* text, int64_t bytes);
char* text_for_shell(const char* word);  // a new string, in quotes if a shell needs them

// Reads up to `count` numbers from a file in /sys. Numbers that are missing keep their values.
void read_numbers(double* numbers, int count, const char* path);
