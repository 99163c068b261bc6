/* Opens an app's bundles one after another, as a phone would, and then runs those that write text.
 * Before any bundle may come: --soc NAME, --budget BYTES, --in FILE OFFSET LENGTH, --close. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "npuc.h"

static npuc_model *models[16];
static int model_count;

static void show_progress(void *user, int done, int total) { printf("progress %d %d\n", done, total); }
static void show_line(void *user, const char *line) { printf("log %s\n", line); }

static void finish(npuc_result result) {
    while (model_count) npuc_close(models[--model_count]);
    if (result) fprintf(stderr, "error %d %s\n", result, npuc_error());
    exit(result ? 2 : 0);
}

static void check(npuc_result result) {
    if (result) finish(result);
}

/* Another conversation takes a step before each. */
static void write_tokens(npuc_model *model) {
    npuc_settings settings = npuc_default_settings();
    npuc_piece piece = {0};
    npuc_model *other;
    char line[64] = "tokens";
    settings.max_tokens = 3;
    check(npuc_continue(model, (int32_t[]){72, 105}, 2, &settings));
    check(npuc_open_conversation(model, NULL, &other));
    while (!piece.ending) {
        check(npuc_continue(other, (int32_t[]){33, 98, 121, 101}, 4, &settings));
        check(npuc_next(other, &piece));
        check(npuc_next(model, &piece));
        sprintf(line + strlen(line), " %d", piece.token);
    }
    npuc_close(other);
    puts(line);
}

int main(int count, char **words) {
    npuc_options options = npuc_default_options();
    options.threads = 1, options.progress = show_progress, options.log = show_line;
    char **zip = NULL;
    for (char **word = words + 1; *word; word++) {
        if (!strcmp(*word, "--soc")) options.soc = *++word;
        else if (!strcmp(*word, "--budget")) options.npu_memory = atoll(*++word);
        else if (!strcmp(*word, "--in")) zip = word + 1, word += 3;
        else if (!strcmp(*word, "--close")) npuc_close(models[--model_count]);
        else {
            npuc_model **model = &models[model_count++];
            int file = zip ? open(zip[0], O_RDONLY) : -1;
            check(zip ? npuc_open_in(file, atoll(zip[1]), atoll(zip[2]), *word, &options, model)
                      : npuc_open(*word, &options, model));
            if (zip) close(file);
            npuc_choice choice = npuc_chosen(*model);
            printf("opened %s %d %s\n", choice.soc, choice.cause, choice.reason);
        }
    }
    for (int at = 0; at < model_count; at++)
        if (npuc_vocabulary_size(models[at])) write_tokens(models[at]);
    finish(NPUC_SUCCESS);
}
