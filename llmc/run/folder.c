// A run's folder: making and locking it, and finding and deleting its checkpoints.
#include "folder.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

// ---------------------------------------------------------------------------------------------
// Finding checkpoints

#define CHECKPOINT_NAME "step_%08ld.safetensors"

char* folder_checkpoint_path(const char* dir, int64_t step) {
    return text_format("%s%s" CHECKPOINT_NAME, dir, dir[strlen(dir) - 1] == '/' ? "" : "/", step);
}

static int newest_first(const void* first, const void* second) {
    const int64_t a = *(const int64_t*)first;
    const int64_t b = *(const int64_t*)second;
    if (a == b) {
        return 0;
    }
    return a > b ? -1 : 1;
}

// The folder's name may have characters that mean something to glob.
static void find_files(glob_t* found, const char* dir, const char* names) {
    char* pattern;
    size_t length;
    FILE* out = open_memstream(&pattern, &length);
    for (const char* c = dir; *c; c++) {
        fprintf(out, "%s%c", strchr("*?[\\", *c) ? "\\" : "", *c);
    }
    fprintf(out, "/%s", names);
    fclose(out);
    glob(pattern, GLOB_NOSORT, NULL, found);
    free(pattern);
}

// Returns the steps of the files named CHECKPOINT_NAME + `suffix`, newest first, and then -1.
static int64_t* list_steps(const char* dir, const char* suffix) {
    glob_t found = {0};
    if (dir && job.rank == 0) {
        find_files(&found, dir, "step_[0-9]*");
    }
    int64_t* steps = HOST_ALLOC(int64_t, (int64_t)found.gl_pathc + 1);
    int count = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char* name = strrchr(found.gl_pathv[i], '/') + 1;
        const int64_t step = strtoll(name + strlen("step_"), NULL, 10);
        char* expected = text_format(CHECKPOINT_NAME "%s", step, suffix);
        if (strcmp(name, expected) == 0) {
            steps[count++] = step;
        }
        free(expected);
    }
    globfree(&found);
    qsort(steps, count, sizeof *steps, newest_first);
    steps[count] = -1;
    return steps;
}

// Rank 0's value.
static int64_t share_step(int64_t step) {
    job_broadcast(&step, sizeof step);
    return step;
}

int64_t folder_newest_step(const char* dir) {
    int64_t* steps = list_steps(dir, "");
    const int64_t newest = steps[0];
    free(steps);
    return share_step(newest);
}

// Returns whether rank 0 has found damage, and warns of it. Damage on other ranks ends the job.
static bool pass_over(Error error) {
    bool first_rank_failed = error != NULL;
    job_broadcast(&first_rank_failed, sizeof first_rank_failed);
    if (!first_rank_failed) {
        fail_on(error);
        return false;
    }
    say("warning: passing over a checkpoint: %s", error);
    free(error);
    return true;
}

static void open_newest_before(Checkpoint* file, const char* dir, int64_t before_step) {
    int64_t* steps = list_steps(dir, "");
    const int64_t* next = steps;
    int64_t step = before_step;
    char* path = NULL;
    do {
        while (*next >= step) {
            next++;
        }
        step = share_step(*next);
        if (step < 0) {
            fail("every checkpoint in %s is damaged; restore one, or choose another -o to start "
                 "again",
                 dir);
        }
        free(path);
        path = folder_checkpoint_path(dir, step);
        checkpoint_close(file);
    } while (pass_over(checkpoint_try_open(file, path)));
    checkpoint_check_content(file, CONTENT_CHECKPOINT);
    if (checkpoint_count(file, "step") != step) {
        fail(
            "%s holds step %ld, which is not the step in its name; rename it, or move it out of %s",
            path, checkpoint_count(file, "step"), dir);
    }
    free(path);
    free(steps);
}

void folder_open_checkpoint(Checkpoint* file, const char* dir) {
    open_newest_before(file, dir, INT64_MAX);
}

void folder_load_checkpoint(Params* params, Checkpoint* file, const char* dir, Content content) {
    while (pass_over(checkpoint_load(params, file, content))) {
        open_newest_before(file, dir, checkpoint_count(file, "step"));
    }
}

// ---------------------------------------------------------------------------------------------
// Deleting checkpoints

// Deletes a step's checkpoint if its metadata has this key, and returns whether it did. A file that
// has a checkpoint's name but other contents is the user's, so it stays.
static bool delete_if_it_has(const char* dir, int64_t step, const char* key) {
    char* path = folder_checkpoint_path(dir, step);
    Checkpoint file;
    free(checkpoint_try_open(&file, path));
    const char* its_step = metadata_get(file.metadata, "step");
    const bool deletes =
        its_step && strtoll(its_step, NULL, 10) == step && metadata_get(file.metadata, key);
    checkpoint_close(&file);
    if (deletes) {
        unlink(path);
    }
    free(path);
    return deletes;
}

void folder_delete_automatic(const char* dir, int64_t step) {
    int64_t* steps = list_steps(dir, "");
    for (const int64_t* older = steps; *older >= 0; older++) {
        if (*older < step && !delete_if_it_has(dir, *older, AUTOMATIC)) {
            break;
        }
    }
    free(steps);
}

void folder_prune(const char* dir, int64_t last_step, int64_t keep) {
    int64_t* steps = list_steps(keep > 0 ? dir : NULL, "");
    for (const int64_t* step = steps; *step >= 0; step++) {
        if (*step > last_step) {
            continue;
        }
        if (keep > 0) {
            keep--;
        } else {
            delete_if_it_has(dir, *step, "step");
        }
    }
    free(steps);
}

// These are left by a job that was killed while it saved.
static void delete_partial_files(const char* dir) {
    int64_t* steps = list_steps(dir, PARTIAL);
    for (const int64_t* step = steps; *step >= 0; step++) {
        char* path = text_format("%s/" CHECKPOINT_NAME PARTIAL, dir, *step);
        unlink(path);
        free(path);
    }
    free(steps);
}

// ---------------------------------------------------------------------------------------------
// The folder itself

#define DEFAULT_PARENT "runs"

// Takes rank 0's name, which may be empty.
static char* share_name(ShortText name) {
    job_broadcast(&name, sizeof name);
    return name.text[0] ? text_format("%s", name.text) : NULL;
}

char* folder_make_default(void) {
    ShortText name = {""};
    while (job.rank == 0) {
        const time_t now = time(NULL);
        strftime(name.text, sizeof name.text, DEFAULT_PARENT "/%Y-%m-%d_%H-%M-%S", localtime(&now));
        const bool has_parent = mkdir(DEFAULT_PARENT, 0777) == 0 || errno == EEXIST;
        if (has_parent && mkdir(name.text, 0777) == 0) {
            break;
        }
        if (errno != EEXIST) {
            fail("cannot make the folder %s to save this run in: %s; give -o DIR, or -o none",
                 name.text, strerror(errno));
        }
        sleep(1);  // another run has taken this second's name
    }
    return share_name(name);
}

char* folder_newest_default(void) {
    const char* pattern =
        DEFAULT_PARENT "/[0-9][0-9][0-9][0-9]-*-*_*-*-[0-9][0-9]/step_*.safetensors";
    ShortText name = {""};
    glob_t found = {0};
    if (job.rank == 0 && glob(pattern, 0, NULL, &found) == 0) {
        snprintf(name.text, sizeof name.text, "%s", dirname(found.gl_pathv[found.gl_pathc - 1]));
    }
    globfree(&found);
    return share_name(name);
}

// As `mkdir -p` does.
static void make_parent_folders(char* path) {
    for (char* slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0777);
        *slash = '/';
    }
}

// The lock is on the log file. The operating system releases it however the job ends.
void folder_lock(const char* dir, bool create) {
    static int lock = -1;
    if (!dir || job.rank != 0 || lock >= 0) {
        return;
    }
    char* path = text_format("%s/log.jsonl", dir);
    if (create) {
        make_parent_folders(path);
    }
    lock = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0666);
    const bool cannot_create = create && lock < 0;
    if (cannot_create || (lock >= 0 && access(dir, W_OK) != 0)) {
        fail("cannot write in %s: %s; choose another -o", dir, strerror(errno));
    }
    free(path);
    if (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0) {
        if (errno == EWOULDBLOCK) {
            fail("another job is writing to %s; wait for it to end, or choose another -o", dir);
        }
        say("warning: %s cannot be locked (%s), so do not start a second job on it", dir,
            strerror(errno));
    }
    delete_partial_files(dir);
}
