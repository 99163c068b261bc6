#include "assistant/format.h"

#include "system/report.h"

static const char *text_at(const Json *object, const char *key) {
    return json_string(json_member(object, key));
}

static const char *text_if_any(const Json *object, const char *key) {
    return json_find(object, key) ? text_at(object, key) : NULL;
}

static Brackets brackets_at(const Json *object, const char *key) {
    if (!json_find(object, key)) return (Brackets){0};
    const Json *two = json_list(object, key);
    require_sound(two->count == 2, "%s has damaged '%s'", TEXT_TABLES, key);
    return (Brackets){json_string(&two->items[0]), json_string(&two->items[1])};
}

static const Pairs *pairs_at(const Json *object, const char *key) {
    const Json *entry = json_find(object, key);
    if (!entry) return NULL;
    json_member(entry, "quotes");
    Pairs pairs = {
        text_at(entry, "before"),    text_at(entry, "after_key"), text_at(entry, "after_value"),
        text_at(entry, "separator"), text_at(entry, "after"),     brackets_at(entry, "quotes"),
        text_at(entry, "none"),      text_at(entry, "null"),      text_at(entry, "comma")};
    return copy_of(&pairs, 1, sizeof pairs);
}

static Tags tags_in(const Json *object) {
    Tags tags = {0};
    const Json *listed = json_object(object, "tags");
    for EACH_ITEM(tag, listed) {
        require_sound(*tag->key, "%s has an empty tag", TEXT_TABLES);
        *APPEND(tags.items, tags.count) = (struct Tag){json_integer(tag, 0, INT32_MAX), tag->key};
    }
    return tags;
}

Format format_read(const Json *entry) {
    const Json *calls = entry ? json_find(entry, "calls") : NULL;
    const Json *reasoning = entry ? json_find(entry, "reasoning") : NULL;
    Format format = {0};
    if (calls)
        format = (Format){
            text_at(calls, "opening"),
            text_at(calls, "middle"),
            text_at(calls, "closing"),
            text_if_any(calls, "between"),
            text_if_any(calls, "marker"),
            pairs_at(calls, "pairs"),
            pairs_at(calls, "nested"),
            brackets_at(calls, "wrapper"),
            json_member(calls, "is_in_template")->number,
            json_member(calls, "needs_explaining")->number,
            .call_tags = tags_in(calls),
        };
    if (reasoning)
        format.reasoning = brackets_at(reasoning, "marks"),
        format.reasoning_tags = tags_in(reasoning);
    return format;
}
