#include "system/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system/report.h"
#include "text/chars.h"

enum { LONGEST_NUMBER = 1000, END = -1 };

typedef struct {
    const char *text;
    size_t size, at;
    const JsonSource *source;
    bool is_exact;
    JsonDialect dialect;
} Reader;

static void expect(const Reader *reader, bool holds) {
    require(holds, reader->source->error_kind, "%s is not JSON, at byte %.0f", reader->source->name,
            (double)reader->at);
}

static int peek(const Reader *reader) {
    return reader->at < reader->size ? (unsigned char)reader->text[reader->at] : END;
}

static bool is_among(int character, const char *set) {
    return character > 0 && strchr(set, character);
}

static bool take(Reader *reader, const char *word) {
    while (is_among(peek(reader), " \t\r\n")) reader->at++;
    size_t length = strlen(word);
    if (length > reader->size - reader->at) return false;
    if (length && memcmp(reader->text + reader->at, word, length) != 0) return false;
    reader->at += length;
    return true;
}

static uint32_t read_hexadecimal(Reader *reader, int count) {
    char digits[9] = {0};
    for (int place = 0; place < count; place++) {
        expect(reader, is_among(peek(reader), "0123456789abcdefABCDEF"));
        digits[place] = reader->text[reader->at++];
    }
    return strtoul(digits, NULL, 16);
}

/* UTF-8 has no room for half of a surrogate pair. */
static uint32_t read_escape(Reader *reader) {
    static const char written[] = "\"\\/bfnrt'", meant[] = "\"\\/\b\f\n\r\t'";
    int letter = peek(reader);
    if (!is_among(letter, reader->dialect.is_loose ? "\"\\/bfnrtu'xU" : "\"\\/bfnrtu"))
        return expect(reader, reader->dialect.is_loose), '\\';
    reader->at++;
    if (is_among(letter, written)) return meant[strchr(written, letter) - written];
    uint32_t code = read_hexadecimal(reader, letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
    size_t after = reader->at;
    if (code >> 10 == 0xD800 >> 10 && peek(reader) == '\\' && take(reader, "\\u")) {
        uint32_t low = read_hexadecimal(reader, 4);
        if (low >> 10 == 0xDC00 >> 10) return 0x10000 + (code % 1024 << 10) + low % 1024;
    }
    reader->at = after;
    bool is_valid = (code || reader->is_exact) && code >> 11 != 0xD800 >> 11 && code < 0x110000;
    return is_valid ? code : REPLACEMENT;
}

Json json_of_bytes(const char *text, size_t size) {
    Bytes string = bytes_of("");
    for (const char *at = text; size--; at++) bytes_add(&string, *at ? at : JSON_NUL, *at ? 1 : 2);
    return json_of(string.items);
}

/* NULL if none begins here. */
static char *read_string(Reader *reader) {
    const char *opening = reader->dialect.opening, *closing = "\"";
    bool is_tagged = opening && take(reader, opening);
    if (is_tagged) closing = reader->dialect.closing;
    else if (reader->dialect.is_loose && take(reader, "'")) closing = "'";
    else if (!take(reader, closing)) return NULL;
    Bytes string = bytes_of("");
    for (size_t length = strlen(closing);;) {
        const char *here = reader->text + reader->at;
        if (length <= reader->size - reader->at && memcmp(here, closing, length) == 0)
            return reader->at += length, string.items;
        expect(reader, peek(reader) >= (reader->dialect.is_loose ? 0 : ' '));
        char bytes[4] = {reader->text[reader->at++]};
        int count = *bytes == '\\' && !is_tagged ? utf8_write(read_escape(reader), bytes) : 1;
        bytes_add(&string, *bytes ? bytes : JSON_NUL, *bytes ? count : 2);
    }
}

static int skip_among(Reader *reader, const char *set, int most) {
    int count = 0;
    for (; count < most && is_among(peek(reader), set); count++) reader->at++;
    return count;
}

static int skip_digits(Reader *reader) {
    int count = skip_among(reader, "0123456789", LONGEST_NUMBER + 1);
    return expect(reader, count), count;
}

static void read_number(Reader *reader, Json *value) {
    value->type = JSON_NUMBER, value->number = NAN;
    /* Python writes these, and a bundle's reports may hold them. */
    if (!reader->is_exact &&
        (take(reader, "NaN") || take(reader, "Infinity") || take(reader, "-Infinity")))
        return;
    const char *start = reader->text + reader->at;
    int sign = skip_among(reader, "-", 1), whole = sign + skip_digits(reader);
    int point = skip_among(reader, ".", 1), fraction = point ? skip_digits(reader) : 0;
    if (skip_among(reader, "eE", 1)) skip_among(reader, "+-", 1), skip_digits(reader);
    int length = reader->text + reader->at - start, mantissa = whole + point + fraction;
    expect(reader, length <= LONGEST_NUMBER && (start[sign] != '0' || whole == sign + 1));
    char plain[LONGEST_NUMBER + 16];
    memcpy(plain, start, length);
    plain[length] = '\0';
    if (reader->is_exact) value->string = copy_of(plain, length + 1, 1);
    /* strtod's decimal point is that of the app's locale, so 1.25 is given to it as 125e-2. */
    long exponent = mantissa < length ? strtol(plain + mantissa + 1, NULL, 10) : 0;
    memmove(plain + whole, plain + whole + point, fraction);
    snprintf(plain + whole + fraction, 16, "e%d", (int)MAX(MIN(exponent, 9999), -9999) - fraction);
    value->number = strtod(plain, NULL);
    expect(reader, !reader->is_exact || length == whole || isfinite(value->number));
}

static Json read_value(Reader *reader, const char *label, int depth);

static char *read_key(Reader *reader) {
    char *key = read_string(reader);
    if (key) return key;
    size_t start = reader->at;
    while (peek(reader) != END && is_in_word(peek(reader))) reader->at++;
    expect(reader, reader->dialect.opening && reader->at > start);
    return json_of_bytes(reader->text + start, reader->at - start).string;
}

static int by_key_and_place(const void *first, const void *second) {
    const Json *a = *(Json *const *)first, *b = *(Json *const *)second;
    return strcmp(a->key, b->key) ?: (a > b) - (a < b);
}

static void drop_repeats(Json *object) {
    Json **sorted = NEW(Json *, object->count);
    for (int at = 0; at < object->count; at++) sorted[at] = &object->items[at];
    qsort(sorted, object->count, sizeof *sorted, by_key_and_place);
    for (int at = object->count - 1; at > 0; at--)
        if (strcmp(sorted[at - 1]->key, sorted[at]->key) == 0)
            *sorted[at - 1] = *sorted[at], sorted[at]->key = NULL;
    release(sorted);
    int kept = 0;
    for EACH_ITEM(member, object)
        if (member->key) object->items[kept++] = *member;
    object->count = kept;
}

void json_add(Json *holder, const char *key, Json item) {
    item.key = (char *)key;
    *APPEND(holder->items, holder->count) = item;
}

static void read_items(Reader *reader, Json *holder, const char *closing, int depth) {
    require(depth < DEEPEST_JSON, reader->source->error_kind,
            "%s is nested more deeply than the limit of %d levels", reader->source->name,
            DEEPEST_JSON);
    if (take(reader, closing)) return;
    for (bool has_ended = false; !has_ended;) {
        char *key = holder->type == JSON_OBJECT ? read_key(reader) : NULL;
        expect(reader, !key || take(reader, ":"));
        json_add(holder, key, read_value(reader, key ? key : holder->label, depth + 1));
        bool has_comma = take(reader, ",");
        has_ended = (!has_comma || reader->dialect.is_loose) && take(reader, closing);
        expect(reader, has_comma || has_ended);
    }
    if (reader->is_exact && holder->type == JSON_OBJECT) drop_repeats(holder);
}

static bool take_either(Reader *reader, const char *in_json, const char *in_python) {
    return take(reader, in_json) || (reader->dialect.is_loose && take(reader, in_python));
}

static Json read_value(Reader *reader, const char *label, int depth) {
    Json value = {.source = reader->source, .label = label};
    if ((value.string = read_string(reader))) {
        value.type = JSON_STRING;
    } else if (take(reader, "{")) {
        value.type = JSON_OBJECT;
        read_items(reader, &value, "}", depth);
    } else if (take_either(reader, "[", "(")) {
        value.type = JSON_LIST;
        read_items(reader, &value, reader->text[reader->at - 1] == '[' ? "]" : ")", depth);
    } else if ((value.number = take_either(reader, "true", "True")) ||
               take_either(reader, "false", "False")) {
        value.type = JSON_BOOLEAN;
    } else if (!take_either(reader, "null", "None")) {
        read_number(reader, &value);
    }
    return value;
}

static Json read_all(Reader reader) {
    Json value = read_value(&reader, "the top", 0);
    take(&reader, "");
    expect(&reader, peek(&reader) == END);
    return value;
}

Json json_parse(const char *text, size_t size, const JsonSource *source) {
    return read_all((Reader){.text = text, .size = size, .source = source});
}

Json json_parse_exactly(const char *text, size_t size, const JsonSource *source) {
    release(chars_from(text, size, 0, source->name).items);
    return read_all((Reader){.text = text, .size = size, .source = source, .is_exact = true});
}

typedef struct {
    Reader reader;
    Json *value;
} Try;

static void read_first(void *given) {
    Try *try = given;
    *try->value = read_value(&try->reader, "the top", 0);
}

const char *json_read(const char *text, const char *end, JsonDialect dialect, Json *value) {
    static const JsonSource SOURCE = {"logits", "the reply"};
    Try try = {{text, end - text, 0, &SOURCE, true, dialect}, value};
    return succeeds(read_first, &try, SOURCE.error_kind) ? text + try.reader.at : NULL;
}

const Json *json_get(const Json *object, const char *key) {
    if (!object || object->type != JSON_OBJECT) return NULL;
    for EACH_ITEM(member, object)
        if (strcmp(member->key, key) == 0) return member;
    return NULL;
}

const Json *json_typed(const Json *object, const char *key, JsonType type) {
    const Json *member = json_get(object, key);
    return member && member->type == type ? member : NULL;
}

static const Json *checked(const Json *value, bool holds, const char *expected) {
    require(holds, value->source->error_kind, "%s has something other than %s at '%s'",
            value->source->name, expected, value->label);
    return value;
}

const Json *json_find(const Json *object, const char *key) {
    checked(object, object->type == JSON_OBJECT, "an object");
    const Json *member = json_get(object, key);
    return member && member->type != JSON_NULL ? member : NULL;
}

const Json *json_member(const Json *object, const char *key) {
    const Json *member = json_find(object, key);
    require(member, object->source->error_kind, "%s lacks '%s' at '%s'", object->source->name, key,
            object->label);
    return member;
}

const Json *json_list(const Json *object, const char *key) {
    const Json *member = json_member(object, key);
    return checked(member, member->type == JSON_LIST, "a list");
}

const Json *json_object(const Json *object, const char *key) {
    const Json *member = json_member(object, key);
    return checked(member, member->type == JSON_OBJECT, "an object");
}

const char *json_string(const Json *value) {
    return checked(value, value->type == JSON_STRING, "a string")->string;
}

double json_number(const Json *value) {
    bool is_number = value->type == JSON_NUMBER && isfinite(value->number);
    return checked(value, is_number, "a number")->number;
}

int64_t json_integer(const Json *value, int64_t least, int64_t most) {
    double number = json_number(value);
    require(number == floor(number) && number >= least && number <= most, value->source->error_kind,
            "%s has %.17g at '%s', where a whole number from %.0f to %.0f belongs",
            value->source->name, number, value->label, (double)least, (double)most);
    return (int64_t)number;
}

int json_choice(const Json *value, const char *const *names) {
    const char *given = json_string(value);
    for (int index = 0; names[index]; index++)
        if (strcmp(names[index], given) == 0) return index;
    fail(value->source->error_kind, "%s has '%s' at '%s', which this library does not know",
         value->source->name, given, value->label);
}

void json_check_keys(const Json *object, const char *const *names) {
    for (int at = 0; object->type == JSON_OBJECT && at < object->count; at++) {
        const char *const *name = names, *key = object->items[at].key;
        while (*name && strcmp(*name, key) != 0) name++;
        require(*name, object->source->error_kind,
                "%s has the field '%s', which this runner does not know", object->source->name,
                key);
    }
}
