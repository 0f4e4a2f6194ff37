#include "rundir.h"

#include <dirent.h>
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files.h"
#include "job.h"

#define CHECKPOINT_NAME "step_%08" PRId64 ".safetensors"

char* rundir_checkpoint_path(const char* dir, int64_t step) {
    return text_format("%s%s" CHECKPOINT_NAME, dir, dir[strlen(dir) - 1] == '/' ? "" : "/", step);
}

// The step of the newest checkpoint before step `limit`, or -1.
static int64_t newest_before(const char* dir, int64_t limit) {
    int64_t newest = -1;
    DIR* folder = opendir(dir);
    if (!folder) {
        return newest;
    }
    for (struct dirent* entry; (entry = readdir(folder));) {
        const char* name = entry->d_name;
        int64_t step = strtoll(name + strcspn(name, "0123456789"), NULL, 10);
        char expected[64];
        snprintf(expected, sizeof expected, CHECKPOINT_NAME, step);
        if (strcmp(name, expected) == 0 && step < limit) {
            newest = max64(newest, step);
        }
    }
    closedir(folder);
    return newest;
}

char* rundir_newest_checkpoint(const char* dir) {
    int64_t step = job_rank() == 0 ? newest_before(dir, INT64_MAX) : -1;
    job_broadcast(&step, sizeof step);
    return step < 0 ? NULL : rundir_checkpoint_path(dir, step);
}

void rundir_prune(const char* dir, int64_t keep) {
    if (job_rank() != 0 || keep == 0) {
        return;
    }
    for (int64_t step = INT64_MAX; (step = newest_before(dir, step)) >= 0;) {
        if (keep-- <= 0) {
            char* path = rundir_checkpoint_path(dir, step);
            unlink(path);
            free(path);
        }
    }
}

// Like mkdir -p. A failure shows when the log is opened.
static void make_folders(const char* dir) {
    char* path = text_format("%s/", dir);
    for (char* slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path, 0777);
        *slash = '/';
    }
    free(path);
}

// The bytes at the log's start that are whole lines of steps up to `step`.
static int64_t log_bytes_through(FILE* log, int64_t step) {
    int64_t bytes = 0;
    char* line = NULL;
    size_t room = 0;
    rewind(log);
    for (int64_t length; (length = getline(&line, &room, log)) > 0; bytes += length) {
        if (line[length - 1] != '\n' ||
            strtoll(line + strcspn(line, "0123456789"), NULL, 10) > step) {
            break;
        }
    }
    free(line);
    return bytes;
}

FILE* rundir_open_log(const char* dir, const char* name, int64_t step) {
    if (!dir || job_rank() != 0) {
        return NULL;
    }
    make_folders(dir);
    char* path = text_format("%s/%s", dir, name);
    FILE* log = access(dir, W_OK) == 0 ? fopen(path, "a+") : NULL;
    if (!log || ftruncate(fileno(log), log_bytes_through(log, step)) != 0 ||
        fseek(log, 0, SEEK_END) != 0) {
        fail("cannot write %s: %s; choose another -o", path, strerror(errno));
    }
    free(path);
    return log;
}

void rundir_close_log(FILE* log) {
    if (log) {
        fclose(log);
    }
}

void rundir_log(FILE* log, const char* format, ...) {
    if (!log) {
        return;
    }
    va_list args;
    va_start(args, format);
    vfprintf(log, format, args);
    va_end(args);
    if (fputc('\n', log) == EOF || fflush(log) != 0) {
        fail("cannot write the log in -o: %s", strerror(errno));
    }
}
