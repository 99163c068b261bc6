/* Gives every buffer of a bundle its memory, once and for good. */
#ifndef RUNNER_PLACEMENT_H
#define RUNNER_PLACEMENT_H

#include "core/bundle.h"

/* What its binaries and their buffers take of the NPU's memory. */
uint64_t bytes_on_npu(Bundle *bundle);

/* Its graphs must be described, so that each call can be checked against its graph's sizes. */
void place_buffers(Bundle *bundle);

#endif
