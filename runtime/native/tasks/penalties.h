/* Lowers the logits of tokens that the text already has. The repetition penalty is transformers',
 * and counts the prompt. The others are OpenAI's. */
#ifndef NPUC_PENALTIES_H
#define NPUC_PENALTIES_H

#include "core/logits.h"
#include "npuc.h"

typedef struct {
    /* Each token seen, by rising id. Its `weight` counts its times in the reply. */
    Candidate *seen;
    int count;
} Penalties;

void penalties_note(Penalties *penalties, const npuc_settings *settings, int token, bool in_reply);

/* The new logits for a row of the last step. */
Edits penalties_apply(Penalties *penalties, const npuc_settings *settings, const Logits *logits,
                      int row);

#endif
