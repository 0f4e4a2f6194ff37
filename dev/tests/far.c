// Offsets past 2^31 elements. Each operation runs on a few tokens alone, and then with those tokens
// at the far end of huge tensors, and must give the same bits. The rest of the tensors is never
// written, so it needs a GPU with 40 GiB (in fp32, 60), or dev/gpusim/run --edges 64.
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

// (n, width), with the same last rows whatever n is. Ids count back from n, or are -1.
static void* tensor(Run* r, Element element, int64_t width) {
    const int i = r->count++;
    r->row_bytes[i] = width * (element == X ? (int64_t)sizeof(floatX) : 4);
    r->buffers[i] = device_alloc(r->n * r->row_bytes[i]);
    Twin t = {tail_of(r, i), host_alloc(8 * width * TAIL), width * TAIL, element};
    for (int64_t j = 0; j < t.count; j++) {
        t.want[j] = element == I32 ? (double)(r->n - 1 - j) : (double)(hash64(i, j) % 64) / 32;
    }
    if (element == I32) {
        device_fill(r->buffers[i], 0xff, r->n * r->row_bytes[i]);
        r->row_bytes[i] = 0;  // they differ with n, so they are not compared
    }
    upload(&t);
    free(t.want);
    return r->buffers[i];
}

static void activations(Run* r) {
    floatX* a = tensor(r, X, WIDTH);
    floatX* b = tensor(r, X, WIDTH);
    floatX* c = tensor(r, X, WIDTH);
    gelu_forward(a, b, r->n * WIDTH);
    gelu_backward(a, c, r->n * WIDTH);
    swiglu_forward(b, a, c, r->n * WIDTH);
    swiglu_backward(a, b, c, c, r->n * WIDTH);
    rope(c, tensor(r, F32, 128), r->n, WIDTH / 128, 128, false);
}

static void norms(Run* r) {
    floatX* x = tensor(r, X, WIDTH);
    floatX* sum = tensor(r, X, WIDTH);
    floatX* out = tensor(r, X, WIDTH);
    float* stats = tensor(r, F32, 2);
    const NormShape shape = {r->n, WIDTH, true, 1e-5F};
    float* dgain = twin(F32, WIDTH, 0).device;  // a sum over all tokens: only its bounds are tested
    residual_norm_forward(out, sum, stats, x, x, tail_of(r, 0), NULL, &shape);
    residual_norm_backward(out, dgain, NULL, x, sum, stats, tail_of(r, 0), &shape);
}

static void embeddings(Run* r) {
    floatX* x = tensor(r, X, WIDTH);
    const int32_t* ids = tensor(r, I32, 1);
    embedding_forward(x, true, tensor(r, X, WIDTH), ids, (IdRange){0, r->n}, r->n, WIDTH);
    embedding_backward(tensor(r, F32, WIDTH), x, ids, (IdRange){0, r->n}, r->n, WIDTH);
}

static void loss(Run* r) {
    floatX* logits = tensor(r, X, WIDTH);
    const int32_t* targets = tensor(r, I32, 1);
    float* stats = tensor(r, F32, 2);
    const IdRange held = {r->n - IDS, WIDTH};
    cross_entropy_forward(stats, logits, targets, held, r->n, WIDTH);
    cross_entropy_backward(logits, tensor(r, F32, 1), stats, 1, targets, held, 1, r->n, WIDTH);
}

static void rows(Run* r) {
    float* a = tensor(r, F32, WIDTH);
    float* b = tensor(r, F32, WIDTH);
    floatX* x = tensor(r, X, WIDTH);
    const AttentionShape shape = {r->n, WIDTH / 128, 1, 128, WIDTH / 128, 0};
    float* lse = tensor(r, F32, shape.heads);
    attention_merge(a, lse, b, tensor(r, F32, shape.heads), &shape);
    add_rows(a, WIDTH, b, WIDTH, WIDTH, r->n);
    copy_rows(b, 4 * WIDTH, a + 4, 4 * WIDTH, 4 * (WIDTH - 4), r->n);
    cast_to_x(x, b, r->n * WIDTH);
    attention_delta(lse, x, x, r->n * shape.heads, 128);
}

static void update(Run* r) {
    const AdamW settings = {0.1F, 0.9F, 0.95F, 1e-3F, 0.2F, 0.3F, 0.4F, 0};
    floatX* weight = tensor(r, X, WIDTH);
    float* master = tensor(r, F32, WIDTH);
    float* moments = tensor(r, F32, WIDTH);  // m and v in one, to save memory
    adamw(weight, master, moments, moments, master, twin(F32, 2, 0).device, r->n * WIDTH,
          &settings);
}

static void product(Run* r) {
    floatX* x = tensor(r, X, WIDTH);
    Twin weight = twin(X, 8 * WIDTH, 0);
    for (int64_t i = 0; i < weight.count; i++) {
        weight.want[i] = i % 513 == 0;  // so that the sums are exact, in any order
    }
    upload(&weight);
    matmul_forward(tensor(r, X, 8), x, weight.device, NULL, r->n, 8, WIDTH);
}

// Here a row is 32 tokens of one head, and the tail's 128 tokens see only each other.
static void attention(Run* r) {
    const AttentionShape shape = {r->n * WIDTH / 128, 1, 1, 128, 1, 0};
    const int64_t tail = shape.tokens - TAIL * WIDTH / 128;
    Twin first = twin(I32, shape.tokens, 0);
    Twin end = twin(I32, shape.tokens, 0);
    for (int64_t i = tail; i < shape.tokens; i++) {
        first.want[i] = (double)tail;
        end.want[i] = (double)(i + 1);
    }
    upload(&first);
    upload(&end);
    const KeyRanges ranges = {first.device, end.device};

    const int64_t tail_count = TAIL * WIDTH;
    const floatX* q = tensor(r, X, WIDTH);
    float* out = tensor(r, F32, WIDTH);
    float* lse = tensor(r, F32, WIDTH / 128);
    floatX* kv = device_alloc(2 * r->n * WIDTH * (int64_t)sizeof(floatX));
    float* dkv = device_alloc(2 * r->n * WIDTH * 4);
    for (int64_t at = tail * 128; at < 2 * r->n * WIDTH; at += r->n * WIDTH) {
        device_copy(kv + at, tail_of(r, 0), tail_count * (int64_t)sizeof(floatX));
        device_fill(dkv + at, 0, tail_count * 4);
    }
    attention_forward(out, lse, q, kv, ranges, &shape);
    attention_backward(out, dkv, q, lse, lse, q, kv, ranges, &shape);
    add_rows(tail_of(r, 1), 0, dkv + tail * 128, 0, tail_count, 1);
    add_rows(tail_of(r, 1), 0, dkv + (shape.tokens + tail) * 128, 0, tail_count, 1);
    device_free(dkv);
    device_free(kv);
}

static uint64_t hash_of_tails(void (*operations)(Run*), int64_t n) {
    Run r = {n};
    operations(&r);
    uint64_t hash = 0;
    for (int i = 0; i < r.count; i++) {
        static uint16_t host[2 * TAIL * WIDTH];
        const int64_t bytes = TAIL * r.row_bytes[i];
        device_download(host, tail_of(&r, i), bytes);
        EXPECT(bytes == 0 || (host[bytes / 2 - 1] & 0x7f80) != 0x7f80, "tensor %d is not finite",
               i);
        hash = hash_bytes(hash, host, bytes);
        device_free(r.buffers[i]);
    }
    release_twins();
    return hash;
}

int main(void) {
    void (*const groups[])(Run*) = {activations, norms,  embeddings, loss,
                                    rows,        update, product,    attention};
    job_start();
    backend_start(&(BackendOptions){0});
    for (int i = 0; i < COUNT(groups); i++) {
        EXPECT(hash_of_tails(groups[i], TAIL) == hash_of_tails(groups[i], FAR),
               "group %d differs at the far end", i);
    }
    backend_finish();
    return expect_status();
}
