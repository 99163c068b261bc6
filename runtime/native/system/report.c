#include "system/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "system/system.h"

enum { LONGEST_LINE = 1024, PARTS_OF_LOADING = 1000 };

const char *const FAILURE_KINDS[] = {"",      "request", "context", "damaged", "version",
                                     "chip",  "library", "qnn",     "memory",  "logits",
                                     "state", "schema",  NULL};

static _Thread_local Attempt *current;
static _Thread_local char message[LONGEST_LINE];

void attempt_begin(Attempt *attempt, Heap *heap, const Listener *listener) {
    attempt->listener = listener;
    attempt->failure = NULL, attempt->turn = NULL, attempt->bytes_to_load = 0;
    attempt->outer = current;
    attempt->outer_heap = heap_use(heap);
    current = attempt;
}

const char *attempt_end(Attempt *attempt) {
    if (attempt->turn) queue_leave(attempt->turn);
    current = attempt->outer;
    heap_use(attempt->outer_heap);
    return attempt->failure;
}

bool succeeds(void (*work)(void *user), void *user, const char *kind) {
    Attempt attempt, *outer = current;
    Heap *heap = heap_use(NULL);
    heap_use(heap);
    attempt_begin(&attempt, heap, outer->listener);
    if (!setjmp(attempt.escape)) work(user);
    const char *failure = attempt_end(&attempt);
    if (!failure || strcmp(failure, kind) == 0) return !failure;
    outer->failure = failure;
    longjmp(outer->escape, 1);
}

const char *failure_message(void) { return message; }

Attempt *attempt_under_way(void) { return current; }

static void write_line(char line[LONGEST_LINE], const char *format, va_list arguments) {
    if (vsnprintf(line, LONGEST_LINE, format, arguments) >= LONGEST_LINE) {
        char *end = line + LONGEST_LINE - 2;
        while (end > line && (*end & 0xC0) == 0x80) end--; /* to the start of a character */
        *end = '\0';
    }
    for (char *at = line; *at; at++)
        if ((unsigned char)*at < ' ') *at = '?';
}

void fail(const char *kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line(message, format, arguments);
    va_end(arguments);
    current->failure = kind;
    longjmp(current->escape, 1);
}

static bool starts(const char *line, const char *words) {
    return strncmp(line, words, strlen(words)) == 0;
}

void report(const char *format, ...) {
    const Listener *listener = current ? current->listener : NULL;
    char line[LONGEST_LINE];
    va_list arguments;
    va_start(arguments, format);
    write_line(line, format, arguments);
    va_end(arguments);
    bool is_trouble = starts(line, "warning ") || starts(line, "qnn ");
    if (is_trouble || starts(line, "fact "))
        system_log(starts(line, "qnn error ") ? LOG_ERROR : is_trouble ? LOG_WARNING : LOG_FACT, line);
    if (listener && listener->log) listener->log(listener->user, line);
    else if (is_trouble) fprintf(stderr, "npuc: %s\n", line);
}

void report_progress(int done, int total) {
    const Listener *listener = current->listener;
    if (listener && listener->progress) listener->progress(listener->user, done, total);
}

void progress_expect(double bytes) {
    if (current->bytes_to_load) return; /* it is of a bundle that holds this one */
    current->loaded_bytes = 0, current->bytes_to_load = bytes;
    progress_add(0);
}

void progress_add(double bytes) {
    double total = current->bytes_to_load, done = current->loaded_bytes += bytes;
    if (total) report_progress(MIN(done / total, 1) * PARTS_OF_LOADING, PARTS_OF_LOADING);
}
