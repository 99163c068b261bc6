/* An adapter's two thin products. Part of vector.inc. */

/* Lanes past the matrix's `end` are zeros. Others past a row's end are the next row's. */
INLINE vec load_halves(const uint16_t *from, const uint16_t *end) {
    if (end - from >= LANES) return vec_load_f16(from);
    uint16_t lanes[LANES] = {0};
    memcpy(lanes, from, (size_t)(end - from) * sizeof *from);
    return vec_load_f16(lanes);
}

/* sums[row] += x[row] times LANES columns of matrix[depth, width], from column `at` on. */
INLINE void add_by_column(vec sums[], int count, const float *x, size_t stride,
                          const uint16_t *matrix, size_t depth, size_t width, int at) {
    for (size_t step = 0; step < depth; step++) {
        vec weights = load_halves(matrix + step * width + at, matrix + depth * width);
        EACH sums[i] = vec_fma(vec_splat(x[i * stride + step]), weights, sums[i]);
    }
}

INLINE void low_rank_tile(const low_rank_job *job, size_t first, int count) {
    const npuc_factors f = job->factors;
    float middle[LOW_RANK_ROWS][NPUC_MOST_RANK];
    vec sums[LOW_RANK_ROWS];
    for (int at = 0; at < f.rank; at += LANES) {
        EACH sums[i] = vec_splat(0);
        add_by_column(sums, count, job->x + first * job->stride, job->stride, f.down, f.inputs,
                      f.rank, at);
        EACH vec_store(middle[i] + at, sums[i]);
    }
    for (int at = 0; at < f.outputs; at += LANES) {
        vec shift = f.shift ? load_halves(f.shift + at, f.shift + f.outputs) : vec_splat(0);
        EACH sums[i] = shift;
        add_by_column(sums, count, middle[0], NPUC_MOST_RANK, f.up, f.rank, f.outputs, at);
        EACH {
            const float *base = job->base + (first + i) * job->base_stride + at;
            vec sum = vec_add(vec_load_some(base, f.outputs - at), sums[i]);
            vec_store_some(job->y + (first + i) * f.outputs + at, sum, f.outputs - at);
        }
    }
}

static void low_rank_rows(const void *argument, int task, int thread) {
    (void)thread;
    const low_rank_job *job = argument;
    int first = task * LOW_RANK_ROWS;
    if (job->rows - first >= LOW_RANK_ROWS) low_rank_tile(job, first, LOW_RANK_ROWS);
    else for (int row = first; row < job->rows; row++) low_rank_tile(job, row, 1);
}
