#include "json.h"

#include <ctype.h>

#include "files.h"
#include "llmc/system/job.h"

// A path or a sample may hold any bytes, and JSON only text. A byte that is not UTF-8 is written as
// the private-use character STRAY + byte; so are the bytes of such a character itself.
enum { STRAY = 0xf700, MAX_ENTRIES = 1 << 16 };

static char** value_of(const Metadata* metadata, const char* key) {
    for (int i = 0; i < metadata->count; i++) {
        if (strcmp(metadata->strings[2 * i], key) == 0) {
            return &metadata->strings[2 * i + 1];
        }
    }
    return NULL;
}

void metadata_set(Metadata* metadata, const char* key, const char* format, ...) {
    va_list args;
    va_start(args, format);
    char* text = text_vformat(format, args);
    va_end(args);
    char** value = value_of(metadata, key);
    if (value) {
        free(*value);
    } else {
        const int64_t count = 2 * (int64_t)++metadata->count;
        metadata->strings = host_resize(metadata->strings, count * (int64_t)sizeof(char*));
        metadata->strings[count - 2] = text_format("%s", key);
        value = &metadata->strings[count - 1];
    }
    *value = text;
}

const char* metadata_get(const Metadata* metadata, const char* key) {
    char** value = value_of(metadata, key);
    return value ? *value : NULL;
}

void metadata_free(Metadata* metadata) {
    for (int i = 0; i < 2 * metadata->count; i++) {
        free(metadata->strings[i]);
    }
    free(metadata->strings);
    *metadata = (Metadata){0};
}

// ---------------------------------------------------------------------------------------------

void json_damaged(const Json* json, const char* expected) {
    fail("%s has a damaged header: expected %s at byte %td of its JSON; use another copy of it",
         json->path, expected, json->at - json->start);
}

static void skip_space(Json* json) {
    json->at += strspn(json->at, " \t\r\n");
}

static bool accept(Json* json, char c) {
    skip_space(json);
    bool found = *json->at == c;
    json->at += found;
    return found;
}

static void expect(Json* json, char c) {
    if (!accept(json, c)) {
        json_damaged(json, (char[]){'\'', c, '\'', 0});
    }
}

bool json_more(Json* json, int index, const char* brackets) {
    if (index == 0) {
        expect(json, brackets[0]);
    }
    if (accept(json, brackets[1])) {
        return false;
    }
    if (index == MAX_ENTRIES) {
        json_damaged(json, "no more than 65536 entries");
    }
    if (index > 0) {
        expect(json, ',');
    }
    return true;
}

int64_t json_count(Json* json) {
    skip_space(json);
    size_t digits = strspn(json->at, "0123456789");
    if (digits == 0 || digits > 18) {
        json_damaged(json, "a number");
    }
    return strtoll(json->at, &json->at, 10);
}

// Reads "uXXXX".
static uint32_t read_hex(Json* json) {
    char digits[5] = {0};
    expect(json, 'u');
    for (int i = 0; i < 4; i++) {
        if (!isxdigit((unsigned char)*json->at)) {
            json_damaged(json, "four hex digits");
        }
        digits[i] = *json->at++;
    }
    return (uint32_t)strtoul(digits, NULL, 16);
}

static char* read_unicode(Json* json, char* out) {
    uint32_t code = read_hex(json);
    if (code >> 10 == 0xd800 >> 10 && accept(json, '\\')) {
        code = 0x10000 + ((code & 0x3ff) << 10) + (read_hex(json) & 0x3ff);
    }
    if (code < 0x80 || code >> 7 == (STRAY + 0x80) >> 7) {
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

const char* json_string(Json* json) {
    static const char escapes[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    expect(json, '"');
    char* text = json->at;
    char* out = text;
    while (*json->at && *json->at != '"') {
        char c = *json->at++;
        const char* escape = c == '\\' && *json->at ? strchr(escapes, *json->at) : NULL;
        if (c != '\\') {
            *out++ = c;
        } else if (escape) {
            *out++ = meanings[escape - escapes];
            json->at++;
        } else {
            out = read_unicode(json, out);
        }
    }
    expect(json, '"');
    *out = 0;
    return text;
}

const char* json_key(Json* json) {
    const char* key = json_string(json);
    expect(json, ':');
    return key;
}

void json_metadata(Json* json, Metadata* metadata) {
    for (int i = 0; json_more(json, i, "{}"); i++) {
        const char* key = json_key(json);
        metadata_set(metadata, key, "%s", json_string(json));
    }
}

void json_end(Json* json, int64_t bytes) {
    skip_space(json);
    if (json->at != json->start + bytes) {
        json_damaged(json, "the end");
    }
}

void json_write_string(FILE* out, const char* text, int64_t bytes) {
    fputc('"', out);
    for (int64_t at = 0; at < bytes;) {
        uint32_t code;
        const int length = text_decode(&code, text + at, bytes - at);
        if (length == 0 || code >> 7 == (STRAY + 0x80) >> 7) {
            fprintf(out, "\\u%04x", STRAY + (unsigned char)text[at++]);
            continue;
        }
        if (text_is_control(code) || code == '"' || code == '\\') {
            fprintf(out, "\\u%04x", code);
        } else {
            fwrite(text + at, 1, length, out);
        }
        at += length;
    }
    fputc('"', out);
}
