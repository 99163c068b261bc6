/* Python asks for work in JSON, whether the library is in its process or in npuc-runner.
 * docs/reference/runner.md describes the fields. */
#ifndef NPUC_REQUESTS_H
#define NPUC_REQUESTS_H

#include "npuc.h"
#include "system/json.h"
#include "tasks/draft.h"

Json request_parse(const char *text, size_t length);
bool request_has(const Json *request, const char *flag);

/* Gives the prompt, and changes the settings that the request names. */
Text request_reply(const Json *request, npuc_settings *settings);

/* The texts of a request that names an `entry`. */
npuc_sample *request_samples(const Json *request, int *count);

#endif
