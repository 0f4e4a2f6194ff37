// The folder of a run: its logs, and checkpoints named by their step. Rank 0 looks after it, and
// where there is no folder, or on another rank, a log is NULL and these do nothing.
#pragma once

#include <stdio.h>

#include "llmc/base.h"

// Makes the folder if `create`, and takes its lock, which lasts as long as this process.
void rundir_lock(const char* dir, bool create);

char* rundir_checkpoint_path(const char* dir, int64_t step);  // for the caller to free

// The step of the newest checkpoint before step `limit`, or -1.
int64_t rundir_newest_before(const char* dir, int64_t limit);

// Of the checkpoints up to `step`, deletes all but the newest `keep`; 0 keeps all.
void rundir_prune(const char* dir, int64_t step, int64_t keep);

// Opens a log of a run that has done `step` steps: any lines of later steps are dropped, as those
// steps will run again.
FILE* rundir_open_log(const char* dir, const char* name, int64_t step);
void rundir_sync_log(FILE* log);
void rundir_close_log(FILE* log);

// All ranks ask together whether the log has a line for this step whose second key is `key`.
bool rundir_log_has(FILE* log, int64_t step, const char* key);

// Ends a line.
void rundir_log(FILE* log, const char* format, ...) PRINTF_LIKE(2);
