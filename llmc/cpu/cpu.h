// What the files of the CPU back end share. The "device" is host memory and OpenMP threads.
#pragma once

#include "llmc/backend.h"

// Sums over tokens go in blocks of this many, since a long plain fp32 sum loses digits.
#define SUM_BLOCK 256

// device.c: this thread's own workspace, for packed tiles.
#define THREAD_SCRATCH_BYTES (2 << 20)
void* thread_scratch(void);

// device.c: any thread calls this between tiles, with the attention FLOPs that it has finished.
// It keeps transfers moving and progress reported.
void heartbeat(double flops);

// attention.c: the vector instructions that the kernels were built for.
const char* attention_describe(void);

// c (rows, cols) = or += a (rows, depth) b (depth, cols) + bias. Each operand is a dense row-major
// matrix or the transpose of one.
typedef struct {
    int64_t rows, cols, depth;
    bool a_transposed, b_transposed;
    bool has_bias, add;
    bool c_is_float;  // else floatX
} Gemm;

// onednn.c: returns false, having done nothing, where oneDNN is absent or has no fast kernel.
bool onednn_gemm(const Gemm* gemm, void* c, const floatX* a, const floatX* b, const floatX* bias);
const char* onednn_start(void);  // returns a description
void onednn_finish(void);
