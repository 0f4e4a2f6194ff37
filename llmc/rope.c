// A model fails past the length that it was trained at, where its slow pairs reach angles that it
// has never seen. Each way to extend it slows pairs down:
//
//   --rope-theta            the slower a pair, the more
//   --rope-scaling linear   all of them, by the factor
//   --rope-scaling llama3   by the factor, those that turn less than once in --rope-length; not at
//                           all, those that turn four times or more; and in between, in between
#include "rope.h"

#include <math.h>

#include "backend.h"

static double frequency(int64_t pair, int64_t pairs, const Options* o) {
    const double plain = pow(o->rope_theta, -(double)pair / (double)pairs);
    const double turns = plain * (double)o->rope_length / (2 * M_PI);
    const double kept = o->rope_scaling == SCALING_LLAMA3 ? fmin(1, fmax(0, (turns - 1) / 3)) : 0;
    return kept * plain + (1 - kept) * plain / o->rope_factor;
}

// In double: fp32 would be off by 0.06 radians at position 1M.
void rope_angles(float* angles, const int32_t* positions, int64_t n, const Options* o) {
    const int64_t pairs = o->channels / o->heads / 2;
    double frequencies[MAX_HEAD_SIZE / 2];
    for (int64_t d = 0; d < pairs; d++) {
        frequencies[d] = frequency(d, pairs, o);
    }
#pragma omp parallel for
    for (int64_t i = 0; i < n; i++) {
        for (int64_t d = 0; d < pairs; d++) {
            angles[2 * pairs * i + d] = (float)cos(positions[i] * frequencies[d]);
            angles[2 * pairs * i + pairs + d] = (float)sin(positions[i] * frequencies[d]);
        }
    }
}
