#include "assistant/brief.h"

#include <string.h>

enum { LONGEST_NAME = 128 };

static const JsonSource TOOLS = {"request", "tools"}, SCHEMA = {"request", "the schema"},
                        CHOICE = {"request", "tool_choice"};
static const char SHAPE[] = "give {\"type\": \"function\", \"function\": {\"name\": ..., "
                            "\"description\": ..., \"parameters\": ...}}";

/* `words` has a space before and after each. */
static bool is_among(const char *word, const char *words) {
    return !strchr(word, ' ') && strstr(words, formatted(" %s ", word));
}

static bool lacks_or_has(const Json *object, const char *key, const char *text) {
    const Json *found = json_get(object, key);
    return !found || (found->type == JSON_STRING && strcmp(found->string, text) == 0);
}

static Json parsed(const char *text, const JsonSource *source) {
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0) text += 3;
    return json_parse_exactly(text, strlen(text), source);
}

/* A reply's schema, taken out of OpenAI's `response_format` if it comes in one. */
static const Json *unwrapped(const Json *given) {
    require(given->type == JSON_OBJECT || given->type == JSON_BOOLEAN, "request",
            "the schema must be a JSON object");
    const Json *inner = NULL, *stray = NULL;
    int unwrapping = 0, constraining = 0;
    for EACH_ITEM(member, given) {
        if (!is_among(member->key, " type name description strict ")) inner = member, unwrapping++;
        constraining += keyword_named(member->key) != NULL;
        if (!stray &&
            !is_among(member->key, " $schema $id $comment title description default examples "))
            stray = member;
    }
    if (unwrapping == 1 && is_among(inner->key, " json_schema schema ") &&
        inner->type == JSON_OBJECT && lacks_or_has(given, "type", "json_schema"))
        return unwrapped(inner);
    if (given->count == 1 && json_get(given, "type") && lacks_or_has(given, "type", "json_object"))
        return schema_of("type", json_of("object"));
    require(constraining || !stray, "request",
            "the schema constrains nothing: '%s' is not a keyword that does; give a JSON Schema, "
            "such as {\"type\": \"object\", \"properties\": {...}}",
            stray->key);
    return given;
}

static Linked link_arguments(const char *name, const Json *given, int *parts) {
    static const char NONE[] = "{\"properties\": {}, \"additionalProperties\": false}";
    bool is_empty =
        !given || given->type == JSON_NULL || (given->type >= JSON_LIST && !given->count);
    Json listed = is_empty ? parsed(NONE, &TOOLS) : *given, schema = {.type = JSON_OBJECT};
    const Json *properties = json_get(&listed, "properties");
    require(listed.type == JSON_OBJECT && lacks_or_has(&listed, "type", "object") &&
                (!properties || properties->type == JSON_OBJECT),
            "request", "the parameters of the tool '%s' must be the schema of an object", name);
    if (!json_get(&listed, "type")) json_add(&schema, "type", json_of("object"));
    for EACH_ITEM(member, &listed) json_add(&schema, member->key, *member);
    return schema_link(&schema, parts);
}

/* From OpenAI's form, or from the bare function. */
static void add_tool(Brief *brief, const Json *given, int *parts) {
    const Json *function = json_get(given, "function") ?: given;
    const Json *named = json_typed(function, "name", JSON_STRING);
    require(named && lacks_or_has(given, "type", "function"), "request",
            "tool %d is not a function with a name: %s", brief->tool_count + 1, SHAPE);
    Tool tool = {named->string, {.type = JSON_OBJECT}, .is_allowed = false};
    bool is_word = *tool.name && strlen(tool.name) <= LONGEST_NAME;
    for (const char *at = tool.name; *at; at++) is_word &= is_in_word(*at) && !(*at & 0x80);
    require(is_word, "request", "the tool's name %s must be letters, digits, '_', '-' or '.'",
            json_written(named));
    for (int at = 0; at < brief->tool_count; at++)
        require(strcmp(brief->tools[at].name, tool.name), "request", "two tools are named '%s'",
                tool.name);
    for EACH_ITEM(member, function) {
        require(!is_among(member->key, " input_schema inputSchema schema properties "), "request",
                "the tool '%s' has '%s': call it 'parameters'", tool.name, member->key);
        if (strcmp(member->key, "type") && member->type != JSON_NULL)
            json_add(&tool.function, member->key, *member);
    }
    tool.schema = link_arguments(tool.name, json_get(function, "parameters"), parts);
    *APPEND(brief->tools, brief->tool_count) = tool;
}

static void choose_tools(Brief *brief, const char *choice, bool single_call) {
    bool is_auto = strcmp(choice, "auto") == 0, is_any = is_auto || strcmp(choice, "required") == 0;
    if (strcmp(choice, "none") == 0 || (is_auto && !brief->tool_count)) return;
    require(brief->tool_count, "request", "tool_choice needs tools");
    if (*choice == '{') {
        Json given = parsed(choice, &CHOICE);
        const Json *name = json_typed(json_get(&given, "function") ?: &given, "name", JSON_STRING);
        choice = name ? name->string : choice;
    }
    brief->is_constrained = brief->needs_call = !is_auto;
    brief->in_parallel = is_any && !single_call;
    for (Tool *tool = brief->tools; tool < brief->tools + brief->tool_count; tool++) {
        const Json *strict = json_get(&tool->function, "strict");
        brief->is_constrained |= strict && strict->number;
        brief->offers_tools |= tool->is_allowed = is_any || strcmp(tool->name, choice) == 0;
    }
    require(brief->offers_tools, "request",
            "unknown tool_choice '%s': give auto, none, required, or a tool's name", choice);
}

Brief brief_read(Format format, const npuc_settings *settings) {
    Brief brief = {.format = format};
    const char *tools = settings->tools ?: "[]", *schema = settings->json_schema;
    size_t most = MOST_SCHEMA_BYTES + 1;
    check_limit(strnlen(tools, most) + strnlen(schema ?: "", most), MOST_SCHEMA_BYTES, "bytes");
    work_begin();
    int parts = 0;
    Json listed = parsed(tools, &TOOLS);
    require(listed.type == JSON_LIST, "request", "tools must be a list: %s", SHAPE);
    for EACH_ITEM(tool, &listed) add_tool(&brief, tool, &parts);
    choose_tools(&brief, settings->tool_choice ?: "auto", settings->single_call);
    if (schema) {
        Json given = parsed(schema, &SCHEMA);
        Linked linked = schema_link(unwrapped(&given), &parts);
        brief.schema = copy_of(&linked, 1, sizeof linked), brief.is_constrained = true;
    }
    return brief;
}

const Tool *brief_tool(const Brief *brief, const char *name) {
    for (int at = 0; at < brief->tool_count; at++)
        if (brief->tools[at].is_allowed && strcmp(brief->tools[at].name, name) == 0)
            return &brief->tools[at];
    return NULL;
}
