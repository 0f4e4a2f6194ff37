// The sequence-length wall: the memory and time of one head's forward pass, without a mask, on one
// CPU or GPU. `wall naive` and `wall flash` print a line of "tokens bytes seconds checksum" for
// each length. They double the length until the next one would be too slow or too large.
#include "llmc/comm.h"

enum { D = 64 };  // the head size

typedef struct {
    int64_t T;  // the sequence length
    bool naive;
    floatX* qkv;     // (T, 3 D). In naive attention, it is the matrices Q / sqrt(D), K and V^T
    floatX* out;     // (T, D)
    floatX* scores;  // (T, T), only in naive attention. This is the wall
    LogitStats* stats;
    float* lse;
    int32_t *zeros, *lengths;  // (T)
} Head;

static void allocate(Head* h, Arena* arena) {
    h->qkv = ALLOC(arena, PERSISTENT, floatX, 3 * h->T * D);
    h->out = ALLOC(arena, PERSISTENT, floatX, h->T * D);
    h->scores = ALLOC(arena, PERSISTENT, floatX, h->naive ? h->T * h->T : 0);
    h->stats = ALLOC(arena, PERSISTENT, LogitStats, h->T);
    h->lse = ALLOC(arena, PERSISTENT, float, h->T);
    h->zeros = ALLOC(arena, PERSISTENT, int32_t, h->T);
    h->lengths = ALLOC(arena, PERSISTENT, int32_t, h->T);
}

// softmax(Q K^T) V, on whole matrices. The back end has no softmax operation, but the gradient of
// cross entropy is the softmax when the target (here T) is not one of the columns.
static void naive_attention(const Head* h) {
    const Range columns = {0, h->T};
    const floatX* k = h->qkv + h->T * D;
    const floatX* v = k + h->T * D;
    matmul_forward(h->scores, h->qkv, k, NULL, h->T, h->T, D);
    logit_stats(h->stats, h->scores, h->lengths, columns, h->T, h->T);
    cross_entropy_backward(h->scores, h->stats, 1, h->lengths, columns, 1, h->T, h->T);
    matmul_forward(h->out, h->scores, v, NULL, h->T, D, h->T);
}

// FlashAttention computes the same result one tile at a time. Every query sees the keys [0, T).
static void flash_attention(const Head* h) {
    const AttentionShape shape = {h->T, 1, 1, D, 1, 0};
    const KeyBlock block = {h->qkv + D, 3 * D, h->T, {h->zeros, h->lengths}, true, true};
    attention_forward(h->out, NULL, h->lse, h->qkv, &block, &shape);
}

static void fill_inputs(const Head* h) {
    const int64_t count = h->T * D;
    floatX* qkv = HOST_ALLOC(floatX, 3 * count);
    for (int64_t i = 0; i < count; i++) {
        for (int part = 0; part < 3; part++) {  // Q, K and V
            const float value = (float)(hash64(1 + part, i) >> 40) * 0x1p-22F - 2;
            if (h->naive) {
                const int64_t at = part == 2 ? i % D * h->T + i / D : i;
                qkv[part * count + at] = float_to_x(part == 0 ? value / sqrtf(D) : value);
            } else {
                qkv[(i / D * 3 + part) * D + i % D] = float_to_x(value);
            }
        }
    }
    device_upload(h->qkv, qkv, 3 * count * (int64_t)sizeof(floatX));
    free(qkv);

    int32_t* lengths = host_alloc(4 * h->T);
    for (int64_t i = 0; i < h->T; i++) {
        lengths[i] = (int32_t)h->T;
    }
    device_upload(h->lengths, lengths, 4 * h->T);
    device_fill(h->zeros, 0, 4 * h->T);
    free(lengths);
}

// Returns the time of the faster of two runs. The checksum shows that both methods agree.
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
        fail("usage: wall naive|flash [SECONDS], where SECONDS is the time limit for one pass");
    }
    const double max_seconds = argc > 2 ? strtod(argv[2], NULL) : 4;
    job_set_threads(0);
    say("%s", device_start());
    matmul_start();
    attention_start(&(AttentionOptions){0});
    for (Head h = {512, strcmp(argv[1], "naive") == 0};; h.T *= 2) {
        Arena arena = {0};  // the first call only counts the bytes
        allocate(&h, &arena);
        const int64_t bytes = arena_used(&arena, PERSISTENT);
        if (bytes > device_bytes_available() / 4) {
            break;
        }
        arena = (Arena){.persistent = device_alloc(bytes)};
        allocate(&h, &arena);
        fill_inputs(&h);
        double checksum;
        const double seconds = measure(&h, &checksum);
        say("%ld %ld %g %g", h.T, bytes, seconds, checksum);
        device_free(arena.persistent);
        if (4 * seconds > max_seconds) {
            break;
        }
    }
    attention_finish();
    matmul_finish();
    device_finish();
    return job_finish(0);
}
