/* Times the library's mask along a reply. Arguments: a bundle, "schema" or "tools", their JSON, and
 * the reply's tokens. It prints CPU seconds: of two starts of a reply, and then of each token. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tasks/assisting.h"

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void follow(npuc_model *model, char **words, int count) {
    uint32_t *allowed = NEW(uint32_t, npuc_vocabulary_size(model) / 32 + 1);
    for (int32_t at = 0, last = 0; at < count; last = atoi(words[at++])) {
        double started = seconds();
        guide_allow(model->decoder.request.guide, (Tokens){&last, at > 0}, allowed);
        printf("%.9f\n", seconds() - started);
    }
}

static npuc_result try_following(npuc_model *model, char **words, int count) {
    RETURN_RESULT_OF(model, follow(model, words, count));
}

int main(int count, char **words) {
    npuc_model *model;
    npuc_settings settings = npuc_default_settings();
    if (strcmp(words[2], "schema") == 0) settings.json_schema = words[3];
    else settings.tools = words[3], settings.tool_choice = "required";
    npuc_result error = npuc_open(words[1], NULL, &model);
    for (int start = 0; start < 2 && !error; start++) {
        double started = seconds();
        error = npuc_chat(model, &(npuc_message){"user", "?", 0}, 1, &settings);
        printf("%.9f\n", seconds() - started);
    }
    if (error || try_following(model, words + 4, count - 4)) return fputs(npuc_error(), stderr), 2;
    return 0;
}
