// What NVIDIA's data sheets say of its GPUs, for MFU and for --plan.
#pragma once

#include "llmc/base.h"

#define GPU_WORKSPACE_BYTES (32 << 20)  // beside the tensors: what cuBLASLt asks for on Hopper

typedef struct {
    const char* name;
    double memory;      // GB
    double bf16, fp32;  // TFLOP/s: dense, with fp32 sums; and without tensor cores
    double link;        // GB/s one way to a neighbour, by NVLink or else PCIe
} GpuModel;

// By the name that CUDA gives it, or by ours in any case and without spaces. NULL if unknown.
const GpuModel* gpu_model(const char* name);
const char* gpu_model_names(void);

static inline double gpu_peak_flops(const GpuModel* model) {
    return 1e12 * (X_IS_BF16 ? model->bf16 : model->fp32);
}
