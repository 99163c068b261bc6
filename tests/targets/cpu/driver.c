/* Runs CPU functions without Python: under qemu, or under a sanitizer.
 *
 * usage: driver WEIGHTS VARIANT THREADS < calls > replies
 * A text is its size, in 64 bits, and its bytes. A call is some texts: a table, or nothing to keep
 * the last one; a function's name; and its inputs. A reply is one text, which is a failure or is
 * empty, and then, if it is empty, one for the outputs together. All memory is allocated at the
 * size that the table gives, so that a sanitizer sees any overrun. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/executor.h"
#include "system/report.h"

static Heap of_table, of_call;
static Cpu *cpu;

static Mapping read_text(void) {
    uint64_t size;
    if (fread(&size, sizeof size, 1, stdin) != 1) exit(0);
    Mapping text = {.data = NEW(uint8_t, size), .size = size};
    if (fread(text.data, 1, size, stdin) != size) exit(3);
    return text;
}

static void write_size(uint64_t size) { fwrite(&size, sizeof size, 1, stdout); }

static void call(Mapping name, Mapping inputs) {
    CpuFunction *function = cpu->table.functions, *end = function + cpu->table.function_count;
    while (function < end && strcmp(function->name, (char *)name.data) != 0) function++;
    require_sound(function < end, "there is no such function");
    int first_output = REGION_PORTS + function->inputs, regions = REGION_PORTS + function->ports;
    size_t output_bytes = 0;
    for (int region = REGION_ARENA; region < regions; region++) {
        size_t bytes = function->region_bytes[region], given = MIN(bytes, inputs.size);
        function->regions[region] = NEW(uint8_t, bytes);
        if (region >= first_output) output_bytes += bytes;
        if (region < REGION_PORTS || region >= first_output) continue;
        memcpy(function->regions[region], inputs.data, given);
        inputs.data += given, inputs.size -= given;
    }
    cpu_call(cpu, function);
    write_size(0), write_size(output_bytes);
    for (int region = first_output; region < regions; region++)
        fwrite(function->regions[region], 1, function->region_bytes[region], stdout);
}

static void answer(char **arguments) {
    Mapping table = read_text(), name = read_text(), inputs = read_text(), weights;
    if (table.size) {
        heap_clear(&of_table);
        heap_use(&of_table);
        cpu = NULL;
        if (!map_file(arguments[1], &weights)) exit(2);
        weights.data = copy_of(weights.data, weights.size, 1);
        cpu = cpu_open(table, weights, atoi(arguments[3]), arguments[2]);
        heap_use(&of_call);
    }
    require_sound(cpu, "there is no table");
    call(name, inputs);
}

int main(int count, char **arguments) {
    for (; count == 4; heap_clear(&of_call)) {
        Attempt attempt;
        attempt_begin(&attempt, &of_call, NULL);
        if (!setjmp(attempt.escape)) answer(arguments);
        const char *kind = attempt_end(&attempt);
        if (!kind) continue;
        write_size(strlen(kind) + 2 + strlen(failure_message()));
        printf("%s: %s", kind, failure_message());
    }
    return 2;
}
