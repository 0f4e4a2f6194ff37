// Tells the formats apart: llm.c's two shards by their header, nanoGPT's by the name *.bin, and
// anything else is text, one token a byte.
#include "tokens.h"

#include <errno.h>
#include <glob.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "files.h"
#include "llmc/system/job.h"

enum { HEADER_BYTES = 256 * 4, SNIFF_BYTES = 4096 };

static const struct {
    int32_t magic, version;
    int width;
} SHARDS[] = {{20240520, 1, 2}, {20240801, 7, 4}};

static const struct {
    int32_t magic;
    const char* kind;
} NOT_SHARDS[] = {{20240326, "an llm.c model"}, {20240328, "an llm.c tokenizer"}};

// Returns false if the file has no shard's magic number.
static bool open_shard(TokenFile* f) {
    int32_t header[3] = {0};
    memcpy(header, f->data, min64(f->mapped, sizeof header));
    for (int i = 0; i < COUNT(NOT_SHARDS); i++) {
        if (header[0] == NOT_SHARDS[i].magic) {
            fail("%s is %s, not a token shard; leave it out of the glob", f->path,
                 NOT_SHARDS[i].kind);
        }
    }
    for (int i = 0; i < COUNT(SHARDS); i++) {
        if (header[0] != SHARDS[i].magic) {
            continue;
        }
        f->width = SHARDS[i].width;
        f->count = (uint32_t)header[2];
        int64_t expected = HEADER_BYTES + f->count * f->width;
        if (f->mapped >= HEADER_BYTES && header[1] != SHARDS[i].version) {
            fail("%s is a shard of version %d, and only version %d is known", f->path, header[1],
                 SHARDS[i].version);
        }
        if (f->mapped != expected) {
            fail("%s is %s: it has %" PRId64 " bytes, but the %" PRId64
                 " tokens in its header take %" PRId64 "; download or write it again",
                 f->path, f->mapped < expected ? "cut short" : "too long", f->mapped, f->count,
                 expected);
        }
        f->data += HEADER_BYTES;
        return true;
    }
    return false;
}

// Any bytes can be tokens. But what is plainly something else is refused, and what is not UTF-8 is
// pointed out. A single NUL is neither, as it may part documents.
static void check_text(const TokenFile* f) {
    const unsigned char* s = f->data;
    const bool utf16_mark = f->count >= 2 && s[0] + s[1] == 0xff + 0xfe;
    const bool utf16_ascii = f->count >= 8 && ((!s[1] && !s[3] && !s[5] && !s[7] && s[0] && s[2]) ||
                                               (!s[0] && !s[2] && !s[4] && !s[6] && s[1] && s[3]));
    if (utf16_mark || utf16_ascii) {
        fail("%s is UTF-16 text;" PREPARE ", or if it holds 16-bit tokens, name it *.bin", f->path);
    }
    const int64_t sniffed = min64(f->count, 1 << 16);
    int64_t nul_pairs = 0;
    int64_t stray = -1;
    for (int64_t at = 0, length; at < sniffed; at += max64(length, 1)) {
        uint32_t code;
        length = text_decode(&code, (const char*)s + at, f->count - at);
        stray = stray < 0 && length == 0 ? at : stray;
        nul_pairs += at > 0 && !s[at] && !s[at - 1];
    }
    if (nul_pairs > 4 + sniffed / 20) {
        fail("%s is binary data, not text; if it holds 16-bit tokens name it *.bin, and if it is "
             "text in another form," PREPARE,
             f->path);
    }
    if (stray >= 0) {
        say("warning: %s is not UTF-8 (at byte %" PRId64 "), and its bytes are taken as they are; "
            "if it is Windows-1252 or the like," PREPARE " --encoding",
            f->path, stray);
    }
}

// The same text gives the same tokens, with or without a byte-order mark and CRLF line ends.
static void open_text(TokenFile* f) {
    f->width = 1;
    f->count = f->mapped;
    check_text(f);
    if (f->count >= 3 && memcmp(f->data, "\xef\xbb\xbf", 3) == 0) {
        f->data += 3;
        f->count -= 3;
    }
    if (memmem(f->data, min64(f->count, 1 << 26), "\r\n", 2)) {
        unsigned char* text = host_alloc(f->count);
        int64_t kept = 0;
        for (int64_t i = 0; i < f->count; i++) {
            text[kept] = f->data[i];
            kept += !(f->data[i] == '\r' && i + 1 < f->count && f->data[i + 1] == '\n');
        }
        munmap(f->memory, f->mapped);
        *f = (TokenFile){f->path, text, 0, text, 1, 0, kept};
    }
}

static void on_bus_error(int number) {
    (void)number;
    abandon(
        "a data file was cut short or lost while the run was reading it; restore it, and resume");
}

static TokenFile open_file(const char* path) {
    TokenFile f = {.path = text_format("%s", path)};
    FILE* file = file_open(path, &f.mapped);
    f.data = f.memory = mmap(NULL, f.mapped, PROT_READ, MAP_SHARED, fileno(file), 0);
    if (f.memory == MAP_FAILED) {
        fail("cannot map %s into memory: %s", path, strerror(errno));
    }
    fclose(file);
    if (open_shard(&f)) {
        return f;
    }
    const char* dot = strrchr(path, '.');
    bool binary = dot && strcasecmp(dot, ".bin") == 0;
    const char* kind = file_mistaken_kind(f.data, min64(f.mapped, SNIFF_BYTES), binary);
    if (kind) {
        fail("%s is %s", path, kind);
    }
    if (!binary) {
        open_text(&f);
    } else if (f.mapped % 2 != 0) {
        fail("%s has no shard header, and its %" PRId64 " bytes are not whole 16-bit tokens; it "
             "may be cut short",
             path, f.mapped);
    } else {
        f.width = 2;
        f.count = f.mapped / 2;
    }
    return f;
}

static int compare_paths(const void* a, const void* b) {
    return strcmp(*(char* const*)a, *(char* const*)b);
}

// Appends the files that a pattern names. A file whose own name has a [ or a * comes first.
static char** expand(char** paths, int* count, const char* pattern) {
    glob_t found = {0};
    bool literal = access(pattern, F_OK) == 0 || !strpbrk(pattern, "*?[");
    if (!literal && glob(pattern, GLOB_NOSORT | GLOB_TILDE, NULL, &found) != 0) {
        fail("no file matches %s", pattern);
    }
    int added = literal ? 1 : (int)found.gl_pathc;
    paths = host_resize(paths, (*count + added) * (int64_t)sizeof(char*));
    for (int i = 0; i < added; i++) {
        paths[(*count)++] = text_format("%s", literal ? pattern : found.gl_pathv[i]);
    }
    globfree(&found);
    return paths;
}

TokenStream tokens_open(const char* patterns) {
    TokenStream stream = {0};
    if (!patterns) {
        return stream;
    }
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = on_bus_error}, NULL);
    char** paths = host_alloc(0);
    char* list = text_format("%s", patterns);
    for (char *rest = list, *pattern; (pattern = strsep(&rest, "\n"));) {
        paths = expand(paths, &stream.file_count, pattern);
    }
    free(list);
    qsort(paths, stream.file_count, sizeof(char*), compare_paths);

    stream.files = host_alloc(stream.file_count * (int64_t)sizeof(TokenFile));
    for (int i = 0; i < stream.file_count; i++) {
        stream.files[i] = open_file(paths[i]);
        stream.files[i].first = stream.count;
        stream.count += stream.files[i].count;
        free(paths[i]);
    }
    free(paths);
    return stream;
}

TokenStream tokens_adopt(int32_t* tokens, int64_t count, int64_t vocab) {
    TokenFile* file = host_alloc(sizeof(TokenFile));
    *file = (TokenFile){text_format("made-up tokens"), tokens, 0, (void*)tokens, 4, 0, count};
    return (TokenStream){file, 1, count, vocab};
}

void tokens_close(TokenStream* stream) {
    for (int i = 0; i < stream->file_count; i++) {
        TokenFile* f = &stream->files[i];
        if (f->mapped) {
            munmap(f->memory, f->mapped);
        } else {
            free(f->memory);
        }
        free(f->path);
    }
    free(stream->files);
}

void tokens_read(const TokenStream* stream, int32_t* tokens, int64_t first, int64_t count) {
    assert(first >= 0 && first + count <= stream->count);
    const TokenFile* f = stream->files;
    for (int64_t i = 0; i < count; i++) {
        while (first + i >= f->first + f->count) {
            f++;
        }
        int64_t at = first + i - f->first;
        int64_t token = f->width == 1   ? f->data[at]
                        : f->width == 2 ? ((const uint16_t*)f->data)[at]
                                        : ((const uint32_t*)f->data)[at];
        if (token >= stream->vocab) {
            fail("%s: token %" PRId64 " at offset %" PRId64 " is outside the vocabulary of %" PRId64
                 "; give the tokenizer's size with --vocab (GPT-2's is 50257), or a model that "
                 "has it",
                 f->path, token, at, stream->vocab);
        }
        tokens[i] = (int32_t)token;
    }
}

Survey tokens_survey(const TokenStream* stream, int32_t eot) {
    enum { SPANS = 256, SPAN = 1 << 14 };
    Survey survey = {.hash = hash64(0, stream->count)};
    int32_t tokens[SPAN];
    for (int64_t span = 0; span < SPANS; span++) {
        int64_t first = stream->count * span / SPANS;
        int64_t count = min64(SPAN, stream->count * (span + 1) / SPANS - first);
        tokens_read(stream, tokens, first, count);
        for (int64_t i = 0; i < count; i++) {
            survey.eots += tokens[i] == eot;
        }
        survey.tokens += count;
        survey.hash = hash_bytes(survey.hash, tokens, count * (int64_t)sizeof(int32_t));
    }
    return survey;
}
