#include "tasks/penalties.h"

#include <string.h>

#include "system/report.h"

void penalties_note(Penalties *penalties, const npuc_settings *settings, int token, bool in_reply) {
    bool counts_replies = settings->presence_penalty || settings->frequency_penalty;
    if (settings->repetition_penalty == 1 && !(in_reply && counts_replies)) return;
    int at = 0;
    while (at < penalties->count && penalties->seen[at].token < token) at++;
    if (at == penalties->count || penalties->seen[at].token != token) {
        (void)APPEND(penalties->seen, penalties->count);
        Candidate *place = penalties->seen + at;
        memmove(place + 1, place, (penalties->count - 1 - at) * sizeof *place);
        *place = (Candidate){.token = token};
    }
    penalties->seen[at].weight += in_reply;
}

Edits penalties_apply(Penalties *penalties, const npuc_settings *settings, const Logits *logits,
                      int row) {
    const float factor = settings->repetition_penalty;
    for (int at = 0; at < penalties->count; at++) {
        Candidate *seen = &penalties->seen[at];
        float logit = logits_unedited(logits, row, seen->token);
        seen->logit = logit > 0 ? logit / factor : logit * factor;
        if (seen->weight)
            seen->logit -=
                (float)(settings->presence_penalty + settings->frequency_penalty * seen->weight);
    }
    return (Edits){penalties->seen, penalties->count, NULL};
}
