// NCCL across the processes of a run.
//
// When its stream reaches a group of calls, a rank sends a letter to every peer that they involve,
// and waits for the matching letter from each. So a send lasts until its receive has started, and
// every letter carries its call, which must agree with the receiver's own.
#include <stdio.h>
#include <unistd.h>

#include "../floats.h"
#include "api.h"
#include "mail.h"

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

typedef enum { SEND, RECV, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST } Kind;
static const char* const kind_names[] = {"ncclSend",          "ncclRecv",      "ncclAllReduce",
                                         "ncclReduceScatter", "ncclAllGather", "ncclBroadcast"};

typedef struct {
    int process, device, size;
    int color, key;  // of a split
} Member;

struct ncclComm {
    uint64_t id;
    int rank, size;
    Member members[MAX_GPUS];
    uint64_t meetings, collectives, sends[MAX_GPUS], receives[MAX_GPUS];  // so far
    bool destroyed;
};

// What both sides must agree on.
typedef struct {
    Kind kind;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    size_t count;
} Terms;

typedef struct {
    Terms terms;
    ncclComm_t comm;
    int peer;  // of a send or receive
    uint64_t send, recv;
    Stream* stream;
    uint64_t number;  // in its channel
} Call;

typedef struct {
    bool posted;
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
static void combine(void* sum, const void* term, const Terms* t) {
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

static Text describe(const Terms* t) {
    Text d;
    snprintf(d.text, sizeof d.text, "%s(count %zu, type %d, op %d, root %d)", kind_names[t->kind],
             t->count, t->type, t->op, t->root);
    return d;
}

static bool involves(const Call* c, int peer) {
    return c->terms.kind > RECV || peer == c->peer;
}

// Data go by one channel, and a receiver's "ready" by another.
static Address address_of(const Call* c, int peer, bool outgoing) {
    const Kind kind = c->terms.kind;
    const char channel = (char)(kind > RECV ? 'c' : (kind == SEND) == outgoing ? 'd' : 'r');
    const int me = c->comm->rank;
    return mail_address(c->comm->id, channel, outgoing ? me : peer, outgoing ? peer : me,
                        c->number);
}

static size_t piece_bytes(const Call* c) {
    return c->terms.count * size_of(c->terms.type);
}

static void post(const Call* c) {
    const Kind kind = c->terms.kind;
    const bool silent = kind == RECV || (kind == BROADCAST && c->comm->rank != c->terms.root);
    const size_t bytes = silent || sim.dry ? 0 : piece_bytes(c);
    for (int peer = 0; peer < c->comm->size; peer++) {
        if (involves(c, peer)) {
            const uint64_t from = c->send + (kind == REDUCE_SCATTER ? peer * bytes : 0);
            mail_send(address_of(c, peer, true), &c->terms, sizeof(Terms), memory_at(from, bytes),
                      bytes);
        }
    }
}

static void collect(const Call* c, int peer) {
    const Terms* mine = &c->terms;
    char* letter = mail_take(address_of(c, peer, false));
    const Terms* theirs = (const Terms*)letter;
    if ((mine->kind > RECV && theirs->kind != mine->kind) || theirs->count != mine->count ||
        theirs->type != mine->type || theirs->op != mine->op || theirs->root != mine->root) {
        fault("mismatched calls: rank %d of %d is in %s, and rank %d in %s", c->comm->rank,
              c->comm->size, describe(mine).text, peer, describe(theirs).text);
    }
    if (!sim.dry && mine->kind != SEND && (mine->kind != BROADCAST || peer == mine->root)) {
        const size_t bytes = piece_bytes(c);
        char* to = memory_at(c->recv + (mine->kind == ALL_GATHER ? peer * bytes : 0), bytes);
        if ((mine->kind == ALL_REDUCE || mine->kind == REDUCE_SCATTER) && peer > 0) {
            combine(to, letter + sizeof(Terms), mine);
        } else {
            memcpy(to, letter + sizeof(Terms), bytes);
        }
    }
    free(letter);
}

static bool all_have_come(const Call* c) {
    for (int peer = 0; peer < c->comm->size; peer++) {
        if (involves(c, peer) && !mail_has_come(address_of(c, peer, false))) {
            char call[256];
            snprintf(call, sizeof call, "GPU %d waits in %s for GPU %d", sim.device,
                     describe(&c->terms).text, c->comm->members[peer].device);
            mail_wait(address_of(c, peer, false), c->comm->members[peer].process, call);
            return false;
        }
    }
    return true;
}

static bool try_batch(void* data) {
    Batch* batch = data;
    const Call* end = batch->calls + batch->count;
    for (const Call* c = batch->calls; !batch->posted && c < end; c++) {
        post(c);
    }
    batch->posted = true;
    for (const Call* c = batch->calls; c < end; c++) {
        if (!all_have_come(c)) {
            return false;
        }
    }
    mail_stop_waiting();
    for (const Call* c = batch->calls; c < end; c++) {
        for (int peer = 0; peer < c->comm->size; peer++) {
            if (involves(c, peer)) {
                collect(c, peer);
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
    const Kind kind = c->terms.kind;
    const bool silent = kind == RECV || (kind == BROADCAST && c->comm->rank != c->terms.root);
    return silent ? 0 : piece_bytes(c) * (kind == REDUCE_SCATTER ? c->comm->size : 1);
}

static size_t recv_bytes(const Call* c) {
    const Kind kind = c->terms.kind;
    return kind == SEND ? 0 : piece_bytes(c) * (kind == ALL_GATHER ? c->comm->size : 1);
}

// The calls of a group run at once, and so a group joins all their streams.
static void submit_group(void) {
    const Call* end = grouped + grouped_count;
    Stream* first = grouped[0].stream;
    for (const Call* c = grouped; c < end; c++) {
        for (const Call* other = grouped; other < end; other++) {
            if (c != other && (overlap(c->recv, recv_bytes(c), other->send, send_bytes(other)) ||
                               overlap(c->recv, recv_bytes(c), other->recv, recv_bytes(other)))) {
                fault("%s writes a buffer that %s uses in the same group",
                      kind_names[c->terms.kind], kind_names[other->terms.kind]);
            }
        }
        if (c->stream != first) {
            stream_wait(first, stream_end(c->stream));
        }
    }
    Batch* batch = zeroed(sizeof(Batch) + grouped_count * sizeof(Call));
    batch->count = grouped_count;
    memcpy(batch->calls, grouped, grouped_count * sizeof(Call));
    stream_add_collective(first, try_batch, batch);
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

static ncclResult_t queue(Terms terms, const void* send, void* recv, int peer, ncclComm_t comm,
                          cudaStream_t stream) {
    const Kind kind = terms.kind;
    const char* name = kind_names[kind];
    Call c = {terms,          live(name, comm),          peer, (uint64_t)send,
              (uint64_t)recv, stream_find(name, stream), 0};
    if (peer < 0 || peer >= comm->size) {
        fault("%s: there is no rank %d among %d", name, peer, comm->size);
    }
    if (terms.op > ncclMin) {
        fault("%s: reduction %d is not simulated", name, terms.op);
    }
    memory_check(name, "the send buffer", send, send_bytes(&c));
    memory_check(name, "the receive buffer", recv, recv_bytes(&c));
    const size_t mine = comm->rank * piece_bytes(&c);
    const bool in_place =
        c.send + (kind == REDUCE_SCATTER ? mine : 0) == c.recv + (kind == ALL_GATHER ? mine : 0);
    if (!in_place && overlap(c.send, send_bytes(&c), c.recv, recv_bytes(&c))) {
        fault("%s: the buffers overlap, but not as the in-place form requires", name);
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
    return queue((Terms){SEND, datatype, 0, 0, count}, sendbuff, NULL, peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclSystemError);
    return queue((Terms){RECV, datatype, 0, 0, count}, NULL, recvbuff, peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTER(ncclSystemError);
    return queue((Terms){ALL_REDUCE, datatype, op, 0, count}, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    ENTER(ncclSystemError);
    const Terms terms = {REDUCE_SCATTER, datatype, op, 0, recvcount};
    return queue(terms, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    ENTER(ncclSystemError);
    const Terms terms = {ALL_GATHER, datatype, 0, 0, sendcount};
    return queue(terms, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTER(ncclSystemError);
    const Terms terms = {BROADCAST, datatype, 0, root, count};
    return queue(terms, sendbuff, recvbuff, root, comm, stream);
}

// ---------------------------------------------------------------------------------------------
// Communicators

// Tells every rank of `comm` about this one, and waits on the host to hear from them all.
static void meet(const char* call, ncclComm_t comm, Member* all, int color, int key) {
    if (group_depth > 0) {
        fault("%s inside a group is not simulated", call);
    }
    const uint64_t number = comm->meetings++;
    const Member me = {sim.process, sim.device, comm->size, color, key};
    for (int peer = 0; peer < comm->size; peer++) {
        mail_send(mail_address(comm->id, 'm', comm->rank, peer, number), &me, sizeof me, NULL, 0);
    }
    for (int peer = 0; peer < comm->size; peer++) {
        const Address address = mail_address(comm->id, 'm', peer, comm->rank, number);
        for (const double start = now(); !mail_has_come(address);) {
            if (now() > start + sim.timeout) {
                fault("%s: rank %d has not joined in %.0f seconds", call, peer, sim.timeout);
            }
            sim_unlock();
            usleep(500);
            sim_lock();
        }
        Member* member = (Member*)mail_take(address);
        all[peer] = *member;
        free(member);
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

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
    ENTER(ncclSystemError);
    REQUIRE(rank >= 0 && rank < nranks && nranks <= MAX_GPUS, "rank %d of %d", rank, nranks);
    use_device();
    struct ncclComm made = {.rank = rank, .size = nranks};
    memcpy(&made.id, &commId, sizeof made.id);
    meet(__func__, &made, made.members, 0, 0);
    for (int i = 0; i < nranks * nranks; i++) {
        const int a = i / nranks;
        const int b = i % nranks;
        if (a < b && made.members[a].device == made.members[b].device) {
            fprintf(stderr, "gpusim: Duplicate GPU detected: ranks %d and %d\n", a, b);
            return ncclInvalidUsage;
        }
    }
    *comm = duplicate(&made, sizeof made);
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
    ENTER(ncclSystemError);
    REQUIRE(!config || config->blocking != 0, "non-blocking communicators are not simulated");
    REQUIRE(color >= 0 || color == NCCL_SPLIT_NOCOLOR, "the color is negative");
    Member all[MAX_GPUS] = {0};
    meet(__func__, live(__func__, comm), all, color, key);
    struct ncclComm made = {.id = mix(mix(comm->id, comm->meetings), color)};
    for (int a = 0; a < comm->size; a++) {
        if (all[a].color == color) {
            int place = 0;  // by key, and then by rank in the parent
            for (int b = 0; b < comm->size; b++) {
                place += all[b].color == color && all[b].key < all[a].key + (int64_t)(b < a);
            }
            made.members[place] = all[a];
            made.rank = a == comm->rank ? place : made.rank;
            made.size++;
        }
    }
    *newcomm = color == NCCL_SPLIT_NOCOLOR ? NULL : duplicate(&made, sizeof made);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ENTER(ncclSystemError);
    if (comm) {
        streams_finish_all();
        live(__func__, comm)->destroyed = true;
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
    return result == ncclSuccess        ? "no error"
           : result == ncclInvalidUsage ? "invalid usage"
           : result == ncclRemoteError  ? "remote process exited or there was a network error"
                                        : "unhandled system error";
}

const char* ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "";
}
