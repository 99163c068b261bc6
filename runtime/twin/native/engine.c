/* Runs a program's waves on the CPU target's pool of threads. */
#include "cpu_features.h"
#include "pool.h"
#include "twin.h"

const char *twin_variant(int index) {
#if defined(__x86_64__)
    if (has_avx512_vnni() && index-- == 0) return "avx512-vnni";
    if (has_avx512() && index-- == 0) return "avx512";
    if (has_avx2() && index-- == 0) return "avx2";
#elif defined(__aarch64__)
    if (index-- == 0) return "neon";
#endif
    return index == 0 ? "portable" : NULL;
}

npuc_pool *twin_start(int threads) { return npuc_pool_create(threads); }

void twin_stop(npuc_pool *pool) { npuc_pool_destroy(pool); }

typedef struct {
    task_runner *run;
    program *plan;
    const task *tasks;
} job;

static void run_task(const void *given, int index, int thread) {
    const job *work = given;
    work->run(work->plan, work->tasks + index, thread);
}

int twin_run(npuc_pool *pool, task_runner *run, program *plan, int first, int end) {
    plan->calls++;
    plan->has_probed = 0;
    for (; first < end && !plan->has_probed; first++) {
        const wave *next = plan->waves + first;
        job work = {run, plan, plan->tasks + next->first};
        if (next->is_shared) npuc_pool_run(pool, run_task, &work, next->tasks);
        else
            for (int index = 0; index < next->tasks; index++) run_task(&work, index, 0);
    }
    return first;
}
