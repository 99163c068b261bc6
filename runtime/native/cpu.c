/* To link a bundle's code, build with -I BUNDLE/cpu and with NPUC_MODEL_CRC defined as the
 * checksum that its manifest has for cpu/model.c. */
#include "cpu.h"

#include "report.h"

#define OTHER_BUNDLE "this runner was not built with this bundle's CPU code"

#ifndef NPUC_MODEL_CRC
void cpu_load(Bundle *bundle, int threads) {
    (void)bundle, (void)threads;
    fail("damaged", OTHER_BUNDLE);
}

#else
#include <string.h>

#include "kernels/npuc_kernels.h"

/* Decoding is bound by memory long before this. */
enum { MOST_DEFAULT_THREADS = 8, CACHE_LINE = 64 };

static npuc_context *context;
static const uint8_t *weights;
static uint8_t *arena;

static void run_function(const Instruction *call) {
    const Graph *graph = call->graph;
    void *ports[call->count + 1];
    for (int port = 0; port < call->count; port++) ports[port] = call->ports[port]->data;
    npuc_status status = ((const npuc_entry *)graph->state)->call(context, weights, arena, ports);
    require(status != NPUC_OUT_OF_MEMORY, "memory", "%s cannot allocate its workspace",
            graph->name);
    require_sound(status == NPUC_OK, "%s was given a token, position or row out of range",
                  graph->name);
}

static void read_ports(Graph *graph, const Json *functions) {
    for (int index = 0; index < functions->count; index++) {
        const Json *function = &functions->items[index];
        if (strcmp(json_string(json_member(function, "name")), graph->name) != 0) continue;
        const Json *inputs = json_list(function, "inputs");
        const Json *outputs = json_list(function, "outputs");
        if (inputs->count != graph->inputs || inputs->count + outputs->count != graph->ports) break;
        for (int port = 0; port < graph->ports; port++) {
            const Json *type = port < inputs->count ? &inputs->items[port]
                                                    : &outputs->items[port - inputs->count];
            graph->port_bytes[port] = buffer_read(type, 0).bytes;
        }
        return;
    }
    fail("damaged", "the manifest disagrees with itself about the function %s", graph->name);
}

void cpu_load(Bundle *bundle, int threads) {
    require_sound(bundle_checksum(bundle, "cpu/model.c") == NPUC_MODEL_CRC, OTHER_BUNDLE);
    Mapping file = bundle_map(bundle, "cpu/weights.pack");
    require_sound(file.size == npuc_weight_bytes, OTHER_BUNDLE);
    weights = file.data;

    const Json *functions = json_list(json_object(&bundle->manifest, "cpu"), "functions");
    size_t arena_bytes = 0;
    for (const npuc_entry *entry = npuc_functions; entry->name; entry++) {
        arena_bytes = MAX(arena_bytes, entry->arena_bytes);
        for (Graph *graph = bundle->graphs; graph < bundle->graphs + bundle->graph_count; graph++) {
            if (graph->on_npu || strcmp(graph->name, entry->name) != 0) continue;
            require_sound(entry->inputs == graph->inputs &&
                              entry->inputs + entry->outputs == graph->ports,
                          "the manifest and the C disagree about the function %s", graph->name);
            read_ports(graph, functions);
            graph->state = (void *)entry;
            graph->run = run_function;
        }
    }
    arena = allocate(arena_bytes + CACHE_LINE, 1);
    arena += -(uintptr_t)arena % CACHE_LINE;

    if (!threads) {
        int cores = count_fast_cores();
        threads = MIN(MAX(cores, 1), MOST_DEFAULT_THREADS);
    }
    context = npuc_context_create(threads, NULL);
    require(context, "request", "cannot start %d threads", threads);
    report("fact cpu_kernels %s", npuc_variant_name(0));
    report("fact threads %d", threads);
}
#endif
