// Rows of tokens with their targets. Row number n of a run depends only on n and the seed, never
// on the rank or on what was read before: any layout sees the same data, and resuming is free.
#pragma once

#include "llmc/io/tokens.h"
#include "llmc/options.h"

#define NO_TARGET (-1)  // of padding

typedef struct {
    TokenStream stream;
    Survey survey;
    int64_t length;  // of a row
    int64_t rows;    // in an epoch
    bool shuffle;
    uint64_t seed;
} DataLoader;

// Training drops a last short row, and validation pads it.
DataLoader dataloader_for_training(TokenStream stream, const Options* o);
DataLoader dataloader_for_validation(TokenStream stream, const Options* o);

// Where in the stream row number n starts.
int64_t dataloader_row_start(const DataLoader* loader, int64_t n);

// Fills (rows, pitch) with the rows from number `first`, and with padding from number `end` on.
void dataloader_fill(const DataLoader* loader, int32_t* inputs, int32_t* targets, int64_t rows,
                     int64_t pitch, int64_t first, int64_t end);

uint64_t dataloader_hash(const DataLoader* loader, int64_t first, int64_t end);
