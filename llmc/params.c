// The table of tensors: their shards, their memory and their initial values.
#include "params.h"

#include <zlib.h>

// ---------------------------------------------------------------------------------------------
// The table

Bucket* params_add_bucket(Params* params, int64_t block) {
    Bucket* b = HOST_ALLOC(Bucket, 1);
    b->block = block;
    b->is_fetched = params->zero == ZERO_3 && block != NOT_A_BLOCK;
    if (params->last_bucket) {
        params->last_bucket->next = b;
    } else {
        params->first_bucket = b;
    }
    params->last_bucket = b;
    return b;
}

Tensor* params_add(Params* params, char* name, int64_t rows, int64_t cols, Sharding sharding,
                   Init init) {
    Tensor* t = HOST_ALLOC(Tensor, 1);
    *t = (Tensor){NULL, name, cols > 0, rows, max64(cols, 1), sharding, init};
    if (params->last) {
        params->last->next = t;
    } else {
        params->first = t;
    }
    params->last = t;

    t->rows = t->whole_rows;
    t->cols = t->whole_cols;
    t->owned = (Range){0, t->rows};
    const bool summed =
        sharding == SHARED_BY_HEADS || (params->sp && sharding == SEQUENCE_PARALLEL);
    t->section = summed ? SUMMED_VECTORS : REPLICATED_VECTORS;
    if (sharding >= COLUMN_PARALLEL) {
        const Group* tp = &params->mesh->tp;
        const int64_t whole = sharding == ROW_PARALLEL ? t->cols : t->rows;
        const int64_t share = round_up(ceil_div(whole, tp->size), 8);
        t->owned.first = min64(tp->rank * share, whole);
        t->owned.count = min64(share, whole - t->owned.first);
        if (sharding == ROW_PARALLEL) {
            t->cols = share;
        } else if (sharding == VOCAB_PARALLEL) {
            t->rows = round_up(share, 128);  // the matmuls of the logits are fastest on full tiles
        } else {
            t->rows = share;
        }
        t->section = t->is_matrix ? MATRICES : SHARDED_VECTORS;
    }
    assert(t->is_matrix == (t->section == MATRICES));
    t->bucket = params->last_bucket;
    t->offset = t->bucket->counts[t->section];
    t->bucket->counts[t->section] += t->rows * t->cols;
    return t;
}

Range bucket_sections(const Bucket* b, Section first, Section end) {
    Range range = {0, 0};
    for (Section s = MATRICES; s < end; s++) {
        if (s < first) {
            range.first += b->counts[s];
        } else {
            range.count += b->counts[s];
        }
    }
    return range;
}

static Range range_in_bucket(const Tensor* t) {
    const int64_t first = bucket_sections(t->bucket, MATRICES, t->section).count + t->offset;
    return (Range){first, t->rows * t->cols};
}

static void divide(Bucket* b, const Params* params) {
    const Group* replicas = &params->mesh->replicas;
    const int64_t elements = bucket_sections(b, MATRICES, SECTIONS).count;
    const int64_t partition = round_up(ceil_div(elements, replicas->size), 8);
    b->size = replicas->size * partition;
    b->partition = (Range){replicas->rank * partition, partition};
    b->kept = params->zero == ZERO_0 ? (Range){0, b->size} : b->partition;
}

static void allocate_kept(Bucket* b, const Params* params, Arena* arena) {
    const int place = params->on_host ? ON_HOST : PERSISTENT;
    const int64_t state_count = params->training ? b->kept.count : 0;
    if (b->is_fetched) {
        b->kept_weight = ALLOC_X(arena, place, b->kept.count);
        b->fields[FIELD_GRAD] = ALLOC(arena, place, float, state_count);
    } else {
        b->kept_weight = b->weight ? b->weight + b->kept.first : NULL;
        b->fields[FIELD_GRAD] = b->grad ? b->grad + b->kept.first : NULL;
    }
    b->fields[FIELD_M] = ALLOC(arena, place, float, state_count);
    b->fields[FIELD_V] = ALLOC(arena, place, float, state_count);
    if (arena->x_bytes < (int64_t)sizeof(float)) {
        b->fields[FIELD_MASTER] = ALLOC(arena, place, float, state_count);
    } else if (params->training) {  // fp32 weights need no master copy
        b->fields[FIELD_MASTER] = (float*)b->kept_weight;
    }
}

// Large chunks mean few copies. But a small model should not pay for more than one block's part.
static void allocate_chunk(Params* params, const Bucket* block, Arena* arena) {
    params->chunk.count = min64(block->kept.count, 1 << 22);
    params->chunk.weight = ALLOC_X(arena, UPDATE, params->chunk.count);
    for (Field field = FIELD_MASTER; field < FIELDS; field++) {
        params->chunk.fields[field] = ALLOC(arena, UPDATE, float, params->chunk.count);
    }
}

void params_allocate(Params* params, Arena* arena) {
    const Bucket* first_blocks[2] = {NULL, NULL};
    for (Bucket* b = params->first_bucket; b; b = b->next) {
        divide(b, params);
        const Bucket* sharer = b->is_fetched ? first_blocks[b->block % 2] : NULL;
        if (sharer) {
            assert(sharer->size == b->size);
            b->weight = sharer->weight;
            b->grad = sharer->grad;
        } else {
            b->weight = ALLOC_X(arena, PERSISTENT, b->size);
            b->grad = ALLOC(arena, PERSISTENT, float, params->training ? b->size : 0);
        }
        allocate_kept(b, params, arena);
        if (b->block == 0 || b->block == 1) {
            first_blocks[b->block] = b;
        }
        if (b->block == 0 && params->on_host) {
            allocate_chunk(params, b, arena);
        }
    }
    if (!arena->persistent) {  // it only counts
        return;
    }
    for (Tensor* t = params->first; t; t = t->next) {
        const int64_t first = range_in_bucket(t).first;
        t->weight = t->bucket->weight + first;
        t->grad = params->training ? t->bucket->grad + first : NULL;
    }
}

void params_free(Params* params) {
    while (params->first) {
        Tensor* t = params->first;
        params->first = t->next;
        free(t->name);
        free(t);
    }
    while (params->first_bucket) {
        Bucket* b = params->first_bucket;
        params->first_bucket = b->next;
        free(b);
    }
}

int64_t params_count(const Params* params) {
    int64_t count = 0;
    for (const Tensor* t = params->first; t; t = t->next) {
        count += tensor_elements(t);
    }
    return count;
}

// ---------------------------------------------------------------------------------------------
// Between whole tensors on the host and partitions on the device. A partition is copied in chunks,
// so that the host needs little memory for it.

enum { CHUNK = 1 << 20 };

static Range range_in_partition(const Tensor* t) {
    return intersect(range_in_bucket(t), t->bucket->partition);
}

static int64_t chunk_count(const Tensor* t) {
    return ceil_div(range_in_partition(t).count, CHUNK);
}

// Chunk i of the tensor's elements in this rank's partition.
static Range chunk_of(const Tensor* t, int64_t i) {
    const Range mine = range_in_partition(t);
    return intersect(mine, (Range){mine.first + i * CHUNK, CHUNK});
}

// The part of a chunk that is in one row of the shard, without the padding. Its count may be 0.
typedef struct {
    int64_t in_chunk, in_whole, count;
} Segment;

static int64_t segment_count(const Tensor* t, Range chunk) {
    return min64(t->rows, chunk.count / t->cols + 2);
}

// Weights are stored as (outputs, inputs), so a row-parallel shard has some of the columns.
static Segment segment_of(const Tensor* t, Range chunk, int64_t i) {
    const int64_t start = range_in_bucket(t).first;
    const int64_t row = (chunk.first - start) / t->cols + i;
    Range real = {start + row * t->cols, t->owned.count};
    int64_t in_whole = row * t->whole_cols + t->owned.first;
    if (t->sharding != ROW_PARALLEL) {
        real.count = row < t->owned.count ? t->cols : 0;
        in_whole = (t->owned.first + row) * t->cols;
    }
    const Range part = intersect(real, chunk);
    return (Segment){part.first - chunk.first, in_whole + part.first - real.first, part.count};
}

// An element's value depends only on the seed, the tensor's name and its index in the whole tensor.
static void draw_segment(float* chunk, Segment s, Init init, uint64_t key) {
    for (int64_t i = -(s.in_whole % 2); i < s.count; i += 2) {  // Box-Muller gives two at a time
        const uint64_t bits = hash64(key, s.in_whole + i);
        const double radius = init.std * sqrt(-2 * log(((double)(bits >> 32) + 1) * 0x1p-32));
        const double angle = 2 * M_PI * (uint32_t)bits * 0x1p-32;
        const double pair[] = {radius * cos(angle), radius * sin(angle)};
        for (int64_t j = max64(i, 0); j < min64(i + 2, s.count); j++) {
            chunk[s.in_chunk + j] = (float)(init.mean + pair[j - i]);
        }
    }
}

// If `whole` is NULL, the values are drawn with the seed.
static void upload_partition(const Tensor* t, Field field, const float* whole, uint64_t seed) {
    const uint64_t key = hash_bytes(seed, t->name, (int64_t)strlen(t->name));
    for (int64_t c = 0; c < chunk_count(t); c++) {
        const Range chunk = chunk_of(t, c);
        float* values = HOST_ALLOC(float, chunk.count);
#pragma omp parallel for
        for (int64_t i = 0; i < segment_count(t, chunk); i++) {
            const Segment s = segment_of(t, chunk, i);
            if (s.count > 0 && whole) {
                memcpy(values + s.in_chunk, whole + s.in_whole, s.count * sizeof(float));
            } else if (s.count > 0) {
                draw_segment(values, s, t->init, key);
            }
        }
        if (t->bucket->fields[field]) {
            device_upload(field_at(t->bucket, field, chunk.first), values,
                          chunk.count * (int64_t)sizeof(float));
        }
        if (field == FIELD_MASTER) {
            floatX* rounded = HOST_ALLOC(floatX, chunk.count);
            for (int64_t i = 0; i < chunk.count; i++) {
                rounded[i] = float_to_x(values[i]);
            }
            device_upload(t->bucket->kept_weight + (chunk.first - t->bucket->kept.first), rounded,
                          chunk.count * (int64_t)sizeof(floatX));
            free(rounded);
        }
        free(values);
    }
}

void params_clear(Params* params) {
    for (const Bucket* b = params->first_bucket; b; b = b->next) {
        device_fill(b->kept_weight, 0, b->kept.count * (int64_t)sizeof(floatX));
        if (!params->training) {
            continue;
        }
        for (Field field = FIELD_MASTER; field <= FIELD_V; field++) {
            device_fill(b->fields[field], 0, b->kept.count * (int64_t)sizeof(float));
        }
    }
}

void params_scatter(const Tensor* t, Field field, const float* whole) {
    upload_partition(t, field, whole, 0);
}

void params_replicate(Params* params) {
    Group* replicas = &params->mesh->replicas;
    const bool replicates_state = params->training && params->zero == ZERO_0;
    for (const Bucket* b = params->first_bucket; b; b = b->next) {
        if (!b->is_fetched) {
            comm_wait(comm_all_gather(replicas, b->weight, b->partition.count, DTYPE_X));
        }
        if (!replicates_state) {
            continue;
        }
        for (Field field = FIELD_MASTER; field <= FIELD_V; field++) {
            comm_wait(comm_all_gather(replicas, b->fields[field], b->partition.count, DTYPE_F32));
        }
    }
}

void params_initialize(Params* params, uint64_t seed) {
    params_clear(params);
    for (const Tensor* t = params->first; t; t = t->next) {
        upload_partition(t, FIELD_MASTER, NULL, seed);
    }
    params_replicate(params);
}

// Exactly one rank downloads each element, and the other ranks leave it zero.
float* params_gather(const Params* params, const Tensor* t, Field field) {
    float* whole = HOST_ALLOC(float, tensor_elements(t));
    const int64_t chunks = t->section < counted_sections(params) ? chunk_count(t) : 0;
    for (int64_t c = 0; c < chunks; c++) {
        const Range chunk = chunk_of(t, c);
        float* values = HOST_ALLOC(float, chunk.count);
        device_download(values, field_at(t->bucket, field, chunk.first),
                        chunk.count * (int64_t)sizeof(float));
        for (int64_t i = 0; i < segment_count(t, chunk); i++) {
            const Segment s = segment_of(t, chunk, i);
            if (s.count > 0) {
                memcpy(whole + s.in_whole, values + s.in_chunk, s.count * sizeof(float));
            }
        }
        free(values);
    }
    job_reduce_or(whole, tensor_elements(t) * (int64_t)sizeof(float));
    return whole;
}

uint64_t params_checksum(const Params* params) {
    uint64_t crc = 0;
    for (const Tensor* t = params->first; t; t = t->next) {
        float* whole = params_gather(params, t, FIELD_MASTER);
        crc = crc32_z(crc, (const Bytef*)whole, tensor_elements(t) * sizeof(float));
        free(whole);
    }
    return crc;
}
