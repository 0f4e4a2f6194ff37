// Kernel launches and their limits, function attributes, and occupancy queries.
#include <inttypes.h>
#include <unistd.h>

#include "../ptx/occupancy.h"
#include "registry.h"

enum { PORTABLE_CLUSTER = 8, LARGEST_CLUSTER = 16 };  // in blocks

// Opens a call about the kernel `func`, which it names f.
#define ENTER_KERNEL(f, func)                                                                   \
    ENTER_CUDA;                                                                                 \
    Function* const f = function_load(__func__, func); /* NOLINT(bugprone-macro-parentheses) */ \
    if (!(f)) {                                                                                 \
        return remember(cudaErrorNoKernelImageForDevice);                                       \
    }

static int64_t volume(const uint32_t size[3]) {
    return (int64_t)size[0] * size[1] * size[2];
}

static int largest_cluster(const Function* f) {
    return f->large_clusters ? LARGEST_CLUSTER : PORTABLE_CLUSTER;
}

static int64_t resident_blocks(const Function* f, const Launch* l) {
    const int threads = (int)MIN(volume(l->block), INT32_MAX);
    return (int64_t)sim.gpu->sms * resident_blocks_per_sm(f->kernel, threads, l->dynamic_shared);
}

static void read_configuration(Launch* l, const Function* f, const cudaLaunchConfig_t* c) {
    *l = (Launch){
        .kernel = f->kernel,
        .grid = {c->gridDim.x, c->gridDim.y, c->gridDim.z},
        .block = {c->blockDim.x, c->blockDim.y, c->blockDim.z},
        .cluster = {f->cluster[0], f->cluster[1], f->cluster[2]},
        .dynamic_shared = c->dynamicSmemBytes,
    };
    for (unsigned i = 0; i < c->numAttrs; i++) {
        const cudaLaunchAttributeValue* value = &c->attrs[i].val;
        switch (c->attrs[i].id) {
            case cudaLaunchAttributeClusterDimension:
                l->cluster[0] = value->clusterDim.x;
                l->cluster[1] = value->clusterDim.y;
                l->cluster[2] = value->clusterDim.z;
                break;
            case cudaLaunchAttributeCooperative:
                l->cooperative = value->cooperative;
                break;
            // These allow an overlap or give a hint. The kernel runs in plain stream order.
            case cudaLaunchAttributeProgrammaticStreamSerialization:
            case cudaLaunchAttributeClusterSchedulingPolicyPreference:
            case cudaLaunchAttributeAccessPolicyWindow:
            case cudaLaunchAttributePriority:
            case cudaLaunchAttributeMemSyncDomain:
            case cudaLaunchAttributeMemSyncDomainMap:
            case cudaLaunchAttributeIgnore:
                break;
            default:
                fault("launch of %s: attribute %d is not simulated", f->kernel->name,
                      c->attrs[i].id);
        }
    }
}

static void check_sizes(const Function* f, const Launch* l) {
    const Kernel* kernel = f->kernel;
    if (!l->grid[0] || !l->grid[1] || !l->grid[2] || l->grid[0] > INT32_MAX ||
        MAX(l->grid[1], l->grid[2]) > 65535) {
        fault("launch of %s: the grid (%u, %u, %u) is not from 1 to (2^31 - 1, 65535, 65535)",
              kernel->name, l->grid[0], l->grid[1], l->grid[2]);
    }
    if (volume(l->block) <= 0 || volume(l->block) > max_block_threads(kernel) || l->block[2] > 64) {
        fault("launch of %s: a block of (%u, %u, %u) threads, where its bounds and its %d "
              "registers allow 1 to %d threads, and 64 in z",
              kernel->name, l->block[0], l->block[1], l->block[2], kernel->hardware_registers,
              max_block_threads(kernel));
    }
    const int* required = kernel->required_block;
    if (required[0] && memcmp(required, l->block, sizeof l->block) != 0) {
        fault("launch of %s: it requires a block of (%d, %d, %d) threads", kernel->name,
              required[0], required[1], required[2]);
    }
    if (l->dynamic_shared > (uint64_t)f->dynamic_limit) {
        fault("launch of %s: %" PRIu64 " bytes of dynamic shared memory, over its limit of %" PRId64
              "; cudaFuncSetAttribute raises that",
              kernel->name, l->dynamic_shared, f->dynamic_limit);
    }
    if (l->cooperative && volume(l->grid) > resident_blocks(f, l)) {
        fault("launch of %s: a cooperative grid of %" PRId64 " blocks, but only %" PRId64
              " can be resident together",
              kernel->name, volume(l->grid), resident_blocks(f, l));
    }
}

static void check_cluster(const Function* f, const Launch* l) {
    const uint32_t* size = l->cluster;
    const char* name = f->kernel->name;
    if (f->cluster[0] && memcmp(f->cluster, size, sizeof f->cluster) != 0) {
        fault("launch of %s: it requires a cluster of (%u, %u, %u) blocks", name, f->cluster[0],
              f->cluster[1], f->cluster[2]);
    }
    if (!size[0] && !size[1] && !size[2]) {
        return;
    }
    if (sim.gpu->major < 9 && volume(size) > 1) {
        fault("launch of %s: the %s has no thread block clusters", name, sim.gpu->name);
    }
    if (volume(size) <= 0 || volume(size) > largest_cluster(f)) {
        fault("launch of %s: a cluster of (%u, %u, %u) blocks, where 1 to %d are allowed", name,
              size[0], size[1], size[2], largest_cluster(f));
    }
    if (l->grid[0] % size[0] || l->grid[1] % size[1] || l->grid[2] % size[2]) {
        fault("launch of %s: the grid (%u, %u, %u) is not a multiple of the cluster (%u, %u, %u)",
              name, l->grid[0], l->grid[1], l->grid[2], size[0], size[1], size[2]);
    }
}

static cudaError_t launch(const char* call, const Function* f, const cudaLaunchConfig_t* config,
                          void** args) {
    const Kernel* kernel = f->kernel;
    Launch* l = zeroed(sizeof(Launch) + kernel->parameter_bytes);
    read_configuration(l, f, config);
    check_sizes(f, l);
    check_cluster(f, l);
    for (int i = 0; i < kernel->parameter_count; i++) {
        const Parameter* p = &kernel->parameters[i];
        memcpy(l->parameters + p->offset, args[i], p->bytes);
        // A dry run makes no access that would show a bad pointer.
        const uint64_t address = p->bytes == 8 ? *(const uint64_t*)args[i] : 0;
        if (sim.dry && memory_is_device(address) && !memory_find(address, 0)) {
            fault("launch of %s: argument %d points %s", kernel->name, i, memory_describe(address));
        }
    }
    if (*sim.hang && strstr(kernel->name, sim.hang)) {  // as a launch that loads code may
        sleep((unsigned)sim.timeout);
        fault("the program still waits for %s after %.0f seconds", kernel->name, sim.timeout);
    }
    stream_add(stream_find(call, config->stream), kernel->name, kernel_run, l);
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func, void** args) {
    ENTER_KERNEL(f, func);
    return launch(__func__, f, config, args);
}

cudaError_t cudaLaunchKernel(const void* func, dim3 gridDim, dim3 blockDim, void** args,
                             size_t sharedMem, cudaStream_t stream) {
    ENTER_KERNEL(f, func);
    return launch(__func__, f, &(cudaLaunchConfig_t){gridDim, blockDim, sharedMem, stream}, args);
}

cudaError_t cudaLaunchCooperativeKernel(const void* func, dim3 gridDim, dim3 blockDim, void** args,
                                        size_t sharedMem, cudaStream_t stream) {
    ENTER_KERNEL(f, func);
    cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeCooperative, .val.cooperative = 1};
    const cudaLaunchConfig_t config = {gridDim, blockDim, sharedMem, stream, &attribute, 1};
    return launch(__func__, f, &config, args);
}

// ---------------------------------------------------------------------------------------------
// The calls that nvcc generates for kernel<<<...>>>(...)
// NOLINTBEGIN(bugprone-reserved-identifier)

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
// Attributes

cudaError_t cudaFuncSetAttribute(const void* func, enum cudaFuncAttribute attr, int value) {
    ENTER_KERNEL(f, func);
    switch (attr) {
        case cudaFuncAttributeMaxDynamicSharedMemorySize:
            REQUIRE(value >= 0 && value <= sim.gpu->shared_per_block - f->kernel->static_shared,
                    "%s asks for %d + %d bytes of shared memory, and the %s has %d for a block",
                    f->kernel->name, value, f->kernel->static_shared, sim.gpu->name,
                    sim.gpu->shared_per_block);
            f->dynamic_limit = value;
            break;
        case cudaFuncAttributeNonPortableClusterSizeAllowed:
            f->large_clusters = value;
            break;
        case cudaFuncAttributeRequiredClusterWidth:
        case cudaFuncAttributeRequiredClusterHeight:
        case cudaFuncAttributeRequiredClusterDepth:
            REQUIRE(!f->kernel->required_cluster[0],
                    "the cluster size of %s was fixed when it was compiled", f->kernel->name);
            f->cluster[attr - cudaFuncAttributeRequiredClusterWidth] = value;
            break;
        case cudaFuncAttributePreferredSharedMemoryCarveout:
        case cudaFuncAttributeClusterSchedulingPolicyPreference:
            break;
        default:
            fault("%s: attribute %d is not simulated", __func__, attr);
    }
    return cudaSuccess;
}

cudaError_t cudaFuncSetCacheConfig(const void* func, enum cudaFuncCache cacheConfig) {
    (void)cacheConfig;
    ENTER_KERNEL(f, func);
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attr, const void* func) {
    ENTER_KERNEL(f, func);
    *attr = (struct cudaFuncAttributes){
        .sharedSizeBytes = f->kernel->static_shared,
        .localSizeBytes = f->kernel->local_bytes,
        .maxThreadsPerBlock = max_block_threads(f->kernel),
        .numRegs = f->kernel->hardware_registers,
        .ptxVersion = f->kernel->architecture,
        .binaryVersion = 10 * sim.gpu->major + sim.gpu->minor,
        .maxDynamicSharedSizeBytes = (int)f->dynamic_limit,
        .preferredShmemCarveout = cudaSharedmemCarveoutDefault,
        .requiredClusterWidth = (int)f->cluster[0],
        .requiredClusterHeight = (int)f->cluster[1],
        .requiredClusterDepth = (int)f->cluster[2],
        .nonPortableClusterSizeAllowed = f->large_clusters,
    };
    return cudaSuccess;
}

// ---------------------------------------------------------------------------------------------
// Occupancy

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* numBlocks, const void* func,
                                                          int blockSize, size_t dynamicSMemSize) {
    ENTER_KERNEL(f, func);
    const bool allowed = dynamicSMemSize <= (uint64_t)f->dynamic_limit;
    *numBlocks = allowed ? resident_blocks_per_sm(f->kernel, blockSize, dynamicSMemSize) : 0;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* numBlocks, const void* func,
                                                                   int blockSize,
                                                                   size_t dynamicSMemSize,
                                                                   unsigned flags) {
    (void)flags;
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(numBlocks, func, blockSize,
                                                         dynamicSMemSize);
}

cudaError_t cudaOccupancyAvailableDynamicSMemPerBlock(size_t* dynamicSmemSize, const void* func,
                                                      int numBlocks, int blockSize) {
    ENTER_KERNEL(f, func);
    REQUIRE(numBlocks > 0 && numBlocks <= resident_blocks_per_sm(f->kernel, blockSize, 0),
            "%d blocks of %s do not fit on an SM", numBlocks, f->kernel->name);
    size_t bytes = f->dynamic_limit;
    while (resident_blocks_per_sm(f->kernel, blockSize, bytes) < numBlocks) {
        bytes--;
    }
    *dynamicSmemSize = bytes;
    return cudaSuccess;
}

// A real GPU may hold fewer, since a cluster must lie within one group of SMs.
cudaError_t cudaOccupancyMaxActiveClusters(int* numClusters, const void* func,
                                           const cudaLaunchConfig_t* launchConfig) {
    ENTER_KERNEL(f, func);
    Launch l;
    read_configuration(&l, f, launchConfig);
    REQUIRE(volume(l.cluster) > 0, "neither %s nor the configuration gives a cluster size",
            f->kernel->name);
    const bool allowed =
        volume(l.cluster) <= largest_cluster(f) && l.dynamic_shared <= (uint64_t)f->dynamic_limit;
    *numClusters = allowed ? (int)(resident_blocks(f, &l) / volume(l.cluster)) : 0;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* clusterSize, const void* func,
                                                 const cudaLaunchConfig_t* launchConfig) {
    (void)launchConfig;
    ENTER_KERNEL(f, func);
    *clusterSize = f->cluster[0] ? (int)volume(f->cluster) : largest_cluster(f);
    return sim.gpu->major >= 9 ? cudaSuccess : remember(cudaErrorNotSupported);
}
