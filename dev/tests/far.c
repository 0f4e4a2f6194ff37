// Checks offsets past 2^31 elements. Each operation runs on a few tokens alone, and then with those
// tokens at the far end (the tail) of huge tensors. Both runs must give the same bits. The test
// does not fill the rest of the tensors, but it needs a GPU with 45 GiB (75 GiB in fp32), or
// dev/gpusim/run --edges 64.
#include "tensors.h"

enum { WIDTH = 4096, TAIL = 4, BUFFERS = 7, IDS = 4 };
#define FAR ((1LL << 31) / WIDTH + TAIL)  // tokens

typedef struct {
    int64_t n;  // tokens
    void* buffers[BUFFERS];
    int64_t row_bytes[BUFFERS];
    int count;
} Run;

static void* tail_of(const Run* r, int i) {
    return (char*)r->buffers[i] + (r->n - TAIL) * r->row_bytes[i];
}

// Allocates an (n, width) tensor whose tail is the same for every n. A tensor of ids is different:
// its tail counts down from n - 1, and the other ids are -1.
static void* add_tensor(Run* r, ElementType type, int64_t width) {
    const int i = r->count++;
    r->row_bytes[i] = width * (type == X ? (int64_t)sizeof(floatX) : 4);
    r->buffers[i] = device_alloc(r->n * r->row_bytes[i]);
    Tensor t = {tail_of(r, i), host_alloc(8 * width * TAIL), width * TAIL, type};
    for (int64_t j = 0; j < t.count; j++) {
        t.ref[j] = type == I32 ? (double)(r->n - 1 - j) : (double)(hash64(i, j) % 64) / 32;
    }
    if (type == I32) {
        device_fill(r->buffers[i], 0xff, r->n * r->row_bytes[i]);
        r->row_bytes[i] = 0;  // ids depend on n, so they are not compared
    }
    upload(&t);
    free(t.ref);
    return r->buffers[i];
}

static void activations(Run* r) {
    floatX* a = add_tensor(r, X, WIDTH);
    floatX* b = add_tensor(r, X, WIDTH);
    floatX* c = add_tensor(r, X, WIDTH);
    gelu_forward(a, b, r->n * WIDTH);
    gelu_backward(a, c, r->n * WIDTH);
    floatX* gate_up = add_tensor(r, X, 2 * WIDTH);
    swiglu_forward(b, gate_up, r->n, WIDTH);
    swiglu_backward(gate_up, a, r->n, WIDTH);
    const AttentionShape shape = {r->n, WIDTH / 256, WIDTH / 512, 128, 2, 0};
    rope(c, add_tensor(r, F32, 128), &shape, false);
}

static void norms(Run* r) {
    floatX* x = add_tensor(r, X, WIDTH);
    floatX* sum = add_tensor(r, X, WIDTH);
    floatX* out = add_tensor(r, X, WIDTH);
    float* stats = add_tensor(r, F32, 2);
    const NormShape shape = {r->n, WIDTH, true, 1e-5F};
    // dgain is a sum over all tokens, so only its guard bytes are checked.
    float* dgain = random_tensor(F32, WIDTH, 0).device;
    residual_norm_forward(out, sum, stats, x, x, tail_of(r, 0), NULL, &shape);
    residual_norm_backward(out, dgain, NULL, x, sum, stats, tail_of(r, 0), &shape);
}

static void embeddings(Run* r) {
    floatX* x = add_tensor(r, X, WIDTH);
    const int32_t* ids = add_tensor(r, I32, 1);
    embedding_forward(x, true, add_tensor(r, X, WIDTH), ids, (Range){0, r->n}, r->n, WIDTH);
    embedding_backward(add_tensor(r, F32, WIDTH), x, ids, (Range){0, r->n}, r->n, WIDTH);
}

static void loss(Run* r) {
    floatX* logits = add_tensor(r, X, WIDTH);
    const int32_t* targets = add_tensor(r, I32, 1);
    LogitStats* stats = add_tensor(r, F32, 4);
    const Range owned = {r->n - IDS, WIDTH};
    logit_stats(stats, logits, targets, owned, r->n, WIDTH);
    float* losses = add_tensor(r, F32, 1);
    cross_entropy_forward(losses, add_tensor(r, F32, 1), stats, 1, targets, r->n);
    cross_entropy_backward(logits, stats, 1, targets, owned, 1, r->n, WIDTH);
}

static void rows(Run* r) {
    float* a = add_tensor(r, F32, WIDTH);
    float* b = add_tensor(r, F32, WIDTH);
    floatX* x = add_tensor(r, X, WIDTH);
    add_rows(float_rows(a, WIDTH), float_rows(b, WIDTH), r->n, WIDTH);
    copy_rows(float_rows(b, WIDTH), float_rows(a + 4, WIDTH), r->n, WIDTH - 4);
    add_rows(float_rows(b, WIDTH), x_rows(x, WIDTH), r->n, WIDTH);
    copy_rows(x_rows(x, WIDTH), float_rows(b, WIDTH), r->n, WIDTH);
    attention_delta(add_tensor(r, F32, WIDTH / 128), x, x, r->n * WIDTH / 128, 128);
}

static void optimizer(Run* r) {
    const AdamW settings = {0.1F, 0.9F, 0.95F, 1e-3F, 0.2F, 0.3F, 0.4F, 0};
    floatX* weight = add_tensor(r, X, WIDTH);
    float* master = add_tensor(r, F32, WIDTH);
    float* moments = add_tensor(r, F32, WIDTH);  // m and v share it, to save memory
    adamw(weight, master, moments, moments, master, random_tensor(F32, 2, 0).device, r->n * WIDTH,
          &settings);
}

static void matmul(Run* r) {
    floatX* x = add_tensor(r, X, WIDTH);
    Tensor weight = random_tensor(X, 8 * WIDTH, 0);
    for (int64_t i = 0; i < weight.count; i++) {
        weight.ref[i] = i % 513 == 0;  // so that the sums are exact, in any order
    }
    upload(&weight);
    matmul_forward(add_tensor(r, X, 8), x, weight.device, NULL, r->n, 8, WIDTH);
}

// Here a row is 32 queries of one head, and only the tail's 128 queries see the keys. Those are
// few, because the backward pass starts with the first key and writes them all. Their pitch is huge
// instead. dK and dV are written by the same code as the output and dQ.
static void attention(Run* r) {
    enum { KEYS = 128 };
    const int64_t tokens = r->n * WIDTH / 128;
    const AttentionShape shape = {tokens, 1, 1, 128, 1, 0};
    const int64_t tail = tokens - KEYS;
    Tensor first = random_tensor(I32, tokens, 0);
    Tensor end = random_tensor(I32, tokens, 0);
    for (int64_t i = tail; i < tokens; i++) {
        end.ref[i] = (double)(i - tail + 1);
    }
    upload(&first);
    upload(&end);
    const KeyRanges ranges = {first.device, end.device, .queries = {tail, KEYS}, .keys = {0, KEYS}};

    const floatX* qkv = add_tensor(r, X, 3 * WIDTH);
    const int64_t pitch = r->n == TAIL ? 256 : 17 << 20;
    floatX* kv = device_alloc(KEYS * pitch * (int64_t)sizeof(floatX));
    floatX* tail_kv = (floatX*)tail_of(r, 0) + 128;
    copy_rows(x_rows(kv, pitch), x_rows(tail_kv, 384), KEYS, 256);

    floatX* dqkv = add_tensor(r, X, 3 * WIDTH);
    floatX* out = add_tensor(r, X, WIDTH);
    float* lse = add_tensor(r, F32, WIDTH / 128);
    float* partial = device_alloc(r->n * WIDTH * 4);
    float* dkv = random_tensor(F32, KEYS * 256, 0).device;
    for (int b = 0; b < 2; b++) {  // the same block twice, which also uses the partial results
        const KeyBlock block = {kv, pitch, KEYS, ranges, b == 0, b == 1};
        attention_forward(out, partial, lse, qkv, &block, &shape);
    }
    for (int b = 0; b < 2; b++) {
        const KeyBlock block = {kv, pitch, KEYS, ranges, b == 0, b == 1};
        attention_backward(dqkv, partial, dkv, out, lse, lse, qkv, &block, &shape);
    }
    device_free(partial);
    device_free(kv);
}

static uint64_t hash_of_tails(void (*operations)(Run*), int64_t n) {
    Run r = {n};
    operations(&r);
    uint64_t hash = 0;
    for (int i = 0; i < r.count; i++) {
        static uint16_t host[6 * TAIL * WIDTH];
        const int64_t bytes = TAIL * r.row_bytes[i];
        device_download(host, tail_of(&r, i), bytes);
        EXPECT(bytes == 0 || (host[bytes / 2 - 1] & 0x7f80) != 0x7f80, "tensor %d is not finite",
               i);
        hash = hash_bytes(hash, host, bytes);
        device_free(r.buffers[i]);
    }
    free_tensors();
    return hash;
}

int main(int argc, char** argv) {
    (void)argc;
    const AttentionOptions options = attention_options(argv);
    void (*const groups[])(Run*) = {activations, norms,     embeddings, loss,
                                    rows,        optimizer, matmul,     attention};
    job_start();
    job_set_threads(0);
    say("%s", backend_start(&options));
    for (int i = 0; i < COUNT(groups); i++) {
        EXPECT(hash_of_tails(groups[i], TAIL) == hash_of_tails(groups[i], FAR),
               "group %d differs at the far end", i);
    }
    backend_finish();
    return expect_status();
}
