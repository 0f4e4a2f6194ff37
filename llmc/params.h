// The model's parameters as one table of tensors.
//
//   whole tensors  --TP-->  this rank's shards, in a bucket  --DP x CP-->  this rank's partition
//
// Files and initialisation work on whole tensors, so they do not depend on the parallel layout. A
// rank computes with its shards. Those of one layer lie back to back in a bucket, so one collective
// sums all their gradients. The replicas of a bucket divide it into equal partitions: each rank
// loads and saves its partition. With ZeRO-1 it keeps the optimizer state of that part only. With
// ZeRO-3 the same holds for a block's weights and gradients, and offload.h fetches the rest.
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

enum { ZERO_0, ZERO_1, ZERO_3 };
enum { NOT_A_BLOCK = -1 };

// Tensors that are added one after the other are adjacent in their section. So the weights of Q, K
// and V are also one matrix, and their biases are one vector.
typedef struct Bucket Bucket;
struct Bucket {
    Bucket* next;
    int64_t block;  // the transformer block whose tensors it has, or NOT_A_BLOCK
    int64_t counts[SECTIONS];
    int64_t size;     // its elements, padded so that the partitions are equal
    Range partition;  // this rank's elements of it

    // The layers compute on these, which have all its elements. If the bucket is fetched, it shares
    // them with every second block.
    floatX* weight;
    float* grad;
    bool is_fetched;

    // The optimizer works on these, which have the `kept` elements: the partition with ZeRO, or
    // all. Unless the bucket is fetched, the weights and gradients are part of the two above.
    Range kept;
    floatX* kept_weight;
    float* fields[FIELDS];
    bool has_kept_grad;  // it is fetched, and a micro-batch of this step has put its gradients away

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
    bool sp;
    int zero;       // ZERO_0, ZERO_1 or ZERO_3
    bool on_host;   // what the buckets keep is in pinned memory
    bool training;  // otherwise a tensor has only its weight
    Tensor *first, *last;
    Bucket *first_bucket, *last_bucket;

    // What is on the host passes through these device buffers in the update, a chunk at a time.
    struct {
        int64_t count;
        floatX* weight;
        float* fields[FIELDS];
    } chunk;
} Params;

static inline int64_t tensor_elements(const Tensor* t) {
    return t->whole_rows * t->whole_cols;
}

// The elements of the sections [first, end).
Range bucket_sections(const Bucket* b, Section first, Section end);

// The address of element i of the bucket, in one of its fields.
static inline float* field_at(const Bucket* b, Field field, int64_t i) {
    return b->fields[field] + (i - b->kept.first);
}

// The sections that this rank counts. One that TP does not shard is counted by the first TP rank.
static inline Section counted_sections(const Params* params) {
    return params->mesh->tp.rank == 0 ? SECTIONS : REPLICATED_VECTORS;
}

// ---------------------------------------------------------------------------------------------
// The table

// Adds a matrix (rows, cols) to the last bucket, or a vector if cols is 0. The table takes
// ownership of the name.
Bucket* params_add_bucket(Params* params, int64_t block);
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
