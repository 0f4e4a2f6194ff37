// The number of threads of each rank, and the cores that they may use.
//
// Open MPI's defaults do not suit OpenMP. With one or two ranks it binds each to a single core,
// which leaves the other cores idle. Unbound ranks each start a thread on every core, and those
// threads compete. So the ranks of a machine divide its cores among themselves.
#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include "llmc/job.h"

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
    size_t length = 0;
    if (file) {
        length = fread(command, 1, sizeof command, file);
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
    if (requested > 0) {
        omp_set_num_threads(requested);
    } else if (!getenv("OMP_NUM_THREADS")) {
        omp_set_num_threads(share);
    }
}
