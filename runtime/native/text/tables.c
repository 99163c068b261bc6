#include "text/tables.h"

#include "system/report.h"

enum { TABLES_VERSION = 1 };

static const JsonSource SOURCE = {"damaged", TEXT_TABLES};

Tables tables_open(const uint8_t *data, size_t size) {
    const uint32_t *words = (const uint32_t *)data;
    require_sound(size >= 4 && size <= INT32_MAX && words[0] % 4 == 0 && words[0] <= size - 4,
                  "%s is cut short", TEXT_TABLES);
    Tables tables = {
        json_parse((const char *)data + 4, words[0], &SOURCE),
        {words + 1 + words[0] / 4, (size - 4 - words[0]) / 4},
    };
    double version = json_number(json_member(&tables.header, "version"));
    require(version == TABLES_VERSION, "version", "%s has version %g, and this library reads %d",
            TEXT_TABLES, version, TABLES_VERSION);
    return tables;
}

Table table_at(const Tables *tables, const Json *object, const char *key) {
    const Json *place = json_list(object, key);
    require_sound(place->count == 2, "%s does not say where '%s' is", TEXT_TABLES, key);
    int first = json_integer(&place->items[0], 0, tables->all.count);
    int count = json_integer(&place->items[1], 0, tables->all.count - first);
    return (Table){tables->all.words + first, count};
}

bool set_has(Table set, uint32_t character) {
    int low = 0;
    for (int high = set.count; low < high;) {
        int middle = low + (high - low) / 2;
        if (set.words[middle] <= character) low = middle + 1;
        else high = middle;
    }
    return low & 1;
}

const uint32_t *table_find(Table table, int width, const uint32_t *key, int key_width) {
    for (int low = 0, high = table.count / width; low < high;) {
        int middle = low + (high - low) / 2, same = 0;
        const uint32_t *row = table.words + middle * width;
        while (same < key_width && row[same] == key[same]) same++;
        if (same == key_width) return row;
        if (row[same] < key[same]) low = middle + 1;
        else high = middle;
    }
    return NULL;
}
