/* The kernels of a mixture of experts. */
#include "internal.h"

void npuc_top_k(float *best, int32_t *indices, const float *scores, int rows, int width, int k) {
    for (int row = 0; row < rows; row++, best += k, indices += k, scores += width) {
        for (int next = 0; next < width; next++) {
            int place = smaller(next, k);
            for (; place > 0 && scores[next] >= best[place - 1]; place--)
                if (place < k) best[place] = best[place - 1], indices[place] = indices[place - 1];
            if (place < k) best[place] = scores[next], indices[place] = next;
        }
    }
}

void npuc_pick(npuc_context *context, float *y, const float *x, const int32_t *indices, int rows,
               int width, int slots) {
    if (!npuc_check_indices(context, indices, rows * slots, width)) return;
    for (int at = 0; at < rows * slots; at++) y[at] = x[(size_t)(at / slots) * width + indices[at]];
}

typedef struct {
    float *y;
    const float *x, *shares;
    int slots, width;
} mix_job;

static void add_share(float *restrict y, const float *restrict x, float share, size_t width) {
    size_t at = 0;
    for (; at + SUM_LANES <= width; at += SUM_LANES) /* a fixed count becomes vectors */
        for (size_t lane = 0; lane < SUM_LANES; lane++) y[at + lane] += share * x[at + lane];
    for (; at < width; at++) y[at] += share * x[at];
}

static void mix_row(const void *argument, int row, int thread) {
    (void)thread;
    const mix_job *job = argument;
    size_t width = job->width;
    memset(job->y + row * width, 0, width * sizeof(float));
    for (int slot = row * job->slots; slot < (row + 1) * job->slots; slot++)
        add_share(job->y + row * width, job->x + slot * width, job->shares[slot], width);
}

void npuc_mix(npuc_context *context, float *y, const float *x, const float *shares, int rows,
              int slots, int width) {
    npuc_pool_run(context->pool, mix_row, &(mix_job){y, x, shares, slots, width}, rows);
}

/* The slots that chose one expert are gathered into a run of rows, for an ordinary product. */
typedef struct {
    int expert, first, rows;
} expert_run;

typedef struct {
    const npuc_variant *variant;
    npuc_experts experts;
    float *y;
    const float *x;
    int slots_a_row; /* that share one row of x */
    expert_run *runs;
    int32_t *slots; /* for each gathered row */
    uint8_t *gathered;
    float *products;
    int panels; /* of one expert */
} experts_job;

/* Blocks come in pairs of rows, so each run starts at an even one. */
static uint64_t gathered_bytes(npuc_matrix matrix, uint64_t rows) {
    if (matrix.format == NPUC_WEIGHTS_F32) return rows * matrix.inputs * sizeof(float);
    return rows / 2 * npuc_blocks_bytes(2, matrix.inputs);
}

static void gather_run(const void *argument, int index, int thread) {
    (void)thread;
    const experts_job *job = argument;
    npuc_matrix matrix = job->experts.matrix;
    expert_run run = job->runs[index];
    for (int row = run.first; row < run.first + run.rows; row++) {
        const float *x = job->x + (size_t)(job->slots[row] / job->slots_a_row) * matrix.inputs;
        if (matrix.format == NPUC_WEIGHTS_F32)
            memcpy(job->gathered + gathered_bytes(matrix, row), x, matrix.inputs * sizeof *x);
        else /* with a stride of 0, x is every row */
            job->variant->quantize_rows(
                &(row_job){.y = job->gathered, .x = x, .width = matrix.inputs}, row, row + 1);
    }
}

static void multiply_run(const void *argument, int task, int thread) {
    const experts_job *job = argument;
    expert_run run = job->runs[task / job->panels];
    npuc_matrix own = job->experts.matrix;
    own.outputs = job->panels * PANEL;
    own.panels += run.expert * npuc_matrix_bytes(own);
    size_t width = job->experts.width;
    bool is_gated = job->experts.is_gated;
    float *products = job->products + run.first * width;
    const void *x = job->gathered + gathered_bytes(own, run.first);
    matmul_job product = {products, x, own, NULL, run.rows, width, is_gated ? SWIGLU : STORE};
    int panel = task % job->panels, outputs = is_gated ? PANEL / 2 : PANEL, first = panel * outputs;
    job->variant->matmul_panel(&product, panel, thread);
    for (int row = 0; row < run.rows; row++)
        memcpy(job->y + job->slots[run.first + row] * width + first, products + row * width + first,
               smaller(outputs, width - first) * sizeof(float));
}

/* Gives the number of runs. `ends` has room for a number for each expert. */
static int sort_slots(experts_job *job, int32_t *ends, const int32_t *indices, int count) {
    int runs = 0, next = 0;
    memset(ends, 0, job->experts.count * sizeof *ends);
    for (int slot = 0; slot < count; slot++) ends[indices[slot]]++;
    for (int expert = 0; expert < job->experts.count; expert++) {
        int rows = ends[expert];
        if (rows) job->runs[runs++] = (expert_run){expert, next, rows};
        ends[expert] = next;
        next += round_up(rows, 2);
    }
    for (int slot = 0; slot < count; slot++) job->slots[ends[indices[slot]]++] = slot;
    return runs;
}

void npuc_indexed_matmul(npuc_context *context, float *y, const float *x, bool is_by_slot,
                         const int32_t *indices, npuc_experts experts, int rows, int slots) {
    int count = rows * slots, most_runs = smaller(count, experts.count);
    if (!count || !npuc_check_indices(context, indices, count, experts.count)) return;
    uint64_t room = round_up(count + most_runs, 2), gathered = gathered_bytes(experts.matrix, room);
    uint64_t bytes = gathered + room * experts.width * sizeof(float) +
                     (room + experts.count) * sizeof(int32_t) + most_runs * sizeof(expert_run);
    uint8_t *memory = npuc_workspace(context, bytes < PTRDIFF_MAX ? bytes : PTRDIFF_MAX);
    if (!memory) return;
    experts_job job = {context->variant, experts, y, x, is_by_slot ? 1 : slots, .gathered = memory,
                       .products = (float *)(memory + gathered),
                       .panels = experts.matrix.outputs / experts.count / PANEL};
    job.slots = (int32_t *)(job.products + room * experts.width);
    job.runs = (expert_run *)(job.slots + room);
    int runs = sort_slots(&job, (int32_t *)(job.runs + most_runs), indices, count);
    if (rows > 1) npuc_pool_run(context->pool, gather_run, &job, runs);
    else for (int run = 0; run < runs; run++) gather_run(&job, run, 0); /* sooner than threads */
    npuc_pool_run(context->pool, multiply_run, &job, runs * job.panels);
}
