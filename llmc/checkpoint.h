// Checkpoints, weights and gradients as safetensors files of whole fp32 tensors, so that any
// layout, back end and precision reads what any other wrote. docs/formats.md has the format.
#pragma once

#include "params.h"

// A checkpoint is a weights file plus the optimizer's moments and the run's progress.
typedef enum { CONTENT_WEIGHTS, CONTENT_CHECKPOINT, CONTENT_GRADIENTS } Content;

// Refuses a file that does not hold `needed`.
void checkpoint_open(Safetensors* file, const char* path, Content needed);
void checkpoint_load(Params* params, const Safetensors* file, Content content);

// A count or a hash from the file's metadata.
uint64_t checkpoint_number(const Safetensors* file, const char* key);

// All ranks call it, and rank 0 writes. It adds the format and the settings to `metadata`.
void checkpoint_write(const char* path, const Params* params, const Options* o, Content content,
                      Metadata* metadata);
