#include "tasks/assisting.h"

enum { USUAL_TOKENS = 256, ENDING_TOKENS = 32 };

Brief brief_for(const npuc_model *model, const npuc_settings *settings) {
    return brief_read(format_read(json_get(&model->loaded->tables.header, "format")), settings);
}

void settle_brief(const npuc_model *model, npuc_settings *settings) {
    bool is_constrained = brief_for(model, settings).is_constrained;
    if (settings->max_tokens == NPUC_USUAL_TOKENS)
        settings->max_tokens = is_constrained ? INT32_MAX : USUAL_TOKENS;
    const char **texts[] = {&settings->json_schema, &settings->tools, &settings->tool_choice};
    for (int at = 0; at < 3; at++)
        if (*texts[at]) *texts[at] = formatted("%s", *texts[at]); /* it may be the last reply's */
}

/* llguidance calls this, and no failure may leave through it. */
static int encode(const void *tokenizer, const char *text, int length, int32_t *tokens,
                  int capacity) {
    Heap heap = {0};
    Attempt attempt;
    volatile int count = 0;
    attempt_begin(&attempt, &heap, NULL);
    if (!setjmp(attempt.escape)) {
        Tokens made = tokenizer_encode(tokenizer, chars_from(text, length, 0, "a grammar"), false);
        for (int at = 0; at < MIN(made.count, capacity); at++) tokens[at] = made.items[at];
        count = made.count;
    }
    attempt_end(&attempt);
    heap_clear(&heap);
    return count;
}

static void open_engine(void *given) {
    npuc_model *model = given;
    Loaded *loaded = model->loaded;
    const Tokenizer *tokenizer = tokenizer_of(model);
    Lexicon lexicon = {tokenizer->vocabulary.spellings, model->bundle->vocabulary,
                       loaded->stop_tokens, encode, tokenizer};
    turn_take(&loaded->queue);
    Heap *outer = heap_use(&loaded->heap);
    if (!loaded->engine) loaded->engine = engine_open(NULL, &lexicon);
    heap_use(outer);
}

/* In an attempt of its own, so that other conversations do not also wait for the grammar. */
static const Engine *engine_of(npuc_model *model) {
    if (turn_is_held(&model->loaded->queue)) open_engine(model);
    else succeeds(open_engine, model, "");
    return model->loaded->engine;
}

Guide *assist_begin(npuc_model *model, Text prompt, bool is_chat, const npuc_settings *settings) {
    Brief *brief = NEW(Brief, 1);
    *brief = brief_for(model, settings);
    require(is_chat || !brief->tool_count, "request",
            "tools go through the chat template, which this prompt does not");
    if (!is_chat) brief->format.reasoning = (Brackets){0};
    TextStream *stream = &model->stream;
    stream->tags = parts_tags(brief);
    Bytes end = bytes_of("");
    for (int at = MAX(prompt.count - ENDING_TOKENS, 0); is_chat && at < prompt.count; at++) {
        Bytes spelt = vocabulary_spelling(&stream->tokenizer->vocabulary, prompt.tokens[at]);
        spelt = tag_spelling(stream->tags, prompt.tokens[at], spelt);
        bytes_add(&end, spelt.items, spelt.count);
    }
    Parts parts = parts_open(brief, end);
    model->parts = copy_of(&parts, 1, sizeof parts);
    return brief->is_constrained ? guide_open(brief, engine_of(model), end) : NULL;
}

void assist_with(npuc_model *model, npuc_piece *piece) {
    Parts *parts = model->parts;
    int shown = parts->text.count;
    parts_push(parts, (Bytes){(char *)piece->text, piece->length});
    if (piece->ending) parts_finish(parts);
    piece->text = parts->text.items + shown, piece->length = parts->text.count - shown;
    const char *fault = parts->reply.fault;
    if (!fault || (piece->ending != NPUC_STOP_TOKEN && piece->ending != NPUC_STOP_STRING)) return;
    parts->reply.call_count = 0;
    require(piece->ending == NPUC_STOP_TOKEN, "schema",
            "the reply was cut short at a stop string, so it does not fit its schema");
    fail("schema", "the reply does not fit its schema: %s", fault);
}

const npuc_reply *npuc_reply_of(const npuc_model *model) {
    static const npuc_reply NONE = {"", "", .message = {"assistant", "", 0}};
    return model && model->parts ? &model->parts->reply : &NONE;
}
