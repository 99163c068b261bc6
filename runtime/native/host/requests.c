#include "host/requests.h"

#include <stdio.h>
#include <string.h>

#include "system/report.h"
#include "tasks/settings.h"

static const JsonSource REQUEST = {"request", "the request"};
static const char *const DRAFTERS[] = {"default", "none", "lookahead", "retrieval", "model", NULL};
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

/* As a line of the log, with whole millionths, since a decimal point would follow the locale. */
static void report_scores(void *user, int position, const npuc_token_value *logprobs, int count) {
    (void)user;
    char line[1024] = "";
    for (size_t at = 0, used = 0; at < (size_t)count && used < sizeof line; at++)
        used += snprintf(line + used, sizeof line - used, " %d %.0fe-6", logprobs[at].token,
                         MAX(logprobs[at].value, -1e9) * 1e6);
    report("scored %d%s", position, line);
}

static void read_biases(const Json *pairs, npuc_settings *settings) {
    npuc_token_value *biases = NEW(npuc_token_value, pairs->count / 2);
    for (int at = 0; at < pairs->count / 2; at++)
        biases[at] = (npuc_token_value){json_integer(&pairs->items[2 * at], 0, INT32_MAX),
                                        json_number(&pairs->items[2 * at + 1])};
    settings->logit_bias = biases, settings->logit_bias_count = pairs->count / 2;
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
        else if (IS("adapter")) settings->adapter = json_string(field);
        else if (IS("logit_bias")) read_biases(json_list(request, field->key), settings);
        else if (IS("logprobs")) settings->scored = field->number ? report_scores : NULL;
        else if (IS("top_logprobs")) settings->top_logprobs = json_integer(field, 0, INT32_MAX);
        else if (IS("prompt_logprobs")) settings->prompt_logprobs = field->number;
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
