#include "text/filters.h"

#include <string.h>
#include <time.h>

enum { LONGEST_RANGE = 100000, LONGEST_DATE = 256 };

#define IS(word) (strcmp(name, word) == 0)

static const Value MISSING = {.type = UNDEFINED};

static bool is_python_space(uint32_t c) { return is_white_space(c) || (c >= 0x1C && c <= 0x1F); }

static bool is_stripped(Chars text, int at, Value set) {
    if (set.type == NOTHING) return is_python_space(char_at(text, at));
    return contains(typed(set, STRING), string(chars_slice(text, at, at + 1)));
}

static Value stripped(Chars text, Value set, bool left, bool right) {
    int start = 0, end = text.count;
    while (left && start < end && is_stripped(text, start, set)) start++;
    while (right && start < end && is_stripped(text, end - 1, set)) end--;
    return string(chars_slice(text, start, end));
}

static Value split(Chars text, Value separator, int64_t most) {
    Value parts = empty(LIST);
    bool at_spaces = separator.type == NOTHING;
    template_require(at_spaces || typed(separator, STRING).text.count, "a separator is empty");
    for (;; most--) {
        if (at_spaces && !(text = stripped(text, separator, true, false).text).count) return parts;
        int end = at_spaces ? 0 : chars_find(text, separator.text, 0);
        while (at_spaces && end < text.count && !is_python_space(char_at(text, end))) end++;
        if (end < 0 || most == 0) return list_add(parts, string(text)), parts;
        list_add(parts, string(chars_slice(text, 0, end)));
        text = chars_slice(text, end + (at_spaces ? 0 : separator.text.count), text.count);
    }
}

/* The first `capitals` letters become upper case, and the rest lower. */
static Value recased(Chars text, int capitals) {
    text = chars_join(text, (Chars){0});
    for (int at = 0; at < text.count; at++) {
        uint32_t c = char_at(text, at);
        template_require(c < 128, "it changes the case of text that is not ASCII");
        if (at < capitals ? c >= 'a' && c <= 'z' : c >= 'A' && c <= 'Z') text.items[at] ^= ' ';
    }
    return string(text);
}

static Value has_end(Chars text, Value ends, bool at_start) {
    Items each = ends.type == LIST ? *ends.items : (Items){&ends, 1};
    for (int at = 0; at < each.count; at++) {
        Chars end = typed(each.items[at], STRING).text;
        if (chars_has_at(text, at_start ? 0 : text.count - end.count, end)) return boolean(true);
    }
    return boolean(false);
}

static Value date_now(Chars format) {
    time_t now = time(NULL);
    struct tm local;
#ifdef _WIN32
    localtime_s(&local, &now);
#else
    localtime_r(&now, &local);
#endif
    char date[LONGEST_DATE];
    size_t size = strftime(date, sizeof date, chars_to_bytes(format).items, &local);
    return string(chars_from(date, size, 0, "the date"));
}

static Value on_text(const char *name, Chars text, const Value *more) {
    if (IS("strip")) return stripped(text, more[0], true, true);
    if (IS("lstrip") || IS("rstrip")) return stripped(text, more[0], IS("lstrip"), IS("rstrip"));
    if (IS("split")) return split(text, more[0], typed(more[1], INTEGER).number);
    if (IS("startswith") || IS("endswith")) return has_end(text, more[0], IS("startswith"));
    if (IS("find")) return integer(chars_find(text, typed(more[0], STRING).text, 0));
    if (IS("upper")) return recased(text, text.count);
    if (IS("lower") || IS("capitalize")) return recased(text, IS("capitalize"));
    if (IS("strftime_now")) return date_now(text);
    if (IS("raise_exception")) template_fail("%s", chars_to_bytes(text).items);
    require_sound(IS("replace"), "the chat template uses '%s', which is unknown", name);
    int most = more[2].type == NOTHING ? -1 : MIN(typed(more[2], INTEGER).number, INT32_MAX);
    return string(chars_replace(text, text_of(more[0]), text_of(more[1]), most));
}

static Value attribute_of(Value item, Value path) {
    if (path.type == NOTHING) return item;
    Items names = path.type == STRING ? *split(path.text, string(chars_of(".")), -1).items
                                      : (Items){&path, 1};
    for (int at = 0; at < names.count; at++) item = item_of(item, names.items[at]);
    return item;
}

static Value sorted(Items items, Value is_case_sensitive, Value attribute) {
    Value keys = empty(LIST);
    for (int at = 0; at < items.count; at++) {
        Value key = attribute_of(items.items[at], attribute);
        list_add(keys,
                 key.type == STRING && !is_true(is_case_sensitive) ? recased(key.text, 0) : key);
    }
    return sorted_by(items, *keys.items);
}

static Value entries_of(Value map, bool with_keys) {
    Value entries = empty(LIST);
    for (int at = 0; at < typed(map, MAP).items->count; at += 2) {
        Value pair = empty(LIST);
        list_add(pair, map.items->items[at]);
        list_add(pair, map.items->items[at + 1]);
        list_add(entries, with_keys ? pair : map.items->items[at + 1]);
    }
    return entries;
}

/* `map`, `select` and `reject`: an attribute, and then a function's name and its other arguments.
 */
static Value through_each(const char *name, Items given) {
    Value results = empty(LIST);
    Items items = is_true(given.items[0]) ? each_of(given.items[0]) : (Items){0};
    const char *function = chars_to_bytes(given.items[2].text).items;
    for (int at = 0; at < items.count; at++) {
        given.items[2] = attribute_of(items.items[at], given.items[1]);
        Value result = apply(function, (Items){given.items + 2, given.count - 2});
        if (IS("map")) list_add(results, result);
        else if (is_true(result) == IS("select")) list_add(results, items.items[at]);
    }
    results.is_lazy = true;
    return results;
}

static Value joined(Items items, Chars separator, Value attribute) {
    Chars text = {0};
    for (int at = 0; at < items.count; at++) {
        if (at) chars_append(&text, separator);
        chars_append(&text, text_of(attribute_of(items.items[at], attribute)));
    }
    return string(text);
}

static Value extended(Value list, Items items) {
    for (int at = 0; at < items.count; at++) list_add(list, items.items[at]);
    return list;
}

static Value range(int64_t start, int64_t stop, int64_t step) {
    Value numbers = empty(LIST);
    for (int64_t at = start; step < 0 ? at > stop : at < stop; at += step) {
        template_require(numbers.items->count < LONGEST_RANGE, "a range is too long");
        list_add(numbers, integer(at));
    }
    return numbers;
}

static Value arithmetic(char sign, Value first, Value second) {
    if (sign == '+' && first.type == STRING)
        return string(chars_join(first.text, typed(second, STRING).text));
    if (sign == '+' && first.type == LIST)
        return extended(extended(empty(LIST), *first.items), *typed(second, LIST).items);
    int64_t a = typed(sign == '*' && first.type == STRING ? second : first, INTEGER).number;
    if (first.type == STRING) {
        Chars repeated = {0};
        while (first.text.count && a-- > 0) chars_append(&repeated, first.text);
        return string(repeated);
    }
    int64_t b = typed(second, INTEGER).number;
    template_require(MAX(MAX(a, -a), MAX(b, -b)) <= INT32_MAX, "a number is too large");
    if (sign == '+' || sign == '-' || sign == '*')
        return integer(sign == '+' ? a + b : sign == '-' ? a - b : a * b);
    template_require(b, "it divides by zero");
    int64_t remainder = (a % b + b) % b;
    return integer(sign == '%' ? remainder : (a - remainder) / b);
}

static bool passes(const char *name, Value subject, const Value *more) {
    Type type = subject.type;
    if (IS("defined") || IS("undefined")) return (type == UNDEFINED) == IS("undefined");
    if (IS("true") || IS("false")) return type == BOOLEAN && subject.number == IS("true");
    if (IS("none")) return type == NOTHING;
    if (IS("boolean")) return type == BOOLEAN;
    if (IS("integer")) return type == INTEGER;
    if (IS("number")) return is_number(subject) || type == DECIMAL;
    if (IS("float")) return type == DECIMAL;
    if (IS("string")) return type == STRING;
    if (IS("mapping")) return type == MAP;
    if (IS("iterable") || IS("sequence"))
        return type == UNDEFINED || type == STRING || type == MAP ||
               (type == LIST && (IS("iterable") || !subject.is_lazy));
    if (IS("odd") || IS("even")) return (typed(subject, INTEGER).number & 1) == IS("odd");
    if (IS("eq") || IS("ne")) return are_equal(subject, more[0]) == IS("eq");
    if (IS("sameas")) return type == more[0].type && are_equal(subject, more[0]);
    if (IS("in")) return contains(more[0], subject);
    int order = order_of(subject, more[0]);
    return IS("lt") ? order < 0 : IS("le") ? order <= 0 : IS("gt") ? order > 0 : order >= 0;
}

Value apply(const char *name, Items given) {
    Value subject = given.items[0];
    const Value *more = given.items + 1;
    if (strncmp(name, "is ", 3) == 0) return boolean(passes(name + 3, subject, more));
    if (strchr("+-*/%", name[0])) return arithmetic(name[0], subject, more[0]);
    if (IS("item")) return item_of(subject, more[0]);
    if (IS("slice")) return slice_of(subject, more[0], more[1], more[2]);
    if (IS("not")) return boolean(!is_true(subject));
    if (IS("itself")) return subject;
    if (IS("string")) return string(text_of(subject));
    if (IS("length"))
        return integer(subject.type == STRING ? subject.text.count : each_of(subject).count);
    if (IS("default"))
        return subject.type == UNDEFINED || (is_true(more[1]) && !is_true(subject)) ? more[0]
                                                                                    : subject;
    if (IS("get"))
        return map_find(typed(subject, MAP), more[0]) ? item_of(subject, more[0]) : more[1];
    if (IS("items") && subject.type == UNDEFINED) return empty(LIST);
    if (IS("items") || IS("values")) return entries_of(subject, IS("items"));
    if (IS("list") || IS("keys")) return extended(empty(LIST), each_of(subject));
    if (IS("first") || IS("last")) {
        Items items = each_of(subject);
        return items.count ? items.items[IS("first") ? 0 : items.count - 1] : MISSING;
    }
    if (IS("reverse"))
        return slice_of(subject, (Value){.type = NOTHING}, (Value){.type = NOTHING}, integer(-1));
    if (IS("sort")) return sorted(each_of(subject), more[0], more[1]);
    if (IS("dictsort")) return sorted(*entries_of(subject, true).items, more[0], integer(0));
    if (IS("join")) return joined(each_of(subject), text_of(more[0]), more[1]);
    if (IS("map") || IS("select") || IS("reject")) return through_each(name, given);
    if (IS("tojson"))
        return string(json_text(subject, is_true(more[0]), more[1], more[2], is_true(more[3])));
    if (IS("range"))
        return range(typed(subject, INTEGER).number, typed(more[0], INTEGER).number,
                     typed(more[1], INTEGER).number);
    return on_text(name, text_of(subject), more);
}
