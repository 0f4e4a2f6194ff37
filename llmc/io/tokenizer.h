// Which tokenizer the tokens are from, and how to turn them back into text. Turning text into
// tokens is data/prepare.py's job.
#pragma once

#include "json.h"
#include "tokens.h"

typedef struct {
    Metadata record;  // the keys tokenizer_* of docs/formats.md; empty if no file has said
    char* origin;     // the file that first said so

    unsigned char* table;  // llm.c's tokenizer file, if one was loaded
    int64_t* offsets;      // of each token in it
    int64_t size;          // the ids that have a text, or 0 if that is not known
} Tokenizer;

// Takes note of what a model file, or each file of a stream, says. Disagreement ends the job.
void tokenizer_note(Tokenizer* tokenizer, const Metadata* says, const char* path);
void tokenizer_note_stream(Tokenizer* tokenizer, const TokenStream* stream);
void tokenizer_save(const Tokenizer* tokenizer, Metadata* metadata);
void tokenizer_free(Tokenizer* tokenizer);

// "tokenizer_eot" or "tokenizer_size".
int64_t tokenizer_number(const Tokenizer* tokenizer, const char* key, int64_t otherwise);
bool tokenizer_is_bytes(const Tokenizer* tokenizer, int64_t vocab);

// Loads the table from `path`, or with NULL from beside the shards, if it is there.
void tokenizer_load(Tokenizer* tokenizer, const char* path, int64_t vocab);

// Writes the tokens' bytes, or without a table their ids.
void tokenizer_decode(const Tokenizer* tokenizer, FILE* out, const int32_t* tokens, int64_t count);
