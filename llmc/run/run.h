// A run: all that surrounds the model. Its settings, its data, its ranks, and what it writes.
// All ranks call everything here together.
#pragma once

#include "llmc/params.h"
#include "report.h"
#include "settings.h"

typedef struct {
    Options options;
    Inputs inputs;
    Mesh mesh;
    DataLoader train, val;
    FILE *log, *samples;
    int64_t step;  // steps done
    int64_t first_step, saved_step;
    double saved_at;
} Run;

// With the settings resolved: readies the data, the device and the mesh.
void run_start(Run* run);

// With the model's memory in place: sets its weights, and opens the output.
void run_begin(Run* run, Params* params, const ModelSize* size);

// Returns the exit status.
int run_finish(Run* run);

static inline int64_t rows_per_step(const Options* o) {
    return o->tokens_per_step / o->seq_len;
}

// What is due after the step just done. What the logs show to be done already, is not: these come
// after the save, so a run that resumes may have done them or not.
bool run_is_complete(const Run* run);
bool run_validation_is_due(const Run* run);
bool run_sample_is_due(const Run* run);

// Saves a checkpoint if one is due: by steps, by the clock, at the end, or when the run must stop.
void run_save_if_due(Run* run, const Params* params);

// Writes the gradients of the step under way.
void run_dump_gradients(const Run* run, const Params* params, double loss);
uint64_t run_batch_hash(const Run* run);
