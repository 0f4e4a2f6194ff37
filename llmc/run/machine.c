// What each rank has, for a plan: its memory, its FLOP/s and its links.
#include <ctype.h>
#include <unistd.h>

#include "plan.h"

#define GIB 0x1p30
#define CONTEXT_BYTES GIB  // what the driver and the CUDA context take of a GPU's memory

// ---------------------------------------------------------------------------------------------
// The GPUs

// The first match is used.
static const GpuSpec GPUS[] = {
    {"A100", 8, 108, 81920, 312, 19.5, 300},    {"A800", 8, 108, 81920, 312, 19.5, 200},
    {"H100 PCIe", 9, 114, 81559, 756, 51, 64},  {"H100 NVL", 9, 132, 95830, 835, 60, 64},
    {"H100", 9, 132, 81559, 989, 67, 450},      {"H200 NVL", 9, 132, 143771, 835, 60, 64},
    {"H200", 9, 132, 143771, 989, 67, 450},     {"GH200", 9, 132, 97871, 989, 67, 450},
    {"B200", 10, 148, 183359, 2250, 75, 900},   {"L40S", 8, 142, 46068, 362, 91.6, 32},
    {"L4", 8, 58, 23034, 121, 30.3, 32},        {"A10", 8, 72, 23028, 125, 31.2, 32},
    {"RTX 3090", 8, 82, 24576, 71, 35.6, 32},   {"RTX 4090", 8, 128, 24564, 165, 82.6, 32},
    {"RTX 3060", 8, 28, 12288, 25.5, 12.7, 32}, {"RTX 5090", 12, 170, 32607, 209.5, 104.8, 64},
};

// Whether `text` starts with these whole words, so that "A100" does not match "A10". Case is
// ignored, and the space between two words may be a hyphen or be left out.
static bool starts_with_words(const char* text, const char* words) {
    for (; *words; words++) {
        const bool at_separator = *text == ' ' || *text == '-';
        const bool matches =
            *words == ' ' ? at_separator : tolower((unsigned char)*text) == tolower(*words);
        if (matches) {
            text++;
        } else if (*words != ' ') {
            return false;
        }
    }
    return *text == 0 || *text == ' ' || *text == '-';
}

// Takes a name from CUDA or from --gpu. A laptop GPU or a MIG slice is slower than its name says.
static const GpuSpec* find_gpu(const char* name) {
    if (!name || strstr(name, "Laptop") || strstr(name, "MIG")) {
        return NULL;
    }
    for (int i = 0; i < COUNT(GPUS); i++) {
        for (const char* at = name; *at; at++) {
            if ((at == name || at[-1] == ' ') && starts_with_words(at, GPUS[i].name)) {
                return &GPUS[i];
            }
        }
    }
    return NULL;
}

static double peak_flops(const GpuSpec* gpu, int64_t x_bytes) {
    return 1e12 * (x_bytes == sizeof(bf16) ? gpu->bf16 : gpu->fp32);
}

double gpu_peak_flops(const char* name) {
    const GpuSpec* gpu = find_gpu(name);
    return gpu ? peak_flops(gpu, sizeof(floatX)) : 0;
}

// ---------------------------------------------------------------------------------------------
// Machines

bool machine_has_gpus(const PlanConfig* plan) {
    const bool describes_gpus = plan->gpu || plan->gpu_memory || plan->gpu_tflops;
    return device_info().is_gpu || (plan->ranks && describes_gpus);
}

// A build for any GPU of the table is in bf16.
int64_t machine_x_bytes(const PlanConfig* plan) {
    const bool is_another_build = plan->gpu || machine_has_gpus(plan) != device_info().is_gpu;
    return is_another_build ? sizeof(bf16) : sizeof(floatX);
}

// A tenth of a host's memory is left to the system and to the trainer's own code and data.
#define USABLE_SHARE 0.9

static Machine cpu_machine(double memory, int ranks, int ranks_per_node) {
    const double share = memory / ranks_per_node;
    return (Machine){
        .name = "CPU",
        .ranks = ranks,
        .ranks_per_node = ranks_per_node,
        .flops = 2e11 * (double)sysconf(_SC_NPROCESSORS_ONLN) / ranks_per_node,
        .link = 5e9,
        .network = 5e9,
        .memory = USABLE_SHARE * share,
        .free_memory = share,
        .host_memory = share,
    };
}

// A GPU that the table lacks is taken to have SMs as fast as an A100's, or from Hopper on as fast
// as an H100's. Its links are taken to be PCIe.
static const GpuSpec* spec_of_device(DeviceInfo device) {
    static GpuSpec guess;
    const GpuSpec* known = find_gpu(device.name);
    if (known) {
        return known;
    }
    const GpuSpec* like = find_gpu(device.major >= 9 ? "H100" : "A100");
    const double share = (double)device.sms / like->sms;
    guess = (GpuSpec){"GPU",
                      device.major,
                      device.sms,
                      (double)device.memory / 0x1p20,
                      share * like->bf16,
                      share * like->fp32,
                      32};
    return &guess;
}

static Machine gpu_machine(const GpuSpec* gpu, int64_t x_bytes, int ranks, int ranks_per_node) {
    const double memory = gpu->memory * 0x1p20 - CONTEXT_BYTES - GPU_RESERVED_BYTES;
    return (Machine){
        .name = gpu->name,
        .gpu = gpu,
        .ranks = ranks,
        .ranks_per_node = ranks_per_node,
        .nccl = true,
        .workspace = GPU_WORKSPACE_BYTES,
        .flops = peak_flops(gpu, x_bytes),
        .link = 1e9 * gpu->link,
        .network = 5e10,
        .memory = memory,
        .free_memory = memory,
        .host_memory = INFINITY,
    };
}

Machine machine_for_plan(const Config* config) {
    const PlanConfig* c = &config->plan;
    if (c->gpu && !find_gpu(c->gpu)) {
        const char* names = GPUS[0].name;
        for (int i = 1; i < COUNT(GPUS); i++) {
            names = text_format("%s, %s", names, GPUS[i].name);
        }
        fail("--gpu takes %s; for another GPU, give --gpu-memory and --gpu-tflops", names);
    }
    const int ranks = (int)c->ranks;
    const double host_memory = c->host_memory ? c->host_memory * GIB : (double)host_memory_bytes();
    Machine m = cpu_machine(host_memory, ranks, ranks);
    if (machine_has_gpus(c)) {  // without --gpu, it is an H100 with the figures that the flags give
        m = gpu_machine(find_gpu(c->gpu ? c->gpu : "H100"), config->x_bytes, ranks, 8);
        m.name = c->gpu ? m.name : "GPU";
    }
    if (c->gpu_memory) {
        m.memory = m.free_memory = c->gpu_memory * GIB;
    }
    if (c->gpu_tflops) {
        m.flops = c->gpu_tflops * 1e12;
    }
    if (c->link_gbs) {
        m.link = c->link_gbs * 1e9;
    }
    if (c->network_gbs) {
        m.network = c->network_gbs * 1e9;
    }
    if (c->gpus_per_node > 0) {
        m.ranks_per_node = (int)c->gpus_per_node;
    }
    if (c->host_memory) {
        m.host_memory = host_memory / fmin(ranks, m.ranks_per_node);
    }
    return m;
}

Machine machine_of_job(const Config* config) {
    const DeviceInfo device = device_info();
    const double installed = (double)host_memory_bytes();
    const double given = config->plan.host_memory * GIB;
    Machine m = cpu_machine(given ? fmin(given, installed) : installed, job.size, job.local_size);
    if (device.is_gpu) {
        m = gpu_machine(spec_of_device(device), config->x_bytes, job.size, job.local_size);
        m.memory = ((double)device.memory - CONTEXT_BYTES) / device.ranks - GPU_RESERVED_BYTES;
        m.free_memory = (double)device_bytes_available() + m.workspace;  // which is allocated
        m.host_memory = (given ? given : USABLE_SHARE * installed) / job.local_size;
    }
    if (job_max(device.ranks) > 1) {  // ranks that share a GPU send through host memory
        m.nccl = false;
        m.flops /= device.ranks;
        m.link = m.network = 5e9;
    }
    if (config->plan.gpu_memory) {
        m.free_memory = fmin(m.free_memory, config->plan.gpu_memory * GIB);
        m.memory = fmin(m.memory, config->plan.gpu_memory * GIB);
    }
    m.memory = job_min(m.memory);
    m.free_memory = job_min(m.free_memory);
    m.host_memory = job_min(m.host_memory);
    return m;
}

int64_t machine_host_bytes(const Machine* m, int64_t device_bytes, int64_t pinned_bytes) {
    return m->gpu ? pinned_bytes : device_bytes + pinned_bytes;
}

bool machine_has_group_in_one_node(const Machine* m, const Group* group) {
    return m->ranks <= m->ranks_per_node || m->ranks_per_node % (group->stride * group->size) == 0;
}

// NCCL has about 12 MiB of buffers for each peer and channel. A channel is one of its thread
// blocks. There are up to 32 over NVLink, and 2 over PCIe or for sends between nodes.
int64_t machine_nccl_bytes(const Machine* m, const Mesh* mesh) {
    Group groups[MAX_COMMUNICATORS];
    const int count = m->nccl ? mesh_list_communicators(groups, mesh) : 0;
    int64_t buffers = 0;
    for (const Group* g = groups; g < groups + count; g++) {
        int64_t channels = g->uses & USE_FEW_SMS ? TRANSFER_SMS : 32;
        if (m->link < 1e11) {  // PCIe
            channels = 2;
        }
        const int64_t send_channels = machine_has_group_in_one_node(m, g) ? channels : 2;
        if (g->uses & USE_ALL_TO_ALL) {
            buffers += (g->size - 1) * send_channels;
        } else if (g->uses & USE_SHIFT) {
            buffers += send_channels;
        }
        if (g->uses & USE_COLLECTIVES) {
            const int64_t neighbours = min64(g->size - 1, 2);
            buffers += neighbours * channels;
        }
    }
    return buffers * (12 << 20);
}
