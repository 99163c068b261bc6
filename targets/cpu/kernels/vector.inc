/* The arithmetic of every kernel, written once over a variant's vectors.
 *
 * A variant defines these, and then includes this file:
 *   VARIANT, VARIANT_NAME  its table's symbol and name
 *   vec, LANES             a vector of floats, and its length, which divides SUM_LANES
 *   vec_*                  see variant_portable.c, where each is plain C
 *   REGISTERS              how many vectors the CPU holds
 *   TILE_ROWS              the most rows that `multiply_blocks` takes; even
 *   multiply_blocks        the integer kernel of the matrix products
 */

enum { SUM_VECTORS = SUM_LANES / LANES };

/* The first `count` floats at `from`, and zeros after them. */
INLINE vec vec_load_some(const float *from, int count) {
    if (count >= LANES) return vec_load(from);
    float lanes[LANES] = {0};
    if (count > 0) memcpy(lanes, from, (size_t)count * sizeof(float));
    return vec_load(lanes);
}

INLINE void vec_store_some(float *to, vec value, int count) {
    if (count >= LANES) {
        vec_store(to, value);
    } else if (count > 0) {
        float lanes[LANES];
        vec_store(lanes, value);
        memcpy(to, lanes, (size_t)count * sizeof(float));
    }
}

/* Adds the upper half to the lower until one lane is left, as `vec_sum` does within a vector. */
INLINE float sum_of_lanes(vec parts[SUM_VECTORS]) {
    for (int half = SUM_VECTORS / 2; half > 0; half /= 2)
        for (int part = 0; part < half; part++)
            parts[part] = vec_add(parts[part], parts[part + half]);
    return vec_sum(parts[0]);
}

INLINE vec vec_clamp(vec x, float least, float most) {
    return vec_min(vec_max(x, vec_splat(least)), vec_splat(most));
}

/* Floats near this are 1 apart, so adding it rounds to even and leaves the integer in the low bits. */
#define ROUNDER 0x1.8p23f

INLINE vec vec_round(vec x) { return vec_sub(vec_add(x, vec_splat(ROUNDER)), vec_splat(ROUNDER)); }

/* A long formula is one chain of dependent instructions, and the processor looks too little ahead
 * to overlap many. So such functions take `count` vectors, up to this many, a step at a time. */
enum { ABREAST = REGISTERS / 8 };
#define EACH UNROLLED for (int i = 0; i < count; i++)

/* exp(x) = 2^n * exp(r), with |r| <= ln(2) / 2, to 3 parts in 10^7. Exactly 0 from -88 down. */
INLINE void exp_each(vec x[], int count) {
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec biased[ABREAST], n[ABREAST], series[ABREAST];
    EACH x[i] = vec_clamp(x[i], -88.0f, 88.0f);
    EACH biased[i] = vec_fma(x[i], vec_splat(1.44269504f), vec_splat(ROUNDER + 127));
    EACH n[i] = vec_sub(biased[i], vec_splat(ROUNDER + 127));
    EACH x[i] = vec_fma(n[i], vec_splat(-0x1.62e4p-1f), x[i]); /* ln(2) in two parts */
    EACH x[i] = vec_fma(n[i], vec_splat(-0x1.7f7d1cp-20f), x[i]);
    EACH series[i] = vec_splat(1.0f / 720);
    UNROLLED for (int term = 0; term < 6; term++)
        EACH series[i] = vec_fma(x[i], series[i], vec_splat(terms[term]));
    EACH x[i] = vec_mul(series[i], vec_shift_to_exponent(biased[i]));
}

INLINE vec vec_exp(vec x) {
    exp_each(&x, 1);
    return x;
}

/* Applies such a function, in place, to floats that fill whole vectors. */
INLINE void apply_abreast(void (*function)(vec[], int), float *x, int floats) {
    const int count = ABREAST;
    vec values[ABREAST];
    for (; floats >= count * LANES; floats -= count * LANES, x += count * LANES) {
        EACH values[i] = vec_load(x + i * LANES);
        function(values, count);
        EACH vec_store(x + i * LANES, values[i]);
    }
    for (; floats > 0; floats -= LANES, x += LANES) {
        *values = vec_load(x);
        function(values, 1);
        vec_store(x, *values);
    }
}

INLINE vec vec_swiglu(vec gate, vec up) {
    vec decay = vec_exp(vec_sub(vec_splat(0), gate));
    return vec_div(vec_mul(gate, up), vec_add(decay, vec_splat(1)));
}

#include "vector_codes.inc"
#include "vector_rows.inc"
#include "vector_matmul.inc"
#include "vector_low_rank.inc"
#include "vector_attention.inc"
#include "vector_recurrence.inc"

const npuc_variant VARIANT = {
    .name = VARIANT_NAME,
    .matmul_panel = matmul_panel,
    .low_rank = low_rank_rows,
    .attend = attend,
    .merge_row = merge_row,
    .convolve = convolve,
    .follow_head = follow_head,
    .quantize_rows = quantize_rows,
    .rms_norm = rms_norm_rows,
    .layer_norm = layer_norm_rows,
    .gelu = gelu_rows,
    .gelu_tanh = gelu_tanh_rows,
    .tanh = tanh_rows,
    .sigmoid = sigmoid_rows,
    .mul = mul_rows,
    .rope = rope_rows,
    .swiglu = swiglu_rows,
    .encode = encode_rows,
    .decode = decode_rows,
};
