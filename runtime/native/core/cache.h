/* The KV cache. Graphs read it in place, so it is laid out again when the next one reads another
 * length. The decode and verify steps of one context read the same. */
#ifndef RUNNER_CACHE_H
#define RUNNER_CACHE_H

#include "core/bundle.h"

/* Lays it out for `tokens`, keeping the entries of the first `filled`. */
void cache_lay_out(Cache *cache, int tokens, int filled);

/* Appends these rows of a step's new entries after the first `filled`. A state takes them whole. */
void cache_append(Cache *cache, int filled, const Buffer *entries, const int *rows, int count);

/* Copies the entries from `first` up to `filled` between two caches of one type, in any layouts. */
void cache_copy(Cache *to, const Cache *from, int first, int filled);

/* Makes a state what it is before the first token. */
void cache_clear(Cache *cache);

/* Hands over the first `filled` entries, in pieces that don't depend on how it is laid out. */
typedef void Transfer(void *context, void *data, size_t size);
/* These two go through memory. Their `context` points to the place that they have reached. */
Transfer copy_out, copy_in;
void cache_transfer(Cache *cache, int filled, Transfer *transfer, void *context);
size_t cache_bytes(const Cache *cache, int filled);

#endif
