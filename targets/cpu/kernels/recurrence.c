/* The kernels that carry state from row to row. */
#include "internal.h"

enum { TASK_CHANNELS = 1024 };

static bool can_keep(npuc_context *context, int kept, int rows) {
    if (kept < 0 || kept > rows) npuc_fail(context, NPUC_BAD_EXTENT);
    return kept >= 0 && kept <= rows;
}

void npuc_conv(npuc_context *context, float *y, float *next, const float *x, int stride,
               const float *taps, const float *past, int kept, int rows, int history, int width) {
    if (!can_keep(context, kept, rows)) return;
    conv_job job = {y, next, x, taps, past, stride, kept, rows, history, width, TASK_CHANNELS};
    npuc_pool_run(context->pool, context->variant->convolve, &job, divide_up(width, TASK_CHANNELS));
}

void npuc_delta_rule(npuc_context *context, float *y, float *next, const npuc_delta *rule,
                     const float *past, int kept, int rows) {
    if (!can_keep(context, kept, rows)) return;
    /* A memory for the rows that are not kept, a query, a key, and what the query reads. */
    int floats = rule->key_size * (rule->size + 2) + rule->size;
    delta_job job = {y, next, past, rule, kept, rows, NULL, round_up(floats, SUM_LANES)};
    job.scratch = npuc_workspace(context, job.scratch_floats * context->threads * sizeof(float));
    if (job.scratch) npuc_pool_run(context->pool, context->variant->follow_head, &job, rule->heads);
}
