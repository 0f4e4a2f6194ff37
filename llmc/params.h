// The model's parameters as one table of tensors, and where each one's pieces live.
//
//   whole tensor  --TP: rows or columns-->  local  --1 / replicas-->  piece
//
// Files and initialisation see whole tensors, so neither depends on the layout. A rank computes
// with its local part. It answers for one piece of that in sums over the job and in files, and
// under ZeRO-1 it keeps the optimizer's state for that piece alone.
#pragma once

#include "arena.h"
#include "backend.h"
#include "io/safetensors.h"
#include "mesh.h"

// How the TP ranks share a tensor of shape (outputs, inputs).
typedef enum {
    SPLIT_NONE,    // each has all of it, and computes all of its gradient
    SPLIT_TOKENS,  // each has all of it, but under SP computes the gradient of only its own tokens
    SPLIT_ROWS,    // by output: Megatron's "column parallel", as it writes the matrix transposed
    SPLIT_COLS,    // by input: "row parallel", which gives partial sums
} Split;

// Elements start as mean + std N(0, 1).
typedef struct {
    float mean, std;
} Init;

typedef struct {
    TensorShape shape;  // whole. Matrices take weight decay, and vectors do not
    Split split;
    Init init;

    // The local part. Its split dimension is padded with zeros, which stay zero, to a multiple of 8
    // that is the same on all ranks; `held` is the real rows or columns in it.
    int64_t rows, cols;
    IdRange held;
    int64_t size;                // elements, padded to whole pieces
    int64_t piece_first, piece;  // this rank's piece
    int64_t state_first, state;  // what master, m and v cover: the piece under ZeRO-1, or all

    floatX* weight;
    float *grad, *master, *m, *v;
} Tensor;

typedef struct {
    Mesh* mesh;
    bool zero;
    bool trains;  // else a tensor has only its weight
    Tensor* tensors;
    int count, capacity;
} Params;

typedef enum { FIELD_MASTER, FIELD_M, FIELD_V, FIELD_GRAD } Field;

Params params_make(Mesh* mesh, const Options* o, int capacity);
void params_free(Params* params);

// Adds a matrix (rows, cols), or with cols = 0 a vector, named `prefix` + `name`.
Tensor* params_add(Params* params, const char* prefix, const char* name, int64_t rows, int64_t cols,
                   Split split, Init init);
void params_place(Params* params, Arena* arena);

int64_t params_total(const Params* params);  // in the whole model
void params_initialize(Params* params, uint64_t seed);
uint64_t params_hash(const Params* params);  // of the whole weights, on rank 0

// Whether this rank's piece counts. Of the TP ranks' copies of an unsplit tensor, the first does.
bool params_counts(const Params* params, const Tensor* t);

// Takes this rank's part of a whole tensor. FIELD_MASTER also sets the weight and clears m and v,
// and uses up `whole`.
void params_scatter(const Tensor* t, Field field, float* whole);

// All ranks call it. Returns the whole tensor, which is complete on rank 0, for the caller to free.
float* params_gather(const Params* params, const Tensor* t, Field field);
