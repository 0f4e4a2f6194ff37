// What the stand-ins for NVIDIA's libraries share. Their prototypes come from NVIDIA's headers.
//
// A call that a correct program may see fail (no memory, no algorithm, no code for this GPU)
// returns the library's error. Misuse is a fault, whether or not the program would have checked.
#pragma once

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "../sim.h"

#define EXPORT __attribute__((visibility("default")))

static inline void leave_call(const bool* unused) {
    (void)unused;
    sim.last_call = now();
    sim_unlock();
}

// Opens a call: holds the lock until it returns, and fails it with `error` under --refuse.
#define ENTER(error)                                                                   \
    sim_lock();                                                                        \
    __attribute__((cleanup(leave_call))) bool refused = !strcmp(sim.refuse, __func__); \
    if (refused) {                                                                     \
        return error;                                                                  \
    }

#define REQUIRE(condition, format, ...)                    \
    do {                                                   \
        if (!(condition)) {                                \
            fault("%s: " format, __func__, ##__VA_ARGS__); \
        }                                                  \
    } while (0)

// runtime.c
#define ENTER_CUDA ENTER(remember(cudaErrorUnknown))
cudaError_t remember(cudaError_t error);  // for cudaGetLastError
void use_device(void);                    // from now on, this process stays on its GPU
