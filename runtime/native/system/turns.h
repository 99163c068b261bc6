/* Threads that share something take turns at it, in the order that they came. */
#ifndef NPUC_TURNS_H
#define NPUC_TURNS_H

#include <stdbool.h>

/* All zeros is an empty queue. */
typedef struct Queue {
    unsigned tickets, served;
} Queue;

/* Waits for a turn, which lasts until the attempt ends or takes a turn in another queue. */
void turn_take(Queue *queue);

/* The same, for one step of work: after an earlier step, those who wait go first. */
void turn_take_for_step(Queue *queue);

/* Whether this thread has the turn, perhaps in a call that is waiting for its callback. */
bool turn_is_held(const Queue *queue);

/* For brief work that cannot fail, and that calls nobody back. */
void queue_enter(Queue *queue);
void queue_leave(Queue *queue);

#endif
