// AdamW, and the sums of the gradients over the ranks, in the order of a step.
#pragma once

#include "params.h"

enum { SCHEDULE_COSINE, SCHEDULE_LINEAR, SCHEDULE_CONSTANT, SCHEDULE_WSD };

typedef struct {
    int64_t steps, warmup, schedule;
    double lr, final_lr_frac, weight_decay, beta1, beta2, clip;
} OptimizerConfig;

void optimizer_zero_grads(Params* params);

// These start to sum a bucket's gradients: the partial ones over TP, and then all over DP x CP.
void optimizer_sum_over_tp(Params* params, Bucket* bucket);
void optimizer_sum_over_replicas(Params* params, Bucket* bucket);

// Waits for those sums, and adds this rank's part of the squared gradient norm to a device total.
void optimizer_add_grad_squares(Params* params, double* grad_squares);

// Steps count from 0. `grad_squares` has been summed over all ranks.
double optimizer_learning_rate(const OptimizerConfig* config, int64_t step);
void optimizer_step(Params* params, const OptimizerConfig* config, int64_t step,
                    const double* grad_squares);
