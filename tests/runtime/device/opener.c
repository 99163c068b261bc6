/* Opens an app's bundle as a phone would, asking the NPU which chip it is. */
#include <stdio.h>

#include "npuc.h"

int main(int count, char **words) {
    npuc_model *model;
    if (npuc_open(words[1], NULL, &model)) return fputs(npuc_error(), stderr), 2;
    printf("%d\n", npuc_context_size(model));
    npuc_close(model);
}
