/* From text or a chat to tokens, as tools/running/prompts.py does it. */
#include <string.h>

#include "tasks/assisting.h"
#include "tasks/entries.h"
#include "tasks/settings.h"
#include "text/template.h"

static const JsonSource VARIABLES = {"request", "template_variables"},
                        MESSAGE = {"request", "a message in JSON"};

const Tokenizer *tokenizer_of(const npuc_model *model) {
    require(model->loaded->tokenizer, "request",
            "this bundle takes only token ids: `npuc deploy --app` writes one that takes text");
    return model->loaded->tokenizer;
}

Chars chars_given(const char *text, size_t length, uint32_t mark, const char *what) {
    require(text, "request", "%s is NULL", what);
    return chars_from(text, length ? length : strlen(text), mark, what);
}

Text encode_text(const npuc_model *model, const char *text, size_t length) {
    Tokens made =
        tokenizer_encode(tokenizer_of(model), chars_given(text, length, 0, "the text"), true);
    return (Text){made.items, made.count};
}

static Value variables_for(const npuc_model *model, const char *given) {
    Value variables = value_from_json(json_object(&model->loaded->tables.header, "variables"), 0);
    if (!given) return variables;
    Json document = json_parse_exactly(given, strlen(given), &VARIABLES);
    require(document.type == JSON_OBJECT, "request", "%s must be a JSON object", VARIABLES.name);
    for (const Json *item = document.items; item < document.items + document.count; item++) {
        require(strcmp(item->key, "messages") && strcmp(item->key, "tools") &&
                    strcmp(item->key, "add_generation_prompt"),
                "request", "npuc sets the template variable '%s' itself", item->key);
        map_name(variables, item->key, value_from_json(item, QUOTED));
    }
    return variables;
}

static void add_part(Value parts, const char *type, Chars text) {
    Value part = empty(MAP);
    map_name(part, "type", string(chars_of(type)));
    if (text.count) map_name(part, "text", string(text));
    if (text.count || strcmp(type, "text")) list_add(parts, part);
}

/* A string; or if it has images, a list of parts. */
static Value content_of(const npuc_message *message, int number, const npuc_settings *settings) {
    const char *text = message->content;
    Chars whole = chars_given(text, message->length, QUOTED, "a message");
    size_t done = 0, length = message->length ? message->length : strlen(text);
    Value parts = empty(LIST);
    for (int at = 0; at < settings->image_count; at++) {
        size_t offset = settings->images[at].offset;
        if (settings->images[at].message != number) continue;
        require(offset >= done && offset <= length, "request",
                "an image's offset is past its message's end, or before the last image's");
        const char *what = "the text before an image";
        add_part(parts, "text", chars_from(text + done, offset - done, QUOTED, what));
        add_part(parts, "image", (Chars){0});
        done = offset;
    }
    if (!parts.items->count) return string(whole);
    add_part(parts, "text", chars_from(text + done, length - done, QUOTED, "a message"));
    return parts;
}

static Value message_of(const npuc_message *given, int number, const npuc_settings *settings) {
    Value message = empty(MAP), content = content_of(given, number, settings);
    const char *role = given->role;
    if (strcmp(role, NPUC_JSON_ROLE) == 0) {
        Json whole =
            json_parse_exactly(given->content, given->length ?: strlen(given->content), &MESSAGE);
        role = json_string(json_member(&whole, "role"));
        require(!strcmp(role, "assistant") || !strcmp(role, "tool"), "request",
                "a message in JSON must be the assistant's or a tool's");
        message = value_from_json(&whole, QUOTED);
        const Json *own = json_find(&whole, "content");
        content = own ? value_from_json(own, QUOTED) : string((Chars){0});
    }
    map_name(message, "role", string(chars_of(role)));
    map_name(message, "content", content);
    return message;
}

/* Only the template's own marks count, so that no message can take an image's place. */
static int find_mark(Chars text, Chars mark, int from) {
    for (int at = from; mark.count && at + mark.count <= text.count; at++)
        if (!memcmp(text.items + at, mark.items, mark.count * sizeof *mark.items)) return at;
    return -1;
}

static Chars with_images(const Bundle *bundle, Chars text, int gap, int resumed,
                         const npuc_settings *settings) {
    Tiling tiling = tiling_read(tower_of(bundle)->features_port);
    Chars mark = chars_of(json_string(json_member(tiling.settings, "mark"))), made = {0};
    int done = 0;
    for (int at = 0; at < settings->image_count; at++) {
        npuc_image image = settings->images[at];
        if (image.message >= gap && image.message < resumed) continue;
        int found = find_mark(text, mark, done);
        require(found >= 0, "request",
                "the chat template made no room for an image: put them in the user's messages");
        Size size = {image.width, image.height};
        Layout layout = tiling_lay_out(&tiling, size, settings->max_tiles);
        chars_append(&made, chars_slice(text, done, found));
        chars_append(&made, chars_of(tiling_text(&tiling, layout)));
        done = found + mark.count;
    }
    chars_append(&made, chars_slice(text, done, text.count));
    return made;
}

/* The chat without the messages from `gap` up to `resumed`. Only the result takes up the call's
 * heap, since a call may render many times. */
static Text render(npuc_model *model, const npuc_message *messages, int count, int gap, int resumed,
                   const npuc_settings *settings) {
    Heap *work = heap_within();
    Heap *outer = heap_use(work);
    Value chat = empty(LIST), variables = variables_for(model, settings->template_variables);
    for (int at = 0; at < count; at++)
        if (at < gap || at >= resumed) list_add(chat, message_of(&messages[at], at, settings));
    Brief brief = brief_for(model, settings);
    brief_arrange(&brief, chat, variables);
    map_name(variables, "add_generation_prompt", boolean(true));
    Chars text = template_render(model->loaded->template, variables);
    if (settings->image_count) text = with_images(model->bundle, text, gap, resumed, settings);
    Tokens made = tokenizer_encode(tokenizer_of(model), text, false);
    heap_use(outer);
    Text tokens = {copy_of(made.items, made.count, sizeof *made.items), made.count};
    release(work);
    return tokens;
}

static void check_chat(const npuc_model *model, const npuc_message *messages, int count,
                       const npuc_settings *settings) {
    entry_giving(model, GIVES_LOGITS);
    if (settings->image_count) tower_of(model->bundle);
    for (int at = 0, last = 0; at < settings->image_count; last = settings->images[at++].message)
        require(settings->images[at].message >= last && settings->images[at].message < count,
                "request", "each image must name one of the messages, in their order");
    tokenizer_of(model);
    require(model->loaded->template, "request",
            "the bundle has no chat template: use npuc_complete");
    require(messages && count > 0, "request", "the chat has no messages");
    for (int at = 0; at < count; at++) {
        const char *role = messages[at].role;
        require(role && *role && !role[strspn(role, "abcdefghijklmnopqrstuvwxyz_")], "request",
                "a message's role must be a word such as system, user or assistant");
    }
}

static void drop_images(npuc_settings *settings, int gap, int resumed) {
    npuc_image *kept = NEW(npuc_image, settings->image_count);
    int count = 0;
    for (int at = 0; at < settings->image_count; at++)
        if (settings->images[at].message < gap || settings->images[at].message >= resumed)
            kept[count++] = settings->images[at];
    settings->images = kept, settings->image_count = count;
}

Text encode_chat(npuc_model *model, const npuc_message *messages, int count,
                 npuc_settings *settings, int *dropped) {
    check_chat(model, messages, count, settings);
    int context = model->bundle->context, room = context - MIN(settings->max_tokens, context / 4);
    Text whole = render(model, messages, count, 0, 0, settings);
    int opening = 0, *turns = NULL, turn_count = 0;
    while (opening < count && strcmp(messages[opening].role, "system") == 0) opening++;
    for (int at = opening + 1; at < count; at++)
        if (strcmp(messages[at].role, "user") == 0) *APPEND(turns, turn_count) = at;
    if (!settings->drop_turns || !turn_count || whole.count <= room) return whole;

    /* What is left must be read again, so enough goes to make room for several more turns. */
    int low = 0, high = turn_count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        Text kept = render(model, messages, count, opening, turns[middle], settings);
        if (kept.count <= room - context / 4) high = middle;
        else low = middle + 1;
    }
    *dropped = turns[low] - opening;
    drop_images(settings, opening, turns[low]);
    return render(model, messages, count, opening, turns[low], settings);
}

/* Some templates put the system's message inside the user's, or refuse a chat with no user. So this
 * keeps what two different next turns have in common. */
Text encode_opening(npuc_model *model, const npuc_message *messages, int count,
                    const npuc_settings *settings) {
    check_chat(model, messages, count, settings);
    if (strcmp(messages[count - 1].role, "user") == 0)
        return render(model, messages, count, 0, 0, settings);
    npuc_message *longer = NEW(npuc_message, count + 1);
    memcpy(longer, messages, count * sizeof *messages);
    longer[count] = (npuc_message){"user", "a", 0};
    Text one = render(model, longer, count + 1, 0, 0, settings);
    longer[count].content = "?";
    Text other = render(model, longer, count + 1, 0, 0, settings);
    int shared = 0;
    while (shared < MIN(one.count, other.count) && one.tokens[shared] == other.tokens[shared])
        shared++;
    return (Text){one.tokens, shared};
}

static void tokenize(npuc_model *model, const char *text, size_t length, int32_t *tokens,
                     int capacity, int *count) {
    require(count && (tokens || capacity <= 0), "request", "the place for the tokens is NULL");
    Text made = encode_text(model, text, length);
    for (int at = 0; at < MIN(made.count, capacity); at++) tokens[at] = made.tokens[at];
    *count = made.count;
}

npuc_result npuc_tokenize(npuc_model *model, const char *text, size_t length, int32_t *tokens,
                          int capacity, int *count) {
    RETURN_RESULT_OF(model, tokenize(model, text, length, tokens, capacity, count));
}

static void count_tokens(npuc_model *model, const npuc_message *messages, int count,
                         const npuc_settings *given, int *tokens) {
    require(tokens, "request", "the place for the count is NULL");
    npuc_settings settings = settings_read(model, given);
    *tokens = encode_chat(model, messages, count, &settings, &(int){0}).count;
}

npuc_result npuc_count_tokens(npuc_model *model, const npuc_message *messages, int count,
                              const npuc_settings *settings, int *tokens) {
    RETURN_RESULT_OF(model, count_tokens(model, messages, count, settings, tokens));
}

const char *npuc_spelling(const npuc_model *model, int32_t token, size_t *length) {
    const Tokenizer *tokenizer = model ? model->loaded->tokenizer : NULL;
    Bytes bytes = tokenizer ? vocabulary_spelling(&tokenizer->vocabulary, token) : (Bytes){"", 0};
    if (length) *length = bytes.count;
    return bytes.items;
}
