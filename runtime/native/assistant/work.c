#define _GNU_SOURCE
#include "assistant/work.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "system/system.h"

enum { TICKS_A_LOOK = 1024, MOST_FRAMES = 1600, STACK_BYTES = 32 << 20 };

static _Thread_local double deadline;
static _Thread_local unsigned ticks;
static _Thread_local int depth;

typedef struct {
    void (*run)(void *job), (*discard)(void *job);
    void *job;
    double seconds;
    atomic_bool is_settled; /* by the thread's end or by its caller's leaving, whichever is first */
} Errand;

static double cpu_seconds(void);

static void *attend(void *given) {
    Errand *errand = given;
    double started = cpu_seconds();
    errand->run(errand->job);
    errand->seconds = cpu_seconds() - started;
    if (atomic_exchange(&errand->is_settled, true)) errand->discard(errand->job), free(errand);
    return NULL;
}

#ifdef __linux__
#include <pthread.h>
#include <time.h>

static double seconds_on(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static double cpu_seconds(void) { return seconds_on(CLOCK_THREAD_CPUTIME_ID); }

/* False if the thread was left to itself. Android has no join with a time limit. */
static bool wait_for(Errand *errand, double seconds) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_create(&thread, &attributes, attend, errand);
    pthread_attr_destroy(&attributes);
    if (error) errand->discard(errand->job), free(errand);
    require(!error, "memory", "cannot start a thread to read the schema");
    clockid_t clock = CLOCK_THREAD_CPUTIME_ID;
    pthread_getcpuclockid(thread, &clock);
    for (long nap = 20000; !atomic_load(&errand->is_settled); nap = MIN(nap + nap / 4, 10000000)) {
        if (seconds_on(clock) > seconds && !atomic_exchange(&errand->is_settled, true))
            return pthread_detach(thread), false;
        nanosleep(&(struct timespec){0, nap}, NULL);
    }
    pthread_join(thread, NULL);
    return true;
}
#else
/* Elsewhere the time is the wall's, and is looked at only once the work is done. */
static double cpu_seconds(void) { return seconds_now(); }

static bool wait_for(Errand *errand, double seconds) {
    (void)seconds;
    attend(errand);
    errand->seconds = 0;
    return true;
}
#endif

void check_limit(long count, int most, const char *what) {
    if (count <= most) return;
    const char *limit =
        most < 1000 ? formatted("%d", most) : formatted("%d,%03d", most / 1000, most % 1000);
    fail("request", "the schema has more than the limit of %s %s", limit, what);
}

static _Noreturn void time_out(void) {
    fail("request", "the schema needs more than the limit of %d seconds: make it simpler",
         MOST_SCHEMA_SECONDS);
}

void work_begin(void) { deadline = cpu_seconds() + MOST_SCHEMA_SECONDS, depth = 0; }

void work_check(void) {
    if (cpu_seconds() > deadline) time_out();
}

void work_tick(void) {
    if (++ticks % TICKS_A_LOOK == 0) work_check();
}

void work_enter(int frames) {
    work_tick();
    if ((depth += frames) > MOST_FRAMES)
        unenforceable("it refers to itself without end, or is nested too deeply");
}

void work_leave(int frames) { depth -= frames; }

void work_unwind(void) { depth = 0; }

void work_aside(void (*run)(void *job), void (*discard)(void *job), void *job) {
    Errand *errand = malloc(sizeof *errand);
    if (!errand) discard(job), fail("memory", "cannot allocate a thread's errand");
    *errand = (Errand){run, discard, job, 0, false};
    if (!wait_for(errand, deadline - cpu_seconds())) time_out();
    deadline -= errand->seconds;
    free(errand);
    if (cpu_seconds() > deadline) discard(job), time_out();
}
