#include "text/normalizers.h"

#include <string.h>

#include "system/report.h"

enum { ITSELF = 0x110000, LONGEST_RULE = 5 };

CharacterMap map_open(const Tables *tables, const Json *step) {
    CharacterMap map = {table_at(tables, step, "ranges"), table_at(tables, step, "texts")};
    bool is_sound = map.ranges.count > 0 && map.ranges.count % 3 == 0;
    for (int at = 0; is_sound && at < map.ranges.count; at += 3)
        is_sound = table_holds(map.texts, map.ranges.words[at + 1], map.ranges.words[at + 2]);
    require_sound(is_sound, "%s has a damaged map of characters", TEXT_TABLES);
    return map;
}

Chars map_characters(CharacterMap map, Chars text) {
    Chars result = {0};
    for (int at = 0; at < text.count; at++) {
        int low = 0;
        for (int high = map.ranges.count / 3; high - low > 1;) {
            int middle = (low + high) / 2;
            *(map.ranges.words[3 * middle] <= char_at(text, at) ? &low : &high) = middle;
        }
        const uint32_t *row = map.ranges.words + 3 * low, *made = map.texts.words + row[1];
        for (uint32_t part = 0; part < row[2]; part++)
            *APPEND(result.items, result.count) =
                made[part] == ITSELF ? text.items[at] : made[part] | (text.items[at] & QUOTED);
    }
    return result;
}

Rules rules_open(const Tables *tables, const Json *step) {
    Rules rules = {table_at(tables, step, "trie"), table_at(tables, step, "texts"),
                   table_at(tables, step, "joiners"), table_at(tables, step, "loners"),
                   table_at(tables, step, "leaders")};
    require_sound(rules.texts.count && !rules.texts.words[rules.texts.count - 1],
                  "%s has damaged rules", TEXT_TABLES);
    return rules;
}

/* The trie is a double array. A node holds its byte, whether a rule ends at it, and a number which
 * leads to each of its children by an exclusive or. */
static uint32_t node_at(Table trie, uint32_t place) {
    return table_holds(trie, place, 1) ? trie.words[place] : 0;
}

static uint32_t children_of(uint32_t node) { return node >> 10 << (node & 1 << 9 ? 8 : 0); }

/* What the shortest rule that the characters begin with gives, or NULL. */
static const char *rule_for(const Rules *rules, Chars text) {
    uint32_t place = children_of(node_at(rules->trie, 0));
    for (int at = 0; at < text.count; at++) {
        char bytes[4];
        for (int part = 0, length = utf8_write(char_at(text, at), bytes); part < length; part++) {
            uint32_t byte = (uint8_t)bytes[part], node = node_at(rules->trie, place ^= byte);
            if (!byte || (node & 0x800000FF) != byte) return NULL;
            place ^= children_of(node);
            if (!(node & 1 << 8)) continue;
            uint32_t start = node_at(rules->trie, place) & INT32_MAX;
            return start / 4 < (uint32_t)rules->texts.count
                       ? (const char *)rules->texts.words + start
                       : NULL;
        }
    }
    return NULL;
}

static bool continues_grapheme(const Rules *rules, uint32_t last, uint32_t next) {
    if (last == '\r' && next == '\n') return true;
    if (set_has(rules->loners, last) || set_has(rules->loners, next)) return false;
    return set_has(rules->joiners, next) || set_has(rules->leaders, last);
}

static bool add_by_rule(const Rules *rules, Chars part, Chars *result) {
    const char *made = rule_for(rules, part);
    uint32_t mark = 0;
    for (int at = 0; at < part.count; at++) mark |= part.items[at] & QUOTED;
    if (made) chars_append(result, chars_from(made, strlen(made), mark, "a rule"));
    return made;
}

/* As `tokenizers` does it: a short grapheme is replaced whole, and any other by its characters. */
Chars apply_rules(const Rules *rules, Chars text) {
    Chars result = {0};
    for (int start = 0, end = 0; start < text.count; start = end) {
        int size = 0;
        char bytes[4];
        do size += utf8_write(char_at(text, end++), bytes);
        while (end < text.count &&
               continues_grapheme(rules, char_at(text, end - 1), char_at(text, end)));
        if (size <= LONGEST_RULE && add_by_rule(rules, chars_slice(text, start, end), &result))
            continue;
        for (int at = start; at < end; at++)
            if (!add_by_rule(rules, chars_slice(text, at, at + 1), &result))
                *APPEND(result.items, result.count) = text.items[at];
    }
    return result;
}

Chars replace_matches(const Pattern *pattern, Chars text, Chars replacement) {
    Chars result = {0};
    for (int at = 0, end; at < text.count; at = MAX(end, at + 1)) {
        end = pattern_match(pattern, text, at);
        chars_append(&result, end > at ? replacement : chars_slice(text, at, at + 1));
    }
    return result;
}

Chars trimmed(Chars text, bool at_start, bool at_end) {
    int start = 0, end = text.count;
    while (at_start && start < end && is_white_space(char_at(text, start))) start++;
    while (at_end && start < end && is_white_space(char_at(text, end - 1))) end--;
    return chars_slice(text, start, end);
}
