// NVIDIA's Ampere bf16 tensor-core GEMM, in all four transpose forms, against the host's sums.
#include <cutlass/gemm/device/gemm.h>

#include "common.cuh"

using cutlass::bfloat16_t;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <typename LayoutA, typename LayoutB>
void check(const char* name, int m, int n, int k) {
    using Gemm = cutlass::gemm::device::Gemm<bfloat16_t, LayoutA, bfloat16_t, LayoutB, float,
                                             RowMajor, float, cutlass::arch::OpClassTensorOp,
                                             cutlass::arch::Sm80, GemmShape<128, 128, 32>,
                                             GemmShape<64, 64, 32>, GemmShape<16, 8, 16>>;
    const LayoutA layout_a = LayoutA::packed({m, k});
    const LayoutB layout_b = LayoutB::packed({k, n});
    const auto a = small_numbers<bfloat16_t>(m * k);
    const auto b = small_numbers<bfloat16_t>(k * n);
    const auto c = small_numbers<float>(m * n);
    float* d = to_device(c);
    OK(Gemm()(
        {{m, n, k}, {to_device(a), layout_a}, {to_device(b), layout_b}, {d, n}, {d, n}, {2, -1}}));
    const auto got = to_host(d, m * n);
    for (int i = 0; i < m * n; i++) {
        float sum = 0;
        for (int at = 0; at < k; at++) {
            sum += (float)a[layout_a({i / n, at})] * (float)b[layout_b({at, i % n})];
        }
        EXPECT(got[i] == 2 * sum - c[i]);
    }
    printf("%s %d x %d x %d is exact\n", name, m, n, k);
}

int main() {
    for (int ragged : {0, 8}) {
        const int m = 256 + ragged;
        const int n = 128 + 3 * ragged;
        const int k = 192 + ragged;
        check<RowMajor, ColumnMajor>("TN", m, n, k);
        check<RowMajor, RowMajor>("TT", m, n, k);
        check<ColumnMajor, ColumnMajor>("NN", m, n, k);
        check<ColumnMajor, RowMajor>("NT", m, n, k);
    }
}
