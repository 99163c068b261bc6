/* Matches the regular expressions that targets/text/patterns.py compiles. */
#ifndef NPUC_TEXT_PATTERN_H
#define NPUC_TEXT_PATTERN_H

#include "text/chars.h"
#include "text/tables.h"

typedef struct {
    Table code, sets;
} Pattern;

Pattern pattern_open(const Tables *tables, const Json *entry);

/* Where a match that begins at `start` ends, or -1. */
int pattern_match(const Pattern *pattern, Chars text, int start);

#endif
