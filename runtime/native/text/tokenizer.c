/* A tokenizer is a list of stages. Each changes a piece of text or cuts it up, and hands what
 * results to the next. What the last one hands on is a word for the vocabulary. */
#include "text/tokenizer.h"

#include "system/report.h"
#include "text/nfc.h"
#include "text/normalizers.h"

typedef enum { ADDED, NFC, NFD, MAP, RULES, TRIM, REPLACE, SUBSTITUTE, PREPEND, SPLIT } Kind;
static const char *const KINDS[] = {"added",   "nfc",        "nfd",     "map",   "rules", "trim",
                                    "replace", "substitute", "prepend", "split", NULL};

enum { MOST_STAGES = 256 };

typedef enum { ALWAYS, IF_MISSING, IF_MISSING_AT_START } When;
static const char *const WHENS[] = {"always", "missing", "first", NULL};

typedef enum { ISOLATED, REMOVED, WITH_PREVIOUS, WITH_NEXT, CONTIGUOUS } Behavior;
static const char *const BEHAVIORS[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                        "MergedWithNext", "Contiguous", NULL};

/* A token that is found in the text before the text is cut into words. */
typedef struct {
    Chars text;
    int token;
    bool is_control; /* so that no message can spell it */
    bool takes_space_before, takes_space_after;
} AddedToken;

typedef struct {
    AddedToken *items; /* in the order of their texts */
    int count;
} AddedTokens;

struct Stage {
    Kind kind;
    const Json *entry;
    AddedTokens added;
    Chars old, text;
    CharacterMap map;
    Rules rules;
    bool at_start, at_end;
    When when;
    Pattern pattern;
    Behavior behavior;
    bool inverts;
};

typedef struct {
    const Tokenizer *tokenizer;
    Tokens tokens;
} Encoder;

static Chars chars_at(const Tables *tables, const Json *object, const char *key) {
    Table table = table_at(tables, object, key);
    return (Chars){(uint32_t *)table.words, table.count};
}

/* Each is its id, its three flags, its length and its characters. */
static AddedTokens read_added(Table table) {
    AddedTokens added = {0};
    for (const uint32_t *row = table.words; row < table.words + table.count; row += 5 + row[4]) {
        uint32_t at = row - table.words;
        require_sound(table_holds(table, at, 5) && table_holds(table, at + 5, row[4]),
                      "%s has a damaged added token", TEXT_TABLES);
        *APPEND(added.items, added.count) =
            (AddedToken){{(uint32_t *)row + 5, row[4]}, row[0], row[1], row[2], row[3]};
    }
    return added;
}

static Stage read_stage(const Tables *tables, const Json *entry) {
    Stage stage = {.kind = json_choice(json_member(entry, "kind"), KINDS), .entry = entry};
    if (stage.kind == ADDED) stage.added = read_added(table_at(tables, entry, "tokens"));
    if (stage.kind == REPLACE) stage.old = chars_at(tables, entry, "old");
    if (stage.kind == MAP) stage.map = map_open(tables, entry);
    if (stage.kind == RULES) stage.rules = rules_open(tables, entry);
    if (stage.kind == TRIM) {
        stage.at_start = json_member(entry, "at_start")->number;
        stage.at_end = json_member(entry, "at_end")->number;
    }
    if (stage.kind == SPLIT || stage.kind == SUBSTITUTE) stage.pattern = pattern_open(tables, entry);
    if (stage.kind == REPLACE || stage.kind == SUBSTITUTE || stage.kind == PREPEND)
        stage.text = chars_at(tables, entry, "text");
    if (stage.kind == PREPEND) stage.when = json_choice(json_member(entry, "when"), WHENS);
    if (stage.kind == SPLIT) {
        stage.behavior = json_choice(json_member(entry, "behavior"), BEHAVIORS);
        stage.inverts = json_member(entry, "invert")->number;
    }
    return stage;
}

Tokenizer tokenizer_open(const Tables *tables) {
    const Json *entry = json_object(&tables->header, "tokenizer");
    const Json *stages = json_list(entry, "stages");
    require_sound(stages->count <= MOST_STAGES, "%s has too many stages", TEXT_TABLES);
    Tokenizer tokenizer = {
        .tables = tables,
        .vocabulary = vocabulary_open(tables, json_object(entry, "vocabulary")),
        .stages = NEW(Stage, stages->count),
        .stage_count = stages->count,
        .before = table_at(tables, entry, "before"),
        .after = table_at(tables, entry, "after"),
        .drops_first_space = json_member(entry, "drops_first_space")->number,
    };
    for (int at = 0; at < stages->count; at++)
        tokenizer.stages[at] = read_stage(tables, &stages->items[at]);
    return tokenizer;
}

/* The longest added token at a place. Those that share its first characters stand together. */
static const AddedToken *added_at(AddedTokens added, Chars text, int start) {
    const AddedToken *longest = NULL;
    bool is_quoted = false;
    int low = 0, high = added.count;
    for (int depth = 0; start + depth < text.count && low < high; depth++) {
        uint32_t character = char_at(text, start + depth);
        is_quoted |= (text.items[start + depth] & QUOTED) != 0;
        for (int side = 0; side < 2; side++) {
            int first = low, last = high;
            while (first < last) {
                int middle = (first + last) / 2;
                Chars known = added.items[middle].text;
                if (known.count <= depth || known.items[depth] < character + side)
                    first = middle + 1;
                else last = middle;
            }
            *(side ? &high : &low) = first;
        }
        const AddedToken *found = low < high ? &added.items[low] : NULL;
        if (found && found->text.count == depth + 1 && !(is_quoted && found->is_control))
            longest = found;
    }
    return longest;
}

static void encode(Encoder *encoder, const Stage *stage, Chars piece, bool is_first);

static void pass_on(Encoder *encoder, const Stage *stage, Chars piece, bool is_first, int start,
                    int end) {
    encode(encoder, stage + 1, chars_slice(piece, start, end), is_first && start == 0);
}

static void find_added(Encoder *encoder, const Stage *stage, Chars piece, bool is_first) {
    int done = 0;
    for (int at = 0; at < piece.count;) {
        const AddedToken *found = added_at(stage->added, piece, at);
        if (!found) {
            at++;
            continue;
        }
        int start = at;
        while (found->takes_space_before && start > done &&
               is_white_space(char_at(piece, start - 1)))
            start--;
        pass_on(encoder, stage, piece, is_first, done, start);
        *APPEND(encoder->tokens.items, encoder->tokens.count) = found->token;
        done = at += found->text.count;
        while (found->takes_space_after && done < piece.count &&
               is_white_space(char_at(piece, done)))
            done++;
    }
    pass_on(encoder, stage, piece, is_first, done, piece.count);
}

static bool joins(Behavior behavior, bool first_matches, bool second_matches) {
    if (behavior == WITH_PREVIOUS) return !first_matches && second_matches;
    if (behavior == WITH_NEXT) return first_matches && !second_matches;
    return behavior == CONTIGUOUS && first_matches == second_matches;
}

/* Goes through the matches and the stretches between them, holding each until it sees the next. */
static void split(Encoder *encoder, const Stage *stage, Chars piece, bool is_first) {
    int held = 0;
    bool held_matches = false;
    for (int start = 0, end; start <= piece.count; start = end) {
        bool is_over = start == piece.count;
        end = is_over ? start + 1 : pattern_match(&stage->pattern, piece, start);
        bool matches = (end > start) != stage->inverts;
        if (end <= start) {
            end = start + 1;
            while (end < piece.count && pattern_match(&stage->pattern, piece, end) <= end) end++;
        }
        if (is_over || !joins(stage->behavior, held_matches, matches)) {
            if (!(held_matches && stage->behavior == REMOVED))
                pass_on(encoder, stage, piece, is_first, held, start);
            held = start;
        }
        held_matches = matches;
    }
}

static void encode(Encoder *encoder, const Stage *stage, Chars piece, bool is_first) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    if (!piece.count) return;
    if (stage == tokenizer->stages + tokenizer->stage_count) {
        vocabulary_encode(&tokenizer->vocabulary, piece, &encoder->tokens);
        return;
    }
    switch (stage->kind) {
    case ADDED: find_added(encoder, stage, piece, is_first); return;
    case SPLIT: split(encoder, stage, piece, is_first); return;
    case NFC:
    case NFD: piece = canonical(tokenizer->tables, stage->entry, piece, stage->kind == NFC); break;
    case MAP: piece = map_characters(stage->map, piece); break;
    case RULES: piece = apply_rules(&stage->rules, piece); break;
    case TRIM: piece = trimmed(piece, stage->at_start, stage->at_end); break;
    case SUBSTITUTE: piece = replace_matches(&stage->pattern, piece, stage->text); break;
    case REPLACE: piece = chars_replace(piece, stage->old, stage->text, -1); break;
    case PREPEND:
        if (stage->when == ALWAYS ||
            (!chars_has_at(piece, 0, stage->text) && (is_first || stage->when == IF_MISSING)))
            piece = chars_join(stage->text, piece);
    }
    encode(encoder, stage + 1, piece, is_first);
}

static void add_all(Tokens *tokens, Table more) {
    for (int at = 0; at < more.count; at++) *APPEND(tokens->items, tokens->count) = more.words[at];
}

Tokens tokenizer_encode(const Tokenizer *tokenizer, Chars text, bool surrounded) {
    Encoder encoder = {.tokenizer = tokenizer};
    if (surrounded) add_all(&encoder.tokens, tokenizer->before);
    encode(&encoder, tokenizer->stages, text, true);
    if (surrounded) add_all(&encoder.tokens, tokenizer->after);
    return encoder.tokens;
}

/* A frame has rows of a token and its type. Text number n stands in it as -1 - n. */
Framed tokenizer_frame(const Tokenizer *tokenizer, const Tokens *texts, int count, int longest) {
    const Json *entry = json_object(&tokenizer->tables->header, "tokenizer");
    Table frame = table_at(tokenizer->tables, entry, count == 1 ? "single" : "pair");
    int added = frame.count / 2 - count, room = MAX(longest - added, 0);
    int first = texts[0].count, second = count > 1 ? texts[1].count : 0;
    int share = first > second ? MAX(room - second, (room + 1) / 2) : room / 2;
    int kept[] = {MIN(first, share), MIN(second, room - MIN(first, share))};
    Framed framed = {.uncut = added + first + second};
    for (int row = 0; row + 1 < frame.count; row += 2) {
        int32_t token = frame.words[row];
        require_sound(token >= -count, "%s has a damaged frame", TEXT_TABLES);
        for (int at = 0; at < (token < 0 ? kept[-1 - token] : 1); at++) {
            *APPEND(framed.tokens.items, framed.tokens.count) =
                token < 0 ? texts[-1 - token].items[at] : token;
            *APPEND(framed.types.items, framed.types.count) = frame.words[row + 1];
        }
    }
    return framed;
}
