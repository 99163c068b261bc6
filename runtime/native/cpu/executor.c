#include "cpu/executor.h"

#include <string.h>

#include "system/report.h"

/* Decoding is bound by memory long before this. */
enum { MOST_DEFAULT_THREADS = 8, CACHE_LINE = 64 };

static const char *const FAILURES[] = {
    [NPUC_OUT_OF_MEMORY] = "there is not enough memory",
    [NPUC_BAD_INDEX] = "a token, a position or a wanted row is out of range",
    [NPUC_BAD_EXTENT] = "it was given more rows or cached tokens than it has room for",
    [NPUC_BAD_TREE] = "a row's parent does not come before it",
};

static void *address_of(const Tensor *tensor, const CpuFunction *function) {
    return function->regions[tensor->region] + tensor->start;
}

static npuc_status run_call(npuc_context *context, const Call *call, const CpuFunction *function) {
    int rows = call->live ? *(int32_t *)address_of(call->live, function) : SIZE(call, 'r');
    if (rows < 0 || rows > SIZE(call, 'r')) return NPUC_BAD_EXTENT;
    void *at[MOST_OPERANDS] = {0};
    for (int index = 0; index < call->count; index++)
        at[index] = address_of(call->tensors[index], function);
    call->kernel->run(context, call, at, rows);
    return npuc_take_status(context);
}

/* The weights stream through the caches and push the table out, which would cost 1% of decoding.
 * Unless this is inlined, GCC finds that it has no effect, and drops it. */
static inline __attribute__((always_inline)) void fetch_following(const Call *call) {
    for (size_t at = 0; at < sizeof *call; at += CACHE_LINE)
        __builtin_prefetch((const char *)&call[2] + at);
    for (int index = 0; index < call[1].count; index++) {
        __builtin_prefetch(call[1].tensors[index]);
        __builtin_prefetch(&call[1].tensors[index]->start);
    }
}

void cpu_call(const Cpu *cpu, const CpuFunction *function) {
    for (int index = 0; index < function->call_count; index++) {
        if (index + 2 < function->call_count) fetch_following(&function->calls[index]);
        npuc_status status = run_call(cpu->context, &function->calls[index], function);
        require(status == NPUC_OK, status == NPUC_OUT_OF_MEMORY ? "memory" : "damaged",
                "the CPU function %s cannot run: %s", function->name, FAILURES[status]);
    }
}

static void stop_threads(void *cpu) { npuc_context_destroy(((Cpu *)cpu)->context); }

static const char *variant_named(const char *name) {
    const char *variant, *all = "";
    for (int index = 0; (variant = npuc_variant_name(index)); index++) {
        if (!name || strcmp(name, variant) == 0) return variant;
        all = formatted("%s%s%s", all, index ? ", " : "", variant);
    }
    fail("request", "unknown kernels for this CPU '%s': choose from %s", name, all);
}

static void read_table(Cpu *cpu, Mapping table, Mapping weights) {
    cpu->table = table_read(table, weights.size);
    unmap_file(table);
    uint8_t *arena = allocate(cpu->table.arena_bytes + CACHE_LINE, 1);
    for (int index = 0; index < cpu->table.function_count; index++) {
        uint8_t **regions = cpu->table.functions[index].regions;
        regions[REGION_WEIGHTS] = weights.data;
        regions[REGION_ARENA] = arena + -(uintptr_t)arena % CACHE_LINE;
    }
}

Cpu *cpu_open(Mapping table, Mapping weights, int threads, const char *kernels) {
    Cpu *cpu = allocate_with(sizeof *cpu, stop_threads);
    read_table(cpu, table, weights);
    if (!threads) {
        int cores = count_fast_cores();
        threads = MIN(MAX(cores, 1), MOST_DEFAULT_THREADS);
    }
    cpu->context = npuc_context_create(threads, kernels = variant_named(kernels));
    require(cpu->context, "request", "cannot start %d threads", threads);
    report("fact cpu_kernels %s", kernels);
    report("fact threads %d", threads);
    return cpu;
}

typedef struct {
    const Cpu *cpu;
    const CpuFunction *function;
} Callee;

static void run_graph(const Instruction *call) {
    const Callee *callee = call->graph->state;
    for (int port = 0; port < call->count; port++)
        callee->function->regions[REGION_PORTS + port] = call->ports[port]->data;
    cpu_call(callee->cpu, callee->function);
}

static Mapping map_table(const Bundle *bundle, const char *path) {
    Mapping table;
    if (path) {
        require(map_file(path, &table), "request", "cannot read the table %s", path);
        return table;
    }
    const Json *files = json_object(&bundle->manifest, "files");
    require(json_find(files, CPU_TABLE) || !json_find(files, "cpu/model.c"), "version",
            "this bundle holds its CPU work as C, which is no longer run: give the folder that "
            "`npuc compile` wrote to `npuc deploy` again, which upgrades it");
    return bundle_map(bundle, CPU_TABLE);
}

void cpu_load(Bundle *bundle, const npuc_options *options) {
    Mapping table = map_table(bundle, options->cpu_table);
    Mapping weights = bundle_map(bundle, "cpu/weights.pack");
    Cpu *cpu = bundle->threads ? NEW(Cpu, 1)
                               : cpu_open(table, weights, options->threads, options->kernels);
    if (bundle->threads) read_table(cpu, table, weights), cpu->context = bundle->threads;
    bundle->threads = cpu->context;
    for (int index = 0; index < cpu->table.function_count; index++) {
        const CpuFunction *function = &cpu->table.functions[index];
        for (Graph *graph = bundle->graphs; graph < bundle->graphs + bundle->graph_count; graph++) {
            if (graph->on_npu || strcmp(graph->name, function->name) != 0) continue;
            require_sound(function->inputs == graph->inputs && function->ports == graph->ports,
                          "the manifest and %s disagree about %s", CPU_TABLE, graph->name);
            graph->port_bytes = function->region_bytes + REGION_PORTS;
            graph->state = copy_of(&(Callee){cpu, function}, 1, sizeof(Callee));
            graph->run = run_graph;
        }
    }
}
