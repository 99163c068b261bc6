/* Adds a caller's biases to logits, and lowers those of tokens that the text already has. The
 * repetition penalty is transformers', and counts the prompt. The others are OpenAI's. */
#ifndef NPUC_PENALTIES_H
#define NPUC_PENALTIES_H

#include "core/logits.h"
#include "npuc.h"

typedef struct {
    /* Each token seen or biased, by rising id. Its `weight` counts its times in the reply, and is
     * negative until it is seen. */
    Candidate *seen;
    int count;
    const npuc_token_value *biases;
} Penalties;

Penalties penalties_open(const npuc_settings *settings, int vocabulary);

void penalties_note(Penalties *penalties, const npuc_settings *settings, int token, bool in_reply);

/* The new logits for a row of the last step. */
Edits penalties_apply(Penalties *penalties, const npuc_settings *settings, const Logits *logits,
                      int row);

#endif
