/* How the library's code fails, and tells its caller what it is doing. */
#ifndef RUNNER_REPORT_H
#define RUNNER_REPORT_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>

#include "system/heap.h"
#include "system/turns.h"

#define LIKE_PRINTF(at) __attribute__((format(printf, at, at + 1)))

typedef struct {
    void (*progress)(void *user, int done, int total);
    void (*log)(void *user, const char *line);
    void *user;
} Listener;

/* Where a failure lands. Attempts nest, as when a callback uses another model:
 *
 *     Attempt attempt;
 *     attempt_begin(&attempt, heap, listener);
 *     if (!setjmp(attempt.escape)) work();
 *     const char *failure = attempt_end(&attempt);
 */
typedef struct Attempt {
    jmp_buf escape;
    const Listener *listener;
    const char *volatile failure;
    struct Attempt *outer;
    Heap *outer_heap;
    Queue *volatile turn; /* the one that it has, if any */
    bool has_stepped;     /* in that turn */
    double loaded_bytes, bytes_to_load;
} Attempt;

void attempt_begin(Attempt *attempt, Heap *heap, const Listener *listener);
/* The kind of its failure, or NULL. */
const char *attempt_end(Attempt *attempt);
const char *failure_message(void);
/* This thread's innermost, or NULL. */
Attempt *attempt_under_way(void);

/* False if the work ends in a failure of this kind. Any other leaves the attempt, as usual. */
bool succeeds(void (*work)(void *user), void *user, const char *kind);

/* Leaves the attempt. `kind` is one of `FAILURE_KINDS`, which are in `npuc_result`'s order. */
_Noreturn void fail(const char *kind, const char *format, ...) LIKE_PRINTF(2);
extern const char *const FAILURE_KINDS[];

#define require(condition, kind, ...) ((condition) ? (void)0 : fail(kind, __VA_ARGS__))
#define require_sound(condition, ...) require(condition, "damaged", __VA_ARGS__)

/* A line for the log. docs/reference/runner.md lists them. It needs no attempt. */
void report(const char *format, ...) LIKE_PRINTF(1);
void report_progress(int done, int total);

/* The progress of loading, in bytes. Without the first call in an attempt, the second is silent. */
void progress_expect(double bytes);
void progress_add(double bytes);

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#endif
