// Why a run stops early: a signal, its time limit, or an error that leaves its weights intact. The
// ranks agree on it between micro-batches, so that they can still save together.
#include <signal.h>
#include <unistd.h>

#include "run.h"

// The signals that ask a process to end.
static const struct {
    int number;
    const char* name;
} SIGNALS[] = {
    {SIGINT, "Ctrl-C"},
    {SIGTERM, "SIGTERM"},
    {SIGUSR1, "SIGUSR1"},
    {SIGUSR2, "SIGUSR2"},
    {SIGHUP, "SIGHUP"},
    {SIGQUIT, "SIGQUIT"},
    {SIGXCPU, "SIGXCPU"},
    {SIGALRM, "SIGALRM"},
    {SIGVTALRM, "SIGVTALRM"},
#ifdef SIGPWR
    {SIGPWR, "SIGPWR"},
#endif
    {SIGPIPE, "a closed output pipe"},  // as when Ctrl-C ends a `tee` that reads the output
};

static volatile sig_atomic_t received_signal;
static struct {
    double start, limit;
    double last_check, longest_interval;  // between calls of stop_is_requested
    double save_seconds;
    int reason;  // the same on all ranks
} stop;

static void on_signal(int number) {
    static const char note[] = "\nstopping after this micro-batch; Ctrl-C again stops at once\n";
    if (!received_signal) {
        received_signal = number;
    }
    if (number == SIGINT && write(STDERR_FILENO, note, sizeof note - 1) < 0) {
        return;
    }
}

void stop_catch_signals(void) {
    stop.start = now_seconds();
    for (int i = 0; i < COUNT(SIGNALS); i++) {
        const int number = SIGNALS[i].number;
        struct sigaction action;
        sigaction(number, NULL, &action);
        if (number == SIGHUP && action.sa_handler == SIG_IGN) {  // under nohup
            continue;
        }
        action = (struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART};
        if (number == SIGINT) {
            action.sa_flags |= SA_RESETHAND;
        }
        sigaction(number, &action, NULL);
    }
    signal(SIGXFSZ, SIG_IGN);  // a write past `ulimit -f` then fails as it would on a full disk
}

// The scripts stop a job by SIGUSR1, and mpirun reports a rank that dies of it as a crash.
void stop_release_signals(void) {
    signal(SIGTERM, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    signal(SIGPIPE, SIG_DFL);
}

void stop_set_time_limit(double minutes, double save_seconds) {
    stop.limit = 60 * minutes;
    stop.save_seconds = save_seconds;
}

// There must be time for the longest micro-batch so far and for a save, with a margin of 25%.
static bool is_out_of_time(void) {
    const double now = now_seconds();
    if (stop.last_check > 0) {
        stop.longest_interval = fmax(stop.longest_interval, now - stop.last_check);
    }
    stop.last_check = now;
    const double needed = 1.25 * (stop.longest_interval + stop.save_seconds);
    return stop.limit > 0 && now - stop.start + needed > stop.limit;
}

bool stop_is_requested(void) {
    if (stop.reason) {
        return true;
    }
    int mine = received_signal;
    if (job.pending_error) {
        mine = PENDING_ERROR;
    } else if (is_out_of_time()) {
        mine = OUT_OF_TIME;
    }
    stop.reason = (int)job_max(mine);
    return stop.reason;
}

bool stop_has_error(void) {
    if (job_max(job.pending_error != NULL) > 0) {
        stop.reason = PENDING_ERROR;
    }
    return stop.reason == PENDING_ERROR;
}

int stop_reason(void) {
    return stop.reason;
}

const char* stop_reason_name(void) {
    for (int i = 0; i < COUNT(SIGNALS); i++) {
        if (SIGNALS[i].number == stop.reason) {
            return SIGNALS[i].name;
        }
    }
    return stop.reason == OUT_OF_TIME ? "--max-minutes" : "an error";
}
