// What the files of the CUDA back end share. The C files see only the first part.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif
#include "llmc/comm.h"

// Each rank has one GPU.
typedef struct {
    int device;
    struct cudaDeviceProp properties;
    cudaStream_t compute;     // runs every operation of backend.h
    cudaStream_t transfers;   // runs every NCCL call; NULL if the job does not use NCCL
    cudaStream_t copies;      // runs device_start_copy
    bool transfer_in_flight;  // one has been started, and the compute stream has not waited for it
    void* workspace;          // operations run in order, so each may use all of it
} Gpu;

extern Gpu gpu;

// Ends the job if a CUDA call failed.
#define CUDA(call) cuda_check(call, __FILE__, __LINE__)
void cuda_check(cudaError_t error, const char* file, int line);

// Without NCCL, transfers are staged through the host on the compute stream.
cudaStream_t cuda_stream(Stream stream);

// Later work on `stream` waits for the work that is now queued on `other`. The host does not wait.
void stream_wait_stream(cudaStream_t stream, cudaStream_t other);

// The host runs ahead of the GPU. To learn how far a stream has come without waiting for it, the
// main thread records an event after some work, and the watchdog polls for the finished events.
typedef struct {
    struct QueuedEvent* events;  // events[i] has the id base + i + 1
    int64_t base, finished, recorded;
} EventQueue;

int64_t event_queue_record(EventQueue* queue, cudaStream_t stream, double work);  // returns an id
void event_queue_wait(const EventQueue* queue, cudaStream_t stream, int64_t id);  // `stream` waits
double event_queue_poll(EventQueue* queue);  // returns the work finished since the last poll
void event_queue_free(EventQueue* queue);

// layers.cu. Summed over the n tokens: dbias += dout, and dgain += dout times x normalized with its
// `stats`. Either output may be NULL.
void add_column_sums(float* dbias, float* dgain, const floatX* dout, const floatX* x,
                     const float* stats, int64_t n, int64_t width);

#ifdef __cplusplus
}

#include "ptx.cuh"

// ---------------------------------------------------------------------------------------------
// Launching kernels

constexpr int THREADS = 256;  // in a thread block, unless the launch gives another number
constexpr int WARPS = THREADS / WARP;

#define LAUNCH_WITH(kernel, grid, threads, shared_bytes, ...)                      \
    do {                                                                           \
        (kernel)<<<(grid), (threads), (shared_bytes), gpu.compute>>>(__VA_ARGS__); \
        CUDA(cudaGetLastError());                                                  \
    } while (0)
#define LAUNCH(kernel, grid, ...) LAUNCH_WITH(kernel, grid, THREADS, 0, __VA_ARGS__)

// A kernel can have more than 48 KiB of shared memory only if it is dynamic, and it asks for it.
template <class... Args>
static void launch(void (*kernel)(Args...), dim3 grid, int threads, int bytes, Args... args) {
    CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    LAUNCH_WITH(kernel, grid, threads, bytes, args...);
}

// Tokens always go along a grid's x axis, because y and z are limited to 65,535.
static inline unsigned blocks_for(int64_t threads) {
    return (unsigned)ceil_div(threads, THREADS);
}

// The lanes that share one head, with a pack each. It is a power of two, for their shuffles.
static inline int lanes_for_head(int head_size) {
    return 1 << (int)ceil(log2((double)head_size / PACK));
}

// Softmax subtracts the maximum score. If all are masked it subtracts 0, as -inf - -inf is NaN.
DEVICE float finite_or_zero(float maximum) {
    return maximum == -INFINITY ? 0 : maximum;
}

#endif
