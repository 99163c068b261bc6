/* Each function gives an expression, or NULL if no text can fit. */
#include "assistant/grammar.h"

#include <string.h>

#include "assistant/validation.h"

/* Given free rein, a small model can write white space for ever. */
static const char SPACING[] =
    "{\"whitespace_flexible\": false, \"item_separator\": \", \", \"key_separator\": \": \"}";
static const Pairs AS_JSON = {"{\"", "\": ", "", ", \"", "}", {"\"", "\""}, "{}", "null", ", "};
static const char LARGEST_EXACT[] = "9007199254740992";

typedef struct {
    const char **items;
    int count;
} Texts;

typedef struct {
    const Format *format;
    Checker checker; /* of the schema in hand */
    Texts lines;
    struct Made {
        const Pairs *pairs;
        const char *schema, *rule;
    } *made;
    int made_count;
} Grammar;

static const char *value(Grammar *grammar, const Json *schema, const Pairs *pairs);

/* Its place, or the count if it is not there. */
static int place_in(Texts texts, const char *text) {
    int at = 0;
    while (at < texts.count && strcmp(texts.items[at], text)) at++, work_tick();
    return at;
}

static void add_new(Texts *texts, const char *text) {
    if (text && place_in(*texts, text) == texts->count) *APPEND(texts->items, texts->count) = text;
}

static const char *joined(Texts texts, const char *between) {
    Bytes whole = {0};
    for (int at = 0; at < texts.count; at++) {
        if (at) bytes_add(&whole, between, strlen(between));
        bytes_add(&whole, texts.items[at], strlen(texts.items[at]));
    }
    return whole.items;
}

static const char *then(const char *first, const char *second) {
    return first && second ? formatted("%s %s", first, second) : NULL;
}

static const char *define(Grammar *grammar, const char *kind, const char *body) {
    if (!body) return NULL;
    const char *name = formatted("%s%d", kind, grammar->lines.count);
    const char *line = formatted("%s: %s", name, body);
    *APPEND(grammar->lines.items, grammar->lines.count) = line;
    return name;
}

static const char *either(Grammar *grammar, const char *first, const char *second) {
    const char *both = first && second ? formatted("%s | %s", first, second) : NULL;
    return define(grammar, "rule", both ?: first ?: second);
}

static const struct Tag *tag_at(const Grammar *grammar, const char *text) {
    Tags tags = grammar->format->call_tags;
    for (int at = 0; at < tags.count; at++)
        if (strncmp(text, tags.items[at].text, strlen(tags.items[at].text)) == 0)
            return &tags.items[at];
    return NULL;
}

/* A part of the call's format, in which a tag may be a token. The lexer is greedy and never goes
 * back, so each character is a lexeme of its own. */
static const char *literal(const Grammar *grammar, const char *text) {
    Texts parts = {0};
    for (int length; *text; text += length) {
        const struct Tag *tag = tag_at(grammar, text);
        bool is_id = strncmp(text, CALL_ID, strlen(CALL_ID)) == 0;
        length = tag ? strlen(tag->text) : is_id ? strlen(CALL_ID) : 1;
        while ((text[length] & 0xC0) == 0x80) length++;
        const char *part = tag     ? formatted("<[%d]>", tag->token)
                           : is_id ? "/[A-Za-z0-9]{9}/"
                                   : quoted(formatted("%.*s", length, text));
        *APPEND(parts.items, parts.count) = part;
    }
    return joined(parts, " ") ?: "\"\"";
}

/* A lexeme that takes in the text after it, which the lexer could not tell from it. */
static const char *ended(Grammar *grammar, const char *lexeme, const char *ending) {
    if (!lexeme) return NULL;
    int plain = 0;
    while (ending[plain] && !tag_at(grammar, ending + plain)) plain++;
    const char *whole = formatted("(%s) %s", lexeme, quoted(formatted("%.*s", plain, ending)));
    return then(define(grammar, "TEXT", whole), literal(grammar, ending + plain));
}

static const char *repeated(const char *lead, const char *item, const char *between,
                            const char *end, Bounds count, const char *empty) {
    if (count.least > 0) empty = NULL;
    if (!item || (count.most >= 0 && count.most < MAX(count.least, 1))) return empty;
    const char *more = count.most == 1
                           ? ""
                           : formatted("(%s %s){%d,%s}", between, item, MAX(count.least - 1, 0),
                                       count.most < 0 ? "" : formatted("%d", count.most - 1));
    return formatted("(%s%s%s %s %s %s)", empty ?: "", empty ? " | " : "", lead, item, more, end);
}

static Bounds remaining(Bounds bounds, int written) {
    return (Bounds){bounds.least - written, bounds.most < 0 ? -1 : bounds.most - written};
}

/* ---- What we understand of a schema ---- */

static bool is_well_formed(Form form, const Json *setting) {
    bool is = true;
    if (form == COUNT)
        return setting->type == JSON_NUMBER && setting->number >= 0 && is_integral(setting);
    if (form == TEXT) return setting->type == JSON_STRING;
    if (form == TYPES && setting->type != JSON_LIST) return types_named(setting);
    if (form == NAMED_SCHEMAS || form == NAMED_NAMES) is = setting->type == JSON_OBJECT;
    if (form == VALUES || form == NAMES) is = setting->type == JSON_LIST;
    for EACH_ITEM(item, setting)
        if (form == TYPES) is &= types_named(item) != 0;
        else if (form == NAMES) is &= item->type == JSON_STRING;
        else if (form == NAMED_NAMES && item->type == JSON_LIST) is &= is_well_formed(NAMES, item);
    return is;
}

static void check_form(const Case *self) {
    for (int at = 0; at < self->part_count; at++, work_tick())
        for EACH_ITEM(setting, self->parts[at]) {
            const Keyword *keyword = keyword_named(setting->key);
            bool is_list = keyword->support == COMBINING && strstr(keyword->name, "Of");
            if (!is_well_formed(is_list ? VALUES : keyword->form, setting))
                unenforceable("its '%s' is malformed", setting->key);
        }
}

static Cases cases_of(Grammar *grammar, const Json *schema) {
    Cases cases = schema_cases(grammar->checker.linked, schema);
    for EACH_CASE(each, cases) {
        check_form(each);
        for (int at = 0; at < each->rival_count; at++) check_form(each->rivals[at]);
    }
    return cases;
}

/* A keyword on values of these types for which we write no grammar, or NULL. */
static const char *not_understood(const Case *self, int types) {
    for (int at = 0; at < self->part_count; at++)
        for EACH_ITEM(setting, self->parts[at]) {
            const Keyword *keyword = keyword_named(setting->key);
            if (keyword->types & types && keyword->support > UNDERSTOOD) return keyword->name;
        }
    return NULL;
}

static void check_understood(const Case *self, int type) {
    const char *keyword = not_understood(self, type);
    if (keyword) unenforceable("'%s' is not supported here", keyword);
    for (int at = 0; type != OBJECTS && at < self->rival_count; at++)
        if (case_types(self->rivals[at], NULL) & type)
            unenforceable("its 'oneOf' or 'not' tells one %s from another", type_name(type));
}

/* Those of its listed values, or else of `among`, that fit. */
static Json fitting(Grammar *grammar, const Case *self, const Json *among) {
    Json kept = {.type = JSON_LIST};
    const Json *choices = case_choices(self) ?: among;
    for EACH_ITEM(choice, choices)
        if (checker_fits(&grammar->checker, self, choice)) json_add(&kept, NULL, *choice);
    return kept;
}

/* Whether it is plain that no value fits both. */
static bool are_apart(Grammar *grammar, const Json *first, const Json *second) {
    Cases cases = schema_cases(grammar->checker.linked, both_of(first, second));
    for EACH_CASE(each, cases)
        if (case_choices(each) ? fitting(grammar, each, NULL).count : case_types(each, NULL))
            return false;
    return true;
}

/* The case that only this list or object fits. */
static const Case *exactly(Grammar *grammar, const Json *choice) {
    Json inner = {.type = choice->type}, names = {.type = JSON_LIST};
    Json count = {JSON_NUMBER, .number = choice->count, .string = formatted("%d", choice->count)};
    for EACH_ITEM(item, choice) {
        json_add(&inner, item->key, *schema_of("const", *item));
        json_add(&names, NULL, json_of(item->key));
    }
    const Json *schema =
        choice->type == JSON_OBJECT
            ? both_of(schema_of("properties", inner), schema_of("required", names))
            : both_of(schema_of("prefixItems", inner), schema_of("minItems", count));
    const char *most = choice->type == JSON_OBJECT ? "maxProperties" : "maxItems";
    return schema_cases(grammar->checker.linked, both_of(schema, schema_of(most, count))).items;
}

/* ---- Objects and arrays ---- */

/* It is met if one of the members that it names is present, or absent, as it says. */
typedef struct {
    struct Wish {
        int place;
        bool is_present;
    } *wishes;
    int count, last;
} Clause;

typedef struct {
    struct Known {
        int written;
        const char *met, *rule;
    } *items;
    int count;
} Memory;

typedef struct {
    Texts names;
    Clause *clauses;
    int clause_count;
    Bounds count;
    const char **members, *other, *before, *separator, *after, *none;
    Memory *known; /* at each place */
} Members;

static Clause *add_clause(Members *object) {
    Clause *clause = APPEND(object->clauses, object->clause_count);
    *clause = (Clause){.last = -1};
    return clause;
}

static void wish(Members *object, Clause *clause, const char *name, bool is_present) {
    add_new(&object->names, name);
    check_limit(object->names.count, 2 * MOST_PROPERTIES, "names of members in one object");
    int place = place_in(object->names, name);
    *APPEND(clause->wishes, clause->count) = (struct Wish){place, is_present};
    clause->last = MAX(clause->last, place);
}

/* `met` has a '+' for each clause that is met, and a '-' for each other. */
static const char *met_after(const Members *object, const char *met, int place, bool is_present) {
    char *after = copy_of(met, object->clause_count + 1, 1);
    for (int at = 0; at < object->clause_count; at++, work_tick())
        for (int each = 0; each < object->clauses[at].count; each++) {
            struct Wish wished = object->clauses[at].wishes[each];
            if (wished.place == place && wished.is_present == is_present) after[at] = '+';
        }
    return after;
}

/* What may follow, when so many of the members before `place` have been written. */
static const char *rest(Grammar *grammar, Members *object, int place, int written,
                        const char *met) {
    Bounds count = object->count;
    if (count.most >= 0 && written > count.most) return NULL;
    for (int at = 0; at < object->clause_count; at++)
        if (met[at] == '-' && object->clauses[at].last < place) return NULL;
    const char *lead = written ? object->separator : object->before;
    if (place == object->names.count)
        return repeated(lead, object->other, object->separator, object->after,
                        remaining(count, written), written ? object->after : object->none);
    Memory *known = &object->known[place];
    for (int at = 0; at < known->count; at++, work_tick())
        if (known->items[at].written == written && strcmp(known->items[at].met, met) == 0)
            return known->items[at].rule;
    /* Counts that no bound tells apart share their rules. */
    int more = count.most >= 0 ? written + 1 : MIN(written + 1, MAX(count.least, 1));
    work_enter(1);
    const char *given = then(lead, object->members[place]);
    if (given)
        given = then(given,
                     rest(grammar, object, place + 1, more, met_after(object, met, place, true)));
    const char *skipped =
        rest(grammar, object, place + 1, written, met_after(object, met, place, false));
    work_leave(1);
    const char *rule = either(grammar, given, skipped);
    *APPEND(known->items, known->count) = (struct Known){written, met, rule};
    return rule;
}

static Texts required_by(const Case *self) {
    Texts names = {0};
    Json lists = case_each(self, "required");
    for EACH_ITEM(list, &lists)
        for EACH_ITEM(name, list) add_new(&names, name->string);
    return names;
}

static void add_dependencies(Members *object, const Case *self, const char *keyword) {
    Json maps = case_each(self, keyword);
    for EACH_ITEM(map, &maps)
        for EACH_ITEM(needs, map) {
            if (needs->type != JSON_LIST) unenforceable("'%s' is not supported here", keyword);
            for EACH_ITEM(other, needs) {
                Clause *clause = add_clause(object);
                wish(object, clause, needs->key, false), wish(object, clause, other->string, true);
            }
        }
}

/* An object is no rival's if it lacks a member that the rival needs, or has one that it refuses. */
static void exclude(Grammar *grammar, Members *object, const Case *self, const Case *rival) {
    Texts needed = required_by(rival), names = object->names;
    if (!(case_types(rival, NULL) & OBJECTS)) return;
    for (int at = 0; at < needed.count; at++)
        if (place_in(names, needed.items[at]) == names.count) return;
    Clause *clause = add_clause(object);
    for (int at = 0; at < needed.count; at++) wish(object, clause, needed.items[at], false);
    for (const char **name = names.items; name && name < names.items + names.count; name++)
        if (are_apart(grammar, case_member(self, *name), case_member(rival, *name)))
            wish(object, clause, *name, true);
}

static const char *member(Grammar *grammar, const char *key, const Json *schema,
                          const Pairs *pairs) {
    const char *own = value(grammar, schema, pairs);
    return own ? then(ended(grammar, key, pairs->after_key), own) : NULL;
}

static const char *key_lexeme(const char *name, const Pairs *pairs) {
    const char *escaped = quoted(name);
    return pairs == &AS_JSON ? quoted(formatted("%.*s", (int)strlen(escaped) - 2, escaped + 1))
                             : escaped;
}

/* Its members in the schema's order, and then any that it does not name. */
static const char *object_of(Grammar *grammar, const Case *self, const Pairs *pairs) {
    Members object = {.count = case_bounds(self, "Properties")};
    Json declared = case_each(self, "properties");
    for EACH_ITEM(map, &declared)
        for EACH_ITEM(named, map) wish(&object, &(Clause){0}, named->key, true);
    bool is_open = pairs == grammar->format->nested && !declared.count;
    Texts required = required_by(self), taken = {0};
    for (int at = 0; at < required.count; at++)
        wish(&object, add_clause(&object), required.items[at], true);
    add_dependencies(&object, self, "dependentRequired");
    add_dependencies(&object, self, "dependencies");
    for (int at = 0; at < self->rival_count; at++)
        exclude(grammar, &object, self, self->rivals[at]);

    Texts names = object.names;
    object.members = NEW(const char *, names.count), object.known = NEW(Memory, names.count);
    for (int at = 0; at < names.count; at++) {
        const char *name = names.items[at];
        object.members[at] =
            member(grammar, key_lexeme(name, pairs), case_member(self, name), pairs);
        add_new(&taken, quoted(name));
    }
    if (is_open || case_each(self, "additionalProperties").count ||
        object.count.least > names.count) {
        add_new(&taken, quoted(""));
        for (int at = 0; at < self->rival_count; at++) {
            Texts needed = required_by(self->rivals[at]);
            while (needed.count) add_new(&taken, quoted(needed.items[--needed.count]));
        }
        const char *key = formatted("/[\\w.\\-]+/ & ~(%s)", joined(taken, " | "));
        object.other = member(grammar, key, case_member(self, NULL), pairs);
    }
    object.before = literal(grammar, pairs->before), object.after = literal(grammar, pairs->after);
    object.separator = literal(grammar, pairs->separator),
    object.none = literal(grammar, pairs->none);
    char *met = NEW(char, object.clause_count + 1);
    return rest(grammar, &object, 0, 0, memset(met, '-', object.clause_count));
}

static const char *array_of(Grammar *grammar, const Case *self, const Pairs *pairs) {
    Bounds count = case_bounds(self, "Items");
    int listed = 0;
    for (int at = 0; at < self->part_count; at++)
        listed = MAX(listed, prefix_count(self->parts[at]));
    if (count.most >= 0) listed = MIN(listed, count.most);
    const char *comma = literal(grammar, pairs->comma), *tail = NULL;
    for (int at = listed; at >= 0; at--) {
        const char *lead = at ? comma : "\"[\"", *end = at ? "\"]\"" : "\"[\" \"]\"";
        const char *item = at == count.most ? NULL : value(grammar, case_item(self, at), pairs);
        tail = at == listed
                   ? repeated(lead, item, comma, "\"]\"", remaining(count, at), end)
                   : either(grammar, at < count.least ? NULL : end, then(then(lead, item), tail));
    }
    return tail;
}

/* `type` is OBJECTS or ARRAYS. */
static const char *holder_of(Grammar *grammar, const Case *self, int type, const Pairs *pairs) {
    if (!(case_types(self, NULL) & type)) return NULL;
    if (!case_choices(self)) {
        check_understood(self, type);
        return (type == OBJECTS ? object_of : array_of)(grammar, self, pairs);
    }
    Texts each = {0};
    Json choices = fitting(grammar, self, NULL);
    for EACH_ITEM(choice, &choices)
        if (type_of(choice) == type)
            add_new(&each, holder_of(grammar, exactly(grammar, choice), type, pairs));
    return define(grammar, "rule", joined(each, " | "));
}

/* ---- Values ---- */

static const char *by_engine(const Json *schema) {
    const char *text = json_written(schema);
    return formatted("%%json {\"x-guidance\": %s, %s", SPACING, text + 1);
}

static bool would_be_rounded(const Json *json, bool is_listed) {
    if (json->type == JSON_NUMBER && is_listed && type_of(json) == INTEGERS) {
        const char *digits = json->string + (*json->string == '-');
        int longer = (int)strlen(digits) - (int)strlen(LARGEST_EXACT);
        return (longer ?: strcmp(digits, LARGEST_EXACT)) > 0;
    }
    for EACH_ITEM(item, json) {
        bool lists = item->key && (!strcmp(item->key, "enum") || !strcmp(item->key, "const"));
        if (would_be_rounded(item, is_listed || lists)) return true;
    }
    return false;
}

static const char *scalar_of(Grammar *grammar, const Case *self, int type) {
    check_understood(self, type);
    const Json *schema = schema_of("type", json_of(type_name(type)));
    for (int at = 0; at < self->part_count; at++) {
        Json own = {.type = JSON_OBJECT};
        for EACH_ITEM(setting, self->parts[at]) {
            int types = keyword_named(setting->key)->types;
            if (types & type && types != ANY_TYPE) json_add(&own, setting->key, *setting);
        }
        if (own.count) schema = both_of(schema, &own);
    }
    return define(grammar, "rule", by_engine(schema));
}

static const char *in_json(Grammar *grammar, const Json *schema) {
    Json whole = schema_standalone(grammar->checker.linked, schema);
    const char *body = by_engine(&whole);
    const char *refusal =
        engine_refusal(checker_engine(&grammar->checker), formatted("start: %s", body));
    if (!refusal && !would_be_rounded(&whole, false)) return body;
    if (refusal && !strstr(refusal, "Unimplemented keys") && !strstr(refusal, "Unsatisfiable") &&
        !strstr(refusal, "oneOf") && !strstr(refusal, "Properties"))
        unenforceable("%s", refusal);
    Texts each = {0};
    Cases cases = cases_of(grammar, schema);
    for EACH_CASE(own, cases) {
        Json choices = fitting(grammar, own, &(Json){0});
        for EACH_ITEM(choice, &choices) add_new(&each, quoted(json_written(choice)));
        int types = case_choices(own) ? 0 : case_types(own, NULL);
        for (int type = 1; type < ANY_TYPE; type <<= 1)
            if (types & type)
                add_new(&each, type & (ARRAYS | OBJECTS) ? holder_of(grammar, own, type, &AS_JSON)
                                                         : scalar_of(grammar, own, type));
    }
    return joined(each, " | ");
}

static const Json *only_of_types(const Json *schema, int types) {
    Json names = {.type = JSON_LIST};
    for (int type = 1; type < ANY_TYPE; type <<= 1)
        if (types & type) json_add(&names, NULL, json_of(type_name(type)));
    return both_of(schema, schema_of("type", names));
}

/* Strings are written as the format has it, and None, True and False also as in Python. */
static const char *in_pairs(Grammar *grammar, const Json *schema, const Pairs *pairs) {
    static Json WORDS[] = {
        {.type = JSON_NULL}, {JSON_BOOLEAN, .number = 1}, {.type = JSON_BOOLEAN}};
    const Pairs *nested = grammar->format->nested;
    const char *opening = literal(grammar, pairs->quotes.opening);
    const char *closing = formatted("%s%s", pairs->quotes.closing, pairs->after_value);
    const char *ending = literal(grammar, pairs->after_value);
    int own = NULLS | BOOLEANS | (strlen(pairs->quotes.opening) == 1 ? 0 : STRINGS), types = 0;
    if (nested) own |= ARRAYS | OBJECTS;
    Cases cases = cases_of(grammar, schema);
    for EACH_CASE(self, cases) {
        types |= case_types(self, NULL);
        if (case_each(self, "patternProperties").count) own &= ~OBJECTS;
    }
    Texts each = {0};
    for EACH_CASE(self, cases) {
        Json choices = fitting(grammar, self, &(Json){JSON_LIST, .items = WORDS, .count = 3});
        for EACH_ITEM(choice, &choices) {
            if (type_of(choice) & (NULLS | BOOLEANS)) {
                const char *python = chars_to_bytes(text_of(value_from_json(choice, 0))).items;
                const char *words = formatted("\"%s\" | \"%s\"", python, json_written(choice));
                add_new(&each, ended(grammar, words, pairs->after_value));
            } else if (type_of(choice) & own & STRINGS) {
                add_new(&each, then(opening, ended(grammar, quoted(choice->string), closing)));
            }
        }
        if (!case_choices(self) && case_types(self, NULL) & own & STRINGS) {
            check_understood(self, STRINGS);
            add_new(&each, then(opening, ended(grammar, string_lexeme(self, closing), closing)));
            const char *quick = quick_string_lexeme(self, closing);
            add_new(&each, then(opening, ended(grammar, quick, closing)));
        }
        for (int type = ARRAYS; type <= OBJECTS; type <<= 1)
            if (own & type) add_new(&each, then(holder_of(grammar, self, type, nested), ending));
    }
    if (types & ~own) {
        const Json *others = types & own ? only_of_types(schema, types & ~own) : schema;
        add_new(&each, then(value(grammar, others, &AS_JSON), ending));
    }
    return joined(each, " | ");
}

/* Its rule is named first, since a schema may hold itself. */
static const char *value(Grammar *grammar, const Json *schema, const Pairs *pairs) {
    const char *text = json_written(schema);
    work_check();
    for (int at = 0; at < grammar->made_count; at++)
        if (grammar->made[at].pairs == pairs && strcmp(grammar->made[at].schema, text) == 0)
            return grammar->made[at].rule;
    int line = grammar->lines.count, place = grammar->made_count;
    const char *name = define(grammar, "rule", "/x/");
    *APPEND(grammar->made, grammar->made_count) = (struct Made){pairs, text, name};
    work_enter(6);
    const char *body =
        pairs == &AS_JSON ? in_json(grammar, schema) : in_pairs(grammar, schema, pairs);
    work_leave(6);
    if (body) grammar->lines.items[line] = formatted("%s: %s", name, body);
    return grammar->made[place].rule = body ? name : NULL;
}

/* JSON, or a call's arguments written as `pairs`. */
static const char *document(Grammar *grammar, const Linked *linked, const Pairs *pairs) {
    if (linked->broken) unenforceable("the $ref '%s' leads to nothing within it", linked->broken);
    grammar->checker.linked = linked, grammar->made_count = 0;
    Texts each = {0};
    Cases cases = pairs ? cases_of(grammar, &linked->root) : (Cases){0};
    for EACH_CASE(self, cases) add_new(&each, holder_of(grammar, self, OBJECTS, pairs));
    if (!pairs) add_new(&each, value(grammar, &linked->root, &AS_JSON));
    if (!each.count) unenforceable("no value is sure to fit it");
    return define(grammar, "rule", joined(each, " | "));
}

static const char *calls(Grammar *grammar, const Brief *brief) {
    const Format *format = &brief->format;
    Texts each = {0};
    for (const Tool *tool = brief->tools; tool < brief->tools + brief->tool_count; tool++)
        if (tool->is_allowed)
            add_new(&each, then(literal(grammar, formatted("%s%s", tool->name, format->middle)),
                                document(grammar, &tool->schema, format->pairs)));
    const char *call = define(grammar, "rule", joined(each, " | ")), *more = "";
    if (format->between && *format->between && brief->in_parallel)
        more = formatted("(%s %s)*", literal(grammar, format->between), call);
    return formatted("%s %s %s %s", literal(grammar, format->opening), call, more,
                     literal(grammar, format->closing));
}

const char *grammar_of(const Brief *brief) {
    Grammar grammar = {&brief->format, .checker.library = brief->library};
    Texts each = {0};
    if (brief->offers_tools) add_new(&each, calls(&grammar, brief));
    if (brief->schema && !brief->needs_call)
        add_new(&each, document(&grammar, brief->schema, NULL));
    return formatted("start: %s\n%s", joined(each, " | "), joined(grammar.lines, "\n"));
}
