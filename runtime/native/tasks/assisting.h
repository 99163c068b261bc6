/* Gives a model's replies their tools, their schemas and their reasoning, by assistant/. */
#ifndef NPUC_ASSISTING_H
#define NPUC_ASSISTING_H

#include "assistant/guide.h"
#include "tasks/model.h"

Brief brief_for(const npuc_model *model, const npuc_settings *settings);

/* Copies the settings' JSON, and replaces NPUC_USUAL_TOKENS. */
void settle_brief(const npuc_model *model, npuc_settings *settings);

/* After the stream is opened. NULL if the reply is kept to no schema. */
Guide *assist_begin(npuc_model *model, Text prompt, bool is_chat, const npuc_settings *settings);

/* Leaves only the answer in the piece's text. */
void assist_with(npuc_model *model, npuc_piece *piece);

#endif
