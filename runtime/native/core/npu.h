/* Runs a bundle's NPU graphs through Qualcomm's QNN libraries. */
#ifndef RUNNER_NPU_H
#define RUNNER_NPU_H

#include "core/bundle.h"
#include "core/device.h"
#include "system/shared_memory.h"

typedef struct Npu Npu;

/* For one bundle, until the current heap is cleared. */
Npu *npu_open(const Device *device);

/* NULL if the system has none. */
SharedMemory *npu_shared_memory(const Npu *npu);

/* Checks the bundle's context binaries, and reads the sizes of their graphs' ports. */
void npu_describe(Bundle *bundle);

/* Loads the binaries, and binds each call to its buffers, which must be placed. */
void npu_load(Bundle *bundle);

#endif
