// The watchdog. Neither MPI nor NCCL times out, and a job that hangs keeps its GPUs busy.
//
// Any CUDA call can block behind a stalled collective. So one thread polls the GPU, and another
// keeps the time. That one takes no lock and never calls CUDA.
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "llmc/job.h"

#define WATCHDOG_PERIOD 0.25  // seconds

typedef void (*Poll)(void);

static struct {
    _Atomic double timeout;
    atomic_int periods_to_deadline;
    _Atomic(const char*) deadline_message;  // NULL if there is no deadline
    atomic_int expected;
    atomic_bool active;  // something has happened since the timer last looked
    atomic_bool polling;
    _Atomic Poll polls[2];  // a GPU's attention kernels, and its transfers
} watchdog;

void watchdog_set_timeout(double seconds) {
    watchdog.timeout = seconds;
}

void watchdog_set_deadline(double seconds, const char* message) {
    watchdog.deadline_message = message;
    watchdog.periods_to_deadline = (int)(seconds / WATCHDOG_PERIOD);
}

void watchdog_expect(int change) {
    watchdog.expected += change;
    watchdog.active = true;
}

void watchdog_add_poll(Poll poll) {
    const int free_slot = watchdog.polls[0] ? 1 : 0;
    assert(!watchdog.polls[free_slot]);
    watchdog.polls[free_slot] = poll;
}

void watchdog_remove_poll(Poll poll) {
    const int slot = watchdog.polls[0] == poll ? 0 : 1;
    assert(watchdog.polls[slot] == poll);
    watchdog.polls[slot] = NULL;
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
    double waited = 0;
    while (watchdog.timeout == 0 || waited <= watchdog.timeout) {
        usleep((useconds_t)(1e6 * WATCHDOG_PERIOD));
        const char* message = watchdog.deadline_message;
        if (message && watchdog.periods_to_deadline-- == 1) {
            fail_without_mpi("%s", message);
        }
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

void watchdog_start(void) {
    start_thread(keep_polling);
    start_thread(keep_time);
}
