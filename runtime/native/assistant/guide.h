/* Says which tokens may come next in a reply that is kept to a schema. */
#ifndef NPUC_ASSISTANT_GUIDE_H
#define NPUC_ASSISTANT_GUIDE_H

#include "assistant/engine.h"
#include "assistant/parts.h"

typedef struct Guide Guide;

/* The brief and the engine must outlive it. */
Guide *guide_open(const Brief *brief, const Engine *engine, Bytes prompt_end);

/* Takes the reply's tokens since the last call. False, with `allowed` as it was, if any may come.
 */
bool guide_allow(Guide *guide, Tokens added, uint32_t *allowed);

#endif
