/* Choosing among a bundle's steps: the cheapest that fit. */
#ifndef RUNNER_PLANNING_H
#define RUNNER_PLANNING_H

#include "core/bundle.h"

typedef struct {
    const Program *program;
    int rows;
} Move;

/* Whole texts that share one step. */
typedef struct {
    const Program *program;
    int texts;
} Batch;

bool program_fits(const Program *program, int cached, int rows);

/* The manifest's estimate of its time with so many rows in use, the host's included. */
double program_cost(const Program *program, int rows);

/* The step for `rows` tokens of generation, on the target that decodes. NULL if none fits. */
const Program *cheapest(const Bundle *bundle, int cached, int rows);

/* For each of `count` tokens after `cached`, the step to take from there. The caller frees it. */
Move *plan_prefill(const Bundle *bundle, int cached, int count);
/* The same, where no step may end on a token whose `ahead` is not 0. That may be NULL. */
Move *plan_around(const Bundle *bundle, int cached, int count, const int32_t *ahead);

/* For each of `count` texts of these lengths, the batch to start with it. Each must fit a step. */
Batch *plan_texts(const Program *programs, int program_count, const int *lengths, int count);

#endif
