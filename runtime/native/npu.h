/* Runs a bundle's NPU graphs through Qualcomm's QNN libraries. */
#ifndef RUNNER_NPU_H
#define RUNNER_NPU_H

#include "bundle.h"

/* Opens the NPU. `emulated_soc` is QNN's number for the chip to emulate, or 0 for a real one. */
void npu_open(int emulated_soc);

/* Checks the bundle's context binaries, and reads the sizes of their graphs' ports. */
void npu_describe(Bundle *bundle);

/* Loads the binaries, and binds each call to its buffers, which must be placed. */
void npu_load(Bundle *bundle);

/* Asks for the highest clocks, or lets them fall again. Does nothing if no NPU is open. */
void npu_hurry(bool is_busy);

void npu_close(void);

#endif
