/* WordPiece and Unigram: two ways to cut a word into the pieces that a vocabulary lists. */
#ifndef NPUC_TEXT_PIECES_H
#define NPUC_TEXT_PIECES_H

#include "text/vocabulary.h"

/* The longest piece at each place in turn. A word that cannot be covered so is unknown. */
void wordpiece_encode(const Vocabulary *vocabulary, Chars word, Tokens *tokens);

/* The pieces whose scores have the greatest sum. */
void unigram_encode(const Vocabulary *vocabulary, Chars word, Tokens *tokens);

#endif
