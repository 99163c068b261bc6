#include "system/receipts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system/checksum.h"
#include "system/report.h"

/* Timestamps can be this coarse, so a younger file could change again and keep its own. */
static const double SETTLED_SECONDS = 2;

enum { SLICE = 16 << 20 };

typedef struct {
    FileStamp stamp;
    uint64_t size, checksum;
} Receipt;

static bool is_on_record(const char *path, const Receipt *receipt) {
    Mapping held;
    if (!map_file(path, &held)) return false;
    bool is_same = held.size == sizeof *receipt && memcmp(held.data, receipt, held.size) == 0;
    unmap_file(held);
    return is_same;
}

/* A receipt that is missing or cut short only means that the file is read again. */
static void record(const char *path, const Receipt *receipt) {
    FILE *file = fopen(path, "wb");
    if (!file) return;
    fwrite(receipt, sizeof *receipt, 1, file);
    fclose(file);
}

static uint32_t checksum_of(Mapping file) {
    uint32_t sum = 0;
    for (size_t at = 0, size; at < file.size; at += size) {
        size = MIN(file.size - at, SLICE);
        sum = checksum(sum, file.data + at, size);
        progress_add(size);
    }
    return sum;
}

bool has_checksum(Mapping file, uint32_t expected, const char *folder) {
    if (!folder) return checksum_of(file) == expected;
    Receipt receipt = {file.stamp, file.size, expected};
    char *path = formatted("%s/%08x.receipt", folder, (unsigned)expected);
    bool matches = is_on_record(path, &receipt);
    if (matches) {
        progress_add(file.size);
    } else {
        matches = checksum_of(file) == expected;
        if (matches && file.age_seconds > SETTLED_SECONDS) record(path, &receipt);
    }
    release(path);
    return matches;
}
