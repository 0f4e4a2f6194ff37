// The simulated GPU models, the options that `run` passes, and the world that a run's processes
// share.
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "sim.h"

enum { FAULT_STATUS = 70 };

// What a program can allocate: the MiB that nvidia-smi shows, less the driver's and the context's.
#define MEMORY(mib) (((mib)-1024LL) << 20)

// Limits are from the CUDA Programming Guide's table of compute capabilities.
static const Gpu gpus[] = {
    {"a100", "Simulated A100", 8, 0, 108, 163 << 10, 2048, 32, MEMORY(81920), 40 << 20, 1410000,
     1593000, 5120, 32},
    {"rtx4090", "Simulated RTX 4090", 8, 9, 128, 99 << 10, 1536, 24, MEMORY(24564), 72 << 20,
     2520000, 10501000, 384, 2},
    {"rtx3060", "Simulated RTX 3060", 8, 6, 28, 99 << 10, 1536, 16, MEMORY(12288), 2304 << 10,
     1777000, 7501000, 192, 2},
    {"rtx5090", "Simulated RTX 5090", 12, 0, 170, 99 << 10, 1536, 24, MEMORY(32607), 96 << 20,
     2407000, 14001000, 512, 2},
    {"a40", "Simulated A40", 8, 6, 84, 99 << 10, 1536, 16, MEMORY(46068), 6 << 20, 1740000, 7251000,
     384, 2},
    {"h100", "Simulated H100", 9, 0, 132, 227 << 10, 2048, 32, MEMORY(81559), 50 << 20, 1980000,
     2619000, 5120, 32},
    {"t4", "Simulated T4", 7, 5, 40, 64 << 10, 1024, 16, MEMORY(15360), 4 << 20, 1590000, 5001000,
     256, 2},
};

Sim sim;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int open_in_folder(const char* name, int flags) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", sim.folder ? sim.folder : "/nonexistent", name);
    return open(path, O_RDWR | O_CREAT | O_CLOEXEC | flags, 0600);
}

void fault(const char* format, ...) {
    char message[8192];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fflush(stdout);
    if (sim.world && open_in_folder("fault", O_EXCL) < 0) {
        sleep(1);  // another process was first: let it print its report
    } else {
        fprintf(stderr, "gpusim: fault on GPU %d: %s\n", sim.device, message);
    }
    _exit(FAULT_STATUS);
}

static const char* option(const char* name) {
    const char* value = getenv(name);
    if (!value) {
        fault("%s is not set; start the program with dev/gpusim/run", name);
    }
    return value;
}

static int64_t number(const char* name) {
    return strtoll(option(name), NULL, 10);
}

static void join(void) {
    sim.folder = option("GPUSIM_FOLDER");
    static Gpu gpu;
    for (int i = 0; i < COUNT(gpus); i++) {
        if (i == 0 || strcmp(gpus[i].name, option("GPUSIM_GPU")) == 0) {
            gpu = gpus[i];
        }
    }
    gpu.sms = number("GPUSIM_SMS") ? (int)number("GPUSIM_SMS") : gpu.sms;
    sim.gpu = &gpu;
    sim.gpus = (int)number("GPUSIM_GPUS");
    sim.seed = number("GPUSIM_SEED");
    sim.dry = number("GPUSIM_DRY");
    sim.allow_races = number("GPUSIM_ALLOW_RACES");
    sim.elect_lowest = number("GPUSIM_ELECT_LOWEST");
    sim.counters = number("GPUSIM_COUNTERS");
    sim.edges = number("GPUSIM_EDGES");
    sim.queue = number("GPUSIM_QUEUE");
    sim.stall = number("GPUSIM_STALL");
    sim.log = option("GPUSIM_LOG");
    sim.timeout = (double)number("GPUSIM_TIMEOUT");
    sim.refuse = option("GPUSIM_REFUSE");
    sim.hang = option("GPUSIM_HANG");

    const int file = open_in_folder("world", 0);
    World* world = file < 0 || ftruncate(file, sizeof(World)) != 0
                       ? MAP_FAILED
                       : mmap(NULL, sizeof(World), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (world == MAP_FAILED) {
        fault("cannot share a file in %s", sim.folder);
    }
    close(file);
    sim.world = world;
    sim.process = world->processes++ % MAX_PROCESSES;
    world->process[sim.process].exited = false;
}

void sim_lock(void) {
    pthread_mutex_lock(&lock);
    if (!sim.world) {
        join();
    }
}

void sim_unlock(void) {
    pthread_mutex_unlock(&lock);
}

static void* present(void* memory) {
    if (!memory) {
        fault("the simulator itself is out of memory");
    }
    return memory;
}

void* zeroed(size_t bytes) {
    return present(calloc(MAX(bytes, 1), 1));
}

void* duplicate(const void* data, size_t bytes) {
    return memcpy(present(malloc(MAX(bytes, 1))), data, bytes);
}

// The capacity is not stored: it doubles whenever the count is a power of two.
void* grow(void* array, int count, size_t size) {
    if (!array || (count & (count - 1)) == 0) {
        array = present(realloc(array, 2 * MAX(count, 1) * size));
    }
    memset((char*)array + count * size, 0, size);
    return array;
}

uint64_t mix(uint64_t hash, uint64_t value) {
    for (int round = 0; round < 2; round++) {
        hash = (hash ^ hash >> 29 ^ (value + 1)) * 0xd6e8feb86659fd93;
    }
    return hash ^ hash >> 32;
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}
