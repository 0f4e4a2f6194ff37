// Trains a GPT at long context. Read it top to bottom:
//
//   1. the weights and activations    2. the layers    3. the forward and backward passes
//   4. creating the model             5. the training loop
//
// This file is plain C that nvcc also accepts, and it has no kernels. llmc/backend.h has the
// operations, and llmc/cp.h has the attention that spans ranks. Every rank runs the same code on
// its own part of the work:
//
//   DP  data parallelism      some of the sequences
//   CP  context parallelism   some of each sequence's tokens
//   TP  tensor parallelism    some of the heads, of the MLP's width and of the vocabulary
//   SP  sequence parallelism  with TP, some of the tokens in the norms and residuals
//
// Shapes in comments: N is this rank's tokens and C the channels. Q, KV and F are this TP rank's
// widths of the queries, of the keys or values, and of the MLP. S is N / TP with SP, and else N.
#ifdef __cplusplus
extern "C" {
#endif
#include "llmc/offload.h"
#include "llmc/run/run.h"
#ifdef __cplusplus
}
#endif

// =============================================================================================
// 1. The weights and activations

// A linear layer or a norm. A tensor that the architecture does not have is NULL.
typedef struct {
    Tensor *weight, *bias;
    int64_t outputs;  // on this rank, with those of the layers that are stacked on it
} Layer;

typedef struct {
    Layer attention_norm, qkv, q_norm, k_norm, attention_out;
    Layer mlp_norm, up, down;  // with SwiGLU, `up` is the gate with the up projection stacked on it
    LayerKind kind;            // local or global, and with or without RoPE
} BlockWeights;

typedef struct {
    Tensor *tokens, *positions;
    BlockWeights* blocks;
    Layer final_norm, head;
} Weights;

typedef struct {
    floatX* residual;  // (S, C): the residual stream, which is the norm's input
    float* stats;      // (S, 2): its mean and 1 / std
    floatX* out;       // (S, C)
} NormActivations;

// What a block's backward pass needs from its forward pass.
typedef struct {
    NormActivations attention_norm, mlp_norm;
    NormActivations q_norm, k_norm;  // these have a row for each token and head
    CpLayer attention;               // Q, K, V and the log-sum-exp
    floatX* attended;                // (N, Q): attention's output
    floatX* up;                      // (mlp_chunk, F or 2 F): the input of GELU or of SwiGLU
    floatX* hidden;                  // (mlp_chunk, F): its output
} BlockActivations;

// Which of those a block saves. For the others, all blocks share one buffer, and the backward pass
// recomputes them. Every level saves attention's output, so the O(T^2) work is never repeated.
typedef struct {
    bool input, attended;  // the block's input, and attention's output with its log-sum-exp
    bool qkv, mlp_input;   // recomputing these takes a matmul
    bool mlp_up;           // so does this; if it is not saved, the MLP runs in chunks
    bool norm_outputs, mlp_hidden;
} Saved;

// clang-format off
static const Saved SAVED_AT_LEVEL[] = {
    //          input  attended  qkv    mlp_input  mlp_up  norm_outputs  mlp_hidden
    /* -r 0 */ {true,  true,     true,  true,      true,   true,         true},
    /* -r 1 */ {true,  true,     true,  true,      true,   false,        false},
    /* -r 2 */ {true,  true,     false, false,     false,  false,        false},
};
static const Saved SAVED_WITHOUT_BACKWARD =
               {false, false,    false, false,     false,  false,        false};
// clang-format on

// The memory is laid out anew for a sample, so the KV cache takes the place of the activations.
typedef enum { FOR_BATCHES, FOR_A_SAMPLE } Use;

// Sums over a step.
typedef struct {
    double loss, grad_squares;
} Totals;

typedef struct {
    Totals* totals;
    double* rope_frequencies;               // (head size / 2)
    int32_t *inputs, *targets, *positions;  // (N)
    float* rope_angles;                     // (N, head size)
    BlockActivations* blocks;
    NormActivations final_norm;

    // All blocks share these.
    floatX* branch;                // (N, C): a sublayer's output, before it joins the residual
    floatX *gathered, *dgathered;  // (N, C): with SP, a norm's output and dresidual for all tokens
    floatX* logits;                // (loss_chunk, this rank's vocabulary)
    LogitStats* logit_stats;       // (TP, loss_chunk)
    float *losses, *correct;       // (N): each token's loss, and 1 if its target was the likeliest
    floatX* dresidual;             // (S, C)
    floatX* dx;                    // (N, C): the gradient of a norm's output
    floatX* dattended;             // (N, Q)
    floatX* dqkv;                  // (N, Q + 2 KV)
    floatX* dheads;                // (N, Q): the gradient of the input of q_norm or k_norm
    floatX* dhidden;               // (mlp_chunk, F)
} Activations;

typedef struct {
    const ModelConfig* config;
    const ParallelConfig* parallel;
    const DataConfig* data;
    Mesh* mesh;
    Saved saved;
    bool sp;  // a single token cannot be sharded, so decoding turns SP off
    Params params;
    Weights weights;
    Activations acts;
    ContextParallel cp;
    const CpMask *global_mask, *local_mask;
    Offload offload;

    int64_t N, C, F;
    int64_t loss_chunk, mlp_chunk;  // the tokens that the loss and the MLP process at a time
    NormShape norm;
    double rope_scale;  // YaRN multiplies Q and K by it

    char* memory;                 // the one device allocation
    int64_t persistent_bytes[2];  // at its start, for each Use; the rest is for temporary buffers
    int64_t context;              // the tokens that the KV cache holds
    char* pinned_memory;          // the one allocation on the host, for --offload
    int64_t x_bytes;              // the size of floatX; --plan may count with another build's
    ModelSize size;
    Batch batch;             // the whole micro-batch, on the host
    double attention_flops;  // of this rank in this step
    CpWork cp_work;          // likewise
} GPT;

// =============================================================================================
// 2. The layers, each with its forward and backward pass. A gradient's name starts with d.

// Megatron's TP shards a pair of matrices so that each rank ends with a partial sum, and then it
// all-reduces those. SP splits that all-reduce into its two halves, and puts the norm between them:
//
//   partial sums --reduce-scatter--> my tokens: residual, norm --all-gather--> all tokens
//
// In the backward pass, each half is the gradient of the other.

// Sums (N, C) over the TP ranks in place, and returns this rank's (S, C) of the sum.
static const floatX* tp_reduce(const GPT* gpt, floatX* partial) {
    Group* tp = &gpt->mesh->tp;
    const int64_t count = gpt->norm.tokens * gpt->C;
    if (!gpt->sp) {
        comm_wait(comm_all_reduce(tp, partial, count, DTYPE_X));
        return partial;
    }
    comm_wait(comm_reduce_scatter(tp, partial, count, DTYPE_X));
    return partial + tp->rank * count;
}

// Takes this rank's (S, C), and returns (N, C). With SP the result is in `buffer`.
static const floatX* tp_gather(const GPT* gpt, floatX* buffer, const floatX* shard) {
    Group* tp = &gpt->mesh->tp;
    const int64_t count = gpt->norm.tokens * gpt->C;
    if (!gpt->sp) {
        return shard;
    }
    device_copy(buffer + tp->rank * count, shard, count * (int64_t)sizeof(floatX));
    comm_wait(comm_all_gather(tp, buffer, count, DTYPE_X));
    return buffer;
}

// --- Linear layers

// Partial sums must get the bias only once, so only the first TP rank adds it to them.
static const floatX* bias_of(const GPT* gpt, Layer layer) {
    const bool adds_bias = layer.weight->sharding != ROW_PARALLEL || gpt->mesh->tp.rank == 0;
    return layer.bias && adds_bias ? layer.bias->weight : NULL;
}

static float* dbias_of(Layer layer) {
    return layer.bias ? layer.bias->grad : NULL;
}

static void linear_forward(const GPT* gpt, floatX* out, const floatX* x, Layer layer, int64_t n) {
    const Tensor* w = layer.weight;
    matmul_forward(out, x, w->weight, bias_of(gpt, layer), n, layer.outputs, w->cols);
}

static void linear_backward(floatX* dx, const floatX* dout, const floatX* x, Layer layer,
                            int64_t n) {
    const Tensor* w = layer.weight;
    matmul_backward(dx, w->grad, dbias_of(layer), dout, x, w->weight, n, layer.outputs, w->cols);
}

// --- Add and norm. All of TP's communication between sublayers is here.

static const floatX* norm_forward(const GPT* gpt, const NormActivations* norm,
                                  const floatX* residual, const floatX* branch, Layer layer) {
    residual_norm_forward(norm->out, norm->residual, norm->stats, residual, branch,
                          layer.weight->weight, bias_of(gpt, layer), &gpt->norm);
    return tp_gather(gpt, gpt->acts.gathered, norm->out);
}

// norm->residual = residual + branch. Returns its norm (N, C), which is the next sublayer's input.
static const floatX* add_and_norm_forward(const GPT* gpt, const NormActivations* norm,
                                          const floatX* residual, floatX* branch, Layer layer) {
    return norm_forward(gpt, norm, residual, tp_reduce(gpt, branch), layer);
}

// Returns that same output in the backward pass. With SP only this rank's shard was saved, so it is
// all-gathered. With -r 1 or -r 2 it was not saved, so it is recomputed first.
static const floatX* norm_output(const GPT* gpt, const NormActivations* norm, Layer layer) {
    if (gpt->saved.norm_outputs) {
        return tp_gather(gpt, gpt->acts.gathered, norm->out);
    }
    return norm_forward(gpt, norm, NULL, norm->residual, layer);
}

// Adds the gradient that flows back from dout to dresidual. The branch was simply added to the
// residual, so it has the same gradient. Returns that for all tokens, (N, C).
static const floatX* add_and_norm_backward(const GPT* gpt, floatX* dresidual, floatX* dout,
                                           const NormActivations* norm, Layer layer) {
    residual_norm_backward(dresidual, layer.weight->grad, dbias_of(layer), tp_reduce(gpt, dout),
                           norm->residual, norm->stats, layer.weight->weight, &gpt->norm);
    return tp_gather(gpt, gpt->acts.dgathered, dresidual);
}

// --- Self-attention

static void rope_q_and_k(const GPT* gpt, floatX* qkv, const BlockWeights* w, bool backward) {
    if (!gpt->config->has.learned_positions && w->kind != GLOBAL_WITHOUT_ROPE) {
        rope(qkv, gpt->acts.rope_angles, &gpt->cp.projected, backward);
    }
}

// QK-norm is RMSNorm on each head. `columns` are those of Q or of K in a row of QKV, and the result
// replaces them. The norm needs a dense matrix, so they are copied.
static void head_norm_forward(const GPT* gpt, floatX* columns, int heads,
                              const NormActivations* norm, Layer layer) {
    const NormShape shape = {gpt->N * heads, gpt->config->head_size, false, gpt->norm.eps};
    const int64_t width = heads * shape.channels;
    const Rows x = x_rows(columns, qkv_width(&gpt->cp.projected));
    copy_rows(x_rows(norm->residual, width), x, gpt->N, width);
    residual_norm_forward(norm->out, norm->residual, norm->stats, NULL, norm->residual,
                          layer.weight->weight, NULL, &shape);
    copy_rows(x, x_rows(norm->out, width), gpt->N, width);
}

static void head_norm_backward(const GPT* gpt, floatX* dcolumns, int heads,
                               const NormActivations* norm, Layer layer) {
    const NormShape shape = {gpt->N * heads, gpt->config->head_size, false, gpt->norm.eps};
    const int64_t width = heads * shape.channels;
    const Rows dx = x_rows(dcolumns, qkv_width(&gpt->cp.projected));
    copy_rows(x_rows(norm->out, width), dx, gpt->N, width);
    device_fill(gpt->acts.dheads, 0, gpt->N * width * (int64_t)sizeof(floatX));
    residual_norm_backward(gpt->acts.dheads, layer.weight->grad, NULL, norm->out, norm->residual,
                           norm->stats, layer.weight->weight, &shape);
    copy_rows(dx, x_rows(gpt->acts.dheads, width), gpt->N, width);
}

static void qkv_forward(GPT* gpt, const BlockActivations* a, const floatX* x,
                        const BlockWeights* w) {
    const AttentionShape* s = &gpt->cp.projected;
    floatX* qkv = a->attention.projected;
    linear_forward(gpt, qkv, x, w->qkv, gpt->N);
    if (gpt->config->has.qk_norm) {
        head_norm_forward(gpt, qkv, s->heads, &a->q_norm, w->q_norm);
        head_norm_forward(gpt, qkv + q_width(s), s->kv_heads, &a->k_norm, w->k_norm);
    }
    rope_q_and_k(gpt, qkv, w, false);
    cp_scatter_heads(&gpt->cp, &a->attention);
}

static void self_attention_forward(GPT* gpt, floatX* out, const floatX* x,
                                   const BlockActivations* a, const BlockWeights* w) {
    qkv_forward(gpt, a, x, w);
    cp_attention_forward(&gpt->cp, a->attended, &a->attention);  // the only step that mixes tokens
    linear_forward(gpt, out, a->attended, w->attention_out, gpt->N);
}

static void self_attention_backward(GPT* gpt, floatX* dx, const floatX* dout, const floatX* x,
                                    const BlockActivations* a, const BlockWeights* w) {
    const Activations* acts = &gpt->acts;
    if (!gpt->saved.qkv) {
        qkv_forward(gpt, a, x, w);
    }
    linear_backward(acts->dattended, dout, a->attended, w->attention_out, gpt->N);
    cp_attention_backward(&gpt->cp, acts->dqkv, acts->dattended, a->attended, &a->attention);
    rope_q_and_k(gpt, acts->dqkv, w, true);
    if (gpt->config->has.qk_norm) {
        const AttentionShape* s = &gpt->cp.projected;
        head_norm_backward(gpt, acts->dqkv, s->heads, &a->q_norm, w->q_norm);
        head_norm_backward(gpt, acts->dqkv + q_width(s), s->kv_heads, &a->k_norm, w->k_norm);
    }
    linear_backward(dx, acts->dqkv, x, w->qkv, gpt->N);
}

// --- The MLP. If its activations are saved, there is a single chunk of all N tokens.

static void activation_forward(const GPT* gpt, const BlockActivations* a, int64_t n) {
    if (gpt->config->has.gated_mlp) {
        swiglu_forward(a->hidden, a->up, n, gpt->F);
    } else {
        gelu_forward(a->hidden, a->up, n * gpt->F);
    }
}

// Returns the gradient of a->up. It works in place: SwiGLU's on a->up, and GELU's on dhidden.
static const floatX* activation_backward(const GPT* gpt, floatX* dhidden, const BlockActivations* a,
                                         int64_t n) {
    if (gpt->config->has.gated_mlp) {
        swiglu_backward(a->up, dhidden, n, gpt->F);
        return a->up;
    }
    gelu_backward(dhidden, a->up, n * gpt->F);
    return dhidden;
}

static void mlp_forward(const GPT* gpt, floatX* out, const floatX* x, const BlockActivations* a,
                        const BlockWeights* w) {
    for (int64_t t = 0; t < gpt->N; t += gpt->mlp_chunk) {
        const int64_t n = min64(gpt->mlp_chunk, gpt->N - t);
        linear_forward(gpt, a->up, x + t * gpt->C, w->up, n);
        activation_forward(gpt, a, n);
        linear_forward(gpt, out + t * gpt->C, a->hidden, w->down, n);
    }
}

static void mlp_backward(const GPT* gpt, floatX* dx, const floatX* dout, const floatX* x,
                         const BlockActivations* a, const BlockWeights* w) {
    floatX* dhidden = gpt->acts.dhidden;
    for (int64_t t = 0; t < gpt->N; t += gpt->mlp_chunk) {
        const int64_t n = min64(gpt->mlp_chunk, gpt->N - t);
        const int64_t at = t * gpt->C;
        if (!gpt->saved.mlp_up) {
            linear_forward(gpt, a->up, x + at, w->up, n);
        }
        if (!gpt->saved.mlp_hidden) {
            activation_forward(gpt, a, n);
        }
        linear_backward(dhidden, dout + at, a->hidden, w->down, n);
        const floatX* dup = activation_backward(gpt, dhidden, a, n);
        linear_backward(dx + at, dup, x + at, w->up, n);
    }
}

// =============================================================================================
// 3. The forward and backward passes

// Returns the final hidden states, (N, C).
static const floatX* gpt_forward(GPT* gpt) {
    const Weights* weights = &gpt->weights;
    const Activations* acts = &gpt->acts;
    floatX* branch = acts->branch;
    const floatX* residual = NULL;

    // Embed the tokens. Each TP rank looks up the ids that it owns, so this is a partial sum too.
    const Tensor* table = weights->tokens;
    embedding_forward(branch, false, table->weight, acts->inputs, table->owned, gpt->N, gpt->C);

    // Add learned positions, or compute the angles that RoPE uses in the blocks.
    if (gpt->config->has.learned_positions) {
        table = weights->positions;
        embedding_forward(branch, true, table->weight, acts->positions, table->owned, gpt->N,
                          gpt->C);
    } else {
        rope_angles(acts->rope_angles, acts->positions, acts->rope_frequencies, gpt->rope_scale,
                    gpt->N, (int)gpt->config->head_size);
    }

    for (int64_t l = 0; l < gpt->config->layers; l++) {
        const BlockWeights* w = &weights->blocks[l];
        const BlockActivations* a = &acts->blocks[l];
        offload_forward_wait(&gpt->offload, l);  // with ZeRO-3 or offloading, for this block

        // The attention sublayer.
        const floatX* x =
            add_and_norm_forward(gpt, &a->attention_norm, residual, branch, w->attention_norm);
        residual = a->attention_norm.residual;
        offload_forward_swap(&gpt->offload, l);  // the next block is fetched while this one runs
        self_attention_forward(gpt, branch, x, a, w);

        // The MLP sublayer.
        x = add_and_norm_forward(gpt, &a->mlp_norm, residual, branch, w->mlp_norm);
        residual = a->mlp_norm.residual;
        mlp_forward(gpt, branch, x, a, w);
    }
    return add_and_norm_forward(gpt, &acts->final_norm, residual, branch, weights->final_norm);
}

static bool has_targets(const GPT* gpt, int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; i++) {
        if (gpt->batch.targets[gpt->cp.my_tokens[i]] != NO_TARGET) {
            return true;
        }
    }
    return false;
}

// Adds the tokens' losses to the step's total. The logits of all tokens would be larger than the
// rest of the model, so they exist for one chunk at a time. Unless dx is NULL, each chunk's
// backward pass follows at once, with `scale` as the weight of one target in the loss.
static void gpt_loss(const GPT* gpt, floatX* dx, const floatX* x, float scale) {
    const Activations* acts = &gpt->acts;
    const Layer head = gpt->weights.head;
    const Range owned = head.weight->owned;
    const int64_t width = head.outputs;
    LogitStats* stats = acts->logit_stats;
    Group* tp = &gpt->mesh->tp;

    for (int64_t t = 0; t < gpt->N; t += gpt->loss_chunk) {
        const int64_t n = min64(gpt->loss_chunk, gpt->N - t);
        if (!has_targets(gpt, t, n)) {  // as in a long prompt, or in padding
            device_fill(acts->losses + t, 0, n * (int64_t)sizeof(float));
            if (dx) {
                device_fill(dx + t * gpt->C, 0, n * gpt->C * (int64_t)sizeof(floatX));
            }
            continue;
        }
        const int32_t* targets = acts->targets + t;
        linear_forward(gpt, acts->logits, x + t * gpt->C, head, n);

        // The softmax spans the TP ranks. They exchange four numbers per token, not their logits.
        logit_stats(stats + tp->rank * n, acts->logits, targets, owned, n, width);
        comm_wait(comm_all_gather(tp, stats, n * 4, DTYPE_F32));
        cross_entropy_forward(acts->losses + t, acts->correct + t, stats, tp->size, targets, n);

        if (dx) {
            cross_entropy_backward(acts->logits, stats, tp->size, targets, owned, scale, n, width);
            linear_backward(dx + t * gpt->C, acts->logits, x + t * gpt->C, head, n);
        }
    }
    if (tp->rank == 0) {
        add_sum(&acts->totals->loss, acts->losses, gpt->N);
    }
}

// In the last micro-batch of a step, a block's gradients are complete when the block is done. Their
// sum over the ranks starts then, and overlaps the backward pass of the earlier blocks. A block
// that is fetched has its gradients summed when it is put away.
static void reduce_grads(GPT* gpt, const Tensor* any_in_bucket, bool last_micro_batch) {
    Bucket* bucket = any_in_bucket->bucket;
    if (last_micro_batch && !bucket->is_fetched) {
        optimizer_sum_over_tp(&gpt->params, bucket);
        optimizer_sum_over_replicas(&gpt->params, bucket);
    }
}

// Takes dx, the gradient of the final hidden states, and adds to the gradients of the weights.
static void gpt_backward(GPT* gpt, floatX* dx, bool last_micro_batch) {
    const Weights* weights = &gpt->weights;
    const Activations* acts = &gpt->acts;
    floatX* dresidual = acts->dresidual;

    device_fill(dresidual, 0, gpt->norm.tokens * gpt->C * (int64_t)sizeof(floatX));
    const floatX* dbranch =
        add_and_norm_backward(gpt, dresidual, dx, &acts->final_norm, weights->final_norm);
    reduce_grads(gpt, weights->final_norm.weight, last_micro_batch);

    for (int64_t l = gpt->config->layers - 1; l >= 0; l--) {
        const BlockWeights* w = &weights->blocks[l];
        const BlockActivations* a = &acts->blocks[l];
        const floatX* x;
        offload_backward_wait(&gpt->offload, l);

        // The MLP sublayer. If its input was not saved, it is recomputed from attention's output.
        if (gpt->saved.mlp_input) {
            x = norm_output(gpt, &a->mlp_norm, w->mlp_norm);
        } else {
            linear_forward(gpt, acts->branch, a->attended, w->attention_out, gpt->N);
            x = add_and_norm_forward(gpt, &a->mlp_norm, a->attention_norm.residual, acts->branch,
                                     w->mlp_norm);
        }
        offload_backward_swap(&gpt->offload, l, last_micro_batch);
        mlp_backward(gpt, dx, dbranch, x, a, w);
        dbranch = add_and_norm_backward(gpt, dresidual, dx, &a->mlp_norm, w->mlp_norm);

        // The attention sublayer.
        x = norm_output(gpt, &a->attention_norm, w->attention_norm);
        self_attention_backward(gpt, dx, dbranch, x, a, w);
        dbranch = add_and_norm_backward(gpt, dresidual, dx, &a->attention_norm, w->attention_norm);
        reduce_grads(gpt, w->qkv.weight, last_micro_batch);
    }

    // The gradient of the first block's input goes to the embedding tables.
    const Tensor* table = weights->tokens;
    embedding_backward(table->grad, dbranch, acts->inputs, table->owned, gpt->N, gpt->C);
    if (gpt->config->has.learned_positions) {
        table = weights->positions;
        embedding_backward(table->grad, dbranch, acts->positions, table->owned, gpt->N, gpt->C);
    }
    reduce_grads(gpt, weights->tokens, last_micro_batch);
    offload_backward_finish(&gpt->offload, last_micro_batch);
}

// =============================================================================================
// 4. Creating the model

// The distributions of the initial weights.
typedef struct {
    Init matrix, qk, residual, gain, bias;
} Inits;

static Inits choose_inits(const ModelConfig* c) {
    // As in GPT-2: the residual stream sums 2 x layers branches, so each branch is scaled down.
    const Init residual = {0, 0.02F / sqrtf(2 * (float)c->layers)};
    const Inits normal = {{0, 0.02F}, {0, 0.02F}, residual, {1, 0}, {0, 0}};
    // With such small weights attention is almost uniform, so a gradient check misses a lost key.
    const Init qk = {0, 1 / sqrtf((float)c->channels)};
    const Inits sharp = {{0, 0.02F}, qk, {0, 0.02F}, {1, 0.1F}, {0, 0.02F}};
    return c->init == INIT_SHARP ? sharp : normal;
}

// A linear layer's weight has the shape (outputs, inputs). A norm's is a vector, with 0 inputs.
static Layer add_layer(GPT* gpt, const char* block, const char* name, int64_t outputs,
                       int64_t inputs, Sharding sharding, Init init, bool has_bias) {
    char* weight_name = text_format("%s%s.weight", block, name);
    Tensor* weight = params_add(&gpt->params, weight_name, outputs, inputs, sharding, init);
    Layer layer = {weight, NULL, weight->rows};
    if (has_bias) {
        layer.bias = params_add(&gpt->params, text_format("%s%s.bias", block, name), outputs, 0,
                                sharding == ROW_PARALLEL ? REPLICATED : sharding,
                                choose_inits(gpt->config).bias);
    }
    return layer;
}

// Linear layers that have the same input, and were added one after the other, are a single matmul.
static void stack(Layer* layer, Layer next) {
    layer->outputs += next.outputs;
}

static Layer add_norm(GPT* gpt, const char* block, const char* name) {
    return add_layer(gpt, block, name, gpt->C, 0, SEQUENCE_PARALLEL, choose_inits(gpt->config).gain,
                     gpt->config->has.other_biases);
}

// An embedding or the output layer: a row for each id, sharded by id.
static Layer add_table(GPT* gpt, const char* name, int64_t ids) {
    const Init init = choose_inits(gpt->config).matrix;
    return add_layer(gpt, "", name, ids, gpt->C, VOCAB_PARALLEL, init, false);
}

// Fills the table of tensors, which drives allocation, initialisation, the optimizer and the files.
static void add_weights(GPT* gpt) {
    const ModelConfig* c = gpt->config;
    const Inits init = choose_inits(c);
    const int64_t C = c->channels;
    const int64_t Q = c->heads * c->head_size;
    const int64_t KV = c->kv_heads * c->head_size;
    const int64_t F = c->hidden;
    const bool bias = c->has.other_biases;
    const bool qkv_bias = c->has.qkv_bias;
    Weights* w = &gpt->weights;

    params_add_bucket(&gpt->params, NOT_A_BLOCK);
    const Layer tokens = add_table(gpt, "tokens", c->vocab);
    w->tokens = tokens.weight;
    if (c->has.learned_positions) {
        w->positions = add_table(gpt, "positions", c->max_positions).weight;
    }
    w->blocks = HOST_ALLOC(BlockWeights, c->layers);
    for (int64_t l = 0; l < c->layers; l++) {
        BlockWeights* b = &w->blocks[l];
        char* block = text_format("blocks.%ld.", l);
        gpt->offload.blocks[l].bucket = params_add_bucket(&gpt->params, l);
        b->kind = layer_kind(c, l);
        b->attention_norm = add_norm(gpt, block, "attention_norm");
        b->qkv = add_layer(gpt, block, "q", Q, C, COLUMN_PARALLEL, init.qk, qkv_bias);
        stack(&b->qkv, add_layer(gpt, block, "k", KV, C, COLUMN_PARALLEL, init.qk, qkv_bias));
        stack(&b->qkv, add_layer(gpt, block, "v", KV, C, COLUMN_PARALLEL, init.matrix, qkv_bias));
        if (c->has.qk_norm) {
            const int64_t D = c->head_size;
            b->q_norm = add_layer(gpt, block, "q_norm", D, 0, SHARED_BY_HEADS, init.gain, false);
            b->k_norm = add_layer(gpt, block, "k_norm", D, 0, SHARED_BY_HEADS, init.gain, false);
        }
        b->attention_out =
            add_layer(gpt, block, "attention_out", C, Q, ROW_PARALLEL, init.residual, bias);
        b->mlp_norm = add_norm(gpt, block, "mlp_norm");
        const char* first = c->has.gated_mlp ? "gate" : "up";
        b->up = add_layer(gpt, block, first, F, C, COLUMN_PARALLEL, init.matrix, bias);
        if (c->has.gated_mlp) {
            stack(&b->up, add_layer(gpt, block, "up", F, C, COLUMN_PARALLEL, init.matrix, bias));
        }
        b->down = add_layer(gpt, block, "down", C, F, ROW_PARALLEL, init.residual, bias);
        free(block);
    }
    params_add_bucket(&gpt->params, NOT_A_BLOCK);
    w->final_norm = add_norm(gpt, "", "final_norm");
    w->head = c->untied ? add_table(gpt, "head", c->vocab) : tokens;
    gpt->F = w->blocks->down.weight->cols;
}

static void allocate_norm_input(const GPT* gpt, NormActivations* norm, Arena* arena, int when) {
    norm->residual = ALLOC_X(arena, when, gpt->norm.tokens * gpt->C);
    norm->stats = ALLOC(arena, when, float, gpt->norm.tokens * 2);
}

static void allocate_head_norm(const GPT* gpt, NormActivations* norm, int heads, Arena* arena) {
    const int64_t rows = gpt->config->has.qk_norm ? gpt->N * heads : 0;
    norm->residual = ALLOC_X(arena, PERSISTENT, rows * gpt->config->head_size);
    norm->stats = ALLOC(arena, PERSISTENT, float, rows * 2);
}

// With `own`, allocates what a block saves. Without it, allocates the rest, which all blocks share.
static void allocate_block(const GPT* gpt, BlockActivations* a, bool own, Arena* arena) {
    const Saved saved = gpt->saved;
    const int mlp_when = own ? PERSISTENT : LAYERS;  // attention can reuse what the MLP shares
    if (saved.input == own) {
        allocate_norm_input(gpt, &a->attention_norm, arena, PERSISTENT);
    }
    if (saved.attended == own) {
        cp_allocate_lse(&gpt->cp, &a->attention, arena);
        a->attended = ALLOC_X(arena, PERSISTENT, gpt->N * q_width(&gpt->cp.projected));
    }
    if (saved.qkv == own) {
        cp_allocate_qkv(&gpt->cp, &a->attention, arena);
        allocate_head_norm(gpt, &a->q_norm, gpt->cp.projected.heads, arena);
        allocate_head_norm(gpt, &a->k_norm, gpt->cp.projected.kv_heads, arena);
    }
    if (saved.mlp_input == own) {
        allocate_norm_input(gpt, &a->mlp_norm, arena, mlp_when);
    }
    if (saved.mlp_up == own) {
        a->up = ALLOC_X(arena, mlp_when, gpt->mlp_chunk * gpt->weights.blocks->up.outputs);
    }
    if (saved.mlp_hidden == own) {
        a->hidden = ALLOC_X(arena, mlp_when, gpt->mlp_chunk * gpt->F);
    }
    if (saved.norm_outputs && own) {
        a->attention_norm.out = ALLOC_X(arena, PERSISTENT, gpt->norm.tokens * gpt->C);
        a->mlp_norm.out = ALLOC_X(arena, PERSISTENT, gpt->norm.tokens * gpt->C);
    }
}

// With --offload, the even blocks save into the buffers of block 0, and the odd ones into those of
// block 1. The last two blocks stay there until the backward pass, and the others go to the host.
static void allocate_blocks(GPT* gpt, Use use, Arena* arena) {
    const int64_t layers = gpt->config->layers;
    const int64_t q_count = gpt->N * q_width(&gpt->cp.projected);
    const bool offloads = gpt->parallel->offload != OFFLOAD_NONE;
    BlockActivations* blocks = gpt->acts.blocks;
    Offload* offload = &gpt->offload;

    BlockActivations shared = {{0}};
    shared.attention_norm.out = gpt->acts.final_norm.out;
    shared.mlp_norm.out = gpt->acts.final_norm.out;
    shared.q_norm.out = ALLOC_X(arena, LAYERS, gpt->config->has.qk_norm ? q_count : 0);
    shared.k_norm.out = shared.q_norm.out;
    allocate_block(gpt, &shared, false, arena);

    for (int64_t l = 0; l < layers; l++) {
        if (offloads && l >= 2) {
            blocks[l] = blocks[l - 2];
        } else {
            const int64_t used_before = arena_used(arena, PERSISTENT);
            blocks[l] = shared;
            allocate_block(gpt, &blocks[l], true, arena);
            offload->saved_bytes = arena_used(arena, PERSISTENT) - used_before;
        }
        const bool is_local = gpt->weights.blocks[l].kind == LOCAL_LAYER;
        blocks[l].attention.mask = is_local ? gpt->local_mask : gpt->global_mask;
        const int64_t host_bytes = offloads && l < layers - 2 ? offload->saved_bytes : 0;
        offload->blocks[l].saved = (char*)blocks[l].attention_norm.residual;  // which comes first
        offload->blocks[l].saved_on_host = ALLOC(arena, ON_HOST, char, host_bytes);
        if (use == FOR_A_SAMPLE) {
            cp_allocate_layer_cache(&gpt->cp, &blocks[l].attention, arena);
        }
    }
}

// Divides the memory into all the buffers of a run, for micro-batches of this shape. While there is
// no memory yet, it only counts. Returns the arena, for its sizes.
static Arena lay_out_memory(GPT* gpt, Use use, int64_t sequences, int64_t length) {
    const ParallelConfig* p = gpt->parallel;
    const bool trains = gpt->params.training && use == FOR_BATCHES;
    gpt->saved = trains ? SAVED_AT_LEVEL[p->recompute] : SAVED_WITHOUT_BACKWARD;
    gpt->sp = p->sp;
    cp_free(&gpt->cp);
    const int sp = p->sp ? (int)p->tp : 1;
    const LayoutKind kind = parallel_layout_kind(p);
    gpt->cp.layout =
        layout_make(kind, gpt->mesh->ring.size, (int)p->ulysses * sp, sequences, length);
    gpt->N = gpt->cp.layout.tokens / p->ulysses;
    gpt->norm.tokens = gpt->N / sp;
    gpt->loss_chunk = min64(gpt->N, p->loss_chunk);
    // Short chunks make slow matmuls, so the MLP takes up to 4 of the loss's, to reach 4096 tokens.
    const int64_t mlp_chunk = max64(gpt->loss_chunk, min64(4 * gpt->loss_chunk, 4096));
    gpt->mlp_chunk = gpt->saved.mlp_up ? gpt->N : min64(gpt->N, mlp_chunk);

    const int64_t N = gpt->N;
    const int64_t S = gpt->norm.tokens;
    const int64_t C = gpt->C;
    const int64_t Q = q_width(&gpt->cp.projected);
    const int64_t rope_size = gpt->config->has.learned_positions ? 0 : gpt->config->head_size;
    char* temporary = gpt->memory ? gpt->memory + gpt->persistent_bytes[use] : NULL;
    const int skipped = trains ? 0 : BACKWARD | UPDATE;
    Arena memory = {gpt->memory, temporary, gpt->pinned_memory, gpt->x_bytes, skipped};
    Arena* arena = &memory;
    Activations* a = &gpt->acts;

    // These come first, so they keep their contents when the shape of the micro-batch changes.
    params_allocate(&gpt->params, arena);
    gpt->size.parameter_bytes = arena_used(arena, PERSISTENT);
    a->totals = ALLOC(arena, PERSISTENT, Totals, 1);
    a->rope_frequencies = ALLOC(arena, PERSISTENT, double, rope_size / 2);

    a->inputs = ALLOC(arena, PERSISTENT, int32_t, N);
    a->targets = ALLOC(arena, PERSISTENT, int32_t, N);
    a->positions = ALLOC(arena, PERSISTENT, int32_t, N);
    a->rope_angles = ALLOC(arena, PERSISTENT, float, (N * rope_size));
    a->final_norm.out = ALLOC_X(arena, PERSISTENT, S * C);
    a->gathered = ALLOC_X(arena, PERSISTENT, p->sp ? N * C : 0);
    a->losses = ALLOC(arena, PERSISTENT, float, N);

    a->logits = ALLOC_X(arena, LOSS, gpt->loss_chunk * gpt->weights.head.outputs);
    a->logit_stats = ALLOC(arena, LOSS, LogitStats, p->tp * gpt->loss_chunk);
    a->correct = ALLOC(arena, LOSS, float, N);

    // Attention's backward pass needs the most, so its buffers come next and leave no gaps.
    a->dresidual = ALLOC_X(arena, BACKWARD, S * C);
    a->dattended = ALLOC_X(arena, BACKWARD, N * Q);
    a->dqkv = ALLOC_X(arena, BACKWARD, N * qkv_width(&gpt->cp.projected));
    cp_allocate(&gpt->cp, arena);
    if (use == FOR_A_SAMPLE) {
        cp_allocate_cache(&gpt->cp, gpt->context, (int)p->ulysses * sp, arena);
    }

    a->dgathered = ALLOC_X(arena, LAYERS_BACKWARD, p->sp ? N * C : 0);
    a->dheads = ALLOC_X(arena, LAYERS_BACKWARD, gpt->config->has.qk_norm ? N * Q : 0);
    a->dhidden = ALLOC_X(arena, LAYERS_BACKWARD, gpt->mlp_chunk * gpt->F);
    a->branch = ALLOC_X(arena, LAYERS, N * C);
    allocate_blocks(gpt, use, arena);

    // These go from the layers through the loss, and back.
    allocate_norm_input(gpt, &a->final_norm, arena, LAYERS | LOSS);
    a->dx = ALLOC_X(arena, LOSS | LAYERS_BACKWARD, trains ? N * C : 0);
    return memory;
}

// Each weight of a linear layer costs 2 FLOPs per token in the forward pass, and 4 in the backward.
static double flops_per_token(const GPT* gpt) {
    const Weights* w = &gpt->weights;
    double flops = 0;
    for (const Tensor* t = gpt->params.first; t; t = t->next) {
        const bool only_looked_up = t == w->positions || (t == w->tokens && t != w->head.weight);
        if (t->is_matrix && !only_looked_up) {
            flops += 6 * (double)tensor_elements(t);
        }
    }
    return flops;
}

// The allocation must be large enough for each use.
static void count_memory(GPT* gpt, Use use, int64_t sequences, int64_t length) {
    const Arena arena = lay_out_memory(gpt, use, sequences, length);
    ModelSize* size = &gpt->size;
    gpt->persistent_bytes[use] = arena_used(&arena, PERSISTENT);
    const int64_t bytes = gpt->persistent_bytes[use] + arena_used(&arena, ANY_PHASE);
    size->activation_bytes = max64(size->activation_bytes, bytes - size->parameter_bytes);
    size->host_bytes = max64(size->host_bytes, arena_used(&arena, ON_HOST));
}

// Computes every shape and size, but allocates nothing on the device. That is how --plan is exact.
static void gpt_create(GPT* gpt, const Config* config, Mesh* mesh) {
    const ModelConfig* c = &config->model;
    const ParallelConfig* p = &config->parallel;
    const NormShape norm = {0, c->channels, !c->has.rms_norm, (float)c->norm_eps};
    const Params params = {mesh, p->sp != 0, (int)p->zero, p->offload == OFFLOAD_ALL,
                           !config->eval};
    memset(gpt, 0, sizeof *gpt);
    gpt->config = c;
    gpt->parallel = p;
    gpt->data = &config->data;
    gpt->mesh = mesh;
    gpt->x_bytes = config->x_bytes;
    gpt->context = config->sample.context;
    gpt->params = params;
    gpt->C = c->channels;
    gpt->norm = norm;
    gpt->cp.scheme = parallel_scheme(p);
    gpt->cp.ring = &mesh->ring;
    gpt->cp.ulysses = &mesh->ulysses;
    gpt->cp.replicas = &mesh->replicas;
    gpt->cp.projected.heads = (int)(c->heads / p->tp);
    gpt->cp.projected.kv_heads = (int)(c->kv_heads / p->tp);
    gpt->cp.projected.head_size = (int)c->head_size;
    gpt->cp.projected.group = (int)(c->heads / c->kv_heads);
    const int64_t local_layers = count_layers(c, LOCAL_LAYER);
    gpt->global_mask = cp_add_mask(&gpt->cp, 0, c->layers - local_layers);
    gpt->local_mask = cp_add_mask(&gpt->cp, c->window, local_layers);
    gpt->acts.blocks = HOST_ALLOC(BlockActivations, c->layers);
    gpt->offload.params = &gpt->params;
    gpt->offload.layers = c->layers;
    gpt->offload.blocks = HOST_ALLOC(OffloadBlock, c->layers);
    add_weights(gpt);

    if (gpt->context > 0) {
        count_memory(gpt, FOR_A_SAMPLE, 1, gpt->context);
        const int64_t layer_cache = gpt->cp.decoder.capacity * kv_width(&gpt->cp.shape);
        gpt->size.cache_bytes = c->layers * layer_cache * gpt->x_bytes;
    }
    count_memory(gpt, FOR_BATCHES, config->data.batch, config->data.seq_len);
    gpt->size.block_saved_bytes = gpt->offload.saved_bytes;
    gpt->size.block_parameters = gpt->offload.blocks->bucket->size;
    gpt->size.parameters = params_count(&gpt->params);
    gpt->size.flops_per_token = flops_per_token(gpt);
    gpt->size.layout = gpt->cp.layout;
    gpt->size.heads = gpt->cp.shape.heads;
    const Passes passes = {config->x_bytes, !config->eval};
    const int scatters = config->eval || gpt->saved.qkv ? 1 : 2;
    gpt->size.mask_count = cp_measure_masks(gpt->size.masks, &gpt->cp, passes);
    gpt->size.ulysses_bytes = ulysses_bytes_sent(&gpt->cp, passes, scatters);
}

static void gpt_free(GPT* gpt) {
    if (gpt->memory) {
        device_free(gpt->memory);
    }
    if (gpt->pinned_memory) {
        device_free_pinned(gpt->pinned_memory);
    }
    params_free(&gpt->params);
    cp_free(&gpt->cp);
    batch_free(&gpt->batch);
    free(gpt->weights.blocks);
    free(gpt->acts.blocks);
    free(gpt->offload.blocks);
}

static ModelSize gpt_measure(const Config* config, Mesh* mesh) {
    GPT gpt;
    gpt_create(&gpt, config, mesh);
    gpt_free(&gpt);
    return gpt.size;
}

// The shape must not be larger than the one that the model was created for.
static void gpt_set_batch_shape(GPT* gpt, Use use, int64_t sequences, int64_t length) {
    batch_free(&gpt->batch);
    lay_out_memory(gpt, use, sequences, length);
    gpt->batch = batch_create(sequences, gpt->cp.layout.length);
}

static void set_up_rope(GPT* gpt) {
    double frequencies[MAX_HEAD_SIZE / 2];
    gpt->rope_scale = rope_frequencies(frequencies, gpt->config);
    device_upload(gpt->acts.rope_frequencies, frequencies,
                  gpt->config->head_size / 2 * (int64_t)sizeof(double));
}

// All of a run's memory for tensors is allocated here, once.
static void gpt_allocate(GPT* gpt, const Config* config, const Machine* machine) {
    const int64_t bytes = gpt->size.parameter_bytes + gpt->size.activation_bytes;
    plan_check_fit(config, machine, gpt_measure, &gpt->size);
    if (gpt->size.host_bytes > 0) {
        gpt->pinned_memory = (char*)device_alloc_pinned(gpt->size.host_bytes);
    }
    gpt->memory = (char*)device_alloc(bytes);
    device_fill(gpt->memory, 0xff, bytes);  // NaN, so that a read of unwritten memory shows
    gpt_set_batch_shape(gpt, FOR_BATCHES, config->data.batch, config->data.seq_len);
    if (!gpt->config->has.learned_positions) {
        set_up_rope(gpt);
    }
}

// =============================================================================================
// 5. The training loop

static void set_up(Run* run, GPT* gpt) {
    run_create_loaders(run);
    run_start_devices(run, gpt_measure);
    gpt_create(gpt, &run->config, &run->mesh);
    report_summary(run, &gpt->size);
    gpt_allocate(gpt, &run->config, &run->machine);
    run_load_weights(run, &gpt->params);
    run_open_outputs(run, &gpt->size);
}

// Uploads this rank's tokens of gpt->batch. The targets were found before this split, because the
// next token may be on another rank. Positions count from the start of the document, wherever that
// is. Without --doc-mask, the whole sequence is one document.
static void upload_batch(GPT* gpt, bool with_backward) {
    const Batch* batch = &gpt->batch;
    const int64_t pairs = cp_load_batch(&gpt->cp, batch->document_start);
    gpt->offload.has_backward = with_backward;

    const int64_t N = gpt->N;
    const int32_t length = (int32_t)batch->length;
    int32_t* inputs = HOST_ALLOC(int32_t, 3 * N);
    int32_t* targets = inputs + N;
    int32_t* positions = inputs + 2 * N;
    for (int64_t i = 0; i < N; i++) {
        const int32_t token = gpt->cp.my_tokens[i];
        inputs[i] = batch->inputs[token];
        targets[i] = batch->targets[token];
        const int32_t origin = gpt->data->doc_positions ? batch->document_start[token] % length : 0;
        positions[i] = batch_is_padding(batch, token) ? 0 : token % length - origin;
    }
    device_upload(gpt->acts.inputs, inputs, N * (int64_t)sizeof(int32_t));
    device_upload(gpt->acts.targets, targets, N * (int64_t)sizeof(int32_t));
    device_upload(gpt->acts.positions, positions, N * (int64_t)sizeof(int32_t));
    free(inputs);

    // Only the query-key pairs that each layer's mask allows count as FLOPs.
    const double pair_flops = attention_flops(gpt->config->head_size, false) +
                              (with_backward ? attention_flops(gpt->config->head_size, true) : 0);
    const double flops = pair_flops * (double)pairs * gpt->cp.shape.heads;
    gpt->attention_flops += flops;
    progress_add_micro_batch(flops);
}

// Runs the micro-batch that starts at sequence number `first`, as far as its loss. Each DP rank
// takes its own sequences of it. `dx` and `scale` are as for gpt_loss.
static void run_micro_batch(GPT* gpt, floatX* dx, const DataLoader* data, int64_t first,
                            int64_t end, float scale) {
    trace_phase("data");
    dataloader_fill(&gpt->batch, data, first + gpt->mesh->dp.rank * gpt->batch.sequences, end);
    upload_batch(gpt, dx != NULL);
    cp_count_work(&gpt->cp_work, &gpt->cp, &gpt->mesh->dp);
    trace_phase("forward");
    const floatX* hidden = gpt_forward(gpt);
    trace_phase("loss");
    gpt_loss(gpt, dx, hidden, scale);
    trace_phase(NULL);
}

static void clear_totals(GPT* gpt) {
    device_fill(gpt->acts.totals, 0, sizeof(Totals));
    gpt->attention_flops = 0;
    memset(&gpt->cp_work, 0, sizeof gpt->cp_work);
    gpt->mesh->ring.bytes_sent = 0;
    gpt->mesh->ulysses.bytes_sent = 0;
}

// Sums the totals over all ranks. Only here does the host wait for the device during a step.
static Totals read_totals(GPT* gpt) {
    Totals totals;
    comm_wait(comm_all_reduce(&gpt->mesh->world, gpt->acts.totals, 2, DTYPE_F64));
    trace_phase(NULL);
    device_download(&totals, gpt->acts.totals, sizeof totals);
    trace_flush();
    return totals;
}

// Computes the gradients of the step's mean loss. Every target has the same weight in it, whatever
// its rank and micro-batch. Returns false if the run had to stop first.
static bool compute_gradients(StepResult* result, Run* run, GPT* gpt) {
    const int64_t sequences = sequences_per_step(&run->config.data);
    const int64_t first = run->step * sequences;
    const int64_t end = first + sequences;
    const int64_t stride = gpt->batch.sequences * run->mesh.dp.size;
    progress_begin("step", run->step + 1, ceil_div(sequences, stride));
    result->targets = run_count_targets(&run->train, first, end);
    const int64_t targets = max64(1, result->targets);

    clear_totals(gpt);
    optimizer_zero_grads(&gpt->params);
    for (int64_t at = first; at < end; at += stride) {
        if (stop_is_requested()) {
            return false;
        }
        run_micro_batch(gpt, gpt->acts.dx, &run->train, at, end, 1 / (float)targets);
        trace_phase("backward");
        gpt_backward(gpt, gpt->acts.dx, at + stride >= end);
        trace_phase(NULL);
    }
    trace_phase("totals");
    optimizer_add_grad_squares(&gpt->params, &gpt->acts.totals->grad_squares);
    const Totals totals = read_totals(gpt);
    if (stop_has_error()) {
        return false;
    }
    result->loss = totals.loss / (double)targets;
    result->grad_norm = sqrt(totals.grad_squares);
    if (run->config.output.dump_grads && run->step == run->first_step) {
        run_dump_gradients(run, &gpt->params, result->loss);
    }
    return true;
}

static void update_weights(Run* run, GPT* gpt) {
    trace_phase("update");
    optimizer_step(&gpt->params, &run->config.optimizer, run->step,
                   &gpt->acts.totals->grad_squares);
    offload_forget_weights(&gpt->offload);
    trace_phase(NULL);
}

// Runs the prompt through the model, which fills the KV cache. Returns the logits of its last token
// on the CP rank that has that token, and NULL on the others.
static inline const floatX* prefill(GPT* gpt, Sampler* sampler) {
    const int64_t length = sampler_start_prefill(sampler);
    gpt_set_batch_shape(gpt, FOR_A_SAMPLE, 1, length);
    sampler_fill(&gpt->batch, sampler);
    upload_batch(gpt, false);
    const floatX* hidden = gpt_forward(gpt);
    cp_begin_decoding(&gpt->cp, length);
    for (int64_t i = 0; i < gpt->N; i++) {
        if (gpt->cp.my_tokens[i] == length - 1) {
            linear_forward(gpt, gpt->acts.logits, hidden + i * gpt->C, gpt->weights.head, 1);
            return gpt->acts.logits;
        }
    }
    return NULL;
}

// Returns the logits of the newest token. It is the same forward pass, of one token on every rank.
static inline const floatX* decode(GPT* gpt, const Sampler* sampler) {
    const int32_t token = (int32_t)(sampler->count - 1 - sampler->first);
    const int32_t document_start = (int32_t)(sampler->document - sampler->first);
    const int32_t position = gpt->data->doc_positions ? token - document_start : token;
    gpt->N = gpt->norm.tokens = 1;
    gpt->sp = false;
    cp_load_token(&gpt->cp, token, document_start);
    device_upload(gpt->acts.inputs, &sampler->tokens[sampler->count - 1], sizeof(int32_t));
    device_upload(gpt->acts.positions, &position, sizeof position);
    linear_forward(gpt, gpt->acts.logits, gpt_forward(gpt), gpt->weights.head, 1);
    return gpt->acts.logits;
}

#ifndef TESTING  // test_gpt_cp.cu includes this file, and has its own main

static void train_step(Run* run, GPT* gpt) {
    const double start = now_seconds();
    StepResult result;
    if (!compute_gradients(&result, run, gpt)) {
        return;
    }
    if (!isfinite(result.loss) || !isfinite(result.grad_norm)) {
        fail_after_saving("step %ld has loss %g and gradient norm %g, so training stops before its "
                          "update; try a lower -l, or a longer warm-up with -u",
                          run->step + 1, result.loss, result.grad_norm);
    }
    if (stop_has_error()) {
        return;
    }
    result.lr = optimizer_learning_rate(&run->config.optimizer, run->step);
    if (result.targets > 0) {
        update_weights(run, gpt);
    } else {
        say("note: step %ld has no targets, so it changes no weight", run->step + 1);
    }
    run->step++;

    result.seconds = now_seconds() - start;
    result.matmul_flops = gpt->size.flops_per_token * (double)run->config.data.tokens_per_step;
    result.attention_flops = gpt->attention_flops;
    result.cp_work = gpt->cp_work;
    result.cp_bytes = run->mesh.ring.bytes_sent + run->mesh.ulysses.bytes_sent;
    result.allocated_bytes = gpt->size.parameter_bytes + gpt->size.activation_bytes;
    result.host_bytes = gpt->size.host_bytes;
    report_step(run, &result);
}

// The TP ranks have the same results, so only the first of them counts.
static void add_token_results(Validation* result, const GPT* gpt) {
    if (gpt->mesh->tp.rank != 0) {
        return;
    }
    float* losses = HOST_ALLOC(float, 2 * gpt->N);
    float* correct = losses + gpt->N;
    device_download(losses, gpt->acts.losses, gpt->N * (int64_t)sizeof(float));
    device_download(correct, gpt->acts.correct, gpt->N * (int64_t)sizeof(float));
    for (int64_t i = 0; i < gpt->N; i++) {
        const int32_t token = gpt->cp.my_tokens[i];
        if (gpt->batch.targets[token] != NO_TARGET) {
            const int bucket = position_bucket(token - gpt->batch.document_start[token]);
            result->bucket_losses[bucket] += losses[i];
            result->bucket_targets[bucket]++;
            result->correct += correct[i];
        }
    }
    free(losses);
}

static void validate(Run* run, GPT* gpt) {
    const int64_t limit = run->config.output.val_batches * sequences_per_step(&run->config.data);
    const int64_t end = limit ? min64(limit, run->val.sequences) : run->val.sequences;
    const int64_t stride = gpt->batch.sequences * run->mesh.dp.size;
    progress_begin("val", run->step, ceil_div(end, stride));
    Validation result = {run_count_targets(&run->val, 0, end)};
    if (result.targets == 0 && !stop_reason()) {
        say("note: the validation sequences have no targets, so there is no validation loss");
        return;
    }

    clear_totals(gpt);
    for (int64_t at = 0; at < end; at += stride) {
        if (stop_is_requested()) {
            return;
        }
        run_micro_batch(gpt, NULL, &run->val, at, end, 0);
        add_token_results(&result, gpt);
    }
    result.loss = read_totals(gpt).loss / (double)result.targets;
    if (!stop_has_error()) {
        report_validation(run, &result);
    }
}

static void sample(Run* run, GPT* gpt) {
    Sampler* sampler = &run->sampler;
    sampler_begin(sampler, run->step);
    while (sampler->count < sampler->end && !stop_is_requested()) {
        const bool prefills = sampler_needs_prefill(sampler);
        const floatX* logits = prefills ? prefill(gpt, sampler) : decode(gpt, sampler);
        sampler_choose(sampler, logits, gpt->weights.head.weight->owned);
    }
    device_wait();
    trace_flush();
    report_sample(run);
    gpt_set_batch_shape(gpt, FOR_BATCHES, gpt->data->batch, gpt->data->seq_len);
}

// The save comes first, so that a failure in validation or sampling cannot lose a step.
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

    stop_catch_signals();
    job_start();
    if (!options_parse(&run.config, argv, false)) {
        return job_finish(0);
    }
    run_open_inputs(&run);
    if (run.config.plan.ranks) {
        run_create_loaders(&run);
        plan_print(&run.config, run_main_data(&run), gpt_measure);
        return job_finish(0);
    }
    set_up(&run, &gpt);

    after_step(&run, &gpt);  // for a run that resumes, or that has no step to take
    while (!run_is_complete(&run) && !stop_reason()) {
        train_step(&run, &gpt);
        after_step(&run, &gpt);
    }
    run_save_if_due(&run, &gpt.params);  // for a run that was stopped while validating or sampling

    gpt_free(&gpt);
    return job_finish(run_finish(&run));
}

#endif
