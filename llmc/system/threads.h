// The host's threads.
#pragma once

// Gives this rank `requested` OpenMP threads, or with 0 its share of the cores. Returns how many.
int threads_start(int requested);
