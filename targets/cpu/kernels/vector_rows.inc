/* Norms, RoPE and SwiGLU. Part of vector.inc. */

static void normalize(float *y, const float *x, const float *gamma, float epsilon, int width) {
    vec squares[SUM_VECTORS];
    UNROLLED for (int part = 0; part < SUM_VECTORS; part++) squares[part] = vec_splat(0);
    for (int at = 0; at < width; at += SUM_LANES) {
        UNROLLED for (int part = 0; part < SUM_VECTORS; part++) {
            int start = smaller(at + part * LANES, width);
            vec value = vec_load_some(x + start, width - start);
            squares[part] = vec_fma(value, value, squares[part]);
        }
    }
    vec factor = vec_splat(1.0f / sqrtf(sum_of_lanes(squares) / (float)width + epsilon));
    for (int at = 0; at < width; at += LANES) {
        vec value = vec_mul(vec_load_some(x + at, width - at), factor);
        if (gamma) value = vec_mul(value, vec_load_some(gamma + at, width - at));
        vec_store_some(y + at, value, width - at);
    }
}

/* With a `sum`, it first adds `other` to x and stores that too. */
static void rms_norm_rows(const row_job *job, int first, int end) {
    int width = job->width;
    for (size_t row = first; row < (size_t)end; row++) {
        const float *x = (const float *)job->x + row * job->stride;
        if (job->sum) {
            const float *other = job->other + row * width;
            float *sum = job->sum + row * width;
            for (int at = 0; at < width; at += LANES) {
                int left = width - at;
                vec total = vec_add(vec_load_some(x + at, left), vec_load_some(other + at, left));
                vec_store_some(sum + at, total, left);
            }
            x = sum;
        }
        for (size_t group = 0; group < (size_t)job->groups; group++)
            normalize((float *)job->y + (row * job->groups + group) * width, x + group * width,
                      job->weights, job->epsilon, width);
    }
}

static void rope_rows(const row_job *job, int first, int end) {
    int half = job->width / 2;
    for (size_t row = first; row < (size_t)end; row++) {
        for (int at = 0; at < half; at += LANES) {
            int left = half - at;
            vec cosine = vec_load_some(job->weights + row * half + at, left);
            vec sine = vec_load_some(job->other + row * half + at, left);
            for (size_t head = 0; head < (size_t)job->groups; head++) {
                const float *x = (const float *)job->x + row * job->stride + head * job->width + at;
                float *y = (float *)job->y + (row * job->groups + head) * job->width + at;
                vec low = vec_load_some(x, left), high = vec_load_some(x + half, left);
                vec_store_some(y, vec_sub(vec_mul(low, cosine), vec_mul(high, sine)), left);
                vec_store_some(y + half, vec_add(vec_mul(high, cosine), vec_mul(low, sine)), left);
            }
        }
    }
}

static void swiglu_rows(const row_job *job, int first, int end) {
    int width = job->width;
    for (size_t row = first; row < (size_t)end; row++) {
        const float *gate = (const float *)job->x + row * job->stride;
        const float *up = job->other + row * job->other_stride;
        for (int at = 0; at < width; at += LANES) {
            int left = width - at;
            vec value = vec_swiglu(vec_load_some(gate + at, left), vec_load_some(up + at, left));
            vec_store_some((float *)job->y + row * width + at, value, left);
        }
    }
}
