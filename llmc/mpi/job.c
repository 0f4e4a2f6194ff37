// job.h on MPI. Both back ends use it: NCCL, too, needs MPI to start its ranks.
#include "llmc/system/job.h"

#include <mpi.h>
#include <unistd.h>

#include "llmc/system/watchdog.h"

enum {
    PIECE_BYTES = 1 << 24,  // MPI counts are ints, so long messages go in pieces
    TAG_FAILED = 1,
};

static struct {
    bool launched;
    int rank, size, local_rank, local_size;
} job = {false, 0, 1, 0, 1};

void job_start(void) {
    job.launched = getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
    const char* tasks = getenv("SLURM_STEP_NUM_TASKS");
    if (!job.launched && tasks && strcmp(tasks, "1") != 0) {
        fail("srun started %s tasks without MPI, so each would train alone; use `srun --mpi=pmix`, "
             "or mpirun",
             tasks);
    }
    if (!job.launched) {
        return;
    }
    setenv("OMPI_MCA_orte_execute_quiet", "1", 0);  // no banner from MPI_Abort under our message
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job.size);
    MPI_Comm local;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local);
    MPI_Comm_rank(local, &job.local_rank);
    MPI_Comm_size(local, &job.local_size);
    MPI_Comm_free(&local);
}

// mpirun takes any other status than 0 as a reason to kill the ranks that are left. So rank 0 alone
// gives it, and last.
int job_finish(int status) {
    if (job.launched) {
        job_barrier();
        MPI_Finalize();
        usleep(status && job.rank == 0 ? 200000 : 0);
    }
    return job.rank == 0 ? status : 0;
}

int job_rank(void) {
    return job.rank;
}

int job_size(void) {
    return job.size;
}

int job_local_rank(void) {
    return job.local_rank;
}

int job_local_size(void) {
    return job.local_size;
}

// Most errors strike every rank at once, and some strike only one. Each failing rank tells the
// ranks above it, then listens for a second: the lowest of them hears nothing, and reports.
void job_wait_to_report(void) {
    for (int rank = job.rank + 1; rank < job.size; rank++) {
        MPI_Request request;
        MPI_Isend(NULL, 0, MPI_BYTE, rank, TAG_FAILED, MPI_COMM_WORLD, &request);
        MPI_Request_free(&request);
    }
    int heard = 0;
    for (double start = now_seconds(); job.rank > 0 && !heard && now_seconds() < start + 1;) {
        MPI_Iprobe(MPI_ANY_SOURCE, TAG_FAILED, MPI_COMM_WORLD, &heard, MPI_STATUS_IGNORE);
        usleep(1000);
    }
    if (heard) {
        sleep(5);  // until that one has reported
        _exit(1);
    }
}

void job_abort(void) {
    if (job.launched) {
        usleep(50000);  // Open MPI 5 prints a banner regardless: let our message come first
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

// MPI_Wait spins. A rank that is kept waiting sleeps instead, and leaves its core to the others.
static void wait_politely(MPI_Request* request) {
    watchdog_expect(1);
    double start = now_seconds();
    for (int done = 0; !done;) {
        MPI_Test(request, &done, MPI_STATUS_IGNORE);
        if (!done && now_seconds() > start + 0.01) {
            usleep(200);
        }
    }
    watchdog_expect(-1);
}

void job_all_gather(void* data, int bytes) {
    if (job.size > 1) {
        MPI_Request request;
        MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, data, bytes, MPI_BYTE, MPI_COMM_WORLD, &request);
        wait_politely(&request);
    }
}

void job_broadcast(void* data, int64_t bytes) {
    for (int64_t at = 0; job.size > 1 && at < bytes; at += PIECE_BYTES) {
        MPI_Request request;
        int count = (int)min64(PIECE_BYTES, bytes - at);
        MPI_Ibcast((char*)data + at, count, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
        wait_politely(&request);
    }
}

void job_merge(void* data, int64_t bytes) {
    job_barrier();
    for (int64_t at = 0; job.size > 1 && at < bytes; at += PIECE_BYTES) {
        char* piece = (char*)data + at;
        int count = (int)min64(PIECE_BYTES, bytes - at);
        const void* mine = job.rank == 0 ? MPI_IN_PLACE : piece;
        MPI_Reduce(mine, piece, count, MPI_BYTE, MPI_BOR, 0, MPI_COMM_WORLD);
    }
}

static double reduce(double value, MPI_Op op) {
    if (job.size > 1) {
        MPI_Request request;
        MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, op, MPI_COMM_WORLD, &request);
        wait_politely(&request);
    }
    return value;
}

double job_max(double value) {
    return reduce(value, MPI_MAX);
}

double job_sum(double value) {
    return reduce(value, MPI_SUM);
}

void job_barrier(void) {
    reduce(0, MPI_SUM);
}
