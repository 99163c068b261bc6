/* From text or a chat to tokens, as tools/running/prompts.py does it. */
#include <string.h>

#include "tasks/entries.h"
#include "tasks/settings.h"
#include "text/template.h"

static const JsonSource VARIABLES = {"request", "template_variables"};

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
    Json document = json_parse(given, strlen(given), &VARIABLES);
    require(document.type == JSON_OBJECT, "request", "%s must be a JSON object", VARIABLES.name);
    for (const Json *item = document.items; item < document.items + document.count; item++) {
        require(strcmp(item->key, "messages") && strcmp(item->key, "tools") &&
                    strcmp(item->key, "add_generation_prompt"),
                "request", "npuc sets the template variable '%s' itself", item->key);
        map_name(variables, item->key, value_from_json(item, QUOTED));
    }
    return variables;
}

/* The chat without the messages from `gap` up to `resumed`. Only the result takes up the call's
 * heap, since a call may render many times. */
static Text render(npuc_model *model, const npuc_message *messages, int count, int gap, int resumed,
                   const npuc_settings *settings) {
    Heap *work = heap_within();
    Heap *outer = heap_use(work);
    Value chat = empty(LIST), variables = variables_for(model, settings->template_variables);
    for (int at = 0; at < count; at++) {
        if (at >= gap && at < resumed) continue;
        const npuc_message *given = &messages[at];
        Value message = empty(MAP);
        map_name(message, "role", string(chars_given(given->role, 0, 0, "a role")));
        map_name(message, "content",
                 string(chars_given(given->content, given->length, QUOTED, "a message")));
        list_add(chat, message);
    }
    map_name(variables, "messages", chat);
    map_name(variables, "add_generation_prompt", boolean(true));
    Chars text = template_render(model->loaded->template, variables);
    Tokens made = tokenizer_encode(tokenizer_of(model), text, false);
    heap_use(outer);
    Text tokens = {copy_of(made.items, made.count, sizeof *made.items), made.count};
    release(work);
    return tokens;
}

static void check_chat(const npuc_model *model, const npuc_message *messages, int count) {
    entry_giving(model, GIVES_LOGITS);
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

Text encode_chat(npuc_model *model, const npuc_message *messages, int count,
                 const npuc_settings *settings, int *dropped) {
    check_chat(model, messages, count);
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
    return render(model, messages, count, opening, turns[low], settings);
}

/* Some templates put the system's message inside the user's, or refuse a chat with no user. So this
 * keeps what two different next turns have in common. */
Text encode_opening(npuc_model *model, const npuc_message *messages, int count,
                    const npuc_settings *settings) {
    check_chat(model, messages, count);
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
    npuc_settings settings = settings_read(given);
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
