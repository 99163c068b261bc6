/* Prints each segment of the samples on its standard input. Its argument is a bundle. */
#include <stdio.h>

#include "npuc.h"

static float samples[5 * NPUC_SAMPLE_RATE];

int main(int count, char **words) {
    size_t length = fread(samples, sizeof *samples, sizeof samples / sizeof *samples, stdin);
    npuc_model *model;
    npuc_transcript transcript;
    npuc_hearing unknown = npuc_default_hearing();
    unknown.language = "xx";
    if (count != 2 || npuc_open(words[1], NULL, &model) ||
        npuc_transcribe(model, samples, length, &unknown, &transcript) != NPUC_ERROR_REQUEST ||
        npuc_transcribe(model, samples, length, NULL, &transcript))
        return fputs(npuc_error(), stderr), 1;
    for (int at = 0; at < transcript.count; at++) {
        npuc_segment each = transcript.segments[at];
        printf("%.2f %.2f %s\n", each.start, each.end, each.text);
    }
    npuc_close(model);
}
