/* Each thread is dealt a run of consecutive tasks, so that it streams through memory in order. It
 * takes them from the front, and then takes others' from the back. A job therefore never waits for
 * a thread that has not begun: a little core, or one busy with another program, just does less. */
#include "pool.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "threads.h"

enum {
    APART = 128,    /* bytes between values that different threads write */
    PAUSES = 2000,  /* an idle thread spins for some tens of microseconds, */
    YIELDS = 5000,  /* then offers its core to others for some milliseconds, and then sleeps */
};

typedef struct {
    /* The tasks left: the first in the low half, and the end in the high half. */
    _Atomic uint64_t run;
    char padding[APART];
    npuc_pool *pool;
    thread_handle handle;
    char more_padding[APART];
} worker;

struct npuc_pool {
    int threads;
    monitor idle;
    atomic_int sleepers;
    atomic_bool closing;
    char padding[APART];
    /* Read only by a thread that has claimed a task, when the job cannot change under it. */
    npuc_task *task;
    const void *job;
    atomic_int unfinished;
    char more_padding[APART];
    worker workers[];
};

static bool is_empty(uint64_t run) { return (uint32_t)run >= run >> 32; }

/* A task of `from`, or -1 if it has none left. */
static int claim(worker *from, bool first) {
    uint64_t run = atomic_load_explicit(&from->run, memory_order_relaxed);
    while (!is_empty(run)) {
        uint64_t rest = first ? run + 1 : run - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&from->run, &run, rest))
            return first ? (int)(uint32_t)run : (int)(rest >> 32);
    }
    return -1;
}

static void work(npuc_pool *pool, int thread) {
    int finished = 0;
    for (int step = 0; step < pool->threads; step++) {
        worker *from = &pool->workers[(thread + step) % pool->threads];
        for (int index; (index = claim(from, step == 0)) >= 0; finished++)
            pool->task(pool->job, index, thread);
    }
    if (finished) atomic_fetch_sub(&pool->unfinished, finished);
}

static bool is_needed(worker *self) {
    return !is_empty(atomic_load(&self->run)) || atomic_load(&self->pool->closing);
}

static void wait_until_needed(worker *self) {
    npuc_pool *pool = self->pool;
    for (int tries = 0; !is_needed(self); tries++) {
        if (tries < PAUSES) {
            thread_pause();
        } else if (tries < PAUSES + YIELDS) {
            thread_yield();
        } else {
            monitor_enter(&pool->idle);
            atomic_fetch_add(&pool->sleepers, 1);
            if (is_needed(self)) atomic_fetch_sub(&pool->sleepers, 1);
            else monitor_wait(&pool->idle);
            monitor_leave(&pool->idle);
            tries = 0;
        }
    }
}

static thread_result THREAD_CALL serve(void *argument) {
    worker *self = argument;
    for (;;) {
        wait_until_needed(self);
        if (atomic_load(&self->pool->closing)) return 0;
        work(self->pool, (int)(self - self->pool->workers));
    }
}

/* The waker clears the count, so that the jobs that follow don't pay to wake them again. */
static void wake_sleepers(npuc_pool *pool) {
    monitor_enter(&pool->idle);
    atomic_store(&pool->sleepers, 0);
    monitor_wake_all(&pool->idle);
    monitor_leave(&pool->idle);
}

static void close_pool(npuc_pool *pool, int started) {
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int thread = 1; thread < started; thread++) thread_join(pool->workers[thread].handle);
    monitor_destroy(&pool->idle);
    free(pool);
}

npuc_pool *npuc_pool_create(int threads) {
    npuc_pool *pool = calloc(1, sizeof *pool + (size_t)threads * sizeof(worker));
    if (!pool) return NULL;
    pool->threads = threads;
    monitor_create(&pool->idle);
    for (int thread = 1; thread < threads; thread++) {
        worker *added = &pool->workers[thread];
        added->pool = pool;
        if (!thread_start(&added->handle, serve, added)) {
            close_pool(pool, thread);
            return NULL;
        }
    }
    return pool;
}

void npuc_pool_destroy(npuc_pool *pool) { close_pool(pool, pool->threads); }

void npuc_pool_run(npuc_pool *pool, npuc_task *task, const void *job, int count) {
    if (count <= 1 || pool->threads == 1) {
        for (int index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    uint64_t threads = (uint64_t)pool->threads, first = 0;
    for (uint64_t thread = 0; thread < threads; thread++) {
        uint64_t end = ((thread + 1) * (uint64_t)count + threads - 1) / threads;
        atomic_store_explicit(&pool->workers[thread].run, end << 32 | first, memory_order_release);
        first = end;
    }
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load(&pool->sleepers)) wake_sleepers(pool);
    work(pool, 0);
    for (int tries = 0; atomic_load(&pool->unfinished);) {
        if (tries < PAUSES) tries++, thread_pause();
        else thread_yield();
    }
}
