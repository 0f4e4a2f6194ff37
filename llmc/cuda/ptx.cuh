// Small device functions that give names to the GPU's instructions: vector loads and stores, warp
// reductions, and the PTX instructions behind the tensor-core kernels. cuda.cuh includes this file.
#pragma once

#include <cuda_bf16.h>

extern "C" {
#include "llmc/common.h"
}

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ASM(...) asm volatile(__VA_ARGS__ : "memory")

constexpr int WARP = 32;  // threads in a warp; each of them is a lane
constexpr unsigned ALL_LANES = 0xffffffff;

DEVICE int lane_id() {
    return (int)(threadIdx.x % WARP);
}

DEVICE int warp_id() {
    return (int)(threadIdx.x / WARP);
}

DEVICE int64_t global_thread_id() {
    return (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
}

// Returns x, but hides from the compiler how it was computed. Otherwise the compiler would keep a
// separate register for each `x + constant`, and the attention kernels have no registers to spare.
template <class T>
DEVICE T opaque(T x) {
    asm("" : "+r"(x));
    return x;
}

// The shuffle tells the compiler that the result is the same in all lanes.
DEVICE int uniform(int x) {
    return __shfl_sync(ALL_LANES, x, 0);
}

DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// A counter in global memory. What a thread did before its increment is visible to a thread that
// has read the new value, or a higher one.
DEVICE void counter_increment(int* counter) {
    ASM("red.release.gpu.global.add.s32 [%0], 1;" : : "l"(counter));
}

DEVICE int counter_read(const int* counter) {
    int value;
    ASM("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter));
    return value;
}

// ---------------------------------------------------------------------------------------------
// Vector loads and stores. Values are floatX or float in memory, and always float in registers.

template <int N>
struct Floats {
    float x[N];
    DEVICE float operator[](int i) const {
        return x[i];
    }
};

// A pack is the 16 bytes of floatX that one instruction can load or store.
constexpr int PACK = 16 / sizeof(floatX);
using Pack = Floats<PACK>;

// Returns {f(0), ..., f(N - 1)}.
template <int N = PACK, class F>
DEVICE Floats<N> each(F f) {
    Floats<N> v;
    UNROLLED for (int i = 0; i < N; i++) {
        v.x[i] = f(i);
    }
    return v;
}

template <int N>
DEVICE float sum_of(const Floats<N>& v) {
    float sum = 0;
    UNROLLED for (int i = 0; i < N; i++) {
        sum += v[i];
    }
    return sum;
}

// The alignment lets the compiler move all N words with one instruction.
template <int N>
struct alignas(4 * N) Words {
    uint32_t x[N];
};

__host__ DEVICE float to_float(float x) {
    return x;
}

__host__ DEVICE float to_float(bf16 x) {
    return __bfloat162float(__nv_bfloat16_raw{x.bits});
}

DEVICE void from_float(float& x, float value) {
    x = value;
}

DEVICE void from_float(bf16& x, float value) {
    x.bits = __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
}

DEVICE uint32_t to_bf16x2(float low, float high) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (uint32_t)pair.y << 16;
}

template <int N = PACK, class T>
DEVICE Floats<N> load(const T* address) {
    const auto words = *reinterpret_cast<const Words<N * sizeof(T) / 4>*>(address);
    return each<N>([&](int i) {
        const uint32_t word = words.x[i * sizeof(T) / 4];
        if (sizeof(T) == 4) {
            return __uint_as_float(word);
        }
        return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);  // one of two bf16
    });
}

template <int N, class T>
DEVICE void store(T* address, const Floats<N>& v) {
    constexpr int WORDS = N * sizeof(T) / 4;
    Words<WORDS> words;
    UNROLLED for (int i = 0; i < WORDS; i++) {
        words.x[i] = sizeof(T) == 4 ? __float_as_uint(v[i]) : to_bf16x2(v[2 * i], v[2 * i + 1]);
    }
    *reinterpret_cast<Words<WORDS>*>(address) = words;
}

// ---------------------------------------------------------------------------------------------
// Reductions over each group of `lanes` consecutive lanes. All lanes of the warp must call them,
// and every lane gets the result of its group.

template <class T>
DEVICE T warp_sum(T x, int lanes = WARP) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

DEVICE float warp_max(float x, int lanes = WARP) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

// ---------------------------------------------------------------------------------------------
// Shared memory and tensor cores, for compute capability 8.0 and later

DEVICE uint32_t shared_address(const void* pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Starts to copy 16 bytes from global to shared memory, or writes zeros if they are out of bounds.
DEVICE void cp_async(uint32_t shared, const void* global, bool in_bounds) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared), "l"(global), "r"(in_bounds ? 16 : 0)
                 : "memory");
}

// After this, the whole thread block has finished its copies and its earlier shared-memory reads.
DEVICE void cp_async_wait_and_sync() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

DEVICE void st_shared(uint32_t shared, uint32_t word) {
    asm volatile("st.shared.b32 [%0], %1;" : : "r"(shared), "r"(word) : "memory");
}

// A tensor core's matrices are spread over the registers of a warp, in 8 x 8 blocks. In each block,
// lane 4g + t has row g, and columns 2t and 2t + 1. A fragment is one lane's part of a 16 x 16 bf16
// matrix: a register for each of its four blocks.
using Fragment = uint32_t[4];

// Loads four 8 x 8 blocks. Lane 8b + r gives the address of row r of block b.
template <bool TRANSPOSED>
DEVICE void ldmatrix(Fragment& x, uint32_t shared) {
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(shared)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(shared)
                     : "memory");
    }
}

// A warp's fp32 matrix. This lane's element x[r][c] is at row lane_row(r) and column lane_col(c).
template <int ROWS, int COLS>
struct Accumulator {
    float x[ROWS / 8][COLS / 4] = {};

    // Calls f(x[r][c], r, c) for each element.
    template <class F>
    DEVICE void for_each(F f) {
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            UNROLLED for (int c = 0; c < COLS / 4; c++) {
                f(x[r][c], r, c);
            }
        }
    }

    // The 16 x 8 part at (row, col) += a (16 x 16) b (16 x 8).
    DEVICE void mma(int row, int col, const Fragment& a, const uint32_t* b) {
        float* top = &x[row / 8][col / 4];
        float* bottom = &x[row / 8 + 1][col / 4];
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }

    // Rounds the 16 x 16 part at (row, col) to bf16. It already has the layout of an A operand, so
    // the result of one matmul can go into the next without leaving the registers.
    DEVICE void get_fragment(Fragment& a, int row, int col) const {
        UNROLLED for (int i = 0; i < 4; i++) {
            const float* pair = &x[row / 8 + i % 2][col / 4 + i / 2 * 2];
            a[i] = to_bf16x2(pair[0], pair[1]);
        }
    }
};

DEVICE int lane_row(int r) {
    return 8 * r + opaque(lane_id() / 4);
}

DEVICE int lane_col(int c) {
    return 8 * (c / 2) + c % 2 + opaque(2 * (lane_id() % 4));
}

// ---------------------------------------------------------------------------------------------
// Hopper (sm_90a): barriers and registers

constexpr int WARPGROUP = 4 * WARP;  // four consecutive warps, which run a wgmma together

// Is true in one lane of the warp. All lanes must call it.
DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}"
                 : "=r"(elected));
    return elected;
}

// Sets the number of registers per thread of this warpgroup. The block's total stays the same.
template <int REGISTERS, bool INCREASE>
DEVICE void set_registers() {
    if constexpr (INCREASE) {
        ASM("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
    } else {
        ASM("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(REGISTERS));
    }
}

// A named barrier is a __syncthreads for only `threads` threads. Some may arrive without waiting.
DEVICE void named_barrier_sync(int id, int threads) {
    ASM("bar.sync %0, %1;" : : "r"(id), "r"(threads));
}

DEVICE void named_barrier_arrive(int id, int threads) {
    ASM("bar.arrive %0, %1;" : : "r"(id), "r"(threads));
}

// An mbarrier lives in shared memory. A phase of it is complete when `arrivals` threads have
// arrived and all the bytes that they announced have been copied. Then the next phase begins.
struct MBarrier {
    uint64_t state;

    DEVICE void init(int arrivals) {
        ASM("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(shared_address(this)), "r"(arrivals));
    }
    DEVICE void arrive() {
        ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(shared_address(this)));
    }
    DEVICE void arrive_and_expect(uint32_t bytes) {
        ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
            :
            : "r"(shared_address(this)), "r"(bytes));
    }
    // Waits until phase number `phase` is complete. Only the number's parity counts, so a wait for
    // phase -1 returns at once.
    DEVICE void wait(uint32_t phase) {
        ASM("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
            "@!p bra AGAIN;}"
            :
            : "r"(shared_address(this)), "r"(phase % 2));
    }
};

// ---------------------------------------------------------------------------------------------
// Hopper: the tensor memory accelerator (TMA). One thread starts the copy of a whole box of a
// tensor, which a tensor map describes. Outside the tensor, loads give zeros and stores do nothing.

// TMA and wgmma reach shared memory by another path than ordinary stores, the async proxy. They see
// a thread's earlier stores only after this fence.
DEVICE void fence_async_proxy() {
    ASM("fence.proxy.async.shared::cta;" : :);
}

// Starts to load the box at (x, y, z). The barrier counts the bytes as they arrive.
DEVICE void tma_load(void* shared, const void* map, int x, int y, int z, MBarrier& barrier) {
    ASM("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4}], [%5];"
        :
        : "r"(shared_address(shared)), "l"(map), "r"(x), "r"(y), "r"(z),
          "r"(shared_address(&barrier)));
}

// Starts to copy shared memory to the box at (x, y, z), or to add it to the box.
DEVICE void tma_store(bool add, const void* map, int x, int y, int z, const void* shared) {
    ASM("{.reg .pred add; setp.ne.b32 add, %5, 0; "
        "@add cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group "
        "[%0, {%1, %2, %3}], [%4]; "
        "@!add cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group "
        "[%0, {%1, %2, %3}], [%4];}"
        :
        : "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(shared)), "r"((int)add));
}

// Waits until all of this thread's stores have finished.
DEVICE void tma_wait_for_stores() {
    ASM("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" : :);
}

// The reverse of ldmatrix.
DEVICE void stmatrix(uint32_t shared, const Fragment& x) {
    ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
        :
        : "r"(shared), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
}

// ---------------------------------------------------------------------------------------------
// Hopper: wgmma, an asynchronous matmul of a whole warpgroup. Each warp has 16 of its 64 rows.
//
//   wgmma_fence, wgmma ... wgmma, wgmma_commit,  other work,  wgmma_wait

// The compiler does not know that wgmma uses registers later. This keeps it from moving their other
// uses across a fence or a wait. It generates no instruction.
template <int N>
DEVICE void pin_registers(Accumulator<16, N>& c) {
    c.for_each([](float& x, int, int) { ASM("" : "+f"(x) :); });
}

template <int N>
DEVICE void pin_registers(Fragment (&a)[N]) {
    UNROLLED for (int i = 0; i < 4 * N; i++) {
        ASM("" : "+r"(a[i / 4][i % 4]) :);
    }
}

// Orders this thread's earlier uses of these registers before the next wgmma.
template <class... Registers>
DEVICE void wgmma_fence(Registers&... registers) {
    (pin_registers(registers), ...);
    ASM("wgmma.fence.sync.aligned;" : :);
}

// Makes a group of all the wgmmas since the last commit.
DEVICE void wgmma_commit() {
    ASM("wgmma.commit_group.sync.aligned;" : :);
}

// Waits for all but the newest PENDING groups, whose results are in these registers.
template <int PENDING, class... Registers>
DEVICE void wgmma_wait(Registers&... registers) {
    ASM("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING));
    (pin_registers(registers), ...);
}

// Describes a matrix in shared memory that has TMA's 128-byte swizzle, with 1024 bytes from one
// group of 8 rows to the next. `box_bytes` is the distance to the next 64 columns.
DEVICE uint64_t wgmma_descriptor(uint32_t shared, uint32_t offset, uint32_t box_bytes) {
    constexpr uint32_t SWIZZLE_128 = 1U << 30;
    const uint32_t low = shared / 16 + offset / 16 + (box_bytes / 16 << 16);
    return (uint64_t)(SWIZZLE_128 | 1024 / 16) << 32 | low;
}

// clang-format off
#define ACC_4(i) "+f"(c.x[0][i]), "+f"(c.x[0][(i) + 1]), "+f"(c.x[1][i]), "+f"(c.x[1][(i) + 1])
#define ACC_16(i) ACC_4(i), ACC_4((i) + 2), ACC_4((i) + 4), ACC_4((i) + 6)
#define ACC_32(i) ACC_16(i), ACC_16((i) + 8)
#define REGS_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGS_64 REGS_32 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(n, add) "{.reg .pred p; setp.ne.b32 p, " add ", 0; " \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "

// c (64, N) = a (64, 16) b (16, N), or += if `add`, with both operands in shared memory. They are
// stored as a and b^T, or if TRANSPOSED as a^T and b.
template <bool TRANSPOSED, int N>
DEVICE void wgmma(Accumulator<16, N>& c, uint64_t a, uint64_t b, int add) {
    if constexpr (N == 64) {
        asm volatile(WGMMA(64, "%34") "{" REGS_32 "}, %32, %33, p, 1, 1, %35, %35;}"
                     : ACC_32(0) : "l"(a), "l"(b), "r"(add), "n"((int)TRANSPOSED));
    } else {
        asm volatile(WGMMA(128, "%66") "{" REGS_64 "}, %64, %65, p, 1, 1, %67, %67;}"
                     : ACC_32(0), ACC_32(16) : "l"(a), "l"(b), "r"(add), "n"((int)TRANSPOSED));
    }
}

// c (64, N) += a (64, 16) b (16, N), with a in registers. b is stored as it is, not as b^T.
template <int N>
DEVICE void wgmma(Accumulator<16, N>& c, const Fragment& a, uint64_t b) {
    if constexpr (N == 64) {
        asm volatile(WGMMA(64, "1") "{" REGS_32 "}, {%32, %33, %34, %35}, %36, p, 1, 1, 1;}"
                     : ACC_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    } else {
        asm volatile(WGMMA(128, "1") "{" REGS_64 "}, {%64, %65, %66, %67}, %68, p, 1, 1, 1;}"
                     : ACC_32(0), ACC_32(16) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    }
}
// clang-format on
