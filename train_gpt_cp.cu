// Trains a GPT at long context, in five parts: the model's tensors, its layers, its forward and
// backward passes, its memory, and the training loop.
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
#include "llmc/cp.h"
#include "llmc/optimizer.h"
#include "llmc/rope.h"
#include "llmc/run/plan.h"
#include "llmc/run/run.h"
#include "llmc/run/sampler.h"
#include "llmc/system/job.h"
#include "llmc/system/stop.h"
#include "llmc/trace.h"
#ifdef __cplusplus
}
#endif

// =============================================================================================
// 1. The model's tensors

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
    double attention_flops;     // of this rank, since gpt_begin_totals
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

// =============================================================================================
// 2. Its layers, forward and backward side by side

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

// Returns the sublayer's input, having made again what -r did not keep.
static const floatX* self_attention_recall(GPT* gpt, const BlockActivations* a,
                                           const BlockWeights* w) {
    const floatX* x = normed_again(gpt, &a->attention_norm, w->attention_norm);
    if (gpt->options->recompute == 2) {
        make_qkv(gpt, a, w, x);
    }
    return x;
}

static void self_attention_backward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                                    const floatX* x, const floatX* dbranch) {
    const int64_t N = gpt->N;
    const Qkv dqkv = gpt->acts.dqkv;
    floatX* dx = gpt->acts.dnormed;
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

static const floatX* mlp_recall(GPT* gpt, const BlockActivations* a, const BlockWeights* w) {
    if (gpt->options->recompute < 2) {
        return normed_again(gpt, &a->mlp_norm, w->mlp_norm);
    }
    linear_forward(gpt, gpt->acts.branch, a->attended, w->attention_out, gpt->N);
    return add_and_norm_forward(gpt, &a->mlp_norm, w->mlp_norm, a->attention_norm.residual);
}

static void mlp_backward(GPT* gpt, const BlockActivations* a, const BlockWeights* w,
                         const floatX* input, const floatX* dbranch) {
    const int64_t recompute = gpt->options->recompute;
    floatX* dhidden = gpt->acts.dhidden;  // the activation's backward turns it into dup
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
// 3. The whole model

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

        mlp_backward(gpt, ba, bw, mlp_recall(gpt, ba, bw), dbranch);
        dbranch = add_and_norm_backward(gpt, &ba->mlp_norm, bw->mlp_norm);

        self_attention_backward(gpt, ba, bw, self_attention_recall(gpt, ba, bw), dbranch);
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

// =============================================================================================
// 4. Its memory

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
// 5. Training

// Takes the micro-batch in gpt->inputs and gpt->targets. Pairs that the mask hides are no FLOPs.
static void gpt_load(GPT* gpt, bool with_backward) {
    const Options* o = gpt->options;
    const Mask mask = {o->window, (int32_t)(o->doc_mask ? o->eot : -1)};
    const int64_t pairs = cp_load_batch(&gpt->cp, gpt->acts.inputs, gpt->acts.targets, gpt->inputs,
                                        gpt->targets, mask);
    const AttentionShape* s = &gpt->cp.shape;
    const double a_pair = attention_flops(s->head_size, false) +
                          (with_backward ? attention_flops(s->head_size, true) : 0);
    const double flops = a_pair * (double)pairs * s->heads * (double)o->layers;
    gpt->attention_flops += flops;
    progress_micro_batch(flops);
}

// Runs the micro-batch that starts at row `first` of `data`, as far as its loss. Each DP group
// takes its own rows of it. Returns false, having done nothing, if the run must stop.
static bool gpt_run(GPT* gpt, const DataLoader* data, int64_t first, int64_t end, float scale) {
    const int64_t rows = gpt->options->batch;
    trace_phase(NULL);
    if (stop_now()) {
        return false;
    }
    trace_phase("data");
    dataloader_fill(data, gpt->inputs, gpt->targets, rows, gpt->cp.layout.padded_length,
                    first + gpt->mesh->dp.rank * rows, end);
    gpt_load(gpt, scale != 0);
    trace_phase("forward");
    const floatX* hidden = gpt_forward(gpt);
    trace_phase("loss");
    gpt_loss(gpt, hidden, scale);
    return true;
}

static void gpt_begin_totals(GPT* gpt) {
    device_fill(gpt->totals, 0, sizeof(Totals));
    gpt->attention_flops = 0;
    gpt->mesh->ring.bytes_sent = 0;
    gpt->mesh->ulysses.bytes_sent = 0;
}

// Sums the totals over the job. This is the one point in a step where the host waits for the
// device.
static Totals gpt_read_totals(GPT* gpt) {
    Totals totals;
    comm_all_reduce(&gpt->mesh->world, gpt->totals, 2, DTYPE_F64);
    comm_wait();
    trace_phase(NULL);
    device_download(&totals, gpt->totals, sizeof totals);
    trace_flush();
    return totals;
}

// Leaves the gradients of the step's mean loss, in which every token weighs the same, whatever its
// rank and micro-batch. Returns false if it gave up.
static bool compute_gradients(Run* run, GPT* gpt, StepResult* result) {
    const Options* o = &run->options;
    const int64_t first = run->step * rows_per_step(o);
    const int64_t end = first + rows_per_step(o);
    const int64_t stride = o->batch * run->mesh.dp.size;

    progress_begin("step", run->step + 1, ceil_div(end - first, stride));
    gpt_begin_totals(gpt);
    optimizer_zero_grads(&gpt->params);
    for (int64_t row = first; row < end; row += stride) {
        if (!gpt_run(gpt, &run->train, row, end, 1 / (float)o->tokens_per_step)) {
            return false;
        }
        trace_phase("backward");
        gpt_backward(gpt, row + stride >= end);
    }
    trace_phase("totals");
    optimizer_add_squares(&gpt->params, &gpt->totals->grad_squares);
    const Totals totals = gpt_read_totals(gpt);
    result->loss = totals.loss / (double)o->tokens_per_step;
    result->grad_norm = sqrt(totals.grad_squares);
    if (o->dump_grads && run->step == run->first_step) {
        run_dump_gradients(run, &gpt->params, result->loss);
    }
    return true;
}

static void update_weights(Run* run, GPT* gpt) {
    trace_phase("update");
    optimizer_update(&gpt->params, &run->options, run->step, &gpt->totals->grad_squares);
    trace_phase(NULL);
    run->step++;
}

static void start(Run* run, GPT* gpt) {
    run_start(run);
    gpt_plan(gpt, &run->options, &run->mesh);
    report_start(&run->options, &run->mesh, &gpt->size, &run->train, &run->val);
    gpt_allocate(gpt);
    run_begin(run, &gpt->params, &gpt->size);
}

#ifndef TESTING  // test_gpt_cp.cu includes this file, and has a main of its own

static void train_step(Run* run, GPT* gpt) {
    const Options* o = &run->options;
    const double begin = now_seconds();
    StepResult r;
    if (!compute_gradients(run, gpt, &r)) {
        return;
    }
    if (!isfinite(r.loss) || !isfinite(r.grad_norm)) {
        fail("step %" PRId64 " has loss %g and gradient norm %g, so training stops without taking "
             "it; try a lower -l, or a warm-up with -u",
             run->step + 1, r.loss, r.grad_norm);
    }
    r.lr = optimizer_learning_rate(o, run->step);
    update_weights(run, gpt);

    r.step = run->step;
    r.epoch = (run->step * rows_per_step(o) - 1) / run->train.rows + 1;
    r.cp_bytes =
        (int64_t)job_max((double)(run->mesh.ring.bytes_sent + run->mesh.ulysses.bytes_sent));
    r.attention_flops = job_sum(gpt->attention_flops);
    r.matmul_flops = gpt->size.token_flops * (double)o->tokens_per_step;
    r.seconds = now_seconds() - begin;
    report_step(o, &r, run->log);
}

static void add_losses_by_position(PositionLosses* sums, const GPT* gpt) {
    float* losses = (float*)host_alloc(gpt->N * (int64_t)sizeof(float));
    device_download(losses, gpt->acts.losses, gpt->N * (int64_t)sizeof(float));
    for (int64_t i = 0; gpt->mesh->tp.rank == 0 && i < gpt->N; i++) {
        const int64_t token = cp_token(&gpt->cp, i);
        if (gpt->targets[token] != NO_TARGET) {
            position_losses_add(sums, token % gpt->cp.layout.padded_length, losses[i]);
        }
    }
    free(losses);
}

static void validate(Run* run, GPT* gpt) {
    const Options* o = &run->options;
    const int64_t rows =
        min64(run->val.rows, o->val_batches ? o->val_batches * rows_per_step(o) : INT64_MAX);
    const int64_t targets = min64(rows * o->seq_len, run->val.stream.count - 1);
    const int64_t stride = o->batch * run->mesh.dp.size;
    Validation result = {run->step, targets};

    progress_begin("val", run->step, ceil_div(rows, stride));
    gpt_begin_totals(gpt);
    for (int64_t row = 0; row < rows; row += stride) {
        if (!gpt_run(gpt, &run->val, row, rows, 0)) {
            return;
        }
        if (o->eval) {
            add_losses_by_position(&result.by_position, gpt);
        }
    }
    result.loss = gpt_read_totals(gpt).loss / (double)targets;
    report_validation(o, &result, run->log);
}

// There is no KV cache: each new token takes a forward pass over a row just long enough for all.
static void sample(Run* run, GPT* gpt) {
    const Options* o = &run->options;
    const Layout* row = &gpt->cp.layout;
    const Layer head = gpt->weights.head;
    Sampler s = sampler_begin(o, &run->inputs.tokenizer, &run->inputs.prompt, run->step);
    gpt_shape(gpt, 1, min64(o->seq_len, s.end));
    progress_begin("sample", run->step, o->sample_length);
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
    sampler_finish(&s, run->samples);
    gpt_shape(gpt, o->batch, o->seq_len);
}

// The save comes first, so that nothing in a validation or a sample can cost a step.
static void after_step(Run* run, GPT* gpt) {
    run_save_if_due(run, &gpt->params);
    if (run_validation_is_due(run)) {
        validate(run, gpt);
    }
    if (run_sample_is_due(run)) {
        sample(run, gpt);
    }
}

int main(int argc, char** argv) {
    (void)argc;
    static Run run;
    static GPT gpt;
    Options* o = &run.options;

    stop_catch_signals();
    job_start();
    if (!options_parse(o, argv, false)) {
        return job_finish(0);
    }
    stop_configure(o->out && !o->eval, o->max_minutes);
    settings_resolve(o, &run.inputs, job_size());
    if (o->plan) {
        plan_print(o, gpt_measure);
        return job_finish(0);
    }

    start(&run, &gpt);
    after_step(&run, &gpt);  // for a run that resumes, or has no step to take
    while (!run_is_complete(&run) && !stop_reason()) {
        train_step(&run, &gpt);
        after_step(&run, &gpt);
    }
    run_save_if_due(&run, &gpt.params);  // for one that was stopped in a validation or a sample

    gpt_free(&gpt);
    return job_finish(run_finish(&run));
}

#endif
