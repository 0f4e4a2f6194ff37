// comm.h under mpirun, with messages of many pieces, and the overlap of a shift with attention.
#include "llmc/comm.h"
#include "tensors.h"

enum { LONG = (9 << 18) + 8 };  // floats: 9 MiB and a bit

// Small whole numbers, so that sums of them are exact in bf16 too.
static double value(int rank, int64_t i) {
    return (double)(hash64(rank, i) % 16);
}

static Twin numbered(Element element, int64_t count, int rank) {
    Twin t = twin(element, count, 0);
    for (int64_t i = 0; i < count; i++) {
        t.want[i] = value(rank, i);
    }
    upload(&t);
    return t;
}

static void check_shift(Group* g) {
    Twin send = numbered(F32, LONG, g->rank);
    Twin recv = numbered(F32, LONG, (g->rank + g->size - 1) % g->size);
    device_fill(recv.device, GUARD, 4 * LONG);
    g->bytes_sent = 0;
    comm_shift(g, recv.device, send.device, 4 * LONG);
    comm_wait();
    expect_close("shift", recv, 0);
    EXPECT(g->bytes_sent == 4 * LONG, "counted %" PRId64 " bytes", g->bytes_sent);
    release_twins();
}

static void check_sums(Group* g, Element element, DType type) {
    const int64_t count = LONG / 2;
    Twin reduced = numbered(element, g->size * count, g->rank);
    Twin halves = numbered(element, g->size * count, g->rank);
    for (int64_t i = 0; i < reduced.count; i++) {
        for (int rank = 0; rank < g->size; rank++) {
            halves.want[i] = reduced.want[i] += rank == g->rank ? 0 : value(rank, i);
        }
    }
    comm_all_reduce(g, reduced.device, reduced.count, type);
    comm_reduce_scatter(g, halves.device, count, type);
    comm_wait();
    comm_all_gather(g, halves.device, count, type);
    comm_wait();
    expect_close("all-reduce", reduced, 0);
    expect_close("reduce-scatter and all-gather", halves, 0);
    release_twins();
}

// Every rank sends (r + 1) x unit floats to rank r.
static void check_all_to_all(Group* g) {
    const int64_t unit = LONG / 4;
    int64_t send_bytes[16];
    int64_t recv_bytes[16];
    for (int rank = 0; rank < g->size; rank++) {
        send_bytes[rank] = 4 * unit * (rank + 1);
        recv_bytes[rank] = 4 * unit * (g->rank + 1);
    }
    const int64_t piece = unit * (g->rank + 1);
    Twin send = numbered(F32, unit * g->size * (g->size + 1) / 2, g->rank);
    Twin recv = twin(F32, piece * g->size, NAN);
    for (int64_t i = 0; i < recv.count; i++) {
        recv.want[i] = value((int)(i / piece), piece * g->rank / 2 + i % piece);
    }
    comm_all_to_all(g, recv.device, recv_bytes, send.device, send_bytes);
    comm_wait();
    expect_close("all-to-all", recv, 0);
    release_twins();
}

// With no call but to attention, a shift must arrive by itself, however long that takes. This
// peeks at a buffer in flight, which only the CPU back end allows.
static void check_overlap(Group* g) {
    const AttentionShape shape = {1024, 1, 1, 8, 1, 0};
    Twin send = numbered(F32, LONG, 0);
    Twin recv = twin(F32, LONG, NAN);
    Twin qkv = twin(X, 2 * 1024 * 8, 1);
    Twin out = twin(F32, 1024 * 8, 0);
    Twin lse = twin(F32, 1024, 0);
    Twin first = twin(I32, 1024, 0);
    Twin end = twin(I32, 1024, 0);
    for (int i = 0; i < 1024; i++) {
        end.want[i] = 1024;
    }
    upload(&end);
    job_barrier();

    comm_shift(g, recv.device, send.device, 4 * LONG);
    bool arrived = false;
    for (double start = now_seconds(); !arrived && now_seconds() < start + 30;) {
        attention_forward(out.device, lse.device, qkv.device, qkv.device,
                          (KeyRanges){first.device, end.device}, &shape);
        arrived = memcmp(recv.device, send.device, 4 * LONG) == 0;
    }
    EXPECT(arrived, "the shift made no progress during attention");
    comm_wait();
    release_twins();
}

int main(void) {
    job_start();
    backend_start(&(BackendOptions){0});
    Group world = {.rank = job_rank(), .size = job_size(), .stride = 1};
    assert(world.size >= 2 && world.size <= 16);
    comm_connect(&world);
    check_shift(&world);
    check_sums(&world, F32, DTYPE_F32);
    check_sums(&world, X, DTYPE_X);
    check_all_to_all(&world);
    if (!ON_GPU) {
        check_overlap(&world);
    }
    comm_disconnect_all();
    backend_finish();
    return expect_status();
}
