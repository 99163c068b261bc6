/* Starting a reply from a caller's settings, and handing out its tokens and text. */
#include <string.h>

#include "tasks/assisting.h"
#include "tasks/drafters.h"
#include "tasks/settings.h"

Drafter *built_in_drafter(const npuc_model *model, const npuc_settings *settings) {
    return drafter_for(model->bundle, model->draft_model, settings);
}

static Text all_stop_tokens(const npuc_model *model, const npuc_settings *settings) {
    Table own = model->loaded->stop_tokens;
    int count = own.count + settings->stop_token_count;
    int32_t *tokens = NEW(int32_t, count);
    for (int at = 0; at < count; at++)
        tokens[at] = at < own.count ? (int32_t)own.words[at] : settings->stop_tokens[at - own.count];
    return (Text){tokens, count};
}

static void check_prompt(const Bundle *bundle, Text prompt) {
    require(bundle->program_count, "request", "this model embeds or reranks, and writes no text");
    require(prompt.tokens && prompt.count > 0, "request", "the prompt is empty");
    require(prompt.count <= bundle->context, "context",
            "the prompt has %d tokens, but the context holds %d", prompt.count, bundle->context);
    for (int at = 0; at < prompt.count; at++)
        require(prompt.tokens[at] >= 0 && prompt.tokens[at] < bundle->vocabulary, "request",
                "token %d is outside the model's vocabulary of %d", prompt.tokens[at],
                bundle->vocabulary);
}

/* What the reply holds is kept until the next starts, since its last piece points into it. */
void reply_end(npuc_model *model) {
    model->is_replying = false;
    model_hurry(model, false); /* a chat mostly waits for its user */
}

void reply_displace(npuc_model *model) {
    atomic_store(&model->is_cancelled, false);
    model->is_replying = false;
}

static npuc_settings take_over(npuc_model *model, const npuc_settings *given) {
    reply_displace(model);
    return settings_read(model, given);
}

static void begin(npuc_model *model, Text prompt, bool is_chat, const npuc_settings *settings,
                  MakeDrafter *make_drafter) {
    check_prompt(model->bundle, prompt);
    require(model->loaded->tokenizer || !settings->stop_count, "request",
            "this bundle takes only token ids, so it has no stop strings");
    Adapter **adapter = &model->decoder.stepper.adapter;
    adapter_choose(adapter, model->bundle, settings->adapter, settings->adapter_strength,
                   &model->lasting);
    model->decoder.origin = adapter_origin(*adapter);
    /* The prompt may be the last reply's own, so it is copied before that is cleared. */
    prompt.tokens = copy_of(prompt.tokens, prompt.count, sizeof *prompt.tokens);
    model->counts = (npuc_counts){0}, model->parts = NULL;
    heap_clear(&model->of_reply);
    heap_use(&model->of_reply);
    prompt.tokens = copy_of(prompt.tokens, prompt.count, sizeof *prompt.tokens);
    model->stream = stream_open(model->loaded->tokenizer, settings->stop, settings->stop_count);
    Guide *guide = assist_begin(model, prompt, is_chat, settings);
    Request request = {prompt, all_stop_tokens(model, settings), *settings,
                       make_drafter(model, settings),
                       images_place(&model->decoder.gallery, model->bundle, prompt, settings),
                       guide};
    decoder_begin(&model->decoder, &request);
    for (int at = 0; !is_chat && at < prompt.count; at++)
        stream_skip(&model->stream, prompt.tokens[at]);
    model->counts = (npuc_counts){prompt.tokens, prompt.count, model->decoder.reused, 0, 0};
    model->is_replying = true;
}

static void chat(npuc_model *model, const npuc_message *messages, int count,
                 const npuc_settings *given) {
    npuc_settings settings = take_over(model, given);
    int dropped = 0;
    Text prompt = encode_chat(model, messages, count, &settings, &dropped);
    begin(model, prompt, true, &settings, built_in_drafter);
    model->counts.dropped_messages = dropped;
}

npuc_result npuc_chat(npuc_model *model, const npuc_message *messages, int count,
                      const npuc_settings *settings) {
    RETURN_RESULT_OF(model, chat(model, messages, count, settings));
}

npuc_result npuc_complete(npuc_model *model, const char *text, size_t length,
                          const npuc_settings *given) {
    RETURN_RESULT_OF(model, npuc_settings settings = take_over(model, given);
                     require(!settings.image_count, "request", "images go in a chat's messages");
                     Text prompt = encode_text(model, text, length);
                     begin(model, prompt, false, &settings, built_in_drafter));
}

void reply_to_tokens(npuc_model *model, Text prompt, const npuc_settings *given,
                     MakeDrafter *make_drafter) {
    npuc_settings settings = take_over(model, given);
    begin(model, prompt, false, &settings, make_drafter);
}

npuc_result npuc_continue(npuc_model *model, const int32_t *tokens, int count,
                          const npuc_settings *given) {
    RETURN_RESULT_OF(model, reply_to_tokens(model, (Text){tokens, count}, given, built_in_drafter));
}

static void prepare(npuc_model *model, const npuc_message *messages, int count,
                    const npuc_settings *given) {
    npuc_settings settings = take_over(model, given);
    Text opening = encode_opening(model, messages, count, &settings);
    if (!opening.count) return;
    settings.json_schema = settings.tools = settings.tool_choice = NULL; /* nothing is written */
    begin(model, opening, true, &settings, built_in_drafter);
    model->is_replying = false;
    model_hurry(model, true);
    decoder_read_prompt(&model->decoder);
}

npuc_result npuc_prepare(npuc_model *model, const npuc_message *messages, int count,
                         const npuc_settings *settings) {
    RETURN_RESULT_OF(model, prepare(model, messages, count, settings));
}

static void next(npuc_model *model, npuc_piece *piece) {
    require(piece, "request", "the piece is NULL");
    require(model->is_replying, "request", "no reply is under way");
    model->is_replying = false; /* as it stays, if this fails */
    heap_use(&model->of_reply);
    model_hurry(model, true);
    Chosen chosen = decoder_next(&model->decoder);
    model->counts.reply_tokens += chosen.token >= 0;
    Bytes text = stream_push(&model->stream, chosen.ending == NPUC_STOP_TOKEN ? -1 : chosen.token,
                             chosen.ending != NPUC_MORE);
    npuc_ending ending = model->stream.has_stopped ? NPUC_STOP_STRING : chosen.ending;
    *piece = (npuc_piece){chosen.token, chosen.logit, text.items, text.count, ending};
    assist_with(model, piece);
    model->is_replying = ending == NPUC_MORE;
}

npuc_result npuc_next(npuc_model *model, npuc_piece *piece) {
    RETURN_RESULT_OF(model, next(model, piece));
}

bool npuc_takes_images(const npuc_model *model) {
    return model && bundle_entry(model->bundle, GIVES_ROWS);
}

void npuc_cancel(npuc_model *model) {
    if (model) atomic_store(&model->is_cancelled, true);
}

npuc_counts npuc_count(const npuc_model *model) { return model ? model->counts : (npuc_counts){0}; }
