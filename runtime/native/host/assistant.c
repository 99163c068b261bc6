/* Tools, schemas and reasoning for Python, which makes its own prompts and text, and runs the mask
 * in another process. tools/assistant/brief.py calls these. Each `answer` is JSON, and lasts until
 * the next call. */
#include <stdlib.h>
#include <string.h>

#include "assistant/guide.h"
#include "tasks/model.h"

typedef struct {
    Heap lasting, of_call;
    Brief brief;
    Parts parts;
    Guide *guide;
    Engine *engine;
} Assistant;

static const JsonSource FORMAT = {"request", "the format"}, MESSAGES = {"request", "the chat"};

#define RETURN_RESULT_IN(heap_name, ...) \
    RETURN_RESULT_ALONE(heap_clear(&self->of_call); heap_use(&self->heap_name); __VA_ARGS__)

NPUC_PUBLIC Assistant *npuc_host_assistant(void) { return calloc(1, sizeof(Assistant)); }

NPUC_PUBLIC void npuc_host_dismiss(Assistant *self) {
    heap_clear(&self->of_call), heap_clear(&self->lasting), free(self);
}

static Json truth(bool is) { return (Json){JSON_BOOLEAN, .number = is}; }

static const char *brief(Assistant *self, const char *format, npuc_settings settings,
                         void *library) {
    Json entry = json_parse(format, strlen(format), &FORMAT), facts = {.type = JSON_OBJECT};
    self->brief = brief_read(format_read(&entry), &settings);
    self->brief.library = library;
    Json tags = {.type = JSON_LIST}, tools = tags;
    Tags shown = parts_tags(&self->brief);
    for (int at = 0; at < shown.count; at++) json_add(&tags, NULL, json_of(shown.items[at].text));
    for (int at = 0; at < self->brief.tool_count; at++)
        json_add(&tools, NULL, json_of(self->brief.tools[at].name));
    json_add(&facts, "tags", tags);
    json_add(&facts, "names", tools);
    json_add(&facts, "is_constrained", truth(self->brief.is_constrained));
    return json_written(&facts);
}

NPUC_PUBLIC npuc_result npuc_host_brief(Assistant *self, const char *format, const char *tools,
                                        const char *choice, const char *schema, int single_call,
                                        void *library, const char **answer) {
    npuc_settings settings = npuc_default_settings();
    settings.tools = tools, settings.tool_choice = choice;
    settings.json_schema = schema, settings.single_call = single_call;
    RETURN_RESULT_IN(lasting, *answer = brief(self, format, settings, library));
}

static const char *arrange(Assistant *self, const char *chat) {
    Json messages = json_parse_exactly(chat, strlen(chat), &MESSAGES);
    Value variables = empty(MAP);
    brief_arrange(&self->brief, value_from_json(&messages, 0), variables);
    return value_written(variables);
}

/* Gives the template's variables for a list of messages. */
NPUC_PUBLIC npuc_result npuc_host_arrange(Assistant *self, const char *chat, const char **answer) {
    RETURN_RESULT_IN(of_call, *answer = arrange(self, chat));
}

/* With no text, the reply has ended. */
static const char *hear(Assistant *self, Bytes prompt_end, Bytes text) {
    Parts *parts = &self->parts;
    if (!parts->brief) *parts = parts_open(&self->brief, prompt_end);
    int reasoned = parts->reasoning.count, shown = parts->text.count;
    if (text.items) parts_push(parts, text);
    else parts_finish(parts);
    heap_use(&self->of_call);
    const npuc_reply *reply = &parts->reply;
    Json news = {.type = JSON_LIST}, nothing = {.type = JSON_NULL};
    json_add(&news, NULL,
             json_of_bytes(reply->reasoning + reasoned, reply->reasoning_length - reasoned));
    json_add(&news, NULL, json_of_bytes(reply->text + shown, reply->length - shown));
    json_add(&news, NULL, reply->fault ? json_of(reply->fault) : nothing);
    json_add(&news, NULL, reply->call_count ? json_of(reply->message.content) : nothing);
    return json_written(&news);
}

/* Gives the new reasoning, the new text, a fault, and the message if it has calls. */
NPUC_PUBLIC npuc_result npuc_host_hear(Assistant *self, char *prompt_end, int end_length,
                                       char *text, int length, const char **answer) {
    RETURN_RESULT_IN(lasting,
                     *answer = hear(self, (Bytes){prompt_end, end_length}, (Bytes){text, length}));
}

/* All that it is given must last as long as it does. */
NPUC_PUBLIC npuc_result npuc_host_lexicon(Assistant *self, const uint32_t *spellings,
                                          const uint32_t *ends, int size,
                                          const uint32_t *stop_tokens, int stop_count,
                                          Encode *encode) {
    Lexicon lexicon = {
        {{ends, size}, {spellings, 0}}, size, {stop_tokens, stop_count}, encode, NULL};
    RETURN_RESULT_IN(lasting, self->engine = engine_open(self->brief.library, &lexicon));
}

NPUC_PUBLIC npuc_result npuc_host_guide(Assistant *self, const Assistant *with_lexicon,
                                        char *prompt_end, int length) {
    Bytes end = {prompt_end, length};
    RETURN_RESULT_IN(lasting, self->guide = guide_open(&self->brief, with_lexicon->engine, end));
}

NPUC_PUBLIC npuc_result npuc_host_allow(Assistant *self, int32_t *added, int count,
                                        uint32_t *allowed, bool *is_bound) {
    RETURN_RESULT_IN(lasting,
                     *is_bound = guide_allow(self->guide, (Tokens){added, count}, allowed));
}
