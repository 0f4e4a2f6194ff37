#include "params.h"

#include <math.h>

#include "io/crc32.h"
#include "system/job.h"

#define FLOATS(count) ((count) * (int64_t)sizeof(float))

Params params_make(Mesh* mesh, const Options* o, int capacity) {
    Tensor* tensors = host_alloc(capacity * (int64_t)sizeof(Tensor));
    return (Params){mesh, o->zero, !o->eval, tensors, 0, capacity};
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
        if (!params->trains) {
            continue;
        }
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

// A window on a tensor's local part, in device memory: the `count` elements from `first` on.
typedef struct {
    void* memory;
    int64_t first, count, element_bytes;
} Window;

// Copies between the whole tensor and what is real of it in the window.
static void transfer(const Tensor* t, Window w, char* whole, bool to_device) {
    const bool by_row =
        t->split == SPLIT_COLS && (t->cols != t->shape.cols || t->held.count < t->cols);
    const int64_t unit = t->split != SPLIT_COLS ? t->cols : by_row ? 1 : t->rows;
    for (int64_t r = 0; r < (by_row ? t->rows : 1); r++) {  // else it is all one run of memory
        const int64_t run = r * t->cols;
        const int64_t begin = max64(run, w.first);
        const int64_t bytes =
            (min64(run + t->held.count * unit, w.first + w.count) - begin) * w.element_bytes;
        if (bytes <= 0) {
            continue;
        }
        char* device = (char*)w.memory + (begin - w.first) * w.element_bytes;
        char* host =
            whole + (t->held.first * unit + r * t->shape.cols + begin - run) * w.element_bytes;
        if (to_device) {
            device_upload(device, host, bytes);
        } else {
            device_download(host, device, bytes);
        }
    }
}

static void upload(const Tensor* t, Window w, void* whole) {
    if (w.memory) {
        device_fill(w.memory, 0, w.count * w.element_bytes);
    }
    if (w.memory && whole) {
        transfer(t, w, whole, true);
    }
}

static Window state_of(const Tensor* t, Field field) {
    float* const fields[] = {t->master, t->m, t->v};
    return field == FIELD_GRAD ? (Window){t->grad, 0, t->size, sizeof(float)}
                               : (Window){fields[field], t->state_first, t->state, sizeof(float)};
}

void params_scatter(const Tensor* t, Field field, float* whole) {
    upload(t, state_of(t, field), whole);
    if (field == FIELD_MASTER) {
        upload(t, state_of(t, FIELD_M), NULL);
        upload(t, state_of(t, FIELD_V), NULL);
        for (int64_t i = 0; X_IS_BF16 && i < whole_size(t); i++) {
            const floatX x = float_to_x(whole[i]);
            memcpy((char*)whole + i * sizeof x, &x, sizeof x);
        }
        upload(t, (Window){t->weight, 0, t->size, sizeof(floatX)}, whole);
    }
}

// Each element has exactly one rank that answers for it. The others leave zeros.
float* params_gather(const Params* params, const Tensor* t, Field field) {
    float* whole = host_alloc(FLOATS(whole_size(t)));
    if (params_counts(params, t)) {
        const Window all = state_of(t, field);
        float* piece = (float*)all.memory + (t->piece_first - all.first);
        transfer(t, (Window){piece, t->piece_first, t->piece, sizeof(float)}, (char*)whole, false);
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
    uint32_t hash = 0;
    for (const Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
        float* whole = params_gather(params, t, FIELD_MASTER);
        hash = crc32_add(hash, whole, FLOATS(whole_size(t)));
        free(whole);
    }
    return hash;
}
