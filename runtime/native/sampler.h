/* Choosing a token from logits, with the same draws as runtime/sampling.py. */
#ifndef RUNNER_SAMPLER_H
#define RUNNER_SAMPLER_H

#include <stdint.h>

/* Temperature, then top-k, then top-p. Temperature 0 is greedy, and top-k 0 is off. */
typedef struct {
    double temperature, top_p;
    int top_k;
    unsigned __int128 state, increment; /* of PCG64, which is NumPy's generator */
} Sampler;

typedef struct {
    int token;
    float logit;
    double weight;
} Candidate;

int best_token(const float *logits, int vocabulary);

/* Keeps the `most` likeliest tokens whose logits reach `least`, best first. Returns their count. */
int likeliest_tokens(const float *logits, int vocabulary, float least, int most, Candidate *kept);

/* Draws one random number a token, so a seed's text doesn't depend on how steps were cut. */
int sample(Sampler *sampler, const float *logits, int vocabulary);

#endif
