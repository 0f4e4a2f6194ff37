// What comm.h does the same way on every back end: groups of one, counting bytes, and tracing.
#include "comm.h"

#include "system/job.h"
#include "trace.h"

static Group connected[MAX_CHANNELS];
static int connected_count;

// Axes with the same members share a channel, since each one costs a GPU some memory.
void comm_connect(Group* group) {
    for (const Group* other = connected; other < connected + connected_count; other++) {
        if (other->size == group->size && other->stride == group->stride) {
            group->channel = other->channel;
        }
    }
    if (group->size > 1 && !group->channel) {
        assert(connected_count < COUNT(connected));
        group->channel = channel_open(group);
        connected[connected_count++] = *group;
    }
}

void comm_disconnect_all(void) {
    while (connected_count > 0) {
        channel_close(connected[--connected_count].channel);
    }
}

// Starting a transfer may itself hold up the computation: a CPU's reductions do, to their end.
static void begin_transfer(Group* group, const char* name, int64_t bytes) {
    group->bytes_sent += bytes;
    trace_begin(TRACK_TRANSFERS, name, "\"bytes\":%" PRId64, bytes);
    trace_begin(TRACK_COMPUTE, "wait", NULL);
}

static void end_transfer(void) {
    trace_end(TRACK_COMPUTE);
    trace_end(TRACK_TRANSFERS);
}

static void exchange(Group* group, const char* name, void* recv, const int64_t* recv_bytes,
                     const void* send, const int64_t* send_bytes) {
    if (group->size == 1) {
        device_copy(recv, send, send_bytes[0]);
        return;
    }
    int64_t bytes = 0;
    for (int peer = 0; peer < group->size; peer++) {
        bytes += peer == group->rank ? 0 : send_bytes[peer];
    }
    begin_transfer(group, name, bytes);
    channel_exchange(group, recv, recv_bytes, send, send_bytes);
    end_transfer();
}

void comm_shift(Group* group, void* recv, const void* send, int64_t bytes) {
    int64_t* recv_bytes = host_alloc(2 * group->size * (int64_t)sizeof(int64_t));
    int64_t* send_bytes = recv_bytes + group->size;
    recv_bytes[(group->rank + group->size - 1) % group->size] = bytes;
    send_bytes[(group->rank + 1) % group->size] = bytes;
    exchange(group, "ring shift", recv, recv_bytes, send, send_bytes);
    free(recv_bytes);
}

void comm_all_to_all(Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                     const int64_t* send_bytes) {
    exchange(group, "all-to-all", recv, recv_bytes, send, send_bytes);
}

static void collective(Group* group, Collective kind, void* buffer, int64_t count, DType type) {
    static const char* const names[] = {"all-gather", "reduce-scatter", "all-reduce"};
    if (group->size > 1) {
        const int64_t bytes = (group->size - 1) * count * dtype_bytes(type);
        begin_transfer(group, names[kind], kind == ALL_REDUCE ? 2 * bytes / group->size : bytes);
        channel_collective(group, kind, buffer, count, type);
        end_transfer();
    }
}

void comm_all_gather(Group* group, void* buffer, int64_t count, DType type) {
    collective(group, ALL_GATHER, buffer, count, type);
}

void comm_reduce_scatter(Group* group, void* buffer, int64_t count, DType type) {
    collective(group, REDUCE_SCATTER, buffer, count, type);
}

void comm_all_reduce(Group* group, void* buffer, int64_t count, DType type) {
    collective(group, ALL_REDUCE, buffer, count, type);
}

void comm_wait(void) {
    if (connected_count > 0) {
        trace_begin(TRACK_COMPUTE, "wait", NULL);
        channel_wait();
        trace_end(TRACK_COMPUTE);
    }
}
