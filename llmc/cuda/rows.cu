// Copies that reshape or convert.
#include "kernels.cuh"

// A thread takes N floats, or whatever has their size. Pitches and the width are in floats.
template <int N, bool ADD>
__global__ void rows_kernel(float* dst, int64_t dst_pitch, const float* src, int64_t src_pitch,
                            int64_t width, int64_t rows) {
    const int64_t row = N * thread_in_grid() / width;
    const int64_t column = N * thread_in_grid() - row * width;
    if (row < rows) {
        float* to = dst + row * dst_pitch + column;
        Floats<N> value = load<N>(src + row * src_pitch + column);
        if constexpr (ADD) {
            const Floats<N> old = load<N>(to);
            value = each<N>([&](int i) { return old[i] + value[i]; });
        }
        store(to, value);
    }
}

template <bool ADD>
static void move_rows(float* dst, int64_t dst_pitch, const float* src, int64_t src_pitch,
                      int64_t width, int64_t rows) {
    const bool wide =
        ((uintptr_t)dst | (uintptr_t)src) % 16 == 0 && (dst_pitch | src_pitch | width) % 4 == 0;
    const auto kernel = wide ? rows_kernel<4, ADD> : rows_kernel<1, ADD>;
    LAUNCH(kernel, blocks_for(rows * width / (wide ? 4 : 1)), dst, dst_pitch, src, src_pitch, width,
           rows);
}

void copy_rows(void* dst, int64_t dst_pitch, const void* src, int64_t src_pitch, int64_t width,
               int64_t rows) {
    move_rows<false>((float*)dst, dst_pitch / 4, (const float*)src, src_pitch / 4, width / 4, rows);
}

void add_rows(float* dst, int64_t dst_pitch, const float* src, int64_t src_pitch, int64_t width,
              int64_t rows) {
    move_rows<true>(dst, dst_pitch, src, src_pitch, width, rows);
}

__global__ void cast_kernel(floatX* dst, const float* src, int64_t count) {
    const int64_t at = 4 * thread_in_grid();
    if (at < count) {
        store(dst + at, load<4>(src + at));
    }
}

void cast_to_x(floatX* dst, const float* src, int64_t count) {
    LAUNCH(cast_kernel, blocks_for(count / 4), dst, src, count);
}
