// The job on MPI: its timeout, its start and end, its threads, and transfers of host memory.
// Both back ends use it, because NCCL also needs MPI to start its ranks.
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "comm.h"

// ---------------------------------------------------------------------------------------------
// The watchdog. Neither MPI nor NCCL times out, and a job that hangs keeps its GPUs busy.
//
// Any CUDA call can block behind a stalled collective. So one thread polls the GPU, and another
// keeps the time. That one takes no lock and never calls CUDA.

#define WATCHDOG_PERIOD 0.25  // seconds

typedef void (*Poll)(void);

static struct {
    _Atomic double timeout;
    atomic_int expected;
    atomic_bool active;  // something has happened since the timer last looked
    atomic_bool polling;
    _Atomic Poll polls[2];  // a GPU's attention kernels, and its transfers
} watchdog;

void watchdog_set_timeout(double seconds) {
    watchdog.timeout = seconds;
}

void watchdog_expect(int change) {
    watchdog.expected += change;
    watchdog.active = true;
}

void watchdog_add_poll(Poll poll) {
    assert(!watchdog.polls[0] || !watchdog.polls[1]);
    watchdog.polls[watchdog.polls[0] != NULL] = poll;
}

void watchdog_remove_poll(Poll poll) {
    assert(watchdog.polls[0] == poll || watchdog.polls[1] == poll);
    watchdog.polls[watchdog.polls[0] != poll] = NULL;
    while (watchdog.polling) {
        usleep(100);
    }
}

void watchdog_poll(void) {
    if (atomic_exchange(&watchdog.polling, true)) {
        return;
    }
    for (int i = 0; i < COUNT(watchdog.polls); i++) {
        const Poll poll = watchdog.polls[i];
        if (poll) {
            poll();
        }
    }
    watchdog.polling = false;
}

static void* keep_polling(void* unused) {
    for (;;) {
        usleep((useconds_t)(1e6 * WATCHDOG_PERIOD));
        watchdog_poll();
    }
    return unused;
}

// The timer counts periods instead of reading the clock, so a suspended job does not time out.
static void* keep_time(void* unused) {
    for (double waited = 0; watchdog.timeout == 0 || waited <= watchdog.timeout;) {
        usleep((useconds_t)(1e6 * WATCHDOG_PERIOD));
        const bool active = atomic_exchange(&watchdog.active, false);
        const bool waiting = !active && watchdog.expected != 0 && watchdog.timeout > 0;
        waited = waiting ? waited + WATCHDOG_PERIOD : 0;
    }
    fail_without_mpi("another rank has not answered for %g s: it has stalled, or the network has. "
                     "If it is only slow, raise --comm-timeout",
                     watchdog.timeout);
    return unused;
}

static void start_thread(void* (*function)(void*)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, NULL) != 0 || pthread_detach(thread) != 0) {
        fail("could not start a thread; check the limit that `ulimit -u` shows");
    }
}

static void watchdog_start(void) {
    start_thread(keep_polling);
    start_thread(keep_time);
}

// ---------------------------------------------------------------------------------------------
// Threads
//
// Open MPI's defaults do not suit OpenMP. With one or two ranks it binds each to a single core,
// which leaves the other cores idle. Unbound ranks each start a thread on every core, and those
// threads compete. So the ranks of a machine divide its cores among themselves.

#ifdef __linux__

// Open MPI 4 passes its flags on in the environment. Version 5 does not, so they are read from the
// command line of mpirun. On another node the parent is its daemon, prted, and the binding is kept.
static bool user_chose_binding(void) {
    static const char* const variables[] = {
        "OMPI_MCA_hwloc_base_binding_policy",    "OMPI_MCA_rmaps_base_mapping_policy",
        "OMPI_MCA_hwloc_base_cpu_list",          "OMP_PROC_BIND",
        "PRTE_MCA_hwloc_default_binding_policy", "PRTE_MCA_hwloc_default_cpu_list"};
    static const char* const words[] = {"-bind-to", "-map-by",   "-cpu-list",
                                        "-cpu-set", "-rankfile", "prted"};
    char* path = text_format("/proc/%d/cmdline", getppid());
    FILE* file = fopen(path, "r");
    char command[4096];
    const size_t length = file ? fread(command, 1, sizeof command, file) : 0;
    if (file) {
        fclose(file);
    }
    free(path);
    bool chose = false;
    for (int i = 0; i < COUNT(variables); i++) {
        chose |= getenv(variables[i]) != NULL;
    }
    for (int i = 0; i < COUNT(words); i++) {
        chose |= memmem(command, length, words[i], strlen(words[i])) != NULL;
    }
    return chose;
}

static int64_t cores_per_rank(void) {
    cpu_set_t mine;
    cpu_set_t machine;  // the cores that the launcher may use
    if (sched_getaffinity(0, sizeof mine, &mine) != 0 ||
        sched_getaffinity(getppid(), sizeof machine, &machine) != 0) {
        return omp_get_num_procs() / job.local_size;
    }
    // A container may see every core, but get the CPU time of only a few.
    double cpu_max[2] = {1e9, 1};  // the quota and its period
    read_numbers(cpu_max, 2, "/sys/fs/cgroup/cpu.max");
    const int64_t quota = (int64_t)ceil(cpu_max[0] / cpu_max[1]);

    // OpenMP counts this rank's cores, because OMP_PROC_BIND has bound this thread to just one.
    if (!getenv("OMPI_COMM_WORLD_SIZE")) {  // Slurm may have given each rank cores of its own
        const bool own = omp_get_num_procs() * job.local_size <= sysconf(_SC_NPROCESSORS_ONLN);
        return min64(omp_get_num_procs(), quota) / (own ? 1 : job.local_size);
    }
    CPU_OR(&machine, &machine, &mine);
    if (!user_chose_binding()) {
        sched_setaffinity(0, sizeof machine, &machine);
    }
    return min64(omp_get_num_procs(), min64(CPU_COUNT(&machine), quota) / job.local_size);
}

#else

static int64_t cores_per_rank(void) {
    return omp_get_num_procs() / job.local_size;
}

#endif

void job_set_threads(int requested) {
    const int share = (int)max64(1, cores_per_rank());
    if (requested > 0 || !getenv("OMP_NUM_THREADS")) {
        omp_set_num_threads(requested > 0 ? requested : share);
    }
}

// ---------------------------------------------------------------------------------------------
// Starting and ending the job

// A launcher that MPI cannot talk to leaves each process to train alone. Inside a Slurm job,
// mpirun's count is the right one, because Slurm counts only its daemons.
static void check_launcher(const char* remedy) {
    const char* started = getenv("OMPI_COMM_WORLD_SIZE");
    started = started ? started : getenv("SLURM_STEP_NUM_TASKS");
    started = started ? started : getenv("PMI_SIZE");
    if (started && strtol(started, NULL, 10) != job.size) {
        fail("%s tasks were started, but this job has %d rank%s, so each would train alone; %s",
             started, job.size, job.size == 1 ? "" : "s", remedy);
    }
}

#ifdef NO_MULTI_GPU  // a job of one rank, built without MPI

void job_start(void) {
    standard_streams_open();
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

// An MPI count is an int, so a long message is sent in chunks.
enum { CHUNK_BYTES = 1 << 22 };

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
    for (double start = now_seconds(); job.rank > 0 && !heard && now_seconds() < start + 1;) {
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
    standard_streams_open();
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
        usleep(status && job.rank == 0 ? 200000 : 0);
    }
    return job.rank == 0 ? status : 0;
}

// ---------------------------------------------------------------------------------------------
// Messages between hosts

// MPI_Wait spins. A rank that has to wait long sleeps instead, and leaves its core to the others.
static void sleep_until_done(MPI_Request* request) {
    watchdog_expect(1);
    const double start = now_seconds();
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
        sleep_until_done(&request);
    }
}

void job_broadcast(void* data, int bytes) {
    if (job.size > 1) {
        MPI_Request request;
        MPI_Ibcast(data, bytes, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
        sleep_until_done(&request);
    }
}

void job_reduce_or(void* data, int64_t bytes) {
    job_barrier();
    for (int64_t at = 0; job.size > 1 && at < bytes; at += CHUNK_BYTES) {
        char* chunk = (char*)data + at;
        const int count = (int)min64(CHUNK_BYTES, bytes - at);
        const void* mine = job.rank == 0 ? MPI_IN_PLACE : chunk;
        MPI_Reduce(mine, chunk, count, MPI_BYTE, MPI_BOR, 0, MPI_COMM_WORLD);
    }
}

static void reduce_numbers(double* values, int count, MPI_Op op) {
    if (job.size > 1) {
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

// ---------------------------------------------------------------------------------------------
// The transport for tensors in host memory
//
// Shifts, all-gathers and all-to-alls are non-blocking sends and receives. Open MPI moves data only
// while it is being called, so the CPU's attention calls mpi_poll between its tiles. That is how a
// ring transfer overlaps the computation. Reductions need the CPU anyway, so they block.

typedef struct {
    MPI_Request request;
    double* timestamp;  // if not NULL, gets the time at which this entry is reached
} Pending;

// The requests in flight, oldest first. A transfer's id is the number of requests started up to its
// last one, and entries[i] is request number `base + i`.
static struct {
    Pending* entries;
    int64_t base, finished, started;
} queue;

static Pending* enqueue(void) {
    const int64_t i = queue.started++ - queue.base;
    queue.entries = HOST_RESIZE(queue.entries, Pending, round_up(i + 1, 256));
    queue.entries[i] = (Pending){MPI_REQUEST_NULL, NULL};
    return &queue.entries[i];
}

void mpi_timestamp(double* seconds) {
    if (queue.finished < queue.started) {
        enqueue()->timestamp = seconds;
    }
}

void mpi_poll(void) {
    for (; queue.finished < queue.started; queue.finished++) {
        Pending* oldest = &queue.entries[queue.finished - queue.base];
        int done;
        MPI_Test(&oldest->request, &done, MPI_STATUS_IGNORE);
        if (!done) {
            return;
        }
        if (oldest->timestamp) {
            *oldest->timestamp = now_seconds();
        }
    }
    queue.base = queue.started;
}

static void mpi_wait(Transfer transfer) {
    watchdog_expect(1);
    while (queue.finished < transfer.id) {
        mpi_poll();
    }
    watchdog_expect(-1);
}

static void* mpi_open(const Group* group) {
    MPI_Comm* comm = HOST_ALLOC(MPI_Comm, 1);
    MPI_Comm_split(MPI_COMM_WORLD, job.rank - group->rank * group->stride, group->rank, comm);
    return comm;
}

static void mpi_close(void* communicator) {
    MPI_Comm_free(communicator);
    free(communicator);
}

static Transfer mpi_exchange(const Group* group, const Message* messages, int count) {
    MPI_Comm comm = *(MPI_Comm*)group->communicator;
    for (const Message* m = messages; m < messages + count; m++) {
        for (int64_t at = 0; at < m->bytes; at += CHUNK_BYTES) {
            char* chunk = (char*)m->data + at;
            const int bytes = (int)min64(CHUNK_BYTES, m->bytes - at);
            if (m->is_send) {
                MPI_Isend(chunk, bytes, MPI_BYTE, m->peer, 0, comm, &enqueue()->request);
            } else {
                MPI_Irecv(chunk, bytes, MPI_BYTE, m->peer, 0, comm, &enqueue()->request);
            }
        }
    }
    return (Transfer){queue.started};
}

// Sums `count` elements over the group, into rank `root`, or into all ranks if that is negative.
// MPI has no bf16, so it is summed as float. That also avoids rounding the sum at every hop.
static void reduce(const Group* group, char* data, int64_t count, DType type, int root) {
    static float widened[CHUNK_BYTES / sizeof(float)];
    MPI_Comm comm = *(MPI_Comm*)group->communicator;
    MPI_Datatype mpi_type = type == DTYPE_F64 ? MPI_DOUBLE : MPI_FLOAT;
    const bool receives = root < 0 || root == group->rank;
    watchdog_expect(1);
    for (int64_t at = 0; at < count; at += COUNT(widened)) {
        const int n = (int)min64(COUNT(widened), count - at);
        void* chunk = data + at * dtype_bytes(type);
        void* sum = type == DTYPE_BF16 ? widened : chunk;
        for (int i = 0; type == DTYPE_BF16 && i < n; i++) {
            widened[i] = bf16_to_float(((bf16*)chunk)[i]);
        }
        if (root < 0) {
            MPI_Allreduce(MPI_IN_PLACE, sum, n, mpi_type, MPI_SUM, comm);
        } else {
            MPI_Reduce(receives ? MPI_IN_PLACE : sum, sum, n, mpi_type, MPI_SUM, root, comm);
        }
        for (int i = 0; type == DTYPE_BF16 && receives && i < n; i++) {
            ((bf16*)chunk)[i] = float_to_bf16(widened[i]);
        }
    }
    watchdog_expect(-1);
}

static Transfer mpi_collective(const Group* group, Collective kind, void* buffer, int64_t count,
                               DType type) {
    const int64_t bytes = count * dtype_bytes(type);
    char* shards = buffer;
    if (kind == ALL_REDUCE) {
        reduce(group, buffer, count, type, -1);
        return (Transfer){0};
    }
    for (int peer = 0; peer < group->size; peer++) {
        if (kind == REDUCE_SCATTER) {
            reduce(group, shards + peer * bytes, count, type, peer);
        } else if (peer != group->rank) {
            const Message pair[] = {{peer, false, shards + peer * bytes, bytes},
                                    {peer, true, shards + group->rank * bytes, bytes}};
            mpi_exchange(group, pair, COUNT(pair));
        }
    }
    return (Transfer){kind == ALL_GATHER ? queue.started : 0};
}

const Transport mpi_transport = {
    "MPI", mpi_open, mpi_close, mpi_exchange, mpi_collective, mpi_wait,
};

#endif
