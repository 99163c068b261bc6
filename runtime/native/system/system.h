/* What differs between Android, Linux and Windows. */
#ifndef RUNNER_SYSTEM_H
#define RUNNER_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Differs once a file is written or replaced, even if its modification time is put back. */
typedef struct {
    uint64_t volume, number, modified, changed, offset;
} FileStamp;

typedef struct {
    uint8_t *data;
    size_t size;
    FileStamp stamp;
    double age_seconds; /* since it last changed, or 0 if that is unknown */
    struct View *view;  /* which its heap unmaps, unless `unmap_file` has */
} Mapping;

/* A private view of a whole file, which may be within a zip: see archive.h. False if it cannot be
 * read. */
bool map_file(const char *path, Mapping *mapping);
bool map_part(int file, uint64_t offset, uint64_t most, Mapping *mapping);
void unmap_file(Mapping mapping);

/* Each gives a descriptor for reading, or -1. Releasing it, or clearing its heap, closes it. */
int *open_file(const char *path);
int *copy_descriptor(int file);

/* Renames it, over any file that is there. */
bool replace_file(const char *from, const char *to);

/* `name` has no prefix or suffix, as in "QnnHtp". NULL if it won't load: see `library_error`. */
void *open_library(const char *name);
const char *library_error(void);
void *library_symbol(void *library, const char *name);

/* To logcat on Android, which discards standard error. Elsewhere it does nothing. The numbers are
 * Android's priorities. */
typedef enum { LOG_FACT = 4, LOG_WARNING, LOG_ERROR } LogPriority;
void system_log(LogPriority priority, const char *line);

double seconds_now(void);
uint64_t random_seed(void);

/* Whether standard input has more to read, or has ended. */
bool is_input_waiting(void);

/* The cores worth running kernels on. A phone's little cores would only hold the others up. */
int count_fast_cores(void);

#endif
