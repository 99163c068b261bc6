/* The CPU's kernels, and the context that they run in.
 *
 * Every kernel keeps three promises. A row's result does not depend on the other rows of the call,
 * on the number of threads, or on the instruction set: all give the same bits. That needs
 * -ffp-contract=off, and no -ffast-math.
 *
 * Matrices are row-major. A `stride` is the distance between rows, in elements; results are dense.
 * Results may not overlap operands. No pointer needs more than its element's alignment. A kernel
 * trusts its sizes, which libnpuc checks first, and checks the indices that it reads from memory.
 */
#ifndef NPUC_KERNELS_H
#define NPUC_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- Contexts ---- */

/* A pool of threads and a choice of instruction set. One caller may use it at a time. */
typedef struct npuc_context npuc_context;

typedef enum {
    NPUC_OK = 0,
    NPUC_OUT_OF_MEMORY = 1,
    NPUC_BAD_INDEX = 2,  /* a token, position or row number is out of range */
    NPUC_BAD_EXTENT = 3, /* more rows or cache entries than the buffers hold */
    NPUC_BAD_TREE = 4,   /* a row's parent does not come before it */
} npuc_status;

enum { NPUC_MAX_THREADS = 256 };

/* The name of the index-th instruction set that this CPU can run, fastest first; NULL past them. */
const char *npuc_variant_name(int index);

/* `threads` counts the caller's. A NULL `variant` is the fastest. Returns NULL if this CPU cannot
 * run the variant, or the threads cannot be started. */
npuc_context *npuc_context_create(int threads, const char *variant);
void npuc_context_destroy(npuc_context *context);

/* A kernel that is given bad values does nothing and records why. This returns the first such
 * status since the last call, and clears it. */
npuc_status npuc_take_status(npuc_context *context);
void npuc_fail(npuc_context *context, npuc_status status);

/* ---- Stored numbers ---- */

typedef enum { NPUC_F32, NPUC_F16, NPUC_U8, NPUC_U16, NPUC_S8, NPUC_S16 } npuc_storage;

/* For the integers, real = scale * (code + offset). Encoding rounds to even, and saturates. */
typedef struct {
    npuc_storage storage;
    float scale, offset;
} npuc_encoding;

size_t npuc_storage_bytes(npuc_storage storage);

void npuc_encode(npuc_context *context, void *codes, npuc_encoding encoding,
                 const float *x, int stride, int rows, int width);

/* y = the real values of `codes`, plus `bias[width]` unless that is NULL. */
void npuc_decode(npuc_context *context, float *y, const void *codes,
                 npuc_encoding encoding, const float *bias, int rows, int width);

/* ---- Matrix products ---- */

typedef enum { NPUC_WEIGHTS_Q8_0, NPUC_WEIGHTS_Q4_0, NPUC_WEIGHTS_F32 } npuc_format;

/* A matrix [outputs, inputs], packed into panels as docs/reference/cpu-kernels.md describes. */
typedef struct {
    const uint8_t *panels;
    npuc_format format;
    int outputs, inputs;
} npuc_matrix;

enum { NPUC_PANEL = 32 };

uint64_t npuc_matrix_bytes(npuc_matrix matrix);
uint64_t npuc_blocks_bytes(int rows, int width);

/* Rounds rows to 8-bit blocks, the operand of a Q8_0 or Q4_0 product. */
void npuc_quantize_rows(npuc_context *context, void *blocks, const float *x, int stride,
                        int rows, int width);

/* y[rows, outputs] = x * matrix^T, plus `bias` unless that is NULL. `x` is blocks, or dense floats
 * for an F32 matrix. */
void npuc_matmul(npuc_context *context, float *y, const void *x, npuc_matrix matrix,
                 const float *bias, int rows);

/* What npuc_matmul, then npuc_gelu or npuc_gelu_tanh, and then npuc_quantize_rows would give. */
void npuc_matmul_gelu(npuc_context *context, void *blocks, const void *x, npuc_matrix matrix,
                      const float *bias, bool uses_tanh, int rows);

/* y[rows, width] = silu(x * gate^T) * (x * up^T). The matrix's rows are 16 of gate, 16 of up, and
 * so on in turn. */
void npuc_matmul_swiglu(npuc_context *context, float *y, const void *x,
                        npuc_matrix matrix, int rows, int width);

/* y[rows, inputs] = the rows of the matrix that `tokens` names. */
void npuc_embedding(npuc_context *context, float *y, npuc_matrix table,
                    const int32_t *tokens, int rows);

enum { NPUC_MOST_RANK = 256 };

/* In float16: down[inputs, rank], up[rank, outputs], and shift[outputs], which may be NULL. */
typedef struct {
    const uint16_t *down, *up, *shift;
    int inputs, rank, outputs;
} npuc_factors;

/* y = base + (x * down) * up + shift. */
void npuc_low_rank(npuc_context *context, float *y, const float *base, int base_stride,
                   const float *x, int stride, npuc_factors factors, int rows);

/* ---- Experts ---- */

/* Each row's k largest scores, largest first, and their indices. Of equals, the later is first. */
void npuc_top_k(float *best, int32_t *indices, const float *scores, int rows, int width, int k);

/* y[row, slot] = x[row, indices[row, slot]]. */
void npuc_pick(npuc_context *context, float *y, const float *x, const int32_t *indices, int rows,
               int width, int slots);

/* So many matrices, one after another, each with `width` outputs in whole panels. If it
 * `is_gated`, each is as npuc_matmul_swiglu takes it. */
typedef struct {
    npuc_matrix matrix;
    int count, width;
    bool is_gated;
} npuc_experts;

/* y[row, slot] is what npuc_matmul or npuc_matmul_swiglu would give with the matrix that
 * indices[row, slot] names, for the floats x[row], or x[row, slot] if x `is_by_slot`. */
void npuc_indexed_matmul(npuc_context *context, float *y, const float *x, bool is_by_slot,
                         const int32_t *indices, npuc_experts experts, int rows, int slots);

/* y[row] = the sum of x[row, slot] * shares[row, slot], in the order of the slots. */
void npuc_mix(npuc_context *context, float *y, const float *x, const float *shares, int rows,
              int slots, int width);

/* ---- Rows ---- */

/* Normalizes each of a row's `groups` runs of `width`. `gamma[width]` may be NULL. */
void npuc_rms_norm(npuc_context *context, float *y, const float *x, int stride,
                   const float *gamma, float epsilon, int rows, int groups, int width);

/* The same, less each run's mean, and then plus `beta[width]`, which may be NULL. */
void npuc_layer_norm(npuc_context *context, float *y, const float *x, int stride,
                     const float *gamma, const float *beta, float epsilon, int rows,
                     int groups, int width);

/* GELU, its approximation by tanh, and tanh itself, of each element. */
void npuc_gelu(npuc_context *context, float *y, const float *x, int stride, int rows,
               int width);
void npuc_gelu_tanh(npuc_context *context, float *y, const float *x, int stride, int rows,
                    int width);
void npuc_tanh(npuc_context *context, float *y, const float *x, int stride, int rows,
               int width);

void npuc_add(npuc_context *context, float *sum, const float *a, const float *b, int rows,
              int width);

void npuc_sigmoid(npuc_context *context, float *y, const float *x, int stride, int rows,
                  int width);

/* With a `b_stride` of 0, one row of b serves for all. */
void npuc_mul(npuc_context *context, float *y, const float *a, int a_stride,
              const float *b, int b_stride, int rows, int width);

/* sum = a + b, and y = rms_norm(sum). */
void npuc_add_rms_norm(npuc_context *context, float *sum, float *y, const float *a,
                       const float *b, const float *gamma, float epsilon, int rows,
                       int width);

/* Turns each head's pairs (i, i + size / 2) by the angles in cosines and sines [rows, size / 2]. */
void npuc_rope(npuc_context *context, float *y, const float *x, int stride,
               const float *cosines, const float *sines, int rows, int heads, int size);

/* y = silu(gate) * up. */
void npuc_swiglu(npuc_context *context, float *y, const float *gate, int gate_stride,
                 const float *up, int up_stride, int rows, int width);

/* y[row] = table[indices[row]], for a table of `table_rows` rows. */
void npuc_gather_rows(npuc_context *context, float *y, const float *table, int stride,
                      int table_rows, const int32_t *indices, int rows, int width);

/* ---- Attention ---- */

/* Keys [heads, size, capacity] and values [heads, capacity, size]: a layer's cache, or a step's new
 * entries for it. */
typedef struct {
    const void *keys, *values;
    int capacity;
} npuc_entries;

/* Which of the step's new entries a row sees. */
typedef enum {
    NPUC_SEES_ANCESTORS, /* and itself */
    NPUC_SEES_TEXT,      /* the rows from its root to the next root */
    NPUC_SEES_NONE,
} npuc_sight;

typedef struct {
    int heads, kv_heads, size;
    float scale;
    npuc_encoding keys, values;
    /* Unless 0, a row sees only so many tokens, and the cache has token i at i % window. */
    int window;
    npuc_sight sight;
    /* Unless 0, each scaled score s becomes soft_cap * tanh(s / soft_cap). */
    float soft_cap;
    /* Unless NULL, [heads, 2 * reach + 1]: what to add to the score of a key that comes from
     * -reach to reach tokens after the query. Its ends serve all greater distances. */
    const float *distance_bias;
    int reach;
    /* Unless NULL, how many of the rows after it each row sees too. They must be in one line. */
    const int32_t *ahead;
} npuc_heads;

/* Encodes x[rows, heads, size] as the cache holds keys, or values. */
void npuc_cache_entries(npuc_context *context, void *entries, int capacity,
                        npuc_encoding encoding, bool are_keys, const float *x, int stride,
                        int rows, int heads, int size);

/* y[rows, heads, size]. Each row attends to the first `past` entries of the cache, and then to what
 * it sees of `fresh`. A root's parent is -1; with NPUC_SEES_NONE there are no parents. The result
 * has the same bits whether an ancestor is in `fresh` or already in the cache, and wherever in the
 * step a text begins. */
void npuc_attention(npuc_context *context, float *y, const float *queries, int stride,
                    npuc_entries cache, npuc_entries fresh, const int32_t *parents,
                    npuc_heads heads, int rows, int past);

/* ---- State ----
 * Each computes y for all its rows, and writes to `next` the state after the first `kept`. */

/* y[row] is the sum over taps[history + 1, width], on the rows of past[history, width] and then x. */
void npuc_conv(npuc_context *context, float *y, float *next, const float *x, int stride,
               const float *taps, const float *past, int kept, int rows, int history,
               int width);

typedef struct {
    const float *first;
    int stride;
} npuc_rows;

/* The operands of `llm.delta_rule`, which docs/reference/ops.md defines. */
typedef struct {
    npuc_rows query, key, value, strength, pace;
    const float *log_rates, *gain, *levels;
    float epsilon;
    int key_heads, heads, key_size, size;
} npuc_delta;

/* y[rows, heads, size], from the state past[heads, key_size, size]. */
void npuc_delta_rule(npuc_context *context, float *y, float *next, const npuc_delta *rule,
                     const float *past, int kept, int rows);

/* ---- Anything else ----
 * Plain loops on one thread, for the rare op that the NPU refuses. POW, EXP and SIGMOID use the C
 * library, whose last bit may differ between systems. */

typedef enum {
    NPUC_COPY, NPUC_NEG, NPUC_SQRT, NPUC_RSQRT, NPUC_EXP, NPUC_SIGMOID, /* of a */
    NPUC_ADD, NPUC_SUB, NPUC_MUL, NPUC_DIV, NPUC_POW, NPUC_MAXIMUM,     /* of a and b */
    NPUC_SUM, NPUC_MEAN, NPUC_MAX,                                      /* of a, along the depth */
    NPUC_DOT,                                                           /* of a and b, along it */
} npuc_operation;

enum { NPUC_MAX_RANK = 8 };

/* The result's sizes, and then the depth that is reduced. Each operand has a stride for each. */
typedef struct {
    int rank;
    size_t sizes[NPUC_MAX_RANK + 1], a_strides[NPUC_MAX_RANK + 1], b_strides[NPUC_MAX_RANK + 1];
} npuc_loops;

void npuc_strided(npuc_operation operation, float *y, const float *a, const float *b,
                  const npuc_loops *loops);

/* Each row of y is a's row, and then b's. */
void npuc_concat(float *y, const float *a, size_t a_width, const float *b, size_t b_width,
                 size_t rows);

#endif
