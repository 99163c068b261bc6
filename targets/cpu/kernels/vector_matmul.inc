/* One panel of a matrix product, for all rows. Part of vector.inc. */

/* With one tile of rows the product is bound by memory, and fetches this far ahead of itself. */
enum { STREAM_DISTANCE = 4096 };

static void multiply_floats(float sums[][PANEL], const float *panel, const float *x, int inputs,
                            int rows) {
    enum { VECTORS = PANEL / LANES };
    for (size_t row = 0; row < (size_t)rows; row++) {
        vec totals[VECTORS];
        UNROLLED for (int part = 0; part < VECTORS; part++) totals[part] = vec_splat(0);
        for (size_t input = 0; input < (size_t)inputs; input++) {
            vec value = vec_splat(x[row * inputs + input]);
            UNROLLED for (int part = 0; part < VECTORS; part++) {
                vec weights = vec_load(panel + input * PANEL + part * LANES);
                totals[part] = vec_fma(value, weights, totals[part]);
            }
        }
        UNROLLED for (int part = 0; part < VECTORS; part++)
            vec_store(sums[row] + part * LANES, totals[part]);
    }
}

/* Gives `multiply_blocks` constant shapes, so that its loops unroll and its sums stay in registers. */
static void multiply_tile(float sums[][PANEL], const uint8_t *panel, const block_pair *x, int blocks,
                          lookahead ahead, bool is_q4, int rows) {
#define TILE(count)                                                                 \
    case count:                                                                     \
        if (count > TILE_ROWS) break;                                               \
        if (is_q4) multiply_blocks(sums, panel, x, blocks, ahead, true, count);     \
        else multiply_blocks(sums, panel, x, blocks, ahead, false, count);          \
        break;
    switch (rows) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) }
#undef TILE
}

INLINE void add_bias(const matmul_job *job, int panel, int rows, float sums[][PANEL]) {
    int first = panel * PANEL, count = job->width - first;
    for (int at = 0; job->bias && at < smaller(count, PANEL); at += LANES) {
        vec bias = vec_load_some(job->bias + first + at, count - at);
        for (int row = 0; row < rows; row++)
            vec_store(sums[row] + at, vec_add(vec_load(sums[row] + at), bias));
    }
}

INLINE void store_rows(const matmul_job *job, int panel, size_t first_row, int rows,
                       float sums[][PANEL]) {
    int outputs = job->ending == SWIGLU ? PANEL / 2 : PANEL, first = panel * outputs;
    int count = smaller(outputs, job->width - first);
    for (int at = 0; at < count; at += LANES) {
        float *y = (float *)job->y + first_row * job->width + first + at;
        for (int row = 0; row < rows; row++, y += job->width) {
            vec value = vec_load(sums[row] + at);
            if (job->ending == SWIGLU)
                value = vec_swiglu(value, vec_load(sums[row] + PANEL / 2 + at));
            vec_store_some(y, value, count - at);
        }
    }
}

/* A panel's outputs are one block of the next product's inputs. Its padding stays zero. */
static void store_blocks(const matmul_job *job, int panel, size_t first_row, int rows,
                         float sums[][PANEL]) {
    float *all = (float *)sums, peaks[TILE_ROWS];
    if (job->ending == GELU) apply_abreast(gelu_each, all, rows * PANEL);
    for (int at = 0; job->ending == GELU_TANH && at < rows * PANEL; at += LANES)
        vec_store(all + at, vec_gelu_tanh(vec_load(all + at)));
    for (int row = 0; row < rows; row++) peaks[row] = peak_of_block(sums[row]);
    for (int row = 0; row < rows; row++) {
        size_t pair = (first_row + row) / 2 * divide_up(job->width, BLOCK) + panel;
        quantize_block((block_pair *)job->y + pair, row % 2, sums[row], peaks[row]);
    }
}

static void matmul_panel(const void *argument, int index, int thread) {
    (void)thread;
    const matmul_job job = *(const matmul_job *)argument;
    npuc_matrix matrix = job.matrix;
    const uint8_t *panel = matrix.panels + index * panel_bytes(matrix);
    bool is_q4 = matrix.format == NPUC_WEIGHTS_Q4_0;
    int blocks = divide_up(matrix.inputs, BLOCK), tiles = divide_up(job.rows, TILE_ROWS);

    /* Several tiles read the panel from the cache, and each fetches a share of the next panel: by
     * its rows, or a short last tile would only wait for memory. */
    int tile_lines = (is_q4 ? Q4_TILE_BYTES : Q8_TILE_BYTES) / CACHE_LINE;
    lookahead ahead = {(uintptr_t)panel + (tiles == 1 ? STREAM_DISTANCE : panel_bytes(matrix)), 0};
    for (int tile = 0; tile < tiles; tile++) {
        size_t first = (size_t)tile * TILE_ROWS;
        int rows = smaller(TILE_ROWS, job.rows - (int)first);
        _Alignas(CACHE_LINE) float sums[TILE_ROWS][PANEL];
        if (matrix.format == NPUC_WEIGHTS_F32) {
            const float *x = (const float *)job.x + first * matrix.inputs;
            multiply_floats(sums, (const float *)panel, x, matrix.inputs, rows);
        } else {
            const block_pair *x = (const block_pair *)job.x + first / 2 * blocks;
            ahead.lines = divide_up(tile_lines * rows, job.rows - (int)first);
            multiply_tile(sums, panel, x, blocks, ahead, is_q4, rows);
            ahead.address += (size_t)ahead.lines * blocks * CACHE_LINE;
            tile_lines -= ahead.lines;
        }
        add_bias(&job, index, rows, sums);
        if (job.ending >= GELU) store_blocks(&job, index, first, rows, sums);
        else store_rows(&job, index, first, rows, sums);
    }
}
