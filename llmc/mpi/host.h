// The channels of comm.h on host memory, by MPI. They serve CPUs, and ranks that share a GPU.
#pragma once

#include "llmc/comm.h"

void* host_open(const Group* group);
void host_close(void* channel);
void host_exchange(const Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                   const int64_t* send_bytes);
void host_collective(const Group* group, Collective kind, void* buffer, int64_t count, DType type);
void host_wait(void);

// Lets MPI advance the transfers that were started. Main thread only.
void host_poll(void);

// If transfers are under way, sets *seconds to the time at which they are seen to be done.
void host_stamp(double* seconds);
