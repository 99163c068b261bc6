/* A schema may be a stranger's, and can ask for any amount of work. These limits end that work. */
#ifndef NPUC_ASSISTANT_WORK_H
#define NPUC_ASSISTANT_WORK_H

#include "system/report.h"

enum {
    MOST_SCHEMA_BYTES = 512 << 10,
    MOST_SUBSCHEMAS = 5000,
    MOST_PROPERTIES = 500,
    DEEPEST_SCHEMA = 128,
    MOST_CASES = 1000,
    MOST_SCHEMA_SECONDS = 3,
};

void check_limit(long count, int most, const char *what);

#define unenforceable(...) fail("request", "the schema cannot be enforced: " __VA_ARGS__)

/* Starts this thread's allowance of time. Any loop that a schema can prolong calls `work_tick`. */
void work_begin(void);
void work_tick(void);
void work_check(void);

/* Around whatever may recurse. `frames` says roughly how much stack a level takes. */
void work_enter(int frames);
void work_leave(int frames);
/* After a failure that was caught, which left no level. */
void work_unwind(void);

/* Runs code that cannot be interrupted, on a thread with a large stack. If the allowance ends
 * first, this fails, and the thread calls `discard` once it is done. */
void work_aside(void (*run)(void *job), void (*discard)(void *job), void *job);

#endif
