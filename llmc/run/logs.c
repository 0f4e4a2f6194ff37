// The files of a run's folder other than its checkpoints: the logs, and the record of its settings.
#include <errno.h>
#include <jansson.h>
#include <sys/stat.h>
#include <unistd.h>

#include "run.h"

// ---------------------------------------------------------------------------------------------
// Logs

// Appends the lines of an earlier run, if there are any, to PATH.old.
static void copy_to_old(FILE* log, const char* path) {
    struct stat info;
    if (fstat(fileno(log), &info) != 0 || info.st_size == 0) {
        return;
    }
    char* old_path = text_format("%s.old", path);
    say("note: the lines that were in %s move to %s", path, old_path);
    file_check_unused(old_path, "log");
    MappedFile lines;
    fail_on(file_map(&lines, path));
    FILE* old = fopen(old_path, "a");
    if (!old || fwrite(lines.data, lines.bytes, 1, old) != 1 || fclose(old) != 0) {
        fail("cannot write %s: %s; choose another -o", old_path, strerror(errno));
    }
    file_unmap(&lines);
    free(old_path);
}

// Returns the length of the lines up to this step, and whether one of this step's lines has `key`.
static int64_t bytes_up_to_step(bool* has_key, FILE* log, int64_t step, const char* key) {
    char* line = NULL;
    size_t capacity = 0;
    int64_t kept_bytes = 0;
    for (int64_t bytes; (bytes = getline(&line, &capacity, log)) > 0;) {
        json_t* entry = json_loads(line, JSON_ALLOW_NUL, NULL);
        const int64_t its_step = json_integer_value(json_object_get(entry, "step"));
        if (entry && line[bytes - 1] == '\n' && its_step <= step) {
            kept_bytes = ftello(log);
            *has_key |= its_step == step && json_object_get(entry, key);
        }
        json_decref(entry);
    }
    free(line);
    return kept_bytes;
}

// Opens the log of a run that resumes after `step`, or with -1 of a new run. The lines of later
// steps are dropped, because those steps will run again. Validation and sampling come after the
// save, so they may or may not have been done: a line for this step with `key` shows that they
// were.
static FILE* open_log_file(bool* has_key, const char* path, int64_t step, const char* key) {
    file_check_unused(path, "log");
    FILE* file = fopen(path, "a+");
    if (file && step < 0) {
        copy_to_old(file, path);
    }
    const int64_t kept = file && step >= 0 ? bytes_up_to_step(has_key, file, step, key) : 0;
    if (!file || ftruncate(fileno(file), kept) != 0 || !freopen(path, "a", file)) {
        fail("cannot write %s: %s; choose another -o", path, strerror(errno));
    }
    file_add_to_used(fileno(file));
    return file;
}

static void log_open(Log* log, const Run* run, const char* name, const char* key) {
    const OutputConfig* out = &run->config.output;
    bool has_key = false;
    if (job.rank == 0 && out->dir) {
        if (log->file) {
            fclose(log->file);
        }
        char* path = text_format("%s/%s", out->dir, name);
        log->file = open_log_file(&has_key, path, run->saved_step, key);
        free(path);
        if (log->held_lines) {
            fputs(log->held_lines, log->file);
            fflush(log->file);
        }
    } else if (job.rank == 0 && !out->never_saves) {
        log->file = open_memstream(&log->held_lines, &log->held_bytes);
    }
    log->done_step = job_max(has_key) > 0 ? run->saved_step : -1;
}

bool logs_have_steps(const char* dir) {
    char* path = text_format("%s/log.jsonl", dir);
    FILE* file = fopen(path, "r");
    json_t* first = file ? json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    const bool has_steps = json_integer_value(json_object_get(first, "step")) > 0;
    if (file) {
        fclose(file);
    }
    json_decref(first);
    free(path);
    return has_steps;
}

// Jansson does not escape the control codes U+0080 to U+009F, which a terminal would obey and some
// readers take as line ends. In UTF-8 they are C2 80 to C2 9F.
static void write_line(FILE* file, const json_t* entry) {
    char* line = json_dumps(entry, 0);
    for (const unsigned char* c = (unsigned char*)line; *c; c++) {
        if (c[0] == 0xc2 && c[1] < 0xa0) {
            c++;
            fprintf(file, "\\u%04x", *c);
        } else {
            fputc(*c, file);
        }
    }
    if (fputc('\n', file) == EOF || fflush(file) != 0) {
        fail_after_saving("cannot write the log in -o: %s", strerror(errno));
    }
    free(line);
}

void log_write(Run* run, const Log* log, json_t* entry) {
    if (!entry) {
        return;
    }
    run->has_results = true;
    if (log->file) {
        write_line(log->file, entry);
    }
    json_decref(entry);
}

// ---------------------------------------------------------------------------------------------
// The settings

#define SETTINGS_PATH "%s/run_settings.json"

// Returns NULL if the file is anything else than a record of settings.
static json_t* parse_settings(FILE* file) {
    json_t* settings = json_loadf(file, 0, NULL);
    if (metadata_decode(settings) && metadata_get(settings, "seq-len") &&
        metadata_get(settings, "cp-scheme") && metadata_get(settings, "ranks")) {
        return settings;
    }
    json_decref(settings);
    return NULL;
}

static bool is_settings_file(FILE* file) {
    json_t* settings = parse_settings(file);
    const bool is_valid = settings;
    json_decref(settings);
    return is_valid;
}

json_t* logs_read_settings(const char* dir) {
    char* path = text_format(SETTINGS_PATH, dir);
    FILE* file = fopen(path, "r");
    free(path);
    if (!file) {
        return NULL;
    }
    json_t* settings = parse_settings(file);
    fclose(file);
    return settings;
}

// The paths of the stream's files, one per line.
static void set_file_list(json_t* settings, const char* key, const TokenStream* stream) {
    char* paths;
    size_t length;
    FILE* out = open_memstream(&paths, &length);
    for (int i = 0; i < stream->file_count; i++) {
        fprintf(out, "%s%s", i > 0 ? "\n" : "", stream->files[i].path);
    }
    fclose(out);
    metadata_set(settings, key, "%s", paths);
    free(paths);
}

// Records every flag's value, as of the latest start.
static void write_settings(const Run* run) {
    json_t* settings = json_object();
    options_save(&run->config, settings, true);
    metadata_set(settings, "ranks", "%d", job.size);
    metadata_set(settings, "device", "%s", run->device);
    set_file_list(settings, "train_files", &run->train.stream);
    set_file_list(settings, "val_files", &run->val.stream);
    json_t* encoded = metadata_encode(settings);
    char* path = text_format(SETTINGS_PATH, run->config.output.dir);
    FILE* file = file_create(path, "record of settings", is_settings_file);
    if (json_dumpf(encoded, file, JSON_INDENT(1)) != 0 || fclose(file) != 0) {
        fail("cannot write %s: %s", path, strerror(errno));
    }
    free(path);
    json_decref(encoded);
    json_decref(settings);
}

void logs_open(Run* run) {
    log_open(&run->log, run, "log.jsonl", "val_loss");
    if (wants_samples(&run->config.sample)) {
        log_open(&run->samples, run, "samples.jsonl", "sample");
    }
    if (job.rank == 0 && run->config.output.dir) {
        write_settings(run);
    }
}
