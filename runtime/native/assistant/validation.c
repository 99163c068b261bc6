#include "assistant/validation.h"

#include <stdlib.h>
#include <string.h>

#include "text/value.h"

enum { LONGEST_SHOWN = 100, MOST_DIVISOR_DIGITS = 36 };

#define IS(name) (strcmp(setting->key, name) == 0)

struct KnownPattern {
    const char *text;
    Matcher *matcher;
};

/* 0.DIGITS times ten to the `magnitude`, with no 0 at either end of the digits. */
typedef struct {
    int sign, count;
    long magnitude;
    const char *first, *point;
} Decimal;

static Decimal decimal_of(const Json *number) {
    const char *text = number->string, *end = text + strcspn(text, "eE");
    Decimal made = {*text == '-' ? -1 : 1, 0, 0, text + strspn(text, "-0."),
                    text + strcspn(text, ".eE")};
    if (made.first == end) return (Decimal){0};
    long exponent = *end ? strtol(end + 1, NULL, 10) : 0;
    made.magnitude =
        MAX(MIN(exponent, 9999), -9999) + (made.point - made.first) + (made.point < made.first);
    while (end[-1] == '0' || end[-1] == '.') end--;
    made.count = end - made.first - (made.first < made.point && made.point < end);
    return made;
}

static int digit_of(Decimal number, long at) {
    if (at >= number.count) return 0;
    return number.first[at + (number.first < number.point && number.first + at >= number.point)] -
           '0';
}

static int compare(const Json *first, const Json *second) {
    Decimal a = decimal_of(first), b = decimal_of(second);
    if (a.sign != b.sign) return a.sign - b.sign;
    int order = (a.magnitude > b.magnitude) - (a.magnitude < b.magnitude);
    for (int at = 0; !order && at < MAX(a.count, b.count); at++)
        order = digit_of(a, at) - digit_of(b, at);
    return a.sign * order;
}

bool is_integral(const Json *number) {
    Decimal decimal = decimal_of(number);
    return decimal.count <= decimal.magnitude;
}

static bool is_multiple(const Json *value, const Json *unit) {
    Decimal a = decimal_of(value), b = decimal_of(unit);
    long digits = a.magnitude - (b.magnitude - b.count); /* down to the unit's last */
    if (!a.sign || !b.sign || digits < a.count || b.count > MOST_DIVISOR_DIGITS) return !a.sign;
    unsigned __int128 divisor = 0, remainder = 0;
    for (int at = 0; at < b.count; at++) divisor = 10 * divisor + digit_of(b, at);
    for (long at = 0; at < digits; at++) remainder = (10 * remainder + digit_of(a, at)) % divisor;
    return !remainder;
}

static bool are_same(const Json *first, const Json *second) {
    work_tick();
    if (first->type != second->type || first->count != second->count) return false;
    if (first->type == JSON_NUMBER) return compare(first, second) == 0;
    if (first->type == JSON_STRING) return strcmp(first->string, second->string) == 0;
    for EACH_ITEM(item, first) {
        const Json *other = first->type == JSON_OBJECT ? json_get(second, item->key)
                                                       : second->items + (item - first->items);
        if (!other || !are_same(item, other)) return false;
    }
    return first->number == second->number;
}

const Engine *checker_engine(Checker *checker) {
    return checker->engine ?: (checker->engine = engine_open(checker->library, NULL));
}

/* By the engine, which takes linear time, and reads the pattern as it did for the mask. */
static bool matches(Checker *checker, const char *pattern, const char *text) {
    int at = 0;
    while (at < checker->pattern_count && strcmp(checker->patterns[at].text, pattern)) at++;
    if (at == checker->pattern_count) {
        Json setting = json_of(pattern);
        const char *lark = formatted("start: %%json {\"type\": \"string\", \"pattern\": %s}",
                                     json_written(&setting));
        Matcher *matcher = matcher_open(checker_engine(checker), lark);
        *APPEND(checker->patterns, checker->pattern_count) =
            (struct KnownPattern){pattern, matcher};
    }
    Json string = json_of(text);
    const char *written = json_written(&string);
    Tokens bytes = {NEW(int32_t, strlen(written)), strlen(written)};
    for (int place = 0; place < bytes.count; place++) bytes.items[place] = (uint8_t)written[place];
    bool is_match = matcher_admits(checker->patterns[at].matcher, bytes);
    release(written), release(bytes.items);
    return work_check(), is_match;
}

typedef struct Path {
    const struct Path *outer;
    const char *key;
    int index;
} Path;

static const char *path_text(const Path *path) {
    if (!path) return "$";
    const char *outer = path_text(path->outer);
    return path->key ? formatted("%s.%s", outer, path->key)
                     : formatted("%s[%d]", outer, path->index);
}

static const char *shown(const Json *value) {
    const char *text = json_written(value);
    int length = strnlen(text, LONGEST_SHOWN);
    while ((text[length] & 0xC0) == 0x80) length--;
    return formatted("%.*s%s", length, text, text[length] ? "..." : "");
}

/* Always false. `setting` may be NULL. */
static bool refuse(Checker *checker, const Path *path, const Json *value, const char *verdict,
                   const Json *setting) {
    if (!checker->quiet)
        checker->fault = formatted("at %s, %s %s%s", path_text(path), shown(value), verdict,
                                   setting ? shown(setting) : "");
    return false;
}

static bool fits(Checker *checker, const Json *schema, const Json *value, const Path *path);

static bool has_type(const Json *names, const Json *value) {
    int types = types_named(names);
    for EACH_ITEM(name, names) types |= types_named(name);
    return types & (value->type == JSON_NUMBER && is_integral(value) ? INTEGERS : type_of(value));
}

static int size_of(const Json *value) {
    int count = value->count;
    for (const char *at = value->type == JSON_STRING ? value->string : ""; *at; at++)
        count += (*at & 0xC0) != 0x80;
    return count;
}

/* Older drafts make a bound exclusive with a boolean beside it. */
static const char *number_verdict(const Json *part, const Json *setting, const Json *value) {
    if (IS("multipleOf")) return is_multiple(value, setting) ? NULL : "is not a multiple of ";
    bool is_upper = IS("maximum") || IS("exclusiveMaximum");
    const Json *flag = json_get(part, is_upper ? "exclusiveMaximum" : "exclusiveMinimum");
    bool is_exclusive = flag == setting || (flag && flag->type == JSON_BOOLEAN && flag->number);
    int beyond = compare(value, setting) * (is_upper ? 1 : -1);
    if (beyond > 0)
        return is_upper ? "is greater than the maximum of " : "is less than the minimum of ";
    return !beyond && is_exclusive ? "is the excluded bound " : NULL;
}

static const Json *first_missing(const Json *names, const Json *object) {
    for EACH_ITEM(name, names)
        if (work_tick(), name->type == JSON_STRING && !json_get(object, name->string)) return name;
    return NULL;
}

static bool fits_keyword(Checker *checker, const Json *part, const Json *setting, const Json *value,
                         const Path *path) {
    const Keyword *keyword = keyword_named(setting->key);
    if (!(keyword->types & type_of(value))) return true;
    bool is_refused = keyword->support == UNSUPPORTED;
    const char *verdict = NULL;
    const Json *missing = IS("required") ? first_missing(setting, value) : NULL;
    if (IS("type") && !has_type(setting, value)) verdict = "is not of type ";
    if (IS("const") && !are_same(setting, value)) verdict = "is not ";
    if (IS("enum")) {
        verdict = "is not one of ";
        for EACH_ITEM(choice, setting)
            if (are_same(choice, value)) return true;
    }
    if (keyword->types == (INTEGERS | NUMBERS) && setting->type == JSON_NUMBER)
        verdict = number_verdict(part, setting, value);
    if (keyword->form == COUNT && setting->type == JSON_NUMBER) {
        bool is_upper = strncmp(setting->key, "max", 3) == 0;
        if (is_upper ? size_of(value) > setting->number : size_of(value) < setting->number)
            verdict =
                is_upper ? "is longer than the maximum of " : "is shorter than the minimum of ";
    }
    if (IS("pattern") && setting->type == JSON_STRING &&
        !matches(checker, setting->string, value->string))
        verdict = "does not match ";
    if (keyword->form == NAMED_NAMES && setting->type == JSON_OBJECT)
        for EACH_ITEM(needs, setting) {
            is_refused |= needs->type != JSON_LIST;
            if (!missing && json_get(value, needs->key)) missing = first_missing(needs, value);
        }
    if (is_refused && !checker->is_lenient)
        unenforceable("'%s' is not supported here", setting->key);
    if (missing) return refuse(checker, path, value, "lacks ", missing);
    return !verdict || refuse(checker, path, value, verdict, setting);
}

/* Leaving aside how it combines other schemas. */
static bool fits_part(Checker *checker, const Json *part, const Json *value, const Path *path) {
    for EACH_ITEM(setting, part)
        if (!fits_keyword(checker, part, setting, value, path)) return false;
    const Json *patterns = json_typed(part, "patternProperties", JSON_OBJECT) ?: &(Json){0};
    for EACH_ITEM(item, value) {
        Path inner = {path, value->type == JSON_OBJECT ? item->key : NULL, item - value->items};
        bool is_additional = true;
        for EACH_ITEM(named, inner.key ? patterns : &(Json){0}) {
            if (!matches(checker, named->key, item->key)) continue;
            if (!fits(checker, named, item, &inner)) return false;
            is_additional = json_get(json_get(part, "properties"), item->key);
        }
        const Json *own =
            inner.key ? member_schema(part, item->key) : item_schema(part, inner.index);
        if (is_additional && !fits(checker, own, item, &inner)) return false;
    }
    return true;
}

/* It stops counting at `enough`. */
static int count_fitting(Checker *checker, const Json *schemas, int count, int enough,
                         const Json *value) {
    int fitting = 0;
    checker->quiet++;
    for (int at = 0; at < count && fitting < enough; at++)
        fitting += fits(checker, &schemas[at], value, NULL);
    checker->quiet--;
    return fitting;
}

static bool fits_others(Checker *checker, const Json *schema, const Json *value, const Path *path) {
    const Json *found = json_typed(schema, "allOf", JSON_LIST) ?: &(Json){0};
    for EACH_ITEM(part, found)
        if (!fits(checker, part, value, path)) return false;
    if ((found = json_typed(schema, "anyOf", JSON_LIST)) &&
        !count_fitting(checker, found->items, found->count, 1, value))
        return refuse(checker, path, value, "fits no branch of its 'anyOf'", NULL);
    if ((found = json_typed(schema, "oneOf", JSON_LIST)) &&
        count_fitting(checker, found->items, found->count, 2, value) != 1)
        return refuse(checker, path, value, "does not fit just one branch of its 'oneOf'", NULL);
    if ((found = json_get(schema, "not")) && count_fitting(checker, found, 1, 1, value))
        return refuse(checker, path, value, "fits what its 'not' forbids", NULL);
    found = json_get(schema, "$ref");
    return !found || fits(checker, schema_referent(checker->linked, found), value, path);
}

static bool fits(Checker *checker, const Json *schema, const Json *value, const Path *path) {
    if (schema->type == JSON_BOOLEAN && !schema->number)
        return refuse(checker, path, value, "is not allowed", NULL);
    if (schema->type != JSON_OBJECT) return work_tick(), true;
    work_enter(1);
    bool does =
        fits_part(checker, schema, value, path) && fits_others(checker, schema, value, path);
    work_leave(1);
    return does;
}

const char *checker_fault(Checker *checker, const Json *value) {
    checker->quiet = 0;
    return fits(checker, &checker->linked->root, value, NULL) ? NULL : checker->fault;
}

bool checker_fits(Checker *checker, const Case *self, const Json *value) {
    bool does = true;
    checker->quiet++, work_enter(1);
    for (int at = 0; does && at < self->part_count; at++)
        does = fits_part(checker, self->parts[at], value, NULL);
    for (int at = 0; does && at < self->rival_count; at++)
        does = !checker_fits(checker, self->rivals[at], value);
    checker->quiet--, work_leave(1);
    return does;
}
