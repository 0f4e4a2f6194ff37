// The CPU as a device: start-up, memory and copies. Every operation is done when it returns.
#include <omp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "cpu.h"
#include "llmc/io/files.h"
#include "llmc/mpi/host.h"
#include "llmc/system/job.h"
#include "llmc/system/threads.h"
#include "llmc/system/watchdog.h"

enum { ALIGNMENT = 256, HUGE_PAGE = 2 << 20 };

static struct {
    char description[256];
    char* scratch;  // THREAD_SCRATCH_BYTES for each thread
    int64_t bytes, peak;
    int64_t unreported_flops;
    void (*on_progress)(double flops);
} cpu;

static void* aligned_bytes(int64_t bytes) {
    void* memory = aligned_alloc(ALIGNMENT, round_up(bytes, ALIGNMENT));
    if (!memory) {
        fail("out of memory: could not allocate %" PRId64 " MiB; lower -b or -t", bytes >> 20);
    }
#ifdef MADV_HUGEPAGE  // attention strides through memory, and would miss the TLB on every row
    const int64_t skipped = -(int64_t)memory & (HUGE_PAGE - 1);
    madvise((char*)memory + skipped, max64(0, bytes - skipped), MADV_HUGEPAGE);
#endif
    return memory;
}

void backend_start(const BackendOptions* options) {
    const int threads = threads_start(options->threads);
#ifdef __SSE__
    // Sharp attention makes denormal products, which are too small to matter and slow on x86.
#pragma omp parallel
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
    watchdog_start(options->comm_timeout, NULL);
    cpu.on_progress = options->on_progress;
    cpu.scratch = aligned_bytes((int64_t)threads * THREAD_SCRATCH_BYTES);
    snprintf(cpu.description, sizeof cpu.description, "CPU, %s, %d thread%s a rank, %s, %s",
             PRECISION_NAME, threads, threads == 1 ? "" : "s", attention_describe(),
             onednn_start());
}

void backend_finish(void) {
    watchdog_stop();
    onednn_finish();
    free(cpu.scratch);
}

bool backend_is_gpu(void) {
    return false;
}

const char* backend_describe(void) {
    return cpu.description;
}

double backend_peak_flops(void) {
    return 0;
}

void backend_phase(const char* name) {
    (void)name;
}

void device_stamp(double* host, Track track) {
    *host = now_seconds();
    if (track == TRACK_TRANSFERS) {
        host_stamp(host);
    }
}

void* thread_scratch(void) {
    return cpu.scratch + (int64_t)omp_get_thread_num() * THREAD_SCRATCH_BYTES;
}

void heartbeat(double flops) {
    if (flops > 0) {
        __atomic_fetch_add(&cpu.unreported_flops, (int64_t)flops, __ATOMIC_RELAXED);
    }
    if (omp_get_thread_num() == 0) {
        host_poll();
        if (flops > 0 && cpu.on_progress) {
            cpu.on_progress(
                (double)__atomic_exchange_n(&cpu.unreported_flops, 0, __ATOMIC_RELAXED));
        }
    }
}

// A container may be allowed less than the machine has.
int64_t device_bytes_available(void) {
    int64_t bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    bytes = min64(bytes, file_number("/sys/fs/cgroup/memory.max", bytes));
    bytes = min64(bytes, file_number("/sys/fs/cgroup/memory/memory.limit_in_bytes", bytes));
    return bytes / job_local_size();
}

int64_t device_bytes_peak(void) {
    return cpu.peak;
}

// An allocation keeps its size in the ALIGNMENT bytes before it.
void* device_alloc(int64_t bytes) {
    int64_t* header = aligned_bytes(ALIGNMENT + bytes);
    *header = bytes;
    cpu.bytes += bytes;
    cpu.peak = max64(cpu.peak, cpu.bytes);
    return (char*)header + ALIGNMENT;
}

void device_free(void* memory) {
    int64_t* header = (int64_t*)((char*)memory - ALIGNMENT);
    cpu.bytes -= *header;
    free(header);
}

void device_upload(void* dst, const void* host, int64_t bytes) {
    memcpy(dst, host, bytes);
}

void device_download(void* host, const void* src, int64_t bytes) {
    memcpy(host, src, bytes);
}

void device_wait(void) {
}

void device_fill(void* dst, int byte, int64_t bytes) {
    enum { PIECE = 1 << 20 };
#pragma omp parallel for if (bytes > PIECE)
    for (int64_t at = 0; at < bytes; at += PIECE) {
        memset((char*)dst + at, byte, min64(PIECE, bytes - at));
    }
}

void device_copy(void* dst, const void* src, int64_t bytes) {
    memcpy(dst, src, bytes);
}

void copy_rows(void* dst, int64_t dst_pitch, const void* src, int64_t src_pitch, int64_t width,
               int64_t rows) {
#pragma omp parallel for
    for (int64_t r = 0; r < rows; r++) {
        memcpy((char*)dst + r * dst_pitch, (const char*)src + r * src_pitch, width);
    }
}

void add_rows(float* dst, int64_t dst_pitch, const float* src, int64_t src_pitch, int64_t width,
              int64_t rows) {
#pragma omp parallel for
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t c = 0; c < width; c++) {
            dst[r * dst_pitch + c] += src[r * src_pitch + c];
        }
    }
}

void cast_to_x(floatX* dst, const float* src, int64_t count) {
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++) {
        dst[i] = float_to_x(src[i]);
    }
}
