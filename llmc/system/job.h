// The job: the processes that mpirun started, how they talk about host memory, and how they end.
// Tensors never pass through here; they use comm.h.
#pragma once

#include "llmc/base.h"

// Without a launcher the job is this one process, and MPI is never started.
void job_start(void);
int job_finish(
    int status);  // returns what this rank should exit with, for the job to have `status`

int job_rank(void);
int job_size(void);
int job_local_rank(void);  // among the ranks on this machine
int job_local_size(void);

// Prints a line on rank 0.
void say(const char* format, ...) PRINTF_LIKE(1);

// Ends every rank with status 1. Any set of ranks may call it: only one of them prints.
void fail(const char* format, ...) PRINTF_LIKE(1) __attribute__((noreturn));

// Runs `work`, which must call no other rank. If it calls `fail`, the job goes on: this returns the
// message, and otherwise NULL. What `work` had allocated by then is lost.
const char* attempt(void (*work)(void* argument), void* argument);

// `fail` from any thread, without calling MPI: this rank exits, and the launcher ends the rest.
void abandon(const char* format, ...) PRINTF_LIKE(1) __attribute__((noreturn));

// Zeroed host memory, or a failure that says how much was asked for.
void* host_alloc(int64_t bytes) __attribute__((returns_nonnull));
void* host_resize(void* memory, int64_t bytes) __attribute__((returns_nonnull));

// Every rank calls these together, and they return when done.
void job_broadcast(void* data, int64_t bytes);  // from rank 0
void job_merge(void* data, int64_t bytes);      // rank 0 gets the bitwise OR of all ranks' data
void job_all_gather(void* data, int bytes);     // in place: `bytes` for each rank, in order
double job_max(double value);
double job_sum(double value);
void job_barrier(void);

// For `fail`. The first returns on one of the failing ranks, and the second ends all the others.
void job_wait_to_report(void);
void job_abort(void);
