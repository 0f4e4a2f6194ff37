// A program's kernels, as the runtime sees them: loaded by name, launched, and counted.
#pragma once

#include "../sim.h"

typedef struct Module Module;

typedef struct {
    int offset, bytes;
} Parameter;

typedef struct {
    const char* name;  // as in the source
    int architecture;  // of the PTX: 80 for sm_80
    int max_threads;
    int required_block[3];    // from .reqntid, or zeros
    int required_cluster[3];  // from __cluster_dims__, or zeros
    int min_blocks;           // on one SM, from __launch_bounds__, or 0
    int max_registers;        // of a thread, from .maxnreg, or 0
    int hardware_registers;   // of a thread, in the machine code for this GPU; 0 if there is none
    int static_shared, local_bytes;
    Parameter* parameters;
    int parameter_count, parameter_bytes;

    struct Instruction* code;
    int length;
    int registers;  // virtual ones, the special registers and constants among them
    struct Constant* constants;
    int constant_count;
    int dynamic_shared_at;
    bool has_thread_bound, uses_reserved_shared, has_wgmma, has_bulk_copies;
    bool has_fences, orders_memory;  // the second with fences or with release and acquire
    bool can_signal;                 // another block, with a strong access or a bulk reduction
    bool can_wait;                   // for something other than a barrier
    int64_t launches, bytes_moved;   // the second as count_global defines it
    uint64_t last_threads, last_dynamic_shared;  // of a block, in its latest launch
} Kernel;

typedef struct {
    Kernel* kernel;
    uint32_t grid[3], block[3];
    uint32_t cluster[3];  // in blocks; zeros if the launch has no clusters
    bool cooperative;     // all of its blocks are resident together
    uint64_t dynamic_shared;
    char parameters[];
} Launch;

Module* module_load(const void* fatbin);  // NULL if it has no code for this GPU
Kernel* kernel_load(Module* module, const char* symbol);
void kernel_run(void* data);  // a Launch
void counters_print(void);
