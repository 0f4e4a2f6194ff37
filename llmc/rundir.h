// The folder of a run: log.jsonl, and checkpoints named by their step. Rank 0 looks after it.
#pragma once

#include <stdio.h>

#include "base.h"

// Paths, for the caller to free. All ranks ask for the newest together; it is NULL if there is
// none.
char* rundir_checkpoint_path(const char* dir, int64_t step);
char* rundir_newest_checkpoint(const char* dir);

// Deletes all but the newest `keep` checkpoints; 0 keeps all.
void rundir_prune(const char* dir, int64_t keep);

// Makes the folder, and opens a log of a run that has done `step` steps: any lines of later
// steps are dropped, as those steps will run again. Without a folder, or off rank 0, it is NULL.
FILE* rundir_open_log(const char* dir, const char* name, int64_t step);

void rundir_close_log(FILE* log);

// Ends a line, unless the log is NULL.
void rundir_log(FILE* log, const char* format, ...) PRINTF_LIKE(2);
