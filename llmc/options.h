// The settings of a run.
#pragma once

#include "io/json.h"

#define MAX_TOKENS (1 << 30)  // in a micro-batch, so that a token's index fits 32 bits

enum { MAX_FLAGS = 128 };
enum { ARCH_GPT, ARCH_GPT2, ARCH_LLAMA };
enum { SCHEME_RING, SCHEME_ULYSSES, SCHEME_MEGATRON };
enum { TRANSPORT_ALL_GATHER, TRANSPORT_P2P };
enum { SCHEDULE_COSINE, SCHEDULE_LINEAR, SCHEDULE_CONSTANT, SCHEDULE_WSD };
enum { SCALING_NONE, SCALING_LINEAR, SCALING_LLAMA3 };
enum { INIT_NORMAL, INIT_SHARP };
enum { UNSET = -1 };  // a number whose default depends on other settings, until it is worked out

// Every field is a flag, described in run/flags.c. Several paths are joined by newlines.
typedef struct {
    const char *train, *val, *tokenizer;
    int64_t shuffle, doc_mask, eot;

    const char* model;
    int64_t arch, layers, channels, heads, kv_heads, hidden, vocab, max_positions, untied;
    double norm_eps, rope_theta, rope_factor;
    int64_t rope_scaling, rope_length, window, init;

    int64_t batch, seq_len, tokens_per_step, steps;

    double lr, final_lr_frac, weight_decay, beta1, beta2, clip;
    int64_t warmup, schedule, seed;

    int64_t cp, cp_scheme, cp_layout, cp_comm, ulysses, tp, sp, threads, comm_timeout, atomic_dq;
    int64_t zero, recompute, loss_chunk;

    const char* out;
    int64_t checkpoint_every, keep, resume, val_every, val_batches, sample_every, sample_length;
    const char *prompt, *prompt_file;
    double temperature, checkpoint_minutes, max_minutes;

    const char *dump_grads, *trace, *reference;
    int64_t eval, help, version;

    int64_t plan, gpus_per_node, doc_length;
    const char* gpu;
    double gpu_memory, gpu_tflops, link_gbs, network_gbs;

    bool is_test;           // these are test_gpt_cp's flags
    bool given[MAX_FLAGS];  // the table's flag i was on the command line
    Metadata texts;         // owns the strings above
} Options;
