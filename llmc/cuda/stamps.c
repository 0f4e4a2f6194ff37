// device_stamp. An event takes the GPU's time, which becomes the host's when the two next meet.
#include "gpu.h"

typedef struct Stamp {
    struct Stamp* next;
    cudaEvent_t event;
    double* seconds;
} Stamp;

static Stamp* unread;

static cudaEvent_t record(cudaStream_t stream) {
    cudaEvent_t event;
    CUDA(cudaEventCreate(&event));
    CUDA(cudaEventRecord(event, stream));
    return event;
}

void device_stamp(double* host, Track track) {
    const bool apart = track == TRACK_TRANSFERS && gpu.transfers;
    if (apart) {
        transfers_follow_compute();
    }
    Stamp* stamp = host_alloc(sizeof(Stamp));
    *stamp = (Stamp){unread, record(apart ? gpu.transfers : gpu.stream), host};
    unread = stamp;
}

void stamps_read(void) {
    if (!unread) {
        return;
    }
    if (gpu.transfers) {
        CUDA(cudaStreamSynchronize(gpu.transfers));
    }
    cudaEvent_t meeting = record(gpu.stream);
    CUDA(cudaEventSynchronize(meeting));
    const double now = now_seconds();
    while (unread) {
        Stamp* stamp = unread;
        float milliseconds;
        CUDA(cudaEventElapsedTime(&milliseconds, stamp->event, meeting));
        CUDA(cudaEventDestroy(stamp->event));
        *stamp->seconds = now - milliseconds / 1e3;
        unread = stamp->next;
        free(stamp);
    }
    CUDA(cudaEventDestroy(meeting));
}
