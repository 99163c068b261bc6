/* Interprets step programs. It knows no mode and no tensor's name. */
#ifndef RUNNER_STEPPER_H
#define RUNNER_STEPPER_H

#include "cache.h"
#include "logits.h"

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
    Logits logits; /* of the last step's wanted rows */
} Stepper;

/* The bundle's buffers must be placed, and its graphs loaded. Whatever must outlast a reply is
 * allocated here, since steps allocate from the reply's heap. */
Stepper stepper_open(Bundle *bundle);

/* The cache is unchanged until `stepper_commit`. */
void stepper_step(Stepper *stepper, const Program *program, const Rows *rows);

/* Keeps these rows of the last step: a path from a root, in order. */
void stepper_commit(Stepper *stepper, const int *rows, int count);

/* Forgets all but the first so many tokens. Read `cached` afterwards: it may have to forget more.
 */
void stepper_rewind(Stepper *stepper, int tokens);

/* All that the steps keep of the tokens so far is handed over piece by piece, to be written or
 * filled. Both go in one order, and the pieces add up to `stepper_state_bytes`. */
void stepper_save(Stepper *stepper, Transfer *write, void *context);
void stepper_restore(Stepper *stepper, int tokens, Transfer *read, void *context);
size_t stepper_state_bytes(const Stepper *stepper, int tokens);

#endif
