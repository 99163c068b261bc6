/* Turns a reply's tokens into text, holding back a character until it is whole, and whatever may be
 * the start of a stop string. */
#ifndef NPUC_TEXT_STREAM_H
#define NPUC_TEXT_STREAM_H

#include "text/tokenizer.h"

/* Special tokens that are spelt out, although the others are not. */
typedef struct {
    struct Tag {
        int token;
        const char *text;
    } *items;
    int count;
} Tags;

Bytes tag_spelling(Tags tags, int token, Bytes otherwise);

typedef struct {
    const Tokenizer *tokenizer; /* NULL gives no text */
    Tags tags;
    Bytes *stops;
    int stop_count;
    Bytes spelt, text; /* the tokens' bytes, and those as far as they are whole characters */
    int decoded, shown;
    bool has_begun, has_stopped;
    char *piece;
} TextStream;

TextStream stream_open(const Tokenizer *tokenizer, const char *const *stops, int stop_count);

/* Notes a token of the text that the reply continues. */
void stream_skip(TextStream *stream, int token);

/* The text that this token releases, with a NUL after it. -1 is no token. */
Bytes stream_push(TextStream *stream, int token, bool is_last);

/* Where the first stop string is or, failing that, where one may be starting, or else the end. */
int before_stop(Bytes text, const Bytes *stops, int stop_count, bool *has_stopped);

#endif
