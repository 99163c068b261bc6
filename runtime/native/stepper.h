/* Interprets step programs. It knows no mode and no tensor's name. */
#ifndef RUNNER_STEPPER_H
#define RUNNER_STEPPER_H

#include "bundle.h"

/* The tokens of one step, as a tree. A parent is an earlier row, or -1. The rows from
 * `first_wanted` on get logits. */
typedef struct {
    int count, first_wanted;
    const int32_t *tokens, *positions, *parents;
} Rows;

typedef struct {
    Bundle *bundle;
    int cached;
    bool reports_calls;
    const Program *last;
    float *logits; /* a row for each wanted row of the last step */
} Stepper;

/* Gives every buffer its memory. The bundle's graphs must be loaded. */
Stepper stepper_open(Bundle *bundle);

/* The cache is unchanged until `stepper_commit`. */
void stepper_step(Stepper *stepper, const Program *program, const Rows *rows);

/* Keeps these rows of the last step: a path from a root, in order. */
void stepper_commit(Stepper *stepper, const int *rows, int count);

#endif
