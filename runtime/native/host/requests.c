#include "host/requests.h"

#include <string.h>

#include "system/report.h"
#include "tasks/settings.h"

static const JsonSource REQUEST = {"request", "the request"};
static const char *const DRAFTERS[] = {"default", "none", "lookahead", "retrieval", NULL};
static const char *const ENTRY_FIELDS[] = {"entry", "samples", NULL};
static const char *const SAMPLE_FIELDS[] = {"tokens", "token_types", "features", NULL};

Json request_parse(const char *text, size_t length) { return json_parse(text, length, &REQUEST); }

bool request_has(const Json *request, const char *flag) {
    return json_find(request, flag) && json_find(request, flag)->number;
}

static Text read_list(const Json *object, const char *key, int64_t highest) {
    const Json *list = json_find(object, key) ? json_list(object, key) : &(Json){0};
    int32_t *numbers = NEW(int32_t, list->count);
    for (int at = 0; at < list->count; at++)
        numbers[at] = json_integer(&list->items[at], 0, highest);
    return (Text){numbers, list->count};
}

Text request_reply(const Json *request, npuc_settings *settings) {
    Text stops = read_list(request, "stop_tokens", INT32_MAX);
    settings->stop_tokens = stops.tokens, settings->stop_token_count = stops.count;
    /* JSON's numbers are too short for a seed, so it comes as 32-bit words, the highest first. */
    Text seed = read_list(request, "seed", UINT32_MAX);
    settings->has_seed = seed.count;
    for (int at = 0; at < seed.count; at++)
        settings->seed = settings->seed << 32 | (uint32_t)seed.tokens[at];
    settings->max_tokens = INT32_MAX;
    for (int at = 0; at < request->count; at++) {
        const Json *field = &request->items[at];
#define IS(name) (strcmp(field->key, name) == 0)
        if (IS("drafter")) settings->drafter = json_choice(field, DRAFTERS);
        else if (!IS("prompt") && !IS("stop_tokens") && !IS("seed") && !IS("masked") &&
                 !IS("listens"))
            setting_set(settings, field->key, json_number(field));
    }
    return read_list(request, "prompt", INT32_MAX);
}

npuc_sample *request_samples(const Json *request, int *count) {
    json_check_keys(request, ENTRY_FIELDS);
    const Json *listed = json_list(request, "samples");
    npuc_sample *samples = NEW(npuc_sample, *count = listed->count);
    for (int at = 0; at < listed->count; at++) {
        json_check_keys(&listed->items[at], SAMPLE_FIELDS);
        Text tokens = read_list(&listed->items[at], "tokens", INT32_MAX);
        Text types = read_list(&listed->items[at], "token_types", INT32_MAX);
        require(!types.count || types.count == tokens.count, "request",
                "a text has %d tokens, but %d token types", tokens.count, types.count);
        samples[at] = (npuc_sample){.tokens = tokens.tokens, .count = tokens.count,
                                    .token_types = types.count ? types.tokens : NULL};
        const Json *rows = json_find(&listed->items[at], "features");
        if (rows) samples[at] = (npuc_sample){.count = json_integer(rows, 0, INT32_MAX)};
    }
    return samples;
}
