// The gradient check: runs the trainer's own step in any layout, and compares it with a reference.
//
// The reference is the float64 GPT in dev/float64/, or a file that --dump-grads wrote in another
// run: the trainer's, or PyTorch's by dev/reference.py. The measure is each tensor's relative L2
// error, |ours - reference| / |reference|. docs/checking.md explains the rules below.
// dev/judge.py applies the same rules to other implementations.
#define TESTING
#include "train_gpt_cp.cu"  // NOLINT(bugprone-suspicious-include)

#ifdef __cplusplus
extern "C" {
#endif
#include "dev/float64/gpt64.h"
#ifdef __cplusplus
}
#endif

// Some gradients are truly zero, such as those of Q and K under a window of 1. A tensor's typical
// norm is what it would have if its elements had the RMS of the whole gradient. A reference below
// ZERO x that norm is only rounding noise, and the error is then relative to FLOOR x that norm.
#define ZERO 1e-5
#define FLOOR 1e-1

typedef struct {
    double gradient;  // for each tensor and for the norm, in the first step
    double loss;
    double later_norm, update;  // larger, because AdamW magnifies the noise in tiny gradients
} Tolerances;

static Tolerances choose_tolerances(bool any_bf16, int64_t targets) {
    const Tolerances for_fp32 = {1e-5, 1e-5, 1e-4, 1e-3};
    const Tolerances for_bf16 = {targets < 512 ? 4e-2 : 2e-2, 2e-3, 4e-2, 1e-1};
    return any_bf16 ? for_bf16 : for_fp32;
}

// Only rank 0 has the reference and the whole tensors, so only rank 0 compares them.
typedef struct {
    Run run;
    GPT gpt;
    Gpt64 float64;
    Checkpoint file;  // of --reference
    Tolerances tolerance;
    bool* has_zero_gradient;  // for each tensor, in the first step
    int checks, failures;
} Check;

static void report(Check* c, const char* name, double error, double tolerance, const char* note) {
    if (job.rank == 0) {
        const bool ok = error <= tolerance;  // false for NaN
        c->checks++;
        c->failures += !ok;
        say("%-34s %9.2e %9.0e  %s%s", name, error, tolerance, ok ? "ok" : "FAIL", note);
    }
}

static int64_t elements_to_compare(const Tensor* t) {
    return job.rank == 0 ? tensor_elements(t) : 0;
}

// Returns all our weights as one vector.
static float* gather_weights(const Params* params) {
    float* all = HOST_ALLOC(float, job.rank == 0 ? params_count(params) : 0);
    float* next = all;
    for (const Tensor* t = params->first; t; t = t->next) {
        float* whole = params_gather(params, t, FIELD_MASTER);
        memcpy(next, whole, elements_to_compare(t) * sizeof(float));
        next += elements_to_compare(t);
        free(whole);
    }
    return all;
}

// ---------------------------------------------------------------------------------------------
// The float64 reference

static Gpt64Config float64_config(const ModelConfig* m, int64_t eot, bool doc_positions) {
    Gpt64Config c;
    c.qwen2 = m->arch == ARCH_QWEN2;
    c.qwen3 = m->arch == ARCH_QWEN3;
    c.llama = m->arch == ARCH_LLAMA || c.qwen2 || c.qwen3;
    c.untied = m->untied;
    c.layers = m->layers;
    c.channels = m->channels;
    c.heads = m->heads;
    c.kv_heads = m->kv_heads;
    c.head_size = m->head_size;
    c.hidden = m->hidden;
    c.vocab = m->vocab;
    c.positions = m->max_positions;
    c.norm_eps = m->norm_eps;
    c.rope_theta = m->rope_theta;
    c.rope_factor = m->rope_factor;
    c.rope_length = m->rope_length;
    c.yarn.used = m->rope_scaling == ROPE_SCALING_YARN;
    c.yarn.truncate = m->yarn_truncate;
    c.yarn.beta_fast = m->yarn_beta_fast;
    c.yarn.beta_slow = m->yarn_beta_slow;
    c.yarn.attention_factor = m->yarn_attention_factor;
    c.window = m->window;
    c.pattern = strcmp(m->layer_pattern, "auto") == 0 ? NULL : m->layer_pattern;
    c.eot = eot;
    c.doc_positions = doc_positions;
    c.bf16_weights = X_IS_BF16;
    return c;
}

static Gpt64Tensor* float64_tensor(const Check* c, const Tensor* t) {
    Gpt64Tensor* theirs = gpt64_find(&c->float64, t->name);
    assert(theirs && theirs->rows == t->whole_rows && theirs->cols == t->whole_cols);
    return theirs;
}

static void float64_start(Check* c, const float* initial) {
    const Config* config = &c->run.config;
    const bool uses_eot = config->data.doc_mask && !dataloader_has_marks(&c->run.train);
    const Gpt64Config model = float64_config(&config->model, uses_eot ? config->data.eot : -1,
                                             config->data.doc_positions);
    const int64_t sequences = config->optimizer.steps * sequences_per_step(&config->data);
    const double flops = gpt64_flops(&model, config->data.seq_len) * (double)sequences;
    say("against  float64: %sFLOP and %s on rank 0, about %s at 5 GFLOP/s%s",
        text_count(flops).text, text_bytes(gpt64_bytes(&model, config->data.seq_len)).text,
        text_duration(flops / 5e9).text,
        flops > 3e12 ? "; --reference FILE or --window is much faster" : "");
    if (job.rank != 0) {
        return;
    }
    c->float64 = gpt64_create(model);
    int tensors = 0;
    for (const Tensor* t = c->gpt.params.first; t; t = t->next, tensors++) {
        double* master = float64_tensor(c, t)->master;
        for (int64_t i = 0; i < tensor_elements(t); i++) {
            master[i] = *initial++;
        }
    }
    assert(tensors == c->float64.count);
}

// Computes the gradients of the step that the trainer is at, and returns its loss.
static double float64_step(Check* c) {
    const Run* run = &c->run;
    const int64_t T = run->config.data.seq_len;
    const int64_t sequences = sequences_per_step(&run->config.data);
    const int64_t first = run->step * sequences;
    const bool masked = dataloader_has_marks(&run->train);
    const int64_t targets =
        masked ? dataloader_count_targets(&run->train, first, first + sequences) : sequences * T;
    int32_t* tokens = HOST_ALLOC(int32_t, T + 1);
    double loss = 0;
    gpt64_begin_step(&c->float64);
    for (int64_t i = 0; job.rank == 0 && i < sequences; i++) {
        if (masked) {
            dataloader_read((uint32_t*)tokens, &run->train, first + i);
        } else {
            const int64_t start = dataloader_sequence_start(&run->train, first + i);
            tokens_read(tokens, &run->train.stream, start, T + 1);
        }
        loss += gpt64_add_sequence(&c->float64, tokens, T, 1 / (double)max64(targets, 1));
    }
    free(tokens);
    job_barrier();
    return loss;
}

// ---------------------------------------------------------------------------------------------
// A reference file

// A file from another model, mask, weights or batch would only give a misleading mismatch.
static void file_check_same_run(const Check* c) {
    const Checkpoint* file = &c->file;
    fail_on(options_match_reference(&c->run.config, file->metadata, file->path));
    const uint64_t weights = params_checksum(&c->gpt.params);
    if (job.rank == 0 && weights != checkpoint_number(file, "weights_hash")) {
        fail("%s is from other weights; give both runs the same -e and --seed (it had %s)",
             file->path, checkpoint_text(file, "seed"));
    }
    if (run_batch_checksum(&c->run) != checkpoint_number(file, "batch_hash")) {
        fail("%s is from another batch; give both runs the same -i, --seed (it had %s) and "
             "--shuffle (%s)",
             file->path, checkpoint_text(file, "seed"), checkpoint_text(file, "shuffle"));
    }
    say("against  %s (%s)", file->path, checkpoint_text(file, "precision"));
}

// "loss" is the first step's. dev/reference.py adds "loss.2", "norm.2" and so on.
static double file_number(const Check* c, const char* what) {
    char key[32];
    snprintf(key, sizeof key, c->run.step ? "%s.%d" : "%s", what, (int)c->run.step + 1);
    return strtod(checkpoint_text(&c->file, key), NULL);
}

// ---------------------------------------------------------------------------------------------
// The comparisons

// Sums of squares, for a relative L2 error.
typedef struct {
    double error, reference, elements;
} Difference;

// Compares a tensor's gradient with the reference's. With FIELD_MASTER it compares the change of
// its weights from `initial` instead.
static Difference compare_tensor(const Check* c, const Tensor* t, Field field,
                                 const float* initial) {
    Difference d = {0, 0, (double)tensor_elements(t)};
    float* ours = params_gather(&c->gpt.params, t, field);
    float* stored = NULL;
    const double* computed = NULL;
    if (job.rank == 0 && c->file.path) {
        stored = checkpoint_read(&c->file, field == FIELD_GRAD ? "" : "updated.", t);
    } else if (job.rank == 0) {
        computed = field == FIELD_GRAD ? float64_tensor(c, t)->grad : float64_tensor(c, t)->master;
    }
    for (int64_t i = 0; i < elements_to_compare(t); i++) {
        assert(stored || computed);
        const double theirs = stored ? stored[i] : computed[i];
        d.error += pow(ours[i] - theirs, 2);
        d.reference += pow(theirs - (initial ? initial[i] : 0), 2);
    }
    free(stored);
    free(ours);
    return d;
}

static void add_difference(Difference* sum, Difference d) {
    sum->error += d.error;
    sum->reference += d.reference;
    sum->elements += d.elements;
}

static bool ends_with(const char* text, const char* end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static double typical_norm(Difference d, Difference all) {
    return sqrt(all.reference * d.elements / all.elements);
}

static bool is_zero(Difference d, Difference all) {
    return sqrt(d.reference) < ZERO * typical_norm(d, all);
}

// Each tensor is judged alone, except that the biases of Q, K and V are judged together. Without
// RoPE, a key bias moves all of a query's scores equally, so its true gradient is zero.
// Returns the norm of the reference's whole gradient.
static double compare_gradients(Check* c) {
    Difference* differences = NULL;
    Difference all = {0, 0, 0};
    int i = 0;
    for (const Tensor* t = c->gpt.params.first; t; t = t->next, i++) {
        differences = HOST_RESIZE(differences, Difference, i + 1);
        differences[i] = compare_tensor(c, t, FIELD_GRAD, NULL);
        add_difference(&all, differences[i]);
    }
    Difference qkv_bias = {0, 0, 0};
    c->has_zero_gradient = HOST_ALLOC(bool, i);
    i = 0;
    for (const Tensor* t = c->gpt.params.first; t; t = t->next, i++) {
        Difference d = differences[i];
        c->has_zero_gradient[i] = is_zero(d, all);
        if (ends_with(t->name, ".q.bias") || ends_with(t->name, ".k.bias")) {
            add_difference(&qkv_bias, d);
            continue;
        }
        const bool is_v_bias = ends_with(t->name, ".v.bias");
        if (is_v_bias) {
            add_difference(&d, qkv_bias);
            memset(&qkv_bias, 0, sizeof qkv_bias);
        }
        const int block_length = (int)(strlen(t->name) - strlen("v.bias"));
        char* name = is_v_bias ? text_format("%.*sqkv.bias", block_length, t->name)
                               : text_format("%s", t->name);
        const bool zero = is_zero(d, all);
        const double norm = zero ? FLOOR * typical_norm(d, all) : sqrt(d.reference);
        report(c, name, sqrt(d.error) / norm, c->tolerance.gradient,
               zero ? "  (zero, so against the floor)" : "");
        free(name);
    }
    free(differences);
    return sqrt(all.reference);
}

static void compare_number(Check* c, const char* what, double ours, double theirs, double limit) {
    char* name = text_format("step %ld %s", c->run.step + 1, what);
    char* note = text_format("  %.7g against %.7g", ours, theirs);
    report(c, name, fabs(ours - theirs) / fabs(theirs), limit, note);
    free(name);
    free(note);
}

// Compares the change that all the steps made to all the weights, as one vector. AdamW scales any
// gradient to the same size, even the rounding noise in a zero one, so those tensors are left out.
static void compare_update(Check* c, const float* initial) {
    Difference update = {0, 0, 0};
    const bool* zero = c->has_zero_gradient;
    int left_out = 0;
    for (const Tensor* t = c->gpt.params.first; t; t = t->next, zero++) {
        const Difference d = compare_tensor(c, t, FIELD_MASTER, initial);
        if (!*zero) {
            add_difference(&update, d);
        }
        left_out += *zero;
        initial += elements_to_compare(t);
    }
    const double error = sqrt(update.error / fmax(update.reference, 1e-300));
    report(c, "update of all weights", error, c->tolerance.update,
           left_out ? "  (but those whose gradient is zero)" : "");
}

// Ranks that have the same shard of a weight must have the same bits, or they will drift apart.
static void compare_replicas(Check* c) {
    const Group* tp = &c->run.mesh.tp;
    int differing = 0;
    for (const Tensor* t = c->gpt.params.first; t; t = t->next) {
        const int64_t bytes = t->rows * t->cols * (int64_t)sizeof(floatX);
        void* weight = host_alloc(bytes);
        if (t->bucket->is_fetched) {
            offload_forward_wait(&c->gpt.offload, t->bucket->block);
        }
        device_download(weight, t->weight, bytes);
        const double hash = (double)(hash_bytes(0, weight, bytes) >> 12);  // exact as a double
        free(weight);
        const int shards = t->section < REPLICATED_VECTORS ? tp->size : 1;
        for (int shard = 0; shard < shards; shard++) {
            const bool mine = shard == tp->rank % shards;
            const double largest = job_max(mine ? hash : 0);
            if (mine && hash != largest) {
                differing++;
            }
        }
    }
    report(c, "tensors whose replicas differ", job_max(differing), 0, "");
}

// ---------------------------------------------------------------------------------------------
// The check

// Some tokens are frequent and some are rare, as in text. A sequence has about four documents.
static TokenStream generate_tokens(const Config* config) {
    const int64_t vocab = config->model.vocab;
    const int64_t eot = config->data.eot;
    const int64_t count = config->optimizer.steps * config->data.tokens_per_step + 1;
    int32_t* tokens = HOST_ALLOC(int32_t, count);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t bits = hash64(config->seed, i);
        const double u = (double)(bits >> 32) * 0x1p-32;
        const int64_t other = (eot + 1 + (int64_t)(u * u * (double)(vocab - 1))) % vocab;
        const bool starts_document = (uint32_t)bits % (config->data.seq_len / 4 + 2) == 0;
        tokens[i] = (int32_t)(starts_document ? eot : other);
    }
    return tokens_from_memory(tokens, count, vocab);
}

static void set_up_check(Check* c) {
    Run* run = &c->run;
    Config* config = &run->config;
    if (config->output.dir || config->data.val || config->output.resume || config->eval ||
        wants_samples(&config->sample)) {
        fail("test_gpt_cp only trains; leave out -o, -j, --resume, --eval, -s and prompts");
    }
    if (config->reference) {
        checkpoint_open(&c->file, config->reference, CONTENT_GRADIENTS);
        fail_on(options_inherit_changed_defaults(config, c->file.metadata));
    } else {  // at the trainer's own rate, a few steps magnify rounding beyond any tolerance
        fail_on(options_set(config, "lr", "3e-4"));
    }
    fail_on(
        options_set(config, "init", c->file.path ? checkpoint_text(&c->file, "init") : "sharp"));
    fail_on(options_set(config, "steps", "1"));
    fail_on(options_set(config, "comm-timeout", "0"));  // other ranks may wait hours for float64
    const int64_t steps = config->optimizer.steps;
    if (steps < 1 || (c->file.path && steps > 1 && !metadata_get(c->file.metadata, "loss.2"))) {
        fail(
            "-x %ld cannot be checked: use -x 1, or more steps against float64 or dev/reference.py",
            steps);
    }
    run_open_inputs(run);
    if (!config->data.train) {
        run->train.stream = generate_tokens(config);
    }
    set_up(run, &c->gpt);

    const bool file_is_bf16 =
        c->file.path && !strcmp(checkpoint_text(&c->file, "precision"), "bf16");
    c->tolerance = choose_tolerances(X_IS_BF16 || file_is_bf16, config->data.tokens_per_step);
}

static void check_step(Check* c) {
    Run* run = &c->run;
    StepResult ours = {0};
    compute_gradients(&ours, run, &c->gpt);
    if (ours.targets == 0) {
        fail("step %ld has no targets, so it has no gradients to check; use a larger -d",
             run->step + 1);
    }
    const double loss = c->file.path ? file_number(c, "loss") : float64_step(c);
    double norm;
    if (run->step == 0) {
        say("\n%-34s %9s %9s", "", "error", "tolerance");
        norm = compare_gradients(c);
    } else {
        norm = c->file.path ? file_number(c, "norm") : gpt64_grad_norm(&c->float64);
    }
    compare_number(c, "loss", ours.loss, loss, c->tolerance.loss);
    compare_number(c, "gradient norm", ours.grad_norm, norm,
                   run->step == 0 ? c->tolerance.gradient : c->tolerance.later_norm);

    const OptimizerConfig* o = &run->config.optimizer;
    const Gpt64Optimizer optimizer = {optimizer_learning_rate(o, run->step), o->beta1, o->beta2,
                                      o->weight_decay, o->clip};
    gpt64_update(&c->float64, optimizer);
    update_weights(run, &c->gpt);
    run->step++;
}

int main(int argc, char** argv) {
    (void)argc;
    static Check check;
    Check* c = &check;

    job_start();
    if (!options_parse(&c->run.config, argv, true)) {
        return job_finish(0);
    }
    set_up_check(c);
    float* initial = gather_weights(&c->gpt.params);
    if (c->file.path) {
        file_check_same_run(c);
    } else {
        float64_start(c, initial);
    }
    while (!run_is_complete(&c->run)) {
        check_step(c);
    }
    if (c->run.step > 1) {
        compare_update(c, initial);
    }
    compare_replicas(c);
    if (c->failures) {
        say("\nFAIL: %d of %d checks are out of tolerance", c->failures, c->checks);
    } else {
        say("\nPASS: all %d checks are within tolerance", c->checks);
    }

    free(initial);
    free(c->has_zero_gradient);
    gpt64_free(&c->float64);
    gpt_free(&c->gpt);
    run_finish(&c->run);
    return job_finish(c->failures ? 2 : 0);
}
