/* The tensors that the host holds, and the real numbers that their codes stand for. */
#ifndef RUNNER_BUFFER_H
#define RUNNER_BUFFER_H

#include "system/json.h"

enum { MOST_AXES = 8, LONGEST_AXIS = 1 << 24 };

typedef enum { FLOAT32, FLOAT16, UINT8, UINT16, INT8, INT16, INT32, UINT32, INT64, BOOL } Dtype;

typedef struct Buffer {
    Dtype dtype;
    int rank, shape[MOST_AXES];
    bool is_open;      /* only the wanted rows are in use */
    bool is_quantized; /* real = scale * (code + offset) */
    float scale, offset;
    size_t item_bytes, row_bytes, bytes;
    bool is_cache;
    struct Buffer *view_of; /* the cache whose memory it reads in place, if any */
    int piece;              /* its number, from 1, among those that the NPU uses */
    uint8_t *data;
} Buffer;

/* A type from the manifest, with no memory yet. Open rows get room for `open_rows`. */
Buffer buffer_read(const Json *type, int open_rows);

bool buffer_holds_reals(const Buffer *buffer);

/* Stores the nearest code, saturating. */
void buffer_store(const Buffer *buffer, size_t index, float real);
void buffer_fill(const Buffer *buffer, size_t first, size_t count, float real);
void buffer_load(const Buffer *buffer, size_t first, size_t count, float *reals);

#endif
