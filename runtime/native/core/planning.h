/* Choosing among a bundle's steps: the cheapest that fit. This follows runtime/planning.py. */
#ifndef RUNNER_PLANNING_H
#define RUNNER_PLANNING_H

#include "core/bundle.h"

typedef struct {
    const Program *program;
    int rows;
} Move;

/* The manifest's estimate of its time with so many rows in use, the host's included. */
double program_cost(const Program *program, int rows);

/* The step for `rows` tokens of generation, on the target that decodes. NULL if none fits. */
const Program *cheapest(const Bundle *bundle, int cached, int rows);

/* For each of `count` tokens after `cached`, the step to take from there. The caller frees it. */
Move *plan_prefill(const Bundle *bundle, int cached, int count);

#endif
