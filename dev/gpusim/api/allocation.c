// The CUDA runtime's allocation of device, pinned and managed memory.
#include "api.h"

enum { PITCH_ALIGNMENT = 512 };

static cudaError_t allocate(void** pointer, size_t bytes, MemoryKind kind) {
    use_device();
    *pointer = bytes ? (void*)memory_allocate(bytes, kind) : NULL;
    return *pointer || !bytes ? cudaSuccess : remember(cudaErrorMemoryAllocation);
}

static cudaError_t release(const char* call, void* pointer, MemoryKind kind) {
    if (pointer) {
        streams_finish_all();
        memory_free(call, (uint64_t)pointer, kind);
    }
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
    ENTER_CUDA;
    return allocate(devPtr, size, DEVICE_MEMORY);
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
    ENTER_CUDA;
    return allocate(ptr, size, PINNED_MEMORY);
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned flags) {
    (void)flags;  // with unified addressing, all pinned memory is mapped and portable
    ENTER_CUDA;
    return allocate(pHost, size, PINNED_MEMORY);
}

cudaError_t cudaFree(void* devPtr) {
    ENTER_CUDA;
    const bool managed = !memory_is_device((uint64_t)devPtr);
    return release(__func__, devPtr, managed ? MANAGED_MEMORY : DEVICE_MEMORY);
}

cudaError_t cudaFreeHost(void* ptr) {
    ENTER_CUDA;
    return release(__func__, ptr, PINNED_MEMORY);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    ENTER_CUDA;
    use_device();
    *total = sim.gpu->memory;
    *free = sim.gpu->memory - sim.world->used[sim.device];
    return cudaSuccess;
}

cudaError_t cudaMallocPitch(void** devPtr, size_t* pitch, size_t width, size_t height) {
    *pitch = ROUND_UP(width, PITCH_ALIGNMENT);
    return cudaMalloc(devPtr, *pitch * height);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* ptr) {
    int device = 0;
    cudaGetDevice(&device);
    ENTER_CUDA;
    const Allocation* a = memory_find((uint64_t)ptr, 1);
    *attributes = (struct cudaPointerAttributes){
        .type = !a                          ? cudaMemoryTypeUnregistered
                : a->kind == DEVICE_MEMORY  ? cudaMemoryTypeDevice
                : a->kind == MANAGED_MEMORY ? cudaMemoryTypeManaged
                                            : cudaMemoryTypeHost,
        .device = a ? device : cudaInvalidDeviceId,
        .devicePointer = a ? (void*)ptr : NULL,
        .hostPointer = memory_is_device((uint64_t)ptr) ? NULL : (void*)ptr,
    };
    return cudaSuccess;
}

// ---------------------------------------------------------------------------------------------
// Stream-ordered allocation. The memory exists at once, and is freed when the stream gets there.

cudaError_t cudaMallocAsync(void** devPtr, size_t size, cudaStream_t hStream) {
    ENTER_CUDA;
    use_device();
    Stream* stream = stream_find(__func__, hStream);
    if (size > (uint64_t)(sim.gpu->memory - sim.world->used[sim.device])) {
        streams_finish(stream_end(stream));  // its queued frees may make room
    }
    return allocate(devPtr, size, DEVICE_MEMORY);
}

static void run_free(void* address) {
    memory_free("cudaFreeAsync", *(uint64_t*)address, DEVICE_MEMORY);
}

cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) {
    ENTER_CUDA;
    if (devPtr) {
        stream_add(stream_find(__func__, hStream), __func__, run_free,
                   duplicate(&devPtr, sizeof devPtr));
    }
    return cudaSuccess;
}

// ---------------------------------------------------------------------------------------------
// Host memory that the GPU can access

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned flags) {
    (void)flags;
    ENTER_CUDA;
    use_device();
    REQUIRE(ptr && size && !memory_is_device((uint64_t)ptr), "this is not a range of host memory");
    return memory_register((uint64_t)ptr, size) ? cudaSuccess
                                                : remember(cudaErrorHostMemoryAlreadyRegistered);
}

cudaError_t cudaHostUnregister(void* ptr) {
    ENTER_CUDA;
    return release(__func__, ptr, REGISTERED_MEMORY);
}

cudaError_t cudaHostGetDevicePointer(void** pDevice, void* pHost, unsigned flags) {
    (void)flags;
    ENTER_CUDA;
    memory_check(__func__, "the host pointer", pHost, 1);
    *pDevice = pHost;
    return cudaSuccess;
}

cudaError_t cudaMallocManaged(void** devPtr, size_t size, unsigned flags) {
    (void)flags;
    ENTER_CUDA;
    return allocate(devPtr, size, MANAGED_MEMORY);
}

// Managed memory never migrates here, so a prefetch is only checked.
#if CUDART_VERSION >= 13000
cudaError_t cudaMemPrefetchAsync(const void* devPtr, size_t count, struct cudaMemLocation location,
                                 unsigned flags, cudaStream_t stream) {
    (void)location, (void)flags;
#else
cudaError_t cudaMemPrefetchAsync(const void* devPtr, size_t count, int device,
                                 cudaStream_t stream) {
    (void)device;
#endif
    ENTER_CUDA;
    stream_find(__func__, stream);
    memory_check(__func__, "the range", devPtr, count);
    return cudaSuccess;
}
