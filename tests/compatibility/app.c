/* An app written against libnpuc 1.0: `app BUNDLE save|restore FILE`. It saves the cache of a text,
 * or restores that and goes on. It prints how many tokens were reused, and then the reply's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "npuc.h"

static void check(npuc_result result) {
    if (result) fputs(npuc_error(), stderr), exit(1);
}

int main(int count, char **words) {
    if (count != 4) return 2;
    bool saves = strcmp(words[2], "save") == 0;
    npuc_options options = npuc_default_options();
    options.threads = 1;
    options.emulated_soc = NPUC_EMULATE_OWN_SOC;
    npuc_settings settings = npuc_default_settings();
    settings.max_tokens = saves ? 1 : 4;
    npuc_model *model;
    check(npuc_open(words[1], &options, &model));
    if (!saves) check(npuc_restore(model, words[3]));

    const char *text = saves ? "the quick brown fox" : "the quick brown fox jumps";
    check(npuc_complete(model, text, strlen(text), &settings));
    int32_t reply[8];
    int length = 0;
    for (npuc_piece piece = {0}; !piece.ending;) {
        check(npuc_next(model, &piece));
        if (piece.token >= 0) reply[length++] = piece.token;
    }
    if (saves) check(npuc_save(model, words[3]));
    int reused = npuc_count(model).reused_tokens;
    npuc_close(model);

    printf("\n%d", reused);
    for (int at = 0; at < length; at++) printf(" %d", reply[at]);
    return puts("") < 0;
}
