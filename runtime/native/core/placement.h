/* Gives every buffer of a bundle its memory, once and for good. */
#ifndef RUNNER_PLACEMENT_H
#define RUNNER_PLACEMENT_H

#include "core/bundle.h"

/* Its graphs must be described, so that each call can be checked against its graph's sizes. */
void place_buffers(Bundle *bundle);

#endif
