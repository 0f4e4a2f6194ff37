// What a run reports: the summary at its start, the progress of a long step, and its results, both
// on the terminal and in the files of -o.
#include <errno.h>
#include <jansson.h>
#include <pthread.h>
#include <unistd.h>

#include "run.h"

// ---------------------------------------------------------------------------------------------
// The summary

static void print_data(const char* label, const DataLoader* data) {
    const TokenStream* s = &data->stream;
    if (!s->count) {
        return;
    }
    say("%-8s %ld tokens in %ld sequence%s, from %s%s", label, s->count, data->sequences,
        data->sequences == 1 ? "" : "s", s->files[0].path,
        s->file_count > 1 ? " and more files" : "");
    if (data->documents.eot >= 0 && data->stats.eots == 0) {
        say("warning: --eot %ld never occurs in the %ld tokens that were checked, so --doc-mask "
            "treats each sequence as one document",
            data->documents.eot, data->stats.tokens);
    } else if (data->documents.eot >= 0) {
        const double eots_per_token = (double)data->stats.eots / (double)data->stats.tokens;
        say("         %.1f documents per sequence, by --doc-mask",
            1 + eots_per_token * (double)(data->length - 1));
    }
}

static void print_training(const Config* c, const Mesh* mesh) {
    const int64_t sequences = sequences_per_step(&c->data);
    const int64_t micro_batches = ceil_div(sequences, c->data.batch * mesh->dp.size);
    const int64_t window = c->model.window;
    say("steps    %ld of %ld x %ld tokens, in %ld micro-batch%s each%s%s", c->optimizer.steps,
        sequences, c->data.seq_len, micro_batches, micro_batches == 1 ? "" : "es",
        window ? ", window " : "", window ? options_text(c, "window").text : "");

    const OptimizerConfig* o = &c->optimizer;
    const bool decays = o->schedule != SCHEDULE_CONSTANT;
    say("adamw    -l %g -u %ld -k %s%s%s -c %g", o->lr, o->warmup, options_text(c, "schedule").text,
        decays ? " -q " : "", decays ? options_text(c, "final-lr-frac").text : "", o->weight_decay);
    if (c->data.val) {
        say("validate -v %ld -m %ld", c->output.val_every, c->output.val_batches);
    }
}

static void print_output(const Config* c) {
    const OutputConfig* out = &c->output;
    if (out->never_saves) {
        return;
    }
    say("output   in %s, with -n %ld --checkpoint-minutes %s",
        out->dir ? out->dir : "a new folder of runs/ after a minute", out->checkpoint_every,
        out->checkpoint_minutes < 0 ? "-1 (automatic)"
                                    : options_text(c, "checkpoint-minutes").text);
}

void report_summary(const Run* run, const ModelSize* size) {
    const Config* c = &run->config;
    const ModelConfig* m = &c->model;
    const ParallelConfig* p = &c->parallel;
    const Mesh* mesh = &run->mesh;
    say("model    %s, %s parameters: %ld layers, %ld channels, %ld heads (%ld KV) of %ld, MLP %ld, "
        "vocabulary %ld",
        options_text(c, "arch").text, text_count((double)size->parameters).text, m->layers,
        m->channels, m->heads, m->kv_heads, m->head_size, m->hidden, m->vocab);
    if (m->rope_scaling) {
        say("rope     theta %.10g, with %s scaling by %g%s%s", m->rope_theta,
            options_text(c, "rope-scaling").text, m->rope_factor,
            m->rope_length ? " from a length of " : "",
            m->rope_length ? options_text(c, "rope-length").text : "");
    } else if (!m->has.learned_positions) {
        say("rope     theta %.10g", m->rope_theta);
    }

    char cp[96] = "";
    if (is_balanced(p)) {
        snprintf(cp, sizeof cp, " (balanced %d x Ulysses %d)", mesh->ring.size, mesh->ulysses.size);
    } else if (mesh->ring.size > 1) {
        const char* scheme = p->cp_scheme == SCHEME_RING ? "ring"
                             : uses_all_gather(p)        ? "megatron allgather"
                                                         : "megatron p2p";
        snprintf(cp, sizeof cp, " (%s %s %d x Ulysses %d)", options_text(c, "cp-layout").text,
                 scheme, mesh->ring.size, mesh->ulysses.size);
    } else if (mesh->ulysses.size > 1) {
        snprintf(cp, sizeof cp, " (Ulysses)");
    }
    say("mesh     %d rank%s = DP %d x CP %ld%s x TP %d%s%s", job.size, job.size == 1 ? "" : "s",
        mesh->dp.size, p->cp, cp, mesh->tp.size, p->sp ? ", SP" : "", p->zero ? ", ZeRO-1" : "");
    say("layout   %s", plan_layout_flags(c, p).text);
    say("device   %s", run->device);
    const double activation_bytes = job_max((double)size->activation_bytes);
    say("memory   %s per rank: %s of weights%s, %s of activations",
        text_bytes((double)size->parameter_bytes + activation_bytes).text,
        text_bytes((double)size->parameter_bytes).text, c->eval ? "" : " and optimizer",
        text_bytes(activation_bytes).text);

    print_data("train", &run->train);
    print_data("val", &run->val);
    if (c->data.doc_mask && !run->train.stream.masked && !run->val.stream.masked) {
        say("mask     --doc-mask --eot %ld", c->data.eot);
    }
    if (!c->eval) {
        print_training(c, mesh);
    }
    print_output(c);
}

// ---------------------------------------------------------------------------------------------
// Progress within a long step. The host may run ahead of the device.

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
    const bool is_due = p.queued_flops > 0 && seconds >= p.next_report;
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

// ---------------------------------------------------------------------------------------------
// Logs

// Appends the lines of an earlier run, if there are any, to PATH.old.
static void copy_to_old(FILE* log, const char* path) {
    int c = getc(log);
    if (c == EOF) {
        return;
    }
    char* old_path = text_format("%s.old", path);
    say("note: the lines that were in %s move to %s", path, old_path);
    file_check_unused(old_path, "log");
    FILE* old = fopen(old_path, "a");
    while (old && c != EOF && putc(c, old) != EOF) {
        c = getc(log);
    }
    if (!old || fclose(old) != 0 || c != EOF) {
        fail("cannot write %s: %s; choose another -o", old_path, strerror(errno));
    }
    free(old_path);
}

// Returns the length of the lines up to this step, and whether one of this step's lines has `key`.
static int64_t bytes_up_to_step(bool* has_key, FILE* log, int64_t step, const char* key) {
    char* line = NULL;
    size_t capacity = 0;
    int64_t kept_bytes = 0;
    for (int64_t bytes; (bytes = getline(&line, &capacity, log)) > 0;) {
        json_t* entry = json_loads(line, JSON_ALLOW_NUL, NULL);
        const int64_t its_step = json_integer_value(json_object_get(entry, "step"));
        if (entry && line[bytes - 1] == '\n' && its_step <= step) {
            kept_bytes = ftello(log);
            *has_key |= its_step == step && json_object_get(entry, key);
        }
        json_decref(entry);
    }
    free(line);
    return kept_bytes;
}

// Opens the log of a run that resumes after `step`, or with -1 of a new run. The lines of later
// steps are dropped, because those steps will run again. Validation and sampling come after the
// save, so they may or may not have been done: a line for this step with `key` shows that they
// were.
static FILE* open_log_file(bool* has_key, const char* path, int64_t step, const char* key) {
    file_check_unused(path, "log");
    FILE* file = fopen(path, "a+");
    if (file && step < 0) {
        copy_to_old(file, path);
    }
    const int64_t kept = file && step >= 0 ? bytes_up_to_step(has_key, file, step, key) : 0;
    if (!file || ftruncate(fileno(file), kept) != 0 || !freopen(path, "a", file)) {
        fail("cannot write %s: %s; choose another -o", path, strerror(errno));
    }
    file_add_to_used(fileno(file));
    return file;
}

static void log_open(Log* log, const Run* run, const char* name, const char* key) {
    const OutputConfig* out = &run->config.output;
    bool has_key = false;
    if (job.rank == 0 && out->dir) {
        if (log->file) {
            fclose(log->file);
        }
        char* path = text_format("%s/%s", out->dir, name);
        log->file = open_log_file(&has_key, path, run->saved_step, key);
        free(path);
        if (log->held_lines) {
            fputs(log->held_lines, log->file);
            fflush(log->file);
        }
    } else if (job.rank == 0 && !out->never_saves) {
        log->file = open_memstream(&log->held_lines, &log->held_bytes);
    }
    log->done_step = job_max(has_key) > 0 ? run->saved_step : -1;
}

bool report_has_steps(const char* dir) {
    char* path = text_format("%s/log.jsonl", dir);
    FILE* file = fopen(path, "r");
    json_t* first = file ? json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    const bool has_steps = json_integer_value(json_object_get(first, "step")) > 0;
    if (file) {
        fclose(file);
    }
    json_decref(first);
    free(path);
    return has_steps;
}

// Takes ownership of the entry. Jansson does not escape the control codes U+0080 to U+009F, which
// a terminal would obey and some readers take as line ends, so that is done here.
static void log_write(Run* run, const Log* log, json_t* entry) {
    run->has_results |= entry != NULL;
    char* line = log->file && entry ? json_dumps(entry, 0) : NULL;
    for (const unsigned char* c = (unsigned char*)line; c && *c; c++) {
        if (c[0] == 0xc2 && c[1] < 0xa0) {
            fprintf(log->file, "\\u%04x", *++c);
        } else {
            fputc(*c, log->file);
        }
    }
    if (line && (fputc('\n', log->file) == EOF || fflush(log->file) != 0)) {
        fail_after_saving("cannot write the log in -o: %s", strerror(errno));
    }
    free(line);
    json_decref(entry);
}

// JSON has no NaN or infinity.
static json_t* json_number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

#define SETTINGS_PATH "%s/run_settings.json"

// Returns NULL if the file is anything else than a record of settings.
static json_t* parse_settings(FILE* file) {
    json_t* settings = json_loadf(file, 0, NULL);
    if (metadata_decode(settings) && metadata_get(settings, "seq-len") &&
        metadata_get(settings, "cp-scheme") && metadata_get(settings, "ranks")) {
        return settings;
    }
    json_decref(settings);
    return NULL;
}

static bool is_settings_file(FILE* file) {
    json_t* settings = parse_settings(file);
    const bool is_valid = settings;
    json_decref(settings);
    return is_valid;
}

json_t* report_read_settings(const char* dir) {
    char* path = text_format(SETTINGS_PATH, dir);
    FILE* file = fopen(path, "r");
    free(path);
    if (!file) {
        return NULL;
    }
    json_t* settings = parse_settings(file);
    fclose(file);
    return settings;
}

// The paths of the stream's files, one per line.
static void set_file_list(json_t* settings, const char* key, const TokenStream* stream) {
    char* paths;
    size_t length;
    FILE* out = open_memstream(&paths, &length);
    for (int i = 0; i < stream->file_count; i++) {
        fprintf(out, "%s%s", i > 0 ? "\n" : "", stream->files[i].path);
    }
    fclose(out);
    metadata_set(settings, key, "%s", paths);
    free(paths);
}

// Records every flag's value, as of the latest start.
static void write_settings(const Run* run) {
    json_t* settings = json_object();
    options_save(&run->config, settings, true);
    metadata_set(settings, "ranks", "%d", job.size);
    metadata_set(settings, "device", "%s", run->device);
    set_file_list(settings, "train_files", &run->train.stream);
    set_file_list(settings, "val_files", &run->val.stream);
    json_t* encoded = metadata_encode(settings);
    char* path = text_format(SETTINGS_PATH, run->config.output.dir);
    FILE* file = file_create(path, "record of settings", is_settings_file);
    if (json_dumpf(encoded, file, JSON_INDENT(1)) != 0 || fclose(file) != 0) {
        fail("cannot write %s: %s", path, strerror(errno));
    }
    free(path);
    json_decref(encoded);
    json_decref(settings);
}

void report_open_files(Run* run) {
    log_open(&run->log, run, "log.jsonl", "val_loss");
    if (wants_samples(&run->config.sample)) {
        log_open(&run->samples, run, "samples.jsonl", "sample");
    }
    if (job.rank == 0 && run->config.output.dir) {
        write_settings(run);
    }
}

// ---------------------------------------------------------------------------------------------
// Results

void report_step(Run* run, const StepResult* r) {
    const Config* c = &run->config;
    static double typical_seconds;  // a moving average
    static int64_t last_epoch = 1;
    typical_seconds += (r->seconds - typical_seconds) * (typical_seconds > 0 ? 0.1 : 1);
    const int64_t epoch = ceil_div(run->step * sequences_per_step(&c->data), run->train.sequences);
    if (epoch > last_epoch) {
        last_epoch = epoch;
        say("epoch %ld", epoch);
    }

    // MFU leaves out the one matmul in seven that attention's backward pass only recomputes.
    const double attention_flops = job_sum(r->attention_flops);
    char mfu[32] = "";
    if (run->peak_flops > 0) {
        const double model_flops = attention_flops * 6 / 7 + r->matmul_flops;
        snprintf(mfu, sizeof mfu, " | MFU %.1f%%",
                 100 * model_flops / r->seconds / run->peak_flops);
    }
    const double tokens_per_s = (double)c->data.tokens_per_step / r->seconds;
    say("step %4ld/%ld | loss %.6f | norm %.4f | lr %.2e | %.3f s | %s tok/s | %sFLOP/s%s | %s "
        "left",
        run->step, c->optimizer.steps, r->loss, r->grad_norm, r->lr, r->seconds,
        text_count(tokens_per_s).text,
        text_count((attention_flops + r->matmul_flops) / r->seconds).text, mfu,
        text_duration(typical_seconds * (double)(c->optimizer.steps - run->step)).text);

    const int64_t workspace = device_info().is_gpu ? GPU_WORKSPACE_BYTES : 0;
    const json_int_t peak_bytes = (json_int_t)job_max((double)(r->allocated_bytes + workspace));
    const double imbalance = job_sum(r->cp_work.waited_for) / job_sum(r->cp_work.computed);
    const json_int_t cp_bytes = (json_int_t)job_max((double)r->cp_bytes);
    log_write(run, &run->log,
              json_pack("{sI sf sf sf sf sf sI sI sf sI sI}", "step", (json_int_t)run->step, "loss",
                        r->loss, "grad_norm", r->grad_norm, "lr", r->lr, "seconds", r->seconds,
                        "tokens_per_s", tokens_per_s, "peak_bytes", peak_bytes, "cp_bytes",
                        cp_bytes, "cp_imbalance", imbalance, "targets", (json_int_t)r->targets,
                        "tokens", (json_int_t)run->step * c->data.tokens_per_step));
}

// Prints the table of the loss by position, and returns it as a list.
static json_t* print_positions(const Validation* v, int64_t seq_len) {
    json_t* list = json_array();
    say("%21s %10s %10s", "positions", "loss", "targets");
    for (int bucket = 0; bucket < BUCKETS; bucket++) {
        const json_int_t first = (1LL << bucket) / 2;
        const json_int_t end = min64(1LL << bucket, seq_len);
        const json_int_t targets = (json_int_t)job_sum(v->bucket_targets[bucket]);
        if (targets > 0) {
            const double loss = job_sum(v->bucket_losses[bucket]) / (double)targets;
            say("%9lld to %8lld %10.4f %10lld", first, end - 1, loss, targets);
            json_array_append_new(list, json_pack("{sI sI sI so}", "first", first, "end", end,
                                                  "targets", targets, "loss", json_number(loss)));
        }
    }
    return list;
}

void report_validation(Run* run, const Validation* v) {
    const double accuracy = job_sum(v->correct) / (double)v->targets;
    say("val  %4ld | loss %.6f over %ld targets | accuracy %.4f", run->step, v->loss, v->targets,
        accuracy);
    json_t* entry = json_pack("{sI so sf}", "step", (json_int_t)run->step, "val_loss",
                              json_number(v->loss), "val_accuracy", accuracy);
    if (run->config.eval) {
        json_object_set_new(entry, "by_position", print_positions(v, run->config.data.seq_len));
    }
    log_write(run, &run->log, entry);
}

void report_sample(Run* run) {
    log_write(run, &run->samples, sampler_finish(&run->sampler));
}
