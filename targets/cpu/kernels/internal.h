/* What the kernels share. A kernel divides its job into tasks, and a variant (one for each
 * instruction set) does the arithmetic of a task. */
#ifndef NPUC_INTERNAL_H
#define NPUC_INTERNAL_H

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "npuc_kernels.h"
#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

enum {
    CACHE_LINE = 64,
    BLOCK = 32, /* inputs that share a scale */
    PANEL = NPUC_PANEL, /* outputs whose weights are stored together */
    /* One block of one panel: a float16 scale for each output, and then the codes. */
    SCALE_BYTES = PANEL * 2,
    Q8_TILE_BYTES = SCALE_BYTES + PANEL * BLOCK,
    Q4_TILE_BYTES = SCALE_BYTES + PANEL * BLOCK / 2,
    /* Sums run in this many lanes on every instruction set, so that they round alike. */
    SUM_LANES = 16,
    /* Attention takes a row's keys in chunks that start at multiples of this. */
    CHUNK = 64,
};

/* One block of two rows, interleaved by eight codes as Arm's matrix instruction wants them. */
typedef struct {
    int8_t codes[BLOCK / 8][2][8];
    float scales[2];
    int32_t offsets[2]; /* -128 * the sum of the codes: x86 multiplies by weights + 128 */
} block_pair;

/* Memory to fetch while computing: `lines` cache lines for each turn of a kernel's loop. */
typedef struct {
    uintptr_t address;
    int lines;
} lookahead;

/* What a product does with its sums. After a GELU, it stores blocks. */
typedef enum { STORE, SWIGLU, GELU, GELU_TANH } matmul_ending;

typedef struct {
    void *y;
    const void *x;
    npuc_matrix matrix;
    const float *bias;
    int rows, width;
    matmul_ending ending;
} matmul_job;

enum { LOW_RANK_ROWS = 4 }; /* in a task */

typedef struct {
    float *y;
    const float *base, *x;
    int base_stride, stride, rows;
    npuc_factors factors;
} low_rank_job;

/* The operands of any kernel that works row by row. Each uses those that it needs. */
typedef struct {
    void *y;
    float *sum;
    const void *x;
    const float *other, *weights;
    int stride, other_stride, groups, width;
    float epsilon;
    npuc_encoding encoding;
} row_job;

typedef void row_kernel(const row_job *job, int first, int end);

typedef struct {
    float *y;
    const float *queries;
    int stride, rows, past;
    npuc_entries cache, fresh;
    npuc_heads heads;
    const int32_t *parents;
    int32_t *depths; /* how many ancestors each row has */
    int32_t *seen;   /* how many of the fresh entries it sees */
    bool is_chain;   /* whether each task's rows follow one another in one text */
    int padded_size;
    /* A task is one KV head with a run of rows and all their chunks or, if `is_split`, with all
     * rows and one chunk. Then `partials` has a result for each chunk, to be merged afterwards. */
    bool is_split;
    int32_t *runs; /* where each begins, and where the last ends */
    int tasks_per_head;
    int first_start; /* of the first chunk that any row sees */
    float *partials, *scratch;
    size_t scratch_floats; /* for each thread */
} attention_job;

typedef struct {
    float *y, *next;
    const float *x, *taps, *past;
    int stride, kept, rows, history, width, task_channels;
} conv_job;

typedef struct {
    float *y, *next;
    const float *past;
    const npuc_delta *rule;
    int kept, rows;
    float *scratch;
    size_t scratch_floats; /* for each thread */
} delta_job;

typedef struct {
    const char *name;
    npuc_task *matmul_panel, *attend, *merge_row, *convolve, *follow_head, *low_rank;
    row_kernel *quantize_rows, *rms_norm, *rope, *swiglu, *encode, *decode;
    row_kernel *layer_norm, *gelu, *gelu_tanh, *tanh, *sigmoid, *mul;
} npuc_variant;

extern const npuc_variant npuc_portable, npuc_avx2, npuc_avx512, npuc_avx512_vnni;
extern const npuc_variant npuc_neon_dot, npuc_neon_i8mm;

struct npuc_context {
    const npuc_variant *variant;
    npuc_pool *pool;
    int threads;
    npuc_status status;
    void *workspace;
    size_t workspace_bytes;
};

/* Memory aligned to a cache line, good until the next call. NULL, with the status set, if none. */
void *npuc_workspace(npuc_context *context, size_t bytes);

/* Whether all of `indices` are in [0, limit). If not, the status is set. */
bool npuc_check_indices(npuc_context *context, const int32_t *indices, int count, int limit);

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int count, int unit) { return (count + unit - 1) / unit; }
INLINE int round_up(int count, int unit) { return divide_up(count, unit) * unit; }

INLINE size_t storage_bytes(npuc_storage storage) {
    return storage == NPUC_F32 ? 4 : storage == NPUC_U8 || storage == NPUC_S8 ? 1 : 2;
}

INLINE size_t panel_bytes(npuc_matrix matrix) {
    if (matrix.format == NPUC_WEIGHTS_F32) return (size_t)matrix.inputs * PANEL * sizeof(float);
    size_t tile = matrix.format == NPUC_WEIGHTS_Q8_0 ? Q8_TILE_BYTES : Q4_TILE_BYTES;
    return (size_t)divide_up(matrix.inputs, BLOCK) * tile;
}

/* A query's result over some keys: the weighted values, then the sum of the weights, and the
 * largest score, to which the weights are relative. */
INLINE size_t partial_floats(int padded_size) { return (size_t)padded_size + SUM_LANES; }

/* The first token that a row with so many ancestors sees. */
INLINE int first_seen(const attention_job *job, int depth) {
    return job->heads.window ? larger(0, job->past + depth + 1 - job->heads.window) : 0;
}

INLINE void fetch_ahead(lookahead *ahead) {
    for (int line = 0; line < ahead->lines; line++, ahead->address += CACHE_LINE)
        __builtin_prefetch((const void *)ahead->address, 0, 3);
}

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* For finite values. The product moves the exponent, and normalizes subnormal halves. */
INLINE float float_from_half(uint16_t half) {
    float magnitude = float_from_bits((uint32_t)(half & 0x7FFF) << 13) * 0x1p112f;
    return float_from_bits(bits_of_float(magnitude) | (uint32_t)(half & 0x8000) << 16);
}

/* For values within float16's range. Rounds to even. */
INLINE uint16_t half_from_float(float value) {
    uint32_t sign = bits_of_float(value) >> 16 & 0x8000, bits = bits_of_float(fabsf(value));
    if (fabsf(value) < 0x1p-14f) /* floats from 0.5 up are as far apart as subnormal halves */
        return (uint16_t)(sign | (bits_of_float(fabsf(value) + 0.5f) & 0x7FF));
    bits += 0xFFF + (bits >> 13 & 1);
    return (uint16_t)(sign | ((bits >> 13) - (112 << 10)));
}

#endif
