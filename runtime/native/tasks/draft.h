/* Drafters guess the next tokens, so that one step can check several. */
#ifndef RUNNER_DRAFT_H
#define RUNNER_DRAFT_H

#include "core/logits.h"

/* A tree of tokens, one a row. Row 0 is the text's last token, and parents come first. */
typedef struct {
    int count;
    int32_t *tokens, *parents;
    double *chances; /* that the text will go through each row */
    bool is_line;    /* only each row's first child can be checked */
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

/* What a drafter's own time has to beat. */
typedef struct {
    double rate;      /* the tokens that a microsecond of the reply has been giving */
    double row_price; /* in tokens, of checking one more guess */
    int most_tokens;  /* that the reply still needs */
} Outlook;

typedef struct Drafter {
    /* Adds to a draft of one row, up to `rows` in all. */
    void (*draft)(struct Drafter *self, Text text, int rows, Draft *draft);
    /* Learns from a step, which gave a row of logits for each row of `checked`. */
    void (*observe)(struct Drafter *self, Text text, const Draft *checked, Logits *logits);
    bool gives_chances; /* if not, its drafts are checked whole */
    /* May be NULL. Works out more of what follows the rows of its own draft, if that should pay,
     * and returns the microseconds that it took. Unless that is 0, it is asked to draft again. */
    double (*improve)(struct Drafter *self, Text text, const Draft *draft, Outlook outlook);
} Drafter;

/* A `window` of 0 leaves only the guesses, with their chances. */
Drafter *lookahead_create(int ngram, int window, int gcap);
Drafter *retrieval_create(void);

/* Tokens that may come next, the likeliest first. Each `weight` is a chance. */
enum { MOST_PREDICTED = 12 };
typedef struct {
    int count;
    Candidate next[MOST_PREDICTED];
} Prediction;

/* The best few of the row that `logits` is turned to, with their shares among themselves. */
Prediction predict(const Logits *logits, double temperature, int most);

/* Drafts as retrieval does, but after the rows for which `ask` has a prediction it follows that. */
typedef const Prediction *Ask(const Drafter *asked, const Draft *draft, int row);
void retrieval_grow(Drafter *retrieval, Text text, int rows, Draft *draft, Ask *ask,
                    const Drafter *asked);

#endif
