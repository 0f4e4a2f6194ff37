// Finds this rank's GPU, and starts and stops the back end.
#include <stdio.h>

#include "gpu.h"
#include "llmc/system/threads.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else  // a toolkit installed in parts may lack it
#define nvtxRangePushA(name)
#define nvtxRangePop()
#endif

Gpu gpu;

static char description[512];
static double peak_flops;

void cuda_check(cudaError_t error, const char* file, int line) {
    struct cudaDeviceProp p;
    if (error == cudaSuccess) {
        return;
    }
    if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
        fail("there is no NVIDIA driver here, or it is too old for CUDA %d; run on a machine where "
             "nvidia-smi shows that version or later, or build for the CPU: make DEVICE=cpu",
             CUDART_VERSION / 1000);
    }
    if (error == cudaErrorNoDevice) {
        fail("no GPU is visible; check CUDA_VISIBLE_DEVICES and that the job was given GPUs, or "
             "build for the CPU: make DEVICE=cpu");
    }
    if ((error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) &&
        cudaGetDeviceProperties(&p, gpu.device) == cudaSuccess) {
        fail("this build has no code for the %s; rebuild it: make GPU_COMPUTE_CAPABILITY=%d%d",
             p.name, p.major, p.minor);
    }
    fail("CUDA failed at %s:%d: %s%s", file, line, cudaGetErrorString(error),
         error == cudaErrorMemoryAllocation ? "; see whether nvidia-smi shows other jobs" : "");
}

// Returns how many ranks have this GPU. A launcher may give each rank its own list of visible
// GPUs, so they are told apart by their UUIDs.
static int count_sharers(const struct cudaDeviceProp* p) {
    cudaUUID_t* uuids = host_alloc(job_size() * (int64_t)sizeof(cudaUUID_t));
    uuids[job_rank()] = p->uuid;
    job_all_gather(uuids, sizeof(cudaUUID_t));
    int sharers = 1;
    for (int rank = 0; rank < job_size(); rank++) {
        sharers += rank != job_rank() && memcmp(&uuids[rank], &p->uuid, sizeof(cudaUUID_t)) == 0;
    }
    free(uuids);
    return sharers;
}

void backend_start(const BackendOptions* options) {
    threads_start(options->threads);
    int visible = 1;
    struct cudaDeviceProp p;
    CUDA(cudaGetDeviceCount(&visible));
    gpu.device = job_local_rank() % visible;
    CUDA(cudaGetDeviceProperties(&p, gpu.device));
    if (X_IS_BF16 && p.major < 8) {
        fail("the %s has compute capability %d.%d, and bf16 needs 8.0; build in fp32: "
             "make PRECISION=fp32 GPU_COMPUTE_CAPABILITY=%d%d",
             p.name, p.major, p.minor, p.major, p.minor);
    }
    CUDA(cudaSetDevice(gpu.device));
    CUDA(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking));

    const int sharers = count_sharers(&p);
    gpu.shared = job_max(sharers) > 1;
    gpu.atomic_dq = options->atomic_dq;
    if (gpu.shared) {
        say("note: there are more ranks than GPUs, so ranks share them, and their tensors travel "
            "through host memory. The results are right, but one rank a GPU is much faster");
    }
    peak_flops = gpu_model(p.name) ? gpu_peak_flops(gpu_model(p.name)) / sharers : 0;
    snprintf(description, sizeof description, "%s, %s, %s attention%s, cuBLASLt%s", p.name,
             PRECISION_NAME, X_IS_BF16 ? "tensor-core" : "plain",
             X_IS_BF16 && gpu.atomic_dq ? " with atomic dQ" : "",
             job_size() == 1 ? ""
             : gpu.shared    ? ", MPI"
                             : ", NCCL");

    matmul_start();
    memory_start(sharers);
    monitor_start(options);
#ifdef PRECISION_BF16
    if (options->head_size) {
        flash_check(options->head_size);
    }
#endif
}

void backend_finish(void) {
    CUDA(cudaStreamSynchronize(gpu.stream));
    monitor_finish();
    memory_finish();
    matmul_finish();
    CUDA(cudaStreamDestroy(gpu.stream));
}

bool backend_is_gpu(void) {
    return true;
}

const char* backend_describe(void) {
    return description;
}

double backend_peak_flops(void) {
    return peak_flops;
}

void backend_phase(const char* name) {
    static bool open;
    if (open) {
        nvtxRangePop();
    }
    if (name) {
        nvtxRangePushA(name);
    }
    open = name != NULL;
}
