/* The file that targets/text/ writes: a JSON header's length, the header, and arrays of 32-bit
 * words, which the header gives as [first word, number of words]. A checksum follows. */
#ifndef NPUC_TEXT_TABLES_H
#define NPUC_TEXT_TABLES_H

#include "system/json.h"

#define TEXT_TABLES "text.tables"

typedef struct {
    const uint32_t *words;
    int count;
} Table;

typedef struct {
    Json header;
    Table all;
} Tables;

/* It points into `data`, which must outlive it. */
Tables tables_open(const uint8_t *data, size_t size);
Table table_at(const Tables *tables, const Json *object, const char *key);

static inline bool table_holds(Table table, uint32_t first, uint32_t count) {
    return (uint64_t)first + count <= (uint64_t)table.count;
}

/* A set is the characters at which it alternately begins and ends. */
bool set_has(Table set, uint32_t character);

/* In a table of sorted rows of `width` words, the row that begins with the key's words, or NULL. */
const uint32_t *table_find(Table table, int width, const uint32_t *key, int key_width);

#endif
