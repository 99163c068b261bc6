#include "system/shared_memory.h"

#include <string.h>

#include "system/report.h"
#include "system/system.h"

enum { SYSTEM_HEAP = 25, DEFAULT_FLAGS = 1 };

#ifdef _WIN32
#define FASTRPC "libcdsprpc" /* in the driver's own folder, from which QNN has loaded it */
#else
#define FASTRPC "cdsprpc"
#endif

typedef struct {
    uint8_t *memory;
    size_t bytes;
    int file;
} Block;

struct SharedMemory {
    void *(*allocate)(int heap, uint32_t flags, int bytes);
    int (*file_of)(void *memory);
    void (*free)(void *memory);
    Block *blocks;
    int block_count;
};

static void free_blocks(void *memory) {
    SharedMemory *shared = memory;
    for (int index = 0; shared->free && index < shared->block_count; index++)
        if (shared->blocks[index].memory) shared->free(shared->blocks[index].memory);
}

SharedMemory *shared_open(void) {
    void *library = open_library(FASTRPC);
    if (!library) return NULL;
    SharedMemory *shared = allocate_with(sizeof *shared, free_blocks);
    shared->allocate = library_symbol(library, "rpcmem_alloc");
    shared->file_of = library_symbol(library, "rpcmem_to_fd");
    shared->free = library_symbol(library, "rpcmem_free");
    return shared->allocate && shared->file_of ? shared : NULL;
}

void *shared_allocate(SharedMemory *shared, size_t bytes) {
    if (!shared || !shared->allocate) return NULL;
    Block *block = APPEND(shared->blocks, shared->block_count);
    *block = (Block){0};
    if (bytes <= INT32_MAX) block->memory = shared->allocate(SYSTEM_HEAP, DEFAULT_FLAGS, bytes);
    if (!block->memory || (block->file = shared->file_of(block->memory)) < 0) {
        report("warning the system has no more shared memory, so calls to the NPU will be slower");
        shared->allocate = NULL;
        return NULL;
    }
    return memset(block->memory, 0, block->bytes = bytes);
}

bool shared_locate(const SharedMemory *shared, const void *memory, SharedPlace *place) {
    for (int index = 0; shared && index < shared->block_count; index++) {
        const Block *block = &shared->blocks[index];
        size_t offset = (uintptr_t)memory - (uintptr_t)block->memory;
        if (offset >= block->bytes) continue;
        *place = (SharedPlace){block->file, block->bytes, offset};
        return true;
    }
    return false;
}
