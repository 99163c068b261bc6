/* Interprets step programs, for one sequence. It knows no mode and no tensor's name.
 *
 * Steppers of one bundle take turns, and share its buffers. So read what a step leaves, and commit
 * it, before the next step or the end of the call: either may let another thread's step in. */
#ifndef RUNNER_STEPPER_H
#define RUNNER_STEPPER_H

#include "core/adapter.h"
#include "core/cache.h"
#include "core/logits.h"
#include "core/seat.h"

/* The tokens of one step, as a tree. A parent is an earlier row, or -1. The rows from
 * `first_wanted` on get logits. With recurrent state they must be in one line, and the first `kept`
 * are those to be committed. For an ENCODE step they are whole texts, end to end: each starts with
 * a parent of -1, and every other row's is the row before it. */
typedef struct {
    int count, first_wanted;
    const int32_t *tokens, *positions, *parents;
    int kept;
    const int32_t *token_types; /* NULL for zeros */
    /* For each row: an ENCODE step's features, or all the parts added to a token, or NULL. */
    const float *const *features;
    const int32_t *places[PLACES]; /* NULL for zeros. A token's y and x count from its position. */
} Rows;

/* The rings and states as they were after so many tokens. */
typedef struct {
    int tokens;
    uint8_t *data;
} Snapshot;

typedef struct {
    Bundle *bundle;
    Seat *seat;
    Adapter *adapter; /* that its steps run under, or NULL */
    int cached;
    bool is_long; /* under LongRoPE, whether the cache is that of a long text */
    bool reports_calls;
    const Program *last;
    Snapshot snapshots[2]; /* the earliest that still holds, and the latest */
    int snapshot_count;
    Logits logits; /* of the last step's wanted rows */
} Stepper;

/* The bundle's buffers must be placed, and its graphs loaded. Whatever must outlast a reply is
 * allocated here, since steps allocate from the reply's heap. */
Stepper stepper_open(Bundle *bundle);

/* Takes a turn, with the bundle's caches as this sequence left them. The calls below do so
 * themselves. The stepper must not move afterwards. */
void stepper_enter(Stepper *stepper);

/* A sequence's cache is unchanged until `stepper_commit`. An ENCODE step needs no commit: it leaves
 * a row for each text in `program->output`. If it writes a request's state, it takes one text, and
 * the sequence starts afresh. */
void stepper_step(Stepper *stepper, const Program *program, const Rows *rows);

/* Keeps these rows of the last step: a path from a root, in order. */
void stepper_commit(Stepper *stepper, const int *rows, int count);

/* Lets `stepper_rewind` come back to the tokens so far. */
void stepper_take_snapshot(Stepper *stepper);

/* Forgets all but the first so many tokens. Read `cached` afterwards: where a ring or a state has
 * moved on, it goes back to a snapshot, or to the start. */
void stepper_rewind(Stepper *stepper, int tokens);

/* Under LongRoPE, a text that passes the limit has other rotations from its first token on. So the
 * cache is emptied, unless it suits a text that will have so many tokens. */
void stepper_expect(Stepper *stepper, int tokens);
bool stepper_suits(const Stepper *stepper, int tokens);

/* All that the steps keep of the tokens so far is handed over piece by piece, to be written or
 * filled. Both go in one order, and the pieces add up to `stepper_state_bytes`. */
void stepper_save(Stepper *stepper, Transfer *write, void *context);
void stepper_restore(Stepper *stepper, int tokens, Transfer *read, void *context);
size_t stepper_state_bytes(const Stepper *stepper, int tokens);

#endif
