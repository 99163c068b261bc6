/* Unicode's canonical composition, from the tables of targets/text/unicode.py. */
#ifndef NPUC_TEXT_NFC_H
#define NPUC_TEXT_NFC_H

#include "text/chars.h"
#include "text/tables.h"

Chars nfc(const Tables *tables, const Json *step, Chars text);

#endif
