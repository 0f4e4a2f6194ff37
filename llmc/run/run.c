// A run, apart from its model: starting it, deciding when to validate and save, and ending it.
#include "run.h"

#include <jansson.h>
#include <unistd.h>

// ---------------------------------------------------------------------------------------------
// Starting

static void set_timeout(const DeviceConfig* device, double micro_batch_seconds) {
    if (device->comm_timeout == UNSET) {
        watchdog_set_timeout(600 + floor(micro_batch_seconds));
    } else {
        watchdog_set_timeout((double)device->comm_timeout);
    }
}

// Rank 0 chooses, so that the ranks agree even if their devices differ.
static void choose_layout(Run* run, MeasureModel* measure) {
    Config* c = &run->config;
    if (job.rank == 0) {
        json_t* earlier = run->resumes ? logs_read_settings(c->output.dir) : NULL;
        c->parallel = plan_choose_layout(c, run_main_data(run), &run->machine, measure, earlier);
        json_decref(earlier);
    }
    job_broadcast(&c->parallel, sizeof c->parallel);
}

void run_start_devices(Run* run, MeasureModel* measure) {
    const Config* c = &run->config;
    set_timeout(&c->device, 0);
    job_set_threads((int)max64(0, c->device.threads));
    const char* device = device_start();
    const char* matmul = matmul_start();
    const char* attention = attention_start(&(AttentionOptions){
        .kernels = (AttentionKernels)c->device.attention,
        .head_size = (int)c->model.head_size,
        .atomic_dq = c->device.atomic_dq,
        .on_progress = progress_add_done,
    });
    run->machine = machine_of_job(c);
    if (!c->is_test) {  // the gradient check runs exactly the layout that it is given
        choose_layout(run, measure);
    }
    run->mesh = parallel_mesh(&c->parallel, &c->model, job.rank, job.size);
    const char* transport = mesh_connect(&run->mesh);
    if (transport) {
        run->device = text_format("%s, %s, %s, %s", device, attention, matmul, transport);
    } else {
        run->device = text_format("%s, %s, %s", device, attention, matmul);
    }
    run->peak_flops = job_sum(gpu_peak_flops(device_info().name) / device_info().ranks);
}

void run_load_weights(Run* run, Params* params) {
    if (!run->source.path) {
        params_initialize(params, run->config.seed);
        return;
    }
    const Content content = run->resumes ? CONTENT_CHECKPOINT : CONTENT_WEIGHTS;
    if (run->source_folder) {
        folder_load_checkpoint(params, &run->source, run->source_folder, content);
    } else {
        fail_on(checkpoint_load(params, &run->source, content));
    }
    params_replicate(params);
    run->step = run->resumes ? checkpoint_count(&run->source, "step") : 0;
    say("%s  from %s", run->resumes ? "resumes" : "weights", run->source.path);
    checkpoint_close(&run->source);
    if (run->resumes && run_is_complete(run)) {
        say("the run has done its %ld steps; a larger -x continues it", run->step);
    }
}

void run_open_outputs(Run* run, const ModelSize* size) {
    const Config* c = &run->config;
    const char* dir = c->output.dir;
    run->first_step = run->step;
    run->saved_step = run->resumes ? run->step : -1;
    run->saved_at = now_seconds();
    folder_lock(dir, true);
    logs_open(run);
    trace_open(c->output.trace);
    if (c->output.dump_grads) {
        checkpoint_check_gradient_file(c->output.dump_grads);  // now, and not after a long step
    }

    // A checkpoint has 12 bytes per parameter, and the first one may be written at only 100 MB/s.
    job.can_save = !c->output.never_saves;
    const double save_seconds = job.can_save ? 12 * (double)size->parameters / 1e8 : 0;
    stop_set_time_limit(c->output.max_minutes, save_seconds);

    // A slow rank may compute at a hundredth of its peak, or at 5 GFLOP/s. In attention, a token
    // sees half of the sequence on average, at 14 FLOPs for each key and channel.
    const double attention = 7.0 * (double)(c->model.layers * c->model.channels * c->data.seq_len);
    const double tokens = (double)(c->data.batch * c->data.seq_len * run->mesh.dp.size) / job.size;
    const double slowest = run->peak_flops ? run->peak_flops / job.size / 100 : 5e9;
    set_timeout(&c->device, (size->flops_per_token + attention) * tokens / slowest);
}

// ---------------------------------------------------------------------------------------------
// What is due, and saving

bool run_is_complete(const Run* run) {
    return run->config.eval || run->step >= run->config.optimizer.steps;
}

static bool is_multiple(const Run* run, int64_t every) {
    return every > 0 && run->step > 0 && run->step % every == 0;
}

static bool is_due(const Run* run, int64_t every) {
    return run_is_complete(run) || is_multiple(run, every);
}

bool run_validation_is_due(const Run* run) {
    return run->config.data.val && is_due(run, run->config.output.val_every) && !stop_reason() &&
           run->log.done_step != run->step;
}

bool run_sample_is_due(const Run* run) {
    return wants_samples(&run->config.sample) && is_due(run, run->config.sample.every) &&
           !stop_reason() && run->samples.done_step != run->step;
}

// Adds the run's settings to the metadata, writes the file, and frees the metadata.
static void write_file(const Run* run, const char* path, const Params* params, Content content,
                       json_t* metadata) {
    json_object_update(metadata, run->tokenizer.keys);
    options_save(&run->config, metadata, false);
    checkpoint_write(path, params, content, metadata);
    json_decref(metadata);
}

static void save(Run* run, const Params* params, bool is_automatic) {
    Config* c = &run->config;
    const double start = now_seconds();
    if (!c->output.dir) {
        c->output.dir = folder_make_default();
        folder_lock(c->output.dir, true);
        logs_open(run);
        say("this run saves in %s; -o %s --resume continues it", c->output.dir, c->output.dir);
    }
    const bool only_loaded = run->trained_length && run->step == 0;
    json_t* metadata = json_object();
    metadata_set(metadata, "step", "%ld", run->step);
    metadata_set(metadata, "data_tokens", "%ld", run->train.stream.count);
    metadata_set(metadata, "data_hash", "%lu", run->train.stats.hash);
    metadata_set(metadata, "data_crc32", "%lu", run->train_checksum);
    if (c->data.val) {
        metadata_set(metadata, "val_crc32", "%lu", run->val_checksum);
    }
    metadata_set(metadata, "trained_length", "%ld",
                 max64(run->trained_length, only_loaded ? 0 : c->data.seq_len));
    if (is_automatic) {
        metadata_set(metadata, AUTOMATIC, "1");
    }

    if (run->log.file) {
        fsync(fileno(run->log.file));  // so that the log never ends before the newest checkpoint
    }
    char* path = folder_checkpoint_path(c->output.dir, run->step);
    write_file(run, path, params, CONTENT_CHECKPOINT, metadata);
    // After an error, such as a loss that has diverged, an older checkpoint may be the better one.
    if (stop_reason() != PENDING_ERROR) {
        folder_delete_automatic(c->output.dir, run->step);
        folder_prune(c->output.dir, run->step, is_automatic ? 0 : c->output.keep);
    }
    say("saved %s", path);
    free(path);

    run->saved_step = run->step;
    run->saved_at = now_seconds();
    run->save_seconds = job_max(run->saved_at - start);
    stop_set_time_limit(c->output.max_minutes, run->save_seconds);
}

// A checkpoint that stays is due by -n, by --checkpoint-minutes, at the end, and when the run has
// to stop. Automatic ones come between those, and take at most 2% of the time.
void run_save_if_due(Run* run, const Params* params) {
    enum { MINUTE = 60 };
    const OutputConfig* out = &run->config.output;
    if (out->never_saves || run->saved_step == run->step) {
        return;
    }
    const double age = job_max(now_seconds() - run->saved_at);
    const bool has_trained = run->step > 0;
    const bool ends = run_is_complete(run) || (stop_reason() && has_trained);
    const bool is_worth_saving = out->dir || age > MINUTE;
    const bool by_minutes = out->checkpoint_minutes > 0 && age > MINUTE * out->checkpoint_minutes;
    const bool by_default =
        out->checkpoint_minutes < 0 && age > fmax(MINUTE, 50 * run->save_seconds);
    if (is_multiple(run, out->checkpoint_every) || (by_minutes && has_trained) ||
        (ends && is_worth_saving)) {
        save(run, params, false);
    } else if (by_default && has_trained) {
        save(run, params, true);
    }
}

// ---------------------------------------------------------------------------------------------
// The step in progress

int64_t run_count_targets(const DataLoader* data, int64_t first, int64_t end) {
    const int64_t chunk = ceil_div(1 << 22, data->length);  // sequences, for about 10 ms
    int64_t targets = 0;
    for (int64_t at = first; at < end; at += chunk) {
        if (at > first && stop_is_requested()) {
            break;
        }
        targets += dataloader_count_targets(data, at, min64(at + chunk, end));
    }
    return targets;
}

uint64_t run_batch_checksum(const Run* run) {
    const int64_t sequences = sequences_per_step(&run->config.data);
    return dataloader_checksum(&run->train, run->step * sequences, (run->step + 1) * sequences);
}

void run_dump_gradients(const Run* run, const Params* params, double loss) {
    json_t* metadata = json_object();
    metadata_set(metadata, "loss", "%s", text_exact(loss).text);
    metadata_set(metadata, "precision", "%s", PRECISION_NAME);
    metadata_set(metadata, "weights_hash", "%lu", params_checksum(params));
    metadata_set(metadata, "batch_hash", "%lu", run_batch_checksum(run));
    write_file(run, run->config.output.dump_grads, params, CONTENT_GRADIENTS, metadata);
    say("wrote %s", run->config.output.dump_grads);
}

// ---------------------------------------------------------------------------------------------
// Ending

// A job that was stopped exits with 75, "try again later", only if it can be resumed. Otherwise its
// status is the one that a shell gives for that signal, or that `timeout` gives.
static int exit_status(bool can_resume) {
    enum { UNFINISHED = 75, TIMED_OUT = 124, SIGNALLED = 128 };
    if (!stop_reason()) {
        return 0;
    }
    if (can_resume) {
        return UNFINISHED;
    }
    return stop_reason() == OUT_OF_TIME ? TIMED_OUT : SIGNALLED + stop_reason();
}

int run_finish(Run* run) {
    const OutputConfig* out = &run->config.output;
    const bool can_resume = out->dir && !out->never_saves;
    if (!out->dir && !out->never_saves) {
        say("saved nothing, as this run took under a minute; with -o DIR it always saves");
    }
    if (job.pending_error) {
        fail("%s", job.pending_error);
    }
    job_barrier();  // in case it is another rank that fails
    if (stop_reason() == OUT_OF_TIME && can_resume && !run->has_results) {
        fail("--max-minutes %g leaves no time to finish %s and to save, so repeating this "
             "command would make no progress; raise it, or lower -d, -m or -g",
             out->max_minutes, progress_activity().text);
    }
    if (stop_reason()) {
        say("stopped by %s after step %ld%s", stop_reason_name(), run->step,
            can_resume ? "; --resume continues the run" : "");
    }
    trace_close();
    mesh_disconnect();
    attention_finish();
    matmul_finish();
    device_finish();
    return exit_status(can_resume);
}
