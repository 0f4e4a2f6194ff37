// Reads token files, and cuts them into batches. docs/reference.md describes the formats: llm.c's
// two kinds of shard and our masked shards have a header, nanoGPT's are named *.bin, and any other
// file is text whose tokens are its bytes.
#include "data.h"

#include <jansson.h>
#include <libgen.h>
#include <unistd.h>
#include <zlib.h>

#include "comm.h"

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
        stats.controls += length == 1 && code < ' ' && !strchr("\t\n\v\f\r\033", (int)code);
        stats.close_nuls += at >= 2 && !file.data[at] && (!file.data[at - 1] || !file.data[at - 2]);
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
    const bool has_utf16_mark = stats.bytes >= 2 && f->tokens[0] + f->tokens[1] == 0xff + 0xfe;
    if (has_utf16_mark || stats.close_nuls > 4 + stats.bytes / 20 ||
        (stats.first_invalid >= 0 && stats.controls > 2 + stats.bytes / 50)) {
        fail("%s is binary data or UTF-16, not UTF-8 text. If it holds 16-bit tokens, name it "
             "*.bin; otherwise unpack it, or make shards of it with data/prepare.py",
             f->path);
    }
    if (memmem(f->file.data, min64(f->file.bytes, 23), "version https://git-lfs", 23)) {
        fail("%s is a Git LFS pointer; fetch the file with `git lfs pull`", f->path);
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
            copy[kept] = text[i];
            kept += !(text[i] == '\r' && i + 1 < count && text[i + 1] == '\n');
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
    for (const TokenFile* f = stream->files; f < stream->files + stream->file_count; f++) {
        if (f->token_bytes == 1 && is_json_rows(f)) {
            fail("%s has rows of JSON, and the trainer would learn their syntax as text; make "
                 "shards "
                 "of it with: python data/prepare.py %s --tokenizer NAME --out DIR",
                 f->path, text_for_shell(f->path));
        }
    }
}

void tokens_close(TokenStream* stream) {
    for (int i = 0; i < stream->file_count; i++) {
        TokenFile* f = &stream->files[i];
        free(f->file.data ? NULL : (void*)f->tokens);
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
    for (const TokenFile* f = stream->files; f < stream->files + stream->file_count; f++) {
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
    for (int high = stream->file_count; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (stream->files[middle].range.first <= index) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return &stream->files[low];
}

static uint32_t marked_token(const TokenFile* f, int64_t at, int64_t vocab, DocumentRule rule) {
    const uint32_t stored = f->token_bytes == 1   ? f->tokens[at]
                            : f->token_bytes == 2 ? ((const uint16_t*)f->tokens)[at]
                                                  : ((const uint32_t*)f->tokens)[at];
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

// Reads any file as if it were a masked shard. After the stream's end come tokens that are not
// predicted.
static void read_marked(uint32_t* marked, const TokenStream* stream, int64_t first, int64_t count,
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
    read_marked((uint32_t*)tokens, stream, first, count, (DocumentRule){.eot = -1});
    for (int64_t i = 0; i < count; i++) {
        tokens[i] &= (int32_t)TOKEN_BITS;
    }
}

// ---------------------------------------------------------------------------------------------
// The tokenizer

static void copy_keys(TokenizerInfo* info, json_t* metadata, const char* prefix) {
    const char* key;
    json_t* value;
    json_object_foreach(metadata, key, value) {
        if (strncmp(key, prefix, strlen(prefix)) == 0) {
            info->keys = info->keys ? info->keys : json_object();
            json_object_set(info->keys, key, value);
        }
    }
}

void tokenizer_add_metadata(TokenizerInfo* info, json_t* metadata, const char* path) {
    copy_keys(info, metadata, "hf_");
    const char* name = metadata_get(metadata, "tokenizer_name");
    const char* hash = metadata_get(metadata, "tokenizer_hash");
    if (!name || !hash) {
        return;
    }
    if (!info->source) {
        info->source = text_format("%s", path);
    } else if (strcmp(hash, metadata_get(info->keys, "tokenizer_hash")) != 0) {
        const char* first = metadata_get(info->keys, "tokenizer_name");
        fail("%s is for the tokenizer '%s', but %s is for '%s', so their ids do not match; make "
             "shards of the text with: python data/prepare.py TEXT --tokenizer %s --out DIR",
             path, name, info->source, first, text_for_shell(first));
    }
    copy_keys(info, metadata, "tokenizer_");
}

// data/prepare.py writes shards.json and tokenizer.bin beside its shards. Otherwise this is NULL.
static json_t* read_shards_json(const char* folder) {
    char* path = text_format("%s/shards.json", folder);
    json_t* metadata = NULL;
    if (access(path, F_OK) == 0) {
        MappedFile file;
        json_error_t error;
        fail_on(file_map(&file, path));
        metadata = json_loadb(file.data, file.bytes, 0, &error);
        file_unmap(&file);
        if (!metadata_decode(metadata)) {
            fail("%s is damaged: %s; write the shards again", path,
                 metadata ? "it must be an object of strings" : error.text);
        }
        metadata_set(metadata, "tokenizer_file", "%s/tokenizer.bin", folder);
        metadata_set(metadata, "folder", "%s", folder);
    }
    free(path);
    return metadata;
}

// Shards without masks show their documents only by the EOT token, so they must agree on it.
static void add_eot(TokenizerInfo* info, TokenStream* stream, json_t* record) {
    const char* eot = metadata_get(record, "tokenizer_eot");
    const char* other = metadata_get(info->eot_record, "tokenizer_eot");
    if (eot && other && strcmp(eot, other) != 0 && !stream->eot_conflict) {
        stream->eot_conflict = text_format(
            "the documents in %s start with the EOT token %s, but those in %s with %s, and "
            "--doc-mask has only one --eot; write both with the same data/prepare.py --eot",
            metadata_get(record, "folder"), eot, metadata_get(info->eot_record, "folder"), other);
    }
    if (eot) {
        json_decref(info->eot_record);
        info->eot_record = json_incref(record);
    }
}

void tokenizer_add_stream(TokenizerInfo* info, TokenStream* stream) {
    json_t* bytes = json_pack("{ss ss ss}", "tokenizer_name", "bytes", "tokenizer_hash", "bytes",
                              "tokenizer_eot", "0");
    json_t* record = NULL;  // of the last shard's folder
    for (int i = 0; i < stream->file_count; i++) {
        const TokenFile* f = &stream->files[i];
        if (f->token_bytes == 1) {
            tokenizer_add_metadata(info, bytes, f->path);
            continue;
        }
        char* path = realpath(f->path, NULL);
        const char* folder = dirname(path);
        if (!record || strcmp(folder, metadata_get(record, "folder")) != 0) {
            json_decref(record);
            record = read_shards_json(folder);
        }
        free(path);
        tokenizer_add_metadata(info, record, f->path);
        if (!f->masked) {
            add_eot(info, stream, record);
        } else {  // masked shards do not need --eot, so the other shards decide it
            tokenizer_add_metadata(info, info->eot_record, f->path);
        }
    }
    json_decref(record);
    json_decref(bytes);
}

int64_t tokenizer_number(const TokenizerInfo* info, const char* key, int64_t if_missing) {
    const char* value = metadata_get(info->keys, key);
    if (value && (!*value || value[strspn(value, "0123456789")] || strtod(value, NULL) > 1 << 24)) {
        fail("%s gives '%s' as %s, which must be a number up to 16M", info->source, value, key);
    }
    return value ? strtoll(value, NULL, 10) : if_missing;
}

// ---------------------------------------------------------------------------------------------
// Batches

Batch batch_create(int64_t sequences, int64_t length) {
    const int64_t count = sequences * length;
    int32_t* arrays = HOST_ALLOC(int32_t, 3 * count);
    return (Batch){sequences, length, arrays, arrays + count, arrays + 2 * count};
}

void batch_free(Batch* batch) {
    free(batch->inputs);
}

static void pad_sequence(Batch* batch, int64_t sequence, int64_t count) {
    for (int64_t i = sequence * batch->length + count; i < (sequence + 1) * batch->length; i++) {
        batch->inputs[i] = 0;
        batch->targets[i] = NO_TARGET;
        batch->document_start[i] = (int32_t)i + 1;
    }
}

void batch_end_sequence(Batch* batch, int64_t sequence, int64_t count, int64_t eot) {
    const int32_t first = (int32_t)(sequence * batch->length);
    int32_t start = first;
    for (int32_t i = first; i < first + count; i++) {
        start = batch->inputs[i] == eot ? i : start;
        batch->document_start[i] = start;
    }
    pad_sequence(batch, sequence, count);
}

// Fills a sequence from count + 1 marked tokens. The tokens after its last target cannot change the
// loss, so they become padding, for which attention does no work.
static void fill_sequence(Batch* batch, int64_t sequence, const uint32_t* marked, int64_t count) {
    while (count > 0 && marked[count] & NOT_PREDICTED) {
        count--;
    }
    const int64_t first = sequence * batch->length;
    int64_t start = first;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t next = marked[i + 1];
        start = marked[i] & STARTS_DOCUMENT ? first + i : start;
        batch->inputs[first + i] = (int32_t)(marked[i] & TOKEN_BITS);
        batch->targets[first + i] = next & NOT_PREDICTED ? NO_TARGET : (int32_t)(next & TOKEN_BITS);
        batch->document_start[first + i] = (int32_t)start;
    }
    pad_sequence(batch, sequence, count);
}

// ---------------------------------------------------------------------------------------------
// The data loader

static StreamStats stream_stats(const TokenStream* stream, int64_t length, DocumentRule rule) {
    enum { CHUNKS = 256, CHUNK = 1 << 14 };
    StreamStats stats = {.hash = hash64(0, stream->count)};
    uint32_t marked[CHUNK + 1];
    for (int64_t chunk = 0; chunk < CHUNKS; chunk++) {
        const int64_t first = stream->count * chunk / CHUNKS;
        const int64_t count = min64(CHUNK, stream->count * (chunk + 1) / CHUNKS - first);
        read_marked(marked, stream, first, count + 1, rule);
        for (int64_t i = 0; i < count; i++) {
            // Packed shards are padded with documents of one token. A document at the start of a
            // sequence does not divide it. Neither kind is counted.
            const bool is_padding = marked[i + 1] & STARTS_DOCUMENT && marked[i] & NOT_PREDICTED;
            const bool is_aligned = stream->masked && first + i > 0 && (first + i) % length == 0;
            stats.eots += marked[i] & STARTS_DOCUMENT && !is_padding && !is_aligned;
            marked[i] &= ~STARTS_DOCUMENT;
        }
        stats.tokens += count;
        stats.hash = hash_bytes(stats.hash, marked, count * (int64_t)sizeof(uint32_t));
    }
    return stats;
}

// A packed shard keeps its documents whole only if every sequence starts at a multiple of the
// packed length, counted from the start of that shard.
static void check_masked_shards(const TokenStream* stream, const DataConfig* config,
                                const char* flag) {
    const TokenFile* unpacked = NULL;
    for (const TokenFile* f = stream->files; f < stream->files + stream->file_count; f++) {
        const int64_t packed = f->packed_length;
        if (packed && config->seq_len % packed != 0) {
            fail("%s is packed to %ld tokens, so -t %ld would cut its documents; use -t %ld or a "
                 "multiple of it, or write the shards again with --pack %ld",
                 f->path, packed, config->seq_len, packed, config->seq_len);
        }
        if (packed && f->range.first % packed != 0) {
            fail("%s is packed to %ld tokens, but the %ld tokens before it in %s are not a "
                 "multiple of that, so its documents would be cut; write all the files with "
                 "--pack %ld",
                 f->path, packed, f->range.first, flag, packed);
        }
        unpacked = f->masked && !packed ? f : unpacked;
    }
    if (unpacked) {
        say("warning: %s is not packed, so a conversation is cut where a sequence ends; "
            "data/prepare.py --pack %ld keeps each one whole",
            unpacked->path, config->seq_len);
    }
}

static DataLoader make_loader(TokenStream stream, const DataConfig* config, const char* flag) {
    if (config->doc_mask && stream.eot_conflict) {
        fail("%s", stream.eot_conflict);
    }
    check_masked_shards(&stream, config, flag);
    const int64_t length = config->seq_len;
    DocumentRule rule = {.eot = -1};
    if (config->doc_mask) {
        rule = (DocumentRule){config->eot, config->file_documents && stream.file_count > 1};
    }
    const DataLoader loader = {stream, stream_stats(&stream, length, rule), length,
                               ceil_div(stream.count - 1, length), rule};
    const double hash = (double)(loader.stats.hash >> 12);  // exact as a double
    if (hash != job_sum(job.rank == 0 ? hash : 0)) {
        fail("the data of %s (%ld tokens, starting in %s) is not the same as on rank 0; every "
             "machine needs the same files",
             flag, stream.count, stream.files[0].path);
    }
    if (stream.count < 2) {
        fail("%s (%s) is too short: it needs 2 tokens, and has %ld", flag, stream.files[0].path,
             stream.count);
    }
    return loader;
}

DataLoader dataloader_for_training(TokenStream stream, const DataConfig* config, uint64_t seed) {
    DataLoader loader = make_loader(stream, config, "-i");
    if (!stream.masked) {
        loader.sequences = (stream.count - 1) / loader.length;
    }
    loader.shuffle = config->shuffle;
    loader.seed = seed;
    if (loader.sequences == 0) {
        fail("-i (%s%s) has %ld tokens, but one sequence of -t %ld and its last target need %ld; "
             "give more data, or use -t %ld",
             stream.files[0].path, stream.file_count > 1 ? ", ..." : "", stream.count,
             loader.length, loader.length + 1, stream.count - 1);
    }
    return loader;
}

DataLoader dataloader_for_validation(TokenStream stream, const DataConfig* config) {
    return make_loader(stream, config, "-j");
}

// Element i of a random permutation of [0, n), without a table. A Feistel network permutes the
// numbers of 2 x half bits, and is applied again until the result is below n.
static int64_t permute(uint64_t key, int64_t i, int64_t n) {
    int half = 1;
    while (n > 1LL << 2 * half) {
        half++;
    }
    const uint64_t mask = (1ULL << half) - 1;
    do {
        uint64_t left = i >> half;
        uint64_t right = i & mask;
        for (int round = 0; round < 8; round++) {
            const uint64_t mixed = left ^ (hash64(hash64(key, round), right) & mask);
            left = right;
            right = mixed;
        }
        i = (int64_t)(left << half | right);
    } while (i >= n);
    return i;
}

int64_t dataloader_sequence_start(const DataLoader* loader, int64_t n) {
    const int64_t epoch = n / loader->sequences;
    int64_t sequence = n % loader->sequences;
    if (loader->shuffle) {
        sequence = permute(hash64(loader->seed, epoch), sequence, loader->sequences);
    }
    return sequence * loader->length;
}

void dataloader_read(uint32_t* marked, const DataLoader* loader, int64_t n) {
    const int64_t start = dataloader_sequence_start(loader, n);
    read_marked(marked, &loader->stream, start, loader->length + 1, loader->documents);
}

void dataloader_fill(Batch* batch, const DataLoader* loader, int64_t first, int64_t end) {
    uint32_t* marked = HOST_ALLOC(uint32_t, loader->length + 1);
    for (int64_t i = 0; i < batch->sequences; i++) {
        if (first + i < end) {
            dataloader_read(marked, loader, first + i);
            fill_sequence(batch, i, marked, loader->length);
        } else {
            pad_sequence(batch, i, 0);
        }
    }
    free(marked);
}

// The tokens have to be read for this only if they have marks.
int64_t dataloader_count_targets(const DataLoader* loader, int64_t first, int64_t end) {
    const TokenStream* stream = &loader->stream;
    uint32_t* marked =
        dataloader_has_marks(loader) ? HOST_ALLOC(uint32_t, loader->length + 1) : NULL;
    int64_t targets = 0;
    for (int64_t n = first; n < end; n++) {
        if (!marked) {
            const int64_t start = dataloader_sequence_start(loader, n);
            targets += min64(loader->length, stream->count - 1 - start);
            continue;
        }
        dataloader_read(marked, loader, n);
        for (int64_t i = 1; i <= loader->length; i++) {
            targets += !(marked[i] & NOT_PREDICTED);
        }
    }
    free(marked);
    return targets;
}

uint64_t dataloader_checksum(const DataLoader* loader, int64_t first, int64_t end) {
    const int64_t count = loader->length + 1;
    uint32_t* marked = HOST_ALLOC(uint32_t, count);
    uint64_t crc = 0;
    for (int64_t n = first; n < end; n++) {
        dataloader_read(marked, loader, n);
        for (int64_t i = 0; i < count; i++) {
            marked[i] &= ~STARTS_DOCUMENT;
        }
        crc = crc32_z(crc, (const Bytef*)marked, count * sizeof(uint32_t));
    }
    free(marked);
    return crc;
}
