/* Calls one CPU function at a time, outside any step, for executor.py. Each function returns NULL,
 * or why it failed. */
#include <stdlib.h>

#include "cpu/executor.h"
#include "system/report.h"

typedef struct {
    Heap heap;
    Cpu *cpu;
} Direct;

#define RETURN_FAILURE_OF(direct, statement)          \
    Attempt attempt;                                  \
    attempt_begin(&attempt, &(direct)->heap, NULL);   \
    if (!setjmp(attempt.escape)) statement;           \
    return attempt_end(&attempt) ? failure_message() : NULL

static Mapping mapped(const char *path) {
    Mapping file;
    require_sound(map_file(path, &file), "%s is missing, or cannot be read", path);
    return file;
}

NPUC_PUBLIC const char *npuc_direct_variant(int index) { return npuc_variant_name(index); }

NPUC_PUBLIC Direct *npuc_direct_create(void) { return calloc(1, sizeof(Direct)); }

NPUC_PUBLIC const char *npuc_direct_open(Direct *direct, const char *table, const char *weights,
                                         int threads, const char *kernels) {
    RETURN_FAILURE_OF(direct,
                      direct->cpu = cpu_open(mapped(table), mapped(weights), threads, kernels));
}

NPUC_PUBLIC const char *npuc_direct_call(Direct *direct, int index, uint8_t *const *ports) {
    const CpuFunction *function = &direct->cpu->table.functions[index];
    for (int port = 0; port < function->ports; port++)
        function->regions[REGION_PORTS + port] = ports[port];
    RETURN_FAILURE_OF(direct, cpu_call(direct->cpu, function));
}

NPUC_PUBLIC void npuc_direct_destroy(Direct *direct) {
    heap_clear(&direct->heap);
    free(direct);
}
