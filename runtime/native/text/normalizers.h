/* Changes to a text's characters, from the tables of targets/text/normalizers.py. A character that
 * stands for one of a message keeps its mark. */
#ifndef NPUC_TEXT_NORMALIZERS_H
#define NPUC_TEXT_NORMALIZERS_H

#include "text/pattern.h"

/* Replaces each character on its own. */
typedef struct {
    Table ranges; /* rows of a range's first character, and its replacement's start and length */
    Table texts;  /* where ITSELF stands for the character that is replaced */
} CharacterMap;

CharacterMap map_open(const Tables *tables, const Json *step);
Chars map_characters(CharacterMap map, Chars text);

/* SentencePiece's precompiled rules. */
typedef struct {
    Table trie, texts;
    Table joiners, loners, leaders; /* the sets that say where a grapheme ends */
} Rules;

Rules rules_open(const Tables *tables, const Json *step);
Chars apply_rules(const Rules *rules, Chars text);

Chars replace_matches(const Pattern *pattern, Chars text, Chars replacement);
Chars trimmed(Chars text, bool at_start, bool at_end);

#endif
