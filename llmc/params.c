#include "params.h"

#include <math.h>

#include "job.h"

#define FLOATS(count) ((count) * (int64_t)sizeof(float))

Params params_make(Mesh* mesh, bool zero, int capacity) {
    return (Params){mesh, zero, host_alloc(capacity * (int64_t)sizeof(Tensor)), 0, capacity};
}

void params_free(Params* params) {
    free(params->tensors);
}

static bool is_split(const Tensor* t) {
    return t->split == SPLIT_ROWS || t->split == SPLIT_COLS;
}

static int64_t whole_size(const Tensor* t) {
    return t->shape.rows * t->shape.cols;
}

Tensor* params_add(Params* params, const char* prefix, const char* name, int64_t rows, int64_t cols,
                   Split split, Init init) {
    assert(params->count < params->capacity);
    Tensor* t = &params->tensors[params->count++];
    *t = (Tensor){.shape = {"", cols ? 2 : 1, rows, max64(cols, 1)}, .split = split, .init = init};
    snprintf(t->shape.name, sizeof t->shape.name, "%s%s", prefix, name);

    t->rows = t->shape.rows;
    t->cols = t->shape.cols;
    t->held = (IdRange){0, t->rows};
    if (is_split(t)) {
        const Group* tp = &params->mesh->tp;
        int64_t* extent = split == SPLIT_ROWS ? &t->rows : &t->cols;
        int64_t whole = *extent;
        *extent = round_up(ceil_div(whole, tp->size), 8);
        t->held.first = min64(tp->rank * *extent, whole);
        t->held.count = min64(*extent, whole - t->held.first);
    }

    const Group* replicas = &params->mesh->replicas;
    t->piece = round_up(ceil_div(t->rows * t->cols, replicas->size), 8);
    t->piece_first = replicas->rank * t->piece;
    t->size = replicas->size * t->piece;
    t->state = params->zero ? t->piece : t->size;
    t->state_first = params->zero ? t->piece_first : 0;
    return t;
}

void params_place(Params* params, Arena* arena) {
    for (Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        t->weight = TAKE(arena, floatX, t->size);
        t->grad = TAKE(arena, float, t->size);
        t->m = TAKE(arena, float, t->state);
        t->v = TAKE(arena, float, t->state);
        if (X_IS_BF16) {
            t->master = TAKE(arena, float, t->state);
        } else if (t->weight) {
            t->master = (float*)t->weight + t->state_first;  // fp32 weights are their own masters
        }
    }
}

int64_t params_total(const Params* params) {
    int64_t total = 0;
    for (int i = 0; i < params->count; i++) {
        total += whole_size(&params->tensors[i]);
    }
    return total;
}

bool params_counts(const Params* params, const Tensor* t) {
    return is_split(t) || params->mesh->tp.rank == 0;
}

// Copies the real part of the local tensor out of the whole one, or back into it.
static void copy_local(const Tensor* t, float* dst, const float* src, bool to_local) {
    bool by_cols = t->split == SPLIT_COLS;
    int64_t rows = by_cols ? t->rows : 1;  // held rows are one run of memory
    int64_t width = by_cols ? t->held.count : t->held.count * t->cols;
    int64_t start = by_cols ? t->held.first : t->held.first * t->cols;
    for (int64_t r = 0; r < rows; r++) {
        int64_t local = r * t->cols;
        int64_t whole = start + r * t->shape.cols;
        memcpy(dst + (to_local ? local : whole), src + (to_local ? whole : local), FLOATS(width));
    }
}

static float* state_of(const Tensor* t, Field field) {
    return field == FIELD_MASTER ? t->master : field == FIELD_M ? t->m : t->v;
}

void params_scatter(const Tensor* t, Field field, const float* whole) {
    assert(field != FIELD_GRAD);
    float* local = host_alloc(FLOATS(t->size));
    copy_local(t, local, whole, true);
    device_upload(state_of(t, field), local + t->state_first, FLOATS(t->state));
    if (field == FIELD_MASTER) {
        device_upload(t->grad, local, FLOATS(t->size));  // the gradient is not in use yet
        cast_to_x(t->weight, t->grad, t->size);
        device_fill(t->m, 0, FLOATS(t->state));
        device_fill(t->v, 0, FLOATS(t->state));
    }
    free(local);
}

// Each element has exactly one rank that answers for it. The others leave zeros.
float* params_gather(const Params* params, const Tensor* t, Field field) {
    float* whole = host_alloc(FLOATS(whole_size(t)));
    if (params_counts(params, t)) {
        const float* piece = field == FIELD_GRAD
                                 ? t->grad + t->piece_first
                                 : state_of(t, field) + (t->piece_first - t->state_first);
        float* local = host_alloc(FLOATS(t->size));
        device_download(local + t->piece_first, piece, FLOATS(t->piece));
        copy_local(t, whole, local, false);
        free(local);
    }
    job_merge(whole, FLOATS(whole_size(t)));
    return whole;
}

// An element depends on the seed, its tensor's name and its index in the whole tensor.
void params_initialize(Params* params, uint64_t seed) {
    for (Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        uint64_t key = hash_bytes(seed, t->shape.name, (int64_t)strlen(t->shape.name));
        float* whole = host_alloc(FLOATS(whole_size(t) + 1));
#pragma omp parallel for
        for (int64_t i = 0; i < whole_size(t); i += 2) {  // Box-Muller makes two at a time
            uint64_t bits = hash64(key, i);
            double radius = t->init.std * sqrt(-2 * log(((double)(bits >> 32) + 1) * 0x1p-32));
            double angle = 2 * M_PI * (uint32_t)bits * 0x1p-32;
            whole[i] = (float)(t->init.mean + radius * cos(angle));
            whole[i + 1] = (float)(t->init.mean + radius * sin(angle));
        }
        params_scatter(t, FIELD_MASTER, whole);
        free(whole);
    }
}

uint64_t params_hash(const Params* params) {
    uint64_t hash = 0;
    for (const Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        float* whole = params_gather(params, t, FIELD_MASTER);
        hash = hash_bytes(hash, whole, FLOATS(whole_size(t)));
        free(whole);
    }
    return hash;
}
