// The device: its memory, and the operations of a GPT, one formula each.
//
// Pointers here are device pointers unless they are named `host`: the caller offsets them but
// never reads through them. Calls are queued and run in order, and only device_download waits.
// Matrices are row-major and dense, with `n` tokens as rows. Row widths and the sizes of whole
// tensors are multiples of 8, and tensors are 16-byte aligned. Outputs come first; arithmetic is
// fp32 or better; and "+=" means that the operation adds to what is there. Every result is the same
// on every run.
#pragma once

#include "base.h"

// ---------------------------------------------------------------------------------------------
// The device and its memory

// Zeros are the defaults.
typedef struct {
    int threads;          // on the host
    int head_size;        // if given, a GPU first checks its attention kernels at this size
    bool atomic_dq;       // a GPU may add to dq in any order: faster, but never the same bits twice
    double comm_timeout;  // seconds to wait for a peer, as watchdog_start takes them
    // Called now and then, on any thread, with the attention FLOPs finished since the last call.
    void (*on_progress)(double flops);
} BackendOptions;

// All ranks call these together.
void backend_start(const BackendOptions* options);
void backend_finish(void);

bool backend_is_gpu(void);  // at any time
const char* backend_describe(void);
double backend_peak_flops(void);       // of this rank's share of its device, or 0 if not known
void backend_phase(const char* name);  // names what follows, for a profiler; NULL names nothing

// Sets *host to now_seconds() at the moment when the track gets past the work issued so far.
// The value is there after the next device_download.
typedef enum { TRACK_COMPUTE, TRACK_TRANSFERS, TRACKS } Track;
void device_stamp(double* host, Track track);

int64_t device_bytes_available(void);  // to this rank
int64_t device_bytes_peak(void);       // the most it has held, a GPU's workspace included
void* device_alloc(int64_t bytes);     // 256-byte aligned, not cleared
void device_free(void* memory);

void device_upload(void* dst, const void* host, int64_t bytes);  // `host` is free again on return
void device_download(void* host, const void* src, int64_t bytes);
void device_wait(void);  // as device_download does
void device_fill(void* dst, int byte, int64_t bytes);
void device_copy(void* dst, const void* src, int64_t bytes);

// dst = src, or dst += src, for `rows` rows of `width` that lie `pitch` apart.
void copy_rows(void* dst, int64_t dst_pitch, const void* src, int64_t src_pitch, int64_t width,
               int64_t rows);  // in bytes, multiples of 4
void add_rows(float* dst, int64_t dst_pitch, const float* src, int64_t src_pitch, int64_t width,
              int64_t rows);  // in floats

void cast_to_x(floatX* dst, const float* src, int64_t count);

// ---------------------------------------------------------------------------------------------
// Attention

#define MAX_HEAD_SIZE 128

// Query head h reads KV head (first_head + h) / group.
typedef struct {
    int64_t tokens;  // queries, and also keys
    int heads, kv_heads, head_size;
    int group;       // query heads per KV head in the whole model
    int first_head;  // the place of query head 0 within its group
} AttentionShape;

// The mask: query i sees keys [first[i], end[i]). Neither array ever decreases.
typedef struct {
    const int32_t* first;
    const int32_t* end;
    int64_t pairs, tiles;  // for reports: what they let through, and the 128 x 128 tiles that holds
} KeyRanges;

// q and out are (tokens, heads, head_size), lse and delta are (tokens, heads), and kv is K followed
// by V, each (tokens, kv_heads, head_size). With S = Q K^T / sqrt(head_size) inside the ranges:
//   lse = log(sum(exp(S))),  P = exp(S - lse),  out = P V
// A query with an empty range gets out = 0 and lse = -inf.
void attention_forward(float* out, float* lse, const floatX* q, const floatX* kv, KeyRanges ranges,
                       const AttentionShape* shape);

// Turns attention over two disjoint sets of keys into attention over both:
//   lse' = log(exp(lse) + exp(block_lse))
//   out' = exp(lse - lse') out + exp(block_lse - lse') block_out
void attention_merge(float* out, float* lse, const float* block_out, const float* block_lse,
                     const AttentionShape* shape);

// delta = sum(dout * out) along the head, for `count` = tokens x heads of them.
void attention_delta(float* delta, const floatX* dout, const floatX* out, int64_t count,
                     int head_size);

// One block of keys' share of the gradient. lse and delta are those of attention over ALL keys.
//   dS = P * (dout V^T - delta) / sqrt(head_size),  dq += dS K,  dK += dS^T Q,  dV += P^T dout
void attention_backward(float* dq, float* dkv, const floatX* dout, const float* delta,
                        const float* lse, const floatX* q, const floatX* kv, KeyRanges ranges,
                        const AttentionShape* shape);

// FLOPs for one query, key and head: two products forward, and five backward.
static inline double attention_flops(int head_size, bool backward) {
    return (backward ? 10.0 : 4.0) * head_size;
}

// Turns the pair (x[i], x[i + head_size / 2]) of each head by the token's i-th angle, in place.
// `angles` is (n, head_size): cosines, then sines. The backward pass turns by the negative angle.
void rope(floatX* x, const float* angles, int64_t n, int heads, int head_size, bool backward);

// ---------------------------------------------------------------------------------------------
// Layers. A NULL bias is left out, along with its gradient.

// out (n, rows) = x (n, cols) weight^T + bias, where weight is (rows, cols).
void matmul_forward(floatX* out, const floatX* x, const floatX* weight, const floatX* bias,
                    int64_t n, int64_t rows, int64_t cols);

// dx = dout weight (+= if add_to_dx),  dweight += dout^T x,  dbias += sum(dout) over tokens.
void matmul_backward(floatX* dx, bool add_to_dx, float* dweight, float* dbias, const floatX* dout,
                     const floatX* x, const floatX* weight, int64_t n, int64_t rows, int64_t cols);

typedef struct {
    int64_t tokens, channels;
    bool center;  // LayerNorm subtracts the mean, and RMSNorm takes it as 0
    float eps;
} NormShape;

// sum = residual + branch, where a NULL residual is 0;  stats (n, 2) = its mean and 1 / deviation;
// out = (sum - mean) / deviation * gain + bias. `sum` may be `branch`.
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

// out = gate sigmoid(gate) up. The backward pass turns dout into dup, in place.
void swiglu_forward(floatX* out, const floatX* gate, const floatX* up, int64_t count);
void swiglu_backward(floatX* dout, floatX* dgate, const floatX* gate, const floatX* up,
                     int64_t count);

// The ids [first, first + count) of a table that may be split among ranks.
typedef struct {
    int64_t first, count;
} IdRange;

// out[i] = table[ids[i] - first] (+= if add), where an id that is not held gives 0.
void embedding_forward(floatX* out, bool add, const floatX* table, const int32_t* ids, IdRange held,
                       int64_t n, int64_t channels);

// dtable[ids[i] - first] += dout[i], for the ids that are held.
void embedding_backward(float* dtable, const floatX* dout, const int32_t* ids, IdRange held,
                        int64_t n, int64_t channels);

// logits is (n, width), and its first held.count columns are the ids in `held`.
// stats (n, 2) = the log-sum-exp of those columns, and the target's logit if it is held, else 0.
void cross_entropy_forward(float* stats, const floatX* logits, const int32_t* targets, IdRange held,
                           int64_t n, int64_t width);

// stats (parts, n, 2) comes from every part of the vocabulary. losses = lse - the target's logit,
// and in place logits = scale (softmax - one_hot(target)). Both are 0 where the target is negative.
void cross_entropy_backward(floatX* logits, float* losses, const float* stats, int parts,
                            const int32_t* targets, IdRange held, float scale, int64_t n,
                            int64_t width);

// ---------------------------------------------------------------------------------------------
// The update

void add_sum(double* total, const float* x, int64_t count);      // total += sum(x)
void add_squares(double* total, const float* x, int64_t count);  // total += sum(x^2)

typedef struct {
    float lr, beta1, beta2, eps, weight_decay;
    float correction1, correction2;  // 1 - beta^step
    float clip;                      // the largest gradient norm, or 0 for any
} AdamW;

// g = grad min(1, clip / sqrt(*grad_squares)),  m += (1 - beta1) (g - m),  v likewise with g^2,
// master -= lr (m / correction1 / (sqrt(v / correction2) + eps) + weight_decay master),
// and weight = master. In fp32 these two may be the same memory.
void adamw(floatX* weight, float* master, float* m, float* v, const float* grad,
           const double* grad_squares, int64_t count, const AdamW* settings);
