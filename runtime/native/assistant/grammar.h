/* The grammar of the replies that a brief allows, in llguidance's form of Lark.
 *
 * llguidance turns most schemas into grammars itself. We write the rest: calls that are not JSON,
 * whole numbers that a float would round, and rules on which of an object's members are present. */
#ifndef NPUC_ASSISTANT_GRAMMAR_H
#define NPUC_ASSISTANT_GRAMMAR_H

#include "assistant/brief.h"

const char *grammar_of(const Brief *brief);

/* ---- In lexemes.c ---- */

const char *quoted(const char *text);

/* For a string that has no escapes, and so cannot hold what closes it. */
const char *string_lexeme(const Case *self, const char *closing);

/* Most of the same strings, in a form whose mask is ten times as quick; or NULL. */
const char *quick_string_lexeme(const Case *self, const char *closing);

#endif
