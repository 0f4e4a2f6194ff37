// The gradients that are sums over tokens: of biases, of a norm's gain, and of an embedding table.
//
// Atomic adds would make them differ from run to run. Instead a lane owns a pack of columns, the
// warps of a block take turns at the tokens, and their sums are added up in order.
#include "kernels.cuh"

constexpr int COLUMNS = WARP * PACK;  // of a block, chosen by blockIdx.y

DEVICE int64_t my_columns() {
    return (int64_t)blockIdx.y * COLUMNS + lane_id() * PACK;
}

// Adds up the warps' packs. Thread i gets the block's column i, if there is one.
DEVICE float sum_over_warps(const Pack& mine) {
    __shared__ float sums[WARPS][PACK][WARP + WARP / PACK];  // padded against bank conflicts
    __syncthreads();
    UNROLLED for (int i = 0; i < PACK; i++) {
        sums[warp_id()][i][lane_id()] = mine[i];
    }
    __syncthreads();
    float total = 0;
    for (int warp = 0; threadIdx.x < COLUMNS && warp < WARPS; warp++) {
        total += sums[warp][threadIdx.x % PACK][threadIdx.x / PACK];
    }
    return total;
}

// Thread i's column in sum_over_warps, or `width` for none.
DEVICE int64_t my_total_column(int64_t width) {
    return threadIdx.x < COLUMNS ? min((int64_t)blockIdx.y * COLUMNS + threadIdx.x, width) : width;
}

// Block x sums its part of the tokens into partial (parts, 2, width): dout, and for a norm also
// dout times the normalized input.
template <bool NORM>
__global__ void partial_sums_kernel(float* partial, const floatX* dout, const floatX* x,
                                    const float* stats, int64_t n, int64_t width) {
    const int64_t end = my_columns() < width ? n * (blockIdx.x + 1) / gridDim.x : 0;
    Pack plain = {};
    Pack weighted = {};
#pragma unroll 4
    for (int64_t t = n * blockIdx.x / gridDim.x + warp_id(); t < end; t += WARPS) {
        const Pack d = load(dout + t * width + my_columns());
        plain = each([&](int i) { return plain[i] + d[i]; });
        if constexpr (NORM) {
            const Pack input = load(x + t * width + my_columns());
            const Floats<2> s = load<2>(stats + 2 * t);
            weighted = each([&](int i) { return weighted[i] + d[i] * (input[i] - s[0]) * s[1]; });
        }
    }
    for (int which = 0; which <= NORM; which++) {
        const float total = sum_over_warps(which ? weighted : plain);
        if (my_total_column(width) < width) {
            partial[(2 * blockIdx.x + which) * width + my_total_column(width)] = total;
        }
    }
}

__global__ void add_parts_kernel(float* sums, const float* partial, int parts, int64_t width) {
    const int64_t column = thread_in_grid();
    if (column < width) {
        double total = sums[column];
#pragma unroll 16
        for (int part = 0; part < parts; part++) {
            total += partial[2 * part * width + column];
        }
        sums[column] = (float)total;
    }
}

void add_column_sums(float* dbias, float* dgain, const floatX* dout, const floatX* x,
                     const float* stats, int64_t n, int64_t width) {
    const int64_t room = GPU_WORKSPACE_BYTES / (2 * width * (int64_t)sizeof(float));
    const int parts = (int)min64(ceil_div(n, 128), min64(room, 1024));
    float* partial = (float*)gpu.workspace;
    const auto kernel = dgain ? partial_sums_kernel<true> : partial_sums_kernel<false>;
    LAUNCH(kernel, dim3(parts, ceil_div(width, COLUMNS)), partial, dout, x, stats, n, width);
    if (dbias) {
        LAUNCH(add_parts_kernel, blocks_for(width), dbias, partial, parts, width);
    }
    if (dgain) {
        LAUNCH(add_parts_kernel, blocks_for(width), dgain, partial + width, parts, width);
    }
}

// Block x stands for token x. The first token with each id sums all the tokens that have it.
__global__ void embedding_backward_kernel(float* dtable, const floatX* dout, const int32_t* ids,
                                          IdRange held, int64_t channels) {
    const int me = (int)blockIdx.x;
    const int n = (int)gridDim.x;
    const int32_t id = ids[me];
    const int64_t row = id - held.first;
    if (row < 0 || row >= held.count) {
        return;
    }
    bool seen = false;
    for (int t = (int)threadIdx.x; t < me; t += THREADS) {
        seen |= ids[t] == id;
    }
    if (__syncthreads_or(seen)) {
        return;
    }
    Pack sum = {};
    for (int at = (me / WARP + warp_id()) * WARP; at < n; at += THREADS) {
        unsigned same = __ballot_sync(ALL_LANES, at + lane_id() < n && ids[at + lane_id()] == id);
        for (; same && my_columns() < channels; same &= same - 1) {
            const Pack d = load(dout + (at + __ffs((int)same) - 1) * channels + my_columns());
            sum = each([&](int i) { return sum[i] + d[i]; });
        }
    }
    const float total = sum_over_warps(sum);
    if (my_total_column(channels) < channels) {
        dtable[row * channels + my_total_column(channels)] += total;
    }
}

// The search is quadratic, so it takes a few thousand tokens at a time.
void embedding_backward(float* dtable, const floatX* dout, const int32_t* ids, IdRange held,
                        int64_t n, int64_t channels) {
    constexpr int64_t TOKENS = 4096;
    for (int64_t at = 0; at < n; at += TOKENS) {
        LAUNCH(embedding_backward_kernel, dim3(min64(TOKENS, n - at), ceil_div(channels, COLUMNS)),
               dtable, dout + at * channels, ids + at, held, channels);
    }
}
