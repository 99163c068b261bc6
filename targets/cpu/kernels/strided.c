/* The general kernels: any elementwise op, reduction, product or movement, as plain loops. */
#include "internal.h"

static float reduce(npuc_operation operation, const float *a, const float *b,
                    const npuc_loops *loops) {
    size_t depth = loops->sizes[loops->rank];
    double total = operation == NPUC_MAX ? -INFINITY : 0;
    for (size_t at = 0; at < depth; at++) {
        double value = a[at * loops->a_strides[loops->rank]];
        if (operation == NPUC_DOT) value *= b[at * loops->b_strides[loops->rank]];
        total = operation == NPUC_MAX ? fmax(total, value) : total + value;
    }
    return (float)(operation == NPUC_MEAN ? total / (double)depth : total);
}

static float evaluate(npuc_operation operation, const float *a, const float *b,
                      const npuc_loops *loops) {
    switch (operation) {
        case NPUC_COPY: return *a;
        case NPUC_NEG: return -*a;
        case NPUC_SQRT: return sqrtf(*a);
        case NPUC_RSQRT: return 1 / sqrtf(*a);
        case NPUC_EXP: return expf(*a);
        case NPUC_SIGMOID: return 1 / (1 + expf(-*a));
        case NPUC_ADD: return *a + *b;
        case NPUC_SUB: return *a - *b;
        case NPUC_MUL: return *a * *b;
        case NPUC_DIV: return *a / *b;
        case NPUC_POW: return powf(*a, *b);
        case NPUC_MAXIMUM: return *a > *b || isnan(*a) ? *a : *b;
        default: return reduce(operation, a, b, loops);
    }
}

/* Fills y along `axis` and the axes after it, and returns where it stopped. */
static float *fill(npuc_operation operation, float *y, const float *a, const float *b,
                   const npuc_loops *loops, int axis) {
    if (axis == loops->rank) {
        *y = evaluate(operation, a, b, loops);
        return y + 1;
    }
    for (size_t at = 0; at < loops->sizes[axis]; at++)
        y = fill(operation, y, a + at * loops->a_strides[axis], b + at * loops->b_strides[axis],
                 loops, axis + 1);
    return y;
}

void npuc_strided(npuc_operation operation, float *y, const float *a, const float *b,
                  const npuc_loops *loops) {
    fill(operation, y, a, b ? b : a, loops, 0);
}

void npuc_concat(float *y, const float *a, size_t a_width, const float *b, size_t b_width,
                 size_t rows) {
    for (size_t row = 0; row < rows; row++, y += a_width + b_width) {
        memcpy(y, a + row * a_width, a_width * sizeof(float));
        memcpy(y + a_width, b + row * b_width, b_width * sizeof(float));
    }
}
