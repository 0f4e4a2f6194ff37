// The back end: a device's memory, and the operations of a GPT with one formula each. llmc/cpu/ and
// llmc/cuda/ both implement it.
//
// - Pointers are device pointers unless they are named `host`. The caller may offset them, but
//   never reads through them.
// - Calls are queued and run in order. The host waits only in device_download, device_wait and
//   device_free, and in device_upload if it is far ahead of the device.
// - Matrices are dense and row-major, with a row for each of `n` tokens. Row widths and the sizes
//   of whole tensors are multiples of 8, and tensors are 16-byte aligned.
// - Outputs are the first arguments, and "+=" means that an operation adds to its output.
// - Arithmetic is fp32 or better, and every result has the same bits on every run.
#pragma once

#include "arena.h"

// ---------------------------------------------------------------------------------------------
// Starting and stopping

typedef enum { KERNELS_AUTO, KERNELS_HOPPER, KERNELS_AMPERE, KERNELS_PLAIN } AttentionKernels;

// Zeros are the defaults. Only a GPU has a choice of kernels.
typedef struct {
    AttentionKernels kernels;
    int head_size;   // if given, the kernels are first checked against the plain ones at this size
    bool atomic_dq;  // allows adding to dq in any order, which is faster but not repeatable
    // Called regularly, on any thread, with the attention FLOPs finished since the last call.
    void (*on_progress)(double flops);
} AttentionOptions;

// All ranks call these together, in this order, after job_start. Each start function returns a
// description for the start-up report.
const char* device_start(void);
const char* matmul_start(void);
const char* attention_start(const AttentionOptions* options);
void attention_finish(void);
void matmul_finish(void);
void device_finish(void);

// ---------------------------------------------------------------------------------------------
// The device and its memory

#define GPU_WORKSPACE_BYTES (32 << 20)  // the kernels' workspace; cuBLASLt wants this on Hopper

typedef struct {
    bool is_gpu;       // known before device_start
    const char* name;  // a GPU's name as CUDA reports it, or "CPU"
    int major, sms;    // a GPU's compute capability, and its multiprocessors
    int ranks;         // that share this GPU
    int64_t memory;    // all the bytes of this GPU or machine, also those in use
} DeviceInfo;

DeviceInfo device_info(void);

// Names the work that follows, for a profiler. NULL only ends the previous name.
void device_name_phase(const char* name);

// Each stream runs its own work in order: the operations, the collectives, and device_start_copy.
typedef enum { STREAM_COMPUTE, STREAM_TRANSFERS, STREAM_COPIES, STREAMS } Stream;

// Sets *host to the now_seconds() at which the stream finishes the work queued so far. The value
// is ready after the next device_wait.
void device_timestamp(double* host, Stream stream);

int64_t device_bytes_available(void);  // to this rank
void* device_alloc(int64_t bytes);     // 256-byte aligned, and not cleared
void device_free(void* memory);

// Pinned memory is host memory that the device can copy to and from while it computes. The
// functions of this section accept it as device memory, but the operations do not.
void* device_alloc_pinned(int64_t bytes);
void device_free_pinned(void* memory);

void device_upload(void* dst, const void* host, int64_t bytes);    // `host` can be reused at once
void device_download(void* host, const void* src, int64_t bytes);  // includes a device_wait
void device_wait(void);
void device_fill(void* dst, int byte, int64_t bytes);
void device_copy(void* dst, const void* src, int64_t bytes);

// This copy starts after the operations queued so far, and overlaps the later ones. Returns an id
// for a stream to wait for, or 0 if the copy has finished.
int64_t device_start_copy(void* dst, const void* src, int64_t bytes);
void device_wait_for_copy(Stream stream, int64_t id);

// Some columns of a matrix of floatX or float. Its rows are `pitch` elements apart.
typedef struct {
    const void* data;
    int64_t pitch;
    DType type;
} Rows;

static inline Rows x_rows(const floatX* data, int64_t pitch) {
    const Rows rows = {data, pitch, DTYPE_X};
    return rows;
}

static inline Rows float_rows(const float* data, int64_t pitch) {
    const Rows rows = {data, pitch, DTYPE_F32};
    return rows;
}

// The part of a matrix that begins at this row and column.
static inline Rows rows_at(Rows matrix, int64_t row, int64_t column) {
    const int64_t bytes = (row * matrix.pitch + column) * dtype_bytes(matrix.type);
    matrix.data = (const char*)matrix.data + bytes;
    return matrix;
}

// dst = src or dst += src, for n rows of `width`. A copy keeps the type or rounds to floatX, and a
// sum is always in floats. Rows of floats on both sides may have any width.
void copy_rows(Rows dst, Rows src, int64_t n, int64_t width);
void add_rows(Rows dst, Rows src, int64_t n, int64_t width);

// ---------------------------------------------------------------------------------------------
// Attention

#define MAX_HEAD_SIZE 128

// Query head h reads KV head (first_head + h) / group.
typedef struct {
    int64_t queries;  // at least 1
    int heads, kv_heads, head_size;
    int group;       // query heads per KV head in the whole model
    int first_head;  // the index of query head 0 within its group
} AttentionShape;

// A token's row of qkv has its heads of Q, then those of K, and then those of V.
static inline int64_t q_width(const AttentionShape* shape) {
    return (int64_t)shape->heads * shape->head_size;
}

static inline int64_t kv_width(const AttentionShape* shape) {
    return 2 * (int64_t)shape->kv_heads * shape->head_size;
}

static inline int64_t qkv_width(const AttentionShape* shape) {
    return q_width(shape) + kv_width(shape);
}

// The mask: query i sees keys [first[i], end[i]). Neither array ever decreases.
typedef struct {
    const int32_t* first;
    const int32_t* end;

    // These are for reports, and for dividing the work evenly. They may all be zero.
    int64_t pairs, tiles;  // the visible query-key pairs, and their 128 x 128 tiles
    Range queries, keys;   // the queries outside see no key, and the keys outside are in no range
} KeyRanges;

// The queries may attend to several blocks of keys, with one call for each. Between the calls their
// results are kept in fp32, as "partial" results. The last call rounds them to floatX.
typedef struct {
    const floatX* kv;     // a row of K and V for each key
    int64_t pitch, keys;  // there is at least one key
    KeyRanges ranges;
    bool is_first, is_last;
} KeyBlock;

// out is (queries, heads, head_size), and lse and delta are (queries, heads). With the block's
// scores S = Q K^T / sqrt(head_size) in the ranges:
//   block_lse = log(sum(exp(S))),  block_out = exp(S - block_lse) V
// This is merged with the results of the earlier blocks:
//   lse' = log(exp(lse) + exp(block_lse))
//   out' = exp(lse - lse') out + exp(block_lse - lse') block_out
// A query that sees no key gets out = 0 and lse = -inf. A single block needs no partial_out.
void attention_forward(floatX* out, float* partial_out, float* lse, const floatX* qkv,
                       const KeyBlock* block, const AttentionShape* shape);

// delta = sum(dout * out) along the head, for `count` = queries x heads rows.
void attention_delta(float* delta, const floatX* dout, const floatX* out, int64_t count,
                     int head_size);

// lse and delta are those of attention over ALL blocks. With P = exp(S - lse):
//   dS = P * (dout V^T - delta) / sqrt(head_size),  dQ += dS K,  dK = dS^T Q,  dV = P^T dout
// The last block writes dQ to dqkv. dK and dV go to dkv (keys, kv_width), but those of a single
// block go to dqkv too. The kernels may then still use partial_dq and dkv for their own sums.
void attention_backward(floatX* dqkv, float* partial_dq, float* dkv, const floatX* dout,
                        const float* delta, const float* lse, const floatX* qkv,
                        const KeyBlock* block, const AttentionShape* shape);

// Decoding has a single query. Its partial result for one head and some of the keys is a row of
// floats: the output, the log-sum-exp, and padding. Without keys they are 0 and -inf.
static inline int64_t partial_width(int head_size) {
    return head_size + 8;
}

// Cuts the keys into at most DECODE_SPLITS splits, and returns their number. partials is (splits,
// heads, partial_width). q is (heads, head_size), and kv is (keys, kv_width).
enum { DECODE_SPLITS = 64 };
int attention_decode(float* partials, const floatX* q, const floatX* kv, int64_t keys,
                     const AttentionShape* shape);

// merged (heads, partial_width) = `count` such results, which are `pitch` floats apart, merged as
// attention_forward merges its blocks.
void attention_merge(float* merged, const float* partials, int count, int64_t pitch, int heads,
                     int head_size);

// The FLOPs for one query, key and head: two matmuls forward, and five backward.
static inline double attention_flops(int64_t head_size, bool backward) {
    return (backward ? 10.0 : 4.0) * (double)head_size;
}

// angles (n, head_size) = `scale` times the cosines and then the sines of positions[t]
// frequencies[i], for i < head_size / 2. It computes in double: in fp32 the angle is off by 0.06 at
// position 1M.
void rope_angles(float* angles, const int32_t* positions, const double* frequencies, double scale,
                 int64_t n, int head_size);

// Rotates the pair (x[i], x[i + head_size / 2]) of each head of Q and K by the token's i-th angle,
// in place. The backward pass rotates by the negative angle.
void rope(floatX* qkv, const float* angles, const AttentionShape* shape, bool backward);

// ---------------------------------------------------------------------------------------------
// Layers. A NULL bias is left out, and so is its gradient.

// out (n, rows) = x (n, cols) weight^T + bias, where weight is (rows, cols).
void matmul_forward(floatX* out, const floatX* x, const floatX* weight, const floatX* bias,
                    int64_t n, int64_t rows, int64_t cols);

// dx = dout weight,  dweight += dout^T x,  dbias += sum(dout) over tokens.
void matmul_backward(floatX* dx, float* dweight, float* dbias, const floatX* dout, const floatX* x,
                     const floatX* weight, int64_t n, int64_t rows, int64_t cols);

typedef struct {
    int64_t tokens, channels;
    bool center;  // LayerNorm subtracts the mean, and RMSNorm takes the mean as 0
    float eps;
} NormShape;

// sum = residual + branch, where a NULL residual is 0. `sum` may be the same memory as `branch`.
// stats (n, 2) = the mean and 1 / std of the sum,  out = (sum - mean) / std * gain + bias.
void residual_norm_forward(floatX* out, floatX* sum, float* stats, const floatX* residual,
                           const floatX* branch, const floatX* gain, const floatX* bias,
                           const NormShape* shape);

// dsum +=, dgain += and dbias += the gradients that flow back from `out`.
void residual_norm_backward(floatX* dsum, float* dgain, float* dbias, const floatX* dout,
                            const floatX* sum, const float* stats, const floatX* gain,
                            const NormShape* shape);

// out = gelu(up), in its tanh form. The backward pass turns dout into dup, in place.
void gelu_forward(floatX* out, const floatX* up, int64_t count);
void gelu_backward(floatX* dout, const floatX* up, int64_t count);

// A row of gate_up is `width` gates and then `width` ups, and out = gate sigmoid(gate) up.
// The backward pass turns gate_up into its gradient, in place.
void swiglu_forward(floatX* out, const floatX* gate_up, int64_t n, int64_t width);
void swiglu_backward(floatX* gate_up, const floatX* dout, int64_t n, int64_t width);

// TP shards the vocabulary, and `owned` is the range of ids in this rank's shard.
// out[i] = table[ids[i] - owned.first] (+= if add), or 0 for an id that is not owned.
void embedding_forward(floatX* out, bool add, const floatX* table, const int32_t* ids, Range owned,
                       int64_t n, int64_t channels);

// dtable[ids[i] - owned.first] += dout[i], for the owned ids.
void embedding_backward(float* dtable, const floatX* dout, const int32_t* ids, Range owned,
                        int64_t n, int64_t channels);

// What the loss and the accuracy need of one token's logits, in one shard of the vocabulary.
typedef struct {
    float lse, max;       // of the shard's logits
    float target_logit;   // or 0 if the shard does not own the target
    float target_is_max;  // 1 if it is the shard's largest, and no lower id has an equal one
} LogitStats;

// logits is (n, width), and its first owned.count columns are the owned ids. stats is (n).
void logit_stats(LogitStats* stats, const floatX* logits, const int32_t* targets, Range owned,
                 int64_t n, int64_t width);

// These two take the logit_stats of every shard of the vocabulary, as (shards, n).
// Forward: losses = log-sum-exp - the target's logit, and correct = 1 if the target is the
// likeliest id. Backward, in place: logits = scale (softmax(logits) - one_hot(target)). Both give 0
// for a token whose target is negative.
void cross_entropy_forward(float* losses, float* correct, const LogitStats* stats, int shards,
                           const int32_t* targets, int64_t n);
void cross_entropy_backward(floatX* logits, const LogitStats* stats, int shards,
                            const int32_t* targets, Range owned, float scale, int64_t n,
                            int64_t width);

// ---------------------------------------------------------------------------------------------
// The optimizer

void add_sum(double* total, const float* x, int64_t count);      // total += sum(x)
void add_squares(double* total, const float* x, int64_t count);  // total += sum(x^2)

typedef struct {
    float lr, beta1, beta2, eps, weight_decay;
    float correction1, correction2;  // 1 - beta^step
    float clip;                      // the largest gradient norm, or 0 for no clipping
} AdamW;

// g = grad min(1, clip / sqrt(*grad_squares)),  m += (1 - beta1) (g - m),  v likewise with g^2,
// master -= lr (m / correction1 / (sqrt(v / correction2) + eps) + weight_decay master),
// and weight = master. In fp32 these two may be the same memory.
void adamw(floatX* weight, float* master, float* m, float* v, const float* grad,
           const double* grad_squares, int64_t count, const AdamW* settings);
