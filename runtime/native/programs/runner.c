/* npuc-runner: a client of libnpuc that answers each line of standard input with a stream of token
 * ids. docs/reference/runner.md describes the lines. It borrows the library's JSON reader. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "npuc.h"
#include "system/json.h"
#include "system/report.h"
#include "system/system.h"

#define USAGE \
    "usage: npuc-runner BUNDLE|--probe [--threads N] [--emulate SOC_MODEL] [--receipts FOLDER]"

enum { LONGEST_REQUEST = 16 << 20, LARGEST_OPTION = 1024 };

static const JsonSource REQUEST = {"request", "the request"};
static const char *const REQUEST_FIELDS[] = {
    "prompt",    "stop_tokens", "max_tokens",         "temperature",      "top_p",
    "top_k",     "min_p",       "repetition_penalty", "presence_penalty", "frequency_penalty",
    "seed",      "drafter",     "lookahead",          "listens",          "masked",
    NULL};
static const char *const LOOKAHEAD_FIELDS[] = {"ngram", "window", "gcap", NULL};
static const char *const DRAFTERS[] = {"default", "none", "lookahead", "retrieval", NULL};
static const char *const ENDINGS[] = {"more",       "stop_token", "stop_string",
                                      "max_tokens", "context",    "cancelled"};

static FILE *host;
static npuc_model *model;
static bool listens; /* for a cancel, during the reply under way */
static struct {
    char bytes[1 << 16];
    int at, count;
} input;

static void say(void *user, const char *line) {
    (void)user;
    if (fprintf(host, "%s\n", line) < 0 || fflush(host) != 0) _Exit(2);
}

static void check(npuc_result result) {
    if (!result) return;
    fail(FAILURE_KINDS[result == NPUC_ERROR_CONTEXT ? NPUC_ERROR_REQUEST : result], "%s",
         formatted("%s", npuc_error()));
}

/* Standard input is buffered here, so that `heed_cancel` can tell whether any is waiting. */
static int read_character(void) {
    if (input.at == input.count) {
        ssize_t count = read(STDIN_FILENO, input.bytes, sizeof input.bytes);
        if (count <= 0) return EOF;
        input.at = 0, input.count = count;
    }
    return (unsigned char)input.bytes[input.at++];
}

static void heed_cancel(void) {
    if (listens && (input.at < input.count || is_input_waiting())) npuc_cancel(model);
}

static void show_progress(void *user, int done, int total) {
    (void)user;
    report("progress %d %d", done, total);
    heed_cancel();
}

/* The host answers with two hexadecimal digits for each eight tokens, or cancels. */
static void ask_for_mask(void *user, const int32_t *reply, int count, uint32_t *allowed) {
    static const char DIGITS[] = "0123456789abcdef";
    (void)user;
    if (count) report("mask %d", reply[count - 1]);
    else report("mask");
    int digits = 0, most = (npuc_vocabulary_size(model) + 31) / 32 * 8;
    for (int character; (character = read_character()) != EOF && character != '\n'; digits++) {
        const char *digit = strchr(DIGITS, character);
        if (digit && digits < most)
            allowed[digits / 8] &= ~((uint32_t)(15 - (digit - DIGITS)) << 4 * (digits % 8 ^ 1));
    }
    if (!digits) npuc_cancel(model);
}

static int integer_or(const Json *object, const char *key, int usual) {
    const Json *value = json_find(object, key);
    return value ? json_integer(value, 0, INT32_MAX) : usual;
}

static double number_or(const Json *object, const char *key, double usual) {
    const Json *value = json_find(object, key);
    return value ? json_number(value) : usual;
}

static int32_t *read_list(const Json *object, const char *key, int64_t highest, int *count) {
    const Json *list = json_find(object, key) ? json_list(object, key) : &(Json){0};
    int32_t *numbers = NEW(int32_t, *count = list->count);
    for (int at = 0; at < *count; at++) numbers[at] = json_integer(&list->items[at], 0, highest);
    return numbers;
}

static bool is_set(const Json *object, const char *key) {
    return json_find(object, key) && json_find(object, key)->number;
}

static npuc_settings read_settings(const Json *request) {
    npuc_settings settings = npuc_default_settings();
    settings.max_tokens = integer_or(request, "max_tokens", INT32_MAX);
    settings.top_k = integer_or(request, "top_k", 0);
    settings.temperature = number_or(request, "temperature", 0);
    settings.top_p = number_or(request, "top_p", 1);
    settings.min_p = number_or(request, "min_p", 0);
    settings.repetition_penalty = number_or(request, "repetition_penalty", 1);
    settings.presence_penalty = number_or(request, "presence_penalty", 0);
    settings.frequency_penalty = number_or(request, "frequency_penalty", 0);
    settings.stop_tokens = read_list(request, "stop_tokens", INT32_MAX, &settings.stop_token_count);
    if (is_set(request, "masked")) settings.mask = ask_for_mask;

    /* JSON's numbers are too short for a seed, so it comes as 32-bit words, the highest first. */
    int words;
    const int32_t *seed = read_list(request, "seed", UINT32_MAX, &words);
    settings.has_seed = words;
    for (int at = 0; at < words; at++) settings.seed = settings.seed << 32 | (uint32_t)seed[at];

    const Json *name = json_find(request, "drafter"), *shape = json_find(request, "lookahead");
    if (shape) {
        json_check_keys(shape, LOOKAHEAD_FIELDS);
        settings.drafter = NPUC_DRAFTER_LOOKAHEAD;
        settings.ngram = integer_or(shape, "ngram", 0);
        settings.window = integer_or(shape, "window", 0);
        settings.gcap = integer_or(shape, "gcap", 0);
    }
    if (name) settings.drafter = json_choice(name, DRAFTERS);
    return settings;
}

static void answer(const char *line, size_t length) {
    Json request = json_parse(line, length, &REQUEST);
    json_check_keys(&request, REQUEST_FIELDS);
    int count;
    const int32_t *prompt = read_list(&request, "prompt", npuc_vocabulary_size(model) - 1, &count);
    npuc_settings settings = read_settings(&request);
    listens = is_set(&request, "listens");
    check(npuc_continue(model, prompt, count, &settings));
    for (npuc_piece piece = {0}; !piece.ending; heed_cancel()) {
        check(npuc_next(model, &piece));
        if (piece.token >= 0)
            report("token %d %.9g %s", piece.token, piece.logit, ENDINGS[piece.ending]);
    }
    report("done");
}

static void serve(Heap *heap) {
    for (int character = 0; character != EOF; heap_clear(heap)) {
        char *line = NULL;
        size_t length = 0;
        while ((character = read_character()) != EOF && character != '\n') {
            require(length < LONGEST_REQUEST, "request", "the request is longer than 16 MB");
            if (character != '\r') *APPEND(line, length) = character;
        }
        if (length) answer(line, length);
    }
}

static int option_value(const char *text) {
    char *end = NULL;
    long value = text ? strtol(text, &end, 10) : 0;
    require(value > 0 && value <= LARGEST_OPTION && !*end, "request", USAGE);
    return value;
}

static void run(int count, char **words, Heap *heap) {
    double started = seconds_now();
    require(count > 1, "request", USAGE);
    npuc_options options = npuc_default_options();
    options.progress = show_progress;
    options.log = say;
    for (int at = 2; at < count; at += 2) {
        if (strcmp(words[at], "--receipts") == 0 && (options.receipts = words[at + 1])) continue;
        if (strcmp(words[at], "--cpu-table") == 0 && (options.cpu_table = words[at + 1])) continue;
        bool is_threads = strcmp(words[at], "--threads") == 0;
        require(is_threads || strcmp(words[at], "--emulate") == 0, "request", USAGE);
        *(is_threads ? &options.threads : &options.emulated_soc) = option_value(words[at + 1]);
    }
    bool only_probes = strcmp(words[1], "--probe") == 0;
    check(only_probes ? npuc_probe(&options) : npuc_open(words[1], &options, &model));
    report("ready %.0fe-6", (seconds_now() - started) * 1e6);
    if (!only_probes) serve(heap);
}

int main(int count, char **words) {
    /* Standard output is kept for the host. Whatever a library prints goes to standard error. */
    host = fdopen(dup(STDOUT_FILENO), "w");
    if (!host || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) return 2;
    static Heap heap;
    static const Listener listener = {.log = say};
    Attempt attempt;
    attempt_begin(&attempt, &heap, &listener);
    if (!setjmp(attempt.escape)) run(count, words, &heap);
    const char *failure = attempt_end(&attempt);
    if (failure) fprintf(host, "error %s %s\n", failure, failure_message());
    fflush(NULL);
    npuc_close(model);
    _Exit(failure ? 2 : 0); /* QNN's destructors may hang on a session that failed */
}
