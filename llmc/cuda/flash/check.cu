// At start-up, the tensor-core kernels must agree with the plain ones on a small case. A kernel
// that a new GPU or compiler gets wrong would otherwise still train, only badly.
#include "../attention.cuh"

// Two blocks' worth of tokens, and a mask with whole tiles, both kinds of edge, and empty ranges.
constexpr int TOKENS = 136;
constexpr int BLIND = 4;
constexpr double TOLERANCE = 1e-2;

static floatX* random_on_device(int64_t count) {
    floatX* host = (floatX*)host_alloc(count * (int64_t)sizeof(floatX));
    for (int64_t i = 0; i < count; i++) {
        host[i] = float_to_x((float)(hash64(count, i) >> 40) * 0x1p-22F - 2);
    }
    floatX* x = (floatX*)device_alloc(count * (int64_t)sizeof(floatX));
    device_upload(x, host, count * (int64_t)sizeof(floatX));
    free(host);
    return x;
}

static void compare(const char* what, const float* flash, const float* plain, int64_t count) {
    double errors = 0;
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        errors += flash[i] == plain[i] ? 0 : pow(flash[i] - plain[i], 2);
        squares += isinf(plain[i]) ? 0 : pow(plain[i], 2);
    }
    if (!(sqrt(errors) <= TOLERANCE * sqrt(squares))) {
        fail("the tensor-core attention fails its self-check: %s is off by %.1e, where %.0e is "
             "allowed. Please report this, with the GPU's name and `nvcc --version`; "
             "make PRECISION=fp32 does not use that kernel",
             what, sqrt(errors / squares), TOLERANCE);
    }
}

void flash_check(int head_size) {
    const AttentionShape shape = {TOKENS, 1, 1, head_size, 1, 0};
    const int64_t count = (int64_t)TOKENS * head_size;
    int32_t host_ranges[2][TOKENS];
    for (int i = 0; i < TOKENS; i++) {
        host_ranges[1][i] = (int32_t)min64(128 + i / 16, TOKENS);
        host_ranges[0][i] = i < 128 ? 0 : i < TOKENS - BLIND ? i - 100 : host_ranges[1][i];
    }
    int32_t* bounds = (int32_t*)device_alloc(sizeof host_ranges);
    device_upload(bounds, host_ranges, sizeof host_ranges);
    const KeyRanges ranges = {bounds, bounds + TOKENS};
    floatX* inputs = random_on_device(4 * count);
    const floatX* q = inputs;
    const floatX* dout = inputs + count;
    const floatX* kv = inputs + 2 * count;

    // For each implementation: out, dq, dK, dV, lse and delta.
    const int64_t floats = 4 * count + 2 * TOKENS;
    const int64_t bytes = 2 * floats * (int64_t)sizeof(float);
    float* results = (float*)device_alloc(bytes);
    device_fill(results, 0, bytes);
    for (int plain = 0; plain < 2; plain++) {
        float* out = results + plain * floats;
        float* lse = out + 4 * count;
        float* delta = lse + TOKENS;
        attention_delta(delta, dout, q, TOKENS, head_size);  // any values will do
        (plain ? plain_forward : flash_forward)(forward_problem(out, lse, q, kv, ranges, &shape));
        (plain ? plain_backward : flash_backward)(backward_problem(
            out + count, out + 2 * count, dout, delta, lse, q, kv, ranges, &shape));
    }
    float* host = (float*)host_alloc(bytes);
    device_download(host, results, bytes);
    static const char* const names[] = {"the output", "dQ", "dK", "dV", "the log-sum-exp"};
    for (int i = 0; i < COUNT(names); i++) {
        compare(names[i], host + i * count, host + floats + i * count, i < 4 ? count : TOKENS);
    }
    free(host);
    device_free(results);
    device_free(inputs);
    device_free(bounds);
}
