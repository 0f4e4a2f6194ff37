#include "text.h"

#include <stdio.h>

#include "llmc/system/job.h"

char* text_vformat(const char* format, va_list args) {
    char* text;
    if (vasprintf(&text, format, args) < 0) {
        fail("out of host memory");
    }
    return text;
}

char* text_format(const char* format, ...) {
    va_list args;
    va_start(args, format);
    char* text = text_vformat(format, args);
    va_end(args);
    return text;
}

ShortText text_exact(double value) {
    ShortText s;
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(s.text, sizeof s.text, "%.*g", digits, value);
        if (strtod(s.text, NULL) == value) {
            break;
        }
    }
    return s;
}

static ShortText with_unit(double value, double step, const char* const* units) {
    for (; value >= 999.5 && units[1]; units++) {
        value /= step;
    }
    ShortText s;
    snprintf(s.text, sizeof s.text, "%.3g%s", value, *units);
    return s;
}

ShortText text_count(double count) {
    return with_unit(count, 1000, (const char*[]){"", "k", "M", "G", "T", "P", NULL});
}

ShortText text_bytes(double bytes) {
    return with_unit(bytes, 1024, (const char*[]){" B", " KiB", " MiB", " GiB", " TiB", NULL});
}

ShortText text_duration(double seconds) {
    ShortText s;
    int64_t whole = (int64_t)(seconds + 0.5);
    if (whole < 3600) {
        snprintf(s.text, sizeof s.text, "%dm%02ds", (int)(whole / 60), (int)(whole % 60));
    } else {
        snprintf(s.text, sizeof s.text, "%" PRId64 "h%02dm", whole / 3600, (int)(whole / 60 % 60));
    }
    return s;
}

int text_decode(uint32_t* code, const char* text, int64_t bytes) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char* s = (const unsigned char*)text;
    const int length = s[0] < 0x80 ? 1 : s[0] < 0xc0 ? 0 : s[0] < 0xe0 ? 2 : s[0] < 0xf0 ? 3 : 4;
    *code = length == 1 ? s[0] : s[0] & (0xff >> length);
    for (int i = 1; i < length; i++) {
        if (i >= bytes || s[i] >> 6 != 2) {
            return 0;
        }
        *code = *code << 6 | (s[i] & 0x3f);
    }
    return *code >= least[length] && *code < 0x110000 && *code >> 11 != 0xd800 >> 11 ? length : 0;
}

bool text_is_control(uint32_t code) {
    return code < 0x20 || (code >= 0x7f && code < 0xa0);
}

char* text_printable(const char* text, int64_t bytes) {
    char* printable = host_alloc(4 * bytes + 1);
    char* out = printable;
    for (int64_t at = 0; at < bytes;) {
        uint32_t code;
        const int length = text_decode(&code, text + at, bytes - at);
        if (length == 0 || (text_is_control(code) && code != '\n' && code != '\t')) {
            out += snprintf(out, 5, "\\x%02x", (unsigned char)text[at++]);
        } else {
            out = (char*)memcpy(out, text + at, length) + length;
            at += length;
        }
    }
    return printable;
}
