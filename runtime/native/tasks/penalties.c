#include "tasks/penalties.h"

#include <string.h>

#include "system/report.h"

void penalties_note(Penalties *penalties, int token, bool in_reply) {
    bool counts_replies = penalties->presence || penalties->frequency;
    if (penalties->repetition == 1 && !(in_reply && counts_replies)) return;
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

Edits penalties_apply(Penalties *penalties, const Logits *logits, int row) {
    const float factor = penalties->repetition;
    for (int at = 0; at < penalties->count; at++) {
        Candidate *seen = &penalties->seen[at];
        float logit = logits_unedited(logits, row, seen->token);
        seen->logit = logit > 0 ? logit / factor : logit * factor;
        if (seen->weight)
            seen->logit -= (float)(penalties->presence + penalties->frequency * seen->weight);
    }
    return (Edits){penalties->seen, penalties->count, NULL};
}
