#include "text/value.h"

#include <stdio.h>
#include <string.h>

enum { DEEPEST = DEEPEST_JSON + 8, LONGEST_INTEGER = 15 };

static const char *const TYPE_NAMES[] = {
    "an undefined value", "none", "a boolean", "a number", "a string",
    "a list", "a mapping", "a namespace", "a function", "a fraction",
};

static Value string_from_json(const char *text, uint32_t mark) {
    Chars chars = {0};
    for (const char *nul; (nul = strstr(text, JSON_NUL)); text = nul + strlen(JSON_NUL)) {
        chars_append(&chars, chars_from(text, nul - text, mark, "a string"));
        *APPEND(chars.items, chars.count) = mark;
    }
    Chars rest = chars_from(text, strlen(text), mark, "a string");
    return string(chars.count ? chars_join(chars, rest) : rest);
}

Value value_from_json(const Json *json, uint32_t mark) {
    switch (json->type) {
    case JSON_NULL: return (Value){.type = NOTHING};
    case JSON_BOOLEAN: return boolean(json->number);
    case JSON_NUMBER:
        if (json->string &&
            (strpbrk(json->string, ".eE") || strlen(json->string) > LONGEST_INTEGER))
            return (Value){DECIMAL, .text = chars_of(json->string)};
        return integer(json_integer(json, -(1LL << 53), 1LL << 53));
    case JSON_STRING: return string_from_json(json->string, mark);
    default: break;
    }
    Value made = empty(json->type == JSON_LIST ? LIST : MAP);
    for (int at = 0; at < json->count; at++) {
        const Json *item = &json->items[at];
        if (made.type == MAP) list_add(made, string_from_json(item->key, mark));
        list_add(made, value_from_json(item, mark));
    }
    return made;
}

void list_add(Value list, Value item) { *APPEND(list.items->items, list.items->count) = item; }

Value *map_find(Value map, Value key) {
    for (int at = 0; at < map.items->count; at += 2)
        if (are_equal(map.items->items[at], key)) return &map.items->items[at + 1];
    return NULL;
}

void map_set(Value map, Value key, Value value) {
    Value *known = map_find(map, key);
    if (known) *known = value;
    else list_add(map, key), list_add(map, value);
}

void map_name(Value map, const char *name, Value value) {
    map_set(map, string(chars_of(name)), value);
}

Value typed(Value value, Type type) {
    template_require(value.type == type || (type == INTEGER && is_number(value)),
                     "it has %s where %s belongs", TYPE_NAMES[value.type], TYPE_NAMES[type]);
    return value;
}

Items each_of(Value value) {
    if (value.type != UNDEFINED && value.type != STRING && value.type != MAP)
        return *typed(value, LIST).items;
    Value list = empty(LIST);
    for (int at = 0; value.type == STRING && at < value.text.count; at++)
        list_add(list, string(chars_slice(value.text, at, at + 1)));
    for (int at = 0; value.type == MAP && at < value.items->count; at += 2)
        list_add(list, value.items->items[at]);
    return *list.items;
}

Value item_of(Value holder, Value key) {
    template_require(holder.type != UNDEFINED, "it looks inside an undefined value");
    if (holder.type == MAP || holder.type == NAMESPACE) {
        Value *found = map_find(holder, key);
        if (found) return *found;
    } else if ((holder.type == LIST || holder.type == STRING) && is_number(key)) {
        int count = holder.type == LIST ? holder.items->count : holder.text.count;
        int64_t at = key.number < 0 ? key.number + count : key.number;
        if (at >= 0 && at < count)
            return holder.type == LIST ? holder.items->items[at]
                                       : string(chars_slice(holder.text, at, at + 1));
    }
    return (Value){.type = UNDEFINED};
}

static int64_t slice_end(Value given, int count, int64_t step, int64_t usual) {
    if (given.type == NOTHING) return usual;
    int64_t at = typed(given, INTEGER).number;
    if (at < 0) at += count;
    return MIN(MAX(at, step < 0 ? -1 : 0), step < 0 ? count - 1 : count);
}

Value slice_of(Value whole, Value start, Value stop, Value stride) {
    bool is_text = whole.type == STRING;
    int count = is_text ? whole.text.count : typed(whole, LIST).items->count;
    int64_t step = stride.type == NOTHING ? 1 : typed(stride, INTEGER).number;
    template_require(step, "a slice has a step of 0");
    int64_t at = slice_end(start, count, step, step < 0 ? count - 1 : 0);
    int64_t end = slice_end(stop, count, step, step < 0 ? -1 : count);
    Value part = is_text ? string((Chars){0}) : empty(LIST);
    for (; step < 0 ? at > end : at < end; at += step) {
        if (is_text) *APPEND(part.text.items, part.text.count) = whole.text.items[at];
        else list_add(part, whole.items->items[at]);
    }
    return part;
}

bool is_true(Value value) {
    if (value.type == STRING) return value.text.count;
    if (value.type == DECIMAL)
        return strspn(chars_to_bytes(value.text).items, "-0.") < (size_t)value.text.count;
    if (value.type == LIST || value.type == MAP) return value.is_lazy || value.items->count;
    return is_number(value) ? value.number : value.type > NOTHING;
}

static bool are_equal_within(Value first, Value second, int depth) {
    template_require(depth < DEEPEST, "a value is nested too deeply");
    if (is_number(first) && is_number(second)) return first.number == second.number;
    if (first.type != second.type) return false;
    if (first.type == STRING || first.type == DECIMAL)
        return chars_compare(first.text, second.text) == 0;
    if (first.type != LIST && first.type != MAP)
        return first.type <= NOTHING || first.items == second.items;
    const Value *items = first.items->items;
    bool same = first.items->count == second.items->count;
    for (int at = 0; same && at < first.items->count; at++) {
        const Value *other =
            first.type == LIST ? &second.items->items[at] : map_find(second, items[at++]);
        same = other && are_equal_within(items[at], *other, depth + 1);
    }
    return same;
}

bool are_equal(Value first, Value second) { return are_equal_within(first, second, 0); }

int order_of(Value first, Value second) {
    if (first.type == STRING) return chars_compare(first.text, typed(second, STRING).text);
    int64_t a = typed(first, INTEGER).number, b = typed(second, INTEGER).number;
    return (a > b) - (a < b);
}

bool contains(Value holder, Value part) {
    if (holder.type == STRING) return chars_find(holder.text, typed(part, STRING).text, 0) >= 0;
    Items items = each_of(holder);
    for (int at = 0; at < items.count; at++)
        if (are_equal(items.items[at], part)) return true;
    return false;
}

static Chars python_text(Value value);

Chars text_of(Value value) {
    char digits[24];
    switch (value.type) {
    case UNDEFINED: return (Chars){0};
    case NOTHING: return chars_of("None");
    case BOOLEAN: return chars_of(value.number ? "True" : "False");
    case INTEGER:
        snprintf(digits, sizeof digits, "%lld", (long long)value.number);
        return chars_of(digits);
    case DECIMAL:
    case STRING: return value.text;
    case LIST:
    case MAP:
        if (!value.is_lazy) return python_text(value);
        /* fall through */
    default: template_fail("it prints %s, which only Python can spell", TYPE_NAMES[value.type]);
    }
}

Value sorted_by(Items items, Items keys) {
    int *places = NEW(int, items.count);
    for (int next = 0, at; next < items.count; places[at] = next++)
        for (at = next; at > 0 && order_of(keys.items[places[at - 1]], keys.items[next]) > 0; at--)
            places[at] = places[at - 1];
    Value sorted = empty(LIST);
    for (int at = 0; at < items.count; at++) list_add(sorted, items.items[places[at]]);
    return sorted;
}

typedef struct {
    Chars text, indent, comma, colon;
    bool only_ascii, indents, sorts_keys, as_python, escapes_delete;
} JsonWriter;

static void write_ascii(JsonWriter *writer, const char *ascii) {
    for (; *ascii; ascii++) *APPEND(writer->text.items, writer->text.count) = *ascii;
}

/* As `repr`, though that also escapes the rarer characters that do not print. */
static void write_python_string(JsonWriter *writer, Chars text) {
    bool has_single = chars_find(text, chars_of("'"), 0) >= 0;
    const char *quote = has_single && chars_find(text, chars_of("\""), 0) < 0 ? "\"" : "'";
    write_ascii(writer, quote);
    for (int at = 0; at < text.count; at++) {
        uint32_t c = char_at(text, at);
        char escape[24] = "";
        if (c == '\\' || c == (uint32_t)*quote) snprintf(escape, sizeof escape, "\\%c", c);
        else if (c == '\t' || c == '\n' || c == '\r')
            snprintf(escape, sizeof escape, "\\%c", c == '\t' ? 't' : c == '\n' ? 'n' : 'r');
        else if (c < ' ' || (c >= 0x7F && c <= 0xA0) || c == 0xAD)
            snprintf(escape, sizeof escape, "\\x%02x", c);
        else if (c != ' ' && is_white_space(c)) snprintf(escape, sizeof escape, "\\u%04x", c);
        else chars_append(&writer->text, chars_slice(text, at, at + 1));
        write_ascii(writer, escape);
    }
    write_ascii(writer, quote);
}

static void write_string(JsonWriter *writer, Chars text) {
    if (writer->as_python) {
        write_python_string(writer, text);
        return;
    }
    static const char meant[] = "\"\\\b\f\n\r\t", written[] = "\"\\bfnrt";
    write_ascii(writer, "\"");
    for (int at = 0; at < text.count; at++) {
        uint32_t c = char_at(text, at);
        const char *known = c && c < 128 ? strchr(meant, c) : NULL;
        char escape[24] = "";
        if (known) snprintf(escape, sizeof escape, "\\%c", written[known - meant]);
        else if (c >= ' ' &&
                 (c < 127 || !(writer->only_ascii || (c == 127 && writer->escapes_delete))))
            chars_append(&writer->text, chars_slice(text, at, at + 1));
        else if (c < 0x10000) snprintf(escape, sizeof escape, "\\u%04x", c);
        else
            snprintf(escape, sizeof escape, "\\u%04x\\u%04x", 0xD7C0 + (c >> 10),
                     0xDC00 + c % 1024);
        write_ascii(writer, escape);
    }
    write_ascii(writer, "\"");
}

static void break_line(JsonWriter *writer, int depth) {
    if (writer->indents) write_ascii(writer, "\n");
    while (depth--) chars_append(&writer->text, writer->indent);
}

static void write_json(JsonWriter *writer, Value value, int depth) {
    template_require(depth < DEEPEST, "a value is nested too deeply");
    bool is_map = value.type == MAP;
    switch (value.type) {
    case NOTHING: write_ascii(writer, writer->as_python ? "None" : "null"); return;
    case BOOLEAN:
        if (!writer->as_python) {
            write_ascii(writer, value.number ? "true" : "false");
            return;
        }
        /* fall through */
    case DECIMAL:
    case INTEGER: chars_append(&writer->text, text_of(value)); return;
    case STRING: write_string(writer, value.text); return;
    default:
        template_require(is_map || value.type == LIST, "%s is not JSON", TYPE_NAMES[value.type]);
    }
    Items items = each_of(value);
    bool is_sorted = is_map && writer->sorts_keys;
    if (is_sorted) items = *sorted_by(items, items).items;
    write_ascii(writer, is_map ? "{" : "[");
    for (int at = 0; at < items.count; at++) {
        Value item = items.items[at];
        if (at) chars_append(&writer->text, writer->comma);
        break_line(writer, depth + 1);
        if (is_map) {
            write_string(writer, typed(item, STRING).text);
            chars_append(&writer->text, writer->colon);
        }
        if (is_map) item = is_sorted ? item_of(value, item) : value.items->items[2 * at + 1];
        write_json(writer, item, depth + 1);
    }
    if (items.count) break_line(writer, depth);
    write_ascii(writer, is_map ? "}" : "]");
}

static Chars on_one_line(JsonWriter writer, Value value) {
    writer.comma = chars_of(", "), writer.colon = chars_of(": ");
    write_json(&writer, value, 0);
    return writer.text;
}

static Chars python_text(Value value) {
    return on_one_line((JsonWriter){.as_python = true}, value);
}

/* llguidance takes no DEL in a string. */
static char *written(const Json *json, Value value) {
    Heap *work = heap_within(), *outer = heap_use(work);
    if (json) value = value_from_json(json, 0);
    Bytes bytes = chars_to_bytes(on_one_line((JsonWriter){.escapes_delete = true}, value));
    heap_use(outer);
    char *text = copy_of(bytes.items, bytes.count + 1, 1);
    release(work);
    return text;
}

char *value_written(Value value) { return written(NULL, value); }
char *json_written(const Json *json) { return written(json, (Value){0}); }

Chars json_text(Value value, bool only_ascii, Value indent, Value separators, bool sorts_keys) {
    JsonWriter writer = {.only_ascii = only_ascii, .sorts_keys = sorts_keys};
    writer.indents = indent.type != NOTHING;
    if (indent.type == STRING) writer.indent = indent.text;
    for (int64_t spaces = is_number(indent) ? indent.number : 0; spaces > 0; spaces--)
        chars_append(&writer.indent, chars_of(" "));
    bool is_usual = separators.type == NOTHING;
    writer.comma = is_usual ? chars_of(writer.indents ? "," : ", ")
                            : typed(item_of(separators, integer(0)), STRING).text;
    writer.colon = is_usual ? chars_of(": ") : typed(item_of(separators, integer(1)), STRING).text;
    write_json(&writer, value, 0);
    return writer.text;
}
