// One tensor at a time passes through the host, in either direction.
#include "checkpoint.h"

#include <math.h>

#include "command.h"
#include "llmc/io/rundir.h"
#include "llmc/system/job.h"

#define FORMAT_VERSION 1

static const struct {
    const char* name;
    Field first, last;
} CONTENTS[] = {
    [CONTENT_WEIGHTS] = {"weights", FIELD_MASTER, FIELD_MASTER},
    [CONTENT_CHECKPOINT] = {"checkpoint", FIELD_MASTER, FIELD_V},
    [CONTENT_GRADIENTS] = {"gradients", FIELD_GRAD, FIELD_GRAD},
};

static TensorShape stored_shape(const Tensor* t, Field field) {
    const char* prefix = field == FIELD_M ? "adam_m." : field == FIELD_V ? "adam_v." : "";
    TensorShape shape = t->shape;
    snprintf(shape.name, sizeof shape.name, "%s%.56s", prefix, t->shape.name);
    return shape;
}

uint64_t checkpoint_number(const Safetensors* file, const char* key) {
    const char* text = metadata_get(&file->metadata, key);
    if (!text || !*text || text[strspn(text, "0123456789")]) {
        fail("%s is damaged: its metadata has no number for '%s'", file->path, key);
    }
    return strtoull(text, NULL, 10);
}

int64_t checkpoint_count(const Safetensors* file, const char* key) {
    if (checkpoint_number(file, key) > 1 << 30) {
        fail("%s is damaged: its '%s' is over 2^30", file->path, key);
    }
    return (int64_t)checkpoint_number(file, key);
}

typedef struct {
    char* path;
    Safetensors file;
} Candidate;

static void verify(void* argument) {
    Candidate* candidate = argument;
    safetensors_open(&candidate->file, candidate->path);
    safetensors_verify(&candidate->file);
}

char* checkpoint_find(const char* dir) {
    int64_t step = INT64_MAX;
    bool any = false;
    for (const char* problem = ""; problem && (step = rundir_newest_before(dir, step)) >= 0;) {
        Candidate candidate = {rundir_checkpoint_path(dir, step)};
        problem = attempt(verify, &candidate);
        if (problem) {
            say("warning: passing over a checkpoint: %s", problem);
        }
        any = true;
        safetensors_close(&candidate.file);
        free(candidate.path);
    }
    if (any && step < 0) {
        fail("every checkpoint in %s is damaged; restore one, or choose another -o to start again",
             dir);
    }
    job_broadcast(&step, sizeof step);
    return step < 0 ? NULL : rundir_checkpoint_path(dir, step);
}

static bool is_finite(const float* data, const TensorShape* shape) {
    int bad = 0;
    for (int64_t i = 0; i < shape->rows * shape->cols; i++) {
        bad |= !isfinite(data[i]);
    }
    return !bad;
}

void checkpoint_open(Safetensors* file, const char* path, Content needed) {
    safetensors_open(file, path);
    const char* format = metadata_get(&file->metadata, "gpt_cp_content");
    if (!format) {
        fail("%s is a safetensors file from another program; import its folder with "
             "dev/convert.py",
             path);
    }
    uint64_t version = checkpoint_number(file, "gpt_cp_version");
    if (version != FORMAT_VERSION) {
        fail("%s has format version %" PRIu64 ", and this build reads version %d; update it", path,
             version, FORMAT_VERSION);
    }
    bool has_weights = strcmp(format, CONTENTS[CONTENT_CHECKPOINT].name) == 0;
    if (strcmp(format, CONTENTS[needed].name) != 0 && !(needed == CONTENT_WEIGHTS && has_weights)) {
        fail("%s is a %s file, but a %s file is needed here, as %s writes", path, format,
             CONTENTS[needed].name, needed == CONTENT_GRADIENTS ? "--dump-grads" : "-o");
    }
}

void checkpoint_load(Params* params, const Safetensors* file, Content content) {
    for (Field field = CONTENTS[content].first; field <= CONTENTS[content].last; field++) {
        for (const Tensor* t = params->tensors; t < params->tensors + params->count; t++) {
            TensorShape shape = stored_shape(t, field);
            float* whole = host_alloc(shape.rows * shape.cols * (int64_t)sizeof(float));
            safetensors_read(file, whole, &shape);
            if (!is_finite(whole, &shape)) {
                fail("%s has NaN or infinity in %s; use an earlier file", file->path, shape.name);
            }
            params_scatter(t, field, whole);
            free(whole);
        }
    }
}

void checkpoint_write(const char* path, const Params* params, const Options* o, Content content,
                      Metadata* metadata) {
    metadata_set(metadata, "gpt_cp_content", "%s", CONTENTS[content].name);
    metadata_set(metadata, "gpt_cp_version", "%d", FORMAT_VERSION);
    options_save(o, metadata);

    const Field first = CONTENTS[content].first;
    const int count = params->count * (int)(CONTENTS[content].last - first + 1);
    TensorShape* shapes = host_alloc(count * (int64_t)sizeof(TensorShape));
    for (int i = 0; i < count; i++) {
        shapes[i] = stored_shape(&params->tensors[i % params->count], first + i / params->count);
    }
    const bool writes = job_rank() == 0;
    SafetensorsWriter out = {0};
    if (writes) {
        out = safetensors_create(path, metadata, shapes, count);
    }
    for (int i = 0; i < count; i++) {
        const Tensor* t = &params->tensors[i % params->count];
        float* whole = params_gather(params, t, first + i / params->count);
        if (writes && content != CONTENT_GRADIENTS && !is_finite(whole, &shapes[i])) {
            file_discard(&out.file);
            fail("%s has overflowed, so training stops without saving it; try a lower -l",
                 shapes[i].name);
        }
        if (writes) {
            safetensors_write(&out, whole);
        }
        free(whole);
    }
    if (writes) {
        safetensors_commit(&out);
    }
    free(shapes);
}
