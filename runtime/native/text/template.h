/* Runs a chat template, from the syntax tree that targets/text/template.py makes of it. */
#ifndef NPUC_TEXT_TEMPLATE_H
#define NPUC_TEXT_TEMPLATE_H

#include "text/value.h"

/* `variables` is a map, which the template may add to. */
Chars template_render(const Json *body, Value variables);

#endif
