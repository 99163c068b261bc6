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
    char *string;
    struct Json *items;
    int count;
} Json;

Json json_parse(const char *text, size_t size, const JsonSource *source);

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
