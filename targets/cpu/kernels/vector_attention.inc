/* Attention, one chunk of keys at a time. Part of vector.inc.
 *
 * A row's keys are numbered as if its ancestors were in the cache already, and cut into chunks by
 * that number. Each chunk is decoded into floats and gives a partial result of its own, and the
 * partials are merged in order. Nothing else affects the rounding: neither where a key is stored,
 * nor which thread took a chunk.
 */

enum { TILE_QUERIES = 6, TILE_VECTORS = REGISTERS / 8 };

/* Rows of the cache's next chunk, to be fetched while this one is worked on: one for each k. */
typedef struct {
    uintptr_t address;
    size_t stride, row_bytes;
} next_rows;

/* product[m, n] = sum over k, in order, of left[m, k] * right[k, n] */
typedef struct {
    float *product;
    const float *left, *right;
    size_t product_stride, left_stride, right_stride;
    int depth;
    next_rows ahead;
} small_product;

INLINE void multiply_registers(const small_product *p, int column, int rows, int vectors) {
    vec totals[TILE_QUERIES][TILE_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int part = 0; part < vectors; part++) totals[row][part] = vec_splat(0);
    const float *right = p->right + column;
    size_t fetched_bytes = column == 0 ? p->ahead.row_bytes : 0;
    for (int k = 0; k < p->depth; k++, right += p->right_stride) {
        /* If rows don't start on a line, the line that this skips came with the row before. */
        for (size_t at = CACHE_LINE - 1; at < fetched_bytes; at += CACHE_LINE)
            __builtin_prefetch((const void *)(p->ahead.address + k * p->ahead.stride + at), 0, 2);
        vec columns[TILE_VECTORS];
        UNROLLED for (int part = 0; part < vectors; part++)
            columns[part] = vec_load(right + part * LANES);
        UNROLLED for (int row = 0; row < rows; row++) {
            vec factor = vec_splat(p->left[row * p->left_stride + k]);
            UNROLLED for (int part = 0; part < vectors; part++)
                totals[row][part] = vec_fma(factor, columns[part], totals[row][part]);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int part = 0; part < vectors; part++)
            vec_store(p->product + row * p->product_stride + column + part * LANES,
                      totals[row][part]);
}

INLINE void multiply_columns(const small_product *p, int rows, int columns) {
    int column = 0;
    for (; column + TILE_VECTORS * LANES <= columns; column += TILE_VECTORS * LANES)
        multiply_registers(p, column, rows, TILE_VECTORS);
    for (; TILE_VECTORS > 2 && column + 2 * LANES <= columns; column += 2 * LANES)
        multiply_registers(p, column, rows, 2);
    for (; TILE_VECTORS * LANES > SUM_LANES && column < columns; column += LANES)
        multiply_registers(p, column, rows, 1);
}

/* `columns` is a multiple of SUM_LANES. */
static void multiply_small(small_product p, int rows, int columns) {
#define TILE(count) case count: multiply_columns(&p, count, columns); break;
    switch (rows) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
#undef TILE
}

/* Each query has `columns` scores. Turns those from its `first` to its `count` into weights, and
 * the rest into zeros. Fills in its partial's tail. Each step is done for all the queries before
 * the next, so that their work overlaps. */
INLINE void weigh_scores(float *scores, int queries, int columns, const int *firsts,
                         const int *counts, float *tails, size_t spacing) {
    for (int query = 0; query < queries; query++) {
        float *own = scores + query * columns;
        for (int at = 0; at < smaller(firsts[query], counts[query] - 1); at++) own[at] = -INFINITY;
        for (int at = counts[query]; at < columns; at++) own[at] = -INFINITY;
    }
    for (int query = 0; query < queries; query++) {
        float *own = scores + query * columns;
        vec peaks = vec_load(own);
        for (int at = LANES; at < columns; at += LANES) peaks = vec_max(peaks, vec_load(own + at));
        vec peak = vec_splat(tails[query * spacing + 1] = vec_largest(peaks));
        for (int at = 0; at < columns; at += LANES)
            vec_store(own + at, vec_sub(vec_load(own + at), peak));
    }
    apply_abreast(exp_each, scores, queries * columns);
    for (int query = 0; query < queries; query++)
        tails[query * spacing] = sum_of(scores + query * columns, columns);
}

/* `distance` is that of the first of these keys from the query. */
static void adjust_scores(float *scores, int end, const npuc_heads *heads, size_t head,
                          int distance) {
    int reach = heads->reach;
    if (heads->distance_bias) {
        const float *bias = heads->distance_bias + head * (2 * reach + 1) + reach;
        if (distance >= -reach && distance + end - 1 <= reach)
            add_to_row(scores, scores, bias + distance, 0, end);
        else
            for (int at = 0; at < end; at++)
                scores[at] += bias[larger(-reach, smaller(distance + at, reach))];
    }
    for (int at = 0; heads->soft_cap && at < end; at += LANES) {
        vec cap = vec_splat(heads->soft_cap);
        vec_store(scores + at, vec_mul(cap, vec_tanh(vec_div(vec_load(scores + at), cap))));
    }
}

INLINE void merge_partial(float *total, const float *next, int size) {
    float gap = next[size + 1] - total[size + 1], shrink[LANES];
    vec_store(shrink, vec_exp(vec_splat(-fabsf(gap))));
    const float *lesser = gap > 0 ? total : next, *greater = gap > 0 ? next : total;
    for (int at = 0; at < size; at += LANES)
        vec_store(total + at,
                  vec_fma(vec_load(lesser + at), vec_splat(shrink[0]), vec_load(greater + at)));
    total[size] = fmaf(lesser[size], shrink[0], greater[size]);
    total[size + 1] = greater[size + 1];
}

static void write_result(const attention_job *job, size_t row, int head, const float *total) {
    int size = job->heads.size;
    float *y = job->y + (row * job->heads.heads + head) * size;
    vec factor = vec_splat(1.0f / total[job->padded_size]);
    for (int at = 0; at < size; at += LANES)
        vec_store_some(y + at, vec_mul(vec_load(total + at), factor), size - at);
}

/* One thread's work on some rows of one KV head. Queries are numbered by row, and then by head. */
typedef struct {
    const attention_job *job;
    int kv_head, group, first_row, end_row;
    float *keys;    /* [size, CHUNK] */
    float *values;  /* [CHUNK, padded_size] */
    float *queries; /* scaled, and as far apart as partials */
    float *partials;
} attention_task;

/* How many of a row's keys lie in the chunk that begins at `start`. */
INLINE int keys_in_chunk(const attention_job *job, int row, int start) {
    return larger(0, smaller(CHUNK, job->past + job->seen[row] - start));
}

/* Where the first chunk that a row sees begins. Its partials for earlier ones mean nothing. */
INLINE int first_chunk(const attention_job *job, int row) {
    return first_seen(job, job->depths[row]) / CHUNK * CHUNK;
}

/* Decodes `count` entries, from `first` on, into the chunk's slots from `slot` on. */
static void stage(const attention_task *task, int slot, npuc_entries from, int first, int count) {
    const attention_job *job = task->job;
    size_t size = job->heads.size, head = task->kv_head * size * from.capacity;
    if (count <= 0) return;
    decode_rectangle(task->keys + slot, CHUNK, from.keys, head + first, from.capacity,
                     job->heads.keys, (int)size, count);
    decode_rectangle(task->values + (size_t)slot * job->padded_size, job->padded_size, from.values,
                     head + first * size, size, job->heads.values, count, (int)size);
}

/* Decodes the cached tokens from `start` on. Those that have left a ring are never weighed, so
 * their slots may take any finite numbers. */
static void stage_cached(const attention_task *task, int start, int count) {
    int window = task->job->heads.window, gone = larger(0, task->job->past - window - start);
    if (!window) {
        stage(task, 0, task->job->cache, start, count);
        return;
    }
    for (int slot = 0, run; slot < count; slot += run) {
        int first = slot < gone ? 0 : (start + slot) % window;
        run = smaller((slot < gone ? gone : count) - slot, window - first);
        stage(task, slot, task->job->cache, first, run);
    }
}

/* Where the keys or the values of the chunk after `start` are, if the cache has any of it. */
INLINE next_rows next_chunk(const attention_task *task, int start, bool of_keys) {
    const attention_job *job = task->job;
    size_t size = job->heads.size, capacity = job->cache.capacity, next = (size_t)start + CHUNK;
    size_t bytes = storage_bytes(of_keys ? job->heads.keys.storage : job->heads.values.storage);
    uintptr_t head = (uintptr_t)(of_keys ? job->cache.keys : job->cache.values) +
                     task->kv_head * size * capacity * bytes;
    if (next >= (size_t)job->past) return (next_rows){0};
    if (job->heads.window) next %= job->heads.window;
    if (of_keys) return (next_rows){head + next * bytes, capacity * bytes, CHUNK * bytes};
    return (next_rows){head + next * size * bytes, size * bytes, size * bytes};
}

/* The partials of these rows over the staged chunk. Each row must have a key in it. */
static void attend_to_staged(const attention_task *task, int start, int first_row, int end_row) {
    const attention_job *job = task->job;
    size_t spacing = partial_floats(job->padded_size);
    int end = (end_row - task->first_row) * task->group;
    bool is_adjusted = job->heads.distance_bias || job->heads.soft_cap;
    next_rows next_keys = next_chunk(task, start, true), next_values = next_chunk(task, start, false);
    for (int first = (first_row - task->first_row) * task->group; first < end;
         first += TILE_QUERIES) {
        int queries = smaller(TILE_QUERIES, end - first), counts[TILE_QUERIES], most = 0;
        int unseen[TILE_QUERIES];
        for (int query = 0; query < queries; query++) {
            int row = task->first_row + (first + query) / task->group;
            most = larger(most, counts[query] = keys_in_chunk(job, row, start));
            unseen[query] = first_seen(job, job->depths[row]) - start;
        }
        int columns = round_up(most, SUM_LANES);
        _Alignas(CACHE_LINE) float scores[TILE_QUERIES * CHUNK];
        float *partials = task->partials + first * spacing;
        multiply_small((small_product){scores, task->queries + first * spacing, task->keys, columns,
                                       spacing, CHUNK, job->heads.size, next_keys},
                       queries, columns);
        for (int query = 0; query < queries && is_adjusted; query++) {
            int row = task->first_row + (first + query) / task->group;
            adjust_scores(scores + query * columns, columns, &job->heads,
                          task->kv_head * task->group + (first + query) % task->group,
                          start - job->past - job->depths[row]);
        }
        weigh_scores(scores, queries, columns, unseen, counts, partials + job->padded_size, spacing);
        multiply_small((small_product){partials, scores, task->values, spacing, columns,
                                       job->padded_size, most, next_values},
                       queries, job->padded_size);
        next_keys.row_bytes = next_values.row_bytes = 0;
    }
}

/* The partials of the task's rows that have keys in the chunk that begins at `start`. */
static void attend_to_chunk(const attention_task *task, int start) {
    const attention_job *job = task->job;
    int cached = larger(0, smaller(CHUNK, job->past - start));
    stage_cached(task, start, cached);
    if (cached == CHUNK) {
        attend_to_staged(task, start, task->first_row, task->end_row);
    } else if (job->is_chain) {
        int root = task->first_row - job->depths[task->first_row];
        int first = start + cached - job->past, left = job->seen[task->end_row - 1] - first;
        stage(task, cached, job->fresh, root + first, smaller(CHUNK - cached, left));
        int first_to_see = task->first_row;
        while (first_to_see < task->end_row && !keys_in_chunk(job, first_to_see, start))
            first_to_see++;
        attend_to_staged(task, start, first_to_see, task->end_row);
    } else {
        int staged[CHUNK]; /* the row in each slot: siblings share their ancestors */
        for (int slot = cached; slot < CHUNK; slot++) staged[slot] = -1;
        for (int row = task->first_row; row < task->end_row; row++) {
            if (keys_in_chunk(job, row, start) == 0) continue;
            for (int above = row; above >= 0; above = job->parents[above]) {
                int slot = job->past + job->depths[above] - start;
                if (slot < 0 || slot >= CHUNK || staged[slot] == above) continue;
                stage(task, slot, job->fresh, above, 1);
                staged[slot] = above;
            }
            attend_to_staged(task, start, row, row + 1);
        }
    }
}

static void scale_queries(const attention_task *task) {
    const attention_job *job = task->job;
    int size = job->heads.size;
    float *scaled = task->queries;
    for (size_t row = task->first_row; row < (size_t)task->end_row; row++) {
        const float *query = job->queries + row * job->stride + task->kv_head * task->group * size;
        for (int head = 0; head < task->group; head++, query += size) {
            for (int at = 0; at < size; at += LANES)
                vec_store(scaled + at, vec_mul(vec_load_some(query + at, size - at),
                                               vec_splat(job->heads.scale)));
            scaled += partial_floats(job->padded_size);
        }
    }
}

static void attend_to_all_chunks(const attention_task *task, float *totals) {
    const attention_job *job = task->job;
    size_t spacing = partial_floats(job->padded_size), row_floats = task->group * spacing;
    int rows = task->end_row - task->first_row, most_seen = 0;
    int earliest = first_chunk(job, task->first_row);
    for (int row = task->first_row; row < task->end_row; row++) {
        most_seen = larger(most_seen, job->seen[row]);
        earliest = smaller(earliest, first_chunk(job, row));
    }

    for (int start = earliest; start < job->past + most_seen; start += CHUNK) {
        attend_to_chunk(task, start);
        for (int row = 0; row < rows; row++) {
            int first = first_chunk(job, task->first_row + row);
            if (start == first)
                memcpy(totals + row * row_floats, task->partials + row * row_floats,
                       row_floats * sizeof(float));
            if (start <= first || keys_in_chunk(job, task->first_row + row, start) == 0) continue;
            for (size_t at = row * row_floats; at < (row + 1) * row_floats; at += spacing)
                merge_partial(totals + at, task->partials + at, job->padded_size);
        }
    }
    for (int query = 0; query < rows * task->group; query++)
        write_result(job, task->first_row + query / task->group,
                     task->kv_head * task->group + query % task->group, totals + query * spacing);
}

static void attend(const void *argument, int index, int thread) {
    const attention_job *job = argument;
    int part = index % job->tasks_per_head, group = job->heads.heads / job->heads.kv_heads;
    attention_task task = {job, .kv_head = index / job->tasks_per_head, .group = group};
    task.first_row = job->is_split ? 0 : job->runs[part];
    task.end_row = job->is_split ? job->rows : job->runs[part + 1];

    size_t floats = (task.end_row - task.first_row) * group * partial_floats(job->padded_size);
    task.keys = job->scratch + thread * job->scratch_floats;
    task.values = task.keys + CHUNK * job->padded_size;
    task.queries = task.values + CHUNK * job->padded_size;
    task.partials = job->is_split ? job->partials + index * floats : task.queries + floats;
    scale_queries(&task);
    if (job->is_split) attend_to_chunk(&task, job->first_start + part * CHUNK);
    else attend_to_all_chunks(&task, task.partials + floats);
}

/* After a split job, whose partials are [kv_heads, chunks, rows, group]. */
static void merge_row(const void *argument, int row, int thread) {
    (void)thread;
    const attention_job *job = argument;
    int group = job->heads.heads / job->heads.kv_heads;
    size_t spacing = partial_floats(job->padded_size), chunk_floats = job->rows * group * spacing;
    int start = first_chunk(job, row), skipped = (start - job->first_start) / CHUNK;
    for (int head = 0; head < job->heads.heads; head++) {
        size_t first = (size_t)(head / group) * job->tasks_per_head + skipped;
        float *total = job->partials + first * chunk_floats + (row * group + head % group) * spacing;
        for (int chunk = 1; keys_in_chunk(job, row, start + chunk * CHUNK) > 0; chunk++)
            merge_partial(total, total + chunk * chunk_floats, job->padded_size);
        write_result(job, row, head, total);
    }
}
