// Messages and failures. The rest of job.h is in mpi/job.c, or without MPI in cuda/alone.c.
#include "job.h"

#include <setjmp.h>
#include <signal.h>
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

enum { MESSAGE_BYTES = 8192 };
static jmp_buf* attempting;
static char failure[MESSAGE_BYTES];

// A message may quote a damaged file, which must not get to drive the terminal.
static void format_error(char* message, const char* format, va_list args) {
    vsnprintf(message, MESSAGE_BYTES, format, args);
    for (; *message; message++) {
        *message = (char)((unsigned char)*message < ' ' && *message != '\n' ? '?' : *message);
    }
}

// In one write, so that ranks do not interleave.
static void print_error(const char* message) {
    if (job_rank() == 0) {
        fprintf(stderr, "error: %s\n", message);
    } else {
        fprintf(stderr, "error: on rank %d, %s\n", job_rank(), message);
    }
}

const char* attempt(void (*work)(void* argument), void* argument) {
    jmp_buf here;
    attempting = &here;
    if (setjmp(here) != 0) {
        attempting = NULL;
        return failure;
    }
    work(argument);
    attempting = NULL;
    return NULL;
}

void fail(const char* format, ...) {
    va_list args;
    va_start(args, format);
    format_error(failure, format, args);
    va_end(args);
    if (attempting) {
        longjmp(*attempting, 1);
    }
    signal(SIGTERM, SIG_DFL);
    job_wait_to_report();
    print_error(failure);
    job_abort();
    exit(1);
}

void abandon(const char* format, ...) {
    char message[MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    format_error(message, format, args);
    va_end(args);
    signal(SIGTERM, SIG_DFL);
    sleep(3 * min64(job_local_rank(), 8));  // the first to leave ends the others, within 2 s
    print_error(message);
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
