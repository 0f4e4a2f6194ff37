// Reads token files. docs/reference.md describes the formats: llm.c's
// two kinds of shard and our masked shards have a header, nanoGPT's are named *.bin, and any other
// file is text whose tokens are its bytes.
#include <zlib.h>

#include "data.h"

// ---------------------------------------------------------------------------------------------
// Token files

// Returns false if the file does not start with the magic number of a shard.
static bool open_shard(TokenFile* f) {
    enum { HEADER_BYTES = 1024, SHARD_16 = 20240520, SHARD_32 = 20240801, MASKED = 20261225 };
    enum { LLMC_MODEL = 20240326, LLMC_TOKENIZER = 20240328 };
    struct {
        uint32_t magic, version, tokens, packed_length, crc;
    } header = {0};
    memcpy(&header, f->file.data, min64(f->file.bytes, sizeof header));
    if (header.magic == LLMC_MODEL || header.magic == LLMC_TOKENIZER) {
        fail("%s is an llm.c %s, not a token shard; leave it out of the glob", f->path,
             header.magic == LLMC_MODEL ? "model" : "tokenizer");
    }
    if (header.magic != SHARD_16 && header.magic != SHARD_32 && header.magic != MASKED) {
        return false;
    }
    const uint32_t version = header.magic == SHARD_32 ? 7 : 1;
    if (f->file.bytes >= HEADER_BYTES && header.version != version) {
        fail("%s is a shard of version %u, and only version %u is supported", f->path,
             header.version, version);
    }
    f->token_bytes = header.magic == SHARD_16 ? 2 : 4;
    f->range.count = header.tokens;
    const int64_t expected = HEADER_BYTES + f->range.count * f->token_bytes;
    if (f->file.bytes != expected) {
        fail("%s is %s: it has %ld bytes, but the %ld tokens in its header need %ld; download or "
             "write it again",
             f->path, f->file.bytes < expected ? "cut short" : "too long", f->file.bytes,
             f->range.count, expected);
    }
    f->masked = header.magic == MASKED;
    f->packed_length = f->masked ? header.packed_length : 0;
    f->crc = header.crc;
    f->tokens += HEADER_BYTES;
    return true;
}

// What the first 64 KiB of a file look like.
typedef struct {
    int64_t bytes;
    int64_t controls;       // control characters other than white space, ESC and NUL
    int64_t close_nuls;     // NULs that come one or two bytes after another NUL
    int64_t first_invalid;  // the offset of the first byte that is not UTF-8, or -1
} FileStats;

static FileStats file_stats(MappedFile file) {
    FileStats stats = {min64(file.bytes, 1 << 16), .first_invalid = -1};
    for (int64_t at = 0; at < stats.bytes;) {
        uint32_t code;
        const int length = utf8_decode(&code, file.data + at, file.bytes - at);
        if (length == 0 && stats.first_invalid < 0) {
            stats.first_invalid = at;
        }
        const bool is_control = length == 1 && code < ' ' && !strchr("\t\n\v\f\r\033", (int)code);
        const bool is_close_nul =
            at >= 2 && !file.data[at] && (!file.data[at - 1] || !file.data[at - 2]);
        stats.controls += is_control;
        stats.close_nuls += is_close_nul;
        at += max64(length, 1);
    }
    return stats;
}

// Ids of 32 or 64 bits, read as uint16, have a zero or a very small number in every second place.
static bool has_wide_ids(MappedFile file) {
    const int64_t count = min64(file.bytes / 2, 1 << 15);
    int64_t largest[2] = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        largest[i % 2] = max64(largest[i % 2], ((const uint16_t*)file.data)[i]);
    }
    return file.bytes % 4 == 0 && count >= 32 && largest[1] < 16 && 16 * largest[1] < largest[0];
}

static void open_headerless_shard(TokenFile* f) {
    const FileStats stats = file_stats(f->file);
    if (stats.controls == 0 && !memchr(f->file.data, 0, stats.bytes) && stats.bytes >= 8) {
        fail_on(file_is_not(f->path, "a token shard: it is text, which must not be named *.bin",
                            f->file.data, f->file.bytes));
    }
    if (f->file.bytes % 2 != 0) {
        fail("%s has no shard header, and its %ld bytes are not whole 16-bit tokens; it may be cut "
             "short",
             f->path, f->file.bytes);
    }
    if (has_wide_ids(f->file)) {
        fail("%s has no shard header, and its ids are not uint16: they look like 32-bit or 64-bit "
             "numbers; save them with numpy.save, and give that file to data/prepare.py",
             f->path);
    }
    f->token_bytes = 2;
    f->range.count = f->file.bytes / 2;
}

// Text may have single NULs between its documents. UTF-16 and uncompressed binary data have many
// NULs close together. Compressed data is not UTF-8, and a tenth of it is control characters.
static void check_text(const TokenFile* f) {
    const FileStats stats = file_stats(f->file);
    const bool has_utf16_mark = stats.bytes >= 2 && (memcmp(f->tokens, "\xff\xfe", 2) == 0 ||
                                                     memcmp(f->tokens, "\xfe\xff", 2) == 0);
    if (has_utf16_mark || stats.close_nuls > 4 + stats.bytes / 20 ||
        (stats.first_invalid >= 0 && stats.controls > 2 + stats.bytes / 50)) {
        fail("%s is binary data or UTF-16, not UTF-8 text. If it holds 16-bit tokens, name it "
             "*.bin; otherwise unpack it, or make shards of it with data/prepare.py",
             f->path);
    }
    if (stats.first_invalid >= 0) {
        say("warning: %s is not UTF-8 (at byte %ld), so its bytes are used as they are; if it has "
            "another encoding, make shards of it with data/prepare.py --encoding",
            f->path, stats.first_invalid);
    }
}

// A text gives the same tokens with or without a byte-order mark and CRLF line ends.
static void open_text(TokenFile* f) {
    check_text(f);
    const bool has_mark = f->file.bytes >= 3 && memcmp(f->tokens, "\xef\xbb\xbf", 3) == 0;
    const unsigned char* text = f->tokens + (has_mark ? 3 : 0);
    int64_t count = f->file.bytes - (has_mark ? 3 : 0);
    if (memmem(text, min64(count, 1 << 26), "\r\n", 2)) {
        unsigned char* copy = host_alloc(count);
        int64_t kept = 0;
        for (int64_t i = 0; i < count; i++) {
            const bool is_before_line_feed = i + 1 < count && text[i + 1] == '\n';
            if (text[i] != '\r' || !is_before_line_feed) {
                copy[kept++] = text[i];
            }
        }
        file_unmap(&f->file);
        text = copy;
        count = kept;
    }
    f->tokens = text;
    f->token_bytes = 1;
    f->range.count = count;
}

static void open_token_file(TokenFile* f) {
    fail_on(file_map(&f->file, f->path));
    f->tokens = (const unsigned char*)f->file.data;
    if (open_shard(f)) {
        return;
    }
    const char* extension = strrchr(f->path, '.');
    if (extension && strcasecmp(extension, ".bin") == 0) {
        open_headerless_shard(f);
    } else {
        open_text(f);
    }
}

// ---------------------------------------------------------------------------------------------
// Token streams

// Linux limits the number of a process's mappings, and libraries and threads need some too.
static void check_file_count(const FileList* list) {
    double limit = INFINITY;
    read_numbers(&limit, 1, "/proc/sys/vm/max_map_count");
    if (list->count > limit - 1000) {
        fail("%d files (%s and more) are too many to map into memory, as vm.max_map_count is %.0f; "
             "join them into shards with data/prepare.py",
             list->count, list->files[0].path, limit);
    }
}

TokenStream tokens_open(const FileList* list) {
    if (list->count == 0) {
        return (TokenStream){0};
    }
    check_file_count(list);
    TokenStream stream = {HOST_ALLOC(TokenFile, list->count), list->count};
    for (int i = 0; i < list->count; i++) {
        TokenFile* f = &stream.files[i];
        f->path = text_format("%s", list->files[i].path);
        open_token_file(f);
        f->range.first = stream.count;
        stream.count += f->range.count;
        stream.masked |= f->masked;
        stream.packed_length = max64(stream.packed_length, f->packed_length);
    }
    return stream;
}

TokenStream tokens_from_memory(int32_t* tokens, int64_t count, int64_t vocab) {
    TokenFile* file = HOST_ALLOC(TokenFile, 1);
    *file = (TokenFile){text_format("generated tokens"), {0}, (void*)tokens, 4, {0, count}};
    return (TokenStream){file, 1, count, vocab};
}

// Rows of JSON begin with a bracket, and soon have one of the keys that data sets use.
static bool is_json_rows(const TokenFile* f) {
    static const char* const KEYS[] = {
        "\"text\":",   "\"content\":",     "\"messages\":", "\"conversations\":",
        "\"prompt\":", "\"instruction\":", "\"input_ids\":"};
    char start[4096] = {0};
    memcpy(start, f->tokens, min64(f->range.count, sizeof start - 1));
    const size_t opening = strspn(start, "[{ \t\n");
    bool has_key = false;
    for (int i = 0; i < COUNT(KEYS); i++) {
        has_key |= strstr(start, KEYS[i]) != NULL;
    }
    return has_key && memchr(start, '{', opening) && start[opening] == '"';
}

void tokens_reject_json(const TokenStream* stream) {
    for (int i = 0; i < stream->file_count; i++) {
        const TokenFile* f = &stream->files[i];
        if (f->token_bytes == 1 && is_json_rows(f)) {
            fail("%s has rows of JSON, and the trainer would learn their syntax as text; make "
                 "shards of it with: python data/prepare.py %s --tokenizer NAME --out DIR",
                 f->path, text_for_shell(f->path));
        }
    }
}

void tokens_close(TokenStream* stream) {
    for (int i = 0; i < stream->file_count; i++) {
        TokenFile* f = &stream->files[i];
        if (!f->file.data) {  // the tokens are in host memory
            free((void*)f->tokens);
        }
        free((void*)f->path);
        file_unmap(&f->file);
    }
    free(stream->files);
    free(stream->eot_conflict);
    *stream = (TokenStream){0};
}

uint64_t tokens_checksum(const TokenStream* stream) {
    int64_t bytes_to_read = 4LL << 30;
    uint64_t crc = 0;
    for (int i = 0; i < stream->file_count; i++) {
        const TokenFile* f = &stream->files[i];
        const int64_t bytes = f->range.count * f->token_bytes;
        if (bytes <= bytes_to_read) {
            crc = crc32_z(crc, f->tokens, bytes);
            bytes_to_read -= bytes;
        } else {
            crc = crc32_combine(crc, f->crc, bytes);
        }
    }
    return crc;
}

// The file that has token number `index`, by binary search.
static const TokenFile* file_at(const TokenStream* stream, int64_t index) {
    int low = 0;
    int high = stream->file_count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (stream->files[middle].range.first <= index) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return &stream->files[low];
}

static uint32_t stored_token(const TokenFile* f, int64_t at) {
    if (f->token_bytes == 1) {
        return f->tokens[at];
    }
    if (f->token_bytes == 2) {
        return ((const uint16_t*)f->tokens)[at];
    }
    return ((const uint32_t*)f->tokens)[at];
}

static uint32_t marked_token(const TokenFile* f, int64_t at, int64_t vocab, DocumentRule rule) {
    const uint32_t stored = stored_token(f, at);
    const int64_t token = f->masked ? stored & TOKEN_BITS : stored;
    if (token >= vocab) {
        fail_after_saving(
            "%s: token %ld at offset %ld is outside the vocabulary of %ld; give the "
            "tokenizer's size with --vocab (GPT-2's is 50257), or a model that has it",
            f->path, token, at, vocab);
        return 0;
    }
    if (f->masked) {
        return rule.eot < 0 ? stored & ~STARTS_DOCUMENT : stored;
    }
    if (token == rule.eot) {
        return stored | STARTS_DOCUMENT;
    }
    if (rule.per_file && at == 0 && f->token_bytes == 1) {  // the file before it cannot predict it
        return stored | STARTS_DOCUMENT | NOT_PREDICTED;
    }
    return stored;
}

void tokens_read_marked(uint32_t* marked, const TokenStream* stream, int64_t first, int64_t count,
                        DocumentRule rule) {
    int64_t i = 0;
    while (i < count && first + i < stream->count) {
        const TokenFile* f = file_at(stream, first + i);
        for (int64_t at = first + i - f->range.first; at < f->range.count && i < count; at++) {
            marked[i++] = marked_token(f, at, stream->vocab, rule);
        }
    }
    for (; i < count; i++) {
        marked[i] = NOT_PREDICTED;
    }
}

void tokens_read(int32_t* tokens, const TokenStream* stream, int64_t first, int64_t count) {
    assert(first >= 0 && first + count <= stream->count);
    tokens_read_marked((uint32_t*)tokens, stream, first, count, (DocumentRule){.eot = -1});
    for (int64_t i = 0; i < count; i++) {
        tokens[i] &= (int32_t)TOKEN_BITS;
    }
}
