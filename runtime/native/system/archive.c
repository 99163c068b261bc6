/* The places of a zip's fields are those of PKWARE's APPNOTE.TXT, section 4. */
#include "system/archive.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "system/report.h"

#define IN_OPEN_FILE(number) "descriptor %d at %" number "+%" number

enum { LOCAL = 0x04034b50, CENTRAL = 0x02014b50, END = 0x06054b50, LARGE_END_LOCATOR = 0x07064b50 };
enum { LOCAL_BYTES = 30, CENTRAL_BYTES = 46, END_BYTES = 22, LOCATOR_BYTES = 20 };
enum { LONGEST_COMMENT = 0xFFFF, LARGE_SIZES = 1, WORD = 4 };

typedef struct {
    const char *name;
    Mapping whole;
} Zip;

typedef struct {
    uint64_t size, packed_size, header;
    bool is_packed;
} Member;

static const uint8_t *bytes_at(const Zip *zip, uint64_t at, uint64_t count) {
    require_sound(at <= zip->whole.size && count <= zip->whole.size - at,
                  "the zip %s is cut short or damaged", zip->name);
    return zip->whole.data + at;
}

static uint64_t number_at(const Zip *zip, uint64_t at, int size) {
    uint64_t number = 0;
    memcpy(&number, bytes_at(zip, at, size), size);
    return number;
}

static uint64_t find_directory(const Zip *zip) {
    int64_t last = (int64_t)zip->whole.size - END_BYTES;
    for (int64_t end = last; end >= 0 && last - end <= LONGEST_COMMENT; end--) {
        if (number_at(zip, end, 4) != END || (int64_t)number_at(zip, end + 20, 2) > last - end)
            continue;
        if (end < LOCATOR_BYTES || number_at(zip, end - LOCATOR_BYTES, 4) != LARGE_END_LOCATOR)
            return number_at(zip, end + 16, 4);
        return number_at(zip, number_at(zip, end - LOCATOR_BYTES + 8, 8) + 48, 8);
    }
    fail("damaged", "%s is not a zip or an APK, or its end is missing", zip->name);
}

/* A number that does not fit its 32 bits is among the extras, in the order of `Member`. */
static Member read_member(const Zip *zip, uint64_t entry) {
    Member member = {number_at(zip, entry + 24, 4), number_at(zip, entry + 20, 4),
                     number_at(zip, entry + 42, 4),
                     number_at(zip, entry + 10, 2) || number_at(zip, entry + 8, 2) & 1};
    uint64_t extra = entry + CENTRAL_BYTES + number_at(zip, entry + 28, 2);
    uint64_t end = extra + number_at(zip, entry + 30, 2);
    while (extra + 4 <= end && number_at(zip, extra, 2) != LARGE_SIZES)
        extra += 4 + number_at(zip, extra + 2, 2);
    uint64_t *numbers[] = {&member.size, &member.packed_size, &member.header};
    for (int at = 0; at < 3 && extra + 4 <= end; at++)
        if (*numbers[at] == UINT32_MAX) *numbers[at] = number_at(zip, extra + 4, 8), extra += 8;
    return member;
}

static bool find_member(const Zip *zip, const char *name, Member *member) {
    for (uint64_t entry = find_directory(zip); number_at(zip, entry, 4) == CENTRAL;) {
        size_t length = number_at(zip, entry + 28, 2);
        if (length == strlen(name) &&
            memcmp(bytes_at(zip, entry + CENTRAL_BYTES, length), name, length) == 0)
            return *member = read_member(zip, entry), true;
        entry += CENTRAL_BYTES + length + number_at(zip, entry + 30, 2) +
                 number_at(zip, entry + 32, 2);
    }
    return false;
}

/* A zip's names have no empty or "." parts, which joining paths can leave. */
static char *plain_name(const char *path) {
    char *name = NEW(char, strlen(path) + 1), *end = name;
    for (size_t length; *path; path += length + (path[length] == '/')) {
        length = strcspn(path, "/");
        if (length > (*path == '.'))
            end += sprintf(end, "%s%.*s", end > name ? "/" : "", (int)length, path);
    }
    return name;
}

static bool map_member(const Zip *zip, int file, uint64_t offset, const char *name,
                       Mapping *mapping) {
    Member member;
    if (!find_member(zip, name, &member)) return false;
    require(!member.is_packed, "request",
            "%s is compressed or encrypted in %s, so it cannot be mapped: add \"%s\" and the endings "
            "of the bundle's other files to androidResources.noCompress, or store them with zip -0",
            name, zip->name, strrchr(name, '.') ? strrchr(name, '.') : name);
    require_sound(number_at(zip, member.header, 4) == LOCAL, "the zip %s is damaged", zip->name);
    uint64_t start = member.header + LOCAL_BYTES + number_at(zip, member.header + 26, 2) +
                     number_at(zip, member.header + 28, 2);
    bytes_at(zip, start, member.size);
    require((offset + start) % WORD == 0, "request",
            "%s is not aligned in %s, so it cannot be mapped: run `zipalign 4` on the zip, and on "
            "any APK that holds it", name, zip->name);
    return map_part(file, offset + start, member.size, mapping);
}

bool archive_map(const char *path, Mapping *mapping) {
    for (const char *mark = path; (mark = strstr(mark, "!/")); mark++) {
        Zip zip = {formatted("%.*s", (int)(mark - path), path), {0}};
        uint64_t offset = 0, length = UINT64_MAX;
        int file, *opened = NULL;
        if (sscanf(zip.name, IN_OPEN_FILE(SCNu64), &file, &offset, &length) != 3)
            file = *(opened = open_file(zip.name));
        bool is_file = map_part(file, offset, length, &zip.whole);
        bool is_there = is_file && map_member(&zip, file, offset, plain_name(mark + 2), mapping);
        unmap_file(zip.whole), release(opened);
        if (is_file) return is_there;
    }
    return false;
}

const char *archive_path(int file, int64_t offset, int64_t length, const char *name) {
    int own = *copy_descriptor(file);
    Mapping region;
    require(own >= 0 && offset >= 0 && map_part(own, offset, length, &region), "request",
            "%d is not the descriptor of a file that can be read, or the offset is outside it", file);
    require(length < 0 || region.size == (uint64_t)length, "request",
            "the file ends before the offset and the length do");
    unmap_file(region);
    return formatted(IN_OPEN_FILE(PRIu64) "!/%s", own, (uint64_t)offset, (uint64_t)region.size, name);
}
