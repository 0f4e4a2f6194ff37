// The defaults that depend on the model, the data or the length of the run. A flag that is given
// always wins, and a run that resumes has all these settings from its checkpoint.
#include "run.h"

// ---------------------------------------------------------------------------------------------
// The data

// A run that masked its documents by another token than its tokenizer's passes that token on.
static int64_t default_eot(const Run* run) {
    const json_t* source = run->source.metadata;
    const char* doc_mask = metadata_get(source, "doc-mask");
    const char* eot = metadata_get(source, "eot");
    const char* tokenizer_eot = metadata_get(source, "tokenizer_eot");
    if (doc_mask && strcmp(doc_mask, "1") == 0 && eot &&
        (!tokenizer_eot || strcmp(eot, tokenizer_eot) != 0)) {
        return checkpoint_count(&run->source, "eot");
    }
    const int64_t vocab = run->config.model.vocab;
    const bool is_gpt2 = vocab == 50257 || vocab == 50304;
    return tokenizer_number(&run->tokenizer, "tokenizer_eot", is_gpt2 ? 50256 : 0);
}

// The length of packed shards, or else that of the weights. A sample takes what it needs, within
// the model's length, and a short text is one sequence.
static int64_t default_seq_len(const Run* run, int64_t prompt_file_tokens) {
    const Config* c = &run->config;
    const TokenStream* train = &run->train.stream;
    const TokenStream* val = &run->val.stream;
    if ((c->eval ? val : train)->packed_length > 0) {
        return max64(train->packed_length, val->packed_length);
    }
    const int64_t length = c->data.seq_len == UNSET ? 1024 : c->data.seq_len;
    if (c->plan.ranks) {
        return length;
    }
    if (c->eval && !val->files) {
        const int64_t tokens = prompt_length(&c->sample, prompt_file_tokens) + c->sample.length;
        return min64(tokens, max64(length, run->trained_length));
    }
    return train->count > 1 ? min64(length, train->count - 1) : length;
}

void defaults_for_data(Run* run, int64_t prompt_file_tokens) {
    Config* c = &run->config;
    if (!run->source.path && !options_given(c, "vocab")) {
        const int64_t needed = tokenizer_number(&run->tokenizer, "tokenizer_size", 0);
        c->model.vocab = max64(c->model.vocab, needed);
    }
    if (c->data.eot == UNSET) {
        c->data.eot = default_eot(run);
    }
    if (run->resumes) {
        return;
    }
    const bool is_masked = run->train.stream.masked || run->val.stream.masked;
    if (is_masked && !options_given(c, "doc-mask")) {
        c->data.doc_mask = 1;
    }
    if (!options_given(c, "seq-len")) {
        c->data.seq_len = default_seq_len(run, prompt_file_tokens);
    }
}

// ---------------------------------------------------------------------------------------------
// The model

// How many times further back a layer with RoPE can see than when the weights were trained.
static double context_ratio(const Run* run) {
    const Config* c = &run->config;
    const int64_t trained = run->trained_length ? run->trained_length : c->model.rope_length;
    int64_t reach = c->data.seq_len;
    if (count_layers(&c->model, GLOBAL_LAYER) == 0) {
        reach = min64(reach, c->model.window);
    }
    return trained > 0 ? fmax(1, (double)reach / (double)trained) : 1;
}

// Training beyond the weights' length scales RoPE by that ratio, with YaRN unless the weights or
// the command have another way. Any new --rope-theta is such a way.
static void extend_rope(Run* run) {
    Config* c = &run->config;
    ModelConfig* m = &c->model;
    const double ratio = context_ratio(run);
    const bool scaling_is_given = options_given(c, "rope-scaling");
    const bool extends = !c->eval && run->source.path && !options_given(c, "rope-theta");
    if (ratio == 1 || run->resumes || !architecture_has_rope(m->arch) ||
        !(extends || scaling_is_given)) {
        return;
    }
    if (m->rope_scaling == ROPE_SCALING_NONE && !scaling_is_given) {
        m->rope_scaling = ROPE_SCALING_YARN;
    }
    if (!options_given(c, "rope-factor")) {
        m->rope_factor = fmin(m->rope_factor * ratio, MAX_ROPE_FACTOR);
    }
}

void defaults_for_model(Run* run) {
    Config* c = &run->config;
    if (options_is_default(c, "rope-factor")) {
        c->model.rope_factor = 1;
    }
    extend_rope(run);
    c->x_bytes = machine_x_bytes(&c->plan);
    if (c->parallel.loss_chunk == UNSET) {
        c->parallel.loss_chunk = plan_default_loss_chunk(c);
    }
}

// ---------------------------------------------------------------------------------------------
// Training. docs/training.md says where the optimizer's defaults come from.

static double with_two_digits(double value) {
    char text[16];
    snprintf(text, sizeof text, "%.2g", value);
    return strtod(text, NULL);
}

static void choose_optimizer(Config* c, bool fine_tunes) {
    OptimizerConfig* o = &c->optimizer;
    if (options_is_default(c, "lr")) {
        o->lr = with_two_digits(0.5 / (double)c->model.channels / (fine_tunes ? 30 : 1));
    }
    if (options_is_default(c, "warmup")) {
        o->warmup = clamp64(o->steps / 5, 0, 1000);
    }
    if (options_is_default(c, "weight-decay")) {
        o->weight_decay = fine_tunes ? 0 : 0.1;
    }
}

// A batch of validation has no backward pass, and takes a third of the time of a step. So one for
// every seven steps is under 5% of the run.
static void choose_validation(Config* c, int64_t val_sequences) {
    enum { STEPS_PER_BATCH = 7, MOST_BATCHES = 20 };
    OutputConfig* out = &c->output;
    const int64_t steps = c->data.val ? max64(c->optimizer.steps, 0) : 0;
    if (out->val_batches == UNSET && c->eval) {
        out->val_batches = 0;
    } else if (out->val_batches == UNSET) {
        const int64_t interval = out->val_every > 0 ? min64(out->val_every, steps) : steps;
        out->val_batches = clamp64(interval / STEPS_PER_BATCH, 1, MOST_BATCHES);
        if (steps == 0) {  // there is no training to take time from
            out->val_batches = MOST_BATCHES;
        }
    }
    if (out->val_every == UNSET) {
        int64_t batches = ceil_div(val_sequences, sequences_per_step(&c->data));
        if (out->val_batches > 0 && (batches == 0 || batches > out->val_batches)) {
            batches = out->val_batches;
        }
        // The intervals are equal, so that the validation at the end is one of them.
        const int64_t validations = max64(1, steps / (STEPS_PER_BATCH * max64(batches, 1)));
        out->val_every = max64(ceil_div(steps, validations), STEPS_PER_BATCH * batches);
    }
}

void defaults_for_training(Run* run) {
    choose_optimizer(&run->config, run->source.path != NULL);
    choose_validation(&run->config, run->val.sequences);
}
