/* What a reply is asked for besides text: the tools that it may call, or a schema to fit. */
#ifndef NPUC_ASSISTANT_BRIEF_H
#define NPUC_ASSISTANT_BRIEF_H

#include "assistant/format.h"
#include "assistant/schema.h"
#include "npuc.h"
#include "text/value.h"

typedef struct {
    const char *name;
    Json function;
    Linked schema; /* of its arguments */
    bool is_allowed;
} Tool;

typedef struct {
    Format format;
    void *library; /* llguidance, if it is already loaded */
    Tool *tools;
    int tool_count;
    bool offers_tools, needs_call, in_parallel, is_constrained;
    const Linked *schema; /* or NULL */
} Brief;

/* Of the settings, it reads those of tools and schemas. */
Brief brief_read(Format format, const npuc_settings *settings);

/* NULL unless the reply may call it. */
const Tool *brief_tool(const Brief *brief, const char *name);

/* Whether the reply is bound from its first token, and so has no reasoning. */
static inline bool brief_binds_all(const Brief *brief) {
    return brief->schema || brief->needs_call;
}

/* ---- In arranging.c ---- */

/* Sets the template's variables `messages` and, if the template is to list them, `tools`. Earlier
 * calls and their results are put as the template can write them. */
void brief_arrange(const Brief *brief, Value messages, Value variables);

#endif
