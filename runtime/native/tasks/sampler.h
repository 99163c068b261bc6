/* Choosing a token from logits. */
#ifndef RUNNER_SAMPLER_H
#define RUNNER_SAMPLER_H

#include "core/logits.h"
#include "npuc.h"

typedef struct {
    unsigned __int128 state, increment; /* of PCG64, which is NumPy's generator */
    struct Workspace *workspace;        /* NULL at first; serves one temperature and vocabulary */
} Sampler;

/* Chooses from the row that `logits` is turned to. It draws one random number a token, so a seed's
 * text doesn't depend on how steps were cut. */
int sample(Sampler *sampler, const npuc_settings *settings, const Logits *logits);

/* Starts the generator as `numpy.random.default_rng(seed)` does. */
void sampler_seed(Sampler *sampler, uint64_t seed);

#endif
