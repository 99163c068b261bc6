#include "decoder.h"

#include <stdlib.h>
#include <string.h>

#include "planning.h"
#include "report.h"
#include "speculation.h"

Decoder decoder_open(Bundle *bundle) {
    int most = bundle->context;
    return (Decoder){
        .stepper = stepper_open(bundle),
        .text = NEW(int32_t, most + 1),
        .positions = NEW(int32_t, most),
        .parents = NEW(int32_t, most),
        .path = NEW(int, most),
        .is_followed = NEW(bool, most),
    };
}

/* Leaves the logits after the prompt. Its last token is always run, since logits aren't kept. */
static int prefill(Decoder *decoder, Text prompt) {
    Stepper *stepper = &decoder->stepper;
    int shared = 0;
    while (shared < MIN(stepper->cached, prompt.count - 1) &&
           decoder->text[shared] == prompt.tokens[shared])
        shared++;
    stepper->cached = shared;
    memcpy(decoder->text, prompt.tokens, prompt.count * sizeof *prompt.tokens);
    decoder->length = prompt.count;

    Move *moves = plan_prefill(stepper->bundle, shared, prompt.count - shared);
    stepper->reports_calls = true;
    while (stepper->cached < prompt.count) {
        report("progress %d %d", stepper->cached, prompt.count);
        Move move = moves[stepper->cached - shared];
        for (int row = 0; row < move.rows; row++) {
            decoder->positions[row] = stepper->cached + row;
            decoder->parents[row] = row - 1;
            decoder->path[row] = row;
        }
        bool is_last = stepper->cached + move.rows == prompt.count;
        Rows rows = {move.rows, move.rows - is_last, prompt.tokens + stepper->cached,
                     decoder->positions, decoder->parents};
        stepper_step(stepper, move.program, &rows);
        stepper_commit(stepper, decoder->path, move.rows);
    }
    stepper->reports_calls = false;
    free(moves);
    return prompt.count - shared;
}

/* Samples the next token from a row of the last step's logits. Returns whether to go on. */
static bool take_token(Decoder *decoder, Request *request, int row) {
    const Bundle *bundle = decoder->stepper.bundle;
    Logits *logits = &decoder->stepper.logits;
    logits_turn_to(logits, row, NULL);
    int token = sample(&request->sampler, logits);
    decoder->text[decoder->length++] = token;
    const char *stop = NULL;
    if (decoder->length > bundle->context) stop = "context";
    if (decoder->length - request->prompt.count == request->max_tokens) stop = "max_tokens";
    for (int at = 0; at < request->stop_tokens.count; at++)
        if (token == request->stop_tokens.tokens[at]) stop = "stop_token";
    report("token %d %.9g %s", token, logits_unedited(logits, token), stop ? stop : "more");
    return !stop;
}

/* Marks the children of the followed rows that guessed `token`, as several rows may spell the
 * same text. Returns the first, or -1. */
static int follow(bool *is_followed, const Draft *draft, int token) {
    int first = -1;
    for (int row = draft->count - 1; row >= 0; row--) {
        is_followed[row] =
            row > 0 && draft->tokens[row] == token && is_followed[draft->parents[row]];
        if (is_followed[row]) first = row;
    }
    return first;
}

static bool decode_step(Decoder *decoder, Request *request, Speculator *speculator) {
    Stepper *stepper = &decoder->stepper;
    double started = seconds_now();
    Text known = {decoder->text, decoder->length};
    int wanted = request->max_tokens - (known.count - request->prompt.count);
    const Draft *draft = speculator_propose(speculator, known, wanted);
    const Program *program = cheapest(stepper->bundle, stepper->cached, draft->count);
    require_sound(program, "no step takes %d tokens after %d cached ones", draft->count,
                  stepper->cached);
    for (int row = 0; row < draft->count; row++) {
        decoder->positions[row] =
            row ? decoder->positions[draft->parents[row]] + 1 : stepper->cached;
        decoder->is_followed[row] = row == 0;
    }
    stepper_step(stepper, program,
                 &(Rows){draft->count, 0, draft->tokens, decoder->positions, draft->parents});

    int last = 0, next = 0;
    bool goes_on = true;
    while (next >= 0 && goes_on) {
        goes_on = take_token(decoder, request, last = next);
        next = follow(decoder->is_followed, draft, decoder->text[decoder->length - 1]);
    }
    int taken = decoder->length - known.count;
    for (int at = taken - 1, row = last; at >= 0; at--, row = draft->parents[row])
        decoder->path[at] = row;
    stepper_commit(stepper, decoder->path, taken);
    speculator_observe(speculator, known, decoder->text[known.count]);
    report("step %d %.6f", draft->count, seconds_now() - started);
    return goes_on;
}

void decoder_generate(Decoder *decoder, Request *request) {
    Speculator speculator = speculator_open(request->drafter, &decoder->stepper);
    if (request->max_tokens > 0) {
        double started = seconds_now();
        int count = prefill(decoder, request->prompt);
        report("prefilled %d %.6f", count, seconds_now() - started);
        bool goes_on = take_token(decoder, request, 0);
        while (goes_on) goes_on = decode_step(decoder, request, &speculator);
    }
    speculator_close(&speculator);
    sampler_close(&request->sampler);
}
