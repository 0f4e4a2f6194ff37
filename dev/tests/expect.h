// For the tests in C: counts checks, prints those that fail, and gives the exit status.
#pragma once

#include <math.h>
#include <stdio.h>

#include "llmc/system/job.h"

static int expectations, disappointments;

#define EXPECT(condition, ...)                            \
    do {                                                  \
        expectations++;                                   \
        if (!(condition)) {                               \
            disappointments++;                            \
            printf("%s:%d: FAILED ", __FILE__, __LINE__); \
            printf(__VA_ARGS__);                          \
            putchar('\n');                                \
        }                                                 \
    } while (0)

static inline int expect_status(void) {
    say("%d of %d checks hold", expectations - disappointments, expectations);
    job_finish(0);
    return disappointments > 0 || expectations == 0;
}

// In [-1, 1), the same on every run.
static inline double draw(void) {
    static uint64_t draws;
    return (double)(hash64(1, draws++) >> 11) * 0x1p-52 - 1;
}

static inline int64_t draw_below(int64_t n) {
    return (int64_t)((draw() + 1) / 2 * (double)n);
}
