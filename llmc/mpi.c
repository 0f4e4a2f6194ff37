// The transport for tensors in host memory: comm.c's transfers as MPI calls.
//
// Shifts, all-gathers and all-to-alls are non-blocking sends and receives. Open MPI moves data only
// while it is being called, so the CPU's attention calls mpi_poll between its tiles. That is how a
// ring transfer overlaps the computation. Reductions need the CPU anyway, so they block.
#include "comm.h"

#ifndef NO_MULTI_GPU

#include <mpi.h>

// An MPI count is an int, so a long message is sent in chunks.
enum { CHUNK_BYTES = 1 << 22 };

typedef struct {
    MPI_Request request;
    double* timestamp;  // if not NULL, gets the time at which this entry is reached
} Pending;

// The requests in flight, oldest first. A transfer's id is the number of requests started up to its
// last one, and entries[i] is request number `base + i`.
static struct {
    Pending* entries;
    int64_t base, finished, started;
} queue;

static Pending* enqueue(void) {
    const int64_t i = queue.started - queue.base;
    queue.started++;
    queue.entries = HOST_RESIZE(queue.entries, Pending, round_up(i + 1, 256));
    queue.entries[i] = (Pending){MPI_REQUEST_NULL, NULL};
    return &queue.entries[i];
}

void mpi_timestamp(double* seconds) {
    if (queue.finished < queue.started) {
        enqueue()->timestamp = seconds;
    }
}

void mpi_poll(void) {
    for (; queue.finished < queue.started; queue.finished++) {
        Pending* oldest = &queue.entries[queue.finished - queue.base];
        int done;
        MPI_Test(&oldest->request, &done, MPI_STATUS_IGNORE);
        if (!done) {
            return;
        }
        if (oldest->timestamp) {
            *oldest->timestamp = now_seconds();
        }
    }
    queue.base = queue.started;
}

// The host does the work of every stream, so it is always the host that waits.
static void mpi_wait(Stream stream, Transfer transfer) {
    (void)stream;
    watchdog_expect(1);
    while (queue.finished < transfer.id) {
        mpi_poll();
    }
    watchdog_expect(-1);
}

static void* mpi_open(const Group* group) {
    MPI_Comm* comm = HOST_ALLOC(MPI_Comm, 1);
    MPI_Comm_split(MPI_COMM_WORLD, job.rank - group->rank * group->stride, group->rank, comm);
    return comm;
}

static void mpi_close(void* communicator) {
    MPI_Comm_free(communicator);
    free(communicator);
}

static Transfer mpi_exchange(const Group* group, const Message* messages, int count) {
    MPI_Comm comm = *(MPI_Comm*)group->communicator;
    for (const Message* m = messages; m < messages + count; m++) {
        for (int64_t at = 0; at < m->bytes; at += CHUNK_BYTES) {
            char* chunk = (char*)m->data + at;
            const int bytes = (int)min64(CHUNK_BYTES, m->bytes - at);
            if (m->is_send) {
                MPI_Isend(chunk, bytes, MPI_BYTE, m->peer, 0, comm, &enqueue()->request);
            } else {
                MPI_Irecv(chunk, bytes, MPI_BYTE, m->peer, 0, comm, &enqueue()->request);
            }
        }
    }
    return (Transfer){queue.started};
}

// Sums `count` elements over the group, into rank `root`, or into all ranks if that is negative.
// MPI has no bf16, so it is summed as float. That also avoids rounding the sum at every hop.
static void reduce(const Group* group, char* data, int64_t count, DType type, int root) {
    static float widened[CHUNK_BYTES / sizeof(float)];
    MPI_Comm comm = *(MPI_Comm*)group->communicator;
    MPI_Datatype mpi_type = type == DTYPE_F64 ? MPI_DOUBLE : MPI_FLOAT;
    const bool receives = root < 0 || root == group->rank;
    watchdog_expect(1);
    for (int64_t at = 0; at < count; at += COUNT(widened)) {
        const int n = (int)min64(COUNT(widened), count - at);
        void* chunk = data + at * dtype_bytes(type);
        void* sum = type == DTYPE_BF16 ? widened : chunk;
        if (type == DTYPE_BF16) {
            for (int i = 0; i < n; i++) {
                widened[i] = bf16_to_float(((bf16*)chunk)[i]);
            }
        }
        if (root < 0) {
            MPI_Allreduce(MPI_IN_PLACE, sum, n, mpi_type, MPI_SUM, comm);
        } else {
            MPI_Reduce(receives ? MPI_IN_PLACE : sum, sum, n, mpi_type, MPI_SUM, root, comm);
        }
        if (type == DTYPE_BF16 && receives) {
            for (int i = 0; i < n; i++) {
                ((bf16*)chunk)[i] = float_to_bf16(widened[i]);
            }
        }
    }
    watchdog_expect(-1);
}

static Transfer mpi_collective(const Group* group, Collective kind, void* buffer, int64_t count,
                               DType type) {
    const int64_t bytes = count * dtype_bytes(type);
    char* shards = buffer;
    if (kind == ALL_REDUCE) {
        reduce(group, buffer, count, type, -1);
        return (Transfer){0};
    }
    for (int peer = 0; peer < group->size; peer++) {
        if (kind == REDUCE_SCATTER) {
            reduce(group, shards + peer * bytes, count, type, peer);
        } else if (peer != group->rank) {
            const Message pair[] = {{peer, false, shards + peer * bytes, bytes},
                                    {peer, true, shards + group->rank * bytes, bytes}};
            mpi_exchange(group, pair, COUNT(pair));
        }
    }
    return (Transfer){kind == ALL_GATHER ? queue.started : 0};
}

const Transport mpi_transport = {
    "MPI", mpi_open, mpi_close, mpi_exchange, mpi_collective, mpi_wait,
};

#endif
