#include "assistant/schema.h"

#include <stdlib.h>
#include <string.h>

#include "assistant/calendar.h"
#include "text/chars.h"

static const Json ALL = {JSON_BOOLEAN, .number = 1}, NO_ITEMS = {.type = JSON_LIST};
static const char *const TYPE_NAMES[] = {"null",   "boolean", "integer", "number",
                                         "string", "array",   "object"};

static const Keyword KEYWORDS[] = {
    {"type", ANY_TYPE, TYPES, UNDERSTOOD},
    {"properties", OBJECTS, NAMED_SCHEMAS, UNDERSTOOD},
    {"required", OBJECTS, NAMES, UNDERSTOOD},
    {"enum", ANY_TYPE, VALUES, UNDERSTOOD},
    {"const", ANY_TYPE, ANYTHING, UNDERSTOOD},
    {"$ref", ANY_TYPE, ANYTHING, COMBINING},
    {"allOf", ANY_TYPE, SCHEMAS, COMBINING},
    {"anyOf", ANY_TYPE, SCHEMAS, COMBINING},
    {"oneOf", ANY_TYPE, SCHEMAS, COMBINING},
    {"not", ANY_TYPE, SCHEMAS, COMBINING},
    {"if", ANY_TYPE, SCHEMAS, UNSUPPORTED},
    {"then", ANY_TYPE, SCHEMAS, UNSUPPORTED},
    {"else", ANY_TYPE, SCHEMAS, UNSUPPORTED},
    {"$dynamicRef", ANY_TYPE, ANYTHING, UNSUPPORTED},
    {"$recursiveRef", ANY_TYPE, ANYTHING, UNSUPPORTED},
    {"minimum", INTEGERS | NUMBERS, ANYTHING, UNDERSTOOD},
    {"maximum", INTEGERS | NUMBERS, ANYTHING, UNDERSTOOD},
    {"exclusiveMinimum", INTEGERS | NUMBERS, ANYTHING, UNDERSTOOD},
    {"exclusiveMaximum", INTEGERS | NUMBERS, ANYTHING, UNDERSTOOD},
    {"multipleOf", INTEGERS | NUMBERS, ANYTHING, UNDERSTOOD},
    {"minLength", STRINGS, COUNT, UNDERSTOOD},
    {"maxLength", STRINGS, COUNT, UNDERSTOOD},
    {"pattern", STRINGS, TEXT, UNDERSTOOD},
    {"format", STRINGS, TEXT, UNDERSTOOD},
    {"items", ARRAYS, SCHEMAS, UNDERSTOOD},
    {"prefixItems", ARRAYS, SCHEMAS, UNDERSTOOD},
    {"additionalItems", ARRAYS, SCHEMAS, UNDERSTOOD},
    {"minItems", ARRAYS, COUNT, UNDERSTOOD},
    {"maxItems", ARRAYS, COUNT, UNDERSTOOD},
    {"contains", ARRAYS, SCHEMAS, UNSUPPORTED},
    {"minContains", ARRAYS, ANYTHING, UNSUPPORTED},
    {"maxContains", ARRAYS, ANYTHING, UNSUPPORTED},
    {"uniqueItems", ARRAYS, ANYTHING, UNSUPPORTED},
    {"unevaluatedItems", ARRAYS, SCHEMAS, UNSUPPORTED},
    {"additionalProperties", OBJECTS, SCHEMAS, UNDERSTOOD},
    {"minProperties", OBJECTS, COUNT, UNDERSTOOD},
    {"maxProperties", OBJECTS, COUNT, UNDERSTOOD},
    {"dependentRequired", OBJECTS, NAMED_NAMES, UNDERSTOOD},
    {"dependencies", OBJECTS, NAMED_NAMES, UNDERSTOOD},
    {"patternProperties", OBJECTS, NAMED_SCHEMAS, ONLY_BY_ENGINE},
    {"dependentSchemas", OBJECTS, NAMED_SCHEMAS, UNSUPPORTED},
    {"propertyNames", OBJECTS, SCHEMAS, UNSUPPORTED},
    {"unevaluatedProperties", OBJECTS, SCHEMAS, UNSUPPORTED},
};

const Keyword *keyword_named(const char *name) {
    for (size_t at = 0; at < sizeof KEYWORDS / sizeof *KEYWORDS; at++)
        if (strcmp(KEYWORDS[at].name, name) == 0) return &KEYWORDS[at];
    return NULL;
}

const char *type_name(int type) { return TYPE_NAMES[__builtin_ctz(type)]; }

int types_named(const Json *name) {
    for (int at = 0; name->type == JSON_STRING && at < TYPE_COUNT; at++)
        if (strcmp(name->string, TYPE_NAMES[at]) == 0)
            return 1 << at == NUMBERS ? NUMBERS | INTEGERS : 1 << at;
    return 0;
}

int type_of(const Json *value) {
    static const int OF_JSON[] = {NULLS, BOOLEANS, NUMBERS, STRINGS, ARRAYS, OBJECTS};
    bool is_whole = value->type == JSON_NUMBER && !strpbrk(value->string, ".eE");
    return is_whole ? INTEGERS : OF_JSON[value->type];
}

/* ---- References ---- */

typedef struct {
    const char *address, *base; /* an address may end in an anchor */
    const Json *schema;
} Place;

typedef struct {
    Linked linked;
    int *parts, place_count, target_count;
    Place *places;
    const Json **targets; /* of each definition */
} Linker;

/* `reference` as a whole address, without what follows its '#'. */
static const char *resolved(const char *base, const char *reference) {
    int length = strcspn(reference, "#"), kept = 0;
    const char *host = strstr(base, "//"), *last = strrchr(base, '/');
    if (!length) return base;
    if (reference[strcspn(reference, ":/#")] == ':') kept = 0;
    else if (*reference == '/') kept = host ? host + 2 + strcspn(host + 2, "/") - base : 0;
    else if (last) kept = last + 1 - base;
    int dots = strncmp(reference, "./", 2) == 0 ? 2 : 0;
    return formatted("%.*s%.*s", kept, base, length - dots, reference + dots);
}

static const char *base_within(const char *base, const Json *schema) {
    const Json *id = json_typed(schema, "$id", JSON_STRING);
    return id ? resolved(base, id->string) : base;
}

/* Notes each `$id` and `$anchor`. */
static void survey(Linker *linker, const Json *schema, const char *outer, bool is_root) {
    work_tick();
    const char *base = base_within(outer, schema);
    const Json *anchor = json_typed(schema, "$anchor", JSON_STRING);
    if (!anchor) anchor = json_typed(schema, "$dynamicAnchor", JSON_STRING);
    if (is_root || base != outer)
        *APPEND(linker->places, linker->place_count) = (Place){base, outer, schema};
    if (anchor)
        *APPEND(linker->places, linker->place_count) =
            (Place){formatted("%s#%s", base, anchor->string), outer, schema};
    for EACH_ITEM(item, schema) {
        const Keyword *keyword = item->key ? keyword_named(item->key) : NULL;
        if (!item->key || (keyword && keyword->form == SCHEMAS)) survey(linker, item, base, false);
        else if (keyword ? keyword->form == NAMED_SCHEMAS
                         : !strcmp(item->key, "$defs") || !strcmp(item->key, "definitions"))
            for EACH_ITEM(named, item) survey(linker, named, base, false);
    }
}

static const char *unescaped(const char *text, int length, char mark) {
    Bytes plain = bytes_of("");
    for (int at = 0; at < length; at++) {
        char byte = text[at];
        if (byte == mark && mark == '~' && at + 1 < length) byte = text[++at] == '1' ? '/' : '~';
        else if (byte == mark && at + 2 < length) {
            byte = strtol((char[]){text[at + 1], text[at + 2], 0}, NULL, 16);
            at += 2;
        }
        bytes_add(&plain, &byte, 1);
    }
    return plain.items;
}

/* Its schema is NULL if the reference leads to nothing. */
static Place look_up(const Linker *linker, const char *base, const char *reference) {
    const char *fragment = reference + strcspn(reference, "#"),
               *address = resolved(base, reference);
    fragment += *fragment != '\0';
    fragment = unescaped(fragment, strlen(fragment), '%');
    if (*fragment && *fragment != '/') address = formatted("%s#%s", address, fragment);
    Place place = {0};
    for (int at = 0; at < linker->place_count && !place.schema; at++, work_tick())
        if (strcmp(linker->places[at].address, address) == 0) place = linker->places[at];
    for (int length; place.schema && *fragment == '/'; fragment += length) {
        length = strcspn(++fragment, "/");
        const char *step = unescaped(fragment, length, '~');
        const Json *holder = place.schema;
        char *end;
        unsigned long index = strtoul(step, &end, 10);
        bool is_item = holder->type == JSON_LIST && *step && !*end && index < (size_t)holder->count;
        place.base = base_within(place.base, holder);
        place.schema = is_item ? &holder->items[index] : json_get(holder, step);
        work_check();
    }
    return place;
}

static Json copy(Linker *linker, const Json *schema, const char *base, int depth);

static Json define(Linker *linker, const Json *reference, const char *base, int depth) {
    bool is_text = reference->type == JSON_STRING;
    Place place = is_text ? look_up(linker, base, reference->string) : (Place){0};
    if (!place.schema) {
        linker->linked.broken = is_text ? reference->string : "that is not a string";
        place = (Place){NULL, base, &ALL};
    }
    int number = 0;
    while (number < linker->target_count && linker->targets[number] != place.schema) number++;
    if (number == linker->target_count) {
        *APPEND(linker->targets, linker->target_count) = place.schema;
        json_add(&linker->linked.definitions, NULL, ALL);
        Json definition = copy(linker, place.schema, place.base, depth);
        linker->linked.definitions.items[number] = definition;
    }
    Json linked = json_of(formatted("#/$defs/%d", number));
    linked.number = number;
    return linked;
}

/* llguidance's formats allow the year 0, any year's 29 February, and any minute's leap second. */
static void keep_to_calendar(Json *schema) {
    static const char *const STARTS[][2] = {
        {"date", "^" DATE}, {"time", "^" SECOND}, {"date-time", "^" DATE "[tT]" SECOND}};
    const Json *format = json_typed(schema, "format", JSON_STRING);
    for (int at = 0; format && at < 3 && !json_get(schema, "pattern"); at++)
        if (strcmp(format->string, STARTS[at][0]) == 0)
            json_add(schema, "pattern", json_of(STARTS[at][1]));
}

static Json copy(Linker *linker, const Json *schema, const char *base, int depth) {
    check_limit(++*linker->parts, MOST_SUBSCHEMAS, "subschemas");
    check_limit(depth, DEEPEST_SCHEMA, "levels, counting each $ref as one");
    if (schema->type < JSON_LIST) return *schema;
    base = base_within(base, schema);
    Json made = {.type = schema->type};
    for EACH_ITEM(item, schema) {
        const Keyword *keyword = item->key ? keyword_named(item->key) : NULL;
        Json kept = *item;
        if (!item->key) kept = copy(linker, item, base, depth + 1);
        else if (!keyword) continue;
        else if (keyword->form == SCHEMAS)
            kept = copy(linker, item, base, depth + (item->type != JSON_LIST));
        else if (strcmp(item->key, "$ref") == 0) kept = define(linker, item, base, depth + 1);
        else if (keyword->form == NAMED_SCHEMAS && item->type == JSON_OBJECT) {
            check_limit(item->count, MOST_PROPERTIES, "properties in one object");
            kept = (Json){.type = JSON_OBJECT};
            for EACH_ITEM(named, item)
                json_add(&kept, named->key, copy(linker, named, base, depth + 1));
        }
        json_add(&made, item->key, kept);
    }
    keep_to_calendar(&made);
    return made;
}

Linked schema_link(const Json *schema, int *parts) {
    Linker linker = {.linked.definitions = NO_ITEMS, .parts = parts};
    survey(&linker, schema, "", true);
    Json root = copy(&linker, schema, "", 0);
    linker.linked.root = root;
    return linker.linked;
}

const Json *schema_referent(const Linked *linked, const Json *reference) {
    return &linked->definitions.items[(int)reference->number];
}

static void reach(const Linked *linked, const Json *schema, bool *is_reached, Json *reached) {
    work_enter(1);
    for EACH_ITEM(item, schema) {
        const Keyword *keyword = item->key ? keyword_named(item->key) : NULL;
        if (!keyword || keyword->form == SCHEMAS) reach(linked, item, is_reached, reached);
        else if (keyword->form == NAMED_SCHEMAS && item->type == JSON_OBJECT)
            for EACH_ITEM(named, item) reach(linked, named, is_reached, reached);
        else if (strcmp(item->key, "$ref") == 0 && !is_reached[(int)item->number]) {
            is_reached[(int)item->number] = true;
            json_add(reached, strrchr(item->string, '/') + 1, *schema_referent(linked, item));
        }
    }
    work_leave(1);
}

Json schema_standalone(const Linked *linked, const Json *part) {
    Json whole = {.type = JSON_OBJECT}, parts = NO_ITEMS, reached = whole;
    bool *is_reached = NEW(bool, linked->definitions.count);
    reach(linked, part, is_reached, &reached);
    for (int at = 0; at < reached.count; at++) {
        Json definition = reached.items[at]; /* the list moves as it grows */
        reach(linked, &definition, is_reached, &reached);
    }
    json_add(&parts, NULL, *part);
    json_add(&whole, "allOf", parts);
    json_add(&whole, "$defs", reached);
    return whole;
}

/* ---- Cases ---- */

const Json *schema_of(const char *keyword, Json setting) {
    Json *schema = NEW(Json, 1);
    schema->type = JSON_OBJECT;
    json_add(schema, keyword, setting);
    return schema;
}

static bool is_all(const Json *schema) { return schema->type == JSON_BOOLEAN && schema->number; }

const Json *both_of(const Json *first, const Json *second) {
    if (is_all(first) || is_all(second)) return is_all(first) ? second : first;
    Json parts = NO_ITEMS;
    json_add(&parts, NULL, *first), json_add(&parts, NULL, *second);
    return schema_of("allOf", parts);
}

/* Older drafts list the first items under "items". */
static const Json *prefix_of(const Json *part) {
    const Json *older = json_typed(part, "items", JSON_LIST);
    return older ?: json_typed(part, "prefixItems", JSON_LIST) ?: &NO_ITEMS;
}

int prefix_count(const Json *part) { return prefix_of(part)->count; }

const Json *item_schema(const Json *part, int index) {
    if (index < prefix_count(part)) return &prefix_of(part)->items[index];
    bool is_older = json_typed(part, "items", JSON_LIST);
    return json_get(part, is_older ? "additionalItems" : "items") ?: &ALL;
}

const Json *member_schema(const Json *part, const char *name) {
    const Json *declared = name ? json_get(json_get(part, "properties"), name) : NULL;
    return declared ?: json_get(part, "additionalProperties") ?: &ALL;
}

static void absorb(Case *whole, const Case *more) {
    for (int at = 0; at < more->part_count; at++, work_tick()) {
        int place = 0;
        while (place < whole->part_count && whole->parts[place] != more->parts[at]) place++;
        if (place == whole->part_count) *APPEND(whole->parts, whole->part_count) = more->parts[at];
    }
    for (int at = 0; at < more->rival_count; at++, work_tick())
        *APPEND(whole->rivals, whole->rival_count) = more->rivals[at];
}

static void check_cases(long count) {
    check_limit(count, MOST_CASES, "combinations of alternatives");
}

static Cases product(Cases first, Cases second) {
    check_cases((long)first.count * second.count);
    Cases all = {NEW(Case, first.count * second.count), 0};
    for EACH_CASE(one, first)
        for EACH_CASE(other, second) {
            absorb(&all.items[all.count], one);
            absorb(&all.items[all.count++], other);
        }
    return all;
}

static void add_rivals(Case *self, Cases rivals) {
    for EACH_CASE(rival, rivals) *APPEND(self->rivals, self->rival_count) = rival, work_tick();
}

static Cases alternatives(const Linked *linked, const Json *branches, bool are_rivals) {
    Cases all = {0}, *each = NEW(Cases, branches->count);
    for (int at = 0, count = 0; at < branches->count; at++)
        check_cases(count += (each[at] = schema_cases(linked, &branches->items[at])).count);
    for (int at = 0; at < branches->count; at++)
        for EACH_CASE(own, each[at]) {
            Case made = {0};
            absorb(&made, own);
            for (int other = 0; are_rivals && other < branches->count; other++)
                if (other != at) add_rivals(&made, each[other]);
            *APPEND(all.items, all.count) = made;
        }
    return all;
}

Cases schema_cases(const Linked *linked, const Json *schema) {
    Cases cases = {NEW(Case, 1), schema->type != JSON_BOOLEAN || schema->number};
    if (schema->type != JSON_OBJECT) return cases;
    work_enter(2);
    *APPEND(cases.items->parts, cases.items->part_count) = schema;
    const Json *found = json_typed(schema, "allOf", JSON_LIST) ?: &NO_ITEMS;
    for EACH_ITEM(part, found) cases = product(cases, schema_cases(linked, part));
    if ((found = json_get(schema, "$ref")))
        cases = product(cases, schema_cases(linked, schema_referent(linked, found)));
    if ((found = json_typed(schema, "anyOf", JSON_LIST)))
        cases = product(cases, alternatives(linked, found, false));
    if ((found = json_get(schema, "not"))) {
        Case *others = NEW(Case, 1);
        add_rivals(others, schema_cases(linked, found));
        cases = product(cases, (Cases){others, 1});
    }
    if ((found = json_typed(schema, "oneOf", JSON_LIST)))
        cases = product(cases, alternatives(linked, found, true));
    work_leave(2);
    return cases;
}

Json case_each(const Case *self, const char *keyword) {
    Json each = NO_ITEMS;
    for (int at = 0; at < self->part_count; at++, work_tick()) {
        const Json *setting = json_get(self->parts[at], keyword);
        if (setting) json_add(&each, NULL, *setting);
    }
    return each;
}

const Json *case_choices(const Case *self) {
    const Json *fewest = NULL;
    for (int at = 0; at < self->part_count; at++) {
        const Json *only = json_get(self->parts[at], "const");
        const Json *listed = json_typed(self->parts[at], "enum", JSON_LIST);
        if (only)
            listed =
                copy_of(&(Json){JSON_LIST, .items = (Json *)only, .count = 1}, 1, sizeof *only);
        if (listed && (!fewest || listed->count < fewest->count)) fewest = listed;
    }
    return fewest;
}

/* Adds to `order` the types that it lacks, a number before an integer. */
static int note_types(int types, int *order) {
    for (int bit = 0; bit < TYPE_COUNT; bit++) {
        int type = 1 << bit & (INTEGERS | NUMBERS) ? 1 << bit ^ (INTEGERS | NUMBERS) : 1 << bit;
        int at = 0;
        while (order[at] && order[at] != type) at++;
        if (types & type) order[at] = type;
    }
    return types;
}

int case_types(const Case *self, int order[TYPE_COUNT + 1]) {
    int allowed = ANY_TYPE, listed[TYPE_COUNT + 1] = {0};
    Json lists = case_each(self, "type");
    for EACH_ITEM(list, &lists) {
        int named = note_types(types_named(list), listed);
        for EACH_ITEM(name, list) named |= note_types(types_named(name), listed);
        allowed &= named;
    }
    const Json *choices = case_choices(self);
    int chosen = choices ? 0 : note_types(ANY_TYPE, listed);
    for EACH_ITEM(choice, choices ?: &NO_ITEMS)
        chosen |= note_types(type_of(choice) | (type_of(choice) == NUMBERS) * INTEGERS, listed);
    allowed &= chosen;
    for (int at = 0; order && at <= TYPE_COUNT; at++)
        if (!listed[at] || listed[at] & allowed) *order++ = listed[at];
    return allowed;
}

const Json *case_item(const Case *self, int index) {
    const Json *schema = &ALL;
    for (int at = 0; at < self->part_count; at++)
        schema = both_of(schema, item_schema(self->parts[at], index));
    return schema;
}

const Json *case_member(const Case *self, const char *name) {
    const Json *schema = &ALL;
    for (int at = 0; at < self->part_count; at++, work_tick()) {
        const Json *part = self->parts[at];
        bool is_declared = name && json_get(json_get(part, "properties"), name);
        if (is_declared || !json_get(part, "patternProperties"))
            schema = both_of(schema, member_schema(part, name));
    }
    return schema;
}

Bounds case_bounds(const Case *self, const char *counted) {
    Bounds bounds = {0, -1};
    Json least = case_each(self, formatted("min%s", counted));
    Json most = case_each(self, formatted("max%s", counted));
    for EACH_ITEM(each, &least) bounds.least = MIN(MAX(each->number, bounds.least), 1e9);
    for EACH_ITEM(each, &most)
        bounds.most = MAX(MIN(each->number, bounds.most < 0 ? 1e9 : bounds.most), 0);
    return bounds;
}
