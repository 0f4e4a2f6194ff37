// The layout and the routes of balanced.c, for the programs that test and draw them.
#pragma once

#include "llmc/cp.h"

// The tokens [first, end) are on one rank.
typedef struct {
    int64_t first, end;
    int owner;
} Shard;

typedef struct {
    Shard* list;  // in ascending order; the caller frees it
    int64_t count;
} Shards;

Shards balanced_assign_tokens(const Layout* layout, Mask mask);

// Rows of a rank's buffer of KV. It sends its own keys to the peer, and receives fetched ones.
typedef struct {
    int peer;
    int64_t row, count;
} Route;

// What one rank attends to, and what it exchanges with the other ranks.
typedef struct {
    Tokens own, fetched;
    int32_t* tokens;  // of each row of the buffer
    int64_t fetched_row, own_row;
    Route* routes;
    int route_count;
} Exchange;

// Both of its lists are allocated as needed. The caller frees them.
void balanced_find_keys(Exchange* exchange, const Layout* layout, Shards shards, Mask mask, int me);

// The bytes that this rank sends, over those that it would send in a ring.
double balanced_share_sent(const Exchange* exchange, int ranks, Passes passes);
