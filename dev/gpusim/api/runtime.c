// The CUDA runtime: devices, errors, allocation, streams and events.
#include <stdio.h>

#include "api.h"

static _Thread_local cudaError_t last_error;
static int current_device;  // among the visible ones
static bool device_in_use;

// ---------------------------------------------------------------------------------------------
// Errors

cudaError_t remember(cudaError_t error) {
    return last_error = error;
}

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char* cudaGetErrorString(cudaError_t error) {
    return error == cudaSuccess                       ? "no error"
           : error == cudaErrorMemoryAllocation       ? "out of memory"
           : error == cudaErrorNoDevice               ? "no CUDA-capable device is detected"
           : error == cudaErrorInvalidDevice          ? "invalid device ordinal"
           : error == cudaErrorNotReady               ? "device not ready"
           : error == cudaErrorNoKernelImageForDevice ? "no kernel image for the device"
                                                      : "unknown error";
}

const char* cudaGetErrorName(cudaError_t error) {
    return cudaGetErrorString(error);
}

// ---------------------------------------------------------------------------------------------
// Devices

// The machine's index of visible device `device`, or -1. The list ends at its first bad entry.
static int physical(int device) {
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    long index = device;
    for (int i = 0; list && i <= device; i++) {
        char* rest;
        index = strtol(list, &rest, 10);
        if (rest == list || index < 0 || index >= sim.gpus) {
            return -1;
        }
        list = rest + (*rest == ',');
    }
    return device >= 0 && index < sim.gpus ? (int)index : -1;
}

void use_device(void) {
    REQUIRE(physical(current_device) >= 0, "no GPU is visible");
    sim.device = physical(current_device);
    device_in_use = true;
}

cudaError_t cudaGetDeviceCount(int* count) {
    ENTER_CUDA;
    int visible = 0;
    while (physical(visible) >= 0) {
        visible++;
    }
    *count = visible;
    return visible ? cudaSuccess : remember(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
    ENTER_CUDA;
    if (physical(device) < 0) {
        return remember(cudaErrorInvalidDevice);
    }
    REQUIRE(!device_in_use || device == current_device,
            "this process already used device %d, and one on several GPUs is not simulated",
            current_device);
    current_device = device;
    sim.device = physical(device);
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
    ENTER_CUDA;
    *device = current_device;
    return cudaSuccess;
}

static struct cudaDeviceProp properties(int index) {
    const Gpu* gpu = sim.gpu;
    struct cudaDeviceProp p = {
        .major = gpu->major,
        .minor = gpu->minor,
        .totalGlobalMem = gpu->memory,
        .multiProcessorCount = gpu->sms,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = gpu->shared_per_block,
        .sharedMemPerMultiprocessor = gpu->shared_per_block + (gpu->major >= 8 ? 1024 : 0),
        .regsPerBlock = 1 << 16,
        .regsPerMultiprocessor = 1 << 16,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = gpu->threads_per_sm,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .pciBusID = 1 + index,
        .canMapHostMemory = 1,
        .unifiedAddressing = 1,
    };
    snprintf(p.name, sizeof p.name, "%s", gpu->title);
    snprintf(p.uuid.bytes, sizeof p.uuid.bytes, "gpusim-%d", index % MAX_GPUS);
    return p;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* prop, int device) {
    ENTER_CUDA;
    if (physical(device) < 0) {
        return remember(cudaErrorInvalidDevice);
    }
    *prop = properties(physical(device));
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attr, int device) {
    ENTER_CUDA;
    const struct cudaDeviceProp p = properties(0);
    const int64_t known[][2] = {
        {cudaDevAttrComputeCapabilityMajor, p.major},
        {cudaDevAttrComputeCapabilityMinor, p.minor},
        {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
        {cudaDevAttrWarpSize, p.warpSize},
        {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
        {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
        {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
        {cudaDevAttrMaxSharedMemoryPerBlock, (int64_t)p.sharedMemPerBlock},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, (int64_t)p.sharedMemPerBlockOptin},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, (int64_t)p.sharedMemPerMultiprocessor},
    };
    for (int i = 0; i < COUNT(known); i++) {
        if (known[i][0] == attr) {
            *value = (int)known[i][1];
            return physical(device) < 0 ? remember(cudaErrorInvalidDevice) : cudaSuccess;
        }
    }
    fault("cudaDeviceGetAttribute: attribute %d is not simulated", attr);
}

cudaError_t cudaRuntimeGetVersion(int* runtimeVersion) {
    *runtimeVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
    return cudaRuntimeGetVersion(driverVersion);
}

cudaError_t cudaDeviceSynchronize(void) {
    ENTER_CUDA;
    streams_finish_all();
    return cudaSuccess;
}

// ---------------------------------------------------------------------------------------------
// Allocation

static cudaError_t allocate(void** pointer, size_t bytes, bool pinned) {
    use_device();
    *pointer = bytes ? (void*)memory_allocate(bytes, pinned) : NULL;
    return *pointer || !bytes ? cudaSuccess : remember(cudaErrorMemoryAllocation);
}

static cudaError_t release(const char* call, void* pointer, bool pinned) {
    if (pointer) {
        streams_finish_all();
        memory_free(call, (uint64_t)pointer, pinned);
    }
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
    ENTER_CUDA;
    return allocate(devPtr, size, false);
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
    ENTER_CUDA;
    return allocate(ptr, size, true);
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned flags) {
    (void)flags;  // with unified addressing, all pinned memory is mapped and portable
    return cudaMallocHost(pHost, size);
}

cudaError_t cudaFree(void* devPtr) {
    ENTER_CUDA;
    return release(__func__, devPtr, false);
}

cudaError_t cudaFreeHost(void* ptr) {
    ENTER_CUDA;
    return release(__func__, ptr, true);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    ENTER_CUDA;
    use_device();
    *total = sim.gpu->memory;
    *free = sim.gpu->memory - sim.world->used[sim.device];
    return cudaSuccess;
}

// ---------------------------------------------------------------------------------------------
// Streams

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
    ENTER_CUDA;
    use_device();
    *pStream = (cudaStream_t)stream_create(!(flags & cudaStreamNonBlocking));
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
    return cudaStreamCreateWithFlags(pStream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int priority) {
    (void)priority;  // it promises no order
    return cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
    int unwanted;
    *(leastPriority ? leastPriority : &unwanted) = 0;
    *(greatestPriority ? greatestPriority : &unwanted) = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    ENTER_CUDA;
    stream_destroy(stream_find(__func__, stream));
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ENTER_CUDA;
    streams_finish(stream_end(stream_find(__func__, stream)));
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    ENTER_CUDA;
    const Mark end = stream_end(stream_find(__func__, stream));
    return streams_advance(end) ? cudaSuccess : cudaErrorNotReady;
}

// ---------------------------------------------------------------------------------------------
// Events. One is its latest record: waiting for one that was never recorded orders nothing.

struct CUevent_st {
    Mark mark;
    double time;
    bool timed, destroyed;
};

static cudaEvent_t live(const char* call, cudaEvent_t event) {
    if (!event || event->destroyed) {
        fault("%s: %p is not a live event", call, (void*)event);
    }
    return event;
}

static void stamp(void* event) {
    (*(cudaEvent_t*)event)->time = now();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
    ENTER_CUDA;
    use_device();
    *event = zeroed(sizeof(struct CUevent_st));
    (*event)->timed = !(flags & cudaEventDisableTiming);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    ENTER_CUDA;
    live(__func__, event)->destroyed = true;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ENTER_CUDA;
    Stream* on = stream_find(__func__, stream);
    if (live(__func__, event)->timed) {
        stream_add(on, stamp, duplicate(&event, sizeof(cudaEvent_t)));
    }
    event->mark = stream_end(on);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    ENTER_CUDA;
    REQUIRE(flags == 0, "graph capture is not simulated");
    stream_wait(stream_find(__func__, stream), live(__func__, event)->mark);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ENTER_CUDA;
    streams_finish(live(__func__, event)->mark);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    ENTER_CUDA;
    return streams_advance(live(__func__, event)->mark) ? cudaSuccess : cudaErrorNotReady;
}

// The simulator's own time, which says nothing about a GPU's.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
    ENTER_CUDA;
    REQUIRE(live(__func__, start)->time > 0 && live(__func__, end)->time > 0,
            "both events must have timing, and have completed");
    *ms = (float)(1e3 * (end->time - start->time));
    return cudaSuccess;
}
