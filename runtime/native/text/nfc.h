/* Unicode's canonical forms, from the tables of targets/text/unicode.py. */
#ifndef NPUC_TEXT_NFC_H
#define NPUC_TEXT_NFC_H

#include "text/chars.h"
#include "text/tables.h"

/* NFC, or without `composes` NFD. */
Chars canonical(const Tables *tables, const Json *step, Chars text, bool composes);

#endif
