// The transport between GPUs: comm.c's transfers as NCCL calls.
//
// All transfers run on one stream, because NCCL needs every rank to use its communicators in the
// same order. Events connect that stream to the compute stream, so the host never waits. In a ring:
//
//                        comm_shift                       comm_wait
//   compute    - write KV --+-- attention on KV -------------+-- attention on the next KV block
//                           | event                          | event
//   transfers               +-- send KV, receive the next ---+
//
// By default NCCL rejects two ranks on one GPU. Such a job uses the slow transport at the end of
// this file.
#include "cuda.cuh"

#ifdef NO_MULTI_GPU  // a job of one rank has no transfers

const Transport* device_transport(void) {
    return NULL;
}

#else

#include <nccl.h>

#define NCCL(call) nccl_check(call, __LINE__)
#define ADVICE "; NCCL_DEBUG=WARN prints its reason"

static void nccl_check(ncclResult_t result, int line) {
    if (result != ncclSuccess) {
        fail("NCCL failed at %s:%d: %s" ADVICE, __FILE__, line, ncclGetErrorString(result));
    }
}

// ---------------------------------------------------------------------------------------------
// Transfers

// An event is recorded after each transfer, and the event's id is the transfer's handle.
static EventQueue in_flight;

// A transfer may read what the kernels before it write, so it waits for them.
static void begin_transfer(void) {
    stream_wait_stream(gpu.transfers, gpu.compute);
    watchdog_expect(1);  // before the NCCL call, which blocks until a new peer has connected
}

static Transfer end_transfer(void) {
    gpu.transfer_in_flight = true;
    return (Transfer){event_queue_record(&in_flight, gpu.transfers, 1)};
}

// The stream waits for this transfer, but not for those that were started after it.
static void nccl_wait(Stream stream, Transfer transfer) {
    event_queue_wait(&in_flight, cuda_stream(stream), transfer.id);
    if (stream == STREAM_COMPUTE && transfer.id == in_flight.recorded) {  // it is the newest
        gpu.transfer_in_flight = false;
    }
}

// A send blocks its stream until the peer receives it. So the calls form an NCCL group, which runs
// them concurrently. Before 2.29.7, NCCL can hang on a group with several messages for one peer.
// So group n has only the n-th message to each peer, and the n-th from it.
static Transfer nccl_exchange(const Group* group, const Message* messages, int count) {
    ncclComm_t comm = group->communicator;
    begin_transfer();
    for (int n = 0, left = count; left > 0; n++) {
        int seen[group->size][2];  // the messages so far, by peer and direction
        memset(seen, 0, sizeof seen);
        NCCL(ncclGroupStart());
        for (const Message* m = messages; m < messages + count; m++) {
            if (seen[m->peer][m->is_send]++ != n) {
                continue;
            }
            if (m->is_send) {
                NCCL(ncclSend(m->data, m->bytes, ncclUint8, m->peer, comm, gpu.transfers));
            } else {
                NCCL(ncclRecv(m->data, m->bytes, ncclUint8, m->peer, comm, gpu.transfers));
            }
            left--;
        }
        NCCL(ncclGroupEnd());
    }
    return end_transfer();
}

static Transfer nccl_collective(const Group* group, Collective kind, void* buffer, int64_t count,
                                DType type) {
    static const ncclDataType_t types[] = {
        [DTYPE_BF16] = ncclBfloat16, [DTYPE_F32] = ncclFloat32, [DTYPE_F64] = ncclFloat64};
    ncclComm_t comm = group->communicator;
    const int64_t offset = group->rank * count * dtype_bytes(type);  // of this rank's shard
    char* shard = kind == ALL_REDUCE ? NULL : (char*)buffer + offset;
    begin_transfer();
    if (kind == ALL_GATHER) {
        NCCL(ncclAllGather(shard, buffer, count, types[type], comm, gpu.transfers));
    } else if (kind == REDUCE_SCATTER) {
        NCCL(ncclReduceScatter(buffer, shard, count, types[type], ncclSum, comm, gpu.transfers));
    } else {
        NCCL(ncclAllReduce(buffer, buffer, count, types[type], ncclSum, comm, gpu.transfers));
    }
    return end_transfer();
}

// ---------------------------------------------------------------------------------------------
// Communicators

// The watchdog's thread reads this list, so its polling is stopped while the list changes.
static ncclComm_t* communicators;
static int communicator_count;

// Tells the watchdog which transfers have finished, and ends the job if one has failed.
static void poll_transfers(void) {
    const int finished = (int)event_queue_poll(&in_flight);
    if (finished > 0) {
        watchdog_expect(-finished);
    }
    for (int i = 0; i < communicator_count; i++) {
        ncclResult_t error = ncclSuccess;
        ncclCommGetAsyncError(communicators[i], &error);
        if (error != ncclSuccess && error != ncclInProgress) {
            fail_without_mpi("an NCCL transfer failed: %s" ADVICE, ncclGetErrorString(error));
        }
    }
}

// With NVLink SHARP the switch does the sums, and their bits can differ between runs and between
// groups. So it is off unless the user has set the variable. This runs before any thread starts.
__attribute__((constructor)) static void disable_sharp(void) {
    setenv("NCCL_NVLS_ENABLE", "0", 0);
}

// The first rank of each group creates an id for it, and MPI sends the ids to all ranks.
static void* nccl_open(const Group* group) {
    ncclUniqueId* ids = HOST_ALLOC(ncclUniqueId, job.size);
    if (group->rank == 0) {
        NCCL(ncclGetUniqueId(&ids[job.rank]));
    }
    job_all_gather(ids, sizeof(ncclUniqueId));
    const int first_rank = job.rank - group->rank * group->stride;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (group->uses & USE_FEW_SMS) {
        // On Hopper, NCCL would launch clusters of four blocks. A cluster needs free SMs that are
        // close together, and attention may leave any of them.
        config.maxCTAs = TRANSFER_SMS;
        config.cgaClusterSize = 0;
    }
    ncclComm_t comm;
    watchdog_expect(1);
    NCCL(ncclCommInitRankConfig(&comm, group->size, ids[first_rank], group->rank, &config));
    watchdog_expect(-1);
    free(ids);

    if (communicator_count > 0) {
        watchdog_remove_poll(poll_transfers);
    }
    communicators = HOST_RESIZE(communicators, ncclComm_t, communicator_count + 1);
    communicators[communicator_count++] = comm;
    watchdog_add_poll(poll_transfers);
    return comm;
}

static void nccl_close(void* communicator) {
    CUDA(cudaStreamSynchronize(gpu.transfers));
    watchdog_remove_poll(poll_transfers);
    poll_transfers();  // the watchdog must not go on expecting the last transfers
    communicator_count--;
    assert(communicators[communicator_count] == communicator);
    NCCL(ncclCommDestroy(communicator));
    if (communicator_count > 0) {
        watchdog_add_poll(poll_transfers);
    } else {
        event_queue_free(&in_flight);
    }
}

static const Transport nccl_transport = {
    "NCCL", nccl_open, nccl_close, nccl_exchange, nccl_collective, nccl_wait,
};

// ---------------------------------------------------------------------------------------------
// Ranks that share a GPU copy their tensors to the host, and send them with MPI. These transfers
// block the host until they are done, so they do not overlap the computation.

static void* download(const void* src, int64_t bytes) {
    void* host = host_resize(NULL, bytes);
    device_download(host, src, bytes);
    return host;
}

static Transfer staged_exchange(const Group* group, const Message* messages, int count) {
    Message* on_host = HOST_ALLOC(Message, count);
    for (int i = 0; i < count; i++) {
        const Message m = messages[i];
        on_host[i] = m;
        on_host[i].data = m.is_send ? download(m.data, m.bytes) : host_resize(NULL, m.bytes);
    }
    mpi_transport.wait(STREAM_COMPUTE, mpi_transport.exchange(group, on_host, count));
    for (int i = 0; i < count; i++) {
        if (!messages[i].is_send) {
            device_upload(messages[i].data, on_host[i].data, messages[i].bytes);
        }
        free(on_host[i].data);
    }
    free(on_host);
    return (Transfer){0};
}

static Transfer staged_collective(const Group* group, Collective kind, void* buffer, int64_t count,
                                  DType type) {
    const int64_t bytes = count * dtype_bytes(type) * (kind == ALL_REDUCE ? 1 : group->size);
    void* host = download(buffer, bytes);
    mpi_transport.wait(STREAM_COMPUTE, mpi_transport.collective(group, kind, host, count, type));
    device_upload(buffer, host, bytes);
    free(host);
    return (Transfer){0};
}

const Transport* device_transport(void) {
    if (gpu.transfers) {
        return &nccl_transport;
    }
    say("note: there are more ranks than GPUs, so ranks share them and send their tensors through "
        "host memory. The results are correct, but one GPU for each rank is much faster");
    static Transport staged;
    staged = mpi_transport;
    staged.exchange = staged_exchange;
    staged.collective = staged_collective;
    return &staged;
}

#endif
