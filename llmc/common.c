// Messages and errors, host memory, text, and reading files.
#include "common.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <locale.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wchar.h>

// In a function with the arguments (format, ...), sets `text` to a new string with their result.
#define FORMAT_ARGUMENTS(text, format)              \
    do {                                            \
        va_list args;                               \
        va_start(args, format);                     \
        if (vasprintf(&(text), format, args) < 0) { \
            abort();                                \
        }                                           \
        va_end(args);                               \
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

// ---------------------------------------------------------------------------------------------
// Text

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
    return length <= 4 && *code <= 0x10ffff ? (int)max64((int64_t)length, 1) : 0;
}

// In JSON, the characters U+F780 to U+F7FF stand for bytes. In UTF-8 they are EF 9E 80 to EF 9F BF.
static bool stands_for_byte(const char* text, int64_t bytes) {
    return bytes >= 3 && text[0] == '\xef' && (text[1] == '\x9e' || text[1] == '\x9f');
}

// Copies the text to a new string, and escapes its invalid bytes. For a terminal it also escapes
// control codes. For JSON it also escapes what would be mistaken for an escaped byte.
static char* escape(size_t* length, const char* text, int64_t bytes, bool for_json) {
    char* result;
    FILE* out = open_memstream(&result, length);
    for (int64_t at = 0; at < bytes;) {
        uint32_t c;
        const int size = utf8_decode(&c, text + at, bytes - at);
        const bool is_control = (c < ' ' && c != '\n' && c != '\t') || (c >= 0x7f && c < 0xa0);
        const unsigned char byte = text[at];
        if (size > 0 && !(for_json ? stands_for_byte(text + at, size) : is_control)) {
            at += (int64_t)fwrite(text + at, 1, size, out);
            continue;
        }
        if (for_json) {
            fprintf(out, "\xef%c%c", 0x9c | byte >> 6, 0x80 | (byte & 0x3f));  // U+F700 + byte
        } else {
            fprintf(out, "\\x%02x", byte);
        }
        at++;
    }
    fclose(out);
    return result;
}

char* text_printable(const char* text, int64_t bytes) {
    return escape(&(size_t){0}, text, bytes, false);
}

char* text_for_shell(const char* word) {
    const char* quote = strpbrk(word, " \t\n*?[]{}()<>|&;$`\\\"'#~!") ? "'" : "";
    char* result;
    size_t length;
    FILE* out = open_memstream(&result, &length);
    fputs(quote, out);
    for (const char* c = word; *c; c++) {
        fprintf(out, *c == '\'' ? "'\\%c'" : "%c", *c);
    }
    fputs(quote, out);
    fclose(out);
    return result;
}

json_t* json_from_bytes(const char* text, int64_t bytes) {
    size_t length;
    char* escaped = escape(&length, text, bytes, true);
    json_t* string = json_stringn(escaped, length);
    free(escaped);
    return string;
}

static void restore_bytes(json_t* string) {
    const char* text = json_string_value(string);
    const char* end = text + json_string_length(string);
    char* bytes = host_alloc(end - text + 1);
    for (char* out = bytes; text < end; out++) {
        const bool escaped = stands_for_byte(text, end - text);
        *out = (char)(escaped ? (text[1] & 3) << 6 | (text[2] & 0x3f) : *text);
        text += escaped ? 3 : 1;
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
    char* value;
    FORMAT_ARGUMENTS(value, format);
    json_object_set_new(metadata, key, json_string_nocheck(value));
    free(value);
}

const char* metadata_get(const json_t* metadata, const char* key) {
    return metadata ? json_string_value(json_object_get(metadata, key)) : NULL;
}

// ---------------------------------------------------------------------------------------------
// Files

// A mapped file has lost a page. A page of zeros takes its place, so that the run gets as far as
// saving. The step that read it is abandoned.
static void on_bus_error(int number, siginfo_t* info, void* context) {
    static const char message[] =
        "a data file was cut short or lost while the run was reading it; restore it, and resume";
    (void)number;
    (void)context;
    const uintptr_t page_bytes = getpagesize();
    char* page = (char*)info->si_addr - (uintptr_t)info->si_addr % page_bytes;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (!job.can_save || mmap(page, page_bytes, PROT_READ, flags, -1, 0) == MAP_FAILED) {
        fail_without_mpi("%s", message);
    }
    job.pending_error = message;
}

typedef struct {
    dev_t device;
    ino_t inode;
} FileId;

static FileId* used_files;
static int used_count;

void file_add_to_used(int descriptor) {
    struct stat info;
    if (fstat(descriptor, &info) == 0) {
        used_files = HOST_RESIZE(used_files, FileId, round_up(used_count + 1, 1024));
        used_files[used_count++] = (FileId){info.st_dev, info.st_ino};
    }
}

void standard_streams_open(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        file_add_to_used(fcntl(stream, F_GETFD) < 0 ? open("/dev/null", O_RDWR) : stream);
    }
}

void file_check_unused(const char* path, const char* kind) {
    struct stat info;
    const bool is_file = stat(path, &info) == 0 && S_ISREG(info.st_mode);
    for (int i = 0; is_file && i < used_count; i++) {
        if (used_files[i].device == info.st_dev && used_files[i].inode == info.st_ino) {
            fail("this run already reads or writes %s, so it cannot also be the %s; choose another "
                 "name",
                 path, kind);
        }
    }
}

void file_check_replaceable(const char* path, const char* kind, FileTest* is_earlier_output) {
    file_check_unused(path, kind);
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISREG(info.st_mode) || info.st_size == 0) {
        return;
    }
    FILE* file = fopen(path, "rb");
    if (!file || !is_earlier_output(file)) {
        fail("%s is there already, and is not a %s; remove it, or choose another name", path, kind);
    }
    fclose(file);
}

FILE* file_create(const char* path, const char* kind, FileTest* is_earlier_output) {
    file_check_replaceable(path, kind, is_earlier_output);
    FILE* file = fopen(path, "w");
    if (!file) {
        fail("cannot write %s: %s", path, strerror(errno));
    }
    file_add_to_used(fileno(file));
    return file;
}

Error file_open(FILE** file, int64_t* bytes, const char* path) {
    struct stat info;
    if (stat(path, &info) != 0) {
        return text_format("cannot open %s: %s", path, strerror(errno));
    }
    if (S_ISDIR(info.st_mode)) {
        return text_format("%s is a folder; name a file in it", path);
    }
    if (!S_ISREG(info.st_mode)) {
        return text_format("%s is a pipe or a device; save its contents to a file first", path);
    }
    if (info.st_size == 0) {
        return text_format("%s is empty; if it was downloaded or copied, do that again", path);
    }
    *bytes = info.st_size;
    *file = fopen(path, "rb");
    if (!*file) {
        return text_format("cannot open %s: %s", path, strerror(errno));
    }
    file_add_to_used(fileno(*file));
    return NULL;
}

Error file_map(MappedFile* file, const char* path) {
    FILE* opened = NULL;
    int64_t bytes = 0;
    Error error = file_open(&opened, &bytes, path);
    if (error) {
        return error;
    }
    const char* data = mmap(NULL, bytes, PROT_READ, MAP_SHARED, fileno(opened), 0);
    fclose(opened);
    if (data == MAP_FAILED) {
        return text_format("cannot map %s into memory: %s", path, strerror(errno));
    }
    const struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, &action, NULL);
    *file = (MappedFile){data, bytes};
    return NULL;
}

void file_unmap(MappedFile* file) {
    if (file->data) {
        munmap((void*)file->data, file->bytes);
    }
    *file = (MappedFile){0};
}

void read_numbers(double* numbers, int count, const char* path) {
    FILE* file = fopen(path, "r");
    if (file) {
        for (int i = 0; i < count && fscanf(file, "%lf", &numbers[i]) == 1;) {
            i++;
        }
        fclose(file);
    }
}

Error file_is_not(const char* path, const char* expected, const char* start, int64_t bytes) {
    char* quote = text_printable(start, min64(bytes, 32));
    quote[strcspn(quote, "\n")] = 0;
    Error error = text_format("%s is not %s. It starts with \"%s\"; if that is a web page or a Git "
                              "LFS pointer, download the file again or run `git lfs pull`",
                              path, expected, quote);
    free(quote);
    return error;
}
