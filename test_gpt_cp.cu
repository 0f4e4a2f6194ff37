// The gradient check: runs the trainer's own step in any layout, and compares it with a reference.
//
// The reference is the float64 GPT in dev/float64/, or what another run dumped: the trainer's,
// or PyTorch's by dev/reference.py.
// The measure is each tensor's relative L2 error, |ours - reference| / |reference|.
// docs/checking-gradients.md says why the rules below are what they are.
#define TESTING
#include "train_gpt_cp.cu"  // NOLINT(bugprone-suspicious-include)

#ifdef __cplusplus
extern "C" {
#endif
#include "dev/float64/gpt64.h"
#include "llmc/run/checkpoint.h"
#ifdef __cplusplus
}
#endif

// Some gradients are truly zero, such as Q's and K's under a window of 1. A tensor's "share" is the
// norm that it would have if its elements were as large as the whole gradient's. A reference below
// ZERO of its share is only rounding noise, and the error is then relative to FLOOR of the share.
#define ZERO 1e-5
#define FLOOR 1e-1

typedef struct {
    double gradient;  // for each tensor and for the norm, in the first step
    double loss;
    double later_norm, update;  // AdamW magnifies the noise in gradients near zero
} Tolerances;

static Tolerances choose_tolerances(bool any_bf16, int64_t targets) {
    const Tolerances for_fp32 = {1e-5, 1e-5, 1e-4, 1e-3};
    const Tolerances for_bf16 = {targets < 512 ? 4e-2 : 2e-2, 2e-3, 4e-2, 1e-1};
    return any_bf16 ? for_bf16 : for_fp32;
}

// Only rank 0 has the reference and the whole tensors; the other ranks' verdicts stay empty.
typedef struct {
    Run run;
    GPT gpt;
    Gpt64 reference;
    Safetensors file;  // of --reference
    Tolerances tolerance;
    int checks, failures;
} Check;

static void verdict(Check* c, const char* name, double error, double tolerance, const char* note) {
    if (job_rank() == 0) {
        bool ok = error <= tolerance;  // false for NaN
        c->checks++;
        c->failures += !ok;
        say("%-34s %9.2e %9.0e  %s%s", name, error, tolerance, ok ? "ok" : "FAIL", note);
    }
}

static void compare_number(Check* c, const char* what, double ours, double theirs, double limit) {
    char* name = text_format("step %" PRId64 " %s", c->run.step + 1, what);
    char* note = text_format("  %.7g against %.7g", ours, theirs);
    verdict(c, name, fabs(ours - theirs) / fabs(theirs), limit, note);
    free(name);
    free(note);
}

// ---------------------------------------------------------------------------------------------
// The reference

static Gpt64Config reference_config(const Options* o) {
    Gpt64Config c;
    c.llama = o->arch == ARCH_LLAMA;
    c.untied = o->untied;
    c.layers = o->layers;
    c.channels = o->channels;
    c.heads = o->heads;
    c.kv_heads = o->kv_heads;
    c.hidden = o->hidden;
    c.vocab = o->vocab;
    c.positions = o->max_positions;
    c.norm_eps = o->norm_eps;
    c.rope_theta = o->rope_theta;
    c.rope_factor = o->rope_factor;
    c.rope_length = o->rope_length;
    c.window = o->window;
    c.eot = o->doc_mask ? o->eot : -1;
    c.bf16_weights = X_IS_BF16;
    return c;
}

// What this rank has of a whole tensor.
static int64_t size_here(const Tensor* t) {
    return job_rank() == 0 ? t->shape.rows * t->shape.cols : 0;
}

static Gpt64Tensor* twin_of(const Check* c, const Tensor* t) {
    Gpt64Tensor* twin = gpt64_find(&c->reference, t->shape.name);
    assert(twin && twin->rows == t->shape.rows && twin->cols == t->shape.cols);
    return twin;
}

// Our weights as one vector, on rank 0.
static float* gather_weights(const Params* params) {
    float* all = (float*)host_alloc(job_rank() ? 0 : params_total(params) * (int64_t)sizeof(float));
    float* at = all;
    for (const Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        float* whole = params_gather(params, t, FIELD_MASTER);
        memcpy(at, whole, size_here(t) * sizeof(float));
        at += size_here(t);
        free(whole);
    }
    return all;
}

static void start_float64(Check* c, const float* initial) {
    const Options* o = &c->run.options;
    const Params* params = &c->gpt.params;
    const Gpt64Config config = reference_config(o);
    const double flops = gpt64_flops(&config, o->seq_len) * (double)(o->steps * rows_per_step(o));
    say("against  float64: %sFLOP and %s on rank 0, about %s at 5 GFLOP/s%s",
        text_count(flops).text, text_bytes(gpt64_bytes(&config, o->seq_len)).text,
        text_duration(flops / 5e9).text,
        flops > 3e12 ? "; --reference FILE or --window is much faster" : "");

    if (job_rank() == 0) {
        c->reference = gpt64_create(config);
        assert(c->reference.count == params->count);
    }
    for (const Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        double* master = size_here(t) ? twin_of(c, t)->master : NULL;
        for (int64_t i = 0; master && i < size_here(t); i++) {
            master[i] = *initial++;
        }
    }
}

// Returns the loss of the step that the trainer is at, and leaves its gradients.
static double run_float64(Check* c) {
    const Run* run = &c->run;
    const int64_t T = run->options.seq_len;
    const int64_t rows = rows_per_step(&run->options);
    int32_t* tokens = (int32_t*)host_alloc((T + 1) * (int64_t)sizeof(int32_t));
    double loss = 0;
    gpt64_begin_step(&c->reference);
    for (int64_t n = run->step * rows; job_rank() == 0 && n < (run->step + 1) * rows; n++) {
        tokens_read(&run->train.stream, tokens, dataloader_row_start(&run->train, n), T + 1);
        loss += gpt64_add_row(&c->reference, tokens, T, 1 / (double)(rows * T));
    }
    free(tokens);
    job_barrier();
    return loss;
}

static const char* reference_says(const Check* c, const char* key) {
    const char* value = metadata_get(&c->file.metadata, key);
    if (!value) {
        fail("%s is damaged: its metadata has no '%s'", c->file.path, key);
    }
    return value;
}

// "loss" is the first step's. dev/reference.py adds "loss.2", "norm.2" and so on.
static double reference_number(const Check* c, const char* what) {
    char key[32];
    snprintf(key, sizeof key, c->run.step ? "%s.%d" : "%s", what, (int)c->run.step + 1);
    return strtod(reference_says(c, key), NULL);
}

// The reference's gradient of a tensor, or its weights after the last step. The caller frees it.
static double* reference_tensor(const Check* c, const Tensor* t, Field field) {
    double* values = (double*)host_alloc(size_here(t) * (int64_t)sizeof(double));
    if (c->reference.count) {
        const Gpt64Tensor* twin = twin_of(c, t);
        memcpy(values, field == FIELD_GRAD ? twin->grad : twin->master,
               size_here(t) * sizeof(double));
    } else if (size_here(t)) {
        TensorShape shape = t->shape;
        snprintf(shape.name, sizeof shape.name, "%s%.55s", field == FIELD_GRAD ? "" : "updated.",
                 t->shape.name);
        float* stored = (float*)host_alloc(size_here(t) * (int64_t)sizeof(float));
        safetensors_read(&c->file, stored, &shape);
        for (int64_t i = 0; i < size_here(t); i++) {
            values[i] = stored[i];
        }
        free(stored);
    }
    return values;
}

static void require_same(const Check* c, const char* const* settings, int count) {
    for (int i = 0; i < count; i++) {
        const char* theirs = reference_says(c, settings[i]);
        const ShortText ours = options_text(&c->run.options, settings[i]);
        if (strcmp(ours.text, theirs) != 0) {
            fail("%s is from a run with --%s=%s, and this one has %s; give both the same flags",
                 c->file.path, settings[i], theirs, ours.text);
        }
    }
}

// A file from another model, mask, weights or batch would only give a misleading mismatch.
static void accept_reference_file(const Check* c) {
    static const char* const settings[] = {
        "arch",          "layers",          "channels",
        "heads",         "kv-heads",        "hidden",
        "vocab",         "untied",          "norm-eps",
        "window",        "doc-mask",        "eot",
        "seq-len",       "rope-theta",      "init",
        "max-positions", "tokens-per-step", "rope-scaling",
        "rope-factor",   "rope-length",
    };
    static const char* const optimizer[] = {"steps",         "lr",       "warmup",
                                            "final-lr-frac", "schedule", "weight-decay",
                                            "beta1",         "beta2",    "clip"};
    require_same(c, settings, COUNT(settings));
    require_same(c, optimizer, c->run.options.steps > 1 ? COUNT(optimizer) : 0);
    const uint64_t weights = params_hash(&c->gpt.params);
    if (job_rank() == 0 && weights != checkpoint_number(&c->file, "weights_hash")) {
        fail("%s is from other weights; give both runs the same -e and --seed (it had %s)",
             c->file.path, reference_says(c, "seed"));
    }
    if (run_batch_hash(&c->run) != checkpoint_number(&c->file, "batch_hash")) {
        fail("%s is from another batch; give both runs the same -i, --seed (it had %s) and "
             "--shuffle (%s)",
             c->file.path, reference_says(c, "seed"), reference_says(c, "shuffle"));
    }
    say("against  %s (%s)", c->file.path, reference_says(c, "precision"));
}

// ---------------------------------------------------------------------------------------------
// The comparisons

typedef struct {
    char name[64];
    double error_squares, reference_squares, elements;
} Difference;

static void add_difference(Difference* d, double ours, double theirs) {
    d->error_squares += (ours - theirs) * (ours - theirs);
    d->reference_squares += theirs * theirs;
    d->elements++;
}

// Each tensor has an entry of its own, but for the three biases of Q, K and V: without RoPE, a key
// bias moves all of a query's scores alike, so its true gradient is zero.
static Difference* entry_for(Difference* entries, const char* tensor) {
    char name[64];
    snprintf(name, sizeof name, "%s", tensor);
    char* end = name + max64(0, (int64_t)strlen(name) - 7);
    if (end[0] == '.' && strchr("qkv", end[1]) && strcmp(end + 2, ".bias") == 0) {
        snprintf(end, name + sizeof name - end, ".qkv.bias");
    }
    while (entries->name[0] && strcmp(entries->name, name) != 0) {
        entries++;
    }
    memcpy(entries->name, name, sizeof name);
    return entries;
}

// Returns the norm of the reference's whole gradient.
static double compare_gradients(Check* c) {
    const Params* params = &c->gpt.params;
    Difference* entries =
        (Difference*)host_alloc((params->count + 1) * (int64_t)sizeof(Difference));
    Difference all = {"", 0, 0, 0};
    for (const Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        float* ours = params_gather(params, t, FIELD_GRAD);
        double* theirs = reference_tensor(c, t, FIELD_GRAD);
        Difference* entry = entry_for(entries, t->shape.name);
        for (int64_t i = 0; i < size_here(t); i++) {
            add_difference(entry, ours[i], theirs[i]);
            add_difference(&all, ours[i], theirs[i]);
        }
        free(theirs);
        free(ours);
    }
    for (const Difference* d = entries; d->name[0]; d++) {
        const double share = sqrt(all.reference_squares * d->elements / all.elements);
        const double norm = sqrt(d->reference_squares);
        const bool zero = norm < ZERO * share;
        verdict(c, d->name, sqrt(d->error_squares) / (zero ? FLOOR * share : norm),
                c->tolerance.gradient, zero ? "  (zero, so against the floor)" : "");
    }
    free(entries);
    return sqrt(all.reference_squares);
}

// All the steps' change to all the weights, as one vector.
static void compare_update(Check* c, const float* initial) {
    const Params* params = &c->gpt.params;
    Difference update = {"", 0, 0, 0};
    for (const Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        float* ours = params_gather(params, t, FIELD_MASTER);
        double* theirs = reference_tensor(c, t, FIELD_MASTER);
        for (int64_t i = 0; i < size_here(t); i++, initial++) {
            add_difference(&update, (double)ours[i] - *initial, theirs[i] - *initial);
        }
        free(theirs);
        free(ours);
    }
    double error = sqrt(update.error_squares / fmax(update.reference_squares, 1e-300));
    verdict(c, "update of all weights", error, c->tolerance.update, "");
}

// Ranks that hold the same weights must hold the same bits, or they will drift apart.
static void compare_replicas(Check* c) {
    const Params* params = &c->gpt.params;
    const Group* tp = &c->run.mesh.tp;
    int differing = 0;
    for (const Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        const int64_t bytes = t->size * (int64_t)sizeof(floatX);
        void* weight = host_alloc(bytes);
        device_download(weight, t->weight, bytes);
        const double hash = (double)(hash_bytes(0, weight, bytes) >> 12);  // exact as a double
        free(weight);
        const int parts = t->split == SPLIT_ROWS || t->split == SPLIT_COLS ? tp->size : 1;
        for (int part = 0; part < parts; part++) {
            const bool mine = part == tp->rank % parts;
            differing += job_max(mine ? hash : 0) != hash && mine;
        }
    }
    verdict(c, "tensors whose replicas differ", job_max(differing), 0, "");
}

// ---------------------------------------------------------------------------------------------

// Frequent and rare tokens, as in text, and with --doc-mask about four documents a row.
static TokenStream made_up_tokens(const Options* o) {
    const int64_t count = o->steps * o->tokens_per_step + 1;
    int32_t* tokens = (int32_t*)host_alloc(count * (int64_t)sizeof(int32_t));
    for (int64_t i = 0; i < count; i++) {
        const uint64_t bits = hash64(o->seed, i);
        const double u = (double)(bits >> 32) * 0x1p-32;
        const int64_t other = (o->eot + 1 + (int64_t)(u * u * (double)(o->vocab - 1))) % o->vocab;
        const bool starts = (uint32_t)bits % (o->seq_len / 4 + 2) == 0;
        tokens[i] = (int32_t)(starts ? o->eot : other);
    }
    return tokens_adopt(tokens, count, o->vocab);
}

static void check_start(Check* c) {
    Run* run = &c->run;
    Options* o = &run->options;
    if (o->out || o->val || o->resume || o->eval || settings_has_samples(o)) {
        fail("test_gpt_cp only trains; leave out -o, -j, --resume, --eval, -s and prompts");
    }
    if (o->reference) {
        checkpoint_open(&c->file, o->reference, CONTENT_GRADIENTS);
    }
    options_default(o, "init", o->reference ? reference_says(c, "init") : "sharp");
    options_default(o, "steps", "1");
    options_default(o, "comm-timeout", "0");  // float64 can keep the other ranks waiting for hours
    if (o->steps < 1 ||
        (o->reference && o->steps > 1 && !metadata_get(&c->file.metadata, "loss.2"))) {
        fail("-x %" PRId64
             " cannot be checked: use -x 1, or more against float64 or dev/reference.py",
             o->steps);
    }
    settings_resolve(o, &run->inputs, job_size());
    if (!o->train) {
        run->inputs.train = made_up_tokens(o);
    }
    start(run, &c->gpt);

    bool file_is_bf16 = o->reference && strcmp(reference_says(c, "precision"), "bf16") == 0;
    c->tolerance = choose_tolerances(X_IS_BF16 || file_is_bf16, o->tokens_per_step);
}

static void check_step(Check* c) {
    Run* run = &c->run;
    const Options* o = &run->options;
    const bool first = run->step == 0;

    StepResult ours = {0};
    compute_gradients(run, &c->gpt, &ours);
    const double loss = o->reference ? reference_number(c, "loss") : run_float64(c);
    if (first) {
        say("\n%-34s %9s %9s", "", "error", "tolerance");
    }
    const double norm = first          ? compare_gradients(c)
                        : o->reference ? reference_number(c, "norm")
                                       : gpt64_grad_norm(&c->reference);
    compare_number(c, "loss", ours.loss, loss, c->tolerance.loss);
    compare_number(c, "gradient norm", ours.grad_norm, norm,
                   first ? c->tolerance.gradient : c->tolerance.later_norm);

    const Gpt64Optimizer optimizer = {optimizer_learning_rate(o, run->step), o->beta1, o->beta2,
                                      o->weight_decay, o->clip};
    gpt64_update(&c->reference, optimizer);
    update_weights(run, &c->gpt);
}

int main(int argc, char** argv) {
    (void)argc;
    static Check check;
    Check* c = &check;
    const Options* o = &c->run.options;

    job_start();
    if (!options_parse(&c->run.options, argv, true)) {
        return job_finish(0);
    }
    check_start(c);
    float* initial = gather_weights(&c->gpt.params);
    if (o->reference) {
        accept_reference_file(c);
    } else {
        start_float64(c, initial);
    }
    while (c->run.step < o->steps) {
        check_step(c);
    }
    if (o->steps > 1) {
        compare_update(c, initial);
    }
    compare_replicas(c);
    say("\n%s: %d of %d checks are within tolerance", c->failures ? "FAIL" : "PASS",
        c->checks - c->failures, c->checks);

    free(initial);
    gpt64_free(&c->reference);
    safetensors_close(&c->file);
    gpt_free(&c->gpt);
    run_finish(&c->run);
    return job_finish(c->failures ? 2 : 0);
}
