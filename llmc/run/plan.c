// Lists the ways to divide a run among its ranks. A run takes the plainest of those that are about
// as fast as the best, and --plan prints them, best first.
#include "plan.h"

#define CLOSE_ENOUGH 1.05  // of the best layout's time

// ---------------------------------------------------------------------------------------------
// A layout as flags

static const char* const LAYOUT_FLAGS[] = {"cp",        "cp-scheme", "cp-layout", "cp-comm",
                                           "ulysses",   "tp",        "sp",        "zero",
                                           "recompute", "offload",   "loss-chunk"};

// The matmul that gives the hidden states' gradient has only (tokens, channels) outputs, and needs
// about 8K tokens to fill an H100. The logits are at most 2 GiB on a GPU, or 64M values on a CPU.
int64_t plan_default_loss_chunk(const Config* c) {
    const bool on_gpu = machine_has_gpus(&c->plan);
    const int64_t logits = on_gpu ? (2LL << 30) / c->x_bytes : 64 << 20;
    return clamp64(logits / c->model.vocab / 128 * 128, 128, on_gpu ? 8192 : 4096);
}

static Config with_layout(const Config* config, const ParallelConfig* layout) {
    Config c = *config;
    c.parallel = *layout;
    return c;
}

LayoutFlags plan_layout_flags(const Config* config, const ParallelConfig* p) {
    const Config c = with_layout(config, p);
    LayoutFlags flags;
    FILE* out = fmemopen(flags.text, sizeof flags.text, "w");
    fprintf(out, "--cp %ld", p->cp);
    if (p->cp > 1 && p->ulysses == p->cp) {
        fputs(" --cp-scheme ulysses", out);
    } else if (p->cp > 1) {
        const CpScheme* scheme = named_scheme(p);
        if (scheme != CP_SCHEMES[0]) {
            fprintf(out, " --cp-scheme %s", scheme->name);
        }
        if (scheme->layouts == ANY_LAYOUT) {
            fprintf(out, " --cp-layout %s", options_text(&c, "cp-layout").text);
        }
        if (parallel_scheme(p) != scheme) {
            fputs(" --cp-comm p2p", out);
        }
        if (p->ulysses > 1) {
            fprintf(out, " --ulysses %ld", p->ulysses);
        }
    }
    if (p->tp > 1) {
        fprintf(out, " --tp %ld%s", p->tp, p->sp ? " --sp" : "");
    }
    fprintf(out, " -z %s -r %ld", options_text(&c, "zero").text, p->recompute);
    if (p->offload != OFFLOAD_NONE) {
        fprintf(out, " --offload %s", options_text(&c, "offload").text);
    }
    if (p->loss_chunk != plan_default_loss_chunk(config)) {
        fprintf(out, " --loss-chunk %ld", p->loss_chunk);
    }
    fclose(out);
    return flags;
}

static bool agrees_with_command(const Config* asked, const ParallelConfig* layout) {
    const Config c = with_layout(asked, layout);
    for (int i = 0; i < COUNT(LAYOUT_FLAGS); i++) {
        const char* flag = LAYOUT_FLAGS[i];
        if (options_given(asked, flag) &&
            strcmp(options_text(&c, flag).text, options_text(asked, flag).text) != 0) {
            return false;
        }
    }
    return true;
}

// These three are in every layout that --plan or a run prints, so they mark a complete one.
static bool command_has_whole_layout(const Config* c) {
    return options_given(c, "cp") && options_given(c, "zero") && options_given(c, "recompute");
}

static bool is_valid(const Config* asked, ParallelConfig* layout, int ranks) {
    DataConfig data = asked->data;
    Error error = parallel_config_resolve(layout, &asked->model, ranks);
    if (!error) {
        error = data_config_resolve(&data, &asked->model, layout, ranks);
    }
    const bool resolves = !error;
    free(error);
    return resolves;
}

// ---------------------------------------------------------------------------------------------
// All layouts

// The ways to keep the blocks, from the least traffic to the most. Each is tried only if nothing
// fits with the earlier ones.
typedef enum { BLOCKS_RESIDENT, BLOCKS_SHARDED, ACTIVATIONS_ON_HOST, ALL_ON_HOST } Placement;

static Placement placement_of(const ParallelConfig* p) {
    if (p->offload != OFFLOAD_NONE) {
        return p->offload == OFFLOAD_ALL ? ALL_ON_HOST : ACTIVATIONS_ON_HOST;
    }
    return p->zero == ZERO_3 ? BLOCKS_SHARDED : BLOCKS_RESIDENT;
}

typedef struct {
    const Config* asked;
    const Machine* machine;
    Estimator* estimator;
    bool obeys_flags;     // only the layouts that agree with the command are listed
    bool adds_asked;      // so is the command's own mesh, even if its scheme has no ranks
    Placement placement;  // that is being tried
    Plan* plans;
    int count;
} Planner;

static int64_t bytes_needed(const Plan* plan) {
    return plan->memory + plan->nccl_bytes;
}

static bool fits_in(const Plan* plan, double memory) {
    return plan->fits_host && (double)bytes_needed(plan) <= memory;
}

static void try_layout(Planner* p, ParallelConfig layout) {
    const bool is_allowed = !p->obeys_flags || agrees_with_command(p->asked, &layout);
    if (is_allowed && is_valid(p->asked, &layout, p->machine->ranks)) {
        p->plans = HOST_RESIZE(p->plans, Plan, round_up(p->count + 1, 256));
        p->plans[p->count++] = estimate(p->estimator, &layout);
    }
}

// Memory flags that would change nothing are listed only if they were asked for. ZeRO needs several
// replicas, and --eval has neither an optimizer nor saved activations.
static bool has_effect(const Planner* p, const ParallelConfig* layout) {
    const ParallelConfig* asked = &p->asked->parallel;
    const bool trains = !p->asked->eval;
    if (layout->offload == OFFLOAD_ALL) {
        return true;
    }
    const bool has_replicas = layout->tp < p->machine->ranks;
    const bool zero_saves_memory = has_replicas && (trains || layout->zero == ZERO_3);
    if (layout->zero > asked->zero && !zero_saves_memory) {
        return false;
    }
    const bool saves_fewer_activations =
        layout->recompute > asked->recompute || layout->offload > asked->offload;
    return trains || !saves_fewer_activations;
}

// Offloading implies -r 2, and offloading all also implies -z 3.
static void try_memory_options(Planner* p, ParallelConfig layout) {
    layout.offload = OFFLOAD_NONE;
    if (p->placement >= ACTIVATIONS_ON_HOST) {
        layout.offload = p->placement == ALL_ON_HOST ? OFFLOAD_ALL : OFFLOAD_ACTIVATIONS;
    }
    const int64_t last_sp = layout.tp > 1 ? 1 : 0;
    const int64_t first_zero = layout.offload == OFFLOAD_ALL ? ZERO_3 : ZERO_0;
    const int64_t first_recompute = layout.offload == OFFLOAD_NONE ? 0 : 2;
    for (layout.sp = 0; layout.sp <= last_sp; layout.sp++) {
        for (layout.zero = first_zero; layout.zero <= ZERO_3; layout.zero++) {
            for (layout.recompute = first_recompute; layout.recompute <= 2; layout.recompute++) {
                if (placement_of(&layout) == p->placement && has_effect(p, &layout)) {
                    try_layout(p, layout);
                }
            }
        }
    }
}

// A scheme's p2p form is another scheme of the table, so it is not listed separately.
static void try_schemes(Planner* p, ParallelConfig layout) {
    if (layout.cp == 1) {
        layout.cp_scheme = 0;
        layout.cp_layout = LAYOUT_ZIGZAG;
        try_memory_options(p, layout);
        return;
    }
    const bool has_ring = layout.ulysses < layout.cp;
    for (layout.cp_scheme = 0; CP_SCHEMES[layout.cp_scheme]; layout.cp_scheme++) {
        const SchemeLayouts layouts = named_scheme(&layout)->layouts;
        if (has_ring == (layouts == NO_RING)) {
            continue;
        }
        for (layout.cp_layout = 0; layout.cp_layout < LAYOUT_KINDS; layout.cp_layout++) {
            if (layouts == ANY_LAYOUT || layout.cp_layout == LAYOUT_ZIGZAG) {
                try_memory_options(p, layout);
            }
        }
    }
}

static void try_meshes(Planner* p, ParallelConfig layout) {
    const ModelConfig* m = &p->asked->model;
    const int ranks = p->machine->ranks;
    if (p->adds_asked) {
        try_memory_options(p, layout);
    }
    for (layout.tp = 1; layout.tp <= m->kv_heads; layout.tp++) {
        for (layout.cp = 1; layout.cp * layout.tp <= ranks; layout.cp++) {
            if (ranks % (layout.cp * layout.tp) != 0) {
                continue;
            }
            for (layout.ulysses = 1; layout.ulysses <= m->heads; layout.ulysses++) {
                if (layout.cp % layout.ulysses == 0) {
                    try_schemes(p, layout);
                }
            }
        }
    }
}

static bool any_fits(const Planner* p) {
    for (int i = 0; i < p->count; i++) {
        if (p->plans[i].fits) {
            return true;
        }
    }
    return false;
}

// Smaller chunks of logits make slower matmuls, so they are tried only if nothing else fits.
static void try_loss_chunks(Planner* p) {
    enum { SMALL_LOSS_CHUNK = 1024 };
    ParallelConfig layout = p->asked->parallel;
    try_meshes(p, layout);
    if (!any_fits(p) && layout.loss_chunk > SMALL_LOSS_CHUNK) {
        const int count_before = p->count;
        layout.loss_chunk = SMALL_LOSS_CHUNK;
        try_meshes(p, layout);
        if (!any_fits(p)) {
            p->count = count_before;
        }
    }
}

static void try_all(Planner* p) {
    for (p->placement = BLOCKS_RESIDENT; p->placement <= ALL_ON_HOST; p->placement++) {
        if (!any_fits(p)) {
            try_loss_chunks(p);
        }
    }
}

static void planner_free(Planner* p) {
    estimator_free(p->estimator);
    free(p->plans);
}

// ---------------------------------------------------------------------------------------------
// Choosing one

// A command that names a scheme or a token layout gets that scheme, with no Ulysses added to it.
// And the scheme changes only if a rank has a few whole tiles of tokens, because the estimate
// cannot tell the schemes apart below that.
static bool may_choose(const Config* c, const ParallelConfig* p) {
    const ParallelConfig* asked = &c->parallel;
    const bool same_scheme = p->cp_scheme == asked->cp_scheme &&
                             (p->ulysses == asked->ulysses || named_scheme(p)->layouts == NO_RING);
    if (!same_scheme && (options_given(c, "cp-scheme") || options_given(c, "cp-layout"))) {
        return false;
    }
    const bool has_whole_tiles = c->data.batch * c->data.seq_len / p->cp >= 4L * TILE;
    return has_whole_tiles || (same_scheme && p->cp_layout == asked->cp_layout);
}

// After the default comes a scheme that chooses its own layout, because it stays even on any batch.
static int64_t scheme_order(const ParallelConfig* p) {
    if (named_scheme(p) == CP_SCHEMES[0] && p->cp_layout == LAYOUT_ZIGZAG) {
        return 0;
    }
    return named_scheme(p)->layouts == OWN_LAYOUT ? 1 : 2;
}

// The first of these settings in which two layouts differ decides, and the smaller one is plainer.
static bool is_plainer(const Plan* first, const Plan* second) {
    const ParallelConfig* a = &first->layout;
    const ParallelConfig* b = &second->layout;
    const int64_t settings[][2] = {
        {a->tp, b->tp},           {a->cp, b->cp},
        {a->ulysses, b->ulysses}, {scheme_order(a), scheme_order(b)},
        {a->offload, b->offload}, {a->recompute, b->recompute},
        {a->zero, b->zero},       {a->sp, b->sp},
    };
    for (int i = 0; i < COUNT(settings); i++) {
        if (settings[i][0] != settings[i][1]) {
            return settings[i][0] < settings[i][1];
        }
    }
    return first->seconds < second->seconds;
}

// Returns NULL if nothing fits.
static const Plan* choose_within(const Planner* p, double memory) {
    double best_seconds = INFINITY;
    for (const Plan* plan = p->plans; plan < p->plans + p->count; plan++) {
        if (fits_in(plan, memory) && may_choose(p->asked, &plan->layout)) {
            best_seconds = fmin(best_seconds, plan->seconds);
        }
    }
    const Plan* chosen = NULL;
    for (const Plan* plan = p->plans; plan < p->plans + p->count; plan++) {
        if (fits_in(plan, memory) && may_choose(p->asked, &plan->layout) &&
            plan->seconds <= CLOSE_ENOUGH * best_seconds && (!chosen || is_plainer(plan, chosen))) {
            chosen = plan;
        }
    }
    return chosen;
}

// The choice is for the device's usual memory, so that a few MiB more or less do not change it.
// What is free now matters only if that choice cannot run.
static const Plan* choose(const Planner* p) {
    const Plan* usual = choose_within(p, p->machine->memory);
    if (usual && usual->fits) {
        return usual;
    }
    return choose_within(p, p->machine->free_memory);
}

// Adds the layout of the run's last start, if that had as many ranks and the command agrees with
// it.
static void try_earlier_layout(Planner* p, const json_t* earlier) {
    const char* ranks = metadata_get(earlier, "ranks");
    if (!ranks || strtol(ranks, NULL, 10) != p->machine->ranks) {
        return;
    }
    Config c = *p->asked;
    for (int i = 0; i < COUNT(LAYOUT_FLAGS); i++) {
        const char* value = metadata_get(earlier, LAYOUT_FLAGS[i]);
        if (value && !options_read(&c, LAYOUT_FLAGS[i], value)) {
            return;
        }
    }
    try_layout(p, c.parallel);
}

ParallelConfig plan_choose_layout(const Config* c, const DataLoader* data, const Machine* machine,
                                  MeasureModel* measure, const json_t* earlier) {
    if (command_has_whole_layout(c)) {
        return c->parallel;
    }
    Planner p = {c, machine, estimator_create(c, data, machine, measure), .obeys_flags = true,
                 .adds_asked = true};
    try_earlier_layout(&p, earlier);
    const Plan* chosen = p.plans;
    if (!any_fits(&p)) {
        try_all(&p);
        chosen = choose(&p);
    }
    const ParallelConfig layout = chosen ? chosen->layout : c->parallel;
    planner_free(&p);
    return layout;
}

// ---------------------------------------------------------------------------------------------
// Listing them

// The plans that fit come first, fastest first. The others follow, smallest first.
static int compare_plans(const void* first, const void* second) {
    const Plan* a = first;
    const Plan* b = second;
    if (a->fits != b->fits) {
        return a->fits ? -1 : 1;
    }
    const int64_t more_bytes = bytes_needed(a) - bytes_needed(b);
    if (a->seconds != b->seconds && (a->fits || more_bytes == 0)) {
        return a->seconds < b->seconds ? -1 : 1;
    }
    if (more_bytes != 0) {
        return more_bytes < 0 ? -1 : 1;
    }
    if (is_plainer(a, b)) {
        return -1;
    }
    return is_plainer(b, a) ? 1 : 0;
}

static void list_best_first(Planner* p) {
    try_all(p);
    if (p->count == 0) {
        fail("no layout of %d ranks agrees with the flags that were given; leave some out",
             p->machine->ranks);
    }
    qsort(p->plans, p->count, sizeof(Plan), compare_plans);
}

static void print_table(const Planner* p, double steps) {
    enum { BEST = 10 };
    const bool all = p->asked->plan.all_layouts;
    ShortText (*size)(double) = all ? text_exact : text_bytes;
    const int width = all ? 14 : 9;
    say("%8s %*s %*s %*s %*s %7s %5s %10s  %s", "step, s", width, "memory", width, "+ NCCL", width,
        "host", width, "CP sends", "balance", "DP", "run", "flags");
    const int64_t shown = all ? p->count : min64(p->count, BEST);
    for (const Plan* plan = p->plans; plan < p->plans + shown; plan++) {
        say("%8.3g %*s %*s %*s %*s %7.2f %5ld %10s  %s%s", plan->seconds, width,
            size((double)plan->memory).text, width, size((double)plan->nccl_bytes).text, width,
            size((double)plan->host_bytes).text, width, size((double)plan->cp_bytes).text,
            plan->imbalance, plan->dp, text_duration(steps * plan->seconds).text,
            plan_layout_flags(p->asked, &plan->layout).text, plan->fits ? "" : "  (does not fit)");
    }
    if (!all && p->count > BEST) {
        say("These are the best %d of %d layouts; --all-layouts lists them all.", BEST, p->count);
    }
}

// Returns the steps of the run, after saying where that number is from.
static double print_length(const Config* c, const DataLoader* data) {
    int64_t steps = max64(c->optimizer.steps, 0);
    if (c->eval) {
        steps = data ? ceil_div(data->sequences, sequences_per_step(&c->data)) : 0;
    }
    if (steps > 0) {
        say("The run has %ld step%s.", steps, steps == 1 ? "" : "s");
        return (double)steps;
    }
    say("The run is taken to be a billion tokens; %s gives its length.",
        c->eval ? "-j" : "-x or -i");
    return 1e9 / (double)c->data.tokens_per_step;
}

static void print_command(const Planner* p) {
    const Config* c = p->asked;
    const bool has_data =
        c->eval ? c->data.val || wants_samples(&c->sample) : c->data.train != NULL;
    const Plan* chosen = choose(p);
    if (chosen && !command_has_whole_layout(c)) {
        say("\nFor this -d, the trainer would choose %s by itself.",
            plan_layout_flags(c, &chosen->layout).text);
    }
    say("\n%s%s:",
        any_fits(p) ? "The command for the first"
                    : "None fits: use more ranks, or lower -b or -t. The smallest",
        has_data ? "" : ", with the data's path in DATA");
    char launcher[32] = "";
    if (p->machine->ranks > 1) {
        snprintf(launcher, sizeof launcher, "mpirun -np %d ", p->machine->ranks);
    }
    const char* data_flag = c->eval ? " -j \"$DATA\"" : " -i \"$DATA\"";
    say("%s%s%s -d %ld %s", launcher, c->command, has_data ? "" : data_flag,
        c->data.tokens_per_step, plan_layout_flags(c, &p->plans->layout).text);
}

void plan_print(const Config* c, const DataLoader* data, MeasureModel* measure) {
    const Machine m = machine_for_plan(c);
    Planner p = {c, &m, estimator_create(c, data, &m, measure), .obeys_flags = true};
    list_best_first(&p);
    say("A step of %ld x %ld tokens (-d)%s, in %s, on %d x %s with %s free each.",
        sequences_per_step(&c->data), c->data.seq_len, c->eval ? ", forward only" : "",
        c->x_bytes == sizeof(bf16) ? "bf16" : "fp32", m.ranks, m.name,
        text_bytes(m.free_memory).text);
    const double steps = print_length(c, data);
    say("Memory, the host's pinned memory and CP's sends are exact, for the largest rank.\n"
        "Balance is attention's work / the ideal.\n"
        "Times are an estimate, not a measurement. They assume the %s attention kernels, %.0f%% "
        "of\n"
        "%sFLOP/s elsewhere, %sB/s in a node of %d, %sB/s between nodes and %sB/s to the host.\n",
        estimated_kernels(c, &m), 100 * EFFICIENCY, text_count(m.flops).text,
        text_count(m.link).text, m.ranks_per_node, text_count(m.network).text,
        text_count(PCIE_RATE).text);
    print_table(&p, steps);
    print_command(&p);
    planner_free(&p);
}

// The bytes that this rank's tensors may take on its device.
static double device_limit(const Config* c, const Machine* machine) {
    const double available = (double)device_bytes_available();
    if (!c->plan.gpu_memory) {
        return available;
    }
    const Mesh mesh = parallel_mesh(&c->parallel, &c->model, job.rank, job.size);
    const double taken = machine->workspace + (double)machine_nccl_bytes(machine, &mesh);
    return fmin(available, fmax(0, machine->free_memory - taken));
}

// If the choice has found nothing that fits and agrees with the command, this looks beyond it.
void plan_check_fit(const Config* c, const Machine* machine, MeasureModel* measure,
                    const ModelSize* size) {
    const int64_t bytes = size->parameter_bytes + size->activation_bytes;
    const double host_bytes = (double)machine_host_bytes(machine, bytes, size->host_bytes);
    const double available = device_limit(c, machine);
    char* problem = NULL;
    if ((double)bytes > available) {
        problem = text_format("this run needs %s per rank, but a rank can have %s",
                              text_bytes((double)bytes).text, text_bytes(available).text);
    } else if (host_bytes > machine->host_memory) {
        problem = text_format("this run needs %s of host memory per rank, but a rank can have %s",
                              text_bytes(host_bytes).text, text_bytes(machine->host_memory).text);
    } else {
        return;
    }

    if (size->cache_bytes > bytes / 10) {
        problem =
            text_format("%s, and the KV cache for a sample's %ld tokens takes %s of that", problem,
                        c->sample.context, text_bytes((double)size->cache_bytes).text);
    }

    Planner p = {c, machine, estimator_create(c, NULL, machine, measure)};
    list_best_first(&p);
    const Plan* best = p.plans;
    const char* needs =
        text_format("%s", text_bytes((double)best->memory - machine->workspace).text);
    if (best->host_bytes > 0) {
        needs = text_format("%s, and %s of host memory", needs,
                            text_bytes((double)best->host_bytes).text);
    }
    const LayoutFlags flags = plan_layout_flags(c, &best->layout);
    if (best->fits) {
        fail("%s; the best layout that fits is %s, which needs %s", problem, flags.text, needs);
    }
    if (best->host_bytes > 0) {
        needs = text_format("%s where a rank can have %s", needs,
                            text_bytes(machine->host_memory).text);
    }
    fail("%s; the smallest layout is %s, which needs %s, so lower -b or -t, or see what more ranks "
         "need with --plan RANKS",
         problem, flags.text, needs);
}
