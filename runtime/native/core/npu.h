/* Runs a bundle's NPU graphs through Qualcomm's QNN libraries. */
#ifndef RUNNER_NPU_H
#define RUNNER_NPU_H

#include "core/bundle.h"
#include "system/shared_memory.h"

typedef struct Npu Npu;

/* What QNN says of itself and of the chip. What it does not say is 0, or empty. */
typedef struct {
    const char *qnn;
    int soc_model, htp_version, vtcm_mb;
} Chip;

/* Opens the NPU, until its heap is cleared. `emulated_soc` is QNN's number for the chip to emulate,
 * or 0 for a real one. */
Npu *npu_open(int emulated_soc);
Chip npu_chip(const Npu *npu);

/* NULL if the system has none. */
SharedMemory *npu_shared_memory(const Npu *npu);

/* Checks the bundle's context binaries, and reads the sizes of their graphs' ports. */
void npu_describe(Bundle *bundle);

/* Loads the binaries, and binds each call to its buffers, which must be placed. */
void npu_load(Bundle *bundle);

/* Asks for the highest clocks, or lets them fall again. `npu` may be NULL. */
void npu_hurry(Npu *npu, bool is_busy);

#endif
