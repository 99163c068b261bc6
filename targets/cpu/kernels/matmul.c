/* The kernels that read packed weights. */
#include "internal.h"

uint64_t npuc_matrix_bytes(npuc_matrix matrix) {
    return (uint64_t)divide_up(matrix.outputs, PANEL) * panel_bytes(matrix);
}

uint64_t npuc_blocks_bytes(int rows, int width) {
    return (uint64_t)divide_up(rows, 2) * divide_up(width, BLOCK) * sizeof(block_pair);
}

static void multiply(npuc_context *context, matmul_job job) {
    if (job.rows > 0)
        npuc_pool_run(context->pool, context->variant->matmul_panel, &job,
                      divide_up(job.matrix.outputs, PANEL));
}

void npuc_matmul(npuc_context *context, float *y, const void *x, npuc_matrix matrix,
                 const float *bias, int rows) {
    multiply(context, (matmul_job){y, x, matrix, bias, rows, matrix.outputs, STORE});
}

void npuc_matmul_gelu(npuc_context *context, void *blocks, const void *x, npuc_matrix matrix,
                      const float *bias, bool uses_tanh, int rows) {
    matmul_ending ending = uses_tanh ? GELU_TANH : GELU;
    multiply(context, (matmul_job){blocks, x, matrix, bias, rows, matrix.outputs, ending});
}

void npuc_matmul_swiglu(npuc_context *context, float *y, const void *x, npuc_matrix matrix,
                        int rows, int width) {
    multiply(context, (matmul_job){y, x, matrix, NULL, rows, width, SWIGLU});
}

void npuc_low_rank(npuc_context *context, float *y, const float *base, int base_stride,
                   const float *x, int stride, npuc_factors factors, int rows) {
    low_rank_job job = {y, base, x, base_stride, stride, rows, factors};
    npuc_pool_run(context->pool, context->variant->low_rank, &job, divide_up(rows, LOW_RANK_ROWS));
}

static void decode_block(float y[BLOCK], const uint8_t *tile, bool is_q8, int output) {
    const uint8_t *codes = tile + SCALE_BYTES + output * 4;
    float scale = float_from_half(((const uint16_t *)tile)[output]);
    int8_t numbers[BLOCK];
    UNROLLED for (int group = 0; group < BLOCK / 4; group++) {
        uint32_t four;
        memcpy(&four, codes + (is_q8 ? group : group / 2) * PANEL * 4, 4);
        if (!is_q8) four = (group % 2 ? four : four << 4) & 0xF0F0F0F0; /* 16 * the code */
        memcpy(numbers + group * 4, &four, 4);
    }
    for (int at = 0; at < BLOCK; at++) y[at] = (is_q8 ? scale : scale / 16) * numbers[at];
}

typedef struct {
    float *y;
    npuc_matrix table;
    const int32_t *tokens;
} embedding_job;

static void embed_row(const void *argument, int row, int thread) {
    (void)thread;
    const embedding_job *job = argument;
    npuc_matrix table = job->table;
    int token = job->tokens[row];
    const uint8_t *panel = table.panels + (size_t)(token / PANEL) * panel_bytes(table);
    float *y = job->y + (size_t)row * table.inputs;
    bool is_q8 = table.format == NPUC_WEIGHTS_Q8_0;
    if (table.format == NPUC_WEIGHTS_F32) {
        for (int input = 0; input < table.inputs; input++)
            y[input] = ((const float *)panel)[input * PANEL + token % PANEL];
        return;
    }
    for (int first = 0; first < table.inputs; first += BLOCK) {
        float block[BLOCK];
        decode_block(block, panel, is_q8, token % PANEL);
        memcpy(y + first, block, smaller(BLOCK, table.inputs - first) * sizeof(float));
        panel += is_q8 ? Q8_TILE_BYTES : Q4_TILE_BYTES;
    }
}

void npuc_embedding(npuc_context *context, float *y, npuc_matrix table, const int32_t *tokens,
                    int rows) {
    if (npuc_check_indices(context, tokens, rows, table.outputs))
        npuc_pool_run(context->pool, embed_row, &(embedding_job){y, table, tokens}, rows);
}
