// Which files a flag such as -i names.
#pragma once

#include <sys/types.h>

#include "llmc/common.h"

typedef struct {
    char* path;
    dev_t device;  // with the inode, this tells a file under any of its names
    ino_t inode;
} ListedFile;

typedef struct {
    ListedFile* files;  // sorted by the bytes of their paths
    int count;
    char* val_folders;  // those of the named folders that have validation shards, or NULL
} FileList;

typedef enum { SPLIT_TRAIN, SPLIT_VAL } Split;

// `patterns` are files, folders or globs, one per line, or NULL for an empty list. A folder with
// shards that are named *train*.bin or *val*.bin gives those of the split. Any other folder gives
// all its files, except those that are hidden or empty. The error is for a pattern with no file.
MUST_USE Error file_list_find(FileList* list, const char* patterns, Split split);

// Keeps only the first name of each file.
void file_list_remove_repeats(FileList* list);

// Returns the number of files that `others` has too. They are removed, unless no file would remain.
int file_list_remove(FileList* list, const FileList* others);

void file_list_free(FileList* list);
