// The settings in a file's metadata: storing them, inheriting them, and comparing with them.
#include "flags.h"

void options_save(const Config* config, json_t* metadata, bool all) {
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        if (!f->name || (!all && f->role < SHAPE)) {
            continue;
        }
        char* value = flag_value(config, f);
        if (value) {
            metadata_set(metadata, f->name, "%s", value);
        }
        free(value);
    }
}

// Returns NULL if the file lacks the flag and its value has to be computed.
static const char* stored_value(const json_t* metadata, const Flag* f) {
    const char* stored = metadata_get(metadata, f->name);
    if (stored) {
        return stored;
    }
    if (f->if_missing) {
        return f->if_missing;
    }
    return flag_has_fixed_default(f) ? f->default_value : NULL;
}

// A setting in which the run differs from a file. The values are as they would be typed.
typedef struct {
    const Flag* flag;
    char ours[64];
    const char* stored;
} Difference;

// Every comparison of settings is a loop over this. It moves `d`, which starts as zeros, to the
// next flag that differs and whose role is from SHAPE to `last`. Returns false if there is none.
static bool next_difference(Difference* d, const Config* config, const json_t* metadata,
                            Role last) {
    for (const Flag* f = d->flag ? d->flag + 1 : FLAGS; f < FLAGS_END; f++) {
        const char* stored = f->role >= SHAPE && f->role <= last ? stored_value(metadata, f) : NULL;
        if (!stored) {
            continue;
        }
        Config theirs = *config;
        Error error = flag_set(&theirs, f, stored);
        char* ours = flag_value(config, f);
        char* their_value = flag_value(&theirs, f);
        const bool differs = error || strcmp(ours, their_value) != 0;
        *d = (Difference){.flag = f, .stored = stored};
        snprintf(d->ours, sizeof d->ours, "%s", ours);
        free(ours);
        free(their_value);
        free(error);
        if (differs) {
            return true;
        }
    }
    return false;
}

Error options_inherit(Config* config, const json_t* metadata, const char* path, bool resume) {
    static const char* const required[] = {"layers", "channels", "heads", "vocab"};
    for (int i = 0; i < COUNT(required); i++) {
        if (!metadata_get(metadata, required[i])) {
            return text_format("%s does not say what --%s its model has", path, required[i]);
        }
    }
    const Role last_inherited = resume ? KEPT : CONTEXT;
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        const char* stored =
            f->role >= SHAPE && f->role <= last_inherited ? stored_value(metadata, f) : NULL;
        Error error = stored ? flag_inherit(config, f, stored) : NULL;
        if (error) {
            return text_format("in %s, %s", path, error);
        }
    }

    Difference d = {0};
    while (next_difference(&d, config, metadata, resume ? TUNABLE : SHAPE)) {
        if (d.flag->role != TUNABLE) {
            const char* other_remedy =
                d.flag->role == SHAPE ? ""
                                      : ", or start a new run from that file with -e and a new -o";
            return text_format("--%s %s differs from the %s in %s; leave the flag out%s",
                               d.flag->name, d.ours, d.stored, path, other_remedy);
        }
        say("note: --%s changes from %s to %s", d.flag->name, d.stored, d.ours);
    }
    return NULL;
}

// The flags that were given override the source, and a tokenizer may have enlarged its vocabulary.
Error options_match_shape(const Config* config, const json_t* source) {
    Difference d = {0};
    while (next_difference(&d, config, source, SHAPE)) {
        const bool is_from_source =
            !flag_is_given(config, d.flag) && metadata_get(source, d.flag->name);
        const bool is_enlarged =
            d.flag == flag_named("vocab") && config->model.vocab > strtoll(d.stored, NULL, 10);
        if (is_from_source && !is_enlarged) {
            return text_format("-e %s has --%s %s, but the run in %s has %s; leave -e out to "
                               "continue that run, or choose another -o",
                               config->source, d.flag->name, d.stored, config->output.dir, d.ours);
        }
    }
    return NULL;
}

// The mask, the length and RoPE are left out, so that a file from another model is still rejected.
Error options_inherit_changed_defaults(Config* config, const json_t* metadata) {
    Error error = NULL;
    for (const Flag* f = FLAGS; f < FLAGS_END && !error; f++) {
        if (f->if_missing && (f->role == FIXED || f->role == TUNABLE)) {
            error = flag_inherit(config, f, stored_value(metadata, f));
        }
    }
    return error;
}

// The seed and the shuffling matter only through the weights and the batch, which have checksums.
Error options_match_reference(const Config* config, const json_t* metadata, const char* path) {
    const Role last = config->optimizer.steps > 1 ? TUNABLE : FIXED;
    Difference d = {0};
    while (next_difference(&d, config, metadata, last)) {
        if (d.flag != flag_named("seed") && d.flag != flag_named("shuffle")) {
            return text_format("%s is from a run with --%s=%s, but this run has %s; give both the "
                               "same flags",
                               path, d.flag->name, d.stored, d.ours);
        }
    }
    return NULL;
}
