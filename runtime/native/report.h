/* What the runner says to its host, a line at a time. docs/runner.md lists the lines. */
#ifndef RUNNER_REPORT_H
#define RUNNER_REPORT_H

#include <stddef.h>

#define LIKE_PRINTF(at) __attribute__((format(printf, at, at + 1)))

/* Keeps standard output for reports. Whatever a library prints goes to standard error instead. */
void report_open(void);
void report(const char *format, ...) LIKE_PRINTF(1);

/* Reports an error of a kind that the host knows, and exits with status 2. */
_Noreturn void fail(const char *kind, const char *format, ...) LIKE_PRINTF(2);

#define require(condition, kind, ...) ((condition) ? (void)0 : fail(kind, __VA_ARGS__))
#define require_sound(condition, ...) require(condition, "damaged", __VA_ARGS__)

/* Zeroed memory, or failure. */
void *allocate(size_t count, size_t size);
#define NEW(type, count) ((type *)allocate(count, sizeof(type)))

/* Makes room in a growing array for the item after its first `count`. */
void *grown(void *items, size_t count, size_t size);
#define APPEND(items, count) ((items) = grown(items, count, sizeof *(items)), &(items)[(count)++])

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#endif
