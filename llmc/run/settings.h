// From the command line to settings that are complete and can run.
#pragma once

#include "command.h"
#include "llmc/io/tokenizer.h"

// The files that a run starts from. Those that it has not are empty.
typedef struct {
    Safetensors model;
    bool resumes;            // from that file, rather than only taking its weights
    int64_t trained_length;  // the longest row that those weights have seen
    TokenStream train, val, prompt;
    Tokenizer tokenizer;
} Inputs;

// Opens the inputs, applies the preset or the model file, works out the defaults that remain (but
// for -x, which counts the data's rows), and refuses what cannot run on `ranks` ranks.
void settings_resolve(Options* o, Inputs* inputs, int ranks);

// The part that depends on the layout, which settings_resolve leaves out under --plan.
void settings_resolve_layout(Options* o, int ranks);

void inputs_close(Inputs* inputs);

bool settings_has_samples(const Options* o);
