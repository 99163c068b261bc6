/* Sorts a reply's text, as it comes, into its reasoning, its answer and its tool calls. */
#ifndef NPUC_ASSISTANT_PARTS_H
#define NPUC_ASSISTANT_PARTS_H

#include "assistant/brief.h"

typedef enum { OPENING, REASONING, AFTER_REASONING, ANSWERING, CALLING } Section;

typedef struct Parts {
    const Brief *brief;
    Section section;
    Bytes held; /* what cannot be sorted yet; from where calls may begin, that is all the rest */
    Bytes reasoning, text;
    npuc_reply reply; /* the same, and at the end the rest, for callers */
} Parts;

/* The special tokens that the text must spell out. */
Tags parts_tags(const Brief *brief);

/* A template may open the reasoning itself, which the end of its prompt shows. */
Parts parts_open(const Brief *brief, Bytes prompt_end);
void parts_push(Parts *parts, Bytes text);

/* Reads the calls, and checks a reply that was to fit a schema. */
void parts_finish(Parts *parts);

#endif
