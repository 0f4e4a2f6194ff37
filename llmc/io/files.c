#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmc/system/job.h"

int64_t file_number(const char* path, int64_t otherwise) {
    char line[64] = "";
    FILE* file = fopen(path, "r");
    if (file) {
        line[fread(line, 1, sizeof line - 1, file)] = 0;
        fclose(file);
    }
    return *line >= '0' && *line <= '9' ? strtoll(line, NULL, 10) : otherwise;
}

FILE* file_open(const char* path, int64_t* size) {
    struct stat info;
    if (stat(path, &info) != 0) {
        fail("cannot open %s: %s", path, strerror(errno));
    }
    if (S_ISDIR(info.st_mode)) {
        fail("%s is a folder; name a file in it", path);
    }
    if (!S_ISREG(info.st_mode)) {
        fail("%s is a pipe or a device; save its contents to a file, and name that", path);
    }
    if (info.st_size == 0) {
        fail("%s is empty; if it was downloaded or copied, do that again", path);
    }
    FILE* file = fopen(path, "rb");
    if (!file) {
        fail("cannot open %s: %s", path, strerror(errno));
    }
    *size = info.st_size;
    return file;
}

void file_read_at(FILE* file, const char* path, void* data, int64_t offset, int64_t bytes) {
    if (fseeko(file, offset, SEEK_SET) != 0 || (int64_t)fread(data, 1, bytes, file) != bytes) {
        fail("cannot read %" PRId64 " bytes at offset %" PRId64 " of %s: %s", bytes, offset, path,
             feof(file) ? "the file ends before that" : strerror(errno));
    }
}

char* file_read_all(const char* path, int64_t* size, int64_t limit) {
    FILE* file = file_open(path, size);
    if (*size > limit) {
        fail("%s has %s, and such a file has %s at most; is it the right one?", path,
             text_bytes((double)*size).text, text_bytes((double)limit).text);
    }
    char* data = host_alloc(*size + 1);
    file_read_at(file, path, data, 0, *size);
    fclose(file);
    return data;
}

const char* file_mistaken_kind(const void* start, int64_t bytes, bool where_binary) {
#define MAGIC(text) text, sizeof(text) - 1
    static const struct {
        const char* magic;
        int64_t length;
        const char* kind;
    } kinds[] = {
        {MAGIC("version https://git-lfs"), "a Git LFS pointer; fetch the file with `git lfs pull`"},
        {MAGIC("\x1f\x8b\x08"), "compressed with gzip; unpack it with gunzip, or" PREPARE},
        {MAGIC("\x28\xb5\x2f\xfd"), "compressed with zstd; unpack it with unzstd, or" PREPARE},
        {MAGIC("\xfd\x37zXZ"), "compressed with xz; unpack it with unxz, or" PREPARE},
        {MAGIC("PK\x03\x04"), "a zip archive (as are .docx, .epub and .pt); extract its contents"},
        {MAGIC("PAR1\x15"), "a Parquet table;" PREPARE},
        {MAGIC("%PDF-"), "a PDF; extract its text with pdftotext"},
        {MAGIC("\x93NUMPY"), "a NumPy array;" PREPARE},
    };
#undef MAGIC
    for (int i = 0; i < COUNT(kinds); i++) {
        if (bytes >= kinds[i].length && memcmp(start, kinds[i].magic, kinds[i].length) == 0) {
            return kinds[i].kind;
        }
    }
    // Binary data of any length has control characters in it.
    const unsigned char* s = start;
    bool text = where_binary && bytes >= 8;
    for (int64_t i = 0; text && i < bytes; i++) {
        text = s[i] >= ' ' || s[i] == '\n' || s[i] == '\r' || s[i] == '\t';
    }
    if (text) {
        return s[0] == '<' || memmem(s, bytes, "<html", 5)
                   ? "a web page, as a failed download leaves; download the file again"
                   : "text; to train on it, rename it from *.bin, or" PREPARE;
    }
    return NULL;
}

NewFile file_create(const char* path) {
    struct stat info;
    if (stat(path, &info) == 0 && !S_ISREG(info.st_mode)) {
        fail("cannot write %s: it is a folder or a device; name a file", path);
    }
    NewFile new_file = {NULL, path, text_format("%s" PARTIAL, path)};
    new_file.file = fopen(new_file.temporary, "wb");
    if (!new_file.file) {
        fail("cannot write %s: %s", path, strerror(errno));
    }
    return new_file;
}

static void give_up(const NewFile* f) {
    const int cause = errno;
    unlink(f->temporary);
    fail("cannot write %s: %s; the files from before are untouched", f->path, strerror(cause));
}

void file_write_at(NewFile* f, const void* data, int64_t offset, int64_t bytes) {
    if (fseeko(f->file, offset, SEEK_SET) != 0 ||
        (int64_t)fwrite(data, 1, bytes, f->file) != bytes) {
        give_up(f);
    }
}

// The new name, too, must be on the disk before an older file may go.
void file_commit(NewFile* f) {
    if (fflush(f->file) != 0 || fsync(fileno(f->file)) != 0 || fclose(f->file) != 0 ||
        rename(f->temporary, f->path) != 0) {
        give_up(f);
    }
    const int folder = open(dirname(f->temporary), O_RDONLY);
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    free(f->temporary);
}

void file_discard(NewFile* f) {
    fclose(f->file);
    unlink(f->temporary);
    free(f->temporary);
}
