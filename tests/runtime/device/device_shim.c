/* Holds the x86 emulator to what Qualcomm documents of a device's memory. Built as libQnnHtp.so and
 * as libcdsprpc.so, it passes every call on to REAL_BACKEND, but for those about memory.
 *
 * - There are SHIM_SESSIONS sessions of SHIM_SESSION_BYTES. A context goes into the first with room
 *   for its binary, its spill-fill buffer unless its group has one there, and its inputs and outputs
 *   if it asks for that. No room is held for them: the next context may take it.
 * - Registering a piece maps its whole block into the context's session, once.
 * - A context registers a piece once. The handle serves only that context, at any shape that fits.
 *
 * A refusal is QNN's error. A line that starts "shim: broken" tells of a rule that was not kept,
 * though the call may go through. SHIM_DEAF makes it ignore a context's options. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "system/qnn.h"

enum { MOST = 64, MOST_FILES = 1024, MOST_PIECES = 4096, PAGE = 4096 };
enum { NO_MEMORY = 1002, ALREADY_REGISTERED = 8001, CANNOT_MAP = 8003, BAD_ARGUMENT = 6000 };

#define broken(...) (fprintf(stderr, "shim: broken: " __VA_ARGS__), fputc('\n', stderr))

static int last_file;

void *rpcmem_alloc(int heap, uint32_t flags, int bytes) {
    last_file = memfd_create("block", 0);
    if (ftruncate(last_file, bytes) != 0) return NULL;
    void *block = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, last_file, 0);
    return memset(block, 0xA5, bytes);
}

int rpcmem_to_fd(void *memory) { return last_file; }

typedef struct {
    size_t used;
    bool has_group_buffer, maps[MOST_FILES];
} Session;

typedef struct {
    QnnHandle handle;
    Session *session;
} Context;

typedef struct {
    Context *context;
    int file;
    size_t offset, bytes;
    void *memory;
} Piece;

static const QnnBackend *real;
static QnnBackend shim;
static Session sessions[MOST];
static Context contexts[MOST];
static Piece pieces[MOST_PIECES];
static struct { QnnHandle handle; Context *context; } graphs[8 * MOST];
static int context_count, piece_count, graph_count;
static size_t group_bytes;
static bool has_run, has_released;

static size_t setting(const char *name, size_t usual) {
    return getenv(name) ? strtoull(getenv(name), NULL, 10) : usual;
}

static size_t room_in(const Session *session) {
    return setting("SHIM_SESSION_BYTES", (size_t)15 << 28) - session->used;
}

static size_t size_of(uint32_t dtype, uint32_t rank, const uint32_t *dims) {
    size_t bytes = (dtype & 0xFF) == 0x08 ? 1 : (dtype & 0xFF) == 0x16 ? 2 : 4;
    while (rank--) bytes *= dims[rank];
    return bytes;
}

static size_t pages_for(const QnnTensor *tensors, uint32_t count) {
    size_t bytes = 0;
    for (const QnnTensor *each = tensors; each < tensors + count; each++)
        bytes += (size_of(each->dtype, each->rank, each->dims) + PAGE - 1) / PAGE * PAGE;
    return bytes;
}

static void measure(const void *binary, uint64_t size, size_t *io, size_t *spill_fill) {
    const QnnSystem **systems;
    const QnnBinaryInfo *info;
    QnnHandle reader;
    uint32_t count;
    QnnGetProviders *get =
        dlsym(dlopen("libQnnSystem.so", RTLD_NOW), "QnnSystemInterface_getProviders");
    get((const void ***)&systems, &count);
    systems[0]->systemContextCreate(&reader);
    systems[0]->systemContextGetMetaData(reader, binary, size, &info);
    const QnnBinaryGraphs *held = &info->since_version_3.graphs;
    for (QnnGraphInfo *graph = held->graphs; graph < held->graphs + held->graph_count; graph++) {
        *io += pages_for(graph->inputs, graph->input_count);
        *io += pages_for(graph->outputs, graph->output_count);
        if (graph->settings->spill_fill_bytes > *spill_fill)
            *spill_fill = graph->settings->spill_fill_bytes;
    }
}

/* The options are read by their places in Qualcomm's structure, not through our own. */
static QnnResult load(QnnHandle backend, QnnHandle device, const QnnConfig **configs,
                      const void *binary, uint64_t size, QnnHandle *handle, QnnHandle profile) {
    size_t io = 0, spill_fill = 0;
    bool asks_room = false, joins = false;
    measure(binary, size, &io, &spill_fill);
    for (; configs && *configs && !getenv("SHIM_DEAF"); configs++) {
        const uint64_t *words = (*configs)->custom;
        if ((uint32_t)words[0] == 6) asks_room = (uint8_t)words[1];
        if ((uint32_t)words[0] != 2) continue;
        joins = true;
        if ((QnnHandle)words[1] != contexts[0].handle) broken("a group is named by its first");
        if (!context_count) group_bytes = words[2];
        if (!group_bytes || group_bytes < spill_fill) broken("the spill-fill buffer is too small");
    }
    if (!asks_room) broken("a context left no room for its inputs and outputs");
    for (Session *each = sessions; each < sessions + setting("SHIM_SESSIONS", 1); each++) {
        size_t bytes = size + (!joins ? spill_fill : each->has_group_buffer ? 0 : group_bytes);
        if (bytes + (asks_room ? io : 0) > room_in(each)) continue;
        each->used += bytes;
        each->has_group_buffer |= joins;
        fprintf(stderr, "shim: loaded into session %d, which holds %zu; spill-fill %zu, %s\n",
                (int)(each - sessions), each->used, spill_fill, joins ? "shared" : "alone");
        QnnResult result =
            real->contextCreateFromBinary(backend, device, NULL, binary, size, handle, profile);
        contexts[context_count++] = (Context){*handle, each};
        return result;
    }
    fprintf(stderr, "QnnDsp <E> Failed to find available PD for contextId %d\n", context_count + 1);
    return NO_MEMORY;
}

static Context *context_of(QnnHandle handle) {
    Context *context = contexts;
    while (context->handle != handle) context++;
    return context;
}

static QnnResult retrieve(QnnHandle context, const char *name, QnnHandle *graph) {
    QnnResult result = real->graphRetrieve(context, name, graph);
    graphs[graph_count].handle = *graph;
    graphs[graph_count++].context = context_of(context);
    return result;
}

static QnnResult enter(QnnHandle owner, const QnnMemory *memory, uint32_t count,
                       QnnHandle *handle) {
    const QnnSharedPiece *given = memory->piece;
    Piece piece = {context_of(owner), given->file, given->offset,
                   size_of(memory->dtype, memory->rank, memory->dims)};
    if (has_run || piece.context != &contexts[context_count - 1])
        broken("a buffer was not registered right after its context loaded");
    if (piece.offset + piece.bytes > given->block_bytes ||
        (off_t)given->block_bytes != lseek(piece.file, 0, SEEK_END))
        return BAD_ARGUMENT;
    for (Piece *other = pieces; other < pieces + piece_count; other++)
        if (other->context == piece.context && other->file == piece.file &&
            other->offset == piece.offset)
            return ALREADY_REGISTERED;
    Session *session = piece.context->session;
    if (!session->maps[piece.file]) {
        if (given->block_bytes > room_in(session)) return CANNOT_MAP;
        session->used += given->block_bytes;
        session->maps[piece.file] = true;
    }
    piece.memory =
        mmap(NULL, piece.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, piece.file, piece.offset);
    if (piece.memory == MAP_FAILED || piece_count == MOST_PIECES) return CANNOT_MAP;
    pieces[piece_count] = piece;
    *handle = &pieces[piece_count++];
    return 0;
}

static QnnResult leave(const QnnHandle *handle, uint32_t count) {
    Piece *piece = *handle;
    munmap(piece->memory, piece->bytes);
    *piece = (Piece){0};
    has_released = true;
    return 0;
}

static QnnResult execute(QnnHandle graph, const QnnTensor *inputs, uint32_t input_count,
                         QnnTensor *outputs, uint32_t output_count, QnnHandle profile,
                         QnnHandle signal) {
    QnnTensor tensors[input_count + output_count];
    int known = 0;
    while (graphs[known].handle != graph) known++;
    if (has_released) broken("a buffer was released between calls");
    has_run = true;
    for (uint32_t index = 0; index < input_count + output_count; index++) {
        QnnTensor *tensor = &tensors[index];
        *tensor = index < input_count ? inputs[index] : outputs[index - input_count];
        if (tensor->memory_kind != QNN_REGISTERED_MEMORY) {
            broken("%s is copied at each call", tensor->name);
            continue;
        }
        const Piece *piece = tensor->data;
        tensor->memory_kind = QNN_CLIENT_MEMORY;
        tensor->data = piece->memory;
        tensor->size = size_of(tensor->dtype, tensor->rank, tensor->dims);
        if (piece->context != graphs[known].context || piece->bytes < tensor->size)
            return BAD_ARGUMENT;
    }
    return real->graphExecute(graph, tensors, input_count, tensors + input_count, output_count,
                              profile, signal);
}

QnnResult QnnInterface_getProviders(const void ***providers, uint32_t *count) {
    QnnGetProviders *get = dlsym(dlopen(REAL_BACKEND, RTLD_NOW), "QnnInterface_getProviders");
    get(providers, count);
    shim = *(real = (*providers)[0]);
    shim.contextCreateFromBinary = load;
    shim.graphRetrieve = retrieve;
    shim.memRegister = enter;
    shim.memDeRegister = leave;
    shim.graphExecute = execute;
    static const void *list[] = {&shim};
    *providers = list;
    return 0;
}
