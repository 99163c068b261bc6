#include "assistant/calls.h"

#include <string.h>

/* A function that matches takes a place in the text, and gives the place after, or NULL. It passes
 * NULL on, so that matches can be chained. */
typedef struct {
    const Brief *brief;
    const Format *format;
    const char *end, *unread;
    Calls calls;
    Json odd_names; /* of the tool's parameters that are no words */
} Reader;

static const char *spaces(const Reader *reader, const char *at) {
    while (at && at < reader->end && is_space(*at)) at++;
    return at;
}

static const char *word(const Reader *reader, const char *at) {
    const char *start = at;
    while (at && at < reader->end && is_in_word(*at)) at++;
    return at == start ? NULL : at;
}

/* The model may leave out the literal's white space. */
static const char *loosely(const Reader *reader, const char *at, const char *literal) {
    for (; at && literal && *literal; literal++) {
        bool has_more = at < reader->end;
        if (strncmp(literal, CALL_ID, strlen(CALL_ID)) == 0)
            at = word(reader, at) ?: at, literal += strlen(CALL_ID) - 1;
        else if (is_space(*literal)) at += has_more && is_space(*at);
        else at = has_more && *at == *literal ? at + 1 : NULL;
    }
    return literal ? at : NULL;
}

static const char *json(const Reader *reader, const char *at, Json *value) {
    Brackets quotes = reader->format->pairs ? reader->format->pairs->quotes : (Brackets){"", ""};
    bool has_tags = strlen(quotes.opening) > 1;
    JsonDialect dialect = {true, has_tags ? quotes.opening : NULL, quotes.closing};
    return at ? json_read(at, reader->end, dialect, value) : NULL;
}

static bool accept(Reader *reader, const char *name, Json arguments, const char *after) {
    const Tool *tool = brief_tool(reader->brief, name);
    if (!after || !tool || arguments.type != JSON_OBJECT) return false;
    *APPEND(reader->calls.items, reader->calls.count) = (struct Call){tool, arguments};
    reader->unread = after;
    return true;
}

/* Models order and space the members of a JSON call as they please. */
static bool accept_object(Reader *reader, const Json *call, const char *after) {
    const Json *name = json_typed(call, "name", JSON_STRING);
    const Json *given = json_get(call, "arguments") ?: json_get(call, "parameters");
    Json arguments = given ? *given : (Json){.type = JSON_OBJECT};
    if (arguments.type == JSON_STRING) {
        Reader inner = {.format = reader->format, .end = given->string + strlen(given->string)};
        if (spaces(&inner, json(&inner, given->string, &arguments)) != inner.end) return false;
    }
    return name && accept(reader, name->string, arguments, after);
}

static const char *read_objects(Reader *reader, const char *at) {
    Brackets wrapper = reader->format->wrapper;
    for (at = loosely(reader, at, wrapper.opening);;) {
        Json value;
        if (!(at = json(reader, at, &value))) return NULL;
        Json calls = value.type == JSON_LIST ? value : (Json){.items = &value, .count = 1};
        const char *closed = loosely(reader, spaces(reader, at), wrapper.closing);
        for EACH_ITEM(call, &calls)
            if (!accept_object(reader, call, closed ?: at)) return NULL;
        const char *next = spaces(reader, at = closed ?: at);
        while (!reader->format->marker && next < reader->end && (*next == ';' || *next == ','))
            next = spaces(reader, next + 1);
        const char *opened = loosely(reader, next, wrapper.opening);
        if (opened && reader->format->marker) at = opened;
        else if (loosely(reader, spaces(reader, opened ?: next), "{")) at = opened ?: next;
        else return at;
    }
}

static void note_odd_names(Reader *reader, const Json *schema) {
    const Json *properties = json_typed(schema, "properties", JSON_OBJECT) ?: &(Json){0};
    for EACH_ITEM(named, properties) {
        const char *at = named->key;
        while (*at && is_in_word(*at)) at++;
        if (*at) json_add(&reader->odd_names, NULL, json_of(named->key));
    }
    for EACH_ITEM(item, schema) note_odd_names(reader, item);
}

/* A parameter's name, if what follows one comes after it. */
static const char *key(const Reader *reader, const char *at) {
    const char *after_key = reader->format->pairs->after_key;
    if (!at) return NULL;
    for EACH_ITEM(name, &reader->odd_names) {
        size_t length = strlen(name->string);
        if (length <= (size_t)(reader->end - at) && memcmp(at, name->string, length) == 0 &&
            loosely(reader, at + length, after_key))
            return at + length;
    }
    return loosely(reader, word(reader, at), after_key) ? word(reader, at) : NULL;
}

/* The literal, if the end of a call comes after it. */
static const char *closing(const Reader *reader, const char *at, const char *literal) {
    const Format *format = reader->format;
    const char *between = format->between && *format->between ? format->between : NULL;
    at = loosely(reader, at, literal);
    bool is_closed = (*format->closing || !between) && loosely(reader, at, format->closing);
    return is_closed || loosely(reader, at, between) ? at : NULL;
}

/* What follows a value, if another pair or the end of the call comes after it. */
static const char *value_end(const Reader *reader, const char *at) {
    const Pairs *pairs = reader->format->pairs;
    at = loosely(reader, at, pairs->after_value);
    bool is_end =
        key(reader, loosely(reader, at, pairs->separator)) || closing(reader, at, pairs->after);
    return is_end ? at : NULL;
}

static const char *read_value(const Reader *reader, const char *at, Json *value) {
    if (*reader->format->pairs->quotes.opening) {
        at = json(reader, at, value);
        return value_end(reader, at) ?: value_end(reader, spaces(reader, at));
    }
    for (const char *end = at, *after; end <= reader->end; end++, work_tick())
        if ((after = value_end(reader, end))) return *value = json_of_bytes(at, end - at), after;
    return NULL;
}

static const char *read_pairs(Reader *reader, const char *start, const Tool *tool,
                              Json *arguments) {
    const Pairs *pairs = reader->format->pairs;
    reader->odd_names = (Json){.type = JSON_LIST};
    note_odd_names(reader, &tool->schema.root), note_odd_names(reader, &tool->schema.definitions);
    const char *at = loosely(reader, start, pairs->before), *after = NULL;
    if (!key(reader, at)) return closing(reader, start, pairs->none);
    for (const char *end; (end = key(reader, at)); at = loosely(reader, after, pairs->separator)) {
        const char *name = json_of_bytes(at, end - at).string;
        Json value, *earlier = (Json *)json_get(arguments, name);
        if (!(after = read_value(reader, loosely(reader, end, pairs->after_key), &value)))
            return NULL;
        if (earlier) *earlier = value, earlier->key = (char *)name;
        else json_add(arguments, name, value);
    }
    return closing(reader, after, pairs->after);
}

static const char *read_named(Reader *reader, const char *at) {
    const Format *format = reader->format;
    for (at = loosely(reader, at, format->opening); word(reader, at);) {
        const char *name = json_of_bytes(at, word(reader, at) - at).string;
        const Tool *tool = brief_tool(reader->brief, name);
        Json arguments = {.type = JSON_OBJECT};
        if (!tool) break;
        at = loosely(reader, word(reader, at), format->middle);
        at =
            format->pairs ? read_pairs(reader, at, tool, &arguments) : json(reader, at, &arguments);
        if (!accept(reader, name, arguments, at)) break;
        const char *next =
            format->between && *format->between ? loosely(reader, at, format->between) : NULL;
        if (!word(reader, next)) return loosely(reader, at, format->closing);
        at = next;
    }
    return NULL;
}

Calls calls_read(const Brief *brief, Bytes *text) {
    Reader reader = {brief, &brief->format, .end = text->items + text->count};
    const char *start = spaces(&reader, text->items);
    while (reader.end > start && is_space(reader.end[-1])) reader.end--;
    const char *after = (brief->format.wrapper.opening ? read_objects : read_named)(&reader, start);
    if (!reader.calls.count) return reader.calls;
    after = after ? spaces(&reader, after) : reader.unread;
    *text = (Bytes){(char *)after, reader.end - after};
    if (!brief->in_parallel) reader.calls.count = 1;
    const Pairs *pairs = brief->format.pairs;
    for (int at = 0; pairs && !*pairs->quotes.opening && at < reader.calls.count; at++)
        read_bare_arguments(brief, &reader.calls.items[at]);
    return reader.calls;
}
