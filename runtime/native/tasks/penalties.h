/* Lowers the logits of tokens that the text already has, as runtime/sampling.py does. */
#ifndef NPUC_PENALTIES_H
#define NPUC_PENALTIES_H

#include "core/logits.h"

typedef struct {
    double repetition, presence, frequency;
    /* Each token seen, by rising id. Its `weight` counts its times in the reply. */
    Candidate *seen;
    int count;
} Penalties;

void penalties_note(Penalties *penalties, int token, bool in_reply);

/* The new logits for a row of the last step. */
Edits penalties_apply(Penalties *penalties, const Logits *logits, int row);

#endif
