/* Runs a bundle's CPU functions, by following its table of kernel calls. */
#ifndef NPUC_CPU_EXECUTOR_H
#define NPUC_CPU_EXECUTOR_H

#include "core/bundle.h"
#include "cpu/table.h"
#include "npuc.h"

typedef struct {
    CpuTable table;
    npuc_context *context;
} Cpu;

/* With 0 `threads`, each fast core gets one. `kernels` names an instruction set, or is NULL for
 * the fastest. */
Cpu *cpu_open(Mapping table, Mapping weights, int threads, const char *kernels);

/* Its ports' addresses must be in its `regions`, and no output may overlap another port. */
void cpu_call(const Cpu *cpu, const CpuFunction *function);

/* Makes the bundle's CPU functions callable. */
void cpu_load(Bundle *bundle, const npuc_options *options);

#endif
