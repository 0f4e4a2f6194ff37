// Expands globs and folders into a list of files, and finds the files that have several names.
#include "file_list.h"

#include <errno.h>
#include <fts.h>
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

static void append(FileList* list, ListedFile file) {
    list->files = HOST_RESIZE(list->files, ListedFile, round_up(list->count + 1, 1024));
    list->files[list->count++] = file;
}

static void append_path(FileList* list, const char* path, const struct stat* info) {
    append(list, (ListedFile){text_format("%s", path), info->st_dev, info->st_ino});
}

void file_list_free(FileList* list) {
    for (int i = 0; i < list->count; i++) {
        free(list->files[i].path);
    }
    free(list->files);
    free(list->val_folders);
    *list = (FileList){0};
}

// ---------------------------------------------------------------------------------------------
// Folders

enum { NOT_A_SHARD = -1 };

// The last of the two words decides, as in pretrain_val_000.bin.
static int split_of_shard(const char* path) {
    const char* name = strrchr(path, '/') + 1;
    const char* extension = strrchr(name, '.');
    int split = NOT_A_SHARD;
    if (!extension || strcasecmp(extension, ".bin") != 0) {
        return split;
    }
    for (const char* at = name; at < extension; at++) {
        if (strncasecmp(at, "train", strlen("train")) == 0) {
            split = SPLIT_TRAIN;
        } else if (strncasecmp(at, "val", strlen("val")) == 0) {
            split = SPLIT_VAL;
        }
    }
    return split;
}

// Follows links, also to folders.
static FileList walk_folder(const char* folder, bool with_subfolders) {
    FileList found = {0};
    char* roots[] = {(char*)folder, NULL};
    FTS* walk = fts_open(roots, FTS_LOGICAL, NULL);
    for (FTSENT* entry; walk && (entry = fts_read(walk));) {
        const int kind = entry->fts_info;
        const bool is_skipped = entry->fts_name[0] == '.' || (kind == FTS_D && !with_subfolders);
        if (entry->fts_level > 0 && is_skipped) {
            fts_set(walk, entry, FTS_SKIP);
        } else if (kind == FTS_DNR || kind == FTS_ERR || kind == FTS_NS) {
            fail("cannot read %s: %s", entry->fts_path, strerror(entry->fts_errno));
        } else if (kind == FTS_SLNONE) {
            fail("%s is a link to a file that does not exist", entry->fts_path);
        } else if (kind == FTS_F && entry->fts_statp->st_size > 0) {
            append_path(&found, entry->fts_path, entry->fts_statp);
        } else if (kind == FTS_F && split_of_shard(entry->fts_path) != NOT_A_SHARD) {
            fail("%s is empty; if it was downloaded or copied, do that again", entry->fts_path);
        }
    }
    if (walk) {
        fts_close(walk);
    }
    return found;
}

static bool has_shard(const FileList* list, Split split) {
    for (int i = 0; i < list->count; i++) {
        if (split_of_shard(list->files[i].path) == (int)split) {
            return true;
        }
    }
    return false;
}

// A folder that has shards of its own does not give those of its subfolders.
static Error add_folder(FileList* list, const char* folder, Split split) {
    FileList found = walk_folder(folder, false);
    if (!has_shard(&found, SPLIT_TRAIN) && !has_shard(&found, SPLIT_VAL)) {
        file_list_free(&found);
        found = walk_folder(folder, true);
    }
    const bool has_val_shards = has_shard(&found, SPLIT_VAL);
    const bool has_shards = has_val_shards || has_shard(&found, SPLIT_TRAIN);
    const int count_before = list->count;
    for (int i = 0; i < found.count; i++) {
        ListedFile* f = &found.files[i];
        if (!has_shards || split_of_shard(f->path) == (int)split) {
            append(list, *f);
            f->path = NULL;
        }
    }
    file_list_free(&found);

    if (has_val_shards) {
        char* earlier = list->val_folders;
        list->val_folders =
            text_format("%s%s%s", earlier ? earlier : "", earlier ? "\n" : "", folder);
        free(earlier);
    }
    if (list->count > count_before) {
        return NULL;
    }
    if (has_shards) {
        return text_format("the folder %s has shards, but none is named %s", folder,
                           split == SPLIT_TRAIN ? "*train*.bin" : "*val*.bin");
    }
    return text_format("the folder %s has no files, except hidden or empty ones", folder);
}

// ---------------------------------------------------------------------------------------------
// Patterns

static Error add_path(FileList* list, const char* path, Split split) {
    struct stat info;
    if (stat(path, &info) != 0) {
        return text_format("cannot open %s: %s", path, strerror(errno));
    }
    if (S_ISDIR(info.st_mode)) {
        return add_folder(list, path, split);
    }
    append_path(list, path, &info);
    return NULL;
}

// A pattern that is also a file's name means that file, even if it has a * in it.
static Error add_pattern(FileList* list, const char* pattern, Split split) {
    const bool exists = access(pattern, F_OK) == 0 || errno == EACCES;
    if (exists || !strpbrk(pattern, "*?[~\\")) {
        return add_path(list, pattern, split);
    }
    glob_t found = {0};
    Error error = NULL;
    if (glob(pattern, GLOB_TILDE, NULL, &found) != 0) {
        error = text_format("no file matches %s", pattern);
    }
    for (size_t i = 0; i < found.gl_pathc && !error; i++) {
        error = add_path(list, found.gl_pathv[i], split);
    }
    globfree(&found);
    return error;
}

static int compare_paths(const void* a, const void* b) {
    return strcmp(((const ListedFile*)a)->path, ((const ListedFile*)b)->path);
}

static void sort(FileList* list, int (*compare)(const void*, const void*)) {
    if (list->files) {
        qsort(list->files, list->count, sizeof(ListedFile), compare);
    }
}

Error file_list_find(FileList* list, const char* patterns, Split split) {
    *list = (FileList){0};
    char* lines = patterns ? text_format("%s", patterns) : NULL;
    Error error = NULL;
    for (char* rest = lines; rest && !error;) {
        error = add_pattern(list, strsep(&rest, "\n"), split);
    }
    free(lines);
    sort(list, compare_paths);
    return error;
}

// ---------------------------------------------------------------------------------------------
// Files that are named twice

static int compare_inodes(const void* first, const void* second) {
    const ListedFile* a = first;
    const ListedFile* b = second;
    if (a->device != b->device) {
        return a->device < b->device ? -1 : 1;
    }
    if (a->inode != b->inode) {
        return a->inode < b->inode ? -1 : 1;
    }
    return 0;
}

static int compare_inodes_and_paths(const void* a, const void* b) {
    const int order = compare_inodes(a, b);
    return order != 0 ? order : compare_paths(a, b);
}

void file_list_remove_repeats(FileList* list) {
    sort(list, compare_inodes_and_paths);
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        const ListedFile* f = &list->files[i];
        if (kept > 0 && compare_inodes(f, &list->files[kept - 1]) == 0) {
            free(f->path);
        } else {
            list->files[kept++] = *f;
        }
    }
    list->count = kept;
    sort(list, compare_paths);
}

int file_list_remove(FileList* list, const FileList* others) {
    if (others->count == 0) {
        return 0;
    }
    FileList by_inode = {HOST_ALLOC(ListedFile, others->count), others->count};
    memcpy(by_inode.files, others->files, others->count * sizeof(ListedFile));
    sort(&by_inode, compare_inodes);

    // Swapping moves the files that stay to the front, in their order.
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        const ListedFile file = list->files[i];
        if (!bsearch(&file, by_inode.files, by_inode.count, sizeof file, compare_inodes)) {
            list->files[i] = list->files[kept];
            list->files[kept++] = file;
        }
    }
    free(by_inode.files);

    const int shared = list->count - kept;
    while (kept > 0 && list->count > kept) {
        free(list->files[--list->count].path);
    }
    return shared;
}
