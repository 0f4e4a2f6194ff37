// Records when each computation and transfer ran on the device, for --trace.
#include "llmc/job.h"

static struct {
    bool is_recording;
    TraceSpan *first, *last;
    int64_t count;
    TraceSpan* open[STREAMS];  // the innermost span of each stream
} timeline;

void timeline_record(bool on) {
    timeline.is_recording = on;
}

TraceSpan* timeline_take_spans(int64_t* count) {
    TraceSpan* first = timeline.first;
    *count = timeline.count;
    timeline.first = NULL;
    timeline.last = NULL;
    timeline.count = 0;
    return first;
}

void trace_begin(Stream stream, const char* name, const char* details, ...) {
    if (!timeline.is_recording) {
        return;
    }
    TraceSpan* span = HOST_ALLOC(TraceSpan, 1);
    *span = (TraceSpan){.outer = timeline.open[stream], .stream = stream};
    snprintf(span->name, sizeof span->name, "%s", name);
    if (details) {
        va_list args;
        va_start(args, details);
        vsnprintf(span->details, sizeof span->details, details, args);
        va_end(args);
    }
    if (timeline.last) {
        timeline.last->next = span;
    } else {
        timeline.first = span;
    }
    timeline.last = span;
    timeline.count++;
    timeline.open[stream] = span;
    device_timestamp(&span->begin, stream);
}

void trace_end(Stream stream) {
    TraceSpan* span = timeline.open[stream];
    if (span) {
        device_timestamp(&span->end, stream);
        timeline.open[stream] = span->outer;
    }
}

void trace_phase(const char* name) {
    device_name_phase(name);
    trace_end(STREAM_COMPUTE);
    if (name) {
        trace_begin(STREAM_COMPUTE, name, NULL);
    }
}
