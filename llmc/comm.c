// The mesh of ranks, and its collectives. This file handles groups of one rank, counts bytes and
// records the timeline. A transport moves the data: cuda/nccl.c on GPUs, and mpi.c on CPUs.
#include "comm.h"

static const Transport* transport;

// ---------------------------------------------------------------------------------------------
// The mesh

static Group axis(int rank, int64_t stride, int64_t size, int uses) {
    return (Group){(int)(rank / stride % size), (int)size, (int)stride, uses};
}

// DP sends nothing itself: its gradients are summed with CP's, over the replicas. The world sums
// only a few numbers, so few SMs are enough, and without TP it shares the replicas' communicator.
Mesh mesh_make(int rank, int ranks, MeshShape s) {
    const int64_t ranks_per_sequence = s.tp * s.ulysses * s.ring;
    return (Mesh){
        .tp = axis(rank, 1, s.tp, USE_COLLECTIVES),
        .ulysses = axis(rank, s.tp, s.ulysses, USE_ALL_TO_ALL),
        .ring = axis(rank, s.tp * s.ulysses, s.ring, s.ring_uses | USE_FEW_SMS),
        .dp = axis(rank, ranks_per_sequence, ranks / ranks_per_sequence, 0),
        .replicas = axis(rank, s.tp, ranks / s.tp, USE_COLLECTIVES | USE_FEW_SMS),
        .world = axis(rank, 1, ranks, USE_COLLECTIVES | USE_FEW_SMS),
    };
}

// A communicator takes GPU memory, so groups of the same ranks and the same SMs share one. This
// returns its index in the list, or `count` if it is not there.
static int find_communicator(const Group* list, int count, const Group* group) {
    for (int i = 0; i < count; i++) {
        if (list[i].size == group->size && list[i].stride == group->stride &&
            (list[i].uses & USE_FEW_SMS) == (group->uses & USE_FEW_SMS)) {
            return i;
        }
    }
    return count;
}

int mesh_list_communicators(Group list[MAX_COMMUNICATORS], const Mesh* mesh) {
    const Group groups[] = {mesh->tp, mesh->ulysses, mesh->ring, mesh->replicas, mesh->world};
    int count = 0;
    for (const Group* group = groups; group < groups + COUNT(groups); group++) {
        const int i = find_communicator(list, count, group);
        if (i < count) {
            list[i].uses |= group->uses;
        } else if (group->size > 1) {
            list[count++] = *group;
        }
    }
    return count;
}

// NCCL connects to a peer, and allocates the buffers for it, only at the first transfer.
static void warm_up(Group* group) {
    const int64_t bytes = group->size * (int64_t)sizeof(float);
    char* send = device_alloc(2 * bytes);
    int64_t* chunk_bytes = HOST_ALLOC(int64_t, group->size);
    for (int peer = 0; peer < group->size; peer++) {
        chunk_bytes[peer] = sizeof(float);
    }
    device_fill(send, 0, bytes);
    if (group->uses & USE_SHIFT) {
        comm_wait(comm_shift(group, 1, send + bytes, send, bytes));
    }
    if (group->uses & USE_ALL_TO_ALL) {
        comm_wait(comm_all_to_all(group, send + bytes, chunk_bytes, send, chunk_bytes));
    }
    if (group->uses & USE_COLLECTIVES) {
        comm_wait(comm_all_gather(group, send, 1, DTYPE_F32));
        comm_wait(comm_reduce_scatter(group, send, 1, DTYPE_F32));
        comm_wait(comm_all_reduce(group, send, 1, DTYPE_F32));
    }
    free(chunk_bytes);
    device_free(send);
}

static Group opened[MAX_COMMUNICATORS];
static int opened_count;

const char* mesh_connect(Mesh* mesh) {
    opened_count = mesh_list_communicators(opened, mesh);
    transport = opened_count > 0 ? device_transport() : NULL;
    for (int i = 0; i < opened_count; i++) {
        opened[i].communicator = transport->open(&opened[i]);
        warm_up(&opened[i]);
    }
    Group* groups[] = {&mesh->tp, &mesh->ulysses, &mesh->ring, &mesh->replicas, &mesh->world};
    for (int i = 0; i < COUNT(groups); i++) {
        const int found = find_communicator(opened, opened_count, groups[i]);
        groups[i]->communicator = found < opened_count ? opened[found].communicator : NULL;
    }
    return transport ? transport->name : NULL;
}

void mesh_disconnect(void) {
    while (opened_count > 0) {
        opened_count--;
        transport->close(opened[opened_count].communicator);
    }
}

// ---------------------------------------------------------------------------------------------
// Collectives

// Starting a transfer can block the computation: on a CPU, a reduction blocks until it is done.
static void trace_transfer(Group* group, const char* name, int64_t bytes) {
    group->bytes_sent += bytes;
    trace_begin(STREAM_TRANSFERS, name, "\"bytes\":%ld", bytes);
    trace_begin(STREAM_COMPUTE, "wait", NULL);
}

static Transfer trace_started(Transfer transfer) {
    trace_end(STREAM_COMPUTE);
    trace_end(STREAM_TRANSFERS);
    return transfer;
}

Transfer comm_exchange(Group* group, const char* name, const Message* messages, int count) {
    assert(group->uses & (USE_SHIFT | USE_ALL_TO_ALL));
    if (count == 0) {
        return (Transfer){0};
    }
    int64_t bytes = 0;
    for (const Message* m = messages; m < messages + count; m++) {
        if (m->is_send) {
            bytes += m->bytes;
        }
    }
    trace_transfer(group, name, bytes);
    return trace_started(transport->exchange(group, messages, count));
}

Transfer comm_shift(Group* group, int places, void* recv, const void* send, int64_t bytes) {
    if (group->size == 1) {
        device_copy(recv, send, bytes);
        return (Transfer){0};
    }
    assert(places == 1 || group->uses & USE_ALL_TO_ALL);
    const int left = (group->rank + group->size - places) % group->size;
    const int right = (group->rank + places) % group->size;
    const Message messages[] = {{left, false, recv, bytes}, {right, true, (void*)send, bytes}};
    return comm_exchange(group, "ring shift", messages, COUNT(messages));
}

Transfer comm_all_to_all(Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                         const int64_t* send_bytes) {
    assert(group->uses & USE_ALL_TO_ALL);
    Message messages[2 * group->size];
    int count = 0;
    char* to = recv;
    char* from = (char*)send;
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->rank) {
            device_copy(to, from, send_bytes[peer]);
        }
        if (peer != group->rank && recv_bytes[peer] > 0) {
            messages[count++] = (Message){peer, false, to, recv_bytes[peer]};
        }
        if (peer != group->rank && send_bytes[peer] > 0) {
            messages[count++] = (Message){peer, true, from, send_bytes[peer]};
        }
        to += recv_bytes[peer];
        from += send_bytes[peer];
    }
    return comm_exchange(group, "all-to-all", messages, count);
}

static Transfer collective(Group* group, Collective kind, void* buffer, int64_t count, DType type) {
    static const char* const names[] = {"all-gather", "reduce-scatter", "all-reduce"};
    if (group->size == 1) {
        return (Transfer){0};
    }
    assert(group->uses & USE_COLLECTIVES);
    const int64_t bytes = (group->size - 1) * count * dtype_bytes(type);
    trace_transfer(group, names[kind], kind == ALL_REDUCE ? 2 * bytes / group->size : bytes);
    return trace_started(transport->collective(group, kind, buffer, count, type));
}

Transfer comm_all_gather(Group* group, void* buffer, int64_t count, DType type) {
    return collective(group, ALL_GATHER, buffer, count, type);
}

Transfer comm_reduce_scatter(Group* group, void* buffer, int64_t count, DType type) {
    return collective(group, REDUCE_SCATTER, buffer, count, type);
}

Transfer comm_all_reduce(Group* group, void* buffer, int64_t count, DType type) {
    return collective(group, ALL_REDUCE, buffer, count, type);
}

Transfer comm_copy(const char* name, void* dst, const void* src, int64_t bytes) {
    trace_begin(STREAM_COPIES, name, "\"bytes\":%ld", bytes);
    const Transfer copy = {device_start_copy(dst, src, bytes), true};
    trace_end(STREAM_COPIES);
    return copy;
}

void comm_wait_on(Stream stream, Transfer transfer) {
    if (transfer.id != 0 && transfer.is_copy) {
        device_wait_for_copy(stream, transfer.id);
    } else if (transfer.id != 0) {
        transport->wait(stream, transfer);
    }
}

void comm_wait(Transfer transfer) {
    if (transfer.id != 0) {
        trace_begin(STREAM_COMPUTE, "wait", NULL);
        comm_wait_on(STREAM_COMPUTE, transfer);
        trace_end(STREAM_COMPUTE);
    }
}
