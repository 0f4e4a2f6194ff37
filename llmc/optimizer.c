// ZeRO-1 cuts the gradients' all-reduce into its two halves, and updates between them:
//
//   plain    all-reduce gradients     -> every replica updates everything
//   ZeRO-1   reduce-scatter gradients -> each updates its piece -> all-gather weights
#include "optimizer.h"

#include <math.h>

void optimizer_zero_grads(Params* params) {
    for (Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        device_fill(t->grad, 0, t->size * (int64_t)sizeof(float));
    }
}

// Sums, not means: the loss was already divided by the targets of the whole step.
void optimizer_reduce(Params* params, Tensor* first, const Tensor* end) {
    Mesh* mesh = params->mesh;
    for (Tensor* t = first; t < end; t++) {
        if (mesh->sp && t->split == SPLIT_TOKENS) {
            comm_all_reduce(&mesh->tp, t->grad, t->size, DTYPE_F32);
        }
        if (params->zero) {
            comm_reduce_scatter(&mesh->replicas, t->grad, t->piece, DTYPE_F32);
        } else {
            comm_all_reduce(&mesh->replicas, t->grad, t->size, DTYPE_F32);
        }
    }
}

void optimizer_add_squares(Params* params, double* grad_squares) {
    comm_wait();
    for (Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        if (params_counts(params, t)) {
            add_squares(grad_squares, t->grad + t->piece_first, t->piece);
        }
    }
}

double optimizer_learning_rate(const Options* o, int64_t step) {
    if (step < o->warmup) {
        return o->lr * (double)(step + 1) / (double)o->warmup;
    }
    double progress = (double)(step - o->warmup) / (double)max64(1, o->steps - o->warmup);
    double last_fifth = 5.0 * (double)step / (double)o->steps - 4;
    double decayed = 0;  // of the way from the peak to the final rate
    if (o->schedule == SCHEDULE_COSINE) {
        decayed = 0.5 * (1 - cos(M_PI * progress));
    } else if (o->schedule == SCHEDULE_LINEAR) {
        decayed = progress;
    } else if (o->schedule == SCHEDULE_WSD && last_fifth > 0) {
        decayed = sqrt(last_fifth);
    }
    return o->lr * (1 - decayed * (1 - o->final_lr_frac));
}

void optimizer_update(Params* params, const Options* o, int64_t step, const double* grad_squares) {
    AdamW settings = {
        .lr = (float)optimizer_learning_rate(o, step),
        .beta1 = (float)o->beta1,
        .beta2 = (float)o->beta2,
        .eps = 1e-8F,
        .correction1 = (float)(1 - pow((float)o->beta1, (double)step + 1)),
        .correction2 = (float)(1 - pow((float)o->beta2, (double)step + 1)),
        .clip = (float)o->clip,
    };
    for (Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        settings.weight_decay = t->shape.dims == 2 ? (float)o->weight_decay : 0;
        adamw(t->weight + t->state_first, t->master, t->m, t->v, t->grad + t->state_first,
              grad_squares, t->state, &settings);
        if (params->zero) {
            comm_all_gather(&params->mesh->replicas, t->weight, t->piece, DTYPE_X);
        }
    }
    comm_wait();
}
