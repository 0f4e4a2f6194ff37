// Checks the collectives of comm.h with messages that are sent in several chunks, and checks that a
// ring shift overlaps attention. Run it under mpirun, on 2 to 16 ranks.
#include "tensors.h"

enum { LONG = (9 << 18) + 8 };  // floats: a little more than 9 MiB

// Element i of a rank's data. It is a small integer, so that sums are exact in bf16 too.
static double value(int rank, int64_t i) {
    return (double)(hash64(rank, i) % 16);
}

static Tensor rank_tensor(ElementType type, int64_t count, int rank) {
    Tensor t = random_tensor(type, count, 0);
    for (int64_t i = 0; i < count; i++) {
        t.ref[i] = value(rank, i);
    }
    upload(&t);
    return t;
}

static void check_shift(Group* g) {
    Tensor send = rank_tensor(F32, LONG, g->rank);
    Tensor recv = rank_tensor(F32, LONG, (g->rank + g->size - 1) % g->size);
    device_fill(recv.device, GUARD, 4 * LONG);
    g->bytes_sent = 0;
    comm_wait(comm_shift(g, 1, recv.device, send.device, 4 * LONG));
    expect_close("shift", recv, 0);
    EXPECT(g->bytes_sent == 4 * LONG, "counted %ld bytes", g->bytes_sent);
    free_tensors();
}

static void check_reductions(Group* g, ElementType type, DType dtype) {
    const int64_t count = LONG / 2;
    Tensor reduced = rank_tensor(type, g->size * count, g->rank);
    Tensor in_two_steps = rank_tensor(type, g->size * count, g->rank);
    for (int64_t i = 0; i < reduced.count; i++) {
        for (int rank = 0; rank < g->size; rank++) {
            in_two_steps.ref[i] = reduced.ref[i] += rank == g->rank ? 0 : value(rank, i);
        }
    }
    const Transfer all_reduce = comm_all_reduce(g, reduced.device, reduced.count, dtype);
    comm_wait(comm_reduce_scatter(g, in_two_steps.device, count, dtype));
    comm_wait(all_reduce);
    comm_wait(comm_all_gather(g, in_two_steps.device, count, dtype));
    expect_close("all-reduce", reduced, 0);
    expect_close("reduce-scatter and all-gather", in_two_steps, 0);
    free_tensors();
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
    const int64_t chunk = unit * (g->rank + 1);
    Tensor send = rank_tensor(F32, unit * g->size * (g->size + 1) / 2, g->rank);
    Tensor recv = random_tensor(F32, chunk * g->size, NAN);
    for (int64_t i = 0; i < recv.count; i++) {
        recv.ref[i] = value((int)(i / chunk), chunk * g->rank / 2 + i % chunk);
    }
    comm_wait(comm_all_to_all(g, recv.device, recv_bytes, send.device, send_bytes));
    expect_close("all-to-all", recv, 0);
    free_tensors();
}

// A shift and an all-gather are in flight together. Each result is read right after the wait for
// its own handle, and the waits come in either order.
static void check_handles(Group* g, int awaited_first) {
    const int64_t count = LONG / 2;
    Tensor send = rank_tensor(F32, LONG, g->rank);
    Tensor recv = rank_tensor(F32, LONG, (g->rank + g->size - 1) % g->size);
    Tensor gathered = rank_tensor(F32, g->size * count, g->rank);
    device_fill(recv.device, GUARD, 4 * LONG);
    for (int64_t i = 0; i < gathered.count; i++) {
        gathered.ref[i] = value((int)(i / count), i);
    }
    Transfer transfers[2];
    transfers[0] = comm_shift(g, 1, recv.device, send.device, 4 * LONG);
    transfers[1] = comm_all_gather(g, gathered.device, count, DTYPE_F32);
    for (int i = 0; i < 2; i++) {
        const int which = (awaited_first + i) % 2;
        comm_wait(transfers[which]);
        expect_close(which ? "all-gather after a shift" : "shift before an all-gather",
                     which ? gathered : recv, 0);
    }
    free_tensors();
}

// A shift must finish while the rank calls only attention, and never comm_wait. The test reads a
// buffer that is in flight, which is possible only on the CPU.
static void check_overlap(Group* g) {
    const AttentionShape shape = {1024, 1, 1, 8, 1, 0};
    Tensor send = rank_tensor(F32, LONG, 0);
    Tensor recv = random_tensor(F32, LONG, NAN);
    Tensor qkv = random_tensor(X, 3 * 1024 * 8, 1);
    Tensor out = random_tensor(X, 1024 * 8, 0);
    Tensor lse = random_tensor(F32, 1024, 0);
    Tensor first = random_tensor(I32, 1024, 0);
    Tensor end = random_tensor(I32, 1024, 0);
    for (int i = 0; i < 1024; i++) {
        end.ref[i] = 1024;
    }
    upload(&end);
    const KeyBlock block = {qkv.device, 24, 1024, {first.device, end.device}, true, true};
    job_barrier();

    const Transfer shift = comm_shift(g, 1, recv.device, send.device, 4 * LONG);
    bool arrived = false;
    for (double start = now_seconds(); !arrived && now_seconds() < start + 30;) {
        attention_forward(out.device, NULL, lse.device, qkv.device, &block, &shape);
        arrived = memcmp(recv.device, send.device, 4 * LONG) == 0;
    }
    EXPECT(arrived, "the shift made no progress during attention");
    comm_wait(shift);
    free_tensors();
}

int main(void) {
    job_start();
    job_set_threads(0);
    say("%s", backend_start(&(AttentionOptions){0}));
    assert(job.size >= 2 && job.size <= 16);
    const MeshShape shape = {1, 1, job.size, USE_SHIFT | USE_ALL_TO_ALL | USE_COLLECTIVES};
    Mesh mesh = mesh_make(job.rank, job.size, shape);
    mesh_connect(&mesh);
    check_shift(&mesh.ring);
    check_reductions(&mesh.ring, F32, DTYPE_F32);
    check_reductions(&mesh.ring, X, DTYPE_X);
    check_all_to_all(&mesh.ring);
    check_handles(&mesh.ring, 0);
    check_handles(&mesh.ring, 1);
    if (!device_info().is_gpu) {
        check_overlap(&mesh.ring);
    }
    mesh_disconnect();
    backend_finish();
    return expect_status();
}
