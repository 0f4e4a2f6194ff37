// Strings: numbers as people read them, and bytes as text.
#pragma once

#include <stdarg.h>

#include "llmc/base.h"

// A new string, which the caller frees.
char* text_format(const char* format, ...) PRINTF_LIKE(1);
char* text_vformat(const char* format, va_list args);

// Short enough to return by value, and so to use inside a call: say("%s", text_bytes(n).text).
typedef struct {
    char text[32];
} ShortText;

ShortText text_exact(double value);  // the fewest digits that read back as the same double
ShortText text_count(double count);  // 1.23M
ShortText text_bytes(double bytes);  // 1.23 GiB
ShortText text_duration(double seconds);

// The length of the UTF-8 character at the start of `bytes` bytes, or 0 if there is none.
int text_decode(uint32_t* code, const char* text, int64_t bytes);
bool text_is_control(uint32_t code);

// A new string that cannot drive a terminal: what is neither text nor a line end or tab is \xNN.
char* text_printable(const char* text, int64_t bytes);
