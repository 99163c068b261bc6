/* A small model that guesses for a large one. It is a bundle within the large one's. */
#ifndef NPUC_DRAFT_MODEL_H
#define NPUC_DRAFT_MODEL_H

#include "tasks/decoder.h"

#define DRAFT_FOLDER "draft"
#define DRAFT_MANIFEST DRAFT_FOLDER "/manifest.json"

typedef struct DraftModel DraftModel;

/* Fails unless the two fit together. */
void draft_model_check(const Bundle *draft, const Bundle *model);

/* For one conversation, whose text the draft's cache then follows by itself. */
DraftModel *draft_model_open(Bundle *draft, Decoder *decoder);

/* For one reply, which is sampled at this temperature. */
Drafter *draft_model_drafter(DraftModel *draft, double temperature);

#endif
