// Each refusal here gives the numbers, and a setting that would work.
#include "settings.h"

#include <unistd.h>

#include "checkpoint.h"
#include "llmc/cp.h"
#include "llmc/io/rundir.h"
#include "llmc/system/job.h"

#define N "%" PRId64

static const struct {
    const char *name, *layers, *channels, *heads, *vocab;
} PRESETS[] = {
    {"tiny", "2", "128", "2", "256"},     {"d6", "6", "384", "6", "50257"},
    {"d12", "12", "768", "12", "50257"},  {"d24", "24", "1024", "16", "50257"},
    {"d36", "36", "1280", "20", "50257"}, {"d48", "48", "1600", "25", "50257"},
};

// The largest divisor of n that is at most `limit`.
static int64_t divisor_up_to(int64_t n, int64_t limit) {
    while (n % limit != 0) {
        limit--;
    }
    return limit;
}

// Returns whether the run resumes.
static bool apply_source(Options* o, Safetensors* source) {
    if (o->resume && !o->out) {
        fail("--resume needs -o DIR, the folder of the run to continue");
    }
    rundir_lock(o->out, false);
    const int64_t step = rundir_newest_before(o->out, INT64_MAX);
    if (o->eval && (step >= 0 || o->resume)) {
        fail("--eval takes its model from -e FILE, and neither --resume nor a run's folder as -o");
    }
    if (step >= 0 && !o->resume) {
        fail("%s holds another run, at step " N
             "; add --resume to continue it, or choose another -o",
             o->out, step);
    }
    char* newest = o->resume ? checkpoint_find(o->out) : NULL;
    if (newest) {
        checkpoint_open(source, newest, CONTENT_CHECKPOINT);
        options_inherit(o, source, true);
        free(newest);
        return true;
    }
    if (o->resume) {
        say("note: %s holds no checkpoint, so the run starts from the beginning", o->out);
    }
    for (int i = 0; i < COUNT(PRESETS); i++) {
        if (strcmp(o->model, PRESETS[i].name) == 0) {
            options_default(o, "layers", PRESETS[i].layers);
            options_default(o, "channels", PRESETS[i].channels);
            options_default(o, "heads", PRESETS[i].heads);
            options_default(o, "vocab", PRESETS[i].vocab);
            return false;
        }
    }
    if (access(o->model, F_OK) != 0) {
        fail("-e %s is neither a file nor a preset (tiny, d6, d12, d24, d36, d48)", o->model);
    }
    checkpoint_open(source, o->model, CONTENT_WEIGHTS);
    options_inherit(o, source, false);
    if (options_given(o, "init")) {
        fail("--init cannot apply: the weights come from %s", o->model);
    }
    return false;
}

static void refuse_unused_flags(const Options* o) {
    const bool ring = o->cp_scheme == SCHEME_RING;
    const bool megatron = o->cp_scheme == SCHEME_MEGATRON;
    const bool samples = settings_has_samples(o);
    const struct {
        const char* flag;
        bool applies;
        const char* needs;
    } rules[] = {
        {"sp", o->tp > 1 || !o->sp || o->plan, "--tp 2 or more"},
        {"cp-comm", megatron, "--cp-scheme megatron"},
        {"cp-layout", ring || (megatron && o->cp_layout == LAYOUT_ZIGZAG),
         "--cp-scheme ring (megatron is always zigzag, and ulysses splits by head)"},
        {"ulysses", ring || megatron || o->ulysses == o->cp,
         "--cp-scheme ring or megatron (with ulysses, all of --cp is Ulysses)"},
        {"eot", o->doc_mask, "--doc-mask"},
        {"rope-theta", o->arch != ARCH_GPT2, "--arch gpt or llama (gpt2 learns its positions)"},
        {"rope-scaling", o->arch != ARCH_GPT2, "--arch gpt or llama (gpt2 learns its positions)"},
        {"rope-scaling", o->rope_factor > 1 || !o->rope_scaling, "a --rope-factor above 1"},
        {"rope-factor", o->rope_scaling, "--rope-scaling linear or llama3"},
        {"rope-length", o->rope_scaling == SCALING_LLAMA3, "--rope-scaling llama3"},
        {"max-positions", o->arch == ARCH_GPT2, "--arch gpt2 (RoPE has no table)"},
        {"checkpoint-every", o->out || !o->checkpoint_every, "-o DIR"},
        {"checkpoint-minutes", o->out || !o->checkpoint_minutes, "-o DIR"},
        {"keep", o->out, "-o DIR"},
        {"val-every", o->val || !o->val_every, "validation data, -j GLOB"},
        {"val-batches", o->val, "validation data, -j GLOB"},
        {"gpu", o->plan, "--plan RANKS"},
        {"gpu-memory", o->plan, "--plan RANKS"},
        {"gpu-tflops", o->plan, "--plan RANKS"},
        {"link-gbs", o->plan, "--plan RANKS"},
        {"network-gbs", o->plan, "--plan RANKS"},
        {"gpus-per-node", o->plan, "--plan RANKS"},
        {"doc-length", o->plan && o->doc_mask, "--plan RANKS and --doc-mask"},
        {"plan", !o->is_test && !o->eval, "train_gpt_cp, without --eval"},
        {"reference", o->is_test, "test_gpt_cp"},
        {"dump-grads", o->steps != 0 && !o->eval, "a step, -x 1 or more and no --eval"},
        {"eval", o->val || samples || !o->eval, "validation data, -j GLOB, or a prompt"},
        {"prompt", !options_given(o, "prompt-file"), "to be the only prompt"},
        {"sample-length", samples, "-s N or a prompt"},
        {"temperature", samples, "-s N or a prompt"},
    };
    for (int i = 0; i < COUNT(rules); i++) {
        if (options_given(o, rules[i].flag) && !rules[i].applies) {
            fail("--%s cannot apply: it needs %s", rules[i].flag, rules[i].needs);
        }
    }
}

// The model and all the data must be for one tokenizer, which gives a new model its vocabulary.
static void open_data(Options* o, Inputs* in) {
    if (options_given(o, "prompt")) {
        o->prompt_file = NULL;
    } else if (o->prompt_file) {
        o->prompt = NULL;
    }
    if (!o->plan) {
        in->train = tokens_open(o->eval ? NULL : o->train);
        in->val = tokens_open(o->val);
        in->prompt = tokens_open(o->prompt_file);
    }
    Tokenizer* tokenizer = &in->tokenizer;
    TokenStream* const streams[] = {&in->prompt, &in->val, &in->train};
    tokenizer_note(tokenizer, &in->model.metadata, in->model.path);
    for (int i = 0; i < COUNT(streams); i++) {
        tokenizer_note_stream(tokenizer, streams[i]);
    }
    if (!in->model.file && !options_given(o, "vocab")) {
        o->vocab = max64(o->vocab, tokenizer_number(tokenizer, "tokenizer_size", 0));
    }
    for (int i = 0; i < COUNT(streams); i++) {
        streams[i]->vocab = o->vocab;
    }
    if (!options_given(o, "eot") && !in->resumes) {
        const bool gpt2 = o->vocab == 50257 || o->vocab == 50304;
        o->eot = tokenizer_number(tokenizer, "tokenizer_eot", gpt2 ? 50256 : 0);
    }
    if (!o->plan && (o->tokenizer || settings_has_samples(o))) {
        tokenizer_load(tokenizer, o->tokenizer, o->vocab);
    }
    if (o->prompt && (!tokenizer_is_bytes(tokenizer, o->vocab) || o->vocab < 256)) {
        fail("--prompt is for a model of all 256 bytes; for this one, make a shard of the prompt "
             "with data/prepare.py, and give it as --prompt-file");
    }
    if (in->prompt.count > 1 << 24) {
        fail("--prompt-file %s has " N " tokens, and 16M is the limit", o->prompt_file,
             in->prompt.count);
    }
}

static void resolve_rope(Options* o, int64_t trained_length) {
    o->rope_factor = o->rope_scaling ? o->rope_factor : 1;
    if (o->rope_scaling != SCALING_LLAMA3) {
        o->rope_length = 0;
    } else if (o->rope_length <= 0) {
        o->rope_length = trained_length ? trained_length : 8192;
    }
}

static void resolve_model(Options* o) {
    int64_t head_size = o->channels / o->heads;
    if (o->channels % o->heads != 0 || head_size % 8 != 0 || head_size > MAX_HEAD_SIZE) {
        fail(N " channels over " N " heads make a head size of %g, but it must be a multiple of 8, "
               "up to %d; try --channels " N " --heads " N,
             o->channels, o->heads, (double)o->channels / (double)o->heads, MAX_HEAD_SIZE,
             clamp64(round_up(head_size, 8), 8, MAX_HEAD_SIZE) * o->heads, o->heads);
    }
    if (o->kv_heads == UNSET) {
        o->kv_heads = o->heads;
    }
    if (o->heads % o->kv_heads != 0) {
        fail(N " heads do not divide into " N " KV heads; try --kv-heads " N, o->heads, o->kv_heads,
             divisor_up_to(o->heads, o->kv_heads));
    }
    if (o->hidden == UNSET) {  // SwiGLU has three matrices for GELU's two
        o->hidden = o->arch == ARCH_LLAMA ? round_up(8 * o->channels / 3, 32) : 4 * o->channels;
    }
    if (o->max_positions == UNSET) {
        o->max_positions = o->arch == ARCH_GPT2 ? o->seq_len : 0;
    }
    if (o->arch == ARCH_GPT2 && o->seq_len > o->max_positions) {
        fail("-t " N " is past the " N " positions that this gpt2 model learns; use -t " N
             ", or a model with RoPE (--arch gpt or llama)",
             o->seq_len, o->max_positions, o->max_positions);
    }
    if (o->eot < 0 || o->eot >= o->vocab) {
        fail("--eot " N " is outside the vocabulary; it must be below " N, o->eot, o->vocab);
    }
}

static void resolve_mesh(Options* o, int64_t ranks) {
    if (ranks % (o->cp * o->tp) != 0) {
        int64_t tp = divisor_up_to(ranks, o->tp);
        fail("--cp " N " x --tp " N " = " N " does not divide the " N
             " rank%s of this job; use `mpirun -np " N "`, or --cp " N " --tp " N,
             o->cp, o->tp, o->cp * o->tp, ranks, ranks == 1 ? "" : "s",
             round_up(ranks, o->cp * o->tp), divisor_up_to(ranks / tp, o->cp), tp);
    }
    if (o->kv_heads % o->tp != 0) {
        int64_t tp = o->tp;
        while (o->kv_heads % tp != 0 || o->tp % tp != 0) {
            tp--;
        }
        fail(N " heads with " N " KV heads do not divide by --tp " N "; try --tp " N " --cp " N,
             o->heads, o->kv_heads, o->tp, tp, o->cp * o->tp / tp);
    }
    if (o->cp_scheme == SCHEME_ULYSSES) {
        o->ulysses = o->cp;
    }
    int64_t heads = o->heads / o->tp;
    int64_t works = divisor_up_to(o->cp, min64(o->ulysses, heads));
    if (o->cp % o->ulysses != 0) {
        fail("--ulysses " N " is not a factor of --cp " N "; try --ulysses " N, o->ulysses, o->cp,
             works);
    }
    if (heads < o->ulysses) {
        fail("Ulysses on " N " ranks needs a head for each, but there %s " N "%s; try --cp " N
             " --cp-scheme ring --ulysses " N,
             o->ulysses, heads == 1 ? "is" : "are", heads, o->tp > 1 ? " on each TP rank" : "",
             o->cp, works);
    }
}

static void resolve_batch(Options* o, int64_t ranks) {
    if (o->batch * round_up(o->seq_len, 2 * o->cp * o->tp) > MAX_TOKENS) {
        fail("-b " N " x -t " N " is over the %d tokens that a micro-batch can hold; lower -b, "
             "and reach the batch size with -d",
             o->batch, o->seq_len, MAX_TOKENS);
    }
    if (o->tokens_per_step == UNSET) {
        o->tokens_per_step = o->batch * o->seq_len * (ranks / (o->cp * o->tp));
    }
    if (o->tokens_per_step % o->seq_len != 0) {
        fail("-d " N " is not a multiple of -t " N "; try -d " N, o->tokens_per_step, o->seq_len,
             round_up(o->tokens_per_step, o->seq_len));
    }
    if (o->val_batches == UNSET) {
        o->val_batches = o->eval ? 0 : 20;
    }
    if (o->loss_chunk == UNSET) {
        o->loss_chunk = clamp64((64 << 20) / o->vocab / 128 * 128, 128, 4096);
    }
}

void settings_resolve(Options* o, Inputs* in, int ranks) {
    o->eval |= !o->train && !o->resume && (o->prompt || o->prompt_file);
    in->resumes = apply_source(o, &in->model);
    if (metadata_get(&in->model.metadata, "trained_length")) {
        in->trained_length = checkpoint_count(&in->model, "trained_length");
    }
    refuse_unused_flags(o);
    if (!o->train && !o->is_test && !o->eval && !o->plan) {
        fail("no training data; give -i FILE, or see --help");
    }
    if (o->eval && o->train) {
        say("note: --eval trains nothing, so -i and the optimizer's flags play no part");
    }
    open_data(o, in);
    resolve_rope(o, in->trained_length);
    resolve_model(o);
    if (!o->plan) {
        settings_resolve_layout(o, ranks);
        return;
    }
    // Every layout must do the same step, so it cannot depend on DP.
    resolve_batch(o, o->cp * o->tp);
}

void settings_resolve_layout(Options* o, int ranks) {
    resolve_mesh(o, ranks);
    resolve_batch(o, ranks);
}

void inputs_close(Inputs* in) {
    safetensors_close(&in->model);
    tokens_close(&in->train);
    tokens_close(&in->val);
    tokens_close(&in->prompt);
    tokenizer_free(&in->tokenizer);
}

bool settings_has_samples(const Options* o) {
    return o->sample_every || o->prompt || o->prompt_file;
}
