/* Runs a bundle's CPU functions, which are linked into the library. */
#ifndef RUNNER_CPU_H
#define RUNNER_CPU_H

#include "core/bundle.h"

/* Makes the bundle's CPU functions callable. With 0 `threads`, each fast core gets one.
 * `kernels` names an instruction set, or is NULL for the fastest. */
void cpu_load(Bundle *bundle, int threads, const char *kernels);

#endif
