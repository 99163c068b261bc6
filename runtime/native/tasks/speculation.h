/* Asks a drafter for guesses, and drops those that cost more than they are likely to save. */
#ifndef RUNNER_SPECULATION_H
#define RUNNER_SPECULATION_H

#include "core/stepper.h"
#include "tasks/draft.h"

typedef struct {
    Drafter *drafter; /* NULL for plain decoding */
    Stepper *stepper;
    Draft draft;
    int drafted; /* the rows that the drafter gave, of which `draft.count` are checked */
    /* Tokens that drafts have lately got right, and that they had claimed they would. */
    double delivered, promised;
    /* The tokens that steps have lately given, and their microseconds by the manifest's costs. */
    double tokens, time;
    int known; /* the text's length at the last step */
} Speculator;

/* The most rows that a verify step can take now, or 1. */
int room_to_verify(const Stepper *stepper);

/* Of the cheapest step for so many rows now, or INFINITY. */
double step_cost(const Stepper *stepper, int rows);

Speculator speculator_open(Drafter *drafter, Stepper *stepper);

/* The rows to check next, if at most so many more tokens are needed. */
const Draft *speculator_propose(Speculator *speculator, Text text, int most_tokens);

/* Records the step on those rows, after which the text went on with `first_token`. */
void speculator_observe(Speculator *speculator, Text text, int first_token);

#endif
