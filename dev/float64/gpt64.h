// The GPT once more, in float64 and as plainly as possible: the reference of test_gpt_cp.
//
// It includes nothing from llmc/ and shares no arithmetic with it. It has no tiles, ranks, key
// ranges or log-sum-exp, and finds its own targets, positions and masks from the raw tokens.
// dev/tests/finite_differences.c checks its gradients in turn.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    bool llama;  // RMSNorm, SwiGLU and no biases
    bool qwen2;  // a llama with biases for Q, K and V
    bool qwen3;  // a llama with RMSNorm on each head of Q and K
    bool untied;
    int64_t layers, channels, heads, kv_heads, head_size, hidden, vocab;
    int64_t positions;  // rows of a learned table; 0 is RoPE
    double norm_eps, rope_theta;
    double rope_factor;   // divides RoPE's frequencies; 0 leaves them
    int64_t rope_length;  // if given, by Llama 3's rule from that length; else linearly
    struct {
        bool used, truncate;  // instead of Llama 3's rule
        double beta_fast, beta_slow, attention_factor;
    } yarn;
    int64_t window;  // 0 is none
    const char*
        pattern;  // repeats over the layers: only S has the window, and N has no RoPE; NULL is S
    int64_t eot;  // starts a document; negative is none
    bool doc_positions;  // a learned position counts from its document's start
    bool bf16_weights;   // compute with the master weights rounded to bf16
} Gpt64Config;

typedef struct {
    char name[64];
    int64_t rows, cols;
    bool matrix;
    double *master, *weight, *grad, *m, *v;
} Gpt64Tensor;

typedef struct {
    Gpt64Config config;
    Gpt64Tensor* tensors;
    int count;
    int64_t steps;
} Gpt64;

typedef struct {
    double lr, beta1, beta2, weight_decay, clip;
} Gpt64Optimizer;

// The caller then fills in each tensor's `master`.
Gpt64 gpt64_create(Gpt64Config config);
void gpt64_free(Gpt64* gpt);
Gpt64Tensor* gpt64_find(const Gpt64* gpt, const char* name);  // or NULL

// Takes the weights from the masters, and clears the gradients.
void gpt64_begin_step(Gpt64* gpt);

// Takes length + 1 tokens. Returns `scale` times the sequence's summed loss, and adds its gradient.
// As in a masked shard, bit 30 of a token starts a document, and bit 31 means it is not predicted.
double gpt64_add_sequence(Gpt64* gpt, const int32_t* tokens, int64_t length, double scale);

double gpt64_grad_norm(const Gpt64* gpt);
void gpt64_update(Gpt64* gpt, Gpt64Optimizer optimizer);

// Roughly what one sequence costs, with a window but no documents.
double gpt64_flops(const Gpt64Config* config, int64_t length);
double gpt64_bytes(const Gpt64Config* config, int64_t length);
