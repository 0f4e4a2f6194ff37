// --trace: each rank's timeline, in the JSON that ui.perfetto.dev opens. A rank has two tracks:
//
//   compute    [ forward                                              ]
//                 [ attention  ][ wait ][ attention  ]
//   transfers     [ ring shift         ]
//
// Times are the device's, not those of the host that queues its work.
#pragma once

#include "backend.h"

// All ranks call these together. Without a path, everything here does nothing.
void trace_open(const char* path);
void trace_flush(void);  // after a device_download, with no span open
void trace_close(void);

// Spans on a track nest. `details` is a printf format for the members of a JSON object, or NULL.
void trace_begin(Track track, const char* name, const char* details, ...) PRINTF_LIKE(3);
void trace_end(Track track);

// Ends the last phase of a step and begins the next, also for Nsight. NULL begins none.
void trace_phase(const char* name);

// For the back ends: begins the span of an attention kernel.
void trace_attention(const char* name, KeyRanges ranges, const AttentionShape* shape);
