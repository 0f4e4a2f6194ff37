// NCCL across the processes of a run.
//
// When its stream reaches a group of calls, a rank sends a message to every peer that they involve,
// and waits for the matching message from each. So a send lasts until its receive has started, and
// every message carries its call, which must agree with the receiver's own.
#include <stdio.h>
#include <unistd.h>

#include "../floats.h"
#include "api.h"
#include "messages.h"

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

typedef enum { SEND, RECV, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST } Kind;
static const char* const kind_names[] = {"ncclSend",          "ncclRecv",      "ncclAllReduce",
                                         "ncclReduceScatter", "ncclAllGather", "ncclBroadcast"};

typedef struct {
    int process, device, size;
    int color, key;  // of a split
    char host[32];   // NCCL_HOSTID
} RankInfo;

struct ncclComm {
    uint64_t id;
    int rank, size;
    RankInfo ranks[MAX_GPUS];
    uint64_t exchanges, collectives, sends[MAX_GPUS], receives[MAX_GPUS];  // so far
    int channels;                    // each is a thread block, with buffers of its own
    int cluster_size;                // of those blocks, which then need free SMs close together
    bool connected[2][2][MAX_GPUS];  // for collectives or not; to send or to receive; by peer
    int64_t buffer_bytes;
    bool sharp;  // NVLink SHARP does its sums
    bool destroyed;
};

// What both sides must agree on.
typedef struct {
    Kind kind;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    size_t count;
} Signature;

typedef struct {
    Signature signature;
    ncclComm_t comm;
    int peer;  // of a send or receive
    uint64_t send, recv;
    Stream* stream;
    uint64_t number;  // among the messages with its tag
} Call;

typedef struct {
    bool posted;
    double stalled_since;  // under --stall, or 0
    char name[96];
    int count;
    Call calls[];
} Batch;

static Call* grouped;
static int grouped_count, group_depth;

// ---------------------------------------------------------------------------------------------
// Arithmetic

static size_t size_of(ncclDataType_t type) {
    static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    if ((unsigned)type >= COUNT(sizes)) {
        fault("NCCL's data type %d is not simulated", type);
    }
    return sizes[type];
}

#define COMBINE(Stored, decode, encode)                             \
    for (size_t i = 0; i < t->count; i++) {                         \
        const __auto_type a = decode(((Stored*)sum)[i]);            \
        const __auto_type b = decode(((const Stored*)term)[i]);     \
        ((Stored*)sum)[i] = encode(t->op == ncclSum    ? a + b      \
                                   : t->op == ncclProd ? a * b      \
                                   : t->op == ncclMax  ? MAX(a, b)  \
                                                       : MIN(a, b)); \
    }                                                               \
    break

// The result is rounded after every term, as it is at every hop of NCCL's ring.
static void combine(void* sum, const void* term, const Signature* t) {
    switch (t->type) {
        case ncclInt32:
            COMBINE(int32_t, , );
        case ncclInt64:
            COMBINE(int64_t, , );
        case ncclFloat32:
            COMBINE(float, , );
        case ncclFloat64:
            COMBINE(double, , );
        case ncclFloat16:
            COMBINE(uint16_t, f16_value, f16_bits);
        case ncclBfloat16:
            COMBINE(uint16_t, bf16_value, bf16_bits);
        default:
            fault("a reduction of NCCL's data type %d is not simulated", t->type);
    }
}

// ---------------------------------------------------------------------------------------------
// Running a group of calls

typedef struct {
    char text[160];
} Text;

static Text describe(const Signature* t) {
    Text d;
    snprintf(d.text, sizeof d.text, "%s(count %zu, type %d, op %d, root %d)", kind_names[t->kind],
             t->count, t->type, t->op, t->root);
    return d;
}

static bool involves(const Call* c, int peer) {
    return c->signature.kind > RECV || peer == c->peer;
}

// Data have one tag, and a receiver's "ready" has another.
static Address address_of(const Call* c, int peer, bool outgoing) {
    const Kind kind = c->signature.kind;
    const char tag = (char)(kind > RECV ? 'c' : (kind == SEND) == outgoing ? 'd' : 'r');
    const int me = c->comm->rank;
    return message_address(c->comm->id, tag, outgoing ? me : peer, outgoing ? peer : me, c->number);
}

static size_t chunk_bytes(const Call* c) {
    return c->signature.count * size_of(c->signature.type);
}

static void post(const Call* c) {
    const Kind kind = c->signature.kind;
    const bool sends_nothing =
        kind == RECV || (kind == BROADCAST && c->comm->rank != c->signature.root);
    const size_t bytes = sends_nothing || sim.dry ? 0 : chunk_bytes(c);
    for (int peer = 0; peer < c->comm->size; peer++) {
        if (involves(c, peer)) {
            const uint64_t from = c->send + (kind == REDUCE_SCATTER ? peer * bytes : 0);
            message_send(address_of(c, peer, true), &c->signature, sizeof(Signature),
                         memory_at(from, bytes), bytes);
        }
    }
}

static void collect(const Call* c, int peer, bool is_first) {
    const Signature* mine = &c->signature;
    char* message = message_receive(address_of(c, peer, false));
    const Signature* theirs = (const Signature*)message;
    if ((mine->kind > RECV && theirs->kind != mine->kind) || theirs->count != mine->count ||
        theirs->type != mine->type || theirs->op != mine->op || theirs->root != mine->root) {
        fault("mismatched calls: rank %d of %d is in %s, and rank %d in %s", c->comm->rank,
              c->comm->size, describe(mine).text, peer, describe(theirs).text);
    }
    if (!sim.dry && mine->kind != SEND && (mine->kind != BROADCAST || peer == mine->root)) {
        const size_t bytes = chunk_bytes(c);
        char* to = memory_at(c->recv + (mine->kind == ALL_GATHER ? peer * bytes : 0), bytes);
        if ((mine->kind == ALL_REDUCE || mine->kind == REDUCE_SCATTER) && !is_first) {
            combine(to, message + sizeof(Signature), mine);
        } else {
            memcpy(to, message + sizeof(Signature), bytes);
        }
    }
    free(message);
}

static bool all_have_arrived(const Call* c) {
    for (int peer = 0; peer < c->comm->size; peer++) {
        if (involves(c, peer) && !message_has_arrived(address_of(c, peer, false))) {
            char call[256];
            snprintf(call, sizeof call, "GPU %d waits in %s for GPU %d", sim.device,
                     describe(&c->signature).text, c->comm->ranks[peer].device);
            message_wait(address_of(c, peer, false), c->comm->ranks[peer].process, call);
            return false;
        }
    }
    return true;
}

static bool try_batch(void* data) {
    Batch* batch = data;
    const Call* end = batch->calls + batch->count;
    if (batch->stalled_since) {
        if (now() > batch->stalled_since + sim.timeout) {
            fault("the program still waits for a stalled collective after %.0f seconds",
                  sim.timeout);
        }
        return false;
    }
    for (const Call* c = batch->calls; !batch->posted && c < end; c++) {
        post(c);
    }
    batch->posted = true;
    for (const Call* c = batch->calls; c < end; c++) {
        if (!all_have_arrived(c)) {
            return false;
        }
    }
    message_stop_waiting();
    for (const Call* c = batch->calls; c < end; c++) {
        // The switch's order of addition is not specified, so it differs by seed and by group.
        const uint64_t first = c->comm->sharp ? sim.seed + c->comm->ranks[0].device : 0;
        for (int i = 0; i < c->comm->size; i++) {
            const int peer = (int)((first + i) % c->comm->size);
            if (involves(c, peer)) {
                collect(c, peer, i == 0);
            }
        }
    }
    return true;
}

// ---------------------------------------------------------------------------------------------
// Queueing

static bool overlap(uint64_t a, size_t a_bytes, uint64_t b, size_t b_bytes) {
    return a_bytes && b_bytes && a < b + b_bytes && b < a + a_bytes;
}

static size_t send_bytes(const Call* c) {
    const Kind kind = c->signature.kind;
    const bool sends_nothing =
        kind == RECV || (kind == BROADCAST && c->comm->rank != c->signature.root);
    return sends_nothing ? 0 : chunk_bytes(c) * (kind == REDUCE_SCATTER ? c->comm->size : 1);
}

static size_t recv_bytes(const Call* c) {
    const Kind kind = c->signature.kind;
    return kind == SEND ? 0 : chunk_bytes(c) * (kind == ALL_GATHER ? c->comm->size : 1);
}

// The calls of a group run at once, and so a group joins all their streams.
static void submit_group(void) {
    const Call* end = grouped + grouped_count;
    Stream* first = grouped[0].stream;
    bool is_collective = false;
    bool repeats_a_peer = false;
    for (const Call* c = grouped; c < end; c++) {
        is_collective |= c->signature.kind > RECV;
        for (const Call* other = grouped; other < end; other++) {
            repeats_a_peer |= c != other && c->signature.kind <= RECV && c->peer == other->peer &&
                              c->signature.kind == other->signature.kind;
            if (c != other && (overlap(c->recv, recv_bytes(c), other->send, send_bytes(other)) ||
                               overlap(c->recv, recv_bytes(c), other->recv, recv_bytes(other)))) {
                fault("%s writes a buffer that %s uses in the same group",
                      kind_names[c->signature.kind], kind_names[other->signature.kind]);
            }
        }
        if (c->stream != first) {
            stream_wait(first, stream_end(c->stream));
        }
    }
    ++*(is_collective ? &sim.totals.collectives : &sim.totals.send_recvs);
    Batch* batch = zeroed(sizeof(Batch) + grouped_count * sizeof(Call));
    batch->count = grouped_count;
    memcpy(batch->calls, grouped, grouped_count * sizeof(Call));
    batch->stalled_since = sim.totals.collectives + sim.totals.send_recvs == sim.stall ? now() : 0;
    snprintf(batch->name, sizeof batch->name, "%s on %d blocks%s%s",
             is_collective ? kind_names[grouped->signature.kind] : "ncclSendRecv",
             grouped->comm->channels, grouped->comm->cluster_size > 1 ? " in clusters" : "",
             repeats_a_peer ? ", with several messages for one peer" : "");
    stream_add_collective(first, batch->name, try_batch, batch);
    for (const Call* c = grouped; c < end; c++) {
        if (c->stream != first) {
            stream_wait(c->stream, stream_end(first));
        }
    }
    grouped_count = 0;
}

static ncclComm_t live(const char* call, ncclComm_t comm) {
    if (!comm || comm->destroyed) {
        fault("%s: %p is not a live communicator", call, (void*)comm);
    }
    return comm;
}

// The first use of a connection allocates its buffers: on each channel, 2 MiB at the sender and
// 10 MiB at the receiver. Returns false if the GPU is full.
static bool connect_peer(ncclComm_t comm, bool collective, Kind side, int peer) {
    bool* connected = &comm->connected[collective][side][peer];
    const int64_t bytes = (int64_t)comm->channels * (side == SEND ? 2 : 10) << 20;
    if (!*connected && peer != comm->rank && memory_charge(bytes)) {
        comm->buffer_bytes += bytes;
        *connected = true;
    }
    return *connected || peer == comm->rank;
}

// Collectives use a ring. An all-reduce may also use a tree, which sends both ways along a chain.
static bool connect_call(ncclComm_t comm, Kind kind, int peer) {
    if (kind <= RECV) {
        return connect_peer(comm, false, kind, peer);
    }
    const int next = (comm->rank + 1) % comm->size;
    const int previous = (comm->rank + comm->size - 1) % comm->size;
    return connect_peer(comm, true, SEND, next) && connect_peer(comm, true, RECV, previous) &&
           (kind != ALL_REDUCE ||
            (connect_peer(comm, true, SEND, previous) && connect_peer(comm, true, RECV, next)));
}

static ncclResult_t queue(Signature signature, const void* send, void* recv, int peer,
                          ncclComm_t comm, cudaStream_t stream) {
    const Kind kind = signature.kind;
    const char* name = kind_names[kind];
    Call c = {signature,      live(name, comm),          peer, (uint64_t)send,
              (uint64_t)recv, stream_find(name, stream), 0};
    if (peer < 0 || peer >= comm->size) {
        fault("%s: there is no rank %d among %d", name, peer, comm->size);
    }
    if (signature.op > ncclMin) {
        fault("%s: reduction %d is not simulated", name, signature.op);
    }
    memory_check(name, "the send buffer", send, send_bytes(&c));
    memory_check(name, "the receive buffer", recv, recv_bytes(&c));
    const size_t mine = comm->rank * chunk_bytes(&c);
    const bool in_place =
        c.send + (kind == REDUCE_SCATTER ? mine : 0) == c.recv + (kind == ALL_GATHER ? mine : 0);
    if (!in_place && overlap(c.send, send_bytes(&c), c.recv, recv_bytes(&c))) {
        fault("%s: the buffers overlap, but not as the in-place form requires", name);
    }
    if (!connect_call(comm, kind, peer)) {
        fprintf(stderr, "gpusim: %s: out of memory for NCCL's buffers\n", name);
        return ncclUnhandledCudaError;
    }
    c.number = kind == SEND   ? comm->sends[peer]++
               : kind == RECV ? comm->receives[peer]++
                              : comm->collectives++;
    *APPEND(grouped, grouped_count) = c;
    if (group_depth == 0) {
        submit_group();
    }
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
    ENTER(ncclSystemError);
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    ENTER(ncclSystemError);
    REQUIRE(group_depth > 0, "no group was started");
    if (--group_depth == 0 && grouped_count > 0) {
        submit_group();
    }
    return ncclSuccess;
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclSystemError);
    return queue((Signature){SEND, datatype, 0, 0, count}, sendbuff, NULL, peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclSystemError);
    return queue((Signature){RECV, datatype, 0, 0, count}, NULL, recvbuff, peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTER(ncclSystemError);
    return queue((Signature){ALL_REDUCE, datatype, op, 0, count}, sendbuff, recvbuff, 0, comm,
                 stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    ENTER(ncclSystemError);
    const Signature signature = {REDUCE_SCATTER, datatype, op, 0, recvcount};
    return queue(signature, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclSystemError);
    const Signature signature = {ALL_GATHER, datatype, 0, 0, sendcount};
    return queue(signature, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTER(ncclSystemError);
    const Signature signature = {BROADCAST, datatype, 0, root, count};
    return queue(signature, sendbuff, recvbuff, root, comm, stream);
}

// ---------------------------------------------------------------------------------------------
// Communicators

// Tells every rank of `comm` about this one, and waits on the host to hear from them all.
static void exchange_rank_info(const char* call, ncclComm_t comm, RankInfo* all, int color,
                               int key) {
    if (group_depth > 0) {
        fault("%s inside a group is not simulated", call);
    }
    const uint64_t number = comm->exchanges++;
    RankInfo me = {sim.process, sim.device, comm->size, color, key};
    snprintf(me.host, sizeof me.host, "%s", getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "");
    for (int peer = 0; peer < comm->size; peer++) {
        message_send(message_address(comm->id, 'm', comm->rank, peer, number), &me, sizeof me, NULL,
                     0);
    }
    for (int peer = 0; peer < comm->size; peer++) {
        const Address address = message_address(comm->id, 'm', peer, comm->rank, number);
        for (const double start = now(); !message_has_arrived(address);) {
            if (now() > start + sim.timeout) {
                fault("%s: rank %d has not joined in %.0f seconds", call, peer, sim.timeout);
            }
            sim_unlock();
            usleep(500);
            sim_lock();
        }
        RankInfo* info = (RankInfo*)message_receive(address);
        all[peer] = *info;
        free(info);
        if (all[peer].size != comm->size) {
            fault("%s: the ranks disagree on their number: %d and %d", call, comm->size,
                  all[peer].size);
        }
    }
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
    ENTER(ncclSystemError);
    static uint64_t made;
    const uint64_t id = mix(mix(getpid(), sim.process), made++);
    memcpy(memset(uniqueId, 0, sizeof *uniqueId), &id, sizeof id);
    return ncclSuccess;
}

// NVLink SHARP is on by default for more than two Hopper GPUs.
static ncclComm_t configure(struct ncclComm* made, const ncclConfig_t* config) {
    const char* sharp = getenv("NCCL_NVLS_ENABLE");
    const bool capped = config && config->maxCTAs != NCCL_CONFIG_UNDEF_INT;
    REQUIRE(!config || config->blocking != 0, "non-blocking communicators are not simulated");
    REQUIRE(!capped || config->maxCTAs > 0, "maxCTAs must be positive");
    made->channels = capped ? MIN(config->maxCTAs, sim.gpu->nccl_channels) : sim.gpu->nccl_channels;
    const bool has_size = config && config->cgaClusterSize != NCCL_CONFIG_UNDEF_INT;
    made->cluster_size = sim.gpu->major < 9 ? 0 : has_size ? config->cgaClusterSize : 4;
    made->sharp = sim.gpu->major >= 9 && made->size > 2 && (!sharp || strcmp(sharp, "0") != 0);
    return duplicate(made, sizeof *made);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
    ENTER(ncclSystemError);
    REQUIRE(rank >= 0 && rank < nranks && nranks <= MAX_GPUS, "rank %d of %d", rank, nranks);
    use_device();
    struct ncclComm made = {.rank = rank, .size = nranks};
    memcpy(&made.id, &commId, sizeof made.id);
    exchange_rank_info(__func__, &made, made.ranks, 0, 0);
    for (int i = 0; i < nranks * nranks; i++) {
        const int a = i / nranks;
        const int b = i % nranks;
        if (a < b && made.ranks[a].device == made.ranks[b].device &&
            strcmp(made.ranks[a].host, made.ranks[b].host) == 0) {
            fprintf(stderr, "gpusim: Duplicate GPU detected: ranks %d and %d\n", a, b);
            return ncclInvalidUsage;
        }
    }
    *comm = configure(&made, config);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
    return ncclCommInitRankConfig(comm, nranks, commId, rank, NULL);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
    ENTER(ncclSystemError);
    REQUIRE(color >= 0 || color == NCCL_SPLIT_NOCOLOR, "the color is negative");
    RankInfo all[MAX_GPUS] = {0};
    exchange_rank_info(__func__, live(__func__, comm), all, color, key);
    struct ncclComm made = {.id = mix(mix(comm->id, comm->exchanges), color)};
    for (int a = 0; a < comm->size; a++) {
        if (all[a].color == color) {
            int rank = 0;  // by key, and then by rank in the parent
            for (int b = 0; b < comm->size; b++) {
                rank += all[b].color == color && all[b].key < all[a].key + (int64_t)(b < a);
            }
            made.ranks[rank] = all[a];
            made.rank = a == comm->rank ? rank : made.rank;
            made.size++;
        }
    }
    *newcomm = color == NCCL_SPLIT_NOCOLOR ? NULL : configure(&made, config);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ENTER(ncclSystemError);
    if (comm) {
        streams_finish_all();
        live(__func__, comm)->destroyed = true;
        memory_charge(-comm->buffer_bytes);
    }
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
    *count = live(__func__, comm)->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
    *rank = live(__func__, comm)->rank;
    return ncclSuccess;
}

// A watchdog thread may poll this, so it neither takes the lock nor counts as the host's activity.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
    live(__func__, comm);
    *asyncError = strcmp(sim.refuse, __func__) == 0 ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclGetVersion(int* version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
    return result == ncclSuccess              ? "no error"
           : result == ncclInvalidUsage       ? "invalid usage"
           : result == ncclUnhandledCudaError ? "unhandled cuda error"
           : result == ncclRemoteError        ? "remote process exited or there was a network error"
                                              : "unhandled system error";
}

const char* ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "";
}
