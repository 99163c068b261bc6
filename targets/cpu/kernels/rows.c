/* The kernels that work row by row. */
#include "internal.h"

/* Fewer elements than this take less time than handing them to another thread. */
enum { TASK_ELEMENTS = 8192 };

typedef struct {
    row_kernel *kernel;
    row_job operands;
    int rows, task_rows;
} shared_rows;

static void run_some_rows(const void *argument, int task, int thread) {
    (void)thread;
    const shared_rows *job = argument;
    int first = task * job->task_rows;
    job->kernel(&job->operands, first, smaller(first + job->task_rows, job->rows));
}

static void run_rows(npuc_context *context, row_kernel *kernel, int rows, row_job operands) {
    int row_elements = larger(1, operands.width * larger(1, operands.groups));
    int task_rows = round_up(divide_up(TASK_ELEMENTS, row_elements), 2); /* whole block_pairs */
    shared_rows job = {kernel, operands, rows, task_rows};
    npuc_pool_run(context->pool, run_some_rows, &job, divide_up(rows, task_rows));
}

void npuc_encode(npuc_context *context, void *codes, npuc_encoding encoding, const float *x,
                 int stride, int rows, int width) {
    run_rows(context, context->variant->encode, rows,
             (row_job){.y = codes, .encoding = encoding, .x = x, .stride = stride, .width = width});
}

void npuc_decode(npuc_context *context, float *y, const void *codes, npuc_encoding encoding,
                 const float *bias, int rows, int width) {
    run_rows(context, context->variant->decode, rows,
             (row_job){.y = y, .x = codes, .encoding = encoding, .weights = bias, .width = width});
}

void npuc_quantize_rows(npuc_context *context, void *blocks, const float *x, int stride, int rows,
                        int width) {
    run_rows(context, context->variant->quantize_rows, rows,
             (row_job){.y = blocks, .x = x, .stride = stride, .width = width});
}

void npuc_rms_norm(npuc_context *context, float *y, const float *x, int stride, const float *gamma,
                   float epsilon, int rows, int groups, int width) {
    run_rows(context, context->variant->rms_norm, rows,
             (row_job){.y = y, .x = x, .stride = stride, .weights = gamma, .epsilon = epsilon,
                       .groups = groups, .width = width});
}

void npuc_layer_norm(npuc_context *context, float *y, const float *x, int stride,
                     const float *gamma, const float *beta, float epsilon, int rows, int groups,
                     int width) {
    run_rows(context, context->variant->layer_norm, rows,
             (row_job){.y = y, .x = x, .stride = stride, .weights = gamma, .other = beta,
                       .epsilon = epsilon, .groups = groups, .width = width});
}

void npuc_gelu(npuc_context *context, float *y, const float *x, int stride, int rows,
               int width) {
    run_rows(context, context->variant->gelu, rows,
             (row_job){.y = y, .x = x, .stride = stride, .width = width});
}

void npuc_gelu_tanh(npuc_context *context, float *y, const float *x, int stride, int rows,
                    int width) {
    run_rows(context, context->variant->gelu_tanh, rows,
             (row_job){.y = y, .x = x, .stride = stride, .width = width});
}

void npuc_tanh(npuc_context *context, float *y, const float *x, int stride, int rows,
               int width) {
    run_rows(context, context->variant->tanh, rows,
             (row_job){.y = y, .x = x, .stride = stride, .width = width});
}

void npuc_sigmoid(npuc_context *context, float *y, const float *x, int stride, int rows,
                  int width) {
    run_rows(context, context->variant->sigmoid, rows,
             (row_job){.y = y, .x = x, .stride = stride, .width = width});
}

void npuc_mul(npuc_context *context, float *y, const float *a, int a_stride, const float *b,
              int b_stride, int rows, int width) {
    run_rows(context, context->variant->mul, rows,
             (row_job){.y = y, .x = a, .stride = a_stride, .other = b, .other_stride = b_stride,
                       .width = width});
}

void npuc_add(npuc_context *context, float *sum, const float *a, const float *b, int rows,
              int width) {
    run_rows(context, context->variant->rms_norm, rows,
             (row_job){.sum = sum, .x = a, .other = b, .stride = width, .groups = 0, .width = width});
}

void npuc_add_rms_norm(npuc_context *context, float *sum, float *y, const float *a, const float *b,
                       const float *gamma, float epsilon, int rows, int width) {
    run_rows(context, context->variant->rms_norm, rows,
             (row_job){.y = y, .sum = sum, .x = a, .other = b, .stride = width, .weights = gamma,
                       .epsilon = epsilon, .groups = 1, .width = width});
}

void npuc_rope(npuc_context *context, float *y, const float *x, int stride, const float *cosines,
               const float *sines, int rows, int heads, int size) {
    run_rows(context, context->variant->rope, rows,
             (row_job){.y = y, .x = x, .stride = stride, .weights = cosines, .other = sines,
                       .groups = heads, .width = size});
}

void npuc_swiglu(npuc_context *context, float *y, const float *gate, int gate_stride,
                 const float *up, int up_stride, int rows, int width) {
    run_rows(context, context->variant->swiglu, rows,
             (row_job){.y = y, .x = gate, .stride = gate_stride, .other = up,
                       .other_stride = up_stride, .width = width});
}

void npuc_gather_rows(npuc_context *context, float *y, const float *table, int stride,
                      int table_rows, const int32_t *indices, int rows, int width) {
    if (!npuc_check_indices(context, indices, rows, table_rows)) return;
    for (size_t row = 0; row < (size_t)rows; row++)
        memcpy(y + row * width, table + (size_t)indices[row] * stride, width * sizeof(float));
}
