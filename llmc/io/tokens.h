// Files as one stream of tokens. They are mapped, not read in, so their size does not matter.
#pragma once

#include "llmc/base.h"

typedef struct {
    char* path;
    void* memory;  // the mapping, of `mapped` bytes, or if that is 0 an allocation
    int64_t mapped;
    const unsigned char* data;
    int width;             // bytes a token
    int64_t first, count;  // its place in the stream
} TokenFile;

typedef struct {
    TokenFile* files;
    int file_count;
    int64_t count, vocab;
} TokenStream;

// `patterns` are paths or globs, one a line, or NULL for none. The files that they name are sorted
// bytewise. The caller sets `vocab`.
TokenStream tokens_open(const char* patterns);
TokenStream tokens_adopt(int32_t* tokens, int64_t count, int64_t vocab);  // and frees them later
void tokens_close(TokenStream* stream);

// A token outside the vocabulary ends the job.
void tokens_read(const TokenStream* stream, int32_t* tokens, int64_t first, int64_t count);

// A look at the stream that takes no time: all of it, or 4M tokens spread evenly over a longer one.
typedef struct {
    int64_t tokens, eots;
    uint64_t hash;  // of those tokens and the stream's length
} Survey;

Survey tokens_survey(const TokenStream* stream, int32_t eot);
