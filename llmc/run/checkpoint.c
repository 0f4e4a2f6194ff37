// A safetensors file has 8 bytes that give the header's length, a JSON header, and then the data.
// Our files add checksums to the header's metadata: one for each tensor, and one for the metadata.
// Only one tensor at a time is in host memory, when writing and when reading.
#include "checkpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

enum { FORMAT_VERSION = 1, MAX_HEADER_BYTES = 16 << 20 };

static const struct {
    const char* name;
    Field first, last;
} CONTENTS[] = {
    [CONTENT_WEIGHTS] = {"weights", FIELD_MASTER, FIELD_MASTER},
    [CONTENT_CHECKPOINT] = {"checkpoint", FIELD_MASTER, FIELD_V},
    [CONTENT_GRADIENTS] = {"gradients", FIELD_GRAD, FIELD_GRAD},
};

// What comes before a tensor's name in the file.
static const char* const PREFIXES[] = {
    [FIELD_MASTER] = "", [FIELD_M] = "adam_m.", [FIELD_V] = "adam_v.", [FIELD_GRAD] = ""};

static json_t* shape_of(const Tensor* t) {
    const json_int_t rows = t->whole_rows;
    return t->is_matrix ? json_pack("[II]", rows, (json_int_t)t->whole_cols)
                        : json_pack("[I]", rows);
}

static bool is_finite(const float* data, int64_t count) {
    int any_bad = 0;
    for (int64_t i = 0; i < count; i++) {
        any_bad |= !isfinite(data[i]);
    }
    return !any_bad;
}

// ---------------------------------------------------------------------------------------------
// Checksums

// This checksum is a sum over the entries, so their order does not matter.
static uint32_t metadata_checksum(json_t* metadata) {
    uint32_t sum = 0;
    const char* key;
    json_t* value;
    json_object_foreach(metadata, key, value) {
        if (strcmp(key, "crc32") == 0) {
            continue;
        }
        char* entry = text_format("%s=%s", key, json_string_value(value));
        sum += crc32_z(0, (const Bytef*)entry, strlen(entry));
        free(entry);
    }
    return sum;
}

// The key of a tensor's checksum, or with NULL that of the metadata's. The caller frees it.
static char* checksum_key(const char* tensor) {
    return tensor ? text_format("crc32.%s", tensor) : text_format("crc32");
}

static void set_checksum(json_t* metadata, const char* tensor, uint32_t crc) {
    char* key = checksum_key(tensor);
    metadata_set(metadata, key, "%08x", crc);
    free(key);
}

// A file has either all its checksums, or none if another program has edited it.
static Error compare_checksum(const Checkpoint* file, const char* tensor, uint32_t crc) {
    char* key = checksum_key(tensor);
    const char* stored = metadata_get(file->metadata, key);
    free(key);
    const bool has_checksums =
        metadata_get(file->metadata, tensor ? "crc32" : "crc32.tokens.weight");
    char computed[16];
    snprintf(computed, sizeof computed, "%08x", crc);
    const bool matches = stored && strcmp(stored, computed) == 0;
    if (matches || (!stored && !has_checksums)) {
        return NULL;
    }
    return text_format("%s is damaged: %s does not match its checksum; use another copy, or if you "
                       "edited the file, remove its crc32 keys",
                       file->path, tensor ? tensor : "the metadata");
}

// ---------------------------------------------------------------------------------------------
// Reading

// A tensor's entry in the header.
typedef struct {
    const char* dtype;
    json_t* shape;
    json_int_t begin, end;  // bytes after the header
} Entry;

static bool parse_entry(Entry* e, json_t* json) {
    return json_unpack(json, "{ss so s[II!]!}", "dtype", &e->dtype, "shape", &e->shape,
                       "data_offsets", &e->begin, &e->end) == 0 &&
           json_is_array(e->shape) && 0 <= e->begin && e->begin <= e->end;
}

static Error read_bytes(const Checkpoint* file, void* data, int64_t offset, int64_t bytes) {
    if (fseeko(file->file, offset, SEEK_SET) == 0 &&
        (int64_t)fread(data, 1, bytes, file->file) == bytes) {
        return NULL;
    }
    return text_format("cannot read %ld bytes at offset %ld of %s: %s", bytes, offset, file->path,
                       feof(file->file) ? "the file is cut short" : strerror(errno));
}

static int compare_entries(const void* first, const void* second) {
    const Entry* a = first;
    const Entry* b = second;
    if (a->begin != b->begin) {
        return a->begin < b->begin ? -1 : 1;
    }
    if (a->end != b->end) {
        return a->end < b->end ? -1 : 1;
    }
    return 0;
}

// The format requires that the tensors fill the rest of the file, without gaps or overlaps.
static Error check_entries(const Checkpoint* file, int64_t file_bytes) {
    Entry* entries = HOST_ALLOC(Entry, (int64_t)json_object_size(file->header));
    int64_t count = 0;
    const char* name;
    json_t* json;
    json_object_foreach(file->header, name, json) {
        if (!parse_entry(&entries[count++], json)) {
            free(entries);
            return text_format("%s has a damaged header: the entry of %s is not valid; use another "
                               "copy",
                               file->path, name);
        }
    }
    qsort(entries, count, sizeof(Entry), compare_entries);
    bool contiguous = true;
    int64_t end = 0;
    for (int64_t i = 0; i < count; i++) {
        contiguous &= entries[i].begin == end;
        end = entries[i].end;
    }
    free(entries);
    const int64_t data_bytes = file_bytes - file->data_start;
    if (end > data_bytes) {
        return text_format("%s is cut short: it has %ld bytes of data, but its tensors need %ld; "
                           "copy it again",
                           file->path, data_bytes, end);
    }
    if (!contiguous || end < data_bytes) {
        return text_format("%s is damaged: %s; use another copy", file->path,
                           contiguous ? "it has bytes after its last tensor"
                                      : "its tensors overlap, or have gaps between them");
    }
    return NULL;
}

static Error parse_header(Checkpoint* file, const char* text, int64_t bytes, int64_t file_bytes) {
    json_error_t error;
    file->header = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
    if (!file->header) {
        return text_format("%s has a damaged header: %s; use another copy", file->path, error.text);
    }
    file->metadata = json_incref(json_object_get(file->header, "__metadata__"));
    json_object_del(file->header, "__metadata__");
    if (file->metadata && !metadata_decode(file->metadata)) {
        return text_format("%s has a damaged header: its metadata is not all strings", file->path);
    }
    Error bad_entry = check_entries(file, file_bytes);
    return bad_entry ? bad_entry : compare_checksum(file, NULL, metadata_checksum(file->metadata));
}

Error checkpoint_try_open(Checkpoint* file, const char* path) {
    *file = (Checkpoint){.path = text_format("%s", path)};
    int64_t file_bytes;
    Error error = file_open(&file->file, &file_bytes, path);
    if (error) {
        return error;
    }
    char start[32] = {0};
    const int64_t start_bytes = (int64_t)fread(start, 1, sizeof start, file->file);
    if (start[8] != '{') {
        return file_is_not(path, "a safetensors file (dev/convert.py imports other models)", start,
                           start_bytes);
    }
    int64_t bytes;
    memcpy(&bytes, start, 8);
    if (bytes < 2 || bytes > min64(MAX_HEADER_BYTES, file_bytes - 8)) {
        return text_format("%s is cut short or damaged: it has %ld bytes, but gives its header's "
                           "length as %lu; copy it again",
                           path, file_bytes, (uint64_t)bytes);
    }
    file->data_start = 8 + bytes;
    char* text = host_alloc(bytes);
    error = read_bytes(file, text, 8, bytes);
    if (!error) {
        error = parse_header(file, text, bytes, file_bytes);
    }
    free(text);
    return error;
}

void checkpoint_close(Checkpoint* file) {
    if (file->file) {
        fclose(file->file);
    }
    json_decref(file->header);
    json_decref(file->metadata);
    free(file->path);
    *file = (Checkpoint){0};
}

const char* checkpoint_text(const Checkpoint* file, const char* key) {
    const char* text = metadata_get(file->metadata, key);
    if (!text) {
        fail("%s is damaged: its metadata has no '%s'", file->path, key);
    }
    return text;
}

uint64_t checkpoint_number(const Checkpoint* file, const char* key) {
    const char* text = checkpoint_text(file, key);
    if (!*text || text[strspn(text, "0123456789")]) {
        fail("%s is damaged: its '%s' is not a number", file->path, key);
    }
    return strtoull(text, NULL, 10);
}

int64_t checkpoint_count(const Checkpoint* file, const char* key) {
    if (checkpoint_number(file, key) > 1 << 30) {
        fail("%s is damaged: its '%s' is over 2^30", file->path, key);
    }
    return (int64_t)checkpoint_number(file, key);
}

void checkpoint_check_content(const Checkpoint* file, Content needed) {
    const char* path = file->path;
    const char* content = metadata_get(file->metadata, "gpt_cp_content");
    if (!content) {
        fail("%s is a safetensors file from another program; import its folder with dev/convert.py",
             path);
    }
    const uint64_t version = checkpoint_number(file, "gpt_cp_version");
    if (version != FORMAT_VERSION) {
        fail("%s has format version %lu, but this build reads version %d; update the trainer", path,
             version, FORMAT_VERSION);
    }
    const bool is_checkpoint = strcmp(content, CONTENTS[CONTENT_CHECKPOINT].name) == 0;
    if (strcmp(content, CONTENTS[needed].name) != 0 &&
        !(needed == CONTENT_WEIGHTS && is_checkpoint)) {
        fail("%s is a %s file, but a %s file is needed here, such as %s writes", path, content,
             CONTENTS[needed].name, needed == CONTENT_GRADIENTS ? "--dump-grads" : "-o");
    }
}

void checkpoint_open(Checkpoint* file, const char* path, Content needed) {
    fail_on(checkpoint_try_open(file, path));
    checkpoint_check_content(file, needed);
}

// Reads a tensor into new memory, which the caller frees, and compares its checksum.
static Error read_tensor(float** data, const Checkpoint* file, const char* name, const Tensor* t) {
    Entry e;
    if (!parse_entry(&e, json_object_get(file->header, name))) {
        return text_format("%s has no tensor %s, which the model needs", file->path, name);
    }
    json_t* shape = shape_of(t);
    const bool has_shape = json_equal(shape, e.shape);
    json_decref(shape);
    if (!has_shape) {
        return text_format("%s: the model needs %s to be %ld x %ld, but its shape is %s",
                           file->path, name, t->whole_rows, t->whole_cols, json_dumps(e.shape, 0));
    }
    const int64_t bytes = e.end - e.begin;
    if (strcmp(e.dtype, "F32") != 0 || tensor_elements(t) * (int64_t)sizeof(float) != bytes) {
        return text_format("%s: %s must be %ld elements of F32, but it is %ld bytes of %s",
                           file->path, name, tensor_elements(t), bytes, e.dtype);
    }
    *data = host_resize(NULL, bytes);
    Error error = read_bytes(file, *data, file->data_start + e.begin, bytes);
    return error ? error : compare_checksum(file, name, crc32_z(0, (const Bytef*)*data, bytes));
}

float* checkpoint_read(const Checkpoint* file, const char* prefix, const Tensor* t) {
    char* name = text_format("%s%s", prefix, t->name);
    float* data = NULL;
    fail_on(read_tensor(&data, file, name, t));
    free(name);
    return data;
}

static Error load_tensor(const Checkpoint* file, const Tensor* t, Field field) {
    char* name = text_format("%s%s", PREFIXES[field], t->name);
    float* whole = NULL;
    Error error = read_tensor(&whole, file, name, t);
    assert(error || whole);
    if (!error && !is_finite(whole, tensor_elements(t))) {
        error = text_format("%s has NaN or infinity in %s; use an earlier file", file->path, name);
    }
    if (!error) {
        params_scatter(t, field, whole);
    }
    free(whole);
    free(name);
    return error;
}

Error checkpoint_load(Params* params, const Checkpoint* file, Content content) {
    Error error = NULL;
    json_t* unused = json_copy(file->header);
    params_clear(params);
    for (Field field = CONTENTS[content].first; field <= CONTENTS[content].last; field++) {
        for (const Tensor* t = params->first; t && !error; t = t->next) {
            error = load_tensor(file, t, field);
            json_object_del(unused, t->name);
        }
    }
    const char* name;
    json_t* entry;
    json_object_foreach(unused, name, entry) {
        if (!error && strncmp(name, "adam_", strlen("adam_")) != 0) {
            error = text_format("%s has the tensor %s, but the model that its metadata describes "
                                "has no such weight",
                                file->path, name);
        }
    }
    json_decref(unused);
    return error;
}

// ---------------------------------------------------------------------------------------------
// Writing. A file gets its name only when it is complete and on the disk.

typedef struct {
    const char* path;
    char* partial_path;
    FILE* file;
} Writer;

static Writer writer_open(const char* path) {
    struct stat info;
    if (stat(path, &info) == 0 && !S_ISREG(info.st_mode)) {
        fail("cannot write %s: it is a folder or a device; name a file", path);
    }
    Writer w = {path, text_format("%s" PARTIAL, path)};
    w.file = fopen(w.partial_path, "wb");
    if (!w.file) {
        fail("cannot write %s: %s", path, strerror(errno));
    }
    return w;
}

static void writer_check(const Writer* w, bool succeeded) {
    if (!succeeded) {
        const int cause = errno;
        unlink(w->partial_path);
        fail("cannot write %s: %s; the earlier files are unchanged", w->path, strerror(cause));
    }
}

static void writer_write(const Writer* w, const void* data, int64_t bytes) {
    writer_check(w, (int64_t)fwrite(data, 1, bytes, w->file) == bytes);
}

// The folder is synced too: the new name must be on the disk before older files are deleted.
static void writer_commit(Writer* w) {
    writer_check(w, fflush(w->file) == 0 && fsync(fileno(w->file)) == 0 && fclose(w->file) == 0 &&
                        rename(w->partial_path, w->path) == 0);
    const int folder = open(dirname(w->partial_path), O_RDONLY);
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    free(w->partial_path);
}

static void writer_discard(Writer* w) {
    fclose(w->file);
    unlink(w->partial_path);
    free(w->partial_path);
}

// It reads only the header, so that it also knows a file whose writer was killed.
static bool is_gradient_file(FILE* file) {
    json_t* header = NULL;
    if (fseeko(file, 8, SEEK_SET) == 0) {
        header = json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL);
    }
    const char* content = metadata_get(json_object_get(header, "__metadata__"), "gpt_cp_content");
    const bool has_gradients = content && strcmp(content, CONTENTS[CONTENT_GRADIENTS].name) == 0;
    json_decref(header);
    return has_gradients;
}

void checkpoint_check_gradient_file(const char* path) {
    if (job.rank == 0) {
        char* partial_path = text_format("%s" PARTIAL, path);
        file_check_replaceable(path, "gradient file", is_gradient_file);
        file_check_replaceable(partial_path, "gradient file", is_gradient_file);
        free(partial_path);
        Writer w = writer_open(path);
        writer_discard(&w);
    }
}

// The header's length does not depend on the checksums' values. So it is written once to make room,
// and again when they are known.
static void write_header(const Writer* w, json_t* header, json_t* metadata) {
    set_checksum(metadata, NULL, metadata_checksum(metadata));
    json_object_set_new(header, "__metadata__", metadata_encode(metadata));
    char* text = json_dumps(header, JSON_COMPACT | JSON_ENSURE_ASCII);
    const int64_t length = (int64_t)strlen(text);
    const int64_t padded = round_up(length, 8);  // spaces align the data
    if (padded > MAX_HEADER_BYTES) {
        fail("%s would have a header of over 16 MiB; give -i and -j as quoted globs", w->path);
    }
    writer_check(w, fseeko(w->file, 0, SEEK_SET) == 0);
    writer_write(w, &padded, 8);
    writer_write(w, text, length);
    writer_write(w, "        ", padded - length);
    free(text);
}

static json_t* make_header(const Params* params, Content content, json_t* metadata) {
    metadata_set(metadata, "gpt_cp_content", "%s", CONTENTS[content].name);
    metadata_set(metadata, "gpt_cp_version", "%d", FORMAT_VERSION);
    json_t* header = json_pack("{s{}}", "__metadata__");
    json_int_t begin = 0;
    for (Field field = CONTENTS[content].first; field <= CONTENTS[content].last; field++) {
        for (const Tensor* t = params->first; t; t = t->next) {
            char* name = text_format("%s%s", PREFIXES[field], t->name);
            const json_int_t end = begin + tensor_elements(t) * (int64_t)sizeof(float);
            json_object_set_new(header, name,
                                json_pack("{ss so s[II]}", "dtype", "F32", "shape", shape_of(t),
                                          "data_offsets", begin, end));
            set_checksum(metadata, name, 0);
            begin = end;
            free(name);
        }
    }
    return header;
}

static void write_tensor(Writer* w, json_t* metadata, const Tensor* t, Field field,
                         const float* whole) {
    char* name = text_format("%s%s", PREFIXES[field], t->name);
    if (field != FIELD_GRAD && !is_finite(whole, tensor_elements(t))) {
        writer_discard(w);
        fail("%s has overflowed, so training stops without saving it; try a lower -l", name);
    }
    const int64_t bytes = tensor_elements(t) * (int64_t)sizeof(float);
    set_checksum(metadata, name, crc32_z(0, (const Bytef*)whole, bytes));
    writer_write(w, whole, bytes);
    free(name);
}

void checkpoint_write(const char* path, const Params* params, Content content, json_t* metadata) {
    json_t* header = make_header(params, content, metadata);
    Writer w = job.rank == 0 ? writer_open(path) : (Writer){0};
    if (w.file) {
        write_header(&w, header, metadata);
    }
    for (Field field = CONTENTS[content].first; field <= CONTENTS[content].last; field++) {
        assert(field < COUNT(PREFIXES));
        for (const Tensor* t = params->first; t; t = t->next) {
            float* whole = params_gather(params, t, field);
            if (w.file) {
                write_tensor(&w, metadata, t, field, whole);
            }
            free(whole);
        }
    }
    if (w.file) {
        write_header(&w, header, metadata);
        writer_commit(&w);
    }
    json_decref(header);
}
