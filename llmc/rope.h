// RoPE's angles: pair i of a head turns by position x frequency i.
#pragma once

#include "options.h"

// Fills (n, head_size) on the host, as rope() in backend.h takes it.
void rope_angles(float* angles, const int32_t* positions, int64_t n, const Options* o);
