#include "tokenizer.h"

#include <unistd.h>

#include "files.h"
#include "llmc/system/job.h"

enum {
    MAGIC = 20240328,
    HEADER_BYTES = 1024,
    MAX_TABLE_BYTES = 1 << 28,
    MAX_RECORD_BYTES = 1 << 20
};

static void copy_record(Metadata* to, const Metadata* from) {
    for (int i = 0; i < from->count; i++) {
        if (strncmp(from->strings[2 * i], "tokenizer_", strlen("tokenizer_")) == 0) {
            metadata_set(to, from->strings[2 * i], "%s", from->strings[2 * i + 1]);
        }
    }
}

void tokenizer_note(Tokenizer* tokenizer, const Metadata* says, const char* path) {
    const char* hash = metadata_get(says, "tokenizer_hash");
    const char* name = metadata_get(says, "tokenizer_name");
    if (!hash || !name) {
        return;
    }
    const char* ours = metadata_get(&tokenizer->record, "tokenizer_name");
    if (ours && strcmp(hash, metadata_get(&tokenizer->record, "tokenizer_hash")) != 0) {
        fail("%s is for the tokenizer '%s', but %s is for '%s', so their ids mean other things; "
             "make shards of the text: python data/prepare.py TEXT --tokenizer '%s' --out DIR",
             path, name, tokenizer->origin, ours, ours);
    }
    copy_record(&tokenizer->record, says);
    if (!ours) {
        tokenizer->origin = text_format("%s", path);
    }
}

// data/prepare.py leaves shards.json and tokenizer.bin beside its shards.
static void read_folder(Metadata* says, const char* shard) {
    char* folder = realpath(shard, NULL);
    if (!folder) {
        return;
    }
    *strrchr(folder, '/') = 0;
    char* path = text_format("%s/shards.json", folder);
    if (access(path, F_OK) == 0) {
        int64_t bytes;
        char* text = file_read_all(path, &bytes, MAX_RECORD_BYTES);
        Json json = {path, text, text};
        json_metadata(&json, says);
        metadata_set(says, "tokenizer_file", "%s/tokenizer.bin", folder);
        free(text);
    }
    free(path);
    free(folder);
}

void tokenizer_note_stream(Tokenizer* tokenizer, const TokenStream* stream) {
    for (const TokenFile* f = stream->files; f && f < stream->files + stream->file_count; f++) {
        Metadata says = {0};
        if (f->width == 1) {
            metadata_set(&says, "tokenizer_name", "bytes");
            metadata_set(&says, "tokenizer_hash", "bytes");
            metadata_set(&says, "tokenizer_eot", "0");
        } else {
            read_folder(&says, f->path);
        }
        tokenizer_note(tokenizer, &says, f->path);
        metadata_free(&says);
    }
}

void tokenizer_save(const Tokenizer* tokenizer, Metadata* metadata) {
    copy_record(metadata, &tokenizer->record);
}

void tokenizer_free(Tokenizer* tokenizer) {
    metadata_free(&tokenizer->record);
    free(tokenizer->origin);
    free(tokenizer->table);
    free(tokenizer->offsets);
}

int64_t tokenizer_number(const Tokenizer* tokenizer, const char* key, int64_t otherwise) {
    const char* text = metadata_get(&tokenizer->record, key);
    if (text && (!*text || text[strspn(text, "0123456789")] || strtod(text, NULL) > 1 << 24)) {
        fail("%s has '%s' for %s, where a token id should be", tokenizer->origin, text, key);
    }
    return text ? strtoll(text, NULL, 10) : otherwise;
}

bool tokenizer_is_bytes(const Tokenizer* tokenizer, int64_t vocab) {
    const char* hash = metadata_get(&tokenizer->record, "tokenizer_hash");
    return hash ? strcmp(hash, "bytes") == 0 : !tokenizer->table && vocab <= 256;
}

static void load_table(Tokenizer* t, const char* path) {
    int64_t bytes;
    int32_t header[3] = {0};
    t->table = (unsigned char*)file_read_all(path, &bytes, MAX_TABLE_BYTES);
    memcpy(header, t->table, min64(bytes, sizeof header));
    if (header[0] != MAGIC || header[1] < 1 || header[1] > 2) {
        const char* kind = file_mistaken_kind(t->table, min64(bytes, 256), true);
        fail("%s is not a tokenizer file of llm.c's, version 1 or 2, as data/prepare.py writes%s%s",
             path, kind ? ": it is " : "", kind ? kind : "");
    }
    t->size = clamp64(header[2], 0, bytes);
    t->offsets = host_alloc(t->size * (int64_t)sizeof(int64_t));
    int64_t at = HEADER_BYTES;
    for (int64_t id = 0; id < t->size; id++) {
        t->offsets[id] = at;
        at += 1 + (at < bytes ? t->table[at] : 0);
    }
    if (t->size == 0 || at > bytes) {
        fail("%s is cut short: it lacks some of its %d tokens; copy it again", path, header[2]);
    }
    if (t->size != tokenizer_number(t, "tokenizer_size", t->size)) {
        fail("%s has %" PRId64 " tokens, so it is not the tokenizer of %s", path, t->size,
             t->origin);
    }
}

void tokenizer_load(Tokenizer* tokenizer, const char* path, int64_t vocab) {
    const char* beside = metadata_get(&tokenizer->record, "tokenizer_file");
    if (path || (beside && access(beside, F_OK) == 0)) {
        load_table(tokenizer, path ? path : beside);
    } else if (tokenizer_is_bytes(tokenizer, vocab)) {
        tokenizer->size = 256;
    } else {
        tokenizer->size = tokenizer_number(tokenizer, "tokenizer_size", 0);
        say("note: samples are token ids; --tokenizer FILE turns them into text");
    }
}

void tokenizer_decode(const Tokenizer* tokenizer, FILE* out, const int32_t* tokens, int64_t count) {
    for (const int32_t* id = tokens; id < tokens + count; id++) {
        if (tokenizer->table && *id < tokenizer->size) {
            const unsigned char* entry = tokenizer->table + tokenizer->offsets[*id];
            fwrite(entry + 1, 1, *entry, out);
        } else if (tokenizer->size == 256 && *id < 256) {
            fputc(*id, out);
        } else {
            fprintf(out, " %d", *id);
        }
    }
}
