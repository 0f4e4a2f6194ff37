// faults NAME bad|good: a small program with one fault in it, or its corrected twin.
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
    asm("sad.s32 %0, 1, 2, 0;" : "=r"(x[threadIdx.x]));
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
         OK(bad ? cudaMallocManaged(&x, N) : cudaSuccess);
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
