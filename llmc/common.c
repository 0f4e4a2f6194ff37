// Messages and errors, host memory, and text.
#include "common.h"

#include <locale.h>
#include <signal.h>
#include <unistd.h>
#include <wchar.h>

// In a function with the arguments (format, ...), sets `text` to a new string with their result.
#define FORMAT_ARGUMENTS(text, format)       \
    do {                                     \
        va_list args;                        \
        va_start(args, format);              \
        (text) = text_vformat(format, args); \
        va_end(args);                        \
    } while (0)

// ---------------------------------------------------------------------------------------------
// Messages and errors

Job job = {.size = 1, .local_size = 1, .on_failure = print_error};

// A line may quote a file's name or its bytes, whose control codes must not reach the terminal.
void say(const char* format, ...) {
    if (job.rank == 0) {
        char* line;
        FORMAT_ARGUMENTS(line, format);
        char* printable = text_printable(line, (int64_t)strlen(line));
        puts(printable);
        fflush(stdout);
        free(printable);
        free(line);
    }
}

void print_error(const char* message) {
    char* printable = text_printable(message, (int64_t)strlen(message));
    if (job.rank == 0) {
        fprintf(stderr, "error: %s\n", printable);
    } else {
        fprintf(stderr, "error: on rank %d, %s\n", job.rank, printable);
    }
    free(printable);
}

void fail(const char* format, ...) {
    char* message;
    FORMAT_ARGUMENTS(message, format);
    signal(SIGTERM, SIG_DFL);
    job.on_failure(message);
    exit(1);
}

void fail_after_saving(const char* format, ...) {
    if (job.pending_error) {
        return;
    }
    char* message;
    FORMAT_ARGUMENTS(message, format);
    if (!job.can_save) {
        fail("%s", message);
    }
    job.pending_error = message;
}

// The ranks of a machine wait in turn, so that one message is printed: the launcher ends the other
// ranks within two seconds of the first exit.
void fail_without_mpi(const char* format, ...) {
    char* message;
    FORMAT_ARGUMENTS(message, format);
    signal(SIGTERM, SIG_DFL);
    sleep(3 * min64(job.local_rank, 8));
    print_error(message);
    _exit(1);
}

void fail_on(Error error) {
    if (error) {
        fail("%s", error);
    }
}

// ---------------------------------------------------------------------------------------------
// Allocation

static void* check_memory(void* memory, int64_t bytes) {
    if (!memory) {
        fail("out of host memory: could not allocate %ld bytes", bytes);
    }
    return memory;
}

void* host_alloc(int64_t bytes) {
    return check_memory(calloc(max64(bytes, 1), 1), bytes);
}

void* host_resize(void* memory, int64_t bytes) {
    return check_memory(realloc(memory, max64(bytes, 1)), bytes);
}

// The two files are those of cgroup v2 and v1.
int64_t host_memory_bytes(void) {
    const double machine = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    double limits[2] = {machine, machine};
    read_numbers(&limits[0], 1, "/sys/fs/cgroup/memory.max");
    read_numbers(&limits[1], 1, "/sys/fs/cgroup/memory/memory.limit_in_bytes");
    return (int64_t)fmin(machine, fmin(limits[0], limits[1]));
}

// ---------------------------------------------------------------------------------------------
// Text

char* text_vformat(const char* format, va_list args) {
    char* text;
    if (vasprintf(&text, format, args) < 0) {
        abort();
    }
    return text;
}

char* text_format(const char* format, ...) {
    char* text;
    FORMAT_ARGUMENTS(text, format);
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
    const int64_t whole = llround(seconds);
    if (whole < 3600) {
        snprintf(s.text, sizeof s.text, "%dm%02ds", (int)(whole / 60), (int)(whole % 60));
    } else {
        snprintf(s.text, sizeof s.text, "%ldh%02dm", whole / 3600, (int)(whole / 60 % 60));
    }
    return s;
}

// Text is UTF-8, whatever the user's locale is.
__attribute__((constructor)) static void use_utf8(void) {
    setlocale(LC_CTYPE, "C.UTF-8");
}

int utf8_decode(uint32_t* code, const char* text, int64_t bytes) {
    wchar_t wide = 0;
    const size_t length = mbrtowc(&wide, text, bytes, &(mbstate_t){0});
    *code = wide;
    if (length > 4 || *code > 0x10ffff) {
        return 0;
    }
    return length == 0 ? 1 : (int)length;  // mbrtowc gives 0 for the NUL character
}

char* text_printable(const char* text, int64_t bytes) {
    char* result;
    size_t length;
    FILE* out = open_memstream(&result, &length);
    for (int64_t at = 0; at < bytes;) {
        uint32_t c;
        const int size = utf8_decode(&c, text + at, bytes - at);
        const bool is_control = (c < ' ' && c != '\n' && c != '\t') || (c >= 0x7f && c < 0xa0);
        if (size > 0 && !is_control) {
            fwrite(text + at, 1, size, out);
            at += size;
        } else {
            fprintf(out, "\\x%02x", (unsigned char)text[at]);
            at++;
        }
    }
    fclose(out);
    return result;
}

char* text_for_shell(const char* word) {
    const char* quote = strpbrk(word, " \t\n*?[]{}()<>|&;$`\\\"'#~!") ? "'" : "";
    char* result;
    size_t length;
    FILE* out = open_memstream(&result, &length);
    fputs(quote, out);
    for (const char* c = word; *c; c++) {
        if (*c == '\'') {
            fputs("'\\''", out);
        } else {
            fputc(*c, out);
        }
    }
    fputs(quote, out);
    fclose(out);
    return result;
}

void read_numbers(double* numbers, int count, const char* path) {
    FILE* file = fopen(path, "r");
    if (!file) {
        return;
    }
    for (int i = 0; i < count; i++) {
        if (fscanf(file, "%lf", &numbers[i]) != 1) {
            break;
        }
    }
    fclose(file);
}
