// The table of flags, and how each kind of value is read from text and written as text.
#include "flags.h"

#include <ctype.h>
#include <stddef.h>

#define AT(field) offsetof(Config, field)

// clang-format off
const Flag FLAGS[] = {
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
    {"layer-pattern", 0, TEXT, AT(model.layer_pattern), CONTEXT, "WORD", 0, 0, "auto",
        "layers in turn: S has the window, L is global, N is also without RoPE"},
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
    {"cp-scheme", 0, CHOICE, AT(parallel.cp_scheme), PLANNED, NULL, 0, 0, "ring",
        "how those ranks compute attention"},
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
    {"zero", 'z', CHOICE, AT(parallel.zero), PLANNED, "0|1|3", 0, 0, "0",
        "over DP x CP, 1 shards the optimizer; 3 also weights and gradients"},
    {"recompute", 'r', CHOICE, AT(parallel.recompute), PLANNED, "0|1|2", 0, 0, "0",
        "1 recomputes norms and activations; 2 all but attention"},
    {"offload", 0, CHOICE, AT(parallel.offload), PLANNED, "none|activations|all", 0, 0, "none",
        "keep on the host what -r 2 saves; all adds what -z 3 shards"},
    {"loss-chunk", 0, TOKENS, AT(parallel.loss_chunk), PLANNED, "N", 1, MAX_TOKENS,
        "(GPU 8K, CPU 4K; fewer for a large vocabulary)",
        "compute logits for this many tokens at a time"},
    {"gpu-memory", 0, REAL, AT(plan.gpu_memory), PLANNED, "GIB", 0, 1e6,
        "(the device's, or that of --gpu)", "the memory that a rank may use, in GiB"},
    {"host-memory", 0, REAL, AT(plan.host_memory), PLANNED, "GIB", 0, 1e6,
        "(the machine's; no limit in a plan for GPUs)",
        "the host memory that a node's ranks may use, in GiB"},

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
// clang-format on

const Flag* const FLAGS_END = FLAGS + COUNT(FLAGS);

const Flag* flag_find(const char* name, size_t length) {
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        if (f->name && strlen(f->name) == length && strncmp(f->name, name, length) == 0) {
            return f;
        }
    }
    return NULL;
}

const Flag* flag_named(const char* name) {
    const Flag* f = flag_find(name, strlen(name));
    assert(f);
    return f;
}

const char* flag_argument(const Flag* f) {
    static char* scheme_names;
    if (f->argument) {
        return f->argument;
    }
    if (!scheme_names) {
        size_t length;
        FILE* out = open_memstream(&scheme_names, &length);
        for (int i = 0; CP_SCHEMES[i]; i++) {
            fprintf(out, "%s%s", i > 0 ? "|" : "", CP_SCHEMES[i]->name);
        }
        fclose(out);
    }
    return scheme_names;
}

bool flag_has_fixed_default(const Flag* f) {
    return f->name && f->default_value[0] != '(';
}

bool flag_is_given(const Config* config, const Flag* f) {
    return config->origins[f - FLAGS] == ORIGIN_GIVEN;
}

bool options_given(const Config* config, const char* name) {
    return flag_is_given(config, flag_named(name));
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
        if (*choices == '|') {
            choices++;
        }
    }
    ShortText word;
    snprintf(word.text, sizeof word.text, "%.*s", (int)strcspn(choices, "|"), choices);
    return word;
}

static Error parse_choice(int64_t* index, const Flag* f, const char* text) {
    const char* choices = flag_argument(f);
    for (int64_t i = 0; choice_word(choices, i).text[0]; i++) {
        if (strcmp(choice_word(choices, i).text, text) == 0) {
            *index = i;
            return NULL;
        }
    }
    return text_format("--%s takes %s, not '%s'", f->name, choices, text);
}

static const char* example_of(Kind kind) {
    if (kind == REAL) {
        return "a number such as 0.001 or 3e-4";
    }
    return kind == TOKENS ? "a count such as 4096, 128K or 1M" : "a whole number";
}

static Error parse_number(void* field, const Flag* f, const char* text) {
    char* end;
    double value = f->kind == REAL ? strtod(text, &end) : (double)strtoll(text, &end, 10);
    const bool parsed = end != text;
    if (parsed && f->kind == TOKENS && *end && strchr("kKmM", *end)) {
        value *= toupper(*end) == 'K' ? 1 << 10 : 1 << 20;
        end++;
    }
    if (!parsed || *end || !isfinite(value)) {
        return text_format("--%s takes %s, not '%s'", f->name, example_of(f->kind), text);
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

bool flag_is_string(const Flag* f) {
    return f->kind == TEXT || f->kind == PATHS;
}

Error flag_set(Config* config, const Flag* f, const char* text) {
    void* field = (char*)config + f->offset;
    if (!flag_is_string(f)) {
        return f->kind == CHOICE ? parse_choice(field, f, text) : parse_number(field, f, text);
    }
    *(const char**)field = text_format("%s", text);
    return *text ? NULL : text_format("--%s needs a %s, not an empty string", f->name, f->argument);
}

ShortText flag_text(const Config* config, const Flag* f) {
    const void* field = (const char*)config + f->offset;
    if (f->kind == CHOICE) {
        return choice_word(flag_argument(f), *(const int64_t*)field);
    }
    return text_exact(f->kind == REAL ? *(const double*)field : (double)*(const int64_t*)field);
}

char* flag_value(const Config* config, const Flag* f) {
    if (!flag_is_string(f)) {
        return text_format("%s", flag_text(config, f).text);
    }
    const char* string = *(const char* const*)((const char*)config + f->offset);
    return string ? text_format("%s", string) : NULL;
}

ShortText options_text(const Config* config, const char* name) {
    return flag_text(config, flag_named(name));
}

Error flag_inherit(Config* config, const Flag* f, const char* text) {
    if (flag_is_given(config, f)) {
        return NULL;
    }
    config->origins[f - FLAGS] = ORIGIN_INHERITED;
    return flag_set(config, f, text);
}

bool options_read(Config* config, const char* name, const char* value) {
    Error error = flag_set(config, flag_named(name), value);
    const bool is_valid = !error;
    free(error);
    return is_valid;
}

Error options_set(Config* config, const char* name, const char* value) {
    return flag_inherit(config, flag_named(name), value);
}
