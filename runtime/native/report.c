#include "report.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { LONGEST_LINE = 1024 };

static FILE *host;

void report_open(void) {
    host = fdopen(dup(STDOUT_FILENO), "w");
    if (!host || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) _Exit(2);
}

static void send_line(const char *prefix, const char *format, va_list arguments) {
    char line[LONGEST_LINE];
    vsnprintf(line, sizeof line, format, arguments);
    for (char *at = line; *at; at++)
        if ((unsigned char)*at < ' ') *at = '?';
    if (fprintf(host, "%s%s\n", prefix, line) < 0 || fflush(host) != 0) _Exit(2);
}

void report(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    send_line("", format, arguments);
    va_end(arguments);
}

void fail(const char *kind, const char *format, ...) {
    char prefix[64];
    snprintf(prefix, sizeof prefix, "error %s ", kind);
    va_list arguments;
    va_start(arguments, format);
    fflush(NULL);
    send_line(prefix, format, arguments);
    va_end(arguments);
    _Exit(2); /* QNN's destructors may hang on a session that is half open */
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), MAX(size, 1));
    require(memory, "memory", "cannot allocate %.0f bytes", (double)count * size);
    return memory;
}

void *grown(void *items, size_t count, size_t size) {
    if (count & (count - 1)) return items; /* the room doubles at each power of two */
    items = realloc(items, MAX(2 * count, 1) * size);
    require(items, "memory", "cannot allocate %.0f bytes", 2.0 * count * size);
    return items;
}
