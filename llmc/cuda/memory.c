// The GPU's memory, and the way to it from the host's.
//
// A copy from ordinary host memory may make the host wait for the stream. So uploads pass through
// a ring of pinned buffers, and the host waits only when it is a whole ring ahead of the GPU.
#include "gpu.h"

enum { STAGES = 4, STAGE_BYTES = 8 << 20 };

typedef struct Allocation {
    struct Allocation* next;
    void* memory;
    int64_t bytes;
} Allocation;

static struct {
    Allocation* allocations;
    int64_t available, bytes, peak;
    char* stages;
    cudaEvent_t emptied[STAGES];
    int stage;
    int64_t filled;  // of that stage
} held;

void memory_start(int ranks_here) {
    gpu.workspace = device_alloc(GPU_WORKSPACE_BYTES);
    CUDA(cudaMallocHost((void**)&held.stages, (size_t)STAGES * STAGE_BYTES));
    for (int i = 0; i < STAGES; i++) {
        CUDA(cudaEventCreateWithFlags(&held.emptied[i], cudaEventDisableTiming));
    }

    // The libraries load their kernels, and NCCL makes its buffers, only when they are first used.
    const int64_t kept_back = job_size() > 1 && !gpu.shared ? 1536 << 20 : 256 << 20;
    size_t free_bytes;
    size_t total;
    job_barrier();
    CUDA(cudaMemGetInfo(&free_bytes, &total));
    job_barrier();
    held.available = max64(0, (int64_t)free_bytes / ranks_here - kept_back);
}

void memory_finish(void) {
    for (int i = 0; i < STAGES; i++) {
        CUDA(cudaEventDestroy(held.emptied[i]));
    }
    CUDA(cudaFreeHost(held.stages));
    device_free(gpu.workspace);
}

int64_t device_bytes_available(void) {
    return held.available;
}

int64_t device_bytes_peak(void) {
    return held.peak;
}

void* device_alloc(int64_t bytes) {
    Allocation* a = host_alloc(sizeof(Allocation));
    *a = (Allocation){held.allocations, NULL, bytes};
    const cudaError_t error = cudaMalloc(&a->memory, max64(bytes, 1));
    if (error == cudaErrorMemoryAllocation) {
        fail("out of GPU memory: could not allocate %" PRId64 " MiB; see whether nvidia-smi shows "
             "other jobs, or lower -b or -t",
             bytes >> 20);
    }
    CUDA(error);
    held.allocations = a;
    held.bytes += bytes;
    held.peak = max64(held.peak, held.bytes);
    return a->memory;
}

void device_free(void* memory) {
    Allocation** link = &held.allocations;
    while ((*link)->memory != memory) {
        link = &(*link)->next;
    }
    Allocation* a = *link;
    *link = a->next;
    held.bytes -= a->bytes;
    CUDA(cudaStreamSynchronize(gpu.stream));
    CUDA(cudaFree(memory));
    free(a);
}

void device_upload(void* dst, const void* host, int64_t bytes) {
    for (int64_t at = 0; at < bytes;) {
        if (held.filled == STAGE_BYTES) {
            CUDA(cudaEventRecord(held.emptied[held.stage], gpu.stream));
            held.stage = (held.stage + 1) % STAGES;
            held.filled = 0;
            CUDA(cudaEventSynchronize(held.emptied[held.stage]));
        }
        const int64_t piece = min64(bytes - at, STAGE_BYTES - held.filled);
        char* staged = held.stages + (int64_t)held.stage * STAGE_BYTES + held.filled;
        memcpy(staged, (const char*)host + at, piece);
        CUDA(cudaMemcpyAsync((char*)dst + at, staged, piece, cudaMemcpyHostToDevice, gpu.stream));
        held.filled += round_up(piece, 256);
        at += piece;
    }
}

void device_download(void* host, const void* src, int64_t bytes) {
    CUDA(cudaMemcpyAsync(host, src, bytes, cudaMemcpyDeviceToHost, gpu.stream));
    device_wait();
}

void device_wait(void) {
    CUDA(cudaStreamSynchronize(gpu.stream));
    monitor_poll();
    stamps_read();
}

void device_fill(void* dst, int byte, int64_t bytes) {
    CUDA(cudaMemsetAsync(dst, byte, bytes, gpu.stream));
}

void device_copy(void* dst, const void* src, int64_t bytes) {
    CUDA(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDeviceToDevice, gpu.stream));
}
