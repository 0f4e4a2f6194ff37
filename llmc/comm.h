// How ranks communicate.
//
//   comm.c    the mesh of ranks, and collectives on tensors
//   mpi.c     the transport for tensors in host memory
//
// A ring send goes from cp/ring.c to comm.c, and then to cuda/nccl.c on GPUs or to mpi.c on CPUs.
#pragma once

#include "backend.h"
#include "job.h"

// ---------------------------------------------------------------------------------------------
// The mesh (comm.c)

// How a group is used. NCCL allocates buffers for each kind of transfer and each peer.
enum {
    USE_SHIFT = 1,        // comm_shift by one place, which has one peer in each direction
    USE_ALL_TO_ALL = 2,   // any other sends and receives, which may have every peer
    USE_COLLECTIVES = 4,  // all-gather, reduce-scatter and all-reduce
    USE_FEW_SMS = 8,      // the transfers overlap computation, so they get only TRANSFER_SMS
};

// NCCL's transfers are kernels. While one is in flight, attention leaves this many SMs free for it.
// It is a power of two, because NCCL rounds the thread blocks of a send up to one.
#define TRANSFER_SMS 8

// This much of a GPU stays free for the libraries, which load their kernels only at first use.
#define GPU_RESERVED_BYTES (256 << 20)

// A group is `size` ranks of the job, `stride` apart. In a group of one rank, nothing is sent.
typedef struct {
    int rank, size;      // this rank's index in the group, and the number of ranks in it
    int stride;          // the distance between them, in ranks of the job
    int uses;            // the USE_ flags
    int64_t bytes_sent;  // by this rank; an all-reduce counts as reduce-scatter + all-gather
    void* communicator;  // of NCCL or MPI
} Group;

// The axes are TP, Ulysses, ring and DP. TP is innermost, because its ranks communicate the most.
// With --tp 2 --cp 2 on 8 ranks:
//
//   rank    0  1  2  3  4  5  6  7
//   tp      0  1  0  1  0  1  0  1     which shard of each matrix
//   ring    0  0  1  1  0  0  1  1     which tokens of each sequence
//   dp      0  0  0  0  1  1  1  1     which sequences
typedef struct {
    Group tp, ulysses, ring, dp;
    Group replicas;  // Ulysses x ring x DP: these have the same weights, and sum their gradients
    Group world;
} Mesh;

// Returns one rank's view of a mesh, without communicators. DP takes the ranks that remain.
typedef struct {
    int64_t tp, ulysses, ring;
    int ring_uses;  // the USE_ flags of the CP scheme
} MeshShape;

Mesh mesh_make(int rank, int ranks, MeshShape shape);

// Lists one group for each communicator that the mesh needs, and returns their number.
enum { MAX_COMMUNICATORS = sizeof(Mesh) / sizeof(Group) };
int mesh_list_communicators(Group list[MAX_COMMUNICATORS], const Mesh* mesh);

// All ranks call these together. The first returns the transport's name, or NULL for one rank. It
// also makes the transport allocate its buffers, so call device_bytes_available only after it.
const char* mesh_connect(Mesh* mesh);
void mesh_disconnect(void);

// ---------------------------------------------------------------------------------------------
// Collectives on device memory (comm.c)
//
// Each call starts a transfer, which follows the device work queued so far, and returns a handle.
// Later device work runs at the same time, and must not touch the buffers before comm_wait(handle).
// One exception: a reduction may take the result of an earlier reduction without a wait.
// All ranks start their transfers in the same order, also across groups.

typedef struct {
    int64_t id;  // 0 if there is nothing to wait for
    bool is_copy;
} Transfer;

// Sends to the rank that is `places` ahead in the ring, and receives from the one as far behind.
MUST_USE Transfer comm_shift(Group* group, int places, void* recv, const void* send, int64_t bytes);

// `send` and `recv` have one chunk for each rank, back to back, with the given sizes.
MUST_USE Transfer comm_all_to_all(Group* group, void* recv, const int64_t* recv_bytes,
                                  const void* send, const int64_t* send_bytes);

// The general form of those two. What one rank sends to another is received in the same order, and
// in messages of the same sizes. No message is empty. `name` is for the timeline.
typedef struct {
    int peer;
    bool is_send;
    void* data;
    int64_t bytes;
} Message;

MUST_USE Transfer comm_exchange(Group* group, const char* name, const Message* messages, int count);

// In place. `buffer` has a shard of `count` elements for each rank. All-gather sends this rank's
// shard to all ranks, and reduce-scatter leaves the sum over all ranks in this rank's shard.
MUST_USE Transfer comm_all_gather(Group* group, void* buffer, int64_t count, DType type);
MUST_USE Transfer comm_reduce_scatter(Group* group, void* buffer, int64_t count, DType type);

// In place. Every rank gets the same bits.
MUST_USE Transfer comm_all_reduce(Group* group, void* buffer, int64_t count, DType type);

// Within this rank: between the device and pinned memory, or on the device. Copies run in order.
MUST_USE Transfer comm_copy(const char* name, void* dst, const void* src, int64_t bytes);

// Device work that is queued from now on starts after this transfer has finished. The second
// makes only the later collectives wait, or only the later copies.
void comm_wait(Transfer transfer);
void comm_wait_on(Stream stream, Transfer transfer);

// The library that moves the bytes, for groups of two or more ranks.
typedef enum { ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE } Collective;
typedef struct {
    const char* name;
    void* (*open)(const Group* group);  // returns a communicator
    void (*close)(void* communicator);  // in the reverse order of opening
    Transfer (*exchange)(const Group* group, const Message* messages, int count);
    Transfer (*collective)(const Group* group, Collective kind, void* buffer, int64_t count,
                           DType type);
    void (*wait)(Stream stream, Transfer transfer);
} Transport;

// The back end chooses it, after device_start. It is asked only if the job has several ranks.
const Transport* device_transport(void);

// ---------------------------------------------------------------------------------------------
// The transport for host memory (mpi.c)

// CPUs use it, and so do ranks that share a GPU.
extern const Transport mpi_transport;

// Lets MPI advance the transfers in flight. Only the main thread may call it.
void mpi_poll(void);

// If transfers are in flight, sets *seconds to the time at which they are seen to be finished.
void mpi_timestamp(double* seconds);
