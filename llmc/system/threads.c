// How many threads a rank runs, and where.
//
// Neither of Open MPI's defaults suits OpenMP. It binds one or two ranks to a single core each,
// which leaves the other cores idle; and unbound ranks each start a thread on every core, where
// they spin against each other. So the ranks of a machine divide its cores among themselves.
#include "threads.h"

#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "job.h"

#ifdef __linux__

static bool read_line(const char* path, char* line, int size) {
    FILE* file = fopen(path, "r");
    if (!file) {
        return false;
    }
    bool read = fgets(line, size, file) != NULL;
    fclose(file);
    return read;
}

// mpirun makes each rank a process group, so it is the parent of the group's leader, also when
// a wrapper such as `time` stands between.
static pid_t launcher(void) {
    char path[64];
    char line[512];
    snprintf(path, sizeof path, "/proc/%d/stat", (int)getpgrp());
    const char* fields = read_line(path, line, sizeof line) ? strrchr(line, ')') : NULL;
    return fields ? (pid_t)strtol(fields + 4, NULL, 10) : getppid();  // ") S parent ..."
}

// A container may see every core and yet be allowed the time of only a few.
static int64_t core_quota(void) {
    char line[64];
    char* rest = NULL;
    int64_t quota = read_line("/sys/fs/cgroup/cpu.max", line, 64) ? strtoll(line, &rest, 10) : 0;
    return quota > 0 ? ceil_div(quota, max64(1, strtoll(rest, NULL, 10))) : INT32_MAX;
}

static int share_of_cores(void) {
    cpu_set_t mine;
    if (sched_getaffinity(0, sizeof mine, &mine) != 0) {
        return omp_get_num_procs() / job_local_size();
    }
    cpu_set_t machine = mine;
    if (getenv("OMPI_COMM_WORLD_SIZE")) {
        sched_getaffinity(launcher(), sizeof machine, &machine);
        CPU_OR(&machine, &machine, &mine);
        bool user_bound = getenv("OMPI_MCA_hwloc_base_binding_policy") ||
                          getenv("OMPI_MCA_rmaps_base_mapping_policy") ||
                          getenv("OMPI_MCA_hwloc_base_cpu_list") || getenv("OMP_PROC_BIND");
        if (!user_bound && sched_setaffinity(0, sizeof machine, &machine) == 0) {
            mine = machine;
        }
    } else if (CPU_COUNT(&mine) * job_local_size() <= sysconf(_SC_NPROCESSORS_ONLN)) {
        return (int)min64(CPU_COUNT(&mine), core_quota());  // as Slurm binds: these are ours alone
    }
    int64_t share = min64(CPU_COUNT(&machine), core_quota()) / job_local_size();
    return (int)min64(CPU_COUNT(&mine), share);
}

#else

static int share_of_cores(void) {
    return omp_get_num_procs() / job_local_size();
}

#endif

int threads_start(int requested) {
    int threads = (int)max64(1, share_of_cores());
    if (requested > 0) {
        threads = requested;
    } else if (getenv("OMP_NUM_THREADS")) {
        threads = omp_get_max_threads();
    }
    omp_set_num_threads(threads);
    return threads;
}
