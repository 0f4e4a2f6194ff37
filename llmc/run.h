// What surrounds the training loop.
//
//   run.c       the inputs and outputs, and when to validate, save and stop
//   report.c    what a run prints and logs
//   sampler.c   choosing and printing generated tokens
//   plan.c      --plan, which compares the parallel layouts of a run without starting it
//
// All ranks call these functions together.
#pragma once

#include "checkpoint.h"
#include "cp.h"
#include "data.h"

// ---------------------------------------------------------------------------------------------
// Planning (plan.c)

// What the model needs on one rank.
typedef struct {
    int64_t parameters;      // of the whole model
    double flops_per_token;  // in the whole model's linear layers, forward and backward
    int64_t parameter_bytes, activation_bytes;
    Layout layout;
    int heads;                          // that this rank computes attention for
    int64_t ring_bytes, ulysses_bytes;  // sent for each layer and micro-batch
} ModelSize;

// The trainer's function that computes this for any rank of any mesh, without allocating.
typedef ModelSize MeasureModel(const Config* config, Mesh* mesh);

// Whether this run, or the one that --plan describes, is on GPUs.
static inline bool is_for_gpu(const PlanConfig* plan) {
    return device_info().is_gpu || plan->gpu || plan->gpu_memory || plan->gpu_tflops;
}

void plan_print(const Config* config, MeasureModel* measure);

// Ends a job that needs `bytes` on a rank and does not have them, and suggests a layout that fits.
void plan_fail_to_fit(const Config* config, MeasureModel* measure, int64_t bytes)
    __attribute__((noreturn));

// The peak FLOP/s in this build's precision, by the GPU's data sheet, or 0 if it is not known.
double gpu_peak_flops(const char* name);

// ---------------------------------------------------------------------------------------------
// Sampling (sampler.c)

typedef struct {
    const SampleConfig* config;
    uint64_t seed;
    int64_t eot;  // negative without --doc-mask

    const unsigned char** token_texts;  // from a tokenizer file, if any: a length and then bytes
    int64_t known_ids;                  // only these are sampled; 0 if the tokenizer is not known

    int64_t step;
    int32_t* tokens;
    int64_t prompt, count, end;  // the number of tokens in the prompt, so far, and at the end
} Sampler;

// The prompt is --prompt, or else the tokens of `prompt_file`, or else the start of a document.
Sampler sampler_create(const Config* config, const TokenizerInfo* tokenizer,
                       const TokenStream* prompt_file);
void sampler_begin(Sampler* s, int64_t step);

// Fills a batch of one sequence with at most the last `context` tokens. Returns the last's index.
int64_t sampler_fill(Batch* batch, const Sampler* s, int64_t context);

// Adds the next token, which is the same on all ranks. `logits` is on the device and covers the ids
// in `owned`. It is NULL on a rank that does not have the last token.
void sampler_choose(Sampler* s, const floatX* logits, Range owned);

// Prints the sample. Returns its entry for the log, or NULL if it was interrupted.
json_t* sampler_finish(const Sampler* s);

// ---------------------------------------------------------------------------------------------
// The run (run.c)

// A file of JSON lines, which only rank 0 opens.
typedef struct {
    FILE* file;
    int64_t done_step;  // after a resume: the step that is already validated or sampled, or -1
} Log;

typedef struct {
    Config config;
    Mesh mesh;
    const char* device;  // its description
    double peak_flops;   // of the whole job, or 0 if it is not known

    Checkpoint source;       // the file that the weights come from, if any
    bool resumes;            // whether the run continues from that file
    int64_t trained_length;  // the longest sequence that those weights were trained on
    TokenizerInfo tokenizer;
    DataLoader train, val;
    Sampler sampler;

    Log log, samples;
    bool has_results;  // this job has reported a step, a validation or a sample
    int64_t step;      // the number of steps done
    int64_t first_step, saved_step;
    double saved_at;
} Run;

// Setting up, in this order. Signals are caught first of all, so that an early one is not lost.
void run_catch_signals(void);
void run_open_inputs(Run* run);  // and completes the settings, which is all that --plan needs
void run_start_devices(Run* run);
void run_load_weights(Run* run, Params* params);
void run_open_outputs(Run* run, const ModelSize* size);

// Returns the exit status.
int run_finish(Run* run);

// Call the first before each micro-batch. It is true on all ranks after a signal on any of them, or
// when --max-minutes are almost over. The second repeats its last answer.
bool run_should_stop(void);
bool run_is_stopping(void);

// What is due after the step that was just done.
bool run_is_complete(const Run* run);
bool run_validation_is_due(const Run* run);
bool run_sample_is_due(const Run* run);
void run_save_if_due(Run* run, const Params* params);

// The gradients and the data of the step in progress.
void run_dump_gradients(const Run* run, const Params* params, double loss);
uint64_t run_batch_checksum(const Run* run);

// ---------------------------------------------------------------------------------------------
// Reports (report.c)

void report_summary(const Run* run, const ModelSize* size);
void report_open_files(Run* run);

// Whether the folder's log has a training step, as it does when a run's checkpoints were moved.
bool report_has_steps(const char* dir);

// The progress of a long step is the part of its attention FLOPs that the back end has finished.
void progress_begin(const char* what, int64_t step, int64_t micro_batches);
void progress_add_micro_batch(double attention_flops);
void progress_add_done(double attention_flops);  // the back end calls it, from any thread
ShortText progress_activity(void);               // such as "step 3"

typedef struct {
    double loss, grad_norm, lr, seconds;
    int64_t targets;          // that counted in the loss
    double matmul_flops;      // of the whole job
    double attention_flops;   // of this rank
    CpWork cp_work;           // of this rank
    int64_t cp_bytes;         // sent by this rank
    int64_t allocated_bytes;  // by this rank
} StepResult;

// Sums of losses by position in the document, in the buckets 0, 1, 2-3, 4-7 and so on.
enum { BUCKETS = 32 };
typedef struct {
    int64_t targets;
    double loss;
    double correct;  // this rank's targets that were the likeliest token
    double bucket_losses[BUCKETS], bucket_targets[BUCKETS];  // of this rank
} Validation;

static inline int position_bucket(int64_t position) {
    return position ? 64 - __builtin_clzll(position) : 0;
}

// These print a result, and add it to the log.
void report_step(Run* run, const StepResult* result);
void report_validation(Run* run, const Validation* v);
void report_sample(Run* run);
