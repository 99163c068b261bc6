/* For any CPU, with no intrinsics. It is also the definition that the other variants match bit for bit. */
#include "internal.h"

#define VARIANT npuc_portable
#define VARIANT_NAME "portable"

enum { LANES = 4, REGISTERS = 16, TILE_ROWS = 2 };

/* The compiler maps these to whatever vectors the target has, or to scalars. */
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t vec_bits __attribute__((vector_size(4 * LANES)));

INLINE vec vec_splat(float x) { return (vec){x, x, x, x}; }
INLINE vec vec_add(vec a, vec b) { return a + b; }
INLINE vec vec_sub(vec a, vec b) { return a - b; }
INLINE vec vec_mul(vec a, vec b) { return a * b; }
INLINE vec vec_div(vec a, vec b) { return a / b; }
INLINE vec vec_abs(vec a) { return (vec)((vec_bits)a & 0x7FFFFFFF); }
INLINE vec vec_shift_to_exponent(vec a) { return (vec)((vec_bits)a << 23); }

INLINE vec choose(vec_bits where, vec a, vec b) {
    return (vec)((where & (vec_bits)a) | (~where & (vec_bits)b));
}
INLINE vec vec_max(vec a, vec b) { return choose((vec_bits)(a > b), a, b); }
INLINE vec vec_min(vec a, vec b) { return choose((vec_bits)(a < b), a, b); }

/* a * b + c, rounded once. */
static inline vec vec_fma(vec a, vec b, vec c) {
    for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}

INLINE vec vec_load(const float *from) {
    vec loaded;
    memcpy(&loaded, from, sizeof loaded);
    return loaded;
}
static inline vec vec_load_u8(const uint8_t *from) { return (vec){from[0], from[1], from[2], from[3]}; }
static inline vec vec_load_u16(const uint16_t *from) { return (vec){from[0], from[1], from[2], from[3]}; }
static inline vec vec_load_f16(const uint16_t *from) {
    return (vec){float_from_half(from[0]), float_from_half(from[1]), float_from_half(from[2]),
                 float_from_half(from[3])};
}

INLINE void vec_store(float *to, vec a) { memcpy(to, &a, sizeof a); }
static inline void vec_store_f16(uint16_t *to, vec a) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = half_from_float(a[lane]);
}
/* These store the low bits of whole numbers that fit in that many, signed or not. */
static inline void vec_store_low8(uint8_t *to, vec a) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = (uint8_t)(int)a[lane];
}
static inline void vec_store_low16(uint16_t *to, vec a) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = (uint16_t)(int)a[lane];
}

INLINE float vec_sum(vec a) { return (a[0] + a[2]) + (a[1] + a[3]); }
INLINE float vec_largest(vec a) { return fmaxf(fmaxf(a[0], a[2]), fmaxf(a[1], a[3])); }

/* sums[row, output] = the sum over blocks, in order, of the codes' exact product times both scales.
 * `x` is [rows / 2, blocks]. */
static void multiply_blocks(float sums[][PANEL], const uint8_t *tile, const block_pair *x,
                            int blocks, lookahead ahead, bool is_q4, int rows) {
    memset(sums, 0, rows * sizeof *sums);
    for (int block = 0; block < blocks; block++, tile += is_q4 ? Q4_TILE_BYTES : Q8_TILE_BYTES) {
        fetch_ahead(&ahead);
        for (int output = 0; output < PANEL; output++) {
            int8_t weights[BLOCK];
            const uint8_t *codes = tile + SCALE_BYTES + output * 4;
            for (int group = 0; group < BLOCK / 4; group++) {
                uint32_t four;
                memcpy(&four, codes + (is_q4 ? group / 2 : group) * PANEL * 4, 4);
                if (is_q4) four = (group % 2 ? four : four << 4) & 0xF0F0F0F0; /* 16 * the code */
                memcpy(weights + group * 4, &four, 4);
            }
            float scale = float_from_half(((const uint16_t *)tile)[output]);
            for (int row = 0; row < rows; row++) {
                const block_pair *pair = &x[row / 2 * blocks + block];
                int8_t inputs[BLOCK];
                for (int run = 0; run < BLOCK / 8; run++)
                    memcpy(inputs + run * 8, pair->codes[run][row % 2], 8);
                int32_t product = 0;
                for (int at = 0; at < BLOCK; at++) product += weights[at] * inputs[at];
                sums[row][output] = fmaf((float)(is_q4 ? product / 16 : product),
                                         scale * pair->scales[row % 2], sums[row][output]);
            }
        }
    }
}

#include "vector.inc"
