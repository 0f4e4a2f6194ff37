// Follows the GPU without making the host wait. An event goes behind each attention kernel and each
// transfer, and the watchdog's thread sees which have passed: the first are the step's progress,
// and the second show that the peers are alive.
#include <pthread.h>

#include "gpu.h"
#include "llmc/system/watchdog.h"

enum { EVENTS = 256 };

// The events [passed, recorded) of one stream, modulo EVENTS, and the work that each one closes.
typedef struct {
    cudaEvent_t events[EVENTS];
    double amounts[EVENTS];
    int64_t passed, recorded;
} Trail;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Trail attention, transfers;
static void (*on_progress)(double flops);

// When the trail is full, its newest event moves up and takes the new work too.
static void extend(Trail* trail, cudaStream_t stream, double amount) {
    pthread_mutex_lock(&lock);
    trail->recorded += trail->recorded - trail->passed < EVENTS;
    const int64_t newest = (trail->recorded - 1) % EVENTS;
    if (!trail->events[newest]) {
        CUDA(cudaEventCreateWithFlags(&trail->events[newest], cudaEventDisableTiming));
    }
    CUDA(cudaEventRecord(trail->events[newest], stream));
    trail->amounts[newest] += amount;
    pthread_mutex_unlock(&lock);
}

// Returns the work done since the last call. An error is left for the main thread to meet.
static double follow(Trail* trail) {
    double done = 0;
    for (; trail->passed < trail->recorded; trail->passed++) {
        const int64_t oldest = trail->passed % EVENTS;
        if (cudaEventQuery(trail->events[oldest]) != cudaSuccess) {
            break;
        }
        done += trail->amounts[oldest];
        trail->amounts[oldest] = 0;
    }
    return done;
}

void monitor_attention(double flops) {
    extend(&attention, gpu.stream, flops);
}

void monitor_transfer(cudaStream_t stream) {
    extend(&transfers, stream, 1);
}

void monitor_poll(void) {
    pthread_mutex_lock(&lock);
    const double flops = follow(&attention);
    const int arrived = (int)follow(&transfers);
    if (flops > 0 || arrived > 0) {
        watchdog_expect(-arrived);
    }
    if (flops > 0 && on_progress) {
        on_progress(flops);
    }
    pthread_mutex_unlock(&lock);
}

static void poll_from_watchdog(void) {
    cudaSetDevice(gpu.device);  // each thread has its own
    monitor_poll();
    channels_check();
}

void monitor_start(const BackendOptions* options) {
    on_progress = options->on_progress;
    watchdog_start(options->comm_timeout, poll_from_watchdog);
}

static void clear(Trail* trail) {
    for (int i = 0; i < EVENTS && trail->events[i]; i++) {
        CUDA(cudaEventDestroy(trail->events[i]));
    }
    memset(trail, 0, sizeof *trail);
}

void monitor_finish(void) {
    watchdog_stop();
    clear(&attention);
    clear(&transfers);
}
