// What the user sees: the run at its start, progress within a long step, and a line for each step
// on the screen and in log.jsonl.
#pragma once

#include "dataloader.h"
#include "llmc/cp.h"
#include "llmc/mesh.h"

// The model as one rank has it.
typedef struct {
    int64_t parameters;  // of the whole model
    double token_flops;  // in the whole model's matrix products
    int64_t parameter_bytes, activation_bytes;
    Layout layout;
    int heads;                          // inside attention
    int64_t ring_bytes, ulysses_bytes;  // sent for a layer and micro-batch
} ModelSize;

// All ranks call it, and it shows the largest's memory.
void report_start(const Options* o, const Mesh* mesh, const ModelSize* size,
                  const DataLoader* train, const DataLoader* val);

// A step or a validation is a number of micro-batches, and its progress is the share of their
// attention FLOPs that the back end has reported to progress_advance. The host may run ahead.
void progress_begin(const char* what, int64_t step, int64_t micro_batches);
void progress_micro_batch(double flops);
void progress_advance(double flops);

typedef struct {
    int64_t step;  // from 1
    double loss, grad_norm, lr, seconds;
    double attention_flops, matmul_flops;  // of the whole job
    int64_t cp_bytes;                      // of the largest rank
    int64_t epoch;                         // from 1
} StepResult;

// Losses by position in the row, in the buckets 0, 1, 2-3, 4-7 and so on.
enum { BUCKETS = 32 };
typedef struct {
    double sums[BUCKETS], counts[BUCKETS];
} PositionLosses;

void position_losses_add(PositionLosses* losses, int64_t position, double loss);

typedef struct {
    int64_t step, targets;
    double loss;
    PositionLosses by_position;  // of this rank, under --eval
} Validation;

// All ranks call these. `log` may be NULL.
void report_step(const Options* o, const StepResult* result, FILE* log);
void report_validation(const Options* o, const Validation* v, FILE* log);
