// Prints the progress within a long step. The host may run ahead of the device.
#include <pthread.h>

#include "run.h"

static pthread_mutex_t progress_lock = PTHREAD_MUTEX_INITIALIZER;
static struct Progress {
    const char* what;
    int64_t step, micro_batches;
    double start, next_report;
    int64_t queued;                   // micro-batches
    double queued_flops, done_flops;  // of those
} progress;

void progress_begin(const char* what, int64_t step, int64_t micro_batches) {
    pthread_mutex_lock(&progress_lock);
    progress = (struct Progress){what, step, micro_batches, now_seconds(), .next_report = 4};
    pthread_mutex_unlock(&progress_lock);
}

void progress_add_micro_batch(double attention_flops) {
    pthread_mutex_lock(&progress_lock);
    progress.queued++;
    progress.queued_flops += attention_flops;
    pthread_mutex_unlock(&progress_lock);
}

ShortText progress_activity(void) {
    ShortText s;
    snprintf(s.text, sizeof s.text, "%s %ld", progress.what, progress.step);
    return s;
}

// This prints whole lines, because under mpirun a rank cannot tell a terminal from a file.
void progress_add_done(double attention_flops) {
    pthread_mutex_lock(&progress_lock);
    progress.done_flops += attention_flops;
    const double seconds = now_seconds() - progress.start;
    const struct Progress p = progress;
    const bool is_due = p.micro_batches > 0 && p.queued_flops > 0 && seconds >= p.next_report;
    if (is_due) {
        progress.next_report = seconds + fmin(60, fmax(5, seconds / 4));
    }
    pthread_mutex_unlock(&progress_lock);  // before printing, which can block
    if (is_due) {
        const double done =
            fmin(1, p.done_flops / p.queued_flops) * (double)p.queued / (double)p.micro_batches;
        say("  %s %ld: %2.0f%% after %s", p.what, p.step, floor(100 * done),
            text_duration(seconds).text);
    }
}
