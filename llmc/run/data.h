// From token files to a Batch:  files --> TokenStream --> DataLoader --> Batch
//
//   tokens.c     the formats of token files, and several of them as one stream
//   tokenizer.c  which tokenizer they are from
//   loader.c     the order of the sequences, and filling a batch with them
#pragma once

#include "config.h"
#include "file_list.h"
#include "files.h"

// ---------------------------------------------------------------------------------------------
// Several files as one stream of tokens

// A masked shard keeps two marks in the bits above each token.
#define STARTS_DOCUMENT (1U << 30)
#define NOT_PREDICTED (1U << 31)  // the position before this token has no target
#define TOKEN_BITS (STARTS_DOCUMENT - 1)

typedef struct {
    const char* path;
    MappedFile file;
    const unsigned char* tokens;  // inside the file, or in host memory if the file is not mapped
    int token_bytes;
    Range range;  // its tokens' indices in the stream
    bool masked;
    int64_t packed_length;  // no document crosses a multiple of this; 0 if it is not packed
    uint32_t crc;           // of its tokens' bytes, from its header; 0 if that has none
} TokenFile;

typedef struct {
    TokenFile* files;
    int file_count;
    int64_t count, vocab;
    bool masked;            // at least one of the files is
    int64_t packed_length;  // the largest of the files'
    Error eot_conflict;     // found by tokenizer_add_stream; it only matters with --doc-mask
} TokenStream;

// The caller sets `vocab`. A file that cannot be used ends the job.
TokenStream tokens_open(const FileList* list);
TokenStream tokens_from_memory(int32_t* tokens, int64_t count, int64_t vocab);  // takes ownership
void tokens_reject_json(const TokenStream* stream);  // fails if a text file is a data set in JSON
void tokens_close(TokenStream* stream);

// The CRC-32 of the bytes of all tokens. Only the first 4 GiB are read: a file after those counts
// by the checksum in its header, if it has one.
uint64_t tokens_checksum(const TokenStream* stream);

// What starts a document, in the files that are not masked shards.
typedef struct {
    int64_t eot;    // negative without --doc-mask, which also ignores the marks of masked shards
    bool per_file;  // so does each text file
} DocumentRule;

// Reads any file as if it were a masked shard. After the stream's end come tokens that are not
// predicted. A token outside the vocabulary calls fail_after_saving.
void tokens_read_marked(uint32_t* marked, const TokenStream* stream, int64_t first, int64_t count,
                        DocumentRule rule);

// The same, without the marks.
void tokens_read(int32_t* tokens, const TokenStream* stream, int64_t first, int64_t count);

// ---------------------------------------------------------------------------------------------
// Which tokenizer the tokens are from. Turning text into tokens is the job of data/prepare.py.

typedef struct {
    // The tokenizer_* keys of docs/reference.md, and the hf_* keys of an imported model, which only
    // an export reads. Checkpoints keep both. It is NULL if no file has them.
    json_t* keys;
    const char* source;  // the first file that named this tokenizer
    json_t* eot_record;  // the last shards.json whose shards start their documents with EOT
} TokenizerInfo;

// These add what a model file or a stream's files say. Two different tokenizers end the job.
void tokenizer_add_metadata(TokenizerInfo* info, json_t* metadata, const char* path);
void tokenizer_add_stream(TokenizerInfo* info, TokenStream* stream);

// The key is "tokenizer_eot" or "tokenizer_size".
int64_t tokenizer_number(const TokenizerInfo* info, const char* key, int64_t if_missing);

// ---------------------------------------------------------------------------------------------
// A micro-batch, on the host

#define NO_TARGET (-1)

// Each array is (sequences, length). Sequences shorter than `length` end with padding.
typedef struct {
    int64_t sequences, length;
    int32_t* inputs;
    int32_t* targets;  // the next token, or NO_TARGET where the loss does not count

    // The index in the batch of the first token of each token's document. A token attends to
    // nothing before that. For padding it is the token's own index + 1, so padding sees nothing.
    int32_t* document_start;
} Batch;

Batch batch_create(int64_t sequences, int64_t length);
void batch_free(Batch* batch);

static inline bool batch_is_padding(const Batch* batch, int64_t token) {
    return batch->document_start[token] > token;
}

// Fills a sequence from count + 1 marked tokens, and pads the rest. The tokens after its last
// target cannot change the loss, so they become padding too, for which attention does no work.
void batch_set_sequence(Batch* batch, int64_t sequence, const uint32_t* marked, int64_t count);

// ---------------------------------------------------------------------------------------------
// The order of the data. Sequence number n of a run depends only on n and the seed, never on the
// rank or on earlier reads. So every layout sees the same data, and resuming needs no state.

// These come from all tokens, or from 4M tokens spread evenly over a longer stream.
typedef struct {
    int64_t tokens, eots;  // `eots` counts the starts of documents, with --doc-mask
    uint64_t hash;         // of those tokens and the stream's length
} StreamStats;

typedef struct {
    TokenStream stream;
    StreamStats stats;
    int64_t length;     // of a sequence
    int64_t sequences;  // in an epoch
    DocumentRule documents;
    bool shuffle;
    uint64_t seed;
} DataLoader;

// A last short sequence is padded, except that training drops it if the stream has no masks. All
// ranks call these together.
DataLoader dataloader_for_training(TokenStream stream, const DataConfig* config, uint64_t seed);
DataLoader dataloader_for_validation(TokenStream stream, const DataConfig* config);

// Whether the tokens alone do not tell the documents and the targets.
static inline bool dataloader_has_marks(const DataLoader* loader) {
    return loader->stream.masked || loader->documents.per_file;
}

// The index in the stream at which sequence number n starts.
int64_t dataloader_sequence_start(const DataLoader* loader, int64_t n);

// Reads the length + 1 tokens of sequence number n, with their marks. STARTS_DOCUMENT is set only
// with --doc-mask, and then for every kind of file.
void dataloader_read(uint32_t* marked, const DataLoader* loader, int64_t n);

// Fills the batch with the sequences from number `first` on. From number `end` on, it is padding.
void dataloader_fill(Batch* batch, const DataLoader* loader, int64_t first, int64_t end);

// For the sequences [first, end): the targets that count in the loss, and the tokens' CRC-32.
int64_t dataloader_count_targets(const DataLoader* loader, int64_t first, int64_t end);
uint64_t dataloader_checksum(const DataLoader* loader, int64_t first, int64_t end);
