// For the programs that test the simulator. They exit with 3 for a wrong result.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#define EXPECT(condition)                                                          \
    do {                                                                           \
        if (!(condition)) {                                                        \
            printf("wrong result at %s:%d: %s\n", __FILE__, __LINE__, #condition); \
            exit(3);                                                               \
        }                                                                          \
    } while (0)

// All three libraries return 0 for success.
#define OK(call) EXPECT((int)(call) == 0)

template <typename T>
T* to_device(const std::vector<T>& host) {
    T* device;
    OK(cudaMalloc(&device, host.size() * sizeof(T)));
    OK(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice));
    OK(cudaDeviceSynchronize());
    return device;
}

template <typename T>
std::vector<T> to_host(const T* device, size_t count) {
    std::vector<T> host(count);
    OK(cudaGetLastError());
    OK(cudaMemcpy(host.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost));
    return host;
}

// Whole numbers from -limit to limit: sums of their products are exact, in any order.
template <typename T>
std::vector<T> small_numbers(size_t count, int limit = 4) {
    static std::mt19937 random;
    std::vector<T> values(count);
    for (T& value : values) {
        value = T((float)((int)(random() % (2 * limit + 1)) - limit));
    }
    return values;
}
