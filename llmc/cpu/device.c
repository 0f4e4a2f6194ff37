// The CPU as a device. Its memory is host memory, its transport is MPI, and every operation has
// finished when it returns.
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "llmc/comm.h"
#include "simd.h"

const char* device_start(void) {
#ifdef __SSE__
    // A sharp softmax produces denormal numbers. They are too small to matter, and slow on x86.
#pragma omp parallel
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
    const int threads = omp_get_max_threads();
    return text_format("CPU, %s, %d thread%s per rank", PRECISION_NAME, threads,
                       threads == 1 ? "" : "s");
}

DeviceInfo device_info(void) {
    return (DeviceInfo){.is_gpu = false, .name = "CPU", .ranks = 1, .memory = host_memory_bytes()};
}

const Transport* device_transport(void) {
    return &mpi_transport;
}

void device_timestamp(double* host, Stream stream) {
    *host = now_seconds();
    if (stream == STREAM_TRANSFERS) {
        mpi_timestamp(host);
    }
}

int64_t device_bytes_available(void) {
    return host_memory_bytes() / job.local_size;
}

// clang-format off
void* device_alloc(int64_t bytes) { return alloc_aligned(bytes); }
void device_free(void* memory) { free(memory); }
void* device_alloc_pinned(int64_t bytes) { return alloc_aligned(bytes); }
void device_free_pinned(void* memory) { free(memory); }
void device_upload(void* dst, const void* host, int64_t bytes) { memcpy(dst, host, bytes); }
void device_download(void* host, const void* src, int64_t bytes) { memcpy(host, src, bytes); }
void device_copy(void* dst, const void* src, int64_t bytes) { memcpy(dst, src, bytes); }

// These have nothing to do on a CPU.
void device_wait(void) {}
void device_wait_for_copy(Stream stream, int64_t id) { (void)stream, (void)id; }
void device_name_phase(const char* name) { (void)name; }
void device_finish(void) {}
// clang-format on

int64_t device_start_copy(void* dst, const void* src, int64_t bytes) {
    memcpy(dst, src, bytes);
    return 0;
}

void device_fill(void* dst, int byte, int64_t bytes) {
    enum { CHUNK = 1 << 20 };
#pragma omp parallel for if (bytes > CHUNK)
    for (int64_t at = 0; at < bytes; at += CHUNK) {
        memset((char*)dst + at, byte, min64(CHUNK, bytes - at));
    }
}

void copy_rows(Rows dst, Rows src, int64_t n, int64_t width) {
#pragma omp parallel for
    for (int64_t r = 0; r < n; r++) {
        void* to = (void*)rows_at(dst, r, 0).data;
        const void* from = rows_at(src, r, 0).data;
        if (dst.type == src.type) {
            memcpy(to, from, width * dtype_bytes(dst.type));
            continue;
        }
        for (int64_t c = 0; c < width; c++) {
            ((floatX*)to)[c] = float_to_x(((const float*)from)[c]);
        }
    }
}

void add_rows(Rows dst, Rows src, int64_t n, int64_t width) {
#pragma omp parallel for
    for (int64_t r = 0; r < n; r++) {
        float* to = (float*)rows_at(dst, r, 0).data;
        const void* from = rows_at(src, r, 0).data;
        for (int64_t c = 0; c < width; c++) {
            to[c] += src.type == DTYPE_X ? x_to_float(((const floatX*)from)[c])
                                         : ((const float*)from)[c];
        }
    }
}
