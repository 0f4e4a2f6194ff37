// FlashAttention on the CPU. Scores exist only one tile at a time, in the cache.
//
// A tile is 96 keys by 64 queries, with the queries along the vector lanes: softmax runs down the
// keys, so it never reduces across lanes. A thread packs a block of 512 queries once, and streams
// the keys past it. Tiles outside the key ranges are skipped, and only those that a range's edge
// crosses are masked. Exponentials are in base 2, with log2(e) folded into the scale.
#include "cpu.h"
#include "llmc/trace.h"
#include "tile.h"

enum {
    KEYS = 96,
    QUERIES = 64,
    TILES = 8,  // query tiles in a block
    BLOCK = TILES * QUERIES,
    MAX_SPAN = 48 * KEYS,  // keys that meet a block of queries in one task of the backward pass
    HEAD_WORDS = MAX_HEAD_SIZE / PER_WORD,
};

// One head of one block of queries, against the keys [key_begin, key_end).
typedef struct {
    const AttentionShape* shape;
    KeyRanges ranges;
    int head;
    int64_t query_begin, query_end;
    int64_t key_begin, key_end;
} Task;

// A packed tile of queries. Names ending in _t are transposed: (head_size, QUERIES).
typedef struct {
    int count;
    int32_t first[QUERIES] __attribute__((aligned(64)));  // lanes past `count` repeat the last
    int32_t end[QUERIES];
    Word q_t[HEAD_WORDS * QUERIES];
} QueryTile;

// The keys [begin, end) of a packed tile of keys that a tile of queries can see. Both are even.
typedef struct {
    int begin, end;
} Visible;

const char* attention_describe(void) {
    return PRODUCT_NAME;
}

// Where a head's vector for a token starts, in q-shaped and in kv-shaped tensors.
static int64_t q_offset(const Task* task, int64_t token) {
    return (token * task->shape->heads + task->head) * task->shape->head_size;
}

static int64_t k_offset(const Task* task, int64_t token) {
    const AttentionShape* s = task->shape;
    return (token * s->kv_heads + (s->first_head + task->head) / s->group) * s->head_size;
}

static int64_t v_offset(const Task* task, int64_t token) {
    return k_offset(task, task->shape->tokens + token);
}

// Narrows the keys [key_begin, key_end) to those that the block can see.
static Task make_task(const AttentionShape* shape, KeyRanges ranges, int head, int64_t block,
                      int64_t key_begin, int64_t key_end) {
    Task task = {shape, ranges, head, block * BLOCK, min64((block + 1) * BLOCK, shape->tokens),
                 0,     0};
    task.key_begin = max64(key_begin, ranges.first[task.query_begin]);
    task.key_end = min64(key_end, ranges.end[task.query_end - 1]);
    return task;
}

static double task_flops(const Task* task, bool backward) {
    int64_t pairs = 0;
    for (int64_t i = task->query_begin; i < task->query_end; i++) {
        int64_t first = max64(task->ranges.first[i], task->key_begin);
        pairs += max64(0, min64(task->ranges.end[i], task->key_end) - first);
    }
    return (double)pairs * attention_flops(task->shape->head_size, backward);
}

static void pack_transposed(Word* dst, const floatX* src, const Task* task, int64_t at, int count) {
    int hs = task->shape->head_size;
    int64_t stride = (int64_t)task->shape->heads * hs;
    pack_across(dst, QUERIES, src + q_offset(task, at), 1, stride, hs, hs, count);
}

static void pack_queries(QueryTile* tile, const floatX* q, const Task* task, int64_t at) {
    tile->count = (int)min64(QUERIES, task->query_end - at);
    for (int i = 0; i < QUERIES; i++) {
        int64_t query = at + min64(i, tile->count - 1);
        tile->first[i] = task->ranges.first[query];
        tile->end[i] = task->ranges.end[query];
    }
    pack_transposed(tile->q_t, q, task, at, tile->count);
}

static Visible visible_keys(const QueryTile* tile, int64_t key, int keys) {
    int begin = (int)clamp64(tile->first[0] - key, 0, keys);
    int end = (int)clamp64(tile->end[QUERIES - 1] - key, 0, keys);
    return begin < end ? (Visible){begin & ~1, (end + 1) & ~1} : (Visible){0, 0};
}

// A head's rows lie far apart, where the hardware does not foresee them. So each tile of queries
// asks for its share of the KEYS rows from `key` on, in a kv-shaped tensor.
INLINE void prefetch(const void* kv, int element_bytes, const Task* task, int64_t key, int tile) {
    const int64_t first = key + tile * (KEYS / TILES);
    for (int64_t j = first; j < min64(first + KEYS / TILES, task->key_end); j++) {
        for (int at = 0; at < task->shape->head_size * element_bytes; at += 64) {
            __builtin_prefetch((const char*)kv + k_offset(task, j) * element_bytes + at, 0, 2);
            __builtin_prefetch((const char*)kv + v_offset(task, j) * element_bytes + at, 0, 2);
        }
    }
}

// out (visible keys, QUERIES) = rows (keys, head_size) x_t: the scores, and their gradient.
static void keys_by_queries(float* out, const Word* rows, const Word* x_t, Visible seen, int hs) {
    int words = hs / PER_WORD;
    tile_product((Product){out, QUERIES, NULL, rows + seen.begin * words, words, 1, x_t, QUERIES,
                           seen.end - seen.begin, QUERIES, words});
}

// out_t (head_size, QUERIES) = keep out_t + rows^T weights: the output, and dq.
static void sum_over_keys(float* out_t, const float* keep, const Word* rows, const Word* weights,
                          Visible seen, int hs) {
    tile_product((Product){out_t, QUERIES, keep, rows + seen.begin / PER_WORD * hs, 1, hs, weights,
                           QUERIES, hs, QUERIES, (seen.end - seen.begin) / PER_WORD});
}

// s = K Q^T for the visible keys of the tile that starts at `key`, and -inf outside the ranges.
static void scores(float* s, const Word* k, const QueryTile* tile, int64_t key, Visible seen,
                   int hs) {
    keys_by_queries(s, k, tile->q_t, seen, hs);
    if (key + seen.begin >= tile->first[QUERIES - 1] && key + seen.end <= tile->end[0]) {
        return;
    }
    for (int i = 0; i < QUERIES; i += LANES) {
        vec_int first = (vec_int)load(tile->first + i);
        vec_int end = (vec_int)load(tile->end + i);
        for (int j = seen.begin; j < seen.end; j++) {
            float* at = s + (j - seen.begin) * QUERIES + i;
            int32_t index = (int32_t)(key + j);
            store(at, blend((first <= index) & (end > index), load(at), splat(-INFINITY)));
        }
    }
}

// ---------------------------------------------------------------------------------------------
// Forward

typedef struct {
    QueryTile queries;
    float max[QUERIES], sum[QUERIES];  // of the scaled scores so far, and of 2^(score - max)
    float out_t[MAX_HEAD_SIZE * QUERIES];
} ForwardTile;

typedef struct {
    ForwardTile tiles[TILES];
    Word k[KEYS * HEAD_WORDS], v[KEYS * HEAD_WORDS];
    float s[KEYS * QUERIES];
    float keep[QUERIES];
} ForwardScratch;

// Turns s into the words of P = 2^(s scale - max), in place, under a maximum that may have grown.
// What was summed under the old maximum must shrink by `keep`.
static void online_softmax(float* s, float* keep, ForwardTile* tile, int keys, float scale) {
    for (int i = 0; i < QUERIES; i += LANES) {
        vec top[2] = {splat(-INFINITY), splat(-INFINITY)};
        for (int j = 0; j < keys; j += 2) {
            top[0] = vec_max(top[0], load(s + j * QUERIES + i));
            top[1] = vec_max(top[1], load(s + (j + 1) * QUERIES + i));
        }
        vec old_max = load(tile->max + i);
        vec max = vec_max(old_max, vec_max(top[0], top[1]) * scale);
        vec base = blend(max == -INFINITY, splat(0), max);  // no key yet: avoid -inf - -inf
        vec sum = splat(0);
        for (int j = 0; j < keys; j += PER_WORD) {
            vec p[PER_WORD];
            for (int w = 0; w < PER_WORD; w++) {
                p[w] = vec_exp2(load(s + (j + w) * QUERIES + i) * scale - base);
                sum += p[w];
            }
            store(s + j / PER_WORD * QUERIES + i, words_across(p));
        }
        vec shrink = vec_exp2(old_max - base);
        store(keep + i, shrink);
        store(tile->max + i, max);
        store(tile->sum + i, load(tile->sum + i) * shrink + sum);
    }
}

static void forward_task(float* out, float* lse, const floatX* q, const floatX* kv,
                         const Task* task) {
    static_assert(sizeof(ForwardScratch) <= THREAD_SCRATCH_BYTES, "scratch is too small");
    ForwardScratch* w = thread_scratch();
    int hs = task->shape->head_size;
    int64_t kv_stride = (int64_t)task->shape->kv_heads * hs;
    float scale = LOG2E / sqrtf((float)hs);
    int tiles = (int)ceil_div(task->query_end - task->query_begin, QUERIES);

    for (int t = 0; t < tiles; t++) {
        ForwardTile* tile = &w->tiles[t];
        pack_queries(&tile->queries, q, task, task->query_begin + t * QUERIES);
        for (int i = 0; i < QUERIES; i++) {
            tile->max[i] = -INFINITY;
            tile->sum[i] = 0;
        }
        memset(tile->out_t, 0, sizeof(float) * hs * QUERIES);
    }

    for (int64_t key = task->key_begin; key < task->key_end; key += KEYS) {
        int keys = (int)min64(KEYS, task->key_end - key);
        int padded = (keys + 1) & ~1;
        pack_along(w->k, hs / PER_WORD, kv + k_offset(task, key), kv_stride, keys, padded, hs);
        pack_across(w->v, hs, kv + v_offset(task, key), kv_stride, 1, keys, padded, hs);
        for (ForwardTile* tile = w->tiles; tile < w->tiles + tiles; tile++) {
            prefetch(kv, sizeof(floatX), task, key + KEYS, (int)(tile - w->tiles));
            Visible seen = visible_keys(&tile->queries, key, keys);
            if (seen.begin < seen.end) {
                scores(w->s, w->k, &tile->queries, key, seen, hs);
                online_softmax(w->s, w->keep, tile, seen.end - seen.begin, scale);
                sum_over_keys(tile->out_t, w->keep, w->v, (const Word*)w->s, seen, hs);
            }
        }
        heartbeat(0);
    }

    for (int64_t query = task->query_begin; query < task->query_end; query++) {
        const ForwardTile* tile = &w->tiles[(query - task->query_begin) / QUERIES];
        int64_t i = query % QUERIES;
        float normalize = tile->sum[i] == 0 ? 0 : 1 / tile->sum[i];
        float* row = out + q_offset(task, query);
        for (int d = 0; d < hs; d++) {
            row[d] = tile->out_t[d * QUERIES + i] * normalize;
        }
        lse[query * task->shape->heads + task->head] = (tile->max[i] + log2f(tile->sum[i])) * LN2;
    }
    heartbeat(task_flops(task, false));
}

void attention_forward(float* out, float* lse, const floatX* q, const floatX* kv, KeyRanges ranges,
                       const AttentionShape* shape) {
    trace_attention("attention forward", ranges, shape);
    // Late queries see the most keys, so they go first, and the short tasks fill in at the end.
#pragma omp parallel for schedule(dynamic)
    for (int64_t i = ceil_div(shape->tokens, BLOCK) * shape->heads - 1; i >= 0; i--) {
        int head = (int)(i % shape->heads);
        Task task = make_task(shape, ranges, head, i / shape->heads, 0, shape->tokens);
        forward_task(out, lse, q, kv, &task);
    }
    trace_end(TRACK_COMPUTE);
}

void attention_merge(float* out, float* lse, const float* block_out, const float* block_lse,
                     const AttentionShape* shape) {
    int hs = shape->head_size;
#pragma omp parallel for
    for (int64_t i = 0; i < shape->tokens * shape->heads; i++) {
        if (block_lse[i] == -INFINITY) {
            continue;
        }
        float max = fmaxf(lse[i], block_lse[i]);
        float mine = expf(lse[i] - max);
        float theirs = expf(block_lse[i] - max);
        float normalize = 1 / (mine + theirs);
        for (int64_t d = i * hs; d < (i + 1) * hs; d++) {
            out[d] = (mine * out[d] + theirs * block_out[d]) * normalize;
        }
        lse[i] = max + logf(mine + theirs);
    }
}

// ---------------------------------------------------------------------------------------------
// Backward

typedef struct {
    QueryTile queries;
    float lse[QUERIES], delta[QUERIES];
    Word dout_t[HEAD_WORDS * QUERIES];
    Word q[QUERIES * HEAD_WORDS], dout[QUERIES * HEAD_WORDS];
    float dq_t[MAX_HEAD_SIZE * QUERIES];
} BackwardTile;

typedef struct {
    BackwardTile tiles[TILES];
    Word k[KEYS * HEAD_WORDS], v[KEYS * HEAD_WORDS], k_across[KEYS * HEAD_WORDS];
    float dk[KEYS * MAX_HEAD_SIZE], dv[KEYS * MAX_HEAD_SIZE];
    Word p[KEYS * QUERIES], ds[KEYS * QUERIES], ds_across[KEYS * QUERIES];
    float ones[MAX_HEAD_SIZE];
} BackwardScratch;

typedef struct {
    float *dq, *dkv;
    const floatX *dout, *q, *kv;
    const float *delta, *lse;
} BackwardArgs;

static void pack_backward_tile(BackwardTile* tile, const BackwardArgs* args, const Task* task,
                               int64_t at) {
    int hs = task->shape->head_size;
    int pitch = (int)round_up(hs, LANES);
    int64_t stride = (int64_t)task->shape->heads * hs;
    pack_queries(&tile->queries, args->q, task, at);
    int count = tile->queries.count;
    pack_transposed(tile->dout_t, args->dout, task, at, count);
    pack_across(tile->q, pitch, args->q + q_offset(task, at), stride, 1, count, QUERIES, hs);
    pack_across(tile->dout, pitch, args->dout + q_offset(task, at), stride, 1, count, QUERIES, hs);
    for (int i = 0; i < QUERIES; i++) {
        // An lse of +inf makes P = 0, for lanes past the end and for queries that saw no key.
        int64_t index = (at + i) * task->shape->heads + task->head;
        bool real = i < count && args->lse[index] != -INFINITY;
        tile->lse[i] = real ? args->lse[index] * LOG2E : INFINITY;
        tile->delta[i] = real ? args->delta[index] : 0;
    }
    memset(tile->dq_t, 0, sizeof(float) * hs * QUERIES);
}

// In place, turns scores into P and dP into dS, as words for the sums over queries. Returns dS as
// words for the sum over keys, which are the same ones where a word is one value.
static const Word* softmax_backward(BackwardScratch* w, const BackwardTile* tile, int keys,
                                    float scale) {
    for (int i = 0; i < QUERIES; i += LANES) {
        vec lse = load(tile->lse + i);
        vec delta = load(tile->delta + i);
        for (int j = 0; j < keys; j += PER_WORD) {
            vec ds[PER_WORD];
            for (int k = 0; k < PER_WORD; k++) {
                int row = (j + k) * QUERIES;
                vec p = vec_exp2(load(w->p + row + i) * scale - lse);
                ds[k] = p * (load(w->ds + row + i) - delta);
                store_along(w->p + row, i, p);
                store_along(w->ds + row, i, ds[k]);
            }
            if (PER_WORD > 1) {
                store(w->ds_across + j / PER_WORD * QUERIES + i, words_across(ds));
            }
        }
    }
    return PER_WORD > 1 ? w->ds_across : w->ds;
}

// out (visible keys, pitch) += weights (keys, QUERIES) rows: dK and dV.
static void sum_over_queries(float* out, const float* ones, const Word* weights, const Word* rows,
                             Visible seen, int pitch) {
    tile_product((Product){out + seen.begin * pitch, pitch, ones, weights, QUERIES, 1, rows, pitch,
                           seen.end - seen.begin, pitch, QUERIES / PER_WORD});
}

static void backward_task(const BackwardArgs* args, const Task* task) {
    static_assert(sizeof(BackwardScratch) <= THREAD_SCRATCH_BYTES, "scratch is too small");
    BackwardScratch* w = thread_scratch();
    int hs = task->shape->head_size;
    int pitch = (int)round_up(hs, LANES);
    int64_t kv_stride = (int64_t)task->shape->kv_heads * hs;
    float scale = 1 / sqrtf((float)hs);
    int tiles = (int)ceil_div(task->query_end - task->query_begin, QUERIES);

    for (int d = 0; d < MAX_HEAD_SIZE; d++) {
        w->ones[d] = 1;
    }
    for (int t = 0; t < tiles; t++) {
        pack_backward_tile(&w->tiles[t], args, task, task->query_begin + t * QUERIES);
    }

    for (int64_t key = task->key_begin; key < task->key_end; key += KEYS) {
        int keys = (int)min64(KEYS, task->key_end - key);
        int padded = (keys + 1) & ~1;
        const floatX* k = args->kv + k_offset(task, key);
        const floatX* v = args->kv + v_offset(task, key);
        pack_along(w->k, hs / PER_WORD, k, kv_stride, keys, padded, hs);
        pack_along(w->v, hs / PER_WORD, v, kv_stride, keys, padded, hs);
        const Word* k_across = PER_WORD > 1 ? w->k_across : w->k;
        if (PER_WORD > 1) {
            pack_across(w->k_across, hs, k, kv_stride, 1, keys, padded, hs);
        }
        memset(w->dk, 0, sizeof(float) * padded * pitch);
        memset(w->dv, 0, sizeof(float) * padded * pitch);

        for (BackwardTile* tile = w->tiles; tile < w->tiles + tiles; tile++) {
            prefetch(args->kv, sizeof(floatX), task, key + KEYS, (int)(tile - w->tiles));
            prefetch(args->dkv, sizeof(float), task, key, (int)(tile - w->tiles));
            Visible seen = visible_keys(&tile->queries, key, keys);
            if (seen.begin < seen.end) {
                scores((float*)w->p, w->k, &tile->queries, key, seen, hs);
                keys_by_queries((float*)w->ds, w->v, tile->dout_t, seen, hs);
                const Word* ds = softmax_backward(w, tile, seen.end - seen.begin, scale * LOG2E);
                sum_over_queries(w->dv, w->ones, w->p, tile->dout, seen, pitch);
                sum_over_queries(w->dk, w->ones, w->ds, tile->q, seen, pitch);
                sum_over_keys(tile->dq_t, w->ones, k_across, ds, seen, hs);
            }
        }

        float* dk = args->dkv + k_offset(task, key);
        float* dv = args->dkv + v_offset(task, key);
        for (int j = 0; j < keys; j++) {
            for (int d = 0; d < hs; d++) {
                dk[j * kv_stride + d] += w->dk[j * pitch + d] * scale;
                dv[j * kv_stride + d] += w->dv[j * pitch + d];
            }
        }
        heartbeat(0);
    }

    for (int64_t query = task->query_begin; query < task->query_end; query++) {
        const BackwardTile* tile = &w->tiles[(query - task->query_begin) / QUERIES];
        float* row = args->dq + q_offset(task, query);
        for (int d = 0; d < hs; d++) {
            row[d] += tile->dq_t[d * QUERIES + query % QUERIES] * scale;
        }
    }
    heartbeat(task_flops(task, true));
}

// A task adds to the dq of its block and to the dK and dV of its span of keys. The grid of blocks
// and spans is therefore walked one diagonal at a time: tasks on a diagonal share neither, so they
// need no atomics, and every sum has one order, whatever the number of threads.
void attention_backward(float* dq, float* dkv, const floatX* dout, const float* delta,
                        const float* lse, const floatX* q, const floatX* kv, KeyRanges ranges,
                        const AttentionShape* shape) {
    BackwardArgs args = {dq, dkv, dout, q, kv, delta, lse};
    int64_t span = clamp64(round_up(shape->tokens * shape->kv_heads / 32, KEYS),
                           round_up(BLOCK, KEYS), MAX_SPAN);
    int64_t spans = ceil_div(shape->tokens, span);
    int64_t blocks = ceil_div(shape->tokens, BLOCK);
    trace_attention("attention backward", ranges, shape);
#pragma omp parallel
    for (int64_t diagonal = 0; diagonal < blocks; diagonal++) {
#pragma omp for schedule(dynamic)
        for (int64_t i = 0; i < spans * shape->kv_heads; i++) {
            int64_t key = i / shape->kv_heads * span;
            int64_t block = (key / BLOCK + diagonal) % blocks;
            int first = (int)(i % shape->kv_heads) * shape->group - shape->first_head;
            int end = (int)min64(first + shape->group, shape->heads);
            for (int head = (int)max64(first, 0); head < end; head++) {
                Task task = make_task(shape, ranges, head, block, key, key + span);
                if (task.key_begin < task.key_end) {
                    backward_task(&args, &task);
                }
            }
        }
    }
    trace_end(TRACK_COMPUTE);
}

void attention_delta(float* delta, const floatX* dout, const floatX* out, int64_t count,
                     int head_size) {
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t d = i * head_size; d < (i + 1) * head_size; d++) {
            sum += x_to_float(dout[d]) * x_to_float(out[d]);
        }
        delta[i] = sum;
    }
}
