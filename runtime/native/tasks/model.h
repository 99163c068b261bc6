/* What stands behind npuc.h. model.c opens a model, prompts.c and replies.c make replies,
 * entries.c runs the entries that read whole texts, and saved_cache.c keeps the cache in a file. */
#ifndef NPUC_MODEL_H
#define NPUC_MODEL_H

#include <stdatomic.h>

#include "npuc.h"
#include "system/report.h"
#include "tasks/decoder.h"
#include "tasks/draft_model.h"
#include "text/stream.h"

/* One copy of a model, which goes with the last of its conversations. Nothing in it changes once it
 * is loaded, but in a turn of its `queue`. */
typedef struct {
    Heap heap;
    atomic_int conversations;
    Queue queue;
    Bundle *bundle;
    npuc_choice choice;
    uint64_t npu_bytes;
    /* From the text tables, each if it is there. */
    Tables tables;
    Table stop_tokens;
    const Tokenizer *tokenizer;
    const Json *template;
    struct Engine *engine; /* made for the first reply that is kept to a schema */
} Loaded;

/* What the header calls a model is one conversation with it. */
struct npuc_model {
    Loaded *loaded;
    Bundle *bundle; /* its own, for short */
    Heap lasting, of_reply, of_call;
    Listener listener;
    atomic_flag is_busy;
    atomic_bool is_cancelled;
    bool is_hurrying;
    Decoder decoder;
    DraftModel *draft_model; /* or NULL */
    /* Of the latest reply. */
    bool is_replying;
    npuc_counts counts;
    TextStream stream;
    struct Parts *parts;
};

/* The body of a public function: it runs the statements, and returns how they ended. They allocate
 * from `of_call` unless they choose another heap. */
#define RETURN_RESULT_OF(model, ...)                             \
    Attempt attempt;                                             \
    npuc_result refusal = call_begin(model, &attempt);           \
    if (refusal) return refusal;                                 \
    if (!setjmp(attempt.escape)) {                               \
        __VA_ARGS__;                                             \
    }                                                            \
    return call_end(model, &attempt)

/* The same, for a function that has no model. */
#define RETURN_RESULT_ALONE(...)                         \
    Heap heap = {0};                                     \
    Attempt attempt;                                     \
    attempt_begin(&attempt, &heap, NULL);                \
    if (!setjmp(attempt.escape)) {                       \
        __VA_ARGS__;                                     \
    }                                                    \
    return alone_end(&heap, &attempt)

npuc_result alone_end(Heap *heap, Attempt *attempt);
npuc_result call_begin(npuc_model *model, Attempt *attempt);
npuc_result call_end(npuc_model *model, Attempt *attempt);

/* As npuc_open. With `lend`, that makes the NPU's graphs callable, and QNN is not loaded. */
typedef void Lend(Bundle *bundle);
npuc_result model_open(const char *folder, const npuc_options *options, Lend *lend,
                       npuc_model **opened);

/* Keeps the NPU, if the model uses it, at its highest clocks until the reply or the call ends. */
void model_hurry(npuc_model *model, bool is_busy);

/* Copies a caller's structure, which may be NULL or of an earlier version, over the defaults. */
void read_sized(void *defaults, const void *given, const char *name);

/* In replies.c. */
typedef Drafter *MakeDrafter(const npuc_model *model, const npuc_settings *settings);
MakeDrafter built_in_drafter;
void reply_to_tokens(npuc_model *model, Text prompt, const npuc_settings *settings,
                     MakeDrafter *make_drafter);
/* Ends any reply, for other work. From here on, a cancel is meant for that work. */
void reply_displace(npuc_model *model);
void reply_end(npuc_model *model);

/* In prompts.c. */
const Tokenizer *tokenizer_of(const npuc_model *model);
/* A caller's text, whose `length` is 0 if a NUL ends it. `what` names it in an error. */
Chars chars_given(const char *text, size_t length, uint32_t mark, const char *what);
Text encode_text(const npuc_model *model, const char *text, size_t length);
/* The images of the messages that are dropped go from `settings`. */
Text encode_chat(npuc_model *model, const npuc_message *messages, int count,
                 npuc_settings *settings, int *dropped);
/* The tokens that any chat that goes on from these messages begins with. */
Text encode_opening(npuc_model *model, const npuc_message *messages, int count,
                    const npuc_settings *settings);

#endif
