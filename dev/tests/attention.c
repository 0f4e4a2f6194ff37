// Checks attention and its backward pass against float64, over one to three blocks of keys, at
// sizes around the edges of the tiles. It prints a hash of the results. Beside those of
// attention_options, it takes:
//
//   short      leave out the longest shapes
//   pipelines  check only two shapes for each head size, which reuse every buffer and have pieces
#include "llmc/cp.h"
#include "tensors.h"

// CAUSAL and WINDOW align the last query with the last key, as FlashAttention does. STRICT aligns
// the first query with the first key, and hides the diagonal. RAGGED has random, growing ranges.
typedef enum { CAUSAL, STRICT, WINDOW, RAGGED, FULL, EMPTY, MASKS } MaskKind;

typedef struct {
    int64_t keys;
    AttentionShape shape;
} Size;

enum { MAX_BLOCKS = 3 };

// Each block has the same keys, but only its own part of every query's range: block b has the part
// from bounds[b] to bounds[b + 1]. A block may be empty.
typedef struct {
    AttentionShape shape;
    int64_t keys;
    int blocks;
    Tensor qkv, out, lse, bounds[MAX_BLOCKS + 1];
} Case;

static Case make_case(Size size, MaskKind mask, int blocks) {
    const AttentionShape* s = &size.shape;
    const int64_t n = s->queries;
    Case c = {*s,
              size.keys,
              blocks,
              random_tensor(X, max64(n, size.keys) * qkv_width(s), 2),
              random_tensor(X, n * q_width(s), NAN),
              random_tensor(F32, n * s->heads, NAN)};
    int64_t splits[MAX_BLOCKS + 1] = {0};
    for (int b = 0; b <= blocks; b++) {
        c.bounds[b] = random_tensor(I32, n, 0);
        splits[b] = b == 0        ? 0
                    : b == blocks ? c.keys
                                  : splits[b - 1] + random_below(c.keys / 2 + 1);
    }
    int64_t first = 0;
    int64_t end = 0;
    for (int64_t i = 0; i < n; i++) {
        end = mask == RAGGED   ? end + random_below(2 * ceil_div(c.keys, n) + 1)
              : mask == FULL   ? c.keys
              : mask == EMPTY  ? 0
              : mask == STRICT ? i
                               : i + 1 + c.keys - n;
        end = clamp64(end, 0, c.keys);
        first = mask == WINDOW ? max64(0, end - 150) : first;
        first = mask == RAGGED && random_below(60) == 0 ? end : first;
        for (int b = 0; b <= blocks; b++) {
            c.bounds[b].ref[i] = (double)clamp64(splits[b], first, end);
        }
    }
    for (int b = 0; b <= blocks; b++) {
        upload(&c.bounds[b]);
    }
    return c;
}

static KeyBlock block_of(const Case* c, int b) {
    const int64_t n = c->shape.queries;
    int32_t* on_host = HOST_ALLOC(int32_t, 2 * n);
    for (int64_t i = 0; i < n; i++) {
        on_host[i] = (int32_t)c->bounds[b].ref[i];
        on_host[n + i] = (int32_t)c->bounds[b + 1].ref[i];
    }
    KeyRanges ranges = key_ranges_of(on_host, on_host + n, n);
    ranges.first = c->bounds[b].device;
    ranges.end = c->bounds[b + 1].device;
    free(on_host);
    const floatX* kv = (floatX*)c->qkv.device + q_width(&c->shape);
    return (KeyBlock){kv, qkv_width(&c->shape), c->keys, ranges, b == 0, b == c->blocks - 1};
}

static double dot(const double* a, const double* b, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

// A row is one head of one query. These return the offsets in qkv of its query and of its key j.
static int64_t query_offset(const AttentionShape* s, int64_t row) {
    return row / s->heads * qkv_width(s) + row % s->heads * s->head_size;
}

static int64_t key_offset(const AttentionShape* s, int64_t row, int64_t j) {
    const int64_t kv_head = (s->first_head + row % s->heads) / s->group;
    return j * qkv_width(s) + q_width(s) + kv_head * s->head_size;
}

static double score(const Case* c, int64_t row, int64_t j) {
    const AttentionShape* s = &c->shape;
    return dot(c->qkv.ref + query_offset(s, row), c->qkv.ref + key_offset(s, row, j),
               s->head_size) /
           sqrt(s->head_size);
}

static int64_t bound_of(const Case* c, int b, int64_t row) {
    return (int64_t)c->bounds[b].ref[row / c->shape.heads];
}

static void reference_forward(const Case* c) {
    const AttentionShape* s = &c->shape;
    memset(c->out.ref, 0, 8 * c->out.count);
    for (int64_t row = 0; row < c->lse.count; row++) {
        double lse = -INFINITY;
        for (int64_t j = bound_of(c, 0, row); j < bound_of(c, c->blocks, row); j++) {
            const double x = score(c, row, j);
            lse = fmax(lse, x) + log1p(exp(-fabs(lse - x)));
        }
        c->lse.ref[row] = lse;
        for (int64_t j = bound_of(c, 0, row); j < bound_of(c, c->blocks, row); j++) {
            const double* v = c->qkv.ref + key_offset(s, row, j) + kv_width(s) / 2;
            const double p = exp(score(c, row, j) - lse);
            for (int d = 0; d < s->head_size; d++) {
                c->out.ref[row * s->head_size + d] += p * v[d];
            }
        }
    }
}

static void check_forward(const Case* c, double tolerance) {
    float* partial_out = c->blocks > 1 ? random_tensor(F32, c->out.count, NAN).device : NULL;
    reference_forward(c);
    for (int b = 0; b < c->blocks; b++) {
        const KeyBlock block = block_of(c, b);
        attention_forward(c->out.device, partial_out, c->lse.device, c->qkv.device, &block,
                          &c->shape);
    }
    expect_close("out", c->out, tolerance);
    expect_close("lse", c->lse, F32_TOLERANCE);
}

// Adds a block's part of dQ, dK and dV to dqkv.
static void reference_backward(double* dqkv, const double* dout, const double* delta, const Case* c,
                               int b) {
    const AttentionShape* s = &c->shape;
    const int hs = s->head_size;
    for (int64_t row = 0; row < c->lse.count; row++) {
        for (int64_t j = bound_of(c, b, row); j < bound_of(c, b + 1, row); j++) {
            const int64_t q = query_offset(s, row);
            const int64_t k = key_offset(s, row, j);
            const int64_t v = k + kv_width(s) / 2;
            const double p = exp(score(c, row, j) - c->lse.ref[row]);
            const double dp = dot(dout + row * hs, c->qkv.ref + v, hs);
            const double ds = p * (dp - delta[row]) / sqrt(hs);
            for (int d = 0; d < hs; d++) {
                dqkv[q + d] += ds * c->qkv.ref[k + d];
                dqkv[k + d] += ds * c->qkv.ref[q + d];
                dqkv[v + d] += p * dout[row * hs + d];
            }
        }
    }
}

static void check_backward(const Case* c) {
    const AttentionShape* s = &c->shape;
    const int64_t Q = q_width(s);
    const int64_t KV = kv_width(s);
    const double tolerance = fmax(X_TOLERANCE, 2e-6);
    Tensor dout = random_tensor(X, c->out.count, 1);
    Tensor delta = random_tensor(F32, c->lse.count, 1);  // it is an input, so it can be random
    Tensor partial_dq = random_tensor(F32, c->out.count, NAN);
    Tensor dqkv = random_tensor(X, c->qkv.count, 0);
    for (int64_t i = 0; i < dqkv.count; i++) {  // NaN where it must be written, and else 0
        const int64_t rows = i % (Q + KV) < Q ? s->queries : c->blocks == 1 ? c->keys : 0;
        dqkv.ref[i] = i / (Q + KV) < rows ? NAN : 0;
    }
    upload(&dqkv);
    memset(dqkv.ref, 0, 8 * dqkv.count);

    for (int b = 0; b < c->blocks; b++) {
        const KeyBlock block = block_of(c, b);
        Tensor dkv = random_tensor(F32, c->keys * KV, NAN);
        reference_backward(dqkv.ref, dout.ref, delta.ref, c, b);
        attention_backward(dqkv.device, partial_dq.device, dkv.device, dout.device, delta.device,
                           c->lse.device, c->qkv.device, &block, s);
        if (c->blocks > 1) {
            for (int64_t j = 0; j < c->keys; j++) {
                memcpy(dkv.ref + j * KV, dqkv.ref + j * (Q + KV) + Q, 8 * KV);
                memset(dqkv.ref + j * (Q + KV) + Q, 0, 8 * KV);
            }
            expect_close("a block's dkv", dkv, tolerance);
        }
    }
    free(download_and_hash(partial_dq));  // rounding to bf16 would hide the order of its sums
    expect_columns_close("dq", dqkv, Q + KV, (Range){0, Q}, tolerance);
    expect_columns_close("dkv", dqkv, Q + KV, (Range){Q, KV}, tolerance);
}

// One query sees all the keys, which are cut in two as if they were on two ranks.
static void check_decode(Size size, int64_t cut) {
    const Case c = make_case(size, FULL, 1);
    const AttentionShape* s = &c.shape;
    const int64_t width = partial_width(s->head_size);
    const int64_t pitch = s->heads * width;
    floatX* kv = random_tensor(X, c.keys * kv_width(s), NAN).device;
    float* splits = random_tensor(F32, DECODE_SPLITS * pitch, NAN).device;
    float* ranks = random_tensor(F32, 2 * pitch, NAN).device;
    const floatX* q = c.qkv.device;
    copy_rows(x_rows(kv, kv_width(s)), x_rows(q + q_width(s), qkv_width(s)), c.keys, kv_width(s));
    for (int rank = 0; rank < 2; rank++) {
        const floatX* mine = kv + rank * cut * kv_width(s);
        const int count = attention_decode(splits, q, mine, rank ? c.keys - cut : cut, s);
        attention_merge(ranks + rank * pitch, splits, count, pitch, s->heads, s->head_size);
    }
    attention_merge(splits, ranks, 2, pitch, s->heads, s->head_size);
    copy_rows(x_rows(c.out.device, s->head_size), float_rows(splits, width), s->heads,
              s->head_size);
    copy_rows(float_rows(c.lse.device, 1), float_rows(splits + s->head_size, width), s->heads, 1);
    reference_forward(&c);
    expect_close("the decoded output", c.out, X_TOLERANCE);
    expect_close("the decoded lse", c.lse, F32_TOLERANCE);
    free_tensors();
}

static void check_delta(int64_t count, int head_size) {
    Tensor dout = random_tensor(X, count * head_size, 1);
    Tensor out = random_tensor(X, count * head_size, 1);
    Tensor delta = random_tensor(F32, count, NAN);
    for (int64_t row = 0; row < count; row++) {
        delta.ref[row] = dot(dout.ref + row * head_size, out.ref + row * head_size, head_size);
    }
    attention_delta(delta.device, dout.device, out.device, count, head_size);
    expect_close("delta", delta, F32_TOLERANCE);
}

// The scores are near `level`. Large ones overflow exp, and very negative ones expose a kernel that
// masks with a finite number instead of -inf.
static void check_extreme(double level, int blocks) {
    Case c = make_case((Size){130, {130, 1, 1, 16, 1, 0}}, STRICT, blocks);
    for (int64_t i = 0; i < 130; i++) {
        c.qkv.ref[query_offset(&c.shape, i)] = level / 64;
        c.qkv.ref[key_offset(&c.shape, 0, i)] = 256;
    }
    upload(&c.qkv);
    check_forward(&c, X_TOLERANCE + 4e-7 * fabs(level));  // the fp32 rounding of a score
    free_tensors();
}

static void check_case(Size size, MaskKind mask, int blocks) {
    const int failures_before = failures;
    const Case c = make_case(size, mask, blocks);
    check_forward(&c, X_TOLERANCE);
    check_backward(&c);
    check_delta(77, c.shape.head_size);
    free_tensors();
    if (failures > failures_before) {
        say("  with %ld queries, %ld keys, mask %d and %d blocks", c.shape.queries, c.keys, mask,
            blocks);
    }
}

int main(int argc, char** argv) {
    (void)argc;
    // keys, {queries, heads, kv_heads, head_size, group, first_head}
    const Size sizes[] = {
        {1, {1, 8, 8, 8, 1, 0}},       {63, {63, 2, 2, 16, 1, 0}},   {65, {65, 4, 1, 24, 4, 0}},
        {97, {97, 3, 2, 40, 3, 2}},    {128, {128, 2, 1, 64, 2, 0}}, {193, {193, 1, 1, 128, 4, 3}},
        {200, {200, 1, 1, 104, 1, 0}}, {513, {513, 2, 2, 32, 2, 1}}, {1201, {1201, 1, 1, 8, 1, 0}},
        {200, {1, 2, 1, 16, 2, 0}},    {1, {200, 2, 2, 16, 1, 0}},   {257, {65, 3, 2, 40, 3, 2}},
        {97, {257, 2, 1, 64, 2, 0}},   {129, {64, 1, 1, 128, 1, 0}}, {64, {129, 1, 1, 128, 1, 0}},
        {70, {1100, 2, 2, 8, 2, 1}},   {1160, {520, 1, 1, 8, 1, 0}},
    };
    const Size pipelines[] = {{390, {390, 2, 1, 64, 2, 0}}, {390, {200, 2, 1, 128, 2, 0}}};
    // On a GPU, each of these tiles of queries has three pieces or more in its second block.
    const Size pieces[] = {{2200, {70, 1, 1, 64, 1, 0}}, {2200, {70, 1, 1, 128, 1, 0}}};
    const Size many_keys = {96 << 10, {130, 2, 1, 8, 2, 0}};  // most of which no query sees
    const int64_t max_length = has_argument(argv, "short") ? 512 : INT64_MAX;
    const AttentionOptions options = attention_options(argv);
    job_start();
    job_set_threads(0);
    say("%s", backend_start(&options));
    if (has_argument(argv, "pipelines")) {
        for (int i = 0; i < COUNT(pipelines); i++) {
            check_case(pipelines[i], CAUSAL, 1);
            check_case(pieces[i], FULL, 2);
        }
    } else {
        for (int i = 0; i < COUNT(sizes); i++) {
            const bool wanted = max64(sizes[i].keys, sizes[i].shape.queries) <= max_length;
            for (MaskKind mask = CAUSAL; wanted && mask < MASKS; mask++) {
                check_case(sizes[i], mask, 1 + (i + (int)mask) % MAX_BLOCKS);
            }
        }
        check_case(many_keys, STRICT, 1);
        for (int i = 0; i < COUNT(pieces); i++) {
            check_case(pieces[i], FULL, 2);
        }
        check_decode((Size){1, {1, 2, 2, 8, 1, 0}}, 0);
        check_decode((Size){777, {1, 3, 2, 40, 3, 2}}, 777);
        check_decode((Size){1203, {1, 4, 2, 64, 2, 0}}, 5);
        check_decode((Size){17011, {1, 1, 1, 128, 1, 0}}, 300);
        for (int blocks = 1; blocks <= 2; blocks++) {
            check_extreme(800, blocks);
            check_extreme(-60000, blocks);
        }
    }
    say("results: %016llx", (unsigned long long)results_hash);
    backend_finish();
    return expect_status();
}
