// occupancy MAJOR MINOR THREADS REGISTERS SHARED_BYTES: prints the warps that NVIDIA's own
// calculation puts on an SM of a consumer GPU, which has 100 KiB of shared memory.
#include <cuda_occupancy.h>

#include "common.cuh"

int main(int argc, char** argv) {
    EXPECT(argc == 6);
    cudaOccDeviceProp gpu;
    gpu.computeMajor = std::stoi(argv[1]);
    gpu.computeMinor = std::stoi(argv[2]);
    gpu.maxThreadsPerBlock = 1024;
    gpu.maxThreadsPerMultiprocessor = 1536;
    gpu.regsPerBlock = gpu.regsPerMultiprocessor = 1 << 16;
    gpu.warpSize = 32;
    gpu.numSms = 1;
    gpu.sharedMemPerBlock = 48 << 10;
    gpu.sharedMemPerBlockOptin = 99 << 10;
    gpu.sharedMemPerMultiprocessor = 100 << 10;
    gpu.reservedSharedMemPerBlock = 1 << 10;

    const int threads = std::stoi(argv[3]);
    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = threads;
    kernel.numRegs = std::stoi(argv[4]);
    kernel.maxDynamicSharedSizeBytes = std::stoi(argv[5]);
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    kernel.numBlockBarriers = 1;

    const cudaOccDeviceState state;
    cudaOccResult result;
    OK(cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads,
                                               kernel.maxDynamicSharedSizeBytes));
    printf("%d\n", result.activeBlocksPerMultiprocessor * threads / 32);
}
