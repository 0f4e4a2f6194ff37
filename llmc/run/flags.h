// The table of flags, for the files that it drives:
//
//   flags.c    the table, and a flag's value as text
//   presets.c  the models that -e names
//   options.c  the command line, and --help
//   stored.c   the settings that a checkpoint stores
#pragma once

#include "config.h"

typedef enum {
    HEADING,  // in --help
    SWITCH,   // 0 or 1; the long flag takes no value
    INTEGER,
    TOKENS,  // an integer that may end in K or M
    REAL,
    CHOICE,  // the index of a word in the argument's "a|b|c"
    TEXT,
    PATHS,
} Kind;

// Whether a checkpoint stores the flag, and whether a later command may change it.
typedef enum {
    UNSAVED,
    PLANNED,  // not saved either; --plan takes it or chooses it
    SHAPE,    // -e FILE and --resume inherit it, and neither may change it
    CONTEXT,  // both inherit it, and only -e FILE may change it
    FIXED,    // --resume inherits it, and may not change it
    TUNABLE,  // --resume inherits it, and reports a change
    KEPT,     // --resume inherits it
} Role;

typedef struct {
    const char* name;
    char letter;
    Kind kind;
    size_t offset;
    Role role;
    const char* argument;  // NULL for the names of the CP schemes
    double min, max;
    const char* default_value;  // for new runs; in parentheses if it depends on other settings
    const char* help;

    // The value for a stored file that lacks the flag, which is what the trainer did when that
    // file was written. It is needed only if it is not the default.
    const char* if_missing;
} Flag;

extern const Flag FLAGS[];
extern const Flag* const FLAGS_END;

const Flag* flag_find(const char* name, size_t length);  // NULL if there is none
const Flag* flag_named(const char* name);
const char* flag_argument(const Flag* f);
bool flag_has_fixed_default(const Flag* f);
bool flag_is_string(const Flag* f);
bool flag_is_given(const Config* config, const Flag* f);

// The second leaves a flag that was given as it is.
MUST_USE Error flag_set(Config* config, const Flag* f, const char* text);
MUST_USE Error flag_inherit(Config* config, const Flag* f, const char* text);

// The value of a flag that is not a string, as it would be typed.
ShortText flag_text(const Config* config, const Flag* f);

// The same for any flag. It is NULL for a string that is not set. The caller frees it.
char* flag_value(const Config* config, const Flag* f);
