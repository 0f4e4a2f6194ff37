// The CUDA runtime's copies and fills. Each returns as early as the manual's page on "API
// synchronization behavior" allows. In a dry run nothing moves, and the host reads zeros.
#include <stdio.h>

#include "registry.h"

typedef enum { PAGEABLE, PINNED, MANAGED, DEVICE } Location;

typedef struct {
    uint64_t dst, dst_pitch, src, src_pitch;  // without a src, it is a fill
    uint64_t width, rows;
    int byte;
    char name[48];  // for --log
} Copy;

static uint64_t extent(const Copy* c, uint64_t pitch) {
    return (c->rows - 1) * pitch + c->width;
}

static Location location_of(const char* call, const char* what, uint64_t address, uint64_t bytes) {
    if (memory_is_device(address) || memory_find(address, 1) || !address) {
        memory_check(call, what, (void*)address, bytes);
        const MemoryKind kind = memory_find(address, bytes)->kind;
        return kind == DEVICE_MEMORY ? DEVICE : kind == MANAGED_MEMORY ? MANAGED : PINNED;
    }
    return PAGEABLE;
}

// A dry run with --counters executes some thread blocks, which need their tables of indices.
static bool is_skipped(const Copy* c) {
    const bool small_upload = c->src && !memory_is_device(c->src) && c->width * c->rows <= 1 << 20;
    const Allocation* destination = memory_find(c->dst, 1);
    if (destination && destination->kind == PINNED_MEMORY) {
        return sim.dry;
    }
    return sim.dry && memory_is_device(c->dst) && !(sim.counters && small_upload);
}

static void run_copy(void* data) {
    const Copy* c = data;
    const bool skipped = is_skipped(c);
    const bool fills = !c->src || (sim.dry && memory_is_device(c->src));
    for (uint64_t row = 0; !skipped && row < c->rows; row++) {
        if (fills) {
            memory_fill(c->dst + row * c->dst_pitch, c->byte, c->width);
        } else {
            memory_copy(c->dst + row * c->dst_pitch, c->src + row * c->src_pitch, c->width);
        }
    }
}

static void queue_copy(Stream* stream, Copy* c) {
    const int passes = !memory_is_device(c->dst) ? 0 : !c->src ? 1 : 2 * memory_is_device(c->src);
    sim.totals.copies++;
    sim.totals.copy_bytes += (int64_t)(passes * c->width * c->rows);
    const char* kind = c->src ? "copy" : "memset";
    if (c->src && memory_is_device(c->src) != memory_is_device(c->dst)) {
        kind = memory_is_device(c->dst) ? "upload" : "download";
    }
    snprintf(c->name, sizeof c->name, "%s of %lu bytes", kind, c->width * c->rows);
    stream_add(stream, c->name, run_copy, c);
}

static cudaError_t copy(const char* call, Copy c, enum cudaMemcpyKind kind, cudaStream_t handle,
                        bool async) {
    use_device();
    Stream* stream = stream_find(call, handle);
    if (c.width == 0 || c.rows == 0) {
        return cudaSuccess;
    }
    if (c.width > MIN(c.dst_pitch, c.src_pitch) ||
        (c.rows > 1 && MAX(c.dst_pitch, c.src_pitch) > INT32_MAX)) {
        fault("%s: a pitch must be at least the width, and below 2 GiB", call);
    }
    const uint64_t src_bytes = extent(&c, c.src_pitch);
    const uint64_t dst_bytes = extent(&c, c.dst_pitch);
    const Location from = location_of(call, "the source", c.src, src_bytes);
    const Location to = location_of(call, "the destination", c.dst, dst_bytes);
    const bool any_kind = kind == cudaMemcpyDefault || from == MANAGED || to == MANAGED;
    if (!any_kind && (int)kind != 2 * (from == DEVICE) + (to == DEVICE)) {
        fault("%s: the kind is wrong for a copy from %s to %s", call,
              from == DEVICE ? "device" : "host", to == DEVICE ? "device" : "host");
    }
    if (c.rows == 1 && c.src < c.dst + dst_bytes && c.dst < c.src + src_bytes) {
        fault("%s: the source and the destination overlap", call);
    }

    // Pageable memory is read before the call returns, but reaches the device later.
    const bool stages = from == PAGEABLE && to == DEVICE && !is_skipped(&c);
    if (stages && !async) {
        streams_finish(stream_end(stream));
    }
    Copy* queued = zeroed(sizeof c + (stages ? src_bytes : 0));
    *queued = c;
    if (stages) {
        queued->src = (uint64_t)memcpy(queued + 1, (void*)c.src, src_bytes);
    }
    queue_copy(stream, queued);
    if ((from != DEVICE && to != DEVICE) || (!async && (to != DEVICE || from == PINNED))) {
        streams_finish(stream_end(stream));
    }
    return cudaSuccess;
}

static Copy flat(void* dst, const void* src, size_t count) {
    return (Copy){(uint64_t)dst, count, (uint64_t)src, count, count, 1, 0};
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, enum cudaMemcpyKind kind) {
    ENTER_CUDA;
    return copy(__func__, flat(dst, src, count), kind, NULL, false);
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    ENTER_CUDA;
    return copy(__func__, flat(dst, src, count), kind, stream, true);
}

cudaError_t cudaMemcpy2D(void* dst, size_t dpitch, const void* src, size_t spitch, size_t width,
                         size_t height, enum cudaMemcpyKind kind) {
    ENTER_CUDA;
    const Copy c = {(uint64_t)dst, dpitch, (uint64_t)src, spitch, width, height, 0};
    return copy(__func__, c, kind, NULL, false);
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream) {
    ENTER_CUDA;
    const Copy c = {(uint64_t)dst, dpitch, (uint64_t)src, spitch, width, height, 0};
    return copy(__func__, c, kind, stream, true);
}

static cudaError_t fill(const char* call, Copy c, cudaStream_t handle, bool async) {
    Stream* stream = stream_find(call, handle);
    if (c.width == 0 || c.rows == 0) {
        return cudaSuccess;
    }
    if (c.width > c.dst_pitch) {
        fault("%s: the pitch must be at least the width", call);
    }
    memory_check(call, "the destination", (void*)c.dst, extent(&c, c.dst_pitch));
    queue_copy(stream, duplicate(&c, sizeof c));
    if (!async && !memory_is_device(c.dst)) {
        streams_finish(stream_end(stream));
    }
    return cudaSuccess;
}

cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
    ENTER_CUDA;
    return fill(__func__, (Copy){(uint64_t)devPtr, count, 0, 0, count, 1, value}, NULL, false);
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
    ENTER_CUDA;
    return fill(__func__, (Copy){(uint64_t)devPtr, count, 0, 0, count, 1, value}, stream, true);
}

cudaError_t cudaMemset2D(void* devPtr, size_t pitch, int value, size_t width, size_t height) {
    ENTER_CUDA;
    return fill(__func__, (Copy){(uint64_t)devPtr, pitch, 0, 0, width, height, value}, NULL, false);
}

cudaError_t cudaMemset2DAsync(void* devPtr, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
    ENTER_CUDA;
    const Copy c = {(uint64_t)devPtr, pitch, 0, 0, width, height, value};
    return fill(__func__, c, stream, true);
}

// ---------------------------------------------------------------------------------------------
// Copies to and from __device__ and __constant__ variables

cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* src, size_t count, size_t offset,
                               enum cudaMemcpyKind kind) {
    ENTER_CUDA;
    char* variable = variable_address(__func__, symbol);
    return variable ? copy(__func__, flat(variable + offset, src, count), kind, NULL, false)
                    : remember(cudaErrorNoKernelImageForDevice);
}

cudaError_t cudaMemcpyToSymbolAsync(const void* symbol, const void* src, size_t count,
                                    size_t offset, enum cudaMemcpyKind kind, cudaStream_t stream) {
    ENTER_CUDA;
    char* variable = variable_address(__func__, symbol);
    return variable ? copy(__func__, flat(variable + offset, src, count), kind, stream, true)
                    : remember(cudaErrorNoKernelImageForDevice);
}

cudaError_t cudaMemcpyFromSymbol(void* dst, const void* symbol, size_t count, size_t offset,
                                 enum cudaMemcpyKind kind) {
    ENTER_CUDA;
    const char* variable = variable_address(__func__, symbol);
    return variable ? copy(__func__, flat(dst, variable + offset, count), kind, NULL, false)
                    : remember(cudaErrorNoKernelImageForDevice);
}

cudaError_t cudaMemcpyFromSymbolAsync(void* dst, const void* symbol, size_t count, size_t offset,
                                      enum cudaMemcpyKind kind, cudaStream_t stream) {
    ENTER_CUDA;
    const char* variable = variable_address(__func__, symbol);
    return variable ? copy(__func__, flat(dst, variable + offset, count), kind, stream, true)
                    : remember(cudaErrorNoKernelImageForDevice);
}
