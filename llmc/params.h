// The model's parameters as one table of tensors, and the optimizer that updates them.
//
//   whole tensors  --TP-->  this rank's shards, in a bucket  --DP x CP-->  this rank's partition
//
// Files and initialisation work on whole tensors, so they do not depend on the parallel layout. A
// rank computes with its shards. Those of one layer lie back to back in a bucket, so one collective
// sums all their gradients. The replicas of a bucket divide it into equal partitions: each rank
// loads and saves its partition, and with ZeRO-1 it keeps the optimizer state of that part only.
#pragma once

#include "comm.h"

// How TP shards a tensor of shape (outputs, inputs). The names are Megatron's, which writes the
// matrix transposed.
typedef enum {
    REPLICATED,         // each rank has all of it, and computes all of its gradient
    SEQUENCE_PARALLEL,  // each has all of it, but with SP computes the gradient of its own tokens
    SHARED_BY_HEADS,    // each has all of it, but computes the gradient of its own heads
    COLUMN_PARALLEL,    // each has some of the outputs
    VOCAB_PARALLEL,     // the same, for a table with a row for each id
    ROW_PARALLEL,       // each has some of the inputs, and so computes partial sums
} Sharding;

// Elements are initialised to mean + std N(0, 1).
typedef struct {
    float mean, std;
} Init;

// The sections of a bucket, in order. Only matrices get weight decay. The gradients in the last
// section are partial sums, which TP has to add up.
typedef enum { MATRICES, SHARDED_VECTORS, REPLICATED_VECTORS, SUMMED_VECTORS, SECTIONS } Section;

typedef enum { FIELD_MASTER, FIELD_M, FIELD_V, FIELD_GRAD, FIELDS } Field;

// Tensors that are added one after the other are adjacent in their section. So the weights of Q, K
// and V are also one matrix, and their biases are one vector.
typedef struct Bucket Bucket;
struct Bucket {
    Bucket* next;
    int64_t counts[SECTIONS];
    int64_t size;     // its elements, padded so that the partitions are equal
    Range partition;  // this rank's elements of it
    Range optimized;  // the elements that master, m and v cover: the partition with ZeRO-1, or all

    floatX* weight;
    float* fields[FIELDS];
    Transfer tp_sum, replica_sum, weight_gather;  // in flight
};

typedef struct Tensor Tensor;
struct Tensor {
    Tensor* next;
    char* name;
    bool is_matrix;  // a vector has one column
    int64_t whole_rows, whole_cols;
    Sharding sharding;
    Init init;

    // This rank's shard. Its sharded dimension is padded to the same size on every rank, with zeros
    // that stay zero. `owned` is the rows or columns of the whole tensor that it has.
    int64_t rows, cols;
    Range owned;
    Bucket* bucket;
    Section section;
    int64_t offset;  // in its section

    floatX* weight;
    float* grad;
};

typedef struct {
    Mesh* mesh;
    bool sp, zero;
    bool training;  // otherwise a tensor has only its weight
    Tensor *first, *last;
    Bucket *first_bucket, *last_bucket;
} Params;

static inline int64_t tensor_elements(const Tensor* t) {
    return t->whole_rows * t->whole_cols;
}

// ---------------------------------------------------------------------------------------------
// The table

// Adds a matrix (rows, cols) to the last bucket, or a vector if cols is 0. The table takes
// ownership of the name.
Bucket* params_add_bucket(Params* params);
Tensor* params_add(Params* params, char* name, int64_t rows, int64_t cols, Sharding sharding,
                   Init init);
void params_allocate(Params* params, Arena* arena);
void params_free(Params* params);

int64_t params_count(const Params* params);  // the elements of the whole model

// To load tensors, all ranks clear them, upload their own partition of each whole tensor, and then
// send it to their replicas. FIELD_MASTER also sets the weight.
void params_clear(Params* params);
void params_scatter(const Tensor* t, Field field, const float* whole);
void params_replicate(Params* params);

void params_initialize(Params* params, uint64_t seed);  // does the same with random weights

// All ranks call these together, and only rank 0 gets the result. The caller frees the tensor.
float* params_gather(const Params* params, const Tensor* t, Field field);
uint64_t params_checksum(const Params* params);  // the CRC-32 of the weights

// ---------------------------------------------------------------------------------------------
// The optimizer, in the order of a step

enum { SCHEDULE_COSINE, SCHEDULE_LINEAR, SCHEDULE_CONSTANT, SCHEDULE_WSD };

typedef struct {
    int64_t steps, warmup, schedule;
    double lr, final_lr_frac, weight_decay, beta1, beta2, clip;
} OptimizerConfig;

void optimizer_zero_grads(Params* params);

// Starts to sum a bucket's gradients over the ranks.
void optimizer_reduce_grads(Params* params, Bucket* bucket);

// Waits for those sums, and adds this rank's part of the squared gradient norm to a device total.
void optimizer_add_grad_squares(Params* params, double* grad_squares);

// Steps count from 0. `grad_squares` has been summed over all ranks.
double optimizer_learning_rate(const OptimizerConfig* config, int64_t step);
void optimizer_step(Params* params, const OptimizerConfig* config, int64_t step,
                    const double* grad_squares);
