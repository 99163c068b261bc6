/* Judging a value by its schema. Numbers are compared as they are written, and never as floats. */
#ifndef NPUC_ASSISTANT_VALIDATION_H
#define NPUC_ASSISTANT_VALIDATION_H

#include "assistant/engine.h"
#include "assistant/schema.h"

/* Set the first fields, and leave the rest zero. It must not outlive the heap that it is used in.
 */
typedef struct {
    const Linked *linked;
    void *library;   /* llguidance, which matches patterns; NULL loads it by its name */
    bool is_lenient; /* ignores the keywords that it does not support, which it would refuse */
    Engine *engine;
    struct KnownPattern *patterns;
    int pattern_count, quiet;
    const char *fault;
} Checker;

/* An engine in which each byte is a token. */
const Engine *checker_engine(Checker *checker);

/* Why the value does not fit the root, or NULL. */
const char *checker_fault(Checker *checker, const Json *value);
bool checker_fits(Checker *checker, const Case *self, const Json *value);

bool is_integral(const Json *number);

#endif
