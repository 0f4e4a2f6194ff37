// Reading and writing files, with errors that name the file and the cause.
#pragma once

#include <stdio.h>

#include "text.h"

// The number at the start of a small file, such as the kernel's, or `otherwise`.
int64_t file_number(const char* path, int64_t otherwise);

// Opens a regular, non-empty file for reading.
FILE* file_open(const char* path, int64_t* size);
void file_read_at(FILE* file, const char* path, void* data, int64_t offset, int64_t bytes);
char* file_read_all(const char* path, int64_t* size, int64_t limit);  // and adds a NUL

#define PREPARE " make shards of it with data/prepare.py"

// Recognises, from a file's start, what is often given by mistake, and says what to do about it.
// Returns NULL for anything else. A web page or other text counts only `where_binary` was due.
const char* file_mistaken_kind(const void* start, int64_t bytes, bool where_binary);

#define PARTIAL ".partial"

// A file that appears under its name only when it is whole and on the disk.
typedef struct {
    FILE* file;
    const char* path;
    char* temporary;
} NewFile;

NewFile file_create(const char* path);
void file_write_at(NewFile* file, const void* data, int64_t offset, int64_t bytes);
void file_commit(NewFile* file);
void file_discard(NewFile* file);
