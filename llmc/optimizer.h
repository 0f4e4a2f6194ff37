// From each rank's gradients to the next weights: reduction, clipping, AdamW and ZeRO-1.
#pragma once

#include "params.h"

void optimizer_zero_grads(Params* params);

// Starts summing the gradients of the tensors [first, end) over the ranks.
void optimizer_reduce(Params* params, Tensor* first, const Tensor* end);

// Waits for those sums, and adds this rank's share of the squared gradient norm to a device total.
void optimizer_add_squares(Params* params, double* grad_squares);

// Steps count from 0. `grad_squares` has been summed over the job.
double optimizer_learning_rate(const Options* o, int64_t step);
void optimizer_update(Params* params, const Options* o, int64_t step, const double* grad_squares);
