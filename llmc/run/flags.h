// The table of flags. It drives parsing, --help, and what a checkpoint remembers.
#pragma once

#include <stddef.h>

#include "llmc/base.h"

typedef enum {
    HEADING,
    SWITCH,  // int64_t 0 or 1; the long flag takes no value
    INTEGER,
    TOKENS,  // an integer that may end in K or M
    REAL,
    CHOICE,  // int64_t index into the argument's "a|b|c"
    TEXT,
    PATHS,
} Kind;

// What becomes of a flag in a file.
typedef enum {
    UNSAVED,
    PLANNED,  // not saved either: --plan takes it, or chooses it
    SHAPE,    // inherited by -e FILE and --resume, and neither may change it
    CONTEXT,  // inherited by both, and only -e FILE may change it
    FIXED,    // inherited by --resume, which may not change it
    TUNABLE,  // inherited by --resume, which announces a change
    KEPT,     // inherited by --resume
} Role;

typedef struct {
    const char* name;
    char letter;
    Kind kind;
    size_t offset;
    Role role;
    const char* argument;
    double min, max;
    const char* preset;  // the default; in parentheses if it follows from other settings
    const char* help;
} Flag;

extern const Flag FLAGS[];
extern const int FLAG_COUNT;
extern const char TRAIN_USAGE[], TEST_USAGE[];
