/* JSON schemas as users give them: their limits, their references, and the cases they allow.
 * A tool's schema may be sloppy, so nothing here relies on its being well formed. */
#ifndef NPUC_ASSISTANT_SCHEMA_H
#define NPUC_ASSISTANT_SCHEMA_H

#include "assistant/work.h"
#include "system/json.h"

/* The types of values, each a bit. */
enum {
    NULLS = 1,
    BOOLEANS = 2,
    INTEGERS = 4,
    NUMBERS = 8,
    STRINGS = 16,
    ARRAYS = 32,
    OBJECTS = 64
};
enum { ANY_TYPE = 127, TYPE_COUNT = 7 };
const char *type_name(int type);
/* The bits that a name stands for: "number" takes in the integers. */
int types_named(const Json *name);
/* INTEGERS only for a number that is written as one. */
int type_of(const Json *value);

typedef enum { COMBINING, UNDERSTOOD, ONLY_BY_ENGINE, UNSUPPORTED } Support;
typedef enum {
    ANYTHING,
    SCHEMAS,
    NAMED_SCHEMAS,
    COUNT,
    TEXT,
    VALUES,
    NAMES,
    NAMED_NAMES,
    TYPES
} Form;

typedef struct {
    const char *name;
    int types; /* of the values that it constrains */
    Form form;
    Support support;
} Keyword;

/* NULL for one that constrains nothing. */
const Keyword *keyword_named(const char *name);

/* A schema with only the keywords that constrain, whose references lead to one table. */
typedef struct {
    Json root, definitions;
    const char *broken; /* a reference to anything outside it: nothing is ever fetched */
} Linked;

/* `parts` counts the subschemas of a whole request. */
Linked schema_link(const Json *schema, int *parts);
const Json *schema_referent(const Linked *linked, const Json *reference);
/* A part of it, with the definitions that the part leads to. */
Json schema_standalone(const Linked *linked, const Json *part);

/* A schema of one keyword. */
const Json *schema_of(const char *keyword, Json setting);
const Json *both_of(const Json *first, const Json *second);

/* The schemas that one part has for an array's item, or for a member that no pattern names. */
const Json *item_schema(const Json *part, int index);
const Json *member_schema(const Json *part, const char *name);
int prefix_count(const Json *part);

/* A value must fit all the parts, leaving aside how they combine others, and none of the rivals. */
typedef struct Case {
    const Json **parts;
    const struct Case **rivals;
    int part_count, rival_count;
} Case;

typedef struct {
    Case *items;
    int count;
} Cases;

#define EACH_CASE(each, cases) \
    (const Case *each = (cases).items; each && each < (cases).items + (cases).count; each++)

/* A value fits the schema only if it fits one of these. */
Cases schema_cases(const Linked *linked, const Json *schema);

/* The settings of a keyword in all the parts, as a list. */
Json case_each(const Case *self, const char *keyword);
/* The only values that can fit, or NULL if they are not listed. */
const Json *case_choices(const Case *self);
/* `order`, which may be NULL, gets the types as the schema lists them, and then a 0. */
int case_types(const Case *self, int order[TYPE_COUNT + 1]);
const Json *case_item(const Case *self, int index);
/* With NULL, of any member that is not declared. */
const Json *case_member(const Case *self, const char *name);

typedef struct {
    int least, most; /* -1 for no most */
} Bounds;

/* Of "Length", "Items" or "Properties". */
Bounds case_bounds(const Case *self, const char *counted);

#endif
