/* Graphs read a bundle's caches in place, and several sequences take turns at them.
 *
 * A cache that only the CPU reads has memory for each sequence, so nothing is copied. The NPU's
 * lie in shared memory, which is scarce, and can be registered only as its binary loads. So there
 * is one of each, and the entries of a sequence that is away wait in ordinary memory. */
#ifndef NPUC_SEAT_H
#define NPUC_SEAT_H

#include "core/bundle.h"

typedef struct Seat Seat;

/* For a new sequence. It lasts as long as its heap, which must be cleared in the bundle's turn. */
Seat *seat_open(Bundle *bundle);

/* Makes the bundle's caches this sequence's, and says whether they were another's. It must be the
 * thread's turn. `tokens` is where the sequence keeps its length, from here on. */
bool seat_take(Seat *seat, const int *tokens);

/* Says that the entries after so many tokens will be written anew. */
void seat_rewind(Seat *seat, int tokens);

#endif
