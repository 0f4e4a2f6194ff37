// libFuzzer targets for everything that reads a user's bytes; FUZZ_TARGET chooses one. Each input
// goes through the trainer's own start-up, which may refuse it, but must not crash or hang. It runs
// in a folder that has a text file `text` and a shard `shard.bin`.
#include <stdio.h>
#include <unistd.h>

#include "llmc/run/settings.h"
#include "llmc/system/job.h"

enum { MAX_WORDS = 64, FILES_A_RUN = 8 };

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

typedef struct {
    char* words[MAX_WORDS];
    bool free_flags;
    Options options;
    Inputs inputs;
} Run;

static void start_up(void* argument) {
    Run* run = argument;
    Options* o = &run->options;
    const Inputs* in = &run->inputs;
    if (!options_parse(o, run->words, false)) {
        return;
    }
    if (run->free_flags) {  // keep it to this folder
        o->train = "text";
        o->val = o->val ? "text" : NULL;
        o->prompt_file = o->prompt_file ? "text" : NULL;
        o->out = o->tokenizer = NULL;
        o->model = strchr(o->model, '/') ? "text" : o->model;
    }
    settings_resolve(o, &run->inputs, 8);
    safetensors_verify(&in->model);
    tokens_survey(&in->train, 0);
    for (int32_t id = 0; id < in->tokenizer.size + 2; id++) {
        tokenizer_decode(&in->tokenizer, stdout, &id, 1);
    }
}

// Any bytes survive the way through JSON, and can be shown.
static void round_trip(const char* text) {
    char* written;
    size_t length;
    FILE* out = open_memstream(&written, &length);
    json_write_string(out, text, (int64_t)strlen(text));
    fclose(out);
    Json json = {"", written, written};
    const char* read = json_string(&json);
    char* shown = text_printable(text, (int64_t)strlen(text));
    assert(strcmp(read, text) == 0 && !strchr(shown, '\033'));
    free(shown);
    free(written);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    const char* name = getenv("FUZZ_TARGET");
    const struct Target* target = TARGETS;
    for (; !name || strcmp(target->name, name) != 0; target++) {
        assert(target + 1 < TARGETS + COUNT(TARGETS));
    }
    FILE* file = fopen(target->file, "wb");
    assert(file);
    const int first_free = fileno(file);
    fwrite(data, 1, size, file);
    fclose(file);

    Run run = {.free_flags = !target->flags[1]};
    memcpy(run.words, target->flags, sizeof target->flags);
    char* text = memcpy(host_alloc((int64_t)size + 1), data, size);
    char* rest = text;
    for (int i = 1; run.free_flags && rest && i < MAX_WORDS - 1; i++) {
        run.words[i] = strsep(&rest, " ");
        round_trip(run.words[i]);
    }
    attempt(start_up, &run);
    inputs_close(&run.inputs);
    options_free(&run.options);
    free(text);
    for (int i = 0; i < FILES_A_RUN; i++) {
        close(first_free + i);  // what a refusal left open
    }
    return 0;
}
