// The table of flags, and what it drives: the command line, --help, the settings that a checkpoint
// stores, and their validation.
#include <ctype.h>
#include <jansson.h>
#include <stddef.h>

#include "config.h"
#include "cp.h"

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

// A file that lacks a flag was written before the flag existed, and is read as having its default.
// So the default of a new flag must give the old behaviour.
typedef struct {
    const char* name;
    char letter;
    Kind kind;
    size_t offset;
    Role role;
    const char* argument;
    double min, max;
    const char* default_value;  // in parentheses if it is computed from other settings
    const char* help;
} Flag;

#define AT(field) offsetof(Config, field)

// clang-format off
static const Flag FLAGS[] = {
    {.help = "Data"},
    {"train", 'i', PATHS, AT(data.train), KEPT, "GLOB", 0, 0, "(required)",
        "training data: token shards (*.bin), or text read as bytes"},
    {"val", 'j', PATHS, AT(data.val), KEPT, "GLOB", 0, 0, "(none)", "validation data"},
    {"shuffle", 0, CHOICE, AT(data.shuffle), FIXED, "0|1", 0, 0, "1",
        "shuffle the sequences in each epoch"},
    {"doc-mask", 0, SWITCH, AT(data.doc_mask), FIXED, "", 0, 1, "0",
        "a token attends only to its own document"},
    {"eot", 0, INTEGER, AT(data.eot), FIXED, "ID", 0, 1 << 24, "(the tokenizer's, else 50256 or 0)",
        "the token that starts a document"},
    {"tokenizer", 0, TEXT, AT(sample.tokenizer), KEPT, "FILE", 0, 0, "(the one beside the shards)",
        "an llm.c tokenizer file, to print samples as text"},

    {.help = "Model"},
    {"model", 'e', TEXT, AT(source), UNSAVED, "PRESET|FILE", 0, 0, "tiny",
        "tiny, d6, d12, d24, d36, d48, or weights to start from"},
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
        "none", "lower RoPE's frequencies, to extend the context"},
    {"rope-factor", 0, REAL, AT(model.rope_factor), CONTEXT, "X", 1, 1e9, "1",
        "the factor of --rope-scaling"},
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
    {"seq-len", 't', TOKENS, AT(data.seq_len), CONTEXT, "N", 1, MAX_TOKENS, "1024",
        "sequence length, such as 4096, 128K or 1M"},
    {"tokens-per-step", 'd', TOKENS, AT(data.tokens_per_step), FIXED, "N", 1, 1e12,
        "(-b x -t x DP)", "total batch size in tokens, a multiple of -t"},
    {"steps", 'x', INTEGER, AT(optimizer.steps), TUNABLE, "N", -1, 1e9, "-1",
        "optimizer steps; -1 is one epoch"},

    {.help = "Optimizer (AdamW)"},
    {"lr", 'l', REAL, AT(optimizer.lr), TUNABLE, "X", 0, 1e3, "3e-4", "peak learning rate"},
    {"warmup", 'u', INTEGER, AT(optimizer.warmup), TUNABLE, "N", 0, 1e9, "0",
        "steps of linear warm-up"},
    {"final-lr-frac", 'q', REAL, AT(optimizer.final_lr_frac), TUNABLE, "X", 0, 1, "1",
        "final learning rate, as a fraction of -l"},
    {"schedule", 'k', CHOICE, AT(optimizer.schedule), TUNABLE, "cosine|linear|constant|wsd", 0, 0,
        "cosine", "learning rate schedule; wsd decays over the last fifth"},
    {"weight-decay", 'c', REAL, AT(optimizer.weight_decay), TUNABLE, "X", 0, 1e3, "0",
        "weight decay, on matrices only"},
    {"beta1", 0, REAL, AT(optimizer.beta1), TUNABLE, "X", 0, 0.999999, "0.9",
        "decay of the first moment"},
    {"beta2", 0, REAL, AT(optimizer.beta2), TUNABLE, "X", 0, 0.999999, "0.95",
        "decay of the second moment"},
    {"clip", 0, REAL, AT(optimizer.clip), TUNABLE, "X", 0, 1e15, "1",
        "clip the gradient norm to this; 0 is no clipping"},
    {"seed", 0, INTEGER, AT(seed), FIXED, "N", 0, 1e15, "42",
        "random seed for the weights, the shuffling and samples"},

    {.help = "Parallel (ranks = DP x CP x TP; DP takes the ranks that remain)"},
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

    {.help = "Memory"},
    {"zero", 'z', CHOICE, AT(parallel.zero), PLANNED, "0|1", 0, 0, "0",
        "ZeRO stage: 1 shards the optimizer state over DP x CP"},
    {"recompute", 'r', CHOICE, AT(parallel.recompute), PLANNED, "0|1|2", 0, 0, "0",
        "1 recomputes norms and activations; 2 all but attention"},
    {"loss-chunk", 0, TOKENS, AT(parallel.loss_chunk), UNSAVED, "N", 1, MAX_TOKENS,
        "(GPU 8K, CPU 4K; fewer for a large vocabulary)",
        "compute logits for this many tokens at a time"},

    {.help = "Output"},
    {"out", 'o', TEXT, AT(output.dir), UNSAVED, "DIR", 0, 0, "(none)",
        "the folder for log.jsonl and checkpoints"},
    {"checkpoint-every", 'n', INTEGER, AT(output.checkpoint_every), KEPT, "N", 0, 1e9, "0",
        "steps between checkpoints; 0 saves only at the end"},
    {"checkpoint-minutes", 0, REAL, AT(output.checkpoint_minutes), KEPT, "X", 0, 1e9, "0",
        "also save when the last checkpoint is this old"},
    {"max-minutes", 0, REAL, AT(output.max_minutes), UNSAVED, "X", 0, 1e9, "0",
        "save and stop before this time limit; 0 is no limit"},
    {"keep", 0, INTEGER, AT(output.keep), KEPT, "N", 0, 1e9, "0",
        "keep only the newest N checkpoints; 0 keeps all"},
    {"resume", 'y', SWITCH, AT(output.resume), UNSAVED, "", 0, 1, "0",
        "continue from the newest checkpoint in -o (also -y 1)"},
    {"val-every", 'v', INTEGER, AT(output.val_every), KEPT, "N", 0, 1e9, "20",
        "steps between validations; 0 validates only at the end"},
    {"val-batches", 'm', INTEGER, AT(output.val_batches), KEPT, "N", 0, 1e6, "(20; with --eval 0)",
        "validate on the first N x -d tokens; 0 is all"},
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
    {"gpu-memory", 0, REAL, AT(plan.gpu_memory), PLANNED, "GIB", 0, 1e6, "(that of --gpu)",
        "memory per GPU, in GiB"},
    {"gpu-tflops", 0, REAL, AT(plan.gpu_tflops), PLANNED, "X", 0, 1e6, "(that of --gpu)",
        "peak dense bf16 TFLOP/s per GPU"},
    {"link-gbs", 0, REAL, AT(plan.link_gbs), PLANNED, "X", 0, 1e6, "(that of --gpu)",
        "one-way GB/s per GPU within a node"},
    {"network-gbs", 0, REAL, AT(plan.network_gbs), PLANNED, "X", 0, 1e6, "(50)",
        "one-way GB/s per GPU between nodes"},
    {"gpus-per-node", 0, INTEGER, AT(plan.gpus_per_node), PLANNED, "N", 1, 1 << 16, "(8)",
        "GPUs in each node"},
    {"doc-length", 0, TOKENS, AT(plan.doc_length), PLANNED, "N", 0, MAX_TOKENS, "0",
        "mean document length under --doc-mask; 0 is the whole sequence"},
};

static const ModelFeatures ARCHITECTURES[] = {
    //              rms_norm  gated_mlp  learned_positions  qkv_bias  other_biases  qk_norm
    [ARCH_GPT] =   {false,    false,     false,             true,     true,         false},
    [ARCH_GPT2] =  {false,    false,     true,              true,     true,         false},
    [ARCH_LLAMA] = {true,     true,      false,             false,    false,        false},
    [ARCH_QWEN2] = {true,     true,      false,             true,     false,        false},
    [ARCH_QWEN3] = {true,     true,      false,             false,    false,        true},
};

// These flags have no default of their own. They come from a preset or from a model file.
static const char* const PRESET_FLAGS[] = {"layers", "channels", "heads", "vocab"};
static const char* const PRESETS[][1 + COUNT(PRESET_FLAGS)] = {
    {"tiny", "2",  "128",  "2",  "256"},
    {"d6",   "6",  "384",  "6",  "50257"},
    {"d12",  "12", "768",  "12", "50257"},
    {"d24",  "24", "1024", "16", "50257"},
    {"d36",  "36", "1280", "20", "50257"},
    {"d48",  "48", "1600", "25", "50257"},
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

bool options_given(const Config* config, const char* name) {
    return config->given[flag_named(name) - FLAGS];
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

void options_default(Config* config, const char* name, const char* value) {
    if (!options_given(config, name)) {
        fail_on(set_value(config, flag_named(name), value));
    }
}

json_t* options_preset(const char* name) {
    for (int i = 0; i < COUNT(PRESETS); i++) {
        if (strcmp(name, PRESETS[i][0]) == 0) {
            json_t* preset = json_object();
            for (int j = 0; j < COUNT(PRESET_FLAGS); j++) {
                metadata_set(preset, PRESET_FLAGS[j], "%s", PRESETS[i][1 + j]);
            }
            return preset;
        }
    }
    return NULL;
}

bool options_apply_preset(Config* config) {
    json_t* preset = options_preset(config->source);
    const bool is_preset = preset;
    for (int i = 0; is_preset && i < COUNT(PRESET_FLAGS); i++) {
        options_default(config, PRESET_FLAGS[i], metadata_get(preset, PRESET_FLAGS[i]));
    }
    json_decref(preset);
    return is_preset;
}

// ---------------------------------------------------------------------------------------------
// The command line

static const char TRAIN_USAGE[] =
    "Trains a GPT at long context. Under mpirun, the ranks share the work.\n\n"
    "  ./train_gpt_cp -i book.txt -t 256 -b 16 -x 500 -l 3e-3 -o runs/short\n"
    "  mpirun -np 2 ./train_gpt_cp -i book.txt -t 128K --cp 2 -x 2 -o runs/long \\\n"
    "      -e runs/short/step_00000500.safetensors\n"
    "  mpirun -np 8 ./train_gpt_cp -e d12 -i 'shards/train_*.bin' -t 32K --cp 4 --ulysses 2 "
    "--tp 2 --sp\n"
    "  mpirun -np 4 ./train_gpt_cp -o runs/long --resume -x 10 --cp 4 --cp-scheme megatron";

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
        const char* value = f->kind == SWITCH ? "off" : f->default_value + !has_fixed_default(f);
        const size_t length = strlen(value) - !has_fixed_default(f);  // without the parentheses
        say("  %-26s%s %s%s [%.*s]", usage, strlen(usage) > 26 ? next_line : "", f->help,
            strlen(f->help) + length > 68 ? next_line : "", (int)length, value);
        free(usage);
    }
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
    if (f->kind == PATHS && config->given[f - FLAGS]) {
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
    config->given[f - FLAGS] = true;
    return used;
}

static void write_shell_word(FILE* out, const char* word) {
    const char* quote = strpbrk(word, " \t\n*?[]{}()<>|&;$`\\\"'#~!") ? "'" : "";
    fprintf(out, "%s%s", ftell(out) > 0 ? " " : "", quote);
    for (const char* c = word; *c; c++) {
        fprintf(out, *c == '\'' ? "'\\%c'" : "%c", *c);
    }
    fputs(quote, out);
}

bool options_parse(Config* config, char** argv, bool is_test) {
    *config = (Config){.is_test = is_test, .given = HOST_ALLOC(bool, COUNT(FLAGS))};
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

// Returns NULL if the file lacks the flag and its default has to be computed.
static const char* stored_value(const json_t* metadata, const Flag* f) {
    const char* stored = metadata_get(metadata, f->name);
    return !stored && has_fixed_default(f) ? f->default_value : stored;
}

static bool differs(const Config* config, const Flag* f, const char* stored) {
    Config theirs = *config;
    Error error = set_value(&theirs, f, stored);
    const bool same = !error && !strcmp(value_text(config, f).text, value_text(&theirs, f).text);
    free(error);
    return !same;
}

Error options_inherit(Config* config, const json_t* metadata, const char* path, bool resume) {
    for (int i = 0; i < COUNT(PRESET_FLAGS); i++) {
        if (!metadata_get(metadata, PRESET_FLAGS[i])) {
            return text_format("%s does not say what --%s its model has", path, PRESET_FLAGS[i]);
        }
    }
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        const bool inherited = f->role >= SHAPE && (resume || f->role <= CONTEXT);
        const char* stored = inherited ? stored_value(metadata, f) : NULL;
        const bool may_change = f->role == KEPT || (f->role == CONTEXT && !resume);
        if (stored && !config->given[f - FLAGS]) {
            Error error = set_value(config, f, stored);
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
        const bool from_source = f->role == SHAPE && !config->given[f - FLAGS];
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

// ---------------------------------------------------------------------------------------------
// Validation. Each message gives the numbers, and a setting that would work.

Error options_check_unused(const Config* c) {
    const ModelConfig* m = &c->model;
    const ParallelConfig* p = &c->parallel;
    const OutputConfig* out = &c->output;
    const bool ring = p->cp_scheme == SCHEME_RING;
    const bool megatron = p->cp_scheme == SCHEME_MEGATRON;
    const bool rope = !ARCHITECTURES[m->arch].learned_positions;
    const bool yarn = m->rope_scaling == ROPE_SCALING_YARN;
    const bool samples = wants_samples(&c->sample);
    const bool plan = c->plan.ranks;
    const struct {
        const char* flag;
        bool applies;
        const char* needs;
    } rules[] = {
        {"sp", p->tp > 1 || !p->sp || plan, "--tp 2 or more"},
        {"cp-comm", megatron, "--cp-scheme megatron"},
        {"cp-layout", ring || (megatron && p->cp_layout == LAYOUT_ZIGZAG),
         "--cp-scheme ring (megatron is always zigzag, balanced follows the mask, and ulysses "
         "splits by head)"},
        {"ulysses", p->cp_scheme != SCHEME_ULYSSES || p->ulysses == p->cp,
         "--cp-scheme ring, megatron or balanced (with ulysses, all of --cp is Ulysses)"},
        {"eot", c->data.doc_mask, "--doc-mask"},
        {"rope-theta", rope, "a model with RoPE (gpt2 learns its positions)"},
        {"rope-scaling", rope, "a model with RoPE (gpt2 learns its positions)"},
        {"rope-scaling", m->rope_factor > 1 || !m->rope_scaling, "a --rope-factor above 1"},
        {"rope-factor", m->rope_scaling, "--rope-scaling linear, llama3 or yarn"},
        {"rope-length", m->rope_scaling >= ROPE_SCALING_LLAMA3, "--rope-scaling llama3 or yarn"},
        {"yarn-beta-fast", yarn, "--rope-scaling yarn"},
        {"yarn-beta-slow", yarn, "--rope-scaling yarn"},
        {"yarn-truncate", yarn, "--rope-scaling yarn"},
        {"yarn-attention-factor", yarn, "--rope-scaling yarn"},
        {"max-positions", !rope, "--arch gpt2 (RoPE has no table of positions)"},
        {"checkpoint-every", out->dir || !out->checkpoint_every, "-o DIR"},
        {"checkpoint-minutes", out->dir || !out->checkpoint_minutes, "-o DIR"},
        {"keep", out->dir, "-o DIR"},
        {"val-every", c->data.val || !out->val_every, "validation data (-j GLOB)"},
        {"val-batches", c->data.val, "validation data (-j GLOB)"},
        {"all-layouts", plan, "--plan RANKS"},
        {"gpu", plan, "--plan RANKS"},
        {"gpu-memory", plan, "--plan RANKS"},
        {"gpu-tflops", plan, "--plan RANKS"},
        {"link-gbs", plan, "--plan RANKS"},
        {"network-gbs", plan, "--plan RANKS"},
        {"gpus-per-node", plan, "--plan RANKS"},
        {"doc-length", plan && c->data.doc_mask, "--plan RANKS and --doc-mask"},
        {"plan", !c->is_test && !c->eval, "train_gpt_cp, without --eval"},
        {"reference", c->is_test, "test_gpt_cp"},
        {"dump-grads", c->optimizer.steps != 0 && !c->eval, "a step (-x 1 or more, and no --eval)"},
        {"eval", c->data.val || samples || !c->eval, "validation data (-j GLOB) or a prompt"},
        {"sample-length", samples, "-s N or a prompt"},
        {"temperature", samples, "-s N or a prompt"},
        {"stop-token", samples, "-s N or a prompt"},
    };
    if (options_given(c, "prompt") && options_given(c, "prompt-file")) {
        return text_format("give either --prompt or --prompt-file as the only prompt");
    }
    for (int i = 0; i < COUNT(rules); i++) {
        if (options_given(c, rules[i].flag) && !rules[i].applies) {
            return text_format("--%s has no effect here: it needs %s", rules[i].flag,
                               rules[i].needs);
        }
    }
    return NULL;
}

// The largest divisor of n that is at most `limit`.
static int64_t divisor_up_to(int64_t n, int64_t limit) {
    while (n % limit != 0) {
        limit--;
    }
    return limit;
}

Error model_config_resolve(ModelConfig* m, int64_t seq_len, int64_t trained_length) {
    m->has = ARCHITECTURES[m->arch];
    const bool heads_fill_width = m->head_size == UNSET;
    m->head_size = heads_fill_width ? m->channels / m->heads : m->head_size;
    if (m->kv_heads == UNSET) {
        m->kv_heads = m->heads;
    }
    if (m->hidden == UNSET) {  // a gated MLP has three matrices instead of two, so it is narrower
        m->hidden = m->has.gated_mlp ? round_up(8 * m->channels / 3, 32) : 4 * m->channels;
    }
    if (m->max_positions == UNSET) {
        m->max_positions = m->has.learned_positions ? seq_len : 0;
    }
    m->rope_factor = m->rope_scaling ? m->rope_factor : 1;
    if (m->rope_scaling < ROPE_SCALING_LLAMA3) {
        m->rope_length = 0;
    } else if (m->rope_length <= 0) {
        m->rope_length = trained_length ? trained_length : 8192;
    }

    if (m->rope_scaling == ROPE_SCALING_YARN &&
        (m->yarn_beta_fast < m->yarn_beta_slow || m->rope_theta == 1)) {
        return text_format("YaRN needs a --rope-theta above 1, and a --yarn-beta-fast that is at "
                           "least --yarn-beta-slow");
    }
    if (!heads_fill_width && (m->head_size % 8 != 0 || m->channels % 8 != 0)) {
        return text_format("--head-size %ld and --channels %ld must both be multiples of 8",
                           m->head_size, m->channels);
    }
    if (heads_fill_width &&
        (m->channels % m->heads != 0 || m->head_size % 8 != 0 || m->head_size > MAX_HEAD_SIZE)) {
        const int64_t head_size = clamp64(round_up(m->head_size, 8), 8, MAX_HEAD_SIZE);
        return text_format("%ld channels over %ld heads give a head size of %g, but it must be a "
                           "multiple of 8, up to %d; try --channels %ld --heads %ld",
                           m->channels, m->heads, (double)m->channels / (double)m->heads,
                           MAX_HEAD_SIZE, head_size * m->heads, m->heads);
    }
    if (m->heads % m->kv_heads != 0) {
        return text_format("%ld heads are not a multiple of %ld KV heads; try --kv-heads %ld",
                           m->heads, m->kv_heads, divisor_up_to(m->heads, m->kv_heads));
    }
    if (m->has.learned_positions && seq_len > m->max_positions) {
        return text_format("-t %ld is more than the %ld positions that this model learns; use -t "
                           "%ld, or a model with RoPE (--arch gpt or llama)",
                           seq_len, m->max_positions, m->max_positions);
    }
    return NULL;
}

// The matmul that gives the hidden states' gradient has only (tokens, channels) outputs, and needs
// about 8K tokens to fill an H100. The logits are at most 2 GiB on a GPU, or 64M values on a CPU.
int64_t default_loss_chunk(const ModelConfig* m, bool on_gpu) {
    const int64_t logits = on_gpu ? (2LL << 30) / (int64_t)sizeof(floatX) : 64 << 20;
    return clamp64(logits / m->vocab / 128 * 128, 128, on_gpu ? 8192 : 4096);
}

Error parallel_config_resolve(ParallelConfig* p, const ModelConfig* m, int64_t ranks) {
    if (p->cp_scheme == SCHEME_ULYSSES) {
        p->ulysses = p->cp;
    }

    if (ranks % (p->cp * p->tp) != 0) {
        const int64_t tp = divisor_up_to(ranks, p->tp);
        return text_format("--cp %ld x --tp %ld = %ld does not divide the %ld rank%s of this job; "
                           "use `mpirun -np %ld`, or --cp %ld --tp %ld",
                           p->cp, p->tp, p->cp * p->tp, ranks, ranks == 1 ? "" : "s",
                           round_up(ranks, p->cp * p->tp), divisor_up_to(ranks / tp, p->cp), tp);
    }
    if (m->kv_heads % p->tp != 0) {
        int64_t tp = p->tp;
        while (m->kv_heads % tp != 0 || p->tp % tp != 0) {
            tp--;
        }
        return text_format(
            "%ld heads with %ld KV heads do not divide by --tp %ld; try --tp %ld --cp %ld",
            m->heads, m->kv_heads, p->tp, tp, p->cp * p->tp / tp);
    }
    const int64_t heads = m->heads / p->tp;
    const int64_t ulysses = divisor_up_to(p->cp, min64(p->ulysses, heads));
    if (p->cp % p->ulysses != 0) {
        return text_format("--ulysses %ld is not a factor of --cp %ld; try --ulysses %ld",
                           p->ulysses, p->cp, ulysses);
    }
    if (heads < p->ulysses) {
        return text_format("Ulysses on %ld ranks needs a head for each rank, but there %s %ld%s; "
                           "try --cp %ld --cp-scheme ring --ulysses %ld",
                           p->ulysses, heads == 1 ? "is" : "are", heads,
                           p->tp > 1 ? " on each TP rank" : "", p->cp, ulysses);
    }
    return NULL;
}

Error data_config_resolve(DataConfig* d, const ModelConfig* m, const ParallelConfig* p,
                          int64_t ranks) {
    if (d->eot < 0 || d->eot >= m->vocab) {
        return text_format("--eot %ld is outside the vocabulary; it must be below %ld", d->eot,
                           m->vocab);
    }
    if (d->batch * round_up(d->seq_len, 2 * p->cp * p->tp) > MAX_TOKENS) {
        return text_format("-b %ld x -t %ld is over the limit of %d tokens in a micro-batch; lower "
                           "-b, and set the total batch size with -d",
                           d->batch, d->seq_len, MAX_TOKENS);
    }
    if (d->tokens_per_step == UNSET) {
        d->tokens_per_step = d->batch * d->seq_len * (ranks / (p->cp * p->tp));
    }
    if (d->tokens_per_step % d->seq_len != 0) {
        return text_format("-d %ld is not a multiple of -t %ld; try -d %ld", d->tokens_per_step,
                           d->seq_len, round_up(d->tokens_per_step, d->seq_len));
    }
    return NULL;
}
