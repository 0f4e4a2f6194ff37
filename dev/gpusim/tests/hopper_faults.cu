// hopper_faults NAME bad|good: a small sm_90a program with one fault in it, or its corrected twin.
// Most are one warp-specialised kernel, from which one wait or fence is left out.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_bf16.h>

#include <map>

#include "common.cuh"

using bf16 = __nv_bfloat16;

#define ASM(...) asm volatile(__VA_ARGS__ : "memory")

enum Fault {
    NONE,
    INIT_FENCE,
    INIT_BARRIER,
    EMPTY_WAIT,
    FULL_WAIT,
    FEW_BYTES,
    MANY_BYTES,
    FIRST_WGMMA_FENCE,
    WGMMA_FENCE,
    EARLY_RELEASE,
    EARLY_ACCUMULATOR,
    EARLY_A,
    PROXY_FENCE,
    STORE_BARRIER,
    STORE_WAIT,
    READ_WAIT,
    EXIT_STORE,
    EXIT_LOAD,
    REGISTERS,
    CLUSTER_START,
    CLUSTER_END,
    UNORDERED,
    TURN_WAIT,
    TURN_ACQUIRE,
    ELECTED_LANE,
};

extern __shared__ __align__(1024) char shared[];

__device__ uint32_t address(const void* pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

__device__ void init(uint64_t* mbarrier, int count) {
    ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(mbarrier)), "r"(count));
}

__device__ void arrive(uint64_t* mbarrier) {
    ASM("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(mbarrier)));
}

__device__ void expect(uint64_t* mbarrier, int bytes) {
    ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(mbarrier)), "r"(bytes));
}

__device__ void wait(uint64_t* mbarrier, int parity) {
    ASM("{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra L; }" ::"r"(
            address(mbarrier)),
        "r"(parity));
}

__device__ void load(void* to, const void* from, int bytes, uint64_t* mbarrier) {
    ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(address(to)),
        "l"(from), "r"(bytes), "r"(address(mbarrier)));
}

__device__ void reduce(float* to, const float* from, int bytes) {
    ASM("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(address(from)), "r"(bytes));
    ASM("cp.async.bulk.commit_group;" ::);
}

__device__ void cluster_sync() {
    ASM("barrier.cluster.arrive; barrier.cluster.wait;" ::);
}

__device__ uint64_t descriptor(const void* start, int leading, int stride, uint64_t swizzle) {
    return address(start) / 16 | leading / 16 << 16 | (uint64_t)stride / 16 << 32 | swizzle << 62;
}

// ---------------------------------------------------------------------------------------------
// A pipeline. Each block adds A B to `sum` twice, where A (64 x 16 STEPS) and B (16 STEPS x 8) are
// all ones. The blocks take turns to add, in the order of their tickets.

enum { STAGES = 2, STEPS = 4, ROUNDS = 2, BLOCKS = 3, B_BYTES = 256, OUTPUTS = 64 * 8 };

struct Storage {
    char b[STAGES][B_BYTES];
    float out[OUTPUTS];
    uint64_t full[STAGES], empty[STAGES];
    int ticket;
};

__device__ void produce(Storage& s, const bf16* b, Fault fault) {
    for (int i = 0; i < ROUNDS * STEPS + (fault == EXIT_LOAD); i++) {
        const int stage = i % STAGES;
        if (fault != EMPTY_WAIT) {
            wait(&s.empty[stage], (i / STAGES + 1) % 2);
        }
        if (i < STAGES || fault != EMPTY_WAIT) {
            expect(&s.full[stage],
                   B_BYTES + 16 * (fault == MANY_BYTES) - 128 * (fault == FEW_BYTES));
        }
        load(s.b[stage], b, B_BYTES / 2, &s.full[stage]);
        load(s.b[stage] + B_BYTES / 2, b, B_BYTES / 2, &s.full[stage]);
    }
}

__device__ void multiply(float (&d)[4], Storage& s, int round, Fault fault) {
    uint32_t a[4];
    for (int i = round * STEPS; i < (round + 1) * STEPS; i++) {
        const int stage = i % STAGES;
        if (fault != FULL_WAIT) {
            wait(&s.full[stage], i / STAGES % 2);
        }
        for (uint32_t& pair : a) {
            ASM("add.u32 %0, 0x3f800000, 0x3f80;" : "=r"(pair) :);
        }
        if (i == 0 ? fault != FIRST_WGMMA_FENCE : fault != WGMMA_FENCE) {
            ASM("wgmma.fence.sync.aligned;" ::);
        }
        ASM("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, "
            "{%4, %5, %6, %7}, %8, 1, 1, 1, 0;"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(s.b[stage], 128, 0, 0)));
        ASM("wgmma.commit_group.sync.aligned;" ::);
        if (fault == EARLY_RELEASE && threadIdx.x == 0) {
            arrive(&s.empty[stage]);
        } else if (fault == EARLY_ACCUMULATOR) {
            ASM("mul.f32 %0, %0, 1.0;" : "+f"(d[0]) :);
        } else if (fault == EARLY_A) {
            ASM("add.u32 %0, %0, 1;" ::"r"(a[0]));
        }
        ASM("wgmma.wait_group.sync.aligned 0;" ::);
        if (fault != EARLY_RELEASE && threadIdx.x == 0) {
            arrive(&s.empty[stage]);
        }
    }
}

__device__ void add_in_turn(float* sum, int* turn, const Storage& s, int round, Fault fault) {
    for (int now = -1; round == 0 && now != s.ticket;) {
        ASM("ld.acquire.gpu.s32 %0, [%1];" : "=r"(now) : "l"(turn));
    }
    reduce(sum, s.out, sizeof s.out);
    if (round < ROUNDS - 1 ? fault != STORE_WAIT : fault == READ_WAIT) {
        ASM("cp.async.bulk.wait_group.read 0;" ::);
    } else if (round == ROUNDS - 1 && fault != EXIT_STORE) {
        ASM("cp.async.bulk.wait_group 0;" ::);
    }
    if (round == ROUNDS - 1) {
        ASM("red.release.gpu.add.s32 [%0], 1;" ::"l"(turn));
    }
}

__global__ void __launch_bounds__(256, 2)
    pipeline(float* sum, const bf16* b, int* counters, Fault fault) {
    Storage& s = *(Storage*)shared;
    if (threadIdx.x == 0) {
        s.ticket = atomicAdd(&counters[0], 1);
        for (int stage = 0; stage < STAGES; stage++) {
            init(&s.full[stage], 1);
            init(&s.empty[stage], 1);
        }
        if (fault != INIT_FENCE) {
            ASM("fence.mbarrier_init.release.cluster;" ::);
        }
    }
    if (fault != INIT_BARRIER) {
        __syncthreads();
    }
    if (threadIdx.x >= 128) {
        if (fault != REGISTERS) {
            ASM("setmaxnreg.dec.sync.aligned.u32 40;" ::);
        }
        if (threadIdx.x == 128) {
            produce(s, b, fault);
        }
        return;
    }
    ASM("setmaxnreg.inc.sync.aligned.u32 216;" ::);
    for (int round = 0; round < ROUNDS; round++) {
        float d[4] = {};
        multiply(d, s, round, fault);
        ASM("bar.sync 1, 128;" ::);
        for (int i = 0; i < 4; i++) {
            s.out[4 * threadIdx.x + i] = d[i];
        }
        if (fault != PROXY_FENCE) {
            ASM("fence.proxy.async.shared::cta;" ::);
        }
        if (fault != STORE_BARRIER) {
            ASM("bar.sync 1, 128;" ::);
        }
        if (threadIdx.x == 0) {
            add_in_turn(sum, &counters[1], s, round, fault);
        }
    }
}

static void run_pipeline(Fault fault) {
    float* sum = to_device(std::vector<float>(OUTPUTS));
    const bf16* b = to_device(std::vector<bf16>(B_BYTES / 2, bf16(1.0F)));
    const int blocks = fault == EXIT_STORE ? 1 : BLOCKS;
    pipeline<<<blocks, 256, sizeof(Storage)>>>(sum, b, to_device(std::vector<int>(2)), fault);
    EXPECT(to_host(sum, OUTPUTS) == std::vector<float>(OUTPUTS, blocks * ROUNDS * STEPS * 16));
}

// ---------------------------------------------------------------------------------------------
// Clusters, and the order of reductions

// Each block gets its neighbour's rank in three ways: by st.async, by a bulk copy and by a load.
__global__ void __cluster_dims__(2) exchange(int* x, Fault fault) {
    __shared__ __align__(16) int mine[4], copied[4], sent;
    __shared__ uint64_t mbarrier;
    const int rank = (int)__clusterRelativeBlockRank();
    const auto theirs = [&](void* p) {
        uint32_t mapped;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(p)), "r"(1 - rank));
        return mapped;
    };
    mine[0] = rank;
    init(&mbarrier, 1);
    expect(&mbarrier, sizeof copied + sizeof sent);
    ASM("fence.proxy.async;" ::);
    if (fault != CLUSTER_START) {
        cluster_sync();
    }
    ASM("st.async.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %1, [%2];" ::"r"(
            theirs(&sent)),
        "r"(rank), "r"(theirs(&mbarrier)));
    ASM("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 16, "
        "[%2];" ::"r"(theirs(copied)),
        "r"(address(mine)), "r"(theirs(&mbarrier)));
    wait(&mbarrier, 0);
    cluster_sync();
    x[blockIdx.x] = sent + copied[0] + *(int*)__cluster_map_shared_rank(mine, 1 - rank);
    if (fault != CLUSTER_END) {
        cluster_sync();
    }
}

static void run_exchange(Fault fault) {
    int* x = to_device(std::vector<int>(4));
    exchange<<<4, 1>>>(x, fault);
    EXPECT(to_host(x, 4) == std::vector<int>({3, 0, 3, 0}));
}

// 1 + 2^24 - 2^24 is 0 from the left and 1 from the right.
__global__ void add_unordered(float* sum, bool exact) {
    __shared__ __align__(16) float terms[4];
    for (float& term : terms) {
        term = blockIdx.x == 0 ? (exact ? 0 : 1) : blockIdx.x == 1 ? 0x1p24F : -0x1p24F;
    }
    ASM("fence.proxy.async;" ::);
    reduce(sum, terms, sizeof terms);
    ASM("cp.async.bulk.wait_group.read 0;" ::);
}

static void run_unordered(Fault fault) {
    float* sum = to_device(std::vector<float>(4));
    add_unordered<<<3, 1>>>(sum, fault == NONE);
    EXPECT(to_host(sum, 4)[0] == 0);
}

// The same sum, in turns. A later block is also slower, so the order is usually right without them.
__global__ void add_in_turns(float* sum, int* counters, Fault fault) {
    __shared__ __align__(16) float terms[4];
    const int ticket = atomicAdd(&counters[0], 1);
    for (float& term : terms) {
        term = ticket == 0 ? 1 : ticket == 1 ? 0x1p24F : -0x1p24F;
    }
    ASM("fence.proxy.async;" ::);
    for (int i = 0; i < 10 * ticket; i++) {
        atomicAdd(&counters[2], 1);
    }
    for (int turn = -1; fault != TURN_WAIT && turn != ticket;) {
        if (fault == TURN_ACQUIRE) {
            ASM("ld.relaxed.gpu.s32 %0, [%1];" : "=r"(turn) : "l"(&counters[1]));
        } else {
            ASM("ld.acquire.gpu.s32 %0, [%1];" : "=r"(turn) : "l"(&counters[1]));
        }
    }
    reduce(sum, terms, sizeof terms);
    ASM("cp.async.bulk.wait_group 0;" ::);
    ASM("red.release.gpu.add.s32 [%0], 1;" ::"l"(&counters[1]));
}

static void run_turns(Fault fault) {
    float* sum = to_device(std::vector<float>(4));
    add_in_turns<<<3, 1>>>(sum, to_device(std::vector<int>(3)), fault);
    EXPECT(to_host(sum, 4)[0] == 0);
}

// The faulty version takes the elected lane to be lane 0.
__global__ void elect_and_broadcast(int* x, Fault fault) {
    int leader, value;
    ASM("{.reg .pred p; elect.sync %0|p, 0xffffffff; selp.b32 %1, 7, 0, p;}"
        : "=r"(leader), "=r"(value)
        :);
    x[threadIdx.x] = __shfl_sync(0xffffffff, value, fault == ELECTED_LANE ? 0 : leader);
}

static void run_election(Fault fault) {
    int* x = to_device(std::vector<int>(32));
    elect_and_broadcast<<<1, 32>>>(x, fault);
    EXPECT(to_host(x, 32) == std::vector<int>(32, 7));
}

// ---------------------------------------------------------------------------------------------
// Layouts: tensor copies feed a 64 x 8 x 16 product, in every swizzle and both major orders.

// `tile` is 64 x 64, and is used as A or as its transpose. B is the 16 x 8 identity, with no
// swizzle.
template <int TRANSPOSED>
__global__ void select_columns(float* out, const __grid_constant__ CUtensorMap tile, int span) {
    bf16* b = (bf16*)(shared + 8192);
    uint64_t* mbarrier = (uint64_t*)(b + 128);
    const int t = (int)threadIdx.x;
    b[t] = bf16(t < 64 && t / 8 == t % 8 ? 1.0F : 0.0F);
    if (t == 0) {
        init(mbarrier, 1);
        expect(mbarrier, 8192);
    }
    ASM("fence.proxy.async;" ::);
    __syncthreads();
    for (int x = 0; t == 0 && x < 64; x += span / 2) {
        ASM("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
            "[%1, {%2, -1}], [%3];" ::"r"(address(shared + 128 * x)),
            "l"(&tile), "r"(x), "r"(address(mbarrier)));
    }
    wait(mbarrier, 0);
    const uint64_t mode = span == 128 ? 1 : span == 64 ? 2 : span == 32 ? 3 : 0;
    const uint64_t a = TRANSPOSED && span == 16 ? descriptor(shared, 128, 1024, 0)
                                                : descriptor(shared, 64 * span, 8 * span, mode);
    float d[4];
    ASM("wgmma.fence.sync.aligned;"
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 0, -1, 1, "
        "%6, 0; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
        : "l"(a), "l"(descriptor(b, 128, 0, 0)), "n"(TRANSPOSED));
    for (int i = 0; i < 4; i++) {
        out[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];
    }
}

// The tensor is 50 x 60 and the box starts one row above it, so three of its edges are filled.
static void run_layouts(Fault) {
    PFN_cuTensorMapEncodeTiled_v12000 encode;
    OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, 0));
    const std::vector<bf16> values = small_numbers<bf16>(50 * 64, 100);
    float* out = to_device(std::vector<float>(OUTPUTS));
    for (int mode = 0; mode < 8; mode++) {
        const bool transposed = mode / 4;
        const cuuint32_t span = 16 << mode % 4;
        const cuuint64_t sizes[] = {60, 50}, strides[] = {128};
        const cuuint32_t box[] = {span / 2, 64}, steps[] = {1, 1};
        CUtensorMap map;
        OK(encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, to_device(values), sizes, strides, box,
                  steps, {}, (CUtensorMapSwizzle)(mode % 4), {}, {}));
        (transposed ? select_columns<1> : select_columns<0>)<<<1, 128, 8192 + 264>>>(out, map,
                                                                                     span);
        const std::vector<float> result = to_host(out, OUTPUTS);
        for (int i = 0; i < OUTPUTS; i++) {
            const int row = (transposed ? i % 8 : i / 8) - 1;
            const int column = transposed ? i / 8 : i % 8;
            const bool inside = row >= 0 && row < 50 && column < 60;
            EXPECT(result[i] == (inside ? -(float)values[row * 64 + column] : 0));
        }
    }
}

// A is all twos and B all threes, in each of the other types.
__global__ void other_types(uint32_t* out) {
    const uint32_t threes[] = {0x40400000, 0x03030303, 0x42424242, 0x42004200};
    for (int i = 0; i < 4 && threadIdx.x < 64; i++) {
        ((uint32_t*)shared)[64 * i + threadIdx.x] = threes[i];
    }
    ASM("fence.proxy.async;" ::);
    __syncthreads();
#define PRODUCT(i, form, d, twos, rest)                                                        \
    ASM("{ .reg .b32 d<3>, a; mov.b32 a, " twos "; wgmma.fence.sync.aligned;"                  \
        "wgmma.mma_async.sync.aligned.m64n8" form " {%0, " d "}, {a, a, a, a}, %1, 0" rest ";" \
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"                  \
        : "=r"(results[i])                                                                     \
        : "l"(descriptor(shared + 256 * (i), 128, 0, 0)))
    uint32_t results[4];
    PRODUCT(0, "k8.f32.tf32.tf32", "d0, d1, d2", "0x40000000", ", 1, 1");
    PRODUCT(1, "k32.s32.s8.u8", "d0, d1, d2", "0xfefefefe", "");
    PRODUCT(2, "k32.f32.e4m3.e5m2", "d0, d1, d2", "0x40404040", ", 1, 1");
    PRODUCT(3, "k16.f16.f16.f16", "d0", "0x40004000", ", 1, 1, 0");
    for (int i = 0; i < 4; i++) {
        out[i] = results[i];
    }
}

static void run_types(Fault) {
    uint32_t* out = to_device(std::vector<uint32_t>(4));
    other_types<<<1, 128, 1024>>>(out);
    EXPECT(to_host(out, 4) == std::vector<uint32_t>({0x42400000, -192U, 0x43400000, 0x56005600}));
}

static const std::map<std::string, std::pair<void (*)(Fault), Fault>> programs = {
    {"init-fence", {run_pipeline, INIT_FENCE}},
    {"init-barrier", {run_pipeline, INIT_BARRIER}},
    {"empty-wait", {run_pipeline, EMPTY_WAIT}},
    {"full-wait", {run_pipeline, FULL_WAIT}},
    {"few-bytes", {run_pipeline, FEW_BYTES}},
    {"many-bytes", {run_pipeline, MANY_BYTES}},
    {"first-wgmma-fence", {run_pipeline, FIRST_WGMMA_FENCE}},
    {"wgmma-fence", {run_pipeline, WGMMA_FENCE}},
    {"early-release", {run_pipeline, EARLY_RELEASE}},
    {"early-accumulator", {run_pipeline, EARLY_ACCUMULATOR}},
    {"early-a", {run_pipeline, EARLY_A}},
    {"proxy-fence", {run_pipeline, PROXY_FENCE}},
    {"store-barrier", {run_pipeline, STORE_BARRIER}},
    {"store-wait", {run_pipeline, STORE_WAIT}},
    {"read-wait", {run_pipeline, READ_WAIT}},
    {"exit-store", {run_pipeline, EXIT_STORE}},
    {"exit-load", {run_pipeline, EXIT_LOAD}},
    {"registers", {run_pipeline, REGISTERS}},
    {"cluster-start", {run_exchange, CLUSTER_START}},
    {"cluster-end", {run_exchange, CLUSTER_END}},
    {"unordered", {run_unordered, UNORDERED}},
    {"turn-wait", {run_turns, TURN_WAIT}},
    {"turn-acquire", {run_turns, TURN_ACQUIRE}},
    {"elected-lane", {run_election, ELECTED_LANE}},
    {"layouts", {run_layouts, NONE}},
    {"types", {run_types, NONE}},
};

int main(int argc, char** argv) {
    EXPECT(argc == 3);
    const auto [run, fault] = programs.at(argv[1]);
    run(argv[2] == std::string("bad") ? fault : NONE);
}
