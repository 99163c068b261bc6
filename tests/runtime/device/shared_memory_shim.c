/* Gives the x86 emulator the shared memory that only a device has. Built once as libcdsprpc.so and
 * once as libQnnHtp.so, it passes every call on to the real backend, REAL_BACKEND, but for those
 * about memory. A piece is mapped again from its file and offset, as the NPU would map it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "qnn.h"

static int last_file;

void *rpcmem_alloc(int heap, uint32_t flags, int bytes) {
    last_file = memfd_create("block", 0);
    if (ftruncate(last_file, bytes) != 0) return NULL;
    void *block = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, last_file, 0);
    return memset(block, 0xA5, bytes);
}

int rpcmem_to_fd(void *memory) { return last_file; }

typedef struct {
    void *memory;
    size_t bytes;
} Piece;

static const QnnBackend *real;
static QnnBackend shim;

static size_t size_of(uint32_t dtype, uint32_t rank, const uint32_t *dims) {
    size_t bytes = (dtype & 0xFF) == 0x08 ? 1 : (dtype & 0xFF) == 0x16 ? 2 : 4;
    while (rank--) bytes *= dims[rank];
    return bytes;
}

static QnnResult enter(QnnHandle context, const QnnMemory *memory, uint32_t count,
                       QnnHandle *handle) {
    Piece *piece = *handle = malloc(sizeof *piece);
    piece->bytes = size_of(memory->dtype, memory->rank, memory->dims);
    if (memory->piece->offset + piece->bytes > memory->piece->block_bytes) abort();
    piece->memory = mmap(NULL, piece->bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                         memory->piece->file, memory->piece->offset);
    return piece->memory == MAP_FAILED;
}

static QnnResult leave(const QnnHandle *handle, uint32_t count) {
    Piece *piece = *handle;
    munmap(piece->memory, piece->bytes);
    piece->bytes = 0;
    return 0;
}

static QnnResult execute(QnnHandle graph, const QnnTensor *inputs, uint32_t input_count,
                         QnnTensor *outputs, uint32_t output_count, QnnHandle profile,
                         QnnHandle signal) {
    QnnTensor tensors[input_count + output_count];
    for (uint32_t index = 0; index < input_count + output_count; index++) {
        QnnTensor tensor = index < input_count ? inputs[index] : outputs[index - input_count];
        if (tensor.memory_kind != QNN_REGISTERED_MEMORY) abort();
        const Piece *piece = tensor.data;
        if (piece->bytes != size_of(tensor.dtype, tensor.rank, tensor.dims)) abort();
        tensor.memory_kind = QNN_CLIENT_MEMORY;
        tensor.data = piece->memory;
        tensor.size = piece->bytes;
        tensors[index] = tensor;
    }
    return real->graphExecute(graph, tensors, input_count, tensors + input_count, output_count,
                              profile, signal);
}

QnnResult QnnInterface_getProviders(const void ***providers, uint32_t *count) {
    QnnGetProviders *get = dlsym(dlopen(REAL_BACKEND, RTLD_NOW), "QnnInterface_getProviders");
    get(providers, count);
    shim = *(real = (*providers)[0]);
    shim.memRegister = enter;
    shim.memDeRegister = leave;
    shim.graphExecute = execute;
    static const void *list[] = {&shim};
    *providers = list;
    return 0;
}
