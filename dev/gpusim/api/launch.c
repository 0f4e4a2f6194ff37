// Kernel launches: the calls that nvcc generates to register and start a kernel, and their limits.
#include <inttypes.h>

#include "../ptx/kernel.h"
#include "api.h"

enum { DEFAULT_SHARED = 48 << 10, REGISTERS_PER_BLOCK = 1 << 16 };

typedef struct {
    const void* fatbin;
    Module* module;  // read at the first launch
} Binary;

typedef struct {
    const void* stub;  // the host function that stands for it
    const char* name;
    Binary* binary;
    Kernel* kernel;
    int64_t dynamic_limit;  // of shared memory
} Function;

static Function* functions;
static int function_count;

// ---------------------------------------------------------------------------------------------
// nvcc's own calls. Registration runs before main, on one thread.
// NOLINTBEGIN(bugprone-reserved-identifier)

EXPORT void** __cudaRegisterFatBinary(const void* const* wrapper) {
    return duplicate(&(Binary){wrapper[1], NULL}, sizeof(Binary));  // a magic number comes first
}

EXPORT void __cudaRegisterFunction(void** binary, const void* stub, const char* name) {
    *APPEND(functions, function_count) = (Function){stub, name, (Binary*)binary, NULL, 0};
}

EXPORT void __cudaRegisterFatBinaryEnd(void) {
}

EXPORT void __cudaUnregisterFatBinary(void) {
}

EXPORT void __cudaRegisterVar(void) {  // a variable is set up when a kernel first names it
}

EXPORT char __cudaInitModule(void) {
    return 1;
}

static _Thread_local struct {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
} configuration;

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
    configuration = (__typeof__(configuration)){grid, block, shared, stream};
    return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                              cudaStream_t* stream) {
    *grid = configuration.grid;
    *block = configuration.block;
    *shared = configuration.shared;
    *stream = configuration.stream;
    return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** handle, const void* stub) {
    *handle = stub;
    return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** args,
                                      size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(handle, grid, block, args, shared, stream);
}

// NOLINTEND(bugprone-reserved-identifier)
// ---------------------------------------------------------------------------------------------

// NULL if the program has no code that this GPU could run.
static Function* load(const char* call, const void* stub) {
    use_device();
    for (Function* f = functions; f < functions + function_count; f++) {
        if (f->stub == stub) {
            Binary* binary = f->binary;
            binary->module = binary->module ? binary->module : module_load(binary->fatbin);
            if (binary->module && !f->kernel) {
                f->kernel = kernel_load(binary->module, f->name);
                f->dynamic_limit = DEFAULT_SHARED - f->kernel->static_shared;
            }
            return f->kernel ? f : NULL;
        }
    }
    fault("%s: %p is not a kernel", call, stub);
}

static int64_t most_threads(const Kernel* kernel) {
    // Registers go to warps in units of 256, and a quarter of them to each of four schedulers.
    const int64_t a_warp = ROUND_UP(32 * MAX(kernel->hardware_registers, 1), 256);
    return MIN(kernel->max_threads, REGISTERS_PER_BLOCK / 4 / a_warp * 4 * 32);
}

static void check_limits(const Function* f, const Launch* l) {
    const Kernel* kernel = f->kernel;
    const int64_t threads = (int64_t)l->block[0] * l->block[1] * l->block[2];
    if (!l->grid[0] || !l->grid[1] || !l->grid[2] || l->grid[0] > INT32_MAX ||
        MAX(l->grid[1], l->grid[2]) > 65535) {
        fault("launch of %s: the grid (%u, %u, %u) is not from 1 to (2^31 - 1, 65535, 65535)",
              kernel->name, l->grid[0], l->grid[1], l->grid[2]);
    }
    if (threads == 0 || threads > most_threads(kernel) || l->block[2] > 64) {
        fault("launch of %s: a block of (%u, %u, %u) threads, where its bounds and its %d "
              "registers allow 1 to %" PRId64 " threads, and 64 in z",
              kernel->name, l->block[0], l->block[1], l->block[2], kernel->hardware_registers,
              most_threads(kernel));
    }
    if (l->dynamic_shared > (uint64_t)f->dynamic_limit) {
        fault("launch of %s: %" PRIu64 " bytes of dynamic shared memory, over its limit of %" PRId64
              "; cudaFuncSetAttribute raises that",
              kernel->name, l->dynamic_shared, f->dynamic_limit);
    }
}

cudaError_t cudaLaunchKernel(const void* func, dim3 gridDim, dim3 blockDim, void** args,
                             size_t sharedMem, cudaStream_t stream) {
    ENTER_CUDA;
    const Function* f = load(__func__, func);
    if (!f) {
        return remember(cudaErrorNoKernelImageForDevice);
    }
    Kernel* kernel = f->kernel;
    Launch* launch = zeroed(sizeof(Launch) + kernel->parameter_bytes);
    *launch = (Launch){
        kernel, {gridDim.x, gridDim.y, gridDim.z}, {blockDim.x, blockDim.y, blockDim.z}, sharedMem};
    check_limits(f, launch);
    for (int i = 0; i < kernel->parameter_count; i++) {
        const Parameter* p = &kernel->parameters[i];
        memcpy(launch->parameters + p->offset, args[i], p->bytes);
        const uint64_t address = p->bytes == 8 ? *(const uint64_t*)args[i] : 0;
        if (sim.dry && memory_is_device(address) &&
            !memory_find(address, 0)) {  // no access will show it
            fault("launch of %s: argument %d points %s", kernel->name, i, memory_describe(address));
        }
    }
    stream_add(stream_find(__func__, stream), kernel_run, launch);
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* func, enum cudaFuncAttribute attr, int value) {
    ENTER_CUDA;
    Function* f = load(__func__, func);
    if (!f) {
        return remember(cudaErrorNoKernelImageForDevice);
    }
    if (attr == cudaFuncAttributeMaxDynamicSharedMemorySize) {
        REQUIRE(value >= 0 && value + f->kernel->static_shared <= sim.gpu->shared_per_block,
                "%s asks for %d + %d bytes of shared memory, and the %s has %d for a block",
                f->kernel->name, value, f->kernel->static_shared, sim.gpu->name,
                sim.gpu->shared_per_block);
        f->dynamic_limit = value;
    } else {
        REQUIRE(attr == cudaFuncAttributePreferredSharedMemoryCarveout,
                "attribute %d is not simulated", attr);
    }
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attr, const void* func) {
    ENTER_CUDA;
    const Function* f = load(__func__, func);
    if (!f) {
        return remember(cudaErrorNoKernelImageForDevice);
    }
    *attr = (struct cudaFuncAttributes){
        .sharedSizeBytes = f->kernel->static_shared,
        .localSizeBytes = f->kernel->local_bytes,
        .maxThreadsPerBlock = (int)most_threads(f->kernel),
        .numRegs = f->kernel->hardware_registers,
        .ptxVersion = f->kernel->architecture,
        .binaryVersion = 10 * sim.gpu->major + sim.gpu->minor,
        .maxDynamicSharedSizeBytes = (int)f->dynamic_limit,
    };
    return cudaSuccess;
}
