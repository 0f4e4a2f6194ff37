// Shifts, all-gathers and all-to-alls are non-blocking sends and receives. Open MPI moves nothing
// unless it is called, so attention calls host_poll between its tiles: that is what makes a ring
// transfer overlap the computation. Reductions need the CPU anyway, and finish before they return.
#include "host.h"

#include <mpi.h>

#include "llmc/system/job.h"
#include "llmc/system/watchdog.h"

enum { PIECE_BYTES = 1 << 22 };  // MPI counts are ints, so long messages go in pieces

// Requests in the order that they were started in, with the stamps between them.
typedef struct {
    MPI_Request request;
    double* stamp;
} Pending;

static struct {
    Pending* queue;
    int done, count, capacity;
} pending;

void* host_open(const Group* group) {
    MPI_Comm* comm = host_alloc(sizeof(MPI_Comm));
    MPI_Comm_split(MPI_COMM_WORLD, job_rank() - group->rank * group->stride, group->rank, comm);
    return comm;
}

void host_close(void* channel) {
    MPI_Comm_free(channel);
    free(channel);
}

static MPI_Comm comm_of(const Group* group) {
    return *(MPI_Comm*)group->channel;
}

static Pending* enqueue(void) {
    if (pending.count == pending.capacity) {
        pending.capacity = 2 * pending.capacity + 16;
        pending.queue = host_resize(pending.queue, pending.capacity * (int64_t)sizeof(Pending));
    }
    pending.queue[pending.count] = (Pending){MPI_REQUEST_NULL, NULL};
    return &pending.queue[pending.count++];
}

static void start_send(const Group* group, int to, const char* data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += PIECE_BYTES) {
        int count = (int)min64(PIECE_BYTES, bytes - at);
        MPI_Isend(data + at, count, MPI_BYTE, to, 0, comm_of(group), &enqueue()->request);
    }
}

static void start_receive(const Group* group, int from, char* data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += PIECE_BYTES) {
        int count = (int)min64(PIECE_BYTES, bytes - at);
        MPI_Irecv(data + at, count, MPI_BYTE, from, 0, comm_of(group), &enqueue()->request);
    }
}

void host_stamp(double* seconds) {
    if (pending.count > 0) {
        enqueue()->stamp = seconds;
    }
}

void host_poll(void) {
    for (; pending.done < pending.count; pending.done++) {
        Pending* oldest = &pending.queue[pending.done];
        int done;
        MPI_Test(&oldest->request, &done, MPI_STATUS_IGNORE);
        if (!done) {
            return;
        }
        if (oldest->stamp) {
            *oldest->stamp = now_seconds();
        }
    }
    pending.done = pending.count = 0;
}

void host_wait(void) {
    watchdog_expect(1);
    while (pending.count > 0) {
        host_poll();
    }
    watchdog_expect(-1);
}

void host_exchange(const Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                   const int64_t* send_bytes) {
    char* to = recv;
    const char* from = send;
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->rank) {
            memcpy(to, from, send_bytes[peer]);
        } else {
            start_receive(group, peer, to, recv_bytes[peer]);
            start_send(group, peer, from, send_bytes[peer]);
        }
        to += recv_bytes[peer];
        from += send_bytes[peer];
    }
}

static void all_gather(const Group* group, char* buffer, int64_t bytes) {
    for (int peer = 0; peer < group->size; peer++) {
        if (peer != group->rank) {
            start_receive(group, peer, buffer + peer * bytes, bytes);
            start_send(group, peer, buffer + group->rank * bytes, bytes);
        }
    }
}

// Sums `count` elements over the group, for member `root` or, if that is negative, for all.
// MPI has no bf16, and a sum rounded at every hop would be worse anyway: it is summed as float.
static void reduce(const Group* group, char* data, int64_t count, DType type, int root) {
    static float widened[PIECE_BYTES / sizeof(float)];
    MPI_Datatype mpi_type = type == DTYPE_F64 ? MPI_DOUBLE : MPI_FLOAT;
    bool keeps = root < 0 || root == group->rank;
    for (int64_t at = 0; at < count; at += COUNT(widened)) {
        int n = (int)min64(COUNT(widened), count - at);
        void* piece = data + at * dtype_bytes(type);
        void* sum = type == DTYPE_BF16 ? widened : piece;
        for (int i = 0; type == DTYPE_BF16 && i < n; i++) {
            widened[i] = bf16_to_float(((bf16*)piece)[i]);
        }
        if (root < 0) {
            MPI_Allreduce(MPI_IN_PLACE, sum, n, mpi_type, MPI_SUM, comm_of(group));
        } else {
            MPI_Reduce(keeps ? MPI_IN_PLACE : sum, sum, n, mpi_type, MPI_SUM, root, comm_of(group));
        }
        for (int i = 0; type == DTYPE_BF16 && keeps && i < n; i++) {
            ((bf16*)piece)[i] = float_to_bf16(widened[i]);
        }
    }
}

void host_collective(const Group* group, Collective kind, void* buffer, int64_t count, DType type) {
    const int64_t bytes = count * dtype_bytes(type);
    if (kind == ALL_GATHER) {
        all_gather(group, buffer, bytes);
        return;
    }
    host_wait();
    watchdog_expect(1);
    if (kind == ALL_REDUCE) {
        reduce(group, buffer, count, type, -1);
    }
    for (int root = 0; kind == REDUCE_SCATTER && root < group->size; root++) {
        reduce(group, (char*)buffer + root * bytes, count, type, root);
    }
    watchdog_expect(-1);
}
