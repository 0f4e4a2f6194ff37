#include "safetensors.h"

#include "crc32.h"
#include "llmc/system/job.h"

enum { MAX_HEADER_BYTES = 16 << 20 };
#define CHECKSUM "crc32"

// A sum, so that the order of the entries does not matter.
static uint32_t metadata_checksum(const Metadata* metadata) {
    uint32_t sum = 0;
    for (char** s = metadata->strings; s && s < metadata->strings + 2 * metadata->count; s += 2) {
        const uint32_t key = crc32_add(crc32_add(0, s[0], (int64_t)strlen(s[0])), "=", 1);
        sum += strcmp(s[0], CHECKSUM) == 0 ? 0 : crc32_add(key, s[1], (int64_t)strlen(s[1]));
    }
    return sum;
}

typedef struct {
    char text[80];
} Key;

// Of a tensor's checksum, or with NULL of the metadata's.
static Key checksum_key(const char* tensor) {
    Key key;
    snprintf(key.text, sizeof key.text, CHECKSUM "%s%s", tensor ? "." : "", tensor ? tensor : "");
    return key;
}

// A file has all its checksums or, if another program wrote it, none.
static void check_sum(const Safetensors* file, const char* tensor, uint32_t crc) {
    const char* stored = metadata_get(&file->metadata, checksum_key(tensor).text);
    const bool expected =
        metadata_get(&file->metadata, checksum_key(tensor ? NULL : "tokens.weight").text);
    char text[16];
    snprintf(text, sizeof text, "%08x", crc);
    if (stored ? strcmp(stored, text) != 0 : expected) {
        fail("%s is damaged: %s does not match its checksum; use another copy, or if you changed "
             "the file, remove its " CHECKSUM " keys",
             file->path, tensor ? tensor : "the metadata");
    }
}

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
    check_sum(file, NULL, metadata_checksum(&file->metadata));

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
        check_sum(file, shape->name, crc32_add(0, data, bytes));
        return;
    }
    fail("%s has no tensor %s, which the model needs", file->path, shape->name);
}

void safetensors_verify(const Safetensors* file) {
    for (const StoredTensor* t = file->tensors; t && t < file->tensors + file->count; t++) {
        const int64_t bytes = t->end - t->begin;
        if ((double)t->shape.rows * (double)t->shape.cols * sizeof(float) != (double)bytes ||
            bytes == 0) {
            fail("%s is damaged: the shape of %s does not fit its bytes", file->path,
                 t->shape.name);
        }
        float* data = host_resize(NULL, bytes);
        safetensors_read(file, data, &t->shape);
        free(data);
    }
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

// Returns its bytes, which do not depend on the checksums' values.
static int64_t write_header(SafetensorsWriter* w) {
    const Metadata* metadata = w->metadata;
    metadata_set(w->metadata, CHECKSUM, "%08x", metadata_checksum(metadata));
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
    for (const TensorShape* t = w->shapes; t < w->shapes + w->count; t++) {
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
    const int64_t bytes = (int64_t)length;
    if (bytes > MAX_HEADER_BYTES) {
        fail("%s would have a header of over 16 MiB; give -i and -j as quoted globs", w->file.path);
    }
    file_write_at(&w->file, &bytes, 0, 8);
    file_write_at(&w->file, header, 8, bytes);
    free(header);
    return 8 + bytes;
}

SafetensorsWriter safetensors_create(const char* path, Metadata* metadata,
                                     const TensorShape* shapes, int count) {
    SafetensorsWriter w = {file_create(path), metadata, shapes, count};
    for (int i = 0; i < count; i++) {
        metadata_set(metadata, checksum_key(shapes[i].name).text, "%08x", 0);
    }
    w.bytes = write_header(&w);
    return w;
}

void safetensors_write(SafetensorsWriter* w, const float* data) {
    const TensorShape* shape = &w->shapes[w->written++];
    const int64_t bytes = shape->rows * shape->cols * (int64_t)sizeof(float);
    metadata_set(w->metadata, checksum_key(shape->name).text, "%08x", crc32_add(0, data, bytes));
    file_write_at(&w->file, data, w->bytes, bytes);
    w->bytes += bytes;
}

void safetensors_commit(SafetensorsWriter* w) {
    assert(w->written == w->count);
    write_header(w);
    file_commit(&w->file);
}
