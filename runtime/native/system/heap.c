#include "system/heap.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system/report.h"

/* It stands just before the memory that it describes. */
typedef struct Allocation {
    _Alignas(max_align_t) struct Allocation *older;
    struct Allocation **referrer; /* the pointer that leads here */
    void (*finalize)(void *memory);
} Allocation;

static _Thread_local Heap *current;

Heap *heap_use(Heap *heap) {
    Heap *before = current;
    current = heap;
    return before;
}

void heap_clear(Heap *heap) {
    for (Allocation *each = heap->newest; each; each = each->older)
        if (each->finalize) each->finalize(each + 1);
    for (Allocation *each = heap->newest, *older; each; each = older) {
        older = each->older;
        free(each);
    }
    *heap = (Heap){.limit = heap->limit};
}

static size_t charge(size_t count, size_t size) {
    size_t bytes;
    require(!__builtin_mul_overflow(count, size, &bytes) && bytes < PTRDIFF_MAX / 2, "memory",
            "cannot allocate %.0f bytes", (double)count * size);
    current->spent += bytes += sizeof(Allocation);
    require(!current->limit || current->spent <= current->limit, "request",
            "the text or its template needs more than the limit of %d MB",
            (int)(current->limit >> 20));
    return bytes;
}

static void *linked(Allocation *allocation) {
    *allocation->referrer = allocation;
    if (allocation->older) allocation->older->referrer = &allocation->older;
    return allocation + 1;
}

void *allocate(size_t count, size_t size) {
    size_t bytes = charge(count, size);
    Allocation *made = calloc(1, bytes);
    require(made, "memory", "cannot allocate %.0f bytes", (double)bytes);
    *made = (Allocation){current->newest, &current->newest, NULL};
    return linked(made);
}

void *allocate_with(size_t size, void (*finalize)(void *memory)) {
    Allocation *memory = allocate(1, size);
    memory[-1].finalize = finalize;
    return memory;
}

static void clear_heap(void *heap) { heap_clear(heap); }

Heap *heap_within(void) {
    Heap *heap = allocate_with(sizeof(Heap), clear_heap);
    heap->limit = current->limit;
    return heap;
}

void *copy_of(const void *items, size_t count, size_t size) {
    void *copy = allocate(count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

char *formatted(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = NEW(char, size);
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

void release(const void *memory) {
    if (!memory) return;
    Allocation *allocation = (Allocation *)memory - 1;
    if (allocation->finalize) allocation->finalize(allocation + 1);
    *allocation->referrer = allocation->older;
    if (allocation->older) allocation->older->referrer = allocation->referrer;
    free(allocation);
}

void *grown(void *items, size_t count, size_t size) {
    if (!items) return allocate(1, size);
    if (count & (count - 1)) return items; /* the room doubles at each power of two */
    size_t bytes = charge(MAX(2 * count, 1), size);
    Allocation *moved = realloc((Allocation *)items - 1, bytes);
    require(moved, "memory", "cannot allocate %.0f bytes", (double)bytes);
    return linked(moved);
}
