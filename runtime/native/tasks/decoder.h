/* Generating tokens: prefill what the cache lacks, then step, with or without drafts. */
#ifndef RUNNER_DECODER_H
#define RUNNER_DECODER_H

#include <stdatomic.h>

#include "npuc.h"
#include "tasks/images.h"
#include "tasks/penalties.h"
#include "tasks/sampler.h"
#include "tasks/speculation.h"

enum { MOST_TOP_LOGPROBS = 20 };

typedef struct {
    Text prompt, stop_tokens;
    npuc_settings settings;
    Drafter *drafter; /* or NULL */
    Shown shown;
    struct Guide *guide; /* or NULL */
} Request;

typedef struct {
    int token;
    float logit;
    npuc_ending ending;
} Chosen;

typedef struct {
    Stepper stepper;
    const atomic_bool *is_cancelled;
    int32_t *text; /* the cache holds its first `stepper.cached` tokens */
    int known;     /* how many of them are those of the last prompt and its reply */
    /* For each of those, a digest of all else that its entries were made from, or 0: an image's
     * pixels, and the `origin` that the conversation then had. Only equal ones are reused. */
    uint64_t *origins, origin;
    Gallery gallery;
    float *logits; /* of each token in `text` that was generated */
    /* For one step's rows. */
    int32_t *positions, *parents;
    int *path;
    bool *is_followed;
    uint32_t *allowed;
    /* Of the reply under way. A step may choose several tokens, which are given out one by one. */
    Request request;
    Sampler sampler;
    Penalties penalties;
    Speculator speculator;
    int length, given, reused;
    npuc_ending ending;
} Decoder;

Decoder decoder_open(Bundle *bundle, const atomic_bool *is_cancelled);

/* This and the calls after it allocate from the reply's heap. */
void decoder_begin(Decoder *decoder, const Request *request);

/* Returns the row of the last logits that follows the prompt, or -1 if it was cancelled first. */
int decoder_read_prompt(Decoder *decoder);

/* Reads the prompt, if that is still to do. A draft only saves steps where it guessed the same. */
Chosen decoder_next(Decoder *decoder);

#endif
