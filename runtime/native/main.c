/* npuc-runner: loads a bundle, and answers each line of standard input with a stream of token ids.
 * docs/reference/runner.md describes the lines. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "decoder.h"
#include "npu.h"
#include "placement.h"
#include "report.h"

#define USAGE \
    "usage: npuc-runner BUNDLE|--probe [--threads N] [--emulate SOC_MODEL] [--receipts FOLDER]"

enum { LONGEST_REQUEST = 16 << 20, MOST_LOOKAHEAD = 1024, LARGEST_OPTION = 1024 };

static const JsonSource REQUEST = {"request", "the request"};
static const char *const DRAFTERS[] = {"none", "lookahead", "retrieval", NULL};
enum { NO_DRAFTER, LOOKAHEAD, RETRIEVAL };
static const char *const REQUEST_FIELDS[] = {
    "prompt", "stop_tokens",  "max_tokens",       "temperature", "top_p",
    "top_k",  "random_state", "random_increment", "drafter",     "lookahead",
    NULL};
static const char *const LOOKAHEAD_FIELDS[] = {"ngram", "window", "gcap", NULL};

static int integer_or(const Json *object, const char *key, int least, int most, int usual) {
    const Json *value = json_find(object, key);
    return value ? json_integer(value, least, most) : usual;
}

static double number_or(const Json *object, const char *key, double usual) {
    const Json *value = json_find(object, key);
    return value ? json_number(value) : usual;
}

static Text read_tokens(const Json *object, const char *key, int highest) {
    if (!json_find(object, key)) return (Text){0};
    const Json *list = json_list(object, key);
    int32_t *tokens = NEW(int32_t, list->count);
    for (int at = 0; at < list->count; at++)
        tokens[at] = json_integer(&list->items[at], 0, highest);
    return (Text){tokens, list->count};
}

/* JSON's numbers are too short for these, so each comes as 32-bit words, the highest first. */
static unsigned __int128 read_wide(const Json *object, const char *key) {
    const Json *words = json_find(object, key) ? json_list(object, key) : NULL;
    unsigned __int128 wide = words ? 0 : 1;
    for (int at = 0; words && at < words->count; at++)
        wide = wide << 32 | json_integer(&words->items[at], 0, UINT32_MAX);
    return wide;
}

static Sampler read_sampler(const Json *request) {
    Sampler sampler = {
        .temperature = number_or(request, "temperature", 0),
        .top_p = number_or(request, "top_p", 1),
        .top_k = integer_or(request, "top_k", 0, INT32_MAX, 0),
        .state = read_wide(request, "random_state"),
        .increment = read_wide(request, "random_increment"),
    };
    require(sampler.temperature >= 0, "request", "the temperature must be 0 or more");
    require(sampler.top_p > 0 && sampler.top_p <= 1, "request",
            "top_p must be above 0 and at most 1");
    return sampler;
}

/* A lookahead bundle uses its own settings, unless the request has others. */
static Drafter *read_drafter(const Json *request, const Bundle *bundle) {
    const Json *name = json_find(request, "drafter"), *shape = json_find(request, "lookahead");
    if (shape) json_check_keys(shape, LOOKAHEAD_FIELDS);
    if (!shape) shape = json_find(&bundle->manifest, "lookahead");
    int choice = name ? json_choice(name, DRAFTERS) : shape ? LOOKAHEAD : NO_DRAFTER;
    if (choice == NO_DRAFTER) return NULL;
    if (choice == RETRIEVAL) return retrieval_create();
    if (!shape) shape = json_member(request, "lookahead");
    return lookahead_create(json_integer(json_member(shape, "ngram"), 2, MOST_LOOKAHEAD),
                            json_integer(json_member(shape, "window"), 1, MOST_LOOKAHEAD),
                            json_integer(json_member(shape, "gcap"), 1, MOST_LOOKAHEAD));
}

static void answer(Decoder *decoder, const char *line, size_t length) {
    const Bundle *bundle = decoder->stepper.bundle;
    Json document = json_parse(line, length, &REQUEST);
    json_check_keys(&document, REQUEST_FIELDS);
    Request request = {
        .prompt = read_tokens(&document, "prompt", bundle->vocabulary - 1),
        .stop_tokens = read_tokens(&document, "stop_tokens", INT32_MAX),
        .max_tokens = integer_or(&document, "max_tokens", 0, INT32_MAX, INT32_MAX),
        .sampler = read_sampler(&document),
        .drafter = read_drafter(&document, bundle),
    };
    require(request.prompt.count, "request", "the prompt is empty");
    require(request.prompt.count <= bundle->context, "request",
            "the prompt has %d tokens, but the context holds %d", request.prompt.count,
            bundle->context);
    npu_hurry(true);
    decoder_generate(decoder, &request);
    report("done");
    npu_hurry(false); /* a chat spends most of its time waiting for the user */
    free((void *)request.prompt.tokens);
    free((void *)request.stop_tokens.tokens);
    json_free(&document);
}

static void serve(Decoder *decoder) {
    for (int character = 0; character != EOF;) {
        char *line = NULL;
        size_t length = 0;
        while ((character = getchar()) != EOF && character != '\n') {
            require(length < LONGEST_REQUEST, "request", "the request is longer than 16 MB");
            if (character != '\r') *APPEND(line, length) = character;
        }
        if (length) answer(decoder, line, length);
        free(line);
    }
}

static int option_value(const char *text) {
    char *end = NULL;
    long value = text ? strtol(text, &end, 10) : 0;
    require(value > 0 && value <= LARGEST_OPTION && !*end, "request", USAGE);
    return value;
}

int main(int count, char **words) {
    double started = seconds_now();
    report_open();
    require(count > 1, "request", USAGE);
    int threads = 0, emulated_soc = 0;
    const char *receipts = NULL;
    for (int at = 2; at < count; at += 2) {
        if (strcmp(words[at], "--receipts") == 0 && (receipts = words[at + 1])) continue;
        bool is_threads = strcmp(words[at], "--threads") == 0;
        require(is_threads || strcmp(words[at], "--emulate") == 0, "request", USAGE);
        *(is_threads ? &threads : &emulated_soc) = option_value(words[at + 1]);
    }
    if (strcmp(words[1], "--probe") == 0) {
        npu_open(emulated_soc);
        report("ready %.6f", seconds_now() - started);
    } else {
        Bundle *bundle = bundle_open(words[1], receipts);
        if (json_find(&bundle->manifest, "cpu")) cpu_load(bundle, threads);
        if (json_list(&bundle->manifest, "binaries")->count) {
            npu_open(emulated_soc);
            npu_describe(bundle);
        }
        place_buffers(bundle);
        npu_load(bundle);
        Decoder decoder = decoder_open(bundle);
        report("ready %.6f", seconds_now() - started);
        npu_hurry(false);
        serve(&decoder);
    }
    npu_close();
    fflush(NULL);
    _Exit(0); /* the rest lasts as long as the process, which frees it faster */
}
