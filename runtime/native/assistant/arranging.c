/* How a chat tells the model of its tools, of its earlier calls, and of their results. */
#include <string.h>

#include "assistant/brief.h"

static Value text(const char *words) {
    return string(chars_from(words, strlen(words), QUOTED, "a text"));
}

/* Undefined if there is none. */
static Value field(Value map, const char *name) {
    return map.type == MAP ? item_of(map, text(name)) : (Value){0};
}

static bool has_role(Value message, const char *role) {
    return are_equal(field(message, "role"), text(role));
}

static Value copy_with(Value map, const char *name, Value value) {
    Value made = empty(MAP);
    for (int at = 0; at < map.items->count; at++) list_add(made, map.items->items[at]);
    map_name(made, name, value);
    return made;
}

static Value message_of(Value role, Value content) {
    return copy_with(copy_with(empty(MAP), "role", role), "content", content);
}

static Value as_function(Value function, Value id) {
    Value wrapped = id.type == UNDEFINED ? empty(MAP) : copy_with(empty(MAP), "id", id);
    return copy_with(copy_with(wrapped, "type", text("function")), "function", function);
}

/* Some templates fail on a member that is left out. */
static Value described(const Tool *tool) {
    Value none = copy_with(copy_with(empty(MAP), "type", text("object")), "properties", empty(MAP));
    Value function = copy_with(empty(MAP), "name", text(tool->name));
    map_name(function, "description", text(""));
    map_name(function, "parameters", none);
    Items given = *value_from_json(&tool->function, QUOTED).items;
    for (int at = 0; at < given.count; at += 2)
        if (!chars_spell(given.items[at].text, "strict"))
            map_set(function, given.items[at], given.items[at + 1]);
    return function;
}

/* OpenAI's API gives the arguments as JSON text, and templates want them parsed. */
static Value past_call(Value call) {
    Value function = field(call, "function").type == UNDEFINED ? call : field(call, "function");
    Value name = field(function, "name"), arguments = field(function, "arguments");
    if (!is_true(arguments)) arguments = empty(MAP);
    if (arguments.type == STRING) {
        Bytes written = chars_to_bytes(arguments.text);
        Json read;
        const char *end =
            json_read(written.items, written.items + written.count, (JsonDialect){0}, &read);
        if (end && !end[strspn(end, " \t\r\n")]) arguments = value_from_json(&read, QUOTED);
    }
    require(name.type == STRING && arguments.type == MAP, "request",
            "a message's tool call must have a name, and a JSON object of arguments");
    function = copy_with(copy_with(empty(MAP), "name", name), "arguments", arguments);
    return as_function(function, field(call, "id"));
}

static const char *written_call(const Format *format, const char *name, const char *arguments) {
    return formatted("%s%s%s%s%s", format->opening, name, format->middle, arguments,
                     format->closing);
}

/* The content with more after it. Content may be a list of parts, such as pictures. */
static Value extended(Value content, const char *gap, Value more) {
    if (!is_true(content)) return more;
    if (content.type != LIST)
        return string(chars_join(chars_join(text_of(content), text(gap).text), more.text));
    Value parts = slice_of(content, (Value){.type = NOTHING}, (Value){.type = NOTHING}, integer(1));
    Value part = copy_with(empty(MAP), "type", text("text"));
    list_add(parts, copy_with(part, "text", string(chars_join(text(gap).text, more.text))));
    return parts;
}

static Value with_calls_as_text(const Format *format, Value message, Items calls) {
    Value content = field(message, "content");
    for (int at = 0; at < calls.count; at++) {
        Value function = field(calls.items[at], "function");
        const char *name = chars_to_bytes(field(function, "name").text).items;
        const char *arguments = value_written(field(function, "arguments"));
        content = extended(content, "\n", text(written_call(format, name, arguments)));
    }
    return message_of(field(message, "role"), content);
}

static void add_result_as_text(Value chat, Value message, bool follows_another) {
    Chars result = text_of(field(message, "content"));
    result = chars_join(chars_join(text("<tool_response>\n").text, result),
                        text("\n</tool_response>").text);
    Value earlier = follows_another ? chat.items->items[--chat.items->count] : (Value){0};
    list_add(chat, message_of(string(chars_of("user")),
                              extended(field(earlier, "content"), "\n", string(result))));
}

static Value with_tools_explained(const Brief *brief, Items messages) {
    Bytes lines = bytes_of("You can call these tools:\n");
    for (int at = 0; at < brief->tool_count; at++) {
        const char *line = formatted("%s\n", value_written(described(&brief->tools[at])));
        bytes_add(&lines, line, strlen(line));
    }
    const char *example = written_call(&brief->format, "NAME", "{\"PARAMETER\": \"VALUE\"}");
    Value explanation = text(formatted("%sTo call one, write:\n%s", lines.items, example));
    bool has_own = messages.count && has_role(messages.items[0], "system");
    Value own = has_own ? field(messages.items[0], "content") : (Value){0}, chat = empty(LIST);
    list_add(chat, message_of(string(chars_of("system")), extended(own, "\n\n", explanation)));
    for (int at = has_own; at < messages.count; at++) list_add(chat, messages.items[at]);
    return chat;
}

static void check_format(const Format *format) {
    require(format->opening, "request", "this bundle is too old for tools: deploy it again");
}

void brief_arrange(const Brief *brief, Value messages, Value variables) {
    const Format *format = &brief->format;
    Value chat = empty(LIST), calls = empty(LIST);
    for (int at = 0, answered = 0; at < messages.items->count; at++) {
        Value message = messages.items->items[at], given = field(message, "tool_calls");
        if (is_true(given)) {
            check_format(format);
            calls = empty(LIST), answered = 0;
            Items each = given.type == LIST ? *given.items : (Items){&(Value){0}, 1};
            for (int place = 0; place < each.count; place++)
                list_add(calls, past_call(each.items[place]));
            message = format->is_in_template ? copy_with(message, "tool_calls", calls)
                                             : with_calls_as_text(format, message, *calls.items);
        } else if (has_role(message, "tool") && format->opening && !format->is_in_template) {
            add_result_as_text(chat, message,
                               at && has_role(messages.items->items[at - 1], "tool"));
            continue;
        } else if (has_role(message, "tool")) {
            /* A result that does not say which call it answers is the next one's. */
            Value id = field(item_of(calls, integer(answered++)), "id");
            if (id.type != UNDEFINED && field(message, "tool_call_id").type == UNDEFINED)
                message = copy_with(message, "tool_call_id", id);
        }
        list_add(chat, message);
    }
    if (brief->offers_tools) check_format(format);
    if (brief->offers_tools && format->needs_explaining) {
        chat = with_tools_explained(brief, *chat.items);
    } else if (brief->offers_tools) {
        Value tools = empty(LIST);
        for (int at = 0; at < brief->tool_count; at++)
            list_add(tools, as_function(described(&brief->tools[at]), (Value){0}));
        map_name(variables, "tools", tools);
    }
    map_name(variables, "messages", chat);
}
