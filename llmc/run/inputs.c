// Opens a run's model and its data, and completes the settings from them.
#include <jansson.h>
#include <sys/stat.h>
#include <unistd.h>

#include "run.h"

// ---------------------------------------------------------------------------------------------
// The model

// Settles -o, and whether the run continues from a checkpoint in it.
static void open_folder(Run* run) {
    Config* c = &run->config;
    OutputConfig* out = &c->output;
    const bool is_none = out->dir && strcmp(out->dir, "none") == 0;
    out->never_saves = is_none || c->eval || c->is_test;
    if (is_none) {
        out->dir = NULL;
    }
    if (out->resume && !out->dir && !out->never_saves) {
        out->dir = folder_newest_default();
    }
    if (out->resume && !out->dir) {
        fail("--resume needs -o DIR, the folder of the run to continue");
    }

    folder_lock(out->dir, false);
    const int64_t newest = folder_newest_step(out->dir);
    if (c->eval && (newest >= 0 || out->resume || (out->dir && logs_have_steps(out->dir)))) {
        fail(
            "--eval takes its model from -e FILE; it cannot use --resume, or a run's folder as -o");
    }
    if (newest >= 0 && !out->resume) {
        fail("%s holds another run, at step %ld; add --resume to continue it, or choose another -o",
             out->dir, newest);
    }
    run->resumes = newest >= 0;
    if (out->resume && !run->resumes) {
        say("note: %s has no checkpoint, so the run starts from the beginning", out->dir);
    }
}

// Opens a file, or the newest checkpoint of a run's folder. Returns whether the path is a folder.
static bool open_weights(Checkpoint* file, const char* path) {
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISDIR(info.st_mode)) {
        checkpoint_open(file, path, CONTENT_WEIGHTS);
        return false;
    }
    if (folder_newest_step(path) < 0) {
        fail("-e %s is a folder with no checkpoint; for a Hugging Face model, first run: python "
             "dev/convert.py import FOLDER FILE",
             path);
    }
    folder_open_checkpoint(file, path);
    return true;
}

// The model is that of the newest checkpoint under --resume, and otherwise that of -e.
static void open_model(Run* run) {
    Config* c = &run->config;
    if (run->resumes) {
        run->source_folder = c->output.dir;
        folder_open_checkpoint(&run->source, run->source_folder);
    } else if (options_apply_preset(c)) {
        return;
    } else if (access(c->source, F_OK) != 0) {
        fail("-e %s is neither a file nor a preset (%s); for a Hugging Face model, first run: "
             "python dev/convert.py import NAME FILE",
             c->source, options_preset_names());
    } else if (options_given(c, "init")) {
        fail("--init has no effect here: the weights come from %s", c->source);
    } else if (open_weights(&run->source, c->source)) {
        run->source_folder = c->source;
    }
    fail_on(options_inherit(c, run->source.metadata, run->source.path, run->resumes));
    if (metadata_get(run->source.metadata, "trained_length")) {
        run->trained_length = checkpoint_count(&run->source, "trained_length");
    }
    tokenizer_add_metadata(&run->tokenizer, run->source.metadata, run->source.path);
}

// A job may repeat its first command, so --resume accepts the -e that the run started from.
static void check_source_of_resumed_run(const Config* c) {
    Checkpoint file = {.metadata = options_preset(c->source)};
    if (!file.metadata && access(c->source, F_OK) == 0) {
        open_weights(&file, c->source);
    }
    fail_on(options_match_shape(c, file.metadata));
    checkpoint_close(&file);
}

// ---------------------------------------------------------------------------------------------
// The data

// --plan also works where the data is not at hand. The list is then empty.
static FileList find_files(const Run* run, const char* flag, const char* patterns, Split split) {
    FileList list;
    Error missing = file_list_find(&list, patterns, split);
    if (missing && run->config.plan.ranks) {
        say("note: the plan is made without --%s: %s", flag, missing);
        free(missing);
        file_list_free(&list);
    } else if (missing && run->resumes && !options_given(&run->config, flag)) {
        fail("%s; %s records that as --%s, so start from the run's first working directory, or "
             "give --%s with the path from here",
             missing, run->source.path, flag, flag);
    } else {
        fail_on(missing);
    }
    if (run->config.data.unique_files) {
        file_list_remove_repeats(&list);
    }
    return list;
}

// A folder of shards in -i also gives the validation data, unless the run has some of its own.
static void take_validation_shards(Run* run, const FileList* train) {
    Config* c = &run->config;
    if (!train->val_folders || options_given(c, "val") || c->is_test) {
        return;
    }
    const char* first_train = metadata_get(run->source.metadata, "train");
    if (!c->data.val || (first_train && strcmp(first_train, c->data.val) == 0)) {
        c->data.val = text_format("%s", train->val_folders);
    }
}

static void leave_out_validation_files(FileList* train, const FileList* val) {
    const int count = train->count;
    const int shared = file_list_remove(train, val);
    if (shared > 0 && shared == count) {
        say("warning: -j names every file of -i, so the validation loss is on training data");
    } else if (shared > 0) {
        say("note: %d of the %d files of -i %s in -j, and so not trained on", shared, count,
            shared == 1 ? "is" : "are");
    }
}

// The model and all the data must be for one tokenizer.
static TokenStream open_stream(Run* run, FileList* list) {
    TokenStream stream = tokens_open(list);
    tokenizer_add_stream(&run->tokenizer, &stream);
    file_list_free(list);
    return stream;
}

static void open_data(Run* run, TokenStream* prompt) {
    Config* c = &run->config;
    if (options_given(c, "prompt")) {  // a prompt on the command line replaces an inherited one
        c->sample.prompt_file = NULL;
    } else if (c->sample.prompt_file) {
        c->sample.prompt = NULL;
    }
    const bool needs_train = !c->eval || !c->data.val;
    FileList train = find_files(run, "train", needs_train ? c->data.train : NULL, SPLIT_TRAIN);
    take_validation_shards(run, &train);
    FileList val = find_files(run, "val", c->data.val, SPLIT_VAL);
    FileList prompts = find_files(run, "prompt-file", c->sample.prompt_file, SPLIT_TRAIN);
    if (c->eval) {
        file_list_free(&train);
    } else if (c->data.unique_files) {
        leave_out_validation_files(&train, &val);
    }
    *prompt = open_stream(run, &prompts);
    run->val.stream = open_stream(run, &val);
    run->train.stream = open_stream(run, &train);
    if (!run->resumes) {
        tokens_reject_json(&run->val.stream);
        tokens_reject_json(&run->train.stream);
    }
}

// EOT cuts a sample into documents only where the training data or the command says so. A chat
// template ends every turn with it.
static void create_sampler(Run* run, const TokenStream* prompt) {
    const Config* c = &run->config;
    run->sampler = sampler_create(c, &run->tokenizer, prompt);
    const bool mask_is_inherited = c->eval && !options_given(c, "doc-mask");
    if (prompt->masked || run->train.stream.masked || mask_is_inherited) {
        run->sampler.eot = -1;
    }
}

// ---------------------------------------------------------------------------------------------
// Both together

// The size of a step follows from the command, before any layout is chosen. All the layouts that
// --plan lists must do the same step, so there it cannot depend on DP.
static void resolve_step_size(Config* c) {
    ParallelConfig* p = &c->parallel;
    if (!options_given(c, "cp")) {
        p->cp = p->ulysses;
    }
    const int64_t ranks = c->plan.ranks ? p->cp * p->tp : job.size;
    if (!c->plan.ranks) {
        fail_on(parallel_config_resolve(p, &c->model, ranks));
    }
    fail_on(data_config_resolve(&c->data, &c->model, p, ranks));
}

void run_open_inputs(Run* run) {
    Config* c = &run->config;
    const bool has_prompt = c->sample.prompt || c->sample.prompt_file;
    if (has_prompt && !c->data.train && !c->output.resume) {
        c->eval = 1;
    }
    open_folder(run);
    if (c->output.never_saves) {
        stop_release_signals();
    }
    open_model(run);
    TokenStream prompt;
    open_data(run, &prompt);
    defaults_for_data(run, prompt.count);
    defaults_for_model(run);
    fail_on(config_check_unused(c));
    if (!c->data.train && !c->is_test && !c->eval && !c->plan.ranks) {
        fail("no training data; give -i FILE, or see --help");
    }
    if (c->eval && c->data.train) {
        say("note: --eval does not train, so the optimizer's flags and the training data are "
            "ignored");
    }

    prompt.vocab = c->model.vocab;
    run->val.stream.vocab = c->model.vocab;
    run->train.stream.vocab = c->model.vocab;
    if (!c->plan.ranks && (c->sample.tokenizer || wants_samples(&c->sample))) {
        create_sampler(run, &prompt);
    }
    if (wants_samples(&c->sample)) {
        const int64_t tokens = prompt_length(&c->sample, prompt.count) + c->sample.length;
        c->sample.context = min64(tokens, c->data.seq_len);
    }
    tokens_close(&prompt);

    fail_on(model_config_resolve(&c->model, c->data.seq_len, run->trained_length));
    if (run->resumes && options_given(c, "model")) {
        check_source_of_resumed_run(c);
    }
    resolve_step_size(c);
}

// Only rank 0 has the checksums. A checkpoint may lack them.
static bool checksum_differs(const Run* run, const char* key, uint64_t checksum) {
    return job.rank == 0 && metadata_get(run->source.metadata, key) &&
           checkpoint_number(&run->source, key) != checksum;
}

static void check_data_of_resumed_run(const Run* run) {
    if (checkpoint_number(&run->source, "data_hash") != run->train.stats.hash ||
        checksum_differs(run, "data_crc32", run->train_checksum)) {
        fail("the training data (%ld tokens) is not what %s was trained on (%lu tokens); to train "
             "on other data, start a new run from that file with -e and a new -o",
             run->train.stream.count, run->source.path,
             checkpoint_number(&run->source, "data_tokens"));
    }
    if (checksum_differs(run, "val_crc32", run->val_checksum)) {
        say("note: the validation data of -j has changed, so its losses cannot be compared with "
            "the earlier ones");
    }
}

void run_create_loaders(Run* run) {
    Config* c = &run->config;
    if (c->plan.ranks && !run->train.stream.masked && run->train.stream.count <= c->data.seq_len) {
        tokens_close(&run->train.stream);  // a short sample of the data gives only the vocabulary
    }
    if (run->val.stream.files) {
        run->val = dataloader_for_validation(run->val.stream, &c->data);
    }
    if (run->train.stream.files) {
        run->train = dataloader_for_training(run->train.stream, &c->data, c->seed);
    }
    if (c->optimizer.steps == UNSET && run->train.stream.files) {
        c->optimizer.steps = max64(1, run->train.sequences / sequences_per_step(&c->data));
    }
    defaults_for_training(run);
    if (c->plan.ranks || c->output.never_saves) {
        return;
    }
    if (job.rank == 0) {
        run->train_checksum = tokens_checksum(&run->train.stream);
        run->val_checksum = tokens_checksum(&run->val.stream);
    }
    if (run->resumes) {
        check_data_of_resumed_run(run);
    }
}
