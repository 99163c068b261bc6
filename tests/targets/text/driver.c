/* Lets a test call the library's text code with no model. Each call returns its error, or NULL. */
#include <string.h>

#include "text/stream.h"
#include "text/template.h"

static Heap heap = {.limit = 256 << 20};
static Tables tables;

#define ATTEMPT(...)                                             \
    Attempt attempt;                                             \
    heap_clear(&heap);                                           \
    attempt_begin(&attempt, &heap, NULL);                        \
    if (!setjmp(attempt.escape)) {                               \
        tables = tables_open(data, size - sizeof(uint32_t));     \
        Tokenizer tokenizer = tokenizer_open(&tables);           \
        __VA_ARGS__;                                             \
    }                                                            \
    return attempt_end(&attempt) ? failure_message() : NULL

const char *encode(const uint8_t *data, int size, const char *text, int length, Tokens *tokens) {
    ATTEMPT(*tokens = tokenizer_encode(&tokenizer, chars_from(text, length, 0, "it"), true));
}

const char *decode(const uint8_t *data, int size, const int *tokens, int count, Bytes *text) {
    ATTEMPT(TextStream stream = stream_open(&tokenizer, NULL, 0);
            for (int at = 0; at <= count; at++) {
                Bytes piece = stream_push(&stream, at < count ? tokens[at] : -1, at == count);
                chars_from(piece.items, piece.count, 0, "a piece");
            }
            *text = stream.text);
}

/* `given` is a JSON object of the template's variables, its messages among them. */
static Chars rendered(const char *given) {
    static const JsonSource SOURCE = {"request", "the variables"};
    Json document = json_parse_exactly(given, strlen(given), &SOURCE);
    Value variables = value_from_json(json_object(&tables.header, "variables"), 0);
    for (const Json *item = document.items; item < document.items + document.count; item++)
        map_name(variables, item->key, value_from_json(item, QUOTED));
    return template_render(json_member(&tables.header, "template"), variables);
}

const char *render(const uint8_t *data, int size, const char *given, Bytes *text, Tokens *tokens) {
    ATTEMPT(Chars chars = rendered(given); *text = chars_to_bytes(chars);
            *tokens = tokenizer_encode(&tokenizer, chars, false));
}

const char *frame(const uint8_t *data, int size, const Tokens *texts, int count, int longest,
                  Tokens *tokens, Tokens *types) {
    ATTEMPT(Framed framed = tokenizer_frame(&tokenizer, texts, count, longest);
            *tokens = framed.tokens; *types = framed.types);
}
