// libFuzzer targets for everything that reads a user's bytes; FUZZ_TARGET chooses one. Each input
// goes through the trainer's own start-up, which may reject it, but must not crash or hang. It runs
// in a folder that has a text file `text` and a shard `shard.bin`.
#include <jansson.h>
#include <setjmp.h>
#include <unistd.h>

#include "llmc/run/run.h"

enum { MAX_WORDS = 64 };

// The file that the input becomes, and the flags that read it. The options are the input itself.
static const struct Target {
    const char *name, *file, *flags[8];
} TARGETS[] = {
    {"safetensors", "input", {"", "-i", "shard.bin", "-e", "input"}},
    {"shard", "input.bin", {"", "-i", "input.bin"}},
    {"text", "input", {"", "-i", "input"}},
    {"tokenizer", "input", {"", "-i", "shard.bin", "--tokenizer", "input"}},
    {"record", "shards.json", {"", "-i", "shard.bin", "-s", "1"}},
    {"options", "input", {""}},
};

static jmp_buf after_failure;

static void continue_after_failure(const char* message) {
    free((void*)message);
    longjmp(after_failure, 1);
}

static void check_last_sequence(const DataLoader* loader) {
    const int64_t end = loader->sequences;
    int64_t targets = dataloader_count_targets(loader, end - 1, end);
    Batch batch = batch_create(1, loader->length);
    dataloader_fill(&batch, loader, end - 1, end);
    for (int64_t i = 0; i < batch.length; i++) {
        assert(batch.inputs[i] >= 0 && batch.inputs[i] < loader->stream.vocab);
        targets -= batch.targets[i] != NO_TARGET;
    }
    assert(targets == 0);
    batch_free(&batch);
}

static void read_first_tensor(const Checkpoint* file, const ModelConfig* model) {
    const Tensor t = {.name = "tokens.weight",
                      .whole_rows = model->vocab,
                      .whole_cols = model->channels,
                      .is_matrix = true};
    free(checkpoint_read(file, "", &t));
}

static void start_up(Run* run, char** words, bool input_is_flags) {
    Config* c = &run->config;
    if (!options_parse(c, words, false)) {
        return;
    }
    if (input_is_flags) {  // keep the run inside this folder, and small
        c->data.train = "text";
        c->data.val = c->data.val ? "text" : NULL;
        c->sample.prompt_file = c->sample.prompt_file ? "text" : NULL;
        c->sample.length = min64(c->sample.length, 1000);
        c->output.dir = c->sample.tokenizer = NULL;
        c->source = strchr(c->source, '/') ? "text" : c->source;
    }
    job.size = 8;
    run_open_inputs(run);
    job.size = 1;
    if (run->source.path) {
        read_first_tensor(&run->source, &c->model);
    }
    if (run->train.stream.files) {
        const DataLoader loader = dataloader_for_validation(run->train.stream, &c->data);
        if (!input_is_flags && loader.length <= 1 << 16) {
            check_last_sequence(&loader);
        }
    }
    Sampler* sampler = &run->sampler;
    for (int32_t id = 0; sampler->tokens && id < min64(sampler->known_ids + 2, 4096); id++) {
        sampler->tokens[sampler->prompt] = id;
        sampler->count = sampler->end = sampler->prompt + 1;
        json_decref(sampler_finish(sampler));
    }
}

// Any bytes come back unchanged from JSON, and can be printed safely.
static void round_trip(const char* text) {
    const int64_t bytes = (int64_t)strlen(text);
    json_t* written = json_pack("{so}", "key", json_from_bytes(text, bytes));
    char* json = json_dumps(written, JSON_ENSURE_ASCII);
    json_t* read = json_loads(json, 0, NULL);
    char* printable = text_printable(text, bytes);
    const bool decoded = metadata_decode(read);
    assert(decoded && strcmp(metadata_get(read, "key"), text) == 0 && !strchr(printable, '\033'));
    free(printable);
    free(json);
    json_decref(read);
    json_decref(written);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    const char* name = getenv("FUZZ_TARGET");
    const struct Target* target = TARGETS;
    for (; !name || strcmp(target->name, name) != 0; target++) {
        assert(target + 1 < TARGETS + COUNT(TARGETS));
    }
    FILE* file = fopen(target->file, "wb");
    assert(file);
    fwrite(data, 1, size, file);
    fclose(file);

    char* words[MAX_WORDS] = {0};
    const bool input_is_flags = !target->flags[1];
    memcpy(words, target->flags, sizeof target->flags);
    char* text = memcpy(host_alloc((int64_t)size + 1), data, size);
    char* rest = text;
    for (int i = 1; input_is_flags && rest && i < MAX_WORDS - 1; i++) {
        words[i] = strsep(&rest, " ");
        round_trip(words[i]);
    }

    static Run run;
    memset(&run, 0, sizeof run);
    job.on_failure = continue_after_failure;
    if (setjmp(after_failure) == 0) {
        start_up(&run, words, input_is_flags);
    }
    checkpoint_close(&run.source);
    tokens_close(&run.train.stream);
    tokens_close(&run.val.stream);
    free(text);
    return 0;
}
