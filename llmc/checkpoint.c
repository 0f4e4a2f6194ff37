// One tensor at a time passes through the host, in either direction.
#include "checkpoint.h"

#include "job.h"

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
    NewFile out = {0};
    if (job_rank() == 0) {
        out = file_create(path);
        safetensors_write_header(out.file, metadata, shapes, count);
    }
    for (int i = 0; i < count; i++) {
        const Tensor* t = &params->tensors[i % params->count];
        float* whole = params_gather(params, t, first + i / params->count);
        if (out.file) {
            fwrite(whole, sizeof(float), t->shape.rows * t->shape.cols, out.file);
        }
        free(whole);
    }
    if (out.file) {
        file_commit(&out);
    }
    free(shapes);
}
