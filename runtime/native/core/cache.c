#include "core/cache.h"

#include <string.h>

#include "system/report.h"

enum { RUNS_AHEAD = 16, LONG_PIECE = 8 };

/* A cache is a number of runs, each with one piece for every token. */
static size_t count_runs(const Cache *cache) {
    const int *shape = cache->buffer.shape;
    return cache->token_axis == 1 ? (size_t)shape[0] : (size_t)shape[0] * shape[1];
}

static size_t piece_bytes(const Cache *cache) {
    return cache->buffer.item_bytes * (cache->token_axis == 1 ? cache->buffer.shape[2] : 1);
}

void cache_lay_out(Cache *cache, int tokens, int filled) {
    if (tokens == cache->laid_for || !cache->token_axis) return;
    filled = MIN(filled, cache->capacity);
    size_t runs = count_runs(cache), piece = piece_bytes(cache);
    uint8_t *data = cache->buffer.data;
    for (size_t moved = 0; moved < runs; moved++) {
        /* When they spread out, the last goes first, so that none lands on one still to move. */
        size_t run = tokens > cache->laid_for ? runs - 1 - moved : moved;
        memmove(data + run * tokens * piece, data + run * cache->laid_for * piece, filled * piece);
    }
    cache->laid_for = tokens;
}

/* Where tokens are columns, a piece is one number, and a call to copy it would cost the most. So
 * this is inlined for each size of number. */
static inline void copy_pieces(uint8_t *to, size_t to_stride, const uint8_t *from,
                               size_t from_stride, size_t runs, const int *rows, int count,
                               size_t piece) {
    for (size_t run = 0; run < runs; run++, to += to_stride, from += from_stride) {
        /* Each run is on a cache line of its own, too far from the last to be foreseen. */
        if (run + RUNS_AHEAD < runs) __builtin_prefetch(to + RUNS_AHEAD * to_stride, 1);
        for (int at = 0; at < count; at++) memcpy(to + at * piece, from + rows[at] * piece, piece);
    }
}

static void put_rows(Cache *cache, int slot, const Buffer *entries, const int *rows, int count) {
    size_t runs = count_runs(cache), piece = piece_bytes(cache);
    size_t to_stride = cache->laid_for * piece;
    size_t from_stride = entries->shape[cache->token_axis] * piece;
    uint8_t *to = cache->buffer.data + slot * piece;
    const uint8_t *from = entries->data;
    const int whole = 0;
    /* Rows ascend, so their ends show whether they are adjacent, and can go as one piece. */
    if (rows[count - 1] - rows[0] == count - 1 && count * piece >= LONG_PIECE)
        from += rows[0] * piece, piece *= count, rows = &whole, count = 1;
#define COPY(size) copy_pieces(to, to_stride, from, from_stride, runs, rows, count, size)
    if (piece == 1)
        COPY(1);
    else if (piece == 2)
        COPY(2);
    else
        COPY(piece);
#undef COPY
}

void cache_append(Cache *cache, int filled, const Buffer *entries, const int *rows, int count) {
    if (!cache->token_axis) {
        memcpy(cache->buffer.data, entries->data, cache->buffer.bytes);
        return;
    }
    if (filled + count > cache->laid_for) cache_lay_out(cache, cache->capacity, filled);
    for (int done = MAX(0, count - cache->capacity), run; done < count; done += run) {
        int slot = (filled + done) % cache->capacity;
        run = MIN(count - done, cache->capacity - slot);
        put_rows(cache, slot, entries, rows + done, run);
    }
}

void cache_copy(Cache *to, const Cache *from, int first, int filled) {
    if (!from->token_axis) {
        memcpy(to->buffer.data, from->buffer.data, from->buffer.bytes);
        return;
    }
    size_t piece = piece_bytes(from), bytes = (MIN(filled, from->capacity) - first) * piece;
    for (size_t run = 0; bytes && run < count_runs(from); run++)
        memcpy(to->buffer.data + (run * to->laid_for + first) * piece,
               from->buffer.data + (run * from->laid_for + first) * piece, bytes);
}

void cache_clear(Cache *cache) {
    const Buffer *buffer = &cache->buffer;
    if (!cache->token_axis) buffer_fill(buffer, 0, buffer->bytes / buffer->item_bytes, 0);
}

void copy_out(void *context, void *data, size_t size) {
    uint8_t **next = context;
    memcpy(*next, data, size);
    *next += size;
}

void copy_in(void *context, void *data, size_t size) {
    uint8_t **next = context;
    memcpy(data, *next, size);
    *next += size;
}

void cache_transfer(Cache *cache, int filled, Transfer *transfer, void *context) {
    if (!cache->token_axis) {
        transfer(context, cache->buffer.data, cache->buffer.bytes);
        return;
    }
    size_t piece = piece_bytes(cache);
    filled = MIN(filled, cache->capacity);
    for (size_t run = 0; run < count_runs(cache); run++)
        transfer(context, cache->buffer.data + run * cache->laid_for * piece, filled * piece);
}

size_t cache_bytes(const Cache *cache, int filled) {
    if (!cache->token_axis) return cache->buffer.bytes;
    return count_runs(cache) * piece_bytes(cache) * MIN(filled, cache->capacity);
}
