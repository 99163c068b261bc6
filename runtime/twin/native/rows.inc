/* Ops on elements and on rows: they decode to float32, compute, and encode. */

#define EACH for (int64_t i = 0; i < count; i++)

/* Runs `body(T)` with the C type of an operand's codes. */
#define BY_TYPE(x, body) \
    switch ((x)->type) { \
    case S8: body(int8_t); break; \
    case U16: body(uint16_t); break; \
    case S16: body(int16_t); break; \
    default: body(uint8_t); \
    }

/* The codes lie side by side, or else one stands for all. */
APART void decode(const operand *x, const void *from, float *restrict reals, int count) {
    const float scale = x->scale, shift = x->shift;
    const int wanted = count;
    if (!x->strides[3]) count = 1;
#define DECODE(T) EACH reals[i] = ((float)((const T *)from)[i] + shift) * scale
    BY_TYPE(x, DECODE)
    const float first = reals[0];
    for (int i = count; i < wanted; i++) reals[i] = first;
}

INLINE int32_t code_of(float steps, float low, float high) {
    steps = steps > low ? steps : low;
    steps = steps < high ? steps : high;
    return (int32_t)steps;
}

APART void encode(const operand *y, const float *restrict reals, void *to, int count) {
    const float scale = y->scale, shift = y->shift, low = lowest_of(y), high = highest_of(y);
    if (y->type == BOOL) {
        EACH((uint8_t *)to)[i] = reals[i] != 0;
        return;
    }
#define ENCODE(T) \
    EACH { \
        float steps = reals[i] / scale + shift; \
        ((T *)to)[i] = (T)code_of((T)-1 < 0 ? floorf(steps) : steps, low, high); \
    }
    BY_TYPE(y, ENCODE)
}

static void copy(uint8_t *to, const uint8_t *from, int64_t stride, int size, int count) {
    if (stride == size) memcpy(to, from, (size_t)count * size);
    else if (size == 1) EACH to[i] = from[i * stride];
    else if (size == 2) EACH memcpy(to + 2 * i, from + i * stride, 2);
    else EACH memcpy(to + size * i, from + i * stride, size);
}

static void look_up(const operand *at, void *to, const void *from, const void *table, int count) {
#define LOOK_UP_AS(Y, X) EACH((Y *)to)[i] = ((const Y *)table)[((const X *)from)[i]]
    if (bytes_of(at) == 2 && bytes_of(at + 1) == 2) LOOK_UP_AS(uint16_t, uint16_t);
    else if (bytes_of(at) == 2) LOOK_UP_AS(uint16_t, uint8_t);
    else if (bytes_of(at + 1) == 2) LOOK_UP_AS(uint8_t, uint16_t);
    else LOOK_UP_AS(uint8_t, uint8_t);
}

static bool is_at_a_limit(const operand *x, const void *from, int count, bool ignores_lowest) {
    const int high = highest_of(x), low = ignores_lowest ? high : lowest_of(x);
    uint8_t found = 0;
#define FIND(T) EACH found |= (((const T *)from)[i] == (T)low) | (((const T *)from)[i] == (T)high)
    if (bytes_of(x) == 2) FIND(uint16_t);
    else FIND(uint8_t);
    return found;
}

static void run_by_elements(const context *c, const instruction *op, int part) {
    const operand *at = operands_of(c, op);
    const int runs = (op->dims[3] + RUN - 1) / RUN, all = runs * rows_of(op);
    float *restrict a = c->reals, *restrict b = a + c->stride, *restrict third = b + c->stride;
    for (int run = share(op, part, all), end = share(op, part + 1, all); run < end; run++) {
        const int row = runs == 1 ? run : run / runs, first = (run - row * runs) * RUN;
        const int count = least(RUN, op->dims[3] - first);
        uint8_t *place[4];
        for (int index = 0; index < op->operands; index++)
            place[index] = row_of(c, op, at + index, row) + first * at[index].strides[3];
        if (op->op == COPY) {
            copy(place[0], place[1], at[1].strides[3], op->depth, count);
        } else if (op->op == LOOK_UP) {
            look_up(at, place[0], place[1], place[2], count);
        } else if (op->op == PROBE) {
            if (is_at_a_limit(at + 1, place[1], count, op->flags & IGNORES_LOWEST))
                c->plan->has_probed = *(_Atomic uint8_t *)place[0] = 1;
        } else {
            for (int index = 1; index < op->operands; index++)
                decode(at + index, place[index], a + (index - 1) * c->stride, count);
            switch (op->op) {
            case ADD: EACH a[i] += b[i]; break;
            case SUBTRACT: EACH a[i] -= b[i]; break;
            case MULTIPLY: EACH a[i] *= b[i]; break;
            case EQUAL: EACH a[i] = a[i] == b[i] ? 1.0f : 0.0f; break;
            case SELECT:
                EACH {
                    const float chosen = b[i], other = third[i];
                    a[i] = a[i] != 0 ? chosen : other;
                }
            }
            encode(at, a, place[0], count);
        }
    }
}

/* The largest of the values, or with a `sign` of -1 the smallest. */
APART float extreme(const float *x, int count, float sign) {
    typedef float floats __attribute__((vector_size(4 * LANES)));
    float top = x[0] * sign;
    floats best = (floats){0} + top, next;
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        memcpy(&next, x + i, sizeof next);
        next *= sign;
        const lanes is_more = next > best;
        best = (floats)((is_more & (lanes)next) | (~is_more & (lanes)best));
    }
    for (; i < count; i++) top = x[i] * sign > top ? x[i] * sign : top;
    for (i = 0; i < LANES; i++) top = best[i] > top ? best[i] : top;
    return top * sign;
}

/* A float64 sum in NumPy's order: by halves down to 128 terms, and those in eight strands. */
APART double sum(const float *x, int count) {
    if (count > 128) {
        const int half = count / 2 / 8 * 8;
        return sum(x, half) + sum(x + half, count - half);
    }
    double s[8] = {0};
    for (; count >= 8; count -= 8, x += 8)
        for (int i = 0; i < 8; i++) s[i] += x[i];
    double total = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
    for (int i = 0; i < count; i++) total += x[i];
    return total;
}

static float mean(const float *x, int count) { return (float)(sum(x, count) * (1.0 / count)); }

/* Gives the largest value, times beta. NumPy's own `exp` is called: no other rounds as it does. */
APART float softmax(const context *c, float *x, int count, float beta, bool is_fixed_point) {
    const float top = extreme(x, count, 1) * beta;
    EACH {
        const float below = x[i] * beta - top;
        x[i] = below > -60 ? below : -60;
    }
    c->plan->exp((char *[]){(char *)x, (char *)x}, &(intptr_t){count}, (intptr_t[]){4, 4},
                 c->plan->exp_data);
    if (is_fixed_point) EACH x[i] = (float)(int32_t)(x[i] * 32768);
    const float total = (float)sum(x, count);
    EACH x[i] /= total;
    return top;
}

static void normalize(const context *c, const instruction *op, int row, float *restrict x) {
    const int count = op->dims[3];
    float *restrict other = c->reals + c->stride;
    if (op->op == LAYER_NORM) {
        const float centre = mean(x, count);
        EACH x[i] -= centre;
    }
    EACH other[i] = x[i] * x[i];
    const float size = sqrtf(mean(other, count) + op->real);
    EACH x[i] /= size;
    for (int index = 2; index < op->operands; index++) {
        const operand *affine = operands_of(c, op) + index;
        decode(affine, row_of(c, op, affine, row), other, count);
        if (index == 2) EACH x[i] *= other[i];
        else EACH x[i] += other[i];
    }
}

static void run_by_rows(const context *c, const instruction *op, int part) {
    const operand *y = operands_of(c, op), *x = y + 1;
    const int count = op->dims[3], end = share(op, part + 1, rows_of(op));
    const bool reduces = op->op == MINIMUM || op->op == MAXIMUM;
    for (int row = share(op, part, rows_of(op)); row < end; row++) {
        decode(x, row_of(c, op, x, row), c->reals, count);
        if (reduces) c->reals[0] = extreme(c->reals, count, op->op == MAXIMUM ? 1 : -1);
        else if (op->op == SOFTMAX)
            softmax(c, c->reals, count, op->real, op->flags & IS_FIXED_POINT);
        else normalize(c, op, row, c->reals);
        encode(y, c->reals, row_of(c, op, y, row), reduces ? 1 : count);
    }
}
