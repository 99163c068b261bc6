/* Reads JSON. Whatever is malformed, missing or of the wrong type is a failure. */
#ifndef RUNNER_JSON_H
#define RUNNER_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whose fault an error is: its kind, and the document's name. */
typedef struct {
    const char *error_kind, *name;
} JsonSource;

typedef enum { JSON_NULL, JSON_BOOLEAN, JSON_NUMBER, JSON_STRING, JSON_LIST, JSON_OBJECT } JsonType;

typedef struct Json {
    JsonType type;
    const JsonSource *source;
    char *key;         /* of an object's member */
    const char *label; /* the nearest key, for messages */
    double number;
    char *string; /* or a number's spelling, if it was read exactly */
    struct Json *items;
    int count;
} Json;

enum { DEEPEST_JSON = 320 };

Json json_parse(const char *text, size_t size, const JsonSource *source);

/* For what users and models write, of which nothing may be lost. The text must be UTF-8. A number
 * keeps its spelling, a NUL in a string becomes JSON_NUL, and of equal keys the last counts. */
Json json_parse_exactly(const char *text, size_t size, const JsonSource *source);
#define JSON_NUL "\xC0\x80"

typedef struct {
    bool is_loose;                 /* Python's literals will do, too */
    const char *opening, *closing; /* tags that may quote a string; keys then need no quotes */
} JsonDialect;

/* Reads exactly the value that the text begins with. Returns where it ends, or NULL. */
const char *json_read(const char *text, const char *end, JsonDialect dialect, Json *value);

Json json_of_bytes(const char *text, size_t size);
static inline Json json_of(const char *string) {
    return (Json){JSON_STRING, .label = "a string", .string = (char *)string};
}
/* Adds to a list or an object that began empty. */
void json_add(Json *holder, const char *key, Json item);

/* NULL if it is absent, or if `object` is none. This never fails. */
const Json *json_get(const Json *object, const char *key);
/* The same, and NULL also if it has another type. */
const Json *json_typed(const Json *object, const char *key, JsonType type);
#define EACH_ITEM(item, holder) \
    (const Json *item = (holder)->items; item && item < (holder)->items + (holder)->count; item++)

/* NULL if the member is absent or null. */
const Json *json_find(const Json *object, const char *key);
const Json *json_member(const Json *object, const char *key);
const Json *json_list(const Json *object, const char *key);
const Json *json_object(const Json *object, const char *key);

const char *json_string(const Json *value);
double json_number(const Json *value);
int64_t json_integer(const Json *value, int64_t least, int64_t most);

/* The place of a string among `names`, which end with NULL. */
int json_choice(const Json *value, const char *const *names);

/* Refuses an object that has a key outside `names`, which end with NULL. */
void json_check_keys(const Json *object, const char *const *names);

#endif
