// Attention on a GPU: the choice among the kernels of attention_plain.cu, attention_sm80.cu and
// attention_sm90.cu, the self-check of that choice, and the entry points of backend.h.
#include "attention.cuh"

// ---------------------------------------------------------------------------------------------
// Choosing the kernels

struct Kernels {
    AttentionKernels id;
    const char* name;
    bool (*can_run)();
    const char* requirement;  // the reason to give if they cannot run
    void (*forward)(const Attention& a);
    void (*backward)(const Attention& a);
    int check_queries, check_keys;  // enough for several tiles, and to reuse every pipeline stage
};

// The fastest come first, and the plain kernels last.
static const Kernels KERNELS[] = {
    {KERNELS_HOPPER, "hopper", [] { return X_IS_BF16 && gpu.properties.major == 9; },
     "a bf16 build (make PRECISION=bf16) and compute capability 9.0",
     X_IS_BF16 ? hopper_forward : nullptr, X_IS_BF16 ? hopper_backward : nullptr, 200, 264},
    {KERNELS_AMPERE, "ampere", [] { return X_IS_BF16 && gpu.properties.major >= 8; },
     "a bf16 build (make PRECISION=bf16) and compute capability 8.0 or later",
     X_IS_BF16 ? ampere_forward : nullptr, X_IS_BF16 ? ampere_backward : nullptr, 136, 136},
    {KERNELS_PLAIN, "plain", [] { return true; }, "", plain_forward, plain_backward},
};
static const Kernels* const PLAIN = &KERNELS[COUNT(KERNELS) - 1];

static struct {
    AttentionOptions options;
    const Kernels* kernels;
    EventQueue progress;  // an event after each call, with its FLOPs
} attention;

static Attention arguments(const floatX* qkv, float* lse, const KeyBlock& block,
                           const AttentionShape& s) {
    const int D = s.head_size;
    Attention a = {(int)s.queries, (int)block.keys, s.heads, s.kv_heads, D, s.group, s.first_head};
    a.scale = 1 / sqrtf((float)D);
    a.scale_log2 = (float)(M_LOG2E / sqrt(D));
    a.is_first = block.is_first;
    a.is_last = block.is_last;
    a.atomic_dq = attention.options.atomic_dq;
    // Only a transfer of keys starts just before attention. Any other has had the time of a matmul
    // to get its SMs, and thread blocks that find no free SM start when it ends.
    const bool leaves_sms = gpu.transfer_in_flight && !a.is_only_block();
    a.sms = gpu.properties.multiProcessorCount - (leaves_sms ? TRANSFER_SMS : 0);
    a.ranges = block.ranges;
    a.q = {qkv, (int)qkv_width(&s), D};
    a.k = {block.kv, (int)block.pitch, D};
    a.v = {block.kv + s.kv_heads * D, (int)block.pitch, D};
    a.lse = {lse, s.heads, 1};
    return a;
}

static Attention for_forward(Attention a, floatX* out, float* partial_out) {
    const int D = a.head_size;
    a.out = {{partial_out, a.heads * D, D}, {out, a.heads * D, D}};
    return a;
}

static Attention for_backward(Attention a, floatX* dqkv, float* partial_dq, float* dkv,
                              const floatX* dout, const float* delta) {
    const int D = a.head_size;
    const int Q = a.heads * D;
    const int K = a.kv_heads * D;
    a.dq = {{partial_dq, Q, D}, {dqkv, a.q.pitch, D}};
    a.dk = {{dkv, 2 * K, D}, {dqkv + Q, a.q.pitch, D}};
    a.dv = {{dkv + K, 2 * K, D}, {dqkv + Q + K, a.q.pitch, D}};
    a.dout = {dout, Q, D};
    a.delta = {delta, a.heads, 1};
    return a;
}

// ---------------------------------------------------------------------------------------------
// The self-check. At start-up, the chosen kernels must agree with the plain ones on a small case.
// Otherwise a kernel that is wrong on a new GPU or compiler would still train, but badly.

// One head's tensors, as they lie in device memory. A case uses only the start of each array.
struct CheckData {
    static constexpr int TOKENS = 264;
    static constexpr int SIZE = TOKENS * MAX_HEAD_SIZE;
    floatX qkv[3 * SIZE], dout[SIZE];
    int32_t first[TOKENS], end[TOKENS];
    float delta[TOKENS], partial_dq[SIZE], dkv[2 * SIZE];
    struct {
        floatX out[SIZE], dqkv[3 * SIZE];
        float lse[TOKENS];
    } results[2];  // of the chosen kernels, and of the plain ones
};

// Compares `rows` rows of `width`, which are `pitch` apart.
template <class T>
static Error compare(const char* name, const T* result, const T* expected, int rows, int width,
                     int pitch) {
    constexpr double TOLERANCE = 1e-2;
    double errors = 0;
    double squares = 0;
    for (int i = 0; i < rows * width; i++) {
        const float x = to_float(result[i / width * pitch + i % width]);
        const float y = to_float(expected[i / width * pitch + i % width]);
        errors += x == y ? 0 : pow(x - y, 2);
        squares += isinf(y) ? 0 : pow(y, 2);
    }
    return sqrt(errors) <= TOLERANCE * sqrt(squares)
               ? NULL
               : text_format("%s has a relative error of %.1e, and the limit is %.0e", name,
                             sqrt(errors / squares), TOLERANCE);
}

#define PLEASE_REPORT "Please report this with the GPU's name and `nvcc --version`"

// After a hang or a fault the process cannot use its GPU again, so it cannot try the next kernels.
static const char* unfinished_self_check(const Kernels* kernels, const char* reason) {
    return text_format("the %s attention did not finish its self-check: %s. Use --attention "
                       "%s. " PLEASE_REPORT,
                       kernels->name, reason, kernels[1].name);
}

// This leaves the driver time to compile the kernels, if the build is for an older GPU.
constexpr double SELF_CHECK_SECONDS = 90;

// Uniform in [-2, 2).
static floatX random_input(uint64_t key, int i) {
    return float_to_x((float)(hash64(key, i) >> 40) * 0x1p-22F - 2);
}

static Error self_check(const Kernels* kernels, int head_size) {
    const int queries = kernels->check_queries;
    const int keys = kernels->check_keys;
    CheckData* host = HOST_ALLOC(CheckData, 1);
    for (int i = 0; i < COUNT(host->qkv); i++) {
        host->qkv[i] = random_input(0, i);
    }
    for (int i = 0; i < COUNT(host->dout); i++) {
        host->dout[i] = random_input(1, i);
    }
    // The mask has full tiles, tiles that are cut on either side, and four empty ranges.
    for (int i = 0; i < queries; i++) {
        host->end[i] = keys - 8 + 9 * i / queries;
        if (i >= queries - 4) {
            host->first[i] = host->end[i];
        } else if (i >= 128) {
            host->first[i] = i - 100;
        }
    }

    // A launch that loads its kernel may wait for the ones before it, so the timer starts first.
    watchdog_set_deadline(SELF_CHECK_SECONDS, unfinished_self_check(kernels, "it hangs"));
    CheckData* d = (CheckData*)device_alloc(sizeof(CheckData));
    device_upload(d, host, sizeof(CheckData));
    const int D = head_size;
    attention_delta(d->delta, d->dout, d->qkv, queries, D);  // any values will do
    for (const Kernels* k : {PLAIN, kernels}) {
        auto* r = &d->results[k == PLAIN ? 1 : 0];
        const KeyRanges ranges = {d->first, d->end, 0, 0, {0, queries}, {0, keys}};
        const KeyBlock block = {d->qkv + D, 3 * D, keys, ranges, true, true};
        Attention a = arguments(d->qkv, r->lse, block, {queries, 1, 1, D, 1, 0});
        a.sms = 2;  // so that a persistent thread block takes a second tile
        a.pieces = 2;
        k->forward(for_forward(a, r->out, d->partial_dq));
        k->backward(for_backward(a, r->dqkv, d->partial_dq, d->dkv, d->dout, d->delta));
    }
    const cudaError_t status = cudaStreamSynchronize(gpu.compute);
    watchdog_set_deadline(0, NULL);
    if (status != cudaSuccess) {
        fail_without_mpi("%s", unfinished_self_check(kernels, cudaGetErrorString(status)));
    }
    device_download(host, d, sizeof(CheckData));
    device_free(d);

    const auto& [chosen, plain] = host->results;
    Error error = compare("the output", chosen.out, plain.out, queries, D, D);
    if (!error) {
        error = compare("the log-sum-exp", chosen.lse, plain.lse, queries, 1, 1);
    }
    for (int i = 0; !error && i < 3; i++) {
        const char* const names[] = {"dQ", "dK", "dV"};
        error = compare(names[i], chosen.dqkv + i * D, plain.dqkv + i * D, i ? keys : queries, D,
                        3 * D);
    }
    free(host);
    return error;
}

// Returns the requested kernels, or for `auto` the first that can run and pass the self-check.
static const Kernels* choose_kernels(const AttentionOptions& options) {
    const bool named = options.kernels != KERNELS_AUTO;
    for (const Kernels* k = KERNELS; k != PLAIN; k++) {
        const bool is_wanted = named ? k->id == options.kernels : k->can_run();
        if (!is_wanted) {
            continue;
        }
        if (!k->can_run()) {
            fail("--attention %s needs %s, but this build is " PRECISION_NAME " and the %s has "
                 "%d.%d; use --attention auto",
                 k->name, k->requirement, gpu.properties.name, gpu.properties.major,
                 gpu.properties.minor);
        }
        Error error = options.head_size ? self_check(k, options.head_size) : NULL;
        if (!error) {
            return k;
        }
        if (named) {
            fail("the %s attention fails its self-check: %s. Use --attention %s. " PLEASE_REPORT,
                 k->name, error, k[1].name);
        }
        // Every rank prints this, because the GPUs of a job may differ.
        fprintf(stderr,
                "warning: the %s attention fails its self-check on rank %d, so slower "
                "kernels take its place: %s. " PLEASE_REPORT "\n",
                k->name, job.rank, error);
    }
    return PLAIN;
}

// ---------------------------------------------------------------------------------------------
// The entry points

static void poll_progress() {
    const double flops = event_queue_poll(&attention.progress);
    if (flops > 0) {
        watchdog_expect(0);  // this GPU is still working, so the timeout starts again
        if (attention.options.on_progress) {
            attention.options.on_progress(flops);
        }
    }
}

static void record_progress(KeyRanges ranges, const AttentionShape* shape, bool backward) {
    const double flops = attention_flops(shape->head_size, backward) * shape->heads;
    event_queue_record(&attention.progress, gpu.compute, flops * (double)ranges.pairs);
}

const char* attention_start(const AttentionOptions* options) {
    attention.options = *options;
    attention.kernels = choose_kernels(*options);
    watchdog_add_poll(poll_progress);
    return text_format("%s attention%s", attention.kernels->name,
                       attention.kernels != PLAIN && options->atomic_dq ? " with atomic dQ" : "");
}

void attention_finish(void) {
    watchdog_remove_poll(poll_progress);
    event_queue_free(&attention.progress);
}

void attention_forward(floatX* out, float* partial_out, float* lse, const floatX* qkv,
                       const KeyBlock* block, const AttentionShape* shape) {
    attention.kernels->forward(for_forward(arguments(qkv, lse, *block, *shape), out, partial_out));
    record_progress(block->ranges, shape, false);
}

void attention_backward(floatX* dqkv, float* partial_dq, float* dkv, const floatX* dout,
                        const float* delta, const float* lse, const floatX* qkv,
                        const KeyBlock* block, const AttentionShape* shape) {
    const Attention a = arguments(qkv, const_cast<float*>(lse), *block, *shape);
    attention.kernels->backward(for_backward(a, dqkv, partial_dq, dkv, dout, delta));
    record_progress(block->ranges, shape, true);
}

// A row is one head of one query. It is handled by a group of lanes within one warp, whose size is
// a power of two.
__global__ void delta_kernel(float* delta, const floatX* dout, const floatX* out, int64_t rows,
                             int head_size, int lanes) {
    const int64_t row = global_thread_id() / lanes;
    const int d = PACK * (lane_id() % lanes);
    const bool in_bounds = row < rows && d < head_size;
    const Pack x = in_bounds ? load(dout + row * head_size + d) : Pack{};
    const Pack y = in_bounds ? load(out + row * head_size + d) : Pack{};
    const float sum = warp_sum(sum_of(each([&](int i) { return x[i] * y[i]; })), lanes);
    if (row < rows && d == 0) {
        delta[row] = sum;
    }
}

void attention_delta(float* delta, const floatX* dout, const floatX* out, int64_t count,
                     int head_size) {
    const int lanes = lanes_for_head(head_size);
    LAUNCH(delta_kernel, blocks_for(count * lanes), delta, dout, out, count, head_size, lanes);
}
