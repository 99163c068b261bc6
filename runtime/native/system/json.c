#include "system/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system/report.h"
#include "text/chars.h"

enum { DEEPEST = 64, LONGEST_NUMBER = 63, END = -1 };

typedef struct {
    const char *text;
    size_t size, at;
    const JsonSource *source;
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

static uint32_t read_hexadecimal(Reader *reader) {
    char digits[5] = {0};
    for (int place = 0; place < 4; place++) {
        expect(reader, is_among(peek(reader), "0123456789abcdefABCDEF"));
        digits[place] = reader->text[reader->at++];
    }
    return strtol(digits, NULL, 16);
}

/* A C string has no room for NUL, nor UTF-8 for half of a surrogate pair. */
static uint32_t read_escape(Reader *reader) {
    static const char written[] = "\"\\/bfnrt", meant[] = "\"\\/\b\f\n\r\t";
    int letter = peek(reader);
    expect(reader, letter == 'u' || is_among(letter, written));
    reader->at++;
    if (letter != 'u') return meant[strchr(written, letter) - written];
    uint32_t code = read_hexadecimal(reader);
    if (code >> 10 == 0xD800 >> 10 && peek(reader) == '\\' && take(reader, "\\u")) {
        uint32_t low = read_hexadecimal(reader);
        if (low >> 10 == 0xDC00 >> 10) return 0x10000 + (code % 1024 << 10) + low % 1024;
    }
    return code && code >> 11 != 0xD800 >> 11 ? code : REPLACEMENT;
}

static char *read_string(Reader *reader) {
    char *string = NULL;
    size_t length = 0;
    for (;;) {
        expect(reader, peek(reader) >= ' ');
        char character = reader->text[reader->at++];
        if (character == '"') break;
        char bytes[4] = {character};
        int count = character == '\\' ? utf8_write(read_escape(reader), bytes) : 1;
        for (int at = 0; at < count; at++) *APPEND(string, length) = bytes[at];
    }
    *APPEND(string, length) = '\0';
    return string;
}

static double read_number(Reader *reader) {
    /* Python writes these, and a bundle's reports may hold them. */
    if (take(reader, "NaN") || take(reader, "Infinity") || take(reader, "-Infinity")) return NAN;
    char digits[LONGEST_NUMBER + 1] = {0}, *end;
    for (int length = 0; length < LONGEST_NUMBER && is_among(peek(reader), "+-.eE0123456789");)
        digits[length++] = reader->text[reader->at++];
    /* strtod's decimal point is that of the app's locale, so 1.25 is given to it as 125e-2. */
    int whole = strspn(digits, "-0123456789"), point = digits[whole] == '.';
    int fraction = strspn(digits + whole + point, "0123456789");
    end = digits + whole + point + fraction;
    long exponent = is_among(*end, "eE") ? strtol(end + 1, &end, 10) : 0;
    expect(reader, !*end);
    char plain[2 * LONGEST_NUMBER];
    snprintf(plain, sizeof plain, "%.*s%.*se%d", whole, digits, fraction, digits + whole + point,
             (int)MAX(MIN(exponent, 9999), -9999) - fraction);
    double number = strtod(plain, &end);
    expect(reader, !*end);
    return number;
}

static Json read_value(Reader *reader, const char *label, int depth);

static void read_items(Reader *reader, Json *holder, const char *closing, int depth) {
    expect(reader, depth < DEEPEST);
    if (take(reader, closing)) return;
    do {
        char *key = NULL;
        if (holder->type == JSON_OBJECT) {
            expect(reader, take(reader, "\""));
            key = read_string(reader);
            expect(reader, take(reader, ":"));
        }
        Json item = read_value(reader, key ? key : holder->label, depth + 1);
        item.key = key;
        *APPEND(holder->items, holder->count) = item;
    } while (take(reader, ","));
    expect(reader, take(reader, closing));
}

static Json read_value(Reader *reader, const char *label, int depth) {
    Json value = {.source = reader->source, .label = label};
    if (take(reader, "{")) {
        value.type = JSON_OBJECT;
        read_items(reader, &value, "}", depth);
    } else if (take(reader, "[")) {
        value.type = JSON_LIST;
        read_items(reader, &value, "]", depth);
    } else if (take(reader, "\"")) {
        value.type = JSON_STRING;
        value.string = read_string(reader);
    } else if ((value.number = take(reader, "true")) || take(reader, "false")) {
        value.type = JSON_BOOLEAN;
    } else if (!take(reader, "null")) {
        value.type = JSON_NUMBER;
        value.number = read_number(reader);
    }
    return value;
}

Json json_parse(const char *text, size_t size, const JsonSource *source) {
    Reader reader = {.text = text, .size = size, .source = source};
    Json value = read_value(&reader, "the top", 0);
    take(&reader, "");
    expect(&reader, peek(&reader) == END);
    return value;
}

static const Json *checked(const Json *value, bool holds, const char *expected) {
    require(holds, value->source->error_kind, "%s has something other than %s at '%s'",
            value->source->name, expected, value->label);
    return value;
}

const Json *json_find(const Json *object, const char *key) {
    checked(object, object->type == JSON_OBJECT, "an object");
    for (int index = 0; index < object->count; index++) {
        const Json *member = &object->items[index];
        if (strcmp(member->key, key) == 0) return member->type == JSON_NULL ? NULL : member;
    }
    return NULL;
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
