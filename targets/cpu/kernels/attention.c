/* Attention over a cache and a tree of new rows. vector_attention.inc has the arithmetic. */
#include "internal.h"

enum {
    /* Up to this many rows, threads share out the chunks: there are too few heads to go round. */
    MOST_SPLIT_ROWS = 16,
    /* Rows that share the work of decoding a chunk to floats. */
    TASK_ROWS = 32,
    /* More may when all of them see the same keys, since the tasks are then of one size. */
    TEXT_TASK_ROWS = 96,
};

typedef struct {
    const npuc_variant *variant;
    uint8_t *entries;
    int capacity, rows, heads;
    bool are_keys;
    row_job first_head;
    uint8_t *scratch; /* for each thread, a head's keys before they are transposed */
} entries_job;

INLINE void transpose(uint8_t *to, int capacity, const uint8_t *from, int rows, int size,
                      size_t bytes) {
    for (size_t element = 0; element < (size_t)size; element++) {
        uint8_t *line = to + element * capacity * bytes;
        const uint8_t *column = from + element * bytes;
        _Pragma("GCC unroll 8") for (size_t row = 0; row < (size_t)rows; row++)
            memcpy(line + row * bytes, column + row * size * bytes, bytes);
    }
}

static void make_some_entries(const void *argument, int task, int thread) {
    const entries_job *job = argument;
    row_job part = job->first_head;
    size_t first = (size_t)task * TASK_ROWS, bytes = storage_bytes(part.encoding.storage);
    int size = part.width, rows = smaller(TASK_ROWS, job->rows - (int)first);
    uint8_t *scratch = job->scratch + (size_t)thread * TASK_ROWS * size * bytes;
    for (size_t head = 0; head < (size_t)job->heads; head++) {
        uint8_t *entries = job->entries + head * size * job->capacity * bytes;
        part.x = (const float *)job->first_head.x + first * part.stride + head * size;
        part.y = job->are_keys ? scratch : entries + first * size * bytes;
        job->variant->encode(&part, 0, rows);
        if (!job->are_keys) continue;
        if (bytes == 1) transpose(entries + first, job->capacity, scratch, rows, size, 1);
        else if (bytes == 2) transpose(entries + first * 2, job->capacity, scratch, rows, size, 2);
        else transpose(entries + first * 4, job->capacity, scratch, rows, size, 4);
    }
}

void npuc_cache_entries(npuc_context *context, void *entries, int capacity, npuc_encoding encoding,
                        bool are_keys, const float *x, int stride, int rows, int heads, int size) {
    size_t scratch = (size_t)context->threads * TASK_ROWS * size * sizeof(float);
    entries_job job = {context->variant, entries, capacity, rows, heads, are_keys,
                       {.x = x, .stride = stride, .width = size, .encoding = encoding},
                       npuc_workspace(context, scratch)};
    if (job.scratch)
        npuc_pool_run(context->pool, make_some_entries, &job, divide_up(rows, TASK_ROWS));
}

/* Fills in the job's depths and what each row sees. Returns the most that any sees, or -1 if the
 * parents are not a forest, or not the whole texts that the job needs. */
static int measure_tree(attention_job *job) {
    npuc_sight sight = job->heads.sight;
    int most = 0;
    job->is_chain = true;
    for (int row = 0; row < job->rows; row++) {
        int parent = sight == NPUC_SEES_NONE ? row - 1 : job->parents[row];
        if (parent < -1 || parent >= row) return -1;
        job->depths[row] = parent < 0 ? 0 : job->depths[parent] + 1;
        job->seen[row] = sight == NPUC_SEES_NONE ? 0 : job->depths[row] + 1;
        most = larger(most, job->seen[row]);
        job->is_chain &= parent == row - 1 || (parent < 0 && !job->is_split);
    }
    /* No row may see less far than the one before it, so none sees further than the last. */
    for (int row = 0, left = 0; job->heads.ahead && row < job->rows; row++) {
        int ahead = job->heads.ahead[row];
        bool is_in_line = job->is_chain && job->depths[row] && ahead >= left - 1;
        if (ahead < 0 || ahead >= job->rows - row || (left && !is_in_line)) return -1;
        job->seen[row] += left = ahead;
    }
    if (sight != NPUC_SEES_TEXT) return most;
    for (int row = job->rows - 1; row > 0; row--)
        if (job->depths[row]) job->seen[row - 1] = job->seen[row];
    return job->is_chain ? most : -1;
}

/* Cuts the rows into runs, and texts apart. Returns how many there are. */
static int cut_runs(attention_job *job, int longest) {
    int count = 0;
    for (int row = 0; row < job->rows; row++)
        if ((job->is_chain ? job->depths[row] : row) % longest == 0) job->runs[count++] = row;
    job->runs[count] = job->rows;
    return count;
}

void npuc_attention(npuc_context *context, float *y, const float *queries, int stride,
                    npuc_entries cache, npuc_entries fresh, const int32_t *parents,
                    npuc_heads heads, int rows, int past) {
    int cached = heads.window ? smaller(past, heads.window) : past;
    bool has_keys = heads.sight == NPUC_SEES_NONE ? past > 0 : rows <= fresh.capacity;
    if (past < 0 || cached > cache.capacity || !has_keys) {
        npuc_fail(context, NPUC_BAD_EXTENT);
        return;
    }
    if (rows <= 0) return;
    attention_job job = {.y = y, .queries = queries, .stride = stride, .rows = rows, .past = past,
                         .cache = cache, .fresh = fresh, .heads = heads, .parents = parents,
                         .padded_size = round_up(heads.size, SUM_LANES),
                         .is_split = rows <= MOST_SPLIT_ROWS && heads.sight != NPUC_SEES_TEXT};
    job.first_start = first_seen(&job, 0) / CHUNK * CHUNK;
    int reach = past - job.first_start;

    size_t partial = partial_floats(job.padded_size);
    int task_rows = heads.sight == NPUC_SEES_TEXT ? TEXT_TASK_ROWS : TASK_ROWS;
    size_t task_queries = (size_t)task_rows * (heads.heads / heads.kv_heads);
    size_t row_chunks = job.is_split ? (size_t)rows * divide_up(reach + rows, CHUNK) : 0;
    /* A chunk's keys and values, and each query with its result so far and for this chunk. */
    job.scratch_floats = 2 * (size_t)CHUNK * job.padded_size + 3 * task_queries * partial;
    size_t scratch = job.scratch_floats * context->threads;
    size_t partials = row_chunks * heads.heads * partial, lists = 3 * (size_t)rows + 1;
    job.scratch = npuc_workspace(context, (scratch + partials + lists) * sizeof(float));
    if (!job.scratch) return;
    job.partials = job.scratch + scratch;
    job.depths = (int32_t *)(job.partials + partials);
    job.seen = job.depths + rows;
    job.runs = job.seen + rows;

    int most_seen = measure_tree(&job);
    if (most_seen < 0) {
        npuc_fail(context, NPUC_BAD_TREE);
        return;
    }
    job.tasks_per_head =
        job.is_split ? divide_up(reach + most_seen, CHUNK) : cut_runs(&job, task_rows);
    npuc_pool_run(context->pool, context->variant->attend, &job,
                  heads.kv_heads * job.tasks_per_head);
    if (job.is_split) npuc_pool_run(context->pool, context->variant->merge_row, &job, rows);
}
