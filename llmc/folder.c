// A run's folder: making and locking it, and finding and deleting its checkpoints.
#include "folder.h"

#include <dirent.h>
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

static int newest_first(const void* a, const void* b) {
    return (*(const int64_t*)a < *(const int64_t*)b) - (*(const int64_t*)a > *(const int64_t*)b);
}

// Returns the steps of the files named CHECKPOINT_NAME + `suffix`, newest first, and then -1.
static int64_t* list_steps(const char* dir, const char* suffix) {
    struct dirent** entries = NULL;
    const int files = dir && job.rank == 0 ? scandir(dir, &entries, NULL, NULL) : 0;
    int64_t* steps = HOST_ALLOC(int64_t, max64(files, 0) + 1);
    int count = 0;
    for (int i = 0; i < files; i++) {
        const char* name = entries[i]->d_name;
        steps[count] = strtoll(name + strcspn(name, "0123456789"), NULL, 10);
        char* expected = text_format(CHECKPOINT_NAME "%s", steps[count], suffix);
        count += strcmp(name, expected) == 0;
        free(expected);
        free(entries[i]);
    }
    free(entries);
    qsort(steps, count, sizeof *steps, newest_first);
    steps[count] = -1;
    return steps;
}

int64_t folder_newest_step(const char* dir) {
    int64_t* steps = list_steps(dir, "");
    const int64_t newest = steps[0];
    free(steps);
    return (int64_t)job_max((double)newest);
}

// Returns whether rank 0 has found damage, and warns of it. Damage on other ranks ends the job.
static bool pass_over(Error error) {
    if (job_max(job.rank == 0 && error) == 0) {
        fail_on(error);
        return false;
    }
    char* printable = text_printable(error ? error : "", error ? (int64_t)strlen(error) : 0);
    say("warning: passing over a checkpoint: %s", printable);
    free(printable);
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
        step = (int64_t)job_max((double)*next);  // the other ranks have -1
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
        if (*step <= last_step && keep-- <= 0) {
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

// The lock is on the log file. The operating system releases it however the job ends.
void folder_lock(const char* dir, bool create) {
    static int lock = -1;
    if (!dir || job.rank != 0 || lock >= 0) {
        return;
    }
    char* path = text_format("%s/log.jsonl", dir);
    for (char* slash = path; create && (slash = strchr(slash + 1, '/'));) {  // like mkdir -p
        *slash = 0;
        mkdir(path, 0777);
        *slash = '/';
    }
    lock = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0666);
    if (lock < 0 ? create : access(dir, W_OK) != 0) {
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
