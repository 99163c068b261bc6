#include "system/turns.h"

#include "kernels/threads.h"
#include "system/report.h"

static monitor all_queues = IDLE_MONITOR;

void queue_enter(Queue *queue) {
    monitor_enter(&all_queues);
    for (unsigned ticket = queue->tickets++; ticket != queue->served;) monitor_wait(&all_queues);
    monitor_leave(&all_queues);
}

void queue_leave(Queue *queue) {
    monitor_enter(&all_queues);
    if (++queue->served != queue->tickets) monitor_wake_all(&all_queues);
    monitor_leave(&all_queues);
}

bool turn_is_held(const Queue *queue) {
    for (const Attempt *each = attempt_under_way(); each; each = each->outer)
        if (each->turn == queue) return true;
    return false;
}

static void take_afresh(Attempt *attempt, Queue *queue) {
    if (attempt->turn) queue_leave(attempt->turn);
    queue_enter(queue);
    attempt->turn = queue, attempt->has_stepped = false;
}

void turn_take(Queue *queue) {
    Attempt *attempt = attempt_under_way();
    if (attempt->turn == queue) return;
    require(!turn_is_held(queue), "request",
            "this call would wait for the one whose callback made it: make it afterwards");
    take_afresh(attempt, queue);
}

void turn_take_for_step(Queue *queue) {
    Attempt *attempt = attempt_under_way();
    turn_take(queue);
    if (attempt->has_stepped) take_afresh(attempt, queue);
    attempt->has_stepped = true;
}
