/* The CPU code of some bundles may be linked in. Each one's model.c is compiled with its two names
 * suffixed by the checksum that its manifest has for that file, as in npuc_functions_123. This file
 * is then compiled with -I BUNDLE/cpu, and with the checksums listed in NPUC_MODELS, as in
 * MODEL(123)MODEL(456). */
#include "core/cpu.h"

#include "system/report.h"

#define OTHER_BUNDLE "this program was not built with this bundle's CPU code"

#ifndef NPUC_MODELS
void cpu_load(Bundle *bundle, int threads, const char *kernels) {
    (void)bundle, (void)threads, (void)kernels;
    fail("damaged", OTHER_BUNDLE);
}

#else
#include <string.h>

#include "kernels/npuc_kernels.h"

/* Decoding is bound by memory long before this. */
enum { MOST_DEFAULT_THREADS = 8, CACHE_LINE = 64 };

typedef struct {
    uint32_t checksum;
    const npuc_entry *functions;
    const uint64_t *weight_bytes;
} Code;

#define MODEL(sum)                                  \
    extern const npuc_entry npuc_functions_##sum[]; \
    extern const uint64_t npuc_weight_bytes_##sum;
NPUC_MODELS
#undef MODEL
#define MODEL(sum) {sum##u, npuc_functions_##sum, &npuc_weight_bytes_##sum},
static const Code LINKED[] = {NPUC_MODELS{0}};

typedef struct {
    npuc_context *context;
    const uint8_t *weights;
    uint8_t *arena;
} Cpu;

typedef struct {
    const Cpu *cpu;
    const npuc_entry *entry;
} Function;

static void run_function(const Instruction *call) {
    const Graph *graph = call->graph;
    void *ports[call->count + 1];
    for (int port = 0; port < call->count; port++) ports[port] = call->ports[port]->data;
    const Function *function = graph->state;
    const Cpu *cpu = function->cpu;
    npuc_status status = function->entry->call(cpu->context, cpu->weights, cpu->arena, ports);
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

static void stop_threads(void *memory) {
    Cpu *cpu = memory;
    if (cpu->context) npuc_context_destroy(cpu->context);
}

static const char *variant_named(const char *name) {
    const char *variant, *all = "";
    for (int index = 0; (variant = npuc_variant_name(index)); index++) {
        if (!name || strcmp(name, variant) == 0) return variant;
        all = formatted("%s%s%s", all, index ? ", " : "", variant);
    }
    fail("request", "unknown kernels for this CPU '%s': choose from %s", name, all);
}

void cpu_load(Bundle *bundle, int threads, const char *kernels) {
    const Code *code = LINKED;
    while (code->functions && code->checksum != bundle_checksum(bundle, "cpu/model.c")) code++;
    require_sound(code->functions, OTHER_BUNDLE);
    Mapping file = bundle_map(bundle, "cpu/weights.pack");
    require_sound(file.size == *code->weight_bytes, OTHER_BUNDLE);
    Cpu *cpu = allocate_with(sizeof *cpu, stop_threads);
    cpu->weights = file.data;

    const Json *functions = json_list(json_object(&bundle->manifest, "cpu"), "functions");
    size_t arena_bytes = 0;
    for (const npuc_entry *entry = code->functions; entry->name; entry++) {
        arena_bytes = MAX(arena_bytes, entry->arena_bytes);
        for (Graph *graph = bundle->graphs; graph < bundle->graphs + bundle->graph_count; graph++) {
            if (graph->on_npu || strcmp(graph->name, entry->name) != 0) continue;
            require_sound(entry->inputs == graph->inputs &&
                              entry->inputs + entry->outputs == graph->ports,
                          "the manifest and the C disagree about the function %s", graph->name);
            read_ports(graph, functions);
            graph->state = copy_of(&(Function){cpu, entry}, 1, sizeof(Function));
            graph->run = run_function;
        }
    }
    cpu->arena = allocate(arena_bytes + CACHE_LINE, 1);
    cpu->arena += -(uintptr_t)cpu->arena % CACHE_LINE;

    if (!threads) {
        int cores = count_fast_cores();
        threads = MIN(MAX(cores, 1), MOST_DEFAULT_THREADS);
    }
    cpu->context = npuc_context_create(threads, kernels = variant_named(kernels));
    require(cpu->context, "request", "cannot start %d threads", threads);
    report("fact cpu_kernels %s", kernels);
    report("fact threads %d", threads);
}
#endif
