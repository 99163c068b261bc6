/* npuc-runner: a client of libnpuc that answers each line of standard input with a stream of token
 * ids, or with an entry's results. docs/reference/runner.md describes the lines. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host/requests.h"
#include "npuc.h"
#include "system/report.h"
#include "system/system.h"

#define USAGE \
    "usage: npuc-runner BUNDLE|--probe [--threads N] [--emulate SOC_MODEL] [--receipts FOLDER]"

enum { LONGEST_REQUEST = 16 << 20, LARGEST_OPTION = 1024 };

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
    if (strncmp(line, "qnn ", 4) == 0) fprintf(stderr, "%s\n", strchr(line + 4, ' ') + 1);
    else if (fprintf(host, "%s\n", line) < 0 || fflush(host) != 0) _Exit(2);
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

static void run_entry(const Json *request) {
    const char *entry = json_string(json_member(request, "entry"));
    int count, size = npuc_result_size(model, entry);
    const npuc_sample *samples = request_samples(request, &count);
    float *results = NEW(float, (size_t)count * size);
    check(npuc_run(model, entry, samples, count, results));
    for (int text = 0; text < count; text++) {
        fputs("result", host);
        for (int at = 0; at < size; at++) fprintf(host, " %.9g", *results++);
        say(NULL, "");
    }
}

static void reply(const Json *request) {
    npuc_settings settings = npuc_default_settings();
    Text prompt = request_reply(request, &settings);
    if (request_has(request, "masked")) settings.mask = ask_for_mask;
    check(npuc_continue(model, prompt.tokens, prompt.count, &settings));
    for (npuc_piece piece = {0}; !piece.ending; heed_cancel()) {
        check(npuc_next(model, &piece));
        if (piece.token >= 0)
            report("token %d %.9g %s", piece.token, piece.logit, ENDINGS[piece.ending]);
    }
}

static void answer(const char *line, size_t length) {
    Json request = request_parse(line, length);
    listens = request_has(&request, "listens");
    (json_find(&request, "entry") ? run_entry : reply)(&request);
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
