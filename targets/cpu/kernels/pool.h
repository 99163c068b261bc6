/* A pool of threads for jobs that last microseconds. */
#ifndef NPUC_POOL_H
#define NPUC_POOL_H

typedef struct npuc_pool npuc_pool;

/* `thread` is 0 for the caller and below the pool's size, so it can index scratch memory. */
typedef void npuc_task(const void *job, int index, int thread);

/* NULL if the threads cannot be started. */
npuc_pool *npuc_pool_create(int threads);
void npuc_pool_destroy(npuc_pool *pool);

/* Runs task(job, 0) to task(job, count - 1), and returns when all are done. */
void npuc_pool_run(npuc_pool *pool, npuc_task *task, const void *job, int count);

#endif
