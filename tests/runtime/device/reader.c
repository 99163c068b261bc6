/* Embeds or reranks as an app would, and prints a line of numbers for each text.
 *     reader BUNDLE PROMPT_NAME|- TRUNCATES DIMENSIONS QUERY|- TEXT... */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "npuc.h"

int main(int count, char **words) {
    npuc_model *model;
    npuc_reading reading = npuc_default_reading();
    reading.prompt_name = strcmp(words[2], "-") ? words[2] : NULL;
    reading.truncate = atoi(words[3]), reading.dimensions = atoi(words[4]);
    npuc_result error = npuc_open(words[1], NULL, &model);
    bool reranks = strcmp(words[5], "-");
    int size = reranks ? npuc_score_size(model) : npuc_embedding_size(model);
    if (reading.dimensions) size = reading.dimensions;
    npuc_text *texts = calloc(count -= 6, sizeof *texts);
    float *numbers = calloc(count * size, sizeof *numbers);
    for (int at = 0; at < count; at++) texts[at].text = words[6 + at];
    for (int again = 0; again < 2 && !error; again++)
        error = reranks
                    ? npuc_rerank(model, (npuc_text){words[5], 0}, texts, count, &reading, numbers)
                    : npuc_embed(model, texts, count, &reading, numbers);
    if (error) fputs(npuc_error(), stderr);
    for (int at = 0; !error && at < count * size; at++)
        printf("%.9g%c", numbers[at], (at + 1) % size ? ' ' : '\n');
    free(texts), free(numbers);
    npuc_close(model);
    return error;
}
