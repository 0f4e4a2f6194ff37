// The settings of a run, as one struct for each part of the trainer. Most fields are flags, which
// the table in flags.c describes. Flags are int64_t, double or strings, so one parser fills all.
#pragma once

#include "llmc/cp.h"
#include "llmc/optimizer.h"
#include "metadata.h"

#define MAX_TOKENS (1 << 30)  // in a micro-batch, so that a token's index fits in 32 bits
#define MAX_ROPE_FACTOR 1e9

enum { UNSET = -1 };  // a number whose default depends on other settings, until it is computed

// The values of the flags that take a word, in the order in which --help lists the words.
enum { ARCH_GPT, ARCH_GPT2, ARCH_LLAMA, ARCH_QWEN2, ARCH_QWEN3 };
enum { ROPE_SCALING_NONE, ROPE_SCALING_LINEAR, ROPE_SCALING_LLAMA3, ROPE_SCALING_YARN };
enum { INIT_NORMAL, INIT_SHARP };
enum { CP_COMM_ALL_GATHER, CP_COMM_P2P };
enum { OFFLOAD_NONE, OFFLOAD_ACTIVATIONS, OFFLOAD_ALL };

// What differs between architectures. An --arch is one row of these values, in config.c.
typedef struct {
    bool rms_norm;           // instead of LayerNorm
    bool gated_mlp;          // SwiGLU instead of GELU
    bool learned_positions;  // instead of RoPE
    bool qkv_bias;
    bool other_biases;  // of the norms and of the block's other linear layers
    bool qk_norm;       // RMSNorm on each head of Q and K, before RoPE
} ModelFeatures;

typedef struct {
    int64_t arch;
    ModelFeatures has;
    int64_t layers, channels, heads, kv_heads, head_size, hidden, vocab, max_positions, untied;
    double norm_eps, rope_theta, rope_factor;
    int64_t rope_scaling, rope_length, window, init;
    double yarn_beta_fast, yarn_beta_slow, yarn_attention_factor;
    int64_t yarn_truncate;
    const char* layer_pattern;
} ModelConfig;

// The letters of --layer-pattern.
typedef enum { LOCAL_LAYER = 'S', GLOBAL_LAYER = 'L', GLOBAL_WITHOUT_ROPE = 'N' } LayerKind;

LayerKind layer_kind(const ModelConfig* model, int64_t layer);
int64_t count_layers(const ModelConfig* model, LayerKind kind);

typedef struct {
    const char *train, *val;  // files, folders or globs, separated by newlines
    int64_t shuffle, unique_files, doc_mask, eot, file_documents, doc_positions;
    int64_t batch, seq_len, tokens_per_step;
} DataConfig;

// How the work and the memory are divided. None of this changes the result, beyond rounding.
typedef struct {
    int64_t cp_scheme;  // a row of CP_SCHEMES
    int64_t cp, cp_layout, cp_comm, ulysses, tp, sp;
    int64_t zero, recompute, offload, loss_chunk;
} ParallelConfig;

typedef struct {
    int64_t threads, comm_timeout, attention, atomic_dq;
} DeviceConfig;

typedef struct {
    const char* dir;   // NULL until a run without -o makes its folder
    bool never_saves;  // as under -o none or --eval
    const char *dump_grads, *trace;
    int64_t resume, checkpoint_every, keep, val_every, val_batches;
    double checkpoint_minutes;  // negative for automatic checkpoints
    double max_minutes;
} OutputConfig;

typedef struct {
    const char *prompt, *prompt_file, *tokenizer;
    int64_t every, length, stop_token;
    double temperature;
    int64_t context;  // not a flag: the most tokens in the KV cache, or 0 if there are no samples
} SampleConfig;

typedef struct {
    int64_t ranks, all_layouts, gpus_per_node, doc_length;
    const char* gpu;
    double gpu_memory, host_memory, gpu_tflops, link_gbs, network_gbs;
} PlanConfig;

// Where a flag's value comes from. It is inherited from a preset or from a file.
typedef enum { ORIGIN_DEFAULT, ORIGIN_INHERITED, ORIGIN_GIVEN } Origin;

typedef struct {
    ModelConfig model;
    DataConfig data;
    OptimizerConfig optimizer;
    ParallelConfig parallel;
    DeviceConfig device;
    OutputConfig output;
    SampleConfig sample;
    PlanConfig plan;

    const char *source, *reference;  // -e, which is a preset or a file, and --reference
    int64_t seed, eval, help, version;

    bool is_test;     // the program is test_gpt_cp
    int64_t x_bytes;  // the size of floatX, in this build or in the one that --plan describes
    Origin* origins;  // for each flag of the table
    char* command;  // the command line for a shell, without the flags that --plan takes or chooses
} Config;

static inline int64_t sequences_per_step(const DataConfig* data) {
    return data->tokens_per_step / data->seq_len;
}

static inline bool wants_samples(const SampleConfig* sample) {
    return sample->every || sample->prompt || sample->prompt_file;
}

// Without a prompt, a sample starts from the one token that starts a document.
static inline int64_t prompt_length(const SampleConfig* sample, int64_t prompt_file_tokens) {
    return sample->prompt ? (int64_t)strlen(sample->prompt) : max64(1, prompt_file_tokens);
}

// The scheme that the flags name, and what they make of it: the scheme that runs, its token layout,
// and one rank's view of the mesh.
static inline const CpScheme* named_scheme(const ParallelConfig* p) {
    return CP_SCHEMES[p->cp_scheme];
}

const CpScheme* parallel_scheme(const ParallelConfig* p);
LayoutKind parallel_layout_kind(const ParallelConfig* p);
Mesh parallel_mesh(const ParallelConfig* p, const ModelConfig* model, int rank, int ranks);

// ---------------------------------------------------------------------------------------------
// Filling them (flags.h). A flag is named by its long form without the dashes, as in "seq-len".

// Starts from the defaults. Returns false if it has only printed --help or --version.
bool options_parse(Config* config, char** argv, bool is_test);

bool options_given(const Config* config, const char* name);       // on the command line
bool options_is_default(const Config* config, const char* name);  // neither given nor inherited
ShortText options_text(const Config* config, const char* name);   // of a number or a word

// Sets a flag from its text, unless it was given.
MUST_USE Error options_set(Config* config, const char* name, const char* value);

// Changes only the value, also that of a given flag. Returns whether the text is a valid one.
bool options_read(Config* config, const char* name, const char* value);

// These return NULL and false for a name that is not a preset's.
json_t* options_preset(const char* name);  // as a file's metadata would have it
bool options_apply_preset(Config* config);
char* options_preset_names(void);  // the caller frees it

// ---------------------------------------------------------------------------------------------
// Storing them in files (stored.c)

// Adds the settings that define the run to a file's metadata. With `all`, it also adds those that
// do not, such as the parallel layout.
void options_save(const Config* config, json_t* metadata, bool all);

// Takes the settings that the command line left out from a file's metadata: those of the model, or
// all of them to resume. It rejects flags that must not differ from the file's.
MUST_USE Error options_inherit(Config* config, const json_t* metadata, const char* path,
                               bool resume);

// Rejects a preset or a file whose model has another shape than the run's.
MUST_USE Error options_match_shape(const Config* config, const json_t* source);

// A gradient file may be from a release with other defaults. So the check takes that file's values
// for the flags whose defaults have changed.
MUST_USE Error options_inherit_changed_defaults(Config* config, const json_t* metadata);

// Rejects a reference run whose settings would give other gradients, or other later steps.
MUST_USE Error options_match_reference(const Config* config, const json_t* metadata,
                                       const char* path);

// Fills RoPE's head_size / 2 frequencies, and returns the factor for Q and K (rope.c).
double rope_frequencies(double* frequencies, const ModelConfig* c);

// ---------------------------------------------------------------------------------------------
// Validating them (config.c). These also compute the settings that are still UNSET.

bool architecture_has_rope(int64_t arch);
MUST_USE Error config_check_unused(const Config* config);

// `trained_length` is the longest sequence that the weights were trained on, or 0 for new weights.
MUST_USE Error model_config_resolve(ModelConfig* model, int64_t seq_len, int64_t trained_length);
MUST_USE Error parallel_config_resolve(ParallelConfig* parallel, const ModelConfig* model,
                                       int64_t ranks);
MUST_USE Error data_config_resolve(DataConfig* data, const ModelConfig* model,
                                   const ParallelConfig* parallel, int64_t ranks);
