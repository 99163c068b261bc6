/* libnpuc runs a bundle that npuc compiled: text in, and a stream of text out.
 *
 *     npuc_model *model;
 *     npuc_message question = {"user", "What is the capital of France?"};
 *     npuc_piece piece = {0};
 *     if (npuc_open("bundle", NULL, &model) || npuc_chat(model, &question, 1, NULL))
 *         return fputs(npuc_error(), stderr);
 *     while (!piece.ending && !npuc_next(model, &piece)) fputs(piece.text, stdout);
 *     npuc_close(model);
 *
 * All text is UTF-8. A call copies what it needs, and never prints an error or exits. A model takes
 * one call at a time, from any thread; only `npuc_cancel` may overlap another. For more at once,
 * see `npuc_open_conversation`.
 *
 * Within one NPUC_VERSION_MAJOR, functions are only added, and so are fields at the end of the
 * structures that begin with their `size`. */
#ifndef NPUC_H
#define NPUC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define NPUC_VERSION_MAJOR 1
#define NPUC_VERSION_MINOR 2

#ifndef _WIN32
#define NPUC_PUBLIC __attribute__((visibility("default")))
#elif defined(NPUC_BUILD_SHARED)
#define NPUC_PUBLIC __declspec(dllexport)
#else
#define NPUC_PUBLIC
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The library's own version, as 1000 * major + minor. */
NPUC_PUBLIC int npuc_version(void);

/* After an error the model can still be used, though a reply under way may have ended. */
typedef enum {
    NPUC_SUCCESS,
    NPUC_ERROR_REQUEST, /* an argument is wrong, or the chat template refused the messages */
    NPUC_ERROR_CONTEXT, /* the prompt is longer than the context */
    NPUC_ERROR_DAMAGED, /* a file of the bundle is missing or altered */
    NPUC_ERROR_VERSION, /* the bundle is newer than this library, or than Qualcomm's */
    NPUC_ERROR_CHIP,    /* no bundle is for this chip */
    NPUC_ERROR_LIBRARY, /* Qualcomm's libraries cannot be loaded */
    NPUC_ERROR_QNN,     /* they refused a call */
    NPUC_ERROR_MEMORY,
    NPUC_ERROR_LOGITS,  /* the model's logits are not finite, or the mask allows no token */
    NPUC_ERROR_STATE,   /* a saved cache or an adapter cannot be used: it may be another bundle's */
    NPUC_ERROR_SCHEMA,  /* a reply has ended, and does not fit its schema */
} npuc_result;

/* A sentence about this thread's last error. */
NPUC_PUBLIC const char *npuc_error(void);

/* ---- Models ---- */

typedef struct npuc_model npuc_model;

enum { NPUC_EMULATE_OWN_SOC = -1 };

typedef struct {
    size_t size;
    int threads;          /* for the CPU's work; 0 gives one to each fast core */
    const char *kernels;  /* the CPU's instruction set; NULL takes the fastest */
    const char *soc;      /* which of several bundles, as "SM8650" or "cpu"; NULL asks the NPU */
    int emulated_soc;     /* on x86: QNN's number for a SoC, or NPUC_EMULATE_OWN_SOC */
    const char *receipts; /* a writable folder, so that large files are checksummed only once */
    /* Of loading, and of reading a prompt. */
    void (*progress)(void *user, int done, int total);
    /* Lines such as "fact threads 4", "warning ...", and QNN's own as "qnn error ..." and
     * "qnn warning ...". On Android they also go to logcat. Without it, trouble goes to stderr. */
    void (*log)(void *user, const char *line);
    void *user;
    const char *cpu_table; /* a file to take for cpu/calls.json: how npuc opens older bundles */
    /* The bytes of the NPU's memory that the process's open models may hold, with this one. 0 keeps
     * the budget that `npuc deploy --app` wrote, if any. */
    uint64_t npu_memory;
} npuc_options;

static inline npuc_options npuc_default_options(void) {
    npuc_options options = {sizeof options, 0, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, 0};
    return options;
}

/* `folder` is the `bundle` that `npuc deploy --app` wrote, or any bundle if only token ids are
 * wanted. It may be within a zip, as "base.apk!/assets/bundle". `options` may be NULL. */
NPUC_PUBLIC npuc_result npuc_open(const char *folder, const npuc_options *options,
                                  npuc_model **model);
NPUC_PUBLIC void npuc_close(npuc_model *model);

/* The same, for a `folder` within a zip or an APK that takes up `length` bytes of an open file from
 * `offset` on, or all the rest if that is -1. The bundle's files must be stored uncompressed, at
 * multiples of 4 bytes. `file` may be closed afterwards. */
NPUC_PUBLIC npuc_result npuc_open_in(int file, int64_t offset, int64_t length, const char *folder,
                                     const npuc_options *options, npuc_model **model);

typedef struct {
    const char *soc;    /* that the bundle was compiled for, as "SM8650", or "cpu" */
    npuc_result cause;  /* what kept it off the NPU, if it fell back to the CPU; or NPUC_SUCCESS */
    const char *reason; /* the sentence of that error, or "" */
} npuc_choice;

/* Which of an app's bundles was opened. Its texts last as long as the model. */
NPUC_PUBLIC npuc_choice npuc_chosen(const npuc_model *model);

/* Another conversation over the same weights. It is a model to every other call, with a cache, a
 * reply and a cancel of its own, and the weights go with the last to be closed. Conversations may
 * be called from different threads at once, and then take turns a step at a time; but a callback of
 * one may not run another. This call may overlap any on `model` but its close. Only the callbacks
 * and `user` are read from `options`, and NULL keeps those of `model`. */
NPUC_PUBLIC npuc_result npuc_open_conversation(const npuc_model *model, const npuc_options *options,
                                               npuc_model **conversation);

/* Only opens the NPU, and logs what it finds. */
NPUC_PUBLIC npuc_result npuc_probe(const npuc_options *options);

/* The most tokens that the model holds, and the number of different ones. */
NPUC_PUBLIC int npuc_context_size(const npuc_model *model);
NPUC_PUBLIC int npuc_vocabulary_size(const npuc_model *model);
NPUC_PUBLIC bool npuc_takes_images(const npuc_model *model);

/* ---- Replies ---- */

/* What guesses tokens ahead, so that a step can check several. None changes a reply. */
typedef enum {
    NPUC_DRAFTER_DEFAULT, /* the best that the bundle has */
    NPUC_DRAFTER_NONE,
    NPUC_DRAFTER_LOOKAHEAD,
    NPUC_DRAFTER_RETRIEVAL,
    NPUC_DRAFTER_MODEL, /* the bundle's draft model, joined with retrieval */
} npuc_drafter;

typedef struct {
    int32_t token;
    float value;
} npuc_token_value;

/* An image in a chat. It is resized and cut as the model's own processor would do it. */
typedef struct {
    const uint8_t *pixels; /* lines from the top, with a byte each of red, green and blue a pixel */
    int width, height;
    size_t stride; /* the bytes from one line to the next, or 0 if nothing lies between them */
    int message;   /* the number of the message that it is in */
    size_t offset; /* how many bytes of that message's content come before it */
} npuc_image;

/* As `max_tokens`: 256, or the rest of the context for a reply that is kept to a schema. */
#define NPUC_USUAL_TOKENS INT32_MIN

/* These mean what `npuc run`'s flags do, and have its defaults. */
typedef struct {
    size_t size;
    int max_tokens, top_k;
    double temperature, top_p, min_p;
    double repetition_penalty, presence_penalty, frequency_penalty;
    bool has_seed;
    uint64_t seed;
    const char *const *stop; /* strings that end the reply, and are left out of it */
    int stop_count;
    const int32_t *stop_tokens; /* besides the model's own */
    int stop_token_count;
    const char *template_variables; /* a JSON object, as {"enable_thinking": false} */
    bool drop_turns; /* if the context is nearly full, leave out the chat's oldest turns */
    npuc_drafter drafter;
    int ngram, window, gcap; /* for lookahead; 0 leaves the usual one */
    /* Called before each token is chosen, with the reply so far. `allowed` comes with every bit
     * set: clear bit `token % 32` of word `token / 32` to forbid a token. */
    void (*mask)(void *user, const int32_t *reply, int count, uint32_t *allowed);
    void *user;
    /* For a model that several people share. If it is above 0, a prompt reuses the cache only up to
     * a stop token, or to a multiple of so many tokens after one. Then the count of reused tokens
     * cannot spell out another's prompt, a token at a time. */
    int reuse_block;
    int unused; /* in place of padding, so that a field that is added later changes `size` */
    const npuc_token_value *logit_bias; /* each is added to its token's logit, before any penalty */
    int logit_bias_count, top_logprobs;
    bool prompt_logprobs; /* score the prompt too, from position 1; then none of it is reused */
    /* Called as each token is chosen. `logprobs` has its log probability as the model gave it, and
     * then those of the `top_logprobs` likeliest. `position` counts from the prompt's start. */
    void (*scored)(void *user, int position, const npuc_token_value *logprobs, int count);
    /* All those of the chat, in order, at every turn. One that was in the last prompt is known by
     * its pixels, and is not encoded again. npuc_continue puts them at its placeholders. */
    const npuc_image *images;
    int image_count, max_tiles;
    /* Each is JSON, or NULL. Keeping a reply to a schema needs llguidance beside the library. */
    const char *json_schema;
    const char *tools;       /* a list of functions, in OpenAI's form */
    bool single_call;        /* allow only one call in a reply */
    const char *tool_choice; /* "auto", which NULL means too; "none", "required", or a tool's name */
    /* The name of one that `npuc deploy --adapter` put in the bundle, or the path of a file that
     * `npuc adapt` wrote. NULL is none. The cache serves only the one that made it, at the same
     * strength, so another reads the prompt again. */
    const char *adapter;
    double adapter_strength; /* what multiplies its change to the weights */
} npuc_settings;

static inline npuc_settings npuc_default_settings(void) {
    npuc_settings settings;
    memset(&settings, 0, sizeof settings);
    settings.size = sizeof settings, settings.max_tokens = NPUC_USUAL_TOKENS;
    settings.top_p = settings.repetition_penalty = settings.adapter_strength = 1;
    return settings;
}

/* Sets a field that is an `int` or a `double` by its name, such as "top_k". This is for programs
 * that pass settings on from flags or from another language. The names are counted from 0, and
 * after the last comes NULL. */
NPUC_PUBLIC npuc_result npuc_set(npuc_settings *settings, const char *name, double value);
NPUC_PUBLIC const char *npuc_setting_name(int index);

/* With this role, the content is a whole message in OpenAI's JSON, such as one with tool calls. */
#define NPUC_JSON_ROLE "json"

typedef struct {
    const char *role; /* "system", "user", "assistant", or "tool" for the next call's result */
    const char *content; /* always text, even where it spells a control token */
    size_t length;       /* of `content`, or 0 if a NUL ends it */
} npuc_message;

/* Each starts a reply, and ends any other. What the prompt shares with the last is not read again,
 * so a conversation is just the growing list of its messages. `settings` may be NULL. */
NPUC_PUBLIC npuc_result npuc_chat(npuc_model *model, const npuc_message *messages, int count,
                                  const npuc_settings *settings);
NPUC_PUBLIC npuc_result npuc_complete(npuc_model *model, const char *text, size_t length,
                                      const npuc_settings *settings);
NPUC_PUBLIC npuc_result npuc_continue(npuc_model *model, const int32_t *tokens, int count,
                                      const npuc_settings *settings);

typedef enum {
    NPUC_MORE,
    NPUC_STOP_TOKEN,
    NPUC_STOP_STRING,
    NPUC_MAX_TOKENS,
    NPUC_CONTEXT_FULL,
    NPUC_CANCELLED,
} npuc_ending;

typedef struct {
    int32_t token;    /* -1 if the reply ended without one */
    float logit;      /* as the model gave it */
    const char *text; /* more of the answer, perhaps none, and a NUL; lasts until the next call */
    size_t length;
    npuc_ending ending;
} npuc_piece;

/* Computes the reply's next token. The first call reads the prompt. */
NPUC_PUBLIC npuc_result npuc_next(npuc_model *model, npuc_piece *piece);

typedef struct {
    const char *id, *name;
    const char *arguments; /* a JSON object */
    /* The same one by one. A string stands as its text, and any other value as JSON. */
    const char *const *keys, *const *values;
    int count;
} npuc_call;

/* Fields may be added at its end. */
typedef struct {
    const char *text, *reasoning; /* so far: the answer, and what the model thought before it */
    size_t length, reasoning_length;
    /* These come with the last piece. */
    const npuc_call *calls;
    int call_count;
    const char *fault;    /* why it does not fit its schema, as when it was cut short; or NULL */
    npuc_message message; /* the reply as the chat's next message */
} npuc_reply;

/* The latest reply, or an empty one. It lasts until the model's next call; or once it has ended,
 * until the next reply has started. */
NPUC_PUBLIC const npuc_reply *npuc_reply_of(const npuc_model *model);

/* Ends the reply under way, `npuc_prepare` or `npuc_run`, after the step that is running. Any
 * thread or callback may call it while the model is open. */
NPUC_PUBLIC void npuc_cancel(npuc_model *model);

typedef struct {
    const int32_t *prompt; /* lasts until the next reply starts */
    int prompt_tokens;
    int reused_tokens; /* those of the prompt that the cache held */
    int reply_tokens;
    /* With `drop_turns`, from the first message after the system's. Remove them from your list too:
     * the next turn then finds the rest in the cache. */
    int dropped_messages;
} npuc_counts;

/* Of the latest reply. */
NPUC_PUBLIC npuc_counts npuc_count(const npuc_model *model);

/* ---- The cache ---- */

/* Reads the messages that a chat will begin with, such as a long system prompt. */
NPUC_PUBLIC npuc_result npuc_prepare(npuc_model *model, const npuc_message *messages, int count,
                                     const npuc_settings *settings);

/* The cache, to and from a file. A restore that fails changes nothing. */
NPUC_PUBLIC npuc_result npuc_save(npuc_model *model, const char *path);
NPUC_PUBLIC npuc_result npuc_restore(npuc_model *model, const char *path);

/* ---- Embedding and reranking ---- */

typedef struct {
    const char *text;
    size_t length; /* or 0 if a NUL ends it */
} npuc_text;

/* These mean what `npuc embed`'s flags do. */
typedef struct {
    size_t size;
    const char *prompt_name; /* one of the model's, as "query"; NULL takes its default, if any */
    const char *prompt;      /* your own, in place of that */
    bool truncate;           /* without it, a text that is too long is NPUC_ERROR_CONTEXT */
    int dimensions;          /* how many numbers of each embedding to keep; 0 keeps them all */
} npuc_reading;

static inline npuc_reading npuc_default_reading(void) {
    npuc_reading reading = {sizeof reading, NULL, NULL, false, 0};
    return reading;
}

/* How many numbers each text or document gets. 0 if the model does not embed, or does not rerank. */
NPUC_PUBLIC int npuc_embedding_size(const npuc_model *model);
NPUC_PUBLIC int npuc_score_size(const npuc_model *model);

/* Each fills its last argument, a text after another. Short texts share a step, so give many in one
 * call. `reading` may be NULL. A call that `npuc_cancel` stops is NPUC_ERROR_REQUEST. */
NPUC_PUBLIC npuc_result npuc_embed(npuc_model *model, const npuc_text *texts, int count,
                                   const npuc_reading *reading, float *vectors);
NPUC_PUBLIC npuc_result npuc_rerank(npuc_model *model, npuc_text query, const npuc_text *documents,
                                    int count, const npuc_reading *reading, float *scores);

/* ---- Speech ---- */

enum { NPUC_SAMPLE_RATE = 16000 };

/* These mean what the flags of `npuc run --audio` do. */
typedef struct {
    size_t size;
    const char *language;  /* a code, as "de"; NULL detects it */
    const int32_t *prompt; /* words to expect, from `npuc_tokenize` */
    int prompt_count;
    bool translate;  /* into English */
    bool timestamps; /* without it, a sound of up to 30 seconds is one segment */
} npuc_hearing;

static inline npuc_hearing npuc_default_hearing(void) {
    npuc_hearing hearing = {sizeof hearing, NULL, NULL, 0, false, false};
    return hearing;
}

typedef struct {
    double start, end; /* in seconds */
    const char *text;  /* with the space before it, if the language has one */
    const int32_t *tokens;
    int token_count;
} npuc_segment;

typedef struct {
    const char *language; /* NULL if it was to be detected, and nobody spoke */
    const npuc_segment *segments;
    int count;
} npuc_transcript;

/* `samples` are one channel at NPUC_SAMPLE_RATE, from -1 to 1. Silence gives no segment. The
 * transcript lasts until the next, or until a reply starts. `hearing` may be NULL. A call that
 * `npuc_cancel` stops is NPUC_ERROR_REQUEST. */
NPUC_PUBLIC npuc_result npuc_transcribe(npuc_model *model, const float *samples, size_t count,
                                        const npuc_hearing *hearing, npuc_transcript *transcript);

/* ---- Entries that read whole texts ---- */

typedef struct {
    const int32_t *tokens;
    const int32_t *token_types; /* which text of a pair each token is in; NULL for zeros */
    int count;
    const float *features; /* in place of tokens, if the entry takes them: `count` rows */
} npuc_sample;

/* Runs an entry of the bundle, such as "embed", on texts that are already token ids. `results`
 * takes `npuc_result_size` numbers for each. It ends any reply, and fails if it is cancelled. */
NPUC_PUBLIC npuc_result npuc_run(npuc_model *model, const char *entry, const npuc_sample *samples,
                                 int count, float *results);

/* 0 if there is no such entry, or if it only writes state for another. */
NPUC_PUBLIC int npuc_result_size(const npuc_model *model, const char *entry);

/* ---- Tokens ---- */

/* The ids that `npuc_complete` would read. `count` is set even if only `capacity` of them fit. */
NPUC_PUBLIC npuc_result npuc_tokenize(npuc_model *model, const char *text, size_t length,
                                      int32_t *tokens, int capacity, int *count);

/* How many tokens `npuc_chat` would read, even if the context cannot hold them. A reply under way
 * goes on, as it does after `npuc_tokenize`. */
NPUC_PUBLIC npuc_result npuc_count_tokens(npuc_model *model, const npuc_message *messages, int count,
                                          const npuc_settings *settings, int *tokens);

/* A token's bytes, with no NUL after them; none for a control token. A mask may call this. */
NPUC_PUBLIC const char *npuc_spelling(const npuc_model *model, int32_t token, size_t *length);

#ifdef __cplusplus
}
#endif
#endif
