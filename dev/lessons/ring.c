// Ring Attention in one file: one causal head, forward, checked against naive attention.
//
//   mpicc -O2 dev/lessons/ring.c -o ring -lm
//   mpirun -np 4 ./ring contiguous      and then zigzag, and striped
//
// Each rank keeps its queries, and the blocks of keys and values go round the ranks. Things to try:
// end the loop in ring_attention a step early, or leave out `shrink`, and watch the check fail.
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 256, D = 32 };  // the tokens of one rank, and the head size
enum { QUERY, KEY, VALUE };

typedef struct {
    float k[N][D], v[N][D];
} Block;

// A softmax in progress. The result so far is out / sum, and both are scaled by exp(-max).
typedef struct {
    float max, sum, out[D];
} Partial;

static int rank, ranks;
static const char* layout;

// Where in the whole sequence a rank's i-th token is.
static int position(int owner, int i) {
    if (strcmp(layout, "contiguous") == 0) {
        return owner * N + i;
    }
    if (strcmp(layout, "striped") == 0) {
        return i * ranks + owner;
    }
    int chunk = i < N / 2 ? owner : 2 * ranks - 1 - owner;  // zigzag: one early, and one late
    return chunk * (N / 2) + i % (N / 2);
}

// Made-up data, which any rank can work out for any position.
static float element(int which, int at, int d) {
    return 2 * sinf((float)((at * D + d) * 3 + which) * (float)(d + 1) * 0.37F);
}

// Takes one more key into a query's softmax. When the maximum rises, what was summed must shrink.
static void attend(Partial* p, const float* q, const float* k, const float* v) {
    float score = 0;
    for (int d = 0; d < D; d++) {
        score += q[d] * k[d] / sqrtf(D);
    }
    float max = fmaxf(p->max, score);
    float shrink = expf(p->max - max);
    float weight = expf(score - max);
    p->max = max;
    p->sum = p->sum * shrink + weight;
    for (int d = 0; d < D; d++) {
        p->out[d] = p->out[d] * shrink + weight * v[d];
    }
}

// `blocks` starts with this rank's own. work[step] counts the pairs of query and key in that step.
static void ring_attention(Partial* partials, int* work, const float (*q)[D], Block* blocks) {
    const int right = (rank + 1) % ranks;
    const int left = (rank + ranks - 1) % ranks;
    for (int step = 0; step < ranks; step++) {
        const Block* here = &blocks[step % 2];
        const int owner = (rank - step + ranks) % ranks;

        // 1. Start passing this block on, and receiving the next one into the other buffer.
        MPI_Request transfers[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        if (step + 1 < ranks) {
            Block* next = &blocks[(step + 1) % 2];
            MPI_Irecv(next, 2 * N * D, MPI_FLOAT, left, 0, MPI_COMM_WORLD, &transfers[0]);
            MPI_Isend(here, 2 * N * D, MPI_FLOAT, right, 0, MPI_COMM_WORLD, &transfers[1]);
        }

        // 2. Meanwhile, compute. The causal mask goes by positions in the whole sequence.
        for (int i = 0; i < N; i++) {
            for (int j = 0; j < N && position(owner, j) <= position(rank, i); j++) {
                attend(&partials[i], q[i], here->k[j], here->v[j]);
                work[step]++;
            }
        }

        // 3. Wait. This is where a rank with little work loses its lead.
        MPI_Waitall(2, transfers, MPI_STATUSES_IGNORE);
    }
}

// The largest error of one query's output, against the formula as it is written, in double.
static double error_against_naive(const Partial* p, int at) {
    double sum = 0;
    double out[D] = {0};
    for (int key = 0; key <= at; key++) {
        double score = 0;
        for (int d = 0; d < D; d++) {
            score += (double)element(QUERY, at, d) * element(KEY, key, d) / sqrt(D);
        }
        sum += exp(score);
        for (int d = 0; d < D; d++) {
            out[d] += exp(score) * element(VALUE, key, d);
        }
    }
    double worst = 0;
    for (int d = 0; d < D; d++) {
        double error = fabs(p->out[d] / p->sum - out[d] / sum);
        worst = fmax(worst, isnan(error) ? INFINITY : error);
    }
    return worst;
}

int main(int argc, char** argv) {
    layout = argc > 1 ? argv[1] : "contiguous";
    if (strcmp(layout, "contiguous") != 0 && strcmp(layout, "zigzag") != 0 &&
        strcmp(layout, "striped") != 0) {
        fprintf(stderr, "usage: mpirun -np 4 ring [contiguous|zigzag|striped]\n");
        return 1;
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    static float q[N][D];
    static Block blocks[2];
    static Partial partials[N];
    for (int i = 0; i < N; i++) {
        partials[i].max = -INFINITY;
        for (int d = 0; d < D; d++) {
            q[i][d] = element(QUERY, position(rank, i), d);
            blocks[0].k[i][d] = element(KEY, position(rank, i), d);
            blocks[0].v[i][d] = element(VALUE, position(rank, i), d);
        }
    }
    int* work = calloc((size_t)ranks * ranks, sizeof(int));  // by rank and step
    ring_attention(partials, work + rank * ranks, q, blocks);

    double worst = 0;
    for (int i = 0; i < N; i++) {
        worst = fmax(worst, error_against_naive(&partials[i], position(rank, i)));
    }
    MPI_Allreduce(MPI_IN_PLACE, &worst, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, work, ranks * ranks, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%s: pairs of query and key. A row is a rank, and a column is a step", layout);
        for (int i = 0; i < ranks * ranks; i++) {
            printf("%s%8d", i % ranks ? "" : "\n", work[i]);
        }
        printf("\n%s: within %.1e of naive attention\n", worst < 1e-4 ? "PASS" : "FAIL", worst);
    }
    free(work);
    MPI_Finalize();
    return worst < 1e-4 ? 0 : 1;
}
