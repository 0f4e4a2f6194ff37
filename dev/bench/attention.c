// Times causal attention, forward and backward: attention [TOKENS [HEADS [HEAD_SIZE [atomic]]]].
#include <stdio.h>

#include "llmc/backend.h"
#include "llmc/system/job.h"

static floatX* random_tensor(int64_t count) {
    floatX* host = host_alloc(count * (int64_t)sizeof(floatX));
    for (int64_t i = 0; i < count; i++) {
        host[i] = float_to_x((float)(hash64(count, i) >> 40) * 0x1p-23F - 1);
    }
    floatX* x = device_alloc(count * (int64_t)sizeof(floatX));
    device_upload(x, host, count * (int64_t)sizeof(floatX));
    free(host);
    return x;
}

static void* zeros(int64_t floats) {
    void* x = device_alloc(4 * floats);
    device_fill(x, 0, 4 * floats);
    return x;
}

int main(int argc, char** argv) {
    const int64_t tokens = argc > 1 ? strtoll(argv[1], NULL, 10) : 16384;
    const int heads = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 2;
    const int head_size = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 64;
    const AttentionShape shape = {tokens, heads, heads, head_size, 1, 0};
    const int64_t count = tokens * heads * head_size;
    job_start();
    backend_start(&(BackendOptions){.atomic_dq = argc > 4});
    say("%s", backend_describe());

    int32_t* host_end = host_alloc(4 * tokens);
    for (int32_t i = 0; i < tokens; i++) {
        host_end[i] = i + 1;
    }
    int32_t* end = zeros(tokens);
    device_upload(end, host_end, 4 * tokens);
    free(host_end);
    const KeyRanges causal = {zeros(tokens), end};
    const floatX* q = random_tensor(count);
    const floatX* kv = random_tensor(2 * count);
    float* out = zeros(count);
    float* dkv = zeros(2 * count);
    float* lse = zeros(tokens * heads);
    const float* delta = zeros(tokens * heads);

    for (int backward = 0; backward < 2; backward++) {
        double best = 1e30;
        for (double begin = now_seconds(), start; (start = now_seconds()) < begin + 2;) {
            if (backward) {
                attention_backward(out, dkv, q, delta, lse, q, kv, causal, &shape);
            } else {
                attention_forward(out, lse, q, kv, causal, &shape);
            }
            float last;
            device_download(&last, out, sizeof last);
            double seconds = now_seconds() - start;
            best = seconds < best ? seconds : best;
        }
        double pairs = (double)tokens * (double)(tokens + 1) / 2 * heads;
        say("%-8s %.6f s  %.1f GFLOP/s", backward ? "backward" : "forward", best,
            pairs * attention_flops(head_size, backward) / best / 1e9);
    }
    backend_finish();
    job_finish(0);
    return 0;
}
