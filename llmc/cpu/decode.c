// Attention of one query on the CPU. It reads each key and value once and does little with them, so
// the memory's bandwidth is its limit. A thread therefore streams whole rows of the cache, with all
// their heads, and prefetches the next rows while it works.
#include <float.h>

#include "simd.h"

enum {
    MIN_SPLIT = 128,
    KEYS = 8
};  // the keys of a thread's task, and those of one step of its loop

// The online softmax of one head, in base 2.
typedef struct {
    float q[MAX_HEAD_SIZE], out[MAX_HEAD_SIZE];  // q is scaled, and both are padded with zeros
    float max, sum;
} HeadState;

// `keys` and `size` are constants in the copies that matter, so these loops unroll.
INLINE void attend(HeadState* h, const floatX* k, const floatX* v, int64_t pitch, const int keys,
                   const int size) {
    float p[KEYS + LANES] = {0};  // padded to whole vectors
    float max = h->max;
    for (int j = 0; j < keys; j++) {
        vec products = splat(0);
        for (int d = 0; d < size; d += LANES) {
            products += load(h->q + d) * load_x(k + j * pitch + d, size - d);
        }
        p[j] = vec_sum(products);
        max = p[j] > max ? p[j] : max;
    }
    for (int j = 0; j < keys; j += LANES) {
        store(p + j, vec_exp2(load(p + j) - max));
    }
    const float rescale = max > h->max ? exp2f(h->max - max) : 1;
    float sum = 0;
    for (int j = 0; j < keys; j++) {
        sum += p[j];
    }
    h->sum = h->sum * rescale + sum;
    h->max = max;
    for (int d = 0; d < size; d += LANES) {
        vec values = splat(0);
        for (int j = 0; j < keys; j++) {
            values += p[j] * load_x(v + j * pitch + d, size - d);
        }
        store(h->out + d, load(h->out + d) * rescale + values);
    }
}

static void attend_to_split(float* partial, const floatX* q, const floatX* kv, int64_t keys,
                            const AttentionShape* s) {
    const int size = s->head_size;
    const int64_t pitch = kv_width(s);
    HeadState* heads = HOST_ALLOC(HeadState, s->heads);
    for (int h = 0; h < s->heads; h++) {
        heads[h].max = -INFINITY;
        for (int d = 0; d < size; d++) {
            heads[h].q[d] = x_to_float(q[h * size + d]) * LOG2E / sqrtf((float)size);
        }
    }

    const int64_t share = ceil_div(KEYS * pitch, s->heads);  // of a step's elements
    for (int64_t key = 0; key < keys; key += KEYS) {
        const floatX* rows = kv + key * pitch;
        for (int h = 0; h < s->heads; h++) {
            prefetch_x(rows + KEYS * pitch + h * share, share);
            const floatX* k = rows + (s->first_head + h) / s->group * size;
            if (key + KEYS <= keys && size == 64) {
                attend(&heads[h], k, k + pitch / 2, pitch, KEYS, 64);
            } else if (key + KEYS <= keys && size == 128) {
                attend(&heads[h], k, k + pitch / 2, pitch, KEYS, 128);
            } else {
                attend(&heads[h], k, k + pitch / 2, pitch, (int)min64(KEYS, keys - key), size);
            }
        }
    }

    for (int h = 0; h < s->heads; h++) {
        float* row = partial + h * partial_width(size);
        for (int d = 0; d < size; d++) {
            row[d] = keys > 0 ? heads[h].out[d] / heads[h].sum : 0;
        }
        row[size] = (heads[h].max + log2f(heads[h].sum)) * LN2;
    }
    free(heads);
}

// The splits do not depend on the number of threads, so neither does the result.
int attention_decode(float* partials, const floatX* q, const floatX* kv, int64_t keys,
                     const AttentionShape* shape) {
    const int splits = (int)clamp64(keys / MIN_SPLIT, 1, DECODE_SPLITS);
#pragma omp parallel for schedule(dynamic)
    for (int split = 0; split < splits; split++) {
        const int64_t first = keys * split / splits;
        const int64_t end = keys * (split + 1) / splits;
        attend_to_split(partials + split * shape->heads * partial_width(shape->head_size), q,
                        kv + first * kv_width(shape), end - first, shape);
    }
    return splits;
}

void attention_merge(float* merged, const float* partials, int count, int64_t pitch, int heads,
                     int head_size) {
    for (int h = 0; h < heads; h++) {
        const float* rows = partials + h * partial_width(head_size);
        float* out = merged + h * partial_width(head_size);
        float max = -FLT_MAX;  // -inf - -inf would be NaN
        for (int i = 0; i < count; i++) {
            max = fmaxf(max, rows[i * pitch + head_size]);
        }
        float sum = 0;
        memset(out, 0, head_size * sizeof(float));
        for (int i = 0; i < count; i++) {
            const float weight = expf(rows[i * pitch + head_size] - max);
            sum += weight;
            for (int d = 0; d < head_size; d++) {
                out[d] += weight * rows[i * pitch + d];
            }
        }
        for (int d = 0; sum > 0 && d < head_size; d++) {
            out[d] /= sum;
        }
        out[head_size] = max + logf(sum);
    }
}
