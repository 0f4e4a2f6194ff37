#include "dataloader.h"

#include "llmc/io/crc32.h"
#include "llmc/system/job.h"

static DataLoader make_loader(TokenStream stream, const Options* o, const char* flag) {
    DataLoader loader = {stream, tokens_survey(&stream, (int32_t)o->eot), .length = o->seq_len};
    uint64_t first_hash = loader.survey.hash;
    job_broadcast(&first_hash, sizeof first_hash);
    if (loader.survey.hash != first_hash) {
        fail("%s gives other data (%" PRId64 " tokens, from %s on) than on rank 0; every machine "
             "needs the same files",
             flag, stream.count, stream.files[0].path);
    }
    if (stream.count < 2) {
        fail("%s (%s) has %" PRId64 " token, and a target takes two; give more data", flag,
             stream.files[0].path, stream.count);
    }
    return loader;
}

DataLoader dataloader_for_training(TokenStream stream, const Options* o) {
    DataLoader loader = make_loader(stream, o, "-i");
    loader.rows = (stream.count - 1) / o->seq_len;
    loader.shuffle = o->shuffle;
    loader.seed = o->seed;
    if (loader.rows == 0) {
        fail("-i (%s%s) has %" PRId64 " tokens, but one row of -t %" PRId64 " takes %" PRId64
             " with its last target; give more data, or use -t %" PRId64,
             stream.files[0].path, stream.file_count > 1 ? ", ..." : "", stream.count, o->seq_len,
             o->seq_len + 1, stream.count - 1);
    }
    return loader;
}

DataLoader dataloader_for_validation(TokenStream stream, const Options* o) {
    DataLoader loader = make_loader(stream, o, "-j");
    loader.rows = ceil_div(stream.count - 1, o->seq_len);
    return loader;
}

// Element i of a random permutation of [0, n), with no table. A Feistel network permutes the
// numbers of 2 x half bits, and is applied again until the result falls below n.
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
            uint64_t mixed = left ^ (hash64(hash64(key, round), right) & mask);
            left = right;
            right = mixed;
        }
        i = (int64_t)(left << half | right);
    } while (i >= n);
    return i;
}

int64_t dataloader_row_start(const DataLoader* loader, int64_t n) {
    int64_t row = n % loader->rows;
    if (loader->shuffle) {
        row = permute(hash64(loader->seed, n / loader->rows), row, loader->rows);
    }
    return row * loader->length;
}

void dataloader_fill(const DataLoader* loader, int32_t* inputs, int32_t* targets, int64_t rows,
                     int64_t pitch, int64_t first, int64_t end) {
    for (int64_t r = 0; r < rows; r++, inputs += pitch, targets += pitch) {
        int64_t count = 0;
        if (first + r < end) {
            int64_t start = dataloader_row_start(loader, first + r);
            count = min64(loader->length, loader->stream.count - 1 - start);
            tokens_read(&loader->stream, inputs, start, count);
            tokens_read(&loader->stream, targets, start + 1, count);
        }
        for (int64_t i = count; i < pitch; i++) {
            inputs[i] = 0;
            targets[i] = NO_TARGET;
        }
    }
}

uint64_t dataloader_hash(const DataLoader* loader, int64_t first, int64_t end) {
    int64_t bytes = (loader->length + 1) * (int64_t)sizeof(int32_t);
    int32_t* row = host_alloc(bytes);
    uint32_t hash = 0;
    for (int64_t n = first; n < end; n++) {
        tokens_read(&loader->stream, row, dataloader_row_start(loader, n), loader->length + 1);
        hash = crc32_add(hash, row, bytes);
    }
    free(row);
    return hash;
}
