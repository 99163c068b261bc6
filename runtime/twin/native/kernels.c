/* The twin's kernels, built once for each instruction set that is used.
 *
 * Each gives the very codes of its op in dialects/qnn/semantics, by doing the same operations in
 * the same precision. So build with -ffp-contract=off, and never with -ffast-math. */
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "twin.h"

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline)) /* which keeps the build short */
#define UNROLLED _Pragma("GCC unroll 8")

#include "vectors.inc"

enum {
    RUN = 2048,       /* elements that an elementwise op takes at a time */
    ROWS = 128,       /* of a product at a time, */
    COLUMNS = 64,     /* by so many columns, */
    DEPTH = 256,      /* with so many terms in 32 bits: 256 * 32768 * 255 < 2^31 */
    QUERIES = 32,     /* rows of attention at a time */
    ROW_PADDING = 96, /* lets a row be rounded up, and keeps rows off each other's cache sets */
};

/* The start of a thread's scratch memory. */
typedef struct {
    int32_t panel[DEPTH / 2][COLUMNS];
    double sums[ROWS + 2][COLUMNS];
    /* Which block of which product's rows `left` holds, and which of them differ from the last. */
    const instruction *packed;
    int64_t packed_call;
    int packed_block, distinct;
    uint8_t is_repeat[ROWS];
} __attribute__((aligned(64))) workspace;

typedef struct {
    program *plan;
    workspace *space;
    int64_t stride; /* between rows of the following, in elements */
    float *reals;   /* 3 rows */
    int16_t *left;  /* ROWS + 2 rows */
    uint16_t *scores; /* QUERIES + 1 rows */
} context;

static int64_t stride_for(int64_t widest) {
    return (widest < RUN ? RUN : widest + 63) / 64 * 64 + ROW_PADDING;
}

int64_t twin_scratch_bytes(int64_t widest) {
    return (int64_t)sizeof(workspace) + stride_for(widest) * (3 * 4 + (ROWS + QUERIES + 3) * 2);
}

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int rounded_up(int count, int unit) { return (count + unit - 1) / unit * unit; }
INLINE int rows_of(const instruction *op) { return op->dims[0] * op->dims[1] * op->dims[2]; }
INLINE int bytes_of(const operand *x) { return x->type == U16 || x->type == S16 ? 2 : 1; }
INLINE bool is_signed(const operand *x) { return x->type == S8 || x->type == S16; }
INLINE int lowest_of(const operand *x) { return is_signed(x) ? -(1 << (8 * bytes_of(x) - 1)) : 0; }
INLINE int highest_of(const operand *x) { return lowest_of(x) + (1 << 8 * bytes_of(x)) - 1; }

INLINE const operand *operands_of(const context *c, const instruction *op) {
    return c->plan->operands + op->first;
}

INLINE uint8_t *start_of(const context *c, const operand *x) {
    return c->plan->buffers[x->buffer] + x->offset;
}

INLINE uint8_t *row_of(const context *c, const instruction *op, const operand *x, unsigned row) {
    if (row < (unsigned)op->dims[2]) return start_of(c, x) + row * x->strides[2];
    unsigned outer = row / op->dims[2];
    return start_of(c, x) + row % op->dims[2] * x->strides[2] +
           outer % op->dims[1] * x->strides[1] + outer / op->dims[1] * x->strides[0];
}

/* The first of `count` items that falls to this part of the instruction. */
INLINE int share(const instruction *op, int part, int count) {
    return (int)((int64_t)count * part / op->tasks);
}

#include "rows.inc"

#include "product.inc"

#include "attention.inc"

void twin_run_task(program *plan, const task *job, int thread) {
    context c = {plan, (workspace *)(plan->scratch + thread * plan->scratch_bytes)};
    c.stride = stride_for(plan->widest);
    c.reals = (float *)(c.space + 1);
    c.left = (int16_t *)(c.reals + 3 * c.stride);
    c.scores = (uint16_t *)(c.left + (ROWS + 2) * c.stride);
    const instruction *op = plan->instructions + job->instruction;
    if (op->op == ATTENTION) run_attention(&c, op, job->part);
    else if (op->op == PRODUCT) run_product(&c, op, job->part);
    else if (op->op >= MINIMUM) run_by_rows(&c, op, job->part);
    else run_by_elements(&c, op, job->part);
}
