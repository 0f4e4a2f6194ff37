#include "safetensors.h"

#include "files.h"
#include "job.h"

enum { MAX_HEADER_BYTES = 100 << 20 };

static StoredTensor parse_tensor(Json* json, const char* name) {
    StoredTensor tensor = {.shape.cols = 1};
    TensorShape* shape = &tensor.shape;
    snprintf(shape->name, sizeof shape->name, "%s", name);
    for (int i = 0; json_more(json, i, "{}"); i++) {
        const char* key = json_key(json);
        if (strcmp(key, "dtype") == 0) {
            tensor.is_f32 = strcmp(json_string(json), "F32") == 0;
        } else if (strcmp(key, "shape") == 0) {
            for (shape->dims = 0; json_more(json, shape->dims, "[]"); shape->dims++) {
                *(shape->dims == 0 ? &shape->rows : &shape->cols) = json_count(json);
            }
        } else if (strcmp(key, "data_offsets") == 0) {
            for (int j = 0; json_more(json, j, "[]"); j++) {
                *(j == 0 ? &tensor.begin : &tensor.end) = json_count(json);
            }
        } else {
            json_damaged(json, "dtype, shape or data_offsets");
        }
    }
    return tensor;
}

static void parse_header(Safetensors* file, int64_t bytes) {
    Json json = {file->path, file->header, file->header};
    for (int i = 0; json_more(&json, i, "{}"); i++) {
        const char* name = json_key(&json);
        if (strcmp(name, "__metadata__") == 0) {
            json_metadata(&json, &file->metadata);
        } else {
            const StoredTensor tensor = parse_tensor(&json, name);
            file->tensors = host_resize(file->tensors, (int64_t)sizeof tensor * (file->count + 1));
            file->tensors[file->count++] = tensor;
        }
    }
    json_end(&json, bytes);
}

void safetensors_open(Safetensors* file, const char* path) {
    *file = (Safetensors){.path = text_format("%s", path)};
    int64_t size;
    file->file = file_open(path, &size);
    char start[256];
    int64_t known = (int64_t)fread(start, 1, sizeof start, file->file);
    if (known < 10 || start[8] != '{') {
        const char* kind = file_mistaken_kind(start, known, true);
        fail("%s is not a safetensors file%s%s", path, kind ? ": it is " : "",
             kind ? kind : "; dev/convert.py imports other programs' models");
    }
    int64_t header_bytes;
    memcpy(&header_bytes, start, 8);
    if (header_bytes < 2 || header_bytes > min64(MAX_HEADER_BYTES, size - 8)) {
        fail("%s is cut short or damaged: it has %" PRId64 " bytes, but claims a header of %" PRIu64
             "; copy it again",
             path, size, (uint64_t)header_bytes);
    }
    file->header = host_alloc(header_bytes + 1);
    file_read_at(file->file, path, file->header, 8, header_bytes);
    parse_header(file, header_bytes);

    file->data_start = 8 + header_bytes;
    int64_t needed = 0;
    for (int i = 0; i < file->count; i++) {
        needed = max64(needed, file->data_start + file->tensors[i].end);
    }
    if (size < needed) {
        fail("%s is cut short: it has %" PRId64 " bytes of the %" PRId64
             " that its header lists; copy it again",
             path, size, needed);
    }
}

void safetensors_read(const Safetensors* file, float* data, const TensorShape* shape) {
    for (int i = 0; i < file->count; i++) {
        const StoredTensor* t = &file->tensors[i];
        if (strcmp(t->shape.name, shape->name) != 0) {
            continue;
        }
        int64_t bytes = shape->rows * shape->cols * (int64_t)sizeof(float);
        if (!t->is_f32 || t->shape.dims != shape->dims || t->shape.rows != shape->rows ||
            t->shape.cols != shape->cols || t->end - t->begin != bytes) {
            fail("%s: the model needs %s as %" PRId64 " x %" PRId64 " in F32, but it is %" PRId64
                 " x %" PRId64 " in %" PRId64 " bytes of %s",
                 file->path, shape->name, shape->rows, shape->cols, t->shape.rows, t->shape.cols,
                 t->end - t->begin, t->is_f32 ? "F32" : "another type");
        }
        file_read_at(file->file, file->path, data, file->data_start + t->begin, bytes);
        return;
    }
    fail("%s has no tensor %s, which the model needs", file->path, shape->name);
}

void safetensors_close(Safetensors* file) {
    if (file->file) {
        fclose(file->file);
    }
    metadata_free(&file->metadata);
    free(file->tensors);
    free(file->header);
    free(file->path);
    *file = (Safetensors){0};
}

void safetensors_write_header(FILE* file, const Metadata* metadata, const TensorShape* shapes,
                              int count) {
    char* header;
    size_t length;
    FILE* out = open_memstream(&header, &length);
    fputs("{\"__metadata__\":{", out);
    for (int i = 0; i < 2 * metadata->count; i++) {
        fputs(i == 0 ? "" : i % 2 ? ":" : ",", out);
        json_write_string(out, metadata->strings[i], (int64_t)strlen(metadata->strings[i]));
    }
    fputc('}', out);
    int64_t offset = 0;
    for (const TensorShape* t = shapes; t < shapes + count; t++) {
        int64_t end = offset + t->rows * t->cols * (int64_t)sizeof(float);
        fprintf(out, ",\"%s\":{\"dtype\":\"F32\",\"shape\":[%" PRId64, t->name, t->rows);
        if (t->dims == 2) {
            fprintf(out, ",%" PRId64, t->cols);
        }
        fprintf(out, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", offset, end);
        offset = end;
    }
    fputc('}', out);
    while (ftell(out) % 8 != 0) {
        fputc(' ', out);  // aligns the data
    }
    fclose(out);
    uint64_t header_bytes = length;
    fwrite(&header_bytes, sizeof header_bytes, 1, file);
    fwrite(header, 1, length, file);
    free(header);
}
