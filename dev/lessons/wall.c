// The sequence-length wall: memory and time of one head's forward pass, without a mask, on one CPU
// or GPU. `wall naive` and `wall flash` double the length until the next would be too slow or too
// large, and print a line of "tokens bytes seconds checksum" for each.
#include <math.h>
#include <stdio.h>

#include "llmc/arena.h"
#include "llmc/backend.h"
#include "llmc/system/job.h"

enum { D = 64 };  // the head size

typedef struct {
    int64_t s;
    bool naive;
    floatX *q, *k, *v, *out;  // (s, D). Naive attention wants V transposed, and Q over sqrt(D)
    floatX* scores;           // (s, s), for naive attention: the wall
    float *flash_out, *stats, *lse;
    int32_t *zeros, *lengths;  // (s)
} Head;

static void place(Head* h, Arena* arena) {
    h->q = TAKE(arena, floatX, h->s * D);
    h->k = TAKE(arena, floatX, h->s * D);
    h->v = TAKE(arena, floatX, h->s * D);  // right behind K, as attention_forward takes them
    h->out = TAKE(arena, floatX, h->s * D);
    h->scores = TAKE(arena, floatX, h->naive ? h->s * h->s : 0);
    h->flash_out = TAKE(arena, float, h->naive ? 0 : h->s* D);
    h->stats = TAKE(arena, float, h->s * 2);
    h->lse = TAKE(arena, float, h->s);
    h->zeros = TAKE(arena, int32_t, h->s);
    h->lengths = TAKE(arena, int32_t, h->s);
}

// softmax(Q K^T) V, a whole matrix at a time. Cross entropy's gradient is the softmax, where no
// column is the target.
static void naive_attention(const Head* h) {
    const IdRange columns = {0, h->s};
    matmul_forward(h->scores, h->q, h->k, NULL, h->s, h->s, D);
    cross_entropy_forward(h->stats, h->scores, h->lengths, columns, h->s, h->s);
    cross_entropy_backward(h->scores, h->lse, h->stats, 1, h->lengths, columns, 1, h->s, h->s);
    matmul_forward(h->out, h->scores, h->v, NULL, h->s, D, h->s);
}

// The same, a tile at a time. Every query sees the keys [0, s).
static void flash_attention(const Head* h) {
    const AttentionShape shape = {h->s, 1, 1, D, 1, 0};
    attention_forward(h->flash_out, h->lse, h->q, h->k, (KeyRanges){h->zeros, h->lengths}, &shape);
    cast_to_x(h->out, h->flash_out, h->s * D);
}

static void fill(floatX* x, int64_t s, int seed, float scale, bool transposed) {
    floatX* host = host_alloc(s * D * (int64_t)sizeof(floatX));
    for (int64_t i = 0; i < s * D; i++) {
        const float value = scale * ((float)(hash64(seed, i) >> 40) * 0x1p-22F - 2);
        host[transposed ? i % D * s + i / D : i] = float_to_x(value);
    }
    device_upload(x, host, s * D * (int64_t)sizeof(floatX));
    free(host);
}

static void fill_inputs(const Head* h) {
    fill(h->q, h->s, 1, h->naive ? 1 / sqrtf(D) : 1, false);
    fill(h->k, h->s, 2, 1, false);
    fill(h->v, h->s, 3, 1, h->naive);
    int32_t* lengths = host_alloc(4 * h->s);
    for (int64_t i = 0; i < h->s; i++) {
        lengths[i] = (int32_t)h->s;
    }
    device_upload(h->lengths, lengths, 4 * h->s);
    device_fill(h->zeros, 0, 4 * h->s);
    free(lengths);
}

// Returns the faster of two runs, and a sum over the output by which to compare the two kinds.
static double measure(const Head* h, double* checksum) {
    floatX rows[16 * D];
    double best = INFINITY;
    for (int run = 0; run < 2; run++) {
        const double start = now_seconds();
        (h->naive ? naive_attention : flash_attention)(h);
        device_download(rows, h->out, sizeof rows);
        best = fmin(best, now_seconds() - start);
    }
    *checksum = 0;
    for (int i = 0; i < COUNT(rows); i++) {
        *checksum += fabsf(x_to_float(rows[i])) * (float)(1 + i % 7);
    }
    return best;
}

int main(int argc, char** argv) {
    job_start();
    if (argc < 2 || (strcmp(argv[1], "naive") != 0 && strcmp(argv[1], "flash") != 0)) {
        fail("usage: wall naive|flash [SECONDS], the longest that a pass may be expected to take");
    }
    const double patience = argc > 2 ? strtod(argv[2], NULL) : 4;
    backend_start(&(BackendOptions){0});
    say("%s", backend_describe());
    const int64_t before = device_bytes_peak();
    for (Head h = {512, strcmp(argv[1], "naive") == 0};; h.s *= 2) {
        Arena arena = {NULL, 0};
        place(&h, &arena);
        if (arena.used > device_bytes_available() / 4) {
            break;
        }
        arena = (Arena){device_alloc(arena.used), 0};
        place(&h, &arena);
        fill_inputs(&h);
        double checksum;
        const double seconds = measure(&h, &checksum);
        say("%" PRId64 " %" PRId64 " %g %g", h.s, device_bytes_peak() - before, seconds, checksum);
        device_free(arena.base);
        if (4 * seconds > patience) {
            break;
        }
    }
    backend_finish();
    job_finish(0);
    return 0;
}
