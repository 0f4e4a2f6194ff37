#include "mesh.h"

#include "backend.h"

static Group axis(int rank, int64_t stride, int64_t size) {
    return (Group){.rank = (int)(rank / stride % size), .size = (int)size, .stride = (int)stride};
}

Mesh mesh_make(const Options* o, int rank, int ranks) {
    return (Mesh){
        .tp = axis(rank, 1, o->tp),
        .ulysses = axis(rank, o->tp, o->ulysses),
        .ring = axis(rank, o->tp * o->ulysses, o->cp / o->ulysses),
        .dp = axis(rank, o->tp * o->cp, ranks / (o->tp * o->cp)),
        .replicas = axis(rank, o->tp, ranks / o->tp),
        .world = axis(rank, 1, ranks),
        .sp = o->sp,
    };
}

// DP only chooses rows: its gradients travel with CP's, among the replicas.
void mesh_connect(Mesh* mesh) {
    comm_connect(&mesh->tp);
    comm_connect(&mesh->ulysses);
    comm_connect(&mesh->ring);
    comm_connect(&mesh->replicas);
    comm_connect(&mesh->world);
}

floatX* tp_reduce(Mesh* mesh, floatX* partial, int64_t count) {
    if (mesh->tp.size == 1) {
        return partial;
    }
    int64_t piece = count / mesh->tp.size;
    if (mesh->sp) {
        comm_reduce_scatter(&mesh->tp, partial, piece, DTYPE_X);
    } else {
        comm_all_reduce(&mesh->tp, partial, count, DTYPE_X);
    }
    comm_wait();
    return mesh->sp ? partial + mesh->tp.rank * piece : partial;
}

const floatX* tp_gather(Mesh* mesh, floatX* room, const floatX* mine, int64_t count) {
    if (!mesh->sp) {
        return mine;
    }
    int64_t piece = count / mesh->tp.size;
    device_copy(room + mesh->tp.rank * piece, mine, piece * (int64_t)sizeof(floatX));
    comm_all_gather(&mesh->tp, room, piece, DTYPE_X);
    comm_wait();
    return room;
}
