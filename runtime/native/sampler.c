/* Top-k and top-p rank tokens by falling logit, and then by rising id. Nothing is sorted for that:
 * one pass adds the tokens up in narrow bands of logit, and only the band in which a cut or the
 * draw falls is looked into. */
#include "sampler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "report.h"

enum { BANDS = 4096, CODES = 1 << 16 };

/* These three are logarithms of weights. A token this far below the best adds nothing to a sum. */
static const double NEGLIGIBLE = 50;
/* The best token may move this far from the reference before doubles run out of range. */
static const double FURTHEST_DRIFT = 300;
static const double LIGHTEST = -700;
/* Bands cover at most this many logits, and the last takes whatever is lower. */
static const double WIDEST_SPAN = 64;

typedef struct {
    double weight, count;
} Sum;

typedef struct Workspace {
    /* A weight is exp((logit - reference) / temperature). The reference seldom moves, so the weight
     * of a 16-bit code is worked out once, for this `encoding`, and is 0 until then. */
    double temperature, reference, known[CODES];
    Buffer encoding;
    /* Of the row in hand. */
    const Logits *logits;
    float least_peak, bands_a_logit;
    Sum bands[BANDS];
    uint16_t *band_of; /* each token's, in blocks that reach `least_peak` */
    double *weight_through; /* each block */
    Candidate *candidates;
} Workspace;

/* From 0 up to 1. */
static double draw(Sampler *sampler) {
    const unsigned __int128 multiplier =
        (unsigned __int128)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645;
    unsigned __int128 state = sampler->state = sampler->state * multiplier + sampler->increment;
    uint64_t folded = (uint64_t)(state >> 64) ^ (uint64_t)state;
    unsigned turn = state >> 122;
    return ((folded >> turn | folded << (-turn & 63)) >> 11) * 0x1p-53;
}

static void move_reference(Workspace *work, float logit) {
    memset(work->known, 0, sizeof work->known);
    work->reference = logit;
}

static Workspace *workspace_for(Sampler *sampler, const Logits *logits) {
    Workspace *work = sampler->workspace;
    if (!work) {
        work = sampler->workspace = NEW(Workspace, 1);
        work->temperature = sampler->temperature;
        work->band_of = NEW(uint16_t, logits->blocks * BLOCK);
        work->weight_through = NEW(double, logits->blocks);
        work->candidates = NEW(Candidate, logits->blocks * BLOCK);
    }
    const Buffer *now = logits->buffer, *before = &work->encoding;
    if (!work->logits || now->dtype != before->dtype || now->scale != before->scale ||
        now->offset != before->offset ||
        fabs(logits->highest - work->reference) > FURTHEST_DRIFT * work->temperature) {
        move_reference(work, logits->highest);
        work->encoding = *now;
    }
    work->logits = logits;
    work->least_peak = fmax(logits->highest - NEGLIGIBLE * work->temperature, -0x1p127);
    return work;
}

void sampler_close(Sampler *sampler) {
    Workspace *work = sampler->workspace;
    if (!work) return;
    free(work->band_of);
    free(work->weight_through);
    free(work->candidates);
    free(work);
    sampler->workspace = NULL;
}

static double weight_of(const Workspace *work, float logit) {
    if (logit == -INFINITY) return 0;
    double power = (logit - work->reference) / work->temperature;
    return exp(MAX(power, LIGHTEST));
}

static void weigh(Workspace *work, int block, float reals[BLOCK], double weights[BLOCK]) {
    const Logits *logits = work->logits;
    logits_read(logits, block, reals);
    if (logits->buffer->item_bytes != 2) {
        for (int at = 0; at < BLOCK; at++) weights[at] = weight_of(work, reals[at]);
        return;
    }
    const uint16_t *codes = (const uint16_t *)logits->buffer->data + logits->start + block * BLOCK;
    bool is_plain = logits_are_plain(logits, block);
    float unedited[BLOCK];
    if (!is_plain)
        buffer_load(logits->buffer, logits->start + block * BLOCK,
                    MIN(BLOCK, logits->vocabulary - block * BLOCK), unedited);
    for (int at = 0; at < BLOCK; at++) {
        if (!is_plain && (reals[at] == -INFINITY || reals[at] != unedited[at])) {
            weights[at] = weight_of(work, reals[at]);
            continue;
        }
        double *known = &work->known[codes[at]];
        if (!(*known > 0)) *known = weight_of(work, reals[at]);
        weights[at] = *known;
    }
}

/* With no cut, the draw goes through the tokens in the order of their ids. */
static int draw_from_all(Workspace *work, double share) {
    const Logits *logits = work->logits;
    float reals[BLOCK];
    double weights[BLOCK], total = 0;
    for (int block = 0; block < logits->blocks; block++) {
        if (logits->peaks[block] >= work->least_peak) {
            weigh(work, block, reals, weights);
            double sums[4] = {0};
            for (int at = 0; at < BLOCK; at += 4)
                for (int lane = 0; lane < 4; lane++) sums[lane] += weights[at + lane];
            total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }
        work->weight_through[block] = total;
    }
    int block = 0, chosen = 0;
    double left = share * total;
    while (work->weight_through[block] <= left && work->weight_through[block] < total) block++;
    if (block) left -= work->weight_through[block - 1];
    weigh(work, block, reals, weights);
    for (int at = 0; at < BLOCK && left >= 0; left -= weights[at++])
        if (weights[at] > 0) chosen = at;
    return block * BLOCK + chosen;
}

static inline int band_at(float highest, float bands_a_logit, float logit) {
    float depth = (highest - logit) * bands_a_logit;
    return (int)MIN(depth, BANDS - 1.0f);
}

static int band_of_peak(const Workspace *work, int block) {
    return band_at(work->logits->highest, work->bands_a_logit, work->logits->peaks[block]);
}

/* The best `top_k` tokens are no lower than the best `top_k` peaks, so lower blocks are left out. */
static void skip_below_top(Workspace *work, int top_k) {
    const Logits *logits = work->logits;
    int peaks_in[BANDS] = {0}, deepest = 0;
    for (int block = 0; block < logits->blocks; block++) peaks_in[band_of_peak(work, block)]++;
    for (int found = peaks_in[0]; found < top_k; found += peaks_in[deepest]) deepest++;
    float least = logits->highest;
    for (int block = 0; block < logits->blocks; block++)
        if (band_of_peak(work, block) <= deepest) least = MIN(least, logits->peaks[block]);
    work->least_peak = MAX(work->least_peak, least);
}

static Sum fill_bands(Workspace *work, int top_k) {
    const Logits *logits = work->logits;
    const Buffer *buffer = logits->buffer;
    double span = MIN(NEGLIGIBLE * work->temperature, WIDEST_SPAN);
    if (buffer->is_quantized) span = MIN(span, buffer->scale * (double)CODES);
    const float highest = logits->highest;
    const float bands_a_logit = work->bands_a_logit = MIN(BANDS / span, 0x1p100);
    if (top_k && top_k < logits->blocks) skip_below_top(work, top_k);

    memset(work->bands, 0, sizeof work->bands);
    for (int block = 0; block < logits->blocks; block++) {
        if (logits->peaks[block] < work->least_peak) continue;
        float reals[BLOCK];
        double weights[BLOCK];
        weigh(work, block, reals, weights);
        uint16_t *bands = work->band_of + block * BLOCK;
        for (int at = 0; at < BLOCK; at++) bands[at] = band_at(highest, bands_a_logit, reals[at]);
        for (int at = 0; at < BLOCK; at++) {
            work->bands[bands[at]].weight += weights[at];
            work->bands[bands[at]].count += 1;
        }
    }
    Sum all = {0};
    for (int band = 0; band < BANDS; band++) {
        all.weight += work->bands[band].weight;
        all.count += work->bands[band].count;
    }
    return all;
}

/* Puts a band's tokens in `candidates`, and returns their count. */
static int gather(Workspace *work, uint16_t band) {
    const Logits *logits = work->logits;
    int count = 0;
    for (int block = 0; block < logits->blocks; block++) {
        if (logits->peaks[block] < work->least_peak) continue;
        const uint16_t *bands = work->band_of + block * BLOCK;
        uint16_t found = 0;
        for (int at = 0; at < BLOCK; at++) found += bands[at] == band;
        if (!found) continue;
        float reals[BLOCK];
        logits_read(logits, block, reals);
        for (int at = 0; found; at++) {
            if (bands[at] != band) continue;
            found--;
            if (reals[at] > -INFINITY)
                work->candidates[count++] =
                    (Candidate){block * BLOCK + at, reals[at], weight_of(work, reals[at])};
        }
    }
    return count;
}

static bool reaches(Sum sum, Sum goal) {
    return sum.weight >= goal.weight || sum.count >= goal.count;
}

static Sum plus(Sum a, Sum b) { return (Sum){a.weight + b.weight, a.count + b.count}; }

static void swap(Candidate *a, Candidate *b) {
    Candidate held = *a;
    *a = *b;
    *b = held;
}

/* The token at which the ranking first reaches the goal's weight or its count, or else the last.
 * Its `weight` is the total so far. */
static Candidate token_reaching(Workspace *work, Sum goal) {
    Sum before = {0}, through = {0};
    int chosen = 0;
    for (int band = 0; band < BANDS && !(through.count && reaches(through, goal)); band++) {
        if (!(work->bands[band].weight > 0)) continue;
        before = through;
        through = plus(through, work->bands[chosen = band]);
    }
    /* Quickselect: those that rank above a pivot go to the front, and one side is kept. */
    Candidate *items = work->candidates, found = {0};
    for (int count = gather(work, chosen); count > 0;) {
        swap(&items[count / 2], &items[count - 1]);
        Candidate pivot = items[count - 1];
        Sum above = before;
        int front = 0;
        for (int at = 0; at < count - 1; at++) {
            if (items[at].logit < pivot.logit ||
                (items[at].logit == pivot.logit && items[at].token > pivot.token))
                continue;
            above = plus(above, (Sum){items[at].weight, 1});
            swap(&items[at], &items[front++]);
        }
        if (front && reaches(above, goal)) {
            count = front;
            continue;
        }
        before = plus(above, (Sum){pivot.weight, 1});
        found = (Candidate){pivot.token, pivot.logit, before.weight};
        if (reaches(before, goal)) break;
        items += front;
        count -= front + 1;
    }
    return found;
}

int sample(Sampler *sampler, const Logits *logits) {
    if (sampler->temperature == 0) return logits_best(logits);
    Workspace *work = workspace_for(sampler, logits);
    if (!sampler->top_k && sampler->top_p == 1) return draw_from_all(work, draw(sampler));
    Sum all = fill_bands(work, sampler->top_k);
    /* Top-p can fall exactly between tokens that tie for first. Weights of 1 add up exactly. */
    if (work->bands[0].count > 1 && work->reference != logits->highest) {
        move_reference(work, logits->highest);
        all = fill_bands(work, sampler->top_k);
    }
    double kept = all.weight;
    if (sampler->top_k && sampler->top_k < all.count)
        kept = token_reaching(work, (Sum){INFINITY, sampler->top_k}).weight;
    if (sampler->top_p < 1)
        kept = token_reaching(work, (Sum){sampler->top_p * kept, INFINITY}).weight;
    return token_reaching(work, (Sum){nextafter(draw(sampler) * kept, INFINITY), INFINITY}).token;
}
