// Times generated tokens after a long prompt, without waiting for that prompt: the KV cache is
// filled with a constant instead. It takes the trainer's flags, with a prompt and -g.
#define TESTING
#include "train_gpt_cp.cu"  // NOLINT(bugprone-suspicious-include)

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
    sampler_begin(s, 0);
    const int64_t length = sampler_start_prefill(s);
    gpt_set_batch_shape(&gpt, FOR_A_SAMPLE, 1, length);
    sampler_fill(&gpt.batch, s);
    upload_batch(&gpt, false);
    for (int64_t l = 0; l < gpt.config->layers; l++) {
        const int64_t bytes = gpt.size.cache_bytes / gpt.config->layers;
        device_fill(gpt.acts.blocks[l].attention.cache, 0x3c, bytes);  // about 0.01
    }
    cp_begin_decoding(&gpt.cp, length - 1);
    while (s->count < s->end) {
        sampler_choose(s, decode(&gpt, s), gpt.weights.head.weight->owned);
    }
    report_sample(&run);
    gpt_free(&gpt);
    return job_finish(run_finish(&run));
}
