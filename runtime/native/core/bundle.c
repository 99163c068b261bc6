#include "core/bundle.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/adapter.h"
#include "system/checksum.h"
#include "system/receipts.h"
#include "system/report.h"

enum { LAST_VERSION = 3, LARGEST_MANIFEST = 64 << 20 };

static const JsonSource MANIFEST = {"damaged", "manifest.json"};
static const char *const TARGETS[] = {"cpu", "npu", NULL};
static const char *const LIFETIMES[] = {"sequence", "request", NULL};
enum { TOKENS, TOKEN_TYPES, POSITIONS, PLACE, ADDED, FEATURES }; /* and then kinds of features */
static const char *const INPUTS[] = {"tokens",   "token_types", "positions", "place", "added",
                                     "features", "audio",       "pixels",    NULL};
static const char *const OUTPUTS[] = {"logits", "embedding", "score", "added", NULL};
const char *const PLACE_NAMES[] = {"y", "x", "ahead", NULL};

static Mapping map_within(const char *folder, const char *name) {
    require_sound(!strstr(name, ".."), "the file '%s' lies outside the bundle", name);
    char *path = formatted("%s/%s", folder, name);
    Mapping file;
    require_sound(map_file(path, &file), "%s is missing, or cannot be read", name);
    release(path);
    return file;
}

static int64_t recorded(const Bundle *bundle, const char *name, const char *field, int64_t most) {
    const Json *file = json_object(json_object(&bundle->manifest, "files"), name);
    return json_integer(json_member(file, field), 0, most);
}

uint32_t bundle_checksum(const Bundle *bundle, const char *name) {
    return recorded(bundle, name, "crc32", UINT32_MAX);
}

Mapping bundle_map(const Bundle *bundle, const char *name) {
    size_t size = recorded(bundle, name, "size", (int64_t)1 << 48);
    Mapping file = map_within(bundle->folder, name);
    require_sound(file.size == size, "%s has %.0f bytes, not %.0f", name, (double)file.size,
                  (double)size);
    require_sound(has_checksum(file, bundle_checksum(bundle, name), bundle->receipts),
                  "%s does not match its checksum", name);
    return file;
}

static void read_graphs(Bundle *bundle) {
    const Json *entries = json_object(&bundle->manifest, "graphs");
    bundle->graphs = NEW(Graph, bundle->graph_count = entries->count);
    for (int index = 0; index < entries->count; index++) {
        const Json *entry = &entries->items[index];
        Graph *graph = &bundle->graphs[index];
        graph->name = entry->key;
        graph->entry = entry;
        graph->on_npu = json_choice(json_member(entry, "target"), TARGETS);
        graph->inputs = json_list(entry, "inputs")->count;
        graph->ports = graph->inputs + json_list(entry, "outputs")->count;
        graph->port_bytes = NEW(size_t, graph->ports);
    }
}

static Cache read_cache(const Json *entry, bool for_request) {
    Cache cache = {json_string(json_member(entry, "name")), .for_request = for_request};
    cache.forgets = !for_request && json_find(entry, "context");
    const Json *holds = json_find(entry, "holds");
    cache.holds_hidden = holds && strcmp(json_string(holds), "hidden") == 0;
    cache.token_axis = json_integer(json_member(entry, "token_axis"), !cache.forgets, 2);
    cache.buffer = buffer_read(json_object(entry, "type"), 0), cache.buffer.is_cache = true;
    require_sound(cache.buffer.rank == 3 && cache.buffer.bytes,
                  "the cache %s does not have three axes", cache.name);
    if (cache.token_axis) cache.laid_for = cache.capacity = cache.buffer.shape[cache.token_axis];
    require_sound(cache.token_axis || buffer_holds_reals(&cache.buffer),
                  "the state %s holds no real numbers", cache.name);
    return cache;
}

static void read_caches(Bundle *bundle) {
    const Json *entries = json_list(&bundle->manifest, "caches");
    bundle->caches = NEW(Cache, bundle->all_cache_count = entries->count);
    for (int index = 0, last = entries->count; index < entries->count; index++) {
        const Json *lifetime = json_find(&entries->items[index], "lifetime");
        bool for_request = lifetime && json_choice(lifetime, LIFETIMES);
        Cache cache = read_cache(&entries->items[index], for_request);
        bundle->caches[for_request ? --last : bundle->cache_count++] = cache;
        bundle->has_state |= !cache.token_axis;
    }
}

int port_number(const Json *port, const char *setting, int usual) {
    const Json *number = json_find(port, setting);
    return number ? json_integer(number, 0, INT32_MAX) : usual;
}

static Entry read_entry(const Json *declared) {
    Entry entry = {.name = json_string(json_member(declared, "name"))};
    const Json *inputs = json_list(declared, "inputs"), *outputs = json_list(declared, "outputs");
    for (const Json *port = inputs->items; port < inputs->items + inputs->count; port++) {
        int kind = json_choice(json_member(port, "kind"), INPUTS);
        if (kind == TOKENS)
            entry.tokens_port = port, entry.vocabulary = port_number(port, "size", INT32_MAX);
        if (kind == TOKEN_TYPES) entry.token_types = port_number(port, "size", 2);
        if (kind == PLACE)
            entry.has_place[json_find(port, "of") ? json_choice(json_find(port, "of"), PLACE_NAMES)
                                                  : PLACE_Y] = true;
        if (kind == ADDED) entry.parts++, entry.part_width = port_number(port, "width", 1);
        if (kind >= FEATURES)
            entry.features_port = port, entry.width = port_number(port, "width", 1);
    }
    if (outputs->count) {
        entry.output_port = outputs->items;
        entry.gives = GIVES_LOGITS + json_choice(json_member(outputs->items, "kind"), OUTPUTS);
    }
    bool fits = !entry.tokens_port != !entry.features_port;
    if (fits && entry.gives == GIVES_ROWS && entry.features_port) {
        int merge = MIN(port_number(entry.features_port, "merge", 1), 1 << 10);
        entry.parts = outputs->count, entry.part_width = port_number(outputs->items, "width", 1);
        entry.rows_a_token = merge * merge;
    }
    require_sound(fits && (entry.gives == GIVES_ROWS ? entry.rows_a_token : outputs->count <= 1),
                  "the entry %s has the wrong ports", entry.name);
    return entry;
}

/* Formats 1 and 2 name no entries. All their steps belong to `generate`. */
static void read_entries(Bundle *bundle, int version) {
    const Json *declared = version < 3 ? NULL : json_list(&bundle->manifest, "entries");
    bundle->entries = NEW(Entry, bundle->entry_count = declared ? declared->count : 1);
    if (!declared) bundle->entries[0] = (Entry){"generate", .gives = GIVES_LOGITS};
    for (int index = 0; declared && index < declared->count; index++)
        bundle->entries[index] = read_entry(&declared->items[index]);
}

static Entry *entry_of(const Bundle *bundle, const Json *step) {
    const Json *named = json_find(step, "entry");
    const char *name = named ? json_string(named) : "generate";
    for (int index = 0; index < bundle->entry_count; index++)
        if (strcmp(bundle->entries[index].name, name) == 0) return &bundle->entries[index];
    fail("damaged", "a step belongs to the entry %s, which the bundle does not have", name);
}

const Entry *bundle_entry(const Bundle *bundle, Gives gives) {
    for (int index = 0; index < bundle->entry_count; index++)
        if (bundle->entries[index].gives == gives) return &bundle->entries[index];
    return NULL;
}

static void read_programs(Bundle *bundle) {
    const Json *steps = json_list(&bundle->manifest, "steps");
    require(steps->count, "request", "this bundle holds graphs, but no model to run");
    bundle->all_programs = NEW(Program, bundle->all_program_count = steps->count);
    for (int index = 0; index < steps->count; index++) {
        Program *program = &bundle->all_programs[index];
        Entry *entry = entry_of(bundle, &steps->items[index]);
        program->on_npu = json_choice(json_member(&steps->items[index], "target"), TARGETS);
        program_read(program, &steps->items[index], entry, bundle);
        int size = program->output ? program->output->shape[1] : 0;
        if (!entry->programs) entry->programs = program, entry->output_size = size;
        require_sound(program == entry->programs + entry->program_count++ &&
                          size == entry->output_size,
                      "the step %s does not go with the others of %s", program->name, entry->name);
    }
    for (int index = 0; index < bundle->entry_count; index++)
        require_sound(bundle->entries[index].programs, "the entry %s has no steps",
                      bundle->entries[index].name);
}

static void choose_generator(Bundle *bundle) {
    const Entry *entry = bundle_entry(bundle, GIVES_LOGITS);
    if (!entry) return;
    bundle->programs = entry->programs, bundle->program_count = entry->program_count;
    bundle->vocabulary = entry->output_size;
    const Entry *tower = bundle_entry(bundle, GIVES_ROWS);
    require_sound(!tower ||
                      (tower->parts == entry->parts && tower->part_width == entry->part_width),
                  "%s does not take the rows that are made of an image", entry->name);
    for EACH_PROGRAM(program, bundle) bundle->context = MAX(bundle->context, program->context);
    for EACH_CACHE(cache, bundle)
        require_sound(cache->forgets || cache->capacity >= bundle->context,
                      "the cache %s is shorter than the context", cache->name);
}

/* The sum is of the visible ASCII before its own key. Bundles of the first release have none. */
static void check_manifest(const Json *manifest, Mapping text) {
    static const char key[] = "\"checksum\"";
    const Json *expected = json_find(manifest, "checksum");
    if (!expected) return;
    uint8_t *visible = NEW(uint8_t, text.size);
    size_t length = 0, summed = 0, key_length = strlen(key);
    for (size_t at = 0; at < text.size; at++) {
        if (text.data[at] < '!' || text.data[at] > '~') continue;
        visible[length++] = text.data[at];
        if (length >= key_length && memcmp(visible + length - key_length, key, key_length) == 0)
            summed = length - key_length;
    }
    uint32_t found = checksum(0, visible, summed);
    release(visible);
    require_sound(found == json_integer(expected, 0, UINT32_MAX), "%s does not match its checksum",
                  MANIFEST.name);
}

Bundle *bundle_open(const char *folder, const char *receipts) {
    Mapping text = map_within(folder, MANIFEST.name);
    require_sound(text.size <= LARGEST_MANIFEST, "%s is larger than 64 MB", MANIFEST.name);
    Bundle *bundle = NEW(Bundle, 1);
    bundle->folder = folder;
    bundle->receipts = receipts;
    bundle->manifest = json_parse((const char *)text.data, text.size, &MANIFEST);
    double version = json_number(json_member(&bundle->manifest, "format_version"));
    require(version == 1 || version == 2 || version == LAST_VERSION, "version",
            "the bundle has format version %g, and this library reads up to %d", version,
            LAST_VERSION);
    check_manifest(&bundle->manifest, text);
    const Json *kept = json_find(&bundle->manifest, "identity"); /* by a copy for a device */
    bundle->identity = kept ? json_integer(kept, 0, UINT32_MAX) : checksum(0, text.data, text.size);
    unmap_file(text);
    read_graphs(bundle);
    read_caches(bundle);
    held_read(bundle);
    read_entries(bundle, version);
    read_programs(bundle);
    choose_generator(bundle);
    return bundle;
}
