// RoPE's frequencies, and the ways to scale them.
//
// RoPE rotates pair i of each head by position x frequency i. A model fails past the length that it
// was trained at, because its low frequencies reach angles that it has never seen. So each way to
// extend the context lowers frequencies:
//
//   --rope-theta            lowers them more, the lower they are
//   --rope-scaling linear   divides all of them by the factor
//   --rope-scaling llama3   divides those that make less than one turn in --rope-length, keeps
//                           those that make four turns or more, and interpolates between the two
//   --rope-scaling yarn     does the same between other limits, and scales Q and K up, which keeps
//                           attention as sharp over more keys (Peng et al., 2023)
#include "config.h"

static double unscaled_share(const ModelConfig* c, int64_t pair, double frequency) {
    const double length = (double)c->rope_length / (2 * M_PI);  // a frequency of 1 turns this often
    if (c->rope_scaling == ROPE_SCALING_LLAMA3) {
        return fmin(1, fmax(0, (frequency * length - 1) / 3));
    }
    if (c->rope_scaling != ROPE_SCALING_YARN) {
        return 0;
    }
    // The pairs that make beta_fast and beta_slow turns.
    const double size = (double)c->head_size;
    const double fast = size / 2 * log(length / c->yarn_beta_fast) / log(c->rope_theta);
    const double slow = size / 2 * log(length / c->yarn_beta_slow) / log(c->rope_theta);
    const double low = fmax(c->yarn_truncate ? floor(fast) : fast, 0);
    const double high = fmin(c->yarn_truncate ? ceil(slow) : slow, size - 1);
    const double width = high == low ? 1e-3 : high - low;
    return 1 - fmin(1, fmax(0, ((double)pair - low) / width));
}

double rope_frequencies(double* frequencies, const ModelConfig* c) {
    const int64_t pairs = c->head_size / 2;
    for (int64_t i = 0; i < pairs; i++) {
        const double unscaled = pow(c->rope_theta, -(double)i / (double)pairs);
        const double kept = unscaled_share(c, i, unscaled);
        frequencies[i] = kept * unscaled + (1 - kept) * unscaled / c->rope_factor;
    }
    const double yarn_scale =
        c->yarn_attention_factor > 0 ? c->yarn_attention_factor : 1 + 0.1 * log(c->rope_factor);
    return c->rope_scaling == ROPE_SCALING_YARN ? yarn_scale : 1;
}
