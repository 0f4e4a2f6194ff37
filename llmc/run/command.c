#include "command.h"

#include <ctype.h>
#include <math.h>

#include "flags.h"
#include "llmc/system/job.h"

static const Flag* find_flag(const char* name, size_t length) {
    for (const Flag* f = FLAGS; f < FLAGS + FLAG_COUNT; f++) {
        if (f->name && strlen(f->name) == length && strncmp(f->name, name, length) == 0) {
            return f;
        }
    }
    return NULL;
}

static const Flag* flag_named(const char* name) {
    const Flag* f = find_flag(name, strlen(name));
    assert(f);
    return f;
}

static bool was_given(const Options* o, const Flag* f) {
    return o->given[f - FLAGS];
}

bool options_given(const Options* o, const char* name) {
    return was_given(o, flag_named(name));
}

// ---------------------------------------------------------------------------------------------
// Values

// Copies word `index` of "a|b|c". Past the last, the word is empty.
static ShortText choice_word(const char* choices, int64_t index) {
    for (; index > 0 && *choices; index--) {
        choices += strcspn(choices, "|");
        choices += *choices == '|';
    }
    ShortText word;
    snprintf(word.text, sizeof word.text, "%.*s", (int)strcspn(choices, "|"), choices);
    return word;
}

static double parse_number(const Flag* f, const char* text, const char* source) {
    char* end;
    double value = f->kind == REAL ? strtod(text, &end) : (double)strtoll(text, &end, 10);
    bool parsed = end != text;
    if (parsed && f->kind == TOKENS && (toupper(*end) == 'K' || toupper(*end) == 'M')) {
        value *= toupper(*end++) == 'K' ? 1 << 10 : 1 << 20;
    }
    if (!parsed || *end || !isfinite(value)) {
        fail("%s--%s takes %s, not '%s'", source, f->name,
             f->kind == REAL     ? "a number such as 0.001 or 3e-4"
             : f->kind == TOKENS ? "a count such as 4096, 128K or 1M"
                                 : "a whole number",
             text);
    }
    if (value < f->min || value > f->max) {
        fail("%s--%s must be from %s to %s, not %s", source, f->name, text_exact(f->min).text,
             text_exact(f->max).text, text);
    }
    return value;
}

static void set_value(Options* o, const Flag* f, const char* text, const char* source) {
    void* field = (char*)o + f->offset;
    if (f->kind == TEXT || f->kind == PATHS) {
        if (!*text) {
            fail("%s--%s needs a %s, not an empty string", source, f->name, f->argument);
        }
        metadata_set(&o->texts, f->name, "%s", text);
        *(const char**)field = metadata_get(&o->texts, f->name);
    } else if (f->kind == CHOICE) {
        int64_t index = 0;
        while (!*text || strcmp(choice_word(f->argument, index).text, text) != 0) {
            if (!*choice_word(f->argument, ++index).text) {
                fail("%s--%s takes %s, not '%s'", source, f->name, f->argument, text);
            }
        }
        *(int64_t*)field = index;
    } else if (f->kind == REAL) {
        *(double*)field = parse_number(f, text, source);
    } else {
        *(int64_t*)field = (int64_t)parse_number(f, text, source);
    }
}

// The value of a flag that is no string, as it would be typed.
static ShortText value_text(const Options* o, const Flag* f) {
    const void* field = (const char*)o + f->offset;
    if (f->kind == CHOICE) {
        return choice_word(f->argument, *(const int64_t*)field);
    }
    return text_exact(f->kind == REAL ? *(const double*)field : (double)*(const int64_t*)field);
}

ShortText options_text(const Options* o, const char* name) {
    return value_text(o, flag_named(name));
}

void options_default(Options* o, const char* name, const char* value) {
    if (!options_given(o, name)) {
        set_value(o, flag_named(name), value, "");
    }
}

// ---------------------------------------------------------------------------------------------
// The command line

static void print_help(bool is_test) {
    say("%s", is_test ? TEST_USAGE : TRAIN_USAGE);
    for (const Flag* f = FLAGS; f < FLAGS + FLAG_COUNT; f++) {
        if (f->kind == HEADING) {
            say("\n%s", f->help);
            continue;
        }
        char usage[64];
        snprintf(usage, sizeof usage, "%c%c --%s %s", f->letter && f->kind != SWITCH ? '-' : ' ',
                 f->letter && f->kind != SWITCH ? f->letter : ' ', f->name, f->argument);
        const char* preset = f->kind == SWITCH ? "off" : f->preset;
        int derived = *preset == '(';
        say("  %-26s%s %s [%.*s]", usage,
            strlen(usage) > 26 ? "\n                            " : "", f->help,
            (int)strlen(preset) - 2 * derived, preset + derived);
    }
}

static int edit_distance(const char* a, const char* b) {
    int row[64];
    int length = (int)strlen(b);
    for (int j = 0; j <= length; j++) {
        row[j] = j;
    }
    for (int i = 0; a[i]; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            int changed = diagonal + (tolower(a[i]) != b[j - 1]);
            diagonal = row[j];
            row[j] = (int)min64(changed, 1 + min64(row[j], row[j - 1]));
        }
    }
    return row[length];
}

static __attribute__((noreturn)) void unknown_flag(const char* arg) {
    if (arg[0] != '-') {
        fail("'%s' follows no flag that takes it; see --help", arg);
    }
    char name[64];
    const char* start = arg + strspn(arg, "-");
    snprintf(name, sizeof name, "%.*s", (int)strcspn(start, "="), start);
    const Flag* nearest = flag_named("help");
    for (const Flag* f = FLAGS; f < FLAGS + FLAG_COUNT; f++) {
        if (f->name && edit_distance(name, f->name) < edit_distance(name, nearest->name)) {
            nearest = f;
        }
    }
    if (edit_distance(name, nearest->name) <= (int)strlen(name) / 3) {
        fail("unknown flag %s; did you mean --%s?", arg, nearest->name);
    }
    fail("unknown flag %s; --help lists the flags", arg);
}

static const Flag* flag_of(const char* arg) {
    for (const Flag* f = FLAGS; f < FLAGS + FLAG_COUNT; f++) {
        if (f->letter && arg[0] == '-' && arg[1] == f->letter && !arg[2]) {
            return f;
        }
    }
    const Flag* f = strncmp(arg, "--", 2) == 0 ? find_flag(arg + 2, strcspn(arg + 2, "=")) : NULL;
    if (!f) {
        unknown_flag(arg);
    }
    return f;
}

static void add_to_command(Options* o, char** words, int count) {
    char* text;
    size_t length;
    FILE* out = open_memstream(&text, &length);
    fputs(options_command(o) ? options_command(o) : "", out);
    for (int i = 0; i < count; i++) {
        const char* quote = words[i][strcspn(words[i], " \t\n*?[]{}()<>|&;$`\\\"'#~!")] ? "'" : "";
        fprintf(out, "%s%s", ftell(out) ? " " : "", quote);
        for (const char* c = words[i]; *c; c++) {
            fprintf(out, *c == '\'' ? "'\\%c'" : "%c", *c);
        }
        fputs(quote, out);
    }
    fclose(out);
    metadata_set(&o->texts, "command", "%s", text);
    free(text);
}

const char* options_command(const Options* o) {
    return metadata_get(&o->texts, "command");
}

// Takes one flag and its values from the start of `args`, and returns how many words they were.
static int parse_flag(Options* o, char** args) {
    const Flag* f = flag_of(args[0]);
    const char* value = strchr(args[0], '=');
    int used = 1;
    if (value) {
        value++;
    } else if (f->kind == SWITCH && strcmp(args[0], "-y") != 0) {
        value = "1";
    } else if (!args[1] || strncmp(args[1], "--", 2) == 0) {
        fail("%s needs a value: %s", args[0], f->kind == SWITCH ? "0|1" : f->argument);
    } else {
        value = args[used++];
    }
    char* text;
    size_t length;
    FILE* joined = open_memstream(&text, &length);
    fputs(value, joined);
    while (f->kind == PATHS && args[used] && args[used][0] != '-') {  // a shell expanded the glob
        fprintf(joined, "\n%s", args[used++]);
    }
    fclose(joined);
    if (f->kind == PATHS && was_given(o, f)) {
        fail("%s is given twice; list all its files after one %s", args[0], args[0]);
    }
    set_value(o, f, text, "");
    free(text);
    o->given[f - FLAGS] = true;
    add_to_command(o, args, f->role == PLANNED || f->letter == 'd' ? 0 : used);
    return used;
}

bool options_parse(Options* o, char** argv, bool is_test) {
    *o = (Options){.is_test = is_test};
    for (const Flag* f = FLAGS; f < FLAGS + FLAG_COUNT; f++) {
        if (f->name && *f->preset != '(') {
            set_value(o, f, f->preset, "");
        } else if (f->kind == INTEGER || f->kind == TOKENS) {
            *(int64_t*)((char*)o + f->offset) = UNSET;
        }
    }
    add_to_command(o, argv, 1);
    for (char** args = argv + 1; *args;) {
        args += parse_flag(o, args);
    }
    if (o->help) {
        print_help(is_test);
    } else if (o->version) {
        say("%s " VERSION " (" PRECISION_NAME ")", is_test ? "test_gpt_cp" : "train_gpt_cp");
    }
    return !o->help && !o->version;
}

void options_free(Options* o) {
    metadata_free(&o->texts);
}

// ---------------------------------------------------------------------------------------------
// Settings in files

void options_save(const Options* o, Metadata* metadata) {
    for (const Flag* f = FLAGS; f < FLAGS + FLAG_COUNT; f++) {
        if (f->role <= PLANNED) {
            continue;
        }
        if (f->kind != PATHS && f->kind != TEXT) {
            metadata_set(metadata, f->name, "%s", value_text(o, f).text);
            continue;
        }
        const char* text = *(const char* const*)((const char*)o + f->offset);
        if (text) {
            metadata_set(metadata, f->name, "%s", text);
        }
    }
}

void options_inherit(Options* o, const Safetensors* file, bool resume) {
    char* source = text_format("in %s, ", file->path);
    for (const Flag* f = FLAGS; f < FLAGS + FLAG_COUNT; f++) {
        const char* saved = f->role <= PLANNED ? NULL : metadata_get(&file->metadata, f->name);
        if (!saved && f->role == SHAPE) {
            fail("%s does not say what --%s its model has", file->path, f->name);
        }
        if (!saved || (!resume && f->role != SHAPE && f->role != CONTEXT)) {
            continue;
        }
        if (!was_given(o, f)) {
            set_value(o, f, saved, source);
            continue;
        }
        if (f->role == KEPT || (f->role == CONTEXT && !resume)) {
            continue;
        }
        Options theirs = {0};
        set_value(&theirs, f, saved, source);
        ShortText mine = value_text(o, f);
        if (strcmp(mine.text, value_text(&theirs, f).text) == 0) {
            continue;
        }
        if (f->role == TUNABLE) {
            say("note: --%s changes from %s to %s", f->name, saved, mine.text);
        } else {
            fail(
                "--%s %s differs from the %s in %s; leave the flag out%s", f->name, mine.text,
                saved, file->path,
                f->role == SHAPE ? "" : ", or start a new run from that file with -e and a new -o");
        }
    }
    free(source);
}
