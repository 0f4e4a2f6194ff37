// Options from the command line, and to and from a file's metadata.
#pragma once

#include "llmc/io/safetensors.h"
#include "llmc/options.h"

// Starts from the defaults. Returns false if it was --help or --version, and that is done.
bool options_parse(Options* o, char** argv, bool is_test);
void options_free(Options* o);

// Flags go by their long name without the dashes, such as "seq-len".
bool options_given(const Options* o, const char* name);
ShortText options_text(const Options* o, const char* name);             // of a number or a choice
void options_default(Options* o, const char* name, const char* value);  // unless it was given

// The command line for a shell, without the flags that --plan takes or chooses.
const char* options_command(const Options* o);

// Records the settings that make the run what it is. The layout is not among them.
void options_save(const Options* o, Metadata* metadata);

// Takes the settings that the command line left out from a file: the model's, or for a resumed
// run all that were saved. Refuses those that may not differ from the file's.
void options_inherit(Options* o, const Safetensors* file, bool resume);
