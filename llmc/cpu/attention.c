// FlashAttention on the CPU. The scores exist only one tile at a time, in the cache.
//
// A tile is 96 keys by 64 queries. Each vector lane has one query, so the softmax over the keys
// never reduces across lanes. A thread packs a block of 512 or 1024 queries once, and then loops
// over the keys. It skips tiles outside the key ranges, and masks only the tiles that the edge of a
// range crosses. Exponentials are in base 2, so the softmax scale includes a factor of log2(e).
#include <float.h>
#include <stdatomic.h>

#include "llmc/comm.h"
#include "simd.h"

enum {
    KEYS = 96,
    QUERIES = 64,
    TILES = 8 * PER_WORD,  // query tiles in a block
    BLOCK = TILES * QUERIES,
    MAX_SPAN = 48 * KEYS,  // the most keys in one task of the backward pass
    QUERY_WORDS = QUERIES / PER_WORD,
    HEAD_WORDS = MAX_HEAD_SIZE / PER_WORD,
};

// A thread's unit of work: one head of one block of queries, with the keys [key_begin, key_end).
typedef struct {
    const AttentionShape* shape;
    const KeyBlock* block;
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

// The part [begin, end) of a tile of keys that a tile of queries can see. Both numbers are even.
typedef struct {
    int begin, end;
} Visible;

// Loops over NR_VECS vectors, where vector v starts at element i. Their instructions are
// independent, which hides the latency of the exponential.
#define EACH_VECTOR(v, i, first) \
    _Pragma("GCC unroll 4") for (int(v) = 0, (i) = (first); (v) < NR_VECS; (v)++, (i) += LANES)

static Workspace workspace;
static void (*on_progress)(double flops);

const char* attention_start(const AttentionOptions* options) {
    if (options->kernels != KERNELS_AUTO || options->atomic_dq) {
        fail("%s chooses among GPU kernels, but this is the CPU build; leave it out, or "
             "build with `make DEVICE=cuda`",
             options->atomic_dq ? "--atomic-dq" : "--attention");
    }
    workspace = workspace_alloc(HUGE_PAGE);
    on_progress = options->on_progress;
    return KERNEL_NAME;
}

void attention_finish(void) {
    free(workspace.memory);
}

// Every thread calls this between tiles, with the FLOPs that it has finished. The main thread lets
// MPI advance the transfers in flight, which is how they overlap attention, and reports progress.
static void poll_and_report(double flops) {
    static _Atomic int64_t unreported;
    if (flops > 0) {
        unreported += (int64_t)flops;
    }
    if (omp_get_thread_num() == 0) {
        mpi_poll();
        if (flops > 0 && on_progress) {
            on_progress((double)atomic_exchange(&unreported, 0));
        }
    }
}

// The offset of the task's head within a row of Q or of the output, and within a row of K and V.
static int64_t q_column(const Task* task) {
    return (int64_t)task->head * task->shape->head_size;
}

static int64_t k_column(const Task* task) {
    const AttentionShape* s = task->shape;
    return (int64_t)(s->first_head + task->head) / s->group * s->head_size;
}

static int64_t v_column(const Task* task) {
    return k_column(task) + kv_width(task->shape) / 2;
}

// The task has block `index` of the queries, and those of [key_begin, key_end) that it can see.
static Task make_task(const AttentionShape* shape, const KeyBlock* block, int head, int64_t index,
                      int64_t key_begin, int64_t key_end) {
    const int64_t begin = index * BLOCK;
    const int64_t end = min64(begin + BLOCK, shape->queries);
    key_begin = max64(key_begin, block->ranges.first[begin]);
    key_end = min64(key_end, block->ranges.end[end - 1]);
    return (Task){shape, block, head, begin, end, key_begin, key_end};
}

static double task_flops(const Task* task, bool backward) {
    const KeyRanges* ranges = &task->block->ranges;
    int64_t pairs = 0;
    for (int64_t i = task->query_begin; i < task->query_end; i++) {
        int64_t first = max64(ranges->first[i], task->key_begin);
        pairs += max64(0, min64(ranges->end[i], task->key_end) - first);
    }
    return (double)pairs * attention_flops(task->shape->head_size, backward);
}

static void pack_queries(QueryTile* tile, const floatX* qkv, const Task* task, int64_t start) {
    const int hs = task->shape->head_size;
    const int64_t pitch = qkv_width(task->shape);
    tile->count = (int)min64(QUERIES, task->query_end - start);
    for (int i = 0; i < QUERIES; i++) {
        int64_t query = start + min64(i, tile->count - 1);
        tile->first[i] = task->block->ranges.first[query];
        tile->end[i] = task->block->ranges.end[query];
    }
    const floatX* q = qkv + start * pitch + q_column(task);
    pack_row_pairs(tile->q_t, QUERIES, q, 1, pitch, hs, hs, tile->count);
}

static Visible visible_keys(const QueryTile* tile, int64_t key, int keys) {
    int begin = (int)clamp64(tile->first[0] - key, 0, keys);
    int end = (int)clamp64(tile->end[QUERIES - 1] - key, 0, keys);
    if (begin >= end) {
        return (Visible){0, 0};
    }
    return (Visible){begin / 2 * 2, (int)round_up(end, 2)};
}

// The rows of one head are far apart, so the hardware prefetcher misses them. Each tile of queries
// therefore prefetches its share of the KEYS rows that start at `key`, in KV or its gradient.
INLINE void prefetch(const void* kv, int64_t pitch, int element_bytes, const Task* task,
                     int64_t key, int tile) {
    const int64_t first = key + tile * (KEYS / TILES);
    for (int64_t j = first; j < min64(first + KEYS / TILES, task->key_end); j++) {
        const char* row = (const char*)kv + j * pitch * element_bytes;
        for (int at = 0; at < task->shape->head_size * element_bytes; at += 64) {
            __builtin_prefetch(row + k_column(task) * element_bytes + at, 0, 2);
            __builtin_prefetch(row + v_column(task) * element_bytes + at, 0, 2);
        }
    }
}

// out (visible keys, QUERIES) = rows (keys, head_size) x_t. This is S^T, or dP^T.
static void keys_by_queries(float* out, const Word* rows, const Word* x_t, Visible seen, int hs) {
    int words = hs / PER_WORD;
    macro_kernel((TileGemm){out, QUERIES, NULL, rows + seen.begin * words, words, 1, x_t, QUERIES,
                            seen.end - seen.begin, QUERIES, words});
}

// out_t (head_size, QUERIES) = rescale out_t + rows^T weights. This is P V.
static void sum_over_keys(float* out_t, const float* rescale, const Word* rows, const Word* weights,
                          Visible seen, int hs) {
    macro_kernel((TileGemm){out_t, QUERIES, rescale, rows + seen.begin / PER_WORD * hs, 1, hs,
                            weights, QUERIES, hs, QUERIES, (seen.end - seen.begin) / PER_WORD});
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
    float max[QUERIES], sum[QUERIES];  // the running maximum, and the sum of 2^(score - max)
    float out_t[MAX_HEAD_SIZE * QUERIES];
} ForwardTile;

typedef struct {
    ForwardTile tiles[TILES];
    Word k[KEYS * HEAD_WORDS], v[KEYS * HEAD_WORDS];
    float s[KEYS * QUERIES];
    float rescale[QUERIES];
} ForwardWorkspace;

// Updates the running maximum, and turns s into P = 2^(s scale - max), packed in place. What was
// summed with the old maximum must be multiplied by `rescale`.
static void online_softmax(float* s, float* rescale, ForwardTile* tile, int keys, float scale) {
    for (int first = 0; first < QUERIES; first += NR_VECS * LANES) {
        vec base[NR_VECS];
        vec sum[NR_VECS];
        EACH_VECTOR(v, i, first) {
            base[v] = splat(-INFINITY);
        }
        for (int j = 0; j < keys; j += 2) {
            EACH_VECTOR(v, i, first + j * QUERIES) {
                base[v] = vec_max(base[v], vec_max(load(s + i), load(s + QUERIES + i)));
            }
        }
        EACH_VECTOR(v, i, first) {
            const vec old_max = load(tile->max + i);
            const vec max = vec_max(old_max, base[v] * scale);
            base[v] = blend(max == -INFINITY, splat(0), max);  // -inf - -inf would be NaN
            sum[v] = splat(0);
            store(rescale + i, vec_exp2(old_max - base[v]));
            store(tile->max + i, max);
        }
        for (int j = 0; j < keys; j += PER_WORD) {
            EACH_VECTOR(v, i, first) {
                vec p[PER_WORD];
                for (int w = 0; w < PER_WORD; w++) {
                    p[w] = vec_exp2(load(s + (j + w) * QUERIES + i) * scale - base[v]);
                    sum[v] += p[w];
                }
                store(s + j / PER_WORD * QUERIES + i, make_row_pairs(p));
            }
        }
        EACH_VECTOR(v, i, first) {
            store(tile->sum + i, load(tile->sum + i) * load(rescale + i) + sum[v]);
        }
    }
}

// Normalizes one query's output, and merges it with that of the earlier blocks of keys.
static void write_output(floatX* out, float* partial_out, float* lse, const ForwardTile* tile,
                         const Task* task, int64_t query) {
    const int64_t i = query % QUERIES;
    const int64_t row = query * task->shape->heads + task->head;
    const float old_lse = task->block->is_first ? -INFINITY : lse[row];
    const float block_lse = (tile->max[i] + log2f(tile->sum[i])) * LN2;
    const float max = fmaxf(fmaxf(old_lse, block_lse), -FLT_MAX);  // -inf - -inf would be NaN
    const float old_weight = expf(old_lse - max);
    const float block_weight = expf(block_lse - max);
    const float total = old_weight + block_weight;
    const float old_scale = old_weight == 0 ? 0 : old_weight / total;
    const float scale = block_weight == 0 ? 0 : block_weight / total / tile->sum[i];
    lse[row] = max + logf(total);

    const int hs = task->shape->head_size;
    for (int64_t d = 0; d < hs; d++) {
        const int64_t at = row * hs + d;
        const float old = task->block->is_first ? 0 : old_scale * partial_out[at];
        const float value = old + scale * tile->out_t[d * QUERIES + i];
        if (task->block->is_last) {
            out[at] = float_to_x(value);
        } else {
            partial_out[at] = value;
        }
    }
}

static void forward_task(floatX* out, float* partial_out, float* lse, const floatX* qkv,
                         const Task* task) {
    static_assert(sizeof(ForwardWorkspace) <= HUGE_PAGE, "the workspace is too small");
    ForwardWorkspace* w = thread_workspace(workspace);
    const KeyBlock* block = task->block;
    int hs = task->shape->head_size;
    float scale = LOG2E / sqrtf((float)hs);
    int tiles = (int)ceil_div(task->query_end - task->query_begin, QUERIES);

    for (int t = 0; t < tiles; t++) {
        ForwardTile* tile = &w->tiles[t];
        pack_queries(&tile->queries, qkv, task, task->query_begin + t * QUERIES);
        for (int i = 0; i < QUERIES; i++) {
            tile->max[i] = -INFINITY;
            tile->sum[i] = 0;
        }
        memset(tile->out_t, 0, sizeof(float) * hs * QUERIES);
    }

    for (int64_t key = task->key_begin; key < task->key_end; key += KEYS) {
        int keys = (int)min64(KEYS, task->key_end - key);
        int padded = (int)round_up(keys, 2);
        const floatX* kv = block->kv + key * block->pitch;
        pack_col_pairs(w->k, hs / PER_WORD, kv + k_column(task), block->pitch, keys, padded, hs);
        pack_row_pairs(w->v, hs, kv + v_column(task), block->pitch, 1, keys, padded, hs);
        for (ForwardTile* tile = w->tiles; tile < w->tiles + tiles; tile++) {
            prefetch(block->kv, block->pitch, sizeof *kv, task, key + KEYS, (int)(tile - w->tiles));
            Visible seen = visible_keys(&tile->queries, key, keys);
            if (seen.begin < seen.end) {
                scores(w->s, w->k, &tile->queries, key, seen, hs);
                online_softmax(w->s, w->rescale, tile, seen.end - seen.begin, scale);
                sum_over_keys(tile->out_t, w->rescale, w->v, (const Word*)w->s, seen, hs);
            }
        }
        poll_and_report(0);
    }

    for (int64_t query = task->query_begin; query < task->query_end; query++) {
        const ForwardTile* tile = &w->tiles[(query - task->query_begin) / QUERIES];
        write_output(out, partial_out, lse, tile, task, query);
    }
    poll_and_report(task_flops(task, false));
}

void attention_forward(floatX* out, float* partial_out, float* lse, const floatX* qkv,
                       const KeyBlock* block, const AttentionShape* shape) {
    // Late queries see the most keys, so they start first. Short tasks then even out the load.
#pragma omp parallel for schedule(dynamic)
    for (int64_t i = ceil_div(shape->queries, BLOCK) * shape->heads - 1; i >= 0; i--) {
        int head = (int)(i % shape->heads);
        Task task = make_task(shape, block, head, i / shape->heads, 0, block->keys);
        forward_task(out, partial_out, lse, qkv, &task);
    }
}

// ---------------------------------------------------------------------------------------------
// Backward

typedef struct {
    QueryTile queries;
    float lse[QUERIES], delta[QUERIES];
    Word dout_t[HEAD_WORDS * QUERIES];
    Word q[QUERIES * HEAD_WORDS], dout[QUERIES * HEAD_WORDS];
    float dq[QUERIES * MAX_HEAD_SIZE];
} BackwardTile;

typedef struct {
    BackwardTile tiles[TILES];
    Word k[KEYS * HEAD_WORDS], v[KEYS * HEAD_WORDS], k_row_pairs[KEYS * HEAD_WORDS];
    float dk[KEYS * MAX_HEAD_SIZE], dv[KEYS * MAX_HEAD_SIZE];
    float s[KEYS * QUERIES], dp[KEYS * QUERIES];
    Word p[KEYS * QUERY_WORDS], ds[KEYS * QUERY_WORDS], ds_row_pairs[KEYS * QUERY_WORDS];
} BackwardWorkspace;

typedef struct {
    float *dq, *dkv;
    const floatX *dout, *qkv;
    const float *delta, *lse;
} BackwardArgs;

static void pack_backward_tile(BackwardTile* tile, const BackwardArgs* args, const Task* task,
                               int64_t start) {
    int hs = task->shape->head_size;
    int pitch = (int)round_up(hs, LANES);
    pack_queries(&tile->queries, args->qkv, task, start);
    int count = tile->queries.count;
    const floatX* q = args->qkv + start * qkv_width(task->shape) + q_column(task);
    const floatX* dout = args->dout + start * q_width(task->shape) + q_column(task);
    pack_row_pairs(tile->dout_t, QUERIES, dout, 1, q_width(task->shape), hs, hs, count);
    pack_row_pairs(tile->q, pitch, q, qkv_width(task->shape), 1, count, QUERIES, hs);
    pack_row_pairs(tile->dout, pitch, dout, q_width(task->shape), 1, count, QUERIES, hs);
    for (int i = 0; i < QUERIES; i++) {
        // An lse of +inf makes P = 0, for lanes past the end and for queries that see no key.
        int64_t index = (start + i) * task->shape->heads + task->head;
        bool valid = i < count && args->lse[index] != -INFINITY;
        tile->lse[i] = valid ? args->lse[index] * LOG2E : INFINITY;
        tile->delta[i] = valid ? args->delta[index] : 0;
    }
    memset(tile->dq, 0, sizeof(float) * QUERIES * pitch);
}

// Computes P and dS for the visible keys, packed for the sums over queries. Returns dS packed for
// the sum over keys, which is the same memory if a word is one float.
static const Word* softmax_backward(BackwardWorkspace* w, const BackwardTile* tile, int64_t key,
                                    Visible seen, int hs, float scale) {
    scores(w->s, w->k, &tile->queries, key, seen, hs);
    keys_by_queries(w->dp, w->v, tile->dout_t, seen, hs);
    for (int j = 0; j < seen.end - seen.begin; j += PER_WORD) {
#pragma GCC unroll 4
        for (int i = 0; i < QUERIES; i += LANES) {
            vec ds[PER_WORD];
            for (int k = 0; k < PER_WORD; k++) {
                const int at = (j + k) * QUERIES + i;
                vec p = vec_exp2_for(load(w->s + at) * scale - load(tile->lse + i), PER_WORD > 1);
                ds[k] = p * (load(w->dp + at) - load(tile->delta + i));
                store_col_pairs(w->p + (j + k) * QUERY_WORDS, i, p);
                store_col_pairs(w->ds + (j + k) * QUERY_WORDS, i, ds[k]);
            }
            if (PER_WORD > 1) {
                store(w->ds_row_pairs + j / PER_WORD * QUERIES + i, make_row_pairs(ds));
            }
        }
    }
    return PER_WORD > 1 ? w->ds_row_pairs : w->ds;
}

// out (visible keys, pitch) += weights (keys, QUERIES) rows. This is dS^T Q, or P^T dout.
static void sum_over_queries(float* out, const Word* weights, const Word* rows, Visible seen,
                             int pitch) {
    macro_kernel((TileGemm){out + seen.begin * pitch, pitch, ONES, weights, QUERY_WORDS, 1, rows,
                            pitch, seen.end - seen.begin, pitch, QUERY_WORDS});
}

static void backward_task(const BackwardArgs* args, const Task* task) {
    static_assert(sizeof(BackwardWorkspace) <= HUGE_PAGE, "the workspace is too small");
    BackwardWorkspace* w = thread_workspace(workspace);
    int hs = task->shape->head_size;
    int pitch = (int)round_up(hs, LANES);
    const floatX* kv = task->block->kv;
    int64_t kv_stride = task->block->pitch;
    int64_t dkv_stride = kv_width(task->shape);
    float scale = 1 / sqrtf((float)hs);
    int tiles = (int)ceil_div(task->query_end - task->query_begin, QUERIES);

    for (int t = 0; t < tiles; t++) {
        pack_backward_tile(&w->tiles[t], args, task, task->query_begin + t * QUERIES);
    }

    for (int64_t key = task->key_begin; key < task->key_end; key += KEYS) {
        int keys = (int)min64(KEYS, task->key_end - key);
        int padded = (int)round_up(keys, 2);
        const floatX* k = kv + key * kv_stride + k_column(task);
        const floatX* v = kv + key * kv_stride + v_column(task);
        pack_col_pairs(w->k, hs / PER_WORD, k, kv_stride, keys, padded, hs);
        pack_col_pairs(w->v, hs / PER_WORD, v, kv_stride, keys, padded, hs);
        pack_row_pairs(w->k_row_pairs, pitch, k, kv_stride, 1, keys, padded, hs);
        memset(w->dk, 0, sizeof(float) * padded * pitch);
        memset(w->dv, 0, sizeof(float) * padded * pitch);

        for (BackwardTile* tile = w->tiles; tile < w->tiles + tiles; tile++) {
            prefetch(kv, kv_stride, sizeof(floatX), task, key + KEYS, (int)(tile - w->tiles));
            prefetch(args->dkv, dkv_stride, sizeof(float), task, key, (int)(tile - w->tiles));
            Visible seen = visible_keys(&tile->queries, key, keys);
            if (seen.begin < seen.end) {
                const Word* ds = softmax_backward(w, tile, key, seen, hs, scale * LOG2E);
                sum_over_queries(w->dv, w->p, tile->dout, seen, pitch);
                sum_over_queries(w->dk, w->ds, tile->q, seen, pitch);
                macro_kernel((TileGemm){tile->dq, pitch, ONES, ds, 1, QUERIES,  // dQ += dS K
                                        w->k_row_pairs + seen.begin / PER_WORD * pitch, pitch,
                                        QUERIES, pitch, (seen.end - seen.begin) / PER_WORD});
            }
        }

        float* dk = args->dkv + key * dkv_stride + k_column(task);
        float* dv = args->dkv + key * dkv_stride + v_column(task);
        for (int j = 0; j < keys; j++) {
            for (int d = 0; d < hs; d++) {
                dk[j * dkv_stride + d] += w->dk[j * pitch + d] * scale;
                dv[j * dkv_stride + d] += w->dv[j * pitch + d];
            }
        }
        poll_and_report(0);
    }

    for (int64_t query = task->query_begin; query < task->query_end; query++) {
        const BackwardTile* tile = &w->tiles[(query - task->query_begin) / QUERIES];
        float* row = args->dq + query * q_width(task->shape) + q_column(task);
        for (int d = 0; d < hs; d++) {
            row[d] += tile->dq[query % QUERIES * pitch + d] * scale;
        }
    }
    poll_and_report(task_flops(task, true));
}

// A task adds to dq of its block of queries, and to dK and dV of its span of keys. So the grid of
// blocks and spans is computed one diagonal at a time. Tasks on a diagonal never write the same
// memory, so they need no atomics, and the order of each sum is the same on any number of threads.
static void add_gradients(const BackwardArgs* args, const KeyBlock* keys,
                          const AttentionShape* shape) {
    // Aim for 16 tasks on a diagonal. Spans are longer than blocks, so no two get the same block.
    int64_t span = round_up(min64(shape->queries, keys->keys) * shape->kv_heads / 16, KEYS);
    span = clamp64(span, round_up(BLOCK, KEYS), MAX_SPAN);
    int64_t spans = ceil_div(keys->keys, span);
    int64_t diagonals = ceil_div(max64(shape->queries, keys->keys), BLOCK);
#pragma omp parallel
    for (int64_t diagonal = 0; diagonal < diagonals; diagonal++) {
#pragma omp for schedule(dynamic)
        for (int64_t i = 0; i < spans * shape->kv_heads; i++) {
            int64_t key = i / shape->kv_heads * span;
            int64_t block = (key / BLOCK + diagonal) % diagonals;
            if (block * BLOCK >= shape->queries) {
                continue;
            }
            // The query heads that share this KV head run one after the other.
            int first = (int)(i % shape->kv_heads) * shape->group - shape->first_head;
            int end = (int)min64(first + shape->group, shape->heads);
            for (int head = (int)max64(first, 0); head < end; head++) {
                Task task = make_task(shape, keys, head, block, key, key + span);
                if (task.key_begin < task.key_end) {
                    backward_task(args, &task);
                }
            }
        }
    }
}

void attention_backward(floatX* dqkv, float* partial_dq, float* dkv, const floatX* dout,
                        const float* delta, const float* lse, const floatX* qkv,
                        const KeyBlock* block, const AttentionShape* shape) {
    const int64_t Q = q_width(shape);
    const int64_t KV = kv_width(shape);
    if (block->is_first) {
        device_fill(partial_dq, 0, shape->queries * Q * (int64_t)sizeof(float));
    }
    device_fill(dkv, 0, block->keys * KV * (int64_t)sizeof(float));
    add_gradients(&(BackwardArgs){partial_dq, dkv, dout, qkv, delta, lse}, block, shape);
    if (block->is_last) {
        copy_rows(x_rows(dqkv, Q + KV), float_rows(partial_dq, Q), shape->queries, Q);
    }
    if (block->is_first && block->is_last) {
        copy_rows(x_rows(dqkv + Q, Q + KV), float_rows(dkv, KV), block->keys, KV);
    }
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
