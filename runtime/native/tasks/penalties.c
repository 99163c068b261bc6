#include "tasks/penalties.h"

#include <string.h>

#include "system/report.h"

static Candidate *entry_of(Penalties *penalties, int token) {
    int at = 0;
    for (int end = penalties->count; at < end;) {
        int middle = (at + end) / 2;
        if (penalties->seen[middle].token < token) at = middle + 1;
        else end = middle;
    }
    if (at == penalties->count || penalties->seen[at].token != token) {
        (void)APPEND(penalties->seen, penalties->count);
        Candidate *place = penalties->seen + at;
        memmove(place + 1, place, (penalties->count - 1 - at) * sizeof *place);
        *place = (Candidate){.token = token, .weight = -1};
    }
    return penalties->seen + at;
}

Penalties penalties_open(const npuc_settings *settings, int vocabulary) {
    int count = settings->logit_bias_count;
    Penalties penalties = {0};
    if (count) penalties.biases = copy_of(settings->logit_bias, count, sizeof *penalties.biases);
    for (int at = 0; at < count; at++) {
        int token = penalties.biases[at].token;
        require(token >= 0 && token < vocabulary, "request",
                "logit_bias names token %d, outside the model's vocabulary of %d", token, vocabulary);
        entry_of(&penalties, token);
    }
    return penalties;
}

void penalties_note(Penalties *penalties, const npuc_settings *settings, int token, bool in_reply) {
    bool counts_replies = settings->presence_penalty || settings->frequency_penalty;
    if (settings->repetition_penalty == 1 && !(in_reply && counts_replies)) return;
    Candidate *seen = entry_of(penalties, token);
    seen->weight = MAX(seen->weight, 0) + in_reply;
}

Edits penalties_apply(Penalties *penalties, const npuc_settings *settings, const Logits *logits,
                      int row) {
    const float factor = settings->repetition_penalty;
    for (int at = 0; at < penalties->count; at++)
        penalties->seen[at].logit = logits_unedited(logits, row, penalties->seen[at].token);
    for (int at = 0; at < settings->logit_bias_count; at++)
        entry_of(penalties, penalties->biases[at].token)->logit += penalties->biases[at].value;
    for (int at = 0; at < penalties->count; at++) {
        Candidate *seen = &penalties->seen[at];
        if (seen->weight < 0) continue;
        seen->logit = seen->logit > 0 ? seen->logit / factor : seen->logit * factor;
        if (seen->weight)
            seen->logit -=
                (float)(settings->presence_penalty + settings->frequency_penalty * seen->weight);
    }
    return (Edits){penalties->seen, penalties->count, NULL};
}
