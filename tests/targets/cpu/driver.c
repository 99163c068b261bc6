/* Runs a bundle's CPU functions without Python: under qemu, or under a sanitizer.
 *
 * usage: driver WEIGHTS VARIANT THREADS < calls > outputs
 * A call is a function's number, each input's size and bytes, and each output's size. Numbers are
 * 64 bits. Every buffer is allocated at its exact size, so that a sanitizer sees any overrun. */
#include <stdio.h>
#include <stdlib.h>

#include "npuc_kernels.h"

static void *read_bytes(FILE *file, size_t size) {
    void *bytes = malloc(size);
    if (fread(bytes, 1, size, file) != size) exit(3);
    return bytes;
}

static bool read_number(uint64_t *number) { return fread(number, sizeof *number, 1, stdin) == 1; }

int main(int count, char **arguments) {
    FILE *file = count == 4 ? fopen(arguments[1], "rb") : NULL;
    if (!file) return 2;
    uint8_t *weights = read_bytes(file, npuc_weight_bytes);
    fclose(file);
    npuc_context *context = npuc_context_create(atoi(arguments[3]), arguments[2]);
    if (!context) return 4;

    for (uint64_t number; read_number(&number);) {
        npuc_entry entry = npuc_functions[number];
        int total = entry.inputs + entry.outputs;
        void *buffers[total];
        uint64_t sizes[total];
        for (int at = 0; at < total; at++) {
            if (!read_number(&sizes[at])) return 3;
            buffers[at] = at < entry.inputs ? read_bytes(stdin, sizes[at]) : calloc(1, sizes[at]);
        }
        uint8_t *arena = malloc(entry.arena_bytes);
        if (entry.call(context, weights, arena, buffers) != NPUC_OK) return 5;
        for (int at = 0; at < total; at++) {
            if (at >= entry.inputs) fwrite(buffers[at], 1, sizes[at], stdout);
            free(buffers[at]);
        }
        free(arena);
    }
    npuc_context_destroy(context);
    free(weights);
    return 0;
}
