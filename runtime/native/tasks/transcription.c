/* Speech to text, as Whisper does it: a window of sound at a time, and the likeliest token that the
 * rules allow. The last timestamp of one window says where the next begins. */
#include <math.h>
#include <string.h>

#include "core/planning.h"
#include "tasks/entries.h"
#include "tasks/log_mel.h"

enum { FRAMES_A_SECOND = NPUC_SAMPLE_RATE / SAMPLES_A_FRAME, MOST_HOURS = 24, OPENING = 4 };

/* Whisper's authors drop a window whose chance of no speech and whose mean log chance of a token
 * are both past these. */
static const double LIKELY_NO_SPEECH = 0.6, DOUBTFUL = -1;

typedef struct {
    npuc_model *model;
    const Entry *entry;
    const Json *port, *languages, *language;
    npuc_hearing hearing;
    int vocabulary, rows;
    int end, first_time; /* words come before `end`, and the timestamps come last */
    int32_t *counting;   /* -1, 0, 1, ...: parents, and from the second on positions */
    Tokens prompt, written;
    float *logits;
    npuc_segment *segments;
    int segment_count;
} Scribe;

static int token_in(const Scribe *scribe, const Json *number) {
    return json_integer(number, 0, scribe->vocabulary - 1);
}

static int mark(const Scribe *scribe, const char *name) {
    return token_in(scribe, json_member(json_object(scribe->port, "marks"), name));
}

static void listen_to(Scribe *scribe, const float *window) {
    const float **features = NEW(const float *, scribe->rows);
    for (int row = 0; row < scribe->rows; row++)
        features[row] = window + (size_t)row * scribe->entry->width;
    Rows rows = {.count = scribe->rows, .tokens = scribe->counting + 1,
                 .positions = scribe->counting + 1, .parents = scribe->counting, .features = features};
    stepper_step(&scribe->model->decoder.stepper, scribe->entry->programs, &rows);
    release(features);
}

/* Extends the sequence, and leaves the logits that follow it. */
static void feed(Scribe *scribe, const int32_t *tokens, int count) {
    Stepper *stepper = &scribe->model->decoder.stepper;
    Move *moves = count > 1 ? plan_prefill(stepper->bundle, stepper->cached, count) : NULL;
    for (int done = 0; done < count;) {
        require(!atomic_load(&scribe->model->is_cancelled), "request", "the call was cancelled");
        Move move = moves ? moves[done] : (Move){cheapest(stepper->bundle, stepper->cached, 1), 1};
        require_sound(move.program, "no step takes a token after %d", stepper->cached);
        Rows rows = {.count = move.rows, .first_wanted = move.rows - (done + move.rows == count),
                     .tokens = tokens + done, .positions = scribe->counting + 1 + stepper->cached,
                     .parents = scribe->counting, .kept = move.rows};
        stepper_step(stepper, move.program, &rows);
        stepper_commit(stepper, scribe->counting + 1, move.rows);
        done += move.rows;
    }
    release(moves);
    size_t size = scribe->vocabulary;
    buffer_load(stepper->logits.buffer, stepper->logits.first_row * size, size, scribe->logits);
}

static int likeliest(const float *logits, int first, int end) {
    int best = first;
    for (int token = first; token < end; token++) best = logits[token] > logits[best] ? token : best;
    return best;
}

static double log_of_sum(const float *logits, int first, int end) {
    double highest = logits[likeliest(logits, first, end)], sum = 0;
    for (int token = first; token < end; token++) sum += expf(logits[token] - highest);
    return highest == -INFINITY ? highest : highest + log(sum);
}

static void ban(Scribe *scribe, int first, int end) {
    for (int at = first; at < MIN(end, scribe->vocabulary); at++) scribe->logits[at] = -INFINITY;
}

static void ban_listed(Scribe *scribe, const char *setting) {
    const Json *listed = json_find(scribe->port, setting) ? json_list(scribe->port, setting) : NULL;
    for (int at = 0; listed && at < listed->count; at++)
        scribe->logits[token_in(scribe, &listed->items[at])] = -INFINITY;
}

/* A segment is a time, words and a later time. Times never go back, and one comes next whenever all
 * of them together are likelier than any word. */
static void keep_to_time(Scribe *scribe) {
    const int32_t *tokens = scribe->written.items;
    int count = scribe->written.count, first = scribe->first_time, end = scribe->vocabulary;
    bool after_time = count && tokens[count - 1] >= first;
    bool has_closed = after_time && count > 1 && tokens[count - 2] < first;
    if (after_time) has_closed ? ban(scribe, 0, scribe->end) : ban(scribe, first, end);
    int latest = count - 1;
    while (latest >= 0 && tokens[latest] < first) latest--;
    if (latest >= 0) ban(scribe, first, tokens[latest] + !has_closed);
    if (!count) {
        ban(scribe, 0, first);
        ban(scribe, first + MIN(port_number(scribe->port, "latest_start", 0), end) + 1, end);
    }
    float best_word = scribe->logits[likeliest(scribe->logits, 0, first)];
    if (log_of_sum(scribe->logits, first, end) > best_word) ban(scribe, 0, first);
}

/* Gives the mean log chance of the tokens that it chose. */
static double write_window(Scribe *scribe) {
    const Stepper *stepper = &scribe->model->decoder.stepper;
    double sum = 0;
    for (scribe->written.count = 0;;) {
        ban_listed(scribe, "banned");
        if (!scribe->written.count) ban_listed(scribe, "banned_first");
        ban(scribe, scribe->end + 1,
            scribe->hearing.timestamps ? scribe->first_time : scribe->vocabulary);
        if (scribe->hearing.timestamps) keep_to_time(scribe);
        int32_t token = likeliest(scribe->logits, 0, scribe->vocabulary);
        sum += scribe->logits[token] - log_of_sum(scribe->logits, 0, scribe->vocabulary);
        require(isfinite(sum), "logits", "the model's logits are not finite");
        if (token != scribe->end) scribe->written.items[scribe->written.count++] = token;
        if (token == scribe->end || stepper->cached + 1 >= stepper->bundle->context)
            return sum / (scribe->written.count + 1);
        feed(scribe, &token, 1);
    }
}

/* Whether it holds speech. The first window that does settles the language. */
static bool hear_window(Scribe *scribe, const float *window) {
    listen_to(scribe, window);
    feed(scribe, scribe->prompt.items, scribe->prompt.count);
    const float *logits = scribe->logits;
    double no_speech =
        exp(logits[mark(scribe, "no_speech")] - log_of_sum(logits, 0, scribe->vocabulary));
    const Json *language = scribe->language;
    for (int at = 0; !scribe->language && at < scribe->languages->count; at++) {
        const Json *each = &scribe->languages->items[at];
        if (!language || logits[token_in(scribe, each)] > logits[token_in(scribe, language)])
            language = each;
    }
    int32_t opening[OPENING], count = 0;
    if (language) {
        opening[count++] = token_in(scribe, language);
        opening[count++] = mark(scribe, scribe->hearing.translate ? "translate" : "transcribe");
    }
    if (!scribe->hearing.timestamps) opening[count++] = scribe->first_time - 1;
    if (count) feed(scribe, opening, count);
    if (write_window(scribe) < DOUBTFUL && no_speech > LIKELY_NO_SPEECH) return false;
    scribe->language = language;
    return true;
}

static const char *text_of(const npuc_model *model, const int32_t *tokens, int count) {
    TextStream stream = stream_open(model->loaded->tokenizer, NULL, 0);
    for (int at = 0; at <= count; at++) stream_push(&stream, at < count ? tokens[at] : -1, at == count);
    return formatted("%.*s", stream.text.count, stream.text.count ? stream.text.items : "");
}

/* Of the written tokens from `first` to `end`, in a window of so many frames. */
static void add_segment(Scribe *scribe, int first, int end, int start_frame, int frames) {
    int32_t *words = NEW(int32_t, end - first);
    int count = 0, from = 0, to = frames;
    for (int at = first; at < end; at++) {
        int token = scribe->written.items[at], frame = (token - scribe->first_time) * FRAMES_A_ROW;
        if (frame < 0) words[count++] = token;
        else *(count ? &to : &from) = MIN(frame, frames);
    }
    if (!count) return;
    *APPEND(scribe->segments, scribe->segment_count) = (npuc_segment){
        (double)(start_frame + from) / FRAMES_A_SECOND, (double)(start_frame + to) / FRAMES_A_SECOND,
        text_of(scribe->model, words, count), words, count};
}

/* Gives the frames that they cover. Two times in a row part two segments, and the last segment is
 * left for the next window unless a time closes it. */
static int take_segments(Scribe *scribe, int start_frame, int frames) {
    const int32_t *tokens = scribe->written.items;
    int count = scribe->written.count, time = scribe->first_time, first = 0;
    for (int at = 1; at < count; at++) {
        if (tokens[at - 1] < time || tokens[at] < time) continue;
        add_segment(scribe, first, at, start_frame, frames);
        first = at;
    }
    bool is_closed = count > 1 && tokens[count - 1] >= time && tokens[count - 2] < time;
    if (first && !is_closed) return MAX(tokens[first - 1] - time, 1) * FRAMES_A_ROW;
    add_segment(scribe, first, count, start_frame, frames);
    return frames;
}

static const Entry *hearing_entry(const Bundle *bundle) {
    for (const Entry *each = bundle->entries; each < bundle->entries + bundle->entry_count; each++)
        if (each->features_port &&
            strcmp(json_string(json_member(each->features_port, "kind")), "audio") == 0)
            return each;
    fail("request", "this model takes no audio");
}

static void choose_language(Scribe *scribe) {
    static const Json NONE = {.type = JSON_OBJECT};
    const Json *port = scribe->port, *usual = json_find(port, "language");
    const char *code = scribe->hearing.language;
    scribe->languages = json_find(port, "languages") ? json_object(port, "languages") : &NONE;
    if (!scribe->languages->count) {
        require(!scribe->hearing.translate && (!code || strcmp(code, "en") == 0), "request",
                "this model knows only English, so it takes no other language and cannot translate");
    } else if (code || usual) {
        scribe->language = json_find(scribe->languages, code ? code : json_string(usual));
        require(scribe->language, "request", "the model has no language with the code '%.20s'",
                code ? code : json_string(usual));
    }
}

/* The end of the caller's words, in up to half of the context, and then the start. */
static Tokens prompt_of(const Scribe *scribe) {
    const npuc_hearing *hearing = &scribe->hearing;
    int context = scribe->model->bundle->context, count = 0;
    require(context > 2 * OPENING, "context", "a context of %d tokens is too short", context);
    require(!hearing->prompt_count || (hearing->prompt && hearing->prompt_count > 0), "request",
            "the prompt is NULL");
    int32_t *tokens = NEW(int32_t, context), *next = tokens + context;
    *--next = mark(scribe, "start");
    for (int at = hearing->prompt_count - 1; at >= 0 && count < context / 2 - 1; at--)
        if (hearing->prompt[at] >= 0 && hearing->prompt[at] < scribe->end)
            *--next = hearing->prompt[at], count++;
    if (count) *--next = mark(scribe, "previous");
    return (Tokens){next, tokens + context - next};
}

static Scribe scribe_open(npuc_model *model, npuc_hearing hearing) {
    const Bundle *bundle = model->bundle;
    const Entry *entry = hearing_entry(bundle);
    Scribe scribe = {.model = model, .entry = entry, .port = entry->features_port,
                     .hearing = hearing, .vocabulary = bundle->vocabulary,
                     .rows = entry_longest(entry)};
    scribe.end = mark(&scribe, "end"), scribe.first_time = mark(&scribe, "no_timestamps") + 1;
    require_sound(scribe.end < scribe.first_time && scribe.first_time < scribe.vocabulary &&
                      scribe.rows > 1 && entry->width >= FRAMES_IN_A_ROW + FLAGS_IN_A_ROW &&
                      (entry->width - FLAGS_IN_A_ROW) % FRAMES_IN_A_ROW == 0,
                  "the entry %s has the wrong ports", entry->name);
    choose_language(&scribe);
    int most = MAX(scribe.rows, bundle->context) + 1;
    scribe.counting = NEW(int32_t, most);
    for (int at = 0; at < most; at++) scribe.counting[at] = at - 1;
    scribe.prompt = prompt_of(&scribe);
    scribe.written.items = NEW(int32_t, bundle->context);
    scribe.logits = NEW(float, scribe.vocabulary);
    return scribe;
}

static void transcribe(npuc_model *model, const float *samples, size_t count,
                       const npuc_hearing *given, npuc_transcript *transcript) {
    reply_displace(model);
    require(transcript && (samples || !count), "request", "the samples or the transcript is NULL");
    require(count / NPUC_SAMPLE_RATE < MOST_HOURS * 3600, "request", "the sound is over %d hours",
            MOST_HOURS);
    for (size_t at = 0; at < count; at++)
        require(isfinite(samples[at]), "request", "a sample is not a finite number");
    npuc_hearing hearing = npuc_default_hearing();
    read_sized(&hearing, given, "hearing");
    /* The settings may point into the last transcript, so they are read before that is cleared. */
    Scribe scribe = scribe_open(model, hearing);
    int bands = (scribe.entry->width - FLAGS_IN_A_ROW) / FRAMES_IN_A_ROW;
    LogMel *mel = log_mel_open(samples, count, bands, scribe.rows);
    int total = count / SAMPLES_A_FRAME, most = scribe.rows * FRAMES_A_ROW;
    scribe.hearing.timestamps |= total > most;
    model->counts = (npuc_counts){0}, model->decoder.known = 0;
    heap_clear(&model->of_reply);
    heap_use(&model->of_reply);
    model_hurry(model, true);
    for (int frame = 0; frame < total;) {
        report_progress(frame, total);
        int frames = MIN(most, total - frame);
        const float *window = log_mel_window(mel, frame);
        bool has_speech = !log_mel_is_steady(mel) && hear_window(&scribe, window);
        frame += has_speech ? take_segments(&scribe, frame, frames) : frames;
    }
    report_progress(total, total);
    const char *language = scribe.language ? scribe.language->key : NULL;
    *transcript = (npuc_transcript){scribe.languages->count ? language : "en", scribe.segments,
                                    scribe.segment_count};
}

npuc_result npuc_transcribe(npuc_model *model, const float *samples, size_t count,
                            const npuc_hearing *hearing, npuc_transcript *transcript) {
    RETURN_RESULT_OF(model, transcribe(model, samples, count, hearing, transcript));
}
