// How evenly a layout shares attention's work, counted in tiles over one made-up row.
#pragma once

#include "llmc/cp.h"

// Tiles for one head.
typedef struct {
    double ideal;    // of a member, if all tiles were full and evenly shared
    double busiest;  // of the member that has most
    double in_step;  // the sum over the ring's steps of the slowest member's: what a ring waits for
} Balance;

typedef struct Counted Counted;
typedef struct {
    int32_t* earliest;
    double pairs;
    Counted* counted;  // many plans share a layout
} Row;

// With room for `padding`. Documents, unless that is 0, have from 1 to twice `document` tokens.
Row balance_row(int64_t length, int64_t padding, int64_t window, int64_t document);
void balance_free(Row* row);

// In a ring of more than 16, the count is over 16 members, evenly spread.
Balance balance_count(Row* row, Layout layout);
