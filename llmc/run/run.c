#include "run.h"

#include "checkpoint.h"
#include "llmc/io/rundir.h"
#include "llmc/system/job.h"
#include "llmc/system/stop.h"
#include "llmc/system/watchdog.h"
#include "llmc/trace.h"

static void start_data(Run* run) {
    Options* o = &run->options;
    const Inputs* in = &run->inputs;
    if (o->val) {
        run->val = dataloader_for_validation(in->val, o);
    }
    if (!o->eval) {
        run->train = dataloader_for_training(in->train, o);
        o->steps = o->steps == UNSET ? max64(1, run->train.rows / rows_per_step(o)) : o->steps;
    }
    if (in->resumes && checkpoint_number(&in->model, "data_hash") != run->train.survey.hash) {
        fail("the training data (%" PRId64 " tokens) is not what %s was trained on (%" PRIu64
             " tokens); to train on other data, start a new run from that file with -e and a "
             "new -o",
             in->train.count, in->model.path, checkpoint_number(&in->model, "data_tokens"));
    }
}

void run_start(Run* run) {
    const Options* o = &run->options;
    start_data(run);
    backend_start(&(BackendOptions){
        .threads = (int)max64(0, o->threads),
        .head_size = (int)(o->channels / o->heads),
        .atomic_dq = o->atomic_dq,
        .comm_timeout = o->comm_timeout == 0 ? -1 : (double)max64(0, o->comm_timeout),
        .on_progress = progress_advance,
    });
    run->mesh = mesh_make(o, job_rank(), job_size());
    mesh_connect(&run->mesh);
}

static void begin_weights(Run* run, Params* params) {
    Inputs* in = &run->inputs;
    if (in->model.file) {
        checkpoint_load(params, &in->model, in->resumes ? CONTENT_CHECKPOINT : CONTENT_WEIGHTS);
        run->step = in->resumes ? checkpoint_count(&in->model, "step") : 0;
        say("%s %s", in->resumes ? "resumes  from" : "weights  from", in->model.path);
    } else {
        params_initialize(params, run->options.seed);
    }
    safetensors_close(&in->model);
    if (in->resumes && run_is_complete(run)) {
        say("the run has done its %" PRId64 " steps; a larger -x continues it", run->step);
    }
}

static void begin_output(Run* run) {
    const Options* o = &run->options;
    const int64_t kept = run->inputs.resumes ? run->step : -1;
    rundir_lock(o->out, true);
    run->log = rundir_open_log(o->out, "log.jsonl", kept);
    run->samples = rundir_open_log(settings_has_samples(o) ? o->out : NULL, "samples.jsonl", kept);
    if (o->dump_grads && job_rank() == 0) {
        NewFile probe = file_create(o->dump_grads);  // fail now rather than after a long step
        file_discard(&probe);
    }
    trace_open(o->trace);
    run->first_step = run->step;
    run->saved_step = kept;
    run->saved_at = now_seconds();
}

// A first save may write as little as 100 MB a second, and a peer that is only slow may compute at
// a hundredth of its peak, or 5 GFLOP/s.
static void set_deadlines(const Options* o, const ModelSize* size) {
    const double attention = 7.0 * (double)(o->layers * o->channels) * (double)o->seq_len;
    const double tokens = (double)(o->batch * o->seq_len) / (double)(o->cp * o->tp);
    const double slowest = backend_peak_flops() ? backend_peak_flops() / 100 : 5e9;
    watchdog_allow((size->token_flops + attention) * tokens / slowest);
    stop_reserve(o->out ? 12 * (double)size->parameters / 1e8 : 0);
}

void run_begin(Run* run, Params* params, const ModelSize* size) {
    set_deadlines(&run->options, size);
    begin_weights(run, params);
    begin_output(run);
}

int run_finish(Run* run) {
    if (stop_reason()) {
        say("stopped by %s after step %" PRId64 "%s", stop_reason(), run->step,
            run->options.out && !run->options.eval ? "; --resume continues the run" : "");
    }
    rundir_close_log(run->log);
    rundir_close_log(run->samples);
    trace_close();
    comm_disconnect_all();
    backend_finish();
    inputs_close(&run->inputs);
    options_free(&run->options);
    return stop_reason() ? STATUS_UNFINISHED : 0;
}

// ---------------------------------------------------------------------------------------------

bool run_is_complete(const Run* run) {
    return run->options.eval || run->step >= run->options.steps;
}

static bool is_due(const Run* run, int64_t every) {
    return run_is_complete(run) || (every > 0 && run->step > 0 && run->step % every == 0);
}

static bool is_to_do(const Run* run, int64_t every, FILE* log, const char* key) {
    return !stop_reason() && is_due(run, every) &&
           !(run->step == run->first_step && rundir_log_has(log, run->step, key));
}

bool run_validation_is_due(const Run* run) {
    return run->options.val && is_to_do(run, run->options.val_every, run->log, "val_loss");
}

bool run_sample_is_due(const Run* run) {
    const Options* o = &run->options;
    return settings_has_samples(o) && is_to_do(run, o->sample_every, run->samples, "prompt");
}

static void save(Run* run, const Params* params) {
    const Options* o = &run->options;
    const int64_t before = run->inputs.trained_length;
    const double start = now_seconds();
    Metadata metadata = {0};
    metadata_set(&metadata, "step", "%" PRId64, run->step);
    metadata_set(&metadata, "data_row", "%" PRId64, run->step * rows_per_step(o));
    metadata_set(&metadata, "data_tokens", "%" PRId64, run->train.stream.count);
    metadata_set(&metadata, "data_hash", "%" PRIu64, run->train.survey.hash);
    metadata_set(&metadata, "trained_length", "%" PRId64,
                 before && run->step == 0 ? before : max64(before, o->seq_len));
    tokenizer_save(&run->inputs.tokenizer, &metadata);

    char* path = rundir_checkpoint_path(o->out, run->step);
    rundir_sync_log(run->log);  // so that the log never ends before the newest checkpoint
    checkpoint_write(path, params, o, CONTENT_CHECKPOINT, &metadata);
    rundir_prune(o->out, run->step, o->keep);
    say("saved %s", path);
    free(path);
    metadata_free(&metadata);

    run->saved_step = run->step;
    run->saved_at = now_seconds();
    stop_reserve(run->saved_at - start);
}

void run_save_if_due(Run* run, const Params* params) {
    const Options* o = &run->options;
    if (!o->out || o->eval || run->saved_step == run->step) {
        return;
    }
    const double minutes = o->checkpoint_minutes ? job_max(now_seconds() - run->saved_at) / 60 : 0;
    const bool urgent = stop_reason() || minutes > o->checkpoint_minutes;
    if (is_due(run, o->checkpoint_every) || (urgent && run->step > 0)) {
        save(run, params);
    }
}

uint64_t run_batch_hash(const Run* run) {
    const int64_t rows = rows_per_step(&run->options);
    return dataloader_hash(&run->train, run->step * rows, (run->step + 1) * rows);
}

void run_dump_gradients(const Run* run, const Params* params, double loss) {
    const Options* o = &run->options;
    Metadata metadata = {0};
    metadata_set(&metadata, "loss", "%s", text_exact(loss).text);
    metadata_set(&metadata, "precision", "%s", PRECISION_NAME);
    metadata_set(&metadata, "weights_hash", "%" PRIu64, params_hash(params));
    metadata_set(&metadata, "batch_hash", "%" PRIu64, run_batch_hash(run));
    tokenizer_save(&run->inputs.tokenizer, &metadata);
    checkpoint_write(o->dump_grads, params, o, CONTENT_GRADIENTS, &metadata);
    metadata_free(&metadata);
    say("wrote %s", o->dump_grads);
}
