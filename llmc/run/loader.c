// Cuts a stream of tokens into sequences, puts them in order, and fills batches with them.
#include <zlib.h>

#include "data.h"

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

void batch_set_sequence(Batch* batch, int64_t sequence, const uint32_t* marked, int64_t count) {
    while (count > 0 && marked[count] & NOT_PREDICTED) {
        count--;
    }
    const int64_t first = sequence * batch->length;
    int64_t start = first;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t next = marked[i + 1];
        if (marked[i] & STARTS_DOCUMENT) {
            start = first + i;
        }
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
        tokens_read_marked(marked, stream, first, count + 1, rule);
        for (int64_t i = 0; i < count; i++) {
            // Packed shards are padded with documents of one token. A document at the start of a
            // sequence does not divide it. Neither kind is counted.
            const bool is_padding = marked[i + 1] & STARTS_DOCUMENT && marked[i] & NOT_PREDICTED;
            const bool is_aligned = stream->masked && first + i > 0 && (first + i) % length == 0;
            if (marked[i] & STARTS_DOCUMENT && !is_padding && !is_aligned) {
                stats.eots++;
            }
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
        if (f->masked && !packed) {
            unpacked = f;
        }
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
    uint64_t first_ranks_hash = loader.stats.hash;
    job_broadcast(&first_ranks_hash, sizeof first_ranks_hash);
    if (loader.stats.hash != first_ranks_hash) {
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
    tokens_read_marked(marked, &loader->stream, start, loader->length + 1, loader->documents);
}

void dataloader_fill(Batch* batch, const DataLoader* loader, int64_t first, int64_t end) {
    uint32_t* marked = HOST_ALLOC(uint32_t, loader->length + 1);
    for (int64_t i = 0; i < batch->sequences; i++) {
        if (first + i < end) {
            dataloader_read(marked, loader, first + i);
            batch_set_sequence(batch, i, marked, loader->length);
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
