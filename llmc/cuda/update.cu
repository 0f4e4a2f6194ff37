// The sums behind the loss and the gradient norm, and AdamW.
#include "kernels.cuh"

// Each warp leaves its sum in `partial`. Their number depends on `count` alone, and so do the bits.
template <bool SQUARE>
__global__ void partial_totals_kernel(double* partial, const float* x, int64_t count) {
    const auto term = [](float value) { return SQUARE ? value * value : value; };
    const int64_t whole = count / 4 * 4;
    double sum = whole + thread_in_grid() < count ? term(x[whole + thread_in_grid()]) : 0;
    for (int64_t at = 4 * thread_in_grid(); at < whole; at += 4 * gridDim.x * THREADS) {
        const Floats<4> v = load<4>(x + at);
        sum += (term(v[0]) + term(v[1])) + (term(v[2]) + term(v[3]));
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) {
        partial[thread_in_grid() / WARP] = sum;
    }
}

// One block.
__global__ void add_totals_kernel(double* total, const double* partial, int count) {
    __shared__ double sums[WARPS];
    double sum = 0;
    for (int i = (int)threadIdx.x; i < count; i += THREADS) {
        sum += partial[i];
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) {
        sums[warp_id()] = sum;
    }
    __syncthreads();
    for (int warp = 0; threadIdx.x == 0 && warp < WARPS; warp++) {
        *total += sums[warp];
    }
}

template <bool SQUARE>
static void add_total(double* total, const float* x, int64_t count) {
    const int blocks = (int)min64(blocks_for(ceil_div(count, 16)), 1024);
    LAUNCH(partial_totals_kernel<SQUARE>, blocks, (double*)gpu.workspace, x, count);
    LAUNCH(add_totals_kernel, 1, total, (double*)gpu.workspace, blocks * WARPS);
}

void add_sum(double* total, const float* x, int64_t count) {
    add_total<false>(total, x, count);
}

void add_squares(double* total, const float* x, int64_t count) {
    add_total<true>(total, x, count);
}

// The norm stays on the device: clipping needs no word from the host.
__global__ void adamw_kernel(floatX* weight, float* master, float* m, float* v, const float* grad,
                             const double* grad_squares, int64_t count, AdamW s) {
    const int64_t at = 4 * thread_in_grid();
    if (at >= count) {
        return;
    }
    const float norm = sqrtf((float)*grad_squares);
    const float scale = s.clip > 0 && norm > s.clip ? s.clip / norm : 1;
    const Floats<4> gradient = load<4>(grad + at);
    Floats<4> mean = load<4>(m + at);
    Floats<4> square = load<4>(v + at);
    Floats<4> value = load<4>(master + at);
    UNROLLED for (int i = 0; i < 4; i++) {
        const float g = gradient[i] * scale;
        mean[i] += (1 - s.beta1) * (g - mean[i]);
        square[i] += (1 - s.beta2) * (g * g - square[i]);
        const float step = mean[i] / s.correction1 / (sqrtf(square[i] / s.correction2) + s.eps);
        value[i] -= s.lr * (step + s.weight_decay * value[i]);
    }
    store(m + at, mean);
    store(v + at, square);
    store(master + at, value);
    store(weight + at, value);
}

void adamw(floatX* weight, float* master, float* m, float* v, const float* grad,
           const double* grad_squares, int64_t count, const AdamW* settings) {
    LAUNCH(adamw_kernel, blocks_for(count / 4), weight, master, m, v, grad, grad_squares, count,
           *settings);
}
