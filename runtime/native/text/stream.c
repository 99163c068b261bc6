#include "text/stream.h"

#include <string.h>

#include "system/report.h"

TextStream stream_open(const Tokenizer *tokenizer, const char *const *stops, int stop_count) {
    TextStream stream = {tokenizer, .stops = NEW(Bytes, stop_count), .stop_count = stop_count};
    for (int at = 0; at < stop_count; at++)
        stream.stops[at] =
            chars_to_bytes(chars_from(stops[at], strlen(stops[at]), 0, "a stop string"));
    return stream;
}

Bytes tag_spelling(Tags tags, int token, Bytes otherwise) {
    for (int at = 0; at < tags.count; at++)
        if (tags.items[at].token == token)
            return (Bytes){(char *)tags.items[at].text, strlen(tags.items[at].text)};
    return otherwise;
}

static Bytes spelling_of(TextStream *stream, int token) {
    if (!stream->tokenizer) return (Bytes){0};
    Bytes bytes = vocabulary_spelling(&stream->tokenizer->vocabulary, token);
    if (!bytes.count) return tag_spelling(stream->tags, token, bytes);
    if (stream->has_begun) return bytes;
    stream->has_begun = true;
    bool drops = stream->tokenizer->drops_first_space && bytes.items[0] == ' ';
    return (Bytes){bytes.items + drops, bytes.count - drops};
}

void stream_skip(TextStream *stream, int token) { spelling_of(stream, token); }

static void decode(TextStream *stream, bool is_last) {
    for (int left; (left = stream->spelt.count - stream->decoded) > 0;) {
        uint32_t character;
        int length = utf8_read(stream->spelt.items + stream->decoded, left, &character);
        if (length == 0 && !is_last) return;
        char bytes[4];
        bytes_add(&stream->text, bytes, utf8_write(length > 0 ? character : REPLACEMENT, bytes));
        stream->decoded += length ? MAX(length, -length) : left;
    }
}

int before_stop(Bytes text, const Bytes *stops, int stop_count, bool *has_stopped) {
    int end = text.count;
    for (int at = 0; at < text.count; at++) {
        for (const Bytes *stop = stops; stop < stops + stop_count; stop++) {
            int left = text.count - at;
            if (memcmp(text.items + at, stop->items, MIN(left, stop->count))) continue;
            if ((*has_stopped = left >= stop->count)) return at;
            end = MIN(end, at);
        }
    }
    return end;
}

Bytes stream_push(TextStream *stream, int token, bool is_last) {
    Bytes spelling = spelling_of(stream, token);
    bytes_add(&stream->spelt, spelling.items, spelling.count);
    decode(stream, is_last);
    Bytes held = {stream->text.items, stream->text.count - stream->shown};
    if (held.count) held.items += stream->shown;
    int count = before_stop(held, stream->stops, stream->stop_count, &stream->has_stopped);
    if (is_last && !stream->has_stopped) count = held.count;
    char *piece = NEW(char, count + 1);
    release(stream->piece);
    if (count) memcpy(piece, held.items, count);
    stream->shown += count;
    return (Bytes){stream->piece = piece, count};
}
