/* What npuc's Python calls besides npuc.h. runtime/binding.py declares the same, and both may
 * change in any release. Apps don't need this folder.
 *
 * Python lends the library one function, which runs errands: the NPU's graphs on the twin or the
 * emulator, a mask, a plugin's drafter, and the log. An errand that isn't marked as done fails the
 * call that sent it, so an exception in Python ends that call at once. */
#ifndef NPUC_HOST_H
#define NPUC_HOST_H

#include "npuc.h"
#include "tasks/draft.h"

typedef enum { LOG, PROGRESS, RUN_GRAPH, FILL_MASK, FILL_DRAFT, OBSERVE } ErrandKind;

typedef struct {
    ErrandKind kind;
    bool is_done;
    const char *line;
    int done, total;
    int step, instruction; /* which call, by the manifest's numbers */
    int of_draft;          /* whether that is the draft model's manifest */
    int rows;              /* those that are wanted of a graph, or the most in a draft */
    Text text;             /* the reply for a mask, and the whole text for a drafter */
    uint32_t *allowed;
    Draft *draft;
    bool gives_chances; /* set by the drafter */
} Errand;

typedef void Serve(Errand *errand);

/* ---- In lending.c ---- */

/* The bundle's NPU graphs become errands. The other arguments are npuc_options'. */
NPUC_PUBLIC npuc_result npuc_host_open(const char *folder, const char *receipts,
                                       const char *cpu_table, const char *kernels, int threads,
                                       Serve *serve, npuc_model **model);

/* As npuc_open_conversation. */
NPUC_PUBLIC npuc_result npuc_host_converse(const npuc_model *model, Serve *serve,
                                           npuc_model **conversation);

/* Where a step keeps one of the NPU's buffers, for as long as the model is open. */
NPUC_PUBLIC void *npuc_host_buffer(const npuc_model *model, bool of_draft, int step, int slot);

/* Starts a reply, which npuc_next then gives. */
NPUC_PUBLIC npuc_result npuc_host_reply(npuc_model *model, const char *request, bool lends_drafter,
                                        const npuc_image *images, int image_count);

/* Runs an entry, by the step with this number if it is not -1. A sample in the request only
 * counts its rows of features. They follow one another in `features`. */
NPUC_PUBLIC npuc_result npuc_host_run(npuc_model *model, const char *request,
                                      const float *features, int step, float *results);

/* ---- In steps.c: for tools that choose the steps themselves. See core/stepper.h. ---- */

NPUC_PUBLIC npuc_result npuc_host_step(npuc_model *model, int step, const int32_t *tokens,
                                       const int32_t *positions, const int32_t *parents, int count,
                                       int first_wanted, const int32_t *places, const float *added);
/* As tasks/images.h's `tower_run`. Above, `added` is laid out as here, with a row for each token,
 * and `places` has a list of each kind. Either may be NULL. */
NPUC_PUBLIC npuc_result npuc_host_see(npuc_model *model, int step, const float *features,
                                      const int32_t (*places)[2], int count, float *added);
NPUC_PUBLIC npuc_result npuc_host_commit(npuc_model *model, const int *rows, int count);
NPUC_PUBLIC npuc_result npuc_host_rewind(npuc_model *model, int tokens);
NPUC_PUBLIC npuc_result npuc_host_expect(npuc_model *model, int tokens);
NPUC_PUBLIC int npuc_host_cached(const npuc_model *model);

/* Empties the cache, and has later steps run under this adapter, which may be NULL. */
NPUC_PUBLIC npuc_result npuc_host_adapt(npuc_model *model, const char *adapter, double strength);

/* The last step's wanted rows, as real numbers. An errand may call this. */
NPUC_PUBLIC void npuc_host_logits(const npuc_model *model, float *logits);

/* The filled entries of one of the sequence's caches. */
NPUC_PUBLIC npuc_result npuc_host_entries(npuc_model *model, const char *name, void *entries);

/* ---- In steps.c, and with no model ---- */

/* What the planner needs to know of a step. */
typedef struct {
    int kind, rows, past, context, on_npu, cost_count;
    double *costs;
} Outline;

/* The number of the step that generation takes for so many rows, or -1. */
NPUC_PUBLIC npuc_result npuc_host_cheapest(const Outline *steps, int step_count, int cached,
                                           int rows, int *step);

/* For each token of a prompt, the step to take from there, and that step's number of tokens. */
NPUC_PUBLIC npuc_result npuc_host_plan(const Outline *steps, int step_count, int cached, int count,
                                       int (*moves)[2]);

/* How much of a text can be shown, as text/stream.h's `before_stop` has it. */
NPUC_PUBLIC int npuc_host_before_stop(const char *text, int length, const char *const *stops,
                                      const int *lengths, int count, bool *has_stopped);

#endif
