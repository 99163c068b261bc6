/* A vocabulary: a word's tokens, and a token's bytes. */
#ifndef NPUC_TEXT_VOCABULARY_H
#define NPUC_TEXT_VOCABULARY_H

#include "text/chars.h"
#include "text/tables.h"

typedef struct {
    int32_t *items;
    int count;
} Tokens;

typedef struct {
    Table ends, bytes; /* one string after another */
} Strings;

/* An empty one for a number that it lacks. */
Bytes string_at(Strings strings, int number);

typedef enum { BPE, WORDPIECE, UNIGRAM } Method;

typedef struct {
    Method method;
    Strings spellings; /* of each token, in a reply */
    Table bytes;       /* the token for each byte, or -1 */
    int unknown;       /* or -1, to leave out what has no token */
    /* For BPE. */
    Table characters;  /* rows of a character and its token */
    Table merges;      /* rows of a left token, a right token, a rank and the result */
    Table whole_words; /* tokens that skip the merges, in the order of their bytes */
    bool of_bytes, fuses_unknown;
    /* For the others. */
    Strings pieces;           /* in the order of their bytes */
    Table ids, scores;        /* of each piece; a score is a double */
    double unknown_score;     /* of a character that is no piece */
    const char *continuation; /* begins each piece of a word but the first */
    int longest_word;
} Vocabulary;

Vocabulary vocabulary_open(const Tables *tables, const Json *model);
void vocabulary_encode(const Vocabulary *vocabulary, Chars word, Tokens *tokens);

/* Nothing for a control token, or for an id that only pads the model's vocabulary. */
Bytes vocabulary_spelling(const Vocabulary *vocabulary, int token);

#endif
