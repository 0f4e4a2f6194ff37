#include "stop.h"

#include <math.h>
#include <signal.h>
#include <unistd.h>

#include "job.h"

enum { OUT_OF_TIME = 1000 };  // beside the signals' numbers

static volatile sig_atomic_t signalled;
static struct {
    double start, limit;
    double last_call, longest_piece, reserve;
    int agreed;
} stop;

static void on_signal(int number) {
    static const char note[] = "\nstopping after this micro-batch; Ctrl-C again stops at once\n";
    signalled = signalled ? signalled : number;
    if (number == SIGINT && write(STDERR_FILENO, note, sizeof note - 1) < 0) {
        return;
    }
}

void stop_catch_signals(void) {
    stop.start = now_seconds();
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGPIPE, &action, NULL);  // Ctrl-C also ends a `tee` that the output goes to
    action.sa_flags |= SA_RESETHAND;
    sigaction(SIGINT, &action, NULL);
    signal(SIGXFSZ, SIG_IGN);  // a write past `ulimit -f` then fails as on a full disk
}

void stop_configure(bool saves, double max_minutes) {
    stop.limit = 60 * max_minutes;
    if (!saves) {
        signal(SIGTERM, SIG_DFL);
        signal(SIGINT, SIG_DFL);
        signal(SIGPIPE, SIG_DFL);
    }
}

void stop_reserve(double seconds) {
    stop.reserve = seconds;
}

// There must be time for the longest piece so far and for a save, with a quarter to spare.
bool stop_now(void) {
    const double now = now_seconds();
    stop.longest_piece = fmax(stop.longest_piece, stop.last_call ? now - stop.last_call : 0);
    stop.last_call = now;
    const bool late = stop.limit > 0 &&
                      now - stop.start + 1.25 * (stop.longest_piece + stop.reserve) > stop.limit;
    if (!stop.agreed) {
        stop.agreed = (int)job_max(late ? OUT_OF_TIME : signalled);
    }
    return stop.agreed;
}

const char* stop_reason(void) {
    return stop.agreed == OUT_OF_TIME ? "--max-minutes"
           : stop.agreed == SIGUSR1   ? "SIGUSR1"
           : stop.agreed == SIGTERM   ? "SIGTERM"
           : stop.agreed == SIGINT    ? "Ctrl-C"
           : stop.agreed == SIGPIPE   ? "the end of its output"
                                      : NULL;
}
