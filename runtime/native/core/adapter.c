#include "core/adapter.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "system/checksum.h"
#include "system/report.h"

static const char MAGIC[8] = "npuc-ad1";
enum { OPENING = sizeof MAGIC + sizeof(uint32_t), SUM_BYTES = sizeof(uint32_t), CODES = 1 << 16 };

/* The first rows and columns of a held tensor. A lower rank leaves the rest as zeros. */
typedef struct {
    const Buffer *buffer;
    size_t rows, row_bytes, start;
    bool is_scaled;
} Part;

struct Adapter {
    uint64_t origin;
    const uint8_t *values;
    int count;
    Part parts[];
};

static int by_name(const void *first, const void *second) {
    return strcmp(((const Held *)first)->name, ((const Held *)second)->name);
}

void held_read(Bundle *bundle) {
    const Json *types = json_find(&bundle->manifest, "held");
    if (!types || !json_object(&bundle->manifest, "held")->count) return;
    bundle->held = NEW(Held, bundle->held_count = types->count);
    for (int index = 0; index < types->count; index++) {
        Held held = {types->items[index].key, buffer_read(&types->items[index], 0)};
        require_sound(held.buffer.rank && held.buffer.bytes && buffer_holds_reals(&held.buffer),
                      "the held tensor %s holds no real numbers", held.name);
        bundle->held[index] = held;
    }
    qsort(bundle->held, types->count, sizeof(Held), by_name);
    bundle->held_for = UINT64_MAX; /* no origin, since no strength is NaN */
}

Held *held_named(const Bundle *bundle, const char *name) {
    if (!bundle->held_count) return NULL;
    return bsearch(&(Held){.name = name}, bundle->held, bundle->held_count, sizeof(Held), by_name);
}

static size_t width_of(const Buffer *buffer) { return buffer->shape[buffer->rank - 1]; }

static Part read_part(const Json *listed, const Bundle *bundle, const char *file, size_t start) {
    const char *name = json_string(json_member(listed, "name"));
    const Held *held = held_named(bundle, name);
    require(held && held->buffer.item_bytes <= 2, "state", "%s has a stray tensor, %s", file, name);
    const Buffer *buffer = &held->buffer;
    size_t width = width_of(buffer), height = buffer->bytes / buffer->item_bytes / width;
    return (Part){buffer, json_integer(json_member(listed, "rows"), 1, height),
                  json_integer(json_member(listed, "columns"), 1, width) * buffer->item_bytes, start,
                  json_member(listed, "scaled")->number};
}

/* Rounding is slow, so each code is rounded once for as long as the type stays the same. */
static void scale(const Adapter *adapter, uint8_t *values, float strength) {
    int32_t *known = NEW(int32_t, CODES); /* one more than the new code */
    uint16_t code;
    Buffer one = {.dtype = BOOL};
    for (const Part *part = adapter->parts; part < adapter->parts + adapter->count; part++) {
        const Buffer *type = part->buffer;
        size_t size = type->item_bytes;
        if (!part->is_scaled) continue;
        if (one.dtype != type->dtype || one.scale != type->scale || one.offset != type->offset)
            memset(known, 0, sizeof *known << 8 * size);
        one = (Buffer){type->dtype, .scale = type->scale, .offset = type->offset,
                       .data = (uint8_t *)&code};
        uint8_t *at = values + part->start, *end = at + part->rows * part->row_bytes;
        for (; at < end; at += size) {
            int old = size == 2 ? at[0] | at[1] << 8 : at[0];
            if (!known[old]) {
                float real;
                code = old;
                buffer_load(&one, 0, 1, &real);
                buffer_store(&one, 0, isfinite(real) ? real * strength : 0);
                known[old] = code + 1;
            }
            at[0] = known[old] - 1;
            if (size == 2) at[1] = (known[old] - 1) >> 8;
        }
    }
}

static Adapter *read_adapter(Mapping file, const Bundle *bundle, const char *name, float strength,
                             uint64_t origin, Heap *heap) {
    uint32_t header_bytes;
    size_t summed = file.size - SUM_BYTES;
    memcpy(&header_bytes, file.data + sizeof MAGIC, sizeof header_bytes);
    require(header_bytes <= summed - OPENING && checksum(0, file.data, summed) == origin >> 32,
            "state", "%s is damaged: it does not match its checksum", name);
    const JsonSource source = {"state", name};
    Json header = json_parse((const char *)file.data + OPENING, header_bytes, &source);
    require(json_number(json_member(&header, "bundle")) == bundle->identity, "state",
            "%s is for another bundle: run `npuc adapt` with this one", name);
    double most = json_number(json_member(&header, "most_strength"));
    require(fabsf(strength) <= (float)most, "request", "%s takes a strength of at most %.2f, not %g",
            name, most, strength);

    const Json *listed = json_list(&header, "tensors");
    Part *parts = NEW(Part, listed->count);
    size_t bytes = 0, listing = listed->count * sizeof *parts;
    for (int at = 0; at < listed->count && bytes <= summed; at++) {
        parts[at] = read_part(&listed->items[at], bundle, name, bytes);
        bytes += parts[at].rows * parts[at].row_bytes;
    }
    require(OPENING + header_bytes + bytes == summed, "state", "%s is of the wrong size", name);

    /* A copy, since the file may be written over while it is in use. */
    Heap *outer = heap_use(heap);
    Adapter *adapter = allocate(sizeof *adapter + listing + bytes, 1);
    heap_use(outer);
    uint8_t *values = (uint8_t *)adapter->parts + listing;
    adapter->origin = origin, adapter->values = values, adapter->count = listed->count;
    memcpy(adapter->parts, parts, listing);
    memcpy(values, file.data + summed - bytes, bytes);
    if (strength != 1) scale(adapter, values, strength);
    return adapter;
}

static Mapping map_adapter(const Bundle *bundle, const char *name) {
    const char *carried = formatted("adapters/%s.adapter", name);
    Mapping file;
    if (json_find(json_object(&bundle->manifest, "files"), carried))
        file = bundle_map(bundle, carried);
    else
        require(map_file(name, &file), "state",
                "the bundle carries no adapter called %s, and no such file can be read", name);
    require(file.size >= OPENING + SUM_BYTES && memcmp(file.data, MAGIC, sizeof MAGIC) == 0,
            "state", "%s is not a file that this release of `npuc adapt` writes", name);
    return file;
}

void adapter_choose(Adapter **current, const Bundle *bundle, const char *name, double strength,
                    Heap *heap) {
    Adapter *chosen = NULL;
    if (name) {
        require(bundle->held_count, "request",
                "this bundle has no room for an adapter: compile it with --adapter-rank");
        Mapping file = map_adapter(bundle, name);
        union { float real; uint32_t bits; } given = {strength};
        uint32_t sum;
        memcpy(&sum, file.data + file.size - sizeof sum, sizeof sum);
        uint64_t origin = (uint64_t)sum << 32 | given.bits;
        bool is_same = *current && (*current)->origin == origin;
        chosen = is_same ? *current : read_adapter(file, bundle, name, given.real, origin, heap);
        unmap_file(file);
    }
    if (chosen != *current) release(*current);
    *current = chosen;
}

uint64_t adapter_origin(const Adapter *adapter) { return adapter ? adapter->origin : 0; }

void adapter_apply(const Adapter *adapter, Bundle *bundle) {
    if (bundle->held_for == adapter_origin(adapter)) return;
    bundle->held_for = adapter_origin(adapter);
    for (const Held *held = bundle->held; held < bundle->held + bundle->held_count; held++)
        if (held->buffer.data) /* which it lacks if no step reads it */
            buffer_fill(&held->buffer, 0, held->buffer.bytes / held->buffer.item_bytes, 0);
    for (int at = 0; adapter && at < adapter->count; at++) {
        const Part *part = &adapter->parts[at];
        uint8_t *to = part->buffer->data;
        size_t line = width_of(part->buffer) * part->buffer->item_bytes;
        for (size_t row = 0; to && row < part->rows; row++)
            memcpy(to + row * line, adapter->values + part->start + row * part->row_bytes,
                   part->row_bytes);
    }
}
