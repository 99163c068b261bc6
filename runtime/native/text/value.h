/* What a chat template computes with: Python's values, as Jinja sees them. */
#ifndef NPUC_TEXT_VALUE_H
#define NPUC_TEXT_VALUE_H

#include "system/json.h"
#include "system/report.h"
#include "text/chars.h"

typedef enum {
    UNDEFINED, NOTHING, BOOLEAN, INTEGER, STRING, LIST, MAP, NAMESPACE, FUNCTION,
    DECIMAL, /* any other number, as its text: a template can only write it */
} Type;

typedef struct Value Value;

/* A list's items, or each of a map's keys followed by its value. */
typedef struct {
    Value *items;
    int count;
} Items;

struct Value {
    Type type;
    bool is_lazy; /* a list that is a generator in Jinja, and so is true even if empty */
    union {
        int64_t number;
        Chars text;
        Items *items;
        struct {
            const Json *macro; /* NULL for a built-in function */
            struct Scope *scope;
        };
    };
};

#define template_fail(...) fail("request", "the chat template failed: " __VA_ARGS__)
#define template_require(condition, ...) ((condition) ? (void)0 : template_fail(__VA_ARGS__))

static inline Value boolean(bool truth) { return (Value){BOOLEAN, .number = truth}; }
static inline Value integer(int64_t number) { return (Value){INTEGER, .number = number}; }
static inline Value string(Chars text) { return (Value){STRING, .text = text}; }
static inline Value empty(Type type) { return (Value){type, .items = NEW(Items, 1)}; }
static inline bool is_number(Value value) { return value.type == BOOLEAN || value.type == INTEGER; }

/* Its strings and keys get the `mark`. */
Value value_from_json(const Json *json, uint32_t mark);
void list_add(Value list, Value item);
/* NULL if it has no such key. */
Value *map_find(Value map, Value key);
void map_set(Value map, Value key, Value value);
void map_name(Value map, const char *name, Value value);

/* The value, which must be of this type. */
Value typed(Value value, Type type);
/* What a `for` goes through: a list's items, a map's keys or a string's characters. */
Items each_of(Value value);
/* `holder[key]`, which is undefined if there is none. */
Value item_of(Value holder, Value key);
Value slice_of(Value whole, Value start, Value stop, Value step);

bool is_true(Value value);
bool are_equal(Value first, Value second);
int order_of(Value first, Value second);
bool contains(Value holder, Value part);

/* What `{{ value }}` writes. */
Chars text_of(Value value);
/* As Python's `json.dumps`. */
Chars json_text(Value value, bool only_ascii, Value indent, Value separators, bool sorts_keys);
/* On one line. This leaves nothing else in the heap. */
char *value_written(Value value);
char *json_written(const Json *json);
/* Sorts a copy of `items` by the `keys` beside them. */
Value sorted_by(Items items, Items keys);

#endif
