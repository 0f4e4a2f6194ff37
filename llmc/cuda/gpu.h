// What the files of the CUDA back end share. A process has one GPU, and on it two streams.
#pragma once

#include <cuda_runtime_api.h>

#include "llmc/base.h"

#ifdef __cplusplus
extern "C" {
#endif
#include "llmc/backend.h"
#include "llmc/system/gpus.h"
#include "llmc/system/job.h"
#include "llmc/trace.h"

typedef struct {
    int device;
    cudaStream_t stream;     // for every operation of backend.h
    cudaStream_t transfers;  // for every NCCL call, or NULL where there are none
    void* workspace;         // each operation's own while it runs, since they run in order
    bool shared;             // some GPU of the job serves several ranks, which NCCL does not allow
    bool atomic_dq;
} Gpu;

extern Gpu gpu;

// device.c: ends the job if a call failed.
#define CUDA(call) cuda_check(call, __FILE__, __LINE__)
void cuda_check(cudaError_t error, const char* file, int line);

// memory.c and matmul.c. `ranks_here` share this GPU.
void memory_start(int ranks_here);
void memory_finish(void);
void matmul_start(void);
void matmul_finish(void);

// sums.cu: over the n tokens, dbias += dout, and dgain += dout times x normalized by its `stats`.
// Either may be NULL.
void add_column_sums(float* dbias, float* dgain, const floatX* dout, const floatX* x,
                     const float* stats, int64_t n, int64_t width);

// monitor.c follows the GPU, which the host runs ahead of. Call these after queueing the work.
void monitor_start(const BackendOptions* options);
void monitor_finish(void);
void monitor_attention(double flops);
void monitor_transfer(cudaStream_t stream);
void monitor_poll(void);

// comm.c
void channels_check(void);  // ends the job if NCCL has met an error. Any thread may call it
void transfers_follow_compute(void);  // their stream waits for the operations issued so far

// stamps.c: delivers the times that device_stamp promised.
void stamps_read(void);

// flash/check.cu: ends the job unless the tensor-core attention agrees with the plain one.
void flash_check(int head_size);

#ifdef __cplusplus
}
#endif
