/* Reading the tool calls in a reply, in the model's own format. */
#ifndef NPUC_ASSISTANT_CALLS_H
#define NPUC_ASSISTANT_CALLS_H

#include "assistant/brief.h"

typedef struct {
    struct Call {
        const Tool *tool;
        Json arguments;
    } *items;
    int count;
} Calls;

/* The calls that the text begins with. It becomes what is left, as a call with a fault is. */
Calls calls_read(const Brief *brief, Bytes *text);

/* ---- In bare.c ---- */

/* Some formats write no quotes, so that only the schema can tell whether a value is a string. */
void read_bare_arguments(const Brief *brief, struct Call *call);

static inline bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

#endif
