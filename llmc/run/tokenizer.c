// Collects what a model's file and the folders of shards record of their tokenizer, and rejects a
// mix.
#include <jansson.h>
#include <libgen.h>
#include <unistd.h>

#include "data.h"

static void copy_keys(TokenizerInfo* info, json_t* metadata, const char* prefix) {
    const char* key;
    json_t* value;
    json_object_foreach(metadata, key, value) {
        if (strncmp(key, prefix, strlen(prefix)) == 0) {
            if (!info->keys) {
                info->keys = json_object();
            }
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
