/* The short convolution and the delta rule. Part of vector.inc. */

/* Of the rows of history followed by the step's. */
INLINE const float *row_of_text(const conv_job *job, int row) {
    if (row < job->history) return job->past + (size_t)row * job->width;
    return job->x + (size_t)(row - job->history) * job->stride;
}

static void convolve(const void *argument, int task, int thread) {
    (void)thread;
    const conv_job *job = argument;
    size_t width = job->width;
    int first = task * job->task_channels, end = smaller(first + job->task_channels, job->width);
    for (int row = 0; row < job->rows; row++) {
        for (int at = first; at < end; at += LANES) {
            vec sum = vec_splat(0);
            for (int tap = 0; tap <= job->history; tap++)
                sum = vec_fma(vec_load_some(row_of_text(job, row + tap) + at, end - at),
                              vec_load_some(job->taps + tap * width + at, end - at), sum);
            vec_store_some(job->y + row * width + at, sum, end - at);
        }
    }
    for (int row = 0; row < job->history; row++)
        memcpy(job->next + row * width + first, row_of_text(job, job->kept + row) + first,
               (end - first) * sizeof(float));
}

/* The C library's last bit may differ between systems, and this one's doesn't. */
INLINE float plain_exp(float x) {
    float result;
    vec_store_some(&result, vec_exp(vec_splat(x)), 1);
    return result;
}

/* ln(1 + e) is 2 * atanh(e / (2 + e)), whose series is short for e <= 1. */
static float softplus(float x) {
    float e = plain_exp(-fabsf(x)), z = e / (2 + e), series = 0;
    for (int power = 13; power > 0; power -= 2) series = series * z * z + 1.0f / (float)power;
    return (x > 0 ? x : 0) + 2 * z * series;
}

/* One row of one head. The query and the key have a root mean square of 1. */
typedef struct {
    const float *query, *key, *value, *from;
    float *to, *read;
    float strength, retention, per_level, per_root;
    int key_size, size;
} delta_row;

enum { COLUMN_VECTORS = 4 };

/* A memory's columns are independent, so a few stay in registers, and in the cache for both passes. */
INLINE void follow_columns(const delta_row *row, int first, int vectors, int each) {
    vec recalled[COLUMN_VECTORS], written[COLUMN_VECTORS], read[COLUMN_VECTORS];
    UNROLLED for (int part = 0; part < vectors; part++) recalled[part] = read[part] = vec_splat(0);
    for (size_t at = 0; at < (size_t)row->key_size; at++) {
        const float *from = row->from + at * row->size + first;
        vec key = vec_splat(row->key[at]);
        UNROLLED for (int part = 0; part < vectors; part++)
            recalled[part] = vec_fma(key, vec_load_some(from + part * LANES, each), recalled[part]);
    }
    UNROLLED for (int part = 0; part < vectors; part++) {
        vec value = vec_load_some(row->value + first + part * LANES, each);
        vec error = vec_sub(vec_mul(value, vec_splat(row->per_level)),
                            vec_mul(recalled[part], vec_splat(row->retention * row->per_root)));
        written[part] = vec_mul(error, vec_splat(row->strength * row->per_root));
    }
    vec retention = vec_splat(row->retention);
    for (size_t at = 0; at < (size_t)row->key_size; at++) {
        const float *from = row->from + at * row->size + first;
        float *to = row->to + at * row->size + first;
        vec key = vec_splat(row->key[at]), query = vec_splat(row->query[at]);
        UNROLLED for (int part = 0; part < vectors; part++) {
            vec faded = vec_mul(vec_load_some(from + part * LANES, each), retention);
            vec memory = vec_fma(key, written[part], faded);
            vec_store_some(to + part * LANES, memory, each);
            read[part] = vec_fma(query, memory, read[part]);
        }
    }
    UNROLLED for (int part = 0; part < vectors; part++)
        vec_store_some(row->read + first + part * LANES, read[part], each);
}

static void follow_row(delta_row row) {
    int first = 0;
    for (; first + COLUMN_VECTORS * LANES <= row.size; first += COLUMN_VECTORS * LANES)
        follow_columns(&row, first, COLUMN_VECTORS, LANES);
    for (; first < row.size; first += LANES) follow_columns(&row, first, 1, row.size - first);
}

INLINE const float *row_in(npuc_rows rows, size_t row) { return rows.first + row * rows.stride; }

static void follow_head(const void *argument, int head, int thread) {
    const delta_job *job = argument;
    const npuc_delta *rule = job->rule;
    int key_size = rule->key_size, size = rule->size;
    size_t floats = (size_t)key_size * size, key_at = head / (rule->heads / rule->key_heads) * key_size;
    float *guessed = job->scratch + thread * job->scratch_floats, *next = job->next + head * floats;
    float *query = guessed + floats, *key = query + key_size, *read = key + key_size;
    float rate = plain_exp(rule->log_rates[head]), level = rule->levels[head];
    float unit = (float)key_size / level; /* of what is read, over the rule's own */
    const float *from = job->past + head * floats;
    if (!job->kept) memcpy(next, from, floats * sizeof(float));
    for (int row = 0; row < job->rows; row++) {
        normalize(query, row_in(rule->query, row) + key_at, NULL, 1e-6f / key_size, key_size);
        normalize(key, row_in(rule->key, row) + key_at, NULL, 1e-6f / key_size, key_size);
        float *to = row < job->kept ? next : guessed;
        float strength = 1 / (1 + plain_exp(-row_in(rule->strength, row)[head]));
        float retention = plain_exp(-rate * softplus(row_in(rule->pace, row)[head]));
        follow_row((delta_row){query, key, row_in(rule->value, row) + head * size, from, to, read,
                               strength, retention, 1 / level, 1 / sqrtf(key_size), key_size, size});
        normalize(job->y + ((size_t)row * rule->heads + head) * size, read, rule->gain,
                  rule->epsilon * unit * unit, size);
        from = to;
    }
}
