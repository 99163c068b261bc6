#include "text/chars.h"

#include <string.h>

#include "system/report.h"

enum { LONGEST_TEXT = 16 << 20 };

int utf8_read(const char *bytes, size_t size, uint32_t *character) {
    uint8_t lead = bytes[0];
    *character = lead;
    if (lead < 0x80) return 1;
    if (lead < 0xC2 || lead > 0xF4) return -1;
    int length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range rules out long forms, surrogates and what lies past U+10FFFF. */
    uint8_t least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    *character &= 0x7F >> length;
    for (int at = 1; at < length; at++, least = 0x80, most = 0xBF) {
        if ((size_t)at == size) return 0;
        uint8_t byte = bytes[at];
        if (byte < least || byte > most) return -at;
        *character = *character << 6 | (byte & 0x3F);
    }
    return length;
}

int utf8_write(uint32_t character, char bytes[4]) {
    int length = character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
    for (int at = length - 1; at > 0; at--, character >>= 6) bytes[at] = 0x80 | (character & 0x3F);
    bytes[0] = length == 1 ? character : 0xF00 >> length | character;
    return length;
}

static void check_length(size_t length) {
    require(length <= LONGEST_TEXT, "request", "a text is longer than the limit of 16 MB");
}

Chars chars_from(const char *bytes, size_t size, uint32_t mark, const char *what) {
    check_length(size);
    Chars text = {NEW(uint32_t, size), 0};
    for (size_t at = 0; at < size; text.items[text.count++] |= mark) {
        int length = utf8_read(bytes + at, size - at, &text.items[text.count]);
        require(length > 0, "request", "%s is not UTF-8, at byte %d", what, (int)at);
        at += length;
    }
    return text;
}

Chars chars_of(const char *string) { return chars_from(string, strlen(string), 0, "a string"); }

Bytes chars_to_bytes(Chars text) {
    Bytes bytes = {NEW(char, 4 * (size_t)text.count + 1), 0};
    for (int at = 0; at < text.count; at++)
        bytes.count += utf8_write(char_at(text, at), bytes.items + bytes.count);
    return bytes;
}

Bytes bytes_of(const char *string) {
    Bytes bytes = {0};
    bytes_add(&bytes, string, strlen(string));
    return bytes;
}

void bytes_add(Bytes *bytes, const char *more, int count) {
    if (!bytes->items) bytes->items = NEW(char, 1);
    for (int at = 0; at < count; at++) {
        bytes->items[bytes->count++] = more[at];
        bytes->items = grown(bytes->items, bytes->count, 1);
    }
    bytes->items[bytes->count] = '\0';
}

void chars_append(Chars *text, Chars more) {
    check_length((size_t)text->count + more.count);
    for (int at = 0; at < more.count; at++) *APPEND(text->items, text->count) = more.items[at];
}

Chars chars_join(Chars first, Chars second) {
    Chars joined = {0};
    chars_append(&joined, first);
    chars_append(&joined, second);
    return joined;
}

Chars chars_replace(Chars text, Chars old, Chars new, int most) {
    Chars result = {0};
    int done = 0;
    for (int at = 0; most != 0 && (at = chars_find(text, old, at)) >= 0; most--) {
        chars_append(&result, chars_slice(text, done, at));
        chars_append(&result, new);
        done = at + old.count;
        at += MAX(old.count, 1);
    }
    chars_append(&result, chars_slice(text, done, text.count));
    return result;
}

bool chars_has_at(Chars text, int at, Chars part) {
    if (at < 0 || part.count > text.count - at) return false;
    for (int place = 0; place < part.count; place++)
        if (char_at(text, at + place) != char_at(part, place)) return false;
    return true;
}

int chars_find(Chars text, Chars part, int from) {
    for (int at = from; at <= text.count - part.count; at++)
        if (chars_has_at(text, at, part)) return at;
    return -1;
}

int chars_compare(Chars first, Chars second) {
    for (int at = 0; at < MIN(first.count, second.count); at++)
        if (char_at(first, at) != char_at(second, at))
            return char_at(first, at) < char_at(second, at) ? -1 : 1;
    return first.count - second.count;
}

bool chars_spell(Chars text, const char *ascii) {
    for (int at = 0; at < text.count; at++)
        if (!ascii[at] || char_at(text, at) != (uint8_t)ascii[at]) return false;
    return !ascii[text.count];
}

bool is_in_word(uint8_t byte) {
    bool is_letter = (byte | ' ') >= 'a' && (byte | ' ') <= 'z';
    return is_letter || byte >= 0x80 || (byte && strchr("0123456789_.-", byte));
}

bool is_white_space(uint32_t c) {
    return (c >= 9 && c <= 13) || c == ' ' || c == 0x85 || c == 0xA0 || c == 0x1680 ||
           (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F ||
           c == 0x205F || c == 0x3000;
}
