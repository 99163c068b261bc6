#include "tasks/speculation.h"

#include <math.h>
#include <stdlib.h>

#include "core/planning.h"
#include "system/report.h"

/* How much of the record of past drafts is kept at each step. */
static const double MEMORY = 0.9, MEMORY_OF_RATE = 0.95;
/* The rate is reckoned as if so many plain steps came first, so that luck moves it little. */
static const double PLAIN_STEPS = 4;

Speculator speculator_open(Drafter *drafter, Stepper *stepper) {
    int most = stepper->bundle->context;
    Draft draft = {0, NEW(int32_t, most), NEW(int32_t, most), NEW(double, most),
                   stepper->bundle->has_state};
    return (Speculator){drafter, stepper, draft, .delivered = 2, .promised = 2};
}

/* No guess may reach past the end of a short text. */
int room_to_verify(const Stepper *stepper) {
    int rows = 1;
    for (int index = 0; index < stepper->bundle->program_count; index++) {
        const Program *program = &stepper->bundle->programs[index];
        if (program->kind == VERIFY && stepper->cached <= program->past)
            rows = MAX(rows, MIN(program->rows, program->context - stepper->cached));
    }
    int limit = stepper->bundle->limit;
    return limit && !stepper->is_long ? MIN(rows, limit - stepper->cached) : rows;
}

double step_cost(const Stepper *stepper, int rows) {
    const Program *program = cheapest(stepper->bundle, stepper->cached, rows);
    return program ? program_cost(program, rows) : INFINITY;
}

/* A reply is quickest if each step gains the most over what its time is worth at that `rate`. */
static int rows_that_pay(const Speculator *speculator, int lag, double rate) {
    double honesty = speculator->delivered / MAX(speculator->promised, 1e-6), gain = 0;
    double highest = -INFINITY;
    int best = 1;
    for (int rows = 1; rows <= speculator->drafted; rows++) {
        if (rows > 1) gain += speculator->draft.chances[rows - 1];
        double worth = honesty * gain - rate * step_cost(speculator->stepper, lag + rows);
        if (worth > highest) best = rows, highest = worth;
    }
    return best;
}

/* Leaves row 0, its first child, that one's first child, and so on. */
static void keep_first_line(Draft *draft) {
    int count = draft->count;
    draft->count = 1;
    for (int row = 1, last = 0; row < count; row++) {
        if (draft->parents[row] != last) continue;
        draft_add(draft, draft->tokens[row], draft->count - 1, draft->chances[row]);
        last = row;
    }
}

static void start_draft(Draft *draft, Text text) {
    draft->count = 0;
    draft_add(draft, text.tokens[text.count - 1], -1, 1);
}

/* Takes in the tokens of the last step. */
static double rate_so_far(Speculator *speculator, Text text) {
    double plain = step_cost(speculator->stepper, 1);
    int gained = speculator->known ? text.count - speculator->known : 0;
    speculator->tokens = MEMORY_OF_RATE * speculator->tokens + gained;
    speculator->known = text.count;
    double rate = (speculator->tokens + PLAIN_STEPS) / (speculator->time + PLAIN_STEPS * plain);
    return MAX(rate, 1 / plain);
}

const Draft *speculator_propose(Speculator *speculator, Text text, int most_tokens) {
    Drafter *drafter = speculator->drafter;
    Draft *draft = &speculator->draft;
    start_draft(draft, text);
    if (!drafter) return draft;
    const Stepper *stepper = speculator->stepper;
    int lag = text.count - 1 - stepper->cached; /* known tokens that will go before the draft */
    int rows = most_tokens > 1 ? MAX(1, room_to_verify(stepper) - lag) : 1;
    Outlook outlook = {rate_so_far(speculator, text), .most_tokens = most_tokens};
    speculator->time *= MEMORY_OF_RATE;
    for (;; start_draft(draft, text)) {
        drafter->draft(drafter, text, rows, draft);
        if (draft->is_line) keep_first_line(draft);
        speculator->drafted = draft->count;
        if (drafter->gives_chances) draft->count = rows_that_pay(speculator, lag, outlook.rate);
        if (!drafter->improve || rows == 1) break;
        int used = lag + draft->count;
        double dearer = step_cost(stepper, used + 1) - step_cost(stepper, used);
        outlook.row_price = draft->count < rows ? outlook.rate * dearer : draft->chances[rows - 1];
        double spent = drafter->improve(drafter, text, draft, outlook);
        if (!spent) break;
        speculator->time += spent;
    }
    speculator->time += step_cost(stepper, lag + draft->count);
    return draft;
}

void speculator_observe(Speculator *speculator, Text text, int first_token) {
    const Draft *draft = &speculator->draft;
    if (!speculator->drafter) return;
    speculator->drafter->observe(speculator->drafter, text, draft, &speculator->stepper->logits);
    /* The first token also scores the guesses that were left unchecked. */
    double promised = 0;
    bool delivered = false;
    for (int row = 1; row < speculator->drafted; row++) {
        if (draft->parents[row] != 0) continue;
        promised += draft->chances[row];
        delivered |= draft->tokens[row] == first_token;
    }
    speculator->promised = MEMORY * speculator->promised + promised;
    speculator->delivered = MEMORY * speculator->delivered + delivered;
}
