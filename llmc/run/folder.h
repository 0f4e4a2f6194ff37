// A run's folder, and the checkpoints in it. Only rank 0 looks at it, and with a NULL folder these
// functions do nothing.
#pragma once

#include "checkpoint.h"

// The metadata key of a checkpoint that was saved only by the clock, and that the next replaces.
#define AUTOMATIC "automatic"

// All ranks call these, and get the same new string. The first makes a folder under runs/ that is
// named by the time. The second returns the newest of those that has a checkpoint, or NULL.
char* folder_make_default(void);
char* folder_newest_default(void);

// Takes the folder's lock until this process ends. If `create` is false, the folder may be missing.
void folder_lock(const char* dir, bool create);

char* folder_checkpoint_path(const char* dir, int64_t step);  // the caller frees it

// All ranks call these. The first gives the step of the newest checkpoint, or -1 if there is none.
// The second opens that checkpoint, and the third loads the open one. Where a checkpoint is
// damaged, they warn and take the one before it.
int64_t folder_newest_step(const char* dir);
void folder_open_checkpoint(Checkpoint* file, const char* dir);
void folder_load_checkpoint(Params* params, Checkpoint* file, const char* dir, Content content);

// Deletes the automatic checkpoints that come right before this step's.
void folder_delete_automatic(const char* dir, int64_t step);

// Of the checkpoints up to `last_step`, deletes all but the newest `keep`. With 0 it keeps all.
void folder_prune(const char* dir, int64_t last_step, int64_t keep);
