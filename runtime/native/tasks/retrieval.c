/* Grows the likeliest tree from three sources: earlier places in the text that end in the same
 * tokens, the model's predictions after those tokens, and its commonest predictions. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "system/report.h"
#include "tasks/draft.h"

enum { LONGEST_MATCH = 8, LATEST_MATCHES = 8, KEPT_PREDICTIONS = 6 };
enum { TABLE_BITS = 14, NO_TOKEN = -1 };

/* How often the text goes on as it did before, by the number of tokens that match. */
static const double REPEAT_CHANCE[LONGEST_MATCH + 1] = {0, .25, .5, .68, .78, .84, .88, .91, .94};
/* How far to trust a prediction made after the same last token, and after the same last two. */
static const double RECYCLED_TRUST[2] = {0.4, 0.6};
static const double COMMON_TRUST = 0.5;
/* Beside a draft model, which mostly sees a repeat itself, a match counts for less. */
static const double SECOND_OPINION = 0.4;
static const float LOGIT_MARGIN = 4;

typedef struct {
    int before, token, count;
    Candidate next[KEPT_PREDICTIONS];
} Recycled;

typedef struct {
    int token, parent;
    double chance;
} Guess;

typedef struct {
    Guess *items;
    int count;
} Guesses;

typedef struct {
    Drafter drafter;
    int predicted;
    Recycled predictions[1 << TABLE_BITS]; /* a newer one takes the slot of one that collides */
    Guesses common;
} Retrieval;

static Recycled *slot_for(Retrieval *self, int before, int token) {
    uint64_t pair = (uint64_t)(uint32_t)before << 32 | (uint32_t)token;
    return &self->predictions[pair * 0x9E3779B97F4A7C15 >> (64 - TABLE_BITS)];
}

static void add_chance(Guesses *guesses, int token, double chance) {
    int at = 0;
    while (at < guesses->count && guesses->items[at].token != token) at++;
    if (at == guesses->count) *APPEND(guesses->items, guesses->count) = (Guess){.token = token};
    guesses->items[at].chance += chance;
    /* Keeps them in falling order while chances only grow, as the common tokens' do. */
    for (Guess *items = guesses->items; at > 0 && items[at].chance > items[at - 1].chance; at--) {
        Guess risen = items[at];
        items[at] = items[at - 1];
        items[at - 1] = risen;
    }
}

static void blend(Guesses *guesses, const Candidate *shares, int count, double trust) {
    for (int at = 0; at < guesses->count; at++) guesses->items[at].chance *= 1 - trust;
    for (int at = 0; at < count; at++)
        add_chance(guesses, shares[at].token, trust * shares[at].weight);
}

/* The last tokens of the text, were it to go through `row`: the latest first. */
static int context_of(Text text, const Draft *draft, int row, int32_t *context) {
    int length = 0;
    for (; row > 0 && length < LONGEST_MATCH; row = draft->parents[row])
        context[length++] = draft->tokens[row];
    for (int place = text.count - 1; place >= 0 && length < LONGEST_MATCH; place--)
        context[length++] = text.tokens[place];
    return length;
}

static int match_before(Text text, int place, const int32_t *context, int length) {
    int matched = 0;
    while (matched < MIN(length, place) && text.tokens[place - 1 - matched] == context[matched])
        matched++;
    return matched;
}

/* Blends in what lately followed `length` tokens of the context. */
static void blend_followers(Guesses *guesses, Text text, const int32_t *context, int length,
                            double trust) {
    Candidate followers[LATEST_MATCHES];
    int count = 0;
    for (int place = text.count - 1; place > 0 && count < LATEST_MATCHES; place--)
        if (match_before(text, place, context, length) == length)
            followers[count++].token = text.tokens[place];
    for (int at = 0; at < count; at++) followers[at].weight = 1.0 / count;
    if (count) blend(guesses, followers, count, trust);
}

static void blend_earlier_predictions(Guesses *guesses, Retrieval *self, const int32_t *context,
                                      int length, int rows) {
    for (int at = 0; at < MIN(rows, self->common.count); at++) {
        const Guess *common = &self->common.items[at];
        add_chance(guesses, common->token, COMMON_TRUST * common->chance / self->predicted);
    }
    for (int depth = 0; depth < MIN(2, length); depth++) {
        int before = depth ? context[1] : NO_TOKEN;
        const Recycled *known = slot_for(self, before, context[0]);
        if (known->count && known->before == before && known->token == context[0])
            blend(guesses, known->next, known->count, RECYCLED_TRUST[depth]);
    }
}

static Guesses next_tokens(Retrieval *self, Text text, const Draft *draft, int row, int rows,
                           const Prediction *given) {
    int32_t context[LONGEST_MATCH];
    int length = context_of(text, draft, row, context), longest = 0;
    for (int place = 1; place < text.count; place++) {
        int matched = match_before(text, place, context, length);
        longest = MAX(longest, matched);
    }
    Guesses guesses = {0};
    double repeats = REPEAT_CHANCE[longest];
    if (given) {
        blend(&guesses, given->next, given->count, 1);
        repeats *= SECOND_OPINION * repeats;
    } else {
        blend_earlier_predictions(&guesses, self, context, length, rows);
        /* The shortest match offers more branches, and the longest is the surest. */
        if (longest > 1) blend_followers(&guesses, text, context, 1, REPEAT_CHANCE[1]);
    }
    if (longest) blend_followers(&guesses, text, context, longest, repeats);
    return guesses;
}

void retrieval_grow(Drafter *retrieval, Text text, int rows, Draft *draft, Ask *ask,
                    const Drafter *asked) {
    Guesses waiting = {0};
    for (int row = 0; draft->count < rows; row++) {
        const Prediction *given = ask ? ask(asked, draft, row) : NULL;
        Guesses next = next_tokens((Retrieval *)retrieval, text, draft, row, rows, given);
        if (draft->is_line)
            for (int at = 0; at < waiting.count; at++) waiting.items[at].chance = 0;
        for (int at = 0; at < next.count; at++)
            *APPEND(waiting.items, waiting.count) =
                (Guess){next.items[at].token, row, draft->chances[row] * next.items[at].chance};
        release(next.items);
        Guess *best = NULL;
        for (int at = 0; at < waiting.count; at++)
            if (waiting.items[at].chance > (best ? best->chance : 0)) best = &waiting.items[at];
        if (!best) break;
        draft_add(draft, best->token, best->parent, best->chance);
        best->chance = 0;
    }
    release(waiting.items);
}

static void propose(Drafter *drafter, Text text, int rows, Draft *draft) {
    retrieval_grow(drafter, text, rows, draft, NULL, NULL);
}

Prediction predict(const Logits *logits, double temperature, int most) {
    Prediction made = {0};
    float highest = logits->highest;
    made.count = logits_likeliest(logits, highest - LOGIT_MARGIN, most, made.next);
    double total = 0;
    for (int at = 0; at < made.count; at++)
        total += made.next[at].weight = exp((made.next[at].logit - highest) / temperature);
    for (int at = 0; at < made.count; at++) made.next[at].weight /= total;
    return made;
}

static void observe(Drafter *drafter, Text text, const Draft *checked, Logits *logits) {
    Retrieval *self = (Retrieval *)drafter;
    /* Last row first, so that where rows share a context the likeliest has the last word. */
    for (int row = checked->count - 1; row >= 0; row--) {
        logits_turn_to(logits, row, NULL);
        Prediction made = predict(logits, 1, KEPT_PREDICTIONS);
        int32_t context[LONGEST_MATCH];
        int length = context_of(text, checked, row, context);
        for (int depth = 0; depth < MIN(2, length); depth++) {
            int before = depth ? context[1] : NO_TOKEN;
            Recycled *slot = slot_for(self, before, context[0]);
            slot->before = before, slot->token = context[0], slot->count = made.count;
            memcpy(slot->next, made.next, sizeof slot->next);
        }
        for (int at = 0; at < made.count; at++)
            add_chance(&self->common, made.next[at].token, made.next[at].weight);
        self->predicted++;
    }
}

Drafter *retrieval_create(void) {
    Retrieval *self = NEW(Retrieval, 1);
    self->drafter = (Drafter){propose, observe, .gives_chances = true};
    return &self->drafter;
}
