// Messages and failures. The rest of job.h is in mpi/job.c, or without MPI in cuda/alone.c.
#include "job.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void say(const char* format, ...) {
    if (job_rank() == 0) {
        va_list args;
        va_start(args, format);
        vprintf(format, args);
        va_end(args);
        putchar('\n');
        fflush(stdout);
    }
}

// In one write, so that ranks do not interleave.
static void print_error(const char* format, va_list args) {
    char message[8192];
    vsnprintf(message, sizeof message, format, args);
    if (job_rank() == 0) {
        fprintf(stderr, "error: %s\n", message);
    } else {
        fprintf(stderr, "error: on rank %d, %s\n", job_rank(), message);
    }
}

void fail(const char* format, ...) {
    job_wait_to_report();
    va_list args;
    va_start(args, format);
    print_error(format, args);
    va_end(args);
    job_abort();
    exit(1);
}

void abandon(const char* format, ...) {
    sleep(3 * min64(job_local_rank(), 8));  // the first to leave ends the others, within 2 s
    va_list args;
    va_start(args, format);
    print_error(format, args);
    va_end(args);
    _exit(1);
}

static void* check_memory(void* memory, int64_t bytes) {
    if (!memory) {
        fail("out of host memory: could not allocate %" PRId64 " bytes", bytes);
    }
    return memory;
}

void* host_alloc(int64_t bytes) {
    return check_memory(calloc(max64(bytes, 1), 1), bytes);
}

void* host_resize(void* memory, int64_t bytes) {
    return check_memory(realloc(memory, max64(bytes, 1)), bytes);
}
