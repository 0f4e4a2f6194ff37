// Reading files, and the rule for which files an output may replace.
#pragma once

#include "llmc/common.h"

// Opens a regular file for reading. An empty file and a Git LFS pointer are errors.
MUST_USE Error file_open(FILE** file, int64_t* bytes, const char* path);

// A run never writes over a file that it is using, however the path is spelled. file_open and
// file_create record those files. `kind` names the output in the error message, as in "trace".
void file_add_to_used(int descriptor);
void file_check_unused(const char* path, const char* kind);

// An output also replaces only an empty file, or one that `is_earlier_output` reads and accepts.
// file_create makes that check, and opens the file.
typedef bool FileTest(FILE* file);
void file_check_replaceable(const char* path, const char* kind, FileTest* is_earlier_output);
FILE* file_create(const char* path, const char* kind, FileTest* is_earlier_output);

// A file as file_open takes it, mapped into memory so that its size does not matter.
typedef struct {
    const char* data;
    int64_t bytes;
} MappedFile;

MUST_USE Error file_map(MappedFile* file, const char* path);
void file_unmap(MappedFile* file);

// The error for a file that is not `expected`. It quotes the file's start, to show what it is.
Error file_is_not(const char* path, const char* expected, const char* start, int64_t bytes);
