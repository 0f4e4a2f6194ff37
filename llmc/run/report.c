// What a run reports: the summary at its start, and its results, on the terminal and in its logs.
#include <jansson.h>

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

// Such as " (zigzag ring 4 x Ulysses 2)".
static void describe_scheme(FILE* out, const Config* c, const Mesh* mesh) {
    const CpScheme* scheme = named_scheme(&c->parallel);
    if (mesh->ring.size == 1) {
        fputs(mesh->ulysses.size > 1 ? " (Ulysses)" : "", out);
        return;
    }
    fputs(" (", out);
    if (scheme->layouts != OWN_LAYOUT) {
        fprintf(out, "%s ", options_text(c, "cp-layout").text);
    }
    fputs(scheme->name, out);
    if (scheme->p2p_form) {
        fprintf(out, " %s", options_text(c, "cp-comm").text);
    }
    fprintf(out, " %d x Ulysses %d)", mesh->ring.size, mesh->ulysses.size);
}

static void print_mesh(const Config* c, const Mesh* mesh) {
    const ParallelConfig* p = &c->parallel;
    char scheme[128] = "";
    FILE* out = fmemopen(scheme, sizeof scheme, "w");
    describe_scheme(out, c, mesh);
    fclose(out);
    static const char* const ZERO_NAMES[] = {"", ", ZeRO-1", ", ZeRO-3"};
    say("mesh     %d rank%s = DP %d x CP %ld%s x TP %d%s%s", job.size, job.size == 1 ? "" : "s",
        mesh->dp.size, p->cp, scheme, mesh->tp.size, p->sp ? ", SP" : "", ZERO_NAMES[p->zero]);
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

    const int64_t local = count_layers(m, LOCAL_LAYER);
    if (local + count_layers(m, GLOBAL_WITHOUT_ROPE) > 0 && local < m->layers) {
        say("layers   --layer-pattern %s --window %ld", m->layer_pattern, m->window);
    }

    print_mesh(c, &run->mesh);
    say("layout   %s", plan_layout_flags(c, &c->parallel).text);
    say("device   %s", run->device);
    const double activation_bytes = job_max((double)size->activation_bytes);
    say("memory   %s per rank: %s of weights%s, %s of activations",
        text_bytes((double)size->parameter_bytes + activation_bytes).text,
        text_bytes((double)size->parameter_bytes).text, c->eval ? "" : " and optimizer",
        text_bytes(activation_bytes).text);
    if (c->sample.context > 0) {
        say("cache    %s of that, for the keys and values of a sample's %ld tokens",
            text_bytes(job_max((double)size->cache_bytes)).text, c->sample.context);
    }
    if (c->parallel.offload != OFFLOAD_NONE) {
        say("host     %s of pinned memory per rank",
            text_bytes(job_max((double)size->host_bytes)).text);
    }

    print_data("train", &run->train);
    print_data("val", &run->val);
    if (c->data.doc_mask && !run->train.stream.masked && !run->val.stream.masked) {
        say("mask     --doc-mask --eot %ld", c->data.eot);
    }
    if (!c->eval) {
        print_training(c, &run->mesh);
    }
    print_output(c);
}

// ---------------------------------------------------------------------------------------------
// Results

// JSON has no NaN or infinity.
static json_t* json_number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

void report_step(Run* run, const StepResult* r) {
    const Config* c = &run->config;
    static double typical_seconds;  // a moving average
    static int64_t last_epoch = 1;
    if (typical_seconds == 0) {
        typical_seconds = r->seconds;
    }
    typical_seconds += 0.1 * (r->seconds - typical_seconds);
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
    const json_int_t host_bytes = (json_int_t)job_max((double)r->host_bytes);
    const double imbalance = job_sum(r->cp_work.waited_for) / job_sum(r->cp_work.computed);
    const json_int_t cp_bytes = (json_int_t)job_max((double)r->cp_bytes);
    log_write(run, &run->log,
              json_pack("{sI sf sf sf sf sf sI sI sI sf sI sI}", "step", (json_int_t)run->step,
                        "loss", r->loss, "grad_norm", r->grad_norm, "lr", r->lr, "seconds",
                        r->seconds, "tokens_per_s", tokens_per_s, "peak_bytes", peak_bytes,
                        "host_bytes", host_bytes, "cp_bytes", cp_bytes, "cp_imbalance", imbalance,
                        "targets", (json_int_t)r->targets, "tokens",
                        (json_int_t)run->step * c->data.tokens_per_step));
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
