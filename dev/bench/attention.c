// Times attention, forward and backward:
//
//   attention [TOKENS [HEADS [HEAD_SIZE [hopper|ampere|plain] [atomic] [documents|ring-step]]]]
//
// The mask is causal. `documents` cuts the tokens into documents of 4K on average. `ring-step` is a
// middle step of a zigzag ring, in which the later half of the queries sees all the keys.
#include "dev/tests/tensors.h"
#include "llmc/cp.h"

static void* zeros(int64_t bytes) {
    void* x = device_alloc(bytes);
    device_fill(x, 0, bytes);
    return x;
}

// The values repeat, because drawing them all would take longer than the benchmark.
static floatX* random_values(int64_t count) {
    const Tensor part = random_tensor(X, min64(count, 1000003), 1);
    floatX* x = device_alloc(count * (int64_t)sizeof(floatX));
    for (int64_t at = 0; at < count; at += part.count) {
        device_copy(x + at, part.device, min64(part.count, count - at) * (int64_t)sizeof(floatX));
    }
    return x;
}

static KeyRanges make_ranges(int32_t tokens, bool has_documents, bool is_ring_step) {
    int32_t* first = HOST_ALLOC(int32_t, 2L * tokens);
    int32_t* end = first + tokens;
    for (int32_t i = 0; i < tokens; i++) {
        if (i > 0) {
            first[i] = has_documents && hash64(0, i) % 4096 == 0 ? i : first[i - 1];
        }
        end[i] = i + 1;
        if (is_ring_step) {
            end[i] = i < tokens / 2 ? 0 : tokens;
        }
    }
    KeyRanges ranges = key_ranges_of(first, end, tokens);
    int32_t* on_device = device_alloc(2L * tokens * (int64_t)sizeof(int32_t));
    device_upload(on_device, first, 2L * tokens * (int64_t)sizeof(int32_t));
    ranges.first = on_device;
    ranges.end = on_device + tokens;
    free(first);
    return ranges;
}

int main(int argc, char** argv) {
    const int32_t tokens = argc > 1 ? (int32_t)strtol(argv[1], NULL, 10) : 16384;
    const int heads = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 2;
    const int head_size = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 64;
    const AttentionShape shape = {tokens, heads, heads, head_size, 1, 0};
    const int64_t count = tokens * q_width(&shape);
    const bool is_ring_step = has_argument(argv, "ring-step");
    const AttentionOptions options = attention_options(argv);
    job_start();
    job_set_threads(0);
    say("%s", backend_start(&options));

    const floatX* qkv = random_values(3 * count);
    const KeyRanges ranges =
        make_ranges(tokens, !is_ring_step && has_argument(argv, "documents"), is_ring_step);
    const KeyBlock block = {qkv + q_width(&shape), qkv_width(&shape), tokens, ranges,
                            !is_ring_step,         !is_ring_step};
    floatX* out = zeros(count * (int64_t)sizeof(floatX));
    floatX* dqkv = zeros(3 * count * (int64_t)sizeof(floatX));
    float* partial = zeros(count * (int64_t)sizeof(float));  // of the output, and then of dQ
    float* dkv = zeros(2 * count * (int64_t)sizeof(float));
    float* lse = zeros(count / head_size * (int64_t)sizeof(float));
    const float* delta = zeros(count / head_size * (int64_t)sizeof(float));

    for (int backward = 0; backward < 2; backward++) {
        double best = INFINITY;
        for (double begin = now_seconds(), start; (start = now_seconds()) < begin + 2;) {
            if (backward) {
                attention_backward(dqkv, partial, dkv, out, delta, lse, qkv, &block, &shape);
            } else {
                attention_forward(out, partial, lse, qkv, &block, &shape);
            }
            device_wait();
            best = fmin(best, now_seconds() - start);
        }
        const double pairs = (double)ranges.pairs * heads;
        say("%-8s %.6f s  %.1f GFLOP/s", backward ? "backward" : "forward", best,
            pairs * attention_flops(head_size, backward) / best / 1e9);
    }
    free_tensors();
    backend_finish();
    return job_finish(0);
}
