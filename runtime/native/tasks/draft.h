/* Drafters guess the next tokens, so that one step can check several. */
#ifndef RUNNER_DRAFT_H
#define RUNNER_DRAFT_H

#include "core/logits.h"

/* A tree of tokens, one a row. Row 0 is the text's last token, and parents come first. */
typedef struct {
    int count;
    int32_t *tokens, *parents;
    double *chances; /* that the text will go through each row */
} Draft;

static inline int draft_add(Draft *draft, int token, int parent, double chance) {
    draft->tokens[draft->count] = token;
    draft->parents[draft->count] = parent;
    draft->chances[draft->count] = chance;
    return draft->count++;
}

typedef struct {
    const int32_t *tokens;
    int count;
} Text;

typedef struct Drafter {
    /* Adds to a draft of one row, up to `rows` in all. */
    void (*draft)(struct Drafter *self, Text text, int rows, Draft *draft);
    /* Learns from a step, which gave a row of logits for each row of `checked`. */
    void (*observe)(struct Drafter *self, Text text, const Draft *checked, Logits *logits);
    bool gives_chances; /* if not, its drafts are checked whole */
} Drafter;

/* A `window` of 0 leaves only the guesses, with their chances. */
Drafter *lookahead_create(int ngram, int window, int gcap);
Drafter *retrieval_create(void);

#endif
