// --trace: each rank's timeline, in the JSON that ui.perfetto.dev opens. A rank has three tracks:
//
//   compute    [ forward                                              ]
//                 [ attention  ][ wait ][ attention  ]
//   transfers     [ ring shift         ]
//   copies     [ fetch weights ]
//
// The times are those at which the device ran the work, not those at which the host queued it.
#include <errno.h>

#include "run.h"

enum { MAX_SPANS = 1 << 20 };  // a browser is slow to open more
#define ENDING "\n]\n"

static struct {
    const char* path;
    FILE* file;  // on rank 0
    double origin;
    int64_t written;
} trace;

// Perfetto shows each rank as a process, and each of its streams as a thread.
static int thread_id(int rank, Stream stream) {
    return rank * STREAMS + (int)stream + 1;
}

static void write_name(const char* kind, const char* name, int rank, Stream stream) {
    fprintf(trace.file,
            "%s\n{\"ph\":\"M\",\"pid\":%d,\"tid\":%d,\"name\":\"%s_name\","
            "\"args\":{\"name\":\"%s %d\"}}",
            ftell(trace.file) > 0 ? "," : "[", rank + 1, thread_id(rank, stream), kind, name, rank);
}

// Every trace starts with the name of rank 0's first track.
static bool is_trace(FILE* file) {
    const char expected[] = "[\n{\"ph\":\"M\",\"pid\":1,\"tid\":1,\"name\":\"thread_name\","
                            "\"args\":{\"name\":\"compute 0\"}}";
    char start[sizeof expected] = "";
    return fread(start, sizeof start - 1, 1, file) == 1 && strcmp(start, expected) == 0;
}

void trace_open(const char* path) {
    trace.path = path;
    timeline_record(path != NULL);
    if (path && job.rank == 0) {
        trace.file = file_create(path, "trace", is_trace);
        for (int rank = 0; rank < job.size; rank++) {
            write_name("thread", "compute", rank, STREAM_COMPUTE);
            write_name("thread", "transfers", rank, STREAM_TRANSFERS);
            write_name("thread", "copies", rank, STREAM_COPIES);
            write_name("process", "rank", rank, STREAM_COMPUTE);
        }
    }
    trace_flush();
    job_barrier();
    trace.origin = now_seconds();
}

// Times are whole microseconds, so that rounding cannot make nested spans cross.
static void write_span(const TraceSpan* span, int rank) {
    const int64_t begin = (int64_t)(1e6 * span->begin);
    const int64_t length = (int64_t)(1e6 * span->end) - begin;
    if (length > 0 || *span->details) {
        fprintf(trace.file,
                ",\n{\"ph\":\"X\",\"pid\":%d,\"tid\":%d,\"name\":\"%s\",\"ts\":%ld,\"dur\":%ld,"
                "\"args\":{%s}}",
                rank + 1, thread_id(rank, span->stream), span->name, begin, max64(length, 0),
                span->details);
    }
}

static void close_file(void) {
    if (trace.file) {
        fclose(trace.file);
    }
    trace.file = NULL;
    trace.path = NULL;
    timeline_record(false);
}

// The file is valid JSON after each flush, and the next flush overwrites its ending.
void trace_flush(void) {
    if (!trace.path) {
        return;
    }
    int64_t count;
    TraceSpan* span = timeline_take_spans(&count);
    const int64_t most = (int64_t)job_max((double)count);
    TraceSpan* all = HOST_ALLOC(TraceSpan, most * job.size);
    for (int64_t i = 0; i < count; i++) {
        TraceSpan* copy = &all[most * job.rank + i];
        *copy = *span;
        copy->begin -= trace.origin;
        copy->end -= trace.origin;
        free(span);
        span = copy->next;
    }
    job_reduce_or(all, most * job.size * (int64_t)sizeof(TraceSpan));
    if (trace.file) {
        for (int64_t i = 0; i < most * job.size; i++) {
            write_span(&all[i], (int)(i / most));
        }
        if (fputs(ENDING, trace.file) == EOF ||
            fseek(trace.file, -(long)strlen(ENDING), SEEK_CUR) != 0) {
            fail_after_saving("cannot write %s: %s", trace.path, strerror(errno));
        }
    }
    free(all);
    trace.written += most * job.size;
    if (trace.written > MAX_SPANS) {
        say("note: %s has a million spans, and ends here", trace.path);
        close_file();
    }
}

void trace_close(void) {
    device_wait();
    trace_flush();
    close_file();
}
