/* Generating tokens: prefill what the cache lacks, then step, with or without drafts. */
#ifndef RUNNER_DECODER_H
#define RUNNER_DECODER_H

#include "draft.h"
#include "sampler.h"
#include "stepper.h"

typedef struct {
    Text prompt, stop_tokens;
    int max_tokens;
    Sampler sampler;
    Drafter *drafter; /* may be NULL; the generation destroys it */
} Request;

typedef struct {
    Stepper stepper;
    int32_t *text; /* the cache holds its first `stepper.cached` tokens */
    int length;
    /* For one step's rows. */
    int32_t *positions, *parents;
    int *path;
    bool *is_followed;
} Decoder;

Decoder decoder_open(Bundle *bundle);

/* Reports each token as it is chosen. A draft only saves steps where it guessed the same. */
void decoder_generate(Decoder *decoder, Request *request);

#endif
