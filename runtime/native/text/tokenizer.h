/* Text to tokens, as Hugging Face's `tokenizers` gives them. */
#ifndef NPUC_TEXT_TOKENIZER_H
#define NPUC_TEXT_TOKENIZER_H

#include "text/vocabulary.h"

typedef struct Stage Stage;

typedef struct {
    const Tables *tables;
    Vocabulary vocabulary;
    Stage *stages;
    int stage_count;
    Table before, after; /* the tokens around a text that is not a chat */
    bool drops_first_space;
} Tokenizer;

Tokenizer tokenizer_open(const Tables *tables);

/* With `surrounded`, a start token comes first, if the model's tokenizer adds one. */
Tokens tokenizer_encode(const Tokenizer *tokenizer, Chars text, bool surrounded);

typedef struct {
    Tokens tokens, types;
    int uncut; /* how many tokens there would have been */
} Framed;

/* One or two texts' bare tokens as an encoder takes them, such as [CLS] A [SEP] B [SEP]. If that is
 * more than `longest`, the longer text loses its end, until the two are level. */
Framed tokenizer_frame(const Tokenizer *tokenizer, const Tokens *texts, int count, int longest);

#endif
