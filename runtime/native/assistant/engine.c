#include "assistant/engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "assistant/work.h"
#include "system/system.h"

enum { LONGEST_CAUSE = 300, MOST_STEP_ITEMS = 500000, STEP_FUEL = 2000000, SPECIAL = 0xFF };

/* The layouts of llguidance 1.8's LlgTokenizerInitV2, and of the start of its LlgConstraintInit. */
typedef struct {
    size_t size;
    uint32_t token_count, stop_token;
    const uint32_t *lengths;
    const char *bytes, *json;
    bool gives_whole_characters;
    size_t (*tokenize)(const void *user, const char *text, size_t length, int32_t *tokens,
                       size_t capacity);
    bool is_greedy;
    const void *user;
    const char *const *slices;
    const uint32_t *more_stop_tokens;
    uint32_t more_stop_count;
} TokenizerSettings;

typedef struct {
    const void *tokenizer;
    uint32_t buffered_logging, printed_logging;
    bool abilities[2];
    size_t most_row_items;
    uint64_t first_fuel, step_fuel;
    size_t most_step_items;
    uint64_t rest[32];
} ParserSettings;

#define FUNCTIONS(F)                                                                         \
    F(const char *, get_version, void)                                                       \
    F(void *, new_tokenizer_v2, const TokenizerSettings *, char *, size_t)                   \
    F(void *, clone_tokenizer, const void *)                                                 \
    F(void, free_tokenizer, void *)                                                          \
    F(size_t, tokenize_bytes, const void *, const char *, size_t, int32_t *, size_t)         \
    F(void, constraint_init_set_defaults, ParserSettings *, const void *)                    \
    F(void *, new_matcher, const ParserSettings *, const char *, const char *)               \
    F(int32_t, validate_grammar, const ParserSettings *, const char *, const char *, char *, \
      size_t)                                                                                \
    F(void, free_matcher, void *)                                                            \
    F(const char *, matcher_get_error, void *)                                               \
    F(int32_t, matcher_validate_tokens, void *, const int32_t *, size_t)                     \
    F(int32_t, matcher_consume_tokens, void *, const int32_t *, size_t)                      \
    F(int32_t, matcher_compute_mask_into, void *, uint32_t *, size_t)

typedef struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    FUNCTIONS(DECLARE)
} Functions;

struct Engine {
    Functions llg;
    void *tokenizer;
    Lexicon lexicon;
    int32_t byte_tokens[256]; /* -1 for a byte that no token spells */
};

struct Matcher {
    Functions llg;
    void *handle;
    size_t mask_bytes;
};

static Functions load(void *library) {
    static const char REMEDY[] = "docs/guides/assistant.md says how to add it to an app";
    if (!library) library = open_library("llguidance");
    require(library, "library", "a schema or a required tool needs llguidance (%s): %s",
            library_error(), REMEDY);
    Functions llg;
#define FIND(result, name, ...)                                            \
    require((llg.name = library_symbol(library, "llg_" #name)), "library", \
            "this llguidance is older than 1.8: %s", REMEDY);
    FUNCTIONS(FIND)
    require(strstr(llg.get_version(), "llguidance@1."), "library",
            "npuc needs llguidance 1, not %s", llg.get_version());
    return llg;
}

Bytes engine_spelling(const Engine *engine, int token) {
    Table stops = engine->lexicon.stop_tokens;
    for (int at = 0; at < stops.count; at++)
        if (stops.words[at] == (uint32_t)token) token = -1;
    return string_at(engine->lexicon.spellings, token < engine->lexicon.size ? token : -1);
}

/* How many of the last tokens spell just this text, or 0. */
static int spelling_count(const Engine *engine, Tokens tokens, const char *text, int left) {
    int first = tokens.count;
    while (left && first) {
        Bytes spelt = engine_spelling(engine, tokens.items[--first]);
        if (!spelt.count || spelt.count > left) return 0;
        if (memcmp(spelt.items, text + (left -= spelt.count), spelt.count)) return 0;
    }
    return left ? 0 : tokens.count - first;
}

/* Where a text is certain, llguidance allows only the tokens that a model is used to. The text
 * continues another, so a character goes first to take the space that a tokenizer may add. If the
 * tokenizer changes the text, or finds a special token in it, each byte is a token. */
static size_t tokenize(const void *user, const char *text, size_t length, int32_t *tokens,
                       size_t capacity) {
    const Engine *engine = user;
    int room = length + 8;
    size_t count = 0;
    char *led = malloc(length + 1);
    Tokens made = {malloc(room * sizeof *tokens), 0};
    if (led && made.items && length) {
        *led = '\2', memcpy(led + 1, text, length);
        made.count =
            engine->lexicon.encode(engine->lexicon.user, led, length + 1, made.items, room);
        if (made.count <= room) count = spelling_count(engine, made, text, length);
        if (count) memcpy(tokens, made.items + made.count - count, MIN(count, capacity) * 4);
    }
    free(led), free(made.items);
    for (size_t at = count ? length : 0; at < length; at++) {
        int32_t token = engine->byte_tokens[(uint8_t)text[at]];
        if (token < 0) break;
        if (count++ < capacity) tokens[count - 1] = token;
    }
    return count;
}

/* llguidance allows all the tokens that fit one of these at a stroke, where a grammar takes any
 * such text. They are its own but for the '<', so that they serve strings that a tag ends, too. */
#define PLAIN "[^\"<\\\\\\x00-\\x1F\\x7F]"
static const char *const SLICES[] = {"[\\x20\\x0A\\x0D\\x09]+", PLAIN "{1,10}", PLAIN "{1,30}",
                                     PLAIN "+", NULL};

static void describe(Engine *engine, TokenizerSettings *settings) {
    const Lexicon *lexicon = &engine->lexicon;
    require(lexicon->stop_tokens.count, "request",
            "the model has no stop token, so a constrained reply could never end");
    uint32_t *lengths = NEW(uint32_t, lexicon->size);
    Bytes bytes = {0};
    memset(engine->byte_tokens, -1, sizeof engine->byte_tokens);
    for (int token = 0; token < lexicon->size; token++) {
        char name[16];
        Bytes spelt = engine_spelling(engine, token);
        if (spelt.count == 1) engine->byte_tokens[(uint8_t)*spelt.items] = token;
        if (!spelt.count)
            spelt = (Bytes){name, snprintf(name, sizeof name, "%c<%d>", SPECIAL, token)};
        bytes_add(&bytes, spelt.items, lengths[token] = spelt.count);
    }
    *settings = (TokenizerSettings){sizeof *settings,
                                    lexicon->size,
                                    lexicon->stop_tokens.words[0],
                                    lengths,
                                    bytes.items,
                                    .gives_whole_characters = true,
                                    .tokenize = tokenize,
                                    .user = engine,
                                    .slices = SLICES,
                                    .more_stop_tokens = lexicon->stop_tokens.words + 1,
                                    .more_stop_count = lexicon->stop_tokens.count - 1};
}

static void describe_bytes(TokenizerSettings *settings) {
    static const char *const NO_SLICES[] = {NULL};
    uint32_t *lengths = NEW(uint32_t, 256);
    char *bytes = NEW(char, 256);
    for (int byte = 0; byte < 256; byte++) lengths[byte] = 1, bytes[byte] = byte;
    *settings = (TokenizerSettings){
        sizeof *settings, 256, SPECIAL, lengths, bytes, .is_greedy = true, .slices = NO_SLICES};
}

static void close_engine(void *memory) {
    Engine *engine = memory;
    if (engine->tokenizer) engine->llg.free_tokenizer(engine->tokenizer);
}

Engine *engine_open(void *library, const Lexicon *lexicon) {
    Functions llg = load(library);
    Engine *engine = allocate_with(sizeof *engine, close_engine);
    engine->llg = llg;
    TokenizerSettings settings;
    if (lexicon) engine->lexicon = *lexicon, describe(engine, &settings);
    else describe_bytes(&settings);
    char cause[LONGEST_CAUSE] = "";
    engine->tokenizer = llg.new_tokenizer_v2(&settings, cause, sizeof cause);
    release(settings.lengths), release(settings.bytes);
    require(engine->tokenizer, "request", "output cannot be constrained with this tokenizer: %s",
            cause);
    return engine;
}

void engine_encode(const Engine *engine, Bytes text, Tokens *tokens) {
    int32_t *made = NEW(int32_t, text.count);
    int count =
        engine->llg.tokenize_bytes(engine->tokenizer, text.items, text.count, made, text.count);
    for (int at = 0; at < MIN(count, text.count); at++)
        *APPEND(tokens->items, tokens->count) = made[at];
    release(made);
}

/* It owns all that it points to, since it may outlive the call that began it. */
typedef struct {
    Functions llg;
    void *tokenizer, *matcher;
    bool only_checks;
    char cause[4 * LONGEST_CAUSE], lark[];
} Compilation;

static void compile(void *given) {
    Compilation *job = given;
    ParserSettings settings = {0};
    job->llg.constraint_init_set_defaults(&settings, job->tokenizer);
    settings.most_row_items = 20 * MOST_PROPERTIES, settings.most_step_items = MOST_STEP_ITEMS;
    settings.step_fuel = STEP_FUEL, settings.printed_logging = 0;
    if (!job->only_checks) job->matcher = job->llg.new_matcher(&settings, "lark", job->lark);
    else if (job->llg.validate_grammar(&settings, "lark", job->lark, job->cause,
                                       sizeof job->cause) >= 0)
        *job->cause = '\0';
}

static void discard(void *given) {
    Compilation *job = given;
    job->llg.free_matcher(job->matcher);
    job->llg.free_tokenizer(job->tokenizer);
    free(job);
}

static Compilation *compiled(const Engine *engine, const char *lark, bool only_checks) {
    Compilation *job = calloc(1, sizeof *job + strlen(lark) + 1);
    require(job, "memory", "cannot allocate a grammar");
    job->llg = engine->llg, job->only_checks = only_checks;
    job->tokenizer = engine->llg.clone_tokenizer(engine->tokenizer);
    memcpy(job->lark, lark, strlen(lark));
    work_aside(compile, discard, job);
    return job;
}

/* Its first line, without the place, which is in our grammar and not in the user's schema. */
static const char *cause_in(const char *message) {
    static const char LEAD[] = "failed to compile JSON schema: ";
    const char *place = strstr(message, "): ");
    if (strncmp(message, "at ", 3) == 0 && place) message = place + 3;
    if (strncmp(message, LEAD, strlen(LEAD)) == 0) message += strlen(LEAD);
    int length = MIN(strcspn(message, "\n"), LONGEST_CAUSE);
    while (length && (message[length] & 0xC0) == 0x80) length--;
    return formatted("%.*s", length, message);
}

const char *engine_refusal(const Engine *engine, const char *lark) {
    Compilation *job = compiled(engine, lark, true);
    char cause[sizeof job->cause];
    memcpy(cause, job->cause, sizeof cause);
    discard(job);
    return *cause ? cause_in(cause) : NULL;
}

static void check(Matcher *matcher, int result) {
    const char *error = matcher->llg.matcher_get_error(matcher->handle);
    if (error || result < 0) unenforceable("%s", cause_in(error ? error : "llguidance failed"));
}

static void close_matcher(void *memory) {
    Matcher *matcher = memory;
    if (matcher->handle) matcher->llg.free_matcher(matcher->handle);
}

Matcher *matcher_open(const Engine *engine, const char *lark) {
    Matcher *matcher = allocate_with(sizeof *matcher, close_matcher);
    Compilation *job = compiled(engine, lark, false);
    *matcher = (Matcher){engine->llg, job->matcher, (engine->lexicon.size + 31) / 32 * 4};
    job->matcher = NULL;
    discard(job);
    check(matcher, 0);
    return matcher;
}

bool matcher_admits(Matcher *matcher, Tokens tokens) {
    int count = matcher->llg.matcher_validate_tokens(matcher->handle, tokens.items, tokens.count);
    return check(matcher, count), count == tokens.count;
}

void matcher_take(Matcher *matcher, Tokens tokens) {
    check(matcher,
          matcher->llg.matcher_consume_tokens(matcher->handle, tokens.items, tokens.count));
}

void matcher_allow(Matcher *matcher, uint32_t *allowed) {
    uint32_t *bits = allowed ?: allocate(matcher->mask_bytes, 1);
    check(matcher,
          matcher->llg.matcher_compute_mask_into(matcher->handle, bits, matcher->mask_bytes));
    if (!allowed) release(bits);
}
