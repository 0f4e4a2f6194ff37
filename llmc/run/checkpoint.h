// Files of checkpoints, weights and gradients.
//
// The files are safetensors files of whole fp32 tensors, so any layout, back end and precision can
// read what any other wrote. docs/reference.md describes the format.
#pragma once

#include "files.h"
#include "llmc/params.h"
#include "metadata.h"

#define PARTIAL ".partial"  // the suffix of a file that is still being written

// A checkpoint is a weights file that also has the optimizer's moments and the run's progress.
typedef enum { CONTENT_WEIGHTS, CONTENT_CHECKPOINT, CONTENT_GRADIENTS } Content;

// ---------------------------------------------------------------------------------------------
// Reading

typedef struct {
    char* path;  // NULL if no file is open
    FILE* file;
    json_t *header, *metadata;
    int64_t data_start;
} Checkpoint;

// Reads and checks the header, and rejects a file that does not have the `needed` content.
void checkpoint_open(Checkpoint* file, const char* path, Content needed);
void checkpoint_close(Checkpoint* file);

// The two halves of checkpoint_open. The file has to be closed also after an error.
MUST_USE Error checkpoint_try_open(Checkpoint* file, const char* path);
void checkpoint_check_content(const Checkpoint* file, Content needed);

// A string, a hash, or a count up to 2^30 from the metadata. A missing one ends the job.
const char* checkpoint_text(const Checkpoint* file, const char* key);
uint64_t checkpoint_number(const Checkpoint* file, const char* key);
int64_t checkpoint_count(const Checkpoint* file, const char* key);

// Returns the stored tensor `prefix` + t->name, which the caller frees.
float* checkpoint_read(const Checkpoint* file, const char* prefix, const Tensor* t);

// Fills this rank's share of the parameters, and compares every checksum. It does not communicate.
MUST_USE Error checkpoint_load(Params* params, const Checkpoint* file, Content content);

// ---------------------------------------------------------------------------------------------
// Writing

// All ranks call it, and rank 0 writes. It adds the format and the checksums to `metadata`. Weights
// and moments that are not finite are neither written nor loaded.
void checkpoint_write(const char* path, const Params* params, Content content, json_t* metadata);

// Ends the job if checkpoint_write could not create this file, or must not replace it.
void checkpoint_check_gradient_file(const char* path);
