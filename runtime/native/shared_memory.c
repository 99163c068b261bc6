/* Pieces are cut from a few large blocks, as each block takes a file descriptor and a mapping. */
#include "shared_memory.h"

#include <string.h>

#include "report.h"
#include "system.h"

enum { SYSTEM_HEAP = 25, DEFAULT_FLAGS = 1, ALIGNMENT = 4096, USUAL_BLOCK = 16 << 20 };

#ifdef _WIN32
#define FASTRPC "libcdsprpc" /* in the driver's own folder, from which QNN has loaded it */
#else
#define FASTRPC "cdsprpc"
#endif

typedef struct {
    uint8_t *memory;
    size_t bytes, used;
    int file;
} Block;

static void *(*rpcmem_alloc)(int heap, uint32_t flags, int bytes);
static int (*rpcmem_to_fd)(void *memory);
static Block *blocks;
static int block_count;

bool shared_open(void) {
    void *library = open_library(FASTRPC);
    rpcmem_to_fd = library ? library_symbol(library, "rpcmem_to_fd") : NULL;
    rpcmem_alloc = rpcmem_to_fd ? library_symbol(library, "rpcmem_alloc") : NULL;
    return rpcmem_alloc;
}

static Block *block_with_room(size_t bytes) {
    for (int index = 0; index < block_count; index++)
        if (blocks[index].bytes - blocks[index].used >= bytes) return &blocks[index];
    Block block = {.bytes = MAX(bytes, USUAL_BLOCK)};
    if (block.bytes <= INT32_MAX)
        block.memory = rpcmem_alloc(SYSTEM_HEAP, DEFAULT_FLAGS, block.bytes);
    if (!block.memory || (block.file = rpcmem_to_fd(block.memory)) < 0) return NULL;
    *APPEND(blocks, block_count) = block;
    return &blocks[block_count - 1];
}

void *shared_allocate(size_t bytes) {
    if (!rpcmem_alloc || !bytes) return NULL;
    bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    Block *block = block_with_room(bytes);
    if (!block) {
        report("warning the system has no more shared memory, so calls to the NPU will be slower");
        rpcmem_alloc = NULL;
        return NULL;
    }
    block->used += bytes;
    return memset(block->memory + block->used - bytes, 0, bytes);
}

bool shared_locate(const void *memory, SharedPlace *place) {
    for (int index = 0; index < block_count; index++) {
        size_t offset = (uintptr_t)memory - (uintptr_t)blocks[index].memory;
        if (offset >= blocks[index].bytes) continue;
        *place = (SharedPlace){blocks[index].file, blocks[index].bytes, offset};
        return true;
    }
    return false;
}
