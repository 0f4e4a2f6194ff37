// For tests of backend.h: a device tensor between guard bytes, and its twin in float64 on the host.
#pragma once

#include "expect.h"
#include "llmc/backend.h"

#define ON_GPU (strncmp(backend_describe(), "CPU", 3) != 0)
#define ROUNDING (X_IS_BF16 ? 4e-3 : 1e-6)  // of a result that went through floatX
#define EXACT 1e-6                          // of one that stayed in fp32

enum { GUARD_BYTES = 256, GUARD = 0xff, MOST_TWINS = 64 };  // a guard that is read gives NaN

typedef enum { X, F32, I32 } Element;

typedef struct {
    void* device;
    double* want;  // starts as the tensor's contents; the test turns it into the expected result
    int64_t count;
    Element element;
} Twin;

static Twin twins[MOST_TWINS];
static int twin_count;

static inline int64_t twin_bytes(const Twin* t) {
    return t->count * (int64_t)(t->element == X ? sizeof(floatX) : 4);
}

// Rounds `want` to the element type, and copies it to the device.
static inline void upload(const Twin* t) {
    void* host = host_alloc(twin_bytes(t));
    for (int64_t i = 0; i < t->count; i++) {
        if (t->element == X) {
            ((floatX*)host)[i] = float_to_x((float)t->want[i]);
            t->want[i] = x_to_float(((floatX*)host)[i]);
        } else if (t->element == F32) {
            t->want[i] = ((float*)host)[i] = (float)t->want[i];
        } else {
            t->want[i] = ((int32_t*)host)[i] = (int32_t)t->want[i];
        }
    }
    device_upload(t->device, host, twin_bytes(t));
    free(host);
}

// Uniform in [-scale, scale). With a scale of NAN, reading it before writing it shows.
static inline Twin twin(Element element, int64_t count, double scale) {
    Twin t = {NULL, host_alloc(8 * count), count, element};
    char* memory = device_alloc(twin_bytes(&t) + 2 * GUARD_BYTES);
    device_fill(memory, GUARD, twin_bytes(&t) + 2 * GUARD_BYTES);
    t.device = memory + GUARD_BYTES;
    for (int64_t i = 0; i < count; i++) {
        t.want[i] = scale * draw();
    }
    upload(&t);
    assert(twin_count < MOST_TWINS);
    return twins[twin_count++] = t;
}

// By relative L2 error. Infinities must match exactly.
static inline void expect_close(const char* what, Twin t, double tolerance) {
    void* host = host_alloc(twin_bytes(&t));
    device_download(host, t.device, twin_bytes(&t));
    double errors = 0;
    double squares = 0;
    for (int64_t i = 0; i < t.count; i++) {
        double got = t.element == X ? x_to_float(((floatX*)host)[i]) : ((float*)host)[i];
        errors += got == t.want[i] ? 0 : (got - t.want[i]) * (got - t.want[i]);
        squares += isinf(t.want[i]) ? 0 : t.want[i] * t.want[i];
    }
    free(host);
    EXPECT(sqrt(errors) <= tolerance * sqrt(squares), "%s (%d elements): error %.2e, over %.0e",
           what, (int)t.count, sqrt(errors / squares), tolerance);
}

// Checks the guards of all the twins, and frees them.
static inline void release_twins(void) {
    for (; twin_count > 0; twin_count--) {
        Twin* t = &twins[twin_count - 1];
        unsigned char guards[2 * GUARD_BYTES];
        device_download(guards, (char*)t->device - GUARD_BYTES, GUARD_BYTES);
        device_download(guards + GUARD_BYTES, (char*)t->device + twin_bytes(t), GUARD_BYTES);
        EXPECT(guards[0] == GUARD && memcmp(guards, guards + 1, sizeof guards - 1) == 0,
               "something wrote outside tensor %d of its test", twin_count);
        device_free((char*)t->device - GUARD_BYTES);
        free(t->want);
    }
}
