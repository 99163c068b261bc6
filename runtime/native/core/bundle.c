#include "core/bundle.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system/checksum.h"
#include "system/receipts.h"
#include "system/report.h"

enum { LAST_VERSION = 2, LARGEST_MANIFEST = 64 << 20 };

static const JsonSource MANIFEST = {"damaged", "manifest.json"};
static const char *const TARGETS[] = {"cpu", "npu", NULL};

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

static void read_caches(Bundle *bundle) {
    const Json *entries = json_list(&bundle->manifest, "caches");
    bundle->caches = NEW(Cache, bundle->cache_count = entries->count);
    for (int index = 0; index < entries->count; index++) {
        const Json *entry = &entries->items[index];
        Cache *cache = &bundle->caches[index];
        cache->name = json_string(json_member(entry, "name"));
        cache->forgets = json_find(entry, "context") != NULL;
        cache->token_axis = json_integer(json_member(entry, "token_axis"), !cache->forgets, 2);
        cache->buffer = buffer_read(json_object(entry, "type"), 0);
        require_sound(cache->buffer.rank == 3 && cache->buffer.bytes,
                      "the cache %s does not have three axes", cache->name);
        if (cache->token_axis) {
            cache->laid_for = cache->capacity = cache->buffer.shape[cache->token_axis];
        } else {
            require_sound(buffer_holds_reals(&cache->buffer), "the state %s holds no real numbers",
                          cache->name);
            bundle->has_state = true;
        }
    }
}

static void read_programs(Bundle *bundle) {
    const Json *steps = json_list(&bundle->manifest, "steps");
    require(steps->count, "request", "this bundle holds graphs, but no language model to run");
    bundle->programs = NEW(Program, bundle->program_count = steps->count);
    for (int index = 0; index < steps->count; index++) {
        Program *program = &bundle->programs[index];
        program->on_npu = json_choice(json_member(&steps->items[index], "target"), TARGETS);
        program_read(program, &steps->items[index], bundle);
        bundle->context = MAX(bundle->context, program->context);
        if (index == 0) bundle->vocabulary = program->logits->shape[1];
        require_sound(program->logits->shape[1] == bundle->vocabulary,
                      "the step %s has another vocabulary than the first", program->name);
    }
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
    require(version == 1 || version == LAST_VERSION, "version",
            "the bundle has format version %g, and this library reads up to %d", version,
            LAST_VERSION);
    check_manifest(&bundle->manifest, text);
    bundle->identity = checksum(0, text.data, text.size);
    unmap_file(text);
    read_graphs(bundle);
    read_caches(bundle);
    read_programs(bundle);
    return bundle;
}
