#include "text/vocabulary.h"

#include <string.h>

#include "system/report.h"
#include "text/pieces.h"

enum { NONE = -1 };

/* A token in a word, which is a list while its neighbours merge. */
typedef struct {
    int token, before, after;
} Symbol;

typedef struct {
    const Vocabulary *vocabulary;
    Symbol *symbols;
    int count;
    uint64_t *waiting; /* a min-heap of merges: the rank, and then the left symbol's place */
    int waiting_count;
} Word;

static const char *const METHODS[] = {"BPE", "WordPiece", "Unigram", NULL};

static Strings strings_at(const Tables *tables, const Json *model, const char *ends,
                          const char *bytes) {
    Strings strings = {table_at(tables, model, ends), table_at(tables, model, bytes)};
    for (int at = 0; at < strings.ends.count; at++)
        require_sound(strings.ends.words[at] >= (at ? strings.ends.words[at - 1] : 0) &&
                          strings.ends.words[at] <= 4 * (uint32_t)strings.bytes.count,
                      "%s has damaged %s", TEXT_TABLES, bytes);
    return strings;
}

Bytes string_at(Strings strings, int number) {
    if (number < 0 || number >= strings.ends.count) return (Bytes){"", 0};
    uint32_t start = number ? strings.ends.words[number - 1] : 0;
    return (Bytes){(char *)strings.bytes.words + start, strings.ends.words[number] - start};
}

Vocabulary vocabulary_open(const Tables *tables, const Json *model) {
    const Json *method = json_find(model, "method");
    Vocabulary vocabulary = {
        .method = method ? json_choice(method, METHODS) : BPE,
        .spellings = strings_at(tables, model, "ends", "spellings"),
        .bytes = table_at(tables, model, "bytes"),
        .unknown = json_integer(json_member(model, "unknown"), NONE, INT32_MAX),
    };
    require_sound(vocabulary.bytes.count == 256, "%s lacks the bytes' tokens", TEXT_TABLES);
    if (vocabulary.method == BPE) {
        vocabulary.characters = table_at(tables, model, "characters");
        vocabulary.merges = table_at(tables, model, "merges");
        vocabulary.whole_words = table_at(tables, model, "whole_words");
        vocabulary.of_bytes = json_member(model, "of_bytes")->number;
        vocabulary.fuses_unknown = json_member(model, "fuses_unknown")->number;
        return vocabulary;
    }
    vocabulary.pieces = strings_at(tables, model, "piece_ends", "pieces");
    vocabulary.ids = table_at(tables, model, "ids");
    if (vocabulary.method == WORDPIECE) {
        vocabulary.continuation = json_string(json_member(model, "continuation"));
        vocabulary.longest_word = json_integer(json_member(model, "longest_word"), 0, INT32_MAX);
    } else {
        vocabulary.scores = table_at(tables, model, "scores");
        vocabulary.unknown_score = json_number(json_member(model, "unknown_score"));
    }
    int count = vocabulary.pieces.ends.count;
    require_sound(vocabulary.ids.count == count &&
                      (vocabulary.method == WORDPIECE || vocabulary.scores.count == 2 * count),
                  "%s has damaged pieces", TEXT_TABLES);
    return vocabulary;
}

Bytes vocabulary_spelling(const Vocabulary *vocabulary, int token) {
    return string_at(vocabulary->spellings, token);
}

static int whole_word(const Vocabulary *vocabulary, Bytes word) {
    for (int low = 0, high = vocabulary->whole_words.count; low < high;) {
        int middle = (low + high) / 2, token = vocabulary->whole_words.words[middle];
        Bytes known = vocabulary_spelling(vocabulary, token);
        int order = memcmp(known.items, word.items, MIN(known.count, word.count));
        if (!order) order = known.count - word.count;
        if (!order) return token;
        if (order < 0) low = middle + 1;
        else high = middle;
    }
    return NONE;
}

static void add_symbol(Word *word, int token) {
    const Vocabulary *vocabulary = word->vocabulary;
    if (token == NONE) {
        token = vocabulary->unknown;
        bool repeats = word->count && word->symbols[word->count - 1].token == token;
        if (token == NONE || (repeats && vocabulary->fuses_unknown)) return;
    }
    word->symbols[word->count] = (Symbol){token, word->count - 1, word->count + 1};
    word->count++;
}

static void add_character(Word *word, uint32_t character) {
    const Vocabulary *vocabulary = word->vocabulary;
    const uint32_t *known = table_find(vocabulary->characters, 2, &character, 1);
    char bytes[4];
    int tokens[4], length = utf8_write(character, bytes);
    bool is_spelt = true;
    for (int at = 0; at < length; at++)
        is_spelt &= (tokens[at] = vocabulary->bytes.words[(uint8_t)bytes[at]]) != NONE;
    if (known || !(is_spelt || vocabulary->of_bytes))
        add_symbol(word, known ? (int)known[1] : NONE);
    else
        for (int at = 0; at < length; at++) add_symbol(word, tokens[at]);
}

static const uint32_t *merge_at(const Word *word, int left) {
    if (left < 0 || word->symbols[left].after == word->count) return NULL;
    const Symbol *symbol = &word->symbols[left];
    uint32_t pair[] = {symbol->token, word->symbols[symbol->after].token};
    return table_find(word->vocabulary->merges, 4, pair, 2);
}

static void offer(Word *word, int left) {
    const uint32_t *merge = merge_at(word, left);
    if (!merge) return;
    uint64_t entry = (uint64_t)merge[2] << 32 | left;
    int at = word->waiting_count++;
    for (; at > 0 && word->waiting[(at - 1) / 2] > entry; at = (at - 1) / 2)
        word->waiting[at] = word->waiting[(at - 1) / 2];
    word->waiting[at] = entry;
}

static uint64_t take_first(Word *word) {
    uint64_t *heap = word->waiting, first = heap[0], last = heap[--word->waiting_count];
    int at = 0;
    for (int child; (child = 2 * at + 1) < word->waiting_count; at = child) {
        child += child + 1 < word->waiting_count && heap[child + 1] < heap[child];
        if (heap[child] >= last) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

static void merge_all(Word *word) {
    for (int left = 0; left < word->count; left++) offer(word, left);
    while (word->waiting_count) {
        uint64_t entry = take_first(word);
        int left = (uint32_t)entry;
        const uint32_t *merge = merge_at(word, left);
        if (!merge || merge[2] != entry >> 32) continue; /* one of the two has merged since */
        Symbol *symbol = &word->symbols[left], *absorbed = &word->symbols[symbol->after];
        symbol->token = merge[3];
        absorbed->token = NONE;
        symbol->after = absorbed->after;
        if (symbol->after < word->count) word->symbols[symbol->after].before = left;
        offer(word, symbol->before);
        offer(word, left);
    }
}

static void bpe_encode(const Vocabulary *vocabulary, Chars text, Tokens *tokens) {
    Bytes bytes = chars_to_bytes(text);
    int whole = whole_word(vocabulary, bytes);
    /* Each merge takes one entry off the heap and offers at most two. */
    Word word = {vocabulary, NEW(Symbol, bytes.count), 0, NEW(uint64_t, 2 * bytes.count), 0};
    if (whole != NONE) add_symbol(&word, whole);
    else
        for (int at = 0; at < text.count; at++) add_character(&word, char_at(text, at));
    merge_all(&word);
    for (int at = 0; at < word.count; at = word.symbols[at].after)
        *APPEND(tokens->items, tokens->count) = word.symbols[at].token;
    release(word.symbols);
    release(word.waiting);
    release(bytes.items);
}

void vocabulary_encode(const Vocabulary *vocabulary, Chars word, Tokens *tokens) {
    if (vocabulary->method == BPE) bpe_encode(vocabulary, word, tokens);
    else if (vocabulary->method == WORDPIECE) wordpiece_encode(vocabulary, word, tokens);
    else unigram_encode(vocabulary, word, tokens);
}
