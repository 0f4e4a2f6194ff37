// What surrounds the training loop.
//
//   inputs.c    opening the model and the data
//   defaults.c  the settings that the command leaves out
//   plan.c      choosing the parallel layout, and --plan
//   run.c       starting the run, when to validate and save, and ending it
//   stop.c      signals, the time limit, and errors that allow a save
//   report.c    what a run prints; logs.c, progress.c and trace.c have its other outputs
//   sampler.c   choosing and printing generated tokens
//
// All ranks call these functions together.
#pragma once

#include "folder.h"
#include "plan.h"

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
    int64_t first, document;     // the first token that the model sees, and that of its document

    char held[4];  // the start of a UTF-8 character, which is printed when it is complete
    int held_bytes;
    double start, first_token_at;
} Sampler;

// The prompt is --prompt, or else the tokens of `prompt_file`, or else the start of a document.
Sampler sampler_create(const Config* config, const TokenizerInfo* tokenizer,
                       const TokenStream* prompt_file);
void sampler_begin(Sampler* s, int64_t step);

// Whether the tokens so far must go through the model as a new prompt: at the start, and when the
// cache is full. The second function then returns how many of them do, and the third fills a batch
// of one sequence with those.
bool sampler_needs_prefill(const Sampler* s);
int64_t sampler_start_prefill(Sampler* s);
void sampler_fill(Batch* batch, const Sampler* s);

// Adds and prints the next token, which is the same on all ranks. `logits` is on the device and
// covers the ids in `owned`. It is NULL on a rank that does not have the last token.
void sampler_choose(Sampler* s, const floatX* logits, Range owned);

// Ends the sample. Returns its entry for the log, or NULL if it was interrupted.
json_t* sampler_finish(Sampler* s);

// ---------------------------------------------------------------------------------------------
// Stopping early (stop.c)

// Signals are caught first of all, so that an early one is not lost. A run that has nothing to save
// releases them again, and they then end it at once.
void stop_catch_signals(void);
void stop_release_signals(void);

// The run stops early enough before `minutes` are over, so that a save of this length still fits.
void stop_set_time_limit(double minutes, double save_seconds);

// A reason to stop is the number of a signal, or one of these.
enum { KEEP_RUNNING = 0, OUT_OF_TIME = 1000, PENDING_ERROR };

// Call the first before each micro-batch: it is true on all ranks after a signal or an error on any
// of them, or when the time is almost over. The second looks only for an error, before results are
// used. The third gives the reason that they have found.
bool stop_is_requested(void);
bool stop_has_error(void);
int stop_reason(void);
const char* stop_reason_name(void);

// ---------------------------------------------------------------------------------------------
// The run

// A file of JSON lines, which only rank 0 opens.
typedef struct {
    FILE* file;
    int64_t done_step;  // after a resume: the step that is already validated or sampled, or -1
    char* held_lines;   // `file` writes to these until the run has a folder
    size_t held_bytes;
} Log;

typedef struct {
    Config config;
    Machine machine;
    Mesh mesh;
    const char* device;  // its description
    double peak_flops;   // of the whole job, or 0 if it is not known

    Checkpoint source;          // the file that the weights come from, if any
    const char* source_folder;  // if that file is the newest checkpoint of a run's folder
    bool resumes;               // whether the run continues from that file
    int64_t trained_length;     // the longest sequence that those weights were trained on
    TokenizerInfo tokenizer;
    DataLoader train, val;
    uint64_t train_checksum, val_checksum;  // on rank 0
    Sampler sampler;

    Log log, samples;
    bool has_results;  // this job has reported a step, a validation or a sample
    int64_t step;      // the number of steps done
    int64_t first_step, saved_step;
    double saved_at;      // or the start of training, before the first save
    double save_seconds;  // that the last save took
} Run;

// The data that most of the run's time goes to, or NULL if there is none.
static inline const DataLoader* run_main_data(const Run* run) {
    const DataLoader* data = run->config.eval ? &run->val : &run->train;
    return data->stream.files ? data : NULL;
}

// Setting up, in this order. The first two (inputs.c) are all that --plan needs.
void run_open_inputs(Run* run);
void run_create_loaders(Run* run);
void run_start_devices(Run* run, MeasureModel* measure);  // and chooses the layout
void run_load_weights(Run* run, Params* params);
void run_open_outputs(Run* run, const ModelSize* size);

// Returns the exit status.
int run_finish(Run* run);

// What is due after the step that was just done.
bool run_is_complete(const Run* run);
bool run_validation_is_due(const Run* run);
bool run_sample_is_due(const Run* run);
void run_save_if_due(Run* run, const Params* params);

// The targets of the sequences [first, end). The count is cut short if the run has to stop.
int64_t run_count_targets(const DataLoader* data, int64_t first, int64_t end);

// The gradients and the data of the step in progress.
void run_dump_gradients(const Run* run, const Params* params, double loss);
uint64_t run_batch_checksum(const Run* run);

// Choosing the settings that depend on the inputs (defaults.c), in this order.
void defaults_for_data(Run* run, int64_t prompt_file_tokens);
void defaults_for_model(Run* run);
void defaults_for_training(Run* run);  // when the number of steps is known

// ---------------------------------------------------------------------------------------------
// The logs (logs.c)

// Opens the logs and records the settings. Without a folder it holds the logs in memory, and a
// second call, when there is a folder, moves them there.
void logs_open(Run* run);

// The settings of the latest start in a folder, with "ranks", or NULL if they cannot be read.
json_t* logs_read_settings(const char* dir);

// Whether the folder's log has a training step, as it does when a run's checkpoints were moved.
bool logs_have_steps(const char* dir);

// Takes ownership of the entry, which may be NULL.
void log_write(Run* run, const Log* log, json_t* entry);

// ---------------------------------------------------------------------------------------------
// The file of --trace (trace.c). All ranks call these, and without a path they do nothing.

void trace_open(const char* path);
void trace_flush(void);  // after a device_wait, and with no span open
void trace_close(void);

// ---------------------------------------------------------------------------------------------
// Reports (report.c and progress.c)

void report_summary(const Run* run, const ModelSize* size);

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
    int64_t allocated_bytes;  // by this rank, on its device
    int64_t host_bytes;       // and in pinned memory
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
