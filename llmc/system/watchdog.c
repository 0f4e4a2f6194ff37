#include "watchdog.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "job.h"

enum { PERIOD_MS = 250, DEFAULT_SECONDS = 600 };

static struct {
    double seconds;
    void (*poll)(void);
    bool running;
    pthread_t thread;
    int stop[2];  // a pipe: closing it wakes the thread
    atomic_int expected, allowance;
    atomic_bool alive;
} dog;

void watchdog_allow(double seconds) {
    dog.allowance = seconds < 1e9 ? (int)seconds : 1000000000;
}

void watchdog_expect(int change) {
    dog.expected += change;
    dog.alive = true;
}

// It counts periods rather than reading the clock, so a job that was suspended is not late.
static void* watch(void* unused) {
    struct pollfd stop = {dog.stop[0], POLLIN, 0};
    for (double waited = 0; poll(&stop, 1, PERIOD_MS) <= 0;) {
        if (dog.poll) {
            dog.poll();
        }
        waited = atomic_exchange(&dog.alive, false) || !dog.expected ? 0 : waited + PERIOD_MS / 1e3;
        const double limit = dog.seconds != 0 ? dog.seconds : DEFAULT_SECONDS + dog.allowance;
        if (limit > 0 && waited > limit) {
            abandon("another rank has not answered for %g s: it has stalled, or the network has. "
                    "If it is only slow, raise --comm-timeout",
                    limit);
        }
    }
    return unused;
}

void watchdog_start(double seconds, void (*poll)(void)) {
    dog.seconds = seconds;
    dog.poll = poll;
    dog.running = (seconds >= 0 && job_size() > 1) || poll;
    if (dog.running && (pipe(dog.stop) != 0 || pthread_create(&dog.thread, NULL, watch, NULL))) {
        fail("could not start a thread; check the limits that `ulimit -u -n` shows");
    }
}

void watchdog_stop(void) {
    if (dog.running) {
        close(dog.stop[1]);
        pthread_join(dog.thread, NULL);
        close(dog.stop[0]);
        dog.running = false;
    }
}
