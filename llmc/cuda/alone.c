// NO_MULTI_GPU=1: a job of one rank, in place of mpi/ and comm.c. It needs neither MPI nor NCCL.
#include "gpu.h"
#include "llmc/comm.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)
// clang-format off

void job_start(void) {
    const char* ranks = getenv("OMPI_COMM_WORLD_SIZE");
    ranks = ranks ? ranks : getenv("SLURM_STEP_NUM_TASKS");
    if (ranks && strcmp(ranks, "1") != 0) {
        fail("this build is for one rank, and %s were started; rebuild it without NO_MULTI_GPU=1",
             ranks);
    }
}

int job_rank(void) { return 0; }
int job_size(void) { return 1; }
int job_local_rank(void) { return 0; }
int job_local_size(void) { return 1; }
double job_max(double value) { return value; }
double job_sum(double value) { return value; }

int job_finish(int status) { return status; }
void job_broadcast(void* data, int64_t bytes) {}
void job_merge(void* data, int64_t bytes) {}
void job_all_gather(void* data, int bytes) {}
void job_barrier(void) {}
void job_wait_to_report(void) {}
void job_abort(void) {}
void channels_check(void) {}
void transfers_follow_compute(void) {}

// Every group has one member, so comm.c never comes here.
void* channel_open(const Group* group) { abort(); }
void channel_close(void* channel) { abort(); }
void channel_exchange(const Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                      const int64_t* send_bytes) { abort(); }
void channel_collective(const Group* group, Collective kind, void* buffer, int64_t count,
                        DType type) { abort(); }
void channel_wait(void) { abort(); }

// NOLINTEND(misc-unused-parameters)
