/* Jinja's filters and tests, and Python's methods and operators. targets/text/template.py lists
 * them, and fills in the arguments that a template leaves out. */
#ifndef NPUC_TEXT_FILTERS_H
#define NPUC_TEXT_FILTERS_H

#include "text/value.h"

/* `given` holds the subject, and then the other arguments. */
Value apply(const char *name, Items given);

#endif
