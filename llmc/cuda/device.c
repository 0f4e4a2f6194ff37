// Finds this rank's GPU, and starts and stops the back end.
#include <stdio.h>

#include "gpu.h"
#include "llmc/threads.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else  // a toolkit installed in parts may lack it
#define nvtxRangePushA(name)
#define nvtxRangePop()
#endif

Gpu gpu;

static char description[512];
static double peak_flops;

// NVIDIA's data sheets, in TFLOP/s: dense bf16 with fp32 sums, and plain fp32. The first match
// wins.
static const struct {
    const char* name;
    double bf16, fp32;
} PEAKS[] = {
    {"A100", 312, 19.5},    {"A800", 312, 19.5},     {"H100 PCIe", 756, 51}, {"H100 NVL", 835, 60},
    {"H100", 989, 67},      {"H200 NVL", 835, 60},   {"H200", 989, 67},      {"GH200", 989, 67},
    {"B200", 2250, 75},     {"L40S", 362, 91.6},     {"L4", 121, 30.3},      {"A10", 125, 31.2},
    {"RTX 3090", 71, 35.6}, {"RTX 4090", 165, 82.6},
};

// By whole words: an A10 is no A100. A laptop's chip and a MIG slice have only the name in common.
static double peak_of(const char* name) {
    for (int i = 0; i < COUNT(PEAKS) && !strstr(name, "Laptop") && !strstr(name, "MIG"); i++) {
        const char* at = strstr(name, PEAKS[i].name);
        if (at && (at == name || at[-1] == ' ') && strchr(" -", at[strlen(PEAKS[i].name)])) {
            return 1e12 * (X_IS_BF16 ? PEAKS[i].bf16 : PEAKS[i].fp32);
        }
    }
    return 0;
}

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
    peak_flops = peak_of(p.name) / sharers;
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
