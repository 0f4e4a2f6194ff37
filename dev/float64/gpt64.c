// The float64 reference GPT, with a tiny autograd. Each operation makes a node that records its
// inputs, and the backward pass visits the nodes in reverse order.
#include "gpt64.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Sequence Sequence;
typedef struct Node Node;

// A (length, width) matrix, computed from up to three other nodes and a layer's parameters.
struct Node {
    int64_t width;
    double *value, *grad;
    Node* in[3];
    Gpt64Tensor *weight, *bias;
    const int32_t* ids;
    int64_t window;  // of attention, or 0
    void (*backward)(const Sequence* seq, const Node* node);
    Node* previous;
};

struct Sequence {
    const Gpt64* gpt;
    int64_t length;
    int64_t* document;  // the first token of each token's document
    int64_t block;      // the current transformer block, or -1 outside the blocks
    Node* last;
};

static void* zeros(int64_t count, size_t size) {
    void* memory = calloc(count + 1, size);
    if (!memory) {
        fprintf(stderr, "error: the float64 reference is out of memory; lower -t\n");
        exit(1);
    }
    return memory;
}

static double dot(const double* a, const double* b, int64_t n) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < n; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

static void add_scaled(double* y, double a, const double* x, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        y[i] += a * x[i];
    }
}

static void softmax(double* x, int64_t n) {
    double max = -INFINITY;
    double sum = 0;
    for (int64_t i = 0; i < n; i++) {
        max = x[i] > max ? x[i] : max;
    }
    for (int64_t i = 0; i < n; i++) {
        x[i] = exp(x[i] - max);
        sum += x[i];
    }
    for (int64_t i = 0; i < n; i++) {
        x[i] /= sum;
    }
}

// ---------------------------------------------------------------------------------------------
// Tensors

static void full_name(char name[64], int64_t block, const char* layer, const char* kind) {
    if (block < 0) {
        snprintf(name, 64, "%s.%s", layer, kind);
    } else {
        snprintf(name, 64, "blocks.%d.%s.%s", (int)block, layer, kind);
    }
}

static void declare(Gpt64* gpt, int64_t block, const char* layer, const char* kind, int64_t rows,
                    int64_t cols) {
    Gpt64Tensor* t = &gpt->tensors[gpt->count++];
    *t = (Gpt64Tensor){.rows = rows, .cols = cols ? cols : 1, .matrix = cols > 0};
    full_name(t->name, block, layer, kind);
    int64_t size = t->rows * t->cols;
    t->master = zeros(5 * size, sizeof(double));
    t->weight = t->master + size;
    t->grad = t->weight + size;
    t->m = t->grad + size;
    t->v = t->m + size;
}

static void declare_layer(Gpt64* gpt, int64_t block, const char* layer, int64_t rows,
                          int64_t cols) {
    declare(gpt, block, layer, "weight", rows, cols);
    if (!gpt->config.llama || (gpt->config.qwen2 && strlen(layer) == 1)) {  // q, k or v
        declare(gpt, block, layer, "bias", rows, 0);
    }
}

Gpt64 gpt64_create(Gpt64Config c) {
    Gpt64 gpt = {c, zeros(18 * c.layers + 5, sizeof(Gpt64Tensor)), 0, 0};
    declare(&gpt, -1, "tokens", "weight", c.vocab, c.channels);
    if (c.positions) {
        declare(&gpt, -1, "positions", "weight", c.positions, c.channels);
    }
    for (int64_t l = 0; l < c.layers; l++) {
        declare_layer(&gpt, l, "attention_norm", c.channels, 0);
        declare_layer(&gpt, l, "q", c.heads * c.head_size, c.channels);
        declare_layer(&gpt, l, "k", c.kv_heads * c.head_size, c.channels);
        declare_layer(&gpt, l, "v", c.kv_heads * c.head_size, c.channels);
        if (c.qwen3) {
            declare_layer(&gpt, l, "q_norm", c.head_size, 0);
            declare_layer(&gpt, l, "k_norm", c.head_size, 0);
        }
        declare_layer(&gpt, l, "attention_out", c.channels, c.heads * c.head_size);
        declare_layer(&gpt, l, "mlp_norm", c.channels, 0);
        if (c.llama) {
            declare_layer(&gpt, l, "gate", c.hidden, c.channels);
        }
        declare_layer(&gpt, l, "up", c.hidden, c.channels);
        declare_layer(&gpt, l, "down", c.channels, c.hidden);
    }
    declare_layer(&gpt, -1, "final_norm", c.channels, 0);
    if (c.untied) {
        declare(&gpt, -1, "head", "weight", c.vocab, c.channels);
    }
    return gpt;
}

void gpt64_free(Gpt64* gpt) {
    for (int i = 0; i < gpt->count; i++) {
        free(gpt->tensors[i].master);
    }
    free(gpt->tensors);
}

Gpt64Tensor* gpt64_find(const Gpt64* gpt, const char* name) {
    for (int i = 0; i < gpt->count; i++) {
        if (strcmp(gpt->tensors[i].name, name) == 0) {
            return &gpt->tensors[i];
        }
    }
    return NULL;
}

// ---------------------------------------------------------------------------------------------
// Operations

// A width of 0 means the layer's number of outputs.
static Node* new_node(Sequence* seq, const char* layer, int64_t width, Node init) {
    Node* node = zeros(1, sizeof(Node));
    *node = init;
    if (layer) {
        char name[64];
        full_name(name, seq->block, layer, "weight");
        node->weight = gpt64_find(seq->gpt, name);
        full_name(name, seq->block, layer, "bias");
        node->bias = gpt64_find(seq->gpt, name);
    }
    node->width = width || !node->weight ? width : node->weight->rows;
    node->value = zeros(seq->length * node->width, sizeof(double));
    node->previous = seq->last;
    seq->last = node;
    return node;
}

static void lookup_backward(const Sequence* seq, const Node* y) {
    for (int64_t t = 0; t < seq->length; t++) {
        add_scaled(y->weight->grad + y->ids[t] * y->width, 1, y->grad + t * y->width, y->width);
    }
}

// An embedding.
static Node* lookup(Sequence* seq, const char* table, const int32_t* ids) {
    int64_t C = seq->gpt->config.channels;
    Node* y = new_node(seq, table, C, (Node){.ids = ids, .backward = lookup_backward});
    for (int64_t t = 0; t < seq->length; t++) {
        add_scaled(y->value + t * C, 1, y->weight->weight + ids[t] * C, C);
    }
    return y;
}

static void add_backward(const Sequence* seq, const Node* y) {
    add_scaled(y->in[0]->grad, 1, y->grad, seq->length * y->width);
    add_scaled(y->in[1]->grad, 1, y->grad, seq->length * y->width);
}

static Node* add(Sequence* seq, Node* a, Node* b) {
    Node* y = new_node(seq, NULL, a->width, (Node){.in = {a, b}, .backward = add_backward});
    for (int64_t i = 0; i < seq->length * y->width; i++) {
        y->value[i] = a->value[i] + b->value[i];
    }
    return y;
}

static void linear_backward(const Sequence* seq, const Node* y) {
    const Node* x = y->in[0];
    const int64_t I = x->width;
    const int64_t O = y->width;
#pragma omp parallel for
    for (int64_t t = 0; t < seq->length; t++) {
        for (int64_t o = 0; o < O; o++) {
            add_scaled(x->grad + t * I, y->grad[t * O + o], y->weight->weight + o * I, I);
        }
    }
#pragma omp parallel
    for (int64_t t = 0; t < seq->length; t++) {
#pragma omp for schedule(static) nowait  // a static schedule gives a thread the same o every time
        for (int64_t o = 0; o < O; o++) {
            add_scaled(y->weight->grad + o * I, y->grad[t * O + o], x->value + t * I, I);
            if (y->bias) {
                y->bias->grad[o] += y->grad[t * O + o];
            }
        }
    }
}

static Node* linear(Sequence* seq, const char* layer, Node* x) {
    Node* y = new_node(seq, layer, 0, (Node){.in = {x}, .backward = linear_backward});
#pragma omp parallel for
    for (int64_t t = 0; t < seq->length; t++) {
        for (int64_t o = 0; o < y->width; o++) {
            double sum = dot(x->value + t * x->width, y->weight->weight + o * x->width, x->width);
            y->value[t * y->width + o] = sum + (y->bias ? y->bias->weight[o] : 0);
        }
    }
    return y;
}

// Writes z = (x - mean) / std, and returns std. RMSNorm takes the mean as 0.
static double standardize(double* z, const double* x, int64_t size, const Gpt64Config* c) {
    const double n = (double)size;
    double mean = 0;
    for (int64_t i = 0; i < size && !c->llama; i++) {
        mean += x[i] / n;
    }
    for (int64_t i = 0; i < size; i++) {
        z[i] = x[i] - mean;
    }
    double std = sqrt(dot(z, z, size) / n + c->norm_eps);
    for (int64_t i = 0; i < size; i++) {
        z[i] /= std;
    }
    return std;
}

static void norm_backward(const Sequence* seq, const Node* y) {
    const Gpt64Config* c = &seq->gpt->config;
    const int64_t C = y->weight->rows;
    double* z = zeros(2 * C, sizeof(double));
    double* dz = z + C;
    for (int64_t t = 0; t < seq->length * y->width / C; t++) {
        double std = standardize(z, y->in[0]->value + t * C, C, c);
        double dz_sum = 0;
        for (int64_t i = 0; i < C; i++) {
            double dy = y->grad[t * C + i];
            y->weight->grad[i] += dy * z[i];
            if (y->bias) {
                y->bias->grad[i] += dy;
            }
            dz[i] = dy * y->weight->weight[i];
            dz_sum += c->llama ? 0 : dz[i];
        }
        double dz_dot_z = dot(dz, z, C);
        for (int64_t i = 0; i < C; i++) {
            y->in[0]->grad[t * C + i] += (dz[i] - (dz_sum + z[i] * dz_dot_z) / (double)C) / std;
        }
    }
    free(z);
}

// Each part of a row that is as wide as the gain is normalized alone: the row, or one head.
static Node* norm(Sequence* seq, const char* layer, Node* x) {
    Node* y = new_node(seq, layer, x->width, (Node){.in = {x}, .backward = norm_backward});
    const int64_t size = y->weight->rows;
    for (int64_t at = 0; at < seq->length * y->width; at += size) {
        double* z = y->value + at;
        standardize(z, x->value + at, size, &seq->gpt->config);
        for (int64_t i = 0; i < size; i++) {
            z[i] = z[i] * y->weight->weight[i] + (y->bias ? y->bias->weight[i] : 0);
        }
    }
    return y;
}

static double pair_that_turns(const Gpt64Config* c, double turns) {
    const double positions = (double)c->rope_length / turns;
    return (double)c->head_size * log(positions / (2 * M_PI)) / (2 * log(c->rope_theta));
}

// The number of positions in which RoPE rotates pair i by a full circle.
static double wavelength(const Gpt64Config* c, int64_t i) {
    const double plain = 2 * M_PI * pow(c->rope_theta, 2.0 * (double)i / (double)c->head_size);
    const double factor = c->rope_factor ? c->rope_factor : 1;
    if (c->yarn.used) {
        double from = fmax(pair_that_turns(c, c->yarn.beta_fast), 0);
        double to = fmin(pair_that_turns(c, c->yarn.beta_slow), (double)c->head_size - 1);
        from = c->yarn.truncate ? floor(from) : from;
        to = c->yarn.truncate ? ceil(to) : to;
        const double ramp = ((double)i - from) / (to == from ? 0.001 : to - from);
        return ramp <= 0 ? plain : ramp >= 1 ? plain * factor : plain / (1 - ramp + ramp / factor);
    }
    if (plain >= (double)c->rope_length) {
        return plain * factor;
    }
    if (4 * plain <= (double)c->rope_length) {
        return plain;
    }
    const double smooth = ((double)c->rope_length / plain - 1) / 3;
    return plain / (smooth + (1 - smooth) / factor);
}

// y += x, with each pair (i, i + head size / 2) rotated by `sign` times its angle.
static void add_rotated(const Sequence* seq, double* y, const double* x, int64_t width,
                        double sign) {
    const Gpt64Config* c = &seq->gpt->config;
    const int64_t size = c->head_size;
    double scale = 1;
    if (c->yarn.used) {
        scale = c->yarn.attention_factor ? c->yarn.attention_factor : 1 + log(c->rope_factor) / 10;
    }
#pragma omp parallel for
    for (int64_t t = 0; t < seq->length; t++) {
        for (int64_t i = 0; i < size / 2; i++) {
            double angle = sign * 2 * M_PI * (double)t / wavelength(c, i);
            for (int64_t a = t * width + i; a < (t + 1) * width; a += size) {
                int64_t b = a + size / 2;
                y[a] += scale * (x[a] * cos(angle) - x[b] * sin(angle));
                y[b] += scale * (x[a] * sin(angle) + x[b] * cos(angle));
            }
        }
    }
}

static void rotate_backward(const Sequence* seq, const Node* y) {
    add_rotated(seq, y->in[0]->grad, y->grad, y->width, -1);
}

static Node* rotate(Sequence* seq, Node* x) {
    Node* y = new_node(seq, NULL, x->width, (Node){.in = {x}, .backward = rotate_backward});
    add_rotated(seq, y->value, x->value, x->width, 1);
    return y;
}

// Computes y->value, or with `backward` its inputs' gradients, one query's softmax at a time.
static void attend(const Sequence* seq, const Node* y, bool backward) {
    const Gpt64Config* c = &seq->gpt->config;
    const Node* q = y->in[0];
    const Node* k = y->in[1];
    const Node* v = y->in[2];
    const int64_t size = c->head_size;
    const int64_t group = c->heads / c->kv_heads;
    const double scale = 1 / sqrt((double)size);
#pragma omp parallel for
    for (int64_t kv_head = 0; kv_head < c->kv_heads; kv_head++) {
        double* p = zeros(2 * seq->length, sizeof(double));
        double* dp = p + seq->length;
        for (int64_t i = 0; i < seq->length * group; i++) {
            const int64_t t = i / group;
            const int64_t so_far = t - seq->document[t] + 1;
            const int64_t keys = y->window && y->window < so_far ? y->window : so_far;
            const int64_t query = t * q->width + (kv_head * group + i % group) * size;
            const int64_t key0 = (t + 1 - keys) * k->width + kv_head * size;
            for (int64_t j = 0; j < keys; j++) {
                p[j] = scale * dot(q->value + query, k->value + key0 + j * k->width, size);
            }
            softmax(p, keys);
            for (int64_t j = 0, key = key0; j < keys; j++, key += k->width) {
                if (backward) {
                    dp[j] = dot(y->grad + query, v->value + key, size);
                    add_scaled(v->grad + key, p[j], y->grad + query, size);
                } else {
                    add_scaled(y->value + query, p[j], v->value + key, size);
                }
            }
            const double delta = dot(p, dp, keys);
            for (int64_t j = 0, key = key0; backward && j < keys; j++, key += k->width) {
                double dscore = scale * p[j] * (dp[j] - delta);
                add_scaled(q->grad + query, dscore, k->value + key, size);
                add_scaled(k->grad + key, dscore, q->value + query, size);
            }
        }
        free(p);
    }
}

static void attention_backward(const Sequence* seq, const Node* y) {
    attend(seq, y, true);
}

static Node* attention(Sequence* seq, Node* q, Node* k, Node* v, int64_t window) {
    Node* y = new_node(seq, NULL, q->width,
                       (Node){.in = {q, k, v}, .window = window, .backward = attention_backward});
    attend(seq, y, false);
    return y;
}

static double gelu_tanh(double x) {
    return tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x));
}

static void gelu_backward(const Sequence* seq, const Node* y) {
#pragma omp parallel for
    for (int64_t i = 0; i < seq->length * y->width; i++) {
        double x = y->in[0]->value[i];
        double th = gelu_tanh(x);
        double inner_derivative = sqrt(2 / M_PI) * (1 + 3 * 0.044715 * x * x);
        y->in[0]->grad[i] += y->grad[i] * 0.5 * (1 + th + x * (1 - th * th) * inner_derivative);
    }
}

static Node* gelu(Sequence* seq, Node* x) {
    Node* y = new_node(seq, NULL, x->width, (Node){.in = {x}, .backward = gelu_backward});
#pragma omp parallel for
    for (int64_t i = 0; i < seq->length * y->width; i++) {
        y->value[i] = 0.5 * x->value[i] * (1 + gelu_tanh(x->value[i]));
    }
    return y;
}

static void swiglu_backward(const Sequence* seq, const Node* y) {
    for (int64_t i = 0; i < seq->length * y->width; i++) {
        double g = y->in[0]->value[i];
        double e = exp(-g);
        y->in[0]->grad[i] += y->grad[i] * y->in[1]->value[i] * (1 + e + g * e) / pow(1 + e, 2);
        y->in[1]->grad[i] += y->grad[i] * g / (1 + e);
    }
}

static Node* swiglu(Sequence* seq, Node* gate, Node* up) {
    Node* y = new_node(seq, NULL, up->width, (Node){.in = {gate, up}, .backward = swiglu_backward});
    for (int64_t i = 0; i < seq->length * y->width; i++) {
        y->value[i] = gate->value[i] / (1 + exp(-gate->value[i])) * up->value[i];
    }
    return y;
}

// ---------------------------------------------------------------------------------------------
// The model

static char letter_of(const Gpt64Config* c, int64_t layer) {
    const char* pattern = c->pattern ? c->pattern : "S";
    return pattern[layer % (int64_t)strlen(pattern)];
}

static Node* forward(Sequence* seq, const int32_t* tokens, const int32_t* positions) {
    const Gpt64Config* c = &seq->gpt->config;
    seq->block = -1;
    Node* x = lookup(seq, "tokens", tokens);
    if (c->positions) {
        x = add(seq, x, lookup(seq, "positions", positions));
    }
    for (seq->block = 0; seq->block < c->layers; seq->block++) {
        Node* h = norm(seq, "attention_norm", x);
        Node* q = linear(seq, "q", h);
        Node* k = linear(seq, "k", h);
        Node* v = linear(seq, "v", h);
        if (c->qwen3) {
            q = norm(seq, "q_norm", q);
            k = norm(seq, "k_norm", k);
        }
        const char letter = letter_of(c, seq->block);
        if (!c->positions && letter != 'N') {
            q = rotate(seq, q);
            k = rotate(seq, k);
        }
        Node* attended = attention(seq, q, k, v, letter == 'S' ? c->window : 0);
        x = add(seq, x, linear(seq, "attention_out", attended));

        h = norm(seq, "mlp_norm", x);
        Node* up = linear(seq, "up", h);
        h = c->llama ? swiglu(seq, linear(seq, "gate", h), up) : gelu(seq, up);
        x = add(seq, x, linear(seq, "down", h));
    }
    seq->block = -1;
    return linear(seq, c->untied ? "head" : "tokens", norm(seq, "final_norm", x));
}

double gpt64_add_sequence(Gpt64* gpt, const int32_t* tokens, int64_t length, double scale) {
    const Gpt64Config* c = &gpt->config;
    Sequence seq = {gpt, length, zeros(length, sizeof(int64_t)), -1, NULL};
    const int32_t starts_document = 1 << 30;
    int32_t* ids = zeros(length + 1, sizeof(int32_t));
    for (int64_t t = 0; t <= length; t++) {
        ids[t] = tokens[t] & (starts_document - 1);
    }
    // RoPE depends only on distances, so it needs no positions that start again in each document.
    int32_t* positions = zeros(length, sizeof(int32_t));
    int64_t document = 0;  // its first token
    for (int64_t t = 0; t < length; t++) {
        if (ids[t] == c->eot || tokens[t] & starts_document) {
            document = t;
        }
        seq.document[t] = document;
        positions[t] = (int32_t)(c->doc_positions ? t - document : t);
    }

    Node* logits = forward(&seq, ids, positions);
    logits->grad = zeros(length * c->vocab, sizeof(double));
    double loss = 0;
    for (int64_t t = 0; t < length; t++) {
        if (tokens[t + 1] < 0) {
            continue;
        }
        double* p = logits->value + t * c->vocab;
        softmax(p, c->vocab);
        loss -= scale * log(p[ids[t + 1]]);
        p[ids[t + 1]] -= 1;
        add_scaled(logits->grad + t * c->vocab, scale, p, c->vocab);
    }

    for (Node *node = seq.last, *previous; node; node = previous) {
        for (int i = 0; i < 3; i++) {
            if (node->in[i] && !node->in[i]->grad) {
                node->in[i]->grad = zeros(length * node->in[i]->width, sizeof(double));
            }
        }
        node->backward(&seq, node);
        previous = node->previous;
        free(node->value);
        free(node->grad);
        free(node);
    }
    free(seq.document);
    free(ids);
    free(positions);
    return loss;
}

// Rounds to 8 significant bits, with ties to even.
static double round_to_bf16(double x) {
    int exponent;
    double fraction = frexp(x, &exponent);
    return ldexp(nearbyint(fraction * 256), exponent - 8);
}

void gpt64_begin_step(Gpt64* gpt) {
    for (Gpt64Tensor* t = gpt->tensors; t < gpt->tensors + gpt->count; t++) {
        for (int64_t i = 0; i < t->rows * t->cols; i++) {
            t->weight[i] = gpt->config.bf16_weights ? round_to_bf16(t->master[i]) : t->master[i];
            t->grad[i] = 0;
        }
    }
}

double gpt64_grad_norm(const Gpt64* gpt) {
    double squares = 0;
    for (const Gpt64Tensor* t = gpt->tensors; t < gpt->tensors + gpt->count; t++) {
        squares += dot(t->grad, t->grad, t->rows * t->cols);
    }
    return sqrt(squares);
}

void gpt64_update(Gpt64* gpt, Gpt64Optimizer o) {
    const double clip_scale = o.clip > 0 ? fmin(1, o.clip / gpt64_grad_norm(gpt)) : 1;
    gpt->steps++;
    const double correction1 = 1 - pow(o.beta1, (double)gpt->steps);
    const double correction2 = 1 - pow(o.beta2, (double)gpt->steps);
    for (Gpt64Tensor* t = gpt->tensors; t < gpt->tensors + gpt->count; t++) {
        for (int64_t i = 0; i < t->rows * t->cols; i++) {
            double g = clip_scale * t->grad[i];
            t->m[i] = o.beta1 * t->m[i] + (1 - o.beta1) * g;
            t->v[i] = o.beta2 * t->v[i] + (1 - o.beta2) * g * g;
            t->master[i] *= t->matrix ? 1 - o.lr * o.weight_decay : 1;
            t->master[i] -= o.lr * (t->m[i] / correction1) / (sqrt(t->v[i] / correction2) + 1e-8);
        }
    }
}

static double matrix_weights(const Gpt64Config* c) {
    int64_t widths = 4 * c->heads * c->head_size + (c->llama ? 3 : 2) * c->hidden;
    return (double)c->channels * (double)(c->layers * widths + c->vocab);
}

double gpt64_flops(const Gpt64Config* c, int64_t length) {
    double keys = 0;  // of a mean query, in all layers
    for (int64_t layer = 0; layer < c->layers; layer++) {
        const bool is_local = letter_of(c, layer) == 'S' && c->window && c->window < length / 2;
        keys += is_local ? (double)c->window : (double)length / 2;
    }
    return (double)length * (6 * matrix_weights(c) + 14 * keys * (double)(c->heads * c->head_size));
}

double gpt64_bytes(const Gpt64Config* c, int64_t length) {
    int64_t per_token =
        c->layers * (12 * c->channels + (c->llama ? 3 : 2) * c->hidden) + 2 * c->vocab;
    return 8 * (5 * matrix_weights(c) + (double)length * (double)per_token);
}
