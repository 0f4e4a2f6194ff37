// Stopping in good time: on SIGUSR1, SIGTERM or Ctrl-C, or before --max-minutes are up.
#pragma once

#include "llmc/base.h"

#define STATUS_UNFINISHED 75  // sysexits.h's "try again later"

// The first comes before all else, so that an early signal is not lost. A run that has nothing to
// save lets SIGTERM and Ctrl-C end it at once.
void stop_catch_signals(void);
void stop_configure(bool saves, double max_minutes);

// How long a save takes, as far as is known.
void stop_reserve(double seconds);

// All ranks call it together before each piece of work, and all get the same answer.
bool stop_now(void);

const char* stop_reason(void);  // NULL, unless stop_now has said yes
