// A file's metadata as a JSON object of strings, which may hold any bytes.
#include "metadata.h"

#include <jansson.h>

// The characters U+F780 to U+F7FF stand for bytes. In UTF-8 they are EF 9E 80 to EF 9F BF.
static bool stands_for_byte(const char* text, int64_t bytes) {
    return bytes >= 3 && text[0] == '\xef' && (text[1] == '\x9e' || text[1] == '\x9f');
}

// It also escapes the bytes of a character that would be mistaken for an escaped byte.
json_t* json_from_bytes(const char* text, int64_t bytes) {
    char* escaped;
    size_t length;
    FILE* out = open_memstream(&escaped, &length);
    for (int64_t at = 0; at < bytes;) {
        uint32_t code;
        const int size = utf8_decode(&code, text + at, bytes - at);
        if (size > 0 && !stands_for_byte(text + at, size)) {
            fwrite(text + at, 1, size, out);
            at += size;
        } else {
            const unsigned char byte = text[at];
            fprintf(out, "\xef%c%c", 0x9c | byte >> 6, 0x80 | (byte & 0x3f));  // U+F700 + byte
            at++;
        }
    }
    fclose(out);
    json_t* string = json_stringn(escaped, length);
    free(escaped);
    return string;
}

static void restore_bytes(json_t* string) {
    const char* text = json_string_value(string);
    const char* end = text + json_string_length(string);
    char* bytes = host_alloc(end - text + 1);
    for (char* out = bytes; text < end; out++) {
        if (stands_for_byte(text, end - text)) {
            *out = (char)((text[1] & 3) << 6 | (text[2] & 0x3f));
            text += 3;
        } else {
            *out = *text;
            text++;
        }
    }
    json_string_set_nocheck(string, bytes);
    free(bytes);
}

bool metadata_decode(json_t* metadata) {
    const char* key;
    json_t* value;
    json_object_foreach(metadata, key, value) {
        if (!json_is_string(value)) {
            return false;
        }
        restore_bytes(value);
    }
    return json_is_object(metadata);
}

json_t* metadata_encode(json_t* metadata) {
    json_t* encoded = json_object();
    const char* key;
    json_t* value;
    json_object_foreach(metadata, key, value) {
        const int64_t length = (int64_t)json_string_length(value);
        json_object_set_new(encoded, key, json_from_bytes(json_string_value(value), length));
    }
    return encoded;
}

void metadata_set(json_t* metadata, const char* key, const char* format, ...) {
    va_list args;
    va_start(args, format);
    char* value = text_vformat(format, args);
    va_end(args);
    json_object_set_new(metadata, key, json_string_nocheck(value));
    free(value);
}

const char* metadata_get(const json_t* metadata, const char* key) {
    return metadata ? json_string_value(json_object_get(metadata, key)) : NULL;
}
