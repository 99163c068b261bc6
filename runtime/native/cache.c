#include "cache.h"

#include <string.h>

/* A cache is a number of runs, each with one piece for every token. */
static size_t count_runs(const Cache *cache) {
    const int *shape = cache->buffer.shape;
    return cache->token_axis == 1 ? (size_t)shape[0] : (size_t)shape[0] * shape[1];
}

static size_t piece_bytes(const Cache *cache) {
    return cache->buffer.item_bytes * (cache->token_axis == 1 ? cache->buffer.shape[2] : 1);
}

void cache_lay_out(Cache *cache, int tokens, int filled) {
    if (tokens == cache->laid_for) return;
    size_t runs = count_runs(cache), piece = piece_bytes(cache);
    uint8_t *data = cache->buffer.data;
    for (size_t moved = 0; moved < runs; moved++) {
        /* When they spread out, the last goes first, so that none lands on one still to move. */
        size_t run = tokens > cache->laid_for ? runs - 1 - moved : moved;
        memmove(data + run * tokens * piece, data + run * cache->laid_for * piece, filled * piece);
    }
    cache->laid_for = tokens;
}

void cache_append(Cache *cache, int filled, const Buffer *entries, const int *rows, int count) {
    if (filled + count > cache->laid_for) cache_lay_out(cache, cache->capacity, filled);
    size_t runs = count_runs(cache), piece = piece_bytes(cache);
    size_t offered = entries->shape[cache->token_axis];
    /* Rows ascend, so they are the first ones if the last is. */
    bool in_line = rows[count - 1] == count - 1;
    for (size_t run = 0; run < runs; run++) {
        uint8_t *to = cache->buffer.data + (run * cache->laid_for + filled) * piece;
        const uint8_t *from = entries->data + run * offered * piece;
        if (in_line)
            memcpy(to, from, count * piece);
        else
            for (int at = 0; at < count; at++)
                memcpy(to + at * piece, from + rows[at] * piece, piece);
    }
}
