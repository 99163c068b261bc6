/* Lookahead decoding (Fu, Bailis, Stoica and Zhang, 2024): Jacobi iteration on a window of future
 * tokens, and guesses from the n-grams that it leaves. */
#include <stdlib.h>
#include <string.h>

#include "system/report.h"
#include "tasks/draft.h"

/* How often the latest guess starts right, goes on right, and an older one does as well as that. */
static const double FIRST_CHANCE = 0.3, NEXT_CHANCE = 0.6, OLDER_CHANCE = 0.3;

typedef struct {
    Drafter drafter;
    int ngram, window, gcap;
    int32_t *levels; /* [ngram, window], the oldest first; the last takes a step's results */
    bool has_levels, window_is_drafted;
    int32_t *pool; /* n-grams, one after another, in the order that they were seen */
    size_t pool_tokens;
    int pooled; /* the places in the text whose n-grams are in the pool */
    const int32_t **guesses;
} Lookahead;

static void remember(Lookahead *self, const int32_t *first, int stride) {
    for (int at = 0; at < self->ngram; at++)
        *APPEND(self->pool, self->pool_tokens) = first[at * stride];
}

/* Adds the `gcap` most recent distinct continuations of the draft's first token. */
static void add_guesses(Lookahead *self, Draft *draft, int rows) {
    int found = 0;
    for (size_t end = self->pool_tokens; end > 0 && found < self->gcap; end -= self->ngram) {
        const int32_t *guess = self->pool + end - self->ngram;
        bool is_new = guess[0] == draft->tokens[0];
        for (int other = 0; other < found && is_new; other++)
            is_new = memcmp(guess, self->guesses[other], self->ngram * sizeof *guess) != 0;
        if (is_new) self->guesses[found++] = guess;
    }
    double first = FIRST_CHANCE;
    for (int each = 0; each < found; each++, first *= OLDER_CHANCE)
        for (int at = 1, row = 0; at < self->ngram && draft->count < rows; at++)
            row = draft_add(draft, self->guesses[each][at], row,
                            row ? draft->chances[row] * NEXT_CHANCE : first);
}

static void propose(Drafter *drafter, Text text, int rows, Draft *draft) {
    Lookahead *self = (Lookahead *)drafter;
    int window = self->window, cells = (self->ngram - 1) * window;
    while (self->pooled + self->ngram <= text.count)
        remember(self, text.tokens + self->pooled++, 1);
    if (!window) add_guesses(self, draft, rows);
    self->window_is_drafted = window && rows >= (window + self->gcap) * (self->ngram - 1);
    if (!self->window_is_drafted) return;
    for (int cell = 0; cell < cells && !self->has_levels; cell++) {
        int place = (cell / window + cell % window - window) % text.count;
        self->levels[cell] = text.tokens[place < 0 ? place + text.count : place];
    }
    self->has_levels = true;
    self->levels[0] = draft->tokens[0];
    /* The oldest level is a chain, and each later level's token follows the one above it. */
    for (int cell = 1; cell < cells; cell++)
        draft_add(draft, self->levels[cell], cell < window ? cell - 1 : cell - window, 0);
    add_guesses(self, draft, rows);
}

static void observe(Drafter *drafter, Text text, const Draft *checked, Logits *logits) {
    (void)text;
    Lookahead *self = (Lookahead *)drafter;
    int window = self->window, cells = (self->ngram - 1) * window;
    if (!self->window_is_drafted || checked->count < cells) return;
    for (int column = 0; column < window; column++) {
        logits_turn_to(logits, cells - window + column, NULL);
        self->levels[cells + column] = logits_best(logits);
        remember(self, self->levels + column, window);
    }
    memmove(self->levels, self->levels + window, cells * sizeof *self->levels);
}

Drafter *lookahead_create(int ngram, int window, int gcap) {
    Lookahead *self = NEW(Lookahead, 1);
    *self = (Lookahead){
        .drafter = {propose, observe, .gives_chances = !window},
        .ngram = ngram, .window = window, .gcap = gcap,
        .levels = NEW(int32_t, (size_t)ngram * window),
        .guesses = NEW(const int32_t *, gcap),
    };
    return &self->drafter;
}
