/* How a model writes tool calls and its reasoning, as importers/tokenizers/formats.py learned it
 * from the chat template. That file describes each part. */
#ifndef NPUC_ASSISTANT_FORMAT_H
#define NPUC_ASSISTANT_FORMAT_H

#include "text/stream.h"

#define CALL_ID "aB3dE6gH9" /* stands for a call's id */

typedef struct {
    const char *opening, *closing; /* NULL if there are none */
} Brackets;

typedef struct {
    const char *before, *after_key, *after_value, *separator, *after;
    Brackets quotes;
    const char *none, *null, *comma;
} Pairs;

typedef struct {
    const char *opening; /* NULL if the way of calling is not known */
    const char *middle, *closing, *between, *marker;
    const Pairs *pairs, *nested;
    Brackets wrapper;
    bool is_in_template, needs_explaining;
    Tags call_tags;
    Brackets reasoning;
    Tags reasoning_tags;
} Format;

/* `entry` may be NULL, and must outlive it. */
Format format_read(const Json *entry);

#endif
