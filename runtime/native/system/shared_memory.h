/* Memory that the NPU maps too, so that a call need not copy the KV cache to it. */
#ifndef RUNNER_SHARED_MEMORY_H
#define RUNNER_SHARED_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

/* Where a piece lies: the file that stands for its block, the block's size, and its place there. */
typedef struct {
    int file;
    size_t block_bytes, offset;
} SharedPlace;

typedef struct SharedMemory SharedMemory;

/* Loads the system's FastRPC library. NULL if it has none. */
SharedMemory *shared_open(void);

/* A zeroed block, which takes a file descriptor. NULL if there is none to be had. */
void *shared_allocate(SharedMemory *shared, size_t bytes);

/* False if the memory is of the ordinary kind. */
bool shared_locate(const SharedMemory *shared, const void *memory, SharedPlace *place);

#endif
