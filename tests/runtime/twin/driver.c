/* Runs a planned graph without Python, for qemu and the sanitizers: `driver VARIANT <in >out`.
 *
 * It reads programs to the end of its input. Each is four numbers (waves, widest, buffers, threads)
 * and then the four tables and the buffers, each after its size. It writes the buffers back. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "twin.h"

static void each_exp(char **arrays, const intptr_t *count, const intptr_t *steps, void *data) {
    for (intptr_t i = 0; i < *count; i++) ((float *)arrays[1])[i] = expf(((float *)arrays[0])[i]);
}

static void *next(int64_t *size) {
    void *bytes = fread(size, sizeof *size, 1, stdin) ? malloc(*size) : NULL;
    if (!bytes || (int64_t)fread(bytes, 1, *size, stdin) != *size) exit(2);
    return bytes;
}

int main(int count, char **arguments) {
    if (strcmp(twin_variant(0), arguments[1]) != 0) return 3;
    for (int64_t head[4], size; fread(head, sizeof head, 1, stdin);) {
        void *tables[4];
        uint8_t *buffers[head[2]];
        int64_t sizes[head[2]], each = twin_scratch_bytes(head[1]);
        for (int at = 0; at < 4; at++) tables[at] = next(&size);
        for (int at = 0; at < head[2]; at++) buffers[at] = next(sizes + at);
        uint8_t *scratch = memset(aligned_alloc(64, each * head[3]), 0, each * head[3]);
        program plan = {tables[0], tables[1], tables[2], tables[3], buffers,
                        scratch,   each,      head[1],   each_exp};
        struct npuc_pool *pool = twin_start(head[3]);
        twin_run(pool, twin_run_task, &plan, 0, head[0]);
        twin_stop(pool);
        for (int at = 0; at < head[2]; at++)
            fwrite(buffers[at], 1, sizes[at], stdout), free(buffers[at]);
        for (int at = 0; at < 4; at++) free(tables[at]);
        free(scratch);
    }
}
