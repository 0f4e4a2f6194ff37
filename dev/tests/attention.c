// Attention, its merge and its backward pass against float64, at sizes around every tile's edge.
// Its arguments may be "atomic", for --atomic-dq, and "short", to leave out the longest shapes.
#include "tensors.h"

typedef enum { CAUSAL, STRICT, WINDOW, RAGGED, FULL, EMPTY, MASKS } MaskKind;

typedef struct {
    AttentionShape shape;
    Twin q, kv, first, end, out, lse;
} Case;

static Case make_case(AttentionShape s, MaskKind mask) {
    const int64_t n = s.tokens;
    Case c = {s,
              twin(X, n * s.heads * s.head_size, 2),
              twin(X, 2 * n * s.kv_heads * s.head_size, 2),
              twin(I32, n, 0),
              twin(I32, n, 0),
              twin(F32, n * s.heads * s.head_size, NAN),
              twin(F32, n * s.heads, NAN)};
    int64_t first = 0;
    int64_t end = 0;
    for (int64_t i = 0; i < n; i++) {
        end = mask == RAGGED  ? min64(n, end + draw_below(3))
              : mask == FULL  ? n
              : mask == EMPTY ? 0
                              : i + (mask != STRICT);
        first = mask == WINDOW ? max64(0, end - 150) : first;
        first = mask == RAGGED && draw_below(60) == 0 ? end : first;
        c.first.want[i] = (double)first;
        c.end.want[i] = (double)end;
    }
    upload(&c.first);
    upload(&c.end);
    return c;
}

static KeyRanges ranges_of(const Case* c) {
    return (KeyRanges){c->first.device, c->end.device};
}

static double dot(const double* a, const double* b, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

// Where in kv the key j that row (token, head) reads starts. Its value is half of kv further on.
static int64_t key_at(const AttentionShape* s, int64_t row, int64_t j) {
    return (j * s->kv_heads + (s->first_head + row % s->heads) / s->group) * s->head_size;
}

static double score(const Case* c, int64_t row, int64_t j) {
    const int hs = c->shape.head_size;
    return dot(c->q.want + row * hs, c->kv.want + key_at(&c->shape, row, j), hs) / sqrt(hs);
}

static int64_t key_of(Twin bound, const Case* c, int64_t row) {
    return (int64_t)bound.want[row / c->shape.heads];
}

static void want_forward(const Case* c) {
    const int hs = c->shape.head_size;
    memset(c->out.want, 0, 8 * c->out.count);
    for (int64_t row = 0; row < c->lse.count; row++) {
        double lse = -INFINITY;
        for (int64_t j = key_of(c->first, c, row); j < key_of(c->end, c, row); j++) {
            double s = score(c, row, j);
            lse = fmax(lse, s) + log1p(exp(-fabs(lse - s)));
        }
        c->lse.want[row] = lse;
        for (int64_t j = key_of(c->first, c, row); j < key_of(c->end, c, row); j++) {
            const double* v = c->kv.want + c->kv.count / 2 + key_at(&c->shape, row, j);
            const double p = exp(score(c, row, j) - lse);
            for (int d = 0; d < hs; d++) {
                c->out.want[row * hs + d] += p * v[d];
            }
        }
    }
}

static void check_forward(const Case* c, double tolerance) {
    want_forward(c);
    attention_forward(c->out.device, c->lse.device, c->q.device, c->kv.device, ranges_of(c),
                      &c->shape);
    expect_close("out", c->out, tolerance);
    expect_close("lse", c->lse, EXACT);
}

static void check_backward(const Case* c) {
    const int hs = c->shape.head_size;
    const int64_t v = c->kv.count / 2;
    Twin dout = twin(X, c->q.count, 1);
    Twin delta = twin(F32, c->lse.count, 1);  // any delta will do: it is an input
    Twin dq = twin(F32, c->q.count, 0.01);
    Twin dkv = twin(F32, c->kv.count, 0.01);
    for (int64_t row = 0; row < c->lse.count; row++) {
        for (int64_t j = key_of(c->first, c, row); j < key_of(c->end, c, row); j++) {
            const int64_t k = key_at(&c->shape, row, j);
            const double p = exp(score(c, row, j) - c->lse.want[row]);
            const double dp = dot(dout.want + row * hs, c->kv.want + v + k, hs);
            const double ds = p * (dp - delta.want[row]) / sqrt(hs);
            for (int d = 0; d < hs; d++) {
                dq.want[row * hs + d] += ds * c->kv.want[k + d];
                dkv.want[k + d] += ds * c->q.want[row * hs + d];
                dkv.want[v + k + d] += p * dout.want[row * hs + d];
            }
        }
    }
    attention_backward(dq.device, dkv.device, dout.device, delta.device, c->lse.device, c->q.device,
                       c->kv.device, ranges_of(c), &c->shape);
    expect_close("dq", dq, fmax(ROUNDING, 2e-6));
    expect_close("dkv", dkv, fmax(ROUNDING, 2e-6));
}

static void check_delta(int64_t count, int head_size) {
    Twin dout = twin(X, count * head_size, 1);
    Twin out = twin(X, count * head_size, 1);
    Twin delta = twin(F32, count, NAN);
    for (int64_t row = 0; row < count; row++) {
        delta.want[row] = dot(dout.want + row * head_size, out.want + row * head_size, head_size);
    }
    attention_delta(delta.device, dout.device, out.device, count, head_size);
    expect_close("delta", delta, EXACT);
}

// The keys below `cut` and those from it on, merged, equal all of them. Either may be empty.
static void check_merge(const Case* c, double cut, double tolerance) {
    Twin middle = twin(I32, c->shape.tokens, 0);
    Twin block_out = twin(F32, c->out.count, NAN);
    Twin block_lse = twin(F32, c->lse.count, NAN);
    for (int64_t i = 0; i < middle.count; i++) {
        middle.want[i] = fmin(fmax(cut, c->first.want[i]), c->end.want[i]);
    }
    upload(&middle);
    attention_forward(c->out.device, c->lse.device, c->q.device, c->kv.device,
                      (KeyRanges){c->first.device, middle.device}, &c->shape);
    attention_forward(block_out.device, block_lse.device, c->q.device, c->kv.device,
                      (KeyRanges){middle.device, c->end.device}, &c->shape);
    attention_merge(c->out.device, c->lse.device, block_out.device, block_lse.device, &c->shape);
    expect_close("merged out", c->out, tolerance);
    expect_close("merged lse", c->lse, EXACT);
}

// Scores near `level`: exp of them overflows, or they lie below any finite stand-in for -inf.
static void check_extreme(double level) {
    Case c = make_case((AttentionShape){130, 1, 1, 16, 1, 0}, STRICT);
    for (int64_t i = 0; i < 130; i++) {
        c.q.want[i * 16] = level / 64;
        c.kv.want[i * 16] = 256;
    }
    upload(&c.q);
    upload(&c.kv);
    const double tolerance = ROUNDING + 4e-7 * fabs(level);  // fp32 holds a score no better
    check_forward(&c, tolerance);
    check_merge(&c, 50, tolerance);
    release_twins();
}

static bool has_word(char** argv, const char* word) {
    while (*argv && strcmp(*argv, word) != 0) {
        argv++;
    }
    return *argv != NULL;
}

int main(int argc, char** argv) {
    (void)argc;
    const AttentionShape shapes[] = {
        {1, 1, 1, 8, 1, 0},     {63, 2, 2, 16, 1, 0},  {65, 4, 1, 24, 4, 0},
        {97, 3, 2, 40, 3, 2},   {128, 2, 1, 64, 2, 0}, {193, 1, 1, 128, 4, 3},
        {200, 1, 1, 104, 1, 0}, {513, 2, 2, 32, 2, 1}, {1201, 1, 1, 8, 1, 0},
    };
    job_start();
    backend_start(&(BackendOptions){.atomic_dq = has_word(argv, "atomic")});
    say("%s", backend_describe());
    for (int i = 0; i < (COUNT(shapes) - 2 * has_word(argv, "short")) * MASKS; i++) {
        Case c = make_case(shapes[i / MASKS], (MaskKind)(i % MASKS));
        check_forward(&c, ROUNDING);
        check_backward(&c);
        check_delta(77, c.shape.head_size);
        check_merge(&c, (double)draw_below(c.shape.tokens), ROUNDING);
        release_twins();
    }
    check_extreme(800);
    check_extreme(-60000);
    backend_finish();
    return expect_status();
}
