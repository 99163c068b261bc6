#include "sampler.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "report.h"

/* Below this share of the best token's weight, a token adds nothing to a sum of doubles. */
static const double LOG_OF_NEGLIGIBLE = -60;
enum { SHORT_LIST = 128 };

int best_token(const float *logits, int vocabulary) {
    int best = 0;
    float highest = logits[0];
    bool has_nan = false;
    for (int token = 0; token < vocabulary; token++) {
        if (logits[token] <= highest) continue;
        has_nan |= isnan(logits[token]);
        best = token, highest = logits[token];
    }
    require(!has_nan && isfinite(highest), "logits", "the model's logits are not finite");
    return best;
}

static int by_falling_logit(const void *first, const void *second) {
    const Candidate *a = first, *b = second;
    return a->logit != b->logit ? (a->logit < b->logit ? 1 : -1) : a->token - b->token;
}

int likeliest_tokens(const float *logits, int vocabulary, float least, int most, Candidate *kept) {
    int count = 0;
    if (most > SHORT_LIST) {
        for (int token = 0; token < vocabulary; token++)
            if (logits[token] >= least) kept[count++] = (Candidate){token, logits[token], 0};
        qsort(kept, count, sizeof *kept, by_falling_logit);
        return MIN(count, most);
    }
    for (int token = 0; token < vocabulary; token++) {
        float logit = logits[token];
        if (!(logit >= least) || (count == most && logit <= kept[most - 1].logit)) continue;
        int place = count < most ? count++ : most - 1;
        for (; place > 0 && kept[place - 1].logit < logit; place--) kept[place] = kept[place - 1];
        kept[place] = (Candidate){token, logit, 0};
    }
    return count;
}

/* From 0 up to 1. */
static double draw(Sampler *sampler) {
    const unsigned __int128 multiplier =
        (unsigned __int128)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645;
    unsigned __int128 state = sampler->state = sampler->state * multiplier + sampler->increment;
    uint64_t folded = (uint64_t)(state >> 64) ^ (uint64_t)state;
    unsigned turn = state >> 122;
    return ((folded >> turn | folded << (-turn & 63)) >> 11) * 0x1p-53;
}

int sample(Sampler *sampler, const float *logits, int vocabulary) {
    int best = best_token(logits, vocabulary), count = vocabulary;
    if (sampler->temperature == 0) return best;
    Candidate *candidates = NEW(Candidate, vocabulary);
    if (sampler->top_k || sampler->top_p < 1) {
        float least = fmax(logits[best] + LOG_OF_NEGLIGIBLE * sampler->temperature, -0x1p127);
        int most = sampler->top_k ? MIN(sampler->top_k, vocabulary) : vocabulary;
        count = likeliest_tokens(logits, vocabulary, MIN(least, logits[best]), most, candidates);
    } else {
        for (int token = 0; token < count; token++)
            candidates[token] = (Candidate){token, logits[token], 0};
    }
    /* Each weight becomes the running total. */
    double total = 0;
    for (int at = 0; at < count; at++) {
        total += exp(((double)candidates[at].logit - logits[best]) / sampler->temperature);
        candidates[at].weight = total;
    }
    int last = 0, chosen = 0;
    while (last < count - 1 && candidates[last].weight < sampler->top_p * total) last++;
    double drawn = draw(sampler) * candidates[last].weight;
    while (chosen < last && candidates[chosen].weight <= drawn) chosen++;
    int token = candidates[chosen].token;
    free(candidates);
    return token;
}
