/* A bundle's table of kernel calls, which docs/reference/cpu-kernels.md describes.
 *
 * The table may be a stranger's. Once it has been read, no call in it can reach outside its
 * function's memory: every tensor lies within its region, and every call's tensors have the types
 * and shapes of its kernel's signature. Indices and counts that are data are checked as it runs. */
#ifndef NPUC_CPU_TABLE_H
#define NPUC_CPU_TABLE_H

#include "kernels/npuc_kernels.h"
#include "system/json.h"
#include "system/system.h"

#define CPU_TABLE "cpu/calls.json"

/* With these limits, no product of sizes that a kernel forms overflows an int. */
enum { MOST_ELEMENTS = 1 << 29, LONGEST_MATRIX_SIDE = 1 << 24, MOST_OPERANDS = 12 };

typedef enum {
    /* The values before these are npuc_storage's. */
    TYPE_INT32 = NPUC_S16 + 1,
    TYPE_BLOCKS,
    TYPE_MATRIX, /* the first of npuc_format's, in its order */
} TensorType;

/* A function's ports follow these: its inputs, and then its outputs. */
enum { REGION_WEIGHTS, REGION_ARENA, REGION_PORTS };

typedef struct {
    int type;
    float scale, offset;
    int rank, shape[NPUC_MAX_RANK];
    int rows, width, stride; /* in elements */
    int region;
    size_t start, bytes;
} Tensor;

typedef struct Call Call;

typedef struct {
    const char *name;
    /* Its results, "=", and its operands, as in "f:rw = f:rw* f:w?". table.c explains them. */
    const char *signature;
    /* `at` has the address of each result and operand, or NULL for one that is left out. */
    void (*run)(npuc_context *context, const Call *call, void *const *at, int rows);
    /* Reads the options, and says whether the call keeps any rules that a signature can't state. */
    bool (*read)(Call *call, const Json *options);
    const char *options[5]; /* all that it understands */
} Kernel;

/* Ends with a NULL name. Of several with one name, a call takes the first that it fits. */
extern const Kernel KERNELS[];

typedef void RouterWatcher(const int32_t *indices, int rows, int slots);
extern _Thread_local RouterWatcher *router_watcher;

struct Call {
    const Kernel *kernel;
    const Tensor *tensors[MOST_OPERANDS]; /* in the signature's order */
    int count;
    const Tensor *live;       /* if any, an integer that says how many of the rows to compute */
    int sizes['z' - 'a' + 1]; /* what the signature's letters stand for */
    /* What `read` found. */
    float number;
    int choice;
    const void *more;
};

#define SIZE(call, letter) ((call)->sizes[(letter) - 'a'])

typedef struct {
    const char *name;
    int inputs, ports;
    size_t *region_bytes;
    uint8_t **regions; /* for the executor to fill in */
    Call *calls;
    int call_count;
} CpuFunction;

typedef struct {
    CpuFunction *functions;
    int function_count;
    size_t arena_bytes; /* the most that any function needs */
} CpuTable;

CpuTable table_read(Mapping text, size_t weight_bytes);

#endif
