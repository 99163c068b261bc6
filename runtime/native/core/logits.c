/* Loops of BLOCK turns are written so that compilers vectorize them at -O2, on any processor. */
#include "core/logits.h"

#include <math.h>
#include <stdlib.h>

#include "system/report.h"

enum { LANES = 8, WORD_BITS = 32, CODES_AHEAD = 1024 };

Logits logits_open(int vocabulary) {
    int blocks = (vocabulary + BLOCK - 1) / BLOCK;
    return (Logits){vocabulary, blocks, .changes_before = NEW(int, blocks + 1),
                    .peaks = NEW(float, blocks)};
}

float logits_unedited(const Logits *logits, int row, int token) {
    float real;
    buffer_load(logits->buffer, (size_t)(logits->first_row + row) * logits->vocabulary + token, 1,
                &real);
    return real;
}

bool logits_are_plain(const Logits *logits, int block) {
    const uint32_t *allowed = logits->edits.allowed;
    const int *before = logits->changes_before + block, word = block * (BLOCK / WORD_BITS);
    return (block + 1) * BLOCK <= logits->vocabulary &&
           (!logits->edits.change_count || before[0] == before[1]) &&
           (!allowed || (allowed[word] & allowed[word + 1]) == UINT32_MAX);
}

const uint16_t *logits_codes(const Logits *logits, int block) {
    if (logits->buffer->dtype != UINT16 || !logits_are_plain(logits, block)) return NULL;
    return (const uint16_t *)logits->buffer->data + logits->start + block * BLOCK;
}

void logits_read(const Logits *logits, int block, float reals[BLOCK]) {
    const uint16_t *codes = logits_codes(logits, block);
    if (codes) {
        const float scale = logits->buffer->scale, offset = logits->buffer->offset;
        for (int at = 0; at < BLOCK; at++) reals[at] = (codes[at] + offset) * scale;
        return;
    }
    int first = block * BLOCK, count = MIN(BLOCK, logits->vocabulary - first);
    buffer_load(logits->buffer, logits->start + first, count, reals);
    const Edits *edits = &logits->edits;
    const int *before = logits->changes_before + block;
    for (int at = before[0]; edits->change_count && at < before[1]; at++)
        reals[edits->changes[at].token - first] = edits->changes[at].logit;
    for (int token = first; edits->allowed && token < first + count; token++)
        if (!(edits->allowed[token / WORD_BITS] >> token % WORD_BITS & 1))
            reals[token - first] = -INFINITY;
    for (int at = count; at < BLOCK; at++) reals[at] = -INFINITY;
}

/* A block that holds a NaN gets INFINITY. */
static float peak_of(const Logits *logits, int block) {
    const uint16_t *codes = logits_codes(logits, block);
    if (codes) {
        /* What an NPU wrote is in no cache. A block is two lines. */
        __builtin_prefetch((void *)((uintptr_t)codes + 2 * CODES_AHEAD));
        __builtin_prefetch((void *)((uintptr_t)codes + 2 * CODES_AHEAD + BLOCK));
        uint16_t peak = 0;
        for (int at = 0; at < BLOCK; at++) peak = MAX(peak, codes[at]);
        return (peak + logits->buffer->offset) * logits->buffer->scale;
    }
    float reals[BLOCK];
    logits_read(logits, block, reals);
    int nans = 0;
    for (int at = 0; at < BLOCK; at++) nans += reals[at] != reals[at];
    for (int at = LANES; at < BLOCK; at += LANES)
        for (int lane = 0; lane < LANES; lane++) reals[lane] = MAX(reals[lane], reals[at + lane]);
    for (int lane = 1; lane < LANES; lane++) reals[0] = MAX(reals[0], reals[lane]);
    return nans ? INFINITY : reals[0];
}

void logits_turn_to(Logits *logits, int row, const Edits *edits) {
    logits->start = (size_t)(logits->first_row + row) * logits->vocabulary;
    logits->edits = edits ? *edits : (Edits){0};
    for (int block = 0, at = 0; logits->edits.change_count && block <= logits->blocks; block++) {
        while (at < edits->change_count && edits->changes[at].token < block * BLOCK) at++;
        logits->changes_before[block] = at;
    }
    float highest = -INFINITY;
    for (int block = 0; block < logits->blocks; block++) {
        float peak = logits->peaks[block] = peak_of(logits, block);
        highest = MAX(highest, peak);
    }
    require(isfinite(highest), "logits", "the model's logits are not finite");
    logits->highest = highest;
}

int logits_best(const Logits *logits) {
    Candidate best;
    logits_likeliest(logits, logits->highest, 1, &best);
    return best.token;
}

double logits_log_total(const Logits *logits) {
    const float least = logits->highest - 30; /* a million such tokens add a ten-millionth */
    double total = 0;
    for (int block = 0; block < logits->blocks; block++) {
        if (logits->peaks[block] < least) continue;
        float reals[BLOCK];
        logits_read(logits, block, reals);
        for (int at = 0; at < BLOCK; at++)
            if (reals[at] >= least) total += expf(reals[at] - logits->highest);
    }
    return logits->highest + log(total);
}

int logits_likeliest(const Logits *logits, float least, int most, Candidate *kept) {
    int count = 0;
    for (int block = 0; block < logits->blocks; block++) {
        if (logits->peaks[block] < least) continue;
        float reals[BLOCK];
        logits_read(logits, block, reals);
        for (int at = 0; at < BLOCK; at++) {
            if (reals[at] < least) continue;
            int place = count < most ? count++ : most - 1;
            for (; place > 0 && kept[place - 1].logit < reals[at]; place--)
                kept[place] = kept[place - 1];
            kept[place] = (Candidate){block * BLOCK + at, reals[at], 0};
            if (count == most) least = nextafterf(kept[most - 1].logit, INFINITY);
        }
    }
    return count;
}
