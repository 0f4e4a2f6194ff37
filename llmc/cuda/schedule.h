// How a launch of attention is divided among thread blocks, and in which order. The kernels follow
// this, --plan estimates from it, and dev/bench/waves.c replays it. It is plain C for that reason.
//
// A thread block owns a tile of queries and loops over the keys, or the other way round. A ring
// step has few tiles, and they are equally long, so its last wave leaves most SMs idle. So each
// tile's loop is cut into pieces, which different thread blocks run. Here are 4 tiles on 3 SMs:
//
//   whole   SM 0   AAAAAADDDDDD        in 3 pieces   SM 0   AABBCCDD
//           SM 1   BBBBBB                            SM 1   AABBCCDD
//           SM 2   CCCCCC                            SM 2   AABBCCDD
//
// Piece i of n takes the steps i, i + n, i + 2n and so on. The pieces of a tile merge their results
// as ring steps do, and always in the same order, so every run gives the same bits.
#pragma once

#include "llmc/backend.h"

#ifdef __CUDACC__
#define HOST_AND_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_AND_DEVICE static inline
#endif

// The tokens that a thread block owns, and those in one step of its loop.
enum { BLOCK_TOKENS = 128, HOPPER_FORWARD_QUERIES_64 = 192 };

// Times are in units of one 128 x 128 tile of scores. This is the time to start a piece and to
// write its result. It is an estimate from the latency of memory, and has not been measured.
#define PIECE_SETUP 1.5

// The time of a launch in which `tiles` tiles have `work` in all. On average, an SM is idle for
// half a piece at the end. The pieces of the last tile then still have to take turns to write.
static inline double schedule_time(double tiles, double work, int pieces, double sms) {
    const double waves = fmax(1, tiles * pieces / sms + 0.5);
    return waves * (work / tiles / pieces + PIECE_SETUP) + (pieces - 1) * PIECE_SETUP;
}

// A launch with more tiles than this has so many waves that the last one does not matter.
enum { MAX_SPLIT_TILES = 8192 };

// The number of pieces decides the rounding. So it is chosen for a typical GPU, and does not depend
// on how many SMs this one has, or has free.
static inline int schedule_pieces(double tiles, double work) {
    const double sms = 128;
    int pieces = 1;
    while (tiles > 0 && tiles <= MAX_SPLIT_TILES &&
           schedule_time(tiles, work, pieces + 1, sms) < schedule_time(tiles, work, pieces, sms)) {
        pieces++;
    }
    return pieces;
}

// The heads go in groups. Within a group the order is by tile, then by piece, and then by head.
// The tiles that have no work come last, and only write their result.
typedef struct {
    int tiles, heads, group;
    int first_busy, busy;  // the tiles of a head that may have work
    int pieces;            // of each of those
    bool descending;
} Schedule;

// The thread blocks of a head all read its other tokens, which they share in the L2 cache. So a
// group has only as many heads as fit in this much of it, which is two thirds of an H100's.
enum { SHARED_L2_BYTES = 32 << 20 };

static inline Schedule schedule_tiles(int64_t tokens, Range busy, int tile_tokens, int heads,
                                      int64_t heads_in_cache) {
    const int64_t first_busy = busy.first / tile_tokens;
    const int64_t groups = ceil_div(heads, max64(1, heads_in_cache));
    const Schedule s = {
        .tiles = (int)ceil_div(tokens, tile_tokens),
        .heads = heads,
        .group = (int)ceil_div(heads, groups),
        .first_busy = (int)first_busy,
        .busy = (int)(busy.count ? ceil_div(busy.first + busy.count, tile_tokens) - first_busy : 0),
        .pieces = 1,
    };
    return s;
}

// The number of heads for which two bf16 tensors of these tokens fit in the cache.
static inline int64_t heads_in_cache(Range tokens, int head_size) {
    return SHARED_L2_BYTES / (2 * (int64_t)sizeof(bf16) * head_size * max64(1, tokens.count));
}

// For a kernel whose thread blocks own queries. Under a causal mask the last queries have the most
// work, so they go first. Pieces need a buffer for their partial results.
static inline Schedule schedule_queries(const AttentionShape* shape, const KeyRanges* ranges,
                                        int tile_queries, bool can_split) {
    const int64_t heads = shape->group * heads_in_cache(ranges->keys, shape->head_size);
    Schedule s = schedule_tiles(shape->queries, ranges->queries, tile_queries, shape->heads,
                                max64(heads, shape->group));
    s.descending = true;
    if (can_split) {
        s.pieces = schedule_pieces(s.busy * s.heads, (double)(ranges->tiles * shape->heads));
    }
    return s;
}

// For a kernel whose thread blocks own keys, and loop over all the query heads of their KV head.
// If they add to dQ in order, each waits for the one before it of the same head. Many heads in a
// group keep those two far enough apart. They stay close enough to share the cache.
static inline Schedule schedule_keys(const AttentionShape* shape, const KeyRanges* ranges,
                                     int64_t keys, bool orders_dq) {
    const int64_t heads = heads_in_cache(ranges->queries, shape->head_size) / shape->group;
    Schedule s = schedule_tiles(keys, ranges->keys, BLOCK_TOKENS, shape->kv_heads,
                                orders_dq ? max64(heads, 16) : heads);
    s.pieces = schedule_pieces(s.busy * s.heads, (double)(ranges->tiles * shape->heads));
    return s;
}

typedef struct {
    int tile, head;    // the tile is negative if there is no such piece
    int index, count;  // among the pieces of the tile
} Piece;

HOST_AND_DEVICE int schedule_length(const Schedule* s) {
    return (s->tiles + s->busy * (s->pieces - 1)) * s->heads;
}

// Returns the piece that has this number in the order.
HOST_AND_DEVICE Piece schedule_piece(const Schedule* s, unsigned number) {
    const unsigned per_head = s->busy * s->pieces;
    Piece piece = {-1, 0, 0, 1};
    if (number < per_head * s->heads) {
        const unsigned group = s->group;
        const unsigned first_head = number / (per_head * group) * group;
        const unsigned heads_left = s->heads - first_head;
        const unsigned heads = heads_left < group ? heads_left : group;
        const unsigned in_group = number - first_head * per_head;
        const int tile = (int)(in_group / heads / s->pieces);
        piece.tile = s->first_busy + (s->descending ? s->busy - 1 - tile : tile);
        piece.head = (int)(first_head + in_group % heads);
        piece.index = (int)(in_group / heads % s->pieces);
        piece.count = s->pieces;
    } else if (number < (unsigned)schedule_length(s)) {
        const unsigned idle = number - per_head * s->heads;
        const int tile = (int)(idle / s->heads);
        piece.tile = tile < s->first_busy ? tile : tile + s->busy;
        piece.head = (int)(idle % s->heads);
    }
    return piece;
}
