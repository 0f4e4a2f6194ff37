// Starts and ends the job, and passes small messages between its hosts. Both back ends use it,
// because NCCL also needs MPI to start its ranks.
#include <fcntl.h>
#include <unistd.h>

#include "llmc/job.h"

// A closed stream would give its descriptor to the next file that is opened, and messages would
// then be written into that file. `open` takes the lowest free descriptor.
static void open_standard_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        if (fcntl(stream, F_GETFD) < 0) {
            open("/dev/null", O_RDWR);
        }
    }
}

// A launcher that MPI cannot talk to leaves each process to train alone. Inside a Slurm job,
// mpirun's count is the right one, because Slurm counts only its daemons.
static void check_launcher(const char* remedy) {
    static const char* const variables[] = {"OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS",
                                            "PMI_SIZE"};
    const char* started = NULL;
    for (int i = 0; i < COUNT(variables) && !started; i++) {
        started = getenv(variables[i]);
    }
    if (started && strtol(started, NULL, 10) != job.size) {
        fail("%s tasks were started, but this job has %d rank%s, so each would train alone; %s",
             started, job.size, job.size == 1 ? "" : "s", remedy);
    }
}

#ifdef NO_MULTI_GPU  // a job of one rank, built without MPI

void job_start(void) {
    open_standard_streams();
    check_launcher("this build is for one rank, so rebuild it without NO_MULTI_GPU=1");
    watchdog_start();
}

// clang-format off
int job_finish(int status) { return status; }
void job_reduce_or(void* data, int64_t bytes) { (void)data, (void)bytes; }
void job_all_gather(void* data, int bytes) { (void)data, (void)bytes; }
void job_broadcast(void* data, int bytes) { (void)data, (void)bytes; }
double job_min(double value) { return value; }
double job_max(double value) { return value; }
void job_max_each(double* values, int count) { (void)values, (void)count; }
double job_sum(double value) { return value; }
void job_barrier(void) {}
// clang-format on

#else

#include <mpi.h>

static bool launched;

// Most errors happen on every rank at once, and some on only one. So each failing rank notifies the
// ranks above it, and then listens for a second. The lowest of them hears nothing, and reports.
static void report_and_abort(const char* message) {
    enum { TAG_FAILED = 1 };
    for (int rank = job.rank + 1; rank < job.size; rank++) {
        MPI_Request request;
        MPI_Isend(NULL, 0, MPI_BYTE, rank, TAG_FAILED, MPI_COMM_WORLD, &request);
        MPI_Request_free(&request);
    }
    int heard = 0;
    const double deadline = now_seconds() + 1;
    while (job.rank > 0 && !heard && now_seconds() < deadline) {
        MPI_Iprobe(MPI_ANY_SOURCE, TAG_FAILED, MPI_COMM_WORLD, &heard, MPI_STATUS_IGNORE);
        usleep(1000);
    }
    if (heard) {
        sleep(5);  // until the lower rank has reported
        _exit(1);
    }
    print_error(message);
    usleep(50000);  // Open MPI 5 always prints a banner, and the message should come before it
    MPI_Abort(MPI_COMM_WORLD, 1);
}

void job_start(void) {
    open_standard_streams();
    launched = getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
    if (launched) {
        setenv("OMPI_MCA_orte_execute_quiet", "1", 0);  // hides the banner of MPI_Abort
        int provided;
        MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
        MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
        MPI_Comm_size(MPI_COMM_WORLD, &job.size);
        MPI_Comm local;
        MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local);
        MPI_Comm_rank(local, &job.local_rank);
        MPI_Comm_size(local, &job.local_size);
        MPI_Comm_free(&local);
        job.on_failure = report_and_abort;
    }
    check_launcher("use `srun --mpi=pmix`, or the mpirun of the Open MPI that built this program");
    watchdog_start();
}

// mpirun kills the remaining ranks when one exits with a status other than 0. So only rank 0
// returns the status, and it exits last.
int job_finish(int status) {
    if (launched) {
        job_barrier();
        MPI_Finalize();
        if (status != 0 && job.rank == 0) {
            usleep(200000);
        }
    }
    return job.rank == 0 ? status : 0;
}

// ---------------------------------------------------------------------------------------------
// Messages between hosts

// MPI_Wait spins. A rank that has to wait long sleeps instead, and leaves its core to the others.
static void sleep_until_done(MPI_Request* request) {
    watchdog_expect(1);
    const double start = now_seconds();
    int done = 0;
    while (!done) {
        MPI_Test(request, &done, MPI_STATUS_IGNORE);
        if (!done && now_seconds() > start + 0.01) {
            usleep(200);
        }
    }
    watchdog_expect(-1);
}

void job_all_gather(void* data, int bytes) {
    if (launched) {
        MPI_Request request;
        MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, data, bytes, MPI_BYTE, MPI_COMM_WORLD, &request);
        sleep_until_done(&request);
    }
}

void job_broadcast(void* data, int bytes) {
    if (launched) {
        MPI_Request request;
        MPI_Ibcast(data, bytes, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
        sleep_until_done(&request);
    }
}

void job_reduce_or(void* data, int64_t bytes) {
    enum { CHUNK_BYTES = 1 << 22 };  // an MPI count is an int
    if (job.size == 1) {
        return;
    }
    job_barrier();
    for (int64_t at = 0; at < bytes; at += CHUNK_BYTES) {
        char* chunk = (char*)data + at;
        const int count = (int)min64(CHUNK_BYTES, bytes - at);
        const void* mine = job.rank == 0 ? MPI_IN_PLACE : chunk;
        MPI_Reduce(mine, chunk, count, MPI_BYTE, MPI_BOR, 0, MPI_COMM_WORLD);
    }
}

static void reduce_numbers(double* values, int count, MPI_Op op) {
    if (launched) {
        MPI_Request request;
        MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, op, MPI_COMM_WORLD, &request);
        sleep_until_done(&request);
    }
}

void job_max_each(double* values, int count) {
    reduce_numbers(values, count, MPI_MAX);
}

double job_min(double value) {
    reduce_numbers(&value, 1, MPI_MIN);
    return value;
}

double job_max(double value) {
    job_max_each(&value, 1);
    return value;
}

double job_sum(double value) {
    reduce_numbers(&value, 1, MPI_SUM);
    return value;
}

void job_barrier(void) {
    job_sum(0);
}

#endif
