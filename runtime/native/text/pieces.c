#include "text/pieces.h"

#include <string.h>

#include "system/report.h"

enum { NONE = -1 };

/* The pieces that begin with the `depth` bytes read so far, which stand together. */
typedef struct {
    int low, high, depth;
} Search;

static Search all_pieces(const Vocabulary *vocabulary) {
    return (Search){0, vocabulary->pieces.ends.count, 0};
}

/* Reads a byte, and returns the piece that it completes, if any. */
static int advance(const Vocabulary *vocabulary, Search *search, uint8_t byte) {
    for (int side = 0; side < 2; side++) {
        int first = search->low, last = search->high;
        while (first < last) {
            int middle = (first + last) / 2;
            Bytes piece = string_at(vocabulary->pieces, middle);
            if (piece.count <= search->depth || (uint8_t)piece.items[search->depth] < byte + side)
                first = middle + 1;
            else last = middle;
        }
        *(side ? &search->high : &search->low) = first;
    }
    search->depth++;
    bool is_whole = search->low < search->high &&
                    string_at(vocabulary->pieces, search->low).count == search->depth;
    return is_whole ? search->low : NONE;
}

static void add(Tokens *tokens, int token) { *APPEND(tokens->items, tokens->count) = token; }

void wordpiece_encode(const Vocabulary *vocabulary, Chars text, Tokens *tokens) {
    if (text.count > vocabulary->longest_word) {
        add(tokens, vocabulary->unknown);
        return;
    }
    Search continuations = all_pieces(vocabulary);
    for (const char *mark = vocabulary->continuation; *mark; mark++)
        advance(vocabulary, &continuations, *mark);
    Bytes word = chars_to_bytes(text);
    for (int start = 0, end = 0, before = tokens->count; start < word.count; start = end) {
        Search search = start ? continuations : all_pieces(vocabulary);
        int longest = NONE;
        for (int at = start; at < word.count && search.low < search.high; at++) {
            int piece = advance(vocabulary, &search, word.items[at]);
            if (piece != NONE) longest = piece, end = at + 1;
        }
        if (longest == NONE) tokens->count = before, end = word.count;
        add(tokens, longest == NONE ? vocabulary->unknown : (int)vocabulary->ids.words[longest]);
    }
    release(word.items);
}

/* The best way to reach a place in the word, by its last piece. */
typedef struct {
    double score;
    int token, length; /* a length of 0 is no way yet */
    int next;          /* where the following piece ends, once the best way through is known */
} Way;

static void offer(Way *ways, int start, int end, int token, double score) {
    score += ways[start].score;
    if (!ways[end].length || score > ways[end].score) ways[end] = (Way){score, token, end - start, 0};
}

static void add_unknown(const Vocabulary *vocabulary, const char *bytes, int count, Tokens *tokens) {
    bool is_spelt = true;
    for (int at = 0; at < count; at++)
        is_spelt &= (int)vocabulary->bytes.words[(uint8_t)bytes[at]] != NONE;
    if (!is_spelt) add(tokens, vocabulary->unknown);
    for (int at = 0; is_spelt && at < count; at++)
        add(tokens, vocabulary->bytes.words[(uint8_t)bytes[at]]);
}

void unigram_encode(const Vocabulary *vocabulary, Chars text, Tokens *tokens) {
    Bytes word = chars_to_bytes(text);
    Way *ways = NEW(Way, word.count + 1);
    for (int start = 0, next; start < word.count; start = next) {
        for (next = start + 1; next < word.count && (word.items[next] & 0xC0) == 0x80;) next++;
        bool is_known = false;
        Search search = all_pieces(vocabulary);
        for (int at = start; at < word.count && search.low < search.high; at++) {
            int piece = advance(vocabulary, &search, word.items[at]);
            if (piece == NONE) continue;
            double score;
            memcpy(&score, vocabulary->scores.words + 2 * piece, sizeof score);
            offer(ways, start, at + 1, vocabulary->ids.words[piece], score);
            is_known |= at + 1 == next;
        }
        if (!is_known) offer(ways, start, next, vocabulary->unknown, vocabulary->unknown_score);
    }
    for (int end = word.count; end > 0; end -= MAX(ways[end].length, 1))
        ways[end - ways[end].length].next = end;
    for (int start = 0, end; (end = ways[start].next) > start; start = end) {
        if (ways[end].token != vocabulary->unknown) {
            add(tokens, ways[end].token);
            continue;
        }
        while (ways[end].next > end && ways[ways[end].next].token == vocabulary->unknown)
            end = ways[end].next;
        add_unknown(vocabulary, word.items + start, end - start, tokens);
    }
    release(ways);
    release(word.items);
}
