/* Top-k and top-p rank tokens by falling logit, and then by rising id. Nothing is sorted for that:
 * one pass adds the tokens up in narrow bands of logit, and only the band in which a cut or the
 * draw falls is looked into. */
#include "tasks/sampler.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "system/report.h"
#include "tasks/settings.h"

/* In the order in which they act. */
const Setting SAMPLING_SETTINGS[] = {
    SETTING(repetition_penalty, 0.01, 100, "from 0.01 to 100"),
    SETTING(presence_penalty, -100, 100, "from -100 to 100"),
    SETTING(frequency_penalty, -100, 100, "from -100 to 100"),
    SETTING(temperature, 0, DBL_MAX, "0 or more"),
    SETTING(top_k, 0, INT32_MAX, "0 or more"),
    SETTING(top_p, DBL_TRUE_MIN, 1, "above 0 and at most 1"),
    SETTING(min_p, 0, 1, "from 0 to 1"),
    {0},
};

enum { BANDS = 4096, CODES = 1 << 16, CODES_A_SWEEP = 32 };
/* With so many blocks to add up, it is quicker to count each code first. */
enum { MANY_BLOCKS = 128 };

/* These three are logarithms of weights. A token this far below the best adds nothing to a sum. */
static const double NEGLIGIBLE = 50;
/* The best token may move this far from the reference before doubles run out of range. */
static const double FURTHEST_DRIFT = 300;
static const double LIGHTEST = -700;
/* Bands cover at most this many logits, and the last takes whatever is lower. */
static const double WIDEST_SPAN = 64;

/* Of some tokens. It is a vector, so that one addition counts a token and its weight. */
typedef double Sum __attribute__((vector_size(16)));
enum { WEIGHT, COUNT };

typedef struct Workspace {
    /* A weight is exp((logit - reference) / temperature). The reference seldom moves, so the weight
     * of a 16-bit code is worked out once, for this `encoding`, and is NaN until then. */
    double temperature, reference, known[CODES];
    Buffer encoding;
    /* Of the row in hand. */
    const Logits *logits;
    float least_peak, bands_a_logit;
    Sum bands[BANDS];
    uint32_t tally[CODES]; /* all 0 between rows */
    double *weight_through; /* the running total, at each block's end */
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

static uint32_t scrambled(uint32_t value, uint32_t *key, uint32_t multiplier) {
    value ^= *key;
    value *= *key *= multiplier;
    return value ^ value >> 16;
}

/* The constants are those of NumPy's SeedSequence, which spreads a seed over the whole state. */
void sampler_seed(Sampler *sampler, uint64_t seed) {
    uint32_t pool[] = {seed, seed >> 32, 0, 0}, key = 0x43B0D7E5;
    for (int at = 0; at < 4; at++) pool[at] = scrambled(pool[at], &key, 0x931E8875);
    for (int from = 0; from < 4; from++) {
        for (int to = 0; to < 4; to++) {
            if (to == from) continue;
            pool[to] = 0xCA01F9DD * pool[to] - 0x4973F715 * scrambled(pool[from], &key, 0x931E8875);
            pool[to] ^= pool[to] >> 16;
        }
    }
    unsigned __int128 wide[2] = {0};
    key = 0x8B51F9DD;
    for (int at = 0; at < 8; at++)
        wide[at / 4] |= (unsigned __int128)scrambled(pool[at % 4], &key, 0x58F38DED)
                        << 32 * (at % 4 ^ 2);
    sampler->increment = wide[1] << 1 | 1;
    sampler->state = sampler->increment + wide[0];
    draw(sampler);
}

static void move_reference(Workspace *work, float logit) {
    memset(work->known, 0xFF, sizeof work->known);
    work->reference = logit;
}

static Workspace *workspace_for(Sampler *sampler, double temperature, const Logits *logits) {
    Workspace *work = sampler->workspace;
    if (!work) {
        work = sampler->workspace = NEW(Workspace, 1);
        work->temperature = temperature;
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

static double weight_of(const Workspace *work, float logit) {
    if (logit == -INFINITY) return 0;
    double power = (logit - work->reference) / work->temperature;
    return exp(MAX(power, LIGHTEST));
}

static double sum_of(const double weights[BLOCK]) {
    double sums[4] = {0};
    for (int at = 0; at < BLOCK; at += 4)
        for (int lane = 0; lane < 4; lane++) sums[lane] += weights[at + lane];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* Gives each of a block's tokens its weight, and returns their sum. */
static double weigh(Workspace *work, int block, double weights[BLOCK]) {
    const Logits *logits = work->logits;
    const Buffer *buffer = logits->buffer;
    size_t first = logits->start + block * BLOCK;
    const uint16_t *codes = buffer->item_bytes == 2 ? (uint16_t *)buffer->data + first : NULL;
    bool is_plain = logits_are_plain(logits, block);
    if (codes && is_plain) {
        double sums[4] = {0};
#pragma GCC unroll 64
        for (int at = 0; at < BLOCK; at++) sums[at % 4] += weights[at] = work->known[codes[at]];
        double sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        if (!isnan(sum)) return sum;
    }
    float reals[BLOCK], unedited[BLOCK];
    logits_read(logits, block, reals);
    if (codes && !is_plain)
        buffer_load(buffer, first, MIN(BLOCK, logits->vocabulary - block * BLOCK), unedited);
    for (int at = 0; at < BLOCK; at++) {
        bool is_code = codes && reals[at] > -INFINITY && (is_plain || reals[at] == unedited[at]);
        double *known = is_code ? &work->known[codes[at]] : &weights[at];
        if (!is_code || isnan(*known)) *known = weight_of(work, reals[at]);
        weights[at] = *known;
    }
    return sum_of(weights);
}

/* With no cut, the draw goes through the tokens in the order of their ids. */
static int draw_from_all(Workspace *work, double share) {
    const Logits *logits = work->logits;
    double weights[BLOCK], total = 0;
    for (int block = 0; block < logits->blocks; block++) {
        if (logits->peaks[block] >= work->least_peak) total += weigh(work, block, weights);
        work->weight_through[block] = total;
    }
    int block = 0, chosen = 0;
    double left = share * total;
    while (work->weight_through[block] <= left && work->weight_through[block] < total) block++;
    if (block) left -= work->weight_through[block - 1];
    weigh(work, block, weights);
    for (int at = 0; at < BLOCK && left >= 0; left -= weights[at++])
        if (weights[at] > 0) chosen = at;
    return block * BLOCK + chosen;
}

static int band_of(const Workspace *work, float logit) {
    float depth = (work->logits->highest - logit) * work->bands_a_logit;
    return MIN(depth, BANDS - 1.0f);
}

static float logit_of(const Workspace *work, int code) {
    return (code + work->encoding.offset) * work->encoding.scale;
}

/* The best `top_k` tokens are no lower than the best `top_k` peaks, so lower blocks are left out.
 */
static void skip_below_top(Workspace *work, int top_k) {
    const Logits *logits = work->logits;
    const float *peaks = logits->peaks;
    int peaks_in[BANDS] = {0}, deepest = 0;
    for (int block = 0; block < logits->blocks; block++) peaks_in[band_of(work, peaks[block])]++;
    for (int found = peaks_in[0]; found < top_k; found += peaks_in[deepest]) deepest++;
    float least = logits->highest;
    for (int block = 0; block < logits->blocks; block++)
        if (band_of(work, peaks[block]) <= deepest) least = MIN(least, peaks[block]);
    work->least_peak = MAX(work->least_peak, least);
}

static void add_tally(Workspace *work) {
    for (int first = 0; first < CODES; first += CODES_A_SWEEP) {
        uint32_t *tally = work->tally + first, any = 0;
        for (int at = 0; at < CODES_A_SWEEP; at++) any |= tally[at];
        if (!any) continue;
        for (int at = 0; at < CODES_A_SWEEP; at++) {
            float logit = logit_of(work, first + at);
            /* A code above the best token's has no tokens, and no band. */
            if (logit > work->logits->highest) break;
            double *known = &work->known[first + at];
            if (isnan(*known)) *known = weight_of(work, logit);
            work->bands[band_of(work, logit)] += (Sum){*known, 1} * (double)tally[at];
        }
        memset(tally, 0, CODES_A_SWEEP * sizeof *tally);
    }
}

static Sum fill_bands(Workspace *work, int top_k) {
    const Logits *logits = work->logits;
    const Buffer *buffer = logits->buffer;
    double span = MIN(NEGLIGIBLE * work->temperature, WIDEST_SPAN);
    if (buffer->is_quantized) span = MIN(span, buffer->scale * (double)CODES);
    work->bands_a_logit = MIN(BANDS / span, 0x1p100);
    if (top_k && top_k < logits->blocks) skip_below_top(work, top_k);

    int live = 0;
    for (int block = 0; block < logits->blocks; block++)
        live += logits->peaks[block] >= work->least_peak;
    memset(work->bands, 0, sizeof work->bands);
    for (int block = 0; block < logits->blocks; block++) {
        if (logits->peaks[block] < work->least_peak) continue;
        const uint16_t *codes = live >= MANY_BLOCKS ? logits_codes(logits, block) : NULL;
        if (codes) {
#pragma GCC unroll 8
            for (int at = 0; at < BLOCK; at++) work->tally[codes[at]]++;
            continue;
        }
        float reals[BLOCK];
        double weights[BLOCK];
        weigh(work, block, weights);
        logits_read(logits, block, reals);
        for (int at = 0; at < BLOCK; at++)
            work->bands[band_of(work, reals[at])] += (Sum){weights[at], 1};
    }
    if (live >= MANY_BLOCKS) add_tally(work);
    Sum all = {0};
    for (int band = 0; band < BANDS; band++) all += work->bands[band];
    return all;
}

/* The least uint16 code that is in this band or a higher one, or CODES if none is. */
static int least_code(const Workspace *work, int band) {
    int low = 0, high = CODES;
    while (low < high) {
        int middle = (low + high) / 2;
        float logit = logit_of(work, middle);
        if (logit > work->logits->highest || band_of(work, logit) <= band)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Puts a band's tokens in `candidates`, and returns their count. */
static int gather(Workspace *work, int band) {
    const Logits *logits = work->logits;
    int count = 0, least = least_code(work, band), end = least_code(work, band - 1);
    const uint16_t width = end - least - 1;
    for (int block = 0; block < logits->blocks; block++) {
        float peak = logits->peaks[block];
        if (peak < work->least_peak || band_of(work, peak) > band) continue;
        const uint16_t *codes = logits_codes(logits, block);
        if (codes) {
            uint16_t found = 0;
            for (int at = 0; at < BLOCK; at++) found += (uint16_t)(codes[at] - least) <= width;
            for (int at = 0; found && end > least; at++) {
                if ((uint16_t)(codes[at] - least) > width) continue;
                work->candidates[count++] = (Candidate){
                    block * BLOCK + at, logit_of(work, codes[at]), work->known[codes[at]]};
                found--;
            }
            continue;
        }
        float reals[BLOCK];
        logits_read(logits, block, reals);
        for (int at = 0; at < BLOCK; at++)
            if (reals[at] > -INFINITY && band_of(work, reals[at]) == band)
                work->candidates[count++] =
                    (Candidate){block * BLOCK + at, reals[at], weight_of(work, reals[at])};
    }
    return count;
}

static bool reaches(Sum sum, Sum goal) {
    return sum[WEIGHT] >= goal[WEIGHT] || sum[COUNT] >= goal[COUNT];
}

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
    for (int band = 0; band < BANDS && !(through[COUNT] && reaches(through, goal)); band++) {
        if (!(work->bands[band][WEIGHT] > 0)) continue;
        before = through;
        through += work->bands[chosen = band];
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
            above += (Sum){items[at].weight, 1};
            swap(&items[at], &items[front++]);
        }
        if (front && reaches(above, goal)) {
            count = front;
            continue;
        }
        before = above + (Sum){pivot.weight, 1};
        found = (Candidate){pivot.token, pivot.logit, before[WEIGHT]};
        if (reaches(before, goal)) break;
        items += front;
        count -= front + 1;
    }
    return found;
}

/* That of the tokens that are at least `min_p` times as likely as the best. */
static double weight_near_best(const Workspace *work, double min_p) {
    const Logits *logits = work->logits;
    double total = 0, least = logits->highest + work->temperature * log(min_p);
    for (int block = 0; block < logits->blocks; block++) {
        if (logits->peaks[block] < MAX(least, work->least_peak)) continue;
        float reals[BLOCK];
        logits_read(logits, block, reals);
        for (int at = 0; at < BLOCK; at++)
            if (reals[at] >= least) total += weight_of(work, reals[at]);
    }
    return total;
}

int sample(Sampler *sampler, const npuc_settings *settings, const Logits *logits) {
    if (settings->temperature == 0) return logits_best(logits);
    Workspace *work = workspace_for(sampler, settings->temperature, logits);
    if (!settings->top_k && settings->top_p == 1 && !settings->min_p)
        return draw_from_all(work, draw(sampler));
    Sum all = fill_bands(work, settings->top_k);
    /* Top-p can fall exactly between tokens that tie for first. Weights of 1 add up exactly. */
    if (work->bands[0][COUNT] > 1 && work->reference != logits->highest) {
        move_reference(work, logits->highest);
        all = fill_bands(work, settings->top_k);
    }
    double kept = all[WEIGHT];
    if (settings->top_k && settings->top_k < all[COUNT])
        kept = token_reaching(work, (Sum){INFINITY, settings->top_k}).weight;
    if (settings->top_p < 1)
        kept = token_reaching(work, (Sum){settings->top_p * kept, INFINITY}).weight;
    if (settings->min_p) kept = fmin(kept, weight_near_best(work, settings->min_p));
    return token_reaching(work, (Sum){nextafter(draw(sampler) * kept, INFINITY), INFINITY}).token;
}
