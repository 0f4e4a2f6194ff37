// The table of flags, and what it drives: the command line, --help, and the settings that a
// checkpoint stores.
#include <ctype.h>
#include <jansson.h>
#include <stddef.h>

#include "backend.h"
#include "config.h"

// ---------------------------------------------------------------------------------------------
// The table

typedef enum {
    HEADING,  // in --help
    SWITCH,   // 0 or 1; the long flag takes no value
    INTEGER,
    TOKENS,  // an integer that may end in K or M
    REAL,
    CHOICE,  // the index of a word in the argument's "a|b|c"
    TEXT,
    PATHS,
} Kind;

// Whether a checkpoint stores the flag, and whether a later command may change it.
typedef enum {
    UNSAVED,
    PLANNED,  // not saved either; --plan takes it or chooses it
    SHAPE,    // -e FILE and --resume inherit it, and neither may change it
    CONTEXT,  // both inherit it, and only -e FILE may change it
    FIXED,    // --resume inherits it, and may not change it
    TUNABLE,  // --resume inherits it, and reports a change
    KEPT,     // --resume inherits it
} Role;

typedef struct {
    const char* name;
    char letter;
    Kind kind;
    size_t offset;
    Role role;
    const char* argument;
    double min, max;
    const char* default_value;  // for new runs; in parentheses if it depends on other settings
    const char* help;

    // The value for a stored file that lacks the flag, which is what the trainer did when that
    // file was written. It is needed only if it is not the default.
    const char* if_missing;
} Flag;

#define AT(field) offsetof(Config, field)

// clang-format off
static const Flag FLAGS[] = {
    {.help = "Data"},
    {"train", 'i', PATHS, AT(data.train), KEPT, "PATH...", 0, 0, "(required)",
        "training data: token shards, texts read as bytes, or their folder"},
    {"val", 'j', PATHS, AT(data.val), KEPT, "PATH...", 0, 0, "(the val shards in the folder of -i)",
        "validation data"},
    {"unique-files", 0, CHOICE, AT(data.unique_files), FIXED, "0|1", 0, 0, "1",
        "read each file once, and leave the files of -j out of -i", .if_missing = "0"},
    {"shuffle", 0, CHOICE, AT(data.shuffle), FIXED, "0|1", 0, 0, "1",
        "shuffle the sequences in each epoch"},
    {"doc-mask", 0, SWITCH, AT(data.doc_mask), CONTEXT, "", 0, 1,
        "(on for masked shards, else as in -e FILE)",
        "a token attends only to its own document", .if_missing = "0"},
    {"eot", 0, INTEGER, AT(data.eot), FIXED, "ID", 0, 1 << 24,
        "(that of -e FILE or of the tokenizer, else 50256 or 0)",
        "the token that starts a document"},
    {"file-documents", 0, CHOICE, AT(data.file_documents), FIXED, "0|1", 0, 0, "1",
        "under --doc-mask, each text file also starts a document", .if_missing = "0"},
    {"doc-positions", 0, CHOICE, AT(data.doc_positions), FIXED, "0|1", 0, 0, "1",
        "under --doc-mask, positions count from the document's start", .if_missing = "0"},
    {"tokenizer", 0, TEXT, AT(sample.tokenizer), KEPT, "FILE", 0, 0, "(the one beside the shards)",
        "an llm.c tokenizer file, to print samples as text"},

    {.help = "Model"},
    {"model", 'e', TEXT, AT(source), UNSAVED, "PRESET|FILE", 0, 0, "tiny",
        "a preset (see below), or weights or a run's folder to start from"},
    {"arch", 0, CHOICE, AT(model.arch), SHAPE, "gpt|gpt2|llama|qwen2|qwen3", 0, 0, "gpt",
        "gpt2 learns positions; llama and qwen have RMSNorm and SwiGLU"},
    {"layers", 0, INTEGER, AT(model.layers), SHAPE, "N", 1, 1024, "(the preset's; tiny 2)",
        "transformer blocks"},
    {"channels", 0, INTEGER, AT(model.channels), SHAPE, "N", 8, 1 << 16, "(the preset's; tiny 128)",
        "the model's width"},
    {"heads", 0, INTEGER, AT(model.heads), SHAPE, "N", 1, 1024, "(the preset's; tiny 2)",
        "query heads"},
    {"kv-heads", 0, INTEGER, AT(model.kv_heads), SHAPE, "N", 1, 1024, "(--heads)",
        "key and value heads, for grouped-query attention"},
    {"head-size", 0, INTEGER, AT(model.head_size), SHAPE, "N", 8, MAX_HEAD_SIZE,
        "(channels / heads)", "the width of a head"},
    {"hidden", 0, INTEGER, AT(model.hidden), SHAPE, "N", 1, 1 << 18, "(4 x channels; llama 8/3 x)",
        "the MLP's width"},
    {"vocab", 0, INTEGER, AT(model.vocab), SHAPE, "N", 2, 1 << 24, "(50257; tiny 256)",
        "vocabulary size"},
    {"max-positions", 0, TOKENS, AT(model.max_positions), SHAPE, "N", 0, MAX_TOKENS, "(-t)",
        "the number of gpt2's learned positions"},
    {"untied", 0, SWITCH, AT(model.untied), SHAPE, "", 0, 1, "0",
        "do not tie the output layer to the token embedding"},
    {"norm-eps", 0, REAL, AT(model.norm_eps), SHAPE, "X", 1e-30, 1, "1e-5", "the norms' epsilon"},
    {"rope-theta", 0, REAL, AT(model.rope_theta), CONTEXT, "X", 1, 1e15, "10000", "RoPE's base"},
    {"rope-scaling", 0, CHOICE, AT(model.rope_scaling), CONTEXT, "none|linear|llama3|yarn", 0, 0,
        "(yarn to train beyond the length of -e FILE, else none)",
        "lower RoPE's frequencies, to extend the context", .if_missing = "none"},
    {"rope-factor", 0, REAL, AT(model.rope_factor), CONTEXT, "X", 1, MAX_ROPE_FACTOR,
        "(-t / the length of -e FILE)", "the factor of --rope-scaling", .if_missing = "1"},
    {"rope-length", 0, TOKENS, AT(model.rope_length), CONTEXT, "N", 0, MAX_TOKENS,
        "(that of -e FILE, else 8K)", "the original context length, for llama3 and yarn"},
    {"yarn-beta-fast", 0, REAL, AT(model.yarn_beta_fast), CONTEXT, "X", 1e-9, 1e9, "32",
        "YaRN keeps the pairs that make this many turns in --rope-length"},
    {"yarn-beta-slow", 0, REAL, AT(model.yarn_beta_slow), CONTEXT, "X", 1e-9, 1e9, "1",
        "and fully scales those that make at most this many"},
    {"yarn-truncate", 0, CHOICE, AT(model.yarn_truncate), CONTEXT, "0|1", 0, 0, "1",
        "round those two limits to whole pairs"},
    {"yarn-attention-factor", 0, REAL, AT(model.yarn_attention_factor), CONTEXT, "X", 0, 1e3, "0",
        "multiplies Q and K; 0 is 1 + 0.1 ln(--rope-factor)"},
    {"window", 0, TOKENS, AT(model.window), CONTEXT, "N", 0, MAX_TOKENS, "0",
        "sliding window: a token sees itself and N-1 before it; 0 is none"},
    {"init", 0, CHOICE, AT(model.init), FIXED, "normal|sharp", 0, 0, "normal",
        "sharp gives peaked attention, for gradient checks"},

    {.help = "Batch"},
    {"batch", 'b', INTEGER, AT(data.batch), KEPT, "N", 1, MAX_TOKENS, "1",
        "sequences per micro-batch, on each DP rank"},
    {"seq-len", 't', TOKENS, AT(data.seq_len), CONTEXT, "N", 1, MAX_TOKENS,
        "(the shards' packed length, else that of -e FILE, else 1024)",
        "sequence length, such as 4096, 128K or 1M", .if_missing = "1024"},
    {"tokens-per-step", 'd', TOKENS, AT(data.tokens_per_step), FIXED, "N", 1, 1e12,
        "(-b x -t x DP)", "total batch size in tokens, a multiple of -t"},
    {"steps", 'x', INTEGER, AT(optimizer.steps), TUNABLE, "N", -1, 1e9, "-1",
        "optimizer steps; -1 is one epoch"},

    {.help = "Optimizer (AdamW)"},
    {"lr", 'l', REAL, AT(optimizer.lr), TUNABLE, "X", 0, 1e3,
        "(0.5 / --channels; a thirtieth of that from -e FILE)", "peak learning rate", .if_missing = "3e-4"},
    {"warmup", 'u', INTEGER, AT(optimizer.warmup), TUNABLE, "N", 0, 1e9,
        "(a fifth of -x, up to 1000)", "steps of linear warm-up", .if_missing = "0"},
    {"final-lr-frac", 'q', REAL, AT(optimizer.final_lr_frac), TUNABLE, "X", 0, 1, "0.1",
        "final learning rate, as a fraction of -l", .if_missing = "1"},
    {"schedule", 'k', CHOICE, AT(optimizer.schedule), TUNABLE, "cosine|linear|constant|wsd", 0, 0,
        "cosine", "learning rate schedule; wsd decays over the last fifth"},
    {"weight-decay", 'c', REAL, AT(optimizer.weight_decay), TUNABLE, "X", 0, 1e3,
        "(0.1; 0 from -e FILE)", "weight decay, on matrices only", .if_missing = "0"},
    {"beta1", 0, REAL, AT(optimizer.beta1), TUNABLE, "X", 0, 0.999999, "0.9",
        "decay of the first moment"},
    {"beta2", 0, REAL, AT(optimizer.beta2), TUNABLE, "X", 0, 0.999999, "0.95",
        "decay of the second moment"},
    {"clip", 0, REAL, AT(optimizer.clip), TUNABLE, "X", 0, 1e15, "1",
        "clip the gradient norm to this; 0 is no clipping"},
    {"seed", 0, INTEGER, AT(seed), FIXED, "N", 0, 1e15, "42",
        "random seed for the weights, the shuffling and samples"},

    {.help = "Parallel (ranks = DP x CP x TP; the trainer changes a default if that pays)"},
    {"cp", 0, INTEGER, AT(parallel.cp), PLANNED, "N", 1, 1 << 16, "1",
        "context parallelism: ranks that share each sequence"},
    {"cp-scheme", 0, CHOICE, AT(parallel.cp_scheme), PLANNED, "ring|ulysses|megatron|balanced",
        0, 0, "ring", "how those ranks compute attention"},
    {"cp-layout", 0, CHOICE, AT(parallel.cp_layout), PLANNED, "contiguous|zigzag|striped", 0, 0,
        "zigzag", "which tokens each rank of a ring has"},
    {"cp-comm", 0, CHOICE, AT(parallel.cp_comm), PLANNED, "allgather|p2p", 0, 0, "allgather",
        "how the megatron scheme sends keys and values"},
    {"ulysses", 0, INTEGER, AT(parallel.ulysses), PLANNED, "N", 1, 1 << 16, "1",
        "use Ulysses for this factor of --cp, inside any other scheme"},
    {"tp", 0, INTEGER, AT(parallel.tp), PLANNED, "N", 1, 1024, "1",
        "tensor parallelism: ranks that share each matrix"},
    {"sp", 0, SWITCH, AT(parallel.sp), PLANNED, "", 0, 1, "0",
        "sequence parallelism: TP also shards norms and residuals"},

    {.help = "Device"},
    {"threads", 0, INTEGER, AT(device.threads), UNSAVED, "N", 1, 4096,
        "(OMP_NUM_THREADS, or cores / ranks)", "CPU threads per rank"},
    {"comm-timeout", 0, INTEGER, AT(device.comm_timeout), UNSAVED, "SECONDS", 0, 1e9,
        "(600 + the time of a slow micro-batch)",
        "how long to wait for another rank; 0 is no limit"},
    {"attention", 0, CHOICE, AT(device.attention), UNSAVED, "auto|hopper|ampere|plain", 0, 0,
        "auto", "the GPU's kernels; auto is the fastest that pass a self-check"},
    {"atomic-dq", 0, SWITCH, AT(device.atomic_dq), UNSAVED, "", 0, 1, "0",
        "a faster backward pass on GPUs, but runs differ in rounding"},

    {.help = "Memory (the trainer changes a default if the run would not fit)"},
    {"zero", 'z', CHOICE, AT(parallel.zero), PLANNED, "0|1", 0, 0, "0",
        "ZeRO stage: 1 shards the optimizer state over DP x CP"},
    {"recompute", 'r', CHOICE, AT(parallel.recompute), PLANNED, "0|1|2", 0, 0, "0",
        "1 recomputes norms and activations; 2 all but attention"},
    {"loss-chunk", 0, TOKENS, AT(parallel.loss_chunk), UNSAVED, "N", 1, MAX_TOKENS,
        "(GPU 8K, CPU 4K; fewer for a large vocabulary)",
        "compute logits for this many tokens at a time"},
    {"gpu-memory", 0, REAL, AT(plan.gpu_memory), PLANNED, "GIB", 0, 1e6,
        "(the device's, or that of --gpu)", "the memory that a rank may use, in GiB"},

    {.help = "Output"},
    {"out", 'o', TEXT, AT(output.dir), UNSAVED, "DIR|none", 0, 0,
        "(a new one in runs/, after a minute)", "the folder for log.jsonl and checkpoints"},
    {"checkpoint-every", 'n', INTEGER, AT(output.checkpoint_every), KEPT, "N", 0, 1e9, "0",
        "steps between checkpoints that stay; 0 is only the last"},
    {"checkpoint-minutes", 0, REAL, AT(output.checkpoint_minutes), KEPT, "X", -1, 1e9, "-1",
        "minutes between checkpoints; 0 is never, and -1 is automatic", .if_missing = "0"},
    {"max-minutes", 0, REAL, AT(output.max_minutes), UNSAVED, "X", 0, 1e9, "0",
        "save and stop before this time limit; 0 is no limit"},
    {"keep", 0, INTEGER, AT(output.keep), KEPT, "N", 0, 1e9, "0",
        "keep only the newest N checkpoints; 0 keeps all"},
    {"resume", 'y', SWITCH, AT(output.resume), UNSAVED, "", 0, 1, "0",
        "continue from the newest checkpoint in -o (also -y 1)"},
    {"val-every", 'v', INTEGER, AT(output.val_every), KEPT, "N", 0, 1e9, "(for 5% of the time)",
        "steps between validations; 0 validates only at the end", .if_missing = "20"},
    {"val-batches", 'm', INTEGER, AT(output.val_batches), KEPT, "N", 0, 1e6,
        "(up to 20; with --eval 0)", "validate on the first N x -d tokens; 0 is all",
        .if_missing = "20"},
    {"sample-every", 's', INTEGER, AT(sample.every), KEPT, "N", 0, 1e9, "0",
        "steps between samples; a prompt also gives one at the end"},
    {"sample-length", 'g', TOKENS, AT(sample.length), KEPT, "N", 1, 1 << 24, "64",
        "tokens to generate"},
    {"prompt", 0, TEXT, AT(sample.prompt), KEPT, "TEXT", 0, 0, "(none)",
        "the prompt, for a model whose tokens are bytes"},
    {"prompt-file", 0, TEXT, AT(sample.prompt_file), KEPT, "SHARD", 0, 0, "(none)",
        "the prompt as a token shard, for any model"},
    {"temperature", 0, REAL, AT(sample.temperature), KEPT, "X", 0, 1e3, "1",
        "sampling temperature; 0 is greedy"},
    {"stop-token", 0, INTEGER, AT(sample.stop_token), KEPT, "ID", -1, 1 << 24, "-1",
        "end a sample at this token; -1 is none"},

    {.help = "Inspection"},
    {"eval", 0, SWITCH, AT(eval), UNSAVED, "", 0, 1, "0",
        "do not train; report the loss by position on -j, and sample"},
    {"dump-grads", 0, TEXT, AT(output.dump_grads), UNSAVED, "FILE", 0, 0, "(none)",
        "write the first step's gradients"},
    {"trace", 0, TEXT, AT(output.trace), UNSAVED, "FILE", 0, 0, "(none)",
        "write every rank's timeline, for ui.perfetto.dev"},
    {"reference", 0, TEXT, AT(reference), UNSAVED, "FILE", 0, 0, "(float64)",
        "test_gpt_cp compares with this file from --dump-grads"},
    {"help", 'h', SWITCH, AT(help), UNSAVED, "", 0, 1, "0", "print this help"},
    {"version", 0, SWITCH, AT(version), UNSAVED, "", 0, 1, "0", "print the version"},

    {.help = "Planning (needs no GPU, data or mpirun; the Parallel and Memory flags narrow it)"},
    {"plan", 0, INTEGER, AT(plan.ranks), PLANNED, "RANKS", 0, 1 << 16, "0",
        "list the best ten layouts for this many ranks"},
    {"all-layouts", 0, SWITCH, AT(plan.all_layouts), PLANNED, "", 0, 1, "0",
        "list every layout instead, with sizes in bytes"},
    {"gpu", 0, TEXT, AT(plan.gpu), PLANNED, "NAME", 0, 0, "(this CPU, or h100 in a CUDA build)",
        "the GPU to plan for, such as a100 or rtx4090"},
    {"gpu-tflops", 0, REAL, AT(plan.gpu_tflops), PLANNED, "X", 0, 1e6, "(that of --gpu)",
        "peak dense bf16 TFLOP/s per GPU"},
    {"link-gbs", 0, REAL, AT(plan.link_gbs), PLANNED, "X", 0, 1e6, "(that of --gpu)",
        "one-way GB/s per GPU within a node"},
    {"network-gbs", 0, REAL, AT(plan.network_gbs), PLANNED, "X", 0, 1e6, "(50)",
        "one-way GB/s per GPU between nodes"},
    {"gpus-per-node", 0, INTEGER, AT(plan.gpus_per_node), PLANNED, "N", 1, 1 << 16, "(8)",
        "GPUs in each node"},
    {"doc-length", 0, TOKENS, AT(plan.doc_length), PLANNED, "N", 0, MAX_TOKENS,
        "(the documents of -i)",
        "mean document length under --doc-mask; 0 is the whole sequence"},
};

// A preset is a name and its flags. Those from qwen3-0.6b on have the shapes of published models.
#define LLAMA_3 "arch=llama kv-heads=8 vocab=128256 rope-theta=500000 "
#define LLAMA_3_2 LLAMA_3 "rope-scaling=llama3 rope-factor=32 rope-length=8192 "
#define QWEN_3 "arch=qwen3 kv-heads=8 head-size=128 vocab=151936 rope-theta=1e6 norm-eps=1e-6 "
static const struct {
    const char *name, *flags;
} PRESETS[] = {
    {"tiny",        "layers=2 channels=128 heads=2 vocab=256"},
    {"d6",          "layers=6 channels=384 heads=6 vocab=50257"},
    {"d12",         "layers=12 channels=768 heads=12 vocab=50257"},
    {"d24",         "layers=24 channels=1024 heads=16 vocab=50257"},
    {"d36",         "layers=36 channels=1280 heads=20 vocab=50257"},
    {"d48",         "layers=48 channels=1600 heads=25 vocab=50257"},
    {"qwen3-0.6b",  QWEN_3 "layers=28 channels=1024 heads=16 hidden=3072"},
    {"qwen3-8b",    QWEN_3 "layers=36 channels=4096 heads=32 hidden=12288 untied=1"},
    {"llama3.2-1b", LLAMA_3_2 "layers=16 channels=2048 heads=32 hidden=8192"},
    {"llama3.2-3b", LLAMA_3_2 "layers=28 channels=3072 heads=24 hidden=8192"},
    {"llama3-8b",   LLAMA_3 "layers=32 channels=4096 heads=32 hidden=14336 untied=1"},
};
// clang-format on

static const Flag* const FLAGS_END = FLAGS + COUNT(FLAGS);

static const Flag* find_flag(const char* name, size_t length) {
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        if (f->name && strlen(f->name) == length && strncmp(f->name, name, length) == 0) {
            return f;
        }
    }
    return NULL;
}

static const Flag* flag_named(const char* name) {
    const Flag* f = find_flag(name, strlen(name));
    assert(f);
    return f;
}

static bool has_fixed_default(const Flag* f) {
    return f->name && f->default_value[0] != '(';
}

static bool is_given(const Config* config, const Flag* f) {
    return config->origins[f - FLAGS] == ORIGIN_GIVEN;
}

bool options_given(const Config* config, const char* name) {
    return is_given(config, flag_named(name));
}

bool options_is_default(const Config* config, const char* name) {
    return config->origins[flag_named(name) - FLAGS] == ORIGIN_DEFAULT;
}

// ---------------------------------------------------------------------------------------------
// Values

// Returns word number `index` of "a|b|c", or an empty word if there are not that many.
static ShortText choice_word(const char* choices, int64_t index) {
    for (; index > 0 && *choices; index--) {
        choices += strcspn(choices, "|");
        choices += *choices == '|';
    }
    ShortText word;
    snprintf(word.text, sizeof word.text, "%.*s", (int)strcspn(choices, "|"), choices);
    return word;
}

static Error parse_choice(int64_t* index, const Flag* f, const char* text) {
    for (*index = 0; choice_word(f->argument, *index).text[0]; ++*index) {
        if (strcmp(choice_word(f->argument, *index).text, text) == 0) {
            return NULL;
        }
    }
    return text_format("--%s takes %s, not '%s'", f->name, f->argument, text);
}

static Error parse_number(void* field, const Flag* f, const char* text) {
    char* end;
    double value = f->kind == REAL ? strtod(text, &end) : (double)strtoll(text, &end, 10);
    const bool parsed = end != text;
    if (parsed && f->kind == TOKENS && *end && strchr("kKmM", *end)) {
        value *= toupper(*end++) == 'K' ? 1 << 10 : 1 << 20;
    }
    if (!parsed || *end || !isfinite(value)) {
        return text_format("--%s takes %s, not '%s'", f->name,
                           f->kind == REAL     ? "a number such as 0.001 or 3e-4"
                           : f->kind == TOKENS ? "a count such as 4096, 128K or 1M"
                                               : "a whole number",
                           text);
    }
    if (value < f->min || value > f->max) {
        return text_format("--%s must be from %s to %s, not %s", f->name, text_exact(f->min).text,
                           text_exact(f->max).text, text);
    }
    if (f->kind == REAL) {
        *(double*)field = value;
    } else {
        *(int64_t*)field = (int64_t)value;
    }
    return NULL;
}

static bool is_string(const Flag* f) {
    return f->kind == TEXT || f->kind == PATHS;
}

static Error set_value(Config* config, const Flag* f, const char* text) {
    void* field = (char*)config + f->offset;
    if (!is_string(f)) {
        return f->kind == CHOICE ? parse_choice(field, f, text) : parse_number(field, f, text);
    }
    *(const char**)field = text_format("%s", text);
    return *text ? NULL : text_format("--%s needs a %s, not an empty string", f->name, f->argument);
}

// The value of a flag that is not a string, as it would be typed.
static ShortText value_text(const Config* config, const Flag* f) {
    const void* field = (const char*)config + f->offset;
    if (f->kind == CHOICE) {
        return choice_word(f->argument, *(const int64_t*)field);
    }
    return text_exact(f->kind == REAL ? *(const double*)field : (double)*(const int64_t*)field);
}

ShortText options_text(const Config* config, const char* name) {
    return value_text(config, flag_named(name));
}

static Error inherit_value(Config* config, const Flag* f, const char* text) {
    if (is_given(config, f)) {
        return NULL;
    }
    config->origins[f - FLAGS] = ORIGIN_INHERITED;
    return set_value(config, f, text);
}

bool options_read(Config* config, const char* name, const char* value) {
    Error error = set_value(config, flag_named(name), value);
    free(error);
    return !error;
}

Error options_set(Config* config, const char* name, const char* value) {
    return inherit_value(config, flag_named(name), value);
}

// ---------------------------------------------------------------------------------------------
// Presets

json_t* options_preset(const char* name) {
    for (int i = 0; i < COUNT(PRESETS); i++) {
        if (strcmp(name, PRESETS[i].name) != 0) {
            continue;
        }
        json_t* preset = json_object();
        char* flags = text_format("%s", PRESETS[i].flags);
        for (char* rest = flags; rest;) {
            const char* flag = strsep(&rest, "=");
            metadata_set(preset, flag, "%s", strsep(&rest, " "));
        }
        free(flags);
        return preset;
    }
    return NULL;
}

bool options_apply_preset(Config* config) {
    json_t* preset = options_preset(config->source);
    const bool is_preset = preset;
    const char* flag;
    json_t* value;
    json_object_foreach(preset, flag, value) {
        fail_on(options_set(config, flag, json_string_value(value)));
    }
    json_decref(preset);
    return is_preset;
}

char* options_preset_names(void) {
    char* names;
    size_t length;
    FILE* out = open_memstream(&names, &length);
    for (int i = 0; i < COUNT(PRESETS); i++) {
        fprintf(out, "%s%s", i > 0 ? ", " : "", PRESETS[i].name);
    }
    fclose(out);
    return names;
}

// ---------------------------------------------------------------------------------------------
// The command line

static const char TRAIN_USAGE[] =
    "Trains a GPT at long context. Under mpirun, the ranks share the work.\n\n"
    "  ./train_gpt_cp -i book.txt -t 256 -b 16 -o runs/short\n"
    "  mpirun -np 2 ./train_gpt_cp -i book.txt -e runs/short -t 128K --cp 2 -x 2 -o runs/long\n"
    "  mpirun -np 4 ./train_gpt_cp -o runs/long --resume -x 10\n"
    "  mpirun -np 8 ./train_gpt_cp -e d12 -i shards -t 32K --cp 4 --ulysses 2 --tp 2 --sp";

static const char TEST_USAGE[] =
    "Checks the gradients of a layout against a reference run. It takes the trainer's flags, but\n"
    "starts from sharp weights, generates tokens if there is no -i, and runs one step unless -x\n"
    "asks for more. The exit status is 0 for a pass, 2 for a mismatch and 1 for an error.\n\n"
    "  mpirun -np 4 ./test_gpt_cp --cp 4 --cp-layout striped --window 100\n"
    "  mpirun -np 8 ./test_gpt_cp --heads 4 --cp 2 --cp-scheme ulysses --tp 2 --sp -x 10\n"
    "  ./train_gpt_cp -i book.txt -t 128K -x 1 --init sharp --dump-grads one.safetensors\n"
    "  mpirun -np 2 ./test_gpt_cp -i book.txt -t 128K --cp 2 --reference one.safetensors";

static void print_help(bool is_test) {
    const char* next_line = "\n                            ";
    say("%s", is_test ? TEST_USAGE : TRAIN_USAGE);
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        if (f->kind == HEADING) {
            say("\n%s", f->help);
            continue;
        }
        const bool has_letter = f->letter && f->kind != SWITCH;
        char* usage = text_format("%c%c --%s %s", has_letter ? '-' : ' ',
                                  has_letter ? f->letter : ' ', f->name, f->argument);
        const char* value = f->default_value + !has_fixed_default(f);
        if (f->kind == SWITCH && has_fixed_default(f)) {
            value = "off";
        }
        const size_t length = strlen(value) - !has_fixed_default(f);  // without the parentheses
        say("  %-26s%s %s%s [%.*s]", usage, strlen(usage) > 26 ? next_line : "", f->help,
            strlen(f->help) + length > 68 ? next_line : "", (int)length, value);
        free(usage);
    }
    char* presets = options_preset_names();
    say("\nPresets\n  %s", presets);
    free(presets);
}

// The Levenshtein distance between the first `length` characters of `typed` and a flag's name.
static int edit_distance(const char* typed, int length, const char* name) {
    const int columns = (int)strlen(name);
    int row[columns + 1];
    for (int j = 0; j <= columns; j++) {
        row[j] = j;
    }
    for (int i = 0; i < length; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= columns; j++) {
            const int substituted = diagonal + (tolower((unsigned char)typed[i]) != name[j - 1]);
            diagonal = row[j];
            row[j] = (int)min64(substituted, 1 + min64(row[j], row[j - 1]));
        }
    }
    return row[columns];
}

static const Flag* flag_of_word(const char* word) {
    if (word[0] != '-') {
        fail("'%s' is neither a flag nor the value of one; see --help", word);
    }
    const char* name = word + strspn(word, "-");
    const int length = (int)strcspn(name, "=");
    const Flag* nearest = NULL;
    int least = length / 3 + 1;
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        const bool is_short = f->letter && word[1] == f->letter && !word[2];
        if (is_short || (name == word + 2 && f == find_flag(name, length))) {
            return f;
        }
        if (f->name && edit_distance(name, length, f->name) < least) {
            least = edit_distance(name, length, f->name);
            nearest = f;
        }
    }
    if (nearest) {
        fail("unknown flag %s; did you mean --%s?", word, nearest->name);
    }
    fail("unknown flag %s; --help lists the flags", word);
}

// Sets one flag from the start of `words`, and returns the number of words that it used.
static int parse_flag(Config* config, const Flag* f, char** words) {
    const char* value = strchr(words[0], '=');
    int used = 1;
    if (value) {
        value++;
    } else if (f->kind == SWITCH && strcmp(words[0], "-y") != 0) {  // llm.c's -y takes 0 or 1
        value = "1";
    } else if (!words[1] || strncmp(words[1], "--", 2) == 0) {
        fail("%s needs a value: %s", words[0], f->kind == SWITCH ? "0|1" : f->argument);
    } else {
        value = words[used++];
    }
    if (f->kind == PATHS && is_given(config, f)) {
        fail("%s is given twice; list all its files after one %s", words[0], words[0]);
    }
    char* text;
    size_t length;
    FILE* joined = open_memstream(&text, &length);
    fputs(value, joined);
    while (f->kind == PATHS && words[used] && words[used][0] != '-') {  // a shell expanded a glob
        fprintf(joined, "\n%s", words[used++]);
    }
    fclose(joined);
    fail_on(set_value(config, f, text));
    free(text);
    config->origins[f - FLAGS] = ORIGIN_GIVEN;
    return used;
}

static void write_shell_word(FILE* out, const char* word) {
    char* quoted = text_for_shell(word);
    fprintf(out, "%s%s", ftell(out) > 0 ? " " : "", quoted);
    free(quoted);
}

bool options_parse(Config* config, char** argv, bool is_test) {
    *config = (Config){.is_test = is_test, .x_bytes = sizeof(floatX)};
    config->origins = HOST_ALLOC(Origin, COUNT(FLAGS));
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        if (has_fixed_default(f)) {
            fail_on(set_value(config, f, f->default_value));
        } else if (f->kind == INTEGER || f->kind == TOKENS) {
            *(int64_t*)((char*)config + f->offset) = UNSET;
        }
    }
    static size_t command_length;
    FILE* command = open_memstream(&config->command, &command_length);
    write_shell_word(command, argv[0]);
    for (char** words = argv + 1; *words;) {
        const Flag* f = flag_of_word(*words);
        for (int used = parse_flag(config, f, words); used > 0; used--, words++) {
            if (f->role != PLANNED && f->letter != 'd') {
                write_shell_word(command, *words);
            }
        }
    }
    fclose(command);

    if (config->help) {
        print_help(is_test);
    } else if (config->version) {
        say("%s " VERSION " (" PRECISION_NAME ")", is_test ? "test_gpt_cp" : "train_gpt_cp");
    }
    return !config->help && !config->version;
}

// ---------------------------------------------------------------------------------------------
// Settings in files

void options_save(const Config* config, json_t* metadata, bool all) {
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        const char* const* string = (const char* const*)((const char*)config + f->offset);
        if (f->name && (all || f->role >= SHAPE) && (!is_string(f) || *string)) {
            metadata_set(metadata, f->name, "%s",
                         is_string(f) ? *string : value_text(config, f).text);
        }
    }
}

// Returns NULL if the file lacks the flag and its value has to be computed.
static const char* stored_value(const json_t* metadata, const Flag* f) {
    const char* stored = metadata_get(metadata, f->name);
    if (stored) {
        return stored;
    }
    if (f->if_missing) {
        return f->if_missing;
    }
    return has_fixed_default(f) ? f->default_value : NULL;
}

static bool differs(const Config* config, const Flag* f, const char* stored) {
    Config theirs = *config;
    Error error = set_value(&theirs, f, stored);
    const bool same = !error && !strcmp(value_text(config, f).text, value_text(&theirs, f).text);
    free(error);
    return !same;
}

Error options_inherit(Config* config, const json_t* metadata, const char* path, bool resume) {
    static const char* const required[] = {"layers", "channels", "heads", "vocab"};
    for (int i = 0; i < COUNT(required); i++) {
        if (!metadata_get(metadata, required[i])) {
            return text_format("%s does not say what --%s its model has", path, required[i]);
        }
    }
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        const bool inherited = f->role >= SHAPE && (resume || f->role <= CONTEXT);
        const char* stored = inherited ? stored_value(metadata, f) : NULL;
        const bool may_change = f->role == KEPT || (f->role == CONTEXT && !resume);
        if (stored && !is_given(config, f)) {
            Error error = inherit_value(config, f, stored);
            if (error) {
                return text_format("in %s, %s", path, error);
            }
        } else if (stored && !may_change && differs(config, f, stored)) {
            if (f->role != TUNABLE) {
                return text_format(
                    "--%s %s differs from the %s in %s; leave the flag out%s", f->name,
                    value_text(config, f).text, stored, path,
                    f->role == SHAPE ? ""
                                     : ", or start a new run from that file with -e and a new -o");
            }
            say("note: --%s changes from %s to %s", f->name, stored, value_text(config, f).text);
        }
    }
    return NULL;
}

// The flags that were given override the source, and a tokenizer may have enlarged its vocabulary.
Error options_match_shape(const Config* config, const json_t* source) {
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        const bool from_source = f->role == SHAPE && !is_given(config, f);
        const char* value = from_source ? metadata_get(source, f->name) : NULL;
        if (value && differs(config, f, value) &&
            !(f == flag_named("vocab") && config->model.vocab > strtoll(value, NULL, 10))) {
            return text_format("-e %s has --%s %s, but the run in %s has %s; leave -e out to "
                               "continue that run, or choose another -o",
                               config->source, f->name, value, config->output.dir,
                               value_text(config, f).text);
        }
    }
    return NULL;
}

// The mask, the length and RoPE are left out, so that a file from another model is still rejected.
Error options_inherit_changed_defaults(Config* config, const json_t* metadata) {
    Error error = NULL;
    for (const Flag* f = FLAGS; f < FLAGS_END && !error; f++) {
        if (f->if_missing && (f->role == FIXED || f->role == TUNABLE)) {
            error = inherit_value(config, f, stored_value(metadata, f));
        }
    }
    return error;
}

// The seed and the shuffling matter only through the weights and the batch, which have checksums.
Error options_match_reference(const Config* config, const json_t* metadata, const char* path) {
    const Role last = config->optimizer.steps > 1 ? TUNABLE : FIXED;
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        const bool matters = f->role >= SHAPE && f->role <= last && f != flag_named("seed") &&
                             f != flag_named("shuffle");
        const char* stored = matters ? stored_value(metadata, f) : NULL;
        if (stored && differs(config, f, stored)) {
            return text_format("%s is from a run with --%s=%s, but this run has %s; give both the "
                               "same flags",
                               path, f->name, stored, value_text(config, f).text);
        }
    }
    return NULL;
}
