#include "trace.h"

#include <errno.h>

#include "io/files.h"
#include "system/job.h"

enum { MAX_SPANS = 1 << 20 };  // about what a browser opens with ease
#define ENDING "\n]\n"

typedef struct Span {
    struct Span *next, *outer;
    Track track;
    double begin, end;  // the device writes these, so a span never moves
    char name[24], details[64];
} Span;

static struct {
    const char* path;
    FILE* file;  // on rank 0
    double origin;
    Span *first, **last;
    Span* open[TRACKS];
    int count;  // of spans since the last flush
    int64_t written;
} trace;

void trace_open(const char* path) {
    trace.path = path;
    trace.last = &trace.first;
    if (path && job_rank() == 0) {
        trace.file = fopen(path, "w");
        if (!trace.file) {
            fail("cannot write %s: %s", path, strerror(errno));
        }
        for (int i = 0; i < job_size() * (TRACKS + 1); i++) {
            const int rank = i / (TRACKS + 1);
            const int track = i % (TRACKS + 1);
            fprintf(trace.file,
                    "%s\n{\"ph\":\"M\",\"pid\":%d,\"tid\":%d,\"name\":\"%s_name\",\"args\":"
                    "{\"name\":\"%s %d\"}}",
                    i ? "," : "[", rank + 1, rank * TRACKS + track % TRACKS + 1,
                    track < TRACKS ? "thread" : "process",
                    (const char*[]){"compute", "transfers", "rank"}[track], rank);
        }
    }
    trace_flush();
    job_barrier();
    trace.origin = now_seconds();
}

void trace_begin(Track track, const char* name, const char* details, ...) {
    if (!trace.path) {
        return;
    }
    Span* span = host_alloc(sizeof(Span));
    *span = (Span){.outer = trace.open[track], .track = track};
    snprintf(span->name, sizeof span->name, "%s", name);
    if (details) {
        va_list args;
        va_start(args, details);
        vsnprintf(span->details, sizeof span->details, details, args);
        va_end(args);
    }
    trace.open[track] = *trace.last = span;
    trace.last = &span->next;
    trace.count++;
    device_stamp(&span->begin, track);
}

void trace_end(Track track) {
    if (trace.open[track]) {
        device_stamp(&trace.open[track]->end, track);
        trace.open[track] = trace.open[track]->outer;
    }
}

void trace_phase(const char* name) {
    backend_phase(name);
    trace_end(TRACK_COMPUTE);
    if (name) {
        trace_begin(TRACK_COMPUTE, name, NULL);
    }
}

void trace_attention(const char* name, KeyRanges ranges, const AttentionShape* shape) {
    trace_begin(TRACK_COMPUTE, name, "\"pairs\":%" PRId64 ",\"tiles\":%" PRId64,
                ranges.pairs * shape->heads, ranges.tiles * shape->heads);
}

// In whole microseconds, so that rounding cannot make nested spans cross.
static void write_span(const Span* span, int rank) {
    const int64_t begin = (int64_t)(1e6 * span->begin);
    const int64_t length = (int64_t)(1e6 * span->end) - begin;
    if (length > 0 || *span->details) {
        fprintf(trace.file,
                ",\n{\"ph\":\"X\",\"pid\":%d,\"tid\":%d,\"name\":\"%s\",\"ts\":%" PRId64
                ",\"dur\":%" PRId64 ",\"args\":{%s}}",
                rank + 1, rank * TRACKS + (int)span->track + 1, span->name, begin, max64(length, 0),
                span->details);
    }
}

static void stop(void) {
    if (trace.file) {
        fclose(trace.file);
    }
    trace.file = NULL;
    trace.path = NULL;
}

// The file is whole after each flush, and the next one writes over its ending.
void trace_flush(void) {
    if (!trace.path) {
        return;
    }
    const int64_t most = (int64_t)job_max(trace.count);
    Span* all = host_alloc(most * job_size() * (int64_t)sizeof(Span));
    for (Span* mine = all + most * job_rank(); trace.first; mine++) {
        *mine = *trace.first;
        mine->begin -= trace.origin;
        mine->end -= trace.origin;
        free(trace.first);
        trace.first = mine->next;
    }
    trace.last = &trace.first;
    trace.count = 0;
    job_merge(all, most * job_size() * (int64_t)sizeof(Span));
    for (int64_t i = 0; trace.file && i < most * job_size(); i++) {
        write_span(&all[i], (int)(i / most));
    }
    free(all);
    if (trace.file && (fputs(ENDING, trace.file) == EOF ||
                       fseek(trace.file, -(long)strlen(ENDING), SEEK_CUR) != 0)) {
        fail("cannot write %s: %s", trace.path, strerror(errno));
    }
    trace.written += most * job_size();
    if (trace.written > MAX_SPANS) {
        say("note: %s has a million spans, and ends here", trace.path);
        stop();
    }
}

void trace_close(void) {
    device_wait();
    trace_flush();
    stop();
}
