// --plan: the ways to divide a run among its ranks, best first. The memory and the bytes sent come
// from the trainer's own code, so they are exact. The time and NCCL's buffers are estimated here.
#include <ctype.h>
#include <unistd.h>

#include "run.h"

#define EFFICIENCY 0.4  // the fraction of the peak that the linear layers are assumed to reach
#define LATENCY 1e-5    // the seconds that a transfer takes to start
#define CONTEXT_BYTES (1 << 30)  // what the driver and the CUDA context take of a GPU's memory

// ---------------------------------------------------------------------------------------------
// The machine

// From NVIDIA's data sheets.
typedef struct {
    const char* name;
    int major;          // of its compute capability
    double memory;      // MiB, as nvidia-smi shows it
    double bf16, fp32;  // TFLOP/s: dense with fp32 accumulation, and without tensor cores
    double link;        // one-way GB/s to a neighbour, by NVLink or else PCIe
} GpuSpec;

// The first match is used.
static const GpuSpec GPUS[] = {
    {"A100", 8, 81920, 312, 19.5, 300},   {"A800", 8, 81920, 312, 19.5, 200},
    {"H100 PCIe", 9, 81559, 756, 51, 64}, {"H100 NVL", 9, 95830, 835, 60, 64},
    {"H100", 9, 81559, 989, 67, 450},     {"H200 NVL", 9, 143771, 835, 60, 64},
    {"H200", 9, 143771, 989, 67, 450},    {"GH200", 9, 97871, 989, 67, 450},
    {"B200", 10, 183359, 2250, 75, 900},  {"L40S", 8, 46068, 362, 91.6, 32},
    {"L4", 8, 23034, 121, 30.3, 32},      {"A10", 8, 23028, 125, 31.2, 32},
    {"RTX 3090", 8, 24576, 71, 35.6, 32}, {"RTX 4090", 8, 24564, 165, 82.6, 32},
};

// Whether `text` starts with these whole words, so that "A100" does not match "A10". Case is
// ignored, and the space between two words may be a hyphen or be left out.
static bool starts_with_words(const char* text, const char* words) {
    for (; *words; words++) {
        if (*words == ' ') {
            text += *text == ' ' || *text == '-';
        } else if (tolower((unsigned char)*text++) != tolower(*words)) {
            return false;
        }
    }
    return *text == 0 || *text == ' ' || *text == '-';
}

// Takes a name from CUDA or from --gpu. A laptop GPU or a MIG slice is slower than its name says.
static const GpuSpec* find_gpu(const char* name) {
    for (int i = 0; name && i < COUNT(GPUS) && !strstr(name, "Laptop") && !strstr(name, "MIG");
         i++) {
        for (const char* at = name; *at; at++) {
            if ((at == name || at[-1] == ' ') && starts_with_words(at, GPUS[i].name)) {
                return &GPUS[i];
            }
        }
    }
    return NULL;
}

double gpu_peak_flops(const char* name) {
    const GpuSpec* gpu = find_gpu(name);
    return gpu ? 1e12 * (X_IS_BF16 ? gpu->bf16 : gpu->fp32) : 0;
}

// What each rank has.
typedef struct {
    const char* name;
    const GpuSpec* gpu;        // NULL for a CPU
    bool nccl;                 // whether the ranks use it
    double memory, workspace;  // bytes that it can allocate, and that the back end needs of those
    double flops;
    double link, network;  // bytes per second within a node, and between nodes
    int64_t ranks_per_node;
} Machine;

// An unknown GPU is treated as an H100, and the flags override any of the values.
static Machine describe_machine(const PlanConfig* c, const char* gpu_name, int ranks) {
    const double memory = (double)device_bytes_available() * job.local_size / ranks;
    const double flops = 2e11 * (double)sysconf(_SC_NPROCESSORS_ONLN) / ranks;
    Machine m = {"CPU", NULL, false, memory, 0, flops, 5e9, 5e9, ranks};
    if (is_for_gpu(c)) {
        const GpuSpec* known = find_gpu(gpu_name);
        const GpuSpec* gpu = known ? known : find_gpu("H100");
        m = (Machine){
            .name = known ? known->name : "GPU",
            .gpu = gpu,
            .nccl = true,
            .memory = gpu->memory * 0x1p20 - CONTEXT_BYTES - GPU_RESERVED_BYTES,
            .workspace = GPU_WORKSPACE_BYTES,
            .flops = gpu_peak_flops(gpu->name),
            .link = 1e9 * gpu->link,
            .network = 5e10,
            .ranks_per_node = 8,
        };
    }
    m.memory = c->gpu_memory ? c->gpu_memory * 0x1p30 : m.memory;
    m.flops = c->gpu_tflops ? c->gpu_tflops * 1e12 : m.flops;
    m.link = c->link_gbs ? c->link_gbs * 1e9 : m.link;
    m.network = c->network_gbs ? c->network_gbs * 1e9 : m.network;
    m.ranks_per_node = c->gpus_per_node > 0 ? c->gpus_per_node : m.ranks_per_node;
    return m;
}

static bool is_in_one_node(const Machine* m, const Mesh* mesh, const Group* group) {
    return mesh->world.size <= m->ranks_per_node ||
           m->ranks_per_node % (group->stride * group->size) == 0;
}

// NCCL has about 12 MiB of buffers for each peer and channel. A channel is one of its thread
// blocks. There are up to 32 over NVLink, and 2 over PCIe or for sends between nodes.
static int64_t nccl_bytes(const Machine* m, const Mesh* mesh) {
    Group groups[MAX_COMMUNICATORS];
    const int count = m->nccl ? mesh_list_communicators(groups, mesh) : 0;
    int64_t buffers = 0;
    for (const Group* g = groups; g < groups + count; g++) {
        const int64_t channels = m->link < 1e11 ? 2 : g->uses & USE_FEW_SMS ? TRANSFER_SMS : 32;
        const int peers = g->uses & USE_ALL_TO_ALL ? g->size - 1 : g->uses & USE_SHIFT ? 1 : 0;
        const int64_t neighbours = g->uses & USE_COLLECTIVES ? min64(g->size - 1, 2) : 0;
        buffers += neighbours * channels + peers * (is_in_one_node(m, mesh, g) ? channels : 2);
    }
    return buffers * (12 << 20);
}

// ---------------------------------------------------------------------------------------------
// The speed of attention

typedef struct {
    const char* kernels;
    double pair_seconds;  // for one query and one key of one head, forward and backward
} AttentionSpeed;

// The forward pass has two matmuls. The backward pass has five, or seven if dQ has a kernel of its
// own. The rates are those published for kernels of the same design, at head sizes 64 and 128.
static AttentionSpeed attention_speed(const Config* c, const Machine* m) {
    const double matmul = 2 * (double)c->model.head_size;
    if (!m->gpu) {
        return (AttentionSpeed){"CPU", 7 * matmul / (EFFICIENCY * m->flops)};
    }
    const int64_t asked = c->device.attention;
    const bool can_use_hopper = X_IS_BF16 && m->gpu->major == 9;
    if ((asked == KERNELS_HOPPER && !can_use_hopper) || (asked == KERNELS_AMPERE && !X_IS_BF16)) {
        fail("--attention %s cannot run on the %s in " PRECISION_NAME "; use --attention auto",
             options_text(c, "attention").text, m->name);
    }
    if (asked == KERNELS_PLAIN || !X_IS_BF16) {  // shared memory limits them; the rate is a guess
        return (AttentionSpeed){"plain", 9 * matmul / (0.1 * 1e12 * m->gpu->fp32)};
    }
    const bool wide = c->model.head_size > 64;
    const double padded_matmul = wide ? 2 * 128 : 2 * 64;
    if (asked != KERNELS_AMPERE && can_use_hopper) {  // FlashAttention-3
        const double forward = (wide ? 0.67 : 0.50) * m->flops;
        const double backward = (wide ? 0.58 : 0.48) * (c->device.atomic_dq ? 1 : 0.82) * m->flops;
        return (AttentionSpeed){"hopper", padded_matmul * (2 / forward + 5 / backward)};
    }
    // FlashAttention-2. Its instructions cannot reach the peak of the GPUs after Ampere and Ada.
    const double rate = m->gpu->major == 8 ? (wide ? 0.61 : 0.55) * m->flops
                                           : (wide ? 0.33 : 0.29) * fmin(m->flops, 989e12);
    return (AttentionSpeed){"ampere", padded_matmul * (c->device.atomic_dq ? 7 : 9) / rate};
}

// ---------------------------------------------------------------------------------------------
// Load balance, counted in the attention tiles of one head on one example sequence

typedef struct {
    Layout layout;
    bool balanced;    // for the balanced scheme, which also has the next
    double sent;      // the most bytes that a rank sends, over what it would send in a ring
    double busiest;   // the tiles of the busiest rank: what the all-gather scheme waits for
    double lockstep;  // the slowest rank's tiles, summed over the steps: what a ring waits for
} Balance;

typedef struct {
    char flags[128];
    int64_t dp, memory, nccl_bytes, cp_bytes;
    double imbalance, seconds;
    bool fits;
} Plan;

typedef struct {
    const Config* asked;
    MeasureModel* measure;
    Machine machine;
    int ranks;
    AttentionSpeed attention;

    Batch example;
    Mask mask;
    int32_t* table;      // memory for the token table of each layout in turn
    double ideal_tiles;  // if every tile of the example were full
    Balance* balances;   // that have been counted, because many plans have the same layout
    int balance_count;

    Plan* plans;
    int count;
} Planner;

enum { EOT = 1 };

// Under --doc-mask, the documents have from 1 to twice --doc-length tokens.
static void make_example(Planner* p) {
    const int64_t length = p->asked->data.seq_len;
    const int64_t document = p->asked->data.doc_mask ? p->asked->plan.doc_length : 0;
    p->example = batch_create(1, length + 2 * (int64_t)p->ranks);  // with any layout's padding
    for (int64_t i = 0; document && i < length; i += 1 + (int64_t)(hash64(0, i) % (2 * document))) {
        p->example.inputs[i] = EOT;
    }
    batch_end_sequence(&p->example, 0, length, EOT);
    p->mask = (Mask){p->example.document_start, p->asked->model.window};
    for (int64_t i = 0; i < length; i++) {
        p->ideal_tiles += (double)(i + 1 - mask_earliest_key(p->mask, i)) / (TILE * TILE);
    }
}

// In a ring of more than 16 ranks, only 16 are counted, spread evenly.
static Balance count_balance(Planner* p, Layout layout) {
    enum { MAX_SAMPLED = 16 };
    const int sampled = (int)min64(layout.ranks, MAX_SAMPLED);
    double totals[MAX_SAMPLED] = {0};
    Balance balance = {layout, .sent = 1};
    layout.table = p->table;
    layout_assign_tokens(&layout);
    p->table = layout.table;
    for (int step = 0; step < layout.ranks; step++) {
        double slowest = 0;
        for (int i = 0; i < sampled; i++) {
            const int rank = (int)(i * (layout.ranks - 1) / max64(1, sampled - 1));
            const int owner = (rank - step + layout.ranks) % layout.ranks;
            const double tiles = (double)mask_count_tiles(p->mask, layout_tokens_of(&layout, rank),
                                                          layout_tokens_of(&layout, owner));
            totals[i] += tiles;
            slowest = fmax(slowest, tiles);
            balance.busiest = fmax(balance.busiest, totals[i]);
        }
        balance.lockstep += slowest;
    }
    return balance;
}

// This layout depends on the whole micro-batch, which here is the example repeated. Its ranks have
// almost the same work, so of more than 16 only the first and the last are counted. Of a huge
// micro-batch, only the sequences in the first 1M tokens are.
static Balance count_balanced(const Planner* p, Layout layout) {
    const int64_t length = p->asked->data.seq_len;
    layout.tokens /= layout.sequences;
    layout.sequences = min64(layout.sequences, ceil_div(1 << 20, layout.length));
    layout.tokens *= layout.sequences;
    Batch batch = batch_create(layout.sequences, layout.length);
    for (int64_t s = 0; s < layout.sequences; s++) {
        memcpy(batch.inputs + s * layout.length, p->example.inputs, length * sizeof(int32_t));
        batch_end_sequence(&batch, s, length, EOT);
    }
    const Mask mask = {batch.document_start, p->mask.window};
    const Shards shards = balanced_assign_tokens(&layout, mask);
    Balance balance = {layout, true};
    Exchange e = {0};
    const int stride = layout.ranks > 16 ? layout.ranks - 1 : 1;
    for (int rank = 0; rank < layout.ranks; rank += stride) {
        balanced_find_keys(&e, &layout, shards, mask, rank);
        const int64_t tiles =
            mask_count_tiles(mask, e.own, e.own) + mask_count_tiles(mask, e.own, e.fetched);
        balance.busiest = fmax(balance.busiest, (double)tiles / (double)layout.sequences);
        balance.sent = fmax(balance.sent, balanced_share_sent(&e, layout.ranks));
    }
    free(e.tokens);
    free(e.routes);
    free(shards.list);
    batch_free(&batch);
    return balance;
}

static Balance balance_of(Planner* p, Layout layout, bool balanced) {
    if (!balanced) {
        layout.tokens /= layout.sequences;
        layout.sequences = 1;
    }
    for (int i = 0; i < p->balance_count; i++) {
        const Layout* other = &p->balances[i].layout;
        if (other->kind == layout.kind && other->ranks == layout.ranks &&
            other->length == layout.length && p->balances[i].balanced == balanced) {
            return p->balances[i];
        }
    }
    p->balances = HOST_RESIZE(p->balances, Balance, p->balance_count + 1);
    return p->balances[p->balance_count++] =
               (balanced ? count_balanced(p, layout) : count_balance(p, layout));
}

// ---------------------------------------------------------------------------------------------
// One plan

static double transfer_seconds(const Machine* m, const Mesh* mesh, const Group* group, double bytes,
                               double count) {
    const double rate = is_in_one_node(m, mesh, group) ? m->link : m->network;
    return group->size > 1 ? bytes / rate + count * LATENCY : 0;
}

static bool has_ring_steps(const ParallelConfig* p) {
    return !uses_all_gather(p) && !is_balanced(p);
}

// `tiles` is what the slowest rank computes for each head. Only the transfers of K and V overlap
// the computation, and the ring's last transfer does not.
static double micro_batch_seconds(const Planner* p, const Config* c, const Mesh* mesh,
                                  const ModelSize* size, double tiles) {
    const Machine* m = &p->machine;
    const double rate = EFFICIENCY * m->flops;
    const double tokens = (double)size->layout.tokens / mesh->ulysses.size;
    const double recompute_cost = (double[]){1, 1.02, 1.25}[c->parallel.recompute];
    const double linear = size->flops_per_token * tokens / mesh->tp.size * recompute_cost / rate;

    const double attention = tiles * size->heads * TILE * TILE * p->attention.pair_seconds;

    const int sends = mesh->ring.size - 1;
    const double ring =
        transfer_seconds(m, mesh, &mesh->ring, (double)size->ring_bytes, 3.0 * sends);
    const double overlapped = !has_ring_steps(&c->parallel)
                                  ? fmin(ring / 2, attention / mesh->ring.size)
                                  : fmin(ring * (1 - 0.5 / fmax(1, sends)), attention);
    // Ulysses sends QKV and the output, and then dout, delta and dQKV.
    const double ulysses =
        transfer_seconds(m, mesh, &mesh->ulysses, (double)size->ulysses_bytes, 5);

    // TP has four all-reduces in a layer, each counted as a reduce-scatter and an all-gather.
    const double tp_count = 8 + (c->parallel.sp ? 2 : 0) + (c->parallel.recompute == 2 ? 2 : 0);
    const double tp_bytes =
        tokens * (double)c->model.channels * sizeof(floatX) * (1 - 1.0 / mesh->tp.size);
    const double tp = transfer_seconds(m, mesh, &mesh->tp, tp_count * tp_bytes, tp_count);
    return linear + (double)c->model.layers * (attention + ring - overlapped + ulysses + tp);
}

static void write_flags(Plan* plan, const Config* config) {
    const ParallelConfig* p = &config->parallel;
    FILE* out = fmemopen(plan->flags, sizeof plan->flags, "w");
    fprintf(out, "--cp %ld", p->cp);
    if (p->cp > 1) {
        const char* flag = p->cp_scheme == SCHEME_RING ? "cp-layout" : "cp-scheme";
        fprintf(out, " --%s %s", flag, options_text(config, flag).text);
    }
    if (p->cp > 1 && p->cp_scheme == SCHEME_MEGATRON && p->cp_comm == CP_COMM_P2P) {
        fputs(" --cp-comm p2p", out);
    }
    if (p->ulysses > 1 && p->ulysses < p->cp) {
        fprintf(out, " --ulysses %ld", p->ulysses);
    }
    if (p->tp > 1) {
        fprintf(out, " --tp %ld%s", p->tp, p->sp ? " --sp" : "");
    }
    fprintf(out, " -z %ld -r %ld", p->zero, p->recompute);
    fclose(out);
}

// Ranks differ only under Ulysses, and only in their numbers of query heads and of KV heads. Those
// are within 1 and within 2 of each other, so a few bits tell the ranks apart.
static int kind_of_rank(const Config* c, const Group* ulysses) {
    const int64_t heads = c->model.heads / c->parallel.tp;
    const int64_t group = c->model.heads / c->model.kv_heads;
    const int64_t first = ulysses->rank * heads / ulysses->size;
    const int64_t last = (ulysses->rank + 1) * heads / ulysses->size - 1;
    return (int)((last - first) % 2 * 4 + (last / group - first / group) % 4);
}

static Plan evaluate(Planner* p, const Config* c) {
    const ParallelConfig* parallel = &c->parallel;
    Mesh mesh = mesh_make(0, p->ranks, parallel);
    const int64_t micro_batches =
        ceil_div(sequences_per_step(&c->data), c->data.batch * mesh.dp.size);
    const double bytes_per_parameter =
        (parallel->zero ? 4.0 + sizeof(floatX) : 8) * (1 - 1.0 / mesh.replicas.size) / mesh.tp.size;
    Plan plan = {.dp = mesh.dp.size, .nccl_bytes = nccl_bytes(&p->machine, &mesh)};

    bool measured[8] = {0};
    for (mesh.ulysses.rank = 0; mesh.ulysses.rank < mesh.ulysses.size; mesh.ulysses.rank++) {
        const int kind = kind_of_rank(c, &mesh.ulysses);
        if (measured[kind]) {
            continue;
        }
        measured[kind] = true;
        ModelSize size = p->measure(c, &mesh);
        const Balance balance = balance_of(p, size.layout, is_balanced(parallel));
        const double tiles = has_ring_steps(parallel) ? balance.lockstep : balance.busiest;
        size.ring_bytes = llround((double)size.ring_bytes * balance.sent);
        const double ideal = p->ideal_tiles * (double)c->model.heads * mesh.dp.size / p->ranks;
        const double seconds =
            (double)micro_batches *
                micro_batch_seconds(p, c, &mesh, &size, tiles * (double)c->data.batch) +
            transfer_seconds(&p->machine, &mesh, &mesh.replicas,
                             bytes_per_parameter * (double)size.parameters, 1);
        const int64_t bytes = size.parameter_bytes + size.activation_bytes;
        const int64_t sent = (size.ring_bytes + size.ulysses_bytes) * c->model.layers;
        plan.memory = max64(plan.memory, bytes + (int64_t)p->machine.workspace);
        plan.cp_bytes = max64(plan.cp_bytes, sent * micro_batches);
        plan.imbalance = fmax(plan.imbalance, tiles * size.heads / ideal);
        plan.seconds = fmax(plan.seconds, seconds);
    }
    plan.fits = (double)(plan.memory + plan.nccl_bytes) <= p->machine.memory;
    write_flags(&plan, c);
    return plan;
}

// ---------------------------------------------------------------------------------------------
// All plans

// Adds the layout if it is valid. Under --plan, it must also agree with the flags that were given.
static void try_layout(Planner* p, ParallelConfig layout) {
    static const char* const flags[] = {"cp", "cp-scheme", "cp-layout", "ulysses",
                                        "tp", "sp",        "zero",      "recompute"};
    Config c = *p->asked;
    c.parallel = layout;
    for (int i = 0; c.plan.ranks && i < COUNT(flags); i++) {
        if (options_given(&c, flags[i]) &&
            strcmp(options_text(&c, flags[i]).text, options_text(p->asked, flags[i]).text) != 0) {
            return;
        }
    }
    Error error = parallel_config_resolve(&c.parallel, &c.model, p->ranks);
    error = error ? error : data_config_resolve(&c.data, &c.model, &c.parallel, p->ranks);
    if (!error) {
        p->plans = HOST_RESIZE(p->plans, Plan, p->count + 1);
        p->plans[p->count++] = evaluate(p, &c);
    }
    free(error);
}

static void try_memory_options(Planner* p, ParallelConfig layout, int scheme, LayoutKind kind) {
    layout.cp_scheme = scheme;
    layout.cp_layout = kind;
    // With only one replica, ZeRO-1 changes nothing. It is then listed only if it was asked for.
    const bool with_zero = layout.tp < p->ranks || p->asked->parallel.zero;
    for (layout.sp = 0; layout.sp <= (layout.tp > 1); layout.sp++) {
        for (layout.zero = 0; layout.zero <= with_zero; layout.zero++) {
            for (layout.recompute = 0; layout.recompute <= 2; layout.recompute++) {
                try_layout(p, layout);
            }
        }
    }
}

// Megatron's p2p form is the zigzag ring, so it is not listed separately.
static void try_schemes(Planner* p, ParallelConfig layout) {
    if (layout.ulysses == layout.cp) {
        try_memory_options(p, layout, layout.cp > 1 ? SCHEME_ULYSSES : SCHEME_RING, LAYOUT_ZIGZAG);
        return;
    }
    try_memory_options(p, layout, SCHEME_RING, LAYOUT_CONTIGUOUS);
    try_memory_options(p, layout, SCHEME_RING, LAYOUT_ZIGZAG);
    try_memory_options(p, layout, SCHEME_RING, LAYOUT_STRIPED);
    try_memory_options(p, layout, SCHEME_MEGATRON, LAYOUT_ZIGZAG);
    try_memory_options(p, layout, SCHEME_BALANCED, LAYOUT_ZIGZAG);
}

// The plans that fit come first, fastest first. The others follow, smallest first.
static int compare_plans(const void* first, const void* second) {
    const Plan* a = first;
    const Plan* b = second;
    if (a->fits != b->fits) {
        return a->fits ? -1 : 1;
    }
    const int64_t more_bytes = a->memory + a->nccl_bytes - b->memory - b->nccl_bytes;
    if (a->seconds != b->seconds && (a->fits || more_bytes == 0)) {
        return a->seconds < b->seconds ? -1 : 1;
    }
    return more_bytes != 0 ? (more_bytes < 0 ? -1 : 1) : strcmp(a->flags, b->flags);
}

static Planner make_plans(const Config* asked, MeasureModel* measure, Machine machine, int ranks) {
    Planner p = {asked, measure, machine, ranks, attention_speed(asked, &machine)};
    make_example(&p);
    ParallelConfig layout = asked->parallel;
    for (layout.tp = 1; layout.tp <= asked->model.kv_heads; layout.tp++) {
        for (layout.cp = 1; layout.cp * layout.tp <= ranks; layout.cp++) {
            const int64_t most = ranks % (layout.cp * layout.tp) == 0 ? asked->model.heads : 0;
            for (layout.ulysses = 1; layout.ulysses <= most; layout.ulysses++) {
                if (layout.cp % layout.ulysses == 0) {
                    try_schemes(&p, layout);
                }
            }
        }
    }
    batch_free(&p.example);
    free(p.table);
    free(p.balances);
    if (p.count == 0) {
        fail("no layout of %d ranks agrees with the flags that were given; leave some out", ranks);
    }
    qsort(p.plans, p.count, sizeof(Plan), compare_plans);
    return p;
}

// Returns the steps of -x, or else of one epoch if the training data is here, or else 0.
static int64_t steps_of_run(const Config* c) {
    if (c->optimizer.steps != UNSET || !c->data.train) {
        return max64(c->optimizer.steps, 0);
    }
    TokenStream train;
    Error missing = tokens_open(&train, c->data.train);
    const int64_t steps = missing ? 0 : max64(1, (train.count - 1) / c->data.tokens_per_step);
    tokens_close(&train);
    free(missing);
    return steps;
}

static void print_table(const Planner* p, double steps) {
    enum { BEST = 10 };
    const bool all = p->asked->plan.all_layouts;
    ShortText (*size)(double) = all ? text_exact : text_bytes;
    const int width = all ? 14 : 9;
    say("%8s %*s %*s %*s %7s %5s %10s  %s", "step, s", width, "memory", width, "+ NCCL", width,
        "CP sends", "balance", "DP", "run", "flags");
    for (const Plan* plan = p->plans; plan < p->plans + (all ? p->count : min64(p->count, BEST));
         plan++) {
        say("%8.3g %*s %*s %*s %7.2f %5ld %10s  %s%s", plan->seconds, width,
            size((double)plan->memory).text, width, size((double)plan->nccl_bytes).text, width,
            size((double)plan->cp_bytes).text, plan->imbalance, plan->dp,
            text_duration(steps * plan->seconds).text, plan->flags,
            plan->fits ? "" : "  (does not fit)");
    }
    if (!all && p->count > BEST) {
        say("These are the best %d of %d layouts; --all-layouts lists them all.", BEST, p->count);
    }
}

void plan_print(const Config* c, MeasureModel* measure) {
    if (c->plan.gpu && !find_gpu(c->plan.gpu)) {
        const char* names = GPUS[0].name;
        for (int i = 1; i < COUNT(GPUS); i++) {
            names = text_format("%s, %s", names, GPUS[i].name);
        }
        fail("--gpu takes %s; for another GPU, give --gpu-memory and --gpu-tflops", names);
    }
    const int ranks = (int)c->plan.ranks;
    const Machine m = describe_machine(&c->plan, c->plan.gpu, ranks);
    const Planner p = make_plans(c, measure, m, ranks);
    const int64_t steps = steps_of_run(c);
    say("A step of %ld x %ld tokens (-d), in " PRECISION_NAME ", on %d x %s with %s free each.",
        sequences_per_step(&c->data), c->data.seq_len, ranks, m.name, text_bytes(m.memory).text);
    if (steps > 0) {
        say("The run has %ld step%s.", steps, steps == 1 ? "" : "s");
    } else {
        say("The run is taken to be a billion tokens; -x or -i gives its length.");
    }
    say("Memory and CP's sends are exact, for the largest rank. Balance is attention's work / the "
        "ideal.\n"
        "Times are an estimate, not a measurement. They assume the %s attention kernels, %.0f%% "
        "of\n"
        "%sFLOP/s elsewhere, %sB/s in a node of %ld, and %sB/s between nodes.\n",
        p.attention.kernels, 100 * EFFICIENCY, text_count(m.flops).text, text_count(m.link).text,
        m.ranks_per_node, text_count(m.network).text);
    print_table(&p, steps > 0 ? (double)steps : 1e9 / (double)c->data.tokens_per_step);

    say("\n%s%s:",
        p.plans->fits ? "The command for the first"
                      : "None fits: use more ranks, or lower -b or -t. The smallest",
        c->data.train ? "" : ", with the training data's path in DATA");
    char launcher[32];
    snprintf(launcher, sizeof launcher, "mpirun -np %d ", ranks);
    say("%s%s%s -d %ld %s", ranks > 1 ? launcher : "", c->command,
        c->data.train ? "" : " -i \"$DATA\"", c->data.tokens_per_step, p.plans->flags);
    free(p.plans);
}

void plan_fail_to_fit(const Config* c, MeasureModel* measure, int64_t bytes) {
    const DeviceInfo device = device_info();
    Machine machine = describe_machine(&c->plan, device.is_gpu ? device.name : NULL, job.size);
    // The workspace is already allocated. So are NCCL's buffers, but another layout has its own.
    const Mesh mesh = mesh_make(job.rank, job.size, &c->parallel);
    const double available = (double)device_bytes_available();
    machine.nccl &= device.ranks == 1;
    machine.memory = available + (double)nccl_bytes(&machine, &mesh);
    machine.workspace = 0;
    const Plan best = *make_plans(c, measure, machine, job.size).plans;
    fail("this run needs %s per rank, but a rank can have %s; %s %s, which needs %s%s",
         text_bytes((double)bytes).text, text_bytes(available).text,
         best.fits ? "the best layout that fits is" : "the smallest layout is", best.flags,
         text_bytes((double)best.memory).text,
         best.fits ? "" : ", so lower -b or -t, or see what more ranks need with --plan RANKS");
}
