// The job is the set of processes that mpirun starts. The model and the schemes can be read without
// these files:
//
//   job/launch.c    starting and ending it, and small messages between its hosts
//   job/threads.c   each rank's share of the machine's cores
//   job/watchdog.c  the timeout for a rank that stalls
//   job/timeline.c  when each computation and transfer ran
#pragma once

#include "backend.h"

// ---------------------------------------------------------------------------------------------
// Starting and ending it (launch.c)

// Without a launcher the job is this one process, and MPI is never started.
void job_start(void);

// Returns what this rank should exit with, so that the job's exit status is `status`.
int job_finish(int status);

// Sets this rank's OpenMP threads to `requested`, or with 0 to its share of the machine's cores.
void job_set_threads(int requested);

// ---------------------------------------------------------------------------------------------
// Small messages between the hosts (launch.c)

// These work on host memory and block until they are done. All ranks call them together.
void job_reduce_or(void* data, int64_t bytes);  // rank 0 gets the bitwise OR of all ranks' data
void job_all_gather(void* data, int bytes);     // in place, with `bytes` for each rank
void job_broadcast(void* data, int bytes);      // from rank 0
double job_min(double value);
double job_max(double value);
void job_max_each(double* values, int count);  // in place
double job_sum(double value);
void job_barrier(void);

// ---------------------------------------------------------------------------------------------
// The timeout (watchdog.c)

// The watchdog thread ends the job when this rank has waited too long for the other ranks.
void watchdog_start(void);                  // job_start calls it
void watchdog_set_timeout(double seconds);  // 0, the default, is no limit

// Ends the job with this message, unless it is called again within these seconds. NULL is no limit.
void watchdog_set_deadline(double seconds, const char* message);

// Changes the number of transfers that this rank is waiting for. Every call restarts the timeout.
void watchdog_expect(int change);

// A second thread calls these functions a few times a second, to follow a GPU's work. They never
// run concurrently, nor after they are removed. watchdog_poll calls them now, unless they are
// running.
void watchdog_add_poll(void (*poll)(void));
void watchdog_remove_poll(void (*poll)(void));
void watchdog_poll(void);

// ---------------------------------------------------------------------------------------------
// The timeline (timeline.c). Nothing is recorded until timeline_record(true).

// Spans on a stream nest. `details` is a printf format for the members of a JSON object, or NULL.
void trace_begin(Stream stream, const char* name, const char* details, ...) PRINTF_LIKE(3);
void trace_end(Stream stream);

// Ends the last phase of a step and begins the next one, also for Nsight. NULL begins none.
void trace_phase(const char* name);

typedef struct TraceSpan {
    struct TraceSpan *next, *outer;
    Stream stream;
    double begin, end;  // the device writes these, so a span never moves
    char name[24], details[64];
} TraceSpan;

void timeline_record(bool on);

// Returns the list of the spans since the last call, and the caller frees each. Call it after a
// device_wait, and with no span open.
TraceSpan* timeline_take_spans(int64_t* count);
