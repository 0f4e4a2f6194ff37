// Streams that run as late as they may: only when the host waits, and only until it is satisfied.
//
// Of the streams that can run, the one of highest priority runs as far ahead as its waits let it.
// Seed 0 favours older streams and seed 1 newer ones, so between them a missing wait lets a reader
// overtake its writer, and a writer its reader. Other seeds redraw the priorities as they go.
//
// A GPU runs one collective at a time, as NCCL promises no more.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "sim.h"

#define MAX_DELAY 0.5  // seconds for which work is held back while a collective waits

enum { LEGACY_HANDLE = 1, PER_THREAD_HANDLE = 2 };  // cudaStreamLegacy and cudaStreamPerThread

typedef struct Entry {
    struct Entry* next;
    const char* name;  // NULL if it only waits or marks a point
    Mark after;
    void (*run)(void* data);
    bool (*try_to_run)(void* data);
    void* data;
} Entry;

struct Stream {
    Entry *first, *last;
    int number;
    uint64_t added, done;
    bool blocking, destroyed;
};

static Stream** streams;  // the first is the legacy default stream
static int stream_count;
static uint64_t entries_done;
static int collectives_queued;
static Stream* stuck;  // in a collective that has started
static double stuck_since;

static Stream* new_stream(bool blocking) {
    Stream* stream = *APPEND(streams, stream_count) = zeroed(sizeof(Stream));
    stream->number = stream_count - 1;
    stream->blocking = blocking;
    return stream;
}

static Stream* legacy(void) {
    return stream_count ? streams[0] : new_stream(true);
}

Stream* stream_create(bool blocking) {
    legacy();
    return new_stream(blocking);
}

void stream_destroy(Stream* stream) {
    stream->destroyed = true;
}

Stream* stream_find(const char* call, const void* handle) {
    for (int i = 0; i < stream_count; i++) {
        if (streams[i] == handle && !streams[i]->destroyed) {
            return streams[i];
        }
    }
    if ((uintptr_t)handle == PER_THREAD_HANDLE) {
        static _Thread_local Stream* per_thread;
        per_thread = per_thread ? per_thread : stream_create(true);
        return per_thread;
    }
    if ((uintptr_t)handle > LEGACY_HANDLE) {
        fault("%s: %p is not a live stream", call, handle);
    }
    return legacy();
}

static bool reached(Mark mark) {
    return !mark.stream || mark.stream->done >= mark.count;
}

// Writes a line of --log. Without a stream it is the host that waits.
static void log_entry(const Stream* stream, Entry entry) {
    static FILE* file;
    char text[4096];
    if (!*sim.log || !(entry.name || entry.after.stream)) {
        return;
    }
    snprintf(text, sizeof text, "%s.%d", sim.log, sim.device);
    if (!file && !(file = fopen(text, "w"))) {
        fault("the simulator cannot write %s", text);
    }
    if (stream) {
        fprintf(file, "%d:%lu ", stream->number, stream->added + 1);
    } else {
        fputs("host ", file);
    }
    if (entry.name) {
        fprintf(file, "%s\n", entry.name);
    } else {
        fprintf(file, "wait %d:%lu\n", entry.after.stream->number, entry.after.count);
    }
    fflush(file);
}

// CUDA's manual lets any call block when a resource runs out. The worst case is that it keeps the
// driver's lock meanwhile, so that the calls of all other threads block too.
static void wait_for_room(Stream* stream) {
    const int64_t excess = (int64_t)stream->added + 1 - sim.queue;
    while (sim.queue && excess > 0 && !streams_advance((Mark){stream, excess})) {
        usleep(100);
    }
}

static void push(Stream* stream, Entry entry) {
    wait_for_room(stream);
    log_entry(stream, entry);
    Entry* copy = duplicate(&entry, sizeof entry);
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->added++;
}

// The legacy stream and the blocking streams wait for each other.
static void add(Stream* stream, Entry entry) {
    for (int i = 0; stream->blocking && i < (stream == legacy() ? stream_count : 1); i++) {
        if (streams[i] != stream && streams[i]->blocking && streams[i]->first) {
            push(stream, (Entry){.after = {streams[i], streams[i]->added}});
        }
    }
    push(stream, entry);
}

void stream_add(Stream* stream, const char* name, void (*run)(void*), void* data) {
    add(stream, (Entry){.name = name, .run = run, .data = data});
}

void stream_wait(Stream* stream, Mark mark) {
    add(stream, (Entry){.after = mark});
}

Mark stream_end(Stream* stream) {
    add(stream, (Entry){0});
    return (Mark){stream, stream->added};
}

static uint64_t priority(int index) {
    if (sim.seed < 2) {
        return sim.seed == 0 ? stream_count - index : index;
    }
    const uint64_t era = entries_done / (1 + mix(sim.seed, 0) % 32);
    return mix(mix(mix(sim.seed, sim.device), era), index);
}

// An event or a wait that is over takes no time, so it comes before any work. Otherwise the order
// in which a stream recorded two events would also order the work that waits for them.
static Stream* choose(void) {
    int best = -1;
    for (int i = 0; i < stream_count; i++) {
        const Entry* entry = streams[i]->first;
        const bool can_run = entry && reached(entry->after) && !(stuck && entry->try_to_run);
        if (can_run && !entry->name) {
            return streams[i];
        }
        best = can_run && (best < 0 || priority(i) > priority(best)) ? i : best;
    }
    return best < 0 ? NULL : streams[best];
}

static bool run_first(Stream* stream) {
    Entry* entry = stream->first;
    if (entry->try_to_run) {
        const bool done = entry->try_to_run(entry->data);
        stuck_since = stuck ? stuck_since : now();
        stuck = done ? NULL : stream;
        if (!done) {
            return false;
        }
        collectives_queued--;
    } else if (entry->run) {
        entry->run(entry->data);
    }
    stream->first = entry->next;
    stream->done++;
    entries_done++;
    free(entry->data);
    free(entry);
    return true;
}

// Other streams do not pass a waiting collective at once, or the order would depend on timing.
static bool step(void) {
    atomic_bool* busy = &sim.world->process[sim.process].busy;
    *busy = true;
    bool ran = stuck && run_first(stuck);
    if (!ran && (!stuck || now() > stuck_since + MAX_DELAY)) {
        Stream* stream = choose();
        ran = stream && run_first(stream);
    }
    *busy = false;
    return ran;
}

// A peer may need our collective while our host is elsewhere, say in MPI_Barrier.
static void* progress_thread(void* unused) {
    for (;;) {
        usleep(collectives_queued > 0 && now() > sim.last_call + MAX_DELAY ? 1000 : 100000);
        sim_lock();
        while (collectives_queued > 0 && now() > sim.last_call + MAX_DELAY && step()) {
        }
        sim_unlock();
    }
    return unused;
}

void stream_add_collective(Stream* stream, const char* name, bool (*try_to_run)(void*),
                           void* data) {
    static pthread_t thread;
    if (!thread && pthread_create(&thread, NULL, progress_thread, NULL) != 0) {
        fault("the simulator cannot start a thread");
    }
    collectives_queued++;
    add(stream, (Entry){.name = name, .try_to_run = try_to_run, .data = data});
}

bool streams_advance(Mark mark) {
    while (!reached(mark) && step()) {
    }
    return reached(mark);
}

void streams_finish(Mark mark) {
    sim.totals.host_waits += mark.stream != NULL;
    log_entry(NULL, (Entry){.after = mark});
    while (!streams_advance(mark)) {
        sim.last_call = now();
        sim_unlock();
        usleep(now() < stuck_since + 0.01 ? 50 : 1000);
        sim_lock();
    }
}

void streams_finish_all(void) {
    for (int i = 0; i < stream_count; i++) {
        streams_finish((Mark){streams[i], streams[i]->added});
    }
}
