// Validates the settings, and computes those that follow from the others. Each message gives the
// numbers, and a setting that would work.
#include "config.h"

// clang-format off
static const ModelFeatures ARCHITECTURES[] = {
    //              rms_norm  gated_mlp  learned_positions  qkv_bias  other_biases  qk_norm
    [ARCH_GPT] =   {false,    false,     false,             true,     true,         false},
    [ARCH_GPT2] =  {false,    false,     true,              true,     true,         false},
    [ARCH_LLAMA] = {true,     true,      false,             false,    false,        false},
    [ARCH_QWEN2] = {true,     true,      false,             true,     false,        false},
    [ARCH_QWEN3] = {true,     true,      false,             false,    false,        true},
};
// clang-format on

bool architecture_has_rope(int64_t arch) {
    return !ARCHITECTURES[arch].learned_positions;
}

static bool has_pattern(const ModelConfig* m) {
    return strcmp(m->layer_pattern, "auto") != 0;
}

// Without a window, a local layer sees everything.
LayerKind layer_kind(const ModelConfig* m, int64_t layer) {
    const char* pattern = has_pattern(m) ? m->layer_pattern : "S";
    const LayerKind kind = (LayerKind)pattern[layer % (int64_t)strlen(pattern)];
    return kind == LOCAL_LAYER && !m->window ? GLOBAL_LAYER : kind;
}

int64_t count_layers(const ModelConfig* m, LayerKind kind) {
    int64_t count = 0;
    for (int64_t layer = 0; layer < m->layers; layer++) {
        count += layer_kind(m, layer) == kind;
    }
    return count;
}

static Error check_pattern(const ModelConfig* m) {
    const char* pattern = m->layer_pattern;
    if (!has_pattern(m)) {
        return NULL;
    }
    if (pattern[strspn(pattern, "SLN")]) {
        return text_format("--layer-pattern takes the letters S (sliding window), L (global) and N "
                           "(global without positions), such as SSSL, not '%s'",
                           pattern);
    }
    if ((int64_t)strlen(pattern) > m->layers) {
        return text_format("--layer-pattern %s has more letters than the model's %ld layers; "
                           "shorten it, or use --layers %zu",
                           pattern, m->layers, strlen(pattern));
    }
    if (!architecture_has_rope(m->arch) && strchr(pattern, GLOBAL_WITHOUT_ROPE)) {
        return text_format(
            "--layer-pattern %s has a layer without positions, but gpt2 adds them to "
            "the input of all layers; use L for N, or another --arch",
            pattern);
    }
    return NULL;
}

const CpScheme* parallel_scheme(const ParallelConfig* p) {
    if (p->cp == p->ulysses) {
        return &local_attention;
    }
    const CpScheme* named = named_scheme(p);
    return named->p2p_form && p->cp_comm == CP_COMM_P2P ? named->p2p_form : named;
}

// A scheme that chooses its own layout starts from contiguous shards.
LayoutKind parallel_layout_kind(const ParallelConfig* p) {
    return named_scheme(p)->layouts == OWN_LAYOUT ? LAYOUT_CONTIGUOUS : (LayoutKind)p->cp_layout;
}

// A local layer may leave out steps of the ring, and then sends past its neighbours.
Mesh parallel_mesh(const ParallelConfig* p, const ModelConfig* m, int rank, int ranks) {
    const int uses = parallel_scheme(p)->uses | (m->window ? USE_ALL_TO_ALL : 0);
    const MeshShape shape = {p->tp, p->ulysses, p->cp / p->ulysses, uses};
    return mesh_make(rank, ranks, shape);
}

// Which of the other flags apply to a scheme.
static bool takes_cp_comm(const CpScheme* scheme) {
    return scheme->p2p_form;
}

static bool takes_cp_layout(const CpScheme* scheme) {
    return scheme->layouts == ANY_LAYOUT;
}

static bool takes_ulysses(const CpScheme* scheme) {
    return scheme->layouts != NO_RING;
}

static Error needs_scheme(const char* flag, bool (*takes_flag)(const CpScheme*)) {
    char* error;
    size_t length;
    FILE* out = open_memstream(&error, &length);
    fprintf(out, "--%s has no effect here: it needs --cp-scheme", flag);
    const char* separator = " ";
    for (int i = 0; CP_SCHEMES[i]; i++) {
        if (takes_flag(CP_SCHEMES[i])) {
            fprintf(out, "%s%s", separator, CP_SCHEMES[i]->name);
            separator = " or ";
        }
    }
    fclose(out);
    return error;
}

// A flag that only repeats what the scheme does anyway is accepted.
static Error check_unused_by_scheme(const Config* c) {
    const ParallelConfig* p = &c->parallel;
    const CpScheme* scheme = named_scheme(p);
    const bool is_its_layout = scheme->layouts == ZIGZAG_LAYOUT && p->cp_layout == LAYOUT_ZIGZAG;
    if (options_given(c, "cp-comm") && !takes_cp_comm(scheme)) {
        return needs_scheme("cp-comm", takes_cp_comm);
    }
    if (options_given(c, "cp-layout") && !takes_cp_layout(scheme) && !is_its_layout) {
        return needs_scheme("cp-layout", takes_cp_layout);
    }
    if (options_given(c, "ulysses") && !takes_ulysses(scheme) && p->ulysses != p->cp) {
        return needs_scheme("ulysses", takes_ulysses);
    }
    return NULL;
}

Error config_check_unused(const Config* c) {
    const ModelConfig* m = &c->model;
    const ParallelConfig* p = &c->parallel;
    const OutputConfig* out = &c->output;
    const bool rope = architecture_has_rope(m->arch);
    const bool yarn = m->rope_scaling == ROPE_SCALING_YARN;
    const bool samples = wants_samples(&c->sample);
    const bool plan = c->plan.ranks;
    const bool decays = c->optimizer.schedule != SCHEDULE_CONSTANT;
    const bool saves = !out->never_saves;
    const char* saving = "a run that saves, which -o none, --eval and test_gpt_cp do not";
    const struct {
        const char* flag;
        bool applies;
        const char* needs;
    } rules[] = {
        {"sp", p->tp > 1 || !p->sp || plan, "--tp 2 or more"},
        {"recompute", p->offload == OFFLOAD_NONE || p->recompute == 2,
         "--offload none, because offloading implies -r 2"},
        {"zero", p->offload != OFFLOAD_ALL || p->zero == ZERO_3,
         "--offload none or activations, because --offload all implies -z 3"},
        {"eot", c->data.doc_mask, "--doc-mask"},
        {"rope-theta", rope, "a model with RoPE (gpt2 learns its positions)"},
        {"rope-scaling", rope, "a model with RoPE (gpt2 learns its positions)"},
        {"rope-scaling", m->rope_factor > 1 || !m->rope_scaling,
         "a --rope-factor above 1, or a -t beyond the length of -e FILE"},
        {"rope-factor", m->rope_scaling, "--rope-scaling linear, llama3 or yarn"},
        {"rope-length", m->rope_scaling >= ROPE_SCALING_LLAMA3, "--rope-scaling llama3 or yarn"},
        {"yarn-beta-fast", yarn, "--rope-scaling yarn"},
        {"yarn-beta-slow", yarn, "--rope-scaling yarn"},
        {"yarn-truncate", yarn, "--rope-scaling yarn"},
        {"yarn-attention-factor", yarn, "--rope-scaling yarn"},
        {"window", !m->window || count_layers(m, LOCAL_LAYER), "an S in --layer-pattern"},
        {"max-positions", !rope, "--arch gpt2 (RoPE has no table of positions)"},
        {"final-lr-frac", decays || c->optimizer.final_lr_frac == 1, "-k cosine, linear or wsd"},
        {"checkpoint-every", saves || !out->checkpoint_every, saving},
        {"checkpoint-minutes", saves || !out->checkpoint_minutes, saving},
        {"keep", saves, saving},
        {"val-every", c->data.val || !out->val_every, "validation data (-j GLOB)"},
        {"val-batches", c->data.val, "validation data (-j GLOB)"},
        {"all-layouts", plan, "--plan RANKS"},
        {"gpu", plan, "--plan RANKS"},
        {"gpu-tflops", plan, "--plan RANKS"},
        {"link-gbs", plan, "--plan RANKS"},
        {"network-gbs", plan, "--plan RANKS"},
        {"gpus-per-node", plan, "--plan RANKS"},
        {"doc-length", plan && c->data.doc_mask, "--plan RANKS and --doc-mask"},
        {"plan", !c->is_test, "train_gpt_cp"},
        {"reference", c->is_test, "test_gpt_cp"},
        {"dump-grads", c->optimizer.steps != 0 && !c->eval, "a step (-x 1 or more, and no --eval)"},
        {"eval", c->data.val || samples || !c->eval || plan,
         "validation data (-j GLOB) or a prompt"},
        {"sample-length", samples, "-s N or a prompt"},
        {"temperature", samples, "-s N or a prompt"},
        {"stop-token", samples, "-s N or a prompt"},
    };
    if (options_given(c, "prompt") && options_given(c, "prompt-file")) {
        return text_format("give either --prompt or --prompt-file as the only prompt");
    }
    Error error = check_pattern(m);
    if (error) {
        return error;
    }
    if (options_given(c, "layer-pattern") && strchr(m->layer_pattern, LOCAL_LAYER) && !m->window &&
        !options_given(c, "window")) {
        return text_format("the S in --layer-pattern %s needs a --window, such as 1K",
                           m->layer_pattern);
    }
    for (int i = 0; i < COUNT(rules); i++) {
        if (options_given(c, rules[i].flag) && !rules[i].applies) {
            return text_format("--%s has no effect here: it needs %s", rules[i].flag,
                               rules[i].needs);
        }
    }
    return check_unused_by_scheme(c);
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
    if (heads_fill_width) {
        m->head_size = m->channels / m->heads;
    }
    if (m->kv_heads == UNSET) {
        m->kv_heads = m->heads;
    }
    if (m->hidden == UNSET) {  // a gated MLP has three matrices instead of two, so it is narrower
        m->hidden = m->has.gated_mlp ? round_up(8 * m->channels / 3, 32) : 4 * m->channels;
    }
    if (m->max_positions == UNSET) {
        m->max_positions = m->has.learned_positions ? seq_len : 0;
    }
    if (m->rope_scaling == ROPE_SCALING_NONE) {
        m->rope_factor = 1;
    }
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

Error parallel_config_resolve(ParallelConfig* p, const ModelConfig* m, int64_t ranks) {
    if (named_scheme(p)->layouts == NO_RING) {
        p->ulysses = p->cp;
    }
    if (p->offload != OFFLOAD_NONE) {
        p->recompute = 2;
    }
    if (p->offload == OFFLOAD_ALL) {
        p->zero = ZERO_3;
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
                           "try --cp %ld --cp-scheme %s --ulysses %ld",
                           p->ulysses, heads == 1 ? "is" : "are", heads,
                           p->tp > 1 ? " on each TP rank" : "", p->cp, CP_SCHEMES[0]->name,
                           ulysses);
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
