// This rank's GPU: its errors, its streams and events, its memory, and starting and stopping it.
#include <pthread.h>

#include "cuda.cuh"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else  // a partial installation of the toolkit may not have NVTX
#define nvtxRangePushA(name)
#define nvtxRangePop()
#endif

Gpu gpu;

void cuda_check(cudaError_t error, const char* file, int line) {
    if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
        fail("there is no NVIDIA driver here, or it is too old for CUDA %d; run on a machine where "
             "nvidia-smi shows that version or later, or build for the CPU: make DEVICE=cpu",
             CUDART_VERSION / 1000);
    } else if (error == cudaErrorNoDevice) {
        fail("no GPU is visible; check CUDA_VISIBLE_DEVICES and that the job was given GPUs, or "
             "build for the CPU: make DEVICE=cpu");
    } else if (error == cudaErrorNoKernelImageForDevice ||
               error == cudaErrorUnsupportedPtxVersion) {
        fail("this build has no code for the %s; rebuild it: make GPU_COMPUTE_CAPABILITY=%d%d",
             gpu.properties.name, gpu.properties.major, gpu.properties.minor);
    } else if (error != cudaSuccess) {
        fail("CUDA failed at %s:%d: %s%s", file, line, cudaGetErrorString(error),
             error == cudaErrorMemoryAllocation ? "; see whether nvidia-smi shows other jobs" : "");
    }
}

// ---------------------------------------------------------------------------------------------
// Streams and events

cudaStream_t cuda_stream(Stream stream) {
    if (stream == STREAM_COPIES) {
        return gpu.copies;
    }
    return stream == STREAM_TRANSFERS && gpu.transfers ? gpu.transfers : gpu.compute;
}

static cudaEvent_t record_event(cudaStream_t stream, unsigned flags) {
    cudaEvent_t event;
    CUDA(cudaEventCreateWithFlags(&event, flags));
    CUDA(cudaEventRecord(event, stream));
    return event;
}

void stream_wait_stream(cudaStream_t stream, cudaStream_t other) {
    cudaEvent_t event = record_event(other, cudaEventDisableTiming);
    CUDA(cudaStreamWaitEvent(stream, event, 0));
    CUDA(cudaEventDestroy(event));  // CUDA keeps it until it has happened
}

typedef struct QueuedEvent {
    cudaEvent_t event;
    double work;
} QueuedEvent;

// A poll changes only `finished`, and the main thread changes everything else in a queue. Neither
// calls CUDA while it has the lock.
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;

// Removes the events up to `id`, which no poll may still be using.
static void remove_events(EventQueue* queue, int64_t id) {
    const int64_t count = id - queue->base;
    for (int64_t i = 0; i < count; i++) {
        CUDA(cudaEventDestroy(queue->events[i].event));
    }
    if (count > 0) {
        pthread_mutex_lock(&queue_lock);
        memmove(queue->events, queue->events + count, (queue->recorded - id) * sizeof(QueuedEvent));
        queue->base = id;
        pthread_mutex_unlock(&queue_lock);
    }
}

int64_t event_queue_record(EventQueue* queue, cudaStream_t stream, double work) {
    const QueuedEvent newest = {record_event(stream, cudaEventDisableTiming), work};
    pthread_mutex_lock(&queue_lock);
    const int64_t i = queue->recorded - queue->base;
    queue->recorded++;
    queue->events = HOST_RESIZE(queue->events, QueuedEvent, round_up(i + 1, 256));
    queue->events[i] = newest;
    const int64_t finished = queue->finished;
    pthread_mutex_unlock(&queue_lock);
    remove_events(queue, finished);
    return queue->recorded;
}

void event_queue_wait(const EventQueue* queue, cudaStream_t stream, int64_t id) {
    if (id > queue->base) {  // the older events have finished
        CUDA(cudaStreamWaitEvent(stream, queue->events[id - queue->base - 1].event, 0));
    }
}

// A poll ignores CUDA errors. The main thread reports them at its next call.
double event_queue_poll(EventQueue* queue) {
    cudaSetDevice(gpu.device);  // each thread has its own current device
    double work = 0;
    pthread_mutex_lock(&queue_lock);
    for (; queue->finished < queue->recorded; queue->finished++) {
        const QueuedEvent oldest = queue->events[queue->finished - queue->base];
        pthread_mutex_unlock(&queue_lock);
        if (cudaEventQuery(oldest.event) != cudaSuccess) {
            return work;
        }
        work += oldest.work;
        pthread_mutex_lock(&queue_lock);
    }
    pthread_mutex_unlock(&queue_lock);
    return work;
}

void event_queue_free(EventQueue* queue) {
    remove_events(queue, queue->recorded);
    free(queue->events);
    *queue = (EventQueue){0};
}

// ---------------------------------------------------------------------------------------------
// Timestamps and profiling

// The timestamps that have not been read yet.
static struct Timestamp {
    cudaEvent_t event;
    double* host;
} * timestamps;
static int64_t timestamp_count;

void device_timestamp(double* host, Stream stream) {
    if (cuda_stream(stream) != gpu.compute) {  // its work starts after the computation before it
        stream_wait_stream(cuda_stream(stream), gpu.compute);
    }
    cudaEvent_t event = record_event(cuda_stream(stream), cudaEventDefault);
    timestamps = HOST_RESIZE(timestamps, struct Timestamp, round_up(timestamp_count + 1, 256));
    timestamps[timestamp_count++] = (struct Timestamp){event, host};
}

// CUDA gives only the time between two events. So the host waits for one more event, reads its own
// clock, and counts back from there.
static void read_timestamps(void) {
    CUDA(cudaStreamSynchronize(cuda_stream(STREAM_TRANSFERS)));
    CUDA(cudaStreamSynchronize(gpu.copies));
    cudaEvent_t last = record_event(gpu.compute, cudaEventDefault);
    CUDA(cudaEventSynchronize(last));
    const double now = now_seconds();
    for (; timestamp_count > 0; timestamp_count--) {
        const struct Timestamp timestamp = timestamps[timestamp_count - 1];
        float milliseconds;
        CUDA(cudaEventElapsedTime(&milliseconds, timestamp.event, last));
        CUDA(cudaEventDestroy(timestamp.event));
        *timestamp.host = now - milliseconds / 1e3;
    }
    CUDA(cudaEventDestroy(last));
}

void device_name_phase(const char* name) {
    static bool in_phase;
    if (in_phase) {
        nvtxRangePop();
    }
    if (name) {
        nvtxRangePushA(name);
    }
    in_phase = name != NULL;
}

// ---------------------------------------------------------------------------------------------
// Memory

static int ranks_on_this_gpu = 1;
static int64_t available_at_start;

DeviceInfo device_info(void) {
    return (DeviceInfo){.is_gpu = true,
                        .name = gpu.properties.name,
                        .major = gpu.properties.major,
                        .sms = gpu.properties.multiProcessorCount,
                        .ranks = ranks_on_this_gpu,
                        .memory = (int64_t)gpu.properties.totalGlobalMem};
}

static int64_t share_of_free_memory(void) {
    size_t bytes;
    CUDA(cudaMemGetInfo(&bytes, &(size_t){0}));
    return max64(0, (int64_t)bytes / ranks_on_this_gpu - GPU_RESERVED_BYTES);
}

// NCCL's buffers come after the start. But on a shared GPU, another rank may then be allocating.
int64_t device_bytes_available(void) {
    return ranks_on_this_gpu == 1 && gpu.transfers ? share_of_free_memory() : available_at_start;
}

void* device_alloc(int64_t bytes) {
    void* pointer;
    const cudaError_t error = cudaMalloc(&pointer, max64(bytes, 1));
    if (error == cudaErrorMemoryAllocation) {
        fail("out of GPU memory: could not allocate %ld MiB; see whether nvidia-smi shows "
             "other jobs, or lower -b or -t",
             bytes >> 20);
    }
    CUDA(error);
    return pointer;
}

void device_free(void* memory) {
    CUDA(cudaStreamSynchronize(gpu.compute));
    CUDA(cudaFree(memory));
}

void* device_alloc_pinned(int64_t bytes) {
    void* pointer;
    const cudaError_t error = cudaHostAlloc(&pointer, bytes, cudaHostAllocDefault);
    if (error != cudaSuccess) {
        fail("CUDA could not pin the %s of host memory that --offload needs on this rank (%s); "
             "free some memory, raise the job's limits on memory and on locked memory "
             "(ulimit -l), or lower -b or -t",
             text_bytes((double)bytes).text, cudaGetErrorString(error));
    }
    return pointer;
}

void device_free_pinned(void* memory) {
    CUDA(cudaStreamSynchronize(gpu.compute));
    CUDA(cudaFreeHost(memory));
}

static EventQueue copies_in_flight;

int64_t device_start_copy(void* dst, const void* src, int64_t bytes) {
    stream_wait_stream(gpu.copies, gpu.compute);
    CUDA(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, gpu.copies));
    return event_queue_record(&copies_in_flight, gpu.copies, 0);
}

void device_wait_for_copy(Stream stream, int64_t id) {
    event_queue_wait(&copies_in_flight, cuda_stream(stream), id);
}

// A copy from pageable host memory may make the host wait for the stream. So uploads go through a
// pinned staging buffer. It is empty again after each device_wait, and is rarely full before that.
enum { STAGING_BYTES = 32 << 20 };
static char* staging;
static int64_t staging_used;

void device_wait(void) {
    CUDA(cudaStreamSynchronize(gpu.compute));
    staging_used = 0;
    event_queue_poll(&copies_in_flight);
    watchdog_poll();
    if (timestamp_count > 0) {
        read_timestamps();
    }
}

void device_upload(void* dst, const void* host, int64_t bytes) {
    for (int64_t at = 0; at < bytes;) {
        if (staging_used == STAGING_BYTES) {
            CUDA(cudaStreamSynchronize(gpu.compute));
            staging_used = 0;
        }
        const int64_t chunk = min64(bytes - at, STAGING_BYTES - staging_used);
        const void* pinned = memcpy(staging + staging_used, (const char*)host + at, chunk);
        CUDA(cudaMemcpyAsync((char*)dst + at, pinned, chunk, cudaMemcpyDefault, gpu.compute));
        staging_used += round_up(chunk, 256);
        at += chunk;
    }
}

void device_download(void* host, const void* src, int64_t bytes) {
    CUDA(cudaMemcpyAsync(host, src, bytes, cudaMemcpyDefault, gpu.compute));
    device_wait();
}

void device_fill(void* dst, int byte, int64_t bytes) {
    CUDA(cudaMemsetAsync(dst, byte, bytes, gpu.compute));
}

void device_copy(void* dst, const void* src, int64_t bytes) {
    CUDA(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, gpu.compute));
}

// ---------------------------------------------------------------------------------------------
// Starting and stopping

// A launcher may give each rank its own list of visible GPUs, so GPUs are compared by their UUIDs.
static int count_ranks_on_this_gpu(void) {
    cudaUUID_t* uuids = HOST_ALLOC(cudaUUID_t, job.size);
    uuids[job.rank] = gpu.properties.uuid;
    job_all_gather(uuids, sizeof(cudaUUID_t));
    int ranks = 1;
    for (int rank = 0; rank < job.size; rank++) {
        if (rank != job.rank && memcmp(&uuids[rank], &uuids[job.rank], sizeof *uuids) == 0) {
            ranks++;
        }
    }
    free(uuids);
    return ranks;
}

const char* device_start(void) {
    const struct cudaDeviceProp* p = &gpu.properties;
    int visible = 1;
    CUDA(cudaGetDeviceCount(&visible));
    gpu.device = job.local_rank % visible;
    CUDA(cudaGetDeviceProperties(&gpu.properties, gpu.device));
    if (X_IS_BF16 && p->major < 8) {
        fail("the %s has compute capability %d.%d, and bf16 needs 8.0; build in fp32: "
             "make PRECISION=fp32 GPU_COMPUTE_CAPABILITY=%d%d",
             p->name, p->major, p->minor, p->major, p->minor);
    }
    CUDA(cudaSetDevice(gpu.device));
    CUDA(cudaStreamCreateWithFlags(&gpu.compute, cudaStreamNonBlocking));

    // NCCL needs a GPU for each rank, unless it is told otherwise. Its kernels use a few SMs, and
    // with the highest priority they get the first SMs on which a thread block of attention ends.
    const char* shares = getenv("NCCL_MULTI_RANK_GPU_ENABLE");
    const bool can_share = job_min(shares && strcmp(shares, "1") == 0) == 1;
    ranks_on_this_gpu = count_ranks_on_this_gpu();
    if (job.size > 1 && (can_share || job_max(ranks_on_this_gpu) == 1)) {
        int highest;
        CUDA(cudaDeviceGetStreamPriorityRange(&(int){0}, &highest));
        CUDA(cudaStreamCreateWithPriority(&gpu.transfers, cudaStreamNonBlocking, highest));
    }

    CUDA(cudaStreamCreateWithFlags(&gpu.copies, cudaStreamNonBlocking));

    gpu.workspace = device_alloc(GPU_WORKSPACE_BYTES);
    CUDA(cudaMallocHost((void**)&staging, STAGING_BYTES));

    // The barriers make all ranks on one GPU see the same free memory.
    job_barrier();
    available_at_start = share_of_free_memory();
    job_barrier();
    return text_format("%s, " PRECISION_NAME, p->name);
}

void device_finish(void) {
    device_free(gpu.workspace);  // this waits for the compute stream
    CUDA(cudaFreeHost(staging));
    event_queue_free(&copies_in_flight);
    CUDA(cudaStreamDestroy(gpu.compute));
    CUDA(cudaStreamDestroy(gpu.copies));
    if (gpu.transfers) {
        CUDA(cudaStreamDestroy(gpu.transfers));
    }
    gpu.transfers = NULL;
}
