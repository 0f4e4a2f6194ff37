// CUB's block and warp reductions and scans, with each of their algorithms, against the host's.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#include "common.cuh"

enum { BLOCKS = 3 };

// Groups of WIDTH threads work together: a whole block, or a logical warp.
template <typename Collective, bool SCAN, int WIDTH, int THREADS, typename T>
__global__ void collective(T* x) {
    __shared__ typename Collective::TempStorage storage[THREADS / WIDTH];
    T& mine = x[blockIdx.x * THREADS + threadIdx.x];
    Collective group(storage[threadIdx.x / WIDTH]);
    if constexpr (SCAN) {
        group.InclusiveSum(mine, mine);
    } else {
        mine = group.Sum(mine);
    }
}

template <typename Collective, bool SCAN, int WIDTH, int THREADS, typename T>
void check() {
    const auto x = small_numbers<T>(BLOCKS * THREADS, 100);
    T* device = to_device(x);
    collective<Collective, SCAN, WIDTH, THREADS><<<BLOCKS, THREADS>>>(device);
    const auto got = to_host(device, x.size());
    for (size_t first = 0; first < x.size(); first += WIDTH) {
        T sum = 0;
        for (size_t i = first; i < first + WIDTH; i++) {
            sum += x[i];
            EXPECT(!SCAN || got[i] == sum);
        }
        EXPECT(SCAN || got[first] == sum);
    }
}

template <typename T, int N>
void check_blocks() {
    using namespace cub;
    check<BlockReduce<T, N, BLOCK_REDUCE_RAKING>, false, N, N, T>();
    check<BlockReduce<T, N, BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY>, false, N, N, T>();
    check<BlockReduce<T, N, BLOCK_REDUCE_WARP_REDUCTIONS>, false, N, N, T>();
    check<BlockScan<T, N, BLOCK_SCAN_RAKING>, true, N, N, T>();
    check<BlockScan<T, N, BLOCK_SCAN_RAKING_MEMOIZE>, true, N, N, T>();
    check<BlockScan<T, N, BLOCK_SCAN_WARP_SCANS>, true, N, N, T>();
}

template <typename T, int WIDTH, int THREADS>
void check_warps() {
    check<cub::WarpReduce<T, WIDTH>, false, WIDTH, THREADS, T>();
    check<cub::WarpScan<T, WIDTH>, true, WIDTH, THREADS, T>();
}

template <typename T>
void check_type(const char* name) {
    check_blocks<T, 256>();
    check_blocks<T, 100>();
    check_warps<T, 32, 64>();
    check_warps<T, 8, 64>();
    check_warps<T, 7, 7>();  // not a power of two: through shared memory instead of shuffles
    printf("%s: 18 reductions and scans are exact\n", name);
}

int main() {
    check_type<int>("int");
    check_type<float>("float");
    check_type<double>("double");
    check_type<long long>("long long");
}
