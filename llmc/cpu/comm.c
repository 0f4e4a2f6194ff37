// The CPU's memory is the host's, so its channels are MPI's.
#include "llmc/mpi/host.h"

void* channel_open(const Group* group) {
    return host_open(group);
}

void channel_close(void* channel) {
    host_close(channel);
}

void channel_exchange(const Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                      const int64_t* send_bytes) {
    host_exchange(group, recv, recv_bytes, send, send_bytes);
}

void channel_collective(const Group* group, Collective kind, void* buffer, int64_t count,
                        DType type) {
    host_collective(group, kind, buffer, count, type);
}

void channel_wait(void) {
    host_wait();
}
