// Trains a GPT at long context: the model's tensors, its forward and backward passes, and the loop.
//
// This file is plain C that nvcc also accepts. It holds no kernel: backend.h has the operations,
// and cp.h the attention that spans ranks. Every rank runs the same lines on its own share:
//
//   DP  some of the rows          CP  some of each row's tokens
//   TP  some of the heads, of the MLP's width and of the vocabulary
//
// Shapes in comments: N is this rank's tokens and C the channels. Q, KV and F are this TP rank's
// widths of the queries, of the keys or values, and of the MLP. Under SP, norms and residuals hold
// only S = N / TP tokens; otherwise S = N.
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "llmc/base.h"

#ifdef __cplusplus
extern "C" {
#endif
#include "llmc/backend.h"
#include "llmc/checkpoint.h"
#include "llmc/cp.h"
#include "llmc/dataloader.h"
#include "llmc/job.h"
#include "llmc/optimizer.h"
#include "llmc/report.h"
#include "llmc/rundir.h"
#include "llmc/settings.h"
#include "llmc/trace.h"
#ifdef __cplusplus
}
#endif

// =============================================================================================
// The model

// A linear layer or a norm. What an architecture does not have is NULL.
typedef struct {
    Tensor *weight, *bias;
} Layer;

typedef struct {
    Layer attention_norm, q, k, v, attention_out;
    Layer mlp_norm, gate, up, down;
} BlockWeights;

typedef struct {
    Tensor *tokens, *positions;
    BlockWeights* blocks;
    Layer final_norm, head;
} Weights;

typedef struct {
    floatX *residual, *out;  // (S, C): the norm's input and output
    float* stats;            // (S, 2)
} NormActivations;

// What a block's forward pass keeps for its backward pass.
typedef struct {
    NormActivations attention_norm, mlp_norm;
    CpLayer qkv;
    floatX* attended;            // (N, Q)
    floatX *gate, *up, *hidden;  // (N, F)
} BlockActivations;

typedef struct {
    int32_t *inputs, *targets, *positions;  // (N)
    float* angles;                          // (N, head size), for RoPE
    BlockActivations* blocks;
    NormActivations final_norm;

    // Shared by all blocks.
    floatX* branch;                // (N, C): a sublayer's output, before it joins the residual
    floatX *gathered, *dgathered;  // (N, C): under SP, a norm's output and dresidual, all tokens
    floatX* logits;                // (chunk, this rank's vocabulary)
    float *logit_stats, *losses;   // (TP, chunk, 2) and (chunk)
    floatX* dresidual;             // (S, C)
    floatX* dnormed;               // (N, C)
    floatX* dattended;             // (N, Q)
    Qkv dqkv;
    floatX *dgate, *dhidden;  // (N, F)
} Activations;

// Sums over a step.
typedef struct {
    double loss, grad_squares;
} Totals;

typedef struct {
    const Options* options;
    Mesh* mesh;
    Params params;
    Weights weights;
    Activations acts;
    ContextParallel cp;
    Totals* totals;  // on the device
    char* memory;
    ModelSize size;
    int64_t N, C, chunk;
    NormShape norm;
} GPT;

// The distributions that the tensors start from.
typedef struct {
    Init matrix, qk, residual, gain, bias;
} Inits;

static Inits choose_inits(const Options* o) {
    // GPT-2's: the residual stream adds up 2 x layers branches, so each is scaled down.
    const Init residual = {0, 0.02F / sqrtf(2 * (float)o->layers)};
    const Inits normal = {{0, 0.02F}, {0, 0.02F}, residual, {1, 0}, {0, 0}};
    // Those make attention almost uniform, which would hide a lost key from a gradient check.
    const Init qk = {0, 1 / sqrtf((float)o->channels)};
    const Inits sharp = {{0, 0.02F}, qk, {0, 0.02F}, {1, 0.1F}, {0, 0.02F}};
    return o->init == INIT_SHARP ? sharp : normal;
}

// Adds "blocks.BLOCK.NAME.weight" of shape (rows, cols) and its bias. With cols = 0 it is a norm.
static Layer add_layer(GPT* gpt, int64_t block, const char* name, int64_t rows, int64_t cols,
                       Split split, Init init) {
    char prefix[48];
    if (block >= 0) {
        snprintf(prefix, sizeof prefix, "blocks.%d.%s.", (int)block, name);
    } else {
        snprintf(prefix, sizeof prefix, "%s.", name);
    }
    Layer layer = {params_add(&gpt->params, prefix, "weight", rows, cols, split, init), NULL};
    if (gpt->options->arch != ARCH_LLAMA) {
        layer.bias =
            params_add(&gpt->params, prefix, "bias", rows, 0,
                       split == SPLIT_COLS ? SPLIT_NONE : split, choose_inits(gpt->options).bias);
    }
    return layer;
}

// The table of tensors. It drives allocation, initialisation, the optimizer and the files.
static void gpt_declare(GPT* gpt) {
    const Options* o = gpt->options;
    const Inits init = choose_inits(o);
    const int64_t C = o->channels;
    const int64_t kv_width = C / o->heads * o->kv_heads;
    Params* params = &gpt->params;
    Weights* w = &gpt->weights;

    *params = params_make(gpt->mesh, o->zero, (int)(16 * o->layers + 5));
    w->tokens = params_add(params, "tokens.", "weight", o->vocab, C, SPLIT_ROWS, init.matrix);
    if (o->arch == ARCH_GPT2) {
        w->positions = params_add(params, "positions.", "weight", o->max_positions, C, SPLIT_ROWS,
                                  init.matrix);
    }
    w->blocks = (BlockWeights*)host_alloc(o->layers * (int64_t)sizeof(BlockWeights));
    for (int64_t l = 0; l < o->layers; l++) {
        BlockWeights* b = &w->blocks[l];
        b->attention_norm = add_layer(gpt, l, "attention_norm", C, 0, SPLIT_TOKENS, init.gain);
        b->q = add_layer(gpt, l, "q", C, C, SPLIT_ROWS, init.qk);
        b->k = add_layer(gpt, l, "k", kv_width, C, SPLIT_ROWS, init.qk);
        b->v = add_layer(gpt, l, "v", kv_width, C, SPLIT_ROWS, init.matrix);
        b->attention_out = add_layer(gpt, l, "attention_out", C, C, SPLIT_COLS, init.residual);
        b->mlp_norm = add_layer(gpt, l, "mlp_norm", C, 0, SPLIT_TOKENS, init.gain);
        if (o->arch == ARCH_LLAMA) {
            b->gate = add_layer(gpt, l, "gate", o->hidden, C, SPLIT_ROWS, init.matrix);
        }
        b->up = add_layer(gpt, l, "up", o->hidden, C, SPLIT_ROWS, init.matrix);
        b->down = add_layer(gpt, l, "down", C, o->hidden, SPLIT_COLS, init.residual);
    }
    w->final_norm = add_layer(gpt, -1, "final_norm", C, 0, SPLIT_TOKENS, init.gain);
    w->head.weight = w->tokens;
    if (o->untied) {
        w->head.weight =
            params_add(params, "head.", "weight", o->vocab, C, SPLIT_ROWS, init.matrix);
    }
}

static NormActivations place_norm(const NormShape* shape, Arena* arena) {
    NormActivations norm;
    norm.residual = TAKE(arena, floatX, shape->tokens * shape->channels);
    norm.out = TAKE(arena, floatX, shape->tokens * shape->channels);
    norm.stats = TAKE(arena, float, shape->tokens * 2);
    return norm;
}

// Lays out all the memory of a run. Given an arena without a base, it only measures.
static void gpt_place(GPT* gpt, Arena* arena) {
    const Options* o = gpt->options;
    const BlockWeights* block = gpt->weights.blocks;
    const int64_t N = gpt->N;
    const int64_t C = gpt->C;
    const int64_t Q = block->q.weight->rows;
    const int64_t KV = block->k.weight->rows;
    const int64_t F = block->up.weight->rows;
    const int64_t gate_width = block->gate.weight ? F : 0;
    const int head_size = (int)(C / o->heads);
    Activations* a = &gpt->acts;

    params_place(&gpt->params, arena);
    gpt->size.parameter_bytes = arena->used;

    gpt->totals = TAKE(arena, Totals, 1);
    a->inputs = TAKE(arena, int32_t, N);
    a->targets = TAKE(arena, int32_t, N);
    a->positions = TAKE(arena, int32_t, gpt->weights.positions ? N : 0);
    a->angles = TAKE(arena, float, gpt->weights.positions ? 0 : N* head_size);
    cp_place(&gpt->cp, arena, head_size);
    for (BlockActivations* b = a->blocks; b < a->blocks + o->layers; b++) {
        b->attention_norm = place_norm(&gpt->norm, arena);
        b->qkv = cp_place_layer(&gpt->cp, arena);
        b->attended = TAKE(arena, floatX, N * Q);
        b->mlp_norm = place_norm(&gpt->norm, arena);
        b->gate = TAKE(arena, floatX, N * gate_width);
        b->up = TAKE(arena, floatX, N * F);
        b->hidden = TAKE(arena, floatX, N * F);
    }
    a->final_norm = place_norm(&gpt->norm, arena);

    a->branch = TAKE(arena, floatX, N * C);
    a->gathered = TAKE(arena, floatX, o->sp ? N * C : 0);
    a->dgathered = TAKE(arena, floatX, o->sp ? N * C : 0);
    a->logits = TAKE(arena, floatX, gpt->chunk * gpt->weights.head.weight->rows);
    a->logit_stats = TAKE(arena, float, o->tp * gpt->chunk * 2);
    a->losses = TAKE(arena, float, gpt->chunk);
    a->dresidual = TAKE(arena, floatX, gpt->norm.tokens * C);
    a->dnormed = TAKE(arena, floatX, N * C);
    a->dattended = TAKE(arena, floatX, N * Q);
    a->dqkv.q = TAKE(arena, floatX, N * Q);
    a->dqkv.kv = TAKE(arena, floatX, 2 * N * KV);
    a->dgate = TAKE(arena, floatX, N * gate_width);
    a->dhidden = TAKE(arena, floatX, N * F);
    gpt->size.activation_bytes = arena->used - gpt->size.parameter_bytes;
}

// A rank holds the same positions in every micro-batch. They are positions in the whole row, not
// in the rank's share of it. Angles are worked out in double: fp32 is off by 0.06 at position 1M.
static void gpt_set_positions(GPT* gpt) {
    const Layout* layout = &gpt->cp.layout;
    const int64_t half = gpt->cp.shape.head_size / 2;
    int32_t* positions = (int32_t*)host_alloc(gpt->N * (int64_t)sizeof(int32_t));
    for (int64_t i = 0; i < gpt->N; i++) {
        int64_t position = cp_token(&gpt->cp, i) % layout->padded_length;
        positions[i] = (int32_t)(position < layout->length ? position : 0);
    }
    if (gpt->weights.positions) {
        device_upload(gpt->acts.positions, positions, gpt->N * (int64_t)sizeof(int32_t));
    } else {
        const int64_t bytes = gpt->N * 2 * half * (int64_t)sizeof(float);
        float* angles = (float*)host_alloc(bytes);
        double frequencies[MAX_HEAD_SIZE / 2];
        for (int64_t d = 0; d < half; d++) {
            frequencies[d] = pow(gpt->options->rope_theta, -(double)d / (double)half);
        }
        for (int64_t i = 0; i < gpt->N; i++) {
            for (int64_t d = 0; d < half; d++) {
                angles[2 * half * i + d] = (float)cos(positions[i] * frequencies[d]);
                angles[2 * half * i + half + d] = (float)sin(positions[i] * frequencies[d]);
            }
        }
        device_upload(gpt->acts.angles, angles, bytes);
        free(angles);
    }
    free(positions);
}

// Works out every shape and size, and allocates nothing on the device.
static void gpt_plan(GPT* gpt, const Options* o, Mesh* mesh) {
    memset(gpt, 0, sizeof *gpt);
    gpt->options = o;
    gpt->mesh = mesh;

    const int sp = o->sp ? mesh->tp.size : 1;
    ContextParallel* cp = &gpt->cp;
    cp->ring = &mesh->ring;
    cp->ulysses = &mesh->ulysses;
    cp->all_gather = o->cp_scheme == SCHEME_MEGATRON && o->cp_comm == TRANSPORT_ALL_GATHER &&
                     mesh->ring.size > 1;
    cp->layout = layout_make((LayoutKind)o->cp_layout, mesh->ring.size, mesh->ulysses.size * sp,
                             o->batch, o->seq_len);
    cp->heads = (int)(o->heads / o->tp);
    cp->kv_heads = (int)(o->kv_heads / o->tp);

    gpt->N = cp->layout.tokens / mesh->ulysses.size;
    gpt->C = o->channels;
    gpt->chunk = min64(gpt->N, o->loss_chunk);
    const NormShape norm = {gpt->N / sp, gpt->C, o->arch != ARCH_LLAMA, (float)o->norm_eps};
    gpt->norm = norm;

    gpt_declare(gpt);
    gpt->size.parameters = params_total(&gpt->params);
    gpt->acts.blocks = (BlockActivations*)host_alloc(o->layers * (int64_t)sizeof(BlockActivations));
    Arena measure = {NULL, 0};
    gpt_place(gpt, &measure);
}

static void gpt_allocate(GPT* gpt) {
    const int64_t bytes = gpt->size.parameter_bytes + gpt->size.activation_bytes;
    if (bytes > device_bytes_available()) {
        fail("this run needs %s on a rank (%s of it for activations), and a rank can have %s; "
             "lower -b or -t, or spread it over more devices with --cp, --tp and -z 1",
             text_bytes((double)bytes).text, text_bytes((double)gpt->size.activation_bytes).text,
             text_bytes((double)device_bytes_available()).text);
    }
    gpt->memory = (char*)device_alloc(bytes);
    device_fill(gpt->memory, 0xff, bytes);  // NaN, so that reading what nothing wrote will show
    Arena arena = {gpt->memory, 0};
    gpt_place(gpt, &arena);
    gpt_set_positions(gpt);
}

static void gpt_free(GPT* gpt) {
    device_free(gpt->memory);
    params_free(&gpt->params);
    free(gpt->weights.blocks);
    free(gpt->acts.blocks);
    free(gpt->cp.ranges);
}

// =============================================================================================
// Its layers, forward and backward side by side

static void linear_forward(const GPT* gpt, floatX* out, const floatX* x, Layer layer, int64_t n) {
    // The TP ranks' partial sums must get the bias once, not once each.
    const Tensor* w = layer.weight;
    bool adds_bias = layer.bias && (w->split != SPLIT_COLS || gpt->mesh->tp.rank == 0);
    matmul_forward(out, x, w->weight, adds_bias ? layer.bias->weight : NULL, n, w->rows, w->cols);
}

enum { SET_DX, ADD_TO_DX };

static void linear_backward(floatX* dx, int mode, const floatX* dout, const floatX* x, Layer layer,
                            int64_t n) {
    const Tensor* w = layer.weight;
    matmul_backward(dx, mode == ADD_TO_DX, w->grad, layer.bias ? layer.bias->grad : NULL, dout, x,
                    w->weight, n, w->rows, w->cols);
}

// A norm's output for all N tokens. SP keeps only its own, and so gathers again going backward.
static const floatX* normed(GPT* gpt, const NormActivations* norm) {
    return tp_gather(gpt->mesh, gpt->acts.gathered, norm->out, gpt->N * gpt->C);
}

// Adds the last sublayer's branch to the residual stream, and normalizes it for the next one.
// All of TP's traffic between sublayers is here.
static const floatX* add_and_norm_forward(GPT* gpt, const NormActivations* norm, Layer layer,
                                          const floatX* residual) {
    const floatX* branch = tp_reduce(gpt->mesh, gpt->acts.branch, gpt->N * gpt->C);
    residual_norm_forward(norm->out, norm->residual, norm->stats, residual, branch,
                          layer.weight->weight, layer.bias ? layer.bias->weight : NULL, &gpt->norm);
    return normed(gpt, norm);
}

// Takes dnormed into dresidual, which is also the gradient of the branch, and returns that.
static const floatX* add_and_norm_backward(GPT* gpt, const NormActivations* norm, Layer layer) {
    const Activations* a = &gpt->acts;
    const floatX* dout = tp_reduce(gpt->mesh, a->dnormed, gpt->N * gpt->C);
    residual_norm_backward(a->dresidual, layer.weight->grad, layer.bias ? layer.bias->grad : NULL,
                           dout, norm->residual, norm->stats, layer.weight->weight, &gpt->norm);
    return tp_gather(gpt->mesh, a->dgathered, a->dresidual, gpt->N * gpt->C);
}

static void rotate_q_and_k(const GPT* gpt, Qkv qkv, bool backward) {
    const ContextParallel* cp = &gpt->cp;
    if (gpt->acts.angles) {
        rope(qkv.q, gpt->acts.angles, gpt->N, cp->heads, cp->shape.head_size, backward);
        rope(qkv.kv, gpt->acts.angles, gpt->N, cp->kv_heads, cp->shape.head_size, backward);
    }
}

static void self_attention_forward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                                   const floatX* x) {
    const int64_t N = gpt->N;
    const Qkv qkv = a->qkv.local;
    linear_forward(gpt, qkv.q, x, w->q, N);
    linear_forward(gpt, qkv.kv, x, w->k, N);
    linear_forward(gpt, qkv.kv + N * w->k.weight->rows, x, w->v, N);
    rotate_q_and_k(gpt, qkv, false);
    cp_attention_forward(&gpt->cp, a->attended, &a->qkv);  // the only place where tokens meet
    linear_forward(gpt, gpt->acts.branch, a->attended, w->attention_out, N);
}

static void self_attention_backward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                                    const floatX* dbranch) {
    const int64_t N = gpt->N;
    const Qkv dqkv = gpt->acts.dqkv;
    floatX* dx = gpt->acts.dnormed;
    linear_backward(gpt->acts.dattended, SET_DX, dbranch, a->attended, w->attention_out, N);
    cp_attention_backward(&gpt->cp, dqkv, gpt->acts.dattended, a->attended, &a->qkv);
    rotate_q_and_k(gpt, dqkv, true);
    const floatX* x = normed(gpt, &a->attention_norm);
    linear_backward(dx, SET_DX, dqkv.kv + N * w->k.weight->rows, x, w->v, N);
    linear_backward(dx, ADD_TO_DX, dqkv.kv, x, w->k, N);
    linear_backward(dx, ADD_TO_DX, dqkv.q, x, w->q, N);
}

static void mlp_forward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                        const floatX* x) {
    const int64_t N = gpt->N;
    linear_forward(gpt, a->up, x, w->up, N);
    if (w->gate.weight) {
        linear_forward(gpt, a->gate, x, w->gate, N);
        swiglu_forward(a->hidden, a->gate, a->up, N * w->up.weight->rows);
    } else {
        gelu_forward(a->hidden, a->up, N * w->up.weight->rows);
    }
    linear_forward(gpt, gpt->acts.branch, a->hidden, w->down, N);
}

static void mlp_backward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                         const floatX* dbranch) {
    const int64_t N = gpt->N;
    floatX* dhidden = gpt->acts.dhidden;  // the activation's backward turns it into dup
    floatX* dx = gpt->acts.dnormed;
    linear_backward(dhidden, SET_DX, dbranch, a->hidden, w->down, N);
    const floatX* x = normed(gpt, &a->mlp_norm);
    if (w->gate.weight) {
        swiglu_backward(dhidden, gpt->acts.dgate, a->gate, a->up, N * w->up.weight->rows);
        linear_backward(dx, SET_DX, gpt->acts.dgate, x, w->gate, N);
    } else {
        gelu_backward(dhidden, a->up, N * w->up.weight->rows);
    }
    linear_backward(dx, w->gate.weight ? ADD_TO_DX : SET_DX, dhidden, x, w->up, N);
}

// =============================================================================================
// The whole model

// Returns the last hidden states, (N, C).
static const floatX* gpt_forward(GPT* gpt) {
    const Weights* w = &gpt->weights;
    const Activations* a = &gpt->acts;

    // Each TP rank looks up the ids that it holds, so this too is a partial sum.
    embedding_forward(a->branch, false, w->tokens->weight, a->inputs, w->tokens->held, gpt->N,
                      gpt->C);
    if (w->positions) {
        embedding_forward(a->branch, true, w->positions->weight, a->positions, w->positions->held,
                          gpt->N, gpt->C);
    }
    const floatX* residual = NULL;
    for (int64_t l = 0; l < gpt->options->layers; l++) {
        const BlockWeights* bw = &w->blocks[l];
        const BlockActivations* ba = &a->blocks[l];
        const floatX* x;

        x = add_and_norm_forward(gpt, &ba->attention_norm, bw->attention_norm, residual);
        self_attention_forward(gpt, ba, bw, x);

        x = add_and_norm_forward(gpt, &ba->mlp_norm, bw->mlp_norm, ba->attention_norm.residual);
        mlp_forward(gpt, ba, bw, x);

        residual = ba->mlp_norm.residual;
    }
    return add_and_norm_forward(gpt, &a->final_norm, w->final_norm, residual);
}

// Adds the tokens' losses to the total. All the logits would outweigh the rest of the model, so
// they exist for one chunk of tokens at a time, and that chunk's backward pass follows at once.
// `scale` is the weight of one token in the loss; with 0 there is no backward pass.
static void gpt_loss(GPT* gpt, const floatX* x, float scale) {
    const Activations* a = &gpt->acts;
    const Layer head = gpt->weights.head;
    const IdRange held = head.weight->held;
    Group* tp = &gpt->mesh->tp;

    for (int64_t at = 0; at < gpt->N; at += gpt->chunk) {
        const int64_t n = min64(gpt->chunk, gpt->N - at);
        linear_forward(gpt, a->logits, x + at * gpt->C, head, n);

        // The softmax spans the TP ranks, which exchange two numbers a token, not their logits.
        cross_entropy_forward(a->logit_stats + tp->rank * n * 2, a->logits, a->targets + at, held,
                              n, head.weight->rows);
        comm_all_gather(tp, a->logit_stats, n * 2, DTYPE_F32);
        comm_wait();
        cross_entropy_backward(a->logits, a->losses, a->logit_stats, tp->size, a->targets + at,
                               held, scale, n, head.weight->rows);
        if (tp->rank == 0) {
            add_sum(&gpt->totals->loss, a->losses, n);
        }
        if (scale != 0) {
            linear_backward(a->dnormed + at * gpt->C, SET_DX, a->logits, x + at * gpt->C, head, n);
        }
    }
}

// Adds to the gradients. In a step's last micro-batch, each block's gradients are final once it is
// done, and start on their way to the other ranks while the earlier blocks compute.
static void gpt_backward(GPT* gpt, bool last) {
    const Weights* w = &gpt->weights;
    const Activations* a = &gpt->acts;
    Params* params = &gpt->params;
    const Tensor* reduced = params->tensors + params->count;  // from here to the table's end

    device_fill(a->dresidual, 0, gpt->norm.tokens * gpt->C * (int64_t)sizeof(floatX));
    const floatX* dbranch = add_and_norm_backward(gpt, &a->final_norm, w->final_norm);
    for (int64_t l = gpt->options->layers - 1; l >= 0; l--) {
        const BlockWeights* bw = &w->blocks[l];
        const BlockActivations* ba = &a->blocks[l];

        mlp_backward(gpt, ba, bw, dbranch);
        dbranch = add_and_norm_backward(gpt, &ba->mlp_norm, bw->mlp_norm);

        self_attention_backward(gpt, ba, bw, dbranch);
        dbranch = add_and_norm_backward(gpt, &ba->attention_norm, bw->attention_norm);

        if (last) {
            optimizer_reduce(params, bw->attention_norm.weight, reduced);
            reduced = bw->attention_norm.weight;
        }
    }
    if (w->positions) {
        embedding_backward(w->positions->grad, dbranch, a->positions, w->positions->held, gpt->N,
                           gpt->C);
    }
    embedding_backward(w->tokens->grad, dbranch, a->inputs, w->tokens->held, gpt->N, gpt->C);
    if (last) {
        optimizer_reduce(params, params->tensors, reduced);
    }
}

// This rank's FLOPs in a micro-batch's attention. Pairs that the mask hides do not count.
static double gpt_attention_flops(const GPT* gpt, bool with_backward) {
    const AttentionShape* s = &gpt->cp.shape;
    double a_pair = attention_flops(s->head_size, false) +
                    (with_backward ? attention_flops(s->head_size, true) : 0);
    int64_t pairs = 0;
    for (int owner = 0; owner < gpt->mesh->ring.size; owner++) {
        pairs += gpt->cp.ranges[owner].pairs;
    }
    return a_pair * (double)pairs * s->heads * (double)gpt->options->layers;
}

// =============================================================================================
// Training

typedef struct {
    Options options;
    Safetensors source;  // the file that the run starts from, if any
    bool resumed;
    Mesh mesh;
    GPT gpt;
    DataLoader train, val;
    int64_t step;            // steps done
    double attention_flops;  // of this rank, in the last pass over rows
    FILE* log;
} Trainer;

static int64_t rows_per_step(const Options* o) {
    return o->tokens_per_step / o->seq_len;
}

// Runs the rows [first, end) through the model, a micro-batch at a time, and leaves their summed
// loss in the totals. To train, it also leaves the gradients of their mean loss, and that norm.
static void run_rows(Trainer* t, const DataLoader* data, int64_t first, int64_t end, bool train) {
    const Options* o = &t->options;
    const Mask mask = {o->window, (int32_t)(o->doc_mask ? o->eot : -1)};
    const int64_t stride = o->batch * t->mesh.dp.size;
    GPT* gpt = &t->gpt;
    const int64_t pitch = gpt->cp.layout.padded_length;
    int32_t* inputs = (int32_t*)host_alloc(2 * o->batch * pitch * (int64_t)sizeof(int32_t));
    int32_t* targets = inputs + o->batch * pitch;

    progress_begin(train ? "step" : "val", t->step + train, ceil_div(end - first, stride));
    device_fill(gpt->totals, 0, sizeof(Totals));
    if (train) {
        optimizer_zero_grads(&gpt->params);
    }
    t->attention_flops = 0;
    for (int64_t row = first; row < end; row += stride) {
        trace_phase("data");
        dataloader_fill(data, inputs, targets, o->batch, pitch, row + t->mesh.dp.rank * o->batch,
                        end);
        cp_load_batch(&gpt->cp, gpt->acts.inputs, gpt->acts.targets, inputs, targets, mask);
        progress_micro_batch(gpt_attention_flops(gpt, train));
        t->attention_flops += gpt_attention_flops(gpt, train);

        trace_phase("forward");
        const floatX* hidden = gpt_forward(gpt);
        trace_phase("loss");  // every token weighs the same, in whichever rank and micro-batch
        gpt_loss(gpt, hidden, train ? 1 / (float)o->tokens_per_step : 0);
        if (train) {
            trace_phase("backward");
            gpt_backward(gpt, row + stride >= end);
        }
    }
    trace_phase("totals");
    if (train) {
        optimizer_add_squares(&gpt->params, &gpt->totals->grad_squares);
    }
    comm_all_reduce(&t->mesh.world, gpt->totals, 2, DTYPE_F64);
    comm_wait();
    trace_phase(NULL);
    free(inputs);
}

// The first point at which the host waits for the device.
static Totals read_totals(const GPT* gpt) {
    Totals totals;
    device_download(&totals, gpt->totals, sizeof totals);
    trace_flush();
    return totals;
}

static void compute_gradients(Trainer* t) {
    const int64_t rows = rows_per_step(&t->options);
    run_rows(t, &t->train, t->step * rows, (t->step + 1) * rows, true);
}

static void update_weights(Trainer* t) {
    trace_phase("update");
    optimizer_update(&t->gpt.params, &t->options, t->step, &t->gpt.totals->grad_squares);
    trace_phase(NULL);
    t->step++;
}

static uint64_t batch_hash(const Trainer* t) {
    const int64_t rows = rows_per_step(&t->options);
    return dataloader_hash(&t->train, t->step * rows, (t->step + 1) * rows);
}

// Between compute_gradients and update_weights.
static void dump_gradients(Trainer* t) {
    const Options* o = &t->options;
    const double loss = read_totals(&t->gpt).loss / (double)o->tokens_per_step;
    Metadata metadata = {NULL, 0};
    metadata_set(&metadata, "loss", "%s", text_exact(loss).text);
    metadata_set(&metadata, "precision", "%s", PRECISION_NAME);
    metadata_set(&metadata, "weights_hash", "%" PRIu64, params_hash(&t->gpt.params));
    metadata_set(&metadata, "batch_hash", "%" PRIu64, batch_hash(t));
    checkpoint_write(o->dump_grads, &t->gpt.params, o, CONTENT_GRADIENTS, &metadata);
    metadata_free(&metadata);
    say("wrote %s", o->dump_grads);
}

// Takes over the training data, and builds the model. The settings are already resolved.
static void trainer_start(Trainer* t, TokenStream tokens) {
    Options* o = &t->options;
    t->train = dataloader_for_training(tokens, o);
    if (o->val) {
        t->val = dataloader_for_validation(tokens_open(o->val, o->vocab), o);
    }
    if (o->steps == UNSET) {
        o->steps = max64(1, t->train.rows / rows_per_step(o));
    }
    if (t->resumed) {
        t->step = (int64_t)checkpoint_number(&t->source, "step");
        if (checkpoint_number(&t->source, "data_hash") != t->train.survey.hash) {
            fail("the training data (%" PRId64 " tokens) is not what %s was trained on (%" PRIu64
                 " tokens); to train on other data, start a new run from that file with -e and a "
                 "new -o",
                 tokens.count, t->source.path, checkpoint_number(&t->source, "data_tokens"));
        }
    }

    const BackendOptions backend = settings_for_backend(o, progress_advance);
    backend_start(&backend);
    t->mesh = mesh_make(o, job_rank(), job_size());
    mesh_connect(&t->mesh);
    gpt_plan(&t->gpt, o, &t->mesh);
    report_start(o, &t->mesh, &t->gpt.size, &t->train, o->val ? &t->val : NULL);
    gpt_allocate(&t->gpt);
    if (t->source.file) {
        checkpoint_load(&t->gpt.params, &t->source,
                        t->resumed ? CONTENT_CHECKPOINT : CONTENT_WEIGHTS);
        say("%s %s", t->resumed ? "resumes  from" : "weights  from", t->source.path);
    } else {
        params_initialize(&t->gpt.params, o->seed);
    }
    safetensors_close(&t->source);

    t->log = rundir_open_log(o->out, t->step);
    if (o->dump_grads && job_rank() == 0) {
        NewFile probe = file_create(o->dump_grads);  // fail now rather than after a long step
        file_discard(&probe);
    }
    trace_open(o->trace);
}

static void trainer_finish(Trainer* t) {
    if (t->log) {
        fclose(t->log);
    }
    read_totals(&t->gpt);  // for the trace's last spans
    trace_close();
    gpt_free(&t->gpt);
    comm_disconnect_all();
    backend_finish();
    tokens_close(&t->train.stream);
    tokens_close(&t->val.stream);
    options_free(&t->options);
}

#ifndef TESTING  // test_gpt_cp.cu includes this file, and has a main of its own

// The FLOPs of one token's matrix products: 2 a weight forward, and 4 backward.
static double gpt_matmul_flops(const GPT* gpt) {
    const Weights* w = &gpt->weights;
    double weights = 0;
    for (const Tensor* t = gpt->params.tensors; t < gpt->params.tensors + gpt->params.count; t++) {
        bool only_looked_up = t == w->positions || (t == w->tokens && t != w->head.weight);
        weights +=
            t->shape.dims == 2 && !only_looked_up ? (double)(t->shape.rows * t->shape.cols) : 0;
    }
    return 6 * weights;
}

static void train_step(Trainer* t, bool dump) {
    const Options* o = &t->options;
    const double start = now_seconds();
    t->mesh.ring.bytes_sent = 0;
    t->mesh.ulysses.bytes_sent = 0;

    compute_gradients(t);
    if (dump) {
        dump_gradients(t);
    }
    update_weights(t);

    const Totals totals = read_totals(&t->gpt);
    StepResult r;
    r.step = t->step;
    r.epoch = (t->step * rows_per_step(o) - 1) / t->train.rows + 1;
    r.loss = totals.loss / (double)o->tokens_per_step;
    r.grad_norm = sqrt(totals.grad_squares);
    r.lr = optimizer_learning_rate(o, t->step - 1);
    r.cp_bytes = (int64_t)job_max((double)(t->mesh.ring.bytes_sent + t->mesh.ulysses.bytes_sent));
    r.attention_flops = job_sum(t->attention_flops);
    r.matmul_flops = gpt_matmul_flops(&t->gpt) * (double)o->tokens_per_step;
    r.seconds = now_seconds() - start;
    if (!isfinite(r.loss) || !isfinite(r.grad_norm)) {
        fail("step %" PRId64 " has loss %g and gradient norm %g, so training stops without saving "
             "it; try a lower -l, or a warm-up with -u",
             r.step, r.loss, r.grad_norm);
    }
    report_step(o, &r, t->log);
}

static void validate(Trainer* t) {
    const Options* o = &t->options;
    const int64_t limit = o->val_batches ? o->val_batches * rows_per_step(o) : INT64_MAX;
    const int64_t rows = min64(t->val.rows, limit);
    const int64_t targets = min64(rows * o->seq_len, t->val.stream.count - 1);
    run_rows(t, &t->val, 0, rows, false);
    report_validation(t->step, read_totals(&t->gpt).loss / (double)targets, targets, t->log);
}

static void save_checkpoint(Trainer* t) {
    const Options* o = &t->options;
    Metadata metadata = {NULL, 0};
    metadata_set(&metadata, "step", "%" PRId64, t->step);
    metadata_set(&metadata, "data_row", "%" PRId64, t->step * rows_per_step(o));
    metadata_set(&metadata, "data_tokens", "%" PRId64, t->train.stream.count);
    metadata_set(&metadata, "data_hash", "%" PRIu64, t->train.survey.hash);
    char* path = rundir_checkpoint_path(o->out, t->step);
    checkpoint_write(path, &t->gpt.params, o, CONTENT_CHECKPOINT, &metadata);
    rundir_prune(o->out, o->keep);
    say("saved %s", path);
    free(path);
    metadata_free(&metadata);
}

static bool is_due(int64_t step, int64_t every) {
    return every > 0 && step % every == 0;
}

int main(int argc, char** argv) {
    (void)argc;
    static Trainer trainer;
    Trainer* t = &trainer;
    const Options* o = &t->options;

    job_start();
    options_parse(&t->options, argv, false);
    t->resumed = settings_resolve(&t->options, &t->source, job_size());
    trainer_start(t, tokens_open(o->train, o->vocab));

    const int64_t first_step = t->step;
    const bool finished = t->resumed && t->step >= o->steps;
    if (finished) {
        say("the run has done its %" PRId64 " steps; a larger -x continues it", t->step);
    }
    for (bool last = finished; !last;) {
        if (t->step < o->steps) {  // -x 0 only saves and validates
            train_step(t, o->dump_grads && t->step == first_step);
        }
        last = t->step == o->steps;
        if (o->out && (last || is_due(t->step, o->checkpoint_every))) {
            save_checkpoint(t);
        }
        if (o->val && (last || is_due(t->step, o->val_every))) {
            validate(t);
        }
    }

    trainer_finish(t);
    job_finish();
    return 0;
}

#endif
