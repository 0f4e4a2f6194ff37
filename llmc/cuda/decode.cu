// Attention of one query on a GPU. One query would fill only one row of a tensor core's tile, and
// the memory's bandwidth is the limit anyway. So a thread block takes one head and one split of the
// keys. A few lanes share each key, and each of them loads 16 bytes of it.
#include "cuda.cuh"

constexpr int MIN_SPLIT = 256;  // keys

// Each group of `lanes` lanes has its own keys and its own online softmax. They merge at the end.
__global__ void decode_kernel(float* partials, const floatX* q, const floatX* kv, int64_t keys,
                              AttentionShape s, int64_t pitch, int64_t width, int lanes) {
    __shared__ float maxima[THREADS], sums[THREADS], outs[THREADS * PACK];
    const int head = (int)blockIdx.x;
    const int64_t end = keys * (blockIdx.y + 1) / gridDim.y;
    const int groups = THREADS / lanes;
    const int group = (int)threadIdx.x / lanes;
    const int d = PACK * ((int)threadIdx.x % lanes);
    const floatX* k = kv + (s.first_head + head) / s.group * s.head_size + d;
    const Pack query = d < s.head_size ? load(q + head * s.head_size + d) : Pack{};

    float max = -INFINITY;
    float sum = 0;
    Pack out = {};
    for (int64_t first = keys * blockIdx.y / gridDim.y; first < end; first += groups) {
        const int64_t key = first + group;
        const bool in_bounds = key < end && d < s.head_size;
        const Pack x = in_bounds ? load(k + key * pitch) : Pack{};
        const Pack v = in_bounds ? load(k + key * pitch + pitch / 2) : Pack{};
        const float dot = warp_sum(sum_of(each([&](int i) { return query[i] * x[i]; })), lanes);
        const float score = key < end ? dot / sqrtf((float)s.head_size) : -INFINITY;
        const float new_max = fmaxf(max, score);
        const float rescale = expf(max - finite_or_zero(new_max));
        const float weight = expf(score - finite_or_zero(new_max));
        out = each([&](int i) { return out[i] * rescale + weight * v[i]; });
        sum = sum * rescale + weight;
        max = new_max;
    }
    if (d == 0) {
        maxima[group] = max;
        sums[group] = sum;
    }
    UNROLLED for (int i = 0; i < PACK; i++) {
        outs[PACK * threadIdx.x + i] = out[i];
    }
    __syncthreads();

    // Thread i now computes column i of the result, and the thread after the last column the lse.
    const int column = (int)threadIdx.x;
    if (column > s.head_size) {
        return;
    }
    for (int g = 0; g < groups; g++) {
        max = fmaxf(max, maxima[g]);
    }
    float total = 0;
    float value = 0;
    for (int g = 0; g < groups; g++) {
        const float weight = expf(maxima[g] - finite_or_zero(max));
        total += weight * sums[g];
        value += column < s.head_size ? weight * outs[g * lanes * PACK + column] : 0;
    }
    float* row = partials + (blockIdx.y * s.heads + head) * width;
    if (column == s.head_size) {
        row[column] = max + logf(total);
    } else {
        row[column] = total == 0 ? 0 : value / total;
    }
}

// The heads of a split are neighbours in the grid, so those of one KV head share it in the cache.
int attention_decode(float* partials, const floatX* q, const floatX* kv, int64_t keys,
                     const AttentionShape* shape) {
    const int splits = (int)clamp64(keys / MIN_SPLIT, 1, DECODE_SPLITS);
    LAUNCH(decode_kernel, dim3(shape->heads, splits), partials, q, kv, keys, *shape,
           kv_width(shape), partial_width(shape->head_size), lanes_for_head(shape->head_size));
    return splits;
}

// A thread block has one head, and a thread one column of it, as above.
__global__ void merge_kernel(float* merged, const float* partials, int count, int64_t pitch,
                             int head_size, int64_t width) {
    const float* rows = partials + blockIdx.x * width;
    const int column = (int)threadIdx.x;
    float max = -INFINITY;
    for (int i = 0; i < count; i++) {
        max = fmaxf(max, rows[i * pitch + head_size]);
    }
    float total = 0;
    float value = 0;
    for (int i = 0; i < count; i++) {
        const float weight = expf(rows[i * pitch + head_size] - finite_or_zero(max));
        total += weight;
        value += weight * rows[i * pitch + column];
    }
    if (column == head_size) {
        merged[blockIdx.x * width + column] = max + logf(total);
    } else {
        merged[blockIdx.x * width + column] = total == 0 ? 0 : value / total;
    }
}

void attention_merge(float* merged, const float* partials, int count, int64_t pitch, int heads,
                     int head_size) {
    LAUNCH_WITH(merge_kernel, heads, head_size + 1, 0, merged, partials, count, pitch, head_size,
                partial_width(head_size));
}
