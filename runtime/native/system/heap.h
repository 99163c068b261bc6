/* Whatever is allocated belongs to a heap, which is cleared as a whole. So code that fails halfway
 * has nothing to undo. A loaded model has one, and each of its conversations three: for what lasts
 * as long as it does, for a reply, and for one call's work on text. */
#ifndef NPUC_HEAP_H
#define NPUC_HEAP_H

#include <stddef.h>

/* All zeros is an empty heap. It must not move while it holds anything. */
typedef struct {
    struct Allocation *newest;
    size_t limit, spent; /* bytes in all since it was last cleared; a limit of 0 is none */
} Heap;

/* Makes it the heap that this thread allocates from, and returns the one that was. */
Heap *heap_use(Heap *heap);

/* Runs its finalizers, the newest first, and then frees its memory. */
void heap_clear(Heap *heap);

/* An empty heap with the current one's limit, which goes when that does or when it is released. */
Heap *heap_within(void);

/* Zeroed memory, or failure. */
void *allocate(size_t count, size_t size);
#define NEW(type, count) ((type *)allocate(count, sizeof(type)))
void *copy_of(const void *items, size_t count, size_t size);
char *formatted(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The same, for what holds another resource. `finalize` is given the memory before it goes, perhaps
 * still zeroed, and must not fail. */
void *allocate_with(size_t size, void (*finalize)(void *memory));

/* Frees it early. It may be NULL. */
void release(const void *memory);

/* Makes room in a growing array for the item after its first `count`. It stays in its heap. */
void *grown(void *items, size_t count, size_t size);
#define APPEND(items, count) ((items) = grown(items, count, sizeof *(items)), &(items)[(count)++])

#endif
