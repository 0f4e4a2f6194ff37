// From the command line to settings that are complete and can run.
#pragma once

#include "backend.h"
#include "options.h"

// Applies the preset or the file that the run starts from, works out the defaults that remain
// (but for -x, which needs the data), and refuses what cannot run on `ranks` ranks.
// Leaves that file open in `source`, if there is one, and returns whether the run resumes from it.
bool settings_resolve(Options* o, Safetensors* source, int ranks);

BackendOptions settings_for_backend(const Options* o, void (*on_progress)(double flops));
