#include "rundir.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files.h"
#include "llmc/system/job.h"

#define CHECKPOINT_NAME "step_%08" PRId64 ".safetensors"

char* rundir_checkpoint_path(const char* dir, int64_t step) {
    return text_format("%s%s" CHECKPOINT_NAME, dir, dir[strlen(dir) - 1] == '/' ? "" : "/", step);
}

// The step in a name that is CHECKPOINT_NAME and then `suffix`, or -1.
static int64_t step_of(const char* name, const char* suffix) {
    const int64_t step = strtoll(name + strcspn(name, "0123456789"), NULL, 10);
    char expected[64];
    snprintf(expected, sizeof expected, CHECKPOINT_NAME "%s", step, suffix);
    return strcmp(name, expected) == 0 ? step : -1;
}

int64_t rundir_newest_before(const char* dir, int64_t limit) {
    int64_t newest = -1;
    DIR* folder = dir && job_rank() == 0 ? opendir(dir) : NULL;
    if (!folder) {
        return newest;
    }
    for (struct dirent* entry; (entry = readdir(folder));) {
        const int64_t step = step_of(entry->d_name, "");
        newest = step < limit ? max64(newest, step) : newest;
    }
    closedir(folder);
    return newest;
}

void rundir_prune(const char* dir, int64_t step, int64_t keep) {
    for (int64_t kept = 0, at = step + 1; keep && (at = rundir_newest_before(dir, at)) >= 0;) {
        if (kept++ >= keep) {
            char* path = rundir_checkpoint_path(dir, at);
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

// What a job that was killed in the middle of a save left behind.
static void remove_partial_checkpoints(const char* dir) {
    DIR* folder = opendir(dir);
    if (!folder) {
        return;
    }
    for (struct dirent* entry; (entry = readdir(folder));) {
        if (step_of(entry->d_name, PARTIAL) >= 0) {
            unlinkat(dirfd(folder), entry->d_name, 0);
        }
    }
    closedir(folder);
}

// The lock is on the log. The kernel lets go of it however the job ends.
void rundir_lock(const char* dir, bool create) {
    static int held = -1;
    if (!dir || job_rank() != 0 || held >= 0) {
        return;
    }
    if (create) {
        make_folders(dir);
    }
    char* path = text_format("%s/log.jsonl", dir);
    held = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0666);
    if (held < 0 ? create : access(dir, W_OK) != 0) {
        fail("cannot write in %s: %s; choose another -o", dir, strerror(errno));
    }
    free(path);
    if (held >= 0 && flock(held, LOCK_EX | LOCK_NB) != 0) {
        if (errno == EWOULDBLOCK) {
            fail("another job is writing to %s; wait for it to end, or choose another -o", dir);
        }
        say("warning: %s cannot be locked (%s), so start no second job on it", dir,
            strerror(errno));
    }
    remove_partial_checkpoints(dir);
}

// Reads the whole lines of steps up to `step`, and returns their bytes. Sets `found` if one of them
// starts with `start`.
static int64_t read_through(FILE* log, int64_t step, const char* start, bool* found) {
    int64_t bytes = 0;
    char* line = NULL;
    size_t room = 0;
    rewind(log);
    for (int64_t length; (length = getline(&line, &room, log)) > 0; bytes += length) {
        const int64_t its_step = strtoll(line + strcspn(line, "0123456789"), NULL, 10);
        if (line[length - 1] != '\n' || its_step > step) {
            break;
        }
        *found |= strncmp(line, start, strlen(start)) == 0;
    }
    free(line);
    fseek(log, 0, SEEK_END);
    return bytes;
}

FILE* rundir_open_log(const char* dir, const char* name, int64_t step) {
    if (!dir || job_rank() != 0) {
        return NULL;
    }
    char* path = text_format("%s/%s", dir, name);
    FILE* log = fopen(path, "a+");
    if (!log || ftruncate(fileno(log), read_through(log, step, "", &(bool){false})) != 0 ||
        !freopen(path, "a+", log)) {  // or its buffer would still hold the dropped lines
        fail("cannot write %s: %s; choose another -o", path, strerror(errno));
    }
    free(path);
    return log;
}

bool rundir_log_has(FILE* log, int64_t step, const char* key) {
    char start[64];
    snprintf(start, sizeof start, "{\"step\": %" PRId64 ", \"%s\"", step, key);
    bool found = false;
    if (log) {
        read_through(log, step, start, &found);
    }
    return job_max(found) > 0;
}

void rundir_sync_log(FILE* log) {
    if (log) {
        fsync(fileno(log));
    }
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
