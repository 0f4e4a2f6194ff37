// comm.h on MPI.
//
// Shifts, all-gathers and all-to-alls are non-blocking sends and receives. Open MPI moves nothing
// unless it is called, so attention calls comm_poll between its tiles: that is what makes a ring
// transfer overlap the computation. Reductions need the CPU anyway, and finish before they return.
#include "llmc/comm.h"

#include <mpi.h>

#include "cpu.h"
#include "llmc/job.h"

enum { PIECE_BYTES = 1 << 22 };  // MPI counts are ints, so long messages go in pieces

struct Channel {
    MPI_Comm comm;
};

static struct {
    MPI_Request* requests;
    int count, capacity;
} pending;

void comm_connect(Group* group) {
    if (group->size > 1) {
        group->channel = host_alloc(sizeof(struct Channel));
        int first = job_rank() - group->rank * group->stride;
        MPI_Comm_split(MPI_COMM_WORLD, first, group->rank, &group->channel->comm);
    }
}

void comm_disconnect(Group* group) {
    if (group->channel) {
        MPI_Comm_free(&group->channel->comm);
        free(group->channel);
        group->channel = NULL;
    }
}

static MPI_Request* new_request(void) {
    if (pending.count == pending.capacity) {
        pending.capacity = 2 * pending.capacity + 16;
        pending.requests =
            host_resize(pending.requests, pending.capacity * (int64_t)sizeof(MPI_Request));
    }
    return &pending.requests[pending.count++];
}

static void start_send(Group* group, int to, const char* data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += PIECE_BYTES) {
        int count = (int)min64(PIECE_BYTES, bytes - at);
        MPI_Isend(data + at, count, MPI_BYTE, to, 0, group->channel->comm, new_request());
    }
    group->bytes_sent += bytes;
}

static void start_receive(Group* group, int from, char* data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += PIECE_BYTES) {
        int count = (int)min64(PIECE_BYTES, bytes - at);
        MPI_Irecv(data + at, count, MPI_BYTE, from, 0, group->channel->comm, new_request());
    }
}

void comm_poll(void) {
    int done = 0;
    if (pending.count > 0) {
        MPI_Testall(pending.count, pending.requests, &done, MPI_STATUSES_IGNORE);
    }
    if (done) {
        pending.count = 0;
    }
}

void comm_wait(void) {
    if (pending.count > 0) {
        MPI_Waitall(pending.count, pending.requests, MPI_STATUSES_IGNORE);
        pending.count = 0;
    }
}

void comm_shift(Group* group, void* recv, const void* send, int64_t bytes) {
    if (group->size == 1) {
        memcpy(recv, send, bytes);
        return;
    }
    start_receive(group, (group->rank + group->size - 1) % group->size, recv, bytes);
    start_send(group, (group->rank + 1) % group->size, send, bytes);
}

void comm_all_to_all(Group* group, void* recv, const int64_t* recv_bytes, const void* send,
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

void comm_all_gather(Group* group, void* buffer, int64_t count, DType type) {
    int64_t bytes = count * dtype_bytes(type);
    for (int peer = 0; peer < group->size; peer++) {
        if (peer != group->rank) {
            start_receive(group, peer, (char*)buffer + peer * bytes, bytes);
            start_send(group, peer, (char*)buffer + group->rank * bytes, bytes);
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
            MPI_Allreduce(MPI_IN_PLACE, sum, n, mpi_type, MPI_SUM, group->channel->comm);
        } else {
            MPI_Reduce(keeps ? MPI_IN_PLACE : sum, sum, n, mpi_type, MPI_SUM, root,
                       group->channel->comm);
        }
        for (int i = 0; type == DTYPE_BF16 && keeps && i < n; i++) {
            ((bf16*)piece)[i] = float_to_bf16(widened[i]);
        }
    }
}

void comm_reduce_scatter(Group* group, void* buffer, int64_t count, DType type) {
    if (group->size == 1) {
        return;
    }
    comm_wait();
    int64_t bytes = count * dtype_bytes(type);
    for (int root = 0; root < group->size; root++) {
        reduce(group, (char*)buffer + root * bytes, count, type, root);
    }
    group->bytes_sent += (group->size - 1) * bytes;
}

void comm_all_reduce(Group* group, void* buffer, int64_t count, DType type) {
    if (group->size == 1) {
        return;
    }
    comm_wait();
    reduce(group, buffer, count, type, -1);
    group->bytes_sent += 2 * count * dtype_bytes(type) * (group->size - 1) / group->size;
}
