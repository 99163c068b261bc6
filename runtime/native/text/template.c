/* A node is a list: its kind, and then the parts that the kind's comment names. */
#include "text/template.h"

#include <string.h>

#include "text/filters.h"

enum { MOST_STEPS = 20 << 20, DEEPEST = 200 };

typedef enum {
    CONSTANT,  /* value */
    NAME,      /* name */
    APPLY,     /* function's name, arguments... */
    MAKE_LIST, /* items... */
    MAKE_MAP,  /* key, value, key, value... */
    MAKE_NAMESPACE, /* map */
    AND,       /* left, right */
    OR,        /* left, right */
    CALL,      /* macro, list of arguments, map of named ones */
    CAPTURE,   /* statement */
    IF,        /* test, then, otherwise: both an expression and a statement */
    NO_VALUE,
    BLOCK,     /* statements... */
    WRITE,     /* expression */
    SET,       /* target, expression */
    FOR,       /* target, list, test, body, otherwise */
    MACRO,     /* name, list of parameters' names, list of their defaults, body */
    BREAK,
    CONTINUE,
} Kind;

static const char *const KINDS[] = {
    "const", "name", "apply",   "list",  "map",       "namespace", "and",
    "or",    "call", "capture", "if",    "undefined", "block",     "write",
    "set",   "for",  "macro",   "break", "continue",  NULL,
};

typedef struct Scope {
    Value names;
    struct Scope *outer;
} Scope;

typedef struct {
    Chars text;
    int steps, depth;
} Run;

static Value evaluate(Run *run, const Json *node, Scope *scope);
static Kind execute(Run *run, const Json *node, Scope *scope);

static Kind kind_of(const Json *node) { return json_choice(&node->items[0], KINDS); }

static Scope *scope_within(Scope *outer) {
    Scope *scope = NEW(Scope, 1);
    *scope = (Scope){empty(MAP), outer};
    return scope;
}

static Value look_up(const Scope *scope, const char *name) {
    for (; scope; scope = scope->outer)
        for (int at = 0; at < scope->names.items->count; at += 2)
            if (chars_spell(scope->names.items->items[at].text, name))
                return scope->names.items->items[at + 1];
    bool is_built_in = !strcmp(name, "strftime_now") || !strcmp(name, "raise_exception");
    return (Value){.type = is_built_in ? FUNCTION : UNDEFINED};
}

static Value captured(Run *run, const Json *body, Scope *scope) {
    Chars outer = run->text;
    run->text = (Chars){0};
    execute(run, body, scope);
    Value inner = string(run->text);
    run->text = outer;
    return inner;
}

static Value call(Run *run, Value function, Items given, Value named) {
    template_require(typed(function, FUNCTION).macro, "it calls a function by another name");
    const Json *names = &function.macro->items[2], *defaults = &function.macro->items[3];
    Scope *scope = scope_within(function.scope);
    int used = MIN(given.count, names->count);
    for (int at = 0; at < names->count; at++) {
        Value name = value_from_json(&names->items[at], 0);
        const Value *value = at < given.count ? &given.items[at] : map_find(named, name);
        used += at >= given.count && value;
        map_set(scope->names, name, value ? *value : evaluate(run, &defaults->items[at], scope));
    }
    template_require(used == given.count + named.items->count / 2,
                     "the macro %s is given an argument that it does not take",
                     function.macro->items[1].string);
    return captured(run, &function.macro->items[4], scope);
}

static Value evaluate_all(Run *run, const Json *node, int first, Scope *scope) {
    Value values = empty(LIST);
    for (int at = first; at < node->count; at++)
        list_add(values, evaluate(run, &node->items[at], scope));
    return values;
}

static Value compute(Run *run, const Json *node, Scope *scope) {
    const Json *part = node->items + 1;
    Kind kind = kind_of(node);
    switch (kind) {
    case CONSTANT: return value_from_json(part, 0);
    case NAME: return look_up(scope, json_string(part));
    case APPLY: return apply(json_string(part), *evaluate_all(run, node, 2, scope).items);
    case MAKE_LIST: return evaluate_all(run, node, 1, scope);
    case MAKE_MAP: {
        Value map = empty(MAP);
        Items parts = *evaluate_all(run, node, 1, scope).items;
        for (int at = 0; at < parts.count; at += 2)
            map_set(map, parts.items[at], parts.items[at + 1]);
        return map;
    }
    case MAKE_NAMESPACE: return (Value){NAMESPACE, .items = evaluate(run, part, scope).items};
    case AND:
    case OR: {
        Value left = evaluate(run, part, scope);
        return is_true(left) == (kind == OR) ? left : evaluate(run, part + 1, scope);
    }
    case CALL: {
        const Value *parts = evaluate_all(run, node, 1, scope).items->items;
        return call(run, parts[0], *parts[1].items, parts[2]);
    }
    case CAPTURE: return captured(run, part, scope_within(scope));
    case IF: return evaluate(run, part + (is_true(evaluate(run, part, scope)) ? 1 : 2), scope);
    default: return (Value){.type = UNDEFINED};
    }
}

static Value evaluate(Run *run, const Json *node, Scope *scope) {
    template_require(++run->steps < MOST_STEPS, "it takes too long");
    template_require(++run->depth < DEEPEST, "it is nested too deeply");
    Value value = compute(run, node, scope);
    run->depth--;
    return value;
}

/* A target is a name, a list of targets, or an item of a namespace. */
static void assign(Run *run, const Json *target, Value value, Scope *scope) {
    if (kind_of(target) == NAME) {
        map_name(scope->names, json_string(&target->items[1]), value);
    } else if (kind_of(target) == APPLY) {
        const Value *parts = evaluate_all(run, target, 2, scope).items->items;
        map_set(typed(parts[0], NAMESPACE), parts[1], value);
    } else {
        Items items = each_of(value);
        template_require(items.count == target->count - 1, "it unpacks %d values into %d names",
                         items.count, target->count - 1);
        for (int at = 0; at < items.count; at++)
            assign(run, &target->items[at + 1], items.items[at], scope);
    }
}

static Value loop_state(Items items, int at) {
    static const char *const COUNTS[] = {"index0", "index", "revindex0", "revindex", "length"};
    int counts[] = {at, at + 1, items.count - at - 1, items.count - at, items.count};
    Value loop = empty(NAMESPACE);
    for (int each = 0; each < 5; each++) map_name(loop, COUNTS[each], integer(counts[each]));
    map_name(loop, "first", boolean(at == 0));
    map_name(loop, "last", boolean(at == items.count - 1));
    if (at > 0) map_name(loop, "previtem", items.items[at - 1]);
    if (at + 1 < items.count) map_name(loop, "nextitem", items.items[at + 1]);
    return loop;
}

static Kind run_loop(Run *run, const Json *part, Scope *outer) {
    Items all = each_of(evaluate(run, part + 1, outer));
    Value kept = empty(LIST);
    Scope *testing = scope_within(outer);
    for (int at = 0; at < all.count; at++) {
        assign(run, part, all.items[at], testing);
        if (is_true(evaluate(run, part + 2, testing))) list_add(kept, all.items[at]);
    }
    bool has_finished_once = false; /* Jinja counts no round that ends in a break or a continue */
    for (int at = 0; at < kept.items->count; at++) {
        Scope *scope = scope_within(outer);
        assign(run, part, kept.items->items[at], scope);
        map_name(scope->names, "loop", loop_state(*kept.items, at));
        Kind ending = execute(run, part + 3, scope);
        if (ending == BREAK) break;
        has_finished_once |= ending == BLOCK;
    }
    return has_finished_once ? BLOCK : execute(run, part + 4, scope_within(outer));
}

/* Returns BREAK, CONTINUE, or BLOCK if it ran to its end. */
static Kind execute(Run *run, const Json *node, Scope *scope) {
    const Json *part = node->items + 1;
    Kind kind = kind_of(node), ending = BLOCK;
    switch (kind) {
    case BLOCK:
        for (int at = 1; at < node->count && ending == BLOCK; at++)
            ending = execute(run, &node->items[at], scope);
        return ending;
    case IF: return execute(run, part + (is_true(evaluate(run, part, scope)) ? 1 : 2), scope);
    case FOR: return run_loop(run, part, scope);
    case WRITE: {
        Chars text = text_of(evaluate(run, part, scope));
        chars_append(&run->text, text);
        return BLOCK;
    }
    case SET: assign(run, part, evaluate(run, part + 1, scope), scope); return BLOCK;
    case MACRO:
        map_name(scope->names, json_string(part), (Value){FUNCTION, .macro = node, .scope = scope});
        return BLOCK;
    default: return kind;
    }
}

Chars template_render(const Json *body, Value variables) {
    Run run = {0};
    execute(&run, body, &(Scope){variables, NULL});
    return run.text;
}
