/* llguidance, which says what tokens a grammar allows. It is loaded when it is first needed, so an
 * app that keeps no reply to a schema does without it. */
#ifndef NPUC_ASSISTANT_ENGINE_H
#define NPUC_ASSISTANT_ENGINE_H

#include "text/vocabulary.h"

/* Writes as many of the text's tokens as fit, and returns how many it has. It must not fail. */
typedef int Encode(const void *user, const char *text, int length, int32_t *tokens, int capacity);

typedef struct {
    Strings spellings; /* none for a special token */
    int size;
    Table stop_tokens;
    Encode *encode;
    const void *user;
} Lexicon;

/* llguidance with one vocabulary. Any number of threads may use it. */
typedef struct Engine Engine;
typedef struct Matcher Matcher;

/* `library` is llguidance if it is already loaded. With no lexicon, each byte is a token. What the
 * lexicon points to must outlive the engine. Both of these last as long as their heap. */
Engine *engine_open(void *library, const Lexicon *lexicon);
Matcher *matcher_open(const Engine *engine, const char *lark);

/* Why it cannot take the grammar, or NULL. */
const char *engine_refusal(const Engine *engine, const char *lark);
Bytes engine_spelling(const Engine *engine, int token);
void engine_encode(const Engine *engine, Bytes text, Tokens *tokens);

bool matcher_admits(Matcher *matcher, Tokens tokens);
void matcher_take(Matcher *matcher, Tokens tokens);
/* A bit for each token of the lexicon. With NULL, it only finds out whether it can tell. */
void matcher_allow(Matcher *matcher, uint32_t *allowed);

#endif
