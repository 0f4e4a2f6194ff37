// The memory and the time of one parallel layout. The memory and the bytes sent come from the
// trainer's own code, so they are exact. The time is estimated here.
#include "llmc/cuda/schedule.h"
#include "plan.h"

#define LATENCY 1e-5        // the seconds that a transfer takes to start
#define LAYER_LATENCY 1e-4  // and that the operations of one layer take to start

// Load balance, counted in the attention tiles of one head on one sequence.
typedef struct {
    Layout layout;
    int64_t window;
    const CpScheme* chooser;  // the scheme that chooses the layout, or NULL if that is fixed
    double sent;              // the share of the scheme's bytes_sent that the busiest rank sends
    double busiest;           // the tiles of the busiest rank
    double lockstep;          // the slowest rank's tiles in each step, summed over the steps
} Balance;

enum { MAX_EXAMPLES = 16 };

struct Estimator {
    const Config* config;
    const Machine* machine;
    MeasureModel* measure;
    double pair_seconds;  // for one query and one key of one head
    int64_t sequences;    // in a step

    // Each example is a batch of one sequence. They make up one or more micro-batches.
    Batch examples[MAX_EXAMPLES];
    int64_t micro_batches, micro_batch_size;
    double ideal_tiles;  // of a mean example in all layers, if every tile were full

    int32_t* table;     // memory for the token table of each layout in turn
    Balance* balances;  // that have been counted, because many plans have the same token layout
    int balance_count;
};

// ---------------------------------------------------------------------------------------------
// The speed of attention

typedef struct {
    const char* kernels;
    double forward, backward;  // seconds for one query and one key of one head
} AttentionSpeed;

// The forward pass has two matmuls. The backward pass has five, or seven if dQ has a kernel of its
// own. The rates are those published for kernels of the same design, at head sizes 64 and 128.
static AttentionSpeed attention_speed(const Config* c, const Machine* m) {
    const double matmul = 2 * (double)c->model.head_size;
    if (!m->gpu) {
        const double rate = EFFICIENCY * m->flops;
        return (AttentionSpeed){"CPU", 2 * matmul / rate, 5 * matmul / rate};
    }
    const int64_t asked = c->device.attention;
    const bool is_bf16 = c->x_bytes == sizeof(bf16);
    const bool can_use_hopper = is_bf16 && m->gpu->major == 9;
    if ((asked == KERNELS_HOPPER && !can_use_hopper) || (asked == KERNELS_AMPERE && !is_bf16)) {
        fail("--attention %s cannot run on the %s in %s; use --attention auto",
             options_text(c, "attention").text, m->name, is_bf16 ? "bf16" : "fp32");
    }
    if (asked == KERNELS_PLAIN || !is_bf16) {  // shared memory limits them; the rate is a guess
        const double rate = 0.1 * 1e12 * m->gpu->fp32;
        return (AttentionSpeed){"plain", 2 * matmul / rate, 7 * matmul / rate};
    }
    const bool wide = c->model.head_size > 64;
    const double padded = wide ? 2 * 128 : 2 * 64;
    if (asked != KERNELS_AMPERE && can_use_hopper) {  // FlashAttention-3
        const double forward = (wide ? 0.67 : 0.50) * m->flops;
        const double backward = (wide ? 0.58 : 0.48) * (c->device.atomic_dq ? 1 : 0.82) * m->flops;
        return (AttentionSpeed){"hopper", 2 * padded / forward, 5 * padded / backward};
    }
    // FlashAttention-2. Its instructions cannot reach the peak of the GPUs after Ampere and Ada.
    double rate = (wide ? 0.61 : 0.55) * m->flops;
    if (m->gpu->major != 8) {
        rate = (wide ? 0.33 : 0.29) * fmin(m->flops, 989e12);
    }
    const int backward_matmuls = c->device.atomic_dq ? 5 : 7;
    return (AttentionSpeed){"ampere", 2 * padded / rate, backward_matmuls * padded / rate};
}

const char* estimated_kernels(const Config* config, const Machine* machine) {
    return attention_speed(config, machine).kernels;
}

// ---------------------------------------------------------------------------------------------
// The examples

// The documents have from 1 to twice `mean` tokens. With 0, the sequence is one document.
static void draw_documents(Batch* example, int64_t length, int64_t mean) {
    uint32_t* marked = HOST_ALLOC(uint32_t, length + 1);
    int64_t start = 0;
    while (mean > 0 && start < length) {
        marked[start] = STARTS_DOCUMENT;
        start += 1 + (int64_t)(hash64(0, start) % (2 * mean));
    }
    batch_set_sequence(example, 0, marked, length);
    free(marked);
}

static Mask mask_of(const Estimator* e, int64_t example, int64_t window) {
    return (Mask){e->examples[example].document_start, window};
}

static double count_pairs(Mask mask, int64_t length) {
    int64_t pairs = 0;
    for (int64_t i = 0; i < length; i++) {
        pairs += i + 1 - mask_earliest_key(mask, i);
    }
    return (double)pairs;
}

// Under --doc-mask, the examples are the run's first sequences, up to about 2M tokens.
static void make_examples(Estimator* e, const DataLoader* data) {
    const Config* c = e->config;
    const int64_t length = c->data.seq_len;
    const bool uses_data = data && c->data.doc_mask && c->plan.doc_length == UNSET;
    int64_t count = 1;
    if (uses_data) {
        count = min64(clamp64((2 << 20) / length, 1, MAX_EXAMPLES), data->sequences);
    }
    e->micro_batch_size = min64(c->data.batch, count);
    e->micro_batches = count / e->micro_batch_size;
    count = e->micro_batches * e->micro_batch_size;

    const int64_t local = count_layers(&c->model, LOCAL_LAYER);
    const int64_t global = c->model.layers - local;
    double pairs = 0;
    for (int64_t n = 0; n < count; n++) {
        e->examples[n] = batch_create(1, length + 2L * e->machine->ranks);  // any layout's padding
        if (uses_data) {
            dataloader_fill(&e->examples[n], data, n, n + 1);
        } else {
            draw_documents(&e->examples[n], length, c->data.doc_mask ? c->plan.doc_length : 0);
        }
        if (local > 0) {
            pairs += (double)local * count_pairs(mask_of(e, n, c->model.window), length);
        }
        if (global > 0) {
            pairs += (double)global * count_pairs(mask_of(e, n, 0), length);
        }
    }
    e->ideal_tiles = fmax(pairs, 1) / (TILE * TILE) / (double)count;
}

Estimator* estimator_create(const Config* config, const DataLoader* data, const Machine* machine,
                            MeasureModel* measure) {
    Estimator* e = HOST_ALLOC(Estimator, 1);
    *e = (Estimator){config, machine, measure};
    const AttentionSpeed speed = attention_speed(config, machine);
    e->pair_seconds = speed.forward + (config->eval ? 0 : speed.backward);
    e->sequences = sequences_per_step(&config->data);
    if (config->eval && (data || !config->plan.ranks)) {  // without data it is a single sample
        e->sequences = min64(e->sequences, data ? data->sequences : 1);
    }
    make_examples(e, data);
    return e;
}

void estimator_free(Estimator* e) {
    for (int i = 0; i < MAX_EXAMPLES; i++) {
        batch_free(&e->examples[i]);
    }
    free(e->table);
    free(e->balances);
    free(e);
}

// ---------------------------------------------------------------------------------------------
// Load balance

// Of more ranks than this, only some are counted.
enum { MAX_SAMPLED = 16 };

// The tiles of one rank in one step of a ring, for a mean sequence of a micro-batch.
static double count_block(const Estimator* e, const Layout* layout, int64_t window,
                          int64_t micro_batch, int rank, int step) {
    const Tokens queries = layout_tokens_of(layout, rank);
    const Tokens keys = layout_tokens_of(layout, (rank - step + layout->ranks) % layout->ranks);
    int64_t tiles = 0;
    for (int64_t i = 0; i < e->micro_batch_size; i++) {
        const Mask mask = mask_of(e, micro_batch * e->micro_batch_size + i, window);
        tiles += mask_count_tiles(mask, queries, keys);
    }
    return (double)tiles / (double)e->micro_batch_size;
}

// `layout` is for one sequence, and has its table. The ranks that are counted are spread evenly.
static Balance count_fixed_layout(const Estimator* e, const Layout* layout, int64_t window,
                                  int64_t micro_batch) {
    const int sampled = (int)min64(layout->ranks, MAX_SAMPLED);
    double totals[MAX_SAMPLED] = {0};
    Balance balance = {.sent = 1};
    for (int step = 0; step < layout->ranks; step++) {
        double slowest = 0;
        for (int i = 0; i < sampled; i++) {
            const int rank = (int)(i * (layout->ranks - 1) / max64(1, sampled - 1));
            const double tiles = count_block(e, layout, window, micro_batch, rank, step);
            totals[i] += tiles;
            slowest = fmax(slowest, tiles);
            balance.busiest = fmax(balance.busiest, totals[i]);
        }
        balance.lockstep += slowest;
    }
    return balance;
}

// The mask of a whole micro-batch, in which the examples repeat if there are too few of them.
static int32_t* join_examples(const Estimator* e, const Layout* layout, int64_t micro_batch) {
    int32_t* document_start = HOST_ALLOC(int32_t, layout->sequences * layout->length);
    for (int64_t s = 0; s < layout->sequences; s++) {
        const Batch example =
            e->examples[micro_batch * e->micro_batch_size + s % e->micro_batch_size];
        const int32_t first = (int32_t)(s * layout->length);
        for (int64_t i = 0; i < layout->length; i++) {
            document_start[first + i] = first + example.document_start[i];
        }
    }
    return document_start;
}

// A scheme's own layout depends on the whole micro-batch. Of a huge one, only the sequences in the
// first 1M tokens are counted.
static Balance count_own_layout(const Estimator* e, const CpScheme* scheme, Layout layout,
                                int64_t window, int64_t micro_batch) {
    layout.sequences = min64(e->config->data.batch, ceil_div(1 << 20, layout.length));
    layout.tokens *= layout.sequences;
    int32_t* document_start = join_examples(e, &layout, micro_batch);
    const ModelConfig* model = &e->config->model;
    const bool is_all_local = count_layers(model, LOCAL_LAYER) == model->layers;
    const Mask widest = {document_start, is_all_local ? window : 0};
    const Passes passes = {e->config->x_bytes, !e->config->eval};
    const SchemeWork work =
        scheme->count_work(&layout, widest, (Mask){document_start, window}, passes);
    free(document_start);
    const double tiles = (double)work.tiles / (double)layout.sequences;
    return (Balance){.sent = work.share_sent, .busiest = tiles, .lockstep = tiles};
}

// The mean over the examples' micro-batches.
static Balance count_balance(Estimator* e, Layout layout, int64_t window, const CpScheme* chooser) {
    Balance mean = {layout, window, chooser};
    if (!chooser) {
        layout.table = e->table;
        layout_assign_tokens(&layout);
        e->table = layout.table;
    }
    for (int64_t i = 0; i < e->micro_batches; i++) {
        const Balance one = chooser ? count_own_layout(e, chooser, layout, window, i)
                                    : count_fixed_layout(e, &layout, window, i);
        mean.sent += one.sent / (double)e->micro_batches;
        mean.busiest += one.busiest / (double)e->micro_batches;
        mean.lockstep += one.lockstep / (double)e->micro_batches;
    }
    return mean;
}

static Balance balance_of(Estimator* e, Layout layout, int64_t window, const CpScheme* scheme) {
    const CpScheme* chooser = scheme->layouts == OWN_LAYOUT ? scheme : NULL;
    layout.tokens /= layout.sequences;
    layout.sequences = 1;
    for (int i = 0; i < e->balance_count; i++) {
        const Layout* other = &e->balances[i].layout;
        if (other->kind == layout.kind && other->ranks == layout.ranks &&
            other->length == layout.length && e->balances[i].window == window &&
            e->balances[i].chooser == chooser) {
            return e->balances[i];
        }
    }
    const Balance balance = count_balance(e, layout, window, chooser);
    e->balances = HOST_RESIZE(e->balances, Balance, e->balance_count + 1);
    e->balances[e->balance_count++] = balance;
    return balance;
}

// ---------------------------------------------------------------------------------------------
// The time of a step

static double transfer_seconds(const Machine* m, const Group* group, double bytes, double count) {
    const double rate = machine_has_group_in_one_node(m, group) ? m->link : m->network;
    return group->size > 1 ? bytes / rate + count * LATENCY : 0;
}

// The time to fetch one block in both passes and to put it away. Collectives and copies overlap.
static double fetch_seconds(const Machine* m, const Config* c, const Mesh* mesh,
                            const ModelSize* size) {
    const ParallelConfig* p = &c->parallel;
    const int64_t parameter_bytes = c->eval ? c->x_bytes : 2 * c->x_bytes + (int64_t)sizeof(float);
    const double partition_bytes =
        (double)(size->block_parameters * parameter_bytes) / mesh->replicas.size;
    double collectives = 0;
    if (p->zero == ZERO_3) {
        const double sent = partition_bytes * (mesh->replicas.size - 1);
        collectives = transfer_seconds(m, &mesh->replicas, sent, c->eval ? 1 : 3);
    }
    double copied = p->offload != OFFLOAD_NONE ? 2 * (double)size->block_saved_bytes : 0;
    if (p->offload == OFFLOAD_ALL) {
        copied += partition_bytes;
    }
    return fmax(collectives, copied / PCIE_RATE);
}

// The tiles that a GPU's attention could compute in the time that it takes for these. Each launch
// sets up its pieces, ends with a wave that is not full, and may leave SMs to a transfer. A launch
// is taken to have the mean work, spread evenly over its queries.
static double tiles_with_waves(const Machine* m, const ModelSize* size, const MaskSize* mask,
                               double tiles) {
    if (!m->gpu) {
        return tiles;
    }
    const double work = tiles / mask->steps;
    const double blocks = (double)(ceil_div(size->layout.tokens, BLOCK_TOKENS) * size->heads);
    const bool leaves_sms = mask->in_lockstep && m->gpu->major == 9;
    const double sms = fmax(1, m->gpu->sms - (leaves_sms ? TRANSFER_SMS : 0));
    const double time = schedule_time(blocks, work, schedule_pieces(blocks, work), sms);
    return mask->steps * time * m->gpu->sms;
}

// The attention of one layer, in which the slowest rank computes `tiles`. The transfers of K and V
// overlap it, except for the ring's last one.
static double attention_seconds(const Estimator* e, const Group* ring, const ModelSize* size,
                                const MaskSize* mask, double tiles) {
    const Machine* m = e->machine;
    const double computing = tiles_with_waves(m, size, mask, tiles) * TILE * TILE * e->pair_seconds;

    // The ring sends KV, and then KV again and dKV.
    const int sends = mask->in_lockstep ? mask->steps - 1 : ring->size - 1;
    const double sending =
        transfer_seconds(m, ring, (double)mask->ring_bytes, (e->config->eval ? 1 : 3) * sends);
    double overlapped = fmin(sending / 2, computing / ring->size);  // with the rank's own block
    if (mask->in_lockstep) {
        overlapped = fmin(sending * (1 - 0.5 / fmax(1, sends)), computing);
    }
    return computing + sending - overlapped;
}

// `attention` is the seconds of that in all layers.
static double micro_batch_seconds(const Machine* m, const Config* c, const Mesh* mesh,
                                  const ModelSize* size, double attention) {
    const ParallelConfig* p = &c->parallel;
    const double rate = EFFICIENCY * m->flops;
    const double tokens = (double)size->layout.tokens / mesh->ulysses.size;
    static const double WORK_AT_LEVEL[] = {1, 1.02, 1.25};  // of -r, for the linear layers
    const double share_of_flops = c->eval ? 1.0 / 3 : WORK_AT_LEVEL[p->recompute];
    const double linear = size->flops_per_token * tokens / mesh->tp.size * share_of_flops / rate;

    // Ulysses sends QKV and the output, and then dout, delta and dQKV.
    const double ulysses =
        transfer_seconds(m, &mesh->ulysses, (double)size->ulysses_bytes, c->eval ? 2 : 5);

    // TP has two all-reduces in each pass, each counted as a reduce-scatter and an all-gather.
    double tp_count = 4;
    if (!c->eval) {
        tp_count += 4;
        tp_count += p->sp ? 2 : 0;              // it gathers the norms' outputs again
        tp_count += p->recompute == 2 ? 2 : 0;  // it sums attention's output again
    }
    const double tp_bytes =
        tokens * (double)(c->model.channels * c->x_bytes) * (1 - 1.0 / mesh->tp.size);
    const double tp = transfer_seconds(m, &mesh->tp, tp_count * tp_bytes, tp_count);

    const double layer = ulysses + tp + LAYER_LATENCY;
    const double layers = (double)c->model.layers;

    // Fetching overlaps the blocks, except at the start and at the end of a micro-batch.
    const double fetch = fetch_seconds(m, c, mesh, size);
    return fmax(linear + attention + layers * layer, (layers - 1) * fetch) + fetch;
}

// The gradients are reduce-scattered in fp32. Then they are all-gathered, or with ZeRO the weights.
// ZeRO-3 has done both for the blocks. Nothing overlaps the update's copies from and to the host.
static double update_seconds(const Machine* m, const Config* c, const Mesh* mesh,
                             const ModelSize* size) {
    if (c->eval) {
        return 0;
    }
    const ParallelConfig* p = &c->parallel;
    const double parameters = (double)size->parameters / mesh->tp.size;
    const int64_t fetched = p->zero == ZERO_3 ? c->model.layers * size->block_parameters : 0;
    const int64_t gathered_bytes = p->zero == ZERO_0 ? (int64_t)sizeof(float) : c->x_bytes;
    const double bytes =
        (parameters - (double)fetched) * (double)((int64_t)sizeof(float) + gathered_bytes);
    const double sent = bytes * (1 - 1.0 / mesh->replicas.size);

    // The gradient is uploaded for its norm. Then it is uploaded again with the master weight and
    // both moments, and those three are downloaded with the new weight.
    const int64_t uploaded_bytes = 5 * (int64_t)sizeof(float);
    const int64_t downloaded_bytes = 3 * (int64_t)sizeof(float) + c->x_bytes;
    const double copied_bytes = (double)(uploaded_bytes + downloaded_bytes);
    const double copied =
        p->offload == OFFLOAD_ALL ? parameters / mesh->replicas.size * copied_bytes : 0;
    return transfer_seconds(m, &mesh->replicas, sent, 1) + copied / PCIE_RATE;
}

// Ranks differ only under Ulysses, and only in their numbers of query heads and of KV heads.
static bool is_like_an_earlier_rank(const Config* c, Group ulysses) {
    ContextParallel cp = {.ulysses = &ulysses};
    cp.projected.heads = (int)(c->model.heads / c->parallel.tp);
    cp.projected.group = (int)(c->model.heads / c->model.kv_heads);
    const AttentionShape mine = ulysses_shape(&cp);
    while (ulysses.rank > 0) {
        ulysses.rank--;
        const AttentionShape theirs = ulysses_shape(&cp);
        if (theirs.heads == mine.heads && theirs.kv_heads == mine.kv_heads) {
            return true;
        }
    }
    return false;
}

Plan estimate(Estimator* e, const ParallelConfig* layout) {
    const Machine* m = e->machine;
    Config c = *e->config;
    c.parallel = *layout;
    Mesh mesh = parallel_mesh(layout, &c.model, 0, m->ranks);
    const int64_t micro_batches = ceil_div(e->sequences, c.data.batch * mesh.dp.size);
    const double ideal = e->ideal_tiles * (double)c.model.heads * mesh.dp.size / m->ranks;
    Plan plan = {*layout, .dp = mesh.dp.size, .nccl_bytes = machine_nccl_bytes(m, &mesh)};

    const CpScheme* scheme = parallel_scheme(layout);
    for (mesh.ulysses.rank = 0; mesh.ulysses.rank < mesh.ulysses.size; mesh.ulysses.rank++) {
        if (is_like_an_earlier_rank(&c, mesh.ulysses)) {
            continue;
        }
        ModelSize size = e->measure(&c, &mesh);
        double tiles = 0;  // of one sequence, which the ranks wait for
        double attention = 0;
        int64_t sent = size.ulysses_bytes * c.model.layers;
        for (MaskSize* mask = size.masks; mask < size.masks + size.mask_count; mask++) {
            const Balance balance = balance_of(e, size.layout, mask->window, scheme);
            const double slowest =
                (mask->in_lockstep ? balance.lockstep : balance.busiest) * size.heads;
            mask->ring_bytes = llround((double)mask->ring_bytes * balance.sent);
            tiles += (double)mask->layers * slowest;
            sent += mask->layers * mask->ring_bytes;
            attention += (double)mask->layers * attention_seconds(e, &mesh.ring, &size, mask,
                                                                  slowest * (double)c.data.batch);
        }
        const double micro_batch = micro_batch_seconds(m, &c, &mesh, &size, attention);
        const double seconds =
            (double)micro_batches * micro_batch + update_seconds(m, &c, &mesh, &size);
        const int64_t bytes = size.parameter_bytes + size.activation_bytes;
        plan.memory = max64(plan.memory, bytes + (int64_t)m->workspace);
        plan.host_bytes = max64(plan.host_bytes, size.host_bytes);
        plan.cp_bytes = max64(plan.cp_bytes, sent * micro_batches);
        plan.imbalance = fmax(plan.imbalance, tiles / ideal);
        plan.seconds = fmax(plan.seconds, seconds);
    }
    plan.fits_host = (double)machine_host_bytes(m, plan.memory, plan.host_bytes) <= m->host_memory;
    plan.fits = plan.fits_host && (double)(plan.memory + plan.nccl_bytes) <= m->free_memory;
    return plan;
}
