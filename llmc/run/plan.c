#include "plan.h"

#include <math.h>
#include <unistd.h>

#include "balance.h"
#include "llmc/system/gpus.h"
#include "llmc/system/job.h"
#include "settings.h"

#define EFFICIENCY 0.4  // of the peak, in matrix products and attention alike
#define LATENCY 1e-5    // seconds for a transfer to start

typedef struct {
    const char* name;
    double memory, workspace;  // bytes that a rank can have, and that its back end takes of them
    double flops;
    double link, network;  // bytes a second: within a node of `node` ranks, and between nodes
    int64_t node;
} Machine;

typedef struct {
    char flags[128];
    int64_t dp, memory, cp_bytes;
    double balance, seconds;
    bool fits;
} Plan;

typedef struct {
    Machine machine;
    MeasureModel* measure;
    Row row;
    int ranks;
    Options trial;
    Plan* plans;
    int count;
} Planner;

// The driver, the libraries and NCCL take some of a GPU's memory. An unknown GPU is taken for an
// H100.
static Machine gpu_machine(const GpuModel* known) {
    const GpuModel* model = known ? known : gpu_model("H100");
    return (Machine){
        .name = known ? model->name : "GPU",
        .memory = (0.95 * model->memory - 1.5) * 0x1p30,
        .workspace = GPU_WORKSPACE_BYTES,
        .flops = gpu_peak_flops(model),
        .link = 1e9 * model->link,
        .network = 5e10,
        .node = 8,
    };
}

static Machine this_cpu(int ranks) {
    return (Machine){
        .name = "CPU",
        .memory = (double)device_bytes_available() * job_local_size() / ranks,
        .flops = 2e11 * (double)sysconf(_SC_NPROCESSORS_ONLN) / ranks,
        .link = 5e9,
        .network = 5e9,
        .node = ranks,
    };
}

static Machine describe_machine(const Options* o, const char* gpu, int ranks) {
    const bool on_gpus = gpu || o->gpu_memory || o->gpu_tflops || backend_is_gpu();
    Machine m = on_gpus ? gpu_machine(gpu ? gpu_model(gpu) : NULL) : this_cpu(ranks);
    m.memory = o->gpu_memory ? o->gpu_memory * 0x1p30 : m.memory;
    m.flops = o->gpu_tflops ? o->gpu_tflops * 1e12 : m.flops;
    m.link = o->link_gbs ? o->link_gbs * 1e9 : m.link;
    m.network = o->network_gbs ? o->network_gbs * 1e9 : m.network;
    m.node = o->gpus_per_node > 0 ? o->gpus_per_node : m.node;
    return m;
}

// ---------------------------------------------------------------------------------------------
// One layout

static double sending(const Planner* p, const Group* group, double bytes, double transfers) {
    const Machine* m = &p->machine;
    const bool in_a_node = p->ranks <= m->node || m->node % (group->stride * group->size) == 0;
    return group->size > 1 ? bytes / (in_a_node ? m->link : m->network) + transfers * LATENCY : 0;
}

// A micro-batch's seconds, given its slowest rank's tiles for each head. Only a ring's transfers
// hide behind the computation, and not its last.
static double micro_batch_seconds(const Planner* p, const Mesh* mesh, const ModelSize* size,
                                  double tiles) {
    const Options* o = &p->trial;
    const double rate = EFFICIENCY * p->machine.flops;
    const double tokens = (double)size->layout.tokens / mesh->ulysses.size;
    const int head_size = (int)(o->channels / o->heads);
    const double again[] = {1, 1.02, 1.25};  // what -r adds to the layers that are not attention
    const double others = size->token_flops * tokens / mesh->tp.size * again[o->recompute] / rate;

    const double a_pair = attention_flops(head_size, false) + attention_flops(head_size, true);
    const double attention = tiles * size->heads * TILE * TILE * a_pair / rate;
    const int members = mesh->ring.size;
    const double ring = sending(p, &mesh->ring, (double)size->ring_bytes, 3.0 * (members - 1));
    const double hidden = o->cp_scheme == SCHEME_MEGATRON
                              ? fmin(ring / 2, attention / members)
                              : fmin(ring * (1 - 0.5 / fmax(1, members - 1)), attention);
    const double ulysses = sending(p, &mesh->ulysses, (double)size->ulysses_bytes, 9);
    const double halves = 8 + (o->sp ? 2 : 0) + (o->recompute == 2 ? 2 : 0);  // of all-reduces
    const double half = tokens * (double)o->channels * sizeof(floatX) * (1 - 1.0 / mesh->tp.size);
    const double tp = sending(p, &mesh->tp, halves * half, halves);
    return others + (double)o->layers * (attention + ring - hidden + ulysses + tp);
}

static void write_flags(Plan* plan, const Options* o) {
    FILE* out = fmemopen(plan->flags, sizeof plan->flags, "w");
    fprintf(out, "--cp %d", (int)o->cp);
    if (o->cp > 1 && o->ulysses == o->cp) {
        fprintf(out, " --cp-scheme ulysses");
    } else if (o->cp > 1) {
        const char* flag = o->cp_scheme == SCHEME_RING ? "cp-layout" : "cp-scheme";
        fprintf(out, " --%s %s", flag, options_text(o, flag).text);
    }
    if (o->ulysses > 1 && o->ulysses < o->cp) {
        fprintf(out, " --ulysses %d", (int)o->ulysses);
    }
    if (o->tp > 1) {
        fprintf(out, " --tp %d%s", (int)o->tp, o->sp ? " --sp" : "");
    }
    fprintf(out, " -z %d -r %d", (int)o->zero, (int)o->recompute);
    fclose(out);
}

// Fails if the trial is no legal layout.
static void add_plan(void* planner) {
    Planner* p = planner;
    Options* o = &p->trial;
    settings_resolve_layout(o, p->ranks);
    Mesh mesh = mesh_make(o, 0, p->ranks);
    const double micro_batches =
        (double)ceil_div(o->tokens_per_step / o->seq_len, o->batch * mesh.dp.size);
    const double gradients =
        (o->zero ? 4.0 + sizeof(floatX) : 8) * (1 - 1.0 / mesh.replicas.size) / mesh.tp.size;
    Plan plan = {.dp = mesh.dp.size};

    // Only Ulysses' ranks differ, and only where the heads do not divide.
    const int kinds = o->kv_heads / o->tp % o->ulysses ? mesh.ulysses.size : 1;
    for (mesh.ulysses.rank = 0; mesh.ulysses.rank < kinds; mesh.ulysses.rank++) {
        const ModelSize size = p->measure(o, &mesh);
        const Balance b = balance_count(&p->row, size.layout);
        const double tiles = o->cp_scheme == SCHEME_MEGATRON ? b.busiest : b.in_step;
        const double seconds =
            micro_batches * micro_batch_seconds(p, &mesh, &size, tiles * (double)o->batch) +
            sending(p, &mesh.replicas, gradients * (double)size.parameters, 1);
        plan.memory = max64(plan.memory, size.parameter_bytes + size.activation_bytes +
                                             (int64_t)p->machine.workspace);
        plan.cp_bytes = max64(plan.cp_bytes, (size.ring_bytes + size.ulysses_bytes) * o->layers *
                                                 (int64_t)micro_batches);
        plan.balance = fmax(plan.balance, tiles / b.ideal * size.heads *
                                              (double)(o->ulysses * o->tp) / (double)o->heads);
        plan.seconds = fmax(plan.seconds, seconds);
    }
    plan.fits = (double)plan.memory <= p->machine.memory;
    write_flags(&plan, o);
    p->plans = host_resize(p->plans, (p->count + 1) * (int64_t)sizeof(Plan));
    p->plans[p->count++] = plan;
}

// ---------------------------------------------------------------------------------------------
// All of them

// Under --plan, a flag that was given keeps its value.
static bool is_allowed(const Options* trial, const Options* asked) {
    static const char* const flags[] = {"cp", "cp-scheme", "cp-layout", "ulysses",
                                        "tp", "sp",        "zero",      "recompute"};
    for (int i = 0; asked->plan && i < COUNT(flags); i++) {
        if (options_given(asked, flags[i]) &&
            strcmp(options_text(trial, flags[i]).text, options_text(asked, flags[i]).text) != 0) {
            return false;
        }
    }
    return true;
}

// Megatron's p2p is the zigzag ring, and so is not listed again.
static void add_plans_of_mesh(Planner* p, const Options* asked) {
    Options* o = &p->trial;
    const int inners = o->ulysses == o->cp ? 1 : 4;  // the three layouts, and the all-gather
    for (int i = 0; i < inners * 2 * 2 * 3; i++) {
        const int inner = (i / 12 + LAYOUT_ZIGZAG) % 4;
        o->cp_scheme = inners == 1 && o->cp > 1 ? SCHEME_ULYSSES
                       : inner < 3              ? SCHEME_RING
                                                : SCHEME_MEGATRON;
        o->cp_layout = inner < 3 ? inner : LAYOUT_ZIGZAG;
        o->sp = i / 6 % 2;
        o->zero = i / 3 % 2;
        o->recompute = i % 3;
        if ((o->tp > 1 || !o->sp) && (o->tp < p->ranks || !o->zero) && is_allowed(o, asked)) {
            attempt(add_plan, p);
        }
    }
}

// Of those that fit the fastest comes first, and of the others the smallest.
static int compare_plans(const void* first, const void* second) {
    const Plan* a = first;
    const Plan* b = second;
    if (a->fits != b->fits) {
        return a->fits ? -1 : 1;
    }
    if (a->seconds != b->seconds && (a->fits || a->memory == b->memory)) {
        return a->seconds < b->seconds ? -1 : 1;
    }
    return a->memory != b->memory ? (a->memory < b->memory ? -1 : 1) : strcmp(a->flags, b->flags);
}

static Planner make_plans(const Options* asked, MeasureModel* measure, Machine machine, int ranks) {
    const Row row = balance_row(asked->seq_len, 2 * (int64_t)ranks, asked->window,
                                asked->doc_mask ? asked->doc_length : 0);
    Planner p = {machine, measure, row, ranks, *asked};
    Options* o = &p.trial;
    o->cp_comm = TRANSPORT_ALL_GATHER;
    for (o->tp = 1; o->tp <= o->kv_heads; o->tp++) {
        for (o->cp = 1; o->cp * o->tp <= ranks; o->cp++) {
            for (int64_t u = 1; ranks % (o->cp * o->tp) == 0 && u <= min64(o->cp, o->heads); u++) {
                o->ulysses = u;
                add_plans_of_mesh(&p, asked);
            }
        }
    }
    balance_free(&p.row);
    if (p.count == 0) {
        fail("no layout of %d ranks has the flags that were given; leave some out", ranks);
    }
    qsort(p.plans, p.count, sizeof(Plan), compare_plans);
    return p;
}

void plan_print(const Options* o, MeasureModel* measure) {
    if (o->gpu && !gpu_model(o->gpu)) {
        fail("--gpu takes %s; for another, give --gpu-memory and --gpu-tflops", gpu_model_names());
    }
    const Planner p =
        make_plans(o, measure, describe_machine(o, o->gpu, (int)o->plan), (int)o->plan);
    const Machine* m = &p.machine;
    say("A step of %" PRId64 " x %" PRId64 " tokens (-d), in " PRECISION_NAME
        ", on %d x %s with %s each.",
        o->tokens_per_step / o->seq_len, o->seq_len, p.ranks, m->name, text_bytes(m->memory).text);
    say("Memory and the bytes that attention sends are exact, for the largest rank. Balance is its "
        "tiles over\nthe ideal. Seconds are an estimate, at %.0f%% of %sFLOP/s, %sB/s within a "
        "node of %d and %sB/s beyond.\n",
        100 * EFFICIENCY, text_count(m->flops).text, text_count(m->link).text, (int)m->node,
        text_count(m->network).text);
    say("%9s %10s %14s %8s %5s  %s", "~seconds", "memory", "bytes sent", "balance", "DP", "flags");
    for (const Plan* plan = p.plans; plan < p.plans + p.count; plan++) {
        say("%9.3g %10s %14" PRId64 " %8.2f %5d  %s%s", plan->seconds,
            text_bytes((double)plan->memory).text, plan->cp_bytes, plan->balance, (int)plan->dp,
            plan->flags, plan->fits ? "" : "  (does not fit)");
    }
    say("\n%s\nmpirun -np %d %s%s -d %" PRId64 " %s",
        p.plans->fits ? "The first, to paste:"
                      : "None fits: take more ranks, or lower -b or -t. The smallest:",
        p.ranks, options_command(o), o->train ? "" : " -i DATA", o->tokens_per_step,
        p.plans->flags);
    free(p.plans);
}

void plan_refuse(const Options* o, MeasureModel* measure, int64_t bytes) {
    Machine machine = describe_machine(o, backend_is_gpu() ? backend_describe() : NULL, job_size());
    machine.memory = (double)device_bytes_available();
    machine.workspace = 0;  // it is taken already
    const Plan best = *make_plans(o, measure, machine, job_size()).plans;
    fail("this run needs %s on a rank, and a rank can have %s; %s %s, which needs %s%s",
         text_bytes((double)bytes).text, text_bytes(machine.memory).text,
         best.fits ? "the best layout that fits is" : "the smallest layout is", best.flags,
         text_bytes((double)best.memory).text,
         best.fits ? "" : ", so lower -b or -t, or see what more ranks need with --plan RANKS");
}
