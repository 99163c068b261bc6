/* Norms, activations, RoPE and SwiGLU. Part of vector.inc. */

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

static void add_to_row(float *y, const float *x, const float *each, float all, int width) {
    for (int at = 0; at < width; at += LANES) {
        vec added = each ? vec_load_some(each + at, width - at) : vec_splat(all);
        vec_store_some(y + at, vec_add(vec_load_some(x + at, width - at), added), width - at);
    }
}

INLINE float sum_of(const float *x, int width) {
    vec sums[SUM_VECTORS];
    UNROLLED for (int part = 0; part < SUM_VECTORS; part++) sums[part] = vec_splat(0);
    for (int at = 0; at < width; at += SUM_LANES) {
        UNROLLED for (int part = 0; part < SUM_VECTORS; part++) {
            int start = smaller(at + part * LANES, width);
            sums[part] = vec_add(sums[part], vec_load_some(x + start, width - start));
        }
    }
    return sum_of_lanes(sums);
}

static void layer_norm_rows(const row_job *job, int first, int end) {
    int width = job->width;
    for (size_t row = first; row < (size_t)end; row++) {
        for (size_t group = 0; group < (size_t)job->groups; group++) {
            const float *x = (const float *)job->x + row * job->stride + group * width;
            float *y = (float *)job->y + (row * job->groups + group) * width;
            add_to_row(y, x, NULL, -sum_of(x, width) / (float)width, width);
            normalize(y, y, job->weights, job->epsilon, width);
            if (job->other) add_to_row(y, y, job->other, 0, width);
        }
    }
}

INLINE vec vec_sigmoid(vec x) {
    return vec_div(vec_splat(1), vec_add(vec_exp(vec_sub(vec_splat(0), x)), vec_splat(1)));
}

/* With Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf. */
INLINE void gelu_each(vec x[], int count) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec positive[ABREAST], size[ABREAST], t[ABREAST], series[ABREAST], bell[ABREAST];
    EACH bell[i] = vec_mul(vec_mul(x[i], x[i]), vec_splat(-0.5f));
    EACH positive[i] = vec_max(x[i], vec_splat(0));
    EACH size[i] = vec_abs(x[i]);
    EACH t[i] = vec_div(vec_splat(1), vec_fma(size[i], vec_splat(0.23164189f), vec_splat(1)));
    exp_each(bell, count);
    EACH series[i] = vec_splat(1.061405429f);
    UNROLLED for (int term = 0; term < 4; term++)
        EACH series[i] = vec_fma(t[i], series[i], vec_splat(terms[term]));
    EACH series[i] = vec_mul(vec_mul(t[i], series[i]), bell[i]);
    EACH x[i] = vec_fma(vec_mul(size[i], vec_splat(-0.5f)), series[i], positive[i]);
}

INLINE vec vec_gelu(vec x) {
    gelu_each(&x, 1);
    return x;
}

/* (1 + tanh(u)) / 2 is sigmoid(2u). */
INLINE vec vec_gelu_tanh(vec x) {
    vec slope = vec_fma(vec_mul(x, x), vec_splat(0.0713548163f), vec_splat(1.59576912f));
    return vec_mul(x, vec_sigmoid(vec_mul(x, slope)));
}

INLINE vec vec_tanh(vec x) {
    return vec_fma(vec_sigmoid(vec_add(x, x)), vec_splat(2), vec_splat(-1));
}

#define ACTIVATION_ROWS(function)                                                           \
    static void function##_rows(const row_job *job, int first, int end) {                   \
        for (size_t row = first; row < (size_t)end; row++) {                                \
            const float *x = (const float *)job->x + row * job->stride;                     \
            float *y = (float *)job->y + row * job->width;                                  \
            for (int at = 0, left = job->width; left > 0; at += LANES, left -= LANES)       \
                vec_store_some(y + at, vec_##function(vec_load_some(x + at, left)), left);  \
        }                                                                                   \
    }

ACTIVATION_ROWS(gelu)
ACTIVATION_ROWS(gelu_tanh)
ACTIVATION_ROWS(tanh)
ACTIVATION_ROWS(sigmoid)

static void mul_rows(const row_job *job, int first, int end) {
    for (size_t row = first; row < (size_t)end; row++) {
        const float *a = (const float *)job->x + row * job->stride;
        const float *b = job->other + row * job->other_stride;
        float *y = (float *)job->y + row * job->width;
        for (int at = 0, left = job->width; left > 0; at += LANES, left -= LANES) {
            vec product = vec_mul(vec_load_some(a + at, left), vec_load_some(b + at, left));
            vec_store_some(y + at, product, left);
        }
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
