// The safetensors container: 8 bytes that give the header's length, a JSON header, then the data.
// Our files add checksums to its metadata: one of each tensor, and one of the metadata itself.
#pragma once

#include "files.h"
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
void safetensors_verify(const Safetensors* file);  // reads every tensor
void safetensors_close(Safetensors* file);

// Writes fp32 tensors, one at a time and in the order of `shapes`.
typedef struct {
    NewFile file;
    Metadata* metadata;
    const TensorShape* shapes;
    int count, written;
    int64_t bytes;
} SafetensorsWriter;

SafetensorsWriter safetensors_create(const char* path, Metadata* metadata,
                                     const TensorShape* shapes, int count);
void safetensors_write(SafetensorsWriter* writer, const float* data);
void safetensors_commit(SafetensorsWriter* writer);
