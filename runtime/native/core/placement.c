/* The NPU maps a shared block whole, into the session of each context binary that uses any of it,
 * and sessions are small. So a block holds only pieces that the same binaries use, and no slack. */
#include "core/placement.h"

#include <stdlib.h>

#include "core/npu.h"
#include "system/report.h"

/* A block passes this size only if one piece does. */
enum { ALIGNMENT = 4096, LARGEST_BLOCK = 256 << 20 };

typedef struct {
    Buffer *buffer;
    int first_binary, last_binary, order;
} Piece;

typedef struct {
    Piece *items;
    int count;
} Pieces;

static void check_call(const Program *program, const Instruction *call) {
    require_sound(call->graph->run, "no file of the bundle holds the graph %s", call->graph->name);
    for (int port = 0; call->graph->port_bytes && port < call->count; port++)
        require_sound(call->ports[port]->bytes == call->graph->port_bytes[port],
                      "the step %s gives %s a buffer of the wrong size", program->name,
                      call->graph->name);
}

static void note_use(Pieces *pieces, Buffer *buffer, int binary) {
    if (!buffer->piece) {
        Piece piece = {buffer, binary, binary, pieces->count};
        *APPEND(pieces->items, pieces->count) = piece;
        buffer->piece = pieces->count;
    }
    Piece *piece = &pieces->items[buffer->piece - 1];
    piece->first_binary = MIN(piece->first_binary, binary);
    piece->last_binary = MAX(piece->last_binary, binary);
}

static int by_binaries(const Piece *a, const Piece *b) {
    int first = a->first_binary - b->first_binary;
    return first ? first : a->last_binary - b->last_binary;
}

static int by_binaries_and_order(const void *first, const void *second) {
    const Piece *a = first, *b = second;
    return by_binaries(a, b) ? by_binaries(a, b) : a->order - b->order;
}

static size_t room_for(const Piece *piece) {
    return (MAX(piece->buffer->bytes, 1) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static void share(SharedMemory *shared, Pieces pieces) {
    if (pieces.count) qsort(pieces.items, pieces.count, sizeof(Piece), by_binaries_and_order);
    for (int first = 0, end; first < pieces.count; first = end) {
        size_t bytes = room_for(&pieces.items[first]);
        for (end = first + 1; end < pieces.count; bytes += room_for(&pieces.items[end++]))
            if (by_binaries(&pieces.items[first], &pieces.items[end]) ||
                bytes + room_for(&pieces.items[end]) > LARGEST_BLOCK)
                break;
        uint8_t *memory = shared_allocate(shared, bytes);
        for (int at = first; memory && at < end; memory += room_for(&pieces.items[at++]))
            pieces.items[at].buffer->data = memory;
    }
}

static Buffer *owner_of(Buffer *buffer) { return buffer->view_of ? buffer->view_of : buffer; }

static void settle(Buffer *buffer) {
    Buffer *owner = owner_of(buffer);
    if (owner->is_cache && !owner->piece) return; /* each sequence brings its own: see seat.h */
    if (!owner->data) owner->data = allocate(owner->bytes, 1);
    buffer->data = owner->data;
}

static Pieces find_pieces(Bundle *bundle) {
    Pieces pieces = {0};
    for EVERY_PROGRAM(program, bundle) {
        for EACH_INSTRUCTION(call, program) {
            if (call->op != OP_CALL) continue;
            for (int port = 0; call->graph->on_npu && port < call->count; port++)
                note_use(&pieces, owner_of(call->ports[port]), call->graph->binary);
        }
    }
    return pieces;
}

uint64_t bytes_on_npu(Bundle *bundle) {
    const Json *binaries = json_list(&bundle->manifest, "binaries");
    uint64_t bytes = 0;
    for (int at = 0; at < binaries->count; at++) {
        const Json *files = json_object(&bundle->manifest, "files");
        const Json *file = json_find(files, json_string(&binaries->items[at]));
        /* The gate opens a bundle while its binaries are still being built. */
        if (file) bytes += json_integer(json_member(file, "size"), 0, (int64_t)1 << 48);
    }
    Pieces pieces = find_pieces(bundle);
    for (int at = 0; at < pieces.count; at++)
        bytes += room_for(&pieces.items[at]), pieces.items[at].buffer->piece = 0;
    release(pieces.items);
    return bytes;
}

void place_buffers(Bundle *bundle) {
    for EVERY_PROGRAM(program, bundle)
        for EACH_INSTRUCTION(call, program)
            if (call->op == OP_CALL) check_call(program, call);
    Pieces pieces = find_pieces(bundle);
    if (bundle->npu) share(npu_shared_memory(bundle->npu), pieces);
    release(pieces.items);

    for EVERY_PROGRAM(program, bundle) {
        for EACH_INSTRUCTION(instruction, program) {
            for (int port = 0; port < instruction->count; port++) {
                settle(instruction->buffers[port]);
                if (instruction->ports) settle(instruction->ports[port]);
            }
        }
    }
}
