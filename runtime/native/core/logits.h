/* A step's logits, read where the graph left them. A row is never converted or sorted whole: one
 * pass over its codes finds each block's peak, and only the blocks that can matter are read. */
#ifndef RUNNER_LOGITS_H
#define RUNNER_LOGITS_H

#include "core/buffer.h"

enum { BLOCK = 64 };

typedef struct {
    int token;
    float logit;
    double weight;
} Candidate;

/* What a caller alters in a row before a token is chosen. The buffer itself is never written. */
typedef struct {
    const Candidate *changes; /* new logits for a few tokens, by rising token, each token once */
    int change_count;
    const uint32_t *allowed; /* bit `token % 32` of word `token / 32`; NULL allows all */
} Edits;

typedef struct {
    int vocabulary, blocks;
    const Buffer *buffer; /* the last step's, whose first wanted row is `first_row` */
    int first_row;
    /* Of the row that it is turned to. */
    size_t start;
    Edits edits;
    int *changes_before; /* for each block, and for the end */
    float *peaks, highest;
} Logits;

Logits logits_open(int vocabulary);

/* Turns to one of the wanted rows, which the functions below then read. `edits` may be NULL. */
void logits_turn_to(Logits *logits, int row, const Edits *edits);

/* A token's logit in any wanted row, as the model gave it. */
float logits_unedited(const Logits *logits, int row, int token);

/* Whether a block is just its BLOCK codes: it is whole, and no edit reaches it. */
bool logits_are_plain(const Logits *logits, int block);

/* The codes of a plain block, if they are uint16 as NPU graphs give them, or else NULL. */
const uint16_t *logits_codes(const Logits *logits, int block);

/* Tokens that are not allowed, and places past the vocabulary, get -INFINITY. */
void logits_read(const Logits *logits, int block, float reals[BLOCK]);

int logits_best(const Logits *logits);

/* A token's logit less this is its log probability. */
double logits_log_total(const Logits *logits);

/* Keeps the few, `most`, likeliest tokens that reach `least`, best first. Returns their count. */
int logits_likeliest(const Logits *logits, float least, int most, Candidate *kept);

#endif
