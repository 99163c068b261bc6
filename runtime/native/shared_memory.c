#include "shared_memory.h"

#include <string.h>

#include "report.h"
#include "system.h"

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

void *shared_allocate(size_t bytes) {
    if (!rpcmem_alloc) return NULL;
    Block block = {.bytes = bytes};
    if (bytes <= INT32_MAX) block.memory = rpcmem_alloc(SYSTEM_HEAP, DEFAULT_FLAGS, bytes);
    if (!block.memory || (block.file = rpcmem_to_fd(block.memory)) < 0) {
        report("warning the system has no more shared memory, so calls to the NPU will be slower");
        rpcmem_alloc = NULL;
        return NULL;
    }
    *APPEND(blocks, block_count) = block;
    return memset(block.memory, 0, bytes);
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
