#include <string.h>

#include "assistant/calls.h"
#include "assistant/validation.h"

enum { MOST_READINGS = 64, MOST_FLOAT_DIGITS = 17 };

typedef struct {
    Checker checker;
    Json *arguments;
    Json *others; /* each argument's less likely reading */
    int *doubtful, doubtful_count;
    const char *name;
    int order[TYPE_COUNT + 1];
} Reading;

static void note_type(Reading *reading, int type) {
    int at = 0;
    while (reading->order[at] && reading->order[at] != type) at++;
    reading->order[at] = type;
}

static bool declares(const Case *self, const char *name) {
    for (int at = 0; at < self->part_count; at++)
        if (json_get(json_get(self->parts[at], "properties"), name)) return true;
    return false;
}

static void find_types(void *given) {
    Reading *reading = given;
    const Linked *linked = reading->checker.linked;
    Cases cases = schema_cases(linked, &linked->root);
    bool is_declared = false;
    for EACH_CASE(whole, cases) is_declared |= declares(whole, reading->name);
    for EACH_CASE(whole, cases) {
        if (is_declared && !declares(whole, reading->name)) continue;
        Cases inner = schema_cases(linked, case_member(whole, reading->name));
        for EACH_CASE(own, inner) {
            int order[TYPE_COUNT + 1];
            case_types(own, order);
            for (int at = 0; order[at]; at++) note_type(reading, order[at]);
        }
    }
}

/* Where the schema lists the type, or -1. One that lists none allows all. */
static int rank_of(const Reading *reading, int type) {
    if (!*reading->order) return __builtin_ctz(type);
    for (int at = 0; reading->order[at]; at++)
        if (reading->order[at] == type) return at;
    return -1;
}

/* Whether a program would write the value so. As a number, 3.10 would lose its 0. */
static bool is_usual_spelling(const char *text, const Json *value) {
    size_t length = strlen(text);
    if (is_space(*text) || is_space(text[length - 1])) return false;
    if (value->type != JSON_NUMBER) return true;
    if (strpbrk(text, "eE") || strcmp(text, "-0") == 0) return false;
    bool is_padded = text[length - 1] == '0' && length > 1 && text[length - 2] != '.';
    return !strchr(text, '.') ||
           (!is_padded && strlen(text + strspn(text, "-0.")) <= MOST_FLOAT_DIGITS + 1);
}

/* Puts the likelier reading in the text's place. */
static void read_argument(Reading *reading, int place, const char *null) {
    Json *argument = &reading->arguments->items[place], value;
    const char *text = argument->string;
    const char *end = json_read(text, text + strlen(text), (JsonDialect){.is_loose = true}, &value);
    if (!end || end[strspn(end, " \t\r\n")]) return;
    value.key = argument->key;
    reading->name = argument->key, memset(reading->order, 0, sizeof reading->order);
    if (!succeeds(find_types, reading, "request")) *reading->order = 0, work_unwind();
    int type = value.type == JSON_NUMBER && is_integral(&value) ? INTEGERS : type_of(&value);
    int rank = rank_of(reading, type), of_strings = rank_of(reading, STRINGS);
    if (of_strings < 0) *argument = value;
    if (of_strings < 0 || type == STRINGS || rank < 0) return;
    bool is_likelier = type == NULLS ? !strcmp(text, null) || !strcmp(text, "null")
                                     : type & (ARRAYS | OBJECTS) ||
                                           (is_usual_spelling(text, &value) && rank < of_strings);
    reading->others[place] = is_likelier ? *argument : value;
    if (is_likelier) *argument = value;
    reading->doubtful[reading->doubtful_count++] = place;
}

/* Takes the first combination of readings that fits, if any does. */
static void settle(void *given) {
    Reading *reading = given;
    Json *likeliest = reading->arguments, tried = *likeliest;
    for (int choice = 0; choice < MOST_READINGS && !(choice >> MIN(reading->doubtful_count, 30));
         choice++) {
        tried.items = copy_of(likeliest->items, likeliest->count, sizeof *tried.items);
        for (int bit = 0; choice >> bit; bit++) {
            int place = reading->doubtful[reading->doubtful_count - 1 - bit];
            if (choice >> bit & 1) tried.items[place] = reading->others[place];
        }
        if (checker_fault(&reading->checker, &tried)) continue;
        *likeliest = tried;
        return;
    }
}

/* An app may lack llguidance, which matches patterns. */
static void try_settling(void *reading) { succeeds(settle, reading, "library"); }

/* Only a strict tool's schema must be well formed, so a failure here leaves the likeliest. */
void read_bare_arguments(const Brief *brief, struct Call *call) {
    int count = call->arguments.count;
    Reading reading = {{&call->tool->schema, brief->library, .is_lenient = true},
                       &call->arguments,
                       NEW(Json, count),
                       .doubtful = NEW(int, count)};
    for (int at = 0; at < count; at++) read_argument(&reading, at, brief->format.pairs->null);
    if (reading.doubtful_count) succeeds(try_settling, &reading, "request"), work_unwind();
}
