/* A BPE vocabulary: a word's tokens, and a token's bytes. */
#ifndef NPUC_TEXT_VOCABULARY_H
#define NPUC_TEXT_VOCABULARY_H

#include "text/chars.h"
#include "text/tables.h"

typedef struct {
    int32_t *items;
    int count;
} Tokens;

typedef struct {
    Table ends, spellings; /* each token's bytes, one after another */
    Table bytes;           /* the token for each byte, or -1 */
    Table characters;      /* rows of a character and its token */
    Table merges;          /* rows of a left token, a right token, a rank and the result */
    Table whole_words;     /* tokens that skip the merges, in the order of their bytes */
    int unknown;           /* or -1, to leave out what has no token */
    bool of_bytes, fuses_unknown;
} Vocabulary;

Vocabulary vocabulary_open(const Tables *tables, const Json *model);
void vocabulary_encode(const Vocabulary *vocabulary, Chars word, Tokens *tokens);

/* Nothing for a control token, or for an id that only pads the model's vocabulary. */
Bytes vocabulary_spelling(const Vocabulary *vocabulary, int token);

#endif
