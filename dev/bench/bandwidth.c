// Measures how fast all threads together can read memory that is far larger than the caches.
#include "llmc/comm.h"
#include "llmc/cpu/simd.h"

enum { BYTES = 1 << 30, CHUNK = 1 << 20, AHEAD = 8 << 10 };

static float read_chunk(const char* chunk) {
    vec sum = splat(0);
    for (int at = 0; at < CHUNK; at += 64) {
        __builtin_prefetch(chunk + at + AHEAD, 0, 2);
        sum += load(chunk + at);  // a part of each cache line, which moves all of it
    }
    return vec_sum(sum);
}

int main(void) {
    job_set_threads(0);
    char* memory = device_alloc(BYTES);
    device_fill(memory, 0, BYTES);
    double best = INFINITY;
    float total = 0;
    for (double begin = now_seconds(), start; (start = now_seconds()) < begin + 1;) {
#pragma omp parallel for reduction(+ : total)
        for (int at = 0; at < BYTES; at += CHUNK) {
            total += read_chunk(memory + at);
        }
        best = fmin(best, now_seconds() - start);
    }
    say("%.1f GB/s", BYTES / best / 1e9);
    device_free(memory);
    return total != 0;
}
