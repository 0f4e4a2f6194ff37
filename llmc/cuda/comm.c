// The channels of comm.h on NCCL.
//
// Every transfer goes on one stream, which gives NCCL the single order across communicators that it
// needs. Two events tie that stream to the computation, and the host never waits:
//
//   compute    --- write KV --+-- attention on KV ------------+-- attention on the next block
//                             | ready                         | done (comm_wait)
//   transfers                 +-- send KV, receive the next --+
//
// NCCL refuses two ranks on one GPU. Such a job copies to the host and uses MPI, with no overlap.
#include <nccl.h>
#include <pthread.h>

#include "gpu.h"
#include "llmc/mpi/host.h"
#include "llmc/system/watchdog.h"

#define NCCL(call) nccl_check(call, __LINE__)
#define ADVICE "; NCCL_DEBUG=WARN prints its reason"

static struct {
    cudaEvent_t ready, done;
    bool unawaited;
    ncclComm_t open[MAX_CHANNELS];
    int count;
} nccl;
static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;

static void nccl_check(ncclResult_t result, int line) {
    if (result != ncclSuccess) {
        fail("NCCL failed at %s:%d: %s" ADVICE, __FILE__, line, ncclGetErrorString(result));
    }
}

void channels_check(void) {
    pthread_mutex_lock(&open_lock);
    for (int i = 0; i < nccl.count; i++) {
        ncclResult_t error = ncclSuccess;
        ncclCommGetAsyncError(nccl.open[i], &error);
        if (error != ncclSuccess && error != ncclInProgress) {
            abandon("an NCCL transfer failed: %s" ADVICE, ncclGetErrorString(error));
        }
    }
    pthread_mutex_unlock(&open_lock);
}

// A transfer's kernel needs a few SMs. With priority it gets the first that attention gives up.
static void create_stream(void) {
    int lowest;
    int highest;
    CUDA(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    CUDA(cudaStreamCreateWithPriority(&gpu.transfers, cudaStreamNonBlocking, highest));
    CUDA(cudaEventCreateWithFlags(&nccl.ready, cudaEventDisableTiming));
    CUDA(cudaEventCreateWithFlags(&nccl.done, cudaEventDisableTiming));
}

// The first member of each group makes its id, and MPI hands the ids round.
void* channel_open(const Group* group) {
    if (gpu.shared) {
        return host_open(group);
    }
    if (nccl.count == 0) {
        create_stream();
    }
    ncclUniqueId* ids = host_alloc(job_size() * (int64_t)sizeof(ncclUniqueId));
    if (group->rank == 0) {
        NCCL(ncclGetUniqueId(&ids[job_rank()]));
    }
    job_all_gather(ids, sizeof(ncclUniqueId));
    ncclComm_t comm;
    watchdog_expect(1);
    NCCL(ncclCommInitRank(&comm, group->size, ids[job_rank() - group->rank * group->stride],
                          group->rank));
    watchdog_expect(-1);
    free(ids);
    pthread_mutex_lock(&open_lock);
    nccl.open[nccl.count++] = comm;
    pthread_mutex_unlock(&open_lock);
    return comm;
}

void channel_close(void* channel) {
    if (gpu.shared) {
        host_close(channel);
        return;
    }
    CUDA(cudaStreamSynchronize(gpu.transfers));
    pthread_mutex_lock(&open_lock);
    nccl.count--;
    assert(nccl.open[nccl.count] == channel);
    pthread_mutex_unlock(&open_lock);
    NCCL(ncclCommDestroy(channel));
    if (nccl.count == 0) {
        CUDA(cudaEventDestroy(nccl.ready));
        CUDA(cudaEventDestroy(nccl.done));
        CUDA(cudaStreamDestroy(gpu.transfers));
        gpu.transfers = NULL;
    }
}

// ---------------------------------------------------------------------------------------------
// Ranks that share a GPU

static void* download(const void* src, int64_t bytes) {
    void* host = host_resize(NULL, bytes);
    device_download(host, src, bytes);
    return host;
}

static void upload_when_done(void* dst, void* host, int64_t bytes) {
    host_wait();
    device_upload(dst, host, bytes);
    free(host);
}

static void exchange_on_host(const Group* group, void* recv, const int64_t* recv_bytes,
                             const void* send, const int64_t* send_bytes) {
    int64_t all_recv = 0;
    int64_t all_send = 0;
    for (int peer = 0; peer < group->size; peer++) {
        all_recv += recv_bytes[peer];
        all_send += send_bytes[peer];
    }
    void* host_send = download(send, all_send);
    void* host_recv = host_resize(NULL, all_recv);
    host_exchange(group, host_recv, recv_bytes, host_send, send_bytes);
    upload_when_done(recv, host_recv, all_recv);
    free(host_send);
}

static void collective_on_host(const Group* group, Collective kind, void* buffer, int64_t count,
                               DType type) {
    const int64_t bytes = count * dtype_bytes(type) * (kind == ALL_REDUCE ? 1 : group->size);
    void* host = download(buffer, bytes);
    host_collective(group, kind, host, count, type);
    upload_when_done(buffer, host, bytes);
}

// ---------------------------------------------------------------------------------------------
// A GPU for each rank

void transfers_follow_compute(void) {
    CUDA(cudaEventRecord(nccl.ready, gpu.stream));
    CUDA(cudaStreamWaitEvent(gpu.transfers, nccl.ready, 0));
}

static void begin_transfer(void) {
    transfers_follow_compute();
    nccl.unawaited = true;
    watchdog_expect(1);  // from here, since the first call to a peer blocks until they connect
}

void channel_wait(void) {
    if (nccl.unawaited) {
        CUDA(cudaEventRecord(nccl.done, gpu.transfers));
        CUDA(cudaStreamWaitEvent(gpu.stream, nccl.done, 0));
        nccl.unawaited = false;
    }
}

// A send blocks its stream until the peer receives, so all of them go in one group.
void channel_exchange(const Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                      const int64_t* send_bytes) {
    if (gpu.shared) {
        exchange_on_host(group, recv, recv_bytes, send, send_bytes);
        return;
    }
    char* to = recv;
    const char* from = send;
    begin_transfer();
    NCCL(ncclGroupStart());
    for (int peer = 0; peer < group->size; peer++) {
        if (send_bytes[peer] > 0) {
            NCCL(ncclSend(from, send_bytes[peer], ncclUint8, peer, group->channel, gpu.transfers));
        }
        if (recv_bytes[peer] > 0) {
            NCCL(ncclRecv(to, recv_bytes[peer], ncclUint8, peer, group->channel, gpu.transfers));
        }
        to += recv_bytes[peer];
        from += send_bytes[peer];
    }
    NCCL(ncclGroupEnd());
    monitor_transfer(gpu.transfers);
}

void channel_collective(const Group* group, Collective kind, void* buffer, int64_t count,
                        DType type) {
    static const ncclDataType_t types[] = {
        [DTYPE_BF16] = ncclBfloat16, [DTYPE_F32] = ncclFloat32, [DTYPE_F64] = ncclFloat64};
    if (gpu.shared) {
        collective_on_host(group, kind, buffer, count, type);
        return;
    }
    ncclComm_t comm = group->channel;
    const int64_t ours = group->rank * count * dtype_bytes(type);
    begin_transfer();
    if (kind == ALL_GATHER) {
        NCCL(ncclAllGather((char*)buffer + ours, buffer, count, types[type], comm, gpu.transfers));
    } else if (kind == REDUCE_SCATTER) {
        NCCL(ncclReduceScatter(buffer, (char*)buffer + ours, count, types[type], ncclSum, comm,
                               gpu.transfers));
    } else {
        NCCL(ncclAllReduce(buffer, buffer, count, types[type], ncclSum, comm, gpu.transfers));
    }
    monitor_transfer(gpu.transfers);
}
