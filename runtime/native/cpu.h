/* Runs a bundle's CPU functions, which are linked into the runner. */
#ifndef RUNNER_CPU_H
#define RUNNER_CPU_H

#include "bundle.h"

/* Makes the bundle's CPU functions callable. With 0 `threads`, each fast core gets one. */
void cpu_load(Bundle *bundle, int threads);

#endif
