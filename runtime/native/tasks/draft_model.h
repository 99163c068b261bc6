/* A small model that guesses for a large one. It is a bundle within the large one's. */
#ifndef NPUC_DRAFT_MODEL_H
#define NPUC_DRAFT_MODEL_H

#include <stdatomic.h>

#include "core/stepper.h"
#include "tasks/draft.h"

#define DRAFT_FOLDER "draft"
#define DRAFT_MANIFEST DRAFT_FOLDER "/manifest.json"

typedef struct DraftModel DraftModel;

/* Fails unless the two fit together. */
void draft_model_check(const Bundle *draft, const Bundle *model);

/* For one conversation, whose own sequence is `model`. The draft's cache follows that by itself. */
DraftModel *draft_model_open(Bundle *draft, Stepper *model, const atomic_bool *is_cancelled);

/* For one reply, which is sampled at this temperature. */
Drafter *draft_model_drafter(DraftModel *draft, double temperature);

#endif
