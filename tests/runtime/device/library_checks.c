/* Uses all of npuc.h as an app would. Arguments: an app's bundle, and a scratch folder.
 * It is linked with --wrap, so that any one allocation can be made to fail. */
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "npuc.h"

#define CHECK(holds) \
    ((holds) ? (void)0 : (printf("line %d: %s: %s\n", __LINE__, #holds, npuc_error()), exit(1)))
#define OK(call) CHECK((call) == NPUC_SUCCESS)
#define FAILS(call, kind, cause) CHECK((call) == NPUC_ERROR_##kind && strstr(npuc_error(), cause))

static const char *bundle;
static char saved[4096], spoilt[4096];
static npuc_options options;
static npuc_model *model;
static npuc_message chat[] = {{"system", "You answer in few words, and never in verse."},
                              {"user", "Où? 😀"}};

static long until_failure = -1;
void *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
static bool may_allocate(void) { return until_failure < 0 || until_failure--; }
void *__wrap_calloc(size_t count, size_t size) {
    return may_allocate() ? __real_calloc(count, size) : NULL;
}
void *__wrap_realloc(void *old, size_t size) {
    return may_allocate() ? __real_realloc(old, size) : NULL;
}

typedef struct {
    int32_t tokens[64];
    int count, ending;
    char text[512];
} Reply;

static Reply rest(void) {
    Reply reply;
    memset(&reply, 0, sizeof reply);
    for (npuc_piece piece; !reply.ending; reply.ending = piece.ending) {
        OK(npuc_next(model, &piece));
        if (piece.token >= 0) reply.tokens[reply.count++] = piece.token;
        CHECK(!piece.text[piece.length] && (piece.text[0] & 0xC0) != 0x80);
        strcat(reply.text, piece.text);
    }
    return reply;
}

static npuc_settings brief(void) {
    npuc_settings settings = npuc_default_settings();
    settings.max_tokens = 12;
    return settings;
}

static Reply answer(npuc_settings settings) {
    OK(npuc_chat(model, chat, 2, &settings));
    return rest();
}

static bool same(Reply first, Reply second) { return !memcmp(&first, &second, sizeof first); }

/* The tokenizer's first 256 tokens are the bytes. */
static void dictate(void *text, const int32_t *reply, int count, uint32_t *allowed) {
    uint8_t next = ((const uint8_t *)text)[count];
    memset(allowed, 0, (npuc_vocabulary_size(model) + 31) / 32 * sizeof *allowed);
    if (next) allowed[next / 32] = 1u << next % 32;
}

static void masks_and_stops(void) {
    npuc_settings settings = brief();
    npuc_piece piece;
    settings.mask = dictate;
    settings.user = "😀é and more";
    OK(npuc_chat(model, chat, 2, &settings));
    for (int at = 0; at < 4; at++) {
        OK(npuc_next(model, &piece));
        CHECK(!strcmp(piece.text, at == 3 ? "😀" : ""));
    }
    settings.stop = (const char *[]){"é x", "nd"};
    settings.stop_count = 2;
    for (settings.drafter = 0; settings.drafter <= NPUC_DRAFTER_RETRIEVAL; settings.drafter++) {
        Reply reply = answer(settings);
        CHECK(!strcmp(reply.text, "😀é a") && reply.ending == NPUC_STOP_STRING);
    }
    settings = brief(), settings.mask = dictate, settings.user = "";
    OK(npuc_chat(model, chat, 2, &settings));
    FAILS(npuc_next(model, &piece), LOGITS, "allows no token");
}

static sem_t is_within, has_cancelled;

static void wait_within(void *user, const int32_t *reply, int count, uint32_t *allowed) {
    if (count == 3) sem_post(&is_within), sem_wait(&has_cancelled);
}

static void *cancel_meanwhile(void *unused) {
    sem_wait(&is_within);
    FAILS(npuc_save(model, saved), REQUEST, "in another call");
    npuc_cancel(model);
    sem_post(&has_cancelled);
    return NULL;
}

static void cancels(void) {
    pthread_t other;
    npuc_settings settings = brief();
    settings.mask = wait_within;
    sem_init(&is_within, 0, 0), sem_init(&has_cancelled, 0, 0);
    pthread_create(&other, NULL, cancel_meanwhile, NULL);
    Reply reply = answer(settings);
    pthread_join(other, NULL);
    CHECK(reply.ending == NPUC_CANCELLED && reply.count == 3);
}

static void *chat_meanwhile(void *conversation) {
    npuc_settings settings = brief();
    npuc_piece piece;
    for (int round = 0; round < 4; round++) {
        OK(npuc_complete(conversation, "A summary of all that was said so far:" + round, 0, &settings));
        do OK(npuc_next(conversation, &piece));
        while (!piece.ending);
        CHECK(piece.ending != NPUC_CANCELLED);
    }
    return NULL;
}

static void call_the_other(void *other, const int32_t *reply, int count, uint32_t *allowed) {
    FAILS(npuc_prepare(other, chat, 1, NULL), REQUEST, "callback");
    npuc_close(other);
}

static void converses(Reply expected) {
    pthread_t thread;
    npuc_model *other;
    npuc_settings settings = brief();
    npuc_piece piece;
    int tokens;
    OK(npuc_open_conversation(model, NULL, &other));
    pthread_create(&thread, NULL, chat_meanwhile, other);
    for (int round = 0; round < 4; round++) {
        OK(npuc_chat(model, chat, 2, &settings));
        OK(npuc_count_tokens(model, chat, 2, NULL, &tokens));
        CHECK(same(rest(), expected) && npuc_count(model).reused_tokens == tokens - 1);
        npuc_cancel(model);
    }
    pthread_join(thread, NULL);

    npuc_close(model); /* the first may go first */
    OK(npuc_open_conversation(model = other, NULL, &other));
    settings.mask = call_the_other, settings.user = other;
    OK(npuc_chat(model, chat, 2, &settings));
    OK(npuc_next(model, &piece));
    CHECK(same(answer(brief()), expected));
}

static void saves_and_restores(Reply expected) {
    OK(npuc_prepare(model, chat, 1, NULL));
    int opening = npuc_count(model).prompt_tokens;
    OK(npuc_save(model, saved));
    npuc_close(model);
    OK(npuc_open(bundle, &options, &model));
    OK(npuc_restore(model, saved));
    CHECK(same(answer(brief()), expected));
    CHECK(opening > 44 && npuc_count(model).reused_tokens == opening);

    static char bytes[1 << 20];
    FILE *file = fopen(saved, "rb");
    size_t size = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    for (size_t at = 0; at < size; at += at < 32 ? 1 : size / 8) {
        for (int is_cut = 0; is_cut < 2; is_cut++, bytes[at] ^= 0x80) {
            fwrite(bytes, 1, is_cut ? size : at, file = fopen(spoilt, "wb"));
            fclose(file);
            FAILS(npuc_restore(model, spoilt), STATE, spoilt);
        }
    }
    FAILS(npuc_save(model, "/no/such/folder"), STATE, "cannot write");
}

static void drops_turns(void) {
    npuc_message turns[42] = {chat[0]};
    for (int at = 1; at < 42; at++)
        turns[at] = (npuc_message){at % 2 ? "user" : "assistant", "Some twenty letters."};
    npuc_settings settings = brief();
    FAILS(npuc_chat(model, turns, 42, &settings), CONTEXT, "the context holds 512");
    settings.drop_turns = true;
    OK(npuc_chat(model, turns, 42, &settings));
    int dropped = npuc_count(model).dropped_messages;
    Reply reply = rest();
    settings.drop_turns = false;
    turns[dropped] = chat[0];
    OK(npuc_chat(model, turns + dropped, 42 - dropped, &settings));
    CHECK(dropped && same(rest(), reply));
}

static void refuses(void) {
    npuc_model *other;
    npuc_piece piece;
    int32_t tokens[2];
    int count;
    FAILS(npuc_open("no such folder", NULL, &other), DAMAGED, "manifest.json");
    CHECK(!other);
    FAILS(npuc_next(NULL, &piece), REQUEST, "NULL");
    FAILS(npuc_chat(model, NULL, 1, NULL), REQUEST, "no messages");
    FAILS(npuc_chat(model, &(npuc_message){"<|end|>", ""}, 1, NULL), REQUEST, "role");
    FAILS(npuc_complete(model, "\xC3(", 0, NULL), REQUEST, "UTF-8");
    FAILS(npuc_complete(model, "", 0, NULL), REQUEST, "empty");
    FAILS(npuc_continue(model, (int32_t[]){-1}, 1, NULL), REQUEST, "outside");
    FAILS(npuc_chat(model, chat, 2, &(npuc_settings){0}), REQUEST, "npuc_default_settings");
    FAILS(npuc_next(model, &piece), REQUEST, "no reply");
    npuc_settings settings = brief();
    settings.template_variables = "{\"enable_thinking\": fals";
    FAILS(npuc_chat(model, chat, 2, &settings), REQUEST, "template_variables");
    OK(npuc_tokenize(model, "abc", 0, tokens, 2, &count));
    CHECK(count == 3 && *npuc_spelling(model, tokens[1], NULL) == 'b');
}

static void calls_tools(void) {
    npuc_settings settings = npuc_default_settings();
    settings.tools = "[{\"name\": \"f\", \"strict\": true, \"parameters\": {\"oneOf\": ["
                     "{\"required\": [\"a\"]}, {\"required\": [\"b\"]}], \"properties\": "
                     "{\"a\": {\"pattern\": \"é\"}, \"b\": {}}}}]";
    settings.mask = dictate;
    settings.user = "Hm.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"\\\"é\"}}\n</tool_call>";
    settings.max_tokens = strlen(settings.user);
    npuc_message longer[4] = {chat[0], chat[1], chat[1], {"tool", "done"}};
    for (long nth = 0, has_failed = true; has_failed; nth += 1 + nth / 4) {
        npuc_piece piece = {0};
        until_failure = nth;
        npuc_result result = npuc_chat(model, chat, 2, &settings);
        while (!result && !piece.ending) result = npuc_next(model, &piece);
        has_failed = until_failure < 0, until_failure = -1;
        CHECK(!result || (has_failed && result == NPUC_ERROR_MEMORY));
    }
    const npuc_reply *reply = npuc_reply_of(model);
    CHECK(!strcmp(reply->text, "Hm.") && !reply->fault && reply->call_count == 1);
    CHECK(!strcmp(reply->calls->keys[0], "a") && !strcmp(reply->calls->values[0], "\"é"));
    longer[2] = reply->message;
    OK(npuc_chat(model, longer, 4, &settings));
    longer[2] = (npuc_message){NPUC_JSON_ROLE, "{\"role\": \"assistant\", \"tool_calls\": [1]}"};
    FAILS(npuc_chat(model, longer, 4, &settings), REQUEST, "must have a name");
    FAILS(npuc_complete(model, "a", 0, &settings), REQUEST, "go through the chat template");
}

/* Whichever allocation fails, the call says so, nothing leaks, and the model goes on. */
static void runs_out_of_memory(Reply expected) {
    npuc_settings settings = brief();
    settings.drafter = NPUC_DRAFTER_RETRIEVAL;
    for (int opens = 0; opens < 3; opens++) {
        for (long nth = 0;; nth += 1 + nth / 16) {
            npuc_model *used = model;
            npuc_piece piece = {0};
            until_failure = nth;
            npuc_result result = opens == 2 ? npuc_open_conversation(model, NULL, &used)
                                 : opens    ? npuc_open(bundle, &options, &used)
                                            : npuc_chat(used, chat, 2, &settings);
            while (!opens && !result && !piece.ending) result = npuc_next(used, &piece);
            bool has_failed = until_failure < 0;
            until_failure = -1;
            if (opens) npuc_close(used);
            CHECK(has_failed ? result == NPUC_ERROR_MEMORY : nth && !result);
            if (!has_failed) break;
            if (!opens) CHECK(same(answer(brief()), expected));
        }
    }
}

int main(int count, char **words) {
    bundle = words[1];
    snprintf(saved, sizeof saved, "%s/saved", words[2]);
    snprintf(spoilt, sizeof spoilt, "%s/spoilt", words[2]);
    options = npuc_default_options();
    options.threads = 1;
    CHECK(npuc_version() == 1000 * NPUC_VERSION_MAJOR + NPUC_VERSION_MINOR);
    OK(npuc_open(bundle, &options, &model));
    Reply expected = answer(brief());
    converses(expected);
    masks_and_stops();
    cancels();
    drops_turns();
    saves_and_restores(expected);
    refuses();
    calls_tools();
    runs_out_of_memory(expected);
    npuc_close(model);
    for (int at = 0; at < expected.count; at++) printf("%d ", expected.tokens[at]);
}
