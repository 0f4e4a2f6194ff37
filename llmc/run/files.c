// Opens and maps the files that a run reads, and keeps its outputs from replacing any of them.
#include "files.h"

#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// A mapped file has lost a page. A page of zeros takes its place, so that the run gets as far as
// saving. The step that read it is abandoned.
static void on_bus_error(int number, siginfo_t* info, void* context) {
    static const char message[] =
        "a data file was cut short or lost while the run was reading it; restore it, and resume";
    (void)number;
    (void)context;
    const uintptr_t page_bytes = getpagesize();
    char* page = (char*)info->si_addr - (uintptr_t)info->si_addr % page_bytes;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (!job.can_save || mmap(page, page_bytes, PROT_READ, flags, -1, 0) == MAP_FAILED) {
        fail_without_mpi("%s", message);
    }
    job.pending_error = message;
}

typedef struct {
    dev_t device;
    ino_t inode;
} FileId;

static FileId* used_files;
static int used_count;

void file_add_to_used(int descriptor) {
    struct stat info;
    if (fstat(descriptor, &info) == 0) {
        used_files = HOST_RESIZE(used_files, FileId, round_up(used_count + 1, 1024));
        used_files[used_count++] = (FileId){info.st_dev, info.st_ino};
    }
}

// The standard streams count too, because a shell may have redirected them to a file.
static bool is_used(const struct stat* file) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        struct stat info;
        if (fstat(stream, &info) == 0 && info.st_dev == file->st_dev &&
            info.st_ino == file->st_ino) {
            return true;
        }
    }
    for (int i = 0; i < used_count; i++) {
        if (used_files[i].device == file->st_dev && used_files[i].inode == file->st_ino) {
            return true;
        }
    }
    return false;
}

void file_check_unused(const char* path, const char* kind) {
    struct stat info;
    if (stat(path, &info) == 0 && S_ISREG(info.st_mode) && is_used(&info)) {
        fail(
            "this run already reads or writes %s, so it cannot also be the %s; choose another name",
            path, kind);
    }
}

void file_check_replaceable(const char* path, const char* kind, FileTest* is_earlier_output) {
    file_check_unused(path, kind);
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISREG(info.st_mode) || info.st_size == 0) {
        return;
    }
    FILE* file = fopen(path, "rb");
    if (!file || !is_earlier_output(file)) {
        fail("%s is there already, and is not a %s; remove it, or choose another name", path, kind);
    }
    fclose(file);
}

FILE* file_create(const char* path, const char* kind, FileTest* is_earlier_output) {
    file_check_replaceable(path, kind, is_earlier_output);
    FILE* file = fopen(path, "w");
    if (!file) {
        fail("cannot write %s: %s", path, strerror(errno));
    }
    file_add_to_used(fileno(file));
    return file;
}

static bool is_lfs_pointer(FILE* file) {
    const char pointer[] = "version https://git-lfs";
    char start[sizeof pointer] = "";
    return pread(fileno(file), start, strlen(pointer), 0) > 0 && strcmp(start, pointer) == 0;
}

Error file_open(FILE** file, int64_t* bytes, const char* path) {
    struct stat info;
    if (stat(path, &info) != 0) {
        return text_format("cannot open %s: %s", path, strerror(errno));
    }
    if (S_ISDIR(info.st_mode)) {
        return text_format("%s is a folder; name a file in it", path);
    }
    if (!S_ISREG(info.st_mode)) {
        return text_format("%s is a pipe or a device; save its contents to a file first", path);
    }
    if (info.st_size == 0) {
        return text_format("%s is empty; if it was downloaded or copied, do that again", path);
    }
    *bytes = info.st_size;
    *file = fopen(path, "rb");
    if (!*file) {
        return text_format("cannot open %s: %s", path, strerror(errno));
    }
    if (is_lfs_pointer(*file)) {
        fclose(*file);
        *file = NULL;
        return text_format("%s is a Git LFS pointer; fetch the file with `git lfs pull`", path);
    }
    file_add_to_used(fileno(*file));
    return NULL;
}

Error file_map(MappedFile* file, const char* path) {
    FILE* opened = NULL;
    int64_t bytes = 0;
    Error error = file_open(&opened, &bytes, path);
    if (error) {
        return error;
    }
    const char* data = mmap(NULL, bytes, PROT_READ, MAP_SHARED, fileno(opened), 0);
    fclose(opened);
    if (data == MAP_FAILED) {
        return text_format("cannot map %s into memory: %s", path, strerror(errno));
    }
    const struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, &action, NULL);
    *file = (MappedFile){data, bytes};
    return NULL;
}

void file_unmap(MappedFile* file) {
    if (file->data) {
        munmap((void*)file->data, file->bytes);
    }
    *file = (MappedFile){0};
}

Error file_is_not(const char* path, const char* expected, const char* start, int64_t bytes) {
    char* quote = text_printable(start, min64(bytes, 32));
    quote[strcspn(quote, "\n")] = 0;
    Error error =
        text_format("%s is not %s. It starts with \"%s\"; if that is a web page, download "
                    "the file again",
                    path, expected, quote);
    free(quote);
    return error;
}
