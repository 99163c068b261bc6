#include "text/nfc.h"

#include <stdlib.h>

#include "system/report.h"

enum { MOST_PARTS = 4, FIRST_COMPOSED = 0xC0 };

/* `rank` orders the marks on a letter, and is 0 for a letter. */
typedef struct {
    uint32_t character, rank;
    int place;
} Part;

static int by_rank(const void *first, const void *second) {
    const Part *a = first, *b = second;
    return a->rank != b->rank ? (int)a->rank - (int)b->rank : a->place - b->place;
}

static Part *decompose(Table decompositions, Table ranks, Chars text, int *total) {
    Part *parts = NULL;
    int count = 0;
    for (int at = 0; at < text.count; at++) {
        uint32_t whole = char_at(text, at), mark = text.items[at] & QUOTED;
        const uint32_t *row =
            whole < FIRST_COMPOSED ? NULL : table_find(decompositions, 1 + MOST_PARTS, &whole, 1);
        for (int part = 0; row ? part < MOST_PARTS && row[1 + part] : part < 1; part++) {
            uint32_t character = row ? row[1 + part] : whole;
            const uint32_t *rank = table_find(ranks, 2, &character, 1);
            Part made = {character | mark, rank ? rank[1] : 0, count};
            *APPEND(parts, count) = made;
        }
    }
    for (int start = 0, end; start < count; start = end + 1) {
        for (end = start; end < count && parts[end].rank;) end++;
        if (end - start > 1) qsort(parts + start, end - start, sizeof *parts, by_rank);
    }
    *total = count;
    return parts;
}

Chars canonical(const Tables *tables, const Json *step, Chars text, bool composes) {
    int count, letter = -1;
    Part *parts = decompose(table_at(tables, step, "decompositions"),
                            table_at(tables, step, "ranks"), text, &count);
    Table pairs = table_at(tables, step, "pairs");
    Chars result = {NEW(uint32_t, count), 0};
    uint32_t last_rank = 0;
    for (int at = 0; at < count; at++) {
        Part part = parts[at];
        if (composes && letter >= 0 && (letter == result.count - 1 || last_rank < part.rank)) {
            uint32_t key[] = {char_at(result, letter), part.character & CODE_POINT};
            const uint32_t *pair = table_find(pairs, 3, key, 2);
            if (pair) {
                result.items[letter] = pair[2] | ((result.items[letter] | part.character) & QUOTED);
                continue;
            }
        }
        if (!(last_rank = part.rank)) letter = result.count;
        result.items[result.count++] = part.character;
    }
    return result;
}
