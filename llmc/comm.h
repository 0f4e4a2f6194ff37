// Collectives on device memory over a group of ranks.
//
// A call only starts its transfer, after the device work issued so far. The transfer runs beside
// later device work, which must leave its buffers alone until comm_wait. A reduction may take the
// result of an earlier transfer with no wait between; other transfers may not.
// All ranks start their transfers in one global order, across groups too.
#pragma once

#include "base.h"

// The ranks first, first + stride, ... of the job. In a group of one, nothing is sent.
typedef struct {
    int rank, size;      // this rank's place in the group, and the number of members
    int stride;          // the distance between members, in ranks of the job
    int64_t bytes_sent;  // by this rank; an all-reduce counts as reduce-scatter + all-gather
    void* channel;       // the back end's communicator
} Group;

// All ranks call these together, each for its own group along the same axis.
void comm_connect(Group* group);
void comm_disconnect_all(void);

// Sends to the next member of the ring, and receives from the previous one.
void comm_shift(Group* group, void* recv, const void* send, int64_t bytes);

// `send` and `recv` hold one piece for each member, back to back, with the given sizes.
void comm_all_to_all(Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                     const int64_t* send_bytes);

// In place. `buffer` has one piece of `count` elements for each member, and piece `rank` is ours.
void comm_all_gather(Group* group, void* buffer, int64_t count, DType type);      // ours -> all
void comm_reduce_scatter(Group* group, void* buffer, int64_t count, DType type);  // sum -> ours

// In place. Every member gets the same bits.
void comm_all_reduce(Group* group, void* buffer, int64_t count, DType type);

// Device work issued from now on sees the end of every transfer started so far.
void comm_wait(void);

// ---------------------------------------------------------------------------------------------
// What comm.c asks of a back end, for groups of two or more

enum { MAX_CHANNELS = 8 };  // they close in the reverse of the order that they opened in
typedef enum { ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE } Collective;

void* channel_open(const Group* group);
void channel_close(void* channel);
void channel_exchange(const Group* group, void* recv, const int64_t* recv_bytes, const void* send,
                      const int64_t* send_bytes);  // an all-to-all, whose pieces may be empty
void channel_collective(const Group* group, Collective kind, void* buffer, int64_t count,
                        DType type);
void channel_wait(void);
