/* A planned graph, as runtime/twin/instructions.py writes it. Only npuc's own planner makes these
 * tables, from shapes that it has checked, so nothing here checks them again. */
#ifndef NPUC_TWIN_H
#define NPUC_TWIN_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define TWIN_API __declspec(dllexport)
#else
#define TWIN_API
#endif

enum { U8, S8, U16, S16, BOOL };

/* A strided view of a buffer. The last axis runs along a row, and the others count rows. */
typedef struct {
    int64_t offset, strides[4]; /* in bytes */
    int32_t buffer, type;
    /* An input's real value is (code + shift) * scale. A result's code is the floor of
     * real / scale + shift. */
    float scale, shift;
} operand;

/* Operand 0 is the result, and the comments list those after it. */
enum {
    COPY,       /* x; `depth` is the bytes in an element */
    LOOK_UP,    /* x, a table with a result for each of x's codes */
    CONVERT,    /* x */
    ADD,        /* a, b */
    SUBTRACT,   /* a, b */
    MULTIPLY,   /* a, b */
    EQUAL,      /* a, b */
    SELECT,     /* condition, a, b */
    PROBE,      /* x; the result is a byte, which is set if x has a code at an end of its range */
    MINIMUM,    /* x */
    MAXIMUM,    /* x */
    RMS_NORM,   /* x, perhaps gamma, perhaps beta; `real` is epsilon */
    LAYER_NORM, /* the same */
    SOFTMAX,    /* x; `real` is beta */
    PRODUCT,    /* see product.inc */
    ATTENTION,  /* see attention.inc */
};

enum { DROPS_A_BYTE = 1, IS_COARSE = 2, IS_FIXED_POINT = 4, IGNORES_LOWEST = 8 };

typedef struct {
    int32_t op, tasks, dims[4];
    int32_t first, operands; /* its run of the table of operands */
    int32_t depth, block, flags;
    float real;
} instruction;

typedef struct {
    int32_t instruction, part;
} task;

/* A run of tasks that do not depend on each other. */
typedef struct {
    int32_t first, tasks, is_shared;
} wave;

/* The form of a NumPy ufunc's inner loop. */
typedef void ufunc_loop(char **arrays, const intptr_t *count, const intptr_t *steps, void *data);

typedef struct {
    const instruction *instructions;
    const operand *operands;
    const task *tasks;
    const wave *waves;
    uint8_t *const *buffers;
    uint8_t *scratch;      /* for each thread in turn */
    int64_t scratch_bytes; /* of one thread */
    int64_t widest;        /* the longest row that any instruction holds whole */
    ufunc_loop *exp;
    void *exp_data;
    int64_t calls;         /* of twin_run, so that a thread can tell what it kept is stale */
    atomic_int has_probed; /* a probe has found something */
} program;

typedef void task_runner(program *plan, const task *job, int thread);

/* In kernels.c, which is built for one instruction set. */
TWIN_API task_runner twin_run_task;
/* A thread's scratch memory must have so many bytes, aligned to 64, and begin zeroed. */
TWIN_API int64_t twin_scratch_bytes(int64_t widest);

/* In engine.c. The names of this CPU's instruction sets, fastest first, and then NULL. */
TWIN_API const char *twin_variant(int index);
TWIN_API struct npuc_pool *twin_start(int threads);
TWIN_API void twin_stop(struct npuc_pool *pool);
/* Runs the waves from `first` up to `end`, or until a probe finds something. Gives the next. */
TWIN_API int twin_run(struct npuc_pool *pool, task_runner *run, program *plan, int first, int end);

#endif
