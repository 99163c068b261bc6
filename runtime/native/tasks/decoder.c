#include "tasks/decoder.h"

#include <float.h>
#include <string.h>

#include "assistant/guide.h"
#include "core/planning.h"
#include "system/report.h"

/* The next prompt tends to part from this one within so many tokens of its end, if not after. */
enum { USUAL_EDIT = 16 };

static size_t mask_words(const Bundle *bundle) { return (bundle->vocabulary + 31) / 32; }

/* The log gives seconds as these and "e-6", since a decimal point would follow the app's locale. */
static double microseconds_since(double started) { return (seconds_now() - started) * 1e6; }

Decoder decoder_open(Bundle *bundle, const atomic_bool *is_cancelled) {
    int most = bundle->context;
    return (Decoder){
        .stepper = stepper_open(bundle),
        .is_cancelled = is_cancelled,
        .text = NEW(int32_t, most + 1),
        .origins = NEW(uint64_t, most + 1),
        .gallery = {heap_within()},
        .logits = NEW(float, most + 1),
        .positions = NEW(int32_t, most),
        .parents = NEW(int32_t, most),
        .path = NEW(int, most),
        .is_followed = NEW(bool, most),
        .allowed = NEW(uint32_t, mask_words(bundle)),
    };
}

static bool is_stop_token(const Request *request, int token) {
    for (int at = 0; at < request->stop_tokens.count; at++)
        if (token == request->stop_tokens.tokens[at]) return true;
    return false;
}

static uint64_t origin_of(const Decoder *decoder, int at) {
    const uint64_t *of_images = decoder->request.shown.origins;
    return decoder->origin ^ (of_images ? of_images[at] : 0);
}

static int position_of(const Decoder *decoder, int at) {
    const int32_t *behind = decoder->request.shown.behind;
    return at - (behind ? behind[MIN(at, decoder->stepper.bundle->context - 1)] : 0);
}

/* The prompt's last token is always run, since logits aren't kept. */
static int shared_with_cache(const Decoder *decoder) {
    const Request *request = &decoder->request;
    Text prompt = request->prompt;
    if (request->settings.prompt_logprobs || !stepper_suits(&decoder->stepper, prompt.count))
        return 0;
    int shared = 0, block = MAX(request->settings.reuse_block, 1);
    for (int at = 0; at < MIN(decoder->known, prompt.count); at++) {
        if (decoder->text[at] != prompt.tokens[at]) break;
        if (decoder->origins[at] != origin_of(decoder, at)) break;
        /* Nobody guesses pixels a token at a time, so a view ends a block too. */
        if (at + 1 - shared == block || is_stop_token(request, prompt.tokens[at]) ||
            origin_of(decoder, at) != decoder->origin)
            shared = at + 1;
    }
    return MIN(shared, MIN(decoder->stepper.cached, prompt.count - 1));
}

void decoder_begin(Decoder *decoder, const Request *request) {
    const npuc_settings *settings = &request->settings;
    decoder->request = *request;
    decoder->sampler = (Sampler){0};
    decoder->penalties = penalties_open(settings, decoder->stepper.bundle->vocabulary);
    sampler_seed(&decoder->sampler, settings->has_seed ? settings->seed : random_seed());
    decoder->speculator = speculator_open(request->drafter, &decoder->stepper);
    decoder->length = decoder->given = request->prompt.count;
    decoder->reused = shared_with_cache(decoder);
    decoder->ending = settings->max_tokens || settings->prompt_logprobs ? NPUC_MORE : NPUC_MAX_TOKENS;
    for (int at = 0; at < request->prompt.count; at++)
        penalties_note(&decoder->penalties, settings, request->prompt.tokens[at], false);
}

static void put_in_line(Decoder *decoder, int rows) {
    for (int row = 0; row < rows; row++) {
        decoder->positions[row] = position_of(decoder, decoder->stepper.cached + row);
        decoder->parents[row] = row - 1;
        decoder->path[row] = row;
    }
}

/* Tells the caller how likely the text's token at `position` was, by a row of the last logits. */
static void score(Decoder *decoder, int row, int position) {
    const npuc_settings *settings = &decoder->request.settings;
    Logits *logits = &decoder->stepper.logits;
    logits_turn_to(logits, row, NULL);
    int token = decoder->text[position], count = 1, most = settings->top_logprobs;
    Candidate found[1 + MOST_TOP_LOGPROBS] = {{token, logits_unedited(logits, row, token), 0}};
    if (most) count += logits_likeliest(logits, -FLT_MAX, most, found + 1);
    double total = logits_log_total(logits);
    npuc_token_value logprobs[1 + MOST_TOP_LOGPROBS];
    for (int at = 0; at < count; at++)
        logprobs[at] = (npuc_token_value){found[at].token, found[at].logit - total};
    settings->scored(settings->user, position, logprobs, count);
}

/* Gives the rows whatever they have of images. False if it was cancelled first. */
static bool show_images(Decoder *decoder, Rows *rows) {
    Shown *shown = &decoder->request.shown;
    int first = decoder->stepper.cached;
    if (!shown->views) return true;
    for (int at = first; at < first + rows->count; at++) {
        if (atomic_load(decoder->is_cancelled)) return false;
        images_see(shown, &decoder->stepper, at);
    }
    rows->features = shown->added + first;
    for (int place = 0; place < PLACES; place++) rows->places[place] = shown->places[place] + first;
    return true;
}

/* Runs the tokens of the text that the cache lacks, and perhaps scores them. Returns the row of the
 * last logits that follows the text, or -1 if it was cancelled first. */
static int catch_up(Decoder *decoder, bool scores) {
    Stepper *stepper = &decoder->stepper;
    int kept = stepper->cached, length = decoder->length, settled = MAX(kept, length - USUAL_EDIT);
    bool sees_ahead = bundle_entry(stepper->bundle, GIVES_LOGITS)->has_place[PLACE_AHEAD];
    const int32_t *ahead = sees_ahead ? decoder->request.shown.places[PLACE_AHEAD] : NULL;
    Move *moves = plan_around(stepper->bundle, kept, length - kept, ahead), move = {0};
    while (stepper->cached < length) {
        report_progress(stepper->cached, length);
        if (atomic_load(decoder->is_cancelled)) return -1;
        move = moves[stepper->cached - kept];
        if (stepper->cached <= settled && settled < stepper->cached + move.rows)
            stepper_take_snapshot(stepper);
        put_in_line(decoder, move.rows);
        bool is_last = stepper->cached + move.rows == length;
        Rows rows = {move.rows, scores ? 0 : move.rows - is_last, decoder->text + stepper->cached,
                     decoder->positions, decoder->parents, .kept = move.rows};
        if (!show_images(decoder, &rows)) return -1;
        stepper_step(stepper, move.program, &rows);
        for (int row = 0; scores && row < move.rows - is_last; row++)
            score(decoder, row, stepper->cached + row + 1);
        stepper_commit(stepper, decoder->path, move.rows);
    }
    report_progress(length, length);
    return scores ? move.rows - 1 : 0;
}

int decoder_read_prompt(Decoder *decoder) {
    double started = seconds_now();
    Stepper *stepper = &decoder->stepper;
    Text prompt = decoder->request.prompt;
    stepper_rewind(stepper, decoder->reused);
    stepper_expect(stepper, prompt.count);
    decoder->reused = stepper->cached;
    memcpy(decoder->text, prompt.tokens, prompt.count * sizeof *prompt.tokens);
    for (int at = 0; at < prompt.count; at++) decoder->origins[at] = origin_of(decoder, at);
    decoder->known = prompt.count;
    stepper->reports_calls = true;
    int row = catch_up(decoder, decoder->request.settings.prompt_logprobs);
    if (row < 0) return row;
    stepper->reports_calls = false;
    report("prefilled %d %.0fe-6", prompt.count - decoder->reused, microseconds_since(started));
    return row;
}

static const uint32_t *ask_mask(Decoder *decoder) {
    const Request *request = &decoder->request;
    const Bundle *bundle = decoder->stepper.bundle;
    uint32_t *allowed = decoder->allowed, any = 0;
    memset(allowed, 0xFF, mask_words(bundle) * sizeof *allowed);
    int32_t *reply = decoder->text + request->prompt.count;
    int count = decoder->length - request->prompt.count;
    if (request->guide)
        guide_allow(request->guide, (Tokens){reply + count - 1, count > 0}, allowed);
    if (request->settings.mask)
        request->settings.mask(request->settings.user, reply, count, allowed);
    allowed[mask_words(bundle) - 1] &= UINT32_MAX >> (-bundle->vocabulary & 31);
    for (size_t word = 0; word < mask_words(bundle); word++) any |= allowed[word];
    require(any, "logits", "the mask allows no token");
    return allowed;
}

/* Samples the next token from a row of the last step's logits. */
static void take_token(Decoder *decoder, int row) {
    const Request *request = &decoder->request;
    const npuc_settings *settings = &request->settings;
    Logits *logits = &decoder->stepper.logits;
    Edits edits = penalties_apply(&decoder->penalties, settings, logits, row);
    if (settings->mask || request->guide) edits.allowed = ask_mask(decoder);
    logits_turn_to(logits, row, &edits);
    int token = sample(&decoder->sampler, settings, logits);
    penalties_note(&decoder->penalties, settings, token, true);
    decoder->logits[decoder->length] = logits_unedited(logits, row, token);
    decoder->origins[decoder->length] = decoder->origin;
    decoder->text[decoder->length++] = token;
    decoder->known = decoder->length;
    if (settings->scored) score(decoder, row, decoder->length - 1);
    if (decoder->length > decoder->stepper.bundle->context) decoder->ending = NPUC_CONTEXT_FULL;
    if (decoder->length - request->prompt.count == settings->max_tokens)
        decoder->ending = NPUC_MAX_TOKENS;
    if (is_stop_token(request, token)) decoder->ending = NPUC_STOP_TOKEN;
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

static Rows rows_of_tree(Decoder *decoder, const Draft *draft) {
    for (int row = 0; row < draft->count; row++)
        decoder->positions[row] = row ? decoder->positions[draft->parents[row]] + 1
                                      : position_of(decoder, decoder->stepper.cached);
    return (Rows){draft->count, 0, draft->tokens, decoder->positions, draft->parents, .kept = 1};
}

/* Recurrent state cannot take guesses back. So it takes in only the rows that are certain, and the
 * guesses that prove right lead the next step again. The guesses wait past the end of the text. */
static Rows rows_of_line(Decoder *decoder, const Draft *draft) {
    int cached = decoder->stepper.cached, lag = decoder->length - 1 - cached;
    memcpy(decoder->text + cached + lag, draft->tokens, draft->count * sizeof *draft->tokens);
    put_in_line(decoder, lag + draft->count);
    return (Rows){lag + draft->count, lag, decoder->text + cached, decoder->positions,
                  decoder->parents, .kept = lag + 1};
}

static void decode_step(Decoder *decoder) {
    Stepper *stepper = &decoder->stepper;
    double started = seconds_now();
    Text known = {decoder->text, decoder->length};
    const Request *request = &decoder->request;
    int wanted = request->settings.max_tokens - (known.count - request->prompt.count);
    const Draft *draft = speculator_propose(&decoder->speculator, known, wanted);
    bool has_state = stepper->bundle->has_state;
    Rows rows = has_state ? rows_of_line(decoder, draft) : rows_of_tree(decoder, draft);
    const Program *program = cheapest(stepper->bundle, stepper->cached, rows.count);
    require_sound(program, "no step takes %d tokens after %d cached ones", rows.count,
                  stepper->cached);
    for (int row = 0; row < draft->count; row++) decoder->is_followed[row] = row == 0;
    stepper_step(stepper, program, &rows);

    int last = 0;
    for (int next = 0; next >= 0 && !decoder->ending;) {
        take_token(decoder, last = next);
        next = follow(decoder->is_followed, draft, decoder->text[decoder->length - 1]);
    }
    int taken = decoder->length - known.count;
    for (int at = taken - 1, row = last; !has_state && at >= 0; at--, row = draft->parents[row])
        decoder->path[at] = row;
    stepper_commit(stepper, decoder->path, has_state ? rows.kept : taken);
    speculator_observe(&decoder->speculator, known, decoder->text[known.count]);
    report("step %d %.0fe-6", draft->count, microseconds_since(started));
}

/* Takes the place of a step, when the text has just passed LongRoPE's limit. */
static void read_again(Decoder *decoder) {
    double started = seconds_now();
    stepper_expect(&decoder->stepper, decoder->length);
    if (catch_up(decoder, false) < 0) return;
    take_token(decoder, 0);
    report("step 1 %.0fe-6", microseconds_since(started));
}

Chosen decoder_next(Decoder *decoder) {
    const Chosen cancelled = {-1, 0, NPUC_CANCELLED};
    if (atomic_load(decoder->is_cancelled)) return cancelled;
    if (decoder->given == decoder->length) {
        if (decoder->ending) return (Chosen){-1, 0, decoder->ending};
        if (decoder->length == decoder->request.prompt.count) {
            int row = decoder_read_prompt(decoder);
            if (row < 0) return cancelled;
            if (!decoder->request.settings.max_tokens) return (Chosen){-1, 0, NPUC_MAX_TOKENS};
            take_token(decoder, row);
        } else {
            (stepper_suits(&decoder->stepper, decoder->length) ? decode_step : read_again)(decoder);
        }
        /* A mask that cancels has not said which tokens it allows. */
        if (atomic_load(decoder->is_cancelled)) return cancelled;
    }
    int at = decoder->given++;
    bool is_last = decoder->given == decoder->length;
    return (Chosen){decoder->text[at], decoder->logits[at], is_last ? decoder->ending : NPUC_MORE};
}
