/* Text as an array of characters. The code in this folder frees nothing that it makes on the way:
 * its caller gives it a heap of its own, and clears that afterwards. */
#ifndef NPUC_TEXT_CHARS_H
#define NPUC_TEXT_CHARS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A character of a message carries this mark wherever the template copies it, and a marked
 * character is never part of a control token. */
enum { QUOTED = 1 << 24, CODE_POINT = QUOTED - 1, REPLACEMENT = 0xFFFD };

typedef struct {
    uint32_t *items;
    int count;
} Chars;

typedef struct {
    char *items;
    int count;
} Bytes;

static inline uint32_t char_at(Chars text, int at) { return text.items[at] & CODE_POINT; }
static inline Chars chars_slice(Chars text, int start, int end) {
    return (Chars){start < end ? text.items + start : NULL, start < end ? end - start : 0};
}

/* Reads a character, and returns its length. A negative result is the length of an invalid
 * sequence, and 0 says that the bytes end inside a character. */
int utf8_read(const char *bytes, size_t size, uint32_t *character);
int utf8_write(uint32_t character, char bytes[4]);

/* Fails unless the bytes are UTF-8. `what` names them in the error. */
Chars chars_from(const char *bytes, size_t size, uint32_t mark, const char *what);
Chars chars_of(const char *string);
/* With a NUL after the last. */
Bytes chars_to_bytes(Chars text);

/* These keep a NUL after the last. `bytes` must be all zeros, or have been made by them. */
Bytes bytes_of(const char *string);
void bytes_add(Bytes *bytes, const char *more, int count);

/* `text` must have been built by appending, from nothing. */
void chars_append(Chars *text, Chars more);
Chars chars_join(Chars first, Chars second);
Chars chars_replace(Chars text, Chars old, Chars new, int most);

bool chars_has_at(Chars text, int at, Chars part);
/* -1 if it is not there. */
int chars_find(Chars text, Chars part, int from);
int chars_compare(Chars first, Chars second);
bool chars_spell(Chars text, const char *ascii);

/* Whether the byte may be part of the name of a tool or a parameter. */
bool is_in_word(uint8_t byte);

/* Unicode's White_Space. */
bool is_white_space(uint32_t character);

#endif
