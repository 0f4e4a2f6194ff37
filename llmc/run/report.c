#include "report.h"

#include <math.h>
#include <pthread.h>

#include "command.h"
#include "llmc/io/rundir.h"
#include "llmc/system/job.h"

#define N "%" PRId64

static void report_data(const char* label, const Options* o, const DataLoader* data) {
    const TokenStream* s = &data->stream;
    if (!s->count) {
        return;
    }
    say("%-8s " N " tokens in " N " row%s, from %s%s", label, s->count, data->rows,
        data->rows == 1 ? "" : "s", s->files[0].path, s->file_count > 1 ? " and more files" : "");
    if (o->doc_mask && data->survey.eots == 0) {
        say("warning: --eot " N " never occurs in the " N " tokens looked at, so --doc-mask sees "
            "each row as one document",
            o->eot, data->survey.tokens);
    } else if (o->doc_mask) {
        double starts = (double)data->survey.eots / (double)data->survey.tokens;
        say("         %.1f documents per row", 1 + starts * (double)(o->seq_len - 1));
    }
}

void report_start(const Options* o, const Mesh* mesh, const ModelSize* size,
                  const DataLoader* train, const DataLoader* val) {
    say("model    %s, %s parameters: " N " layers, " N " channels, " N " heads (" N " KV) of " N
        ", MLP " N ", vocabulary " N,
        options_text(o, "arch").text, text_count((double)size->parameters).text, o->layers,
        o->channels, o->heads, o->kv_heads, o->channels / o->heads, o->hidden, o->vocab);

    char cp[96] = "";
    const char* transport = o->cp_scheme == SCHEME_RING   ? "ring"
                            : o->cp_comm == TRANSPORT_P2P ? "megatron p2p"
                                                          : "megatron allgather";
    if (mesh->ring.size > 1) {
        snprintf(cp, sizeof cp, " (%s %s %d x Ulysses %d)", options_text(o, "cp-layout").text,
                 transport, mesh->ring.size, mesh->ulysses.size);
    } else if (mesh->ulysses.size > 1) {
        snprintf(cp, sizeof cp, " (Ulysses)");
    }
    say("mesh     %d rank%s = DP %d x CP " N "%s x TP %d%s%s", mesh->world.size,
        mesh->world.size == 1 ? "" : "s", mesh->dp.size, o->cp, cp, mesh->tp.size,
        o->sp ? ", SP" : "", o->zero ? ", ZeRO-1" : "");
    say("device   %s", backend_describe());
    const double activation_bytes = job_max((double)size->activation_bytes);
    say("memory   %s a rank: %s of weights%s, %s of activations",
        text_bytes((double)size->parameter_bytes + activation_bytes).text,
        text_bytes((double)size->parameter_bytes).text, o->eval ? "" : " and optimizer",
        text_bytes(activation_bytes).text);

    report_data("train", o, train);
    report_data("val", o, val);
    if (o->eval) {
        return;
    }
    int64_t rows = o->tokens_per_step / o->seq_len;
    char window[48] = "";
    if (o->window) {
        snprintf(window, sizeof window, ", window " N, o->window);
    }
    say("steps    " N " of " N " x " N " tokens, in " N " micro-batch%s each%s", o->steps, rows,
        o->seq_len, ceil_div(rows, o->batch * mesh->dp.size),
        rows > o->batch * mesh->dp.size ? "es" : "", window);
}

static pthread_mutex_t progress_lock = PTHREAD_MUTEX_INITIALIZER;
static struct Progress {
    const char* what;
    int64_t step, micro_batches;
    double start, next_report;
    int64_t issued;      // micro-batches
    double flops, done;  // of those
} progress;

void progress_begin(const char* what, int64_t step, int64_t micro_batches) {
    pthread_mutex_lock(&progress_lock);
    progress = (struct Progress){what, step, micro_batches, now_seconds(), 4};
    pthread_mutex_unlock(&progress_lock);
}

void progress_micro_batch(double flops) {
    pthread_mutex_lock(&progress_lock);
    progress.issued++;
    progress.flops += flops;
    pthread_mutex_unlock(&progress_lock);
}

// Whole lines, since under mpirun a terminal cannot be told from a file. They grow rarer with time.
void progress_advance(double flops) {
    pthread_mutex_lock(&progress_lock);
    progress.done += flops;
    double seconds = now_seconds() - progress.start;
    if (progress.flops > 0 && seconds >= progress.next_report) {
        double share = fmin(1, progress.done / progress.flops) * (double)progress.issued /
                       (double)progress.micro_batches;
        say("  %s " N ": %2.0f%% after %s", progress.what, progress.step, floor(100 * share),
            text_duration(seconds).text);
        progress.next_report = seconds + fmin(60, fmax(5, seconds / 4));
    }
    pthread_mutex_unlock(&progress_lock);
}

// Model FLOPs leave out the one product in seven that attention's backward pass only repeats.
static ShortText text_mfu(const StepResult* r) {
    ShortText mfu = {""};
    const double peak = job_sum(backend_peak_flops());
    if (backend_peak_flops() > 0) {
        const double flops = r->attention_flops * 6 / 7 + r->matmul_flops;
        snprintf(mfu.text, sizeof mfu.text, " | MFU %.1f%%", 100 * flops / r->seconds / peak);
    }
    return mfu;
}

void report_step(const Options* o, const StepResult* r, FILE* log) {
    static double typical_seconds;  // a moving average
    static int64_t epoch = 1;
    typical_seconds += (r->seconds - typical_seconds) * (typical_seconds > 0 ? 0.1 : 1);
    if (r->epoch > epoch) {
        epoch = r->epoch;
        say("epoch " N, epoch);
    }
    double tokens_per_s = (double)o->tokens_per_step / r->seconds;
    int64_t peak_bytes = (int64_t)job_max((double)device_bytes_peak());
    say("step %4" PRId64 "/" N " | loss %.6f | norm %.4f | lr %.2e | %.3f s | %s tok/s | %sFLOP/s"
        "%s | %s left",
        r->step, o->steps, r->loss, r->grad_norm, r->lr, r->seconds, text_count(tokens_per_s).text,
        text_count((r->attention_flops + r->matmul_flops) / r->seconds).text, text_mfu(r).text,
        text_duration(typical_seconds * (double)(o->steps - r->step)).text);
    rundir_log(log,
               "{\"step\": " N ", \"loss\": %s, \"grad_norm\": %s, \"lr\": %s, \"seconds\": %s, "
               "\"tokens_per_s\": %s, \"peak_bytes\": " N ", \"cp_bytes\": " N "}",
               r->step, text_exact(r->loss).text, text_exact(r->grad_norm).text,
               text_exact(r->lr).text, text_exact(r->seconds).text, text_exact(tokens_per_s).text,
               peak_bytes, r->cp_bytes);
}

static ShortText json_number(double value) {
    return isfinite(value) ? text_exact(value) : (ShortText){"null"};
}

void position_losses_add(PositionLosses* losses, int64_t position, double loss) {
    const int bucket = position ? 64 - __builtin_clzll(position) : 0;
    losses->sums[bucket] += loss;
    losses->counts[bucket]++;
}

static void report_positions(const Options* o, const PositionLosses* mine, FILE* log) {
    PositionLosses all;
    for (int b = 0; b < BUCKETS; b++) {
        all.sums[b] = job_sum(mine->sums[b]);
        all.counts[b] = job_sum(mine->counts[b]);
    }
    say("%21s %10s %10s", "positions", "loss", "targets");
    for (int b = 0; all.counts[b] > 0; b++) {
        const int64_t first = (1LL << b) / 2;
        const int64_t end = min64(1LL << b, o->seq_len);
        const double loss = all.sums[b] / all.counts[b];
        say("%9" PRId64 " to %8" PRId64 " %10.4f %10.0f", first, end - 1, loss, all.counts[b]);
        if (log) {
            fprintf(log, "%s{\"first\": " N ", \"end\": " N ", \"targets\": %.0f, \"loss\": %s}",
                    b ? ", " : ", \"by_position\": [", first, end, all.counts[b],
                    json_number(loss).text);
        }
    }
}

void report_validation(const Options* o, const Validation* v, FILE* log) {
    say("val  %4" PRId64 " | loss %.6f over " N " targets", v->step, v->loss, v->targets);
    if (log) {
        fprintf(log, "{\"step\": " N ", \"val_loss\": %s", v->step, json_number(v->loss).text);
    }
    if (o->eval) {
        report_positions(o, &v->by_position, log);
    }
    rundir_log(log, o->eval ? "]}" : "}");
}
