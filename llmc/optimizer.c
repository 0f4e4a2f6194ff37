// AdamW with ZeRO. ZeRO-1 splits the all-reduce of the gradients into its two halves, and updates
// the weights between them. ZeRO-3 puts off the second half until a block needs its weights.
//
//   without   all-reduce the gradients     -> every replica updates the whole shard
//   ZeRO-1    reduce-scatter the gradients -> each updates its partition -> all-gather the weights
//   ZeRO-3    reduce-scatter the gradients -> each updates its partition
#include "optimizer.h"

// ---------------------------------------------------------------------------------------------
// The optimizer always runs on the device. So what is kept on the host goes there and back, in
// chunks. What is kept on the device is a single chunk, and stays where it is.

// The chunk that starts at element `first`. It is empty at the end of the range.
static Range chunk_at(const Params* params, Range range, int64_t first) {
    return intersect(range, (Range){first, params->on_host ? params->chunk.count : range.count});
}

static Range next_chunk(const Params* params, Range range, Range chunk) {
    return chunk_at(params, range, chunk.first + chunk.count);
}

static float* load_chunk(const Params* params, const Bucket* b, Field field, Range chunk) {
    float* kept = field_at(b, field, chunk.first);
    if (!params->on_host) {
        return kept;
    }
    device_copy(params->chunk.fields[field], kept, chunk.count * (int64_t)sizeof(float));
    return params->chunk.fields[field];
}

// ---------------------------------------------------------------------------------------------
// The gradients

void optimizer_zero_grads(Params* params) {
    for (Bucket* b = params->first_bucket; b; b = b->next) {
        if (b->is_fetched) {
            b->has_kept_grad = false;
        } else {
            device_fill(b->grad, 0, b->size * (int64_t)sizeof(float));
        }
    }
}

void optimizer_sum_over_tp(Params* params, Bucket* b) {
    const Range summed = bucket_sections(b, SUMMED_VECTORS, SECTIONS);
    if (summed.count > 0) {
        b->tp_sum =
            comm_all_reduce(&params->mesh->tp, b->grad + summed.first, summed.count, DTYPE_F32);
    }
}

// This is a sum, not a mean, because the loss was already divided by all the targets of the step.
void optimizer_sum_over_replicas(Params* params, Bucket* b) {
    Group* replicas = &params->mesh->replicas;
    if (params->zero == ZERO_0) {
        b->replica_sum = comm_all_reduce(replicas, b->grad, b->size, DTYPE_F32);
    } else {
        b->replica_sum = comm_reduce_scatter(replicas, b->grad, b->partition.count, DTYPE_F32);
    }
}

void optimizer_add_grad_squares(Params* params, double* grad_squares) {
    for (const Bucket* b = params->first_bucket; b; b = b->next) {
        comm_wait(b->tp_sum);
        comm_wait(b->replica_sum);
        const Range counted = bucket_sections(b, MATRICES, counted_sections(params));
        const Range r = intersect(b->partition, counted);
        for (Range c = chunk_at(params, r, r.first); c.count > 0; c = next_chunk(params, r, c)) {
            add_squares(grad_squares, load_chunk(params, b, FIELD_GRAD, c), c.count);
        }
    }
}

// ---------------------------------------------------------------------------------------------
// The update

double optimizer_learning_rate(const OptimizerConfig* c, int64_t step) {
    if (step < c->warmup) {
        return c->lr * (double)(step + 1) / (double)c->warmup;
    }
    const double progress = (double)(step - c->warmup) / (double)max64(1, c->steps - c->warmup);
    const double progress_in_last_fifth = 5.0 * (double)step / (double)c->steps - 4;
    double decay = 0;  // from 0 at the peak rate to 1 at the final rate
    if (c->schedule == SCHEDULE_COSINE) {
        decay = 0.5 * (1 - cos(M_PI * progress));
    } else if (c->schedule == SCHEDULE_LINEAR) {
        decay = progress;
    } else if (c->schedule == SCHEDULE_WSD && progress_in_last_fifth > 0) {
        decay = sqrt(progress_in_last_fifth);
    }
    return c->lr * (1 - decay * (1 - c->final_lr_frac));
}

static void update_chunk(const Params* params, const Bucket* b, Range chunk,
                         const double* grad_squares, const AdamW* settings) {
    floatX* kept_weight = b->kept_weight + (chunk.first - b->kept.first);
    floatX* weight = params->on_host ? params->chunk.weight : kept_weight;
    float* fields[FIELDS];
    for (Field field = FIELD_MASTER; field < FIELDS; field++) {
        fields[field] = load_chunk(params, b, field, chunk);
    }
    adamw(weight, fields[FIELD_MASTER], fields[FIELD_M], fields[FIELD_V], fields[FIELD_GRAD],
          grad_squares, chunk.count, settings);
    if (!params->on_host) {
        return;
    }
    device_copy(kept_weight, weight, chunk.count * (int64_t)sizeof(floatX));
    for (Field field = FIELD_MASTER; field <= FIELD_V; field++) {
        device_copy(field_at(b, field, chunk.first), fields[field],
                    chunk.count * (int64_t)sizeof(float));
    }
}

static void update(const Params* params, const Bucket* b, Range range, const double* grad_squares,
                   AdamW settings) {
    const Range r = intersect(range, b->kept);
    for (Range c = chunk_at(params, r, r.first); c.count > 0; c = next_chunk(params, r, c)) {
        update_chunk(params, b, c, grad_squares, &settings);
    }
}

void optimizer_step(Params* params, const OptimizerConfig* c, int64_t step,
                    const double* grad_squares) {
    AdamW settings = {
        .lr = (float)optimizer_learning_rate(c, step),
        .beta1 = (float)c->beta1,
        .beta2 = (float)c->beta2,
        .eps = 1e-8F,
        .correction1 = (float)(1 - pow((float)c->beta1, (double)step + 1)),
        .correction2 = (float)(1 - pow((float)c->beta2, (double)step + 1)),
        .clip = (float)c->clip,
    };
    for (Bucket* b = params->first_bucket; b; b = b->next) {
        settings.weight_decay = (float)c->weight_decay;
        update(params, b, bucket_sections(b, MATRICES, SHARDED_VECTORS), grad_squares, settings);
        settings.weight_decay = 0;
        update(params, b, bucket_sections(b, SHARDED_VECTORS, SECTIONS), grad_squares, settings);
        if (params->zero != ZERO_0 && !b->is_fetched) {
            b->weight_gather =
                comm_all_gather(&params->mesh->replicas, b->weight, b->partition.count, DTYPE_X);
        }
    }
    for (const Bucket* b = params->first_bucket; b; b = b->next) {
        comm_wait(b->weight_gather);
    }
}
