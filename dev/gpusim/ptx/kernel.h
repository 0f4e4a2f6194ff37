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
    int hardware_registers;  // of a thread, in the machine code for this GPU; 0 if there is none
    int static_shared, local_bytes;
    Parameter* parameters;
    int parameter_count, parameter_bytes;

    struct Instruction* code;
    int length;
    int registers;  // virtual ones, the special registers and constants among them
    struct Constant* constants;
    int constant_count;
    int dynamic_shared_at;
    int race_grain;  // bytes: the smallest access that may reach shared memory
    int64_t launches;
} Kernel;

typedef struct {
    Kernel* kernel;
    uint32_t grid[3], block[3];
    uint64_t dynamic_shared;
    char parameters[];
} Launch;

Module* module_load(const void* fatbin);  // NULL if it has no code for this GPU
Kernel* kernel_load(Module* module, const char* symbol);
void kernel_run(void* data);  // a Launch
void counters_print(void);
