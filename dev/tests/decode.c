// Checks the logits that come from the KV cache against a forward pass over all the tokens so far.
// It takes the trainer's flags, which must give a prompt and a sample that fit in -t together.
#define TESTING
#include "train_gpt_cp.cu"  // NOLINT(bugprone-suspicious-include)

// Copies this rank's logits to the host, as floats.
static void download_logits(double* host, const floatX* logits, int64_t count) {
    floatX* values = HOST_ALLOC(floatX, count);
    device_download(values, logits, count * (int64_t)sizeof(floatX));
    for (int64_t i = 0; i < count; i++) {
        host[i] = x_to_float(values[i]);
    }
    free(values);
}

int main(int argc, char** argv) {
    (void)argc, (void)compute_gradients, (void)update_weights;
    static Run run;
    static GPT gpt;
    job_start();
    if (!options_parse(&run.config, argv, false)) {
        return job_finish(0);
    }
    run_open_inputs(&run);
    set_up(&run, &gpt);

    Sampler* s = &run.sampler;
    const Range owned = gpt.weights.head.weight->owned;
    const int64_t length = run.config.sample.length;
    double* cached = HOST_ALLOC(double, length* owned.count);
    sampler_begin(s, 0);
    sampler_choose(s, prefill(&gpt, s), owned);
    for (int64_t i = 1; i < length; i++) {
        const floatX* logits = decode(&gpt, s);
        download_logits(cached + i * owned.count, logits, owned.count);
        sampler_choose(s, logits, owned);
    }

    double worst = 0;
    double* whole = HOST_ALLOC(double, owned.count);
    for (int64_t i = 1; i < length; i++) {
        s->count = s->prompt + i;
        const floatX* logits = prefill(&gpt, s);
        double errors = 0;
        double squares = 0;
        if (logits) {
            download_logits(whole, logits, owned.count);
            for (int64_t j = 0; j < owned.count; j++) {
                errors += pow(cached[i * owned.count + j] - whole[j], 2);
                squares += pow(whole[j], 2);
            }
        }
        const double error = sqrt(job_sum(errors) / job_sum(squares));
        worst = fmax(worst, isnan(error) ? INFINITY : error);
    }
    const bool passes = worst <= (X_IS_BF16 ? 2e-2 : 1e-5);
    say("\n%s: the logits of %ld tokens differ by at most %.1e", passes ? "PASS" : "FAIL",
        length - 1, worst);
    free(cached);
    free(whole);
    gpt_free(&gpt);
    run.has_results = true;
    run_finish(&run);
    return job_finish(passes ? 0 : 2);
}
