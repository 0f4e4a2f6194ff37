// Reads and writes the safetensors header, with just the JSON that it needs.
#include "safetensors.h"

#include <ctype.h>
#include <stdarg.h>

#include "files.h"
#include "job.h"

enum { MAX_HEADER_BYTES = 100 << 20 };

// Takes over both strings.
static void metadata_add(Metadata* metadata, char* key, char* value) {
    int64_t bytes = (int64_t)sizeof(char*) * 2 * (metadata->count + 1);
    metadata->strings = host_resize(metadata->strings, bytes);
    metadata->strings[2 * metadata->count] = key;
    metadata->strings[2 * metadata->count + 1] = value;
    metadata->count++;
}

void metadata_set(Metadata* metadata, const char* key, const char* format, ...) {
    va_list args;
    va_start(args, format);
    metadata_add(metadata, text_format("%s", key), text_vformat(format, args));
    va_end(args);
}

const char* metadata_get(const Metadata* metadata, const char* key) {
    for (int i = 0; i < metadata->count; i++) {
        if (strcmp(metadata->strings[2 * i], key) == 0) {
            return metadata->strings[2 * i + 1];
        }
    }
    return NULL;
}

void metadata_free(Metadata* metadata) {
    for (int i = 0; i < 2 * metadata->count; i++) {
        free(metadata->strings[i]);
    }
    free(metadata->strings);
    *metadata = (Metadata){0};
}

// ---------------------------------------------------------------------------------------------
// Reading

typedef struct {
    const char* path;
    const char *start, *at;  // in the header, which ends with a NUL
} Parser;

static __attribute__((noreturn)) void damaged(const Parser* p, const char* expected) {
    fail("%s has a damaged header: expected %s at byte %td; use another copy of the file", p->path,
         expected, 8 + (p->at - p->start));
}

static bool accept(Parser* p, char c) {
    p->at += strspn(p->at, " \t\r\n");
    bool found = *p->at == c;
    p->at += found;
    return found;
}

static void expect(Parser* p, char c) {
    if (!accept(p, c)) {
        damaged(p, (char[]){'\'', c, '\'', 0});
    }
}

// Steps through a list or an object: true while there is another item, the `index`-th.
static bool more(Parser* p, int index, const char* brackets) {
    if (index == 0) {
        expect(p, brackets[0]);
    }
    if (accept(p, brackets[1])) {
        return false;
    }
    if (index > 0) {
        expect(p, ',');
    }
    return true;
}

static int64_t parse_count(Parser* p) {
    p->at += strspn(p->at, " \t\r\n");
    size_t digits = strspn(p->at, "0123456789");
    if (digits == 0 || digits > 18) {
        damaged(p, "a number");
    }
    p->at += digits;
    return strtoll(p->at - digits, NULL, 10);
}

static uint32_t parse_hex4(Parser* p) {
    char digits[5] = {0};
    for (int i = 0; i < 4; i++) {
        if (!isxdigit((unsigned char)*p->at)) {
            damaged(p, "four hex digits");
        }
        digits[i] = *p->at++;
    }
    return (uint32_t)strtoul(digits, NULL, 16);
}

// Decodes what follows "\u". A lone U+DC80..U+DCFF is a byte that was not UTF-8: see write_string.
static char* parse_unicode(Parser* p, char* out) {
    uint32_t code = parse_hex4(p);
    if (code >> 10 == 0xd800 >> 10 && strncmp(p->at, "\\u", 2) == 0) {
        p->at += 2;
        code = 0x10000 + ((code & 0x3ff) << 10) + (parse_hex4(p) & 0x3ff);
    }
    if (code < 0x80 || (code >= 0xdc80 && code <= 0xdcff)) {
        *out++ = (char)code;
        return out;
    }
    int rest = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    *out++ = (char)((0xff80 >> rest) | (code >> 6 * rest));
    while (rest-- > 0) {
        *out++ = (char)(0x80 | ((code >> 6 * rest) & 0x3f));
    }
    return out;
}

static char* parse_string(Parser* p) {
    static const char escapes[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    expect(p, '"');
    int64_t length = 0;
    while (p->at[length] && p->at[length] != '"') {
        length += p->at[length] == '\\' && p->at[length + 1] ? 2 : 1;
    }
    char* text = host_alloc(length + 1);
    for (char* out = text; *p->at && *p->at != '"';) {
        char c = *p->at++;
        const char* escape = c == '\\' && *p->at ? strchr(escapes, *p->at) : NULL;
        if (c != '\\') {
            *out++ = c;
        } else if (escape) {
            *out++ = meanings[escape - escapes];
            p->at++;
        } else {
            expect(p, 'u');
            out = parse_unicode(p, out);
        }
    }
    expect(p, '"');
    return text;
}

static char* parse_key(Parser* p) {
    char* key = parse_string(p);
    expect(p, ':');
    return key;
}

static StoredTensor parse_tensor(Parser* p, const char* name) {
    StoredTensor tensor = {.shape.cols = 1};
    snprintf(tensor.shape.name, sizeof tensor.shape.name, "%s", name);
    for (int i = 0; more(p, i, "{}"); i++) {
        char* key = parse_key(p);
        if (strcmp(key, "dtype") == 0) {
            char* dtype = parse_string(p);
            tensor.is_f32 = strcmp(dtype, "F32") == 0;
            free(dtype);
        } else if (strcmp(key, "shape") == 0) {
            for (tensor.shape.dims = 0; more(p, tensor.shape.dims, "[]"); tensor.shape.dims++) {
                *(tensor.shape.dims == 0 ? &tensor.shape.rows : &tensor.shape.cols) =
                    parse_count(p);
            }
        } else if (strcmp(key, "data_offsets") == 0) {
            expect(p, '[');
            tensor.begin = parse_count(p);
            expect(p, ',');
            tensor.end = parse_count(p);
            expect(p, ']');
        } else {
            damaged(p, "dtype, shape or data_offsets");
        }
        free(key);
    }
    return tensor;
}

static void parse_header(Safetensors* file, const char* header) {
    Parser p = {file->path, header, header};
    for (int i = 0; more(&p, i, "{}"); i++) {
        char* name = parse_key(&p);
        if (strcmp(name, "__metadata__") == 0) {
            for (int j = 0; more(&p, j, "{}"); j++) {
                char* key = parse_key(&p);
                metadata_add(&file->metadata, key, parse_string(&p));
            }
        } else {
            int64_t bytes = (int64_t)sizeof(StoredTensor) * (file->count + 1);
            file->tensors = host_resize(file->tensors, bytes);
            file->tensors[file->count++] = parse_tensor(&p, name);
        }
        free(name);
    }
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
             kind ? kind : "; give a checkpoint that train_gpt_cp wrote");
    }
    int64_t header_bytes;
    memcpy(&header_bytes, start, 8);
    if (header_bytes < 2 || header_bytes > min64(MAX_HEADER_BYTES, size - 8)) {
        fail("%s is cut short or damaged: it has %" PRId64 " bytes, but claims a header of %" PRIu64
             "; copy it again",
             path, size, (uint64_t)header_bytes);
    }
    char* header = host_alloc(header_bytes + 1);
    file_read_at(file->file, path, header, 8, header_bytes);
    parse_header(file, header);
    free(header);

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
    free(file->path);
    *file = (Safetensors){0};
}

// ---------------------------------------------------------------------------------------------
// Writing

// The length of the UTF-8 sequence at `s`, or 0 if there is none.
static int utf8_length(const unsigned char* s) {
    int length = s[0] < 0x80 ? 1 : s[0] < 0xc2 ? 0 : s[0] < 0xe0 ? 2 : s[0] < 0xf0 ? 3 : 4;
    for (int i = 1; i < length; i++) {
        if (s[i] >> 6 != 2) {
            return 0;
        }
    }
    return s[0] < 0xf5 ? length : 0;
}

// A path may hold any bytes, and JSON only UTF-8. Stray bytes become U+DC80..U+DCFF, as in Python.
static void write_string(FILE* out, const char* text) {
    fputc('"', out);
    for (const unsigned char* s = (const unsigned char*)text; *s;) {
        int length = utf8_length(s);
        if (length == 0 || *s < 0x20 || *s == '"' || *s == '\\') {
            fprintf(out, "\\u%04x", (length ? 0 : 0xdc00) + *s++);
        } else {
            s += fwrite(s, 1, length, out);
        }
    }
    fputc('"', out);
}

void safetensors_write_header(FILE* file, const Metadata* metadata, const TensorShape* shapes,
                              int count) {
    char* header;
    size_t length;
    FILE* out = open_memstream(&header, &length);
    fputs("{\"__metadata__\":{", out);
    for (int i = 0; i < 2 * metadata->count; i++) {
        fputs(i == 0 ? "" : i % 2 ? ":" : ",", out);
        write_string(out, metadata->strings[i]);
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
