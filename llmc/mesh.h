// The ranks as a mesh, and tensor parallelism's two collectives on it.
//
// From the innermost axis, whose ranks are neighbours and talk the most: TP, Ulysses, ring, DP.
// With --tp 2 --cp 2 on 8 ranks:
//
//   rank    0  1  2  3  4  5  6  7
//   tp      0  1  0  1  0  1  0  1     a part of each matrix
//   ring    0  0  1  1  0  0  1  1     a part of each row of tokens
//   dp      0  0  0  0  1  1  1  1     some of the rows
#pragma once

#include "comm.h"
#include "options.h"

typedef struct {
    Group tp, ulysses, ring, dp;
    Group replicas;  // Ulysses x ring x DP: the same weights, other tokens, so gradients add up
    Group world;
    bool sp;  // sequence parallelism: TP ranks also split the tokens of norms and residuals
} Mesh;

Mesh mesh_make(const Options* o, int rank, int ranks);
void mesh_connect(Mesh* mesh);

// Megatron's TP splits a pair of matrices so that each rank ends with a partial sum. Without SP
// these are all-reduced. With SP the all-reduce comes in its two halves, with the norm between:
//
//   partial sums --reduce-scatter--> my tokens: residual, norm --all-gather--> all tokens
//
// `count` is the elements of all tokens. Backward, each is the other's gradient.

// Sums in place, and returns this rank's tokens of the sum.
floatX* tp_reduce(Mesh* mesh, floatX* partial, int64_t count);

// Returns all tokens: with SP in `room`, and otherwise `mine` itself.
const floatX* tp_gather(Mesh* mesh, floatX* room, const floatX* mine, int64_t count);
