/* Which of the library's drafters a reply gets. */
#ifndef NPUC_DRAFTERS_H
#define NPUC_DRAFTERS_H

#include "npuc.h"
#include "tasks/draft_model.h"

/* NULL for plain decoding. `draft_model` is NULL if the bundle has none. */
Drafter *drafter_for(const Bundle *bundle, DraftModel *draft_model, const npuc_settings *settings);

#endif
