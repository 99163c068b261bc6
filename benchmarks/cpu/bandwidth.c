/* Reads memory as fast as one thread can, and does nothing with it. */
#include <stddef.h>
#include <stdint.h>

uint64_t read_all(const uint8_t *bytes, size_t size) {
    uint64_t seen = 0;
    for (size_t at = 0; at + 64 <= size; at += 64) {
        __builtin_prefetch(bytes + at + 4096);
        seen |= *(const uint64_t *)(bytes + at); /* one word brings its whole cache line */
    }
    return seen;
}
