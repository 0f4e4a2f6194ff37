// The parallel layouts of a run: what each would need, and which one to take.
//
//   machine.c   the GPUs' data sheets, and what each rank has
//   estimate.c  the memory and the time of one layout
//   plan.c      all the layouts: choosing one, and listing them for --plan
#pragma once

#include "data.h"

// What the model needs on one rank.
typedef struct {
    int64_t parameters;      // of the whole model
    double flops_per_token;  // in the whole model's linear layers, forward and backward
    int64_t parameter_bytes, activation_bytes;    // on the device
    int64_t cache_bytes;                          // the KV cache, which lies among the activations
    int64_t host_bytes;                           // in pinned memory
    int64_t block_parameters, block_saved_bytes;  // of one block, on this TP rank
    Layout layout;
    int heads;                  // that this rank computes attention for
    int64_t ulysses_bytes;      // sent for each layer and micro-batch
    MaskSize masks[MAX_MASKS];  // the widest comes first
    int mask_count;
} ModelSize;

// The trainer's function that computes this for any rank of any mesh, without allocating.
typedef ModelSize MeasureModel(const Config* config, Mesh* mesh);

// ---------------------------------------------------------------------------------------------
// The machine (machine.c)

// From NVIDIA's data sheets.
typedef struct {
    const char* name;
    int major;          // of its compute capability
    int sms;            // multiprocessors
    double memory;      // MiB, as nvidia-smi shows it
    double bf16, fp32;  // TFLOP/s: dense with fp32 accumulation, and without tensor cores
    double link;        // one-way GB/s to a neighbour, by NVLink or else PCIe
} GpuSpec;

// What each rank has.
typedef struct {
    const char* name;
    const GpuSpec* gpu;  // NULL for a CPU
    int ranks, ranks_per_node;
    bool nccl;         // whether the ranks use it
    double workspace;  // the bytes that the back end needs
    double flops;
    double link, network;  // bytes per second within a node, and between nodes

    // Bytes for tensors, the workspace and NCCL. `memory` is what such a device usually has, which
    // is the same at every start, and `free_memory` is what it has now.
    double memory, free_memory;

    // Its share of the node's memory, for --offload. On a CPU the device's tensors are there too.
    double host_memory;
} Machine;

// The machine that --plan describes, and this job's. All ranks call the second together, after
// device_start and before mesh_connect.
Machine machine_for_plan(const Config* config);
Machine machine_of_job(const Config* config);

// Whether this run, or the one that --plan describes, is on GPUs, and the size of its floatX.
bool machine_has_gpus(const PlanConfig* plan);
int64_t machine_x_bytes(const PlanConfig* plan);

// The bytes of the host's memory that a rank takes with this many on its device and in pinned
// memory.
int64_t machine_host_bytes(const Machine* m, int64_t device_bytes, int64_t pinned_bytes);

bool machine_has_group_in_one_node(const Machine* m, const Group* group);
int64_t machine_nccl_bytes(const Machine* m, const Mesh* mesh);

// The peak FLOP/s in this build's precision, by the GPU's data sheet, or 0 if it is not known.
double gpu_peak_flops(const char* name);

// ---------------------------------------------------------------------------------------------
// One layout (estimate.c)

#define PCIE_RATE 25e9  // bytes per second between a GPU and its host, as PCIe 4.0 x16 reaches
#define EFFICIENCY 0.4  // the fraction of the peak that the linear layers are assumed to reach

// The bytes are those of the largest rank, and the seconds are those of a step.
typedef struct {
    ParallelConfig layout;
    int64_t dp, memory, host_bytes, nccl_bytes, cp_bytes;
    double imbalance, seconds;
    bool fits_host;  // in the host's memory
    bool fits;       // there, and in the device's memory that is free
} Plan;

// It takes its example sequences from `data`, which may be NULL.
typedef struct Estimator Estimator;
Estimator* estimator_create(const Config* config, const DataLoader* data, const Machine* machine,
                            MeasureModel* measure);
void estimator_free(Estimator* e);

Plan estimate(Estimator* e, const ParallelConfig* layout);
const char* estimated_kernels(const Config* config, const Machine* machine);  // attention's

// ---------------------------------------------------------------------------------------------
// All layouts (plan.c)

int64_t plan_default_loss_chunk(const Config* config);

// Fills in the Parallel and Memory flags that the command leaves out. `earlier` has the settings of
// the last start of a run that resumes, or is NULL.
ParallelConfig plan_choose_layout(const Config* config, const DataLoader* data,
                                  const Machine* machine, MeasureModel* measure,
                                  const json_t* earlier);

// The flags that ask for exactly this layout.
typedef struct {
    char text[128];
} LayoutFlags;

LayoutFlags plan_layout_flags(const Config* config, const ParallelConfig* p);

void plan_print(const Config* config, const DataLoader* data, MeasureModel* measure);

// Ends a job that needs more bytes on this rank than it has, and says what would fit.
void plan_check_fit(const Config* config, const Machine* machine, MeasureModel* measure,
                    const ModelSize* size);
