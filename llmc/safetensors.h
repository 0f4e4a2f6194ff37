// The safetensors container: 8 bytes that give the header's length, a JSON header, then the data.
#pragma once

#include "json.h"

// A vector (rows) or a matrix (rows, cols).
typedef struct {
    char name[64];
    int dims;
    int64_t rows, cols;  // cols is 1 for a vector
} TensorShape;

typedef struct {
    TensorShape shape;
    bool is_f32;
    int64_t begin, end;  // bytes after the header
} StoredTensor;

typedef struct {
    char* path;
    FILE* file;
    char* header;
    int64_t data_start;
    Metadata metadata;
    StoredTensor* tensors;
    int count;
} Safetensors;

// Reads and checks the header. Anything wrong ends the job, naming the file and the cause.
void safetensors_open(Safetensors* file, const char* path);
void safetensors_read(const Safetensors* file, float* data, const TensorShape* shape);
void safetensors_close(Safetensors* file);

// Writes the header for fp32 tensors whose data then follow, back to back and in this order.
void safetensors_write_header(FILE* file, const Metadata* metadata, const TensorShape* shapes,
                              int count);
