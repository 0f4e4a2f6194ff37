// Attention of one query on the CPU. It reads each key and value once and does little with them, so
// the memory's bandwidth is its limit. A thread therefore streams whole rows of the cache, with all
// their heads, and prefetches the next rows while it works.
#include <float.h>

#include "simd.h"

enum { MIN_SPLIT = 128 };  // the fewest keys in a thread's task
enum { KEYS = 8 };         // the keys in one step of its loop

// The online softmax of one head, in base 2.
typedef struct {
    float q[MAX_HEAD_SIZE], out[MAX_HEAD_SIZE];  // q is scaled, and both are padded with zeros
    float max, sum;
} HeadState;

// A head's view of the next KEYS rows of the cache. While it works on a key, it prefetches `share`
// elements of the rows after them. Prefetches in larger bursts would stall the arithmetic.
typedef struct {
    const floatX *k, *v;
    int64_t pitch;
    const floatX* ahead;
    int64_t share;
} HeadRows;

// `keys` and `size` are constants in the copies that matter, so these loops unroll.
INLINE void attend(HeadState* h, HeadRows rows, const int keys, const int size) {
    float p[KEYS + LANES] = {0};  // padded to whole vectors
    float max = h->max;
    for (int j = 0; j < keys; j++) {
        prefetch_x(rows.ahead + j * rows.share, rows.share);
        vec products = splat(0);
        for (int d = 0; d < size; d += LANES) {
            products += load(h->q + d) * load_x(rows.k + j * rows.pitch + d, size - d);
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
            values += p[j] * load_x(rows.v + j * rows.pitch + d, size - d);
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

    const int64_t share = ceil_div(pitch, s->heads);
    for (int64_t key = 0; key < keys; key += KEYS) {
        for (int h = 0; h < s->heads; h++) {
            const floatX* k = kv + key * pitch + (s->first_head + h) / s->group * size;
            const floatX* ahead = kv + (key + KEYS) * pitch + h * KEYS * share;
            const HeadRows rows = {k, k + pitch / 2, pitch, ahead, share};
            if (key + KEYS <= keys && size == 64) {
                attend(&heads[h], rows, KEYS, 64);
            } else if (key + KEYS <= keys && size == 128) {
                attend(&heads[h], rows, KEYS, 128);
            } else {
                attend(&heads[h], rows, (int)min64(KEYS, keys - key), size);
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
