// A run, apart from its model: setting it up, and deciding when to validate, save and stop.
#include "run.h"

#include <jansson.h>
#include <signal.h>
#include <unistd.h>

enum { STATUS_UNFINISHED = 75 };  // "try again later" in sysexits.h

// ---------------------------------------------------------------------------------------------
// Stopping early, on a signal or before --max-minutes are over

enum { OUT_OF_TIME = 1000 };  // a reason to stop that is not the number of a signal

static volatile sig_atomic_t received_signal;
static struct {
    double start, limit;
    double last_check, longest_interval;  // between calls of run_should_stop
    double save_seconds;                  // of the last save, or an estimate before the first
    int reason;                           // the same on all ranks
} stop;

static void on_signal(int number) {
    static const char note[] = "\nstopping after this micro-batch; Ctrl-C again stops at once\n";
    received_signal = received_signal ? received_signal : number;
    if (number == SIGINT && write(STDERR_FILENO, note, sizeof note - 1) < 0) {
        return;
    }
}

void run_catch_signals(void) {
    stop.start = now_seconds();
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGPIPE, &action, NULL);  // Ctrl-C also ends a `tee` that reads the output
    action.sa_flags |= SA_RESETHAND;
    sigaction(SIGINT, &action, NULL);
    signal(SIGXFSZ, SIG_IGN);  // a write past `ulimit -f` then fails as it would on a full disk
}

// There must be time for the longest micro-batch so far and for a save, with a margin of 25%.
bool run_should_stop(void) {
    const double now = now_seconds();
    stop.longest_interval =
        fmax(stop.longest_interval, stop.last_check ? now - stop.last_check : 0);
    stop.last_check = now;
    const double needed = 1.25 * (stop.longest_interval + stop.save_seconds);
    const bool out_of_time = stop.limit > 0 && now - stop.start + needed > stop.limit;
    if (!stop.reason) {
        stop.reason = (int)job_max(out_of_time ? OUT_OF_TIME : received_signal);
    }
    return stop.reason;
}

bool run_is_stopping(void) {
    return stop.reason;
}

// ---------------------------------------------------------------------------------------------
// Setting up

// The model is that of the newest checkpoint under --resume, and otherwise that of -e.
static void open_model(Run* run) {
    Config* c = &run->config;
    const char* dir = c->output.dir;
    if (c->output.resume && !dir) {
        fail("--resume needs -o DIR, the folder of the run to continue");
    }
    folder_lock(dir, false);
    const int64_t newest = folder_newest_step(dir);
    if (c->eval && (newest >= 0 || c->output.resume || (dir && report_has_steps(dir)))) {
        fail(
            "--eval takes its model from -e FILE; it cannot use --resume, or a run's folder as -o");
    }
    if (newest >= 0 && !c->output.resume) {
        fail("%s holds another run, at step %ld; add --resume to continue it, or choose another -o",
             dir, newest);
    }
    run->resumes = c->output.resume && job_max((double)newest) >= 0;  // only rank 0 has looked
    if (c->output.resume && !run->resumes) {
        say("note: %s has no checkpoint, so the run starts from the beginning", dir);
    }

    if (run->resumes) {
        folder_open_checkpoint(&run->source, dir, INT64_MAX);
    } else if (options_apply_preset(c)) {
        return;
    } else if (access(c->source, F_OK) != 0) {
        fail("-e %s is neither a file nor a preset (tiny, d6, d12, d24, d36, d48); for a Hugging "
             "Face model, first run: python dev/convert.py import NAME FILE",
             c->source);
    } else if (options_given(c, "init")) {
        fail("--init has no effect here: the weights come from %s", c->source);
    } else {
        checkpoint_open(&run->source, c->source, CONTENT_WEIGHTS);
    }
    fail_on(options_inherit(c, run->source.metadata, run->source.path, run->resumes));
    const char* doc_mask = metadata_get(run->source.metadata, "doc-mask");
    if (doc_mask && strcmp(doc_mask, "1") == 0 && !c->data.doc_mask) {
        say("note: %s was trained with --doc-mask, and this run is without it", run->source.path);
    }
    if (metadata_get(run->source.metadata, "trained_length")) {
        run->trained_length = checkpoint_count(&run->source, "trained_length");
    }
    tokenizer_add_metadata(&run->tokenizer, run->source.metadata, run->source.path);
}

// The model and all the data must be for one tokenizer, which gives a new model its vocabulary.
static void open_data(Run* run) {
    Config* c = &run->config;
    TokenizerInfo* tokenizer = &run->tokenizer;
    if (options_given(c, "prompt")) {  // a prompt on the command line replaces an inherited one
        c->sample.prompt_file = NULL;
    } else if (c->sample.prompt_file) {
        c->sample.prompt = NULL;
    }
    TokenStream prompt = {0};
    TokenStream* streams[] = {&prompt, &run->val.stream, &run->train.stream};
    const char* patterns[] = {c->sample.prompt_file, c->data.val, c->eval ? NULL : c->data.train};
    const char* flags[] = {"prompt-file", "val", "train"};
    for (int i = 0; i < COUNT(streams) && !c->plan.ranks; i++) {
        Error missing = tokens_open(streams[i], patterns[i]);
        if (missing && !options_given(c, flags[i])) {
            fail("%s; %s records that as --%s, so start from the run's first working directory, "
                 "or give --%s with the path from here",
                 missing, run->source.path, flags[i], flags[i]);
        }
        fail_on(missing);
        tokenizer_add_stream(tokenizer, streams[i]);
    }

    if (!run->source.path && !options_given(c, "vocab")) {
        c->model.vocab = max64(c->model.vocab, tokenizer_number(tokenizer, "tokenizer_size", 0));
    }
    prompt.vocab = run->val.stream.vocab = run->train.stream.vocab = c->model.vocab;
    if (c->data.eot == UNSET) {
        const bool gpt2 = c->model.vocab == 50257 || c->model.vocab == 50304;
        c->data.eot = tokenizer_number(tokenizer, "tokenizer_eot", gpt2 ? 50256 : 0);
    }
    if (!c->plan.ranks && (c->sample.tokenizer || wants_samples(&c->sample))) {
        run->sampler = sampler_create(c, tokenizer, &prompt);
        if (prompt.masked || run->train.stream.masked) {
            run->sampler.eot = -1;  // a chat template ends every turn with it
        }
    }
    tokens_close(&prompt);
}

// A job may repeat its first command, so --resume accepts the -e that the run started from.
static void check_source_of_resumed_run(const Config* c) {
    Checkpoint file = {.metadata = options_preset(c->source)};
    if (!file.metadata && access(c->source, F_OK) != 0) {
        say("note: -e %s does not exist, but a run that resumes does not need it", c->source);
    } else if (!file.metadata) {
        checkpoint_open(&file, c->source, CONTENT_WEIGHTS);
    }
    fail_on(options_match_shape(c, file.metadata));
    checkpoint_close(&file);
}

void run_open_inputs(Run* run) {
    Config* c = &run->config;
    stop.limit = 60 * c->output.max_minutes;
    if (!c->output.dir || c->eval) {  // with nothing to save, these end the run at once
        signal(SIGTERM, SIG_DFL);
        signal(SIGINT, SIG_DFL);
        signal(SIGPIPE, SIG_DFL);
    }
    c->eval |= !c->data.train && !c->output.resume && (c->sample.prompt || c->sample.prompt_file);
    open_model(run);
    fail_on(options_check_unused(c));
    if (!c->data.train && !c->is_test && !c->eval && !c->plan.ranks) {
        fail("no training data; give -i FILE, or see --help");
    }
    if (c->eval && c->data.train) {
        say("note: --eval does not train, so -i and the optimizer's flags are ignored");
    }
    open_data(run);

    fail_on(model_config_resolve(&c->model, c->data.seq_len, run->trained_length));
    if (run->resumes && options_given(c, "model")) {
        check_source_of_resumed_run(c);
    }
    if (c->parallel.loss_chunk == UNSET) {
        c->parallel.loss_chunk = default_loss_chunk(&c->model, is_for_gpu(&c->plan));
    }
    // --plan tries layouts later. They must all do the same step, so its size cannot depend on DP.
    const int64_t ranks = c->plan.ranks ? c->parallel.cp * c->parallel.tp : job.size;
    fail_on(c->plan.ranks ? NULL : parallel_config_resolve(&c->parallel, &c->model, ranks));
    fail_on(data_config_resolve(&c->data, &c->model, &c->parallel, ranks));
    if (c->output.val_batches == UNSET) {
        c->output.val_batches = c->eval ? 0 : 20;
    }
}

static void create_loaders(Run* run) {
    Config* c = &run->config;
    if (c->data.val) {
        run->val = dataloader_for_validation(run->val.stream, &c->data);
    }
    if (c->eval) {
        return;
    }
    run->train = dataloader_for_training(run->train.stream, &c->data, c->seed);
    if (c->optimizer.steps == UNSET) {
        c->optimizer.steps = max64(1, run->train.sequences / sequences_per_step(&c->data));
    }
    if (run->resumes && checkpoint_number(&run->source, "data_hash") != run->train.stats.hash) {
        fail("the training data (%ld tokens) is not what %s was trained on (%lu tokens); to train "
             "on other data, start a new run from that file with -e and a new -o",
             run->train.stream.count, run->source.path,
             checkpoint_number(&run->source, "data_tokens"));
    }
}

static void set_timeout(const DeviceConfig* device, double micro_batch_seconds) {
    watchdog_set_timeout(device->comm_timeout == UNSET ? 600 + floor(micro_batch_seconds)
                                                       : (double)device->comm_timeout);
}

void run_start_devices(Run* run) {
    const Config* c = &run->config;
    create_loaders(run);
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
    run->mesh = mesh_make(job.rank, job.size, &c->parallel);
    const char* transport = mesh_connect(&run->mesh);
    run->device = text_format("%s, %s, %s%s%s", device, attention, matmul, transport ? ", " : "",
                              transport ? transport : "");
    run->peak_flops = job_sum(gpu_peak_flops(device_info().name) / device_info().ranks);
}

void run_load_weights(Run* run, Params* params) {
    if (!run->source.path) {
        params_initialize(params, run->config.seed);
        return;
    }
    if (run->resumes) {
        folder_load_checkpoint(params, &run->source, run->config.output.dir);
    } else {
        fail_on(checkpoint_load(params, &run->source, CONTENT_WEIGHTS));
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
    report_open_files(run);
    trace_open(c->output.trace);
    if (c->output.dump_grads) {
        checkpoint_check_gradient_file(c->output.dump_grads);  // now, and not after a long step
    }

    // A checkpoint has 12 bytes per parameter, and the first one may be written at only 100 MB/s.
    stop.save_seconds = dir ? 12 * (double)size->parameters / 1e8 : 0;

    // A slow rank may compute at a hundredth of its peak, or at 5 GFLOP/s. In attention, a token
    // sees half of the sequence on average, at 14 FLOPs for each key and channel.
    const double attention = 7.0 * (double)(c->model.layers * c->model.channels * c->data.seq_len);
    const double tokens = (double)(c->data.batch * c->data.seq_len * run->mesh.dp.size) / job.size;
    const double slowest = run->peak_flops ? run->peak_flops / job.size / 100 : 5e9;
    set_timeout(&c->device, (size->flops_per_token + attention) * tokens / slowest);
}

int run_finish(Run* run) {
    const bool can_resume = run->config.output.dir && !run->config.eval;
    if (stop.reason == OUT_OF_TIME && can_resume && !run->has_results) {
        fail("--max-minutes %g leaves no time to finish %s and to save, so repeating this "
             "command would make no progress; raise it, or lower -d, -m or -g",
             run->config.output.max_minutes, progress_activity().text);
    }
    if (stop.reason) {
        const char* reason = stop.reason == OUT_OF_TIME ? "--max-minutes"
                             : stop.reason == SIGUSR1   ? "SIGUSR1"
                             : stop.reason == SIGTERM   ? "SIGTERM"
                             : stop.reason == SIGINT    ? "Ctrl-C"
                                                        : "a closed output pipe";
        say("stopped by %s after step %ld%s", reason, run->step,
            can_resume ? "; --resume continues the run" : "");
    }
    trace_close();
    mesh_disconnect();
    attention_finish();
    matmul_finish();
    device_finish();
    return stop.reason ? STATUS_UNFINISHED : 0;
}

// ---------------------------------------------------------------------------------------------
// What is due, and saving

bool run_is_complete(const Run* run) {
    return run->config.eval || run->step >= run->config.optimizer.steps;
}

static bool is_due(const Run* run, int64_t every) {
    return run_is_complete(run) || (every > 0 && run->step > 0 && run->step % every == 0);
}

bool run_validation_is_due(const Run* run) {
    return run->config.data.val && is_due(run, run->config.output.val_every) && !stop.reason &&
           run->log.done_step != run->step;
}

bool run_sample_is_due(const Run* run) {
    return wants_samples(&run->config.sample) && is_due(run, run->config.sample.every) &&
           !stop.reason && run->samples.done_step != run->step;
}

// Adds the run's settings to the metadata, writes the file, and frees the metadata.
static void write_file(const Run* run, const char* path, const Params* params, Content content,
                       json_t* metadata) {
    json_object_update(metadata, run->tokenizer.keys);
    options_save(&run->config, metadata, false);
    checkpoint_write(path, params, content, metadata);
    json_decref(metadata);
}

static void save(Run* run, const Params* params) {
    const Config* c = &run->config;
    const double start = now_seconds();
    const bool only_loaded = run->trained_length && run->step == 0;
    json_t* metadata = json_object();
    metadata_set(metadata, "step", "%ld", run->step);
    metadata_set(metadata, "data_row", "%ld", run->step * sequences_per_step(&c->data));
    metadata_set(metadata, "data_tokens", "%ld", run->train.stream.count);
    metadata_set(metadata, "data_hash", "%lu", run->train.stats.hash);
    metadata_set(metadata, "trained_length", "%ld",
                 max64(run->trained_length, only_loaded ? 0 : c->data.seq_len));

    if (run->log.file) {
        fsync(fileno(run->log.file));  // so that the log never ends before the newest checkpoint
    }
    char* path = folder_checkpoint_path(c->output.dir, run->step);
    write_file(run, path, params, CONTENT_CHECKPOINT, metadata);
    folder_prune(c->output.dir, run->step, c->output.keep);
    say("saved %s", path);
    free(path);

    run->saved_step = run->step;
    run->saved_at = now_seconds();
    stop.save_seconds = run->saved_at - start;
}

// A checkpoint is due by steps, by the clock, at the end, and when the run has to stop.
void run_save_if_due(Run* run, const Params* params) {
    const OutputConfig* out = &run->config.output;
    if (!out->dir || run->config.eval || run->saved_step == run->step) {
        return;
    }
    const double minutes =
        out->checkpoint_minutes ? job_max(now_seconds() - run->saved_at) / 60 : 0;
    const bool urgent = stop.reason || minutes > out->checkpoint_minutes;
    if (is_due(run, out->checkpoint_every) || (urgent && run->step > 0)) {
        save(run, params);
    }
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
