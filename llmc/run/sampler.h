// The host's side of sampling: the text so far, the choice of its next token, and its output.
#pragma once

#include "llmc/backend.h"
#include "llmc/io/tokenizer.h"
#include "llmc/options.h"

typedef struct {
    const Options* options;
    const Tokenizer* tokenizer;
    int64_t step;
    int32_t* tokens;
    int64_t prompt, count, end;  // tokens: of the prompt, so far, and when it is done
} Sampler;

// The prompt is --prompt, or `file` if that has tokens, or else the start of a document.
Sampler sampler_begin(const Options* o, const Tokenizer* tokenizer, const TokenStream* file,
                      int64_t step);

// Fills a row of `pitch` with the last `length` tokens at most, and returns the place of the last.
int64_t sampler_fill(const Sampler* s, int32_t* inputs, int32_t* targets, int64_t length,
                     int64_t pitch);

// All ranks call it, and all get the same token. A rank without the last token's logits gives NULL.
void sampler_choose(Sampler* s, const floatX* device_logits, IdRange held);

// Prints the sample, and if it is whole, adds it to `log`.
void sampler_finish(Sampler* s, FILE* log);
