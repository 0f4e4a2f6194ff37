// faults NAME bad|good: a small program with one fault in it, or its corrected twin.
#include <cuda_awbarrier_primitives.h>
#include <cuda_pipeline.h>

#include <cassert>
#include <map>

#include "common.cuh"

enum { N = 64 };
static bool bad;

extern __shared__ int places[];

__global__ void fill(int* x, int count, int value) {
    const int i = (int)(blockIdx.x * blockDim.x + threadIdx.x);
    if (i < count) {
        x[i] = value;  // the line that a report must name
    }
}

__global__ void add(int* sum, const int* x) {
    sum[threadIdx.x] += x[threadIdx.x];
}

__global__ void fill_by_fours(int* x) {
    ((int4*)x)[threadIdx.x] = {1, 1, 1, 1};
}

// Each thread leaves 1 in shared memory for its partner, and then clears its own place.
__global__ void exchange(int* x, int partner, int first_barrier, int second_barrier) {
    places[threadIdx.x] = 1;
    if (first_barrier == 2) {
        __syncthreads();
    } else if (first_barrier == 1) {
        __syncwarp();
    }
    x[threadIdx.x] = ((volatile int*)places)[threadIdx.x ^ partner];
    if (second_barrier) {
        __syncthreads();
    }
    places[threadIdx.x] = 0;
}

__global__ void read_shared(int* x, bool writes) {
    if (writes) {
        places[threadIdx.x] = 1;
    }
    x[threadIdx.x] = places[threadIdx.x];
}

template <int MAY_REMAIN>
__global__ void copy_async(int* x, int partner, bool barrier) {
    __shared__ int places[N];
    __pipeline_memcpy_async(&places[threadIdx.x], &x[threadIdx.x], sizeof(int));
    __pipeline_commit();
    __pipeline_wait_prior(MAY_REMAIN);
    if (barrier) {
        __syncthreads();
    }
    x[threadIdx.x] = places[threadIdx.x ^ partner];
}

__global__ void diverge(int* x, unsigned members) {
    if (threadIdx.x % 32 < 16) {
        x[threadIdx.x] = __shfl_xor_sync(members, 1, 1);
    }
    __syncthreads();
    x[threadIdx.x] = 1;
}

__global__ void wait_for_threads(int* x, int threads) {
    asm volatile("bar.sync 1, %0;" ::"r"(threads));
    x[threadIdx.x] = 1;
}

__global__ void insist(int* x, bool holds) {
    assert(holds);
    x[threadIdx.x] = 1;
}

__global__ void __launch_bounds__(N) bounded(int* x) {
    x[threadIdx.x] = 1;
}

__global__ void many_registers(int* x, int rounds) {
    int values[100];
#pragma unroll
    for (int i = 0; i < 100; i++) {
        values[i] = rounds ? x[i] : 0;
    }
    for (int i = 0; i < rounds; i++) {
#pragma unroll
        for (int j = 0; j < 100; j++) {
            values[j] *= values[(j + 1) % 100];
        }
    }
    x[threadIdx.x % N] = values[0] + 1;
}

__global__ void unknown_instruction(int* x) {
    asm volatile("pmevent 0;");
    x[threadIdx.x] = 1;
}

// One thread an element, with an index of this type.
template <typename Index>
__global__ void mark(char* x) {
    x[(Index)((Index)blockIdx.x * (Index)blockDim.x + (Index)threadIdx.x)] = 1;
}

// A row of the tile for each thread, and then a column, each `step` apart in global memory.
template <int PITCH>
__global__ void transpose(int* x, int step) {
    __shared__ int tile[32][PITCH];
    tile[threadIdx.x][0] = 1;
    __syncwarp();
    x[threadIdx.x * step] = tile[31 - threadIdx.x][0];
}

// Each block leaves a 1 for its neighbour, and then waits for `needed` blocks to have done so.
__global__ void wait_for_blocks(int* x, int* counter, int needed, bool releases, bool acquires) {
    int* ones = counter + 1;
    ones[blockIdx.x * blockDim.x + threadIdx.x] = 1;
    __syncthreads();
    if (threadIdx.x == 0) {
        if (releases) {
            __threadfence();
        }
        atomicAdd(counter, 1);
        while (*(volatile int*)counter < needed) {
        }
        if (acquires) {
            __threadfence();
        }
    }
    __syncthreads();
    x[blockIdx.x * blockDim.x + threadIdx.x] = ones[(blockIdx.x ^ 1) * blockDim.x + threadIdx.x];
}

// Counting its own tiles in place of using the ticket is right only if one block takes them all.
__global__ void take_tickets(int* x, int* counter, bool uses_ticket) {
    for (int ticket, taken = 0; (ticket = atomicAdd(counter, 1)) < N; taken++) {
        x[uses_ticket ? ticket : taken] = 1;
    }
}

__global__ void count_blocks(int* x, int* count, bool atomically) {
    if (threadIdx.x == 0 && atomically) {
        atomicAdd(count, 1);
    } else if (threadIdx.x == 0) {
        *count += 1;
    }
    x[threadIdx.x] = 1;
}

// The writer hands a value to thread 0 through a flag in shared memory.
__global__ void pass_flag(int* x, unsigned writer, bool fences, bool raises) {
    __shared__ int value, flag;
    flag = 0;
    __syncthreads();
    int result = 1;
    if (threadIdx.x == 0) {
        while (atomicAdd(&flag, 0) == 0) {
        }
        __threadfence_block();
        result = value;
    } else if (threadIdx.x == writer) {
        value = raises;
        if (fences) {
            __threadfence_block();
        }
        atomicExch(&flag, raises);
    }
    x[threadIdx.x] = result;
}

__global__ void store_together(int* x, bool same) {
    __shared__ int value;
    value = same ? 1 : (int)threadIdx.x;
    __syncthreads();
    x[threadIdx.x] = value;
}

// Warps 0 to 2 read, and warp 3 then writes. One reader may stay away from the barrier.
__global__ void read_then_write(int* x, unsigned absent) {
    __shared__ int value;
    value = 1;
    __syncthreads();
    const unsigned warp = threadIdx.x / 32;
    if (warp < 3) {
        x[threadIdx.x % N] = value;
    }
    if (warp != absent) {
        asm volatile("bar.sync 1, %0;" ::"r"(absent < 3 ? 96 : 128) : "memory");
    }
    if (threadIdx.x == 96) {
        *(volatile int*)&value = 0;
    }
}

// Two pairs of warps each meet at a barrier.
__global__ void meet_in_pairs(int* x, int second_barrier) {
    asm volatile("bar.sync %0, 64;" ::"r"(threadIdx.x < 64 ? 1 : second_barrier));
    x[threadIdx.x % N] = 1;
}

// Warp 0 signals twice, and waits for warp 1's answer in between.
__global__ void signal_twice(int* x, bool waits) {
    for (int i = 0; i < 2; i++) {
        if (threadIdx.x < 32) {
            asm volatile("bar.arrive 1, 64;");
        } else {
            asm volatile("bar.sync 1, 64;");
        }
        if (waits) {
            __syncthreads();
        }
    }
    x[threadIdx.x] = 1;
}

// A barrier counts arrivals, so one warp can complete a barrier for two, as FlashAttention-3 does.
__global__ void count_twice(int* x, bool arrives) {
    if (arrives) {
        asm volatile("bar.arrive 1, 64;");
    }
    asm volatile("bar.sync 1, 64;");
    x[threadIdx.x] = x[32 + threadIdx.x] = 1;
}

__device__ __forceinline__ void store_one(int* x) {
    *x = 1;
}

__global__ void store_through_wrapper(int* x, int offset) {
    store_one(x + threadIdx.x + offset);  // a report must also name this caller
}

__global__ void copy_with_mbarrier(int* x, bool tracks) {
    __shared__ int places[N];
    __shared__ __mbarrier_t mbarrier;
    if (threadIdx.x == 0) {
        __mbarrier_init(&mbarrier, N);
    }
    __syncthreads();
    __pipeline_memcpy_async(&places[threadIdx.x], &x[threadIdx.x], sizeof(int));
    if (tracks) {
        __pipeline_arrive_on(&mbarrier);
    }
    const __mbarrier_token_t token = __mbarrier_arrive(&mbarrier);
    while (!__mbarrier_test_wait(&mbarrier, token)) {
    }
    x[threadIdx.x] = places[N - 1 - threadIdx.x];
}

static int* zeros(size_t count = 1) {
    return to_device(std::vector<int>(count));
}

static void wait_for_all(int* x, int needed, bool releases, bool acquires) {
    wait_for_blocks<<<8, N / 8>>>(x, zeros(1 + N), needed, releases, acquires);
}

static void need_all_resident(int* x) {
    int* counter = zeros(1 + N);
    int needed = 8;
    bool yes = true;
    void* arguments[] = {&x, &counter, &needed, &yes, &yes};
    const void* kernel = (const void*)wait_for_blocks;
    OK(bad ? cudaLaunchKernel(kernel, 8, N / 8, arguments, 0, nullptr)
           : cudaLaunchCooperativeKernel(kernel, 8, N / 8, arguments, 0, nullptr));
}

static int* allocate(size_t count = N) {
    int* x;
    OK(cudaMalloc(&x, count * sizeof(int)));
    return x;
}

static cudaStream_t new_stream() {
    cudaStream_t stream;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

static void order(cudaStream_t first, cudaStream_t second, bool records = true) {
    cudaEvent_t event;
    OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    if (records) {
        OK(cudaEventRecord(event, first));
    }
    OK(cudaStreamWaitEvent(second, event));
}

// `sum` gets a 1 that passes from one stream to another, through a buffer that is then reused.
static void hand_over(int* sum, bool waits, bool records, bool waits_to_reuse) {
    cudaStream_t producer = new_stream();
    cudaStream_t consumer = new_stream();
    int* buffer = allocate();
    fill<<<1, N, 0, consumer>>>(sum, N, 0);
    fill<<<1, N, 0, producer>>>(buffer, N, 1);
    if (waits) {
        order(producer, consumer, records);
    }
    add<<<1, N, 0, consumer>>>(sum, buffer);
    if (waits_to_reuse) {
        order(consumer, producer);
    }
    fill<<<1, N, 0, producer>>>(buffer, N, 2);
    OK(cudaStreamSynchronize(consumer));
}

static void reuse_pinned(int* x) {
    int* host;
    OK(cudaMallocHost(&host, N * sizeof(int)));
    std::fill_n(host, N, 1);
    OK(cudaMemcpyAsync(x, host, N * sizeof(int), cudaMemcpyHostToDevice));
    if (!bad) {
        OK(cudaStreamSynchronize(nullptr));
    }
    std::fill_n(host, N, 2);
}

static void pageable_copy(int* x) {
    int* ones = allocate();
    cudaStream_t stream = nullptr;
    OK(cudaStreamCreateWithFlags(&stream, bad ? cudaStreamNonBlocking : cudaStreamDefault));
    OK(cudaMemcpy(ones, std::vector<int>(N, 1).data(), N * sizeof(int), cudaMemcpyHostToDevice));
    OK(cudaMemcpyAsync(x, ones, N * sizeof(int), cudaMemcpyDeviceToDevice, stream));
    OK(cudaStreamSynchronize(stream));
}

static void large_shared(int* x, int bytes, bool opts_in) {
    if (opts_in) {
        OK(cudaFuncSetAttribute(read_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    }
    read_shared<<<1, N, bytes>>>(x, true);
}

static void huge_index(int* x) {
    const size_t count = (1ULL << 31) + 1024;
    char* huge = (char*)allocate(count / 4);
    (bad ? mark<int> : mark<int64_t>)<<<count / 256, 256>>>(huge);
    fill<<<1, N>>>(x, N, to_host(huge + count - 1, 1)[0]);
}

static void stale(int* x) {
    int* other = allocate();
    if (bad) {
        OK(cudaFree(other));
    }
    fill<<<1, N>>>(other, N, 1);
    fill<<<1, N>>>(x, N, 1);
}

// Each leaves N ones in x.
static const std::map<std::string, void (*)(int*)> programs = {
    {"poison", [](int* x) { fill<<<1, N>>>(x, N - bad, 1); }},
    {"shared-poison", [](int* x) { read_shared<<<1, N, 4 * N>>>(x, !bad); }},
    {"host-touch", [](int* x) { fill<<<1, N>>>(x, N, bad ? *(volatile int*)x : 1); }},
    {"host-pointer", [](int* x) { fill<<<1, N>>>(bad ? new int[N] : x, N, 1); }},
    {"bounds", [](int* x) { fill<<<3, N / 2>>>(x, N + bad, 1); }},
    {"shared-bounds", [](int* x) { read_shared<<<1, N, 4 * (N - bad)>>>(x, true); }},
    {"copy-bounds",
     [](int* x) {
         OK(cudaMemset(x, 0, 4 * N + bad));
         fill<<<1, N>>>(x, N, 1);
     }},
    {"copy-kind",
     [](int* x) {
         const auto kind = bad ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
         OK(cudaMemcpy(x, std::vector<int>(N, 1).data(), N * sizeof(int), kind));
     }},
    {"freed", stale},
    {"alignment", [](int* x) { fill_by_fours<<<1, N / 4>>>(x + bad); }},
    {"grid", [](int* x) { fill<<<dim3(1, bad ? 65536 : 2), N>>>(x, N, 1); }},
    {"empty-grid", [](int* x) { fill<<<!bad, N>>>(x, N, 1); }},
    {"block", [](int* x) { fill<<<1, 1024 + bad>>>(x, N, 1); }},
    {"launch-bounds", [](int* x) { bounded<<<1, N + bad>>>(x); }},
    {"registers", [](int* x) { many_registers<<<1, bad ? 1024 : 256>>>(x, 0); }},
    {"shared-opt-in", [](int* x) { large_shared(x, 49 << 10, !bad); }},
    {"shared-size", [](int* x) { large_shared(x, (99 << 10) + bad, true); }},
    {"memory-size",
     [](int* x) {
         allocate((bad ? 24ULL : 22ULL) << 28);
         fill<<<1, N>>>(x, N, 1);
     }},
    {"read-race", [](int* x) { exchange<<<1, N, 4 * N>>>(x, 32, bad ? 1 : 2, 1); }},
    {"write-race", [](int* x) { exchange<<<1, N, 4 * N>>>(x, 32, 2, !bad); }},
    {"warp-race", [](int* x) { exchange<<<1, N, 4 * N>>>(x, 1, !bad, 1); }},
    {"async-wait", [](int* x) { (bad ? copy_async<1> : copy_async<0>)<<<1, N>>>(x, 0, true); }},
    {"async-barrier", [](int* x) { copy_async<0><<<1, N>>>(x, 1, !bad); }},
    {"divergence", [](int* x) { diverge<<<1, N>>>(x, bad ? ~0U : 0xffff); }},
    {"barrier", [](int* x) { wait_for_threads<<<1, N>>>(x, N + 32 * bad); }},
    {"barrier-shared", [](int* x) { meet_in_pairs<<<1, 128>>>(x, bad ? 1 : 2); }},
    {"barrier-twice", [](int* x) { signal_twice<<<1, N>>>(x, !bad); }},
    {"barrier-count", [](int* x) { count_twice<<<1, 32>>>(x, !bad); }},
    {"wrapper", [](int* x) { store_through_wrapper<<<1, N>>>(x, bad); }},
    {"async-mbarrier", [](int* x) { copy_with_mbarrier<<<1, N>>>(x, !bad); }},
    {"block-wait", [](int* x) { wait_for_all(x, 8 + bad, true, true); }},
    {"block-release", [](int* x) { wait_for_all(x, 8, !bad, true); }},
    {"block-acquire", [](int* x) { wait_for_all(x, 8, true, !bad); }},
    {"residency", need_all_resident},
    {"tickets", [](int* x) { take_tickets<<<4, 1>>>(x, zeros(), !bad); }},
    {"global-race", [](int* x) { count_blocks<<<2, N>>>(x, zeros(), !bad); }},
    {"shared-flag", [](int* x) { pass_flag<<<1, N>>>(x, 32, !bad, true); }},
    {"lane-spin", [](int* x) { pass_flag<<<1, N>>>(x, 1, true, !bad); }},
    {"same-value", [](int* x) { store_together<<<1, N>>>(x, !bad); }},
    {"reader-0", [](int* x) { read_then_write<<<1, 128>>>(x, bad ? 0 : 4); }},
    {"reader-1", [](int* x) { read_then_write<<<1, 128>>>(x, bad ? 1 : 4); }},
    {"reader-2", [](int* x) { read_then_write<<<1, 128>>>(x, bad ? 2 : 4); }},
    {"assert", [](int* x) { insist<<<1, N>>>(x, !bad); }},
    {"event-wait", [](int* x) { hand_over(x, !bad, true, true); }},
    {"event-record", [](int* x) { hand_over(x, true, !bad, true); }},
    {"early-reuse", [](int* x) { hand_over(x, true, true, !bad); }},
    {"pinned-reuse", reuse_pinned},
    {"pageable-copy", pageable_copy},
    {"huge-index", huge_index},
    {"instruction", [](int* x) { (bad ? unknown_instruction : bounded)<<<1, N>>>(x); }},
    {"call",
     [](int* x) {
         cudaGraph_t graph;
         OK(bad ? cudaGraphCreate(&graph, 0) : cudaSuccess);
         fill<<<1, N>>>(x, N, 1);
     }},
    {"slow",
     [](int* x) {
         (bad ? transpose<32> : transpose<33>)<<<1, 32>>>(allocate(32 * 8), bad ? 8 : 1);
         fill<<<1, N>>>(x, N, 1);
     }},
};

int main(int argc, char** argv) {
    EXPECT(argc == 3);
    const std::string name = argv[1];
    bad = argv[2] == std::string("bad");
    int* x = name.rfind("async", 0) == 0 ? to_device(std::vector<int>(N, 1)) : allocate();
    programs.at(name)(x);
    EXPECT(to_host(x, N) == std::vector<int>(N, 1));
}
