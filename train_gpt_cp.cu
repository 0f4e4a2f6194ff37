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
#include "llmc/plan.h"
#include "llmc/report.h"
#include "llmc/rope.h"
#include "llmc/rundir.h"
#include "llmc/sampler.h"
#include "llmc/settings.h"
#include "llmc/stop.h"
#include "llmc/trace.h"
#include "llmc/watchdog.h"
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

// What a block's backward pass needs from its forward pass.
typedef struct {
    NormActivations attention_norm, mlp_norm;
    CpLayer qkv;
    floatX* attended;            // (N, Q)
    floatX *gate, *up, *hidden;  // (MLP tile, F)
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
    float *logit_stats, *losses;   // (TP, chunk, 2) and (N)
    floatX* dresidual;             // (S, C)
    floatX* dnormed;               // (N, C)
    floatX* dattended;             // (N, Q)
    Qkv dqkv;
    floatX *dgate, *dhidden;  // (MLP tile, F)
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
    int64_t lasting_bytes;  // of that memory, before the space that the two passes share
    ModelSize size;
    int32_t *inputs, *targets;  // on the host: the whole micro-batch
    int64_t N, C;
    int64_t chunk, mlp_tile;  // the tokens that the loss and the MLP take at a time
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

    *params = params_make(gpt->mesh, o, (int)(16 * o->layers + 5));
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

static void place_residual(const GPT* gpt, NormActivations* norm, Arena* arena) {
    norm->residual = TAKE(arena, floatX, gpt->norm.tokens * gpt->C);
    norm->stats = TAKE(arena, float, gpt->norm.tokens * 2);
}

// What a block does not keep, it shares with the first, and the backward pass computes it again.
// Attention's output is always kept, so the O(T^2) work is never repeated.
static void place_block(GPT* gpt, int64_t l, Arena* arena) {
    const Options* o = gpt->options;
    const BlockWeights* w = &gpt->weights.blocks[l];
    const int64_t mlp = gpt->mlp_tile * w->up.weight->rows;
    const int64_t dropped = l == 0 ? 0 : o->eval ? 3 : o->recompute;
    BlockActivations* b = &gpt->acts.blocks[l];
    *b = gpt->acts.blocks[0];
    if (dropped < 3) {
        place_residual(gpt, &b->attention_norm, arena);
        cp_place_lse(&gpt->cp, &b->qkv, arena);
        b->attended = TAKE(arena, floatX, gpt->N * w->q.weight->rows);
    }
    if (dropped < 2) {  // what takes a matrix product to make
        cp_place_qkv(&gpt->cp, &b->qkv, arena);
        place_residual(gpt, &b->mlp_norm, arena);
        b->gate = TAKE(arena, floatX, w->gate.weight ? mlp : 0);
        b->up = TAKE(arena, floatX, mlp);
    }
    if (dropped < 1) {  // what is made element by element
        b->hidden = TAKE(arena, floatX, mlp);
    }
    b->attention_norm.out = b->mlp_norm.out = gpt->acts.final_norm.out;
    if (!o->recompute && !o->eval) {
        b->attention_norm.out = TAKE(arena, floatX, gpt->norm.tokens * gpt->C);
        b->mlp_norm.out = TAKE(arena, floatX, gpt->norm.tokens * gpt->C);
    }
}

// Lays out all the memory of a run, for micro-batches of this shape. Before there is any memory,
// it only measures. Returns the arenas, for their sizes.
static Arenas gpt_place(GPT* gpt, int64_t rows, int64_t length) {
    const Options* o = gpt->options;
    const int sp = o->sp ? gpt->mesh->tp.size : 1;
    const int ulysses = gpt->mesh->ulysses.size;
    gpt->cp.layout =
        layout_make((LayoutKind)o->cp_layout, gpt->mesh->ring.size, ulysses * sp, rows, length);
    gpt->N = gpt->cp.layout.tokens / ulysses;
    gpt->norm.tokens = gpt->N / sp;
    gpt->chunk = min64(gpt->N, o->loss_chunk);
    gpt->mlp_tile =
        min64(gpt->N, o->recompute == 2 || o->eval ? min64(4 * gpt->chunk, 4096) : gpt->N);

    const BlockWeights* block = gpt->weights.blocks;
    const int64_t N = gpt->N;
    const int64_t C = gpt->C;
    const int64_t Q = block->q.weight->rows;
    const int64_t F = block->up.weight->rows;
    const int64_t head_size = C / o->heads;
    char* shared = gpt->memory ? gpt->memory + gpt->lasting_bytes : NULL;
    Arenas memory = {{gpt->memory, 0}, {shared, 0}, {o->eval ? NULL : shared, 0}};
    Arena* lasting = &memory.lasting;
    Arena* backward = &memory.backward;
    Activations* a = &gpt->acts;

    params_place(&gpt->params, lasting);
    gpt->size.parameter_bytes = lasting->used;

    gpt->totals = TAKE(lasting, Totals, 1);
    a->inputs = TAKE(lasting, int32_t, N);
    a->targets = TAKE(lasting, int32_t, N);
    a->positions = TAKE(lasting, int32_t, gpt->weights.positions ? N : 0);
    a->angles = TAKE(lasting, float, gpt->weights.positions ? 0 : (N * head_size));
    cp_place(&gpt->cp, &memory, (int)head_size);
    place_residual(gpt, &a->final_norm, lasting);
    a->final_norm.out = TAKE(lasting, floatX, gpt->norm.tokens * C);
    for (int64_t l = 0; l < o->layers; l++) {
        place_block(gpt, l, lasting);
    }
    a->branch = TAKE(lasting, floatX, N * C);
    a->gathered = TAKE(lasting, floatX, o->sp ? N * C : 0);
    a->logits = TAKE(lasting, floatX, gpt->chunk * gpt->weights.head.weight->rows);
    a->logit_stats = TAKE(lasting, float, o->tp * gpt->chunk * 2);
    a->losses = TAKE(lasting, float, N);

    a->dgathered = TAKE(backward, floatX, o->sp ? N * C : 0);
    a->dresidual = TAKE(backward, floatX, gpt->norm.tokens * C);
    a->dnormed = TAKE(backward, floatX, N * C);
    a->dattended = TAKE(backward, floatX, N * Q);
    a->dqkv.q = TAKE(backward, floatX, N * Q);
    a->dqkv.kv = TAKE(backward, floatX, 2 * N * block->k.weight->rows);
    a->dgate = TAKE(backward, floatX, block->gate.weight ? gpt->mlp_tile * F : 0);
    a->dhidden = TAKE(backward, floatX, gpt->mlp_tile * F);
    return memory;
}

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

// Works out every shape and size, and allocates nothing on the device.
static void gpt_plan(GPT* gpt, const Options* o, Mesh* mesh) {
    const NormShape norm = {0, o->channels, o->arch != ARCH_LLAMA, (float)o->norm_eps};
    memset(gpt, 0, sizeof *gpt);
    gpt->options = o;
    gpt->mesh = mesh;
    gpt->C = o->channels;
    gpt->norm = norm;
    gpt->cp.ring = &mesh->ring;
    gpt->cp.ulysses = &mesh->ulysses;
    gpt->cp.all_gather = o->cp_scheme == SCHEME_MEGATRON && o->cp_comm == TRANSPORT_ALL_GATHER &&
                         mesh->ring.size > 1;
    gpt->cp.heads = (int)(o->heads / o->tp);
    gpt->cp.kv_heads = (int)(o->kv_heads / o->tp);
    gpt->acts.blocks = (BlockActivations*)host_alloc(o->layers * (int64_t)sizeof(BlockActivations));
    gpt_declare(gpt);

    const Arenas memory = gpt_place(gpt, o->batch, o->seq_len);
    gpt->lasting_bytes = memory.lasting.used;
    gpt->size.parameters = params_total(&gpt->params);
    gpt->size.token_flops = gpt_matmul_flops(gpt);
    gpt->size.layout = gpt->cp.layout;
    gpt->size.heads = gpt->cp.shape.heads;
    gpt->size.ring_bytes = cp_ring_bytes(&gpt->cp);
    gpt->size.ulysses_bytes = cp_ulysses_bytes(&gpt->cp, o->recompute == 2 ? 2 : 1);
    gpt->size.activation_bytes = memory.lasting.used - gpt->size.parameter_bytes +
                                 max64(memory.forward.used, o->eval ? 0 : memory.backward.used);
}

// Readies the model for micro-batches no larger than those that it was planned for. A rank holds
// the same positions in each: positions in the whole row, not in the rank's share of it.
static void gpt_shape(GPT* gpt, int64_t rows, int64_t length) {
    gpt_place(gpt, rows, length);
    const int64_t pitch = gpt->cp.layout.padded_length;
    gpt->inputs = (int32_t*)host_resize(gpt->inputs, 2 * rows * pitch * (int64_t)sizeof(int32_t));
    gpt->targets = gpt->inputs + rows * pitch;

    int32_t* positions = (int32_t*)host_alloc(gpt->N * (int64_t)sizeof(int32_t));
    for (int64_t i = 0; i < gpt->N; i++) {
        const int64_t position = cp_token(&gpt->cp, i) % pitch;
        positions[i] = (int32_t)(position < length ? position : 0);
    }
    if (gpt->weights.positions) {
        device_upload(gpt->acts.positions, positions, gpt->N * (int64_t)sizeof(int32_t));
    } else {
        const int64_t bytes = gpt->N * gpt->cp.shape.head_size * (int64_t)sizeof(float);
        float* angles = (float*)host_alloc(bytes);
        rope_angles(angles, positions, gpt->N, gpt->options);
        device_upload(gpt->acts.angles, angles, bytes);
        free(angles);
    }
    free(positions);
}

static void gpt_free(GPT* gpt) {
    if (gpt->memory) {
        device_free(gpt->memory);
    }
    params_free(&gpt->params);
    free(gpt->weights.blocks);
    free(gpt->acts.blocks);
    free(gpt->cp.ranges);
    free(gpt->inputs);
}

static ModelSize gpt_measure(const Options* o, Mesh* mesh) {
    GPT gpt;
    gpt_plan(&gpt, o, mesh);
    gpt_free(&gpt);
    return gpt.size;
}

static void gpt_allocate(GPT* gpt) {
    const int64_t bytes = gpt->size.parameter_bytes + gpt->size.activation_bytes;
    if (bytes > device_bytes_available()) {
        plan_refuse(gpt->options, gpt_measure, bytes);
    }
    gpt->memory = (char*)device_alloc(bytes);
    device_fill(gpt->memory, 0xff, bytes);  // NaN, so that reading what nothing wrote will show
    gpt_shape(gpt, gpt->options->batch, gpt->options->seq_len);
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

static void normalize(const GPT* gpt, const NormActivations* norm, Layer layer,
                      const floatX* residual, const floatX* branch) {
    residual_norm_forward(norm->out, norm->residual, norm->stats, residual, branch,
                          layer.weight->weight, layer.bias ? layer.bias->weight : NULL, &gpt->norm);
}

// Adds the last sublayer's branch to the residual stream, and normalizes it for the next one.
// All of TP's traffic between sublayers is here.
static const floatX* add_and_norm_forward(GPT* gpt, const NormActivations* norm, Layer layer,
                                          const floatX* residual) {
    normalize(gpt, norm, layer, residual, tp_reduce(gpt->mesh, gpt->acts.branch, gpt->N * gpt->C));
    return tp_gather(gpt->mesh, gpt->acts.gathered, norm->out, gpt->N * gpt->C);
}

// The same output for the backward pass. SP kept only its own tokens of it, and -r none.
static const floatX* normed_again(GPT* gpt, const NormActivations* norm, Layer layer) {
    if (gpt->options->recompute) {
        normalize(gpt, norm, layer, NULL, norm->residual);
    }
    return tp_gather(gpt->mesh, gpt->acts.gathered, norm->out, gpt->N * gpt->C);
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

static void make_qkv(GPT* gpt, const BlockActivations* a, const BlockWeights* w, const floatX* x) {
    const Qkv qkv = a->qkv.local;
    linear_forward(gpt, qkv.q, x, w->q, gpt->N);
    linear_forward(gpt, qkv.kv, x, w->k, gpt->N);
    linear_forward(gpt, qkv.kv + gpt->N * w->k.weight->rows, x, w->v, gpt->N);
    rotate_q_and_k(gpt, qkv, false);
    cp_distribute(&gpt->cp, &a->qkv);
}

static void self_attention_forward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                                   const floatX* x) {
    make_qkv(gpt, a, w, x);
    cp_attention_forward(&gpt->cp, a->attended, &a->qkv);  // the only place where tokens meet
    linear_forward(gpt, gpt->acts.branch, a->attended, w->attention_out, gpt->N);
}

static void self_attention_backward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                                    const floatX* dbranch) {
    const int64_t N = gpt->N;
    const Qkv dqkv = gpt->acts.dqkv;
    floatX* dx = gpt->acts.dnormed;
    const floatX* x = normed_again(gpt, &a->attention_norm, w->attention_norm);
    if (gpt->options->recompute == 2) {
        make_qkv(gpt, a, w, x);
    }
    linear_backward(gpt->acts.dattended, SET_DX, dbranch, a->attended, w->attention_out, N);
    cp_attention_backward(&gpt->cp, dqkv, gpt->acts.dattended, a->attended, &a->qkv);
    rotate_q_and_k(gpt, dqkv, true);
    linear_backward(dx, SET_DX, dqkv.kv + N * w->k.weight->rows, x, w->v, N);
    linear_backward(dx, ADD_TO_DX, dqkv.kv, x, w->k, N);
    linear_backward(dx, ADD_TO_DX, dqkv.q, x, w->q, N);
}

static void mlp_expand(const GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                       const floatX* x, int64_t n) {
    linear_forward(gpt, a->up, x, w->up, n);
    if (w->gate.weight) {
        linear_forward(gpt, a->gate, x, w->gate, n);
    }
}

static void mlp_activate(const BlockActivations* a, const BlockWeights* w, int64_t n) {
    if (w->gate.weight) {
        swiglu_forward(a->hidden, a->gate, a->up, n * w->up.weight->rows);
    } else {
        gelu_forward(a->hidden, a->up, n * w->up.weight->rows);
    }
}

// There is one tile of all N tokens, unless the MLP's activations are not kept.
static void mlp_forward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                        const floatX* x) {
    for (int64_t at = 0; at < gpt->N; at += gpt->mlp_tile) {
        const int64_t n = min64(gpt->mlp_tile, gpt->N - at);
        mlp_expand(gpt, a, w, x + at * gpt->C, n);
        mlp_activate(a, w, n);
        linear_forward(gpt, gpt->acts.branch + at * gpt->C, a->hidden, w->down, n);
    }
}

static void mlp_backward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                         const floatX* dbranch) {
    const int64_t recompute = gpt->options->recompute;
    floatX* dhidden = gpt->acts.dhidden;  // the activation's backward turns it into dup
    const floatX* input;
    if (recompute == 2) {
        linear_forward(gpt, gpt->acts.branch, a->attended, w->attention_out, gpt->N);
        input = add_and_norm_forward(gpt, &a->mlp_norm, w->mlp_norm, a->attention_norm.residual);
    } else {
        input = normed_again(gpt, &a->mlp_norm, w->mlp_norm);
    }
    for (int64_t at = 0; at < gpt->N; at += gpt->mlp_tile) {
        const int64_t n = min64(gpt->mlp_tile, gpt->N - at);
        const floatX* x = input + at * gpt->C;
        floatX* dx = gpt->acts.dnormed + at * gpt->C;
        if (recompute == 2) {
            mlp_expand(gpt, a, w, x, n);
        }
        if (recompute >= 1) {
            mlp_activate(a, w, n);
        }
        linear_backward(dhidden, SET_DX, dbranch + at * gpt->C, a->hidden, w->down, n);
        if (w->gate.weight) {
            swiglu_backward(dhidden, gpt->acts.dgate, a->gate, a->up, n * w->up.weight->rows);
            linear_backward(dx, SET_DX, gpt->acts.dgate, x, w->gate, n);
        } else {
            gelu_backward(dhidden, a->up, n * w->up.weight->rows);
        }
        linear_backward(dx, w->gate.weight ? ADD_TO_DX : SET_DX, dhidden, x, w->up, n);
    }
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
        cross_entropy_backward(a->logits, a->losses + at, a->logit_stats, tp->size, a->targets + at,
                               held, scale, n, head.weight->rows);
        if (scale != 0) {
            linear_backward(a->dnormed + at * gpt->C, SET_DX, a->logits, x + at * gpt->C, head, n);
        }
    }
    if (tp->rank == 0) {
        add_sum(&gpt->totals->loss, a->losses, gpt->N);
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

// Takes the micro-batch in gpt->inputs and gpt->targets. Returns this rank's FLOPs in its
// attention, where pairs that the mask hides do not count.
static double gpt_load(GPT* gpt, bool with_backward) {
    const Options* o = gpt->options;
    const Mask mask = {o->window, (int32_t)(o->doc_mask ? o->eot : -1)};
    const int64_t pairs = cp_load_batch(&gpt->cp, gpt->acts.inputs, gpt->acts.targets, gpt->inputs,
                                        gpt->targets, mask);
    const AttentionShape* s = &gpt->cp.shape;
    const double a_pair = attention_flops(s->head_size, false) +
                          (with_backward ? attention_flops(s->head_size, true) : 0);
    const double flops = a_pair * (double)pairs * s->heads * (double)o->layers;
    progress_micro_batch(flops);
    return flops;
}

// =============================================================================================
// Training

typedef struct {
    Options options;
    Inputs inputs;
    Mesh mesh;
    GPT gpt;
    DataLoader train, val;
    int64_t step;        // steps done
    int64_t saved_step;  // of the last checkpoint, or the step that the run started at
    double saved_at;
    double attention_flops;      // of this rank, in the last pass over rows
    PositionLosses by_position;  // under --eval
    FILE *log, *samples;
} Trainer;

static int64_t rows_per_step(const Options* o) {
    return o->tokens_per_step / o->seq_len;
}

static void add_losses_by_position(Trainer* t) {
    const GPT* gpt = &t->gpt;
    float* losses = (float*)host_alloc(gpt->N * (int64_t)sizeof(float));
    device_download(losses, gpt->acts.losses, gpt->N * (int64_t)sizeof(float));
    for (int64_t i = 0; t->mesh.tp.rank == 0 && i < gpt->N; i++) {
        const int64_t token = cp_token(&gpt->cp, i);
        if (gpt->targets[token] != NO_TARGET) {
            position_losses_add(&t->by_position, token % gpt->cp.layout.padded_length, losses[i]);
        }
    }
    free(losses);
}

// Runs the rows [first, end) through the model, a micro-batch at a time, and leaves their summed
// loss in the totals. To train, it also leaves the gradients of their mean loss, and that norm.
// Returns false if it gave up, because the run must stop.
static bool run_rows(Trainer* t, const DataLoader* data, int64_t first, int64_t end, bool train) {
    const Options* o = &t->options;
    const int64_t stride = o->batch * t->mesh.dp.size;
    GPT* gpt = &t->gpt;

    progress_begin(train ? "step" : "val", t->step + train, ceil_div(end - first, stride));
    device_fill(gpt->totals, 0, sizeof(Totals));
    if (train) {
        optimizer_zero_grads(&gpt->params);
    }
    t->attention_flops = 0;
    for (int64_t row = first; row < end; row += stride) {
        if (stop_now()) {
            trace_phase(NULL);
            return false;
        }
        trace_phase("data");
        dataloader_fill(data, gpt->inputs, gpt->targets, o->batch, gpt->cp.layout.padded_length,
                        row + t->mesh.dp.rank * o->batch, end);
        t->attention_flops += gpt_load(gpt, train);

        trace_phase("forward");
        const floatX* hidden = gpt_forward(gpt);
        trace_phase("loss");  // every token weighs the same, in whichever rank and micro-batch
        gpt_loss(gpt, hidden, train ? 1 / (float)o->tokens_per_step : 0);
        if (train) {
            trace_phase("backward");
            gpt_backward(gpt, row + stride >= end);
        } else if (o->eval) {
            add_losses_by_position(t);
        }
    }
    trace_phase("totals");
    if (train) {
        optimizer_add_squares(&gpt->params, &gpt->totals->grad_squares);
    }
    comm_all_reduce(&t->mesh.world, gpt->totals, 2, DTYPE_F64);
    comm_wait();
    trace_phase(NULL);
    return true;
}

// The first point at which the host waits for the device.
static Totals read_totals(const GPT* gpt) {
    Totals totals;
    device_download(&totals, gpt->totals, sizeof totals);
    trace_flush();
    return totals;
}

static bool compute_gradients(Trainer* t) {
    const int64_t rows = rows_per_step(&t->options);
    return run_rows(t, &t->train, t->step * rows, (t->step + 1) * rows, true);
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
    tokenizer_save(&t->inputs.tokenizer, &metadata);
    checkpoint_write(o->dump_grads, &t->gpt.params, o, CONTENT_GRADIENTS, &metadata);
    metadata_free(&metadata);
    say("wrote %s", o->dump_grads);
}

static void start_data(Trainer* t) {
    Options* o = &t->options;
    const Inputs* in = &t->inputs;
    if (o->val) {
        t->val = dataloader_for_validation(in->val, o);
    }
    if (!o->eval) {
        t->train = dataloader_for_training(in->train, o);
        o->steps = o->steps == UNSET ? max64(1, t->train.rows / rows_per_step(o)) : o->steps;
    }
    if (in->resumes && checkpoint_number(&in->model, "data_hash") != t->train.survey.hash) {
        fail("the training data (%" PRId64 " tokens) is not what %s was trained on (%" PRIu64
             " tokens); to train on other data, start a new run from that file with -e and a "
             "new -o",
             in->train.count, in->model.path, checkpoint_number(&in->model, "data_tokens"));
    }
}

static void start_weights(Trainer* t) {
    const Inputs* in = &t->inputs;
    if (in->model.file) {
        checkpoint_load(&t->gpt.params, &in->model,
                        in->resumes ? CONTENT_CHECKPOINT : CONTENT_WEIGHTS);
        t->step = in->resumes ? checkpoint_count(&in->model, "step") : 0;
        say("%s %s", in->resumes ? "resumes  from" : "weights  from", in->model.path);
    } else {
        params_initialize(&t->gpt.params, t->options.seed);
    }
    safetensors_close(&t->inputs.model);
}

static void start_output(Trainer* t) {
    const Options* o = &t->options;
    rundir_lock(o->out, true);
    const int64_t kept = t->inputs.resumes ? t->step : -1;
    t->log = rundir_open_log(o->out, "log.jsonl", kept);
    t->samples = rundir_open_log(settings_has_samples(o) ? o->out : NULL, "samples.jsonl", kept);
    if (o->dump_grads && job_rank() == 0) {
        NewFile probe = file_create(o->dump_grads);  // fail now rather than after a long step
        file_discard(&probe);
    }
    trace_open(o->trace);
    t->saved_step = t->step;
    t->saved_at = now_seconds();
}

// The settings are already resolved.
static void trainer_start(Trainer* t) {
    const Options* o = &t->options;
    start_data(t);
    const BackendOptions backend = settings_for_backend(o, progress_advance);
    backend_start(&backend);
    t->mesh = mesh_make(o, job_rank(), job_size());
    mesh_connect(&t->mesh);
    gpt_plan(&t->gpt, o, &t->mesh);
    report_start(o, &t->mesh, &t->gpt.size, &t->train, &t->val);
    gpt_allocate(&t->gpt);
    start_weights(t);
    start_output(t);
}

static void trainer_finish(Trainer* t) {
    rundir_close_log(t->log);
    rundir_close_log(t->samples);
    read_totals(&t->gpt);  // for the trace's last spans
    trace_close();
    gpt_free(&t->gpt);
    comm_disconnect_all();
    backend_finish();
    inputs_close(&t->inputs);
    options_free(&t->options);
}

#ifndef TESTING  // test_gpt_cp.cu includes this file, and has a main of its own

// Returns false if it gave up, and left the weights as they were.
static bool train_step(Trainer* t, bool dump) {
    const Options* o = &t->options;
    const double start = now_seconds();
    t->mesh.ring.bytes_sent = 0;
    t->mesh.ulysses.bytes_sent = 0;

    if (!compute_gradients(t)) {
        return false;
    }
    if (dump) {
        dump_gradients(t);
    }
    const Totals totals = read_totals(&t->gpt);
    StepResult r;
    r.step = t->step + 1;
    r.epoch = (r.step * rows_per_step(o) - 1) / t->train.rows + 1;
    r.loss = totals.loss / (double)o->tokens_per_step;
    r.grad_norm = sqrt(totals.grad_squares);
    r.lr = optimizer_learning_rate(o, t->step);
    if (!isfinite(r.loss) || !isfinite(r.grad_norm)) {
        fail("step %" PRId64 " has loss %g and gradient norm %g, so training stops without taking "
             "it; try a lower -l, or a warm-up with -u",
             r.step, r.loss, r.grad_norm);
    }
    update_weights(t);

    r.cp_bytes = (int64_t)job_max((double)(t->mesh.ring.bytes_sent + t->mesh.ulysses.bytes_sent));
    r.attention_flops = job_sum(t->attention_flops);
    r.matmul_flops = t->gpt.size.token_flops * (double)o->tokens_per_step;
    r.seconds = now_seconds() - start;
    report_step(o, &r, t->log);
    return true;
}

static void validate(Trainer* t) {
    const Options* o = &t->options;
    const int64_t limit = o->val_batches ? o->val_batches * rows_per_step(o) : INT64_MAX;
    const int64_t rows = min64(t->val.rows, limit);
    const int64_t targets = min64(rows * o->seq_len, t->val.stream.count - 1);
    if (!run_rows(t, &t->val, 0, rows, false)) {
        return;
    }
    if (o->eval) {
        report_evaluation(o, &t->by_position, t->log);
    } else {
        report_validation(t->step, read_totals(&t->gpt).loss / (double)targets, targets, t->log);
    }
}

// There is no KV cache: each new token takes a forward pass over a row just long enough for all.
static void sample(Trainer* t) {
    const Options* o = &t->options;
    GPT* gpt = &t->gpt;
    const Layout* row = &gpt->cp.layout;
    const Layer head = gpt->weights.head;
    Sampler s = sampler_begin(o, &t->inputs.tokenizer, &t->inputs.prompt, t->step);
    gpt_shape(gpt, 1, min64(o->seq_len, s.end));
    progress_begin("sample", t->step, o->sample_length);
    while (s.count < s.end && !stop_now()) {
        const int64_t last =
            sampler_fill(&s, gpt->inputs, gpt->targets, row->length, row->padded_length);
        gpt_load(gpt, false);
        const floatX* hidden = gpt_forward(gpt);
        const int64_t mine = cp_find(&gpt->cp, last);
        if (mine >= 0) {
            linear_forward(gpt, gpt->acts.logits, hidden + mine * gpt->C, head, 1);
        }
        sampler_choose(&s, mine >= 0 ? gpt->acts.logits : NULL, head.weight->held);
    }
    sampler_finish(&s, t->samples);
    gpt_shape(gpt, o->batch, o->seq_len);
}

static void save_checkpoint(Trainer* t) {
    const Options* o = &t->options;
    const double start = now_seconds();
    Metadata metadata = {NULL, 0};
    metadata_set(&metadata, "step", "%" PRId64, t->step);
    metadata_set(&metadata, "data_row", "%" PRId64, t->step * rows_per_step(o));
    metadata_set(&metadata, "data_tokens", "%" PRId64, t->train.stream.count);
    metadata_set(&metadata, "data_hash", "%" PRIu64, t->train.survey.hash);
    metadata_set(
        &metadata, "trained_length", "%" PRId64,
        max64(t->inputs.trained_length, t->step || !t->inputs.trained_length ? o->seq_len : 0));
    tokenizer_save(&t->inputs.tokenizer, &metadata);
    char* path = rundir_checkpoint_path(o->out, t->step);
    rundir_sync_log(t->log);  // so that the log never ends before the newest checkpoint
    checkpoint_write(path, &t->gpt.params, o, CONTENT_CHECKPOINT, &metadata);
    rundir_prune(o->out, t->step, o->keep);
    t->saved_step = t->step;
    t->saved_at = now_seconds();
    stop_reserve(t->saved_at - start);
    say("saved %s", path);
    free(path);
    metadata_free(&metadata);
}

static bool is_due(int64_t step, int64_t every) {
    return every > 0 && step % every == 0;
}

static bool checkpoint_is_due(const Trainer* t) {
    const Options* o = &t->options;
    const double minutes = o->checkpoint_minutes ? job_max(now_seconds() - t->saved_at) / 60 : 0;
    return is_due(t->step, o->checkpoint_every) || minutes > o->checkpoint_minutes;
}

// These come after the save, so a run that resumes may have yet to do them.
static void validate_and_sample(Trainer* t, bool last, bool resumed) {
    const Options* o = &t->options;
    if (o->val && (last || is_due(t->step, o->val_every)) &&
        !(resumed && rundir_log_has(t->log, t->step, "val_loss"))) {
        validate(t);
    }
    if (settings_has_samples(o) && (last || is_due(t->step, o->sample_every)) && !stop_reason() &&
        !(resumed && rundir_log_has(t->samples, t->step, "prompt"))) {
        sample(t);
    }
}

static void train(Trainer* t) {
    const Options* o = &t->options;
    const int64_t first_step = t->step;
    bool last = t->inputs.resumes && t->step >= o->steps;
    if (last) {
        say("the run has done its %" PRId64 " steps; a larger -x continues it", t->step);
    }
    if (t->inputs.resumes) {
        validate_and_sample(t, last, true);
    }
    // With -x 0 there is no step, but there is a checkpoint.
    while (!last && (o->steps == 0 || train_step(t, o->dump_grads && t->step == first_step))) {
        last = t->step == o->steps;
        if (o->out && (last || checkpoint_is_due(t))) {
            save_checkpoint(t);
        }
        validate_and_sample(t, last, false);
    }
    if (o->out && t->saved_step < t->step) {
        save_checkpoint(t);
    }
}

// A first save may write as little as 100 MB a second, and a peer that is only slow may compute at
// a hundredth of its peak, or 5 GFLOP/s.
static void set_deadlines(const Trainer* t) {
    const Options* o = &t->options;
    const double a_token =
        t->gpt.size.token_flops + 7.0 * (double)(o->layers * o->channels) * (double)o->seq_len;
    const double flops = a_token * (double)(o->batch * o->seq_len) / (double)(o->cp * o->tp);
    stop_reserve(o->out ? 12 * (double)t->gpt.size.parameters / 1e8 : 0);
    watchdog_allow(flops / (backend_peak_flops() ? backend_peak_flops() / 100 : 5e9));
}

int main(int argc, char** argv) {
    (void)argc;
    static Trainer trainer;
    Trainer* t = &trainer;
    const Options* o = &t->options;

    stop_catch_signals();
    job_start();
    if (!options_parse(&t->options, argv, false)) {
        return job_finish(0);
    }
    stop_configure(o->out && !o->eval, o->max_minutes);
    settings_resolve(&t->options, &t->inputs, job_size());
    if (o->plan) {
        plan_print(o, gpt_measure);
        return job_finish(0);
    }
    trainer_start(t);
    set_deadlines(t);

    if (o->eval) {
        validate_and_sample(t, true, false);
    } else {
        train(t);
    }
    if (stop_reason()) {
        say("stopped by %s after step %" PRId64 "%s", stop_reason(), t->step,
            o->out && !o->eval ? "; --resume continues the run" : "");
    }
    trainer_finish(t);
    return job_finish(stop_reason() ? STATUS_UNFINISHED : 0);
}

#endif
