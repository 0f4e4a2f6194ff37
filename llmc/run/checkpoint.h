// Checkpoints, weights and gradients as safetensors files of whole fp32 tensors, so that any
// layout, back end and precision reads what any other wrote. docs/formats.md has the format.
#pragma once

#include "llmc/params.h"

// A checkpoint is a weights file plus the optimizer's moments and the run's progress.
typedef enum { CONTENT_WEIGHTS, CONTENT_CHECKPOINT, CONTENT_GRADIENTS } Content;

// All ranks call it. Returns the path of a run's newest whole checkpoint, for the caller to free,
// or NULL if it has none at all. It names the damaged ones that it passes over.
char* checkpoint_find(const char* dir);

// Refuses a file that does not hold `needed`.
void checkpoint_open(Safetensors* file, const char* path, Content needed);
void checkpoint_load(Params* params, const Safetensors* file, Content content);

// A hash or a count from the file's metadata.
uint64_t checkpoint_number(const Safetensors* file, const char* key);
int64_t checkpoint_count(const Safetensors* file, const char* key);  // up to 2^30

// All ranks call it, and rank 0 writes. It adds the format and the settings to `metadata`.
// Weights and moments that are not finite are neither written nor loaded.
void checkpoint_write(const char* path, const Params* params, const Options* o, Content content,
                      Metadata* metadata);
